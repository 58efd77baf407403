"""A launcher's loop: start the peers, pass on what they say, and see them all end."""

import contextlib
import json
import os
import selectors
import signal
import time
from functools import partial
from types import FrameType
from typing import Any

from phoenix import limits
from phoenix.cli.addresses import is_loopback
from phoenix.cli.briefing import Briefing
from phoenix.cli.child import SIGNALS, Child, LineReader, spawn
from phoenix.cli.console import Console
from phoenix.cli.cores import with_thread_caps
from phoenix.cli.jobfile import FAILED, STOPPED
from phoenix.cli.options import Options
from phoenix.cli.publisher import Publisher
from phoenix.cli.rendezvous import Plan
from phoenix.cli.verdict import Verdict
from phoenix.errors import PhoenixError

INTERRUPTED = 128 + signal.SIGINT
# On a terminal, a line that is still unfinished after this long is shown, as it may be a prompt.
_PROMPT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 3600.0  # selectors overflow on very long ones


class Supervisor:
    def __init__(self, options: Options, plan: Plan, console: Console) -> None:
        self._options = options
        self._plan = plan
        self._console = console
        self._founding = bool(plan.listeners)
        self._launcher = os.urandom(8).hex()
        self._children: list[Child] = []
        self._verdict = Verdict(self._children, console.say, console.log)
        self._publisher = Publisher(plan, self._launcher, console.say)
        self._selector = selectors.DefaultSelector()
        self._prompts: dict[tuple[Child, int], float] = {}  # when to show unfinished lines
        self._interrupts = 0
        self._winding_down = False

    def run(self) -> int:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            self._listen_to_signals()
            self._start_peers()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            while self._alive():
                for key, _ in self._selector.select(self._run_timers()):
                    key.data()
                self._settle()
            self._console.end_progress()
            status = self._verdict.conclude()
            self._settle()
            return status
        finally:
            for child in self._alive():
                child.kill()
            self._publisher.close()

    def _alive(self) -> list[Child]:
        return [child for child in self._children if child.returncode is None]

    def _start_peers(self) -> None:
        options, plan = self._options, self._plan
        neighbours = 0 if self._founding else sum(map(is_loopback, plan.listing.addresses))
        environment = with_thread_caps(os.environ, options.peers + neighbours)
        briefings = []
        for index in range(options.peers):
            listener = plan.listeners[index] if self._founding else None
            try:
                child = spawn(plan.script.name, environment, index, listener)
            except OSError as error:
                raise PhoenixError(
                    f"cannot start more than {index} peers: {error.strerror}; see `ulimit -a`"
                ) from None
            self._children.append(child)
            identity = self._launcher, os.getpid(), index, listener.fileno() if listener else None
            briefings.append(Briefing(options, plan.script, plan.contact, *identity))
            if listener:
                listener.close()  # or its port would outlive the peer
        for child, briefing in zip(self._children, briefings, strict=True):
            child.brief(briefing.encode())
            self._watch(child.events.fd, partial(self._read_events, child))
            for fd, reader in child.outputs.items():
                self._watch(reader.fd, partial(self._read_output, child, fd))

    def _watch(self, fd: int, on_readable: object) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def _listen_to_signals(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        self._watch(read_end, partial(self._reap, read_end))
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Acts at once, but prints nothing: the loop may be blocked in a write."""
        self._interrupts += number == signal.SIGINT
        if self._interrupts > (0 if self._founding else 1):
            self._kill_all("interrupted", INTERRUPTED, FAILED)
        elif self._founding and not any(child.running for child in self._children):
            self._kill_all("stopped before the job began", os.EX_TEMPFAIL, STOPPED)
        else:
            overdue = time.monotonic() + self._options.grace + limits.OVERDUE_SECONDS
            for child in self._alive():
                child.send_signal(signal.SIGTERM)
                child.kill_at = child.kill_at or overdue

    def _kill_all(self, cause: str, status: int, job_state: str) -> None:
        self._verdict.on_stopped(cause, status, job_state)
        for child in self._alive():
            child.kill()

    def _settle(self) -> None:
        """Act on what the last events have shown."""
        if isinstance(error := self._console.write_error, BrokenPipeError):
            self._kill_all("", 128 + signal.SIGPIPE, FAILED)
        elif error:
            self._kill_all(f"cannot write the output: {error.strerror}", 1, FAILED)
        if self._interrupts and not self._founding:
            self._console.say("leaving; another Ctrl-C kills these peers, and with them the job")
        if self._verdict.job_state:
            self._publisher.on_end(self._verdict.job_state)
        if self._verdict.failed and not self._winding_down:
            self._winding_down = True
            for child in self._alive():
                patient = self._verdict.is_culprit(child)  # it has a traceback to give
                seconds = self._options.grace if patient else 0
                child.kill_at = time.monotonic() + limits.FAILURE_SECONDS + seconds

    def _run_timers(self) -> float:
        """Do what is due, and say how long it is until more is."""
        now = time.monotonic()
        for child in self._alive():
            if child.kill_at is not None and child.kill_at <= now:
                if not self._winding_down:
                    self._verdict.on_overdue(child, self._options.grace)
                child.kill()
        for (child, fd), due in list(self._prompts.items()):
            if due <= now:
                self._flush(child, fd)
        times = [self._console.refresh(now), *self._prompts.values()]
        times += [child.kill_at for child in self._alive()]
        return min([_LONGEST_WAIT_SECONDS, *(due - now for due in times if due is not None)])

    def _read(self, reader: LineReader) -> bytes:
        if reader.at_end:
            return b""
        lines = reader.read()
        if reader.at_end:
            self._selector.unregister(reader.fd)
        return lines

    def _read_output(self, child: Child, fd: int) -> None:
        reader = child.outputs[fd]
        self._pass_on(child, fd, self._read(reader))
        if len(reader.unfinished) > limits.OUTPUT_LINE_BYTES:
            self._flush(child, fd)
        elif reader.unfinished and fd in self._console.terminals:
            self._prompts.setdefault((child, fd), time.monotonic() + _PROMPT_SECONDS)

    def _flush(self, child: Child, fd: int) -> None:
        self._pass_on(child, fd, child.outputs[fd].take_unfinished())

    def _pass_on(self, child: Child, fd: int, data: bytes) -> None:
        if data:
            self._prompts.pop((child, fd), None)
            self._console.write(fd, data, child, child.tag if self._options.tag_output else b"")

    def _read_events(self, child: Child) -> None:
        for line in self._read(child.events).splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # a forked process may write too
                self._on_event(child, json.loads(line))

    def _on_event(self, child: Child, event: dict[str, Any]) -> None:
        match event["event"]:
            case "running":
                child.running = True
                self._verdict.on_running()
            case "member":
                child.id = event["id"]
                self._publisher.on_member()
            case "members":
                addresses = [(host, port) for host, port in event["addresses"]]
                self._publisher.on_members(event["serial"], addresses)
            case "log":
                self._console.log(event["text"])
            case "say":
                self._console.say(event["text"])
            case "progress":
                self._console.progress(event["done"], event["total"])
            case "raised":
                child.raised = event
            case "ended":
                child.ended = event
                self._console.end_progress()
                self._verdict.on_ended(child)

    def _reap(self, wakeups: int) -> None:
        os.read(wakeups, 4096)
        by_pid = {child.pid: child for child in self._alive()}
        with contextlib.suppress(ChildProcessError):
            # As process 1 of a container, the launcher inherits every orphan too.
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := by_pid.get(found[0]):
                    child.returncode = os.waitstatus_to_exitcode(found[1])
                    self._on_exit(child)

    def _on_exit(self, child: Child) -> None:
        """Takes what is there rather than wait for the pipes' end: its children may hold them."""
        self._read_events(child)
        for fd in child.outputs:
            self._read_output(child, fd)
            self._flush(child, fd)
        self._verdict.on_exit(child)
