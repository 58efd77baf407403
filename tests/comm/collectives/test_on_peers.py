"""The collectives over the real runtime, on the simulated network."""

import numpy as np
import pytest

import phoenix
from phoenix._codec.fingerprint import fingerprint
from phoenix._comm.collectives import ALGORITHMS
from phoenix._comm.collectives.cost_model import VARIABLE
from phoenix._limits import MIB
from phoenix.errors import DeadlockError, MismatchError
from phoenix.testing._simulation import Simulation
from tests.support.collectives import SIZES, names, run
from tests.support.ranks import run_on, run_ranks

EVERY = [(collective, name) for collective in ALGORITHMS for name in names(collective)]


async def call(comm, collective, algorithm):
    """A digest of the result's bits, on values whose sum depends on the order."""
    arguments = {"algorithm": algorithm}
    if collective in ("bcast", "scatter", "gather", "reduce"):
        arguments["root"] = len(algorithm) % comm.size
    x = np.random.default_rng(comm.rank).normal(size=(comm.size, 301))[:, ::2]
    result = await getattr(comm, collective)(*[x] * (collective != "barrier"), **arguments)
    return fingerprint(result)


class Everything(phoenix.Rank):
    async def setup(self):
        self.digests = []

    async def step(self):
        self.digests.append(await call(self.comm, *EVERY[len(self.digests)]))
        return len(self.digests) < len(EVERY)

    async def finish(self):
        return self.digests


async def everything_in_memory(comm):
    return [await call(comm, *pair) for pair in EVERY]


@pytest.mark.parametrize(
    "size",
    [size if size in (3, 6) else pytest.param(size, marks=pytest.mark.slow) for size in SIZES],
)
def test_every_algorithm_gives_the_same_bits_under_churn(size):
    expected = run(size, everything_in_memory)
    moves = 0
    for peers in 1, 3:
        simulation = Simulation(peers, churn=True, seed=size)
        assert run_on(simulation, Everything, size=size) == expected
        moves += simulation.moves
    assert moves


def wire_bytes(program, peers, size):
    simulation = Simulation(peers)
    run_on(simulation, program, size=size)
    return simulation.traffic.bytes.total()


@pytest.mark.parametrize(("peers", "limit"), [(2, 1.25), (3, 2.5), (4, 1.25)])
def test_many_ranks_a_peer_put_little_more_on_the_wire(peers, limit):
    async def program(comm):
        await comm.allreduce(np.ones(MIB // 8))

    assert MIB < wire_bytes(program, peers, 64) <= limit * wire_bytes(program, peers, peers)


@pytest.mark.parametrize("peers", [2, 3, 5])
def test_the_range_broadcast_sends_one_copy_for_each_other_peer(peers):
    async def program(comm):
        await comm.bcast(np.ones(MIB // 8), root=4, algorithm="range")

    volume = ALGORITHMS["bcast"].by_name["range"].cost(peers, MIB).volume
    assert wire_bytes(program, peers, 17) == pytest.approx(volume, rel=0.01)


def test_a_job_chooses_by_the_prices_that_it_was_given(monkeypatch):
    async def program(comm):
        await comm.allreduce(np.ones(MIB // 8))

    monkeypatch.setenv(VARIABLE, "latency=1")
    assert wire_bytes(program, 4, 4) == pytest.approx(8 * MIB, rel=0.01)  # butterfly
    monkeypatch.setenv(VARIABLE, "byte=1")
    assert wire_bytes(program, 4, 4) == pytest.approx(6 * MIB, rel=0.01)  # Rabenseifner's


@pytest.mark.parametrize(
    ("root_of", "error"),
    [(lambda rank: rank, MismatchError), (lambda rank: 1 - rank, DeadlockError)],
)
def test_different_roots_end_the_job_with_both_sides_named(root_of, error):
    async def program(comm):
        await comm.bcast("value", root_of(comm.rank))

    with pytest.raises(error) as caught:
        run_ranks(program, size=2)
    assert "bcast(root=0" in str(caught.value)
    assert "bcast(root=1" in str(caught.value)
