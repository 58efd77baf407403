"""The large arrays of MPI's collectives land in the program's buffers, and are right if not."""

import pytest

COMMON = """
import sys
import numpy as np
from mpi4py import MPI
from phoenix._comm.blocking import buffer_keys
from phoenix._transport.interface import PostedBuffers

if len(sys.argv) > 1:
    MPI.COMM_WORLD._context.driver.hosts = list(sys.argv[1])
comm = MPI.COMM_WORLD.Dup()
rank, size, driver = comm.rank, comm.size, comm._context.driver
N = (1 << 17) + 3  # doubles, which is just over 1 MiB
ROOT = size - 1

def block(source, dest=0, length=N):
    return np.arange(length) + 1e6 * source + 1e8 * dest

def blocks(pairs):
    return np.concatenate([block(*pair) for pair in pairs])

def finish():
    comm.Barrier()
    assert not driver.buffer_keys and not driver.transport._posted._buffers
    if rank == 0:
        print("done")
"""

LANDS = """
buffer_keys.PATIENCE_S = 1000  # so that a busy machine causes no copy, and a wait in vain is a hang
claimed, claim = [], PostedBuffers.claim

def noting(self, key, size_bytes):
    place = claim(self, key, size_bytes)
    if place is not None:
        claimed.append(np.frombuffer(place, np.uint8))
    return place

PostedBuffers.claim = noting
fill_by_reading = driver.transfers.fill_by_reading

def noting_single_copy(source, key, location):
    place = np.frombuffer(driver.transfers._posted[key][0], np.uint8)
    if has_read := fill_by_reading(source, key, location):
        claimed.append(place)
    return has_read

driver.transfers.fill_by_reading = noting_single_copy

def landed(call, expected, *send, spec=lambda out: out, **options):
    '''How many doubles the transport received straight into the call's receive buffer.'''
    out = np.zeros(len(expected))
    claimed.clear()
    if request := call(*send, spec(out), **options):
        request.Wait()
    assert np.array_equal(out, expected) or (rank != ROOT and "ather" in call.__name__ and options)
    return sum(each.nbytes for each in claimed if np.may_share_memory(each, out)) / 8

everyone, others = range(size), (size - 1) * N
by_source, for_each = blocks((s, 0) for s in everyone), blocks((rank, d) for d in everyone)
for_me = blocks((s, rank) for s in everyone)
for call in comm.Gather, comm.Igather:
    assert landed(call, by_source, block(rank), root=ROOT) == others * (rank == ROOT)
for call in comm.Scatter, comm.Iscatter:
    assert landed(call, block(ROOT, rank), for_each, root=ROOT) == N * (rank != ROOT)
for call in comm.Allgather, comm.Iallgather:
    assert landed(call, by_source, block(rank)) == others
for call in comm.Alltoall, comm.Ialltoall:
    assert landed(call, for_me, for_each) == others

# Only rank 0's block is large.
counts = [N, *[5] * (size - 1)]
uneven, counted = blocks((s, 0, counts[s]) for s in everyone), lambda out: [out, counts]
mine = block(rank, 0, counts[rank])
assert landed(comm.Gatherv, uneven, mine, spec=counted, root=ROOT) == N * (rank == ROOT)
assert landed(comm.Scatterv, mine, [uneven, counts], root=ROOT) == N * (rank == 0)
assert landed(comm.Allgatherv, uneven, mine, spec=counted) == N * (rank != 0)
assert landed(comm.Alltoallv, uneven, np.tile(mine, size), spec=counted) == N * (rank != 0)

for length in N, 4 * N, 16 * N:
    data = block(ROOT, 0, length)
    if rank == ROOT:
        comm.Bcast(data, ROOT)
    else:
        assert landed(comm.Bcast, data, root=ROOT) == length

# Whatever part of a result a rank does not combine for itself must land.
from phoenix._comm.collectives.reduce_ops import Combiner
combine, made = Combiner.combine, []
Combiner.combine = lambda *args, **options: made.append(combine(*args, **options)) or made[-1]
x, total = block(rank, 0, 8 * N), sum(block(s, 0, 8 * N) for s in everyone)
for call, options in (comm.Reduce, {"root": ROOT}), (comm.Allreduce, {}):
    out = np.full(8 * N, -1.0)
    claimed.clear(), made.clear()
    call(x, out, **options)
    if rank == ROOT or not options:
        assert np.array_equal(out, total)
        for each in (*claimed, *made):
            if np.may_share_memory(each, out):
                each.view(np.uint8)[:] = 0
        assert not out.any(), call
finish()
"""

CANNOT_BE_POSTED = """
buffer_keys.PATIENCE_S = 1000
everyone = range(size)
by_source, for_me = blocks((s, 0) for s in everyone), blocks((s, rank) for s in everyone)

data = blocks((rank, d) for d in everyone)
comm.Alltoall(MPI.IN_PLACE, data)
assert np.array_equal(data, for_me)

# The send buffer is the part of the receive buffer that is meant for another rank.
for call in comm.Allgather, comm.Gather:
    out = np.zeros((size, N))
    out[rank - 1] = block(rank)
    call(out[rank - 1], out)
    assert np.array_equal(out.ravel(), by_source) or (rank and call == comm.Gather)

with_gaps, out = MPI.DOUBLE.Create_resized(0, 16).Commit(), np.zeros(2 * size * N)
comm.Allgather(block(rank), [out, N, with_gaps])
assert np.array_equal(out[::2], by_source) and not out[1::2].any()

# There is more room than the block needs, and then less.
out = np.zeros(2 * N)
for length in N, 5:
    out[:] = 0
    comm.Scatter(blocks((0, d, length) for d in everyone), out)
    assert np.array_equal(out[:length], block(0, rank, length)) and not out[length:].any()
out[:] = 0
try:
    comm.Scatter(blocks((0, d) for d in everyone), out[: N - 1])
    raise AssertionError("no error")
except MPI.Exception as error:
    assert error.error_class == MPI.ERR_TRUNCATE and not out.any()
finish()
"""

# Each receiver calls the collective only after its sender has returned from it.
LATE_RECEIVER = """
def in_turn(first, call):
    if rank != first:
        comm.recv(source=first)
    call()
    if rank == first:
        comm.send(None, 1 - rank)

out, mine = np.zeros(2 * N), np.zeros(N)
in_turn(1, lambda: comm.Gather(block(rank), out))
assert rank or np.array_equal(out, blocks([(0, 0), (1, 0)]))
in_turn(0, lambda: comm.Scatter(blocks([(0, 0), (0, 1)]), mine))
assert np.array_equal(mine, block(0, rank))
finish()
"""


def run(jobs, source, size, *hosts):
    job = jobs.run("--mpi4py", "-n", size, jobs.program(COMMON + source), *hosts)
    assert job.stdout == "done\n", job


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4, 5))])
def test_large_arrays_land_in_the_receive_buffer(jobs, size):
    run(jobs, LANDS, size)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aab", "abbca"])
def test_they_land_on_several_hosts_too(jobs, hosts):
    run(jobs, LANDS, len(hosts), hosts)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_buffers_that_overlap_have_gaps_or_differ_in_size_get_the_right_bytes(jobs, size):
    run(jobs, CANNOT_BE_POSTED, size)


def test_a_sender_does_not_depend_on_its_receiver_calling(jobs):
    run(jobs, LATE_RECEIVER, 2)


# Rank 1 begins only when rank 0, its partner, has given the collective up and reused its arrays.
LATE_PARTNER = """
comm.alltoall([None] * size)
for length in 100_000, 500_000:
    mine, total, doomed = np.full(length, 7.0), np.zeros(length), comm.Dup()
    if rank == 1:
        comm.recv(source=0)
    try:
        doomed.Allreduce(mine, total, MPI.MAX if rank == 2 else MPI.SUM)
        raise AssertionError("no error")
    except MPI.Exception:
        mine[:] = total[:] = -1
    if rank == 0:
        comm.send(None, 1)
    comm.Alltoall(np.zeros(size * N), np.zeros(size * N))  # comes behind any late write
    assert (total == -1).all() and not driver.transfers._posted
print("unharmed", flush=True)
comm.Barrier()
comm.Abort(7)
"""


@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.slow)])
def test_nothing_lands_in_the_buffer_of_an_allreduce_that_has_failed(jobs, transport):
    program = jobs.program(COMMON + LATE_PARTNER)
    job = jobs.run("--mpi4py", "-n", 4, "--transport", transport, program, status=7)
    assert job.stdout == "unharmed\n" * 4
