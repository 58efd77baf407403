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

_INT_MAX = 2**31 - 1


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

    def __new__(cls, comm: Any = None, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls, comm)
        if self:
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
        return self._context.members

    def _rank(self, value: Any, error_class: int = ERR_RANK) -> int:
        rank, size = value if type(value) is int else integer(value), self._context.size
        if not 0 <= rank < size:
            raise not_a_rank(rank, size, error_class)
        return rank

    def _run(self, body: CollectiveBody) -> Any:
        return CollectiveRequest(self._context).run(body)

    def _start(self, body: CollectiveBody, convert: Callable[[Any], Any] | None = None) -> Request:
        collective = CollectiveRequest(self._context, convert)
        collective.start(body)
        return Request._of(collective)

    def _dup(self, cls: type[C]) -> C:
        """Make a duplicate. This sends nothing, but takes a collective's number as its label."""

        async def number(channel: Channel) -> int:
            with channel:
                channel.sign("Dup")
            return channel.number

        return self._child(cls, str(self._run(number)), self._members)

    def _split(self, color: Any, key: Any, cls: type[C]) -> C:
        color, key = integer(color), integer(key)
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
        ranks = [rank for rank, choice in enumerate(choices) if choice["color"] == color]
        ranks.sort(key=lambda rank: choices[rank]["key"])
        return self._child(cls, f"{number}.{color}", [self._members[rank] for rank in ranks])

    def _child(self, cls: type[C], label: str, members: Sequence[int]) -> C:
        """Make a communicator of these world ranks.

        `label` must be the same on all `members`, and unique among this communicator's children.
        """
        state = CommState()
        state.context = self._context.driver.open(f"{self._context.id:x}/{label}", members)
        child = cls.__new__(cls)
        child._state = state
        child._set_errhandler(CommBase._first_errhandler or self._state.errhandler)
        return child

    def _inherit(self, original: Any) -> None:
        """Called on the result of `Dup`, so that a subclass can copy more from the original."""

    def _set_errhandler(self, errhandler: Errhandler) -> None:
        state = self._live_state()
        error_handlers.set_errhandler(self, errhandler)
        state.errhandler = self._errhandler
        if state.context is not None:
            state.context.set_error_handler(error_handlers.reporter(self))


def integer(value: Any) -> int:
    """Convert `value` as mpi4py converts it to a C int, with the same errors."""
    if not (hasattr(value, "__index__") or hasattr(value, "__int__")):
        raise TypeError(f"an integer is required, not {type(value).__name__}")
    number = int(value)
    if not -_INT_MAX - 1 <= number <= _INT_MAX:
        raise OverflowError(f"{number} is too large for MPI, whose integers have 32 bits")
    return number
