"""Cartesian process topologies, and the neighbourhood collectives that run on any topology.

The public classes `Topocomm` and `Cartcomm` are in `comm`, because `Intracomm` creates them.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phoenix._comm import grids
from phoenix._comm.collectives.channel import Channel
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.collectives import forms
from phoenix.mpi._communicators.data_movement import (
    BlockParser,
    PreparedCollective,
    payload_of,
    run_collective,
    store_payloads,
)
from phoenix.mpi._communicators.graphs import DistGraph, Graph
from phoenix.mpi._communicators.packed_objects import own
from phoenix.mpi._data.buffer_arguments import (
    parse_blocks,
    parse_buffer,
    parse_v_blocks,
    parse_w_blocks,
)
from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._data.pickling import unpack
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.constants import CART, PROC_NULL
from phoenix.mpi._objects.errors import ERR_ARG, ERR_DIMS, ERR_TOPOLOGY, MPIError


class CartGrid(NamedTuple):
    """The shape of a Cartesian topology. Ranks are numbered in row-major order."""

    dims: tuple[int, ...]
    periods: tuple[int, ...]

    @property
    def kind(self) -> int:
        return CART

    def coords(self, rank: int) -> list[int]:
        return grids.coords(self.dims, rank)

    def rank(self, coords: Sequence[int]) -> int:
        """Return the rank at `coords`, or PROC_NULL beyond an edge that is not periodic."""
        rank = 0
        for coord, length, is_periodic in zip(coords, self.dims, self.periods, strict=True):
            if not (is_periodic or 0 <= coord < length):
                return PROC_NULL
            rank = rank * length + coord % length
        return rank

    def shifted_rank(self, rank: int, axis: int, steps: int) -> int:
        other = grids.shifted(self.dims, rank, axis, steps, bool(self.periods[axis]))
        return PROC_NULL if other is None else other

    def sources(self, rank: int) -> list[int]:
        """Return the neighbours in MPI's order: for each axis, the lower and then the upper."""
        return [
            self.shifted_rank(rank, axis, step)
            for axis in range(len(self.dims))
            for step in (-1, 1)
        ]

    def destinations(self, rank: int) -> list[int]:
        return self.sources(rank)


class _Neighbourhood(NamedTuple):
    """A rank's neighbours, in the order of the blocks in its buffers."""

    sources: list[int]
    destinations: list[int]
    # The indices into `sources`, in the order in which a rank that is there twice sends its items.
    arrival_order: Sequence[int]


async def _exchange_with_neighbours(
    channel: Channel, neighbours: _Neighbourhood, items: list[Any]
) -> list[Any]:
    """Send an item to each destination, and return what each source sent, or None for PROC_NULL."""
    to_self: deque[Any] = deque()
    for dest, item in zip(neighbours.destinations, items, strict=True):
        if dest == channel.rank:
            to_self.append(item)
        elif dest != PROC_NULL:
            await channel.send(dest, item)
    arrived: list[Any] = [None] * len(neighbours.sources)
    for index in neighbours.arrival_order:
        source = neighbours.sources[index]
        if source == channel.rank:
            arrived[index] = to_self.popleft()
        elif source != PROC_NULL:
            arrived[index] = await channel.recv(source)
    return arrived


def _neighbour_methods(
    name: str, parse: BlockParser, is_gather: bool = False
) -> tuple[Callable[..., Any], ...]:
    """Build the blocking, non-blocking and persistent methods of one neighbourhood collective."""

    def blocks(spec: Any, count: int, writable: bool) -> list[TypedBuffer]:
        """A rank with no neighbours on one side needs no room there, whatever count it gives."""
        return parse(spec, count, writable) if count else []

    def prepare(self: NeighbourCollectives, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        neighbours = self._neighbourhood()
        sources, count = neighbours.sources, len(neighbours.destinations)
        outgoing = [parse_buffer(sendbuf)] * count if is_gather else blocks(sendbuf, count, False)
        parts = [
            None if source == PROC_NULL else part
            for source, part in zip(sources, blocks(recvbuf, len(sources), True), strict=True)
        ]

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                items = await _exchange_with_neighbours(
                    channel, neighbours, list(map(payload_of, outgoing))
                )
            return store_payloads(channel, parts, items, sources)

        return run

    return forms(name, prepare)


class NeighbourCollectives(CommBase):
    """The part of `Topocomm` that lists a rank's neighbours and exchanges data with them."""

    @property
    def _topology(self) -> CartGrid | Graph | DistGraph:
        topology: CartGrid | Graph | DistGraph | None = self._live_state().topology
        if topology is None:
            raise MPIError(ERR_TOPOLOGY, "this communicator has no topology; use Create_cart")
        return topology

    def _neighbourhood(self) -> _Neighbourhood:
        topology, rank = self._topology, self._context.rank
        sources, destinations = topology.sources(rank), topology.destinations(rank)
        if isinstance(topology, CartGrid):
            # Sides i and i ^ 1 are the two directions of one axis, and an item sent out on one side
            # arrives on the opposite one. This matters if both neighbours are the same rank.
            return _Neighbourhood(sources, destinations, [side ^ 1 for side in range(len(sources))])
        if isinstance(topology, Graph) and (edge := topology.one_way_edge):
            raise MPIError(
                ERR_TOPOLOGY,
                f"the graph has more edges from rank {edge[0]} to rank {edge[1]} than back, and a "
                "neighbourhood collective needs as many; use Create_dist_graph for one-way edges",
            )
        if sources.count(rank) != destinations.count(rank):
            raise MPIError(
                ERR_TOPOLOGY,
                f"rank {rank} must be among its own sources as often as among its destinations",
            )
        return _Neighbourhood(sources, destinations, range(len(sources)))

    inedges = property(lambda self: self._topology.sources(self._context.rank))
    outedges = property(lambda self: self._topology.destinations(self._context.rank))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = _neighbour_methods(
        "Neighbor_allgather", parse_blocks, is_gather=True
    )
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = _neighbour_methods(
        "Neighbor_allgatherv", parse_v_blocks, is_gather=True
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = _neighbour_methods(
        "Neighbor_alltoall", parse_blocks
    )
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = _neighbour_methods(
        "Neighbor_alltoallv", parse_v_blocks
    )
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = _neighbour_methods(
        "Neighbor_alltoallw", parse_w_blocks
    )

    def _exchange_objects(self, signature: str, items: list[Any]) -> list[Any]:
        neighbours, rank = self._neighbourhood(), self._context.rank
        arrived = run_collective(self, signature, _exchange_with_neighbours, neighbours, items)
        return [
            None if item is None else own(item) if source == rank else unpack(item)
            for source, item in zip(neighbours.sources, arrived, strict=True)
        ]


def checked_grid(size: int, dims: Any, periods: Any) -> CartGrid:
    """Return the grid that these arguments describe, which must fit in `size` ranks."""
    dims = integers(dims)
    if min(dims, default=1) < 1:
        raise MPIError(ERR_DIMS, f"a grid cannot be {dims}; Compute_dims fills in zeros")
    if math.prod(dims) > size:
        raise MPIError(ERR_ARG, f"a grid of {dims} needs more than {size} ranks")
    if periods is None or isinstance(periods, bool):
        periods = [bool(periods)] * len(dims)
    return CartGrid(tuple(dims), as_flags(periods, len(dims)))


def as_flags(values: Sequence[Any], count: int) -> tuple[int, ...]:
    """Convert exactly `count` truth values to zeros and ones."""
    return tuple(integers([bool(value) for value in values], count))


def Compute_dims(nnodes: int, dims: Any) -> list[int]:
    """Fill in the zeros of `dims` to make a balanced grid of `nnodes` ranks."""
    if not hasattr(dims, "__len__") and operator.index(dims) < 0:
        raise ValueError(f"a grid cannot have {dims} dimensions")
    given = integers(dims) if hasattr(dims, "__len__") else [0] * operator.index(dims)
    if (filled := grids.balanced(int(operator.index(nnodes)), given)) is None:
        raise MPIError(ERR_DIMS, f"{nnodes} ranks cannot make a grid of {given}")
    return filled


__all__ = ["Compute_dims"]
