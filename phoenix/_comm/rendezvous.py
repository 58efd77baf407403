"""The rendezvous protocol, by which a large message goes straight into the receiver's buffer.

The sender sends an *offer* (elsewhere called "request to send"), which is matched as any message
is. The receiver posts its buffer with the transport and sends an *answer* ("clear to send"). The
sender then writes the bytes, in one of the ways of blocking/transfers.py. The rules are:

- An offer is answered once, and its send is done when the bytes wanted have been written.
- The offer of a synchronous send is answered only when a receive has matched it.
- A rank that is blocked *pulls* the other offers: it fetches their bytes into temporary buffers
  before any receive has matched them. So ranks that all send before they receive do not deadlock,
  yet a rank that computes is never flooded.

The bytes stay with the sender until the answer comes, so this suits only ranks that do not move.
The async driver therefore sends every message eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeAlias

import numpy as np

from phoenix._codec.buffer_pool import allocate
from phoenix._comm.endpoint import Context
from phoenix._comm.matching import Pattern, Receive
from phoenix._comm.request import BaseRequest
from phoenix._comm.spill_store import SpillStore
from phoenix._transport.interface import PendingSend


class RendezvousSender(Protocol):
    """The three sends that a driver provides for a rendezvous. Destinations are world ranks."""

    def send_offer(
        self, context: Any, dest: int, tag: int, number: int, size: int, is_synchronous: bool
    ) -> None: ...

    def send_answer(
        self, dest: int, number: int, buffer: memoryview, on_filled: Callable[[], None], helps: bool
    ) -> None:
        """Post `buffer`, and ask `dest` to fill it with the bytes of its offer `number`.

        `helps` says that this rank waits for nothing else, and so may be asked to do some copying.
        """

    def write(self, dest: int, key: int, data: memoryview) -> PendingSend | None:
        """Write `data` into the buffer that `dest` has posted under `key`."""


class ScatteredBuffer(Protocol):
    """A receive buffer that may have gaps, such as one that an MPI datatype describes."""

    @property
    def view(self) -> memoryview | None:
        """The buffer's bytes, or None if it has gaps."""

    def write(self, data: Any) -> None: ...


ReceiveBuffer: TypeAlias = memoryview | ScatteredBuffer


class BufferSend(BaseRequest):
    """A send that still needs the caller's buffer. It cannot be cancelled."""

    def __init__(
        self, context: Context[Any, Any], dest: int, tag: int, data: memoryview | None
    ) -> None:
        self.context, self.dest, self.tag = context, dest, tag
        self.data = data  # None once the transport has the bytes
        self._pending: PendingSend | None = None

    def hand_over(self, pending: PendingSend | None) -> None:
        """Note that the bytes have been passed to the transport.

        The send is done when the transport has written `pending`, or at once if that is None.
        """
        self.data, self._pending = None, pending
        if pending is not None:
            pending.awaited = True

    def is_done(self) -> bool:
        return self.data is None and (self._pending is None or self._pending.written)

    def why(self) -> str:
        return f"for rank {self.dest} to receive tag {self.tag}{self.context.where}"


class BufferReceive(Receive):
    """A posted receive for a message of bytes, which may come eagerly or by rendezvous.

    At most `room` bytes go into `buffer`. Without a buffer, the whole message becomes `value`.
    `size` is what was sent, so the message was truncated if `size` exceeds `room`.

    The matcher holds such a message as one of these values, all of which can be spilled to disk:

    - `bytes`, or an array of bytes, is the whole message.
    - An `int` is the number of an offer, whose bytes are still with the sender.
    - A `tuple` holds the separate buffers of a message that was sent in parts.
    """

    # The C extension makes receives too, and sets slots sooner than other attributes.
    __slots__ = ("buffer", "context", "done", "room", "size", "source", "tag")

    is_cancelled = False
    is_blocking = False  # the program does nothing else until this receive is done

    def __init__(
        self,
        context: Context[Any, Any],
        source: Pattern,
        tag: Pattern,
        buffer: ReceiveBuffer | None,
        room: int,
    ) -> None:
        self.context = context
        self.source = source
        self.tag = tag
        self.buffer = buffer
        self.room = room
        self.size = 0
        self.done = False

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Load a snapshot's fields. Pickle itself would put them in `__dict__`, and miss slots."""
        for name, value in fields.items():
            setattr(self, name, value)

    def match(self, source: int, tag: int, value: Any) -> None:
        self.source = source
        self.tag = tag
        if type(value) is int:
            self.context.driver.rendezvous.accept(source, value, self)
        elif type(value) is tuple:
            self.fill_from_parts(value)
        else:
            self.size = size = len(value)
            buffer = self.buffer
            if type(buffer) is memoryview and size <= self.room:  # the usual case, without a call
                buffer[:size] = value
                self.done = True
            else:
                self.fill(value)

    def fill_from_parts(self, parts: tuple[Any, ...]) -> None:
        """Complete the receive from a message of several buffers, which a subclass must join."""
        raise NotImplementedError

    def fill(self, data: Any) -> None:
        """Complete the receive with a message that is in this process's memory."""
        buffer = self.buffer
        if buffer is None:
            self.value = data
        elif isinstance(buffer, memoryview):
            buffer[: len(data)] = data[: self.room]
        else:
            buffer.write(memoryview(data)[: self.room])
        self.done = True

    def expect(self, size: int) -> None:
        """Note the size in bytes of the matched message, which its sender has yet to write."""
        self.size = size

    def complete(self) -> None:
        """Note that the transport has put the bytes straight into the buffer."""
        self.done = True

    def why(self) -> str:
        text: str = self.context.matcher.describe_wait(self.source, self.tag, self.context.where)
        return text

    def cancel(self) -> None:
        if self.context.matcher.withdraw(self):
            self.done = self.is_cancelled = True


@dataclass(slots=True)
class _IncomingOffer:
    source: int
    number: int
    size: int
    is_pulled: bool = False
    receive: BufferReceive | None = None  # set if a receive matches while the pull is under way
    handle: Any = None  # the spill store's handle on the bytes, once they have been pulled


class Rendezvous:
    """One rank's side of the handshake for large messages, both as a sender and as a receiver.

    The sender *offers* a message, and writes its bytes once the receiver has *answered* with a
    buffer.
    """

    def __init__(self, sender: RendezvousSender, spill_store: SpillStore) -> None:
        self.unanswered: dict[int, BufferSend] = {}  # this rank's offers, by number
        self._sender = sender
        self._spill_store = spill_store
        self._numbers = count()
        # Other ranks' offers that no receive has matched, by source and number.
        self._unmatched: dict[tuple[int, int], _IncomingOffer] = {}
        self._pullable: dict[tuple[int, int], _IncomingOffer] = {}

    # The sender's side.

    def offer(
        self, context: Context[Any, Any], dest: int, tag: int, data: memoryview, synchronous: bool
    ) -> BufferSend:
        number = next(self._numbers)
        send = self.unanswered[number] = BufferSend(context, dest, tag, data)
        self._sender.send_offer(context, dest, tag, number, len(data), synchronous)
        return send

    def offered_data(self, number: int) -> memoryview:
        data = self.unanswered[number].data
        assert data is not None
        return data

    def on_answer(self, source: int, number: int, key: int, size: int) -> None:
        data = self.offered_data(number)[:size]
        self.unanswered.pop(number).hand_over(self._sender.write(source, key, data))

    # The receiver's side.

    def on_offer(self, source: int, number: int, size: int, is_synchronous: bool) -> None:
        """Record that `source` has a message ready, and waits to be asked for its bytes.

        The driver then gives the matcher the offer's number, in place of the message.
        """
        offer = self._unmatched[source, number] = _IncomingOffer(source, number, size)
        if not is_synchronous:
            self._pullable[source, number] = offer

    def size_of(self, source: int, number: int) -> int:
        """Return the size in bytes of an offered message that no receive has matched yet."""
        return self._unmatched[source, number].size

    def accept(self, source: int, number: int, receive: BufferReceive) -> None:
        """Get the bytes of an offer into the receive that has matched it."""
        offer = self._unmatched.pop((source, number))
        self._pullable.pop((source, number), None)
        receive.expect(offer.size)
        if offer.handle is not None:
            receive.fill(self._spill_store.take(offer.handle))
        elif offer.is_pulled:
            offer.receive = receive
        else:
            size, buffer = min(offer.size, receive.room), receive.buffer
            view = buffer if buffer is None or isinstance(buffer, memoryview) else buffer.view
            if view is None:
                view = allocate(size)
                on_filled: Callable[[], None] = partial(receive.fill, view)
            else:
                view, on_filled = view[:size], receive.complete
            self._sender.send_answer(source, number, view, on_filled, receive.is_blocking)

    @property
    def has_pullable(self) -> bool:
        return bool(self._pullable)

    def pull_offers(self, *, at_any_cost: bool = False) -> None:
        """Fetch offered messages that no receive has matched, so that their senders can go on.

        Each goes into a temporary buffer, for as long as the spill store has memory left. With
        `at_any_cost`, one message is fetched even if no memory is left, and its bytes go to disk.
        """
        spill_store = self._spill_store
        while self._pullable and (at_any_cost or spill_store.room_bytes > 0):
            at_any_cost = False
            offer = self._pullable.pop(next(iter(self._pullable)))
            offer.is_pulled = True
            spill_store.room_bytes -= offer.size
            view = allocate(offer.size)
            on_filled = partial(self._on_pulled, offer, view)
            self._sender.send_answer(offer.source, offer.number, view, on_filled, False)

    # Saving, while no frame is in flight.

    def snapshot(self) -> tuple[Any, ...]:
        """Return this rank's unanswered offers, and those of others that nothing has matched."""
        peek = self._spill_store.peek
        incoming = [
            (
                *key,
                each.size,
                key in self._pullable,
                None if each.handle is None else peek(each.handle),
            )
            for key, each in self._unmatched.items()
        ]
        return dict(self.unanswered), next(self._numbers), incoming

    def restore(self, saved: tuple[Any, ...]) -> None:
        """Replace all offers with the result of `snapshot`."""
        for offer in self._unmatched.values():
            if offer.handle is not None:
                self._spill_store.take(offer.handle)
        self.unanswered, number, incoming = saved
        self._numbers, self._unmatched, self._pullable = count(number), {}, {}
        for source, number, size, is_pullable, data in incoming:
            self.on_offer(source, number, size, not is_pullable)
            if data is not None:
                self._unmatched[source, number].handle = self._spill_store.keep(data)

    def _on_pulled(self, offer: _IncomingOffer, view: memoryview) -> None:
        self._spill_store.room_bytes += offer.size
        if offer.receive is not None:
            offer.receive.fill(view)
        else:
            offer.handle = self._spill_store.keep(np.frombuffer(view, np.uint8))
