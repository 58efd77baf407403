"""The allreduce collective, which gives every rank the reduction of all ranks' values."""

from functools import lru_cache
from typing import Any

from phoenix._comm.collectives.arguments import Out, signature_and_algorithm
from phoenix._comm.collectives.bcast import binomial as binomial_bcast
from phoenix._comm.collectives.bcast import binomial_cost as bcast_cost
from phoenix._comm.collectives.bcast import range_broadcast
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, NetworkModel
from phoenix._comm.collectives.host_trees import combining_plan, hosts_are_subcubes, spreading_tree
from phoenix._comm.collectives.reduce import binomial as binomial_reduce
from phoenix._comm.collectives.reduce import binomial_cost as reduce_cost
from phoenix._comm.collectives.reduce import reduce_up_tree
from phoenix._comm.collectives.reduce_ops import (
    NUMBER_DESCRIPTION,
    Combiner,
    Function,
    Op,
    Vector,
    begin_reduction,
    describe_with_op,
    finish_reduction,
    operation,
    result_buffer,
    result_place,
    shared_nbytes,
    sliceable,
)
from phoenix._comm.collectives.reduction_steps import (
    SendRecv,
    fold_cost,
    fold_in,
    fold_out,
    halving_cost,
    reduce_around_ring,
    reduce_by_halving,
    ring_cost,
    send_recv,
)
from phoenix._comm.collectives.selection import (
    AUTO,
    Algorithm,
    AlgorithmTable,
    once_per_peer,
    per_cut_of_halves,
    per_rank,
)
from phoenix._comm.collectives.trees_and_hypercubes import (
    Tree,
    binomial_tree,
    even_slices,
    hypercube,
    hypercube_counts,
)

ALLREDUCE = AlgorithmTable("allreduce")


async def allreduce(
    channel: Channel, x: Any, op: Op = "sum", algorithm: str = AUTO, out: Out = None
) -> Any:
    """Reduce `x` over all ranks. A single number takes a fast path, with `butterfly` inlined."""
    with channel:
        if type(x) in (float, int) and type(op) is str and algorithm == AUTO and out is None:
            signature, function, partners = _scalar_setup(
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
        vector, description = op.vector(x)
        nbytes = shared_nbytes(vector)
        chosen = begin_reduction(channel, ALLREDUCE, algorithm, out, op, description, nbytes)
        total = await chosen.run(channel, vector, op, out) if channel.size > 1 else vector
        return finish_reduction(channel, total, x, out, total is vector)


@lru_cache(maxsize=1 << 14)
def _scalar_setup(
    op: str, rank: int, size: int, network: NetworkModel
) -> tuple[str, Function, tuple[int, ...]]:
    """Return the signature, combining function and partner ranks for an allreduce of one number.

    The result is cached because iterative programs reduce a number at every step. The partners are
    empty, which rules out the fast path, unless `auto` picks `butterfly` and this rank does not
    share its place in the `Hypercube` with another.
    """
    known = operation(op)
    signature, chosen = signature_and_algorithm(
        ALLREDUCE, AUTO, describe_with_op(NUMBER_DESCRIPTION, known), size, 0, network
    )
    cube = hypercube(rank, size)
    is_plain = chosen.run is butterfly and cube.fold_partner is None
    return signature, known.function, cube.partners if is_plain else ()


def _with_allgather(phase: Cost) -> Cost:
    """Return the cost of a reduce-scatter phase followed by the allgather that retraces it."""
    return phase.then(phase._replace(combined=0, copied=phase.combined))


def _butterfly_cost(p: int, n: float) -> Cost:
    steps, corners, _ = hypercube_counts(p)
    exchanges = Cost(steps, steps * n, corners * steps, corners * steps * n, combined=steps * n)
    return fold_cost(p, n, combined=True).then(exchanges.both_ways()).then(fold_cost(p, n))


@ALLREDUCE.add(_butterfly_cost, per_rank)
async def butterfly(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Recursive doubling: partners on a hypercube exchange and combine their whole vectors.

    It takes the fewest steps, so it wins for short vectors.

    Hockney  lg p (a + nb + ny)
    LogGP    lg p (L + 2o + nG + ny)
    """
    cube = hypercube(channel.rank, channel.size)
    mine = vector
    if cube.fold_partner is not None:
        vector = await fold_in(channel, cube, vector, op)
    for partner in cube.partners:
        await channel.send(partner, vector)
        fills_out = out is not None and partner == cube.partners[-1]
        into = result_buffer(vector, out) if fills_out else None
        vector = op.combine(vector, await channel.recv(partner), channel.rank < partner, into)
    if cube.fold_partner is None:
        return vector
    return await fold_out(channel, cube, vector, mine, result_place(mine, out))


@ALLREDUCE.add(lambda p, n: _with_allgather(ring_cost(p, n)), once_per_peer, in_rank_order=False)
async def ring(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Ring allreduce: a reduce-scatter and then an allgather, both around a ring.

    It sends the fewest bytes for any p, which suits very long vectors. It does not combine in rank
    order, so it runs only when asked for by name.

    Hockney  2(p-1) a + (p-1)/p n (2b + y)
    LogGP    2(p-1)(L + 2o) + (p-1)/p n (2G + y)
    """
    rank, size = channel.rank, channel.size
    vector = sliceable(vector)
    parts = even_slices(len(vector), size)
    block = await reduce_around_ring(channel, [vector[part] for part in parts], op)
    total = result_buffer(vector, out)
    total[parts[rank]] = block
    for step in range(1, size):
        await channel.send((rank + 1) % size, block, give=True)
        total[parts[rank - step]] = block = await channel.recv((rank - 1) % size)
    return total


@ALLREDUCE.add(lambda p, n: _with_allgather(halving_cost(p, n)), per_cut_of_halves)
async def rabenseifner(
    channel: Channel, vector: Vector, op: Combiner, out: Out, swap: SendRecv = send_recv
) -> Vector:
    """Rabenseifner's algorithm: reduce-scatter by recursive halving, then allgather by doubling.

    Each rank sends about twice the vector in all and combines only a share of it, so it wins for
    long vectors.

    Hockney  2 lg p a + (p-1)/p n (2b + y)
    LogGP    2 lg p (L + 2o) + (p-1)/p n (2G + y)
    """
    cube = hypercube(channel.rank, channel.size)
    total = result_buffer(vector, out)
    steps = await reduce_by_halving(channel, cube, vector, op, total, swap)
    for partner, _, given in steps if channel.can_post(total) else ():
        channel.post(partner, total[given])
    for partner, kept, given in reversed(steps):
        total[given] = await swap(channel, partner, total[kept], total[given], True)
    return await fold_out(channel, cube, total, total, total)


@ALLREDUCE.add(
    lambda p, n: reduce_cost(p, n).then(bcast_cost(p, n)),
    lambda ranks_per_peer, peers: (per_cut_of_halves(ranks_per_peer, peers) + 1) / 2,
)
async def reduce_bcast(channel: Channel, vector: Vector, op: Combiner, out: Out) -> Vector:
    """Reduce to rank 0 up a binomial tree, and then broadcast the result.

    It sends the fewest messages in all, so it wins when many ranks share few peers. In that case
    the broadcast is the range broadcast, and otherwise it goes down the same tree.

    Hockney  lg p (2a + 2nb + ny)
    LogGP    lg p (2L + 4o + 2nG + ny)
    """
    total = await binomial_reduce(channel, vector, op, 0, out)
    bcast = range_broadcast if channel.network.peers < channel.size else binomial_bcast
    parent = binomial_tree(channel.rank, channel.size, 0).parent
    if parent is not None and channel.can_post(place := result_place(vector, out)):
        if bcast is range_broadcast:
            channel.post_aside(0, place, is_to_all=True)
        else:
            channel.post(parent, place)
    return await bcast(channel, total, 0)


@ALLREDUCE.on_several_hosts
def _for_hosts(cheapest: Algorithm, network: NetworkModel) -> Algorithm:
    # If the hosts are subcubes, Rabenseifner's algorithm sends no more between them than a tree
    # does, and it spreads those bytes evenly over the links.
    if cheapest.run is rabenseifner and hosts_are_subcubes(network):
        return cheapest
    return cheapest.by_host(allreduce_by_host)


async def allreduce_by_host(
    channel: Channel, vector: Vector, op: Combiner, out: Out, width: int = 0, is_pure: bool = True
) -> Vector:
    """Reduce as `reduce_by_host` does, and send the result down a tree that enters each host once.

    If the last two partial results are on different hosts, their ranks swap them and both combine.
    That sends the same bytes, and saves the time of one crossing. It is not done unless `is_pure`
    says that the operation may be run twice on the same values.
    """
    rank, network = channel.rank, channel.network
    top, trees = combining_plan(network, width or channel.size, None)
    last = trees[top].children[0]
    twin = last if is_pure and network.hosts[last] != network.hosts[top] else None
    parent, children, _ = spreading_tree(network, rank, top, twin=twin)
    if twin is not None and rank in (top, twin):
        partner = twin if rank == top else top
        below = Tree(None, tuple(child for child in trees[rank].children if child != twin))
        half = await reduce_up_tree(channel, below, vector, op, None)
        await channel.send(partner, half)
        into = None if out is None else result_buffer(vector, out)
        total = op.combine(half, await channel.recv(partner), rank < partner, into)
    else:
        total = await reduce_up_tree(channel, trees[rank], vector, op, out)
        if parent is not None:
            total = await channel.recv_in_place(parent, vector, result_place(vector, out))
    for child in children:
        if child != twin:
            await channel.send_in_place(child, total)
    return total
