"""A peer's process, here or on another host, as its launcher sees it."""

import contextlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli.bootstrap import addresses as net
from phoenix._cli.bootstrap.slurm import current_task
from phoenix._cli.launcher.cpu_binding import binding_order, bound_to, with_thread_caps
from phoenix._cli.launcher.launch_config import LaunchConfig
from phoenix._cli.options import Options
from phoenix._cli.signals import HANDLED_SIGNALS
from phoenix._runtime.cores import allowed_cpus
from phoenix.errors import PhoenixError

STDOUT, STDERR, EVENTS = 1, 2, 3  # the streams that come from a peer

# Imports make no garbage, so the collector rests until `main` has set what they made aside.
_PEER_CODE = "import gc; gc.disable(); from phoenix._cli.launcher.peer_main import main; main()"


class LineSplitter:
    """Cuts a stream into whole lines."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The lines that are now complete."""
        head, newline, tail = data.rpartition(b"\n")
        lines = self.take_unfinished() + head + newline if newline else b""
        self.unfinished += tail
        return lines

    def take_unfinished(self) -> bytes:
        data = bytes(self.unfinished)
        self.unfinished.clear()
        return data


@dataclass(eq=False)
class PeerProcess:
    pid: int
    host: str
    deliver: Callable[[int], None]  # a signal; safe in a signal handler
    id: int | None  # None until a joiner is a member
    cpus: list[int] = field(default_factory=list)  # where it may run
    streams: dict[int, LineSplitter] = field(
        default_factory=lambda: {stream: LineSplitter() for stream in (STDOUT, STDERR, EVENTS)}
    )
    running: bool = False  # it has called phoenix.run
    ended: dict[str, Any] | None = None
    raised: dict[str, Any] | None = None
    returncode: int | None = None  # negative for a signal
    lost: str | None = None  # why its host is out of reach
    kill_at: float | None = None
    killed: bool = False  # by this launcher

    def __str__(self) -> str:
        name = "a joiner" if self.id is None else f"peer {self.id}"
        return f"{name} ({self.host}, pid {self.pid})"

    @property
    def tag(self) -> bytes:
        return (f"[pid {self.pid}] " if self.id is None else f"[{self.id}] ").encode()

    @property
    def status(self) -> int:
        """As a shell would give it."""
        code = self.returncode or 0
        return 128 - code if code < 0 else code

    def describe_exit(self) -> str:
        if self.lost:
            return f"{self} was lost: {self.lost}"
        if self.raised:
            return f"{self} {self.raised['verb']} {self.raised['summary']}"
        if self.returncode is None or self.returncode >= 0:
            return f"{self} exited with status {self.status}"
        names = {int(known): known.name for known in signal.Signals}
        number = -self.returncode
        return f"{self} was killed by {names.get(number, f'signal {number}')}"

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            self.deliver(number)

    def kill(self) -> None:
        self.killed, self.kill_at = True, None
        self.send_signal(signal.SIGKILL)


@dataclass(frozen=True)
class ProcessPoller:
    """Whoever runs the loop. It calls the `data` of each key that is ready in `selector`."""

    selector: selectors.BaseSelector
    on_data: Callable[[PeerProcess, int, bytes], None]  # with the number of the stream
    on_exit: Callable[[PeerProcess], None]  # after the last of its data

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        os.set_blocking(fd, False)
        self.selector.register(fd, selectors.EVENT_READ, on_readable)

    def read(self, fd: int) -> bytes:
        """What is there, which empties the largest pipe. At its end, `fd` is no longer watched."""
        if fd not in self.selector.get_map():
            return b""
        try:
            if data := os.read(fd, _limits.MIB):
                return data
        except BlockingIOError:
            return b""
        except ConnectionError:
            pass
        self.selector.unregister(fd)
        return b""


class ProcessGroup(Protocol):
    def listen(self, host: str | None = None) -> list[Address]:
        """Bind each peer's port, so that founders know each other from the start.

        `host` is how others reach this machine, where the options do not say.
        """

    def stop_listening(self) -> None:
        """The peers will join a job after all."""

    def start(self, configs: list[LaunchConfig], poller: ProcessPoller) -> list[PeerProcess]: ...

    def run_timers(self, now: float) -> float | None:
        """Do what is due, and say when more is."""

    def close(self) -> None:
        """Leave no peer behind."""


class LocalProcessGroup:
    """Peers on this machine. `stdin` is what the first of them reads."""

    def __init__(self, options: Options, stdin: int | None = 0) -> None:
        self._options = options
        self._stdin = stdin
        self._listeners: list[socket.socket] = []
        self._streams: dict[PeerProcess, dict[int, int]] = {}

    def listen(self, host: str | None = None) -> list[Address]:
        options = self._options
        listen = options.listen or ((host, 0) if host else net.LOOPBACK)
        self._listeners = [
            net.open_listener(net.nth_address(listen, index)) for index in range(options.peers)
        ]
        if options.advertise:
            host, port = options.advertise
        elif not net.is_wildcard(listen):
            host, port = listen[0], 0
        else:
            usable = host and not net.is_loopback((host, 0)) and (":" in listen[0]) >= (":" in host)
            host, port = host if host and usable else net.outward_host(), 0
        return [
            (host, port + index if port else listener.getsockname()[1])
            for index, listener in enumerate(self._listeners)
        ]

    def stop_listening(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def start(self, configs: list[LaunchConfig], poller: ProcessPoller) -> list[PeerProcess]:
        self._poller = poller
        self._watch_for_exits()
        environment, cpus = self._assign_cores(configs[0])
        pending = []
        for config, cpu in zip(configs, cpus, strict=True):
            listener = self._listeners[config.index] if self._listeners else None
            try:
                with bound_to(cpu):
                    channel = self._spawn(config, environment, listener)
            except OSError as error:
                raise PhoenixError(
                    f"cannot start more than {config.index} peers: {error.strerror}; "
                    "see `ulimit -a`"
                ) from None
            fd = listener.fileno() if listener else None
            pending.append((channel, replace(config, launcher_pid=os.getpid(), listener_fd=fd)))
            if listener:
                listener.close()  # or its port would outlive the peer
        for channel, config in pending:
            with contextlib.suppress(ConnectionError):  # its exit will be noticed, and explained
                channel.sendall(config.encode())
            channel.detach()
        for child, streams in self._streams.items():
            for stream, fd in streams.items():
                poller.watch(fd, partial(self._read, child, stream))
        return list(self._streams)

    def run_timers(self, now: float) -> float | None:
        return None

    def close(self) -> None:
        for child in list(self._streams):
            child.kill()

    def _assign_cores(self, config: LaunchConfig) -> tuple[dict[str, str], list[int | None]]:
        peers, task = self._options.peers, current_task(os.environ)
        others = 0
        if config.founder_id is None and not task:
            others = sum(map(net.is_loopback, config.contact.addresses))
        environment = os.environ | self._options.export
        if self._options.bind_to == "none":
            cores = task.cores if task else None
            return with_thread_caps(environment, peers + others, cores), [None] * peers
        order = binding_order()
        first = task.index_on_node * peers if task else others
        cpus: list[int | None] = [order[(first + index) % len(order)] for index in range(peers)]
        return with_thread_caps(environment, 1, 1), cpus

    def _spawn(
        self, config: LaunchConfig, environment: Mapping[str, str], listener: socket.socket | None
    ) -> socket.socket:
        """Start a peer, which waits for its briefing on the socket returned."""
        channel, far_end = socket.socketpair()
        pipes = {STDOUT: os.pipe(), STDERR: os.pipe()}
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, pipes[fd][1], fd) for fd in pipes]
        if config.index or self._stdin is None:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        elif self._stdin:
            actions.append((os.POSIX_SPAWN_DUP2, self._stdin, 0))
        far_end.set_inheritable(True)
        if listener:
            listener.set_inheritable(True)
        # -u: nothing is left in a buffer when a peer is killed.
        # -P: files in the working directory cannot shadow the runtime's imports.
        argv = [sys.executable, "-u", "-P", "-c", _PEER_CODE, str(far_end.fileno())]
        argv.append(config.script.name)  # for `ps`
        with far_end:
            pid = os.posix_spawn(
                argv[0], argv, environment, file_actions=actions, setsigmask=HANDLED_SIGNALS
            )
        for _, write_end in pipes.values():
            os.close(write_end)
        child = PeerProcess(
            pid, socket.gethostname(), partial(_send_signal, pid), config.founder_id
        )
        # Events come first, so that a line is tagged with an id that was reported before it.
        self._streams[child] = {EVENTS: channel.fileno()} | {fd: pipes[fd][0] for fd in pipes}
        child.cpus = sorted(allowed_cpus(pid))
        return channel

    def _watch_for_exits(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        self._poller.watch(read_end, partial(self._reap, read_end))
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

    def _read(self, child: PeerProcess, stream: int) -> None:
        if data := self._poller.read(self._streams[child][stream]):
            self._poller.on_data(child, stream, data)

    def _reap(self, wakeups: int) -> None:
        self._poller.read(wakeups)
        by_pid = {child.pid: child for child in self._streams if child.returncode is None}
        with contextlib.suppress(ChildProcessError):
            # As process 1 of a container, the launcher inherits every orphan too.
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := by_pid.get(found[0]):
                    child.returncode = os.waitstatus_to_exitcode(found[1])
                    # Its own children may hold the pipes, so do not wait for their end.
                    for stream in self._streams[child]:
                        self._read(child, stream)
                    self._poller.on_exit(child)


def _send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
