"""Network namespaces: one that has only loopback, and a pair that stand for two hosts.

The first contains the rivals that probe outside addresses, and lets every side have the same TCP.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import harness

GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1  # of netdevice(7)
REQUEST = struct.Struct("16sH22x")
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # each namespace has its own


def command(*program: object) -> list[str]:
    """For a Python program in a new namespace. The program must begin with `enter`."""
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    with harness.running([*unshare, "true"], stderr=subprocess.STDOUT) as trial:
        complaint, _ = trial.communicate()
    if trial.returncode:
        raise harness.NotRun(f"no network namespace could be made ({complaint.strip()})")
    return [*unshare, *harness.python_command(*program)]


def run(*program: object, env: dict[str, str] | None = None) -> harness.Figures:
    with tempfile.TemporaryDirectory() as home:  # Ray and Dask leave files behind
        return harness.run(command(*program), env={"HOME": home, "TMPDIR": home, **(env or {})})


def enter() -> None:
    """Bring loopback up, but exit unless the namespace is new: there, every interface is down."""
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            answer = fcntl.ioctl(handle, GET_FLAGS, REQUEST.pack(name.encode(), 0))
            if REQUEST.unpack(answer)[1] & UP:
                sys.exit(f"{name} is up; run this under `unshare --net`")
        fcntl.ioctl(handle, SET_FLAGS, REQUEST.pack(b"lo", UP))
    with suppress(OSError):
        CONGESTION_CONTROL.write_text("reno")


@dataclass(frozen=True)
class Host:
    """A namespace, which lasts as long as the process that holds it."""

    pid: int
    address: str

    @property
    def prefix(self) -> list[str]:
        """A command that follows this runs in the namespace."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def ip(self, arguments: str) -> None:
        harness.output_of([*self.prefix, "ip", *arguments.split()])


@contextmanager
def _host(address: str) -> Iterator[Host]:
    hold = command("-c", "import isolation; isolation.enter(); print(flush=True); input()")
    with harness.running(hold, stdin=subprocess.PIPE, cwd=harness.FOLDER) as holder:
        if not holder.stdout.readline():
            raise harness.NotRun("no network namespace could be made")
        yield Host(holder.pid, address)


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """Two new namespaces, joined to each other by a virtual cable and to nothing else."""
    with _host("10.77.0.1") as first, _host("10.77.0.2") as second:
        first.ip(f"link add eth0 type veth peer name eth0 netns {second.pid}")
        for host in first, second:
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
        yield first, second


def congestion_control() -> str:
    try:
        return CONGESTION_CONTROL.read_text().strip()
    except OSError:
        return "the system's congestion control"
