"""Places a ring's bytes in its link's byte stream, which outlives the ring.

The C extension writes and reads a ring without telling the stream. So while a link has a ring, the
stream's own counts are too low, and the true ones come from the ring's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from phoenix._transport.reliable_stream import ReliableStream

if TYPE_CHECKING:
    from phoenix._native._datapath import SharedChannel


class RingCounts:
    """The stream's counts, for as long as `ring` carries it from the byte `first_sent` on."""

    def __init__(self, ring: SharedChannel, stream: ReliableStream, first_sent: int) -> None:
        self._ring, self._stream = ring, stream
        self._first_sent, self._first_received = first_sent, stream.received

    def traffic(self) -> tuple[int, int]:
        """Return how many bytes the stream has sent and received."""
        sent_bytes = self._written_bytes + self._stream.unwritten_bytes
        return sent_bytes, self._first_received + self._ring.read_bytes

    def can_resume(self, received_bytes: int) -> bool:
        """Whether the ring still has all that follows the other end's first `received_bytes`."""
        written_bytes = self._written_bytes
        return written_bytes - self._ring.unread_bytes <= received_bytes <= written_bytes

    def close_ring(self) -> None:
        """Correct the stream's counts, and move what is unread to its retransmit buffer."""
        stream, unread = self._stream, self._ring.copy_unread()
        stream.received = self.traffic()[1]
        pieces = [unread, *stream.unwritten] if unread else list(stream.unwritten)
        stream.buffer.replace(self._written_bytes - len(unread), pieces)
        self._ring.close()

    @property
    def _written_bytes(self) -> int:
        return self._first_sent + self._ring.written_bytes
