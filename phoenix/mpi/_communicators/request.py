"""`Request` and its kinds: handles on operations that go on while the program does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from phoenix.mpi._engine.activity import DONE, Activity, Condition
from phoenix.mpi._engine.engine import Why
from phoenix.mpi._objects.constants import UNDEFINED
from phoenix.mpi._objects.errors import ERR_IN_STATUS, ERR_REQUEST, SUCCESS, MPIError
from phoenix.mpi._objects.handles import Handle, State, predefine
from phoenix.mpi._objects.status import Status, checked
from phoenix.mpi._startup import lifecycle as life

__all__ = ["REQUEST_NULL", "Prequest", "Request"]

Requests = Sequence["Request"]
Statuses = list[Status] | None

_WAITS_SHOWN = 3


class _Persistent(State):
    current: Activity | None = None

    def __init__(self, begin: Callable[[], Activity]) -> None:
        self.begin = begin


def await_(activity: Activity, status: Status | None = None) -> Any:
    """Block until it is done, and give its result."""
    if not activity.is_done():
        engine = activity.context.engine
        try:
            engine.wait(activity.is_done, activity.why)
        except BaseException:
            with engine.lock:  # a signal handler has raised
                activity.cancel()
            raise
    if status is not None:
        activity.describe(checked(status))
    return activity.result()


class Request(Handle):
    """The upper-case methods give no values, and the lower-case ones the objects received."""

    _ERROR, _NULL = ERR_REQUEST, "REQUEST_NULL"

    @classmethod
    def _around(cls, state: State | None) -> Self:
        request = object.__new__(cls)
        request._state = Activity() if state is DONE else state  # so that no two are equal
        return request

    @classmethod
    def _when(
        cls, done: Callable[[], object], why: Why, finish: Callable[[], Any] | None = None
    ) -> Self:
        return cls._around(Condition(done, why, finish))

    def _activity(self) -> Activity | None:
        """None if the request is null, or is persistent and not started."""
        state = self._state
        return state.current if type(state) is _Persistent else state

    def _collect(self, status: Status | None, keep: bool = False) -> Any:
        activity = self._activity()
        if status is not None:
            checked(status)._fill() if activity is None else activity.describe(checked(status))
        if activity is None or keep:
            return None
        if activity is self._state:
            self._state = None
        else:
            self._state.current = None
        try:
            return activity.result()
        except MPIError as error:
            if hasattr(activity, "context") and activity.context.on_error is not None:
                activity.context.on_error(error)
            raise

    def _is_done(self) -> bool:
        activity = self._activity()
        if activity is None or activity.is_done():
            return True
        life.engine().progress()
        return activity.is_done()

    def _wait(self, status: Status | None) -> Any:
        activity = self._activity()
        if activity is not None and not activity.is_done():
            life.engine().wait(activity.is_done, activity.why)
        return self._collect(status)

    def wait(self, status: Status | None = None) -> Any:
        return self._wait(status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self._collect(status)) if self._is_done() else (False, None)

    def Wait(self, status: Status | None = None) -> Literal[True]:
        self._wait(status)
        return True

    def Test(self, status: Status | None = None) -> bool:
        if done := self._is_done():
            self._collect(status)
        return done

    def Get_status(self, status: Status | None = None) -> bool:
        if done := self._is_done():
            self._collect(status, keep=True)
        return done

    def Cancel(self) -> None:
        """Only a receive that is not yet matched is cancelled. Complete the request either way."""
        self._live()
        activity, engine = self._activity(), life.engine()
        if activity is not None and activity.calls_the_program:
            activity.cancel()  # the program's function may wait for a thread that needs the lock
        elif activity is not None:
            with engine.entered():
                activity.cancel()
                engine.stir()

    get_status, cancel = Get_status, Cancel

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        index, _, value = _any(requests, status, block=True)
        return index, value

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _any(requests, status)

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return _any(requests, status, block=True)[0]

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status)[:2]

    @classmethod
    def Get_status_any(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, keep=True)[:2]

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _all(requests, statuses, block=True) or []

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        values = _all(requests, statuses)
        return values is not None, values

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> Literal[True]:
        _all(requests, statuses, block=True)
        return True

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses) is not None

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses, keep=True) is not None

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, block=True)

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses)

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, block=True)[0]

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses)[0]

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, keep=True)[0]

    get_status_any, get_status_all = Get_status_any, Get_status_all
    get_status_some = Get_status_some


class Prequest(Request):
    """An operation that can be started again and again."""

    @classmethod
    def _beginning(cls, begin: Callable[[], Activity]) -> Self:
        return cls._around(_Persistent(begin))

    @classmethod
    def _restarting(cls, start: Callable[[], Request]) -> Self:
        return cls._beginning(lambda: start()._state)

    def Start(self) -> None:
        state = self._live()
        if type(state) is not _Persistent or state.current is not None:
            raise MPIError(ERR_REQUEST, "the request is under way; wait for it before Start")
        state.current = state.begin()

    @classmethod
    def Startall(cls, requests: Sequence[Prequest]) -> None:
        for request in _checked(requests):
            Prequest.Start(request)  # type: ignore[arg-type]


REQUEST_NULL = predefine(Request(), "REQUEST_NULL")


def _checked(requests: Requests) -> list[Request]:
    listed = [requests[index] for index in range(len(requests))]
    for request in listed:
        if not isinstance(request, Request):
            raise TypeError(f"expected an MPI.Request, not {type(request).__name__}")
    return listed


def _active(requests: list[Request]) -> dict[int, Activity]:
    pairs = enumerate(map(Request._activity, requests))
    return {index: activity for index, activity in pairs if activity is not None}


def _finished(active: dict[int, Activity], block: bool) -> list[int]:
    """Those that are done; with `block`, at least one."""

    def any_is_done() -> bool:
        return any(activity.is_done() for activity in active.values())

    def why() -> str:
        reasons = [activity.why() for activity in list(active.values())[:_WAITS_SHOWN]]
        return ", or ".join([*reasons, *["others"] * (len(active) > _WAITS_SHOWN)])

    # Even if one is done already, or a busy source could starve the others.
    life.engine().progress()
    if block and not any_is_done():
        life.engine().wait(any_is_done, why)
    return [index for index, activity in active.items() if activity.is_done()]


def _any(
    requests: Requests, status: Status | None, block: bool = False, keep: bool = False
) -> tuple[int, bool, Any]:
    listed = _checked(requests)
    if not (active := _active(listed)):
        return UNDEFINED, True, REQUEST_NULL._collect(status)
    if not (finished := _finished(active, block)):
        return UNDEFINED, False, None
    return finished[0], True, listed[finished[0]]._collect(status, keep)


def _some(
    requests: Requests, statuses: Statuses, block: bool = False, keep: bool = False
) -> tuple[list[int] | None, list[Any] | None]:
    listed = _checked(requests)
    if not (active := _active(listed)):
        return None, None
    finished = _finished(active, block)
    return finished, _collect([listed[index] for index in finished], statuses, keep)


def _all(
    requests: Requests, statuses: Statuses, block: bool = False, keep: bool = False
) -> list[Any] | None:
    listed = _checked(requests)
    pending = list(_active(listed).values())[::-1]

    def all_are_done() -> bool:
        while pending and pending[-1].is_done():
            pending.pop()
        return not pending

    if not all_are_done():
        if block:
            life.engine().wait(all_are_done, lambda: pending[-1].why() if pending else "")
        else:
            life.engine().progress()
    if all_are_done():
        return _collect(listed, statuses, keep)
    _lengthen(statuses, len(listed))
    return None


def _collect(requests: list[Request], statuses: Statuses, keep: bool) -> list[Any]:
    """One that failed does not keep the others from completing."""
    _lengthen(statuses, len(requests))
    values, failure = [], None
    for index, request in enumerate(requests):
        status, code = None if statuses is None else statuses[index], SUCCESS
        try:
            values.append(request._collect(status, keep))
        except MPIError as error:
            code, failure = error.Get_error_code(), failure or error
        if status is not None:
            status.error = code
    if failure is not None:
        raise MPIError(ERR_IN_STATUS, str(failure)) from failure
    return values


def _lengthen(statuses: Statuses, count: int) -> None:
    if statuses is not None and len(statuses) < count:
        statuses.extend(Status() for _ in range(count - len(statuses)))
