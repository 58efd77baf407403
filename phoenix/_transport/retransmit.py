"""The bytes that a link has sent, until the other end says that it has them. No sockets.

A link's bytes are numbered from 0, over all its connections.

- The ledger holds exactly the bytes from `acknowledged` up to `sent`.
- Only what was lent since the last `own` can change under it.
"""

from collections import deque
from typing import Final

from phoenix import _limits
from phoenix._codec.memory import copy_of
from phoenix._transport.framing import Piece
from phoenix.errors import ProtocolError

# Smaller pieces are run together, which costs less than an object for each.
_SMALL_BYTES: Final = 16 * _limits.KIB


class Ledger:
    """In order, its bytes are in `_kept`, `recent` and `_lent`."""

    def __init__(self) -> None:
        self.acknowledged = 0
        self.recent = bytearray()  # while nothing is lent, adding to this records bytes as sent
        self._kept: deque[Piece] = deque()
        self._lent: deque[Piece] = deque()
        self._held_bytes = 0  # kept and lent

    @property
    def sent(self) -> int:
        return self.acknowledged + self._held_bytes + len(self.recent)

    @property
    def lent_bytes(self) -> int:
        return sum(map(len, self._lent))

    @property
    def has_room(self) -> bool:
        return self._held_bytes + len(self.recent) < _limits.UNACKNOWLEDGED_BYTES

    def lend(self, pieces: list[Piece], size_bytes: int) -> None:
        """Record `pieces` as sent, without copying them yet."""
        self._lent += pieces
        self._held_bytes += size_bytes

    def own(self) -> None:
        """Copy what is lent and still unacknowledged, so that its owner may change it."""
        while self._lent:
            piece = self._lent.popleft()
            if len(piece) <= _SMALL_BYTES:
                self.recent += piece
                self._held_bytes -= len(piece)
            else:
                self._seal()
                self._kept.append(piece if isinstance(piece, bytes) else copy_of(piece))

    def acknowledge(self, count: int) -> None:
        """The other end has the first `count` bytes. Older news is harmless."""
        if count > self.sent:
            raise ProtocolError(f"it acknowledged {count:,} bytes, of {self.sent:,} sent")
        if count <= self.acknowledged:
            return
        excess = self._trim(self._kept, count - self.acknowledged)
        from_recent = min(excess, len(self.recent))
        del self.recent[:from_recent]
        self._trim(self._lent, excess - from_recent)
        self.acknowledged = count

    def can_resume(self, count: int) -> bool:
        return self.acknowledged <= count <= self.sent

    def unacknowledged(self) -> list[Piece]:
        self._seal()
        return [*self._kept, *self._lent]

    def _seal(self) -> None:
        if self.recent:
            self._kept.append(bytes(self.recent))
            self._held_bytes += len(self.recent)
            self.recent.clear()

    def _trim(self, pieces: deque[Piece], count: int) -> int:
        """Drop the first `count` bytes, and say how many of them were not there."""
        while count and pieces:
            piece = pieces.popleft()
            if len(piece) > count:
                pieces.appendleft(memoryview(piece)[count:])
            dropped = min(count, len(piece))
            self._held_bytes -= dropped
            count -= dropped
        return count
