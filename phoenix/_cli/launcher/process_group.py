"""A launcher's peers as processes: starting them, reading their output and reaping them.

`ProcessGroup` is the interface that the launcher's loop uses. `LocalProcessGroup` implements it for
this machine, and remote/ssh.py implements it for other hosts. A group here is simply a launcher's
set of peers, and not a POSIX process group.
"""

import contextlib
import os
import resource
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
from phoenix._cli.launcher.orphans import OrphanKiller
from phoenix._cli.options import Options
from phoenix._cli.signals import HANDLED_SIGNALS, UNWIND_SIGNAL
from phoenix._runtime.host.cores import allowed_cpus
from phoenix.errors import PhoenixError

STDOUT, STDERR, EVENTS = 1, 2, 3  # a peer's streams; EVENTS carries lines of JSON for the launcher

# A peer starts by running this. Imports create no garbage, so the collector stays off until `main`
# has frozen the imported objects.
_PEER_CODE = "import gc; gc.disable(); from phoenix._cli.peer.peer_main import main; main()"
# Some programs close every possible descriptor in a loop, so the limit is not raised without bound.
_DESCRIPTORS = 65536


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, for this process and the peers that it will start."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # the system may allow fewer than `hard`
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class LineSplitter:
    """Buffers a byte stream and gives it back in whole lines."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Add `data`, and return the lines that it completes, joined together."""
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
    """What a launcher knows about one of its peer processes, on this host or another."""

    pid: int
    host: str
    deliver: Callable[[int], None]  # sends the process a signal; safe in a signal handler
    id: int | None  # None until a joiner is a member
    cpus: list[int] = field(default_factory=list)  # the CPUs on which the process may run
    streams: dict[int, LineSplitter] = field(
        default_factory=lambda: {stream: LineSplitter() for stream in (STDOUT, STDERR, EVENTS)}
    )
    running: bool = False  # whether the program has called phoenix.run
    is_essential: bool = False  # the job cannot recover from its loss
    # The peer's "ended" and "raised" events, once it has sent them.
    ended: dict[str, Any] | None = None
    raised: dict[str, Any] | None = None
    returncode: int | None = None  # None while the process runs; negative if a signal killed it
    lost: str | None = None  # the reason, if the ssh connection to its host was lost
    # The monotonic time at which the launcher will kill the process if it is still running.
    kill_at: float | None = None
    killed: bool = False  # whether this launcher has killed it

    def __str__(self) -> str:
        name = "a joiner" if self.id is None else f"peer {self.id}"
        return f"{name} ({self.host}, pid {self.pid})"

    @property
    def tag(self) -> bytes:
        """The prefix that --tag-output puts on this peer's lines."""
        return (f"[pid {self.pid}] " if self.id is None else f"[{self.id}] ").encode()

    @property
    def status(self) -> int:
        """The exit status as a shell would report it, which is 128 + N after signal N."""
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
    """Connects a process group to the event loop that supervises it.

    The group registers its descriptors with `selector`, each with a callback as the key's `data`.
    The loop calls those callbacks when the descriptors are readable, and the group then reports to
    the loop through `on_data` and `on_exit`.
    """

    selector: selectors.BaseSelector
    on_data: Callable[[PeerProcess, int, bytes], None]  # the int is STDOUT, STDERR or EVENTS
    on_exit: Callable[[PeerProcess], None]  # called after the last of the peer's data

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        os.set_blocking(fd, False)
        self.selector.register(fd, selectors.EVENT_READ, on_readable)

    def read(self, fd: int) -> bytes:
        """Read what is available without blocking. At end of file, stop watching `fd`.

        One read is large enough to empty the largest pipe.
        """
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
    """The peers of one launcher, wherever they run."""

    def listen(self, host: str | None = None) -> list[Address]:
        """Bind a port for each peer before it starts, and return the addresses to advertise.

        This lets the founders know each other's addresses from the start. `host` is the address by
        which others reach this machine, and is used if the options give none.
        """

    def stop_listening(self) -> None:
        """Close the ports that `listen` bound, because the peers will join an existing job."""

    def start(self, configs: list[LaunchConfig], poller: ProcessPoller) -> list[PeerProcess]:
        """Start one peer for each config, and report their output and exits through `poller`."""

    def run_timers(self, now: float) -> float | None:
        """Do any periodic work that is due, and return the time at which to be called again."""

    def got_sigint(self) -> bool:
        """Return whether a SIGINT has reached the peers as well as the launcher."""

    def close(self) -> None:
        """Kill any peers that are still running."""


class LocalProcessGroup:
    """A process group on this machine.

    The first peer reads from the descriptor `stdin`, unless that is None. The others read
    /dev/null.
    """

    def __init__(self, options: Options, stdin: int | None = 0) -> None:
        self._options = options
        self._stdin = stdin
        self._listeners: list[socket.socket] = []
        self._streams: dict[PeerProcess, dict[int, int]] = {}
        self._orphans: OrphanKiller | None = None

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
            # The peers listen on every interface. Advertise `host` unless it is loopback, or is
            # IPv6 while they listen only on IPv4.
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
        try:
            self._orphans = OrphanKiller()
        except OSError as error:
            raise PhoenixError(f"cannot start peers: {error.strerror}; see `ulimit -a`") from None
        pending = []
        for config, cpu in zip(configs, cpus, strict=True):
            listener = self._listeners[config.index] if self._listeners else None
            try:
                marker = self._orphans.marker(len(self._streams))
                with bound_to(cpu):
                    channel = self._spawn(config, environment | marker, listener)
            except OSError as error:
                raise PhoenixError(
                    f"cannot start more than {config.index} peers: {error.strerror}; "
                    "see `ulimit -a`"
                ) from None
            fd = listener.fileno() if listener else None
            pending.append((channel, replace(config, launcher_pid=os.getpid(), listener_fd=fd)))
            if listener:
                listener.close()  # otherwise the port would stay open after the peer exits
        # A send can block until its peer reads, so start all the peers before sending to any.
        for channel, config in pending:
            with contextlib.suppress(ConnectionError):  # a dead peer is reported when it is reaped
                channel.sendall(config.encode())
            channel.detach()
        for child, streams in self._streams.items():
            for stream, fd in streams.items():
                poller.watch(fd, partial(self._read, child, stream))
        return list(self._streams)

    def run_timers(self, now: float) -> float | None:
        return None

    def got_sigint(self) -> bool:
        return self._orphans is not None and self._orphans.group_got_sigint()

    def close(self) -> None:
        alive = [child for child in list(self._streams) if child.returncode is None]
        for child in alive:
            child.kill()
        if self._orphans:
            if alive:
                self._orphans.kill_descendants()
            self._orphans.dismiss_watchdog()

    def _assign_cores(self, config: LaunchConfig) -> tuple[dict[str, str], list[int | None]]:
        """Return the peers' environment, and the CPU to bind each peer to (None for no binding).

        Other peers on this machine are allowed for: those of Slurm's other tasks or, when joining,
        the members that listen on loopback.
        """
        peers, task = self._options.peers, current_task(os.environ)
        others = 0
        if config.founder_id is None and not task:
            others = sum(map(net.is_loopback, config.contact.addresses))
        environment = os.environ | self._options.export
        if self._options.bind_to == "none":
            cores = task.cores if task else None
            # If these peers start the job alone, they run all of its ranks.
            is_alone = config.founder_id is not None and len(config.contact.addresses) == peers
            processes = max(peers + others, is_alone * (self._options.ranks or 0))
            return with_thread_caps(environment, processes, cores), [None] * peers
        order = binding_order()
        first = task.index_on_node * peers if task else others
        cpus: list[int | None] = [order[(first + index) % len(order)] for index in range(peers)]
        return with_thread_caps(environment, 1, 1), cpus

    def _spawn(
        self, config: LaunchConfig, environment: Mapping[str, str], listener: socket.socket | None
    ) -> socket.socket:
        """Start one peer, and return the socket on which it waits for its launch config."""
        channel, far_end = socket.socketpair()
        pipes = {STDOUT: os.pipe(), STDERR: os.pipe()}
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, pipes[fd][1], fd) for fd in pipes]
        if config.index or self._stdin is None:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        elif self._stdin:
            actions.append((os.POSIX_SPAWN_DUP2, self._stdin, 0))
        # The peer holds the reading ends of its own pipes. If the launcher is killed, a print then
        # cannot fail in the moment before the peer dies, which would be the program's own error.
        passed = [far_end.fileno(), *(read_end for read_end, _ in pipes.values())]
        for fd in passed:
            os.set_inheritable(fd, True)
        if listener:
            listener.set_inheritable(True)
        # -u: nothing is left in a buffer when a peer is killed.
        # -P: files in the working directory cannot shadow the runtime's imports.
        argv = [sys.executable, *self._options.interpreter_flags, "-u", "-P", "-c", _PEER_CODE]
        argv += [",".join(map(str, passed)), config.script.name]  # the name is for `ps`
        mask = (*HANDLED_SIGNALS, UNWIND_SIGNAL)
        with far_end:
            pid = os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsigmask=mask)
        for read_end, write_end in pipes.values():
            os.set_inheritable(read_end, False)
            os.close(write_end)
        child = PeerProcess(
            pid, socket.gethostname(), partial(_send_signal, pid), config.founder_id
        )
        # Events are read before output, so that a joiner's lines are tagged with an id that it
        # reported before writing them.
        self._streams[child] = {EVENTS: channel.fileno()} | {fd: pipes[fd][0] for fd in pipes}
        child.cpus = sorted(allowed_cpus(pid))
        return channel

    def _watch_for_exits(self) -> None:
        """Make SIGCHLD wake the event loop, by the self-pipe trick."""
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        self._poller.watch(read_end, partial(self._reap, read_end))
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

    def _read(self, child: PeerProcess, stream: int) -> None:
        if data := self._poller.read(self._streams[child][stream]):
            self._poller.on_data(child, stream, data)

    def _reap(self, wakeups: int) -> None:
        """Collect every child that has exited, and report each peer after its remaining output."""
        self._poller.read(wakeups)
        by_pid = {child.pid: child for child in self._streams if child.returncode is None}
        with contextlib.suppress(ChildProcessError):
            # As process 1 of a container, the launcher inherits every orphan too.
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := by_pid.get(found[0]):
                    child.returncode = os.waitstatus_to_exitcode(found[1])
                    # Read once and do not wait for end of file, because the peer's own children may
                    # still hold the pipes open.
                    for stream in self._streams[child]:
                        self._read(child, stream)
                    if self._orphans and (child.returncode or (child.running and not child.ended)):
                        self._orphans.kill_descendants(list(self._streams).index(child))
                    self._poller.on_exit(child)


def _send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
