"""The gather collective, which gives the root the list of all ranks' items."""

from collections.abc import Awaitable
from typing import Any

from phoenix._comm.collectives.arguments import (
    Array,
    Out,
    begin_collective,
    checked_root,
    finish_items,
    wire_bytes,
)
from phoenix._comm.collectives.channel import Channel, SentAside
from phoenix._comm.collectives.in_place import item_places
from phoenix._comm.collectives.scatter import binomial_cost, flat_cost
from phoenix._comm.collectives.selection import AUTO, AlgorithmFunction, AlgorithmTable, per_rank
from phoenix._comm.collectives.trees_and_hypercubes import binomial_tree

GATHER = AlgorithmTable("gather")


async def gather(
    channel: Channel, obj: Any, root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        out = out if channel.rank == root else None
        begin_collective(channel, GATHER, algorithm, out, f"root={root}, ")
        items = await run_gather(channel, obj, root, algorithm, out)
        return finish_items(channel, items, out) if channel.rank == root else None


def run_gather(
    channel: Channel, obj: Any, root: int, algorithm: str = AUTO, out: Out = None
) -> Awaitable[Any]:
    """Run a gather after the caller's `Channel.sign`. The root's own item is not copied.

    Large items may land in `out`, which the caller must then pass to `finish_items`.
    """
    run = GATHER.choose(algorithm, channel.size, 0, channel.network).run
    if algorithm == AUTO and run is binomial:
        run = _large_items_directly
    if out is not None and (places := item_places(channel, out, obj)):
        _post_places(channel, run, places)
    return run(channel, obj, root)


def _post_places(channel: Channel, run: AlgorithmFunction, places: list[Array]) -> None:
    """At the root, post each rank's place for every message in which `run` may bring its item."""
    root = channel.rank
    if run is not flat:
        _, children, subtrees = binomial_tree(root, channel.size, root)
        for child, ranks in zip(children, subtrees, strict=True):
            channel.post(child, places[ranks.start : ranks.stop])
    if run is not binomial:
        post = channel.post if run is flat else channel.post_aside
        for source, place in enumerate(places):
            if source != root:
                post(source, place)


@GATHER.add(flat_cost, per_rank)
async def flat(channel: Channel, obj: Any, root: int) -> Any:
    """Linear gather: each rank sends straight to the root.

    Each item travels once, so it wins for large items and for few ranks.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    if channel.rank != root:
        return await channel.send_in_place(root, obj)
    return [obj if rank == root else await channel.recv(rank) for rank in range(channel.size)]


@GATHER.add(binomial_cost, per_rank)
async def binomial(channel: Channel, obj: Any, root: int) -> Any:
    """Binomial tree: each rank collects the items of its subtree, and sends them to its parent.

    The root receives only lg p messages, so it wins for small items on many ranks.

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
    """Gather the small items up a binomial tree, and send the large ones straight to the root.

    No rank knows the sizes of the others' items, so each rank decides for its own. In place of an
    item that it sends directly, a rank passes a marker up the tree, which tells the root to expect
    it.
    """
    if channel.rank == root:
        return await channel.fetch_asides(await binomial(channel, obj, root))
    cheapest = GATHER.choose(AUTO, channel.size, wire_bytes(obj), channel.network)
    directly = cheapest.run is flat or channel.may_be_posted(obj)
    await binomial(channel, SentAside() if directly else obj, root)
    if directly:
        await channel.send_in_place(root, obj, aside=True)
    return None
