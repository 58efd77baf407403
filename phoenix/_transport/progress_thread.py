"""The progress thread, which moves bytes while the program computes and so does not poll.

The thread stays out of the way of a program that polls for itself. It has three states:

- While the program has polled within the last millisecond, the thread takes short naps.
- Otherwise the thread sleeps on the sockets, which costs nothing. When one becomes ready, the
  thread naps once more, because trio may merely be idle and about to poll.
- If nobody has polled by then, the thread calls the pump whenever a socket is ready, until the
  program polls again.
"""

import math
import select
from collections.abc import Callable
from threading import Lock, Thread
from time import monotonic
from typing import Final

from phoenix._transport.poller import Poller

_NAP_S: Final = 0.001
# Each time that the thread wakes, it takes a core and the GIL from a spinning receiver for the time
# of several messages. So naps grow while the program's polls are attentive. They grow slowly enough
# that the delay in taking over stays small beside the time for which the program had been polling.
_NAP_GROWTH: Final = 1.25
_LONGEST_NAP_S: Final = 0.032
# Locks are not fair, so the thread pauses after each stretch of work. Otherwise a long transfer
# would keep the program from ever getting the lock.
_STRETCH_S: Final = 0.002
_PAUSE_S: Final = 0.00005


class ProgressThread:
    """Calls `pump` when a socket is ready and no other thread is polling."""

    def __init__(self, poller: Poller, pump: Callable[[], None]) -> None:
        # The transport sets these two in each full poll by another thread.
        self.polled_at_s = -math.inf
        self.attentive = False
        self.ident: int | None = None  # of the thread, while it runs
        self._poller, self._pump = poller, pump
        self._sockets = select.poll()
        self._sockets.register(poller.fd, select.POLLIN)
        self._stopping = False
        self._stop_signal = Lock()  # naps wait for this lock, so releasing it ends a nap
        self._stop_signal.acquire()
        self._thread = Thread(target=self._run, name="phoenix progress", daemon=True)

    @property
    def is_needed(self) -> bool:
        return monotonic() - self.polled_at_s >= _NAP_S

    def note_attention(self) -> None:
        self.polled_at_s, self.attentive = monotonic(), True

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Wait for the thread to end. The caller must hold no lock that the pump takes."""
        if self._thread.is_alive():
            self._stopping = True
            self._stop_signal.release()
            self._poller.wake()
            self._thread.join()
            self.ident = None  # the system may give the same number to another thread

    def _run(self) -> None:
        self.ident = self._thread.ident
        while not self._stopping:
            nap_s = _NAP_S
            while not self.is_needed and not self._stopping:
                self._nap(nap_s)
                nap_s = min(nap_s * _NAP_GROWTH, _LONGEST_NAP_S) if self.attentive else _NAP_S
            if self._sleep_until_ready():
                self._nap(_NAP_S)
            self._pump_until_program_polls()

    def _pump_until_program_polls(self) -> None:
        last_poll_s = self.polled_at_s
        pause_at_s = monotonic() + _STRETCH_S
        while self.is_needed and self.polled_at_s == last_poll_s and not self._stopping:
            self._pump()
            if self._sleep_until_ready():
                pause_at_s = monotonic() + _STRETCH_S
            elif monotonic() > pause_at_s:
                self._nap(_PAUSE_S)
                pause_at_s = monotonic() + _STRETCH_S

    def _sleep_until_ready(self) -> bool:
        """Block until a socket is ready, and return True.

        Returns False without blocking if a socket is ready already or the thread is stopping.
        """
        if self._stopping or self._sockets.poll(0):
            return False
        self._sockets.poll()
        return True

    def _nap(self, seconds: float) -> None:
        self._stop_signal.acquire(timeout=seconds)
