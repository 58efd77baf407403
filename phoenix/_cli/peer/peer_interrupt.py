"""How a peer unwinds its program when the launcher says that Ctrl-C has ended the job.

A peer cannot act on SIGINT itself, because at a launcher that joined, Ctrl-C only means "leave".
The launcher sends `UNWIND_SIGNAL` instead, and repeats it until the peer has exited or is killed.
One signal would not do: if the kernel delivers it to another thread, the main thread sleeps on.
"""

import signal
import sys
import time
from types import FrameType

from phoenix._api import run
from phoenix._cli.signals import UNWIND_SIGNAL

# The program's own handler or clean-up has this long, before KeyboardInterrupt is raised anyway.
_PATIENCE_S = 4.0


class InterruptHandler:
    """Gives the program's own handler the first turn, and otherwise raises KeyboardInterrupt.

    Create it after the runtime's SIGTERM handler is installed, to tell that from the program's.
    """

    def __init__(self) -> None:
        self._signalled_at: float | None = None
        self.is_program_over = False  # if so, its exit functions are left to finish
        self._has_own_handler = False
        self._runtime_sigterm = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGINT, _do_nothing)
        signal.signal(UNWIND_SIGNAL, self._unwind)

    @property
    def has_ended_job(self) -> bool:
        """Whether Ctrl-C has ended the job. The runtime may hear of that before the launcher."""
        return run._launched is not None and run._launched.is_interrupted

    def _unwind(self, number: int, frame: FrameType | None) -> None:
        launched, now = run._launched, time.monotonic()
        assert launched is not None
        launched.is_interrupted = True
        if self._signalled_at is None:
            self._signalled_at = now
            self._start_own_handler(frame)
        # While an exception is being handled, the program is probably in a `finally` already,
        # because another peer has ended the job.
        is_cleaning_up = self._has_own_handler or sys.exception() is not None
        has_time_left = now < self._signalled_at + _PATIENCE_S
        if not (self.is_program_over or (is_cleaning_up and has_time_left)):
            launched.raise_interrupt()

    def _start_own_handler(self, frame: FrameType | None) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if signal.getsignal(signal.SIGINT) is not _do_nothing:
            self._has_own_handler = True  # the launcher makes sure that SIGINT itself arrives
        elif callable(on_sigterm) and on_sigterm != self._runtime_sigterm:
            self._has_own_handler = True
            on_sigterm(signal.SIGTERM, frame)  # mpiexec turns Ctrl-C into SIGTERM


def _do_nothing(number: int, frame: FrameType | None) -> None:
    """Ignore a signal. Unlike SIG_IGN, this is not inherited by the program's own children."""
