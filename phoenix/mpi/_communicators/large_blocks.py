"""Brings the large blocks of Gather, Scatter, Allgather and Alltoall straight into their buffers.

A block here is a *payload*: packed bytes, as an array unless they are few. The receiver posts its
buffer with `Channel.expect`, and the sender uses `Channel.send_in_place`. Whether or not a block
lands there, it arrives as a message's value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from phoenix._comm.collectives.allgather import ALLGATHER
from phoenix._comm.collectives.channel import POSTED_BYTES, Channel
from phoenix._comm.collectives.host_trees import spreading_tree
from phoenix._comm.collectives.trees_and_hypercubes import Tree, rotated_binomial_tree
from phoenix.mpi._communicators.algorithm_choice import best
from phoenix.mpi._data.memory import address_of
from phoenix.mpi._data.typed_buffer import TypedBuffer


def expect_block(
    channel: Channel, source: int, part: TypedBuffer | None, outgoing: Sequence[Any] = ()
) -> None:
    """If `part` has room for a large block, offer it for the one that `source` may send."""
    if part is not None and part.nbytes >= POSTED_BYTES and source != channel.rank:
        channel.expect(source, _place_in(part, outgoing))


def has_landed(item: Any, part: TypedBuffer) -> bool:
    """Whether the payload `item` is the start of `part`'s own memory, and so needs no copy."""
    if len(item) < POSTED_BYTES or part.view is None:
        return False
    return address_of(memoryview(item)) == address_of(part.view)


async def allgather_blocks(
    channel: Channel, mine: Any, parts: Sequence[TypedBuffer | None]
) -> list[Any]:
    """Return every rank's payload. Large ones have landed in `parts`, where that is possible.

    Each rank decides for its own payload. In the usual allgather it puts None in place of a large
    one, which it then broadcasts.
    """
    is_large = len(mine) >= POSTED_BYTES
    run = best(ALLGATHER, channel.size, channel.network, 0, False)
    items: list[Any] = await run(channel, None if is_large else mine)
    sources = [source for source, item in enumerate(items) if item is None]
    if sources:
        items[channel.rank] = mine
        await _broadcast_each(channel, sources, items, parts)
    return items


async def _broadcast_each(
    channel: Channel, sources: list[int], items: list[Any], parts: Sequence[TypedBuffer | None]
) -> None:
    """Broadcast the items of `sources`, each down a tree of its own, and all at the same time.

    The trees advance together, one level at a time. So any two ranks agree on the order of the
    messages between them, which is by level and then by source.
    """
    levels: dict[int, list[tuple[int, Tree]]] = defaultdict(list)
    for source in sources:
        tree_at = partial(_tree, channel, source)
        levels[_depth(tree_at, channel.rank)].append((source, tree_at(channel.rank)))
    in_order = [levels[depth] for depth in sorted(levels)]
    for level in in_order:
        for source, tree in level:
            if tree.parent is not None:
                channel.expect(tree.parent, _place_in(parts[source], [items[channel.rank]]))
    for level in in_order:
        for source, tree in level:
            if tree.parent is not None:
                items[source] = await channel.recv(tree.parent)
            for child in tree.children:
                await channel.send_in_place(child, items[source])


def _tree(channel: Channel, root: int, rank: int) -> Tree:
    if channel.network.hosts:
        return spreading_tree(channel.network, rank, root, rotated_binomial_tree)
    return rotated_binomial_tree(rank, channel.size, root)


def _depth(tree_at: Callable[[int], Tree], rank: int) -> int:
    parent = tree_at(rank).parent
    return 0 if parent is None else 1 + _depth(tree_at, parent)


def _place_in(part: TypedBuffer | None, outgoing: Sequence[Any]) -> memoryview | None:
    """Return the memory of `part`, unless it has gaps or holds a payload that is still needed."""
    if part is None or part.view is None:
        return None
    room = np.frombuffer(part.view, np.uint8)
    is_in_use = any(
        type(each) is np.ndarray and np.may_share_memory(each, room) for each in outgoing
    )
    return None if is_in_use else part.view
