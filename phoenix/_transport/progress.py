"""A thread that moves bytes while trio's thread computes.

It naps for as long as it finds that trio's thread has just polled. Otherwise it sleeps on the
sockets, which costs nothing. What then arrives is left to trio for one more nap, since trio may
only be idle; if trio does not come, the stand-in is on duty until the next poll.
"""

import math
import select
from collections.abc import Callable
from threading import Lock, Thread, get_ident
from time import monotonic
from typing import Final

from phoenix._transport.poller import Poller

_NAP_S: Final = 0.001
# Each waking takes a core and the GIL from a spinning receiver, for the time of several messages.
# So naps lengthen while polls are attentive, slowly enough that a late start on duty stays small
# beside the stretch of attention before it.
_NAP_GROWTH: Final = 1.25
_LONGEST_NAP_S: Final = 0.032
# Locks are not fair: without a pause, a long transfer would keep trio's thread from the network.
_SHIFT_S: Final = 0.002
_PAUSE_S: Final = 0.00005


class ProgressThread:
    def __init__(self, poller: Poller, pump: Callable[[], None]) -> None:
        # Set by each poll on trio's thread.
        self.polled_at_s = -math.inf
        self.attentive = False
        self._poller, self._pump = poller, pump
        self._sockets = select.poll()
        self._sockets.register(poller.fd, select.POLLIN)
        self._stopping = False
        self._pillow = Lock()  # released to end a nap
        self._pillow.acquire()
        self._thread = Thread(target=self._run, name="phoenix stand-in", daemon=True)

    @property
    def is_needed(self) -> bool:
        return monotonic() - self.polled_at_s >= _NAP_S

    @property
    def is_current_thread(self) -> bool:
        return get_ident() == self._thread.ident

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Call this without the network's lock."""
        if self._thread.is_alive():
            self._stopping = True
            self._pillow.release()
            self._poller.ring()
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            nap_s = _NAP_S
            while not self.is_needed and not self._stopping:
                self._nap(nap_s)
                nap_s = min(nap_s * _NAP_GROWTH, _LONGEST_NAP_S) if self.attentive else _NAP_S
            if self._sleep_until_ready():
                self._nap(_NAP_S)
            self._be_on_duty()

    def _be_on_duty(self) -> None:
        last_poll_s = self.polled_at_s
        shift_end_s = monotonic() + _SHIFT_S
        while self.is_needed and self.polled_at_s == last_poll_s and not self._stopping:
            self._pump()
            if self._sleep_until_ready():
                shift_end_s = monotonic() + _SHIFT_S
            elif monotonic() > shift_end_s:
                self._nap(_PAUSE_S)
                shift_end_s = monotonic() + _SHIFT_S

    def _sleep_until_ready(self) -> bool:
        """Say whether there was any need to sleep."""
        if self._stopping or self._sockets.poll(0):
            return False
        self._sockets.poll()
        return True

    def _nap(self, seconds: float) -> None:
        self._pillow.acquire(timeout=seconds)
