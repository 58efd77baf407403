"""The observer of a peer that runs under a launcher.

The runtime reports events to its `Observer`, whose base class only logs them. This subclass also
answers `phoenix status`, `top` and `stacks`, and runs the tracer and the profiler if the job was
started with `--trace` or `--profile`. Those two are imported only when they are used, to keep
start-up quick.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

import trio

from phoenix._api import hooks
from phoenix._observe.link_kinds import own_links
from phoenix._observe.memory import resident_bytes
from phoenix._observe.status_collector import StatusCollector
from phoenix._runtime.busy_meter import Meter
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.observer import Observer

if TYPE_CHECKING:
    from phoenix._observe.profile import Profiler
    from phoenix._observe.trace import Tracer
    from phoenix._runtime.peer import Peer

_TICK_S = 0.25


class _IdleTimeInstrument(trio.abc.Instrument):
    """Tells the `Meter` of busy time when trio sleeps, so that the sleep counts as idle."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def before_io_wait(self, timeout: float) -> None:
        if timeout and self._meter.follows_trio:
            self._meter.rest()

    def after_io_wait(self, timeout: float) -> None:
        if timeout and self._meter.follows_trio:
            self._meter.wake()


class PeerObserver(Observer):
    """Passes the runtime's events to the status collector, the tracer and the profiler."""

    peer: Peer  # replaced after each recovery

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._launch = launch
        self._status_collector: StatusCollector | None = None
        self._tracer: Tracer | None = None
        self._profiler: Profiler | None = None
        self._recorders: list[Tracer | Profiler] = []
        self._is_configured = False  # it is decided whether to trace and to profile
        # Bytes sent to and received from each peer, kept even after the link has closed.
        self._traffic: dict[int, tuple[int, int]] = {}
        self._closing = threading.Event()
        self._flush_thread = threading.Thread(
            target=self._flush_periodically, name="phoenix observer", daemon=True
        )

    def began(self, peer: Peer) -> None:
        super().began(peer)
        self.peer = peer
        self._trio_thread = threading.get_ident()
        if self._status_collector is not None:
            self._status_collector.close()
        self._status_collector = StatusCollector(peer, self._own_status)
        for recorder in self._recorders:
            recorder.began(peer)
        launch = self._launch
        if launch.founders and not self._is_configured:
            trace = (launch.trace, launch.founders[0].launcher, None) if launch.trace else None
            self.adopt((launch.profile, trace))

    def terms(self) -> Any:
        """Return the job's profile and trace settings, for the leader to send a joiner."""
        return self._profiler is not None, self._tracer.terms() if self._tracer else None

    def adopt(self, terms: Any) -> None:
        """Start profiling and tracing as the job's settings say. Only the first call counts.

        A joiner follows the job and not its own flags, and warns if the job lacks what it asked
        for.
        """
        if self._is_configured:
            return
        self._is_configured = True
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
            self._recorders.append(self._profiler)
        if self._recorders:
            for recorder in self._recorders:
                recorder.began(self.peer)
            self._start_meter()
            hooks.add_hook(self._timed)
            self._flush_thread.start()

    def members_changed(self) -> None:
        self._count_traffic()
        super().members_changed()
        assert self._status_collector is not None
        self._status_collector.members_changed()
        for recorder in self._recorders:
            recorder.members_changed()

    def note(self, kind: str, **facts: Any) -> None:
        super().note(kind, **facts)
        if self._tracer is not None:
            self._tracer.note(kind, facts)
        if self._profiler is not None and "peer" in facts:
            self._profiler.note(kind, facts["peer"])

    def flush_to_leader(self) -> None:
        for recorder in self._recorders:
            recorder.flush_to_leader()

    def close(self) -> None:
        if self._recorders and not self._closing.is_set():
            self._closing.set()
            self._flush_thread.join()
            hooks.remove_hook(self._timed)
            for recorder in self._recorders:
                recorder.close()

    def _start_tracing(self, path: str, job: str, job_time: float | None) -> None:
        from phoenix._observe.trace import Tracer

        self._tracer = tracer = Tracer(self, path, job, is_founder=job_time is None)
        if job_time is not None:
            tracer.clock.set_provisional(job_time - perf_counter())
        self._recorders.append(tracer)
        self.message_recorder = tracer.timeline
        self.meter.report_turns(tracer.timeline.activity_changed)
        tracer.timeline.activity_changed(perf_counter(), False)

    def _start_meter(self) -> None:
        """Start to measure busy time, which is too costly to do before someone asks for it."""
        if not self.meter.is_on:
            self.meter.switch_on()
            instrument = _IdleTimeInstrument(self.meter)
            self.peer.waiting.on_trio_thread(lambda: trio.lowlevel.add_instrument(instrument))

    @contextmanager
    def _timed(self, call: hooks.Operation) -> Iterator[None]:
        """Time one of the program's operations for the profile and the trace. This is a hook."""
        start = perf_counter()
        try:
            yield
        finally:
            end, size = perf_counter(), call.bytes
            if self._profiler is not None:
                self._profiler.count(call, size, end - start)
            if self._tracer is not None:
                self._tracer.timeline.operation(call, size, start, end)

    def _flush_periodically(self) -> None:
        """Send or write what has been recorded, on a thread that does not wait for the program."""
        while not self._closing.wait(_TICK_S):
            for recorder in self._recorders:
                recorder.tick()

    def _count_traffic(self) -> None:
        for other, counts in self.peer.transport.stats().traffic.items():
            if other >= 0:
                self._traffic[other] = max(counts, self._traffic.get(other, counts))

    def _sent_bytes(self) -> dict[int, int]:
        self._count_traffic()
        return {other: sent for other, (sent, _) in self._traffic.items()}

    def _own_status(self, topic: str) -> dict[str, Any]:
        """Return this peer's answer to a status query on `topic`."""
        peer = self.peer
        signature = peer.calls.signature
        own: dict[str, Any] = {"call": str(signature) if signature else None}
        ranks = self.describe_ranks() if self.describe_ranks else None
        if topic == "load":
            own |= self._load() if ranks is None else self._load_with(ranks)
        elif topic == "stacks" and ranks is not None:
            own["stacks"] = [
                {
                    "name": f"rank {each['rank']}",
                    "doing": each.get("doing", "starts"),
                    "frames": each.get("frames", []),
                }
                for each in ranks
            ]
        elif topic == "stacks":
            from phoenix._observe.stacks import stacks

            own["stacks"] = stacks(peer, self.meter, self._trio_thread)
        stats = peer.transport.stats()
        return {
            "job": peer.commands.history(),
            "own": own,
            "ranks": peer.commands.own_ranks(),
            "progress": peer.commands.progress(),
            "relayed": stats.relayed,
            "links": own_links(stats),
            "rank_links": {each["rank"]: each.get("links", {}) for each in ranks or ()},
        }

    def _load(self) -> dict[str, Any]:
        """Return the counters that `phoenix top` and the metrics show for this peer."""
        self._start_meter()
        self._count_traffic()
        mailbox = self.peer.mailbox
        waiting = mailbox.ready.messages + mailbox.parked.messages + len(mailbox.private)
        with suppress(RuntimeError):  # the ranks' tables may change under this thread
            waiting += self.backlog()
        busy_s, timed_s = self.meter.busy_s()
        return {
            "busy_s": busy_s,
            "timed_s": timed_s,
            "cpu_s": time.process_time(),
            "memory_bytes": resident_bytes(),
            "mailbox": waiting,
            "sent_bytes": sum(sent for sent, _ in self._traffic.values()),
            "received_bytes": sum(received for _, received in self._traffic.values()),
        }

    def _load_with(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Return those counters with the ranks' added. A rank is busy while it uses a core."""
        load = self._load()
        for key in ("cpu_s", "memory_bytes", "mailbox", "sent_bytes", "received_bytes"):
            load[key] += sum(each.get(key, 0) for each in ranks)
        return load | {"busy_s": sum(each.get("cpu_s", 0) for each in ranks) / max(len(ranks), 1)}
