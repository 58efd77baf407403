"""A reliable byte stream that outlives its connections. There are no sockets and no frames here.

The bytes of a link are numbered from 0 in each direction, over all of the link's connections. The
sender keeps every byte in a retransmit buffer until the receiver acknowledges it. When a connection
breaks, each end tells the other how many bytes it has received, and the sender resumes from exactly
that byte. TCP's own acks cannot serve, since a proxy or a relay may lose what it has acknowledged.

Large arrays are not copied as they enter the retransmit buffer. They are *borrowed* from the
program, and only the part that is still unacknowledged is copied when the program gets them back.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final, Protocol

from phoenix import _limits
from phoenix._codec.buffer_pool import copy_of
from phoenix._transport.flat_frame import Piece
from phoenix.errors import ProtocolError

# A receiver sends an ack each time that it has received this many more bytes.
ACK_BYTES: Final = 512 * _limits.KIB
# In mid-frame an ack is put off by this much, because the ack at the frame's end may be enough.
_ACK_DELAY_BYTES: Final = 1536 * _limits.KIB
# Pieces up to this size are copied into one bytearray, which costs less than an object for each.
_SMALL_BYTES: Final = 16 * _limits.KIB
# For `AckWait`: how fast memory is copied, and how far the back-off grows.
_COPY_BYTES_A_SECOND: Final = 5e9
_MOST_DOUBLINGS: Final = 6


class SendStatus(Protocol):
    """The part of a `PendingSend` by which the stream reports that the send is complete."""

    written: bool
    awaited: bool


class RetransmitBuffer:
    """The bytes that have been sent and not yet acknowledged.

    - The buffer holds exactly the bytes from number `acknowledged` up to number `sent`.
    - From oldest to newest, those bytes are in `_kept`, `recent` and `_borrowed`.
    - Only `_borrowed` refers to memory that the program could change.
    """

    def __init__(self) -> None:
        self.acknowledged = 0
        # While nothing is borrowed, a caller may record bytes as sent by appending them here.
        self.recent = bytearray()
        self._kept: deque[Piece] = deque()
        self._borrowed: deque[Piece] = deque()
        self._held_bytes = 0  # in `_kept` and `_borrowed` together

    @property
    def sent(self) -> int:
        return self.acknowledged + self._held_bytes + len(self.recent)

    @property
    def borrowed_bytes(self) -> int:
        return sum(map(len, self._borrowed))

    @property
    def has_room(self) -> bool:
        return self._held_bytes + len(self.recent) < _limits.UNACKNOWLEDGED_BYTES

    @property
    def room_bytes(self) -> int:
        return _limits.UNACKNOWLEDGED_BYTES - self._held_bytes - len(self.recent)

    def borrow(self, pieces: list[Piece], size_bytes: int) -> None:
        """Record `pieces` as sent, keeping references to the program's memory and not copies."""
        self._borrowed += pieces
        self._held_bytes += size_bytes

    def copy_borrowed(self) -> None:
        """Copy unacknowledged bytes out of the program's arrays, so that those may be changed."""
        while self._borrowed:
            piece = self._borrowed.popleft()
            if len(piece) <= _SMALL_BYTES:
                self.recent += piece
                self._held_bytes -= len(piece)
            else:
                self._keep_recent()
                self._kept.append(piece if isinstance(piece, bytes) else copy_of(piece))

    def acknowledge(self, count: int) -> None:
        """Drop the first `count` bytes of the stream. An ack that is out of date is ignored."""
        if count > self.sent:
            raise ProtocolError(f"it acknowledged {count:,} bytes, of {self.sent:,} sent")
        if count <= self.acknowledged:
            return
        excess = self._trim(self._kept, count - self.acknowledged)
        from_recent = min(excess, len(self.recent))
        del self.recent[:from_recent]
        self._trim(self._borrowed, excess - from_recent)
        self.acknowledged = count

    def replace(self, acknowledged: int, pieces: list[Piece]) -> None:
        """Hold `pieces`, as the bytes from number `acknowledged` on, in place of all others."""
        self.acknowledge(self.sent)
        self.acknowledged = acknowledged
        self.borrow(pieces, sum(map(len, pieces)))

    def can_resume(self, count: int) -> bool:
        """Whether the stream can go on for a receiver that says it has received `count` bytes."""
        return self.acknowledged <= count <= self.sent

    def unacknowledged(self) -> list[Piece]:
        self._keep_recent()
        return [*self._kept, *self._borrowed]

    def _keep_recent(self) -> None:
        if self.recent:
            self._kept.append(bytes(self.recent))
            self._held_bytes += len(self.recent)
            self.recent.clear()

    def _trim(self, pieces: deque[Piece], count: int) -> int:
        """Drop up to `count` bytes from the front of `pieces`. Return how many are left to drop."""
        while count and pieces:
            piece = pieces.popleft()
            if len(piece) > count:
                pieces.appendleft(memoryview(piece)[count:])
            dropped = min(count, len(piece))
            self._held_bytes -= dropped
            count -= dropped
        return count


class ReliableStream:
    """One end of the stream: what is still to be written, what is kept, and what has arrived.

    To send, `append` bytes, write a prefix of `unwritten` to the connection, and report its length
    to `advance`. Bytes enter the retransmit buffer as they are appended, so `unwritten` is always
    the tail of that buffer. To receive, add to `received`, and call `take_ack` when that count
    reaches `ack_due_at`.
    """

    def __init__(self) -> None:
        self.buffer = RetransmitBuffer()
        self.unwritten: list[Piece] = []
        self.unwritten_bytes = 0
        self.received = 0
        self.ack_due_at = ACK_BYTES
        self.finishing: list[SendStatus] = []  # sends whose last bytes are in `unwritten`
        # Sends that are wholly written, but not yet copied because an ack may make that needless.
        self.awaiting_ack: list[SendStatus] = []
        # A callback that `advance` calls when the last byte of a send has been written. If it
        # returns False, the unacknowledged bytes are copied and the send completes at once. True
        # puts the copy off in the hope of an ack, and the link must then call `release` later.
        self.should_await_ack: Callable[[], bool] = bool
        self.owes_notice = False  # a send that somebody awaits has completed
        self._is_unwritten_copied = False

    def append(self, pieces: list[Piece]) -> None:
        """Add `pieces` to the stream. They are not copied, so they must not be changed yet."""
        length = sum(map(len, pieces))
        self.unwritten += pieces
        self.unwritten_bytes += length
        self._is_unwritten_copied = False
        self.buffer.borrow(pieces, length)

    def advance(self, count: int) -> None:
        """Record that the connection has taken the first `count` bytes of `unwritten`."""
        self.unwritten_bytes -= count
        if not self.unwritten_bytes:
            self.unwritten = []
            if self.finishing:
                self.awaiting_ack += self.finishing
                self.finishing.clear()
                if not self.should_await_ack():
                    self.release()
            return
        whole = 0
        while count >= len(self.unwritten[whole]):
            count -= len(self.unwritten[whole])
            whole += 1
        self.unwritten[: whole + 1] = [memoryview(self.unwritten[whole])[count:]]

    def resume(self, received_bytes: int) -> None:
        """Rewind for a new connection, to resend everything after the first `received_bytes`."""
        self.buffer.acknowledge(received_bytes)
        # Copy first, or `unwritten` would refer to buffers that the program is about to get back.
        self.release()
        self.unwritten, self._is_unwritten_copied = self.buffer.unacknowledged(), True
        self.unwritten_bytes = self.buffer.sent - received_bytes
        self.advance(0)

    def take_ack(self, in_mid_frame: bool) -> bool:
        """Return True if the caller should send the due ack now, and if so schedule the next ack.

        While a frame is only partly received the ack is put off a little, since one ack at the
        frame's end may be enough.
        """
        if in_mid_frame and self.received < self.ack_due_at + _ACK_DELAY_BYTES:
            return False
        self.ack_due_at = self.received + ACK_BYTES
        return True

    def hasten_ack(self) -> None:
        """Make the next `take_ack` return True, even if a frame is only partly received."""
        self.ack_due_at = -_ACK_DELAY_BYTES

    def copy_borrowed(self) -> None:
        """Stop referring to the program's memory, both in `unwritten` and in the buffer."""
        if not self._is_unwritten_copied:
            self.unwritten, self._is_unwritten_copied = copied(self.unwritten), True
        self.buffer.copy_borrowed()

    def release(self) -> None:
        """Complete the sends in `awaiting_ack`, so that the program may change their arrays.

        The bytes that are still unacknowledged are copied first, in case they must be sent again.
        """
        self.buffer.copy_borrowed()
        self.complete(self.awaiting_ack)

    def complete(self, sends: list[SendStatus]) -> None:
        """Mark `sends` as written, and empty the list."""
        for send in sends:
            send.written = True
            self.owes_notice |= send.awaited
        sends.clear()

    def clear(self) -> None:
        """Discard all outgoing bytes, and mark their sends as written, since nothing reads them."""
        self.unwritten, self.unwritten_bytes = [], 0
        self.buffer.acknowledge(self.buffer.sent)
        self.complete(self.awaiting_ack)
        self.complete(self.finishing)


def copied(pieces: list[Piece]) -> list[Piece]:
    """The same bytes, in memory that the program cannot change."""
    return [piece if isinstance(piece, bytes) else copy_of(piece) for piece in pieces]


class AckWait:
    """Decides whether, and for how long, to wait for an ack instead of copying a large buffer.

    Within one machine the receiver is usually just behind the sender, so a short wait saves the
    copy. While nothing arrives, a wait lasts no longer than the copy would. Waits that fail back
    off exponentially: after each one, twice as many sends are copied without waiting.
    """

    def __init__(self, stream: ReliableStream) -> None:
        self.is_allowed = False
        self._stream = stream
        self._misses = self._skips = self._last_received = 0
        self._wait_s = self._deadline_s = 0.0

    def begin(self) -> bool:
        """Start to wait for an ack and return True, or return False if copying now is better."""
        if not self.is_allowed:
            return False
        borrowed_bytes = self._stream.buffer.borrowed_bytes
        if borrowed_bytes < ACK_BYTES:  # too few bytes to be sure of causing an ack
            return False
        if self._skips:
            self._skips -= 1
            return False
        self._wait_s = borrowed_bytes / _COPY_BYTES_A_SECOND
        self._deadline_s = monotonic() + self._wait_s
        return True

    def check(self) -> bool:
        """End the wait if the ack has come or time is up, and return whether the wait is over.

        When the wait ends its sends are completed, and any bytes still unacknowledged are copied.
        """
        stream = self._stream
        if stream.awaiting_ack and stream.buffer.borrowed_bytes >= ACK_BYTES:
            if stream.received != self._last_received:
                # When both ends send at once, the ack comes behind the other end's own data.
                self._last_received, self._deadline_s = stream.received, monotonic() + self._wait_s
            if monotonic() < self._deadline_s:
                return False
            self._skips = (1 << self._misses) - 1
            self._misses = min(self._misses + 1, _MOST_DOUBLINGS)
        else:
            self._misses = 0
        if stream.awaiting_ack:
            stream.release()
        return True
