"""Control links: the connections on which peers exchange routes and set up circuits."""

import json
from collections.abc import Callable
from typing import Any, Final

from phoenix import _limits
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import OpenConnection
from phoenix._transport.tcp.sockets import Endpoint

_PIECE_BYTES: Final = 16 * _limits.KIB


class ControlLink:
    """An authenticated connection that carries routing messages, called rows, and no frames.

    A row is one JSON list.
    `on_row` gets each row that arrives, and raises ValueError or TypeError for a bad one. `on_end`
    is told whether the other end closed the connection in order, which only an ending process does.
    """

    def __init__(
        self,
        poller: Poller,
        opened: OpenConnection,
        on_row: Callable[["ControlLink", list[Any]], None],
        on_end: Callable[["ControlLink", bool], None],
    ) -> None:
        self.raw, self.channel = opened.raw, opened.channel
        self.is_direct = opened.is_direct  # if not, an orderly close may be a proxy's doing
        self.node: int | None = None  # the node at the other end, once it has said hello
        # Where this end dialled, if it did. Hops are dialled the same way, since that way works.
        self.endpoint: Endpoint | None = None
        if opened.is_dialled:
            self.endpoint = self.raw.family, self.raw.getpeername()
        self.is_open, self._is_broken = True, False
        self._poller, self._on_row, self._on_end = poller, on_row, on_end
        self._heard, self._unsent = bytearray(), bytearray()
        poller.watch(self.raw, READABLE, self._on_ready)

    def send(self, *row: object) -> None:
        if self.is_open and not self._is_broken:
            self._unsent += json.dumps(row, separators=(",", ":")).encode() + b"\n"
            self._write()

    def abort(self) -> None:
        """Reset the connection, and call `on_end`."""
        if self.is_open:
            self.is_open = False
            self._poller.unwatch(self.raw)
            sockets.abort(self.raw)
            self._on_end(self, False)

    def close(self) -> None:
        """Close the connection gracefully, with no reset, and without calling `on_end`."""
        self.is_open = False
        self._poller.discard(self.raw)

    def _on_ready(self, mask: int) -> None:
        if mask & WRITABLE:
            self._write()
        while self.is_open and not self._is_broken:
            try:
                data = self.channel.recv(4 * _PIECE_BYTES)
            except BlockingIOError:
                return
            except OSError:
                return self.abort()
            if not data:
                self.close()
                return self._on_end(self, True)
            *rows, self._heard = (self._heard + data).split(b"\n")
            try:
                for row in rows:
                    if self.is_open:
                        self._on_row(self, json.loads(row))
            except (ValueError, TypeError, RecursionError):
                return self.abort()
            if len(self._heard) > _limits.RELAY_NOTICE_BYTES:
                return self.abort()

    def _write(self) -> None:
        try:
            while self._unsent:
                piece = bytes(self._unsent[:_PIECE_BYTES])
                del self._unsent[: self.channel.send(piece, sockets.SEND_FLAGS)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # the other end closed first, as the next read will show
            self._unsent.clear()
        except OSError:  # the send consumed the error, so a read would show an orderly close
            self._is_broken = True
            self._poller.unwatch(self.raw)
            return self._poller.call_soon(self.abort)
        mask = READABLE | WRITABLE if self._unsent else READABLE
        self._poller.watch(self.raw, mask, self._on_ready)
