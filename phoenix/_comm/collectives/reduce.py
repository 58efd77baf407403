"""The reduce collective, which gives the root the reduction of all ranks' values."""

from typing import Any

from phoenix._comm.collectives.arguments import Out, checked_root
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import Cost, NetworkModel, lg
from phoenix._comm.collectives.host_trees import combining_plan
from phoenix._comm.collectives.reduce_ops import (
    Combiner,
    Op,
    Vector,
    begin_reduction,
    finish_reduction,
    operation,
    result_buffer,
    result_place,
    shared_nbytes,
)
from phoenix._comm.collectives.reduction_steps import halving_cost, reduce_by_halving
from phoenix._comm.collectives.selection import AUTO, Algorithm, AlgorithmTable, per_cut_of_halves
from phoenix._comm.collectives.trees_and_hypercubes import (
    Tree,
    binomial_tree,
    hypercube,
    hypercube_counts,
)

REDUCE = AlgorithmTable("reduce")


async def reduce(
    channel: Channel, x: Any, op: Op = "sum", root: int = 0, algorithm: str = AUTO, out: Out = None
) -> Any:
    with channel:
        root = checked_root(channel, root)
        op = operation(op)
        vector, description = op.vector(x)
        out = out if channel.rank == root else None
        chosen = begin_reduction(
            channel,
            REDUCE,
            algorithm,
            out,
            op,
            f"{description}, root={root}",
            shared_nbytes(vector),
        )
        total = await chosen.run(channel, vector, op, root, out) if channel.size > 1 else vector
        return (
            finish_reduction(channel, total, x, out, total is vector)
            if channel.rank == root
            else None
        )


def binomial_cost(p: int, n: float) -> Cost:
    return Cost(lg(p), lg(p) * n, p - 1, (p - 1) * n, combined=lg(p) * n)


@REDUCE.add(binomial_cost, per_cut_of_halves)
async def binomial(channel: Channel, vector: Vector, op: Combiner, root: int, out: Out) -> Vector:
    """Binomial tree: each rank combines its children's vectors with its own, and sends that up.

    It takes the fewest steps, so it wins for short vectors.

    Hockney  lg p (a + nb + ny)
    LogGP    lg p (L + 2o + nG + ny)
    """
    return await reduce_up_tree(
        channel, binomial_tree(channel.rank, channel.size, root), vector, op, out
    )


async def reduce_up_tree(
    channel: Channel, tree: Tree, vector: Vector, op: Combiner, out: Out
) -> Vector:
    """Reduce up `tree`. The root returns the result, and every other rank returns None."""
    parent, children, _ = tree
    for child in reversed(children):
        is_last = parent is None and child == children[0]
        into = result_buffer(vector, out) if out is not None and is_last else None
        vector = op.combine(vector, await channel.recv(child), channel.rank < child, into)
    if parent is None:
        return vector
    await channel.send(parent, vector, give=bool(children))
    return None


def _reduce_scatter_gather_cost(p: int, n: float) -> Cost:
    steps, corners, _ = hypercube_counts(p)
    gathered = n * (corners - 1) / corners
    gather = Cost(steps, gathered, corners - 1, steps * n / 2, copied=gathered)
    return halving_cost(p, n).then(gather)


@REDUCE.add(_reduce_scatter_gather_cost, per_cut_of_halves)
async def reduce_scatter_gather(
    channel: Channel, vector: Vector, op: Combiner, root: int, out: Out
) -> Vector:
    """Rabenseifner's algorithm: reduce-scatter by recursive halving, then a binomial gather.

    The ranks share the work of combining, and the root receives the vector only about twice over,
    so it wins for long vectors.

    Hockney  2 lg p a + (p-1)/p n (2b + y)
    LogGP    2 lg p (L + 2o) + (p-1)/p n (2G + y)
    """
    cube = hypercube(channel.rank, channel.size, root)
    total = result_buffer(vector, out)
    steps = await reduce_by_halving(channel, cube, vector, op, total)
    for dimension, (partner, kept, given) in reversed(list(enumerate(steps))):
        if cube.is_across(root, dimension):
            await channel.send_in_place(partner, total[kept], give=True)
            return None
        place = total[given]
        total[given] = await channel.recv_in_place(partner, place, place)
    return total


@REDUCE.on_several_hosts
def _for_hosts(cheapest: Algorithm, network: NetworkModel) -> Algorithm:
    return cheapest.by_host(reduce_by_host)


async def reduce_by_host(
    channel: Channel, vector: Vector, op: Combiner, root: int, out: Out, width: int = 0
) -> Vector:
    """Reduce in the usual order, with each combination on the host that saves most crossings.

    With `width`, the order is instead that of so many ranks, as in `combining_plan`.
    """
    top, trees = combining_plan(channel.network, width or channel.size, root)
    total = await reduce_up_tree(channel, trees[channel.rank], vector, op, out)
    if top == root:
        return total
    if channel.rank == top:
        await channel.send_in_place(root, total, give=True)
    if channel.rank != root:
        return None
    return await channel.recv_in_place(top, vector, result_place(vector, out))
