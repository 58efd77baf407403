"""The phases that reductions share, on a hypercube and on a ring."""

from collections.abc import Awaitable, Callable

import numpy as np

from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost
from phoenix._comm.collectives.operations import Combiner, Vector, sliceable
from phoenix._comm.collectives.schedules import Hypercube, cube_counts

# One step of recursive halving: the partner, the part kept and the part given up.
Halving = tuple[int, slice, slice]
# Gives a partner a vector and gets one back, which it may put in the place offered, if any.
Swap = Callable[[Channel, int, Vector, Vector], Awaitable[Vector]]


async def by_messages(channel: Channel, partner: int, vector: Vector, place: Vector) -> Vector:
    await channel.send(partner, vector)
    return await channel.recv(partner)


def fold_cost(p: int, n: float, combined: bool = False) -> Cost:
    """One message between each spare rank and its mate."""
    _, _, spare = cube_counts(p)
    step = min(spare, 1)
    return Cost(step, step * n, spare, spare * n, combined=step * n * combined)


async def fold_in(channel: Channel, cube: Hypercube, vector: Vector, op: Combiner) -> Vector:
    """Bring a spare rank's vector into its mate's."""
    if cube.mate is None:
        return vector
    if cube.is_spare:
        await channel.send(cube.mate, vector)
        return None
    return op.combine(vector, await channel.recv(cube.mate), channel.rank < cube.mate)


async def fold_out(channel: Channel, cube: Hypercube, vector: Vector) -> Vector:
    """Share a result with the spare rank."""
    if cube.mate is None:
        return vector
    if cube.is_spare:
        return await channel.recv(cube.mate)
    await channel.send(cube.mate, vector)
    return vector


def halving_cost(p: int, n: float) -> Cost:
    dimensions, corners, _ = cube_counts(p)
    sent = n * (corners - 1) / corners
    exchanges = Cost(dimensions, sent, corners * dimensions, corners * sent, combined=sent)
    return fold_cost(p, n, combined=True).then(exchanges.both_ways())


async def halve(
    channel: Channel,
    cube: Hypercube,
    vector: Vector,
    op: Combiner,
    room: Vector,
    swap: Swap = by_messages,
) -> list[Halving]:
    """Reduce-scatter by recursive halving, which leaves this rank's part of the result in `room`.

    The nearest partner comes first. That keeps rank order, and the largest messages within a peer.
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
        is_free = type(room) is np.ndarray and not np.may_share_memory(room, vector)
        arrived = await swap(channel, partner, theirs, room[kept] if is_free else None)
        vector = op.combine(mine, arrived, is_lower, into=room[kept])
        room[kept] = vector  # needed for a list, whose slices are copies
        start = kept.start
        steps.append((partner, kept, given))
    return steps


def ring_cost(p: int, n: float) -> Cost:
    sent = n * (p - 1) / p
    return Cost(p - 1, sent, p * (p - 1), p * sent, combined=sent).both_ways()


async def reduce_around_ring(channel: Channel, blocks: list[Vector], op: Combiner) -> Vector:
    """Block i starts at rank i + 1, and takes in each rank's share on its way round to rank i."""
    rank, size = channel.rank, channel.size
    partial = blocks[rank - 1]
    for step in range(1, size):
        await channel.send((rank + 1) % size, partial, give=step > 1)
        arrived = await channel.recv((rank - 1) % size)
        partial = op.combine(blocks[rank - 1 - step], arrived, mine_first=False)
    return partial
