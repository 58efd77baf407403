"""gather: the root gets every rank's item."""

from collections.abc import Awaitable
from typing import Any

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, per_rank
from phoenix._comm.collectives.arguments import Out, begin, bytes_of, checked_root, results
from phoenix._comm.collectives.channel import Channel, SentAside
from phoenix._comm.collectives.scatter import binomial_cost, flat_cost
from phoenix._comm.collectives.schedules import binomial_tree

GATHER = Algorithms("gather")


async def gather(
    channel: Channel, obj: Any, root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        out = out if channel.rank == root else None
        begin(channel, GATHER, algorithm, out, f"root={root}, ")
        items = await collect(channel, obj, root, algorithm)
        return results(channel, items, out) if channel.rank == root else None


def collect(channel: Channel, obj: Any, root: int, algorithm: str = AUTO) -> Awaitable[Any]:
    """The items, over a channel that is already signed. The root's own is not copied."""
    run = GATHER.choose(algorithm, channel.size, 0, channel.network).run
    if algorithm == AUTO and run is binomial:
        run = _large_items_directly
    return run(channel, obj, root)


@GATHER.add(flat_cost, per_rank)
async def flat(channel: Channel, obj: Any, root: int) -> Any:
    """Each rank sends to the root.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    if channel.rank != root:
        return await channel.send(root, obj)
    return [obj if rank == root else await channel.recv(rank) for rank in range(channel.size)]


@GATHER.add(binomial_cost, per_rank)
async def binomial(channel: Channel, obj: Any, root: int) -> Any:
    """Each rank collects the items of its subtree, and passes them up.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    parent, children, _ = binomial_tree(channel.rank, channel.size, root)
    items = [obj]
    for child in reversed(children):
        theirs = await channel.recv(child)
        items = items + theirs if channel.rank < child else theirs + items
    return items if parent is None else await channel.send(parent, items)


async def _large_items_directly(channel: Channel, obj: Any, root: int) -> Any:
    """No rank knows the others' sizes, so each decides for its own item. For one that is better
    sent directly, only a marker goes up the tree."""
    if channel.rank == root:
        return await channel.fetch_asides(await binomial(channel, obj, root))
    directly = GATHER.choose(AUTO, channel.size, bytes_of(obj), channel.network).run is flat
    await binomial(channel, SentAside() if directly else obj, root)
    if directly:
        await channel.send_aside(root, obj)
    return None
