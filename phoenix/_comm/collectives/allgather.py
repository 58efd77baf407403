"""The allgather collective, which gives every rank the list of all ranks' items."""

from collections.abc import Callable
from typing import Any

from phoenix._comm.collectives.arguments import Array, Out, begin_collective, finish_items
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, NetworkModel, lg
from phoenix._comm.collectives.host_trees import ranks_by_host, tree_among
from phoenix._comm.collectives.in_place import item_places
from phoenix._comm.collectives.reduction_steps import fold_cost
from phoenix._comm.collectives.selection import (
    AUTO,
    Algorithm,
    AlgorithmFunction,
    AlgorithmTable,
    per_cut_of_halves,
    per_level,
    per_rank,
)
from phoenix._comm.collectives.trees_and_hypercubes import (
    binomial_tree,
    distances,
    hypercube,
    hypercube_counts,
    subcube_sizes,
)

# Items may differ in size, and all ranks must choose alike, so `auto` assumes a fixed size. That
# loses little, since a rank receives the same bytes under every algorithm.
ALLGATHER = AlgorithmTable("allgather", assumed_bytes=1024)


async def allgather(channel: Channel, obj: Any, algorithm: str = AUTO, out: Out = None) -> Any:
    with channel:
        chosen = begin_collective(channel, ALLGATHER, algorithm, out)
        if out is not None and chosen.run in _POSTS and (places := item_places(channel, out, obj)):
            _POSTS[chosen.run](channel, places)
        return finish_items(channel, await chosen.run(channel, obj), out)


def ring_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p * (p - 1), p * (p - 1) * n).both_ways()


@ALLGATHER.add(ring_cost, per_rank)
async def ring(channel: Channel, obj: Any) -> list[Any]:
    """Ring: at each step, a rank passes the item that it last received on to the next rank.

    Only neighbours talk and no message holds more than one item, which suits large items. It takes
    the most steps.

    Hockney  (p-1)(a + nb)
    LogGP    (p-1)(L + 2o + nG)
    """
    rank, size = channel.rank, channel.size
    items = [obj] * size
    for step in range(1, size):
        await channel.send((rank + 1) % size, items[rank - step + 1])
        items[rank - step] = await channel.recv((rank - 1) % size)
    return items


def _recursive_doubling_cost(p: int, n: float) -> Cost:
    steps, corners, _ = hypercube_counts(p)
    exchanges = Cost(steps, sum(subcube_sizes(p)) * n, corners * steps, p * (corners - 1) * n)
    return fold_cost(p, n).then(exchanges.both_ways()).then(fold_cost(p, (p - 1) * n))


@ALLGATHER.add(
    _recursive_doubling_cost,
    lambda ranks_per_peer, peers: ranks_per_peer * per_cut_of_halves(ranks_per_peer, peers),
)
async def recursive_doubling(channel: Channel, obj: Any) -> list[Any]:
    """Recursive doubling: partners on a hypercube exchange all the items that they hold.

    It suits small items when p is a power of two; other sizes cost two more steps. The farthest
    partners go first, while the messages are smallest.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    cube = hypercube(channel.rank, channel.size)
    held = {channel.rank: obj}
    if cube.fold_partner is not None:
        if cube.is_extra:
            await channel.send(cube.fold_partner, held)
        held |= await channel.recv(cube.fold_partner)
    for partner in reversed(cube.partners):
        await channel.send(partner, held)
        held |= await channel.recv(partner)
    if cube.fold_partner is not None and not cube.is_extra:
        await channel.send(
            cube.fold_partner, {rank: held[rank] for rank in held if rank != cube.fold_partner}
        )
    return [held[rank] for rank in range(channel.size)]


@ALLGATHER.add(
    lambda p, n: Cost(lg(p), (p - 1) * n, p * lg(p), p * (p - 1) * n).both_ways(),
    lambda ranks_per_peer, peers: ranks_per_peer * per_level(ranks_per_peer, peers),
)
async def bruck(channel: Channel, obj: Any) -> list[Any]:
    """Bruck's algorithm: each rank sends what it holds to the rank a power of two behind it.

    It takes lg p steps for any p, so it wins for small items when p is not a power of two. The
    longest distance goes first, while the messages are smallest.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    rank, size = channel.rank, channel.size
    ahead = [obj] * size  # ahead[i] is the item of rank + i
    for distance in reversed(distances(size)):
        await channel.send((rank - distance) % size, ahead[: size - distance : 2 * distance])
        ahead[distance :: 2 * distance] = await channel.recv((rank + distance) % size)
    return ahead[size - rank :] + ahead[: size - rank]


def post_for_ring(channel: Channel, places: list[Array], skip: int = 0) -> None:
    """Post each rank's place for `ring`, whose messages come after `skip` others."""
    for step in range(1, channel.size):
        source = (channel.rank - 1) % channel.size
        channel.post(source, places[channel.rank - step], skip + step - 1)


def _post_for_recursive_doubling(channel: Channel, places: list[Array]) -> None:
    size = channel.size

    def held(rank: int, steps: int) -> list[int]:
        """The ranks whose items `rank` holds after so many exchanges, in the order of its dict."""
        cube = hypercube(rank, size)
        if steps:
            return held(rank, steps - 1) + held(cube.partners[-steps], steps - 1)
        return [rank] if cube.fold_partner is None else [rank, cube.fold_partner]

    cube = hypercube(channel.rank, size)
    if (partner := cube.fold_partner) is not None:
        ranks = held(partner, hypercube_counts(size)[0]) if cube.is_extra else [partner]
        channel.post(partner, {rank: places[rank] for rank in ranks if rank != channel.rank})
    for steps, partner in enumerate(reversed(cube.partners)):
        channel.post(partner, {rank: places[rank] for rank in held(partner, steps)})


def _post_for_bruck(channel: Channel, places: list[Array]) -> None:
    ahead = places[channel.rank :] + places[: channel.rank]
    for distance in distances(channel.size):
        channel.post((channel.rank + distance) % channel.size, ahead[distance :: 2 * distance])


# For each algorithm, what posts the parts of `out` for the messages that it will receive.
_POSTS: dict[AlgorithmFunction, Callable[[Channel, list[Array]], None]] = {
    ring: post_for_ring,
    recursive_doubling: _post_for_recursive_doubling,
    bruck: _post_for_bruck,
}


@ALLGATHER.on_several_hosts
def _for_hosts(cheapest: Algorithm, network: NetworkModel) -> Algorithm:
    return cheapest.by_host(_allgather_by_host)


async def _allgather_by_host(channel: Channel, obj: Any) -> list[Any]:
    """Gather within each host, exchange between the hosts' first ranks, and fan out again.

    The exchange is Bruck's, in which each item enters each other host once.
    """
    groups, host = ranks_by_host(channel.network), channel.network.hosts[channel.rank]
    parent, children, _ = tree_among(groups[host], channel.rank, groups[host][0], binomial_tree)
    held, from_child = {channel.rank: obj}, {}
    for child in reversed(children):
        from_child[child] = await channel.recv(child)
        held |= from_child[child]
    if parent is not None:
        await channel.send(parent, held)
        held |= await channel.recv(parent)
    else:
        count = len(groups)
        for distance in reversed(distances(count)):
            ahead = range(host, host + count - distance, 2 * distance)
            items = {rank: held[rank] for each in ahead for rank in groups[each % count]}
            await channel.send(groups[host - distance][0], items)
            held |= await channel.recv(groups[(host + distance) % count][0])
    for child in children:
        lacking = {rank: item for rank, item in held.items() if rank not in from_child[child]}
        await channel.send(child, lacking)
    return [held[rank] for rank in range(channel.size)]
