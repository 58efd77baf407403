"""`--trace`: brings every peer's timeline into one file, while the job runs.

The launcher that began the job owns the file, and its peers report their lines to it. A joiner
that can see the file adds to it. Any other sends its lines to the lead, which begins a file if it
too is a joiner that sees none. So a crash loses only the last moment of the peer that crashed.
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

from phoenix._observe.clock import Clock, clock_identity
from phoenix._observe.timeline import Timeline
from phoenix._observe.tracefile import TraceFile
from phoenix._protocol import messages as m
from phoenix._space.vpset import SPACE

if TYPE_CHECKING:
    from phoenix._runtime.observer import Observer
    from phoenix._runtime.peer import Peer

_ASK_THE_TIME_S = 2.0
_LINES_IN_A_BATCH = 4096
_BATCHES_IN_FLIGHT = 8
_BATCHES_WAITING = 128


@dataclass
class Lines(m.Message):
    text: bytes


@dataclass
class LinesTaken(m.Message):
    pass


@dataclass
class WhatTime(m.Message):
    asked: float


@dataclass
class TheTime(m.Message):
    asked: float
    told: float
    identity: str  # of the lead's own clock
    offset: float  # from that to the job's


class Tracer:
    """`tick` and `close` take the network's lock when they need it. The rest are called with it."""

    def __init__(self, observer: Observer, path: str, job: str, is_founder: bool) -> None:
        self.clock = Clock()
        self.timeline = Timeline(self.clock.at)
        self._observer, self._job, self._is_founder = observer, job, is_founder
        self._file = TraceFile(path, job)
        self._identity = clock_identity()
        self._sees_the_file = False
        self._said: set[str] = set()
        self._batches: deque[bytes] = deque()  # this peer's own, and what others have sent it
        self._in_flight = 0
        self._draining = threading.Lock()  # its holder never waits for the network's lock
        self._asked_at = -math.inf
        self._leader: int | None = None
        self._checkpoints: dict[str, float] = {}

    def terms(self) -> tuple[str, str, float]:
        return self._file.path, self._job, self.clock.at(perf_counter())

    def began(self, peer: Peer) -> None:
        self._peer = peer
        peer.dispatcher.on(Lines, self._on_lines)
        peer.dispatcher.on(LinesTaken, self._on_lines_taken)
        peer.dispatcher.on(WhatTime, self._on_what_time)
        peer.dispatcher.on(TheTime, self._on_the_time)
        self.timeline.begin_generation()
        self._leader = None

    def members_changed(self) -> None:
        peer = self._peer
        self.timeline.generation = peer.membership.recoveries  # a joiner learns it late
        if (
            self._leader != peer.membership.roster.leader
            and peer.me in peer.membership.roster.members
        ):
            # The new lead may have to begin a new file.
            self._leader, self._in_flight = peer.membership.roster.leader, 0
            self.timeline.name_peer(peer.me, f"peer {peer.me} ({peer.machine.identity()[0]})")
            self.timeline.name_tracks_again()
            self._ask_the_time()

    def note(self, kind: str, facts: dict[str, Any]) -> None:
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

    def parting(self) -> None:
        peer = self._peer
        if not (self._sees_the_file or self._may_claim()) and peer.membership.is_member:
            self._drain(to_the_end=True)
            self._send(math.inf)

    def tick(self) -> None:
        peer = self._peer
        if not peer.membership.is_member:
            return
        if self.clock.is_set and len(self._batches) < _BATCHES_IN_FLIGHT:
            self._drain(to_the_end=False)
        self._write()
        with peer.lock:
            if peer.membership.is_live:
                if not (self._sees_the_file or self._may_claim()):
                    self._send(_BATCHES_IN_FLIGHT)
                if perf_counter() - self._asked_at > _ASK_THE_TIME_S:
                    self._ask_the_time()

    def close(self) -> None:
        peer = self._peer
        if peer.me >= 0 and self._observer.events:  # it has been a member
            if (
                peer.membership.ending is not None
                and peer.membership.ending.outcome == "failed"
                and peer.membership.ending.own
            ):
                self.timeline.mark(
                    peer.me, f"failed: {peer.membership.ending.cause.splitlines()[0]:.200}"
                )
            self._drain(to_the_end=True)
            self._write()

    def _may_claim(self) -> bool:
        peer = self._peer
        return self._is_founder or peer.membership.roster.leader == peer.me

    def _drain(self, *, to_the_end: bool) -> None:
        with self._draining:
            lines = self.timeline.drain(self._peer.me, to_the_end=to_the_end)
            while batch := list(islice(lines, _LINES_IN_A_BATCH)):
                self._batches.append(",\n".join(["", *batch]).encode())

    def _write(self) -> None:
        if self._batches and not (self._sees_the_file or self._may_claim()):
            # Look with empty hands, or `parting`, on another thread, would miss the batch in them.
            with suppress(OSError):
                self._sees_the_file = self._file.add(b"", claim=False)
            if not self._sees_the_file:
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
                self._sees_the_file = self._file.add(batch, claim=self._may_claim())
            except BlockingIOError:
                self._batches.appendleft(batch)
                return
            except OSError as error:
                trouble = f"cannot write {self._place()}: {error.strerror}"
                self._say_once(f"the trace is incomplete: {trouble}; the job goes on")
                continue
            if not self._sees_the_file:
                self._batches.appendleft(batch)
                return
            if self._file.was_begun_here:
                self._say_once(f"the trace goes on in {self._place()}, as the lead is now there")

    def _place(self) -> str:
        return f"{self._file.path} on {self._peer.machine.identity()[0]}"

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._peer.launch.report({"event": "say", "text": text})

    def _send(self, most_in_flight: float) -> None:
        peer = self._peer
        while self._in_flight < most_in_flight:
            try:
                batch = self._batches.popleft()
            except IndexError:
                return
            self._in_flight += 1
            peer.dispatcher.tell(peer.membership.roster.leader, Lines(batch))

    def _on_lines(self, sender: int, lines: Lines) -> None:
        if len(self._batches) < _BATCHES_WAITING:
            self._batches.append(lines.text)
        else:
            self.timeline.mark(sender, "events were left out")
        self._peer.dispatcher.tell(sender, LinesTaken())

    def _on_lines_taken(self, sender: int, taken: LinesTaken) -> None:
        self._in_flight = max(self._in_flight - 1, 0)

    def _ask_the_time(self) -> None:
        peer = self._peer
        self._asked_at = now = perf_counter()
        if peer.membership.roster.leader == peer.me:
            self.clock.set(self.clock.at(now) - now, now)
        else:
            peer.dispatcher.tell(peer.membership.roster.leader, WhatTime(now))

    def _on_what_time(self, sender: int, question: WhatTime) -> None:
        now = perf_counter()
        told = self.clock.at(now)
        answer = TheTime(question.asked, told, self._identity, told - now)
        self._peer.dispatcher.tell(sender, answer)

    def _on_the_time(self, sender: int, answer: TheTime) -> None:
        now = perf_counter()
        if answer.identity == self._identity:
            self.clock.set(answer.offset, now)
        elif self.clock.sample(answer.asked, answer.told, now):
            self._ask_the_time()
