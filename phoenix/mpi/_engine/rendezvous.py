"""Large and synchronous sends: offer, answer, and then the bytes, straight into the receive.

- An offer is answered once, and its send is done when the bytes wanted have been written.
- A synchronous offer is answered only for a matching receive.
- A rank that is blocked *pulls* the other offers: it answers with memory of its own. So ranks that
  all send before they receive go on, while a rank that computes is never flooded.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from phoenix._codec.memory import allocate
from phoenix._transport.frame import DirectFrame
from phoenix._transport.interface import PendingSend
from phoenix.mpi._engine.activity import Activity
from phoenix.mpi._engine.header import ANSWER, ANSWER_BODY, OFFER, OFFER_BODY

if TYPE_CHECKING:
    from phoenix.mpi._engine.context import Context
    from phoenix.mpi._engine.engine import Engine
    from phoenix.mpi._engine.inbox import Receive


class Send(Activity):
    """It cannot be cancelled, and so completes as usual."""

    def __init__(self, context: Context, dest: int, tag: int, data: memoryview | None) -> None:
        self.data = data  # None once it is with the network
        self.context, self._dest, self._tag = context, dest, tag
        self._pending_send: PendingSend | None = None

    def went(self, pending: PendingSend | None) -> None:
        self.data, self._pending_send = None, pending
        if pending is not None:
            pending.awaited = True

    def is_done(self) -> bool:
        return self.data is None and (self._pending_send is None or self._pending_send.written)

    def why(self) -> str:
        return f"for rank {self._dest} to receive tag {self._tag}{self.context.where}"


@dataclass(slots=True)
class _Offer:
    source: int
    number: int
    size: int
    receive: Receive | None = None  # matched while it was being pulled
    is_pulled: bool = False
    ticket: Any = None  # the depot's, for the bytes that were pulled


class Rendezvous:
    """Every method needs the lock."""

    def __init__(self, engine: Engine) -> None:
        self.sends: dict[int, Send] = {}  # unanswered
        self._engine = engine
        self._numbers = count()
        self._offers: dict[tuple[int, int], _Offer] = {}  # unmatched
        self._pullable: dict[tuple[int, int], _Offer] = {}

    @property
    def has_pullable(self) -> bool:
        return bool(self._pullable)

    def offer(
        self, context: Context, dest: int, tag: int, data: memoryview, is_synchronous: bool
    ) -> Send:
        number = next(self._numbers)
        send = self.sends[number] = Send(context, dest, tag, data)
        body = OFFER_BODY.pack(number, len(data), is_synchronous)
        self._engine.post(dest, DirectFrame(OFFER, context.number, tag, body))
        return send

    def on_offer(self, source: int, body: bytes) -> tuple[int, int]:
        """Gives what waits in the inbox for it."""
        number, size, is_synchronous = OFFER_BODY.unpack(body)
        offer = self._offers[source, number] = _Offer(source, number, size)
        if not is_synchronous:
            self._pullable[source, number] = offer
        return number, size

    def on_answer(self, source: int, body: bytes) -> None:
        number, key, size = ANSWER_BODY.unpack(body)
        send = self.sends.pop(number)
        assert send.data is not None
        send.went(self._engine.land(source, key, send.data[:size]))

    def accept(self, source: int, number: int, receive: Receive) -> None:
        offer = self._offers.pop((source, number))
        self._pullable.pop((source, number), None)
        if offer.ticket is not None:
            receive.fill(self._engine.spill_store.take(offer.ticket))
        elif offer.is_pulled:
            offer.receive = receive
        else:
            size, sink = min(offer.size, receive.room), receive.sink
            view = sink if sink is None or isinstance(sink, memoryview) else sink.view
            if view is None:
                view = allocate(size)
                self._answer(offer, view, partial(receive.fill, view))
            else:
                finish = partial(setattr, receive, "done", True)
                self._answer(offer, view[:size], finish)

    def pull_offers(self, *, at_any_cost: bool = False) -> None:
        """While the depot has room in memory; `at_any_cost`, one more, which goes to disk."""
        spill_store = self._engine.spill_store
        while self._pullable and (at_any_cost or spill_store.room_bytes > 0):
            at_any_cost = False
            offer = self._pullable.pop(next(iter(self._pullable)))
            offer.is_pulled = True
            spill_store.room_bytes -= offer.size
            view = allocate(offer.size)
            self._answer(offer, view, partial(self._on_pulled, offer, view))

    def _on_pulled(self, offer: _Offer, view: memoryview) -> None:
        spill_store = self._engine.spill_store
        spill_store.room_bytes += offer.size
        if offer.receive is not None:
            offer.receive.fill(view)
        else:
            offer.ticket = spill_store.keep(np.frombuffer(view, np.uint8))

    def _answer(self, offer: _Offer, view: memoryview, then: Callable[[], None]) -> None:
        body = ANSWER_BODY.pack(offer.number, self._engine.expose(view, then), len(view))
        self._engine.post(offer.source, DirectFrame(ANSWER, 0, 0, body))
