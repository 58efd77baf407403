"""Framing and lanes: how the frames of three lanes share one byte stream. No sockets are here.

The stream carries *chunks*. A short frame is a single chunk. Any other frame is put in its flat
form and cut into chunks, so that the other lanes get a turn in between. The functions at the top
make chunks, `Outbox` chooses the order in which they enter the stream, and `Decoder` turns the
bytes that arrive back into frames. docs/design/wire-format.md gives the layout.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterator
from threading import RLock
from typing import TYPE_CHECKING, Final, TypeAlias
from weakref import WeakValueDictionary

from phoenix import _limits
from phoenix._transport.flat_frame import DIRECT, Piece, flatten, read_flat
from phoenix._transport.frame import (
    BULK,
    CONTROL,
    DATA,
    AnyFrame,
    DirectFrame,
    Frame,
    Lane,
    size_bytes,
)
from phoenix._transport.frame_queue import FRAME_OVERHEAD_BYTES, FrameQueue
from phoenix._transport.reliable_stream import ReliableStream, SendStatus, copied
from phoenix.errors import ProtocolError

if TYPE_CHECKING:
    from phoenix._transport.interface import PostedBuffers

Chunk: TypeAlias = list[Piece]

SHORT_BODY_BYTES: Final = 16 * _limits.KIB
# An array of exactly one mebibyte fits in one chunk, together with the rest of its frame.
CHUNK_BYTES: Final = 1040 * _limits.KIB
# For links within one machine. There a control frame waits no longer behind a chunk of this size,
# and fewer chunks cost less.
LARGEST_CHUNK_BYTES: Final = 4 * CHUNK_BYTES
# This is well under the 1,024 pieces that one `sendmsg` takes.
_CHUNK_PIECES: Final = 256
# Small chunks are gathered into one write until it has this size.
_BATCH_BYTES: Final = 64 * _limits.KIB

# Chunk types. The types up to BULK carry part of a flat frame on the lane of that number.
SHORT: Final = 3
_GOODBYE: Final = 4
_ACK: Final = 5
SHORT_IN_BURST: Final = 6  # as SHORT, and asks the receiver for a quick ack (see `tcp/tuning.py`)

_CHUNK_HEAD: Final = struct.Struct("<BI")  # type, length
# The type, the length of the body, and the same four numbers that start a flat frame.
_SHORT_HEAD: Final = struct.Struct("<BIBIQQ")
_ACK_CHUNK: Final = struct.Struct("<BIQ")  # type, length, bytes received
_CHUNK_HEAD_BYTES: Final = _CHUNK_HEAD.size
_SHORT_HEAD_BYTES: Final = _SHORT_HEAD.size

_pack_short: Final = _SHORT_HEAD.pack
_unpack_short: Final = _SHORT_HEAD.unpack_from
_new: Final = object.__new__

GOODBYE: Final = _CHUNK_HEAD.pack(_GOODBYE, 0)


# Making chunks.


def ack_chunk(received_bytes: int) -> bytes:
    """The ack chunk, which tells the other end how many of its bytes have been received."""
    return _ACK_CHUNK.pack(_ACK, _ACK_CHUNK.size - _CHUNK_HEAD_BYTES, received_bytes)


def short(frame: AnyFrame, chunk_type: int = SHORT) -> bytes | None:
    """Encode `frame` as one short chunk, the compact form for small messages.

    Returns None if the frame has buffers or a long body, or if its `dest` is not a single vp.
    """
    body = frame.body
    length = len(body)
    if frame.buffers or length > SHORT_BODY_BYTES:
        return None
    if isinstance(frame, Frame):
        dest = frame.dest
        if type(dest) is not int or dest < 0:
            return None
        head = _pack_short(chunk_type, length, frame.kind, frame.generation, frame.phase, dest)
        return head + body
    purpose = DIRECT + frame.purpose
    return _pack_short(chunk_type, length, purpose, frame.tag, frame.context, frame.key) + body


def sole_chunk(lane: Lane, frame: AnyFrame) -> Chunk | None:
    """The frame's flat form as a single chunk, or None if it does not fit in one."""
    pieces = flatten(frame)
    length = sum(map(len, pieces))
    if length > CHUNK_BYTES or len(pieces) > _CHUNK_PIECES:
        return None
    return [_CHUNK_HEAD.pack(lane, length), *pieces]


def chunks(lane: Lane, frame: AnyFrame, chunk_bytes: int = CHUNK_BYTES) -> list[Chunk]:
    """Cut any frame into chunks, which refer to the frame's buffers without copying them."""
    if whole := short(frame):
        return [[whole]]
    done: list[Chunk] = []
    pieces: Chunk = []
    room = chunk_bytes
    for piece in flatten(frame):
        while piece:
            if not room or len(pieces) == _CHUNK_PIECES:
                done.append([_CHUNK_HEAD.pack(lane, chunk_bytes - room), *pieces])
                pieces, room = [], chunk_bytes
            if len(piece) <= room:
                pieces.append(piece)
                room -= len(piece)
                break
            view = memoryview(piece)
            pieces.append(view[:room])
            piece, room = view[room:], 0
    done.append([_CHUNK_HEAD.pack(lane, chunk_bytes - room), *pieces])
    return done


# Sending: the lanes.


class QueuedSend:
    """The `PendingSend` for a frame that is queued, or whose memory the byte stream still uses."""

    __slots__ = ("__weakref__", "_outbox", "awaited", "chunks", "cost_bytes", "written")

    def __init__(self, outbox: Outbox) -> None:
        self.written = False
        self.awaited = False
        self.chunks: deque[Chunk] = deque()  # those that have not yet entered the byte stream
        self.cost_bytes = 0  # the memory that the frame takes while it is queued
        self._outbox = outbox

    def detach(self) -> None:
        # The sender calls this directly, so no method of the transport has taken the lock.
        with self._outbox.lock:
            self._outbox.recall()
            if not self.written:
                self.chunks = deque(map(copied, self.chunks))
                self._outbox.byte_stream.copy_borrowed()


class _LaneQueue:
    """The frames that wait on one lane. The oldest are in memory, and the rest spill to disk."""

    def __init__(self, outbox: Outbox, lane: Lane) -> None:
        self._outbox, self._lane = outbox, lane
        self.sends: deque[QueuedSend] = deque()
        self._cost_bytes = 0
        self._spilled: FrameQueue[AnyFrame] = FrameQueue(0)
        # The sends of spilled frames, by their position in the order of spilling. The references
        # are weak, so that a send which its sender has forgotten takes no memory.
        self._spilled_sends: WeakValueDictionary[int, QueuedSend] = WeakValueDictionary()
        self._unspilled = 0  # how many frames have been read back

    def put(self, frame: AnyFrame) -> QueuedSend:
        send = QueuedSend(self._outbox)
        # The send in progress does not count, or one huge message would push the next to disk.
        waiting_bytes = self._cost_bytes - self.sends[0].cost_bytes if self.sends else 0
        if self._spilled or waiting_bytes >= _limits.QUEUE_MEMORY_BYTES:
            position = self._unspilled + len(self._spilled)
            self._spilled.append(frame)
            self._spilled_sends[position] = send
        else:
            self._load(send, frame)
        return send

    def take(self, finishing: list[SendStatus]) -> Chunk:
        """Remove the next chunk. If it is the last of its frame, add the send to `finishing`."""
        send = self.sends[0]
        chunk = send.chunks.popleft()
        if not send.chunks:
            finishing.append(self.sends.popleft())
            self._cost_bytes -= send.cost_bytes
            if not self.sends and self._spilled:
                frame = self._spilled.popleft()
                held = self._spilled_sends.pop(self._unspilled, None)
                self._unspilled += 1
                self._load(held or QueuedSend(self._outbox), frame)
        return chunk

    def upcoming(self) -> list[Chunk]:
        """The chunks of the first frame, but for one whose `take` would have to read the disk."""
        upcoming = list(self.sends[0].chunks)
        return upcoming[:-1] if self._spilled else upcoming

    def clear(self) -> list[SendStatus]:
        """Drop every frame, and return their sends."""
        dropped: list[SendStatus] = [*self.sends, *self._spilled_sends.values()]
        for send in self.sends:
            send.chunks.clear()
        self.sends.clear()
        self._spilled_sends.clear()
        self._spilled.close()
        return dropped

    def _load(self, send: QueuedSend, frame: AnyFrame) -> None:
        send.chunks.extend(chunks(self._lane, frame, self._outbox.chunk_bytes))
        # A send weighs more than a bare frame: its deque alone takes 600 bytes.
        send.cost_bytes = size_bytes(frame) + 5 * FRAME_OVERHEAD_BYTES
        self._cost_bytes += send.cost_bytes
        self.sends.append(send)


class Outbox:
    """Queues the outgoing frames of one link by lane, and feeds their chunks to the byte stream.

    The control lane goes first whenever it has a chunk. The data and bulk lanes take turns. Chunks
    are fed only when the stream has written all earlier ones, so that a control frame never waits
    behind more than one batch.
    """

    def __init__(self, byte_stream: ReliableStream, lock: RLock) -> None:
        self.byte_stream = byte_stream
        self.lock = lock  # the transport's
        self.streams: deque[Iterator[Frame]] = deque()  # as given to `Transport.stream`
        self.chunk_bytes = CHUNK_BYTES
        self.ack = b""  # an ack chunk, which goes first, even if the retransmit buffer is full
        self._lanes = [_LaneQueue(self, lane) for lane in (CONTROL, DATA, BULK)]
        self._turn: Lane = DATA
        self.recall: Callable[[], object] = bool  # takes the link back, if it is lent

    @property
    def is_empty(self) -> bool:
        """Whether every frame has been written to the connection."""
        return not (
            self.byte_stream.unwritten or self.streams or any(lane.sends for lane in self._lanes)
        )

    def put(self, lane: Lane, frame: AnyFrame) -> QueuedSend:
        return self._lanes[lane].put(frame)

    def put_chunk(self, chunk: Chunk, written_bytes: int = 0) -> QueuedSend:
        """Put a chunk that needs no others, such as a whole frame, straight into the byte stream.

        The outbox must be empty. The caller has already written the first `written_bytes` of the
        chunk to the connection.
        """
        send, stream = QueuedSend(self), self.byte_stream
        stream.append(chunk)
        stream.finishing.append(send)
        stream.advance(written_bytes)
        return send

    def refill(self) -> bool:
        """Give the byte stream more chunks if it has written all it had. Return True if it has any.

        Raises whatever a frame iterator or the disk raises.
        """
        stream = self.byte_stream
        if not stream.unwritten:
            if self.ack:
                stream.append([self.ack])
                self.ack = b""
            while stream.unwritten_bytes < _BATCH_BYTES and len(stream.unwritten) < _CHUNK_PIECES:
                queue = self._next_queue() if stream.buffer.has_room else None
                if queue is None:
                    break
                if stream.awaiting_ack:
                    stream.release()
                stream.append(queue.take(stream.finishing))
        return bool(stream.unwritten)

    def upcoming(self) -> list[Chunk]:
        """The chunks of one frame that `refill` would feed next, if nothing else were queued.

        There are none while lanes must take turns, or while the byte stream holds the end of an
        earlier send, whose completion they would delay.
        """
        stream = self.byte_stream
        busy = [lane for lane in self._lanes if lane.sends]
        if len(busy) != 1 or stream.finishing or (self.streams and not self._lanes[BULK].sends):
            return []
        upcoming, room_bytes = [], stream.buffer.room_bytes
        for chunk in busy[0].upcoming():
            if room_bytes <= 0:
                break
            upcoming.append(chunk)
            room_bytes -= sum(map(len, chunk))
        return upcoming

    def feed_upcoming(self, count: int) -> None:
        """Give the byte stream the first `count` chunks of `upcoming`."""
        for _ in range(count):
            queue = next(lane for lane in self._lanes if lane.sends)
            self.byte_stream.append(queue.take(self.byte_stream.finishing))

    def clear(self) -> None:
        """Discard all that is queued here or in the byte stream, and mark its sends as written."""
        self.byte_stream.clear()
        self.streams.clear()
        for queue in self._lanes:
            self.byte_stream.complete(queue.clear())

    def _next_queue(self) -> _LaneQueue | None:
        control, data, bulk = self._lanes
        # This comes before the look at the control lane, since an iterator may send on that lane.
        if self.streams and not bulk.sends:
            self._draw()
        if control.sends:
            return control
        if data.sends and bulk.sends:
            self._turn = DATA + BULK - self._turn
            return self._lanes[self._turn]
        return data if data.sends else bulk if bulk.sends else None

    def _draw(self) -> None:
        """Queue one frame on the bulk lane, from the oldest unfinished iterator in `streams`."""
        while self.streams:
            frame = next(self.streams[0], None)
            if frame is not None:
                self.put(BULK, frame)
                return
            if self.streams:  # the iterator may have dropped the link, which clears them
                self.streams.popleft()


# Receiving.


class _PartialFrame:
    """A flat frame of which only the start has arrived."""

    __slots__ = ("gap", "reader")

    def __init__(self, posted: PostedBuffers | None) -> None:
        self.reader = read_flat(posted)
        self.gap = next(self.reader)  # the part of the current buffer that is not yet filled


class Decoder:
    """Turns the bytes of a link, cut at any points, back into frames. Raises ProtocolError.

    Pass bytes to `feed`. While `owed` is not zero, the caller can avoid a copy by receiving
    straight into `gap()` and then calling `filled`.

    Chunks that are not plain frames are reported in `acknowledged`, `in_burst` and `ended`. Each of
    them also sets `has_signal`, so that the caller has only one flag to test after a read. The
    caller resets all of these but `ended`.
    """

    __slots__ = (
        "_lane",
        "_posted",
        "_unparsed",
        "acknowledged",
        "ended",
        "has_signal",
        "in_burst",
        "owed",
        "partial",
    )

    def __init__(self, posted: PostedBuffers | None = None) -> None:
        self._posted = posted
        self.owed = 0  # how many bytes of the current chunk are still to come
        self.has_signal = False
        self.acknowledged = 0  # the count in the latest ack
        self.in_burst = False  # a SHORT_IN_BURST chunk has begun to arrive
        self.ended = False  # the goodbye has arrived
        self.partial: dict[Lane, _PartialFrame] = {}  # empty unless a lane is in mid-frame
        self._lane: Lane = 0  # of the current chunk
        self._unparsed = b""  # the start of a header or of a short frame

    def feed(self, data: bytes) -> list[AnyFrame]:
        """Take the next bytes, and return the frames that they complete."""
        if self._unparsed:
            data, self._unparsed = self._unparsed + data, b""
        frames: list[AnyFrame] = []
        at, end = 0, len(data)
        while at < end:
            if self.owed:
                gap = self.gap()[: end - at]
                gap[:] = memoryview(data)[at : at + len(gap)]
                at += len(gap)
                frames += self.filled(len(gap))
            elif (chunk_type := data[at]) == SHORT or chunk_type == SHORT_IN_BURST:
                if chunk_type != SHORT:
                    self.in_burst = self.has_signal = True
                start = at + _SHORT_HEAD_BYTES
                if start > end:
                    break
                _, length, kind, first, second, third = _unpack_short(data, at)
                if length > SHORT_BODY_BYTES:
                    raise ProtocolError(f"a short frame claims {length:,} bytes")
                if start + length > end:
                    break
                at = start + length
                # The fields are set here, because a call of `__init__` shows in the latency.
                frame: AnyFrame
                if kind < DIRECT:
                    frame = _new(Frame)
                    frame.kind, frame.generation = kind, first
                    frame.phase, frame.dest = second, third
                else:
                    frame = _new(DirectFrame)
                    frame.purpose, frame.tag = kind - DIRECT, first
                    frame.context, frame.key = second, third
                frame.body, frame.buffers = data[start:at], ()
                frames.append(frame)
            elif chunk_type == _ACK:
                if at + _ACK_CHUNK.size > end:
                    break
                _, length, self.acknowledged = _ACK_CHUNK.unpack_from(data, at)
                if _CHUNK_HEAD_BYTES + length != _ACK_CHUNK.size:
                    raise ProtocolError(f"an ack claims {length:,} bytes")
                self.has_signal = True
                at += _ACK_CHUNK.size
            elif at + _CHUNK_HEAD_BYTES <= end:
                self._begin_chunk(*_CHUNK_HEAD.unpack_from(data, at))
                at += _CHUNK_HEAD_BYTES
                if self.ended:
                    return frames
            else:
                break
        if at < end:
            self._unparsed = data[at:]
        return frames

    @property
    def is_between_frames(self) -> bool:
        return not (self.partial or self._unparsed)

    def gap(self) -> memoryview:
        """Return the buffer into which the caller can receive the current chunk's next bytes."""
        return self.partial[self._lane].gap[: self.owed]

    def filled(self, count: int) -> list[AnyFrame]:
        """Record that the caller has read `count` bytes straight into the buffer from `gap()`.

        The returned list holds the frame if that completes it, and is otherwise empty.
        """
        partial = self.partial[self._lane]
        self.owed -= count
        if count < len(partial.gap):
            partial.gap = partial.gap[count:]
            return []
        try:
            partial.gap = next(partial.reader)
        except StopIteration as finished:
            if self.owed:
                raise ProtocolError("a chunk runs past the end of its frame") from None
            del self.partial[self._lane]
            return [finished.value]
        except MemoryError as error:
            raise ProtocolError(f"a frame does not fit in memory: {error}") from None
        return []

    def lend(self) -> tuple[memoryview, int, Lane]:
        """Return a buffer for the next chunks of one lane, the bytes before a head, and the lane.

        The buffer lacks its last byte, so filling it never completes a frame. If the decoder holds
        part of a head, the buffer is empty and one byte is said to be owed, so nothing can be read.
        """
        partial = self.partial.get(self._lane)
        if partial is None or self._unparsed:
            return memoryview(bytearray()), int(bool(self._unparsed)), self._lane
        return partial.gap[:-1], self.owed, self._lane

    def take_back(self, filled_bytes: int, owed: int) -> None:
        """Record how much of the buffer from `lend` was filled, and what is now owed."""
        if (partial := self.partial.get(self._lane)) and not self._unparsed:
            partial.gap, self.owed = partial.gap[filled_bytes:], owed

    def redirect(self, redirected: Callable[[memoryview], memoryview]) -> None:
        """Replace the gap of each frame that is half read. No buffer may be out on loan."""
        for partial in self.partial.values():
            partial.gap = redirected(partial.gap)

    def abandon(self) -> None:
        """Let go of the buffers of frames that will never be complete."""
        self.partial.clear()
        self.owed = 0

    def _begin_chunk(self, chunk_type: int, length: int) -> None:
        if chunk_type <= BULK and 0 < length <= LARGEST_CHUNK_BYTES:
            self._lane, self.owed = chunk_type, length
            if chunk_type not in self.partial:
                self.partial[chunk_type] = _PartialFrame(self._posted)
        elif chunk_type == _GOODBYE and not length and not self.partial:
            self.ended = self.has_signal = True
        else:
            raise ProtocolError(f"unexpected chunk of type {chunk_type} and {length:,} bytes")
