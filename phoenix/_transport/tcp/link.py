"""The bytes between this peer and one other, over one connection after another.

A link queues from the start, and writes while it has a connection. The next connection goes on
from the very byte at which the last stopped, so frames, lanes and the goodbye know nothing of it.
Only reading gives a connection up: after a failed write, the last frames may be waiting still.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Final

from phoenix import _limits
from phoenix._transport.frame import CONTROL, AnyFrame, Frame, Lane
from phoenix._transport.framing import (
    CHUNK_BYTES,
    GOODBYE,
    LARGEST_CHUNK_BYTES,
    Chunk,
    Decoder,
    receipt,
    short,
    sole_chunk,
)
from phoenix._transport.interface import Events, PendingSend, SendsWritten
from phoenix._transport.outbox import Outbox
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.posted import PostedBuffers
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.ack_wait import RECEIPT_BYTES, Linger
from phoenix._transport.tcp.coalescing import Burst, acknowledge_now
from phoenix._transport.tcp.connection import Opened, Stream
from phoenix._transport.tcp.sockets import SEND_FLAGS, explain
from phoenix._transport.tcp.tls_socket import SecureSocket
from phoenix.errors import PhoenixError, ProtocolError

_READ_BYTES: Final = 64 * _limits.KIB
# A gap this large is filled by the kernel directly, and no more is read ahead of one.
_DIRECT_BYTES: Final = 4 * _limits.KIB
# What one link may move each way before the others, and the program, get their turn.
_TURN_BYTES: Final = 512 * _limits.KIB
# In mid-frame a receipt is put off, as one at the frame's end may do.
_RECEIPT_DELAY_BYTES: Final = 1536 * _limits.KIB
_MOST_PIECES: Final = 1024  # in one `sendmsg`


class Link:
    _socket: Stream
    raw: socket.socket

    def __init__(
        self,
        peer: int,
        poller: Poller,
        events: Events,
        posted: PostedBuffers,
        on_broken: Callable[[str, bool], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        """`on_broken` gets the cause, and whether the other end closed the connection in order.
        `on_end` gets the reason for a loss, or None after a goodbye.
        """
        self.peer = peer
        self.is_open = False
        self.is_over = False
        self.is_brief = False  # it has one connection only, and no receipts
        self.closing = False  # this end has disconnected
        self.said_goodbye = False
        self.received = 0
        self._receipt_due_at = RECEIPT_BYTES
        self._idle = False  # open, with room in the ledger, nothing lent to it and nothing to write
        self._mute = False  # nothing more will be queued
        self._jammed = False  # a write to this connection has failed
        self._secure: SecureSocket | None = None
        self._watching = 0
        self._poller, self._events = poller, events
        self._on_broken, self._on_end = on_broken, on_end
        self._outbox = Outbox()
        self.ledger = self._outbox.ledger
        self._recent = self.ledger.recent
        self._decoder = Decoder(posted)
        self._burst = Burst(poller)
        self._linger = Linger(poller, self._outbox, lambda: self.received, self._on_given_back)

    def open(self, opened: Opened) -> None:
        """The ledger must be able to resume from what the other end says that it has received."""
        self.hang_up()
        self.raw, self._socket, self.is_open = opened.raw, opened.connection, True
        self._secure = self._socket if isinstance(self._socket, SecureSocket) else None
        sockets.unpace_if_local(self.raw)
        is_near = opened.is_local and opened.is_direct and not self.is_brief
        self._linger.is_allowed = is_near
        self._outbox.chunk_bytes = LARGEST_CHUNK_BYTES if is_near else CHUNK_BYTES
        self._burst.use(self.raw if opened.is_direct and not self.is_brief else None)
        self._look = sockets.look_at(self.raw)
        self._outbox.rewind(opened.greeting.received)
        self._watch(READABLE | WRITABLE)

    def hang_up(self, *, in_order: bool = False) -> None:
        """Give up the connection, if there is one, but not the link."""
        self._burst.use(None)
        if self.is_open:
            self._poller.unwatch(self.raw)
            (socket.socket.close if in_order else sockets.abort)(self.raw)
        self._poller.hunch.forget()
        self.is_open = self._idle = self._jammed = False
        self._watching = 0

    def send(self, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        if not self._idle:
            if self._mute or self.closing:
                return None
            if self._outbox.lingering:
                self._want_to_write()
            return self._outbox.put(lane, frame)
        burst = self._burst
        data = short(frame, burst.chunk_type)
        if data is None:
            return self._send_flat(lane, frame)
        try:
            count = self._socket.send(data, SEND_FLAGS)
        except OSError:  # full or broken: `_write` will find out which
            count = 0
        if count == len(data):
            self._recent += data
            if len(self._recent) > RECEIPT_BYTES:
                self._rest()
            burst.frames_left -= 1
            if not burst.frames_left:
                burst.review()
            if lane == CONTROL:
                burst.end()
            return None
        self._want_to_write()
        return self._outbox.put_chunk([data], count)

    def _send_flat(self, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        self._burst.end()
        chunk = sole_chunk(lane, frame)
        if chunk is None:
            pending = self._outbox.put(lane, frame)
            self._write()
            return None if pending.written else pending
        return self._send_chunk(chunk)

    def _send_chunk(self, chunk: Chunk) -> PendingSend | None:
        """The link must be idle."""
        try:
            count = self._socket.sendmsg(chunk, (), SEND_FLAGS)
        except OSError:
            count = 0
        if count < sum(map(len, chunk)):
            self._want_to_write()
            return self._outbox.put_chunk(chunk, count)
        if count < RECEIPT_BYTES:
            self.ledger.lend(chunk, count)
        elif not (pending := self._outbox.put_chunk(chunk, count)).written:
            self._idle = False
            return pending
        self._rest()
        return None

    def stream(self, frames: Iterator[Frame]) -> None:
        if not self._mute and not self.closing:
            self._outbox.streams.append(frames)
            self._want_to_write()

    def disconnect(self) -> None:
        self.closing = True
        self._want_to_write()

    def end(self, reason: str | None) -> None:
        if not self.is_over:
            self.free(in_order=reason is None or self.is_brief)
            self._on_end(reason)
            self.give_notice()

    def cut(self) -> None:
        """End without a goodbye or a callback. A last word goes out if the kernel takes it now."""
        self._outbox.streams.clear()
        with suppress(PhoenixError):
            self._write()
        self.closing = True
        self.free()

    def free(self, *, in_order: bool = False) -> None:
        self.hang_up(in_order=in_order)
        self.is_over = self._mute = True
        self._outbox.clear()
        self._decoder.abandon()
        self._linger.stop()

    def give_notice(self) -> None:
        if self._outbox.owes_notice:
            self._outbox.owes_notice = False
            self._events.append((self.peer, SendsWritten()))

    def _on_given_back(self) -> None:
        self._rest()
        self.give_notice()

    def _on_ready(self, mask: int) -> None:
        if mask != WRITABLE:
            self._read()
            if self._idle and not self._decoder.assembling:
                self._poller.hunch.note(self._look, self._read)
            else:
                self._poller.hunch.forget()
        if mask & WRITABLE and self.is_open:
            try:
                self._write()
            finally:
                self.give_notice()

    def _read(self) -> bool:
        decoder, secure = self._decoder, self._secure
        budget = _TURN_BYTES
        asked = _READ_BYTES
        while True:
            try:
                if decoder.owed and len(gap := decoder.gap()) >= _DIRECT_BYTES:
                    count = self._socket.recv_into(gap)
                    frames = decoder.filled(count)
                    drained, asked = count < len(gap), _DIRECT_BYTES
                else:
                    data = self._socket.recv(asked)
                    count = len(data)
                    frames = decoder.feed(data)
                    drained, asked = count < asked, _READ_BYTES
                    if decoder.acknowledged:
                        self._on_receipt()
                    if decoder.in_burst:
                        decoder.in_burst = False
                        if not acknowledge_now(self.raw):
                            self._receipt_due_at = -_RECEIPT_DELAY_BYTES  # even in mid-frame
            except BlockingIOError:
                if budget == _TURN_BYTES:
                    return False
                break
            except OSError as error:
                return self._break(explain(error), False)
            except (ProtocolError, MemoryError) as error:
                self.end(explain(error))
                return True
            self.received += count
            for frame in frames:
                self._events.append((self.peer, frame))
            if decoder.ended or (self.said_goodbye and self._is_settled()):
                return self._part()
            if not count:
                return self._break("its connection closed", sockets.far_end(self.raw) is not None)
            if not self.is_open:
                return True
            budget -= count
            if (drained or budget <= 0) and (secure is None or not secure.is_buffering):
                break
        if self.received >= self._receipt_due_at:
            self._send_receipt()
        return True

    def _on_receipt(self) -> None:
        was_full = not self.ledger.has_room
        self.ledger.acknowledge(self._decoder.acknowledged)
        self._decoder.acknowledged = 0
        if was_full:
            self._want_to_write()

    def _send_receipt(self) -> None:
        if self._decoder.assembling and self.received < self._receipt_due_at + _RECEIPT_DELAY_BYTES:
            return
        self._receipt_due_at = self.received + RECEIPT_BYTES
        if self.is_brief or self.said_goodbye:
            return
        data = receipt(self.received)
        if self._idle:
            self._burst.end()
            self._send_chunk([data])
            return
        self._outbox.receipt = data
        if self._watching == READABLE:
            self._write()
            self.give_notice()
        else:
            self._idle = False

    def _is_settled(self) -> bool:
        return self.ledger.acknowledged == self.ledger.sent and not self.is_brief

    def _part(self) -> bool:
        """A goodbye has arrived. If word of that is lost, its sender dials again and is told."""
        if self._decoder.ended and self.is_open and not (self._outbox.batch or self.is_brief):
            with suppress(OSError):
                self._socket.send(receipt(self.received), SEND_FLAGS)
        self.end(None)
        return True

    def _break(self, cause: str, in_order: bool) -> bool:
        if self.is_brief:
            self.end(cause)
        else:
            self.hang_up()
            self._on_broken(cause, in_order)
        return True

    def _write(self) -> None:
        outbox = self._outbox
        self._idle = False
        self._burst.end()
        budget = _TURN_BYTES
        while self._refill():
            if budget <= 0:
                return self._watch(READABLE | WRITABLE)
            try:
                count = self._socket.sendmsg(outbox.batch[:_MOST_PIECES], (), SEND_FLAGS)
            except BlockingIOError:
                return self._watch(READABLE | WRITABLE)
            except OSError:
                self._jam()
                break
            if self.is_brief:
                self.ledger.acknowledge(self.ledger.sent)
            outbox.advance(count)
            budget = 0 if outbox.batch else budget - count
        if self.is_open:
            self._rest()
            self._watch(READABLE)

    def _rest(self) -> None:
        """Let frames go straight to the kernel, if all that there was is written."""
        outbox = self._outbox
        is_stopped = self._mute or self._jammed or self.closing or not self.is_open
        if is_stopped or outbox.lingering or outbox.receipt or not outbox.is_empty:
            return
        if self.is_brief:
            self.ledger.acknowledge(self.ledger.sent)
        self.ledger.own()
        self._idle = self.ledger.has_room

    def _refill(self) -> bool:
        if self._mute or self._jammed or not self.is_open:
            return False
        try:
            if self._outbox.refill():
                return self.is_open
        except Exception as error:
            # A frame is missing, so the other end must not see a link in good order.
            self._mute = True
            self._outbox.clear()
            self._poller.call_soon(partial(self.end, f"a frame for it was lost: {explain(error)}"))
            raise
        if self.said_goodbye:
            if self.is_brief:
                # Closing now would reset the connection if more arrived, and lose what is unsent.
                self._jam()
        elif self.closing and self._outbox.is_empty and self.is_open:
            self.said_goodbye = True
            self._outbox.put_chunk([GOODBYE])
            return True
        return False

    def _jam(self) -> None:
        self._jammed = True
        with suppress(OSError):
            self.raw.shutdown(socket.SHUT_WR)

    def _want_to_write(self) -> None:
        self._burst.end()
        self._idle = False
        if self.is_open:
            self._watch(READABLE | WRITABLE)

    def _watch(self, mask: int) -> None:
        if mask != self._watching:
            self._poller.hunch.forget()
            self._watching = mask
            self._poller.watch(self.raw, mask, self._on_ready)
