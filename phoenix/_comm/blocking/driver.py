"""Turns one rank's operations into frames for the transport, and arriving frames into core events.

Each message is a `DirectFrame`, which goes straight to the peer of its rank. The matcher sees world
ranks as sources, because a message may come before this rank knows its communicator's members.
"""

from __future__ import annotations

import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from time import monotonic
from typing import Any, Final, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.blocking.failures import CollectiveFailures, FailureNotice
from phoenix._comm.blocking.progress import TICK_S, ProgressEngine
from phoenix._comm.collectives import cost_model
from phoenix._comm.collectives.channel import new_envelope
from phoenix._comm.endpoint import Context, Endpoint
from phoenix._comm.rendezvous import BufferSend, Rendezvous
from phoenix._comm.request import DONE, BaseRequest, RunQueue
from phoenix._comm.spill_store import SpillStore
from phoenix._locks import needs_lock
from phoenix._runtime.busy_meter import Meter
from phoenix._runtime.observer import MessageRecorder
from phoenix._transport.frame import BULK, DATA, DirectFrame, Lane, detached
from phoenix._transport.framing import SHORT_BODY_BYTES
from phoenix._transport.interface import PendingSend, Transport

BlockingContext: TypeAlias = Context["BlockingDriver", int]

WORLD: Final = "world"  # the name of the world communicator

# The purposes of a `DirectFrame`.
EAGER: Final = 0  # A whole message, which is the body or else the one buffer.
PARTS: Final = 1  # A whole message in several buffers, such as a pickle and its large arrays.
OFFER: Final = 2  # A rendezvous offer. The body is `_OFFER_BODY`.
ANSWER: Final = 3  # The answer to an offer. The body is `_ANSWER_BODY`.
WRITE: Final = 4  # The one buffer belongs in the memory that was posted under the frame's key.
COLLECTIVE: Final = 5  # An encoded `Envelope` of a collective.
NOTICE: Final = 6  # An encoded `FailureNotice` about a collective that has gone wrong.
ACTIVE: Final = 7  # An encoded value for the context's handler of active messages.

_OFFER_BODY: Final = struct.Struct("<QQ?")  # the offer's number, its size, whether synchronous
_ANSWER_BODY: Final = struct.Struct("<QQQ")  # the offer's number, the key, the bytes wanted


@dataclass(frozen=True)
class JobBinding:
    """Ties a driver to the runtime of its peer. The defaults suit a rank that has no launcher."""

    cost_parameters: str = ""  # for the collectives' cost model, and equal on every rank
    # Frames by peer. The runtime compares these counts to detect a deadlock of the whole job.
    sent: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    received: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    meter: Meter = field(default_factory=Meter)
    message_recorder: MessageRecorder | None = None
    has_a_core: bool = False  # the rank has a processor to itself, so polling harms nobody
    on_change: Callable[[], None] | None = None  # see `ProgressEngine`


class BlockingDriver:
    """Carries the messages of the one rank in this process."""

    def __init__(
        self,
        transport: Transport,
        lock: threading.RLock,
        poll: Callable[[bool], bool],
        members: Sequence[tuple[int, str]],
        me: int,
        api: ApiBinding,
        job: JobBinding,
    ) -> None:
        """`members` has the peer and the host of each rank, and `me` is this process's peer.

        `poll` must read from the transport, and call `on_frame` and `on_written` for what it finds.
        """
        peers = [peer for peer, _ in members]
        self.rank, self.size = peers.index(me), len(peers)
        self.hosts = [host for _, host in members]
        self.lock = self._lock = lock
        self.endpoint: Endpoint[BlockingDriver, int] = Endpoint(self, self.rank, SpillStore())
        self.run_queue = RunQueue()
        self.rendezvous = Rendezvous(self, self.endpoint.spill_store)
        self.failures = CollectiveFailures(api, self._send_notice)
        self.engine = ProgressEngine(
            self.rank,
            self.size,
            lock,
            poll,
            rendezvous=self.rendezvous,
            api=api,
            meter=job.meter,
            has_a_core=job.has_a_core,
            tick=self.tick,
            on_change=job.on_change,
        )
        self._transport = transport
        self._cost_parameters = job.cost_parameters
        self._sent, self._received, self._message_recorder = (
            job.sent,
            job.received,
            job.message_recorder,
        )
        self._peers = [None if peer == me else peer for peer in peers]  # by world rank
        self._ranks = {peer: rank for rank, peer in enumerate(peers)}
        # By key: each posted buffer, and what to call when it has been filled.
        self._posted: dict[int, tuple[memoryview, Callable[[], None] | None]] = {}
        self._idle_since = (0, 0.0)  # the count of frames received, and when it was first seen

    # Communicators.

    def open(self, name: str, members: Sequence[int]) -> BlockingContext:
        """Set up and return this rank's state for a new communicator of the world ranks `members`.

        The communicator's id is a hash of `name`. Members derive the name from the parent's id and
        from the call that made the communicator, so they agree on the id without any message.
        """
        id = int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little")
        members = tuple(members)
        network = cost_model.network(len(members), self._cost_parameters)
        with self.lock:
            context = self.endpoint.context(id)
            context.bind(members, members.index(self.rank), network, name == WORLD)
        return context

    def free(self, context: BlockingContext) -> None:
        with self.lock:
            if context.id not in self.failures.unraised:  # Finalize must still find that error
                self.endpoint.free(context)

    # Point-to-point sends, for the program's threads. `dest` is a world rank.

    def send(
        self, context: BlockingContext, data: Any, dest: int, tag: int, buffered: bool
    ) -> BaseRequest:
        """Send bytes: eagerly if they are few or `buffered` is set, and otherwise by rendezvous."""
        with self.engine.entered():
            if len(data) <= SHORT_BODY_BYTES:
                body = data if type(data) is bytes else data.tobytes()
                self.send_frame(dest, DirectFrame(EAGER, context.id, tag, body))
            elif len(data) > _limits.EAGER_BYTES and not buffered:
                return self.rendezvous.offer(context, dest, tag, memoryview(data), False)
            elif pending := self.send_frame(
                dest, DirectFrame(EAGER, context.id, tag, b"", [memoryview(data)])
            ):
                pending.detach()
        return DONE

    def send_synchronously(
        self, context: BlockingContext, data: bytes | memoryview, dest: int, tag: int
    ) -> BaseRequest:
        """Send bytes by rendezvous, so that the send is not done before a receive has matched."""
        with self.engine.entered():
            return self.rendezvous.offer(context, dest, tag, memoryview(data), True)

    def send_eagerly(
        self, context: BlockingContext, data: Any, dest: int, tag: int, buffered: bool
    ) -> BaseRequest:
        """Send bytes, or a tuple of buffers, without a rendezvous however large they are.

        This is for objects, for which the receiver never posts a buffer. With `buffered`, whatever
        the transport cannot write at once is copied. Otherwise the request waits for the transport.
        """
        if isinstance(data, bytes):
            if len(data) <= _limits.EAGER_BYTES:
                return self.send(context, data, dest, tag, True)
            purpose, buffers = EAGER, [memoryview(data)]
        else:
            purpose, buffers = PARTS, [memoryview(part) for part in data]
        with self.engine.entered():
            pending = self.send_frame(dest, DirectFrame(purpose, context.id, tag, b"", buffers))
            if pending is None:
                return DONE
            if buffered:
                pending.detach()
                return DONE
            send = BufferSend(context, dest, tag, None)
            send.hand_over(pending)
            return send

    # Active messages. Ranks are those of the communicator.

    def listen(self, context: BlockingContext, handler: Callable[[int, Any], None]) -> None:
        """Call `handler(source, message)` for each `send_active` message on this communicator.

        The handler runs on any thread, with the lock held, and must not block.
        """
        with self.lock:
            context.set_active_handler(handler)

    def send_active(self, context: BlockingContext, dest: int, message: Any) -> None:
        """Send a value to the handler that rank `dest` gave to `listen`.

        This never blocks, and the caller may change the value's arrays as soon as it returns.
        """
        body, buffers = codec.encode(message)
        with self.lock:
            frame = DirectFrame(ACTIVE, context.id, 0, body, buffers)
            pending = self.send_frame(context.members[dest], frame)
            if pending is not None and buffers:
                pending.detach()

    # Sending frames. `dest` is a world rank.

    @needs_lock
    def send_frame(self, dest: int, frame: DirectFrame, lane: Lane = DATA) -> PendingSend | None:
        """Send a frame to the world rank `dest`, without blocking.

        Returns None if the frame's buffers are no longer needed. Otherwise the transport reads them
        until the `PendingSend` that is returned has been written or detached.
        """
        peer = self._peers[dest]
        if peer is None:  # the frame is for this rank, or else the driver is closed
            self.engine.check_open()
            self.run_queue.ready.append(partial(self._dispatch, dest, detached(frame)))
            self.run_ready()
            return None
        self._sent[peer] += 1
        if self._message_recorder is not None:
            self._message_recorder.sent(peer, frame)
        return self._transport.send(peer, lane, frame)

    @needs_lock
    def post_buffer(self, buffer: memoryview, on_filled: Callable[[], None] | None = None) -> int:
        """Let one other rank `write` into `buffer`, and return the key that it will need."""
        key = self._transport.post_buffer(buffer)
        self._posted[key] = buffer, on_filled
        return key

    @needs_lock
    def is_filled(self, key: int) -> bool:
        return key not in self._posted

    @needs_lock
    def write(self, dest: int, key: int, data: memoryview) -> PendingSend | None:
        """Write into the buffer that `dest` posted under `key`. Small messages may overtake it."""
        frame = DirectFrame(WRITE, 0, 0, b"", [data] if data else (), key)
        return self.send_frame(dest, frame, BULK)

    @needs_lock
    def send_offer(
        self, context: Any, dest: int, tag: int, number: int, size: int, is_synchronous: bool
    ) -> None:
        body = _OFFER_BODY.pack(number, size, is_synchronous)
        self.send_frame(dest, DirectFrame(OFFER, context.id, tag, body))

    @needs_lock
    def send_answer(
        self, dest: int, number: int, buffer: memoryview, on_filled: Callable[[], None]
    ) -> None:
        body = _ANSWER_BODY.pack(number, self.post_buffer(buffer, on_filled), len(buffer))
        self.send_frame(dest, DirectFrame(ANSWER, 0, 0, body))

    def _send_notice(self, context: BlockingContext, rank: int, notice: FailureNotice) -> None:
        frame = DirectFrame(NOTICE, context.id, 0, *codec.encode(tuple(notice)))
        self.send_frame(context.members[rank], frame)

    # Events from the runtime.

    @needs_lock
    def on_frame(self, peer: int, frame: DirectFrame) -> None:
        self._received[peer] += 1
        if self._message_recorder is not None:
            self._message_recorder.arrived(peer, frame)
        context, ready = self.endpoint.contexts.get(frame.context), self.run_queue.ready
        # The two commonest kinds of frame skip the run queue.
        if context is not None and frame.purpose == EAGER and not frame.buffers:
            context.matcher.arrive(self._ranks[peer], frame.tag, frame.body)
        elif context is not None and frame.purpose == COLLECTIVE:
            self.failures.deliver(context, new_envelope(codec.decode(frame.body, frame.buffers)))
        else:
            ready.append(partial(self._dispatch, self._ranks[peer], frame))
        if ready:
            self.run_queue.run()
        if self.engine.sleepers:
            self.engine.notify()

    @needs_lock
    def on_written(self) -> None:
        """Resume whatever waited for a send to be written, or for a buffer to be filled."""
        for collective in list(self.failures.running.values()):
            collective.on_written()
        if self.run_queue.ready:
            self.run_queue.run()
        self.engine.notify()

    @needs_lock
    def run_ready(self) -> None:
        """Run the callbacks that are ready, and wake the threads whose waits they end."""
        if not self.run_queue.is_running:
            self.run_queue.run()
            if self.engine.sleepers:
                self.engine.notify()

    @needs_lock
    def tick(self) -> None:
        """Look for a rank that makes no progress. Call this at least every `TICK_S`.

        When no frame has come for that long, this tries what could still end the waits: stalled
        collectives look for failures, and an offer is pulled even if it must go to disk. If nothing
        is left to try and every thread is blocked, the rank is marked as stuck.
        """
        frames, now = sum(self._received.values()), monotonic()
        if frames != self._idle_since[0]:
            self._idle_since = frames, now
        if now - self._idle_since[1] < TICK_S:
            return
        self._idle_since = frames, now
        running = list(self.failures.running.values())
        has_tried_all = all([each.on_idle() for each in running])  # noqa: C419 (ask every one)
        if self.engine.sleepers:
            has_tried_all &= not self.rendezvous.has_pullable
            self.rendezvous.pull_offers(at_any_cost=True)
        self.on_written()
        if has_tried_all:
            self.engine.check_if_stuck()

    @needs_lock
    def close(self) -> None:
        self._peers = [None] * self.size
        self.engine.close()
        self.endpoint.spill_store.close()

    def _dispatch(self, source: int, frame: DirectFrame) -> None:
        """Act on a frame from the world rank `source`, according to the frame's purpose."""
        purpose, body, buffers = frame.purpose, frame.body, frame.buffers
        if purpose == ANSWER:
            self.rendezvous.on_answer(source, *_ANSWER_BODY.unpack(body))
            return
        if purpose == WRITE:
            self._on_write(frame.key, buffers)
            return
        context = self.endpoint.context(frame.context)
        if purpose == COLLECTIVE:
            self.failures.deliver(context, new_envelope(codec.decode(body, buffers)))
        elif purpose == EAGER:
            data = np.frombuffer(buffers[0], np.uint8) if buffers else body
            context.matcher.arrive(source, frame.tag, data)
        elif purpose == PARTS:
            arrays = (np.frombuffer(buffer, np.uint8) for buffer in buffers[1:])
            context.matcher.arrive(source, frame.tag, (bytes(buffers[0]), *arrays))
        elif purpose == OFFER:
            number, size, is_synchronous = _OFFER_BODY.unpack(body)
            self.rendezvous.on_offer(source, number, size, is_synchronous)
            context.matcher.arrive(source, frame.tag, number)
        elif purpose == NOTICE:
            self.failures.on_notice(context, FailureNotice(*codec.decode(body, buffers)))
        else:
            context.deliver_active(source, codec.decode(body, buffers))

    def _on_write(self, key: int, buffers: Sequence[memoryview]) -> None:
        buffer, on_filled = self._posted.pop(key)
        if self._transport.withdraw_buffer(key) and buffers:  # the transport put them elsewhere
            buffer[: len(buffers[0])] = buffers[0]
        if on_filled is not None:
            on_filled()
        else:
            self.on_written()
