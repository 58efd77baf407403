"""allgather: every rank gets every rank's item."""

from typing import Any

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, by_halves, per_level, per_rank
from phoenix._comm.collectives.arguments import Out, begin, results
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost, lg
from phoenix._comm.collectives.phases import fold_cost
from phoenix._comm.collectives.schedules import cube_counts, distances, hypercube, subcube_sizes

# Items may differ in size, so `auto` cannot look at them. It loses little: every rank must take in
# the same bytes whichever algorithm brings them.
ALLGATHER = Algorithms("allgather", assumed_bytes=1024)


async def allgather(channel: Channel, obj: Any, algorithm: str = AUTO, out: Out = None) -> Any:
    with channel:
        chosen = begin(channel, ALLGATHER, algorithm, out)
        return results(channel, await chosen.run(channel, obj), out)


def ring_cost(p: int, n: float) -> Cost:
    return Cost(p - 1, (p - 1) * n, p * (p - 1), p * (p - 1) * n).both_ways()


@ALLGATHER.add(ring_cost, per_rank)
async def ring(channel: Channel, obj: Any) -> list[Any]:
    """Each item goes once around the ring.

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
    steps, corners, _ = cube_counts(p)
    exchanges = Cost(steps, sum(subcube_sizes(p)) * n, corners * steps, p * (corners - 1) * n)
    return fold_cost(p, n).then(exchanges.both_ways()).then(fold_cost(p, (p - 1) * n))


@ALLGATHER.add(_recursive_doubling_cost, lambda crowd, peers: crowd * by_halves(crowd, peers))
async def recursive_doubling(channel: Channel, obj: Any) -> list[Any]:
    """Partners swap all that they hold. The farthest go first, while that is least.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    cube = hypercube(channel.rank, channel.size)
    held = {channel.rank: obj}
    if cube.mate is not None:
        if cube.is_spare:
            await channel.send(cube.mate, held)
        held |= await channel.recv(cube.mate)
    for partner in reversed(cube.partners):
        await channel.send(partner, held)
        held |= await channel.recv(partner)
    if cube.mate is not None and not cube.is_spare:
        await channel.send(cube.mate, {rank: held[rank] for rank in held if rank != cube.mate})
    return [held[rank] for rank in range(channel.size)]


@ALLGATHER.add(
    lambda p, n: Cost(lg(p), (p - 1) * n, p * lg(p), p * (p - 1) * n).both_ways(),
    lambda crowd, peers: crowd * per_level(crowd, peers),
)
async def bruck(channel: Channel, obj: Any) -> list[Any]:
    """Bruck's shifts, which need no power of two. The longest goes first, while least is held.

    Hockney  lg p a + (p-1) nb
    LogGP    lg p (L + 2o) + (p-1) nG
    """
    rank, size = channel.rank, channel.size
    ahead = [obj] * size  # ahead[i] is the item of rank + i
    for distance in reversed(distances(size)):
        await channel.send((rank - distance) % size, ahead[: size - distance : 2 * distance])
        ahead[distance :: 2 * distance] = await channel.recv((rank + distance) % size)
    return ahead[size - rank :] + ahead[: size - rank]
