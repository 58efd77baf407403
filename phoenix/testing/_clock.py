"""Runs trio on a virtual clock and with a seeded scheduler, so that a run can be repeated."""

from collections.abc import Awaitable, Callable

import trio
import trio.testing

from phoenix._runtime.trio_compat import seeded_scheduler

_FREE_TURNS = 200
_TURN_S = 1e-7
_LONGEST_TURN_S = 1e-4


class _BusyTime(trio.abc.Instrument):
    """Advances the virtual clock while tasks poll.

    Trio's virtual clock moves only when all tasks sleep, so a task that polls would stop time.
    """

    def __init__(self, clock: trio.testing.MockClock) -> None:
        self._clock = clock
        self._seen_s = 0.0
        self._turns = 0

    def after_io_wait(self, timeout: float) -> None:
        self._turns = self._turns + 1 if self._clock.current_time() == self._seen_s else 0
        if self._turns > _FREE_TURNS:
            self._clock.jump(min(_TURN_S * (self._turns - _FREE_TURNS), _LONGEST_TURN_S))
        self._seen_s = self._clock.current_time()


def run_in_virtual_time(main: Callable[[], Awaitable[None]], seed: int) -> None:
    clock = trio.testing.MockClock(autojump_threshold=0)
    with seeded_scheduler(seed):
        trio.run(main, clock=clock, instruments=[_BusyTime(clock)])
