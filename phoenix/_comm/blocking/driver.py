"""Turns one rank's operations into frames for the transport, and arriving frames into core events.

Each message is a `DirectFrame`, which goes straight to the peer of its rank. The matcher sees world
ranks as sources, because a message may come before this rank knows its communicator's members.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from time import monotonic
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.blocking.buffer_keys import KEY_BODY, BufferKeys
from phoenix._comm.blocking.diagnoses import explain_stray
from phoenix._comm.blocking.failures import CollectiveFailures, FailureNotice
from phoenix._comm.blocking.progress import TICK_S, ProgressEngine
from phoenix._comm.blocking.purposes import (
    ACTIVE,
    ANSWER,
    COLLECTIVE,
    COPY_REPLY,
    COPY_REQUEST,
    EAGER,
    KEY,
    NOTICE,
    OFFER,
    PARTS,
    WRITE,
)
from phoenix._comm.blocking.single_copy import SingleCopy
from phoenix._comm.blocking.transfers import Transfers
from phoenix._comm.collectives import cost_model
from phoenix._comm.collectives.channel import new_envelope
from phoenix._comm.endpoint import Context, Endpoint
from phoenix._comm.rendezvous import BufferSend
from phoenix._comm.request import DONE, BaseRequest, RunQueue
from phoenix._comm.spill_store import SpillStore
from phoenix._locks import needs_lock
from phoenix._runtime.busy_meter import Meter
from phoenix._runtime.observer import MessageRecorder
from phoenix._transport.frame import DATA, DirectFrame, Lane, detached
from phoenix._transport.framing import SHORT_BODY_BYTES
from phoenix._transport.interface import PendingSend, Transport

if TYPE_CHECKING:
    from phoenix._native._datapath import FastPath

AnyFastPath: TypeAlias = "FastPath | NoFastPath"
BlockingContext: TypeAlias = Context["BlockingDriver", int]

WORLD: Final = "world"  # the name of the world communicator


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


class NoFastPath:
    """Takes the place of the C extension's `FastPath`, and declines every call."""

    def _decline(self, *_: object) -> Any:
        return None

    send = receive = receive_bytes = exchange = _decline
    start_send = start_receive = complete = wait_all = _decline
    barrier = allreduce = allreduce_float = bcast = bcast_bytes = _decline


def _id_of(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little")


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
        self.peers = [None if peer == me else peer for peer in peers]  # by world rank
        # A trace shows the sizes of frames, so it needs the bytes to be in them.
        single_copy = SingleCopy(is_wanted=job.message_recorder is None)
        self.transfers = Transfers(
            self.rank,
            self.peers,
            transport,
            self.send_frame,
            self.endpoint.spill_store,
            single_copy,
        )
        self.rendezvous = self.transfers.rendezvous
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
        self.transport, self.job = transport, job
        self.fast_path: AnyFastPath = NoFastPath()
        # By context id, for a collective that the fast path has begun and left to Python: how many
        # messages it has sent, and the frames that it has received, as they were on the wire.
        self.unfinished: dict[int, tuple[int, list[bytes]]] = {}
        self._cost_parameters = job.cost_parameters
        self._sent, self._received, self._message_recorder = (
            job.sent,
            job.received,
            job.message_recorder,
        )
        self._ranks = {peer: rank for rank, peer in enumerate(peers)}
        # By context id and number, for the collectives in which large arrays may land in place.
        self.buffer_keys: dict[tuple[int, int], BufferKeys] = {}
        self._idle_since = (0, 0.0)  # the count of frames received, and when it was first seen

    # Communicators.

    def open(self, name: str, members: Sequence[int]) -> BlockingContext:
        """Set up and return this rank's state for a new communicator of the world ranks `members`.

        The communicator's id is a hash of `name`. Members derive the name from the parent's id and
        from the call that made the communicator, so they agree on the id without any message.
        """
        return self.bind(_id_of(name), tuple(members), name == WORLD)

    def open_inter(self, name: str, local: Sequence[int], remote: Sequence[int]) -> BlockingContext:
        """As `open`, for an intercommunicator between two groups of world ranks."""
        # The order is the one of Open MPI's Merge when both groups give the same `high`.
        both = [*local, *remote] if local[0] > remote[0] else [*remote, *local]
        return self.bind_inter(_id_of(name), tuple(remote), self.open(f"{name}/joint", both))

    def bind(self, id: int, members: tuple[int, ...], is_world: bool) -> BlockingContext:
        hosts = (self.hosts[member] for member in members)
        network = cost_model.network(len(members), self._cost_parameters, hosts)
        with self.lock:
            context = self.endpoint.context(id)
            context.bind(members, members.index(self.rank), network, is_world)
            context.collectives.explain_stray = partial(explain_stray, members, False)
        return context

    def bind_inter(
        self, id: int, remote: tuple[int, ...], joint: BlockingContext
    ) -> BlockingContext:
        is_first = joint.members[0] != remote[0]
        local = joint.members[: -len(remote)] if is_first else joint.members[len(remote) :]
        with self.lock:
            context = self.endpoint.context(id)
            context.bind(remote, local.index(self.rank), joint.network, False)
            context.joint, context.local_members = joint, local
            joint.is_joint = True
            joint.collectives.explain_stray = partial(explain_stray, joint.members, True)
        return context

    def free(self, context: BlockingContext) -> None:
        if context.joint is not None:
            self.free(context.joint)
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
        peer = self.peers[dest]
        if peer is None:  # the frame is for this rank, or else the driver is closed
            self.engine.check_open()
            self.run_queue.ready.append(partial(self._dispatch, dest, detached(frame)))
            self.run_ready()
            return None
        self._sent[peer] += 1
        if self._message_recorder is not None:
            self._message_recorder.sent(peer, frame)
        return self.transport.send(peer, lane, frame)

    @needs_lock
    def send_bytes(
        self, dest: int, purpose: int, context: int, tag: int, body: bytes, buffer: bytes
    ) -> None:
        """Send a frame that the fast path has made, and cannot write itself."""
        buffers = [memoryview(buffer)] if buffer else ()
        self.send_frame(dest, DirectFrame(purpose, context, tag, body, buffers))

    @needs_lock
    def buffer_keys_of(self, context: BlockingContext, number: int) -> BufferKeys:
        """Return the `BufferKeys` of a collective, which may not have begun on this rank yet."""
        if (context.id, number) not in self.buffer_keys:
            self.buffer_keys[context.id, number] = BufferKeys(self.transport)
        return self.buffer_keys[context.id, number]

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
        if self.buffer_keys:
            for keys in self.buffer_keys.values():
                keys.on_tick(now)
            self.run_ready()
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
    def abandon_operations(self) -> None:
        """Forget the collectives that are under way, because a snapshot replaces them."""
        self.failures.running.clear()
        while self.buffer_keys:
            self.buffer_keys.popitem()[1].withdraw()
        self.transfers.withdraw_all()

    @needs_lock
    def close(self, *, is_interrupted: bool = False) -> None:
        """Make waits and sends raise: KeyboardInterrupt if `is_interrupted`, or else an error."""
        self.peers[:] = [None] * self.size
        self.engine.close(is_interrupted)
        self.endpoint.spill_store.close()

    def _dispatch(self, source: int, frame: DirectFrame) -> None:
        """Act on a frame from the world rank `source`, according to the frame's purpose."""
        purpose, transfers = frame.purpose, self.transfers
        if purpose == ANSWER:
            transfers.on_answer(source, bytes(frame.body))
        elif purpose == COPY_REQUEST:
            transfers.on_copy_request(source, bytes(frame.body))
        elif purpose == COPY_REPLY:
            transfers.on_copy_reply(source, bytes(frame.body))
        elif purpose != WRITE:
            self._dispatch_to_context(source, frame)
        elif not transfers.on_write(source, frame):
            self.on_written()  # a collective waits for this buffer

    def _dispatch_to_context(self, source: int, frame: DirectFrame) -> None:
        purpose, body, buffers = frame.purpose, frame.body, frame.buffers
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
            context.matcher.arrive(source, frame.tag, self.transfers.on_offer(source, body))
        elif purpose == KEY:
            number, index, key = KEY_BODY.unpack(body)
            if not self.failures.is_over(context, number):
                self.buffer_keys_of(context, number).on_key(source, index, key)
        elif purpose == NOTICE:
            self.failures.on_notice(context, FailureNotice(*codec.decode(body, buffers)))
        else:
            context.deliver_active(source, codec.decode(body, buffers))
