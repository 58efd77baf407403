"""Two connections made into one. The bytes are never looked at: they are the two ends' own."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from phoenix import _limits
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.tcp.sockets import SEND_FLAGS

# No more is read until this has been written, so a slow receiver slows the sender.
_HELD_BYTES: Final = 256 * _limits.KIB
_READS_A_TURN: Final = 4


class _Flow:
    """One direction. A broken source still has its last words passed on."""

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source, sink
        self.held = memoryview(b"")
        self.ended = False

    def move(self) -> None:
        with suppress(BlockingIOError):
            if self.held:
                self._write()
            for _ in range(_READS_A_TURN):
                if self.held or self.ended or not self._read():
                    return

    def _read(self) -> bool:
        """Say whether there may be more."""
        try:
            data = self._source.recv(_HELD_BYTES)
        except BlockingIOError:
            raise
        except OSError:
            data = b""
        if data:
            self.held = memoryview(data)
            self._write()
        else:
            self.ended = True
            with suppress(OSError):
                self._sink.shutdown(socket.SHUT_WR)
        return len(data) == _HELD_BYTES

    def _write(self) -> None:
        try:
            count = self._sink.send(self.held, SEND_FLAGS)
        except BlockingIOError:
            raise
        except OSError:  # the other flow finds the sink broken, and says so to the source
            count = len(self.held)
        self.held = self.held[count:] or memoryview(b"")


class Splice:
    def __init__(
        self,
        poller: Poller,
        one: socket.socket,
        other: socket.socket,
        on_end: Callable[["Splice"], None],
    ) -> None:
        self._poller, self._on_end = poller, on_end
        self._sockets = one, other
        self._flows = _Flow(one, other), _Flow(other, one)
        self._handlers = (
            lambda mask: self._on_ready(0, mask),
            lambda mask: self._on_ready(1, mask),
        )
        self._masks = [0, 0]
        self._watch()

    def close(self) -> None:
        for connection in self._sockets:
            self._poller.discard(connection)
        self._on_end(self)

    def _on_ready(self, side: int, mask: int) -> None:
        if mask != WRITABLE:
            self._flows[side].move()
        if mask != READABLE:
            self._flows[1 - side].move()
        if all(flow.ended for flow in self._flows):
            self.close()
        else:
            self._watch()

    def _watch(self) -> None:
        for side, connection in enumerate(self._sockets):
            outward, inward = self._flows[side], self._flows[1 - side]
            mask = 0 if outward.held or outward.ended else READABLE
            mask |= WRITABLE if inward.held else 0
            if mask == self._masks[side]:
                continue
            self._masks[side] = mask
            if mask:
                self._poller.watch(connection, mask, self._handlers[side])
            else:  # or a hang-up would be reported over and over
                self._poller.unwatch(connection)
