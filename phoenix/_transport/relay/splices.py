"""Splices: a relay's copying of bytes between the two hops of a circuit.

`Splice` copies in the transport's polls, and so needs the GIL. With the C extension, a thread that
never takes the GIL copies by the same rules. `Splices` chooses between the two.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final, TypeAlias

from phoenix import _limits, _native
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.tcp.sockets import SEND_FLAGS

if _native.IS_COMPILED:
    from phoenix._native import _datapath

# A relay reads no more until it has written this much, so a slow receiver slows the sender.
_HELD_BYTES: Final = 256 * _limits.KIB
_READS_A_TURN: Final = 4

OnEnd: TypeAlias = Callable[["AnySplice"], None]


class Splices:
    """Makes the splices of one relay. The extension's thread starts with the first of them."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._thread: _SplicingThread | None = None

    def join(self, one: socket.socket, other: socket.socket, on_end: OnEnd) -> AnySplice:
        """Splice two sockets that the poller does not watch. `on_end` is called once both close."""
        if _native.IS_COMPILED:
            with suppress(OSError):  # the process can have no more threads or descriptors
                self._thread = self._thread or _SplicingThread(self._poller)
                return _NativeSplice(self._thread, one, other, on_end)
        return Splice(self._poller, one, other, on_end)

    def close(self) -> None:
        """End the thread. Every splice must have been closed."""
        if self._thread is not None:
            self._thread.close()
            self._thread = None


class _SplicingThread:
    """The extension's thread. It wakes the poller when a splice is over, to have it closed."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self.splices: dict[socket.socket, _NativeSplice] = {}  # by the first of their sockets
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        try:
            self.splicer = _datapath.Splicer(self._wakeup_writer.fileno(), _HELD_BYTES)
        except OSError:
            self._wakeup_reader.close()
            self._wakeup_writer.close()
            raise
        poller.watch(self._wakeup_reader, READABLE, self._on_wakeup)

    def close(self) -> None:
        self.splicer.close()
        self._poller.discard(self._wakeup_reader)
        self._wakeup_writer.close()

    def _on_wakeup(self, _: int) -> None:
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(_limits.RELAYED_CONNECTIONS)
        for hop in self.splicer.list_ended():
            if splice := self.splices.get(hop):
                splice.close()


class _NativeSplice:
    """As `Splice`, but the extension's thread does the copying."""

    def __init__(
        self, thread: _SplicingThread, one: socket.socket, other: socket.socket, on_end: OnEnd
    ) -> None:
        self._thread, self._one, self._other, self._on_end = thread, one, other, on_end
        thread.splicer.add(one, other)
        thread.splices[one] = self

    def close(self) -> None:
        del self._thread.splices[self._one]
        self._thread.splicer.remove(self._one)
        self._one.close()
        self._other.close()
        self._on_end(self)


class _SpliceDirection:
    """Copies bytes one way. What a broken source had already sent is still passed on."""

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
        """Copy one read's bytes from the source to the sink. Return True if more may be waiting."""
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
        except OSError:  # the other direction will find the sink broken, and tell the source
            count = len(self.held)
        self.held = self.held[count:] or memoryview(b"")


class Splice:
    """Joins two hops by copying bytes both ways. A relay never looks at those bytes."""

    def __init__(
        self,
        poller: Poller,
        one: socket.socket,
        other: socket.socket,
        on_end: OnEnd,
    ) -> None:
        self._poller, self._on_end = poller, on_end
        self._sockets = one, other
        self._directions = _SpliceDirection(one, other), _SpliceDirection(other, one)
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
            self._directions[side].move()
        if mask != READABLE:
            self._directions[1 - side].move()
        if all(direction.ended for direction in self._directions):
            self.close()
        else:
            self._watch()

    def _watch(self) -> None:
        for side, connection in enumerate(self._sockets):
            outward, inward = self._directions[side], self._directions[1 - side]
            mask = 0 if outward.held or outward.ended else READABLE
            mask |= WRITABLE if inward.held else 0
            if mask == self._masks[side]:
                continue
            self._masks[side] = mask
            if mask:
                self._poller.watch(connection, mask, self._handlers[side])
            else:  # or a hang-up would be reported over and over
                self._poller.unwatch(connection)


AnySplice: TypeAlias = Splice | _NativeSplice
