"""Cartesian process topologies, and the neighbourhood collectives that run on them.

The public classes `Topocomm` and `Cartcomm` are in `comm`, because `Intracomm` creates them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phoenix._comm.collectives.channel import Channel
from phoenix.mpi._communicators.base import CommBase
from phoenix.mpi._communicators.collectives import forms, own
from phoenix.mpi._communicators.data_movement import (
    BlockParser,
    PreparedCollective,
    payload_of,
    run_collective,
    store_payloads,
)
from phoenix.mpi._data.buffer_arguments import (
    parse_blocks,
    parse_buffer,
    parse_v_blocks,
    parse_w_blocks,
)
from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._data.pickling import unpack
from phoenix.mpi._objects.constants import PROC_NULL
from phoenix.mpi._objects.errors import ERR_ARG, ERR_DIMS, ERR_TOPOLOGY, MPIError


class CartGrid(NamedTuple):
    """The shape of a Cartesian topology. Ranks are numbered in row-major order."""

    dims: tuple[int, ...]
    periods: tuple[int, ...]

    def coords(self, rank: int) -> list[int]:
        return [rank // math.prod(self.dims[i + 1 :]) % n for i, n in enumerate(self.dims)]

    def rank(self, coords: Sequence[int]) -> int:
        """Return the rank at `coords`, or PROC_NULL beyond an edge that is not periodic."""
        rank = 0
        for coord, length, is_periodic in zip(coords, self.dims, self.periods, strict=True):
            if not (is_periodic or 0 <= coord < length):
                return PROC_NULL
            rank = rank * length + coord % length
        return rank

    def shifted_rank(self, rank: int, axis: int, steps: int) -> int:
        coords = self.coords(rank)
        coords[axis] += steps
        return self.rank(coords)

    def neighbours(self, rank: int) -> list[int]:
        """Return the neighbours in MPI's order: for each axis, the lower and then the upper."""
        return [
            self.shifted_rank(rank, axis, step)
            for axis in range(len(self.dims))
            for step in (-1, 1)
        ]


async def _exchange_with_neighbours(
    channel: Channel, neighbours: list[int], items: list[Any]
) -> list[Any]:
    """Send `items[i]` to `neighbours[i]`, and return what each neighbour sent, or None.

    Sides `i` and `i ^ 1` are the two directions of one axis, and an item sent out on one side
    arrives on the receiver's opposite side. Receiving in that order keeps the two items apart when
    both neighbours on an axis are the same rank.
    """
    arrived: list[Any] = [None] * len(neighbours)
    for side, neighbour in enumerate(neighbours):
        if neighbour == channel.rank:
            arrived[side ^ 1] = items[side]
        elif neighbour != PROC_NULL:
            await channel.send(neighbour, items[side])
    for side in range(len(neighbours)):
        if neighbours[side ^ 1] not in (channel.rank, PROC_NULL):
            arrived[side ^ 1] = await channel.recv(neighbours[side ^ 1])
    return arrived


def _neighbour_methods(
    name: str, parse: BlockParser, is_gather: bool = False
) -> tuple[Callable[..., Any], ...]:
    """Build the blocking, non-blocking and persistent methods of one neighbourhood collective."""

    def prepare(self: NeighbourCollectives, sendbuf: Any, recvbuf: Any) -> PreparedCollective:
        neighbours = self.inedges
        count = len(neighbours)
        outgoing = [parse_buffer(sendbuf)] * count if is_gather else parse(sendbuf, count, False)
        parts = [
            None if neighbour == PROC_NULL else part
            for neighbour, part in zip(neighbours, parse(recvbuf, count, True), strict=True)
        ]

        async def run(channel: Channel) -> MPIError | None:
            with channel:
                channel.sign(f"{name}()")
                items = await _exchange_with_neighbours(
                    channel, neighbours, list(map(payload_of, outgoing))
                )
            return store_payloads(channel, parts, items, neighbours)

        return run

    return forms(name, prepare)


class NeighbourCollectives(CommBase):
    """The part of `Topocomm` that lists a rank's neighbours and exchanges data with them."""

    @property
    def _grid(self) -> CartGrid:
        grid: CartGrid | None = self._live_state().topology
        if grid is None:
            raise MPIError(ERR_TOPOLOGY, "this communicator has no topology; use Create_cart")
        return grid

    inedges = outedges = property(lambda self: self._grid.neighbours(self._context.rank))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: 2 * len(self._grid.dims))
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
        neighbours, rank = self.inedges, self._context.rank
        arrived = run_collective(self, signature, _exchange_with_neighbours, neighbours, items)
        return [
            None if item is None else own(item) if source == rank else unpack(item)
            for source, item in zip(neighbours, arrived, strict=True)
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
    """Fill in the zeros of `dims` to make a balanced grid of `nnodes` ranks.

    As in Open MPI, each prime factor in turn, from the largest, multiplies the shortest side.
    """
    given = integers(dims) if hasattr(dims, "__len__") else [0] * operator.index(dims)
    rest, remainder = divmod(operator.index(nnodes), math.prod(side or 1 for side in given))
    sides = [1] * given.count(0)
    if nnodes < 1 or remainder or min(given, default=0) < 0 or (rest > 1 and not sides):
        raise MPIError(ERR_DIMS, f"{nnodes} ranks cannot make a grid of {given}")
    for prime in reversed(_prime_factors(int(rest))):
        sides[sides.index(min(sides))] *= prime
    sides.sort()
    return [side or sides.pop() for side in given]


def _prime_factors(number: int) -> list[int]:
    factors = []
    for candidate in range(2, math.isqrt(number) + 1):
        while number % candidate == 0:
            factors.append(candidate)
            number //= candidate
    return [*factors, number] if number > 1 else factors


__all__ = ["Compute_dims"]
