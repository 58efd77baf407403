"""Adds up the time in which a peer's program has nothing to do."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter


class Meter:
    """Measures how busy the program is, for `phoenix top`, `--profile` and `--trace`.

    A program on trio counts as resting while it polls for a message and while trio sleeps. It is
    timed only once somebody has asked. An mpi4py program runs on threads of its own, and counts as
    resting while one of them is blocked in an MPI call.
    """

    __slots__ = ("__dict__", "is_on")  # the C extension finds a slot sooner

    def __init__(self) -> None:
        self.is_on = False
        self.follows_trio = True
        self.blocked: dict[int, str | Callable[[], str]] = {}  # by thread, what it waits for
        self._on_turn: Callable[[float, bool], None] | None = None
        self._began = perf_counter()
        self._rested_s = 0.0
        self._resting_since: float | None = None

    def follow_threads(self) -> None:
        """Measure a program that runs on threads of its own, and ignore trio's idle time."""
        self.follows_trio = False

    def report_turns(self, on_turn: Callable[[float, bool], None]) -> None:
        """Call `on_turn(time, is_idle)` whenever the program becomes idle or busy."""
        self._on_turn = on_turn

    def switch_on(self) -> None:
        self.is_on = True
        self._began, self._rested_s = perf_counter(), 0.0
        if self._resting_since is not None:
            self._resting_since = self._began

    def busy_s(self) -> tuple[float, float]:
        """Return the seconds for which the program was busy, and the seconds measured in all."""
        rested_s, since, now = self._rested_s, self._resting_since, perf_counter()
        if since is not None:
            rested_s += now - since
        return now - self._began - rested_s, now - self._began

    def rest(self) -> None:
        if self._resting_since is None:
            self._resting_since = now = perf_counter()
            if self._on_turn is not None:
                self._on_turn(now, True)

    def wake(self) -> None:
        since = self._resting_since
        if since is not None:
            now = perf_counter()
            self._resting_since = None
            self._rested_s += now - since
            if self._on_turn is not None:
                self._on_turn(now, False)

    def block(self, why: str | Callable[[], str]) -> None:
        """Record that the calling thread, not trio's, starts to wait. `why` says for what."""
        self.blocked[get_ident()] = why
        self.rest()

    def unblock(self) -> None:
        self.blocked.pop(get_ident(), None)
        if not self.blocked:
            self.wake()
