"""alltoall: rank j gets every rank's j-th item."""

from collections.abc import Awaitable
from typing import Any

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, Run, by_halves, per_pair
from phoenix._comm.collectives.arguments import Out, begin, bytes_of, checked_items, results
from phoenix._comm.collectives.channel import Channel, SentAside
from phoenix._comm.collectives.model import Cost, lg
from phoenix._comm.collectives.phases import fold_cost
from phoenix._comm.collectives.schedules import (
    cube_counts,
    distances,
    hypercube,
    subcube_sizes,
)

ALLTOALL = Algorithms("alltoall")


async def alltoall(channel: Channel, items: Any, algorithm: str = AUTO, out: Out = None) -> Any:
    with channel:
        begin(channel, ALLTOALL, algorithm, out)
        items = checked_items(channel, "alltoall", items)
        return results(channel, await exchange(channel, items, algorithm), out)


def exchange(channel: Channel, items: list[Any], algorithm: str = AUTO) -> Awaitable[Any]:
    """The items, over a channel that is already signed. This rank's own is not copied."""
    run = ALLTOALL.choose(algorithm, channel.size, 0, channel.network).run
    if algorithm == AUTO and run is not all_at_once:
        return _large_items_directly(channel, items, run)
    return run(channel, items)


def _pairwise_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p * (p - 1), p * (p - 1) * n).both_ways()


@ALLTOALL.add(lambda p, n: _pairwise_cost(p, n)._replace(hops=1, gaps=p - 2), per_pair)
async def all_at_once(channel: Channel, items: list[Any]) -> list[Any]:
    """Send everything, then receive. Each rank starts with the next, so that none is swamped.

    Hockney  (p-1)(a + nb)
    LogGP    L + 2o + (p-2) g + (p-1) nG
    """
    rank, size = channel.rank, channel.size
    for step in range(1, size):
        await channel.send((rank + step) % size, items[(rank + step) % size])
    for step in range(1, size):
        items[rank - step] = await channel.recv((rank - step) % size)
    return items


@ALLTOALL.add(_pairwise_cost, per_pair)
async def pairwise(channel: Channel, items: list[Any]) -> list[Any]:
    """One send and one receive a step.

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


@ALLTOALL.add(_bruck_cost, lambda crowd, peers: crowd * (2 * crowd - 1))
async def bruck(channel: Channel, items: list[Any]) -> list[Any]:
    """An item bound i ranks ahead takes one hop for each bit of i.

    Hockney  lg p (a + p/2 nb)
    LogGP    lg p (L + 2o + p/2 nG)
    """
    rank, size = channel.rank, channel.size
    held = items[rank:] + items[:rank]
    for distance in distances(size):
        moving = [offset for offset in range(size) if offset & distance]
        await channel.send((rank + distance) % size, [held[offset] for offset in moving])
        for offset, item in zip(moving, await channel.recv((rank - distance) % size), strict=True):
            held[offset] = item
    return [held[rank - source] for source in range(size)]


def _recursive_doubling_cost(p: int, n: float) -> Cost:
    steps, corners, _ = cube_counts(p)
    sizes = subcube_sizes(p)
    sent = n * sum(sources * dests for sources, dests in zip(sizes, sizes[::-1], strict=True))
    exchanges = Cost(steps, sent, corners * steps, steps * p * p * n / 2)
    return fold_cost(p, (p - 1) * n).then(exchanges.both_ways()).then(fold_cost(p, (p - 1) * n))


@ALLTOALL.add(_recursive_doubling_cost, lambda crowd, peers: crowd**2 * by_halves(crowd, peers))
async def recursive_doubling(channel: Channel, items: list[Any]) -> list[Any]:
    """Partners on a hypercube swap the items that are bound for each other's side.

    Hockney  lg p (a + p/2 nb)
    LogGP    lg p (L + 2o + p/2 nG)
    """
    rank = channel.rank
    cube = hypercube(rank, channel.size)
    held = [(rank, dest, item) for dest, item in enumerate(items) if dest != rank]
    if cube.mate is not None:
        if cube.is_spare:
            await channel.send(cube.mate, held)
            held = []
        held += await channel.recv(cube.mate)
    for dimension, partner in enumerate(cube.partners):
        await channel.send(partner, [one for one in held if cube.is_across(one[1], dimension)])
        held = [one for one in held if not cube.is_across(one[1], dimension)]
        held += await channel.recv(partner)
    if cube.mate is not None and not cube.is_spare:
        await channel.send(cube.mate, [one for one in held if one[1] == cube.mate])
    for source, dest, item in held:
        if dest == rank:
            items[source] = item
    return items


async def _large_items_directly(channel: Channel, items: list[Any], relay: Run) -> list[Any]:
    """No rank knows the others' sizes, so each decides for its own items. For one that is better
    sent directly, only a marker is relayed."""
    rank, size = channel.rank, channel.size
    sizes = list(map(bytes_of, items))
    best = {each: ALLTOALL.choose(AUTO, size, each, channel.network).run for each in set(sizes)}
    for dest in (*range(rank + 1, size), *range(rank)):
        if best[sizes[dest]] is all_at_once:
            await channel.send_aside(dest, items[dest])
            items[dest] = SentAside()
    return await channel.fetch_asides(await relay(channel, items))
