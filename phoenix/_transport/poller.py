"""The transport's event loop core: socket readiness, timers and callbacks behind one descriptor.

`Poller.fd` becomes readable whenever there is work of any of those kinds, so trio and the progress
thread each need to wait on only that descriptor. The work itself is done by `Transport.poll`.
"""

import heapq
import select
import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Condition, RLock, Thread
from time import monotonic
from typing import Final, TypeAlias

from phoenix._locks import needs_lock

# The bits of a mask, as in epoll.
READABLE: Final = 1
WRITABLE: Final = 4
# A handler is given the mask, which may hold other bits for errors. It must tolerate being called
# when its socket turns out not to be ready.
Handler: TypeAlias = Callable[[int], None]
Callback: TypeAlias = Callable[[], None]


class ScheduledCall:
    """A callback that is due at a certain time, and that can be cancelled until it has run."""

    def __init__(self, due_s: float, callback: Callback) -> None:
        self.due_s = due_s
        self._callback: Callback | None = callback

    def __lt__(self, other: "ScheduledCall") -> bool:
        return self.due_s < other.due_s

    def __call__(self) -> None:
        if self._callback is not None:
            self._callback()

    def cancel(self) -> None:
        self._callback = None


class _TimerThread:
    """A thread, started on first use, that passes each scheduled call to `on_due` at its time."""

    def __init__(self, on_due: Callable[[ScheduledCall], None]) -> None:
        self._on_due = on_due
        self._heap: list[ScheduledCall] = []
        self._changed = Condition()
        self._thread: Thread | None = None
        self._is_stopped = False

    def add(self, call: ScheduledCall) -> None:
        with self._changed:
            heapq.heappush(self._heap, call)
            if self._thread is None:
                self._thread = Thread(target=self._run, name="phoenix timers", daemon=True)
                self._thread.start()
            elif self._heap[0] is call:
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while not self._is_stopped:
                if self._heap and self._heap[0].due_s <= monotonic():
                    self._on_due(heapq.heappop(self._heap))
                else:
                    self._changed.wait(self._heap[0].due_s - monotonic() if self._heap else None)


class PortableEpoll:
    """The part of `select.epoll` that `Poller` uses, for systems that have no epoll."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno: Callable[[], int] = self._selector.fileno
        self.unregister = self._selector.unregister
        self.close = self._selector.close

    def register(self, fd: int, mask: int) -> None:
        reading = selectors.EVENT_READ if mask & READABLE else 0
        self._selector.register(fd, reading | (selectors.EVENT_WRITE if mask & WRITABLE else 0))

    def modify(self, fd: int, mask: int) -> None:
        self.unregister(fd)
        self.register(fd, mask)

    def poll(self, timeout_s: float, most: int) -> list[tuple[int, int]]:
        masks = {selectors.EVENT_READ: READABLE, selectors.EVENT_WRITE: WRITABLE}
        ready = self._selector.select(timeout_s)
        return [(key.fd, masks.get(events, READABLE | WRITABLE)) for key, events in ready]


class Poller:
    """Keeps a handler for each watched socket, and the callbacks that the next poll must run.

    The transport calls `ready` and then the `handlers` of the sockets that it lists, with `lock`
    held. Callbacks run as the handler of a wake-up fd (the self-pipe technique), so they too run
    inside a poll and under the lock.
    """

    def __init__(self, lock: RLock) -> None:
        self.lock = self._lock = lock  # the transport's, which guards all its parts
        self._epoll = select.epoll() if hasattr(select, "epoll") else PortableEpoll()
        self.fd = self._epoll.fileno()
        self.ready = self._epoll.poll
        self.handlers: dict[int, Handler] = {}
        self._callbacks: deque[Callback] = deque()
        self._spinning: dict[Callback, None] = {}
        self._timers = _TimerThread(self.call_soon)
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self.wakeup_fd = self._wakeup_writer.fileno()  # a byte written here does what `wake` does
        with lock:
            self.watch(self._wakeup_reader, READABLE, self._run_callbacks)

    @needs_lock
    def watch(self, sock: socket.socket, mask: int, handler: Handler) -> None:
        """Call `handler` whenever `sock` is ready as `mask` says. Replaces any earlier watch."""
        fd = sock.fileno()
        if fd in self.handlers:
            self._epoll.modify(fd, mask)
        else:
            self._epoll.register(fd, mask)
        self.handlers[fd] = handler

    @needs_lock
    def unwatch(self, sock: socket.socket) -> None:
        if self.handlers.pop(sock.fileno(), None):
            self._epoll.unregister(sock.fileno())

    def discard(self, sock: socket.socket) -> None:
        """Stop watching `sock`, and close it."""
        self.unwatch(sock)
        sock.close()

    def call_soon(self, callback: Callback) -> None:
        """Have the next poll run `callback`. Any thread may call this, without the lock."""
        self._callbacks.append(callback)
        self.wake()

    @needs_lock
    def call_later(self, delay_s: float, callback: Callback) -> ScheduledCall:
        """Have the first poll after `delay_s` run `callback`, unless it is cancelled by then."""
        call = ScheduledCall(monotonic() + delay_s, callback)
        if delay_s > 0:
            self._timers.add(call)
        else:
            self.call_soon(call)
        return call

    @needs_lock
    def spin(self, callback: Callback) -> None:
        """Have every poll run `callback`, and keep `fd` readable so that nobody sleeps.

        This is for waits that are too short for a timer. It works by watching a socket that is
        always writable.
        """
        if not self._spinning:
            self.watch(self._wakeup_writer, WRITABLE, self._run_spinning)
        self._spinning[callback] = None

    @needs_lock
    def stop_spinning(self, callback: Callback) -> None:
        self._spinning.pop(callback, None)
        if not self._spinning:
            self.unwatch(self._wakeup_writer)

    def wake(self) -> None:
        """Make `fd` readable. Any thread may call this, without the lock."""
        with suppress(OSError):  # the wake-up fd is full already, or closed
            self._wakeup_writer.send(b"\0")

    def close(self) -> None:
        self._timers.stop()
        self._wakeup_writer.close()
        self._wakeup_reader.close()
        self._epoll.close()

    def _run_spinning(self, _: int) -> None:
        for callback in list(self._spinning):
            callback()

    def _run_callbacks(self, _: int) -> None:
        # Only one byte is read. If a callback raises, the bytes of the others bring another poll.
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(1)
        while self._callbacks:
            self._callbacks.popleft()()
