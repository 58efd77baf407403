"""allreduce: every rank gets the reduction of all ranks' values."""

from functools import lru_cache
from typing import Any

from phoenix._comm.collectives.algorithms import AUTO, Algorithms, by_halves, once, per_rank
from phoenix._comm.collectives.arguments import Out, prepared
from phoenix._comm.collectives.bcast import binomial as binomial_bcast
from phoenix._comm.collectives.bcast import binomial_cost as bcast_cost
from phoenix._comm.collectives.bcast import range_broadcast
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Cost, Network
from phoenix._comm.collectives.operations import (
    NUMBER,
    Combiner,
    Function,
    Op,
    Vector,
    agreed_bytes,
    begin_reduction,
    operation,
    reduced,
    room_for,
    sliceable,
    with_op,
)
from phoenix._comm.collectives.phases import (
    Swap,
    by_messages,
    fold_cost,
    fold_in,
    fold_out,
    halve,
    halving_cost,
    reduce_around_ring,
    ring_cost,
)
from phoenix._comm.collectives.reduce import binomial as binomial_reduce
from phoenix._comm.collectives.reduce import binomial_cost as reduce_cost
from phoenix._comm.collectives.schedules import cube_counts, even_slices, hypercube

ALLREDUCE = Algorithms("allreduce")


async def allreduce(
    channel: Channel, x: Any, op: Op = "sum", algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        if type(x) in (float, int) and type(op) is str and algorithm == AUTO and out is None:
            signature, function, partners = _for_a_number(
                op, channel.rank, channel.size, channel.network
            )
            if partners:
                channel.sign(signature)
                for partner in partners:
                    await channel.send(partner, x, True)
                    theirs = await channel.recv(partner)
                    x = function(x, theirs) if channel.rank < partner else function(theirs, x)
                return x
        op = operation(op)
        vector, agreed = op.vector(x)
        nbytes = agreed_bytes(vector)
        chosen = begin_reduction(channel, ALLREDUCE, algorithm, out, op, agreed, nbytes)
        total = await chosen.run(channel, vector, op, out) if channel.size > 1 else vector
        return reduced(channel, total, x, out, total is vector)


@lru_cache(maxsize=1 << 14)
def _for_a_number(
    op: str, rank: int, size: int, network: Network
) -> tuple[str, Function, tuple[int, ...]]:
    """The set-up for one number, kept, because iterative programs reduce one at every step. There
    are partners only if the rank's part is a plain butterfly."""
    known = operation(op)
    signature, chosen = prepared(ALLREDUCE, AUTO, with_op(NUMBER, known), size, 0, network)
    cube = hypercube(rank, size)
    is_plain = chosen.run is butterfly and cube.mate is None
    return signature, known.function, cube.partners if is_plain else ()


def _and_back(phase: Cost) -> Cost:
    """A reduce-scatter, then the allgather that retraces it."""
    return phase.then(phase._replace(combined=0, copied=phase.combined))


def _butterfly_cost(p: int, n: float) -> Cost:
    steps, corners, _ = cube_counts(p)
    exchanges = Cost(steps, steps * n, corners * steps, corners * steps * n, combined=steps * n)
    return fold_cost(p, n, combined=True).then(exchanges.both_ways()).then(fold_cost(p, n))


@ALLREDUCE.add(_butterfly_cost, per_rank)
async def butterfly(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Recursive doubling.

    Hockney  lg p (a + nb + ny)
    LogGP    lg p (L + 2o + nG + ny)
    """
    cube = hypercube(channel.rank, channel.size)
    if cube.mate is not None:
        vector = await fold_in(channel, cube, vector, op)
    for partner in cube.partners:
        await channel.send(partner, vector)
        into = room_for(vector, out) if out is not None and partner == cube.partners[-1] else None
        vector = op.combine(vector, await channel.recv(partner), channel.rank < partner, into)
    return vector if cube.mate is None else await fold_out(channel, cube, vector)


@ALLREDUCE.add(lambda p, n: _and_back(ring_cost(p, n)), once, in_rank_order=False)
async def ring(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Reduce-scatter, then allgather, both around a ring.

    Hockney  2(p-1) a + (p-1)/p n (2b + y)
    LogGP    2(p-1)(L + 2o) + (p-1)/p n (2G + y)
    """
    rank, size = channel.rank, channel.size
    vector = sliceable(vector)
    parts = even_slices(len(vector), size)
    block = await reduce_around_ring(channel, [vector[part] for part in parts], op)
    total = room_for(vector, out)
    total[parts[rank]] = block
    for step in range(1, size):
        await channel.send((rank + 1) % size, block, give=True)
        total[parts[rank - step]] = block = await channel.recv((rank - 1) % size)
    return total


@ALLREDUCE.add(lambda p, n: _and_back(halving_cost(p, n)), by_halves)
async def rabenseifner(
    channel: Channel, vector: Vector, op: Combiner, out: Out, swap: Swap = by_messages
) -> Vector:
    """Reduce-scatter by recursive halving, then allgather by recursive doubling.

    Hockney  2 lg p a + (p-1)/p n (2b + y)
    LogGP    2 lg p (L + 2o) + (p-1)/p n (2G + y)
    """
    cube = hypercube(channel.rank, channel.size)
    total = room_for(vector, out)
    for partner, kept, given in reversed(await halve(channel, cube, vector, op, total, swap)):
        total[given] = await swap(channel, partner, total[kept], total[given])
    return await fold_out(channel, cube, total)


@ALLREDUCE.add(
    lambda p, n: reduce_cost(p, n).then(bcast_cost(p, n)),
    lambda crowd, peers: (by_halves(crowd, peers) + 1) / 2,
)
async def reduce_bcast(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Up a binomial tree and down again; down by range broadcast where ranks share peers.

    Hockney  lg p (2a + 2nb + ny)
    LogGP    lg p (2L + 4o + 2nG + ny)
    """
    total = await binomial_reduce(channel, vector, op, 0, out)
    bcast = range_broadcast if channel.network.peers < channel.size else binomial_bcast
    return await bcast(channel, total, 0)
