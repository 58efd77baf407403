"""Graph and distributed graph topologies: what a rank knows of each, and how it comes to know it.

The public classes `Graphcomm` and `Distgraphcomm` are in `comm`, because `Intracomm` creates them.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

from phoenix._comm.collectives.alltoall import run_alltoall
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.data_movement import allgather_values, run_collective
from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._objects.constants import DIST_GRAPH, GRAPH, PROC_NULL, UNWEIGHTED, WEIGHTS_EMPTY
from phoenix.mpi._objects.errors import ERR_ARG, ERR_NOT_SAME, MPIError


@dataclass(frozen=True)
class Graph:
    """A graph that every rank has whole. The neighbours of rank i end at `edges[index[i]]`."""

    kind: ClassVar[int] = GRAPH
    index: tuple[int, ...]
    edges: tuple[int, ...]

    def sources(self, rank: int) -> list[int]:
        return list(self.edges[self.index[rank - 1] if rank else 0 : self.index[rank]])

    destinations = sources

    @cached_property
    def one_way_edge(self) -> tuple[int, int] | None:
        """An edge that is listed more often than its reverse, if there is one."""
        nodes = range(len(self.index))
        counts = Counter((node, other) for node in nodes for other in self.sources(node))
        return next(((a, b) for (a, b), count in counts.items() if count > counts[b, a]), None)


@dataclass(frozen=True)
class DistGraph:
    """The edges of a distributed graph that end or begin at this rank."""

    kind: ClassVar[int] = DIST_GRAPH
    incoming: tuple[int, ...]
    outgoing: tuple[int, ...]
    weights: tuple[tuple[int, ...], tuple[int, ...]] | None  # of those two, if it is weighted

    def sources(self, rank: int) -> list[int]:
        return list(self.incoming)

    def destinations(self, rank: int) -> list[int]:
        return list(self.outgoing)


def checked_graph(size: int, index: Any, edges: Any) -> Graph:
    """Return the graph that these arguments describe, which must fit in `size` ranks."""
    index, edges = _listed(index), _listed(edges)
    if index and index[0] == 0 and index[-1] == len(edges):
        del index[0]  # mpi4py takes this for the row pointers of a sparse matrix
    if len(index) > size:
        raise MPIError(ERR_ARG, f"a graph of {len(index)} nodes needs more than {size} ranks")
    if any(start > stop for start, stop in pairwise([0, *index, len(edges)])):
        raise MPIError(
            ERR_ARG,
            f"index must hold running totals of the degrees, up to the {len(edges)} edges given",
        )
    return Graph(tuple(index), _checked_ranks(edges[: index[-1] if index else 0], len(index)))


def adjacent_graph(
    comm: CommBase, sources: Any, destinations: Any, sourceweights: Any, destweights: Any
) -> DistGraph:
    """Return this rank's part of a graph in which every rank has listed its own edges."""
    incoming, outgoing = (
        _checked_ranks(_listed(ranks), comm._context.size, PROC_NULL)
        for ranks in (sources, destinations)
    )
    first, second = _weights(sourceweights, len(incoming)), _weights(destweights, len(outgoing))
    if first is None and second is None:
        return DistGraph(incoming, outgoing, None)
    if (first is None and incoming) or (second is None and outgoing):
        raise MPIError(ERR_ARG, "give both sourceweights and destweights, or neither")
    return DistGraph(incoming, outgoing, (first or (), second or ()))


def distribute_graph(
    comm: CommBase, sources: Any, degrees: Any, destinations: Any, weights: Any
) -> DistGraph:
    """Send each edge that this rank gave to both of its ends, and return the edges that come.

    Edges are in the order of the ranks that gave them. So both ends of a repeated edge agree on
    the order of its copies.
    """
    size, sources = comm._context.size, _listed(sources)
    degrees = integers(_listed(degrees), len(sources))
    ends = _checked_ranks(integers(_listed(destinations), sum(degrees)), size)
    if min(degrees, default=0) < 0:
        raise MPIError(ERR_ARG, f"a degree cannot be {min(degrees)}")
    pairs = zip(_checked_ranks(sources, size), degrees, strict=True)
    starts = [source for source, degree in pairs for _ in range(degree)]
    given = _weights(weights, len(ends))

    items: list[tuple[list[Any], list[Any]]] = [([], []) for _ in range(size)]
    for start, end, weight in zip(starts, ends, given or [1] * len(ends), strict=True):
        items[end][0].append((start, weight))
        items[start][1].append((end, weight))
    kinds = allgather_values(comm, "Create_dist_graph()", (given is not None, bool(ends)))
    is_weighted = any(has_weights for has_weights, _ in kinds)
    if is_weighted and (False, True) in kinds:
        rank = kinds.index((False, True))
        raise MPIError(ERR_NOT_SAME, f"some ranks gave weights, but rank {rank}'s edges have none")
    items = run_collective(comm, "Create_dist_graph()", run_alltoall, items)
    incoming, in_weights, outgoing, out_weights = (
        tuple(edge[field] for item in items for edge in item[direction])
        for direction in (0, 1)
        for field in (0, 1)
    )
    return DistGraph(incoming, outgoing, (in_weights, out_weights) if is_weighted else None)


def _listed(values: Any) -> list[int]:
    return [] if values is None else integers(values)


def _checked_ranks(ranks: list[int], size: int, also: int | None = None) -> tuple[int, ...]:
    for rank in ranks:
        if not 0 <= rank < size and rank != also:
            raise MPIError(ERR_ARG, f"an edge names rank {rank}, in a graph of {size} ranks")
    return tuple(ranks)


def _weights(given: Any, degree: int) -> tuple[int, ...] | None:
    """Return the weights of `degree` edges, or None if the program says that there are none."""
    if given is None or (type(given) is int and given == UNWEIGHTED):
        return None
    if type(given) is int and given == WEIGHTS_EMPTY:
        if degree:
            raise ValueError("empty weights but nonzero degree")
        return ()
    weights = integers(given, degree)
    if min(weights, default=0) < 0:
        raise MPIError(ERR_ARG, f"a weight cannot be {min(weights)}")
    return tuple(weights)
