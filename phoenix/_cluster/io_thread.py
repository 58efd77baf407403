"""The thread on which a cluster's client does all its work.

The user's threads only post actions to it. So the client needs no lock, and a KeyboardInterrupt can
never leave a message half written.
"""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic


class IOThread:
    """An event loop for posted actions, readable descriptors and timers."""

    def __init__(
        self, after_events: Callable[[], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        """`after_events` follows each round of events. `on_end` is given any unexpected error."""
        self.is_stopping = False
        self.thread = threading.Thread(target=self._run, name="phoenix cluster", daemon=True)
        self._after_events, self._on_end = after_events, on_end
        self._actions: deque[Callable[[], None]] = deque()
        self._timers: dict[Callable[[], None], float] = {}
        self._poll, self._handlers = select.poll(), dict[int, Callable[[], object]]()
        self._needs_waking = False
        self._after_late_actions: Callable[[], None] | None = None
        self._late_lock = threading.RLock()
        # These are files, so that they stay open for as long as any thread could post.
        self._reader, self._writer = map(open, os.pipe(), ("rb", "wb"), (0, 0))
        os.set_blocking(self._writer.fileno(), False)
        self.watch(self._reader.fileno(), lambda: self._reader.read(4096))

    def __del__(self) -> None:
        self._reader.close()
        self._writer.close()

    def post(self, action: Callable[[], None]) -> None:
        """Have the thread call `action`. This is the only method for other threads."""
        self._actions.append(action)
        if self._needs_waking:
            try:
                self._needs_waking = False
            finally:  # even after a KeyboardInterrupt, or no later post would wake the thread
                self._writer.write(b".")
        elif self._after_late_actions is not None:
            self._run_late_actions()

    def finish(self, after_actions: Callable[[], None]) -> None:
        """From now on, `post` calls each action at once, and then `after_actions`."""
        self._needs_waking, self._after_late_actions = False, after_actions
        self._run_late_actions()

    def _run_late_actions(self) -> None:
        assert self._after_late_actions is not None
        with self._late_lock:
            while self._actions:
                self._actions.popleft()()
            self._after_late_actions()

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._handlers[fd] = on_readable
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        with suppress(KeyError):
            del self._handlers[fd]
            self._poll.unregister(fd)

    def call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        self._timers[action] = monotonic() + delay_s

    def _run(self) -> None:
        try:
            while not self.is_stopping:
                self._wait_and_handle()
                for _ in range(len(self._actions)):
                    self._actions.popleft()()
                self._after_events()
        except BaseException as error:
            self._on_end(error)
        else:
            self._on_end(None)

    def _wait_and_handle(self) -> None:
        timers = self._timers
        wait_ms = max(min(timers.values()) - monotonic(), 0) * 1000 if timers else None
        self._needs_waking = True
        ready = self._poll.poll(0 if self._actions else wait_ms)
        self._needs_waking = False
        for fd, _ in ready:
            if handler := self._handlers.get(fd):
                handler()
        for action in [action for action, due in timers.items() if due <= monotonic()]:
            del timers[action]
            action()
