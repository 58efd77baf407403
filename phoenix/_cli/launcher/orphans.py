"""Kills the processes that a dead peer leaves behind.

Peers stay in the launcher's POSIX process group, so that they can read its terminal. Their
descendants are therefore found by a variable that they inherit, which Linux shows in /proc.
"""

import contextlib
import glob
import os
import signal
import socket

from phoenix import _limits

_ASK_FOR_SIGINT, _DISMISS = b"?", b"."
# This helper exits by itself after the others, and then frees their semaphores and shared memory.
_RESOURCE_TRACKER = b"from multiprocessing.resource_tracker import main"


class OrphanKiller:
    """Kills the descendants of one dead peer, or those of all the peers if the launcher is killed.

    For the second case it starts a watchdog process, which waits for the launcher's socket to
    close.
    """

    def __init__(self) -> None:
        # The name is unique, so that it survives in the peers of a launcher that a peer starts.
        self._variable = f"_PHOENIX_PEER_{os.urandom(8).hex()}"
        self._watchdog, far_end = socket.socketpair()
        self._watchdog.settimeout(_limits.FAILURE_SECONDS)
        if pid := os.fork():
            far_end.close()
            os.waitpid(pid, 0)
            return
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            # The watchdog must not keep the launcher's ports, locks and output open.
            for fd in set(map(int, os.listdir("/dev/fd"))) - {far_end.fileno()}:
                with contextlib.suppress(OSError):  # the listing's own descriptor has gone
                    os.close(fd)
            if not os.fork():  # so that the launcher's only children are its peers
                self._watch(far_end)
        finally:
            os._exit(0)

    def marker(self, index: int) -> dict[str, str]:
        """Return the variable to add to the environment of the peer with this index."""
        return {self._variable: str(index)}

    def kill_descendants(self, index: int | None = None) -> None:
        """Kill every process that has the marker of this peer, or by default of any peer."""
        kill_marked(self._variable, "" if index is None else f"{index};")

    def group_got_sigint(self) -> bool:
        """Return whether the whole POSIX process group was sent SIGINT, as it is by a terminal.

        The watchdog is in that group and blocks the signal, so the signal is then pending there.
        """
        with contextlib.suppress(OSError):
            self._watchdog.sendall(_ASK_FOR_SIGINT)
            return self._watchdog.recv(1) == b"\1"
        return False

    def dismiss_watchdog(self) -> None:
        with contextlib.suppress(OSError), self._watchdog:
            self._watchdog.sendall(_DISMISS)

    def _watch(self, launcher: socket.socket) -> None:
        request = b""
        with contextlib.suppress(OSError):
            while (request := launcher.recv(1)) == _ASK_FOR_SIGINT:
                launcher.sendall(bytes([signal.SIGINT in signal.sigpending()]))
        if request != _DISMISS:
            self.kill_descendants()


def kill_marked(variable: str, start: str = "") -> None:
    """Kill every process in whose environment the value of `variable` begins with `start`."""
    entry = f"{variable}={start}".encode()
    seen: set[str] = set()
    is_done = False
    while not is_done:  # a process may start another just before it is killed
        is_done = True
        for folder in set(glob.glob("/proc/[0-9]*")) - seen:
            seen.add(folder)
            with contextlib.suppress(OSError):
                is_marked = entry in _read(f"{folder}/environ").replace(b"\0", b";")
                if is_marked and _RESOURCE_TRACKER not in _read(f"{folder}/cmdline"):
                    is_done = False
                    os.kill(int(os.path.basename(folder)), signal.SIGKILL)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
