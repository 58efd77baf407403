"""A socket that encrypts, with the methods of a plain one.

It differs in two ways. After a send that took less than it was given, the next must begin with
the rest. And a reader must go on while `is_buffering`, as the kernel knows nothing of those bytes.
"""

import socket
import ssl
from collections.abc import Sequence
from typing import Final

from phoenix import _limits
from phoenix._transport.framing import Piece
from phoenix._transport.tls import Cipher

# Many records to a system call, yet few enough to stay in the processor's cache.
_BLOCK_BYTES: Final = 128 * _limits.KIB
_RECORD_BYTES: Final = 16 * _limits.KIB


class SecureSocket:
    def __init__(self, raw: socket.socket, cipher: Cipher) -> None:
        self.raw = raw
        self.fileno, self.close = raw.fileno, raw.close
        self._incoming, self._outgoing = cipher.incoming, cipher.outgoing
        self._session = cipher.session
        self._unsent: Piece = b""  # records that the kernel has not taken
        self._sealed_bytes = 0  # what those stand for

    @property
    def is_buffering(self) -> bool:
        return bool(self._incoming.pending or self._session.pending())

    def send(self, data: Piece, flags: int = 0) -> int:
        return self.sendmsg([data], (), flags)

    def sendall(self, data: Piece) -> None:
        """For a socket that blocks."""
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]

    def sendmsg(self, pieces: Sequence[Piece], _: tuple[()], flags: int) -> int:
        """Bytes count as sent only when their records are wholly with the kernel."""
        done, total = 0, sum(map(len, pieces))
        try:
            while done < total:
                if not self._sealed_bytes:
                    self._seal(pieces, done)
                while (count := self.raw.send(self._unsent, flags)) < len(self._unsent):
                    self._unsent = memoryview(self._unsent)[count:]
                done += self._sealed_bytes
                self._unsent, self._sealed_bytes = b"", 0
        except BlockingIOError:
            if not done:
                raise
        return done

    def recv(self, most_bytes: int) -> bytes:
        while self.is_buffering or self._pull():
            try:
                return self._session.read(min(most_bytes, _RECORD_BYTES))
            except ssl.SSLWantReadError:
                pass
        return b""

    def recv_into(self, gap: memoryview) -> int:
        read, done, size = self._session.read, 0, len(gap)
        while not done and (self.is_buffering or self._pull()):
            try:
                while done < size:
                    count: int = read(size - done, gap[done:])  # type: ignore[assignment]
                    if not count:
                        return done
                    done += count
            except ssl.SSLWantReadError:
                pass
        return done

    def _pull(self) -> bool:
        """False at the end of the connection."""
        return bool(self._incoming.write(self.raw.recv(_BLOCK_BYTES)))

    def _seal(self, pieces: Sequence[Piece], skipped: int) -> None:
        room = _BLOCK_BYTES
        small: list[Piece] = []  # to share records
        for piece in pieces:
            if skipped >= len(piece):
                skipped -= len(piece)
                continue
            part = memoryview(piece)[skipped : skipped + room]
            skipped, room = 0, room - len(part)
            if len(part) < _RECORD_BYTES:
                small.append(part)
            else:
                self._write_together(small)
                self._session.write(part)
            if not room:
                break
        self._write_together(small)
        self._unsent, self._sealed_bytes = self._outgoing.read(), _BLOCK_BYTES - room

    def _write_together(self, pieces: list[Piece]) -> None:
        if pieces:
            self._session.write(b"".join(pieces))
            pieces.clear()
