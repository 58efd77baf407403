"""`Grequest`: a request for an operation that the program itself carries out."""

from typing import Any, Self

from phoenix.mpi._communicators.request import ProgramRequest, Request
from phoenix.mpi._objects.status import Status
from phoenix.mpi._startup import lifecycle

__all__ = ["Grequest"]


class _GeneralizedRequest(ProgramRequest):
    """Calls the query, free and cancel functions that the program gave to `Grequest.Start`."""

    def __init__(self, functions: tuple[Any, Any, Any], args: Any, kwargs: Any) -> None:
        self._query, self._free, self._cancel = functions
        self._args, self._kwargs = tuple(args or ()), dict(kwargs or {})

    def complete(self, value: Any) -> None:
        self.value, self.done = value, True

    def why(self) -> str:
        return "for Grequest.Complete"

    def cancel(self) -> None:
        if self._cancel is not None:
            self._cancel(self.done, *self._args, **self._kwargs)

    def fill_status(self, status: Status) -> None:
        status._fill()
        if self._query is not None:
            self._query(status, *self._args, **self._kwargs)

    def result(self) -> Any:
        if self._free is not None:
            self._free(*self._args, **self._kwargs)
        return self.value


class Grequest(Request):
    """A generalized request, which is done when the program calls `Complete`."""

    @classmethod
    def Start(
        cls,
        query_fn: Any = None,
        free_fn: Any = None,
        cancel_fn: Any = None,
        args: Any = None,
        kwargs: Any = None,
    ) -> Self:
        return cls._of(_GeneralizedRequest((query_fn, free_fn, cancel_fn), args, kwargs))

    def complete(self, obj: Any = None) -> None:
        state, engine = self._live_state(), lifecycle.engine()
        with engine.lock:
            state.operation.complete(obj)
            engine.notify()

    def Complete(self) -> None:
        self.complete()
