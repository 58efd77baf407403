"""Requests: operations that are under way, and the queue that resumes those that are coroutines.

Every send, receive or collective that cannot finish at once is a request. A driver waits for a
request in its own way, and the public `Request` classes of `Rank` and of MPI are handles on one.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ClassVar, Protocol, TypeAlias

# What a wait is for, in the words of a deadlock report. A function is called only for a report.
Why: TypeAlias = str | Callable[[], str]


class Wakeup(Protocol):
    """Wakes whoever waits for a message: a trio task, or a `CoroutineRequest`."""

    def set(self) -> None: ...


class BaseRequest:
    """An operation that is under way, or that has finished with a value or an error."""

    done = False
    value: Any = None
    error: BaseException | None = None
    context: Any = None  # the `Context` of the request's communicator, if it has one

    def is_done(self) -> bool:
        return self.done

    def why(self) -> str:
        """Describe what the request waits for, in words to follow "rank 3 waits in Recv, "."""
        return "for nothing"

    def cancel(self) -> None:
        """Stop the operation if that is still possible. Most operations cannot be stopped."""

    def result(self) -> Any:
        """Return the finished operation's value, or raise its error."""
        if self.error is not None:
            raise self.error
        return self.value


class FinishedRequest(BaseRequest):
    """An operation whose outcome is known from the start."""

    done = True

    def __init__(self, value: Any = None, error: BaseException | None = None) -> None:
        self.value, self.error = value, error


# Stands for every operation that finished inside the call that began it, such as an eager send.
DONE: BaseRequest = FinishedRequest()


class RunQueue:
    """Callbacks that are ready to run, in the order in which they became ready.

    A callback may send a message to a rank in this process, which makes another callback ready.
    Queueing them keeps one from running inside another, so the stack stays shallow and no callback
    sees another's work half done. A driver calls `run` after it has delivered a message.
    """

    def __init__(self) -> None:
        self.ready: deque[Callable[[], None]] = deque()
        self.is_running = False

    def run(self) -> None:
        """Run callbacks until none is ready, unless an outer call is doing so already."""
        if self.is_running:
            return
        self.is_running = True
        try:
            while self.ready:
                self.ready.popleft()()
        finally:
            self.is_running = False


class CoroutineRequest(BaseRequest):
    """Runs a coroutine, such as a collective, without a task or a thread of its own.

    The coroutine may suspend itself only through `wait`. The request is also the coroutine's only
    `Wakeup`: when an awaited message arrives, `set` puts the next `step` on the run queue. So the
    operation makes progress wherever its messages are delivered, while the program computes.
    """

    # The exceptions that become the request's error. Others escape from `step`.
    _CAUGHT: ClassVar[type[BaseException]] = Exception

    _coroutine: Coroutine[Any, Any, Any]
    _steps = 0
    _is_woken = False
    # True while a thread that is blocked in this operation resumes the coroutine itself. `set` then
    # only sets `_is_woken`, which that thread watches, and puts nothing on the run queue.
    _is_stepped_by_caller = False
    _interruption: BaseException | None = None
    _why: Callable[[], str] = str

    def __init__(self, run_queue: RunQueue) -> None:
        self._run_queue = run_queue

    def why(self) -> str:
        return self._why()

    def new_wakeup(self) -> Wakeup:
        return self

    def set(self) -> None:
        """Wake the coroutine: arrange for `step` to be called, unless that is already arranged."""
        if not self._is_woken:
            self._is_woken = True
            if not self._is_stepped_by_caller:
                self._run_queue.ready.append(self.step)

    @types.coroutine
    def wait(self, wakeup: Any, why: Callable[[], str]) -> Generator[None, None, None]:
        """Suspend the coroutine until the next `step`."""
        self._why = why
        yield

    def interrupt(self, error: BaseException) -> None:
        """Make the coroutine's present wait raise `error`."""
        if self._interruption is None:
            self._interruption = error
        self.set()

    def step(self) -> None:
        """Run the coroutine up to its next wait, or to its end."""
        if self.done:
            return
        # A coroutine looks for its message before every wait, so a wake-up that comes while it runs
        # can be ignored. Ignoring it keeps the coroutine from being resumed inside itself.
        self._is_woken = True
        self._steps += 1
        try:
            if self._interruption is None:
                self._coroutine.send(None)
            else:
                self._coroutine.throw(self._interruption)
        except StopIteration as stop:
            self.value = stop.value
        except self._CAUGHT as error:
            self.error = error
        else:
            self._is_woken = False
            return
        self._finish()

    def _finish(self) -> None:
        """Mark the request as done when its coroutine ends. A subclass may also wake waiters."""
        self.done = True


class ConditionRequest(BaseRequest):
    """A request that is done once `is_done()` is true. Its result is `finish()`, or else None."""

    def __init__(
        self, is_done: Callable[[], object], why: str, finish: Callable[[], Any] | None = None
    ) -> None:
        self._is_done, self._why, self._finish = is_done, why, finish

    def is_done(self) -> bool:
        return bool(self._is_done())

    def why(self) -> str:
        return self._why

    def result(self) -> Any:
        return None if self._finish is None else self._finish()


class SendReceive(BaseRequest):
    """A send and a receive that complete together. The result is that of the receive."""

    def __init__(self, send: BaseRequest, receive: BaseRequest) -> None:
        self.send, self.receive = send, receive
        self.context = (send if receive is DONE else receive).context

    def is_done(self) -> bool:
        return self.receive.is_done() and self.send.is_done()

    def why(self) -> str:
        return (self.send if self.receive.is_done() else self.receive).why()

    def cancel(self) -> None:
        self.receive.cancel()

    def result(self) -> Any:
        return self.receive.result()
