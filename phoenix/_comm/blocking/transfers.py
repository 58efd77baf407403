"""Moves large buffers into memory that their receivers have posted, for rendezvous and collectives.

A rendezvous ends with the sender's *write* frame. That carries the bytes, unless single copies
have put them all in place already, and then it is empty. So a receiver never takes half a message,
even if the sender dies or the kernel refuses a copy.

Within a host, the sender of a rendezvous writes straight into the receiver's memory. A receiver
that has nothing else to do, because it is in a blocking receive, *helps* by reading one half:

    sender                                     receiver
    offer                                  ->
                                           <-  answer, with its buffer's location
    copy request, with its data's location ->
    writes one half                            reads the other half
                                           <-  copy reply
    write                                  ->

Each of those frames is sent by the handler of the one before. So no transfer is half done while no
frame is in flight, which is when a resumable job takes its snapshots.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Final

from phoenix._comm.blocking.purposes import ANSWER, COPY_REPLY, COPY_REQUEST, OFFER, WRITE
from phoenix._comm.blocking.single_copy import SingleCopy
from phoenix._comm.rendezvous import Rendezvous
from phoenix._comm.spill_store import SpillStore
from phoenix._transport.frame import BULK, DATA, DirectFrame, Lane
from phoenix._transport.interface import PendingSend, Transport

_OFFER_BODY: Final = struct.Struct("<QQ?")  # the offer's number, its size, whether synchronous
# The offer's number, the key of the receiver's buffer, the bytes wanted, and whether the receiver
# helps (in a copy reply, whether it has). In an answer and a copy request, a location may follow.
_TRANSFER: Final = struct.Struct("<QQQ?")


class Transfers:
    """One rank's posted buffers, and its writes to those of others. It is a `RendezvousSender`.

    Ranks are world ranks. Callers hold the driver's lock.
    """

    def __init__(
        self,
        rank: int,
        peers: Sequence[int | None],
        transport: Transport,
        send_frame: Callable[[int, DirectFrame, Lane], PendingSend | None],
        spill_store: SpillStore,
        single_copy: SingleCopy,
    ) -> None:
        self.rendezvous = Rendezvous(self, spill_store)
        self.single_copy = single_copy
        self._rank, self._peers = rank, peers
        self._transport, self._send_frame = transport, send_frame
        # By key: each posted buffer, and what to call when it has been filled.
        self._posted: dict[int, tuple[memoryview, Callable[[], None] | None]] = {}
        self._half_written: set[int] = set()  # the numbers of offers that await a copy reply

    # Posting and writing.

    def post(self, buffer: memoryview, on_filled: Callable[[], None] | None = None) -> int:
        """Let one other rank `write` into `buffer`, and return the key that it will need."""
        key = self._transport.post_buffer(buffer)
        self._posted[key] = buffer, on_filled
        return key

    def locate(self, other: int, buffer: memoryview) -> bytes:
        """Return the buffer's location for the rank `other`, or nothing if that cannot use one."""
        peer = self._peers[other]
        is_near = peer is not None and self._transport.shares_memory_with(peer)
        return self.single_copy.locate(buffer) if is_near else b""

    def is_filled(self, key: int) -> bool:
        return key not in self._posted

    def withdraw(self, key: int) -> None:
        """Take an unfilled buffer back. It must be the only posted view of its object."""
        posted = self._posted.pop(key, None)
        if posted is not None and not self._transport.withdraw_buffer(key):
            self._transport.stop_filling(posted[0])

    def withdraw_all(self) -> None:
        while self._posted:
            self._transport.withdraw_buffer(self._posted.popitem()[0])

    def write(self, dest: int, key: int, data: memoryview) -> PendingSend | None:
        """Write into the buffer that `dest` posted under `key`. Small messages may overtake it."""
        frame = DirectFrame(WRITE, 0, 0, b"", [data] if data else (), key)
        return self._send_frame(dest, frame, BULK)

    def fill_by_reading(self, source: int, key: int, location: bytes) -> bool:
        """Try to fill a posted buffer from one that `source` has located, in place of its write."""
        buffer = self._posted[key][0]
        if has_read := self.single_copy.read(location, 0, buffer):
            self.withdraw(key)
            self.count_copied(source, received_bytes=len(buffer))
        return has_read

    def on_write(self, source: int, frame: DirectFrame) -> bool:
        """Note that a posted buffer is full. Returns False if it had no `on_filled` to call."""
        if frame.key not in self._posted:  # its collective has failed
            return False
        buffer, on_filled = self._posted.pop(frame.key)
        is_unclaimed = self._transport.withdraw_buffer(frame.key)
        if not frame.buffers:
            self.count_copied(source, received_bytes=len(buffer))
        elif is_unclaimed:  # the transport put the bytes elsewhere
            buffer[: len(frame.buffers[0])] = frame.buffers[0]
        if on_filled is not None:
            on_filled()
        return on_filled is not None

    def count_copied(self, other: int, *, sent_bytes: int = 0, received_bytes: int = 0) -> None:
        if (peer := self._peers[other]) is not None:
            self._transport.note_copied(peer, sent_bytes, received_bytes)

    # The steps of a rendezvous, in order.

    def send_offer(
        self, context: Any, dest: int, tag: int, number: int, size: int, is_synchronous: bool
    ) -> None:
        body = _OFFER_BODY.pack(number, size, is_synchronous)
        self._send_frame(dest, DirectFrame(OFFER, context.id, tag, body), DATA)

    def on_offer(self, source: int, body: bytes) -> int:
        """Record an offer, and return its number, which the matcher holds in place of the bytes."""
        number, size, is_synchronous = _OFFER_BODY.unpack(body)
        self.rendezvous.on_offer(source, number, size, is_synchronous)
        return int(number)

    def send_answer(
        self, dest: int, number: int, buffer: memoryview, on_filled: Callable[[], None], helps: bool
    ) -> None:
        transfer = _TRANSFER.pack(number, self.post(buffer, on_filled), len(buffer), helps)
        self._send(dest, ANSWER, transfer + self.locate(dest, buffer))

    def on_answer(self, source: int, body: bytes) -> None:
        number, key, size, helps = _TRANSFER.unpack_from(body)
        data, theirs = self.rendezvous.offered_data(number)[:size], body[_TRANSFER.size :]
        if helps and theirs and (mine := self.locate(source, data)):
            self._send(source, COPY_REQUEST, body[: _TRANSFER.size] + mine)
            half = self._own_half(source, size)
            if self.single_copy.write(theirs, half.start, data[half]):
                self._half_written.add(number)
            return
        is_copied = False
        try:
            is_copied = bool(theirs) and self.single_copy.write(theirs, 0, data)
        finally:  # a signal handler may raise as a long copy returns
            self._finish(source, number, key, size, is_copied)

    def on_copy_request(self, source: int, body: bytes) -> None:
        number, key, size, _ = _TRANSFER.unpack_from(body)
        buffer, half = self._posted[key][0], self._own_half(source, size)
        has_read = False
        try:
            has_read = self.single_copy.read(body[_TRANSFER.size :], half.start, buffer[half])
        finally:
            self._send(source, COPY_REPLY, _TRANSFER.pack(number, key, size, has_read))

    def on_copy_reply(self, source: int, body: bytes) -> None:
        number, key, size, has_read = _TRANSFER.unpack(body)
        is_copied = has_read and number in self._half_written
        self._half_written.discard(number)
        self._finish(source, number, key, size, is_copied)

    def _finish(self, dest: int, number: int, key: int, size: int, is_copied: bool) -> None:
        """Send a rendezvous's write frame, which is empty if the bytes have all been copied."""
        if is_copied:
            self.count_copied(dest, sent_bytes=size)
        self.rendezvous.on_answer(dest, number, key, 0 if is_copied else size)

    def _own_half(self, other: int, size: int) -> slice:
        """The lower rank always copies the first half, whichever rank sends.

        So when a buffer goes back and forth, each half stays in the cache of one core.
        """
        return slice(0, size // 2) if self._rank < other else slice(size // 2, size)

    def _send(self, dest: int, purpose: int, body: bytes) -> None:
        self._send_frame(dest, DirectFrame(purpose, 0, 0, body), DATA)
