"""Chooses the algorithm of an MPI collective: the cost model's choice, or a variant of it.

There are variants for two reasons. Small sums should have the same last bits as under mpi4py. And
MPI's ranks never move, so a rank can post a large buffer and have the transport receive straight
into the program's memory, without a copy.
"""

from __future__ import annotations

from collections.abc import Awaitable
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from phoenix import _limits
from phoenix._codec.buffer_pool import allocate
from phoenix._comm.blocking.collective import CollectiveRequest
from phoenix._comm.collectives.allreduce import (
    ALLREDUCE,
    allreduce_by_host,
    butterfly,
    rabenseifner,
)
from phoenix._comm.collectives.arguments import Out, empty_array
from phoenix._comm.collectives.barrier import BARRIER
from phoenix._comm.collectives.bcast import (
    BCAST,
    binomial,
    is_segmented,
    nearest_tree,
    run_bcast,
    segment_count,
    send_bcast,
    tree_of,
)
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.collectives.reduce import reduce_by_host, reduce_up_tree
from phoenix._comm.collectives.reduce_ops import Combiner, Vector, result_buffer
from phoenix._comm.collectives.selection import AUTO, AlgorithmFunction, AlgorithmTable
from phoenix._comm.collectives.trees_and_hypercubes import Tree, binomial_tree, even_slices
from phoenix.mpi._data.ops import Array

SMALL_PAYLOAD_BYTES = 4 * _limits.KIB  # up to this size, `bytes` are quicker to send than an array

# A smaller vector fits in a ring with its envelope, so the fast path can exchange it whole. From
# this size on, vectors are written into posted buffers.
POSTED_ALLREDUCE_BYTES = _limits.LARGE_RING_BYTES - 4 * _limits.KIB
# From this size on, halving wins even on two ranks, since each combines only half.
_BEYOND_CACHE_BYTES = 4 * _limits.MIB
_SAME_BITS_BYTES = 4 * _limits.KIB
_POSTED = "posted"  # in a broadcast's plan: receivers must post buffers


@lru_cache(maxsize=1024)
def best(
    algorithms: AlgorithmTable, size: int, network: NetworkModel, nbytes: int, is_array: bool
) -> AlgorithmFunction:
    """The algorithm to run. Only an array can be cut up, so any other value counts as empty."""
    if algorithms is ALLREDUCE and size.bit_count() > 1 and nbytes < _SAME_BITS_BYTES:
        return _small_allreduce
    run = algorithms.choose(AUTO, size, nbytes if is_array else 0, network).run
    if run not in (butterfly, rabenseifner) or not is_array or nbytes < POSTED_ALLREDUCE_BYTES:
        return run
    if size == 2 and nbytes < _BEYOND_CACHE_BYTES:
        return _swap_and_combine
    return partial(rabenseifner, swap=_swap_into_posted_buffers)


def for_barrier(size: int, network: NetworkModel) -> AlgorithmFunction:
    return best(BARRIER, size, network, 0, False)


def for_objects(size: int, network: NetworkModel, *, is_pure: bool) -> AlgorithmFunction:
    """The allreduce for objects. A function that may not be pure runs only once, as in mpi4py."""
    if network.hosts:
        return partial(lowest_first, is_pure=is_pure)
    return butterfly if size.bit_count() == 1 and is_pure else lowest_first


def for_small_broadcast(size: int, network: NetworkModel) -> str:
    """The name of the algorithm for all small broadcasts, so that every rank can expect it."""
    return BCAST.choose(AUTO, size, 0, network).name


async def broadcast(channel: Channel, value: Any, root: int) -> Any:
    """Broadcast the root's `value`, and return it."""
    if channel.rank != root or type(value) is not bytes or len(value) > SMALL_PAYLOAD_BYTES:
        return await run_bcast(channel, value, root)
    await send_bcast(channel, value, for_small_broadcast(channel.size, channel.network))
    return value


def _small_allreduce(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Awaitable[Vector]:
    # Only an operation from Op.Create has its buffer wrapped in a list.
    return lowest_first(channel, vector, op, None, is_pure=type(vector) is not list)


async def lowest_first(
    channel: Channel, vector: Vector, op: Combiner, root: int | None, is_pure: bool = False
) -> Vector:
    """Reduce in mpi4py's order, ((0 1) (2 3)) 4, so that sums of floats have the same last bits.

    Phoenix's own trees differ from this unless the size is a power of two. If `root` is None, every
    rank gets the result. `is_pure` allows two ranks to do the same combination.
    """
    rank, size = channel.rank, channel.size
    width = 1 << (size - 1).bit_length()
    if channel.network.hosts:
        if root is None:
            return await allreduce_by_host(channel, vector, op, None, width, is_pure)
        return await reduce_by_host(channel, vector, op, root, None, width)
    parent, children, _ = binomial_tree(rank, width, 0)
    tree = Tree(parent, tuple(child for child in children if child < size))
    total = await reduce_up_tree(channel, tree, vector, op, None)
    if root is None:
        return await binomial(channel, total, 0)
    if root and rank == 0:
        await channel.send(root, total)
    return await channel.recv(0) if root and rank == root else total


async def _swap_and_combine(channel: Channel, vector: Array, op: Combiner, out: Out) -> Vector:
    """The butterfly of two ranks, with posted buffers. Halving would take twice the steps."""
    total = result_buffer(vector, out)
    is_free = not np.may_share_memory(total, vector)
    theirs = await _swap_into_posted_buffers(channel, 1 - channel.rank, vector, total, is_free)
    return op.combine(vector, theirs, channel.rank == 0, total)


async def _swap_into_posted_buffers(
    channel: Channel, partner: int, vector: Array, place: Array, is_free: bool
) -> Vector:
    """Exchange arrays with `partner`. Its array goes straight into `place`, if `is_free`.

    Within a host each rank reads the other's array. Where it cannot, the owner sends the array.
    """
    request = cast(CollectiveRequest, channel.carrier)
    transfers, world_rank = request.driver.transfers, request.context.members[partner]
    place = place if is_free else empty_array(len(place), place.dtype)
    data, key = vector.view(np.uint8).data, request.post(place.view(np.uint8).data)
    location = transfers.locate(world_rank, data)
    await channel.send(partner, (key, location))
    their_key, their_location = await channel.recv(partner)
    is_read = False
    if location and their_location:
        await channel.send(partner, transfers.fill_by_reading(world_rank, key, their_location))
        is_read = await channel.recv(partner)
    if is_read:
        transfers.count_copied(world_rank, sent_bytes=len(data))
    else:
        await request.write(partner, their_key, data)
    await request.until_filled(key, partner)
    return place


async def broadcast_large(channel: Channel, data: memoryview) -> None:
    """The root's side of a broadcast of at least `POSTED_BYTES`."""
    name = nearest_tree(BCAST.choose(AUTO, channel.size, len(data), channel.network).name)
    channel.plan = _POSTED, (name, len(data))
    await _pass_down(channel, tree_of(name, channel, channel.rank), name, data)


async def receive_broadcast(channel: Channel, root: int, room: memoryview | None) -> Vector:
    """Return the root's bytes, or None if they were written straight into `room`."""
    way, details = await channel.learn_plan()
    if way != _POSTED:
        return await run_bcast(channel, None, root)
    name, nbytes = details
    tree = tree_of(name, channel, root)
    assert tree.parent is not None
    await channel.recv(tree.parent)
    fits = room is not None and nbytes <= len(room)
    place = room[:nbytes] if room is not None and fits else allocate(nbytes)
    await _pass_down(channel, tree, name, place)
    return None if fits else place


async def _pass_down(channel: Channel, tree: Tree, name: str, data: memoryview) -> None:
    """Have the parent, if any, fill `data`, and write each segment on to the children's buffers."""
    request = cast(CollectiveRequest, channel.carrier)
    count = segment_count(len(data)) if is_segmented(name) else 1
    segments = [data[part] for part in even_slices(len(data), count)]
    if tree.parent is not None:
        keys = [request.post(segment) for segment in segments]
        await channel.send(tree.parent, keys)
    for child in tree.children:
        await channel.send(child, None)  # this carries the plan, so the child posts its buffers
    theirs: dict[int, list[int]] = {}
    for index, segment in enumerate(segments):
        if tree.parent is not None:
            await request.until_filled(keys[index], tree.parent)
        for child in tree.children:
            if index == 0:
                theirs[child] = await channel.recv(child)
            await request.write(child, theirs[child][index], segment)
