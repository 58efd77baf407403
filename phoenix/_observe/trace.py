"""The tracer behind `--trace`, which gathers every peer's events into one file while the job runs.

A peer's events reach the file in one of three ways:

- The launcher that started the job owns the file, and its peers report their events to it.
- A joiner that can see the file, for example on a shared file system, appends to it directly.
- Any other joiner sends its events to the leader. If the leader is itself a joiner that cannot see
  the file, it starts a new file on its own host.

Events are written several times a second, so a crash loses only the last moments of the peer that
crashed.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from phoenix._observe.clock_sync import JobClock, clock_identity
from phoenix._observe.timeline import Timeline
from phoenix._observe.tracefile import TraceFile
from phoenix._protocol import messages as m
from phoenix._space.vpset import SPACE

if TYPE_CHECKING:
    from phoenix._runtime.observer import Observer
    from phoenix._runtime.peer import Peer

_CLOCK_SYNC_S = 2.0
_LINES_IN_A_BATCH = 4096
_BATCHES_IN_FLIGHT = 8  # the most that a peer sends to the leader without an acknowledgement
_BATCHES_WAITING = 128  # the leader drops other peers' batches when it has this many unwritten


@dataclass
class TraceBatch(m.Message):
    """A peer that cannot see the trace file sends the leader formatted events to write for it."""

    text: bytes


@dataclass
class TraceBatchAck(m.Message):
    """The leader acknowledges a TraceBatch, which lets the sender send another."""


@dataclass
class TimeRequest(m.Message):
    """A peer asks the leader for the job's time. `asked` is the sender's local time."""

    asked: float


@dataclass
class TimeReply(m.Message):
    """The leader answers a TimeRequest, and the receiver adjusts its `JobClock`.

    If both peers read the same clock, the receiver takes `offset` as it is and needs no estimate.
    """

    asked: float  # copied from the request
    told: float  # the job's time when the leader answered
    identity: str  # identifies the leader's local clock
    offset: float  # the job's time minus the leader's local time


class Tracer:
    """Sends one peer's timeline to the trace file, and keeps that peer's clock synchronised.

    `tick` and `close` take the peer's lock when they need it. Call the other methods with it held.
    """

    def __init__(self, observer: Observer, path: str, job: str, is_founder: bool) -> None:
        self.clock = JobClock()
        self.timeline = Timeline(self.clock.at)
        self._observer, self._job, self._is_founder = observer, job, is_founder
        self._file = TraceFile(path, job)
        self._identity = clock_identity()
        self._can_see_file = False
        self._warned: set[str] = set()
        self._batches: deque[bytes] = deque()  # unwritten events, from this peer and others
        self._in_flight = 0
        self._drain_lock = threading.Lock()  # never wait for the peer's lock while holding this
        self._asked_at = -math.inf
        self._leader: int | None = None
        self._checkpoints: dict[str, float] = {}

    def terms(self) -> tuple[str, str, float]:
        """Return what a joiner needs for tracing: the file's path, the job's id and its time."""
        return self._file.path, self._job, self.clock.at(perf_counter())

    def began(self, peer: Peer) -> None:
        self._peer = peer
        peer.dispatcher.on(TraceBatch, self._on_batch)
        peer.dispatcher.on(TraceBatchAck, self._on_batch_ack)
        peer.dispatcher.on(TimeRequest, self._on_time_request)
        peer.dispatcher.on(TimeReply, self._on_time_reply)
        self.timeline.begin_generation()
        self._leader = None

    def members_changed(self) -> None:
        """If there is a new leader, synchronise with its clock and record all track names again.

        The new leader may have to start a new trace file, which needs those names.
        """
        peer, roster = self._peer, self._peer.membership.roster
        self.timeline.generation = peer.membership.recoveries  # a joiner learns this on admission
        if self._leader != roster.leader and peer.me in roster.members:
            # The new leader may have to start a new file, which needs the names again.
            self._leader, self._in_flight = roster.leader, 0
            self.timeline.name_peer(peer.me, f"peer {peer.me} ({peer.machine.identity()[0]})")
            self.timeline.name_tracks_again()
            self._sync_clock()

    def note(self, kind: str, facts: dict[str, Any]) -> None:
        """Add a move, a checkpoint, a recovery or a change of membership to the timeline."""
        peer, timeline = self._peer, self.timeline
        if kind in ("sealed", "installed"):
            vps, is_out = facts["vps"], kind == "sealed"
            key = facts["order"], vps.intervals()[0][0]
            other = facts["destination" if is_out else "source"]
            timeline.move(is_out, other, key, {"share": vps.size / SPACE, "vps": f"{vps!s:.200}"})
        elif kind == "checkpoint began":
            self._checkpoints = {kind: perf_counter()}
        elif kind == "checkpoint cut" and "checkpoint began" in self._checkpoints:
            start = self._checkpoints["checkpoint began"]
            timeline.span("checkpoint", f"checkpoint {facts['number']}: pause", start)
            self._checkpoints = {kind: perf_counter()}
        elif kind == "checkpoint done" and self._checkpoints:
            start = self._checkpoints.popitem()[1]
            timeline.span("checkpoint", f"checkpoint {facts['number']}: save", start)
        elif kind == "recovered":
            timeline.mark(peer.me, "recovered")
        elif kind in ("joined", "left", "lost") and peer.membership.roster.leader == peer.me:
            timeline.name_peer(facts["peer"], f"peer {facts['peer']} ({facts['name'].host})")
            timeline.mark(facts["peer"], kind)

    def flush_to_leader(self) -> None:
        """Send the leader all remaining events, if this peer cannot write them itself."""
        peer = self._peer
        if not (self._can_see_file or self._may_create_file()) and peer.membership.is_member:
            self._drain(to_the_end=True)
            self._send(math.inf)

    def tick(self) -> None:
        """Write or send the latest events, and synchronise the clock if that is due."""
        peer = self._peer
        if not peer.membership.is_member:
            return
        if self.clock.is_set and len(self._batches) < _BATCHES_IN_FLIGHT:
            self._drain(to_the_end=False)
        self._write()
        with peer.lock:
            if peer.membership.is_live:
                if not (self._can_see_file or self._may_create_file()):
                    self._send(_BATCHES_IN_FLIGHT)
                if perf_counter() - self._asked_at > _CLOCK_SYNC_S:
                    self._sync_clock()

    def close(self) -> None:
        """Write the last events. If the job's failure arose on this peer, add its cause to them."""
        peer = self._peer
        if peer.me >= 0 and self._observer.events:  # this peer has been a member
            ending = peer.membership.ending
            if ending is not None and ending.outcome == "failed" and ending.own:
                self.timeline.mark(peer.me, f"failed: {ending.cause.splitlines()[0]:.200}")
            self._drain(to_the_end=True)
            self._write()

    def _may_create_file(self) -> bool:
        peer = self._peer
        return self._is_founder or peer.membership.roster.leader == peer.me

    def _drain(self, *, to_the_end: bool) -> None:
        """Format the timeline's pending events, and queue them in batches."""
        with self._drain_lock:
            lines = self.timeline.drain(self._peer.me, to_the_end=to_the_end)
            while batch := list(islice(lines, _LINES_IN_A_BATCH)):
                self._batches.append(",\n".join(["", *batch]).encode())

    def _write(self) -> None:
        """Give the queued batches to the launcher, or append them to the file if that is possible.

        Batches stay in the queue if the file is locked or cannot be seen from this host. An error
        in writing drops the batch with a warning, because tracing must never fail the job.
        """
        if self._batches and not (self._can_see_file or self._may_create_file()):
            # Look for the file without taking a batch from the queue. Otherwise, if this peer sent
            # its last batches to the leader meanwhile on another thread, that batch would be lost.
            with suppress(OSError):
                self._can_see_file = self._file.add(b"", claim=False)
            if not self._can_see_file:
                return
        while True:
            try:
                batch = self._batches.popleft()
            except IndexError:
                return
            if self._is_founder:
                event = {"event": "trace", "job": self._job, "lines": batch.decode()}
                self._peer.launch.report(event)
                continue
            try:
                self._can_see_file = self._file.add(batch, claim=self._may_create_file())
            except BlockingIOError:
                self._batches.appendleft(batch)
                return
            except OSError as error:
                trouble = f"cannot write {self._place()}: {error.strerror}"
                self._warn_once(f"the trace is incomplete: {trouble}; the job goes on")
                continue
            if not self._can_see_file:
                self._batches.appendleft(batch)
                return
            if self._file.was_created_here:
                self._warn_once(f"the trace goes on in {self._place()}, as the lead is now there")

    def _place(self) -> str:
        return f"{self._file.path} on {self._peer.machine.identity()[0]}"

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._peer.launch.report({"event": "say", "text": text})

    def _send(self, most_in_flight: float) -> None:
        """Send queued batches to the leader, until `most_in_flight` of them are unacknowledged."""
        peer = self._peer
        while self._in_flight < most_in_flight:
            try:
                batch = self._batches.popleft()
            except IndexError:
                return
            self._in_flight += 1
            peer.dispatcher.tell(peer.membership.roster.leader, TraceBatch(batch))

    def _on_batch(self, sender: int, batch: TraceBatch) -> None:
        if len(self._batches) < _BATCHES_WAITING:
            self._batches.append(batch.text)
        else:
            self.timeline.mark(sender, "events were left out")
        self._peer.dispatcher.tell(sender, TraceBatchAck())

    def _on_batch_ack(self, sender: int, ack: TraceBatchAck) -> None:
        self._in_flight = max(self._in_flight - 1, 0)

    def _sync_clock(self) -> None:
        peer = self._peer
        self._asked_at = now = perf_counter()
        if peer.membership.roster.leader == peer.me:
            self.clock.set(self.clock.at(now) - now, now)
        else:
            peer.dispatcher.tell(peer.membership.roster.leader, TimeRequest(now))

    def _on_time_request(self, sender: int, request: TimeRequest) -> None:
        now = perf_counter()
        told = self.clock.at(now)
        reply = TimeReply(request.asked, told, self._identity, told - now)
        self._peer.dispatcher.tell(sender, reply)

    def _on_time_reply(self, sender: int, reply: TimeReply) -> None:
        now = perf_counter()
        if reply.identity == self._identity:
            self.clock.set(reply.offset, now)
        elif self.clock.sample(reply.asked, reply.told, now):
            self._sync_clock()
