"""A TCP connection whose handshake is over, and the settings with which connections are made."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

from phoenix._transport.flat_frame import Piece
from phoenix._transport.handshake import NO_TLS, WANTS_TLS, WILLING, Acceptor, Dialler
from phoenix._transport.tcp import sockets

if TYPE_CHECKING:
    from phoenix._native._datapath import SharedChannel, TlsChannel

# A channel as the C extension uses it. A number is the descriptor of a socket without TLS.
NativeChannel: TypeAlias = "SharedChannel | TlsChannel | int"


class ByteChannel(Protocol):
    """What moves a link's bytes: a socket, a `TlsSocket`, a `TlsChannel` or a `SharedChannel`.

    Each method moves as many bytes as it can at once, and raises BlockingIOError if it can move
    none. A read of no bytes means that the other end has closed the channel.
    """

    def send(self, data: Piece, flags: int, /) -> int: ...

    def sendmsg(self, pieces: Sequence[Piece], ancillary: tuple[()], flags: int, /) -> int: ...

    def recv(self, most_bytes: int, /) -> bytes: ...

    def recv_into(self, gap: memoryview, /) -> int: ...


@dataclass(frozen=True)
class ConnectionSettings:
    """The job's settings that apply to every connection."""

    token: str = field(repr=False)
    tls: bool
    dead_after_s: float

    def stance(self, raw: socket.socket, *, is_relayed: bool = False) -> int:
        """Return what this end says about TLS in the handshake on `raw`.

        That is NO_TLS if TLS is turned off, WILLING (use TLS only if the other end wants it) if the
        connection stays on this machine, and otherwise WANTS_TLS.
        """
        if not self.tls:
            return NO_TLS
        return WILLING if sockets.is_local(raw) and not is_relayed else WANTS_TLS


class OpenConnection:
    """A connection whose other end has proved the token, with what the handshake found out.

    This takes over the handshake's TLS session, so an acceptor must have made its welcome already.
    """

    def __init__(
        self,
        raw: socket.socket,
        handshake: Dialler | Acceptor,
        *,
        is_dialled: bool = False,
        ring: SharedChannel | None = None,
    ) -> None:
        self.raw = raw
        self.ring = ring  # if both ends have agreed to put their bytes in shared memory
        self.channel: ByteChannel = ring or raw
        self.native: NativeChannel | None = ring or raw.fileno()
        # If the channel reads ahead, this says whether it holds bytes that the poller cannot see.
        self.has_buffered: Callable[[], bool] | None = None
        if handshake.cipher is not None:
            from phoenix._transport import tls  # commands start sooner without `ssl`

            self.channel = encrypted = tls.encrypted_channel(raw, handshake.cipher)
            self.has_buffered = encrypted.has_buffered
            self.native = None if isinstance(encrypted, tls.TlsSocket) else encrypted
        self.greeting = handshake.greeting
        self.is_direct = handshake.is_direct  # no proxy or relay is in between
        self.is_local = sockets.is_local(raw)
        self.is_dialled = is_dialled  # this end dialled the other end's own address
        self.far_end = sockets.far_end(raw)


def send_welcome(raw: socket.socket, message: bytes) -> bool:
    """Send the handshake's last message, and return False if the connection is broken.

    The failed send consumes the socket's error. A later read then shows an orderly close, even if
    the connection was reset.
    """
    try:
        raw.send(message, sockets.SEND_FLAGS)
    except OSError:
        return False
    return True
