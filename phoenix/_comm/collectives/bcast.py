"""The broadcast collective, which gives every rank the root's value.

Only the root knows the value's size, so the root chooses the algorithm. Every message carries that
choice, and the other ranks learn it from the first message that reaches them.
"""

import math
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._comm.collectives.allgather import post_for_ring
from phoenix._comm.collectives.allgather import ring as ring_allgather
from phoenix._comm.collectives.allgather import ring_cost as allgather_cost
from phoenix._comm.collectives.arguments import (
    Array,
    Out,
    begin_collective,
    checked_root,
    empty_array,
    finish_value,
    wire_bytes,
)
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, NetworkModel, lg
from phoenix._comm.collectives.host_trees import TreeShape, spreading_tree
from phoenix._comm.collectives.scatter import binomial as binomial_scatter
from phoenix._comm.collectives.scatter import binomial_cost as scatter_cost
from phoenix._comm.collectives.scatter import flat_cost
from phoenix._comm.collectives.selection import (
    AUTO,
    BY_HOST,
    Algorithm,
    AlgorithmFunction,
    AlgorithmTable,
    once_per_peer,
    per_cut_of_halves,
    per_level,
    per_rank,
)
from phoenix._comm.collectives.trees_and_hypercubes import (
    Tree,
    binary_steps,
    binary_tree,
    binomial_tree,
    chain_tree,
    even_slices,
    flat_tree,
)

BCAST = AlgorithmTable("bcast")

# Describes a value that `_pack` has turned into one array of bytes: the encoded body if that is
# kept out of the array, and the length of each part in the array.
_PackedLayout: TypeAlias = tuple[bytes | None, tuple[int, ...]]

_SHORT_BODY = 256  # the most bytes of encoded body that may travel in the layout
_ALIGNMENT = 64  # each packed part starts at a multiple of this


async def bcast(
    channel: Channel, obj: Any, root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        begin_collective(channel, BCAST, algorithm, out, f"root={root}, ")
        value = await run_bcast(channel, obj, root, algorithm, out)
        return finish_value(channel, value, out, is_input=channel.rank == root)


async def run_bcast(
    channel: Channel, obj: Any, root: int, algorithm: str = AUTO, out: Out = None
) -> Any:
    """Run a broadcast after the caller's `Channel.sign`. The root gets `obj` itself back.

    A value that comes in segments is put together in `out` if it fits, and `out` is then returned.
    """
    if channel.rank != root:
        if out is not None and channel.can_post(out):
            _post_out(channel, root, algorithm, out)
        name, layout = await channel.learn_plan()
        run = algorithm_called(name)
        if layout is None:
            return await run(channel, None, root)
        if (data := _packed_in(out, layout)) is not None:
            await run(channel, data, root)
            return out
        data = _packed_buffer(layout)
        await run(channel, data, root)
        return _unpack(layout, data)
    if channel.size > 1:
        await send_bcast(channel, obj, _choose(channel, obj, algorithm))
    return obj


def _choose(channel: Channel, obj: Any, algorithm: str) -> str:
    nbytes = wire_bytes(obj) if algorithm == AUTO and channel.size > 2 else 0
    return BCAST.choose(algorithm, channel.size, nbytes, channel.network).name


def _post_out(channel: Channel, root: int, algorithm: str, out: Array) -> None:
    """Post `out` for the messages that will come if the root's value is an array just like it.

    The plan is part of every message, so nothing lands in `out` if the root has another plan.
    """
    rank, size = channel.rank, channel.size
    name = _choose(channel, out, algorithm)
    layout, data = _pack(out) if is_segmented(name) else (None, out)
    if layout is not None and _packed_in(out, layout) is None:
        return
    channel.plan = name, layout
    if name == "range":
        channel.post_aside(root, out, is_to_all=True)
    elif name == "scatter_allgather":
        is_scattered_first = binomial_tree(rank, size, root).parent == (rank - 1) % size
        pieces = [data[part] for part in even_slices(len(data), size)]
        post_for_ring(channel, pieces, int(is_scattered_first))
    elif name == "split_binary":
        parent = binary_tree(rank, size, root).parent
        assert parent is not None
        mine, other, partner = _halves(channel, len(data), root)
        channel.post(parent, data[mine])
        channel.post(partner, data[other], int(partner == parent))
    elif (parent := tree_of(name, channel, root).parent) is not None:
        parts = [slice(None)] if layout is None else _segments(len(data))
        for skip, part in enumerate(parts):
            channel.post(parent, out if layout is None else data[part], skip)


async def send_bcast(channel: Channel, obj: Any, name: str) -> None:
    """The root's side of a broadcast by the algorithm that `BCAST.choose` has named."""
    layout, data = _pack(obj) if is_segmented(name) else (None, obj)
    channel.plan = name, layout
    await algorithm_called(name)(channel, data, channel.rank)


def algorithm_called(name: str) -> AlgorithmFunction:
    """Return the algorithm that a broadcast's plan names."""
    return partial(_bcast_by_host, name) if name.endswith(BY_HOST) else BCAST.by_name[name].run


async def _forward_down(channel: Channel, tree: Tree, value: Any) -> Any:
    """Receive the value from this rank's parent, if any, and send it to each child."""
    if tree.parent is not None:
        value = await channel.recv(tree.parent)
    for child in tree.children:
        await channel.send(child, value)
    return value


@BCAST.add(flat_cost, per_rank)
async def flat(channel: Channel, value: Any, root: int) -> Any:
    """Linear broadcast: the root sends to each rank in turn.

    No rank has to forward, so it wins for small values on few ranks.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    return await _forward_down(channel, flat_tree(channel.rank, channel.size, root), value)


def _binary_cost(p: int, n: float) -> Cost:
    depth = p.bit_length() - 1
    return Cost(depth, binary_steps(p) * n, p - 1, (p - 1) * n, gaps=binary_steps(p) - depth)


@BCAST.add(_binary_cost, once_per_peer, name="range")
async def range_broadcast(channel: Channel, value: Any, root: int) -> Any:
    """The runtime's own broadcast, down a binary tree of the peers that hold the ranks.

    Each peer gets one copy and forwards it without waiting for its ranks to enter the collective,
    so it wins when ranks share peers.

    Hockney  2 lg p (a + nb), where p counts peers
    LogGP    lg p (L + 2o + g + 2nG)
    """
    if channel.rank != root:
        return await channel.recv(root, aside=True)
    await channel.send_to_all(value)
    return value


def binomial_cost(p: int, n: float) -> Cost:
    return Cost(lg(p), lg(p) * n, p - 1, (p - 1) * n)


@BCAST.add(binomial_cost, per_cut_of_halves)
async def binomial(channel: Channel, value: Any, root: int) -> Any:
    """Binomial tree: at each step, every rank that has the value sends it to one that has not.

    It takes the fewest steps, so it suits small values on many ranks.

    Hockney  lg p (a + nb)
    LogGP    lg p (L + 2o + nG)
    """
    return await _forward_down(channel, binomial_tree(channel.rank, channel.size, root), value)


@BCAST.add(_binary_cost, per_level)
async def binary(channel: Channel, value: Any, root: int) -> Any:
    """Binary tree: each rank passes the value on to two others.

    No rank sends more than twice, which suits small values when a send costs little beside the
    latency.

    Hockney  2 lg p (a + nb)
    LogGP    lg p (L + 2o + g + 2nG)
    """
    return await _forward_down(channel, binary_tree(channel.rank, channel.size, root), value)


def _chain_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p - 1, (p - 1) * n)


# The model assumes that peers work in parallel, but in an unsegmented chain they work one after
# another. `per_rank` makes up for that.
@BCAST.add(_chain_cost, per_rank)
async def chain(channel: Channel, value: Any, root: int) -> Any:
    """Chain: each rank passes the whole value on to the next.

    It is the slowest beyond a few ranks, and is the baseline for `pipelined_chain`.

    Hockney  (p-1)(a + nb)
    LogGP    (p-1)(L + 2o + nG)
    """
    return await _forward_down(channel, chain_tree(channel.rank, channel.size, root), value)


def segment_count(n: float) -> int:
    return max(math.ceil(n / _limits.SEGMENT_BYTES), 1)


def _pipelined_cost(first: Cost, segments: int, fan_out: int, n: float) -> Cost:
    """Return the cost of a pipeline, given the cost `first` of its first segment alone.

    Each later segment adds the time that the root takes to send it to its `fan_out` children.
    """
    rest = segments - 1
    sends = rest * fan_out
    following = Cost(0, sends * n / segments, rest * first.messages, rest * first.volume, sends)
    cost = first.then(following)._replace(copied=n)
    # A rank that passes segments on receives one while it sends another.
    return cost._replace(swaps=rest, swapped=rest * n / segments) if first.hops > 1 else cost


def _segments(length: int) -> list[slice]:
    return list(even_slices(length, segment_count(length)))


async def _pipeline(channel: Channel, tree: Tree, data: Array) -> None:
    """Send `data` down the tree in segments, so that all levels of the tree work at once."""
    for part in _segments(len(data)):
        segment = await _forward_down(channel, tree, data[part])
        if tree.parent is not None:
            data[part] = segment


@BCAST.add(
    lambda p, n: _pipelined_cost(_chain_cost(p, n / segment_count(n)), segment_count(n), 1, n),
    once_per_peer,
)
async def pipelined_chain(channel: Channel, data: Array, root: int) -> None:
    """Pipelined chain: the value goes down a chain in s segments.

    Each rank sends every byte only once, so it wins for very large values, where the time to fill
    the pipeline matters little.

    Hockney  (p + s - 2)(a + n/s b)
    LogGP    (p-1)(L + 2o) + (s-1) g + (p + s - 2) n/s G
    """
    await _pipeline(channel, chain_tree(channel.rank, channel.size, root), data)


@BCAST.add(
    lambda p, n: _pipelined_cost(
        _binary_cost(p, n / segment_count(n)), segment_count(n), min(p - 1, 2), n
    ),
    per_level,
)
async def pipelined_tree(channel: Channel, data: Array, root: int) -> None:
    """Pipelined binary tree: the value goes down a binary tree in s segments.

    The pipeline fills sooner than a chain's but each rank sends every byte twice, so it suits
    fairly large values on many ranks.

    Hockney  2(lg p + s - 1)(a + n/s b)
    LogGP    lg p (L + 2o + g) + 2(s-1) g + 2(lg p + s - 1) n/s G
    """
    await _pipeline(channel, binary_tree(channel.rank, channel.size, root), data)


def _split_binary_cost(p: int, n: float) -> Cost:
    swap = Cost(1, n / 2, p - 1, (p - 1) * n / 2, copied=n)
    return _binary_cost(p, n / 2).then(swap.both_ways() if p > 2 else swap)


def _halves(channel: Channel, length: int, root: int) -> tuple[slice, slice, int]:
    """For `split_binary`: the half from this rank's parent, the other half, and who sends that."""
    first, second = even_slices(length, 2)
    size, on_left = channel.size, channel.size // 2
    if (channel.rank - root) % size <= on_left:
        return first, second, (channel.rank + on_left) % size
    return second, first, (channel.rank - on_left) % size


@BCAST.add(_split_binary_cost, per_rank)
async def split_binary(channel: Channel, data: Array, root: int) -> None:
    """Split binary tree: each subtree of the root gets half of the value, and then they swap.

    Each rank of the left subtree exchanges halves with a rank of the right. That halves the bytes
    on the tree's path for one more step, which suits values of medium size.

    Hockney  (2 lg p + 1)(a + n/2 b)
    LogGP    lg p (L + 2o + g + nG) + L + 2o + n/2 G
    """
    size = channel.size
    tree = binary_tree(channel.rank, size, root)
    if channel.rank == root:
        first, second = even_slices(len(data), 2)
        for child, half in zip(tree.children, (first, second), strict=False):
            await channel.send(child, data[half])
        if size % 2 == 0:  # the last rank on the left has no partner on the right
            await channel.send((root + size // 2) % size, data[second])
        return
    mine, other, partner = _halves(channel, len(data), root)
    data[mine] = await _forward_down(channel, tree, None)
    if partner != root:
        await channel.send(partner, data[mine])
    data[other] = await channel.recv(partner)


@BCAST.add(
    lambda p, n: scatter_cost(p, n / p).then(allgather_cost(p, n / p))._replace(copied=n),
    once_per_peer,
)
async def scatter_allgather(channel: Channel, data: Array, root: int) -> None:
    """Van de Geijn's algorithm: a binomial scatter of p pieces, and then a ring allgather.

    The path carries only about twice the value however many ranks there are, so it suits large
    values.

    Hockney  (lg p + p - 1) a + 2 (p-1)/p nb
    LogGP    (lg p + p - 1)(L + 2o) + 2 (p-1)/p nG
    """
    parts = even_slices(len(data), channel.size)
    mine = await binomial_scatter(channel, [data[part] for part in parts], root)
    pieces = await ring_allgather(channel, mine)
    if channel.rank != root:
        for part, piece in zip(parts, pieces, strict=True):
            data[part] = piece


# These algorithms cut the value up, so they are given its packed bytes. On every rank but the root
# they fill in that array instead of returning a value.
_SEGMENTED = ("pipelined_chain", "pipelined_tree", "split_binary", "scatter_allgather")

# The algorithms that pass the value down a tree, whole or in segments.
_SHAPES: dict[str, TreeShape] = {
    "flat": flat_tree,
    "binomial": binomial_tree,
    "binary": binary_tree,
    "chain": chain_tree,
    "pipelined_chain": chain_tree,
    "pipelined_tree": binary_tree,
}
# For each of the other algorithms, the one of those that is most like it.
_NEAREST_TREE = {
    "range": "binomial",
    "split_binary": "pipelined_tree",
    "scatter_allgather": "pipelined_tree",
}


def is_segmented(name: str) -> bool:
    return name.removesuffix(BY_HOST) in _SEGMENTED


def nearest_tree(name: str) -> str:
    """Name the algorithm that is most like this one, among those that use a tree."""
    return _NEAREST_TREE.get(name, name)


def tree_of(name: str, channel: Channel, root: int) -> Tree:
    """Return this rank's place in the tree of the named algorithm, which must use one."""
    shape = _SHAPES[name.removesuffix(BY_HOST)]
    if name.endswith(BY_HOST):
        return spreading_tree(channel.network, channel.rank, root, shape)
    return shape(channel.rank, channel.size, root)


@BCAST.on_several_hosts
def _for_hosts(cheapest: Algorithm, network: NetworkModel) -> Algorithm:
    tree = BCAST.by_name[nearest_tree(cheapest.name)]
    return tree.by_host(algorithm_called(tree.name + BY_HOST))


async def _bcast_by_host(name: str, channel: Channel, value: Any, root: int) -> Any:
    """Use the named algorithm's tree first between the hosts, and then within each."""
    tree = tree_of(name, channel, root)
    return await (_pipeline if is_segmented(name) else _forward_down)(channel, tree, value)


def _pack(value: Any) -> tuple[_PackedLayout, Array]:
    """Encode any sendable value as one array of bytes, for the algorithms that cut it up.

    If the value is a single large array, the bytes are a view of it and nothing is copied.
    """
    body, buffers = codec.encode(value)
    parts = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    if len(parts) == 1 and len(body) <= _SHORT_BODY:
        return (bytes(body), (len(parts[0]),)), parts[0]
    parts.append(np.frombuffer(body, np.uint8))
    layout = None, tuple(map(len, parts))
    data = _packed_buffer(layout)
    for place, part in zip(_part_slices(layout), parts, strict=True):
        data[place] = part
    return layout, data


def _packed_buffer(layout: _PackedLayout) -> Array:
    """Allocate the array that holds a packed value with this layout."""
    body, lengths = layout
    if body is not None:
        return empty_array(lengths[0], np.uint8)
    return np.zeros(_part_slices(layout)[-1].stop, np.uint8)  # the padding is sent too


def _packed_in(out: Out, layout: _PackedLayout) -> Array | None:
    """Return the bytes of `out`, if the value with this layout is an array exactly like it."""
    if type(out) is not np.ndarray or not out.flags.c_contiguous or layout[1] != (out.nbytes,):
        return None
    its_layout, data = _pack(out)
    is_own_memory = its_layout == layout and np.may_share_memory(data, out)
    return out.reshape(-1).view(np.uint8) if is_own_memory else None


def _unpack(layout: _PackedLayout, data: Array) -> Any:
    body = layout[0]
    parts = [data[place].data for place in _part_slices(layout)]
    return codec.decode(bytes(parts.pop()) if body is None else body, parts)


def _part_slices(layout: _PackedLayout) -> list[slice]:
    places, start = [], 0
    for length in layout[1]:
        places.append(slice(start, start + length))
        start += length + -length % _ALIGNMENT
    return places
