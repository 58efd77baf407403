"""Starts the `phoenix-run` processes of a cluster, from the options of `Cluster`."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from phoenix._cluster import LAUNCHER_VARIABLE, MANY_RUNS, PROGRAM
from phoenix.errors import UsageError

_LAUNCHER_CODE = "from phoenix._cli.launcher.cluster_launcher import main; main()"
# These options also apply to the peers that `scale` adds,
_FOR_EVERY_LAUNCHER = "grace weight transport no_tls dead_after evict_after export bind_to verbose"
# these only if they go to a host,
_FOR_HOSTS = "ssh remote_python remote_dir"
# and these only to the first peers.
_FOR_FIRST_LAUNCHER = "job_file hosts hostfile map_by listen advertise min_peers metrics trace"
_FOR_ONE_RUN = "recover checkpoint_every"
_NO_TIMED_CHECKPOINTS_S = 86400

_running: WeakSet["LauncherProcess"] = WeakSet()


def check_options(options: Mapping[str, Any], kind: str) -> None:
    """Refuse names that are not a cluster's options. The launcher checks their values."""
    known = f"{_FOR_EVERY_LAUNCHER} {_FOR_HOSTS} {_FOR_FIRST_LAUNCHER}".split()
    known += [] if kind == MANY_RUNS else _FOR_ONE_RUN.split()
    for name in options.keys() - known:
        if name == "recover" and options[name]:
            continue
        if name in _FOR_ONE_RUN.split():
            raise UsageError(
                "a Cluster always recovers, from a checkpoint after each run, so leave out "
                f"{name}; phoenix.run(main, peers=N) takes that option"
            )
        if name in ("checkpoint_dir", "resume", "allow_changed"):
            raise UsageError(f"{name} needs a program in a file; run that with phoenix-run")
        raise TypeError(f"there is no option {name!r}; these are: {', '.join(sorted(known))}")


def founder_arguments(peers: int | None, options: Mapping[str, Any], kind: str) -> list[str]:
    if kind == MANY_RUNS:
        options = {**options, "recover": True, "checkpoint_every": _NO_TIMED_CHECKPOINTS_S}
    return [*_flags({**options, "peers": peers}), *_program(kind)]


def joiner_arguments(peers: int, host: str | None, options: Mapping[str, Any]) -> list[str]:
    names = f"{_FOR_EVERY_LAUNCHER} {_FOR_HOSTS if host else ''}".split()
    shared = {name: options[name] for name in names if name in options}
    own = {"join": options["job_file"], "peers": peers, "hosts": host}
    return [*_flags(shared | own), *_program(MANY_RUNS)]


def _program(kind: str) -> list[str]:
    """The last argument lets a user tell several clusters apart in `phoenix status`."""
    return ["-m", PROGRAM, kind, f"of-pid-{os.getpid()}"]


def choose_hosts(count: int, slots: Counter[str], used: Counter[str]) -> Counter[str]:
    """Return how many of `count` new peers each host gets, filling the emptiest first."""
    added = Counter[str]()
    for _ in range(count):
        added[min(slots, key=lambda host: (used[host] + added[host] + 1) / slots[host])] += 1
    return added


def _flags(options: Mapping[str, Any]) -> list[str]:
    """Spell options as the flags of the same names."""
    flags = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None or value is False:
            continue
        if value is True or name == "verbose":
            flags += [flag] * int(value)
        elif name == "export":
            pairs = isinstance(value, Mapping) and [f"{key}={value[key]}" for key in value]
            words = [value] if isinstance(value, str) else pairs or value
            flags += [f"{flag}={word}" for word in words]
        elif name == "hosts" and isinstance(value, Mapping):
            flags.append(f"{flag}={','.join(f'{host}:{value[host]}' for host in value)}")
        elif name == "hosts" and not isinstance(value, str):
            flags.append(f"{flag}={','.join(value)}")
        else:
            flags.append(f"{flag}={value}")
    return flags


class LauncherProcess:
    """One launcher. It kills its peers when `channel` closes, as it does if this process dies."""

    def __init__(self, number: int, arguments: list[str], peers: int = 0) -> None:
        self.number, self.peers = number, peers
        self.host: str | None = None  # the ssh host of a joiner's peers
        self.report: dict[str, Any] | None = None  # what it has said of the job that it starts
        self.arrived: set[int] = set()  # its peers that have become members
        self.last_words = b""  # the end of its standard error
        self.channel, far_end = socket.socketpair()
        command = [sys.executable, "-P", "-c", _LAUNCHER_CODE, str(far_end.fileno())]
        command += [f"--export={LAUNCHER_VARIABLE}={number}", *arguments]
        with far_end:
            # In a session of its own, the launcher does not get the Ctrl-C of the user's terminal.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        assert self.process.stdout is not None and self.process.stderr is not None
        self.pipes = {1: self.process.stdout, 2: self.process.stderr}
        self._unread = b""
        self._exited: list[int | None] = []  # the ids of its peers that have, or None without one
        _running.add(self)

    @property
    def has_joiners(self) -> bool:
        """Whether some of its peers may yet become members, or it has yet to say why none has."""
        gone = sum(peer not in self.arrived for peer in self._exited)
        return len(self.arrived) + gone < self.peers or bool(self.peers and not self.arrived)

    def read_channel(self) -> bool:
        """Read what the launcher has sent. Return False if it has exited."""
        data = self.channel.recv(1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for report in map(json.loads, lines):
            if "exited" in report:
                self._exited.append(report["exited"])
            else:
                self.report = report
        return bool(data)

    def kill_peers(self) -> None:
        self.channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.channel.close()
        for pipe in self.pipes.values():
            pipe.close()

    def error(self) -> str:
        """Why the launcher, which has exited, did so."""
        text = self.last_words.decode(errors="replace").strip()
        text = text.rpartition("phoenix-run: error: ")[2].replace("phoenix-run: ", "")
        return text or f"their launcher exited with status {self.process.returncode}"


def _close_channels() -> None:
    """Keep a forked child from holding the peers alive after its parent has died."""
    for launcher in _running:
        launcher.channel.close()


os.register_at_fork(after_in_child=_close_channels)
