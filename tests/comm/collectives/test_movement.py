"""The collectives that move values without combining them."""

import sys

import numpy as np
import pytest

from phoenix import _limits
from phoenix.errors import UsageError
from tests.support.collectives import SIZES, Group, bits, names, run

SLOW_MESSAGES = "gap=1e-3,latency=0,overhead=5e-4,byte=1e-6"

VALUES = {
    "empty": lambda seed: np.empty((0, 3), np.float32),
    "odd": lambda seed: np.arange(7, dtype=np.int16) + seed,
    "strided": lambda seed: (np.arange(60.0).reshape(6, 10) + seed)[::2, ::-3],
    "none": lambda seed: None,
    "unequal": lambda seed: [np.full(seed % 5 * 400, seed), "x" * (seed % 3), {"seed": (seed,)}],
}


def mixed(seed):
    """Each kind of value in turn, so that one call carries them all."""
    return list(VALUES.values())[seed % len(VALUES)](seed)


def large(seed):
    return np.random.default_rng(seed).random(70_001)


@pytest.mark.parametrize("algorithm", names("bcast"))
def test_bcast_from_every_root(algorithm):
    for size in SIZES:

        async def program(comm):
            return [
                await comm.bcast(mixed(root) if comm.rank == root else "unused", root, algorithm)
                for root in range(comm.size)
            ]

        assert bits(run(size, program)) == bits([[mixed(root) for root in range(size)]] * size)


@pytest.mark.parametrize("algorithm", names("bcast"))
@pytest.mark.parametrize("size", [2, 5, 6])
def test_bcast_of_values_longer_than_a_segment(algorithm, size):
    block = large(0)[:70_000].reshape(100, 700)
    assert block.nbytes > 2 * _limits.SEGMENT_BYTES
    for value in (
        large(1),
        block.T,
        block[:, ::2],
        {"a": large(2), "b": block[:13], "c": b"x" * 999},
    ):
        results = run(size, lambda comm, value=value: comm.bcast(value, 1, algorithm))
        assert bits(results) == bits([value] * size)


@pytest.mark.parametrize("algorithm", names("scatter"))
def test_scatter_from_every_root(algorithm):
    for size in SIZES:

        async def program(comm):
            items = [mixed(rank) for rank in range(comm.size)]
            return [
                await comm.scatter(items if comm.rank == root else None, root, algorithm)
                for root in range(comm.size)
            ]

        assert bits(run(size, program)) == bits([[mixed(rank)] * size for rank in range(size)])


@pytest.mark.parametrize("algorithm", names("gather"))
def test_gather_to_every_root(algorithm):
    for size in SIZES:

        async def program(comm):
            return [
                await comm.gather(mixed(comm.rank), root, algorithm) for root in range(comm.size)
            ]

        items = [mixed(rank) for rank in range(size)]
        expected = [
            [items if root == rank else None for root in range(size)] for rank in range(size)
        ]
        assert bits(run(size, program)) == bits(expected)


@pytest.mark.parametrize("algorithm", names("allgather"))
def test_allgather(algorithm):
    for size, make in [*((size, mixed) for size in SIZES), (5, large)]:
        results = run(size, lambda comm, make=make: comm.allgather(make(comm.rank), algorithm))
        assert bits(results) == bits([[make(rank) for rank in range(size)]] * size)


@pytest.mark.parametrize("algorithm", names("alltoall"))
def test_alltoall(algorithm):
    for size, make in [*((size, mixed) for size in SIZES), (3, large)]:
        table = [[make(31 * source + dest) for dest in range(size)] for source in range(size)]
        results = run(size, lambda comm, table=table: comm.alltoall(table[comm.rank], algorithm))
        assert bits(results) == bits([list(column) for column in zip(*table, strict=True)])


def test_auto_relays_small_items_and_sends_large_ones_directly():
    size = 16
    table = [[np.full(1, source * size + dest) for dest in range(size)] for source in range(size)]
    table[3][10] = table[15][0] = large(0)
    group = Group(size, prices=SLOW_MESSAGES)
    results = group.run(lambda comm: comm.alltoall(table[comm.rank]))
    assert bits(results) == bits([list(column) for column in zip(*table, strict=True)])
    assert group.messages == size * 4 + 2
    assert {pair for pair, sent in group.sent.items() if sent > 10_000} == {(3, 10), (15, 0)}


def test_auto_gathers_large_items_directly_where_ranks_share_peers():
    items = [large(rank) if rank == 13 else np.full(1, rank) for rank in range(16)]
    group = Group(16, peers=4, prices="latency=0,overhead=10e-6,gap=12e-6,copy=1e-9")
    assert bits(group.run(lambda comm: comm.gather(items[comm.rank]))[0]) == bits(items)
    assert group.messages == 16
    assert {pair for pair, sent in group.sent.items() if sent > 10_000} == {(13, 0)}


def test_nobody_leaves_a_barrier_before_all_have_entered():
    for size in SIZES:
        entered = []

        async def program(comm, entered=entered):
            entered.append(comm.rank)
            await comm.barrier()
            return len(entered)

        assert run(size, program, seed=size) == [size] * size


@pytest.mark.parametrize("algorithm", ["pipelined_tree", "split_binary", "scatter_allgather"])
def test_a_broadcast_in_segments_is_put_together_in_out(algorithm, monkeypatch):
    module = sys.modules["phoenix._comm.collectives.bcast"]
    made, make = [], module._packed_buffer
    monkeypatch.setattr(module, "_packed_buffer", lambda layout: made.append(1) or make(layout))
    x = np.arange(90_000.0).reshape(300, 300)

    def into(out, value=x):
        made.clear()
        return run(4, lambda comm: comm.bcast(value, 1, algorithm, out.copy("K")))

    assert bits(into(np.zeros_like(x))) == bits([x] * 4)
    assert not made
    # The bytes of an array in another order, or of another dtype, must not be taken as they are.
    assert bits(into(np.zeros_like(x), x.T)) == bits([x.T] * 4)
    assert bits(into(np.zeros_like(x).T)) == bits([x] * 4)
    assert made
    with pytest.raises(UsageError, match="does not fit"):
        run(2, lambda comm: comm.bcast(x, 0, algorithm, x.astype([float, int][comm.rank])))
