"""Chooses the algorithm of an MPI collective: the cost model's choice, or a variant of it.

There are variants for two reasons. Small sums should have the same last bits as under mpi4py. And
MPI's ranks never move, so a rank can post a large buffer and have the transport receive straight
into the program's memory, without a copy.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import cast

import numpy as np

from phoenix import _limits
from phoenix._codec.buffer_pool import allocate
from phoenix._comm.blocking.collective import CollectiveRequest
from phoenix._comm.collectives.allreduce import ALLREDUCE, rabenseifner
from phoenix._comm.collectives.bcast import BCAST, binomial, run_bcast
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.collectives.reduce import reduce_up_tree
from phoenix._comm.collectives.reduce_ops import Combiner, Vector
from phoenix._comm.collectives.selection import AUTO, AlgorithmFunction, AlgorithmTable
from phoenix._comm.collectives.trees_and_hypercubes import (
    Tree,
    binary_tree,
    binomial_tree,
    chain_tree,
    flat_tree,
)
from phoenix.mpi._data.ops import Array

# From this size on, a copy costs more than the extra message that names a posted buffer.
POSTED_BYTES = _limits.MIB

_SAME_BITS_BYTES = 4 * _limits.KIB
# The broadcasts that pass a buffer on whole.
_TREES = {"flat": flat_tree, "binomial": binomial_tree, "binary": binary_tree, "chain": chain_tree}
_POSTED = "posted"  # in a broadcast's plan: receivers must post buffers


@lru_cache(maxsize=1024)
def best(
    algorithms: AlgorithmTable, size: int, network: NetworkModel, nbytes: int, is_array: bool
) -> AlgorithmFunction:
    """The algorithm to run. Only an array can be cut up, so any other value counts as empty."""
    if algorithms is ALLREDUCE and size.bit_count() > 1 and nbytes < _SAME_BITS_BYTES:
        return lambda channel, vector, op, out: lowest_first(channel, vector, op, None)
    run = algorithms.choose(AUTO, size, nbytes if is_array else 0, network).run
    if run is rabenseifner and is_array and nbytes >= POSTED_BYTES:
        return partial(rabenseifner, swap=_swap_into_posted_buffers)
    return run


async def lowest_first(channel: Channel, vector: Vector, op: Combiner, root: int | None) -> Vector:
    """Reduce in mpi4py's order, ((0 1) (2 3)) 4, so that sums of floats have the same last bits.

    Phoenix's own trees differ from this unless the size is a power of two. If `root` is None, every
    rank gets the result.
    """
    rank, size = channel.rank, channel.size
    parent, children, _ = binomial_tree(rank, 1 << (size - 1).bit_length(), 0)
    tree = Tree(parent, tuple(child for child in children if child < size))
    total = await reduce_up_tree(channel, tree, vector, op, None)
    if root is None:
        return await binomial(channel, total, 0)
    if root and rank == 0:
        await channel.send(root, total)
    return await channel.recv(0) if root and rank == root else total


async def _swap_into_posted_buffers(
    channel: Channel, partner: int, vector: Array, place: Array | None
) -> Vector:
    """Exchange arrays with `partner`. Its array is written straight into `place`, if given."""
    request = cast(CollectiveRequest, channel.carrier)
    key = None if place is None else request.driver.post_buffer(place.view(np.uint8).data)
    await channel.send(partner, key)
    theirs = await channel.recv(partner)
    if theirs is None:
        await channel.send(partner, vector)
    else:
        await request.write(partner, theirs, vector.view(np.uint8).data)
    if key is None:
        return await channel.recv(partner)
    await request.until_filled(key, partner)
    return place


async def broadcast_large(channel: Channel, data: memoryview) -> None:
    """The root's side of a broadcast of at least `POSTED_BYTES`."""
    name = BCAST.choose(AUTO, channel.size, len(data), channel.network).name
    if name in _TREES:
        channel.plan = _POSTED, (name, len(data))
        await _write_to_children(
            channel, _TREES[name](channel.rank, channel.size, channel.rank), data
        )
    else:
        await run_bcast(channel, np.frombuffer(data, np.uint8), channel.rank)


async def receive_broadcast(channel: Channel, root: int, room: memoryview | None) -> Vector:
    """Return the root's bytes, or None if they were written straight into `room`."""
    way, details = await channel.learn_plan()
    if way != _POSTED:
        return await run_bcast(channel, None, root)
    name, nbytes = details
    request, tree = (
        cast(CollectiveRequest, channel.carrier),
        _TREES[name](channel.rank, channel.size, root),
    )
    assert tree.parent is not None
    await channel.recv(tree.parent)
    fits = room is not None and nbytes <= len(room)
    place = room[:nbytes] if room is not None and fits else allocate(nbytes)
    key = request.driver.post_buffer(place)
    await channel.send(tree.parent, key)
    await request.until_filled(key, tree.parent)
    await _write_to_children(channel, tree, place)
    return None if fits else place


async def _write_to_children(channel: Channel, tree: Tree, data: memoryview) -> None:
    request = cast(CollectiveRequest, channel.carrier)
    for child in tree.children:
        await channel.send(child, None)  # this carries the plan, so the child posts a buffer
    for child in tree.children:
        await request.write(child, await channel.recv(child), data)
