"""Who talks to whom: trees and hypercubes for any number of ranks.

A peer holds a run of consecutive ranks, so every subtree and subcube here is such a run.

`binomial_tree` and `hypercube` halve the ranks at the same places, which are where equal peers
divide them: at depth d, rank r is in part floor((r + 1/2) 2^d / p). A reduction that joins
neighbouring halves on either therefore combines in one and the same order, fixed by p alone.
"""

from functools import lru_cache
from typing import NamedTuple

_remembered = lru_cache(maxsize=1 << 14)


class Tree(NamedTuple):
    """One rank's place in a tree."""

    parent: int | None
    children: tuple[int, ...]  # the largest subtree first
    subtrees: tuple[range, ...] = ()  # the ranks under each child, in a binomial tree


@_remembered
def flat_tree(rank: int, size: int, root: int) -> Tree:
    if rank != root:
        return Tree(root, ())
    return Tree(None, tuple((root + offset) % size for offset in range(1, size)))


@_remembered
def chain_tree(rank: int, size: int, root: int) -> Tree:
    following = (rank + 1) % size
    return Tree(None if rank == root else (rank - 1) % size, (following,) * (following != root))


@_remembered
def binary_tree(rank: int, size: int, root: int) -> Tree:
    """Counted from the root, a node is followed by its left subtree and then by its right."""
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
    """How long a binary tree takes to fill if each rank sends one message a step: about 2 lg p."""
    return (size + 1).bit_length() - 2 + ((size + 1) // 3).bit_length()


@_remembered
def binomial_tree(rank: int, size: int, root: int) -> Tree:
    """The leader of a run hands the half that it is not in to that half's first rank."""
    parent, leader = None, root
    children, subtrees = [], []
    for depth in range(1, (size - 1).bit_length() + 1):
        other = _ranks_in(_part_of(leader, depth, size) ^ 1, depth, size)
        if rank in other:
            parent, leader = leader, other.start
        elif rank == leader and other:
            children.append(other.start)
            subtrees.append(other)
    return Tree(parent, tuple(children), tuple(subtrees))


class Hypercube(NamedTuple):
    """One rank's place in the largest hypercube that the ranks can fill.

    Each corner has one rank or two neighbours. Of two, one is spare: it hands its value to its mate
    at the start, and gets its result back at the end.
    """

    size: int
    dimensions: int
    corner: int
    mate: int | None
    is_spare: bool
    partners: tuple[int, ...]  # along each dimension, the nearest first; none for a spare rank

    def corner_of(self, rank: int) -> int:
        return _part_of(rank, self.dimensions, self.size)

    def is_across(self, rank: int, dimension: int) -> bool:
        """Whether `rank` is on the partner's side along that dimension."""
        return bool((self.corner_of(rank) ^ self.corner) >> dimension & 1)


@_remembered
def hypercube(rank: int, size: int, root: int = 0) -> Hypercube:
    """`root` is never spare."""
    dimensions = size.bit_length() - 1

    def leader_at(corner: int) -> int:
        ranks = _ranks_in(corner, dimensions, size)
        return root if root in ranks else ranks.start

    corner = _part_of(rank, dimensions, size)
    mate = next((other for other in _ranks_in(corner, dimensions, size) if other != rank), None)
    if rank != leader_at(corner):
        return Hypercube(size, dimensions, corner, mate, True, ())
    partners = tuple(leader_at(corner ^ 1 << dimension) for dimension in range(dimensions))
    return Hypercube(size, dimensions, corner, mate, False, partners)


def cube_counts(size: int) -> tuple[int, int, int]:
    """The dimensions, corners and spare ranks of a hypercube, for cost formulas."""
    dimensions = size.bit_length() - 1
    return dimensions, 1 << dimensions, size - (1 << dimensions)


def subcube_sizes(size: int) -> list[int]:
    """The most ranks that 1, 2, 4 and so on corners can have, up to half of the hypercube."""
    _, corners, spare = cube_counts(size)
    return [some + min(some, spare) for some in distances(corners)]


def distances(size: int) -> list[int]:
    """1, 2, 4 and so on, below `size`."""
    return [1 << step for step in range((size - 1).bit_length())]


def even_slices(length: int, parts: int) -> list[slice]:
    """As `numpy.array_split` cuts."""
    least, longer = divmod(length, parts)
    starts = [part * least + min(part, longer) for part in range(parts + 1)]
    return [slice(starts[part], starts[part + 1]) for part in range(parts)]


def _part_of(rank: int, depth: int, size: int) -> int:
    return ((2 * rank + 1) << depth) // (2 * size)


def _ranks_in(part: int, depth: int, size: int) -> range:
    start, stop = (-(((1 << depth) - 2 * size * edge) >> (depth + 1)) for edge in (part, part + 1))
    return range(start, stop)
