"""The launcher's event loop, which starts the peers and supervises them until all have exited.

The loop forwards the peers' output, acts on their events and on signals, and kills peers that
overstay. It leaves the starting of processes to a `ProcessGroup` and the choice of exit status to
an `ExitStatusTracker`, and knows nothing of the command line.
"""

import contextlib
import json
import os
import selectors
import signal
import threading
import time
from types import FrameType
from typing import Any, Protocol

from phoenix import _limits
from phoenix._cli.bootstrap.jobfile import FAILED, FINISHED, STOPPED
from phoenix._cli.launcher.console import Console
from phoenix._cli.launcher.cpu_binding import show_cpus
from phoenix._cli.launcher.crashing_items import CrashingItems
from phoenix._cli.launcher.exit_status import ExitStatusTracker
from phoenix._cli.launcher.jobfile_publisher import JobPublisher
from phoenix._cli.launcher.launch_config import LaunchConfig
from phoenix._cli.launcher.process_group import (
    EVENTS,
    STDERR,
    STDOUT,
    PeerProcess,
    ProcessGroup,
    ProcessPoller,
)
from phoenix._cli.launcher.start_or_join import LaunchPlan
from phoenix._cli.launcher.trace_and_metrics import MetricsEndpoint, add_to_trace
from phoenix._cli.options import Options
from phoenix._cli.running_job import ask_any
from phoenix._cli.signals import FORWARDED_SIGNALS, HANDLED_SIGNALS, UNWIND_SIGNAL
from phoenix.errors import PhoenixError

INTERRUPTED = 128 + signal.SIGINT
_INTERRUPT_CAUSE = "the job's first launcher was interrupted"
_UNWIND_REPEAT_SECONDS = 0.2  # peer/peer_interrupt.py explains why the signal is repeated
# After Ctrl-C, peers have this long to clean up, before they are killed.
_UNWIND_SECONDS = 5.0
# On a terminal, a line that is still unfinished after this long is shown, as it may be a prompt.
_PROMPT_SECONDS = 0.25
# Peers get this long to notice by themselves that the job has ended, before they are killed.
_END_NOTICE_SECONDS = 10.0
_STOP_REQUEST_POLL_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 3600.0  # selectors overflow on very long timeouts


class LaunchOwner(Protocol):
    """A program that has started this launcher and follows it, as a cluster's client does."""

    def on_plan(self, options: Options, plan: LaunchPlan) -> None:
        """Called before any peer is started."""

    def on_exit(self, child: PeerProcess) -> None: ...


class Launcher:
    """Runs the peers of one `LaunchPlan`, in a single-threaded loop around a selector.

    It installs signal handlers, so it must run in the main thread.
    """

    def __init__(
        self,
        options: Options,
        plan: LaunchPlan,
        group: ProcessGroup,
        console: Console,
        owner: LaunchOwner | None = None,
    ) -> None:
        if owner is not None:
            owner.on_plan(options, plan)
        self._owner = owner
        self._options = options
        self._plan = plan
        self._group = group
        self._console = console
        self._is_founder = plan.first_id is not None
        self._launcher_id = os.urandom(8).hex()
        self._children: list[PeerProcess] = []
        self._exit_status = ExitStatusTracker(self._children, console.say, console.log)
        self._exit_status.recovers = options.recover and self._is_founder
        self._exit_status.is_mpi = options.mpi4py
        self._exit_status.is_cluster = owner is not None
        self._publisher = JobPublisher(plan, self._launcher_id, console.say)
        self._items = CrashingItems(console.say)
        self._selector = selectors.DefaultSelector()
        # The time at which to show each unfinished line, by peer and stream.
        self._prompts: dict[tuple[PeerProcess, int], float] = {}
        self._interrupts = 0
        # Reports that must follow the cause of a failure, which another peer may have yet to give.
        self._final_reports: list[str] = []
        self._stop_request: threading.Thread | None = None  # tells the job about a Ctrl-C
        self._unwind_again_at: float | None = None
        # This is set once the job has failed or been interrupted, and all the peers must exit.
        self._winding_down = False
        # When to poll the job file for the failure of founders under other launchers.
        self._check_job_file_at: float | None = None
        self._recorded_end: str | None = None
        self._began_at = time.monotonic()
        if self._is_founder and len(plan.record.addresses) > options.peers:
            self._check_job_file_at = self._began_at + _limits.FAILURE_SECONDS

    def run(self, metrics: MetricsEndpoint | None = None) -> int:
        """Start the peers, supervise them until all have exited, and return the exit status."""
        try:
            # Hold signals back until the peers exist and the handlers can act on them.
            signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
            self._start_peers()
            self._install_signal_handlers()
            if metrics:
                token = self._plan.record.token
                metrics.serve(token, lambda: self._publisher.addresses, self._console.say)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
            self._report_bindings()
            while self._alive():
                wait_s = self._run_timers()
                for key, _ in self._selector.select(wait_s if self._alive() else 0):
                    key.data()
                self._react_to_events()
            self._console.end_progress()
            status = self._exit_status.conclude()
            for text in self._final_reports:
                self._console.log(text)
            self._react_to_events()
            if self._exit_status.recovers and self._is_founder and self._interrupts:
                self._ask_job_to_stop()  # otherwise other launchers' peers would recover
            elif self._items.verdict:
                self._ask_job_to_stop(1, self._items.verdict)
            elif self._exit_status.ends_without_outcome:
                self._publisher.on_exit_without_outcome()
            state = self._exit_status.job_state or self._publisher.recorded_end()
            status = status or (0 if state == FINISHED else self._options.leave_status)
            if dropped := self._console.dropped_bytes:
                self._console.say(f"dropped {dropped} bytes of stdout, which was not being read")
                return status or 128 + signal.SIGPIPE
            return status
        finally:
            # Python restores the default actions as it exits, and a late signal would then replace
            # the exit status.
            signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
            self._publisher.close()

    def _alive(self) -> list[PeerProcess]:
        return [child for child in self._children if child.returncode is None]

    def _start_peers(self) -> None:
        options, plan = self._options, self._plan
        shared = options, plan.script, plan.contact, self._launcher_id
        configs = [
            LaunchConfig(*shared, index, None if plan.first_id is None else plan.first_id + index)
            for index in range(options.peers)
        ]
        poller = ProcessPoller(self._selector, self._on_data, self._on_exit)
        self._children += self._group.start(configs, poller)

    def _report_bindings(self) -> None:
        options = self._options
        for child in self._children if options.report_bindings else ():
            cpus = f"core{'s' * (len(child.cpus) > 1)} {show_cpus(child.cpus)}"
            binding = "is bound to" if options.bind_to == "core" else "is not bound, and may use"
            self._console.say(f"{child} {binding} {cpus}")

    def _install_signal_handlers(self) -> None:
        """Handle the signals, except any that were ignored at start, such as SIGHUP under nohup."""
        for number in HANDLED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Pass the signal on, stop the job, kill the peers or ask them to leave.

        Ctrl-C at a launcher that started the job stops the job, and at any other launcher it makes
        the peers leave. A second Ctrl-C kills them. SIGTERM and SIGHUP make the peers leave,
        except that founders are killed if the job has not begun.

        The handler acts at once, because the loop may be blocked in a write. For the same reason it
        prints nothing.
        """
        if number in FORWARDED_SIGNALS:
            for child in self._alive():
                child.send_signal(number)
            return
        self._interrupts += number == signal.SIGINT
        overdue = time.monotonic() + self._options.grace + _limits.OVERDUE_SECONDS
        self._console.limit_waiting(overdue)
        is_first_interrupt = number == signal.SIGINT and self._interrupts == 1
        if is_first_interrupt and self._is_founder:
            self._interrupt_job()
        elif self._interrupts > 1:
            self._kill_all("interrupted", INTERRUPTED, FAILED if self._is_founder else None)
        elif self._interrupts and self._is_founder:
            return  # the peers are already cleaning up, and will soon be killed
        elif self._is_founder and not any(child.running for child in self._children):
            self._kill_all("stopped before the job began", os.EX_TEMPFAIL, STOPPED)
        else:
            for child in self._alive():
                child.send_signal(signal.SIGTERM)
                child.kill_at = child.kill_at or overdue

    @property
    def _is_shared(self) -> bool:
        """Whether the job has begun here and also has peers that belong to other launchers."""
        members = [child for child in self._alive() if child.ended is None]
        has_begun = any(child.running for child in members)
        return has_begun and len(members) < len(self._publisher.addresses)

    def _interrupt_job(self) -> None:
        """End the job after Ctrl-C.

        If the job has other launchers, it is first asked to stop, from a thread so that the signal
        handler does not block. They would otherwise report these peers as lost and not as
        interrupted.
        """
        self._exit_status.on_stopped("interrupted", INTERRUPTED, FAILED)
        self._winding_down = True
        if self._is_shared:
            self._stop_request = threading.Thread(target=self._ask_job_to_stop, daemon=True)
            self._stop_request.start()
        else:
            self._unwind_peers()

    def _unwind_peers(self) -> None:
        """Have the peers run their handlers and `finally` blocks, and schedule their kill."""
        now, got_sigint = time.monotonic(), self._group.got_sigint()
        self._unwind_again_at = now + _UNWIND_REPEAT_SECONDS
        self._console.limit_waiting(now + _UNWIND_SECONDS)
        for child in self._alive():
            if not got_sigint:
                child.send_signal(signal.SIGINT)
            child.send_signal(UNWIND_SIGNAL)
            child.kill_at = now + _UNWIND_SECONDS

    def _kill_all(self, cause: str, status: int, job_state: str | None = None) -> None:
        """Kill every peer, and make `status` the launcher's exit status.

        `job_state` is the final state to record for the job. Without it, the kills count as
        ordinary crashes, which fail the job unless it can recover.
        """
        if not self._exit_status.recovers:
            job_state = job_state or FAILED
        self._exit_status.on_stopped(cause, status, job_state)
        for child in self._alive():
            child.kill()

    def _ask_job_to_stop(self, status: int = INTERRUPTED, cause: str = _INTERRUPT_CAUSE) -> None:
        from phoenix._cli import job_client

        token = self._plan.record.token
        with contextlib.suppress(OSError, PhoenixError):
            ask_any(
                self._publisher.addresses,
                lambda address: job_client.request_stop(address, token, status, cause),
            )

    def _react_to_events(self) -> None:
        """Act on the state after the latest events: publish the job's end, and schedule kills."""
        # Ctrl-C also ends a reader such as `tee`, and that must not cut the peers' clean-up short.
        is_unwinding = self._stop_request or self._unwind_again_at is not None
        error = None if is_unwinding else self._console.write_error
        if isinstance(error, BrokenPipeError):
            self._kill_all("", 128 + signal.SIGPIPE)
        elif error:
            self._kill_all(f"cannot write the output: {error.strerror}", 1)
        if self._interrupts and not self._is_founder:
            harm = "" if self._exit_status.recovers else ", and with them the job"
            self._console.say(f"leaving; another Ctrl-C kills these peers{harm}")
        if self._exit_status.job_state:
            self._publisher.on_end(self._exit_status.job_state, self._exit_status.cause)
        for child in filter(self._exit_status.is_left_behind, self._alive()):
            if not child.killed:
                child.kill_at = child.kill_at or time.monotonic() + _END_NOTICE_SECONDS
        if self._exit_status.failed and not self._winding_down:
            self._winding_down = True
            if any(c.ended and c.ended.get("cause") == _INTERRUPT_CAUSE for c in self._children):
                self._exit_status.on_interrupted_elsewhere()
                self._unwind_peers()
                return
            for child in self._alive():
                # The culprit gets longer, because it still has a traceback to report.
                is_culprit = self._exit_status.is_culprit(child)
                seconds = self._options.grace if is_culprit else 0
                child.kill_at = time.monotonic() + _limits.FAILURE_SECONDS + seconds

    def _run_timers(self) -> float:
        """Do everything that is due, and return the number of seconds until the next deadline."""
        now = time.monotonic()
        if self._stop_request and not self._stop_request.is_alive():
            self._stop_request = None
            self._unwind_peers()
        if self._unwind_again_at is not None and self._unwind_again_at <= now:
            self._unwind_again_at = now + _UNWIND_REPEAT_SECONDS
            for child in self._alive():
                child.send_signal(UNWIND_SIGNAL)
        for child in self._alive():
            if child.kill_at is not None and child.kill_at <= now:
                if not self._winding_down and not self._exit_status.is_left_behind(child):
                    self._exit_status.on_overdue(child, self._options.grace)
                child.kill()
        for (child, fd), due in list(self._prompts.items()):
            if due <= now:
                self._flush(child, fd)
        if self._unwind_again_at is not None:
            self._check_job_file_at = None  # the job's end is known, and the peers are cleaning up
        if self._check_job_file_at is not None and self._check_job_file_at <= now:
            self._check_other_founders(now)
        times = [self._group.run_timers(now), self._console.refresh(now), self._check_job_file_at]
        times += [*self._prompts.values(), self._unwind_again_at]
        times.append(now + _STOP_REQUEST_POLL_SECONDS if self._stop_request else None)
        times += [child.kill_at for child in self._alive()]
        return min([_LONGEST_WAIT_SECONDS, *(due - now for due in times if due is not None)])

    def _check_other_founders(self, now: float) -> None:
        """Kill the local peers if the job file says that another launcher has ended the job.

        Founders wait for each other. A founder that exits before it has connected tells no peer, so
        the rest would wait for ever, and only the job file shows what happened. The polling backs
        off as the job gets older.
        """
        self._check_job_file_at = now + max(_limits.FAILURE_SECONDS, (now - self._began_at) / 2)
        waiting = [child for child in self._alive() if child.ended is None]
        state = self._recorded_end or self._publisher.recorded_end()
        if state == FINISHED and not any(child.running for child in waiting):
            return  # the program may never call phoenix.run
        if state and waiting and self._recorded_end:
            cause = f"another launcher of this job has {state}; see its output"
            self._kill_all(cause, os.EX_TEMPFAIL if state == STOPPED else 1, state)
        elif state:
            # If the job had begun, the peers are about to hear of its end themselves. Give them
            # time to, and then check again.
            self._recorded_end, self._check_job_file_at = state, now + _END_NOTICE_SECONDS

    def _on_data(self, child: PeerProcess, stream: int, data: bytes) -> None:
        """Parse a peer's events, or forward its output, in whole lines where possible."""
        lines = child.streams[stream]
        if stream == EVENTS:
            for line in lines.feed(data).splitlines():
                with contextlib.suppress(json.JSONDecodeError):  # a forked process may write too
                    self._on_event(child, json.loads(line))
            return
        self._forward(child, stream, lines.feed(data))
        if len(lines.unfinished) > _limits.OUTPUT_LINE_BYTES:
            self._flush(child, stream)
        elif lines.unfinished and stream in self._console.terminals:
            self._prompts.setdefault((child, stream), time.monotonic() + _PROMPT_SECONDS)

    def _flush(self, child: PeerProcess, fd: int) -> None:
        self._forward(child, fd, child.streams[fd].take_unfinished())

    def _forward(self, child: PeerProcess, fd: int, data: bytes) -> None:
        if data:
            self._prompts.pop((child, fd), None)
            self._console.write(fd, data, child, child.tag if self._options.tag_output else b"")

    def _on_event(self, child: PeerProcess, event: dict[str, Any]) -> None:
        """Act on one event from a peer. The events are listed beside the `Launch` class."""
        match event["event"]:
            case "running":
                child.running = True
                self._exit_status.on_running()
            case "essential":
                child.is_essential = True
            case "member":
                child.id = event["id"]
                self._exit_status.recovers = event.get("recover", self._exit_status.recovers)
                self._publisher.on_member()
            case "dead":
                self._exit_status.on_declared_dead(event["ids"])
                for dead in filter(self._exit_status.is_left_behind, self._alive()):
                    dead.kill_at = time.monotonic() + _limits.FAILURE_SECONDS
            case "silent":
                for silent in self._alive():
                    # Believe only a peer on the same host. In a network partition, each side would
                    # otherwise have the other killed.
                    is_meant = (silent.id, silent.host) == (event["id"], child.host)
                    if is_meant and silent.ended is None and not silent.killed:
                        self._exit_status.on_unresponsive(silent, event["seconds"])
                        silent.kill()
            case "members":
                addresses = [(host, port) for host, port in event["addresses"]]
                self._publisher.on_members(event["serial"], addresses)
            case "log" if event.get("is_last") and self._exit_status.failed:
                self._final_reports.append(event["text"])
            case "log":
                self._console.log(event["text"])
            case "say":
                self._console.say(event["text"])
            case "trace" if self._options.trace:
                add_to_trace(self._options.trace, event, self._console.say)
            case "progress":
                self._console.progress(event["done"], event["total"])
            case "item":
                self._items.on_item(child, event["item"])
            case "raised":
                child.raised = event
            case "ended":
                child.ended = event
                self._console.end_progress()
                self._exit_status.on_ended(child)

    def _on_exit(self, child: PeerProcess) -> None:
        for fd in (STDOUT, STDERR):
            self._flush(child, fd)
        self._exit_status.on_exit(child)
        self._items.on_exit(child)
        if self._owner is not None:
            self._owner.on_exit(child)
        if self._items.verdict:
            self._kill_all(self._items.verdict, 1, FAILED)
