"""On real peers, large arrays land in `out`, and never after their collective has ended."""

import os

import pytest

COMMON = """
import numpy as np
from phoenix._comm.collectives.channel import Channel
from phoenix.errors import MismatchError

N = 1 << 17  # float64s in a mebibyte

def meet(comm):
    # A barrier that does not use the transport.
    for pipe in PIPES[: comm.size]:
        os.write(pipe, b".")
    for _ in range(comm.size):
        os.read(PIPES[comm.rank], 1)

def frozen(comm):
    # While this lock is held, the peer reads nothing and writes only what a send writes at once.
    # So `meet` first, or another rank could wait for ever for a frame that is still queued here.
    return comm._core.driver.call._lock

PIPES = [os.open(path, os.O_RDWR) for path in sorted(Path().glob("pipe*"))]
"""

LANDING = """
arrived = []
accept = Channel.accept

def record(channel, envelope):
    value = envelope.value
    values = value.values() if type(value) is dict else value if type(value) is list else [value]
    arrived.extend(each for each in values if type(each) is np.ndarray)
    accept(channel, envelope)

Channel.accept = record

def item(seed, length=N):
    return np.arange(length) + 1e7 * seed

async def check(comm, method, value, expected, algorithm, lands, out=None, **options):
    if out is None:
        out = np.zeros_like(expected)
    arrived.clear()
    if lands is None:
        result = await method(value, algorithm=algorithm, out=out, **options)
    else:
        meet(comm)
        with frozen(comm):
            meet(comm)
            request = comm.start(method, value, algorithm=algorithm, out=out, **options)
            meet(comm)
        result = await request.wait()
    case = method.__name__, algorithm, comm.rank
    landed = [np.shares_memory(each, out) for each in arrived]
    assert result is None or (result is out and np.array_equal(out, expected)), case
    assert not comm._core.driver._posted, case
    if lands == "all" and result is not None:
        assert all(landed), (case, landed)
    if lands == "first":
        assert all(landed[:1]), (case, landed)
    if await comm.allreduce(sum(landed)) == 0:
        assert not lands, case

async def program(comm):
    rank, size = comm.rank, comm.size
    rows = np.stack([item(each) for each in range(size)])
    whole = "auto flat binomial binary chain pipelined_chain pipelined_tree split_binary".split()
    for name in [*whole, "scatter_allgather", "range"]:
        is_whole = name in whole[1:] or size == 2 and name != "scatter_allgather"
        await check(comm, comm.bcast, rows, rows, name, "all" if is_whole else "some", root=1)
    for name in "auto", "flat", "binomial":
        await check(comm, comm.scatter, rows, item(rank), name, "first", root=1)
    for name in "auto", "flat", "binomial":
        await check(comm, comm.gather, item(rank), rows, name, "all", root=1)
    for name in "auto", "ring", "bruck", "recursive_doubling":
        await check(comm, comm.allgather, item(rank), rows, name, "all")
    await check(comm, comm.allgather, item(rank), rows.ravel(), "auto", "all")
    mine, theirs = rows + 1e9 * rank, item(rank) + 1e9 * np.arange(size)[:, None]
    for name in "auto", "all_at_once", "pairwise":
        await check(comm, comm.alltoall, mine, theirs, name, "all")
    total = sum(rows + each for each in range(size))
    for name in "rabenseifner", "reduce_bcast":
        await check(comm, comm.allreduce, rows + rank, total, name, "some")

    # The input is `out`, or a part of it.
    for name in "rabenseifner", "reduce_bcast", "butterfly":
        both = rows + rank
        await check(comm, comm.allreduce, both, total, name, None, both)
    both = rows + rank
    await check(comm, comm.reduce, both, total, "reduce_scatter_gather", None, both)
    await check(comm, comm.alltoall, mine, theirs, "pairwise", None, mine)
    for row in rank, rank - 1:
        both = np.zeros_like(rows)
        both[row] = item(rank)
        await check(comm, comm.allgather, both[row], rows, "ring", None, both)

    if size > 3:
        # Rank 2's item is as long as the root's, but starts later than if all were that long.
        items = [item(each, N + extra) for each, extra in enumerate([0, 5, 0, -5, 0][:size])]
        await check(comm, comm.gather, items[rank], np.concatenate(items), "flat", "some")

async def main():
    await phoenix.run_ranks(program, size=int(sys.argv[1]))

phoenix.run(main)
"""

ENDING = """
out = np.zeros(32 * N)

async def half_read():
    while not out[0]:
        await trio.lowlevel.checkpoint()
    assert not out[-1]

async def reuse_out(comm):
    out[:] = -1
    meet(comm)

async def program(comm, ending):
    await comm.barrier()
    meet(comm)
    if comm.rank == 0:
        with frozen(comm):
            meet(comm)
            comm.start(comm.bcast, np.ones_like(out), algorithm="flat")
            meet(comm)
    elif ending == "cancellation":
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: comm.bcast(algorithm="flat", out=out))
            while not comm._core.driver._posted:
                await trio.lowlevel.checkpoint()
            meet(comm)
            await half_read()
            nursery.cancel_scope.cancel()
        await reuse_out(comm)
        await comm.recv()
    else:
        comm.start(comm.bcast, algorithm="flat", out=out)
        meet(comm)
        await half_read()
        trio.lowlevel.spawn_system_task(reuse_out, comm)  # runs once this task has ended
        raise KeyError

async def afterwards(comm):
    await comm.barrier()  # its message follows the rest of the frame
    assert comm.rank == 0 or (out == -1).all()

async def main():
    try:
        await phoenix.run_ranks(program, sys.argv[1], size=2)
    except (MismatchError, KeyError):
        await phoenix.run_ranks(afterwards, size=2)
        print("checked")

phoenix.run(main)
"""

JOURNAL = """
class Program(phoenix.Rank):
    async def step(self):
        comm, driver = self.comm, self.comm._core.driver
        out = np.zeros(N)
        with frozen(comm):
            meet(comm)
            request = comm.start(comm.bcast, np.ones(N), algorithm="flat", out=out)
            meet(comm)
        assert driver.message_log is not None and not driver._posted
        assert (await request.wait()).all()
        return False

async def main():
    await phoenix.run_ranks(Program, size=2)

phoenix.run(main)
"""

CRASH = """
class Program(phoenix.Rank):
    async def setup(self):
        self.turn, self.rows = 0, np.zeros((3, 8 * N))

    async def step(self):
        comm, rows = self.comm, self.rows
        assert (rows == self.turn * np.arange(1, 4)[:, None]).all()
        rows[comm.rank] += comm.rank + 1
        if comm.rank == 2 and self.turn == 6 and not Path("crashed").exists():
            Path("crashed").touch()
            with frozen(comm):
                comm.start(comm.allgather, rows[2], algorithm="ring")
                os.kill(os.getpid(), signal.SIGKILL)  # in the middle of its first frame
        await comm.allgather(rows[comm.rank], algorithm="ring", out=rows)
        self.turn += 1
        return self.turn < 10

    async def finish(self):
        return bool((self.rows == 10 * np.arange(1, 4)[:, None]).all())

async def main():
    print(await phoenix.run_ranks(Program, size=3))

phoenix.run(main)
"""


def run(jobs, source, peers, *arguments, options=()):
    for rank in range(peers):
        os.mkfifo(jobs.folder / f"pipe{rank}")
    return jobs.run("-n", peers, *options, jobs.program(COMMON + source), *arguments)


@pytest.mark.parametrize(
    ("peers", "transport"),
    [(2, "auto"), (3, "tcp"), (4, "auto"), pytest.param(5, "tcp", marks=pytest.mark.slow)],
)
def test_arrays_land_in_out(jobs, peers, transport):
    run(jobs, LANDING, peers, peers, options=("--transport", transport))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("ending", ["cancellation", "error"])
def test_out_is_left_alone_after_an_end_in_mid_frame(jobs, ending, transport):
    job = run(jobs, ENDING, 2, ending, options=("--transport", transport))
    assert job.stdout.count("checked") == 2


def test_a_rank_with_a_journal_posts_nothing(jobs):
    run(jobs, JOURNAL, 2, options=("--recover",))


def test_a_recovery_from_a_crash_in_mid_frame_gives_the_right_result(jobs):
    job = run(jobs, CRASH, 3, options=("--recover", "--checkpoint-every", "0.1"))
    assert "[True, True, True]" in job.stdout and (jobs.folder / "crashed").exists()
