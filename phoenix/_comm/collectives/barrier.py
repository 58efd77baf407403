"""barrier: no rank goes on until all have arrived."""

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, once
from phoenix._comm.collectives.arguments import begin
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost, lg
from phoenix._comm.collectives.schedules import distances

BARRIER = Algorithms("barrier")


async def barrier(channel: Channel, algorithm: str = AUTO) -> None:
    with channel:
        await begin(channel, BARRIER, algorithm, None).run(channel)


@BARRIER.add(lambda p, n: Cost(lg(p), 0, p * lg(p), 0).both_ways(), once)
async def dissemination(channel: Channel) -> None:
    """After the step at distance d, each rank has heard from the 2d ranks that end with itself.

    Hockney  lg p a
    LogGP    lg p (L + 2o)
    """
    for distance in distances(channel.size):
        await channel.send((channel.rank + distance) % channel.size, None, give=True)
        await channel.recv((channel.rank - distance) % channel.size)
