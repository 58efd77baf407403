"""The alltoall collective, which gives rank j the j-th item of every rank."""

from collections.abc import Awaitable
from typing import Any

from phoenix._comm.collectives.arguments import (
    Out,
    begin_collective,
    checked_items,
    finish_items,
    unshared,
    wire_bytes,
)
from phoenix._comm.collectives.channel import Channel, SentAside
from phoenix._comm.collectives.cost_model import Cost, lg
from phoenix._comm.collectives.in_place import item_places
from phoenix._comm.collectives.reduction_steps import fold_cost
from phoenix._comm.collectives.selection import (
    AUTO,
    AlgorithmFunction,
    AlgorithmTable,
    per_cut_of_halves,
    per_pair,
)
from phoenix._comm.collectives.trees_and_hypercubes import (
    distances,
    hypercube,
    hypercube_counts,
    subcube_sizes,
)

ALLTOALL = AlgorithmTable("alltoall")


async def alltoall(channel: Channel, items: Any, algorithm: str = AUTO, out: Out = None) -> Any:
    with channel:
        begin_collective(channel, ALLTOALL, algorithm, out)
        items = checked_items(channel, "alltoall", items)
        return finish_items(channel, await run_alltoall(channel, items, algorithm, out), out)


def run_alltoall(
    channel: Channel, items: list[Any], algorithm: str = AUTO, out: Out = None
) -> Awaitable[Any]:
    """Run an alltoall after the caller's `Channel.sign`. This rank's own item is not copied.

    Large items may land in `out`, which the caller must then pass to `finish_items`.
    """
    run = ALLTOALL.choose(algorithm, channel.size, 0, channel.network).run
    is_mixed = algorithm == AUTO and run is not all_at_once
    if out is not None and (is_mixed or run in (all_at_once, pairwise)):
        rank, post = channel.rank, channel.post_aside if is_mixed else channel.post
        places = item_places(channel, out, items[rank], *items[:rank], *items[rank + 1 :])
        for source, place in enumerate(places):
            if source != rank:
                post(source, place)
    if is_mixed:
        return _large_items_directly(channel, items, run)
    return run(channel, items)


def _pairwise_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p * (p - 1), p * (p - 1) * n).both_ways()


@ALLTOALL.add(lambda p, n: _pairwise_cost(p, n)._replace(hops=1, gaps=p - 2), per_pair)
async def all_at_once(channel: Channel, items: list[Any]) -> list[Any]:
    """Linear exchange: send every item straight to its rank, and then receive.

    Each item travels once and no send waits for a receive, so it wins for large items and for few
    ranks. Each rank starts with its successor, so that the ranks do not all send to the same one at
    once.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    rank, size = channel.rank, channel.size
    for step in range(1, size):
        await channel.send_in_place((rank + step) % size, items[(rank + step) % size])
    for step in range(1, size):
        items[rank - step] = await channel.recv((rank - step) % size)
    return items


@ALLTOALL.add(_pairwise_cost, per_pair)
async def pairwise(channel: Channel, items: list[Any]) -> list[Any]:
    """Pairwise exchange: at step i, send to the rank i ahead and receive from the rank i behind.

    It is slower than `all_at_once` in the model, but each rank has only one send under way at a
    time, which limits congestion and buffering.

    Hockney  (p-1)(a + nb)
    LogGP    (p-1)(L + 2o + nG)
    """
    rank, size = channel.rank, channel.size
    arrived = list(items)
    for step in range(1, size):
        await channel.send((rank + step) % size, items[(rank + step) % size])
        arrived[rank - step] = await channel.recv((rank - step) % size)
    return arrived


def _bruck_cost(p: int, n: float) -> Cost:
    # The number of offsets below p that have each bit set.
    sent = n * sum(p // (2 * bit) * bit + max(p % (2 * bit) - bit, 0) for bit in distances(p))
    return Cost(lg(p), sent, p * lg(p), p * sent).both_ways()


@ALLTOALL.add(_bruck_cost, lambda ranks_per_peer, peers: ranks_per_peer * (2 * ranks_per_peer - 1))
async def bruck(channel: Channel, items: list[Any]) -> list[Any]:
    """Bruck's algorithm: an item for the rank i ahead takes one hop for each bit set in i.

    Items are forwarded in bundles, which needs only lg p steps but sends each item several times.
    It wins for small items on many ranks.

    Hockney  lg p (a + p/2 nb)
    LogGP    lg p (L + 2o + p/2 nG)
    """
    rank, size = channel.rank, channel.size
    held = unshared(items[rank:] + items[:rank])
    for distance in distances(size):
        moving = [offset for offset in range(size) if offset & distance]
        await channel.send((rank + distance) % size, [held[offset] for offset in moving])
        for offset, item in zip(moving, await channel.recv((rank - distance) % size), strict=True):
            held[offset] = item
    return [held[rank - source] for source in range(size)]


def _recursive_doubling_cost(p: int, n: float) -> Cost:
    steps, corners, _ = hypercube_counts(p)
    sizes = subcube_sizes(p)
    sent = n * sum(sources * dests for sources, dests in zip(sizes, sizes[::-1], strict=True))
    exchanges = Cost(steps, sent, corners * steps, steps * p * p * n / 2)
    return fold_cost(p, (p - 1) * n).then(exchanges.both_ways()).then(fold_cost(p, (p - 1) * n))


@ALLTOALL.add(
    _recursive_doubling_cost,
    lambda ranks_per_peer, peers: ranks_per_peer**2 * per_cut_of_halves(ranks_per_peer, peers),
)
async def recursive_doubling(channel: Channel, items: list[Any]) -> list[Any]:
    """Hypercube exchange: partners swap the items that are bound for each other's half.

    Like `bruck` it suits small items on many ranks, but it needs two more steps unless p is a power
    of two.

    Hockney  lg p (a + p/2 nb)
    LogGP    lg p (L + 2o + p/2 nG)
    """
    rank = channel.rank
    cube = hypercube(rank, channel.size)
    held = [(rank, dest, item) for dest, item in enumerate(unshared(items)) if dest != rank]
    if cube.fold_partner is not None:
        if cube.is_extra:
            await channel.send(cube.fold_partner, held)
            held = []
        held += await channel.recv(cube.fold_partner)
    for dimension, partner in enumerate(cube.partners):
        await channel.send(partner, [one for one in held if cube.is_across(one[1], dimension)])
        held = [one for one in held if not cube.is_across(one[1], dimension)]
        held += await channel.recv(partner)
    if cube.fold_partner is not None and not cube.is_extra:
        await channel.send(cube.fold_partner, [one for one in held if one[1] == cube.fold_partner])
    for source, dest, item in held:
        if dest == rank:
            items[source] = item
    return items


async def _large_items_directly(
    channel: Channel, items: list[Any], relay: AlgorithmFunction
) -> list[Any]:
    """Forward the small items by the algorithm `relay`, and send the large ones directly.

    No rank knows the sizes of the others' items, so each rank decides for its own. In place of an
    item that it sends directly, a rank relays a marker, which tells the receiver to expect it.
    """
    rank, size = channel.rank, channel.size
    sizes = list(map(wire_bytes, items))
    best = {each: ALLTOALL.choose(AUTO, size, each, channel.network).run for each in set(sizes)}
    for dest in (*range(rank + 1, size), *range(rank)):
        if best[sizes[dest]] is all_at_once or channel.may_be_posted(items[dest]):
            await channel.send_in_place(dest, items[dest], aside=True)
            items[dest] = SentAside()
    return await channel.fetch_asides(await relay(channel, items))
