"""Which sockets are ready, behind one descriptor that trio or a thread can wait on."""

import heapq
import select
import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Condition, Thread
from time import monotonic
from typing import Final, Protocol, TypeAlias

from phoenix._transport.tcp.preferred_socket import Hunch

# As in epoll. A handler also gets other bits, for errors, and must bear being called for nothing.
READABLE: Final = 1
WRITABLE: Final = 4
Handler: TypeAlias = Callable[[int], None]


class Pollable(Protocol):
    def fileno(self) -> int: ...

    def close(self) -> None: ...


class Alarm:
    def __init__(self, due_s: float, errand: Callable[[], None]) -> None:
        self.due_s = due_s
        self._errand: Callable[[], None] | None = errand

    def __lt__(self, other: "Alarm") -> bool:
        return self.due_s < other.due_s

    def __call__(self) -> None:
        if self._errand is not None:
            self._errand()

    def cancel(self) -> None:
        self._errand = None


class _Clock:
    """A thread, started on first use, that hands over each alarm when it is due."""

    def __init__(self, on_due: Callable[[Alarm], None]) -> None:
        self._on_due = on_due
        self._alarms: list[Alarm] = []
        self._changed = Condition()
        self._thread: Thread | None = None
        self._is_stopped = False

    def add(self, alarm: Alarm) -> None:
        with self._changed:
            heapq.heappush(self._alarms, alarm)
            if self._thread is None:
                self._thread = Thread(target=self._run, name="phoenix clock", daemon=True)
                self._thread.start()
            elif self._alarms[0] is alarm:
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while not self._is_stopped:
                if self._alarms and self._alarms[0].due_s <= monotonic():
                    self._on_due(heapq.heappop(self._alarms))
                else:
                    self._changed.wait(
                        self._alarms[0].due_s - monotonic() if self._alarms else None
                    )


class PortableEpoll:
    """The part of `select.epoll` that is used here, for systems that lack it."""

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
    def __init__(self) -> None:
        self._epoll = select.epoll() if hasattr(select, "epoll") else PortableEpoll()
        self.fd = self._epoll.fileno()
        self.ready = self._epoll.poll
        self.handlers: dict[int, Handler] = {}
        self.hunch = Hunch()
        self.waits = 0  # polls by a program that waits
        self.before_waiting: dict[Callable[[], None], None] = {}  # each removes itself
        self._errands: deque[Callable[[], None]] = deque()
        self._chores: dict[Callable[[], None], None] = {}
        self._clock = _Clock(self.call_soon)
        self._bell, self._bell_push = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_push.setblocking(False)
        self.watch(self._bell, READABLE, self._run_errands)

    def watch(self, sock: Pollable, mask: int, handler: Handler) -> None:
        fd = sock.fileno()
        if fd in self.handlers:
            self._epoll.modify(fd, mask)
        else:
            self._epoll.register(fd, mask)
        self.handlers[fd] = handler

    def unwatch(self, sock: Pollable) -> None:
        if self.handlers.pop(sock.fileno(), None):
            self._epoll.unregister(sock.fileno())

    def discard(self, sock: Pollable) -> None:
        self.unwatch(sock)
        sock.close()

    def call_soon(self, errand: Callable[[], None]) -> None:
        """Have the next poll run `errand`. For any thread, without the network's lock."""
        self._errands.append(errand)
        self.ring()

    def call_later(self, delay_s: float, errand: Callable[[], None]) -> Alarm:
        """Have the first poll after `delay_s` run `errand`, unless it is cancelled by then."""
        alarm = Alarm(monotonic() + delay_s, errand)
        if delay_s > 0:
            self._clock.add(alarm)
        else:
            self.call_soon(alarm)
        return alarm

    def add_chore(self, chore: Callable[[], None]) -> None:
        """Have every poll run `chore`, and nobody sleep. For waits too short for an alarm."""
        if not self._chores:
            self.watch(self._bell_push, WRITABLE, self._run_chores)
        self._chores[chore] = None

    def remove_chore(self, chore: Callable[[], None]) -> None:
        self._chores.pop(chore, None)
        if not self._chores:
            self.unwatch(self._bell_push)

    def ring(self) -> None:
        with suppress(OSError):  # rung enough already, or closed
            self._bell_push.send(b"\0")

    def close(self) -> None:
        self._clock.stop()
        self._bell_push.close()
        self._bell.close()
        self._epoll.close()

    def _run_chores(self, _: int) -> None:
        for chore in list(self._chores):
            chore()

    def _run_errands(self, _: int) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(1)  # one at a time, so that an errand that raises strands no other
        while self._errands:
            self._errands.popleft()()
