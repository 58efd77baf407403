"""Waiting a moment for a receipt, which spares the copy of a large buffer that has been sent.

Within one machine the receiver is usually just behind the sender. An idle wait lasts no longer
than the copy would, and after each that was in vain, twice as many are skipped.
"""

from collections.abc import Callable
from time import monotonic
from typing import Final

from phoenix import _limits
from phoenix._transport.outbox import Outbox
from phoenix._transport.poller import Poller

# The other end is told of each such amount received, so no less is worth waiting for.
RECEIPT_BYTES: Final = 512 * _limits.KIB
_COPY_BYTES_A_SECOND: Final = 5e9
_MOST_DOUBLINGS: Final = 6


class Linger:
    def __init__(
        self,
        poller: Poller,
        outbox: Outbox,
        received: Callable[[], int],
        on_done: Callable[[], None],
    ) -> None:
        self.is_allowed = False
        self._poller, self._outbox = poller, outbox
        self._received, self._on_done = received, on_done
        self._misses = self._skips = self._last_received = 0
        self._wait_s = self._deadline_s = 0.0
        outbox.is_worth_lingering = self._begin

    def stop(self) -> None:
        self._poller.remove_chore(self._look)

    def _begin(self, lent_bytes: int) -> bool:
        if lent_bytes < RECEIPT_BYTES or not self.is_allowed:
            return False
        if self._skips:
            self._skips -= 1
            return False
        self._wait_s = lent_bytes / _COPY_BYTES_A_SECOND
        self._deadline_s = monotonic() + self._wait_s
        self._poller.add_chore(self._look)
        return True

    def _look(self) -> None:
        outbox = self._outbox
        if outbox.lingering and outbox.ledger.lent_bytes >= RECEIPT_BYTES:
            if (received := self._received()) != self._last_received:
                # In an exchange the receipt is behind the other end's own data.
                self._last_received, self._deadline_s = received, monotonic() + self._wait_s
            if monotonic() < self._deadline_s:
                return
            self._skips = (1 << self._misses) - 1
            self._misses = min(self._misses + 1, _MOST_DOUBLINGS)
        else:
            self._misses = 0
        self.stop()
        if outbox.lingering:
            outbox.give_back()
        self._on_done()
