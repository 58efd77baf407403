"""Communication patterns: which ranks talk to which, in trees and hypercubes of any size.

A peer holds consecutive ranks. Every subtree and subcube here is therefore a range of consecutive
ranks, which keeps most messages inside a peer.

`binomial_tree` and `hypercube` split the ranks in halves at the same places, and those are where
the boundaries between equally loaded peers fall: at depth d, rank r is in part floor((r + 1/2) 2^d
/ p). A reduction on either pattern thus combines values in the same order, which depends only on p.
That is why a floating-point result has the same bits whichever algorithm `auto` picks.
"""

from functools import lru_cache
from typing import NamedTuple

_cached = lru_cache(maxsize=1 << 14)


class Tree(NamedTuple):
    """One rank's place in a tree."""

    parent: int | None
    children: tuple[int, ...]  # the largest subtree first
    subtrees: tuple[range, ...] = ()  # the ranks under each child, in a binomial tree


@_cached
def flat_tree(rank: int, size: int, root: int) -> Tree:
    """Return a rank's place in the tree where every other rank is a child of the root."""
    if rank != root:
        return Tree(root, ())
    return Tree(None, tuple((root + offset) % size for offset in range(1, size)))


@_cached
def chain_tree(rank: int, size: int, root: int) -> Tree:
    """Return a rank's place in the tree where each rank's only child is the next rank."""
    following = (rank + 1) % size
    return Tree(None if rank == root else (rank - 1) % size, (following,) * (following != root))


@_cached
def binary_tree(rank: int, size: int, root: int) -> Tree:
    """Return a rank's place in a balanced binary tree.

    Ranks are numbered in preorder, counting from the root: a node, then its left subtree, then its
    right subtree.
    """
    place = (rank - root) % size
    parent, node, end = None, 0, size
    while True:
        right = node + 1 + (end - node) // 2
        if node == place:
            children = [child for child in (node + 1, right) if child < end]
            return Tree(parent, tuple((root + child) % size for child in children))
        parent = (root + node) % size
        node, end = (node + 1, right) if place < right else (right, end)


def binary_steps(size: int) -> int:
    """Return how many steps a broadcast down a binary tree takes, which is about 2 lg p.

    Each rank is assumed to send one message a step.
    """
    return (size + 1).bit_length() - 2 + ((size + 1) // 3).bit_length()


@_cached
def binomial_tree(rank: int, size: int, root: int) -> Tree:
    """Return a rank's place in a binomial tree.

    The root starts out responsible for all ranks. At each depth, a responsible rank splits its
    range in two and hands the half that it is not in to that half's first rank, which becomes its
    child.
    """
    parent, subroot = None, root
    children, subtrees = [], []
    for depth in range(1, (size - 1).bit_length() + 1):
        other = ranks_in(_part_of(subroot, depth, size) ^ 1, depth, size)
        if rank in other:
            parent, subroot = subroot, other.start
        elif rank == subroot and other:
            children.append(other.start)
            subtrees.append(other)
    return Tree(parent, tuple(children), tuple(subtrees))


@_cached
def rotated_binomial_tree(rank: int, size: int, root: int) -> Tree:
    """Return a rank's place in the binomial tree of root 0, with all ranks shifted by `root`.

    If every rank is the root of one such tree, all ranks have equally many children in total.
    """
    parent, children, _ = binomial_tree((rank - root) % size, size, 0)
    shifted = tuple((child + root) % size for child in children)
    return Tree(None if parent is None else (parent + root) % size, shifted)


class Hypercube(NamedTuple):
    """One rank's place in the largest hypercube that the ranks can fill.

    A hypercube of d dimensions has 2^d positions, or *corners*. A rank's partners are at the
    corners whose numbers differ from its own in one bit.

    If the number of ranks is not a power of two, some corners hold two consecutive ranks. One of
    the two is *extra* and stays out of the exchanges: it sends its value to the other, its *fold
    partner*, at the start, and gets the result back at the end.
    """

    size: int
    dimensions: int
    corner: int
    fold_partner: int | None  # the other rank at this corner, if there are two
    is_extra: bool
    partners: tuple[int, ...]  # one per dimension, the nearest first; empty for an extra rank

    def corner_of(self, rank: int) -> int:
        return _part_of(rank, self.dimensions, self.size)

    def is_across(self, rank: int, dimension: int) -> bool:
        """Return whether `rank` is on the partner's side of the cube along `dimension`."""
        return bool((self.corner_of(rank) ^ self.corner) >> dimension & 1)


@_cached
def hypercube(rank: int, size: int, root: int = 0) -> Hypercube:
    """Return a rank's place in the hypercube, arranged so that `root` is never an extra rank."""
    dimensions = size.bit_length() - 1

    def rank_at(corner: int) -> int:
        ranks = ranks_in(corner, dimensions, size)
        return root if root in ranks else ranks.start

    corner = _part_of(rank, dimensions, size)
    fold_partner = next(
        (other for other in ranks_in(corner, dimensions, size) if other != rank), None
    )
    if rank != rank_at(corner):
        return Hypercube(size, dimensions, corner, fold_partner, True, ())
    partners = tuple(rank_at(corner ^ 1 << dimension) for dimension in range(dimensions))
    return Hypercube(size, dimensions, corner, fold_partner, False, partners)


def hypercube_counts(size: int) -> tuple[int, int, int]:
    """Return (d, 2^d, size - 2^d), where 2^d is the largest power of two not above `size`.

    For cost formulas: 2^d ranks exchange data in d steps, and the rest are left out of those steps.
    """
    dimensions = size.bit_length() - 1
    return dimensions, 1 << dimensions, size - (1 << dimensions)


def subcube_sizes(size: int) -> list[int]:
    """Return the most ranks that 1, 2, 4... hypercube positions hold, up to half the cube.

    A position holds two ranks at most, which happens only if `size` is not a power of two.
    """
    _, corners, extra = hypercube_counts(size)
    return [some + min(some, extra) for some in distances(corners)]


def distances(size: int) -> list[int]:
    """Return the powers of two that are less than `size`, in increasing order."""
    return [1 << step for step in range((size - 1).bit_length())]


def even_slices(length: int, parts: int) -> list[slice]:
    """Cut `length` items into `parts` nearly equal slices, as `numpy.array_split` does."""
    least, longer = divmod(length, parts)
    starts = [part * least + min(part, longer) for part in range(parts + 1)]
    return [slice(starts[part], starts[part + 1]) for part in range(parts)]


def _part_of(rank: int, depth: int, size: int) -> int:
    """Return which of the 2^depth parts holds `rank`, after `depth` splits in half."""
    return ((2 * rank + 1) << depth) // (2 * size)


def ranks_in(part: int, depth: int, size: int) -> range:
    """Return the ranks for which `_part_of` gives `part`."""
    start, stop = (-(((1 << depth) - 2 * size * edge) >> (depth + 1)) for edge in (part, part + 1))
    return range(start, stop)
