"""MPI's collectives on several hosts, in real processes."""

import pytest

from tests.support.hosts import Hosts

COMMON = """
import numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
driver = world._context.driver
MIB = 1 << 20

def as_if_on(hosts):
    real, driver.hosts = driver.hosts, list(hosts)
    comm = world.Dup()
    driver.hosts = real
    return comm

def value(comm, length):
    return np.random.default_rng(comm.rank).normal(size=length) * 10.0 ** (comm.rank % 4)

def results(comm, lengths, repeats):
    seen = []
    for length in lengths:
        for root in [comm.size - 1, *[0] * (repeats - 1)] * repeats:
            x, every = value(comm, length), np.zeros((comm.size, length))
            total, at_root, shared = np.zeros(length), np.zeros(length), x.copy()
            comm.Barrier()
            comm.Allreduce(x, total)
            comm.Reduce(x, at_root, root=root)
            comm.Bcast(shared, root)
            comm.Allgather(x, every)
            comm.Allreduce(MPI.IN_PLACE, x)
            seen += [each.tobytes() for each in (total, at_root, shared, every, x)]
            number, pair = float(value(comm, 1)[0]), lambda left, right: (left, right)
            seen += [comm.allreduce(number), comm.reduce(number, root=root)]
            seen += [comm.allreduce(comm.rank, pair), comm.bcast(number, root)]
    return seen
"""

# Calls are repeated, because the C extension takes a call over from its second time on.
SAME_BITS = """
from phoenix._comm.blocking.driver import NoFastPath
lengths = 1, 20, 1000
expected = results(world, lengths, 2), results(world, [MIB // 8 + 1], 1)
for hosts in sys.argv[1:]:
    comm = as_if_on(hosts)
    if hosts == sys.argv[-1] and world.rank % 2:  # compiled and pure ranks must work together
        driver.fast_path = NoFastPath()
    assert comm._context.network.hosts
    assert (results(comm, lengths, 2), results(comm, [MIB // 8 + 1], 1)) == expected, hosts
world.Barrier()
if world.rank == 0:
    print("same")
"""

CROSSINGS = """
crossed, send_frame = [], driver.send_frame

def counting(dest, frame, *lane):
    if driver.hosts[dest] != driver.hosts[world.rank]:
        crossed.extend(map(len, frame.buffers))
    return send_frame(dest, frame, *lane)

driver.send_frame = driver.transfers._send_frame = counting
x, every = value(world, MIB // 8), np.zeros((world.size, MIB // 8))
copies = []
for call in (
    lambda: world.Bcast(x.copy(), 1),
    lambda: world.Reduce(x, x.copy(), root=4),
    lambda: world.Allreduce(x, x.copy()),
    lambda: world.Allgather(x, every),
):
    crossed.clear()
    call()
    copies.append(world.allreduce(sum(crossed)) / MIB)
lengths = 1, 1000
for key in (world.rank, world.rank % 2):
    comm = world.Split(0, key)
    real, driver.hosts = driver.hosts, ["one"] * world.size
    on_one_host = world.Split(0, key)
    driver.hosts = real
    assert results(comm, lengths, 2) == results(on_one_host, lengths, 2)
if world.rank == 0:
    print(copies)
"""


@pytest.mark.parametrize(
    "placements",
    [
        ["aba", "abb"],
        pytest.param(["aabb", "abab", "abca"], marks=pytest.mark.slow),
        pytest.param(["aabbcc", "abbbba"], marks=pytest.mark.slow),
    ],
    ids=lambda placements: str(len(placements[0])),
)
def test_every_placement_gives_the_bits_of_one_host(jobs, placements):
    program = jobs.program("import sys" + COMMON + SAME_BITS)
    assert jobs.run("--mpi4py", "-n", len(placements[0]), program, *placements).stdout == "same\n"


@pytest.mark.slow
def test_only_what_must_crosses_between_two_real_hosts(jobs):
    program = jobs.program(COMMON + CROSSINGS)
    with Hosts(jobs) as hosts:
        launchers = hosts.start_mpi_job_on_two(program, ranks_each=3)
        for launcher in launchers:
            assert launcher.wait() == 0, launcher
        assert "".join(each.stdout for each in launchers) == "[1.0, 1.0, 2.0, 6.0]\n"
