"""The scatter collective, which gives rank i the root's i-th item.

As in a broadcast, the root chooses the algorithm, and the other ranks learn the choice from the
first message that reaches them.
"""

from typing import Any

from phoenix._comm.collectives.arguments import (
    Array,
    Out,
    begin_collective,
    checked_items,
    checked_root,
    empty_array,
    finish_value,
    unshared,
    wire_bytes,
)
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, lg
from phoenix._comm.collectives.selection import AUTO, AlgorithmTable, per_rank
from phoenix._comm.collectives.trees_and_hypercubes import binomial_tree, distances, flat_tree

SCATTER = AlgorithmTable("scatter")


async def scatter(
    channel: Channel, items: Any, root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        begin_collective(channel, SCATTER, algorithm, out, f"root={root}, ")
        if channel.rank == root:
            items = checked_items(channel, "scatter", items)
        elif out is not None and channel.can_post(out):
            _post_out(channel, root, algorithm, out)
        item = await run_scatter(channel, items, root, algorithm)
        return finish_value(channel, item, out, channel.rank == root)


async def run_scatter(channel: Channel, items: Any, root: int, algorithm: str = AUTO) -> Any:
    """Run a scatter after the caller's `Channel.sign`. The root's own item is not copied."""
    if channel.rank == root:
        if algorithm == AUTO and channel.poster and any(map(channel.may_be_posted, items)):
            algorithm = "flat"
        matters = algorithm == AUTO and channel.size > 3
        nbytes = sum(map(wire_bytes, items)) // channel.size if matters else 0
        channel.plan = SCATTER.choose(algorithm, channel.size, nbytes, channel.network).name
    else:
        await channel.learn_plan()
    return await SCATTER.by_name[channel.plan].run(channel, items, root)


def _post_out(channel: Channel, root: int, algorithm: str, out: Array) -> None:
    """Post `out` for the message that will come if every item is an array just like it."""
    nbytes = out.nbytes if algorithm == AUTO and channel.size > 3 else 0
    channel.plan = SCATTER.choose(algorithm, channel.size, nbytes, channel.network).name
    if channel.plan == "flat":
        return channel.post(root, out)
    parent, _, subtrees = binomial_tree(channel.rank, channel.size, root)
    assert parent is not None
    # The items that this rank passes on come in the same message, after its own.
    count = sum(map(len, subtrees))
    others = [empty_array(out.size, out.dtype).reshape(out.shape) for _ in range(count)]
    channel.post(parent, [out, *others])


def flat_cost(p: int, n: float) -> Cost:
    return Cost(1, (p - 1) * n, p - 1, (p - 1) * n, gaps=p - 2)


@SCATTER.add(flat_cost, per_rank)
async def flat(channel: Channel, items: list[Any], root: int) -> Any:
    """Linear scatter: the root sends each item straight to its rank.

    Each item travels once, so it wins for large items and for few ranks.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    if channel.rank != root:
        return await channel.recv(root)
    for dest in flat_tree(root, channel.size, root).children:
        await channel.send_in_place(dest, items[dest])
    return items[root]


def binomial_cost(p: int, n: float) -> Cost:
    """Count the items that each level of the tree passes on.

    For a power of two, the critical path carries p - 1 items and each level moves p/2.
    """
    longest = moved = 0
    for runs in distances(p):
        least, longer = divmod(p, runs)
        longest += _larger_half(least + bool(longer))
        moved += longer * _larger_half(least + 1) + (runs - longer) * _larger_half(least)
    return Cost(lg(p), longest * n, p - 1, moved * n)


def _larger_half(ranks: int) -> int:
    return (ranks + 1) // 2 if ranks > 1 else 0


@SCATTER.add(binomial_cost, per_rank)
async def binomial(channel: Channel, items: list[Any], root: int) -> Any:
    """Binomial tree: each rank receives its subtree's items, and splits them among its children.

    The root sends only lg p messages, so it wins for small items on many ranks.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    parent, children, subtrees = binomial_tree(channel.rank, channel.size, root)
    first = 0
    if parent is None:
        items = unshared(items)
    else:
        items, first = await channel.recv(parent), channel.rank
    for child, ranks in zip(children, subtrees, strict=True):
        theirs = items[ranks.start - first : ranks.stop - first]
        await channel.send(child, theirs, give=parent is not None)
    return items[channel.rank - first]
