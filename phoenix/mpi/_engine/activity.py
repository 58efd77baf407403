"""An operation under way: what a blocking call waits for, and what a `Request` holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from phoenix.mpi._objects.constants import PROC_NULL
from phoenix.mpi._objects.handles import State
from phoenix.mpi._objects.status import Status

if TYPE_CHECKING:
    from phoenix.mpi._engine.context import Context
    from phoenix.mpi._engine.engine import Why


class Activity(State):
    """This one was done from the start."""

    context: Context  # if it has one
    calls_the_program = False  # so its `cancel` must not have the lock

    def is_done(self) -> bool:
        return True

    def why(self) -> str:
        """Whom it waits for, to follow "rank 3 waits in Recv, "."""
        return "for nothing"

    def cancel(self) -> None:
        """Stop if that is still possible. Needs the lock."""

    def describe(self, status: Status) -> None:
        status._fill(PROC_NULL)

    def result(self) -> Any:
        """Its value, or its exception. Called once it is done, by the program's thread."""


DONE = Activity()


class Condition(Activity):
    def __init__(
        self, done: Callable[[], object], why: Why, finish: Callable[[], Any] | None = None
    ) -> None:
        self._done, self._why, self._finish = done, why, finish

    def is_done(self) -> bool:
        return bool(self._done())

    def why(self) -> str:
        return self._why if isinstance(self._why, str) else self._why()

    def result(self) -> Any:
        return None if self._finish is None else self._finish()


class Exchange(Activity):
    """A send and a receive as one."""

    def __init__(self, send: Activity, receive: Activity) -> None:
        self._send, self._receive = send, receive
        if send is not DONE or receive is not DONE:
            self.context = (send if receive is DONE else receive).context

    def is_done(self) -> bool:
        return self._receive.is_done() and self._send.is_done()

    def why(self) -> str:
        return (self._send if self._receive.is_done() else self._receive).why()

    def cancel(self) -> None:
        self._receive.cancel()

    def describe(self, status: Status) -> None:
        self._receive.describe(status)

    def result(self) -> Any:
        return self._receive.result()
