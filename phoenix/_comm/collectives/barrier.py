"""The barrier collective, which no rank leaves until all ranks have entered it."""

from phoenix._comm.collectives.arguments import begin_collective
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, NetworkModel, lg
from phoenix._comm.collectives.host_trees import spreading_tree
from phoenix._comm.collectives.selection import AUTO, Algorithm, AlgorithmTable, once_per_peer
from phoenix._comm.collectives.trees_and_hypercubes import distances

BARRIER = AlgorithmTable("barrier")


async def barrier(channel: Channel, algorithm: str = AUTO) -> None:
    with channel:
        await begin_collective(channel, BARRIER, algorithm, None).run(channel)


@BARRIER.add(lambda p, n: Cost(lg(p), 0, p * lg(p), 0).both_ways(), once_per_peer)
async def dissemination(channel: Channel) -> None:
    """Dissemination barrier: signal the rank d ahead and wait for the rank d behind, doubling d.

    After the step at distance d, each rank knows that the 2d ranks ending with itself have entered.
    It takes lg p steps for any p.

    Hockney  lg p a
    LogGP    lg p (L + 2o)
    """
    for distance in distances(channel.size):
        await channel.send((channel.rank + distance) % channel.size, None, give=True)
        await channel.recv((channel.rank - distance) % channel.size)


@BARRIER.on_several_hosts
def _for_hosts(cheapest: Algorithm, network: NetworkModel) -> Algorithm:
    return cheapest.by_host(_barrier_by_host)


async def _barrier_by_host(channel: Channel) -> None:
    """Signal up a tree that enters each host once, and then down it.

    The root and its first child signal each other at the same time, each for its own side of the
    tree. On two hosts the barrier therefore takes one crossing of the network, and not two.
    """
    parent, children, _ = spreading_tree(channel.network, channel.rank, 0)
    if parent is None:
        parent, children = children[0], children[1:]
    for child in reversed(children):
        await channel.recv(child)
    await channel.send(parent, None, give=True)
    await channel.recv(parent)
    for child in children:
        await channel.send(child, None, give=True)
