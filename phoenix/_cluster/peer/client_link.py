"""A peer's link to its cluster's client, and the standard streams that write to that link."""

import io
import os
import sys
from typing import Any

from phoenix._api.run import is_in_transport
from phoenix._cluster import messages as c
from phoenix._runtime.peer import Peer
from phoenix._transport.frame import CONTROL
from phoenix._transport.interface import PendingSend

_EVENTS_TO_SHOW = ("log", "say", "progress")


class ClientLink:
    """Sends messages to the client, from any thread. They are dropped while there is none."""

    peer: Peer  # that of the present generation

    def __init__(self) -> None:
        self.client: int | None = None  # the transport's number for the link
        self._unwritten: list[PendingSend] = []
        self._pid: int | None = None  # set once this process's output goes to the client

    def send(self, message: object) -> None:
        frame = c.to_frame(message)
        with self.peer.lock:
            if self.client is None:
                return
            pending = self.peer.transport.send(self.client, CONTROL, frame)
            if pending is not None and frame.buffers:
                self._unwritten.append(pending)

    def release_arrays(self) -> None:
        """Copy what is still to be written of the results, as the next task might change them."""
        while self._unwritten:
            if not (pending := self._unwritten.pop()).written:
                pending.detach()

    def forward_output(self) -> None:
        """From now on, send the client this process's output, and what its launcher would show.

        Output then arrives before the result that follows it, and so in the right cell.
        """
        if self._pid is not None:
            return
        self._pid, launch = os.getpid(), self.peer.launch
        to_launcher = launch.report

        def report(event: dict[str, Any]) -> None:
            if event["event"] in _EVENTS_TO_SHOW and self.client is not None:
                self.send(c.PeerEvent(event))
            else:
                to_launcher(event)

        launch.report = report
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_Stream(self, fd), "utf-8", "backslashreplace", line_buffering=True)
            for fd in (1, 2)
        )

    def write(self, fd: int, data: bytes) -> int:
        """Write output. That of a forked child or of a finalizer must keep off the link."""
        if self.client is None or os.getpid() != self._pid or is_in_transport():
            return os.write(fd, data)
        self.send(c.PeerOutput(fd, data))
        return len(data)


class _Stream(io.RawIOBase):
    def __init__(self, link: ClientLink, fd: int) -> None:
        self._link, self._fd = link, fd
        self.name = ("<stdout>", "<stderr>")[fd - 1]

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        return self._link.write(self._fd, bytes(data))


def flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
