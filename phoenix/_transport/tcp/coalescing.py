"""Letting the kernel gather a burst of short frames into few segments.

A segment costs several times as much as a write, so during a burst Nagle's algorithm is on. It
holds bytes until those before them are acknowledged, which takes nothing from the sending process.

- While it is on, every frame, and the one before, asks its reader to acknowledge at once. So a
  reader waits a round trip at most, and never for the timer of a delayed acknowledgement.
- Any other write, and any wait in which the sender polls, turns it off, which sends what is held.
"""

import socket
from contextlib import suppress
from time import monotonic
from typing import Final

from phoenix._transport.framing import SHORT, SHORT_IN_BURST
from phoenix._transport.poller import Poller

# A burst is this many frames within this time, with no wait between them.
_FRAMES: Final = 16
_SECONDS: Final = 0.0004
_QUICKACK: Final[int | None] = getattr(socket, "TCP_QUICKACK", None)


class Burst:
    """The link sends short frames as `chunk_type`, and calls `review` when `frames_left` is 0."""

    def __init__(self, poller: Poller) -> None:
        self.chunk_type = SHORT
        self.frames_left = _FRAMES
        self._is_gathering = False
        self._poller = poller
        self._socket: socket.socket | None = None
        self._reviewed_s, self._waits = 0.0, -1

    def use(self, connection: socket.socket | None) -> None:
        """None: there is no connection, or something on its way would delay acknowledgements."""
        self.end()
        self._socket = connection if _QUICKACK is not None else None

    def review(self) -> None:
        self.frames_left = _FRAMES
        if self.chunk_type == SHORT_IN_BURST and not self._is_gathering:
            return self._gather(True)
        now_s, waits = monotonic(), self._poller.waits
        if waits != self._waits or now_s - self._reviewed_s > _SECONDS or self._socket is None:
            self.end()
        elif self.chunk_type == SHORT:
            self.chunk_type, self.frames_left = SHORT_IN_BURST, 1
            self._poller.before_waiting[self.end] = None
        self._reviewed_s, self._waits = now_s, waits

    def end(self) -> None:
        if self.chunk_type == SHORT_IN_BURST:
            self.chunk_type = SHORT
            del self._poller.before_waiting[self.end]
            self._gather(False)

    def _gather(self, on: bool) -> None:
        assert self._socket is not None
        self._is_gathering = on
        with suppress(OSError):  # reading will show what is wrong
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, not on)


def acknowledge_now(connection: socket.socket) -> bool:
    """For the reader of a frame in a burst. False: the kernel cannot, so write something."""
    if _QUICKACK is not None:
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)
            return True
    return False
