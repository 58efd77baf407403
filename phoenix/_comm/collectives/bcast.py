"""bcast: every rank gets the root's value.

Only the root knows the size, so it chooses the algorithm. The others learn it from the first
message that reaches them.
"""

import math
from typing import Any

from phoenix import _limits
from phoenix._comm.collectives import packing
from phoenix._comm.collectives.algorithms import (
    AUTO,
    Algorithms,
    by_halves,
    once,
    per_level,
    per_rank,
)
from phoenix._comm.collectives.allgather import ring as ring_allgather
from phoenix._comm.collectives.allgather import ring_cost as allgather_cost
from phoenix._comm.collectives.arguments import Array, Out, begin, bytes_of, checked_root, result
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost, lg
from phoenix._comm.collectives.scatter import binomial as binomial_scatter
from phoenix._comm.collectives.scatter import binomial_cost as scatter_cost
from phoenix._comm.collectives.scatter import flat_cost
from phoenix._comm.collectives.schedules import (
    Tree,
    binary_steps,
    binary_tree,
    binomial_tree,
    chain_tree,
    even_slices,
    flat_tree,
)

BCAST = Algorithms("bcast")


async def bcast(
    channel: Channel, obj: Any, root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        begin(channel, BCAST, algorithm, out, f"root={root}, ")
        value = await spread(channel, obj, root, algorithm)
        return result(channel, value, out, is_input=channel.rank == root)


async def spread(channel: Channel, obj: Any, root: int, algorithm: str = AUTO) -> Any:
    """The root's value, over a channel that is already signed. The root gets `obj` itself."""
    if channel.rank != root:
        name, layout = await channel.learn_plan()
        run = BCAST.by_name[name].run
        if layout is None:
            return await run(channel, None, root)
        data = packing.room(layout)
        await run(channel, data, root)
        return packing.unpack(layout, data)
    if channel.size > 1:
        nbytes = bytes_of(obj) if algorithm == AUTO and channel.size > 2 else 0
        chosen = BCAST.choose(algorithm, channel.size, nbytes, channel.network)
        layout, data = packing.pack(obj) if chosen.run in _IN_PIECES else (None, obj)
        channel.plan = chosen.name, layout
        await chosen.run(channel, data, root)
    return obj


async def _down(channel: Channel, tree: Tree, value: Any) -> Any:
    if tree.parent is not None:
        value = await channel.recv(tree.parent)
    for child in tree.children:
        await channel.send(child, value)
    return value


@BCAST.add(flat_cost, per_rank)
async def flat(channel: Channel, value: Any, root: int) -> Any:
    """The root sends to each rank.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    return await _down(channel, flat_tree(channel.rank, channel.size, root), value)


def _binary_cost(p: int, n: float) -> Cost:
    depth = p.bit_length() - 1
    return Cost(depth, binary_steps(p) * n, p - 1, (p - 1) * n, gaps=binary_steps(p) - depth)


@BCAST.add(_binary_cost, once, name="range")
async def range_broadcast(channel: Channel, value: Any, root: int) -> Any:
    """The runtime's broadcast: a binary tree over the peers that hold the ranks at this moment,
    which forwards without waiting for the ranks.

    Hockney  2 lg p (a + nb), where p counts peers
    LogGP    lg p (L + 2o + g + 2nG)
    """
    if channel.rank != root:
        return await channel.recv(root, aside=True)
    await channel.send_to_all(value)
    return value


def binomial_cost(p: int, n: float) -> Cost:
    return Cost(lg(p), lg(p) * n, p - 1, (p - 1) * n)


@BCAST.add(binomial_cost, by_halves)
async def binomial(channel: Channel, value: Any, root: int) -> Any:
    """The ranks that have the value double at each step.

    Hockney  lg p (a + nb)
    LogGP    lg p (L + 2o + nG)
    """
    return await _down(channel, binomial_tree(channel.rank, channel.size, root), value)


@BCAST.add(_binary_cost, per_level)
async def binary(channel: Channel, value: Any, root: int) -> Any:
    """Each rank passes the value to two others.

    Hockney  2 lg p (a + nb)
    LogGP    lg p (L + 2o + g + 2nG)
    """
    return await _down(channel, binary_tree(channel.rank, channel.size, root), value)


def _chain_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p - 1, (p - 1) * n)


# The peers of an unsegmented chain work one after another, not side by side as the model has it.
@BCAST.add(_chain_cost, per_rank)
async def chain(channel: Channel, value: Any, root: int) -> Any:
    """Each rank passes the value to the next.

    Hockney  (p-1)(a + nb)
    LogGP    (p-1)(L + 2o + nG)
    """
    return await _down(channel, chain_tree(channel.rank, channel.size, root), value)


def _segments(n: float) -> int:
    return max(math.ceil(n / _limits.SEGMENT_BYTES), 1)


def _pipelined(first: Cost, segments: int, fan_out: int, n: float) -> Cost:
    """The first segment's cost, and that of the others which follow it out of the root."""
    rest = segments - 1
    sends = rest * fan_out
    following = Cost(0, sends * n / segments, rest * first.messages, rest * first.volume, sends)
    cost = first.then(following)._replace(copied=n)
    # A rank that passes segments on receives one while it sends another.
    return cost._replace(swaps=rest, swapped=rest * n / segments) if first.hops > 1 else cost


async def _pipeline(channel: Channel, tree: Tree, data: Array) -> None:
    for part in even_slices(len(data), _segments(len(data))):
        segment = await _down(channel, tree, data[part])
        if tree.parent is not None:
            data[part] = segment


@BCAST.add(lambda p, n: _pipelined(_chain_cost(p, n / _segments(n)), _segments(n), 1, n), once)
async def pipelined_chain(channel: Channel, data: Array, root: int) -> None:
    """A chain, in s segments.

    Hockney  (p + s - 2)(a + n/s b)
    LogGP    (p-1)(L + 2o) + (s-1) g + (p + s - 2) n/s G
    """
    await _pipeline(channel, chain_tree(channel.rank, channel.size, root), data)


@BCAST.add(
    lambda p, n: _pipelined(_binary_cost(p, n / _segments(n)), _segments(n), min(p - 1, 2), n),
    per_level,
)
async def pipelined_tree(channel: Channel, data: Array, root: int) -> None:
    """A binary tree, in s segments.

    Hockney  2(lg p + s - 1)(a + n/s b)
    LogGP    lg p (L + 2o + g) + 2(s-1) g + 2(lg p + s - 1) n/s G
    """
    await _pipeline(channel, binary_tree(channel.rank, channel.size, root), data)


def _split_binary_cost(p: int, n: float) -> Cost:
    swap = Cost(1, n / 2, p - 1, (p - 1) * n / 2, copied=n)
    return _binary_cost(p, n / 2).then(swap.both_ways() if p > 2 else swap)


@BCAST.add(_split_binary_cost, per_rank)
async def split_binary(channel: Channel, data: Array, root: int) -> None:
    """Half goes down each side of a binary tree, and then the sides swap.

    Hockney  (2 lg p + 1)(a + n/2 b)
    LogGP    lg p (L + 2o + g + nG) + L + 2o + n/2 G
    """
    size = channel.size
    tree = binary_tree(channel.rank, size, root)
    first, second = even_slices(len(data), 2)
    place, on_left = (channel.rank - root) % size, size // 2
    if place == 0:
        for child, half in zip(tree.children, (first, second), strict=False):
            await channel.send(child, data[half])
        if size % 2 == 0:  # the last rank on the left has no partner on the right
            await channel.send((root + on_left) % size, data[second])
        return
    mine, other = (first, second) if place <= on_left else (second, first)
    partner = (channel.rank + (on_left if place <= on_left else -on_left)) % size
    data[mine] = await _down(channel, tree, None)
    if partner != root:
        await channel.send(partner, data[mine])
    data[other] = await channel.recv(partner)


@BCAST.add(
    lambda p, n: scatter_cost(p, n / p).then(allgather_cost(p, n / p))._replace(copied=n), once
)
async def scatter_allgather(channel: Channel, data: Array, root: int) -> None:
    """Van de Geijn's: a binomial scatter, then a ring allgather.

    Hockney  (lg p + p - 1) a + 2 (p-1)/p nb
    LogGP    (lg p + p - 1)(L + 2o) + 2 (p-1)/p nG
    """
    parts = even_slices(len(data), channel.size)
    mine = await binomial_scatter(channel, [data[part] for part in parts], root)
    pieces = await ring_allgather(channel, mine)
    if channel.rank != root:
        for part, piece in zip(parts, pieces, strict=True):
            data[part] = piece


# These work on a value's bytes, and fill them in on every rank but the root.
_IN_PIECES = (pipelined_chain, pipelined_tree, split_binary, scatter_allgather)
