"""A connection whose handshake is over, and the terms on which connections are made."""

import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from phoenix._transport.handshake import NO_TLS, WANTS_TLS, WILLING, Acceptor, Dialler
from phoenix._transport.tcp import sockets

if TYPE_CHECKING:
    from phoenix._transport.tcp.tls_socket import SecureSocket

Stream: TypeAlias = "socket.socket | SecureSocket"


@dataclass(frozen=True)
class Terms:
    token: str = field(repr=False)
    tls: bool
    dead_after_s: float

    def stance(self, raw: socket.socket, *, is_detour: bool = False) -> int:
        if not self.tls:
            return NO_TLS
        return WILLING if sockets.is_local(raw) and not is_detour else WANTS_TLS


class Opened:
    def __init__(
        self, raw: socket.socket, handshake: Dialler | Acceptor, *, is_dialled: bool = False
    ) -> None:
        self.raw = raw
        self.connection: Stream = raw
        if handshake.cipher is not None:
            from phoenix._transport.tcp import tls_socket

            self.connection = tls_socket.SecureSocket(raw, handshake.cipher)
        self.greeting = handshake.greeting
        self.is_direct = handshake.is_direct
        self.is_local = sockets.is_local(raw)
        self.is_dialled = is_dialled  # from here, to the other end's own address
        self.far_end = sockets.far_end(raw)


def welcome(raw: socket.socket, message: bytes) -> bool:
    """False if the connection is broken. Reading will then show an orderly close, never a reset."""
    try:
        raw.send(message, sockets.SEND_FLAGS)
    except OSError:
        return False
    return True
