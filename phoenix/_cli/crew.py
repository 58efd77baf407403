"""A launcher's peers as processes: starting them, and hearing what they write and how they end."""

import contextlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from phoenix import _limits
from phoenix._address import Address
from phoenix._cli import addresses as net
from phoenix._cli.briefing import Briefing
from phoenix._cli.child import EVENTS, SIGNALS, STDERR, STDOUT, Child
from phoenix._cli.cores import binding_order, bound_to, with_thread_caps
from phoenix._cli.options import Options
from phoenix._cli.slurm import current_task
from phoenix._runtime.cores import allowed_cpus
from phoenix.errors import PhoenixError

# Imports make no garbage, so the collector rests until `main` has set what they made aside.
_PEER_CODE = "import gc; gc.disable(); from phoenix._cli.peer import main; main()"


@dataclass(frozen=True)
class Watcher:
    """Whoever runs the loop. It calls the `data` of each key that is ready in `selector`."""

    selector: selectors.BaseSelector
    on_data: Callable[[Child, int, bytes], None]  # with the number of the stream
    on_exit: Callable[[Child], None]  # after the last of its data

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


class Crew(Protocol):
    def listen(self, host: str | None = None) -> list[Address]:
        """Bind each peer's port, so that founders know each other from the start.

        `host` is how others reach this machine, where the options do not say.
        """

    def stop_listening(self) -> None:
        """The peers will join a job after all."""

    def start(self, briefings: list[Briefing], watcher: Watcher) -> list[Child]: ...

    def tend(self, now: float) -> float | None:
        """Do what is due, and say when more is."""

    def close(self) -> None:
        """Leave no peer behind."""


class LocalCrew:
    """Peers on this machine. `stdin` is what the first of them reads."""

    def __init__(self, options: Options, stdin: int | None = 0) -> None:
        self._options = options
        self._stdin = stdin
        self._listeners: list[socket.socket] = []
        self._streams: dict[Child, dict[int, int]] = {}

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

    def start(self, briefings: list[Briefing], watcher: Watcher) -> list[Child]:
        self._watcher = watcher
        self._listen_for_exits()
        environment, cpus = self._share_cores(briefings[0])
        letters = []
        for briefing, cpu in zip(briefings, cpus, strict=True):
            listener = self._listeners[briefing.index] if self._listeners else None
            try:
                with bound_to(cpu):
                    channel = self._spawn(briefing, environment, listener)
            except OSError as error:
                raise PhoenixError(
                    f"cannot start more than {briefing.index} peers: {error.strerror}; "
                    "see `ulimit -a`"
                ) from None
            fd = listener.fileno() if listener else None
            letters.append((channel, replace(briefing, launcher_pid=os.getpid(), listener_fd=fd)))
            if listener:
                listener.close()  # or its port would outlive the peer
        for channel, briefing in letters:
            with contextlib.suppress(ConnectionError):  # its exit will be noticed, and explained
                channel.sendall(briefing.encode())
            channel.detach()
        for child, streams in self._streams.items():
            for stream, fd in streams.items():
                watcher.watch(fd, partial(self._read, child, stream))
        return list(self._streams)

    def tend(self, now: float) -> float | None:
        return None

    def close(self) -> None:
        for child in list(self._streams):
            child.kill()

    def _share_cores(self, briefing: Briefing) -> tuple[dict[str, str], list[int | None]]:
        peers, task = self._options.peers, current_task(os.environ)
        others = 0
        if briefing.number is None and not task:
            others = sum(map(net.is_loopback, briefing.contact.addresses))
        environment = os.environ | self._options.export
        if self._options.bind_to == "none":
            cores = task.cores if task else None
            return with_thread_caps(environment, peers + others, cores), [None] * peers
        order = binding_order()
        first = task.place_on_node * peers if task else others
        cpus: list[int | None] = [order[(first + index) % len(order)] for index in range(peers)]
        return with_thread_caps(environment, 1, 1), cpus

    def _spawn(
        self, briefing: Briefing, environment: Mapping[str, str], listener: socket.socket | None
    ) -> socket.socket:
        """Start a peer, which waits for its briefing on the socket returned."""
        channel, far_end = socket.socketpair()
        pipes = {STDOUT: os.pipe(), STDERR: os.pipe()}
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, pipes[fd][1], fd) for fd in pipes]
        if briefing.index or self._stdin is None:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        elif self._stdin:
            actions.append((os.POSIX_SPAWN_DUP2, self._stdin, 0))
        far_end.set_inheritable(True)
        if listener:
            listener.set_inheritable(True)
        # -u: nothing is left in a buffer when a peer is killed.
        # -P: files in the working directory cannot shadow the runtime's imports.
        argv = [sys.executable, "-u", "-P", "-c", _PEER_CODE, str(far_end.fileno())]
        argv.append(briefing.script.name)  # for `ps`
        with far_end:
            pid = os.posix_spawn(
                argv[0], argv, environment, file_actions=actions, setsigmask=SIGNALS
            )
        for _, write_end in pipes.values():
            os.close(write_end)
        child = Child(pid, socket.gethostname(), partial(_signal, pid), briefing.number)
        # Events come first, so that a line is tagged with an id that was reported before it.
        self._streams[child] = {EVENTS: channel.fileno()} | {fd: pipes[fd][0] for fd in pipes}
        child.cpus = sorted(allowed_cpus(pid))
        return channel

    def _listen_for_exits(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        self._watcher.watch(read_end, partial(self._reap, read_end))
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

    def _read(self, child: Child, stream: int) -> None:
        if data := self._watcher.read(self._streams[child][stream]):
            self._watcher.on_data(child, stream, data)

    def _reap(self, wakeups: int) -> None:
        self._watcher.read(wakeups)
        by_pid = {child.pid: child for child in self._streams if child.returncode is None}
        with contextlib.suppress(ChildProcessError):
            # As process 1 of a container, the launcher inherits every orphan too.
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := by_pid.get(found[0]):
                    child.returncode = os.waitstatus_to_exitcode(found[1])
                    # Its own children may hold the pipes, so do not wait for their end.
                    for stream in self._streams[child]:
                        self._read(child, stream)
                    self._watcher.on_exit(child)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
