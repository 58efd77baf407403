"""The observer of a peer under a launcher: it answers commands, and traces and profiles if told."""

from __future__ import annotations

import os
import resource
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import trio

from phoenix._api import hooks
from phoenix._observe.survey import Survey
from phoenix._runtime.launch import Launch
from phoenix._runtime.meter import Meter
from phoenix._runtime.observer import Observer

if TYPE_CHECKING:
    from phoenix._observe.profile import Profiler
    from phoenix._observe.trace import Tracer
    from phoenix._runtime.peer import Peer

_TICK_S = 0.25


class _Sleeps(trio.abc.Instrument):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def before_io_wait(self, timeout: float) -> None:
        if timeout and self._meter.follows_trio:
            self._meter.rest()

    def after_io_wait(self, timeout: float) -> None:
        if timeout and self._meter.follows_trio:
            self._meter.wake()


class Lookout(Observer):
    peer: Peer  # of the present generation

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._launch = launch
        self._survey: Survey | None = None
        self._tracer: Tracer | None = None
        self._profiler: Profiler | None = None
        self._parts: list[Tracer | Profiler] = []
        self._is_settled = False  # whether to trace and to profile
        self._traffic: dict[int, tuple[int, int]] = {}  # also of links that have ended
        self._closing = threading.Event()
        self._scribe = threading.Thread(target=self._keep_up, name="phoenix scribe", daemon=True)

    def began(self, peer: Peer) -> None:
        super().began(peer)
        self.peer = peer
        self._trio_thread = threading.get_ident()
        if self._survey is not None:
            self._survey.close()
        self._survey = Survey(peer, self._facts)
        for part in self._parts:
            part.began(peer)
        launch = self._launch
        if launch.founders and not self._is_settled:
            trace = (launch.trace, launch.founders[0].launcher, None) if launch.trace else None
            self.adopt((launch.profile, trace))

    def terms(self) -> Any:
        return self._profiler is not None, self._tracer.terms() if self._tracer else None

    def adopt(self, terms: Any) -> None:
        if self._is_settled:
            return
        self._is_settled = True
        profile, trace = terms or (False, None)
        for flag, is_wanted, is_on in (
            ("--profile", self._launch.profile, profile),
            ("--trace", self._launch.trace, trace),
        ):
            if is_wanted and not is_on:
                text = f"{flag} has no effect: the job that this joins was started without it"
                self._launch.report({"event": "say", "text": text})
        if trace:
            self._start_tracing(*trace)
        if profile:
            from phoenix._observe.profile import Profiler

            self._profiler = Profiler(self, self._sent_bytes)
            self._parts.append(self._profiler)
        if self._parts:
            for part in self._parts:
                part.began(self.peer)
            self._start_meter()
            hooks.add_hook(self._timed)
            self._scribe.start()

    def members_changed(self) -> None:
        self._count_traffic()
        super().members_changed()
        assert self._survey is not None
        self._survey.members_changed()
        for part in self._parts:
            part.members_changed()

    def note(self, kind: str, **facts: Any) -> None:
        super().note(kind, **facts)
        if self._tracer is not None:
            self._tracer.note(kind, facts)
        if self._profiler is not None and "peer" in facts:
            self._profiler.note(kind, facts["peer"])

    def parting(self) -> None:
        for part in self._parts:
            part.parting()

    def close(self) -> None:
        if self._parts and not self._closing.is_set():
            self._closing.set()
            self._scribe.join()
            hooks.remove_hook(self._timed)
            for part in self._parts:
                part.close()

    def _start_tracing(self, path: str, job: str, job_time: float | None) -> None:
        from phoenix._observe.trace import Tracer

        self._tracer = tracer = Tracer(self, path, job, is_founder=job_time is None)
        if job_time is not None:
            tracer.clock.guess(job_time - perf_counter())
        self._parts.append(tracer)
        self.tap = tracer.timeline
        self.meter.on_turn = tracer.timeline.turned
        tracer.timeline.turned(perf_counter(), False)

    def _start_meter(self) -> None:
        if not self.meter.is_on:
            self.meter.switch_on()
            sleeps = _Sleeps(self.meter)
            self.peer.waiting.on_trio_thread(lambda: trio.lowlevel.add_instrument(sleeps))

    @contextmanager
    def _timed(self, call: hooks.Operation) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            end, size = perf_counter(), call.bytes
            if self._profiler is not None:
                self._profiler.count(call, size, end - start)
            if self._tracer is not None:
                self._tracer.timeline.operation(call, size, start, end)

    def _keep_up(self) -> None:
        while not self._closing.wait(_TICK_S):
            for part in self._parts:
                part.tick()

    def _count_traffic(self) -> None:
        for other, counts in self.peer.transport.stats().traffic.items():
            if other >= 0:
                self._traffic[other] = max(counts, self._traffic.get(other, counts))

    def _sent_bytes(self) -> dict[int, int]:
        self._count_traffic()
        return {other: sent for other, (sent, _) in self._traffic.items()}

    def _facts(self, topic: str) -> dict[str, Any]:
        peer = self.peer
        signature = peer.calls.signature
        own: dict[str, Any] = {"call": str(signature) if signature else None}
        if topic == "load":
            own |= self._load()
        elif topic == "stacks":
            from phoenix._observe.stacks import stacks

            own["stacks"] = stacks(peer, self.meter, self._trio_thread)
        return {
            "job": peer.commands.history(),
            "own": own,
            "relayed": peer.transport.stats().relayed,
        }

    def _load(self) -> dict[str, Any]:
        self._start_meter()
        self._count_traffic()
        mailbox = self.peer.mailbox
        waiting = len(mailbox.ready) + len(mailbox.parked) + len(mailbox.private)
        with suppress(RuntimeError):  # the ranks' tables may change under this thread
            waiting += self.backlog()
        busy_s, timed_s = self.meter.busy_s()
        return {
            "busy_s": busy_s,
            "timed_s": timed_s,
            "cpu_s": time.process_time(),
            "memory_bytes": _resident_bytes(),
            "mailbox": waiting,
            "sent_bytes": sum(sent for sent, _ in self._traffic.values()),
            "received_bytes": sum(received for _, received in self._traffic.values()),
        }


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, in bytes off Linux
