"""The building blocks that reduce, allreduce and reduce_scatter share, with their costs.

These are the folding of extra ranks into a hypercube (see `Hypercube`), and reduce-scatter by
recursive halving and around a ring.
"""

from collections.abc import Awaitable, Callable

import numpy as np

from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost
from phoenix._comm.collectives.reduce_ops import Combiner, Vector, sliceable
from phoenix._comm.collectives.trees_and_hypercubes import Hypercube, hypercube_counts

# One step of recursive halving: the partner, the slice that this rank kept, and the slice that it
# gave to the partner.
HalvingStep = tuple[int, slice, slice]
# Sends a vector to a partner and returns the partner's. The last arguments are a buffer as large as
# that, and whether the function may receive into it.
SendRecv = Callable[[Channel, int, Vector, Vector, bool], Awaitable[Vector]]


async def send_recv(
    channel: Channel, partner: int, vector: Vector, into: Vector, is_free: bool
) -> Vector:
    await channel.send(partner, vector)
    return await channel.recv(partner)


def fold_cost(p: int, n: float, combined: bool = False) -> Cost:
    """Return the cost of `fold_out`, or with `combined` of `fold_in`. It is 0 if p is 2^k."""
    _, _, extra = hypercube_counts(p)
    step = min(extra, 1)
    return Cost(step, step * n, extra, extra * n, combined=step * n * combined)


async def fold_in(channel: Channel, cube: Hypercube, vector: Vector, op: Combiner) -> Vector:
    """Reduce the vectors to a power-of-two number, by combining those of some pairs of ranks.

    In each pair, the `Hypercube`'s extra rank sends its vector and returns None, and the other rank
    returns the combination. A rank that is in no pair returns its vector unchanged.
    """
    if cube.fold_partner is None:
        return vector
    if cube.is_extra:
        await channel.send(cube.fold_partner, vector)
        return None
    theirs = await channel.recv(cube.fold_partner)
    return op.combine(vector, theirs, channel.rank < cube.fold_partner)


async def fold_out(
    channel: Channel, cube: Hypercube, vector: Vector, like: Vector, place: Vector
) -> Vector:
    """Send the result back to the ranks that `fold_in` left out, and return it on every rank.

    `like` and `place` are as in `Channel.recv_in_place`.
    """
    if cube.fold_partner is None:
        return vector
    if cube.is_extra:
        return await channel.recv_in_place(cube.fold_partner, like, place)
    await channel.send_in_place(cube.fold_partner, vector)
    return vector


def halving_cost(p: int, n: float) -> Cost:
    dimensions, corners, _ = hypercube_counts(p)
    sent = n * (corners - 1) / corners
    exchanges = Cost(dimensions, sent, corners * dimensions, corners * sent, combined=sent)
    return fold_cost(p, n, combined=True).then(exchanges.both_ways())


async def reduce_by_halving(
    channel: Channel,
    cube: Hypercube,
    vector: Vector,
    op: Combiner,
    total: Vector,
    swap: SendRecv = send_recv,
) -> list[HalvingStep]:
    """Reduce-scatter by recursive halving, which leaves this rank's slice of the result in `total`.

    At each step a rank sends half of its current slice to a partner, and combines the other half
    with what the partner sends. The nearest partner comes first, which keeps the combining in rank
    order and the largest messages inside a peer. Returns the steps, so that the caller can retrace
    them to gather the slices.
    """
    vector = await fold_in(channel, cube, sliceable(vector), op)
    steps = []
    start = 0
    for partner in cube.partners:
        is_lower = channel.rank < partner
        middle, end = start + len(vector) // 2, start + len(vector)
        lower = slice(start, middle), vector[: middle - start]
        upper = slice(middle, end), vector[middle - start :]
        (kept, mine), (given, theirs) = (lower, upper) if is_lower else (upper, lower)
        is_free = type(total) is np.ndarray and not np.may_share_memory(total, vector)
        arrived = await swap(channel, partner, theirs, total[kept], is_free)
        vector = op.combine(mine, arrived, is_lower, into=total[kept])
        total[kept] = vector  # needed for a list, whose slices are copies
        start = kept.start
        steps.append((partner, kept, given))
    return steps


def ring_cost(p: int, n: float) -> Cost:
    sent = n * (p - 1) / p
    return Cost(p - 1, sent, p * (p - 1), p * sent, combined=sent).both_ways()


async def reduce_around_ring(channel: Channel, blocks: list[Vector], op: Combiner) -> Vector:
    """Reduce-scatter around a ring, and return this rank's fully reduced block.

    Block i starts at rank i + 1. Each rank on the way adds its own share, until the block reaches
    rank i.
    """
    rank, size = channel.rank, channel.size
    partial = blocks[rank - 1]
    for step in range(1, size):
        await channel.send((rank + 1) % size, partial, give=step > 1)
        arrived = await channel.recv((rank - 1) % size)
        partial = op.combine(blocks[rank - 1 - step], arrived, mine_first=False)
    return partial
