"""`Grequest`: a request for an operation that the program itself carries out."""

from typing import Any, Self

from phoenix.mpi._communicators.request import ProgramRequest, Request
from phoenix.mpi._objects.errors import ERR_OTHER, MPIError
from phoenix.mpi._objects.status import Status
from phoenix.mpi._startup import lifecycle

__all__ = ["Grequest"]


class _GeneralizedRequest(ProgramRequest):
    """Calls the query, free and cancel functions that the program gave to `Grequest.Start`."""

    is_abandoned = False  # the program has freed the request before completing it
    _is_queried = False

    def __init__(self, functions: dict[str, Any], args: Any, kwargs: Any) -> None:
        self._functions = functions
        self._args, self._kwargs = tuple(args or ()), dict(kwargs or {})

    def complete(self, value: Any) -> None:
        self.value, self.done = value, True

    def why(self) -> str:
        return "for Grequest.Complete"

    def cancel(self) -> None:
        self.call("cancel_fn", self.done)

    def fill_status(self, status: Status) -> None:
        """An error of the query function is the operation's, which `result` raises."""
        status._fill()
        self._is_queried, self.error = True, None
        try:
            self.call("query_fn", status)
        except MPIError as error:
            self.error = error

    def peek(self, status: Status | None) -> None:
        self.fill_status(Status() if status is None else status)
        self._is_queried = False
        super().result()

    def result(self) -> Any:
        if not self._is_queried:  # MPI calls the query function even if no status is wanted
            self.fill_status(Status())
        self.call("free_fn")
        return super().result()

    def call(self, name: str, *first: Any) -> None:
        """Call one of the functions. MPI sees only an error code, so a failure is an MPI error."""
        try:
            if (function := self._functions[name]) is not None:
                function(*first, *self._args, **self._kwargs)
        except MPIError:
            raise
        except Exception as error:
            raise MPIError(ERR_OTHER, f"the {name} of a Grequest raised {error!r}") from error


class Grequest(Request):
    """A generalized request, which is done when the program calls `Complete`."""

    _abandoned: _GeneralizedRequest | None = None  # between `Free` and a later `Complete`

    def __new__(cls, request: Any = None, *rest: Any, **keywords: Any) -> Self:
        self = super().__new__(cls, request, *rest, **keywords)
        if self and not isinstance(self._state.operation, _GeneralizedRequest):
            raise TypeError("expecting a generalized request")
        return self

    @classmethod
    def Start(
        cls,
        query_fn: Any = None,
        free_fn: Any = None,
        cancel_fn: Any = None,
        args: Any = None,
        kwargs: Any = None,
    ) -> Self:
        functions = {"query_fn": query_fn, "free_fn": free_fn, "cancel_fn": cancel_fn}
        return cls._of(_GeneralizedRequest(functions, args, kwargs))

    def complete(self, obj: Any = None) -> None:
        operation, engine = self._abandoned or self._live_state().operation, lifecycle.engine()
        with engine.lock:
            operation.complete(obj)
            is_abandoned = operation.is_abandoned
            engine.notify()
        if is_abandoned:
            self._state = self._abandoned = None
            operation.call("free_fn")

    def Complete(self) -> None:
        self.complete()

    def Free(self) -> None:
        """If the request is not complete, the null handle still takes a `Complete`."""
        operation = self._live_state().operation
        with lifecycle.engine().lock:
            is_complete, operation.is_abandoned = operation.done, not operation.done
        self._state = None
        if is_complete:
            operation.call("free_fn")
        else:
            self._abandoned = operation
