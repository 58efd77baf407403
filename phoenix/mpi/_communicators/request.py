"""`Request` and `Prequest`: MPI's handles on the requests of the communicator core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Literal, Self

from phoenix._comm.request import BaseRequest, CoroutineRequest, SendReceive
from phoenix.mpi._objects.constants import PROC_NULL, UNDEFINED
from phoenix.mpi._objects.errors import ERR_IN_STATUS, ERR_REQUEST, SUCCESS, MPIError
from phoenix.mpi._objects.handles import Handle, State, predefine
from phoenix.mpi._objects.status import Status, checked_status
from phoenix.mpi._startup import lifecycle

__all__ = ["REQUEST_NULL", "Prequest", "Request"]

Requests = Sequence["Request"]
Statuses = list[Status] | None

_WAITS_SHOWN = 3


class HasStatus:
    """A mixin for a core request that has more to put in a `Status` than `fill_status` knows."""

    def fill_status(self, status: Status) -> None:
        raise NotImplementedError


class ProgramRequest(BaseRequest, HasStatus):
    """A request whose methods call the program's own functions, so they must not hold the lock."""

    def peek(self, status: Status | None) -> None:
        """Do `Get_status` for a request that is done."""
        raise NotImplementedError


class _RequestState(State):
    """What a `Request` handle refers to."""

    # The C extension makes these too, and sets slots sooner than other attributes.
    __slots__ = ("begin", "operation")

    # The communicator, method, arguments and keywords with which a restore can make `begin` again.
    made_by: tuple[Any, ...] | None = None

    def __init__(self, operation: BaseRequest | None = None) -> None:
        self.operation = operation  # None while a persistent request is not started
        self.begin: Callable[[], BaseRequest] | None = None  # starts a persistent request

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Load a snapshot's fields. Pickle itself would put them in `__dict__`, and miss slots."""
        for name, value in fields.items():
            setattr(self, name, value)


def fill_status(operation: BaseRequest, status: Status) -> None:
    """Describe a finished operation in `status`, as Open MPI does."""
    if isinstance(operation, HasStatus):
        operation.fill_status(status)
    elif isinstance(operation, SendReceive):
        fill_status(operation.receive, status)
    elif isinstance(operation, CoroutineRequest):
        status._fill()
    else:
        status._fill(PROC_NULL)


def _completes_quickly(operation: BaseRequest) -> bool:
    """Whether the operation is done, after the fast path has waited briefly for its message."""
    if operation.is_done():
        return True
    receive = operation.receive if type(operation) is SendReceive else operation
    if receive.context is None or not receive.context.driver.fast_path.complete(receive):
        return False
    return receive is operation or operation.is_done()


def wait_for(operation: BaseRequest, status: Status | None = None) -> Any:
    """Block until the operation of a blocking call is done, and return its result."""
    if not operation.is_done():
        engine = operation.context.driver.engine
        try:
            if not _completes_quickly(operation):
                engine.wait(operation.is_done, operation.why)
        except BaseException:  # a signal handler has raised
            with engine.lock:
                operation.cancel()
            raise
    if status is not None:
        fill_status(operation, checked_status(status))
    return operation.result()


class Request(Handle):
    """An operation that goes on while the program does.

    The lower-case methods return the objects that were received. The others return no values.
    """

    __slots__ = ("_state",)  # as in `_RequestState`

    _ERROR, _NULL = ERR_REQUEST, "REQUEST_NULL"

    @classmethod
    def _of(cls, operation: BaseRequest) -> Self:
        request = object.__new__(cls)
        request._state = _RequestState(operation)
        return request

    def _operation(self) -> BaseRequest | None:
        """None if the request is null, or is persistent and not started."""
        state: _RequestState | None = self._state
        return None if state is None else state.operation

    def _collect(self, status: Status | None, keep: bool = False) -> Any:
        """Fill `status` for a finished request. Unless `keep`, also end it and give its result."""
        state = self._state
        operation = None if state is None else state.operation
        if keep and isinstance(operation, ProgramRequest):
            operation.peek(None if status is None else checked_status(status))
        elif status is not None:
            if operation is None:
                checked_status(status)._fill()
            else:
                fill_status(operation, checked_status(status))
        if operation is None or keep:
            return None
        if state.begin is None:
            self._state = None
        else:
            state.operation = None
        try:
            return operation.result()
        except MPIError as error:
            if operation.context is not None and operation.context.error_handler is not None:
                operation.context.error_handler(error)
            raise

    def _is_done(self) -> bool:
        operation = self._operation()
        if operation is None or operation.is_done():
            return True
        lifecycle.engine().progress()
        return operation.is_done()

    def _wait(self, status: Status | None) -> Any:
        operation = self._operation()
        if operation is not None and not _completes_quickly(operation):
            lifecycle.engine().wait(operation.is_done, operation.why)
        return self._collect(status)

    def wait(self, status: Status | None = None) -> Any:
        return self._wait(status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self._collect(status)) if self._is_done() else (False, None)

    def Wait(self, status: Status | None = None) -> Literal[True]:
        if status is not None or not lifecycle.fast_path().wait_all((self,)):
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
        """Cancel a receive that is not yet matched. The request must be waited for either way."""
        self._live_state()
        operation, engine = self._operation(), lifecycle.engine()
        if isinstance(operation, ProgramRequest):
            operation.cancel()  # the program's function may wait for a thread that needs the lock
        elif operation is not None:
            with engine.entered():
                operation.cancel()
                engine.notify()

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
        if statuses is not None or not lifecycle.fast_path().wait_all(requests):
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
    """A persistent request: an operation that can be started again after each completion."""

    def __new__(cls, request: Any = None, *rest: Any, **keywords: Any) -> Self:
        self = super().__new__(cls, request, *rest, **keywords)
        if self and self._state.begin is None:
            raise TypeError("expecting a persistent request")
        return self

    @classmethod
    def _beginning(cls, begin: Callable[[], BaseRequest]) -> Self:
        state = _RequestState()
        state.begin = begin
        return cls._from_state(state)

    @classmethod
    def _restarting(cls, start: Callable[[], Request]) -> Self:
        return cls._beginning(lambda: start()._state.operation)

    def _made_by(self, comm: Handle, method: str, *arguments: Any, **keywords: Any) -> Self:
        named = {name: _own_copy(value) for name, value in keywords.items()}
        self._state.made_by = _own_copy(comm), method, _own_copy(arguments), named
        return self

    def Start(self) -> None:
        state = self._live_state()
        if state.begin is None or state.operation is not None:
            raise MPIError(ERR_REQUEST, "the request is under way; wait for it before Start")
        state.operation = state.begin()

    @classmethod
    def Startall(cls, requests: Sequence[Prequest]) -> None:
        for request in _checked(requests):
            Prequest.Start(request)  # type: ignore[arg-type]


REQUEST_NULL = predefine(Request(), "REQUEST_NULL")


def _own_copy(argument: Any) -> Any:
    """Copy the lists and handles in an argument, since the program may change or free its own."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_own_copy, argument))
    return argument._from_state(argument._state) if isinstance(argument, Handle) else argument


def _checked(requests: Requests) -> list[Request]:
    listed = [requests[index] for index in range(len(requests))]
    for request in listed:
        if not isinstance(request, Request):
            raise TypeError(f"expected an MPI.Request, not {type(request).__name__}")
    return listed


def _active(requests: list[Request]) -> dict[int, BaseRequest]:
    pairs = enumerate(map(Request._operation, requests))
    return {index: operation for index, operation in pairs if operation is not None}


def _finished(active: dict[int, BaseRequest], block: bool) -> list[int]:
    """The indices of the operations that are done. With `block`, wait until there is one."""

    def any_is_done() -> bool:
        return any(operation.is_done() for operation in active.values())

    def why() -> str:
        reasons = [operation.why() for operation in list(active.values())[:_WAITS_SHOWN]]
        return ", or ".join([*reasons, *["others"] * (len(active) > _WAITS_SHOWN)])

    # This polls even if a request is done already, or a busy source could starve the others.
    lifecycle.engine().progress()
    if block and not any_is_done():
        lifecycle.engine().wait(any_is_done, why)
    return [index for index, operation in active.items() if operation.is_done()]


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
    while block and pending and _completes_quickly(pending[-1]):
        pending.pop()

    def all_are_done() -> bool:
        while pending and pending[-1].is_done():
            pending.pop()
        return not pending

    if not all_are_done():
        if block:
            lifecycle.engine().wait(all_are_done, lambda: pending[-1].why() if pending else "")
        else:
            lifecycle.engine().progress()
    if all_are_done():
        return _collect(listed, statuses, keep)
    _lengthen(statuses, len(listed))
    return None


def _collect(requests: list[Request], statuses: Statuses, keep: bool) -> list[Any]:
    """Collect every request. A request that has failed does not keep the others from ending."""
    _lengthen(statuses, len(requests))
    given = [] if statuses is None else list(map(checked_status, statuses[: len(requests)]))
    values: list[Any] = []
    failure: Exception | None = None
    for request, status in zip_longest(requests, given):
        code = SUCCESS
        try:
            values.append(request._collect(status, keep))
        except MPIError as error:
            code, failure = error.Get_error_code(), error if failure is None else failure
        except Exception as error:  # an object cannot be unpickled
            failure = error if failure is None else failure
        if status is not None:
            status.error = code
    if isinstance(failure, MPIError):
        raise MPIError(ERR_IN_STATUS, str(failure)) from failure
    if failure is not None:
        raise failure
    return values


def _lengthen(statuses: Statuses, count: int) -> None:
    """Make a list long enough. A tuple that is too short gets only the first statuses."""
    if statuses is not None and len(statuses) < count and isinstance(statuses, list):
        statuses.extend(Status() for _ in range(count - len(statuses)))
