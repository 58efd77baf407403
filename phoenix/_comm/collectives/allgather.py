"""The allgather collective, which gives every rank the list of all ranks' items."""

from typing import Any

from phoenix._comm.collectives.arguments import Out, begin_collective, finish_items
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, lg
from phoenix._comm.collectives.reduction_steps import fold_cost
from phoenix._comm.collectives.selection import (
    AUTO,
    AlgorithmTable,
    per_cut_of_halves,
    per_level,
    per_rank,
)
from phoenix._comm.collectives.trees_and_hypercubes import (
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
