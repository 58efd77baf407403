"""Watching only the link on which the next small frame is likeliest.

A look at one socket costs a fraction of a poll of them all, so its frame is seen that much sooner.
The others are never left for long: a hunch lasts a few reads, until the next whole poll renews it.
"""

from collections.abc import Callable
from time import monotonic
from typing import Final

from phoenix._transport.tcp.sockets import Look

_READS: Final = 8
_SECONDS: Final = 0.0002
# A link that has been the next so many times in a row is worth some tens of microseconds.
_TRUSTED_STREAK: Final = 4
_MANY_LOOKS: Final = range(128)
_ONE_LOOK: Final = range(1)


class Hunch:
    def __init__(self) -> None:
        self._look: Look | None = None
        self._read: Callable[[], bool] = bool
        self._streak = self._reads_left = 0
        self._ends_s = 0.0

    def note(self, look: Look, read: Callable[[], bool]) -> None:
        """A whole poll has found this link readable."""
        self._streak = self._streak + 1 if look is self._look else 0
        self._look, self._read = look, read

    def forget(self) -> None:
        self._look, self._read = None, bool

    def renew(self, now_s: float) -> None:
        self._reads_left, self._ends_s = _READS, now_s + _SECONDS

    def follow(self, patient: bool) -> bool:
        """Say whether bytes came."""
        look = self._look
        if look is not None and self._reads_left and monotonic() < self._ends_s:
            for _ in _MANY_LOOKS if patient and self._streak >= _TRUSTED_STREAK else _ONE_LOOK:
                if look(0):
                    self._streak += 1
                    self._reads_left -= 1
                    return self._read()
        return False
