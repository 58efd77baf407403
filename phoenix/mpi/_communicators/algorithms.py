"""Which algorithm a collective runs: the cost model's choice, or the face's own form of it.

The face departs from Phoenix's algorithms for two reasons. Small sums should have the last bits
that they have under mpi4py. And its ranks never move, so large buffers can *land*: the kernel
reads them straight into the program's memory.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import TYPE_CHECKING, cast

import numpy as np

from phoenix import _limits
from phoenix._codec.memory import allocate
from phoenix._comm.collectives.algorithms import AUTO, Algorithms, Run
from phoenix._comm.collectives.allreduce import ALLREDUCE, rabenseifner
from phoenix._comm.collectives.bcast import BCAST, binomial, spread
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Network
from phoenix._comm.collectives.operations import Combiner, Vector
from phoenix._comm.collectives.reduce import up
from phoenix._comm.collectives.schedules import (
    Tree,
    binary_tree,
    binomial_tree,
    chain_tree,
    flat_tree,
)
from phoenix.mpi._data.ops import Array

if TYPE_CHECKING:
    from phoenix.mpi._engine.runner import Collective

LANDED_BYTES = _limits.MIB  # from here, a copy costs more than the message that offers a place

_SAME_BITS_BYTES = 4 * _limits.KIB
# The broadcasts that pass a buffer on whole.
_TREES = {"flat": flat_tree, "binomial": binomial_tree, "binary": binary_tree, "chain": chain_tree}
_LANDING = "landing"


@lru_cache(maxsize=1024)
def best(algorithms: Algorithms, size: int, network: Network, nbytes: int, is_array: bool) -> Run:
    """Only an array can be cut up, so to the model any other value has no size."""
    if algorithms is ALLREDUCE and size.bit_count() > 1 and nbytes < _SAME_BITS_BYTES:
        return lambda channel, vector, op, out: lowest_first(channel, vector, op, None)
    run = algorithms.choose(AUTO, size, nbytes if is_array else 0, network).run
    if run is rabenseifner and is_array and nbytes >= LANDED_BYTES:
        return partial(rabenseifner, swap=_swap_by_landing)
    return run


async def lowest_first(channel: Channel, vector: Vector, op: Combiner, root: int | None) -> Vector:
    """Combine as mpi4py does, ((0 1) (2 3)) 4, so that sums of floats have the same last bits.
    Phoenix's own trees differ from this unless the size is a power of two. No root means all."""
    rank, size = channel.rank, channel.size
    parent, children, _ = binomial_tree(rank, 1 << (size - 1).bit_length(), 0)
    tree = Tree(parent, tuple(child for child in children if child < size))
    total = await up(channel, tree, vector, op, None)
    if root is None:
        return await binomial(channel, total, 0)
    if root and rank == 0:
        await channel.send(root, total)
    return await channel.recv(0) if root and rank == root else total


async def _swap_by_landing(
    channel: Channel, partner: int, vector: Array, place: Array | None
) -> Vector:
    link = cast("Collective", channel._link)
    key = None if place is None else link.engine.expose(place.view(np.uint8).data)
    await channel.send(partner, key)
    theirs = await channel.recv(partner)
    if theirs is None:
        await channel.send(partner, vector)
    else:
        await link.land(partner, theirs, vector.view(np.uint8).data)
    if key is None:
        return await channel.recv(partner)
    await link.landed(key, partner)
    return place


async def broadcast_large(channel: Channel, data: memoryview) -> None:
    """The root's side, for at least `LANDED_BYTES`."""
    name = BCAST.choose(AUTO, channel.size, len(data), channel.network).name
    if name in _TREES:
        channel.plan = _LANDING, (name, len(data))
        await _land_below(channel, _TREES[name](channel.rank, channel.size, channel.rank), data)
    else:
        await spread(channel, np.frombuffer(data, np.uint8), channel.rank)


async def receive_broadcast(channel: Channel, root: int, room: memoryview | None) -> Vector:
    """The root's bytes; or None, if they have landed in `room`."""
    way, details = await channel.learn_plan()
    if way != _LANDING:
        return await spread(channel, None, root)
    name, nbytes = details
    link, tree = cast("Collective", channel._link), _TREES[name](channel.rank, channel.size, root)
    assert tree.parent is not None
    await channel.recv(tree.parent)
    fits = room is not None and nbytes <= len(room)
    place = room[:nbytes] if room is not None and fits else allocate(nbytes)
    key = link.engine.expose(place)
    await channel.send(tree.parent, key)
    await link.landed(key, tree.parent)
    await _land_below(channel, tree, place)
    return None if fits else place


async def _land_below(channel: Channel, tree: Tree, data: memoryview) -> None:
    link = cast("Collective", channel._link)
    for child in tree.children:
        await channel.send(child, None)  # for the plan that it carries
    for child in tree.children:
        await link.land(child, await channel.recv(child), data)
