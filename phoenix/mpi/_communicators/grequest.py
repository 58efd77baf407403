"""`Grequest`: a request for an operation of the program's own."""

from typing import Any, Self

from phoenix.mpi._communicators.request import Request
from phoenix.mpi._engine.activity import Activity
from phoenix.mpi._objects.status import Status
from phoenix.mpi._startup import lifecycle as life

__all__ = ["Grequest"]


class _General(Activity):
    calls_the_program = True
    done = False
    value: Any = None

    def __init__(self, functions: tuple[Any, Any, Any], args: Any, kwargs: Any) -> None:
        self._query, self._free, self._cancel = functions
        self._args, self._kwargs = tuple(args or ()), dict(kwargs or {})

    def is_done(self) -> bool:
        return self.done

    def why(self) -> str:
        return "for Grequest.Complete"

    def cancel(self) -> None:
        if self._cancel is not None:
            self._cancel(self.done, *self._args, **self._kwargs)

    def describe(self, status: Status) -> None:
        status._fill()
        if self._query is not None:
            self._query(status, *self._args, **self._kwargs)

    def result(self) -> Any:
        if self._free is not None:
            self._free(*self._args, **self._kwargs)
        return self.value


class Grequest(Request):
    """The program says when it is complete."""

    @classmethod
    def Start(
        cls,
        query_fn: Any = None,
        free_fn: Any = None,
        cancel_fn: Any = None,
        args: Any = None,
        kwargs: Any = None,
    ) -> Self:
        return cls._around(_General((query_fn, free_fn, cancel_fn), args, kwargs))

    def complete(self, obj: Any = None) -> None:
        state, engine = self._live(), life.engine()
        with engine.lock:
            state.value, state.done = obj, True
            engine.stir()

    def Complete(self) -> None:
        self.complete()
