"""`Comm` and its subclasses: making, comparing and freeing communicators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from phoenix._comm.request import DONE
from phoenix.mpi._communicators.base import CommState, integer
from phoenix.mpi._communicators.collectives import Collectives, Scans, packed_items
from phoenix.mpi._communicators.data_movement import allgather_values
from phoenix.mpi._communicators.point_to_point import PointToPoint
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._communicators.send_receive import LARGEST_TAG
from phoenix.mpi._communicators.topology import (
    CartGrid,
    NeighbourCollectives,
    as_flags,
    checked_grid,
)
from phoenix.mpi._data.datatypes import integers
from phoenix.mpi._data.pickling import pack
from phoenix.mpi._objects import error_handlers, handles
from phoenix.mpi._objects import info as hints
from phoenix.mpi._objects.constants import (
    ANY_SOURCE,
    APPNUM,
    CART,
    COMM_TYPE_HW_GUIDED,
    COMM_TYPE_HW_UNGUIDED,
    COMM_TYPE_SHARED,
    CONGRUENT,
    IDENT,
    IO,
    LASTUSEDCODE,
    PROC_NULL,
    TAG_UB,
    UNDEFINED,
    UNIVERSE_SIZE,
    WTIME_IS_GLOBAL,
)
from phoenix.mpi._objects.errors import (
    ERR_ARG,
    ERR_DIMS,
    ERR_GROUP,
    ERR_TAG,
    MPIError,
    last_used_code,
    unsupported,
)
from phoenix.mpi._objects.groups import Group
from phoenix.mpi._objects.handles import Errhandler, method_property, predefine
from phoenix.mpi._objects.info import INFO_NULL, Info
from phoenix.mpi._startup import lifecycle

__all__ = ["COMM_NULL", "COMM_SELF", "COMM_WORLD", "Cartcomm", "Comm", "Intracomm", "Topocomm"]


class Comm(PointToPoint, Collectives):
    """A communicator: a group of ranks, with messages that no other communicator can receive."""

    def Get_size(self) -> int:
        return self._context.size

    def Get_rank(self) -> int:
        return self._context.rank

    def Get_group(self) -> Group:
        return Group._of(tuple(self._members))

    def Is_inter(self) -> bool:
        return not self.Is_intra()

    def Is_intra(self) -> bool:
        self._live_state()
        return True

    def Get_topology(self) -> int:
        return UNDEFINED if self._live_state().topology is None else CART

    def Get_info(self) -> Info:
        """Hints change nothing here, but are kept."""
        return Info.Create(self._live_state().hints)

    def Set_info(self, info: Info) -> None:
        self._live_state().hints.update(hints.checked_hints(info))

    size, rank, group = (
        method_property("Get_size"),
        method_property("Get_rank"),
        method_property("Get_group"),
    )
    is_inter, is_intra = method_property("Is_inter"), method_property("Is_intra")
    topology, info = method_property("Get_topology"), method_property("Get_info", "Set_info")

    @property
    def is_topo(self) -> bool:
        return self.Get_topology() != UNDEFINED

    def Compare(self, comm: Comm) -> int:
        if handles.checked_state(comm, Comm, "comm") is self._live_state():
            return IDENT
        likeness = self.Get_group().Compare(comm.Get_group())
        return CONGRUENT if likeness == IDENT else likeness

    def Dup(self, info: Info | None = None) -> Self:
        given = {} if info is None else hints.checked_hints(info)
        twin = self._dup(type(self))
        twin._inherit(self)
        twin._state.hints.update(given)
        self._copy_attributes(twin)
        return twin

    def Clone(self) -> Self:
        return Comm.Dup(self)

    def Dup_with_info(self, info: Info) -> Self:
        return Comm.Dup(self, info)

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        """Making a duplicate needs no message, so it is ready at once."""
        return Comm.Dup(self, info), Request._of(DONE)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        return Comm.Idup(self, info)

    def Split(self, color: int = 0, key: int = 0) -> Intracomm:
        return self._split(color, key, Intracomm)

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Intracomm:
        resource = hints.checked_hints(info).get("mpi_hw_resource_type")
        if split_type == COMM_TYPE_HW_GUIDED and resource in (None, "mpi_shared_memory"):
            split_type = COMM_TYPE_SHARED if resource else UNDEFINED
        if split_type in (COMM_TYPE_HW_GUIDED, COMM_TYPE_HW_UNGUIDED):
            raise unsupported("Split_type by hardware other than shared memory")
        if split_type not in (COMM_TYPE_SHARED, UNDEFINED):
            raise MPIError(ERR_ARG, f"{split_type} is neither COMM_TYPE_SHARED nor UNDEFINED")
        driver = self._context.driver
        host = driver.hosts.index(driver.hosts[driver.rank])
        return self._split(UNDEFINED if split_type == UNDEFINED else host, key, Intracomm)

    def Create(self, group: Group) -> Intracomm:
        """Ranks may give different groups, so long as those do not overlap."""
        members, rank = self._subgroup(group), group.Get_rank()
        return self._split(UNDEFINED if rank == UNDEFINED else members[0], rank, Intracomm)

    def Free(self) -> None:
        context = self._context
        if not self._state.constant:
            self._delete_attributes()
        super().Free()
        del self._context
        context.driver.free(context)

    @classmethod
    def fromint(cls, arg: int, /) -> Any:
        """The communicator with this number, as its most specific class, whichever is asked."""
        comm = super().fromint(arg)
        if not comm:
            return Comm()
        return Intracomm(comm) if comm._state.topology is None else Cartcomm(comm)

    def Disconnect(self) -> None:
        self.Barrier()
        self.Free()

    @classmethod
    def Get_parent(cls) -> Comm:
        """The null intercommunicator, since no process is ever spawned."""
        return Intercomm()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        lifecycle.abort(integer(errorcode), f"called Abort with code {errorcode}")

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        return Errhandler._calling(errhandler_fn)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live_state().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._set_errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        error_handlers.report(self, MPIError(errorcode))

    def _predefined_attributes(self) -> dict[int, Any]:
        return {
            TAG_UB: LARGEST_TAG,
            IO: ANY_SOURCE,
            WTIME_IS_GLOBAL: 0,
            APPNUM: 0,
            UNIVERSE_SIZE: self._context.driver.size,
            LASTUSEDCODE: last_used_code(),
        }

    def _subgroup(self, group: Group) -> tuple[int, ...]:
        members: tuple[int, ...] = handles.checked_state(group, Group, "group").members
        if strangers := set(members).difference(self._members):
            raise MPIError(ERR_GROUP, f"world rank {min(strangers)} is not in this communicator")
        return members


class Intracomm(Comm, Scans):
    """A communicator within one group of ranks, as all of them are here."""

    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        """Make a communicator of `group`. Only the members of the group call this."""
        members, tag = self._subgroup(group), integer(tag)
        if tag < 0:
            raise MPIError(ERR_TAG, f"a tag is 0 or more, not {tag}")
        if group.Get_rank() == UNDEFINED:
            return Intracomm()
        made = self._state.groups_made
        made[members, tag] = made.get((members, tag), 0) + 1
        return self._child(Intracomm, f"{members}.{tag}.{made[members, tag]}", members)

    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> Any:
        """Make a Cartesian communicator. `reorder` is only a permission, and is ignored."""
        grid = checked_grid(self._context.size, dims, periods)
        color = 0 if self._context.rank < math.prod(grid.dims) else UNDEFINED
        signature = f"Create_cart({list(grid.dims)}, {list(grid.periods)})"
        return _split_into_grid(self, signature, color, grid)

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        rank, grid = self._context.rank, checked_grid(self._context.size, dims, periods)
        return rank if rank < math.prod(grid.dims) else UNDEFINED


class Intercomm(Comm):
    """Intercommunicators are not supported, so only the null one can be made."""

    def __init__(self, comm: Any = None) -> None:
        if self:
            raise unsupported("MPI.Intercomm (intercommunicators)")


class Topocomm(Intracomm, NeighbourCollectives):
    """A communicator with a process topology. Only Cartesian topologies are supported."""

    def __new__(cls, comm: Any = None, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls, comm, *args, **kwargs)
        if made and made._state.topology is None:
            raise TypeError("expecting a topology communicator")
        return made

    def _inherit(self, old: Any) -> None:
        self._state.topology = old._grid

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self._exchange_objects("neighbor_allgather()", [pack(sendobj)] * self.outdegree)

    def neighbor_alltoall(self, sendobj: Any) -> list[Any]:
        return self._exchange_objects("neighbor_alltoall()", packed_items(sendobj, self.outdegree))


class Cartcomm(Topocomm):
    """A communicator whose ranks form a Cartesian grid."""

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        grid = self._grid
        return list(grid.dims), list(grid.periods), grid.coords(self._context.rank)

    dim = ndim = method_property("Get_dim")
    topo = method_property("Get_topo")
    dims = property(lambda self: self.Get_topo()[0])
    periods = property(lambda self: self.Get_topo()[1])
    coords = property(lambda self: self.Get_topo()[2])

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        rank = self._grid.rank(integers(coords, self.dim))
        if rank == PROC_NULL:
            raise MPIError(ERR_ARG, f"{list(coords)} is outside a grid of {self.dims}")
        return rank

    def Get_coords(self, rank: int) -> list[int]:
        return self._grid.coords(self._rank(rank))

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        grid, rank = self._grid, self._context.rank
        direction, disp = integers([direction, disp])
        if not 0 <= direction < len(grid.dims):
            raise MPIError(ERR_DIMS, f"a grid of {self.dims} has no direction {direction}")
        return grid.shifted_rank(rank, direction, -disp), grid.shifted_rank(rank, direction, disp)

    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        grid, remains = self._grid, as_flags(remain_dims, self.dim)
        corner = [0 if stays else at for stays, at in zip(remains, self.coords, strict=True)]
        kept = [axis for axis, stays in enumerate(remains) if stays]
        part = CartGrid(tuple(grid.dims[i] for i in kept), tuple(grid.periods[i] for i in kept))
        return _split_into_grid(self, f"Sub({list(remains)})", grid.rank(corner), part)


def _split_into_grid(comm: Intracomm, signature: str, color: int, grid: CartGrid) -> Cartcomm:
    """Check that all ranks made the same call, split by `color`, and give the result `grid`."""
    allgather_values(comm, signature, None)
    new: Cartcomm = comm._split(color, comm._context.rank, Cartcomm)
    if new:
        new._state.topology = grid
    return new


COMM_NULL = predefine(Comm(), "COMM_NULL")
COMM_SELF = predefine(Intracomm._from_state(CommState()), "COMM_SELF")
COMM_WORLD = predefine(Intracomm._from_state(CommState()), "COMM_WORLD")
