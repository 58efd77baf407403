"""`CommBase`: the state of a communicator, and what its classes need to run collectives on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from phoenix._comm import collectives
from phoenix._comm.blocking.collective import CollectiveBody, CollectiveRequest
from phoenix._comm.blocking.driver import BlockingContext
from phoenix._comm.collectives.channel import Channel
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._objects import error_handlers
from phoenix.mpi._objects.constants import UNDEFINED
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import (
    ERR_ARG,
    ERR_COMM,
    ERR_NOT_SAME,
    ERR_OTHER,
    ERR_RANK,
    MPIError,
    not_a_rank,
)
from phoenix.mpi._objects.handles import ERRORS_RETURN, Attributes, Errhandler, State

C = TypeVar("C", bound="CommBase")


class CommState(State):
    """The communicator behind one or more handles."""

    context: BlockingContext | None = None  # None before Init
    errhandler: Errhandler = ERRORS_RETURN
    topology: Any = None

    def __init__(self) -> None:
        self.hints: dict[str, str] = {}
        self.groups_made: dict[tuple[Any, ...], int] = {}  # counts the calls of Create_group


class CommBase(Attributes):
    """The base of the classes that together make up `Comm`. It has no public method."""

    _ERROR, _NULL = ERR_COMM, "COMM_NULL"
    # The error handler of every new communicator, as `rc.errors` says. None means its parent's.
    _first_errhandler: ClassVar[Errhandler | None] = ERRORS_RETURN
    _errhandler: Errhandler = ERRORS_RETURN
    _folds_from_left: ClassVar[bool] = False  # `rc.fast_reduce` is off

    def __new__(cls, comm: Any = None, *rest: Any, **keywords: Any) -> Self:
        self = super().__new__(cls, comm, *rest, **keywords)
        if self:
            self._check_kind()
            self._set_errhandler(self._state.errhandler)
        return self

    @cached_property
    def _context(self) -> BlockingContext:
        context: BlockingContext | None = self._live_state().context
        if context is None:
            raise MPIError(ERR_OTHER, "MPI is not initialized; call MPI.Init() first")
        return context

    @property
    def _members(self) -> Sequence[int]:
        """The world ranks of the local group."""
        return self._context.local_members

    def _rank(self, value: Any, error_class: int = ERR_RANK) -> int:
        rank, size = value if type(value) is int else as_int(value), self._context.size
        if not 0 <= rank < size:
            raise not_a_rank(rank, size, error_class)
        return rank

    def _run(self, body: CollectiveBody) -> Any:
        context = self._context
        return CollectiveRequest(context.joint or context).run(body)

    def _start(self, body: CollectiveBody, convert: Callable[[Any], Any] | None = None) -> Request:
        collective = CollectiveRequest(self._context.joint or self._context, convert)
        collective.start(body)
        return Request._of(collective)

    def _take_number(self, signature: str) -> int:
        """Count a collective that sends nothing, and return its number, for use as a label."""

        async def number(channel: Channel) -> int:
            with channel:
                channel.sign(signature)
            return channel.number

        return int(self._run(number))

    def _dup(self, cls: type[C]) -> C:
        context = self._context
        remote = None if context.joint is None else context.members
        return self._child(cls, str(self._take_number("Dup")), self._members, remote)

    def _split(self, color: Any, key: Any, cls: type[C]) -> C:
        color, key = as_int(color), as_int(key)
        if color < 0 and color != UNDEFINED:
            raise MPIError(ERR_ARG, f"a color is 0 or more, or MPI.UNDEFINED, and not {color}")

        async def choose(channel: Channel) -> tuple[int, list[Any]]:
            choice = {"color": color, "key": key}
            return channel.number, await collectives.allgather(channel, choice, "auto", None)

        number, choices = self._run(choose)
        for rank, choice in enumerate(choices):
            if type(choice) is not dict:
                mine = f"rank {self._context.rank} splits the communicator"
                raise MPIError(ERR_NOT_SAME, f"{mine}, but rank {rank} called an allgather")
        if color == UNDEFINED:
            return cls._from_state(None)
        context, label = self._context, f"{number}.{color}"
        ranks = [rank for rank, choice in enumerate(choices) if choice["color"] == color]
        ranks.sort(key=lambda rank: choices[rank]["key"])
        members = [(context.joint or context).members[rank] for rank in ranks]
        if context.joint is None:
            return self._child(cls, label, members)
        local = [member for member in members if member not in context.ranks]
        remote = [member for member in members if member in context.ranks]
        return self._child(cls, label, local, remote) if remote else cls._from_state(None)

    def _child(
        self, cls: type[C], label: str, members: Sequence[int], remote: Sequence[int] | None = None
    ) -> C:
        """Make a communicator of these world ranks, or an intercommunicator from them to `remote`.

        `label` must be the same on all its ranks, and unique among this communicator's children.
        """
        return self._open(cls, f"{self._context.id:x}/{label}", members, remote)

    def _open(
        self, cls: type[C], name: str, members: Sequence[int], remote: Sequence[int] | None
    ) -> C:
        """As `_child`, with a name that is unique in the job."""
        state, driver = CommState(), self._context.driver
        state.context = (
            driver.open(name, members)
            if remote is None
            else driver.open_inter(name, members, remote)
        )
        child = cls.__new__(cls)
        child._state = state
        child._set_errhandler(CommBase._first_errhandler or self._state.errhandler)
        return child

    def _check_kind(self) -> None:
        """Raise TypeError if this class cannot be a handle on this kind of communicator."""

    def _set_errhandler(self, errhandler: Errhandler) -> None:
        state = self._live_state()
        error_handlers.set_errhandler(self, errhandler)
        state.errhandler = self._errhandler
        if state.context is not None:
            state.context.set_error_handler(error_handlers.reporter(self))
