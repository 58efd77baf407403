"""One rank's end of one communicator: its mailbox, its ledger of collectives, and its listener."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._comm.collectives import model
from phoenix._transport.frame import DirectFrame
from phoenix._transport.framing import SHORT_BODY_BYTES
from phoenix._transport.interface import PendingSend
from phoenix.mpi._data.pickling import Packed
from phoenix.mpi._engine.activity import DONE, Activity
from phoenix.mpi._engine.header import (
    ACTIVE,
    COLLECTIVE,
    EAGER,
    NOTICE,
    OBJECT,
    OFFER,
)
from phoenix.mpi._engine.inbox import Inbox
from phoenix.mpi._engine.rendezvous import Send
from phoenix.mpi._engine.runner import Roll
from phoenix.mpi._objects.errors import MPIError

if TYPE_CHECKING:
    from phoenix.mpi._engine.engine import Engine

WORLD = "world"

_MEMBERS_IN_REPORT = 16


def open_context(engine: Engine, name: str, members: Sequence[int]) -> Context:
    """Members derive a new communicator's name from its parent's, so they need not confer."""
    number = int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little")
    with engine.lock:
        context = engine.context(number)
        context.bind(name, tuple(members))
    return context


class Context:
    """Until it is bound, it only keeps what arrives."""

    def __init__(self, engine: Engine, number: int) -> None:
        self.engine, self.number = engine, number
        self.inbox = Inbox(engine.spill_store)
        self.roll = Roll(engine.spill_store)
        self.members: tuple[int, ...] = ()
        self.on_error: Callable[[MPIError], None] | None = None  # for errors of its requests
        self._listener: Callable[[int, Any], None] | None = None
        self._unheard: list[tuple[int, Any]] = []

    def bind(self, name: str, members: tuple[int, ...]) -> None:
        self.name, self.members = name, members
        self.ranks = {member: rank for rank, member in enumerate(members)}
        self.rank = self.roll.ledger.rank = self.ranks[self.engine.rank]
        self.size = len(members)
        self.network = model.network(self.size, self.engine.cost_parameters)

    def free(self) -> None:
        """Operations under way still complete, and persistent ones can still be started."""
        with self.engine.lock:
            if not (self.inbox.watchers or self.inbox.count_unmatched() or self.roll.stray):
                self.engine.freed[self.number] = self
                self.engine.contexts.pop(self.number, None)

    @cached_property
    def where(self) -> str:
        """For a report, whose ranks are otherwise those of the world."""
        if self.name == WORLD:
            return ""
        shown = ", ".join(map(str, self.members[:_MEMBERS_IN_REPORT]))
        more = ", ..." if self.size > _MEMBERS_IN_REPORT else ""
        return f", on the communicator of world ranks [{shown}{more}]"

    # Point to point. `dest` is a world rank.

    def send(self, data: Any, dest: int, tag: int, at_once: bool) -> Activity:
        """`at_once`: however large it is, copy it rather than wait for the receiver."""
        engine = self.engine
        with engine.entered():
            if len(data) <= SHORT_BODY_BYTES:
                body = data if type(data) is bytes else data.tobytes()
                engine.post(dest, DirectFrame(EAGER, self.number, tag, body))
            elif len(data) > _limits.EAGER_BYTES and not at_once:
                return engine.rendezvous.offer(self, dest, tag, memoryview(data), False)
            elif pending := engine.post(
                dest, DirectFrame(EAGER, self.number, tag, b"", [memoryview(data)])
            ):
                pending.detach()
        return DONE

    def send_synchronously(self, data: bytes | memoryview, dest: int, tag: int) -> Activity:
        with self.engine.entered():
            return self.engine.rendezvous.offer(self, dest, tag, memoryview(data), True)

    def send_object(self, packed: Packed, dest: int, tag: int, at_once: bool) -> Activity:
        """No buffer is ever posted for an object, so it has nothing to wait for but the link."""
        if isinstance(packed, bytes):
            if len(packed) <= _limits.EAGER_BYTES:
                return self.send(packed, dest, tag, True)
            purpose, buffers = EAGER, [memoryview(packed)]
        else:
            purpose, buffers = OBJECT, [memoryview(part) for part in packed]
        with self.engine.entered():
            frame = DirectFrame(purpose, self.number, tag, b"", buffers)
            pending = self.engine.post(dest, frame)
            if pending is None:
                return DONE
            if at_once:
                pending.detach()
                return DONE
            send = Send(self, dest, tag, None)
            send.went(pending)
            return send

    # Active messages, whose ranks are this communicator's.

    def listen(self, listener: Callable[[int, Any], None]) -> None:
        """`listener(source, message)` runs with the lock, on any thread, and must not block."""
        with self.engine.lock:
            self._listener = listener
            unheard, self._unheard = self._unheard, []
            for source, message in unheard:
                listener(self.ranks[source], message)

    def post(
        self, dest: int, message: Any, borrow: bool = False, purpose: int = ACTIVE
    ) -> PendingSend | None:
        """Never blocks. With `borrow`, a parcel still reads the message's large arrays."""
        body, buffers = codec.encode(message)
        with self.engine.lock:
            frame = DirectFrame(purpose, self.number, 0, body, buffers)
            pending = self.engine.post(self.members[dest], frame)
            if pending is None or not buffers:
                return None
            if borrow:
                return pending
            pending.detach()
            return None

    def take(
        self, source: int, purpose: int, tag: int, body: bytes, buffers: Sequence[memoryview]
    ) -> None:
        """Act on a frame from a world rank."""
        if purpose == COLLECTIVE:
            self.roll.deliver(self, codec.decode(body, buffers))
        elif purpose == EAGER:
            self.inbox.arrive(source, tag, np.frombuffer(buffers[0], np.uint8) if buffers else body)
        elif purpose == OBJECT:
            arrays = (np.frombuffer(buffer, np.uint8) for buffer in buffers[1:])
            self.inbox.arrive(source, tag, (bytes(buffers[0]), *arrays))
        elif purpose == OFFER:
            self.inbox.arrive(source, tag, self.engine.rendezvous.on_offer(source, body))
        elif purpose == NOTICE:
            self.roll.on_notice(self, codec.decode(body, buffers))
        elif self._listener is not None:
            self._listener(self.ranks[source], codec.decode(body, buffers))
        else:
            self._unheard.append((source, codec.decode(body, buffers)))
