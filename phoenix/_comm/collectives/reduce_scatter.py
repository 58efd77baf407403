"""reduce_scatter: rank i gets the reduction of all ranks' i-th blocks."""

from typing import Any
from zlib import crc32

import numpy as np

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, by_halves, once
from phoenix._comm.collectives.arguments import Out, checked_items, describe
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost
from phoenix._comm.collectives.operations import (
    Combiner,
    Op,
    Vector,
    agreed_bytes,
    begin_reduction,
    operation,
    reduced,
)
from phoenix._comm.collectives.phases import fold_cost, reduce_around_ring, ring_cost
from phoenix._comm.collectives.schedules import cube_counts, even_slices, hypercube, subcube_sizes

REDUCE_SCATTER = Algorithms("reduce_scatter")


async def reduce_scatter(
    channel: Channel, x: Any, op: Op = "sum", algorithm: str = AUTO, out: Out = None
) -> Any:
    """`x` is a list with a block for each rank, or an array to cut as `numpy.array_split` does."""
    with channel:
        op = operation(op)
        is_array = isinstance(x, np.ndarray) and x.ndim > 0
        if is_array:
            items = [x[part] for part in even_slices(len(x), channel.size)]
        else:
            items = checked_items(channel, "reduce_scatter", x)
        blocks, kinds = zip(*map(op.vector, items), strict=True)
        agreed = describe(x) if is_array and op.elementwise else _summarise(kinds)
        nbytes = sum(map(agreed_bytes, blocks))
        chosen = begin_reduction(channel, REDUCE_SCATTER, algorithm, out, op, agreed, nbytes)
        total = await chosen.run(channel, list(blocks), op)
        return reduced(channel, total, items[channel.rank], out, channel.size == 1)


def _summarise(kinds: tuple[str, ...]) -> str:
    if len(set(kinds)) == 1:
        return f"blocks of {kinds[0]}"
    listed = ", ".join(kinds)
    if len(kinds) <= 8:
        return f"blocks [{listed}]"
    return (
        f"blocks [{kinds[0]}, ...] whose shapes and dtypes have checksum {crc32(listed.encode())}"
    )


def _recursive_halving_cost(p: int, n: float) -> Cost:
    steps, corners, _ = cube_counts(p)
    sent = sum(subcube_sizes(p)) * n / p
    exchanges = Cost(steps, sent, corners * steps, (corners - 1) * n, combined=sent)
    return fold_cost(p, n, combined=True).then(exchanges.both_ways()).then(fold_cost(p, n / p))


@REDUCE_SCATTER.add(_recursive_halving_cost, by_halves)
async def recursive_halving(channel: Channel, blocks: list[Vector], op: Combiner) -> Vector:
    """Each step gives up the blocks that belong on the partner's side.

    Hockney  lg p a + (p-1)/p n (b + y)
    LogGP    lg p (L + 2o) + (p-1)/p n (G + y)
    """
    rank = channel.rank
    cube = hypercube(rank, channel.size)
    held = dict(enumerate(blocks))

    async def take_in(other: int) -> None:
        for dest, theirs in zip(list(held), await channel.recv(other), strict=True):
            held[dest] = op.combine(held[dest], theirs, rank < other)

    if cube.mate is not None:
        if cube.is_spare:
            await channel.send(cube.mate, blocks)
            return await channel.recv(cube.mate)
        await take_in(cube.mate)
    for dimension, partner in enumerate(cube.partners):
        given = [held.pop(dest) for dest in list(held) if cube.is_across(dest, dimension)]
        await channel.send(partner, given)
        await take_in(partner)
    if cube.mate is not None:
        await channel.send(cube.mate, held[cube.mate])
    return held[rank]


@REDUCE_SCATTER.add(ring_cost, once, in_rank_order=False)
async def ring(channel: Channel, blocks: list[Vector], op: Combiner) -> Vector:
    """Each block goes once around the ring.

    Hockney  (p-1) a + (p-1)/p n (b + y)
    LogGP    (p-1)(L + 2o) + (p-1)/p n (G + y)
    """
    return await reduce_around_ring(channel, blocks, op)
