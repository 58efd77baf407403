"""A rank's side of the protocol: the thread that answers its peer, and the waits at loops' tops.

The script has the main thread. The agent's thread reads the peer's orders and answers surveys.
Orders that touch the script's state go to the main thread, which takes them while it is stopped.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import trio

from phoenix._comm.blocking.driver import BlockingDriver, JobBinding
from phoenix._comm.blocking.progress import TICK_S
from phoenix._comm.matching import ANY
from phoenix._locks import new_lock
from phoenix._protocol.messages import Message
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.loops.tracker import LoopStop
from phoenix._resumable.program import ResumableProgram
from phoenix._resumable.state.refusals import SnapshotRefused
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.channel import PeerChannel
from phoenix._runtime.failure import own_failure
from phoenix._transport.frame import DirectFrame
from phoenix._transport.interface import LinkLost, SendsWritten
from phoenix._transport.tcp.brokered import BrokeredTransport
from phoenix.errors import CheckpointError
from phoenix.mpi._startup import lifecycle

_CLOSING_S = 10.0
# A lost connection mostly means that the other rank has crashed. Its peer knows the cause, and gets
# this long to report it first.
_LOST_LINK_S = 3.0
_SHOWN_FOR_S = 0.2
_LONGEST_LOOP = "longest loop"  # a note, for a rehearsal in which no loop was long enough


class RankAgent:
    """Connects a rank's script and its MPI with the job. It is the rank's `RankRuntime`."""

    def __init__(
        self,
        setup: r.RankSetup,
        channel: PeerChannel,
        transport: BrokeredTransport,
        files: RankFiles,
        describe: Callable[[BlockingDriver], dict[str, Any]],
    ) -> None:
        """`describe` returns what `phoenix top` and `stacks` show of this process."""
        self._setup, self._channel, self._transport = setup, channel, transport
        self._files, self._describe = files, describe
        self._lock = new_lock()
        self._job = JobBinding(
            setup.cost_parameters, has_a_core=setup.has_a_core, on_change=self._wake
        )
        members = list(enumerate(setup.hosts))
        self._driver = BlockingDriver(
            transport, self._lock, self._poll, members, setup.rank, lifecycle.API, self._job
        )
        self.program = ResumableProgram(
            self._driver, files, setup.links, setup.every_s, self._wait_at, self._fail_replay
        )
        self._rehearsal = None
        if setup.scratch is not None:
            from phoenix._resumable.rehearsed_rank import RehearsedRank

            longest = setup.notes.get(_LONGEST_LOOP)
            self._rehearsal = RehearsedRank(self.program, setup.rank, setup.scratch, longest)
            files.warn_of_commands(lambda: bool(self.program.tracker.stack))
        self._orders: SimpleQueue[Message] = SimpleQueue()  # for the main thread
        self._stop_lock = threading.Lock()
        self._stop: LoopStop | None = None  # where the main thread waits, until it is released
        self._stops = 0
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._is_finishing = False
        self._is_failing = False  # a failure is about to be reported, so report no deadlock
        self._finished = threading.Event()
        # Bad news for the peer, and when to send it. It is dropped if MPI is finalized first.
        self._delayed: tuple[float, Message] | None = None
        self._shown: tuple[float, dict[str, Any]] = 0.0, {}
        self._pid = os.getpid()

    def wait_for_start(self) -> None:
        """Serve the peer from now on, and return when the script may begin."""
        self._transport.start(self._pump)
        threading.Thread(target=self._serve, name="phoenix agent", daemon=True).start()
        self._channel.send(r.OrderDone())
        while isinstance(order := self._orders.get(), r.RollBackFiles):
            links = self._setup.links
            self._files.roll_back(links[-1]["files"] if links else None, order.phase)
            self._channel.send(r.OrderDone())
        assert isinstance(order, r.RunScript)
        self.program.begin(order.states)

    # For MPI.

    def start(self) -> BlockingDriver:
        return self._driver

    def prepare_to_finish(self) -> None:
        if not self._rehearsal:
            self.program.tracker.reach_end()
        self.program.check_is_live()

    def finish(self) -> None:
        if self._rehearsal:
            note = [time.time_ns(), self.program.tracker.longest[1]]
            self._channel.send(r.NotesChanged({self._setup.rank: {_LONGEST_LOOP: note}}))
        self._is_finishing, self._delayed = True, None
        self._wake()
        self._finished.wait()

    def fail(self, error: BaseException) -> None:
        if os.getpid() != self._pid:
            return
        ending = own_failure(error, f"rank {self._setup.rank}")
        if isinstance(error, CheckpointError):
            self.abort(1, f"rank {self._setup.rank}: {error}")
        else:
            self.abort(ending.status, ending.cause)

    def fail_soon(self, error: BaseException, patience_s: float) -> None:
        self.program.check_is_live(error)
        self._is_failing = True
        ending = own_failure(error, f"rank {self._setup.rank}")
        self._delayed = time.monotonic() + patience_s, r.RankFailed(ending.status, ending.cause)

    def abort(self, status: int, cause: str) -> None:
        if self.program.is_replaying:
            self._fail_replay(f"it failed on the way: {cause}")
        self._channel.send(r.RankFailed(status & 0xFF, cause))

    def warn(self, text: str) -> None:
        self._channel.send(r.ShowLine(text))

    # On the main thread.

    def _fail_replay(self, cause: str) -> None:
        text = (
            f"the replay of rank {self._setup.rank} did not reach {self.program.target}, because "
            f"{cause}; the checkpoint is kept; make the script's set-up take the same path each "
            "time that it runs, whatever the clock or a random draw says"
        )
        self._channel.send(r.RankFailed(1, text))
        os._exit(1)

    def _wait_at(self, stop: LoopStop) -> None:
        """Stay at the top or the end of a loop, and carry out orders until released."""
        with self._stop_lock:
            if not (stop.is_held or self.program.tracker.is_pausing or self.program.is_replaying):
                return  # ResumeRank has come since the loop looked
            self._stop, self._stops = stop, self._stops + 1
        self._channel.send(r.RankChanged())
        program = self.program
        while not isinstance(order := self._orders.get(), r.ReleaseRank):
            match order:
                case r.SaveRank(number, keep):
                    try:
                        link = program.save(number, keep)
                        if self._rehearsal:
                            link["clocks"] = self._rehearsal.fix_clocks()
                        self._channel.send(r.LinkSaved(link))
                    except SnapshotRefused as refusal:
                        self._channel.send(r.SaveRefused(str(refusal)))
                case r.CommitLink(_, keep, oldest):
                    program.commit(keep, oldest)
                case r.JumpToLink():
                    program.jump(self._fetch_regions)
                    if self._rehearsal:
                        self._rehearsal.fix_clocks(self._setup.links[-1]["clocks"])
                    self._channel.send(r.OrderDone())
                case r.DescribeRank(only_flush=True):
                    self._files.save(self._stops + 1)
                    self._channel.send(r.OrderDone())
                case r.DescribeRank():
                    assert self._rehearsal is not None
                    self._channel.send(r.RankDescription(stop.where, **self._rehearsal.describe()))

    def _fetch_regions(self, link: int, buffers: list[memoryview]) -> None:
        """Have the agent's thread read the regions of a link into `buffers`, and wait for that."""
        self._channel.expect(buffers)
        self._channel.send(r.RegionsWanted(link))
        answer = self._orders.get()
        assert isinstance(answer, r.LinkRegions), "no order comes until every rank has jumped"

    # On any thread.

    def _wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"\0")

    def _pump(self) -> None:
        with self._lock:
            self._poll(False)

    def _poll(self, attentive: bool) -> bool:
        """Poll the transport, and pass its events to the driver. The caller holds the lock."""
        has_moved_bytes, events = self._transport.poll(attentive), self._transport.events
        while events:
            sender, event = events.popleft()
            try:
                if type(event) is DirectFrame:
                    self._driver.on_frame(sender, event)
                elif isinstance(event, SendsWritten):
                    self._driver.on_written()
                elif isinstance(event, LinkLost) and not self._delayed:
                    cause = f"rank {self._setup.rank} lost rank {sender}: {event.reason}"
                    self._delayed = time.monotonic() + _LOST_LINK_S, r.RankCrashed(cause)
                elif isinstance(event, Exception):
                    raise event
            except Exception as error:
                self.fail(error)
        return has_moved_bytes

    # On the agent's thread.

    def _serve(self) -> None:
        """Obey the peer, tick the driver, and watch the sockets while an MPI call sleeps."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        peer, wakeup, sockets = self._channel.fileno(), self._wakeup.fileno(), self._transport.fd
        tick_at = 0.0
        try:
            while True:
                watched = select.poll()
                is_open = not self._finished.is_set()
                is_awaited = self._driver.engine.sleepers or self._stop
                for fd in (peer, wakeup, sockets) if is_open and is_awaited else (peer, wakeup):
                    watched.register(fd, select.POLLIN)
                ready = dict(watched.poll(1000 * TICK_S))
                if sockets in ready:
                    self._pump()
                if wakeup in ready:
                    self._wakeup.recv(4096)
                if peer in ready:
                    self._obey(self._channel.receive())
                if is_open and self._is_finishing:
                    trio.run(self._transport.close, _CLOSING_S)
                    self._channel.send(r.RankFinalized())
                    self._finished.set()
                elif is_open and (now := time.monotonic()) >= tick_at:
                    tick_at = now + TICK_S / 2
                    self._tick(now)
        except (EOFError, ConnectionError):  # the peer has died
            os.kill(os.getpid(), signal.SIGKILL)
        except Exception as error:
            self.fail(error)

    def _tick(self, now: float) -> None:
        with self._lock:
            self._driver.tick()
        if (delayed := self._delayed) and now >= delayed[0]:
            self._delayed = None
            self._channel.send(delayed[1])

    def _obey(self, order: Message) -> None:
        match order:
            case r.SurveyRank():
                self._channel.send(self._report())
            case r.PauseRank():
                self.program.tracker.pause(True)
            case r.ResumeRank() | r.ReleaseRank():
                with self._stop_lock:
                    if isinstance(order, r.ResumeRank):
                        self.program.tracker.pause(False)
                    if self._stop and (isinstance(order, r.ReleaseRank) or not self._stop.is_held):
                        self._stop = None
                        self._orders.put(r.ReleaseRank())
            case _:
                self._orders.put(order)

    def _report(self) -> r.RankReport:
        engine, stop, now = self._driver.engine, self._stop, time.monotonic()
        if now > self._shown[0] + _SHOWN_FOR_S:
            self._shown = now, self._describe(self._driver)
        report = r.RankReport(r.FINISHED, stops=self._stops, shown=self._shown[1])
        if self._finished.is_set():
            return report
        report.is_in_loop, report.refusal = self.program.tracker.readiness()
        report.polls = engine.polls + self._files.queries
        if stop is None:
            report.where = self.program.place_of(sys._current_frames())
        else:
            report.where, report.depth, report.links_needed = stop.where, stop.depth, stop.links
            report.wants_checkpoint = stop.wants_checkpoint
        with self._lock:
            is_blocked = threading.main_thread().ident in engine.sleepers
            report.state = r.BLOCKED if is_blocked else r.RUNNING
            if stop is not None:
                report.state = r.HELD if stop.is_held else r.PAUSED
            # A frame that waits for a buffer's key will go by itself soon, so it is in flight too.
            waiting = sum(keys.is_waiting for keys in self._driver.buffer_keys.values())
            report.sent = sum(self._job.sent.values()) + waiting
            report.received = sum(self._job.received.values())
            report.stuck = (
                engine.describe_waits() if engine.is_stuck and not self._is_failing else ""
            )
            self._add_waits(report)
        return report

    def _add_waits(self, report: r.RankReport) -> None:
        driver = self._driver
        awaited: set[Any] = {send.dest for send in driver.rendezvous.unanswered.values()}
        for id, context in driver.endpoint.contexts.items():
            awaited.update(receive.source for receive in context.matcher.posted)
            report.has_unreceived |= context.matcher.count_unexpected() > 0
            if context.members:
                report.collectives[id] = context.collectives.count
        for id, number in reversed(driver.failures.running):
            report.open_collectives[id] = number
        report.awaits_any, report.awaited = ANY in awaited, sorted(awaited - {ANY})
