"""The prefix reductions: scan includes a rank's own value, and exscan only the earlier ranks'."""

from typing import Any

from phoenix._comm.collectives.arguments import Out
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, lg
from phoenix._comm.collectives.reduce_ops import (
    Combiner,
    Op,
    Vector,
    begin_reduction,
    finish_reduction,
    operation,
)
from phoenix._comm.collectives.selection import AUTO, AlgorithmTable, per_rank
from phoenix._comm.collectives.trees_and_hypercubes import distances

SCAN = AlgorithmTable("scan")
EXSCAN = AlgorithmTable("exscan")


async def scan(
    channel: Channel, x: Any, op: Op = "sum", algorithm: str = AUTO, out: Out = None
) -> Any:
    return await _prefix(channel, SCAN, x, op, algorithm, out)


async def exscan(
    channel: Channel, x: Any, op: Op = "sum", algorithm: str = AUTO, out: Out = None
) -> Any:
    """Reduce the values of all lower ranks. Rank 0 gets None, and its `out` is left alone."""
    return await _prefix(channel, EXSCAN, x, op, algorithm, out)


async def _prefix(
    channel: Channel, algorithms: AlgorithmTable, x: Any, op: Op, algorithm: str, out: Out
) -> Any:
    with channel:
        op = operation(op)
        vector, description = op.vector(x)
        chosen = begin_reduction(channel, algorithms, algorithm, out, op, description, 0)
        prefix = await chosen.run(channel, vector, op)
        return (
            None if prefix is None else finish_reduction(channel, prefix, x, out, prefix is vector)
        )


def _scan_cost(p: int, n: float) -> Cost:
    messages = sum(p - distance for distance in distances(p))
    cost = Cost(lg(p), lg(p) * n, messages, messages * n, combined=lg(p) * n)
    return cost.both_ways() if p > 2 else cost


@SCAN.add(_scan_cost, per_rank)
async def recursive_doubling(
    channel: Channel, vector: Vector, op: Combiner, first: int = 0
) -> Vector:
    """Recursive doubling (Hillis and Steele): send the running total d ranks ahead, doubling d.

    After the step at distance d, each rank has combined the 2d values that end with its own. Ranks
    below `first` take no part.

    Hockney  lg p (a + nb + ny)
    LogGP    lg p (L + 2o + nG + ny)
    """
    for distance in distances(channel.size - first):
        if channel.rank + distance < channel.size:
            await channel.send(channel.rank + distance, vector)
        if channel.rank - distance >= first:
            earlier = await channel.recv(channel.rank - distance)
            vector = op.combine(vector, earlier, mine_first=False)
    return vector


def _exscan_cost(p: int, n: float) -> Cost:
    return Cost(1, n, p - 1, (p - 1) * n).then(_scan_cost(p - 1, n))


@EXSCAN.add(_exscan_cost, per_rank, name="recursive_doubling")
async def shift_then_scan(channel: Channel, vector: Vector, op: Combiner) -> Vector:
    """Shift each value to the next rank, and then scan by recursive doubling from rank 1.

    Hockney  a + nb + lg(p-1) (a + nb + ny)
    LogGP    L + 2o + nG + lg(p-1) (L + 2o + nG + ny)
    """
    if channel.rank + 1 < channel.size:
        await channel.send(channel.rank + 1, vector)
    if channel.rank == 0:
        return None
    return await recursive_doubling(channel, await channel.recv(channel.rank - 1), op, first=1)
