"""`Comm` and its subclasses: making, comparing and freeing communicators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar, cast
from zlib import crc32

from phoenix._comm.request import DONE
from phoenix.mpi._communicators import graphs
from phoenix.mpi._communicators.base import CommState
from phoenix.mpi._communicators.collectives import Collectives, Scans
from phoenix.mpi._communicators.data_movement import allgather_values
from phoenix.mpi._communicators.graphs import DistGraph, Graph
from phoenix.mpi._communicators.inter import creation as inter_creation
from phoenix.mpi._communicators.packed_objects import packed_items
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
    DIST_GRAPH,
    GRAPH,
    IDENT,
    IO,
    LASTUSEDCODE,
    PROC_NULL,
    TAG_UB,
    UNDEFINED,
    UNEQUAL,
    UNIVERSE_SIZE,
    WTIME_IS_GLOBAL,
)
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import (
    ERR_ARG,
    ERR_DIMS,
    ERR_GROUP,
    ERR_TAG,
    MPIError,
    last_used_code,
    unsupported,
)
from phoenix.mpi._objects.groups import GROUP_EMPTY, Group
from phoenix.mpi._objects.handles import Errhandler, method_property, predefine
from phoenix.mpi._objects.info import INFO_NULL, Info
from phoenix.mpi._startup import lifecycle

__all__ = [
    "COMM_NULL",
    "COMM_SELF",
    "COMM_WORLD",
    "Cartcomm",
    "Comm",
    "Distgraphcomm",
    "Graphcomm",
    "Intercomm",
    "Intracomm",
    "Topocomm",
]

T = TypeVar("T", bound="Topocomm")


class Comm(PointToPoint, Collectives):
    """A communicator: a group of ranks, with messages that no other communicator can receive."""

    def Get_size(self) -> int:
        return len(self._context.local_members)

    def Get_rank(self) -> int:
        return self._context.rank

    def Get_group(self) -> Group:
        return Group._of(tuple(self._members))

    def Is_inter(self) -> bool:
        return not self.Is_intra()

    def Is_intra(self) -> bool:
        context = self._live_state().context
        return context is None or context.joint is None

    def Get_topology(self) -> int:
        topology = self._live_state().topology
        return UNDEFINED if topology is None else int(topology.kind)

    def Get_info(self) -> Info:
        """Hints change nothing here, but are kept."""
        return Info.Create(self._live_state().hints)

    def Set_info(self, info: Info) -> None:
        self._live_state().hints.update(handles.checked_state(info, Info, "info").hints)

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
        mine, theirs = self._context, comm._context
        if (mine.joint is None) != (theirs.joint is None):
            return UNEQUAL
        likeness = max(
            Group._of(mine.local_members).Compare(Group._of(theirs.local_members)),
            Group._of(mine.members).Compare(Group._of(theirs.members)),
        )
        return CONGRUENT if likeness == IDENT else likeness

    def Dup(self, info: Info | None = None) -> Self:
        given = {} if info is None else hints.checked_hints(info)
        twin = self._dup(type(self))
        twin._state.topology = self._state.topology
        twin._state.hints.update(given)
        self._copy_attributes(twin)
        return twin

    def Clone(self) -> Self:
        return Comm.Dup(self)

    def Dup_with_info(self, info: Info) -> Self:
        hints.checked_hints(info)
        return Comm.Dup(self, info)

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        """Making a duplicate needs no message, so it is ready at once."""
        return Comm.Dup(self, info), Request._of(DONE)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        hints.checked_hints(info)
        return Comm.Idup(self, info)

    def Split(self, color: int = 0, key: int = 0) -> Any:
        return self._split(color, key, self._class_of_parts())

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        split_type = as_int(split_type)
        resource = hints.checked_hints(info).get("mpi_hw_resource_type")
        if split_type == COMM_TYPE_HW_GUIDED and resource in (None, "mpi_shared_memory"):
            split_type = COMM_TYPE_SHARED if resource else UNDEFINED
        if split_type in (COMM_TYPE_HW_GUIDED, COMM_TYPE_HW_UNGUIDED):
            raise unsupported("Split_type by hardware other than shared memory")
        if split_type not in (COMM_TYPE_SHARED, UNDEFINED):
            raise MPIError(ERR_ARG, f"{split_type} is neither COMM_TYPE_SHARED nor UNDEFINED")
        driver = self._context.driver
        host = driver.hosts.index(driver.hosts[driver.rank])
        color = UNDEFINED if split_type == UNDEFINED else host
        return self._split(color, key, self._class_of_parts())

    def Create(self, group: Group) -> Any:
        """The ranks of an intracommunicator may give different groups, if those do not overlap."""
        members, rank = self._subgroup(group), group.Get_rank()
        color = UNDEFINED if rank == UNDEFINED else 0 if self._context.joint else members[0]
        return self._split(color, rank, self._class_of_parts())

    def _class_of_parts(self) -> type[Comm]:
        """As in mpi4py, a part is of neither the program's subclass nor a topology's class."""
        return next(cls for cls in (Intracomm, Intercomm, Comm) if isinstance(self, cls))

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
        by_topology = {CART: Cartcomm, GRAPH: Graphcomm, DIST_GRAPH: Distgraphcomm}
        plain = Intracomm if Comm.Is_intra(comm) else Intercomm
        return by_topology.get(Comm.Get_topology(comm), plain)(comm)

    def Disconnect(self) -> None:
        self.Barrier()
        self.Free()

    @classmethod
    def Get_parent(cls) -> Comm:
        """The null intercommunicator, since no process is ever spawned."""
        return Intercomm()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        lifecycle.abort(as_int(errorcode), f"called Abort with code {errorcode}")

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        return Errhandler._calling(errhandler_fn)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live_state().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._set_errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._live_state()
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
    """A communicator within one group of ranks."""

    def _check_kind(self) -> None:
        if not Comm.Is_intra(self):
            raise TypeError("expecting an intracommunicator")

    def Create_intercomm(
        self, local_leader: int, peer_comm: Intracomm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        """Join this group with another. The last three arguments matter only on the leader."""
        if not isinstance(peer_comm, Intracomm):
            raise TypeError(f"peer_comm must be an MPI.Intracomm, not {type(peer_comm).__name__}")
        return inter_creation.connect(self, local_leader, peer_comm, remote_leader, tag, Intercomm)

    def Create_group(self, group: Group, tag: int = 0) -> Intracomm:
        """Make a communicator of `group`. Only the members of the group call this."""
        if isinstance(group, Group) and not group:  # as in Open MPI, this counts as empty
            group = GROUP_EMPTY
        members, tag = self._subgroup(group), as_int(tag)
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
        return _split_with_topology(self, signature, color, grid, Cartcomm)

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        rank, grid = self._context.rank, checked_grid(self._context.size, dims, periods)
        return rank if rank < math.prod(grid.dims) else UNDEFINED

    def Create_graph(
        self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
    ) -> Graphcomm:
        graph = graphs.checked_graph(self._context.size, index, edges)
        color = 0 if self._context.rank < len(graph.index) else UNDEFINED
        checksum = crc32(b"%a %a" % (graph.index, graph.edges))
        signature = f"Create_graph({len(graph.index)} nodes, with checksum {checksum})"
        return _split_with_topology(self, signature, color, graph, Graphcomm)

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        rank, graph = self._context.rank, graphs.checked_graph(self._context.size, index, edges)
        if not graph.index:
            raise MPIError(ERR_ARG, "the graph has no nodes")
        return rank if rank < len(graph.index) else UNDEFINED

    def Create_dist_graph_adjacent(
        self,
        sources: Sequence[int],
        destinations: Sequence[int],
        sourceweights: Sequence[int] | None = None,
        destweights: Sequence[int] | None = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        """Make a graph in which each rank lists the edges that end and begin at it."""
        hints.checked_hints(info)
        graph = graphs.adjacent_graph(self, sources, destinations, sourceweights, destweights)
        return _with_dist_graph(self, "Create_dist_graph_adjacent()", graph)

    def Create_dist_graph(
        self,
        sources: Sequence[int],
        degrees: Sequence[int],
        destinations: Sequence[int],
        weights: Sequence[int] | None = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        """Make a graph in which any rank may give any edge."""
        hints.checked_hints(info)
        graph = graphs.distribute_graph(self, sources, degrees, destinations, weights)
        return _with_dist_graph(self, "Create_dist_graph()", graph)


class Intercomm(Comm):
    """A communicator between two groups. A source, destination or root is in the remote group."""

    def _check_kind(self) -> None:
        if Comm.Is_intra(self):
            raise TypeError("expecting an intercommunicator")

    def Get_remote_size(self) -> int:
        return self._context.size

    def Get_remote_group(self) -> Group:
        return Group._of(self._context.members)

    remote_size = method_property("Get_remote_size")
    remote_group = method_property("Get_remote_group")

    def Merge(self, high: bool = False) -> Intracomm:
        """Make one communicator of both groups, in which the group that gave `high` comes last."""
        return inter_creation.merge(self, bool(high), Intracomm)


class Topocomm(Intracomm, NeighbourCollectives):
    """A communicator with a process topology: a grid, a graph or a distributed graph."""

    _TOPOLOGY: ClassVar[tuple[type, str]] = object, "topology"  # the class of it, and its name

    def _check_kind(self) -> None:
        super()._check_kind()
        for kind, name in (Topocomm._TOPOLOGY, self._TOPOLOGY):
            if self._state.topology is None or not isinstance(self._state.topology, kind):
                raise TypeError(f"expecting a {name} communicator")

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self._exchange_objects("neighbor_allgather()", [pack(sendobj)] * self.outdegree)

    def neighbor_alltoall(self, sendobj: Any) -> list[Any]:
        return self._exchange_objects("neighbor_alltoall()", packed_items(sendobj, self.outdegree))


class Cartcomm(Topocomm):
    """A communicator whose ranks form a Cartesian grid."""

    _TOPOLOGY = CartGrid, "Cartesian"

    @property
    def _grid(self) -> CartGrid:
        return cast(CartGrid, self._topology)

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
        signature = f"Sub({list(remains)})"
        return _split_with_topology(self, signature, grid.rank(corner), part, Cartcomm)


class Graphcomm(Topocomm):
    """A communicator whose ranks are the nodes of a graph, all of which each of them knows."""

    _TOPOLOGY = Graph, "general graph"

    @property
    def _graph(self) -> Graph:
        return cast(Graph, self._topology)

    def Get_dims(self) -> tuple[int, int]:
        return len(self._graph.index), len(self._graph.edges)

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return list(self._graph.index), list(self._graph.edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        return self._graph.sources(self._rank(rank))

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self._graph.sources(self._rank(rank)))

    dims, topo = method_property("Get_dims"), method_property("Get_topo")
    nnodes = property(lambda self: self.Get_dims()[0])
    nedges = property(lambda self: self.Get_dims()[1])
    index = property(lambda self: self.Get_topo()[0])
    edges = property(lambda self: self.Get_topo()[1])
    neighbors = property(lambda self: self.Get_neighbors(self.Get_rank()))
    nneighbors = property(lambda self: self.Get_neighbors_count(self.Get_rank()))


class Distgraphcomm(Topocomm):
    """A communicator with a directed graph, of which each rank knows only its own edges."""

    _TOPOLOGY = DistGraph, "distributed graph"

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        graph = cast(DistGraph, self._topology)
        return len(graph.incoming), len(graph.outgoing), graph.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        graph = cast(DistGraph, self._topology)
        weights = graph.weights and (list(graph.weights[0]), list(graph.weights[1]))
        return list(graph.incoming), list(graph.outgoing), weights


def _split_with_topology(
    comm: Intracomm, signature: str, color: int, topology: CartGrid | Graph, cls: type[T]
) -> T:
    """Check that all ranks made the same call, split by `color`, and give the result `topology`."""
    allgather_values(comm, signature, None)
    new = comm._split(color, comm._context.rank, cls)
    if new:
        new._state.topology = topology
    return new


def _with_dist_graph(comm: Intracomm, signature: str, graph: DistGraph) -> Distgraphcomm:
    new = comm._child(Distgraphcomm, str(comm._take_number(signature)), comm._members)
    new._state.topology = graph
    return new


COMM_NULL = predefine(Comm(), "COMM_NULL")
COMM_SELF = predefine(Intracomm._from_state(CommState()), "COMM_SELF")
COMM_WORLD = predefine(Intracomm._from_state(CommState()), "COMM_WORLD")
