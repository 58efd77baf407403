"""Ranks and `map` on real processes that join and leave."""

import json
import signal

import pytest

from examples import heat
from tests.support.jobs import EXAMPLES

# Heat goes on until the file "stop" exists, and says how many steps that was.
OPEN_ENDED_HEAT = f"""
sys.path.insert(0, {str(EXAMPLES)!r})
import json, numpy as np
from heat import Heat

class OpenEnded(Heat):
    async def step(self):
        await super().step()
        await trio.sleep(0.005)
        return not await self.comm.bcast(Path("stop").exists())

    async def arrived(self):
        print("arrived", self.comm.rank, flush=True)

    async def finish(self):
        return -self.left, await super().finish()

async def main():
    results = await phoenix.run_ranks(OpenEnded, 160, 0, size=16)
    plate = np.vstack([strip for _, strip in results])
    await phoenix.once(Path("result").write_text, json.dumps([results[0][0], plate.tolist()]))

phoenix.run(main)
"""

GATED_MAP = """
def task(item):
    print("ran", item, flush=True)
    if not Path("stop").exists():
        time.sleep(0.05)
    return item * item

async def main():
    squares = await phoenix.map(task, range(3000))
    await phoenix.once(print, "correct", squares == [item * item for item in range(3000)])

phoenix.run(main)
"""

# Each rank is sent 40 MB, and receives it only once it has moved.
BACKLOG = """
import numpy as np
from phoenix import _limits

_limits.RANK_MESSAGES_MEMORY_BYTES = _limits.MIB

class Late(phoenix.Rank):
    moved, steps = False, 0

    async def setup(self):
        for number in range(50):
            await self.comm.send(np.full(100_000, number), 1 - self.comm.rank, number % 2)
        await self.comm.send("never received", 1 - self.comm.rank, 2)
        await self.comm.probe(tag=2)
        print("waiting", flush=True)

    async def step(self):
        await trio.sleep(0.01)
        self.steps += 1
        return not self.moved and self.steps < 6000

    async def arrived(self):
        self.moved = True

    async def finish(self):
        order = [*range(1, 50, 2), *range(0, 50, 2)]
        return self.moved and all([(await self.comm.recv(tag=n % 2) == n).all() for n in order])

async def main():
    await phoenix.once(print, "correct", await phoenix.run_ranks(Late, size=2))

phoenix.run(main)
"""


def finish_on_the_joiner(jobs, founders, joiner):
    founders.signal(signal.SIGTERM)
    assert founders.wait() == 0, founders
    (jobs.folder / "stop").touch()
    assert joiner.wait() == 0, joiner


def test_ranks_end_on_a_peer_that_never_saw_them_start(jobs):
    program = jobs.program(OPEN_ENDED_HEAT)
    founders = jobs.start("-n", 2, "--job-file", jobs.job_file, program)
    jobs.wait_for_members(2)
    joiner = jobs.start("--join", jobs.job_file, program)
    joiner.wait_for("^arrived")
    finish_on_the_joiner(jobs, founders, joiner)
    assert len(set(joiner.wait_for(r"^arrived (\d+)"))) == 16

    steps, plate = json.loads((jobs.folder / "result").read_text())
    serial = heat.cold_strip(160, 160, hot_top=True)
    for _ in range(steps):
        heat.relax(serial)
    assert plate == serial[1:-1, 1:-1].tolist()


@pytest.mark.slow
def test_messages_on_disk_follow_their_ranks_to_a_joiner(jobs):
    program = jobs.program(BACKLOG)
    founders = jobs.start("-n", 1, "--job-file", jobs.job_file, program)
    founders.wait_for("^waiting", 2)
    joiner = jobs.start("--join", jobs.job_file, program)
    jobs.wait_for_members(2)
    finish_on_the_joiner(jobs, founders, joiner)
    assert "correct [True, True]" in founders.stdout + joiner.stdout
    assert "warning: 2 messages between ranks were never received" in joiner.stderr


@pytest.mark.slow
def test_map_runs_each_item_once_through_a_join_and_a_leave(jobs):
    program = jobs.program(GATED_MAP)
    founders = jobs.start("-n", 2, "--job-file", jobs.job_file, program)
    founders.wait_for("^ran")
    joiner = jobs.start("--join", jobs.job_file, program)
    joiner.wait_for("^ran")
    finish_on_the_joiner(jobs, founders, joiner)
    ran = founders.wait_for(r"^ran (\d+)") + joiner.wait_for(r"^ran (\d+)")
    assert sorted(map(int, ran)) == list(range(3000))
    assert "correct True" in joiner.stdout


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / (comm.rank - 1); await comm.barrier()", ["ZeroDivisionError", "raised by rank 1"]),
        ("comm.rank and await comm.recv(0)", ["rank 1 waits for a message from rank 0"]),
    ],
)
def test_a_failed_or_stuck_rank_ends_the_job_with_the_cause(jobs, body, words):
    program = jobs.program(f"""
        async def program(comm):
            {body}

        async def main():
            await phoenix.run_ranks(program, size=2)

        phoenix.run(main)
    """)
    ended = jobs.run("-n", 2, program, status=1)
    assert all(word in ended.stderr for word in words), ended
