"""A link to one peer: joins framing, the reliable stream and socket tuning to a connection.

    send -> Outbox (lanes) -> ReliableStream -> ByteChannel ... ByteChannel -> Decoder -> events

In Python, only this file reads and writes a link's bytes, through the four methods of
`ByteChannel`. The parts that it joins do no I/O, so another way of moving bytes can reuse them.

A link queues frames from the moment it is made, and writes whenever it has a connection. The
`Reconnector` supplies connections. A new one resumes at the byte where the last one stopped, so
frames, lanes and the goodbye are unaffected. Only a failed read gives a connection up: after a
failed write, the other end's last frames may still be waiting to be read.

Within one host, a connection may come with a *ring*: a `SharedChannel`, which then carries the
bytes. A ring keeps what the other end has not read, so it needs neither acks nor a second copy.

The C extension may write a whole frame to an idle link, and may read whole frames from a link's
`bypass`. It holds the transport's lock while it does. It may also borrow the whole link for a large
frame (see lending.py). Whatever uses a link outside its own handlers recalls it first.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Final, NamedTuple

from phoenix import _limits, _native
from phoenix._locks import needs_lock
from phoenix._transport.frame import CONTROL, DATA, AnyFrame, DirectFrame, Frame, Lane
from phoenix._transport.framing import (
    CHUNK_BYTES,
    GOODBYE,
    LARGEST_CHUNK_BYTES,
    Chunk,
    Decoder,
    Outbox,
    ack_chunk,
    short,
    sole_chunk,
)
from phoenix._transport.interface import Events, PendingSend, PostedBuffers, SendsWritten
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.reliable_stream import ACK_BYTES, AckWait, ReliableStream
from phoenix._transport.tcp import sockets, tuning
from phoenix._transport.tcp.connection import ByteChannel, NativeChannel, OpenConnection
from phoenix._transport.tcp.lending import LEAST_LOAN_BYTES, Carried, Lender, Loan, LoanAccount
from phoenix._transport.tcp.ring_counts import RingCounts
from phoenix._transport.tcp.sockets import SEND_FLAGS, explain
from phoenix.errors import PhoenixError, ProtocolError

if _native.IS_COMPILED:
    from phoenix._native._datapath import read_short, write_short

if TYPE_CHECKING:
    from phoenix._native._datapath import SharedChannel

_READ_BYTES: Final = 64 * _limits.KIB
# The kernel fills a frame's buffer directly if at least this much of it is missing. After such a
# read only this much is read ahead, since another large buffer is likely to follow.
_DIRECT_BYTES: Final = 4 * _limits.KIB
# One link may move this much each way before the other links, and the program, get their turn.
_TURN_BYTES: Final = 512 * _limits.KIB
_MOST_PIECES: Final = 1024  # in one `sendmsg`


class LinkContext(NamedTuple):
    """What all the links of one transport share."""

    poller: Poller
    events: Events
    posted: PostedBuffers
    tuning: tuning.SharedTuning
    lender: Lender


class TcpLink:
    """This peer's end of a link: sends frames to one other peer, and queues those that arrive.

    `on_broken(cause, in_order)` is called when the connection is lost and the link needs another.
    `in_order` says that the other end closed the connection, and did not reset it.
    `on_end(reason)` is called when the link itself is over. The reason is None after a goodbye.
    """

    # The C extension reads these, and finds slots sooner than other attributes.
    __slots__ = (
        *("__dict__", "__weakref__", "_channel", "_recent"),
        *("bypass", "byte_stream", "is_idle", "ring"),
    )

    _channel: ByteChannel
    raw: socket.socket  # the socket under the channel

    def __init__(
        self,
        peer: int,
        context: LinkContext,
        on_broken: Callable[[str, bool], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        self.peer = peer
        self.is_open = False  # the link has a connection
        self.is_over = False
        self.is_one_shot = False  # the link ends with its first connection, so it needs no acks
        self.closing = False  # this end has disconnected
        self.said_goodbye = False
        self.copied_out_bytes = self.copied_in_bytes = 0  # by single copies, outside the stream
        # A frame may go straight to the connection. This requires that the link is open, that
        # nothing waits to be written, and that the retransmit buffer has room and does not point
        # into the program's memory.
        self.is_idle = False
        self.ring: SharedChannel | None = None
        # Where the next frame begins. It is None while the extension cannot use the channel, or
        # while the decoder has part of a frame.
        self.bypass: NativeChannel | None = None
        self._bypass_between_frames: NativeChannel | None = None
        self._ring_counts: RingCounts | None = None
        self._needs_acks = True  # the present connection may lose bytes that it has taken
        self._refuses_frames = False
        self._write_closed = False  # nothing more can be written to the present connection
        self._has_buffered: Callable[[], bool] | None = None
        self._watching = 0  # the mask with which the poller watches the socket
        self._poller, self._events, self._tuning = context.poller, context.events, context.tuning
        self._lock = context.poller.lock
        self._on_broken, self._on_end = on_broken, on_end
        self.byte_stream = ReliableStream()
        self.byte_stream.should_await_ack = self._begin_ack_wait
        self._buffer = self.byte_stream.buffer
        self._recent = self._buffer.recent
        self._ack_wait = AckWait(self.byte_stream)
        self._outbox = Outbox(self.byte_stream, self._lock)
        self._decoder = Decoder(context.posted)
        self._coalescer = tuning.WriteCoalescer(context.tuning)
        self._lender, self._is_lent = context.lender, False
        self._loan_account = LoanAccount(self.byte_stream, self._outbox, self._decoder)
        self._traffic_when_lent = 0, 0
        self._outbox.recall = self._recall

    # Connections, and the end of the link.

    @needs_lock
    def open(self, connection: OpenConnection) -> None:
        """Continue the link's byte stream on `connection`, which replaces any earlier one.

        The caller must have checked with `can_resume` that no needed byte is gone.
        """
        self.hang_up()
        self.raw, self._channel, self.is_open = connection.raw, connection.channel, True
        self._has_buffered = connection.has_buffered
        ring = self.ring = connection.ring
        if ring is not None:
            self._ring_counts = RingCounts(ring, self.byte_stream, connection.greeting.received)
        self._needs_acks = ring is None and not self.is_one_shot
        self._probe = ring.is_readable if ring else sockets.read_probe(self.raw)
        self._bypass_between_frames = connection.native
        self._update_bypass()
        tuning.disable_pacing_if_local(self.raw)
        is_direct = connection.is_direct and self._needs_acks
        is_near = is_direct and connection.is_local
        self._ack_wait.is_allowed = is_near
        self._outbox.chunk_bytes = LARGEST_CHUNK_BYTES if is_near or ring else CHUNK_BYTES
        self._coalescer.use(self.raw if is_direct else None)
        self.byte_stream.resume(connection.greeting.received)
        self._watch(READABLE | WRITABLE)

    def can_resume(self, received_bytes: int) -> bool:
        """Whether the link can go on, if the other end says it has received that many bytes."""
        self._recall()
        return (self._ring_counts or self._buffer).can_resume(received_bytes)

    def traffic(self) -> tuple[int, int]:
        """Return how many bytes the link has sent and received, over all its connections."""
        if self._is_lent:
            return self._traffic_when_lent
        if self._ring_counts is not None:
            return self._ring_counts.traffic()
        return self._buffer.sent, self.byte_stream.received

    def traffic_with_copies(self) -> tuple[int, int]:
        sent_bytes, received_bytes = self.traffic()
        return sent_bytes + self.copied_out_bytes, received_bytes + self.copied_in_bytes

    @needs_lock
    def hang_up(self, *, in_order: bool = False) -> None:
        """Close the link's connection, if it has one. The link can continue on another.

        The connection is reset, unless `in_order` asks for a normal TCP close.
        """
        self._recall()
        self._lender.candidates.discard(self)
        self._coalescer.use(None)
        self.bypass = self._bypass_between_frames = None
        if self._ring_counts is not None:
            self._ring_counts.close_ring()
            self.ring = self._ring_counts = None
        if self.is_open:
            self._poller.unwatch(self.raw)
            (socket.socket.close if in_order else sockets.abort)(self.raw)
        self._tuning.forget_preferred()
        self.is_open = self.is_idle = self._write_closed = False
        self._watching = 0

    @needs_lock
    def disconnect(self) -> None:
        """Refuse new frames, and send the goodbye chunk once the queued frames are written."""
        self._recall()
        self.closing = True
        self._want_to_write()

    @needs_lock
    def end(self, reason: str | None) -> None:
        """End the link and call `on_end`, unless the link is over already."""
        if not self.is_over:
            self._free(in_order=reason is None or self.is_one_shot)
            self._on_end(reason)
            self.report_written()

    @needs_lock
    def cut(self) -> None:
        """End the link at once, without sending a goodbye or calling `on_end`.

        Queued frames are first written, as far as that is possible without waiting.
        """
        self._recall()
        self._outbox.streams.clear()
        with suppress(PhoenixError):
            self._write()
        self.closing = True
        self._free()

    def _free(self, *, in_order: bool = False) -> None:
        self.hang_up(in_order=in_order)
        self.is_over = self._refuses_frames = True
        self._outbox.clear()
        self._decoder.abandon()
        self._poller.stop_spinning(self._check_ack_wait)

    # Sending.

    @needs_lock
    def send(self, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        """Write `frame` to the connection, or queue it if earlier frames are still waiting.

        Returns None if the caller may change the frame's buffers at once, as `Transport.send` does.
        On an idle link, a short frame takes one system call, or none if the link has a ring.
        """
        if self.ring and write_short(self, frame, DirectFrame):
            return None
        if not self.is_idle:
            if self._refuses_frames or self.closing:
                return None
            if self._is_lent:
                self._recall()
                return self.send(lane, frame)
            if self.byte_stream.awaiting_ack:
                self._want_to_write()
            return self._outbox.put(lane, frame)
        coalescer = self._coalescer
        data = short(frame, coalescer.chunk_type)
        if data is None:
            return self._send_flat(lane, frame)
        try:
            count = self._channel.send(data, SEND_FLAGS)
        except OSError:  # the socket is full or broken, and `_write` will find out which
            count = 0
        if count < len(data):
            return self.queue_rest(data, count)
        recent = self._recent
        recent += data
        if len(recent) > ACK_BYTES:
            self._update_idle()
        coalescer.frames_left -= 1
        if coalescer.frames_left <= 0:
            coalescer.review()
        if lane == CONTROL:
            coalescer.end_burst()
        return None

    @needs_lock
    def queue_rest(self, chunk: bytes, written_bytes: int) -> PendingSend:
        """Queue a chunk of which an idle link's connection has taken only the first bytes."""
        self._want_to_write()
        return self._outbox.put_chunk([chunk], written_bytes)

    @needs_lock
    def stream(self, frames: Iterator[Frame]) -> None:
        if not self._refuses_frames and not self.closing:
            self._recall()
            self._outbox.streams.append(frames)
            self._want_to_write()

    @needs_lock
    def report_written(self) -> None:
        """Queue a `SendsWritten` event if a send marked `awaited` has completed since the last."""
        if self.byte_stream.owes_notice:
            self.byte_stream.owes_notice = False
            self._events.append((self.peer, SendsWritten()))

    def _send_flat(self, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        self._coalescer.end_burst()
        chunk = sole_chunk(lane, frame)
        if chunk is None:
            pending = self._outbox.put(lane, frame)
            self._write()
            return None if pending.written else pending
        return self._send_chunk(chunk)

    def _send_chunk(self, chunk: Chunk) -> PendingSend | None:
        """Write a whole frame or an ack straight to the connection, bypassing the outbox's lanes.

        The link must be idle, so that `chunk` overtakes nothing. Returns None if the caller may
        change the chunk's memory at once. Returns a `PendingSend` if the socket took only part of
        the chunk, or if the link is waiting for an ack to avoid copying it.
        """
        try:
            count = self._channel.sendmsg(chunk, (), SEND_FLAGS)
        except OSError:
            count = 0
        if count < sum(map(len, chunk)):
            self._want_to_write()
            return self._outbox.put_chunk(chunk, count)
        if count < ACK_BYTES or not self._needs_acks:
            self._buffer.borrow(chunk, count)
        elif not (pending := self._outbox.put_chunk(chunk, count)).written:
            self.is_idle = False  # the send waits for an ack
            return pending
        self._update_idle()
        return None

    def _write(self) -> None:
        """Write queued bytes until none are left, the socket is full, or `_TURN_BYTES` are out."""
        stream = self.byte_stream
        self.is_idle = False
        self._coalescer.end_burst()
        budget = _TURN_BYTES
        while self._refill():
            if budget <= 0:
                return self._watch(READABLE | WRITABLE)
            try:
                count = self._channel.sendmsg(stream.unwritten[:_MOST_PIECES], (), SEND_FLAGS)
            except BlockingIOError:
                # A ring's socket is always writable, and becomes readable when the ring has room.
                return self._watch(READABLE if self.ring else READABLE | WRITABLE)
            except OSError:
                self._close_writing()
                break
            if not self._needs_acks:
                self._buffer.acknowledge(self._buffer.sent - stream.unwritten_bytes + count)
            stream.advance(count)
            budget = 0 if stream.unwritten else budget - count
        if self.is_open:
            self._update_idle()
            self._watch(READABLE)

    def _refill(self) -> bool:
        """Move chunks from the outbox to the byte stream. Return True if there is data to write.

        After `disconnect`, this adds the goodbye chunk once the outbox is empty.
        """
        if self._refuses_frames or self._write_closed or not self.is_open:
            return False
        try:
            if self._outbox.refill():
                return self.is_open
        except Exception as error:
            # A frame is missing, so the other end must not see the link end in good order.
            self._refuses_frames = True
            self._outbox.clear()
            self._poller.call_soon(partial(self.end, f"a frame for it was lost: {explain(error)}"))
            raise
        if self.said_goodbye:
            if self.is_one_shot:
                # A full close would reset the connection if more arrived, and lose what is unsent.
                self._close_writing()
        elif self.closing and self._outbox.is_empty and self.is_open:
            self.said_goodbye = True
            self._outbox.put_chunk([GOODBYE])
            return True
        return False

    def _update_idle(self) -> None:
        """Mark the link idle if it has nothing left to write, so that `send` can skip the outbox.

        The retransmit buffer may still point into the program's arrays, so those bytes are copied
        first. The link does not become idle while that buffer is full, while a send waits for an
        ack, or once the link is closing.
        """
        outbox = self._outbox
        if self._refuses_frames or self._write_closed or self.closing or not self.is_open:
            return
        if self.byte_stream.awaiting_ack or outbox.ack or not outbox.is_empty or self._is_lent:
            return
        if not self._needs_acks:
            self._buffer.acknowledge(self._buffer.sent)
        self._buffer.copy_borrowed()
        self.is_idle = self._buffer.has_room

    def _close_writing(self) -> None:
        self._write_closed = True
        with suppress(OSError):
            self.raw.shutdown(socket.SHUT_WR)

    def _want_to_write(self) -> None:
        self._coalescer.end_burst()
        self.is_idle = False
        if self.is_open:
            self._watch(READABLE | WRITABLE)

    def _begin_ack_wait(self) -> bool:
        if self._ack_wait.is_allowed and self._outbox.is_empty and self._ack_wait.begin():
            self._poller.spin(self._check_ack_wait)
            return True
        return False

    def _check_ack_wait(self) -> None:
        if self._ack_wait.check():
            self._poller.stop_spinning(self._check_ack_wait)
            self._update_idle()
            self.report_written()

    # Receiving.

    @needs_lock
    def _read(self) -> bool:
        """Read until the socket is empty or `_TURN_BYTES` are in, and add the frames to `events`.

        Returns False only if there was nothing to read.
        """
        if self.ring and read_short(self, self.peer, self._events, Frame, DirectFrame):
            return True
        decoder, stream = self._decoder, self.byte_stream
        budget = _TURN_BYTES
        asked = _READ_BYTES
        self.bypass = None
        while True:
            try:
                if decoder.owed and len(gap := decoder.gap()) >= _DIRECT_BYTES:
                    count = self._channel.recv_into(gap)
                    frames = decoder.filled(count)
                    drained, asked = count < len(gap), _DIRECT_BYTES
                else:
                    data = self._channel.recv(asked)
                    count = len(data)
                    frames = decoder.feed(data)
                    drained, asked = count < asked, _READ_BYTES
                    if decoder.has_signal:
                        self._on_signal()
            except BlockingIOError:
                if budget == _TURN_BYTES:
                    self._update_bypass()
                    return False
                break
            except OSError as error:
                self._lose_connection(explain(error), False)
                return True
            except (ProtocolError, MemoryError) as error:
                self.end(explain(error))
                return True
            stream.received += count
            for frame in frames:
                self._events.append((self.peer, frame))
            if decoder.ended or (self.said_goodbye and self._is_all_acknowledged()):
                self._end_in_order()
                return True
            if not count:
                in_order = sockets.far_end(self.raw) is not None
                self._lose_connection("its connection closed", in_order)
                return True
            budget -= count
            if (drained or budget <= 0) and not (self._has_buffered and self._has_buffered()):
                break
        self._update_bypass()
        if stream.received >= stream.ack_due_at:
            self._send_ack()
        return True

    @needs_lock
    def redirect(self, redirected: Callable[[memoryview], memoryview]) -> None:
        """As `Decoder.redirect`. The caller must have recalled the loans."""
        self._decoder.redirect(redirected)

    def _update_bypass(self) -> None:
        self.bypass = self._bypass_between_frames if self._decoder.is_between_frames else None

    def _on_signal(self) -> None:
        """Handle an ack from the other end, or its request for a quick TCP ack, after a read."""
        decoder = self._decoder
        decoder.has_signal = False
        if decoder.acknowledged and self.ring is None:
            was_full = not self._buffer.has_room
            self._buffer.acknowledge(decoder.acknowledged)
            if was_full:
                self._want_to_write()
        decoder.acknowledged = 0
        if decoder.in_burst:
            decoder.in_burst = False
            if not tuning.quick_ack(self.raw):
                self.byte_stream.hasten_ack()

    def _send_ack(self) -> None:
        is_due = self.byte_stream.take_ack(bool(self._decoder.partial))
        if not is_due or not self._needs_acks or self.said_goodbye:
            return
        ack = ack_chunk(self.byte_stream.received)
        if self.is_idle:
            self._coalescer.end_burst()
            self._send_chunk([ack])
            return
        self._outbox.ack = ack
        if self._watching == READABLE:  # no other write is on its way
            self._write()
            self.report_written()

    def _is_all_acknowledged(self) -> bool:
        if self.ring is not None:
            return not (self.byte_stream.unwritten or self.ring.unread_bytes)
        return self._buffer.acknowledged == self._buffer.sent and not self.is_one_shot

    def _end_in_order(self) -> None:
        """End the link because a goodbye has arrived, or this end's own has been acknowledged.

        The ack of a goodbye is sent only once. If it is lost, the other end dials again and is told
        that the link is over.
        """
        stream = self.byte_stream
        if self._decoder.ended and self.is_open and not (stream.unwritten or self.is_one_shot):
            with suppress(OSError):
                self._channel.send(ack_chunk(stream.received), SEND_FLAGS)
        self.end(None)

    def _lose_connection(self, cause: str, in_order: bool) -> None:
        if self.is_one_shot:
            self.end(cause)
        else:
            self.hang_up()
            self._on_broken(cause, in_order)

    # The extension calls these before it uses a socket. Afterwards it does the accounting itself,
    # since a signal handler could raise in any Python code, and bytes would then go uncounted.

    @needs_lock
    def before_native_write(self, is_short: bool) -> int | None:
        """Return the type for the next frame's chunk, or None if the link is no longer idle."""
        coalescer = self._coalescer
        if len(self._recent) > ACK_BYTES:
            self._update_idle()
        if not is_short:
            coalescer.end_burst()
        elif coalescer.frames_left <= 0:
            coalescer.review()
        coalescer.frames_left -= is_short
        return (coalescer.chunk_type if is_short else DATA) if self.is_idle else None

    @needs_lock
    def before_native_read(self) -> None:
        self._tuning.note_wait()
        if self.byte_stream.received >= self.byte_stream.ack_due_at:
            self._send_ack()

    # Lending.

    def _offer(self) -> None:
        if self._bypass_between_frames is not None and (self._decoder.partial or not self.is_idle):
            self._lender.candidates.add(self)

    def is_worth_lending(self) -> bool:
        stream = self.byte_stream
        if self._bypass_between_frames is None or self._is_lent or stream.awaiting_ack:
            return False
        if self.said_goodbye or self._write_closed or self._refuses_frames:
            return False
        writable_bytes = self._loan_account.writable_bytes()
        if not writable_bytes and not self.is_idle and self._watching != READABLE:
            return False  # the link has something to write that only Python can make
        return max(writable_bytes, len(self._decoder.lend()[0])) >= LEAST_LOAN_BYTES

    @needs_lock
    def make_loan(self) -> Loan:
        assert self._bypass_between_frames is not None
        loan = self._loan_account.make_loan(self._bypass_between_frames)
        self._traffic_when_lent = self.traffic()
        return loan

    @needs_lock
    def note_lent(self) -> None:
        self._is_lent, self.is_idle, self.bypass = True, False, None
        self._tuning.forget_preferred()
        self._poller.unwatch(self.raw)
        self._watching = 0

    def _recall(self) -> None:
        if self._is_lent:
            self._lender.recall()

    @needs_lock
    def take_back(self, carried: Carried) -> None:
        """Account for what was moved on loan. This may be outside a poll, so queue no event."""
        self._is_lent = False
        try:
            self._loan_account.settle(carried, needs_acks=self._needs_acks)
        except ProtocolError as error:
            self._poller.call_soon(partial(self.end, explain(error)))
        self._update_bypass()
        self._update_idle()
        self._watch(READABLE if self.is_idle else READABLE | WRITABLE)

    @needs_lock
    def write_off(self) -> None:
        """End the link, because it does not know how many of its bytes were moved on loan."""
        self._is_lent, self._refuses_frames = False, True
        self.hang_up()
        reason = "a signal handler raised an exception in the middle of a transfer"
        self._poller.call_soon(partial(self.end, reason))

    @needs_lock
    def catch_up(self) -> None:
        """In the poll after `take_back`, do what the socket's readiness would not bring about."""
        if self.is_open and self._has_buffered and self._has_buffered():
            self._read()
        if self.is_open and self.byte_stream.received >= self.byte_stream.ack_due_at:
            self._send_ack()
        self.report_written()
        self._offer()

    # Readiness.

    @needs_lock
    def _on_ready(self, mask: int) -> None:
        if mask != WRITABLE:
            self._read_and_prefer()
        if mask & WRITABLE:
            self._write_and_report()

    @needs_lock
    def _on_ring_ready(self, mask: int) -> None:
        """As `_on_ready`. A readable socket means only that the ring is awake, and worth a look."""
        ring = self.ring
        assert ring is not None
        written_bytes = ring.written_bytes
        if has_read := ring.is_readable():
            self._read_and_prefer()
        if mask & WRITABLE or ring.is_blocked:
            self._write_and_report()
        if self._tuning.rings_may_sleep:
            ring.sleep()
        if not has_read and ring.written_bytes == written_bytes:
            self._tuning.idle_rings += 1

    def _read_and_prefer(self) -> None:
        self._read()
        if self.is_idle and not self._decoder.partial:
            self._tuning.prefer(self._probe, self._read)
        else:
            self._tuning.forget_preferred()
            self._offer()

    def _write_and_report(self) -> None:
        if self.is_open:
            try:
                self._write()
            finally:
                self.report_written()
            self._offer()

    def _watch(self, mask: int) -> None:
        if mask != self._watching:
            self._tuning.forget_preferred()
            self._watching = mask
            self._poller.watch(self.raw, mask, self._on_ring_ready if self.ring else self._on_ready)
