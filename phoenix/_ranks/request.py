"""Operations that go on while their rank does something else.

A request is the coroutine of a blocking operation, resumed by hand when a message wakes it. Unlike
a task, it runs up to its first wait inside `start`: so operations take effect in the order started,
and their first messages travel while the rank computes.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from phoenix._comm.collectives.channel import Signal
from phoenix._ranks.port import Port
from phoenix._ranks.switchboard import Message, Switchboard, copied
from phoenix._runtime.work import Call
from phoenix._space.vpset import VpSet
from phoenix._tags import stored_as

T = TypeVar("T")


@stored_as("phoenix.ranks.request:Request")
class Request(Generic[T]):
    """An operation begun by `Comm.start`. It is open, and keeps its rank from moving, until `wait`
    has returned or `done` has been True."""

    def __init__(self, operation: Operation, requests: Requests) -> None:
        self._operation = operation
        self._requests = requests

    @property
    def done(self) -> bool:
        """Whether `wait` would return at once. Asking takes in the messages that have come."""
        if self._operation.running:
            self._requests.call.poll()
        if self._operation.running:
            self._requests.missed()
            return False
        self._requests.uncollected.discard(self)
        return True

    async def wait(self) -> T:
        """The operation's result, or its exception. Cancelling this leaves the request open."""
        await self._requests.wait_for(self._operation)
        self._requests.uncollected.discard(self)
        result: T = self._requests.collect(self._operation)
        return result


class Operation:
    """The port, and the only signal, of one coroutine that has no task."""

    cancellable = False

    def __init__(self, requests: Requests, result: Any = None) -> None:
        self.result = result
        self.error: Exception | None = None
        self.running = False
        self.asked: Any = None  # while it runs: the link, and the method's name and arguments
        self.why: Callable[[], str] = str
        self.waiters: list[Signal] = []
        self._requests = requests
        self._woken = False

    def begin(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.coroutine = coroutine
        self.running = True
        self.set()
        self._requests.switchboard.resume_requests()

    def new_signal(self) -> Signal:
        return self

    def set(self) -> None:
        if not self._woken:
            self._woken = True
            self._requests.switchboard.woken.append(self._resume)

    @types.coroutine
    def wait(self, signal: Any, why: Callable[[], str]) -> Generator[None, None, None]:
        self.why = why
        yield

    async def send(self, dest: int | VpSet, message: Message) -> None:
        self._requests.call.post(dest, copied(message))

    async def let_others_run(self) -> None:
        pass

    def _resume(self) -> None:
        self._woken = False
        if not self.running:
            return
        try:
            self.coroutine.send(None)
            return
        except StopIteration as stop:
            self.result = stop.value
        except Exception as error:
            self.error = error
        self.running, self.asked = False, None
        if self.error is None:
            del self._requests.unsettled[self]
        for waiter in self.waiters:
            waiter.set()


class Requests:
    """The requests of one rank."""

    def __init__(
        self, call: Call, switchboard: Switchboard, port: Port, missed: Callable[[], None]
    ) -> None:
        self.call = call
        self.missed = missed
        self.switchboard = switchboard
        # Running, or failed with nobody told yet. A dict keeps them in the order started.
        self.unsettled: dict[Operation, None] = {}
        # Weak, since a request that the program has dropped can never be waited for.
        self.uncollected: WeakSet[Request[Any]] = WeakSet()
        self._port = port

    @property
    def any_open(self) -> bool:
        return bool(self.unsettled or self.uncollected)

    def start(self, operate: Callable[[Port], Coroutine[Any, Any, T]]) -> Request[T]:
        """Begin `operate(port)`, which must wait only through that port."""
        operation = Operation(self)
        coroutine = operate(operation)
        self.unsettled[operation] = None
        operation.begin(coroutine)
        if operation.error is not None:
            self.collect(operation)
        request: Request[T] = Request(operation, self)
        self.uncollected.add(request)
        return request

    async def wait_for(self, operation: Operation) -> None:
        if operation.running:
            signal = self._port.new_signal()
            operation.waiters.append(signal)
            try:
                await self._port.wait(signal, lambda: operation.why())
            finally:
                operation.waiters.remove(signal)

    def collect(self, operation: Operation) -> Any:
        if operation.error is not None:
            self.unsettled.pop(operation, None)
            raise operation.error
        return operation.result

    async def settle(self) -> None:
        """Before the rank ends: others may depend on its requests, and no error may go unseen."""
        for operation in list(self.unsettled):
            await self.wait_for(operation)
            self.collect(operation)
