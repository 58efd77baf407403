"""Communication patterns that cross between hosts as seldom as they can.

Each function takes a `NetworkModel` that has `hosts`. Hosts may hold any numbers of ranks, in any
order. Every pattern is a valid tree over all the ranks, so a collective is still right, and only
slower, if ranks have moved since the model was made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.collectives.trees_and_hypercubes import Tree, binomial_tree, ranks_in

# Takes a rank, a number of ranks and a root, as `binomial_tree` does.
TreeShape: TypeAlias = Callable[[int, int, int], Tree]


@lru_cache(maxsize=256)
def ranks_by_host(network: NetworkModel) -> tuple[tuple[int, ...], ...]:
    """Return the ranks of each host, in order."""
    groups: list[list[int]] = [[] for _ in range(max(network.hosts) + 1)]
    for rank, host in enumerate(network.hosts):
        groups[host].append(rank)
    return tuple(map(tuple, groups))


def tree_among(ranks: Sequence[int], rank: int, root: int, shape: TreeShape) -> Tree:
    """Return a rank's place in a tree of the given shape that spans only `ranks`."""
    parent, children, _ = shape(ranks.index(rank), len(ranks), ranks.index(root))
    return Tree(None if parent is None else ranks[parent], tuple(ranks[i] for i in children))


@lru_cache(maxsize=1 << 14)
def spreading_tree(
    network: NetworkModel,
    rank: int,
    root: int,
    shape: TreeShape = binomial_tree,
    twin: int | None = None,
) -> Tree:
    """Return a rank's place in a tree that enters each host once, other than the root's.

    One rank of each host is its *gateway*. The gateways form a tree, and each is also the root of a
    tree within its host. `twin`, if given, is a rank on another host that must be the root's first
    child.
    """
    hosts, groups = network.hosts, ranks_by_host(network)
    gateways = [group[root % len(group)] for group in groups]  # so that ranks take turns
    gateways[hosts[root]] = root
    if twin is not None:
        gateways[hosts[twin]] = twin
    gateway = gateways[hosts[rank]]
    within = tree_among(groups[hosts[rank]], rank, gateway, shape)
    if rank != gateway:
        return within
    if twin is not None:
        first = shape(hosts[root], len(groups), hosts[root]).children[0]
        gateways[hosts[twin]], gateways[first] = gateways[first], twin
    across = tree_among(gateways, rank, root, shape)
    return Tree(across.parent, across.children + within.children)


class CombiningPlan(NamedTuple):
    """Who combines what in a reduction. The trees are as `reduce_up_tree` takes them."""

    top: int  # the rank that does the last combination
    trees: tuple[Tree, ...]  # by rank


class _Subtree(NamedTuple):
    """One combination in a reduction's fixed order, or one rank's value if it has no halves."""

    best_hosts: frozenset[int]  # where its result can be made with the fewest crossings
    halves: tuple[_Subtree, ...]
    first_rank: int


@lru_cache(maxsize=256)
def combining_plan(network: NetworkModel, width: int, root: int | None) -> CombiningPlan:
    """Give each combination of a fixed order to a rank, so that the fewest values cross hosts.

    The order is that of `binomial_tree` for `width` ranks, without any ranks that do not exist.
    `root` is the rank that needs the result, or None if all do.

    This is the small parsimony problem, and Fitch's algorithm solves it in two passes. Going up,
    the best hosts for a combination are those that are best for both halves, or failing that for
    either. Going down, each half stays on its parent's host if that is among its best. At least one
    half always does, and the rank that holds that half does the combination.
    """
    hosts = network.hosts
    parents: list[int | None] = [None] * len(hosts)
    children: list[tuple[int, ...]] = [()] * len(hosts)

    def survey(part: int, depth: int) -> _Subtree | None:
        span = ranks_in(part, depth, width)
        ranks = hosts[span.start : span.stop]
        if len(ranks) <= 1:
            return _Subtree(frozenset(ranks), (), span.start) if ranks else None
        left, right = survey(2 * part, depth + 1), survey(2 * part + 1, depth + 1)
        if left is None or right is None:
            return left or right
        best = left.best_hosts & right.best_hosts or left.best_hosts | right.best_hosts
        return _Subtree(best, (left, right), span.start)

    def assign(subtree: _Subtree, wanted_on: int) -> int:
        """Return the rank that will hold the subtree's result."""
        if not subtree.halves:
            return subtree.first_rank
        host = wanted_on if wanted_on in subtree.best_hosts else min(subtree.best_hosts)
        keeper, giver = (assign(half, host) for half in subtree.halves)
        if hosts[keeper] != host or (giver == root and hosts[giver] == host):
            keeper, giver = giver, keeper
        parents[giver] = keeper
        children[keeper] = (giver, *children[keeper])
        return keeper

    whole = survey(0, 0)
    assert whole is not None
    top = assign(whole, hosts[root or 0])
    return CombiningPlan(top, tuple(map(Tree, parents, children)))


def hosts_are_subcubes(network: NetworkModel) -> bool:
    """Whether halving the ranks again and again, as `hypercube` does, gives exactly the hosts."""
    groups, size = ranks_by_host(network), len(network.hosts)
    depth = len(groups).bit_length() - 1
    return len(groups) == 1 << depth and all(
        group == tuple(ranks_in(part, depth, size)) for part, group in enumerate(groups)
    )
