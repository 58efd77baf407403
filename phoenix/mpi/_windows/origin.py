"""The one-sided operations of `Win`. Each checks its arguments and sends one message."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from phoenix._comm.request import ConditionRequest
from phoenix.mpi._communicators.data_movement import payload_of
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._data.buffer_arguments import parse_buffer
from phoenix.mpi._data.datatypes import BY_CODE, Datatype
from phoenix.mpi._data.layout import DatatypeState
from phoenix.mpi._data.ops import NO_OP, REPLACE, SUM, Op, check_matching
from phoenix.mpi._data.typed_buffer import TypedBuffer, committed
from phoenix.mpi._objects.constants import PROC_NULL, WIN_FLAVOR_DYNAMIC
from phoenix.mpi._objects.conversions import as_count
from phoenix.mpi._objects.errors import (
    ERR_ARG,
    ERR_COUNT,
    ERR_DISP,
    ERR_OP,
    ERR_TRUNCATE,
    ERR_TYPE,
    ERR_WIN,
    MPIError,
)
from phoenix.mpi._objects.handles import Attributes, checked_state
from phoenix.mpi._windows.protocol import ACCUMULATE, FETCH, GET, PUT, SWAP, WindowState
from phoenix.mpi._windows.target import TargetRange

# An operation's target and its number for that target, or None if there was nothing to send.
Issued = tuple[int, int] | None


class Access(Attributes):
    """The part of `Win` that reads and writes other ranks' memory."""

    _ERROR, _NULL = ERR_WIN, "WIN_NULL"

    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        _put(self._live_state(), origin, target_rank, target, None)

    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        _get(self._live_state(), origin, target_rank, target)

    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        _accumulate(self._live_state(), origin, target_rank, target, op, None)

    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> None:
        _fetch(self._live_state(), origin, result, target_rank, target, op)

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        return self._request(_put(self._live_state(), origin, target_rank, target, _ignore))

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        return self._request(_get(self._live_state(), origin, target_rank, target))

    def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        return self._request(
            _accumulate(self._live_state(), origin, target_rank, target, op, _ignore)
        )

    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        return self._request(_fetch(self._live_state(), origin, result, target_rank, target, op))

    # The next two wait for their answer. It is nearly always needed at once, and programs that
    # read it before their Flush work on Open MPI's shared memory.

    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> None:
        window, target_disp = self._live_state(), as_count(target_disp)
        if target_rank != PROC_NULL:
            old = _single(result, "result", True)
            if op != NO_OP:
                check_matching(_single(origin, "origin"), old)
        if issued := _fetch(window, origin, result, target_rank, target_disp, op):
            window.wait(*issued)

    def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> None:
        window, target_disp = self._live_state(), as_count(target_disp)
        if target_rank == PROC_NULL:
            return
        new, expected = _single(origin, "origin"), _single(compare, "compare")
        old = _single(result, "result", True)
        check_matching(new, old)
        check_matching(expected, old)
        rank, place, _, _ = _check_access(window, "Compare_and_swap", target_rank, target_disp, old)
        message = SWAP, place, bytes(new.read()), bytes(expected.read())
        window.wait(rank, window.issue(rank, message, old.write))

    def _request(self, issued: Issued) -> Request:
        window, (rank, number) = self._state, issued or (PROC_NULL, 0)
        return Request._of(
            ConditionRequest(
                lambda: window.is_answered(rank, number),
                f"for rank {rank} to answer",
                lambda: window.raise_remote_error(rank),
            )
        )


AnswerHandler = Callable[[Any], None] | None


def _ignore(_: Any) -> None:
    """Passing this asks for an answer that carries no data, so that a request can wait for it."""


def _put(
    window: WindowState, origin: Any, rank: int, target: Any, on_answer: AnswerHandler
) -> Issued:
    if rank == PROC_NULL:
        return None
    given = parse_buffer(origin)
    rank, place, _, nbytes = _check_access(window, "Put", rank, target, given)
    _check_room("Put", given.nbytes, nbytes)
    if not given.nbytes:
        return None
    return rank, window.issue(rank, (PUT, place, payload_of(given)), on_answer, given.nbytes)


def _get(window: WindowState, origin: Any, rank: int, target: Any) -> Issued:
    if rank == PROC_NULL:
        return None
    kept = parse_buffer(origin, True)
    rank, place, _, nbytes = _check_access(window, "Get", rank, target, kept)
    _check_room("Get", nbytes, kept.nbytes)
    return (rank, window.issue(rank, (GET, place), kept.write, nbytes)) if nbytes else None


def _accumulate(
    window: WindowState, origin: Any, rank: int, target: Any, op: Op, on_answer: AnswerHandler
) -> Issued:
    if rank == PROC_NULL:
        return None
    given = parse_buffer(origin)
    rank, place, state, nbytes = _check_access(window, "Accumulate", rank, target, given)
    update = _update(given, state, nbytes, op)
    if not given.nbytes:
        return None
    return rank, window.issue(rank, (ACCUMULATE, place, *update), on_answer, given.nbytes)


def _fetch(window: WindowState, origin: Any, result: Any, rank: int, target: Any, op: Op) -> Issued:
    if rank == PROC_NULL:
        return None
    kept = parse_buffer(result, True)
    given = None if op == NO_OP else parse_buffer(origin)
    rank, place, state, nbytes = _check_access(
        window, "Get_accumulate", rank, target, given or kept
    )
    _check_room("Get_accumulate", nbytes, kept.nbytes)
    message = (GET, place) if given is None else (FETCH, place, *_update(given, state, nbytes, op))
    return (rank, window.issue(rank, message, kept.write, nbytes)) if nbytes else None


def _update(given: TypedBuffer, target: DatatypeState, nbytes: int, op: Op) -> tuple[Any, str, str]:
    """Check an accumulation. Return its data, and the names of its operation and basic type."""
    operation, basic, theirs = (
        checked_state(op, Op, "op"),
        given.datatype._state.basic,
        target.basic,
    )
    if not operation.constant or op == NO_OP:
        raise MPIError(ERR_OP, f"a window accumulates with a predefined operation, not {op!r}")
    _check_room("Accumulate", given.nbytes, nbytes)
    if not given.nbytes:
        return b"", "REPLACE", ""
    if basic is None or theirs is None:
        raise MPIError(ERR_TYPE, "to accumulate, a datatype must be made of one predefined type")
    if basic.dtype != theirs.dtype:
        raise MPIError(ERR_ARG, f"cannot accumulate {basic.name} into {theirs.name}")
    if op != REPLACE:
        operation.dtype_for(theirs)
    return payload_of(given), operation.constant, theirs.constant


def _check_access(
    window: WindowState, call: str, rank: int, target: Any, like: TypedBuffer
) -> tuple[int, TargetRange, DatatypeState, int]:
    """Check an access against the epoch and the window, and wait for the target's Post if needed.

    Returns the target's rank, and the range, datatype and size in bytes of the access there.
    """
    rank = window.comm._rank(rank)
    displacement, count, datatype = _target_of(target, like)
    state = committed(datatype)
    if count < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {count}")
    if displacement < 0:
        raise MPIError(ERR_DISP, f"a displacement cannot be {displacement}")
    window.epochs.check_access(rank, call)
    if window.epochs.started is not None:
        window.await_post(rank)
    nbytes, origin = count * state.size, displacement * window.disp_units[rank]
    place: TargetRange = origin, origin + nbytes, None
    if not state.is_dense:
        runs = state.layout.runs.repeated(count, state.extent)
        low, high = runs.bounds
        gaps = None if runs.is_single else (runs.starts, runs.lengths, runs.loops, -low)
        place = origin + low, origin + high, gaps
    if nbytes:
        window.check_range(rank, place, window.flavor == WIN_FLAVOR_DYNAMIC)
    return rank, place, state, nbytes


def _target_of(target: Any, like: TypedBuffer) -> tuple[int, int, Datatype]:
    """Parse a `target` argument into displacement, count and datatype. `like` gives defaults."""
    if target is None:
        return 0, like.count, like.datatype
    if not isinstance(target, list | tuple):
        if not hasattr(target, "__index__"):
            raise ValueError("target: expecting integral or list/tuple")
        return int(operator.index(target)), like.count, like.datatype
    if len(target) > 3:
        raise ValueError("target: expecting 3 items at most")
    defaults: list[Any] = [0, like.count, like.datatype]
    displacement, count, datatype = list(target) + defaults[len(target) :]
    if not isinstance(datatype, Datatype):
        if datatype not in BY_CODE:
            raise KeyError(f"target: cannot map {datatype!r} to MPI datatype")
        datatype = BY_CODE[datatype]
    return int(operator.index(displacement)), int(operator.index(count)), datatype


def _single(spec: Any, what: str, writable: bool = False) -> TypedBuffer:
    one = parse_buffer(spec, writable)
    if one.count != 1:
        raise ValueError(f"{what}: expecting a single element, got {one.count}")
    return one


def _check_room(call: str, nbytes: int, room: int) -> None:
    if nbytes > room:
        raise MPIError(ERR_TRUNCATE, f"{call} moves {nbytes} bytes into a place for {room}")
