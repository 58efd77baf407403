"""The progress engine: how a thread blocks until a request is done, and when a rank is stuck.

A blocked thread first polls the transport itself, since that gives the lowest latency. If nothing
comes for a while it sleeps, and whichever thread reads the awaited frame wakes it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import NamedTuple

from phoenix._comm.blocking import threads
from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.rendezvous import Rendezvous
from phoenix._comm.request import Why
from phoenix._locks import needs_lock
from phoenix._runtime.busy_meter import Meter
from phoenix.errors import DeadlockError

TICK_S = 0.1  # how often the driver looks for a rank that makes no progress

# A blocked thread polls flat out for `_SPIN_S`. It then yields the processor between polls, until
# `_YIELD_S` has passed. After that it sleeps, since waking costs less than the wait already has.
_SPIN_S = 0.0001
_YIELD_S = 0.003
_YIELD_WITHOUT_A_CORE_S = 0.0003
_POLLS_BETWEEN_CLOCK_READS = range(4)


class _SleepingThread(NamedTuple):
    is_done: Callable[[], object]
    why: Why
    wakeup: threading.Lock  # held while the thread sleeps, and released to wake it


class ProgressEngine:
    """Blocks and wakes the program's threads, and guards the driver's lock against re-entry."""

    def __init__(
        self,
        rank: int,
        size: int,
        lock: threading.RLock,
        poll: Callable[[bool], bool],
        *,
        rendezvous: Rendezvous,
        api: ApiBinding,
        meter: Meter,
        has_a_core: bool,
        tick: Callable[[], None],
        on_change: Callable[[], None] | None,
    ) -> None:
        """`on_change` is called when a thread goes to sleep, or the rank stops being stuck.

        A caller that passes `on_change` must also call `tick` regularly. If `on_change` is None,
        the sleeping threads call `tick` themselves.
        """
        self.rank, self.size = rank, size
        self.lock = self._lock = lock
        # Says whether this thread holds the lock. `threading.Condition` asks in the same way.
        self.holds_lock: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
        self.sleepers: dict[int, _SleepingThread] = {}  # by thread id
        self.is_stuck = False  # only a frame from another rank can make the program go on
        self.is_closed = False
        self._is_interrupted = False  # it was closed because of Ctrl-C
        self.polls = 0  # counts the program's looks for a message that did not block
        self.poll = poll
        self._rendezvous = rendezvous
        self._api = api
        self._meter = meter
        self._has_a_core = has_a_core
        self._tick = tick
        self._on_change = on_change
        self._is_polled = False

    # For the program's threads, which do not hold the lock.

    def entered(self) -> AbstractContextManager[object]:
        """Return the lock for an MPI call to take, or raise if this thread is already inside one.

        Python runs signal handlers and finalizers at any point, even while a frame is being
        handled. The lock is re-entrant, so it would not keep their calls out by itself.
        """
        if self.holds_lock():
            raise self._reentry_error()
        return self.lock

    def progress(self) -> None:
        """Act on the frames that have come, without blocking."""
        with self.entered():
            self.polls += 1
            self.poll(False)

    def wait(self, is_done: Callable[[], object], why: Why) -> None:
        """Block this thread until `is_done()`, which is called with the lock, on any thread."""
        if self.holds_lock():
            raise self._reentry_error()
        meter = self._meter
        if meter.is_on or not self._spin(is_done):
            meter.block(partial(self._describe, threading.get_ident(), why))
            try:
                if not (meter.is_on and self._spin(is_done)):
                    self._sleep(is_done, why)
            finally:
                meter.unblock()

    def _spin(self, is_done: Callable[[], object]) -> bool:
        """Poll the transport for a while, and return True if `is_done()` became true.

        Returns False at once if another thread is already polling.
        """
        if self._is_polled:
            return False
        lock, poll = self.lock, self.poll
        self._is_polled = True
        try:
            idle_since = 0.0
            while True:
                with lock:
                    if is_done():
                        return True
                    for _ in _POLLS_BETWEEN_CLOCK_READS:
                        if poll(True):
                            if is_done():
                                return True
                            idle_since = 0.0
                            break
                if not idle_since:
                    idle_since = perf_counter()
                    continue
                idle_s = perf_counter() - idle_since
                if (idle_s > _SPIN_S or not self._has_a_core) and not self._yield(idle_s):
                    return False
        finally:
            self._is_polled = False

    def _yield(self, idle_s: float) -> bool:
        """Let other processes use the processor. Return False if the thread should now sleep."""
        if self._rendezvous.unanswered:
            with self.lock:
                self._rendezvous.pull_offers()
        if self.size == 1 or idle_s > (_YIELD_S if self._has_a_core else _YIELD_WITHOUT_A_CORE_S):
            return False
        os.sched_yield()
        # Locks are not fair, so a thread that kept polling would shut out the program's others.
        return idle_s <= _SPIN_S or len(threads.of_the_program()) == 1

    def _sleep(self, is_done: Callable[[], object], why: Why) -> None:
        thread = threading.get_ident()
        try:
            while True:
                # Each round has a new lock, since the last may have been released after a timeout.
                sleeper = _SleepingThread(is_done, why, threading.Lock())
                sleeper.wakeup.acquire()
                with self.lock:
                    if is_done():
                        return
                    if self.is_closed and threading.current_thread() is not threading.main_thread():
                        raise SystemExit  # ends a listening thread quietly when the program is over
                    self.check_open()
                    self._wake(thread)  # a signal handler may wait inside this thread's own wait
                    self.sleepers[thread] = sleeper
                    self.notify()
                if self._on_change is not None:
                    self._on_change()
                    sleeper.wakeup.acquire()
                elif not sleeper.wakeup.acquire(timeout=TICK_S):
                    self._raise_if_deadlocked()
        finally:
            with self.lock:
                self._wake(thread)
                self.notify()

    def _raise_if_deadlocked(self) -> None:
        """Raise DeadlockError if the rank is stuck. This is for a rank without a launcher.

        With a launcher, the runtime finds the deadlock and ends the job instead.
        """
        with self.lock:
            self._tick()
            if self.is_stuck:
                raise DeadlockError(f"deadlock: {self.describe_waits()}")

    # For the driver.

    @needs_lock
    def notify(self) -> None:
        """Wake the threads whose wait is over, and stop counting the rank as stuck."""
        if self.is_stuck:
            self.is_stuck = False
            if self._on_change is not None:
                self._on_change()
        if self.sleepers and self._rendezvous.unanswered:
            self._rendezvous.pull_offers()
        for thread, sleeper in list(self.sleepers.items()):
            if self.is_closed or sleeper.is_done():
                self._wake(thread)

    @needs_lock
    def check_if_stuck(self) -> None:
        """Mark the rank as stuck if all the program's threads are blocked.

        The driver calls this only when it has no way left to end their waits by itself.
        """
        self.is_stuck = threads.are_all_blocked(self.sleepers.keys())

    @needs_lock
    def close(self, is_interrupted: bool) -> None:
        self.is_closed = True
        self._is_interrupted |= is_interrupted
        self.notify()

    def check_open(self) -> None:
        if self._is_interrupted and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        if self.is_closed:
            text = "MPI was used after Finalize, or after its job had ended"
            raise self._api.make_error(self._api.other_code, text)

    def describe_waits(self) -> str:
        """What each sleeping thread waits for, for a deadlock report."""
        sleepers = self.sleepers.items()
        return "; ".join(self._describe(thread, sleeper.why) for thread, sleeper in sleepers)

    def _wake(self, thread: int) -> None:
        if sleeper := self.sleepers.pop(thread, None):
            sleeper.wakeup.release()

    def _describe(self, thread: int, why: Why) -> str:
        operation, place = threads.current_call(thread, self._api.folder)
        text = why if isinstance(why, str) else why()
        if not text.startswith("in "):
            text = f"in {operation}, {text}"
        return f"rank {self.rank} waits {text}{place}"

    def _reentry_error(self) -> Exception:
        return self._api.make_error(
            self._api.other_code,
            "a signal handler, finalizer or reduction function called MPI in the middle of another "
            "MPI call; only Abort is safe there, so set a flag and communicate afterwards",
        )
