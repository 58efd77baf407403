"""A second connection beside a link to another host, on which nothing is ever sent.

Its window is never full, so the other kernel is asked every second whether it is there. And no
byte lies unread on it, so when the other process ends it is closed in order, never reset: that
tells an exit from a firewall's reset. A peer that lives on always resets it.
"""

import socket
from collections.abc import Callable

from phoenix._transport.handshake import OPEN
from phoenix._transport.poller import READABLE, Poller
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened
from phoenix._transport.tcp.dial import Dial, Failure, OnDone


class Sentinel:
    def __init__(self, poller: Poller, on_exit: Callable[[], None]) -> None:
        self._poller, self._on_exit = poller, on_exit
        self._opened: Opened | None = None
        self._dial: Dial | None = None

    @property
    def is_absent(self) -> bool:
        return self._opened is None and self._dial is None

    def quiet_s(self) -> float | None:
        """For how long the other kernel has not answered. None without a connection."""
        raw: socket.socket | None = None
        if self._opened is not None:
            raw = self._opened.raw
        elif self._dial is not None and self._dial.connected:
            raw = self._dial.socket
        return None if raw is None else sockets.quiet_s(raw)

    def post(self, dial: Callable[[OnDone], Dial]) -> None:
        self._dial = dial(self._on_dialled)

    def adopt(self, opened: Opened) -> None:
        self.close()
        self._opened = opened
        self._poller.watch(opened.raw, READABLE, self._on_readable)

    def close(self, *, in_order: bool = False) -> None:
        if self._dial is not None:
            self._dial.cancel()
        if self._opened is not None:
            self._poller.unwatch(self._opened.raw)
            (socket.socket.close if in_order else sockets.abort)(self._opened.raw)
        self._dial = self._opened = None

    def _on_dialled(self, outcome: Opened | Failure) -> None:
        self._dial = None
        if isinstance(outcome, Opened):
            self.adopt(outcome)
            if outcome.greeting.answer != OPEN:
                self.close()

    def _on_readable(self, _: int) -> None:
        opened = self._opened
        assert opened is not None
        try:
            has_exited = not opened.raw.recv(1) and opened.is_direct
        except BlockingIOError:
            return
        except OSError:
            has_exited = False
        self.close()
        if has_exited:
            self._on_exit()
