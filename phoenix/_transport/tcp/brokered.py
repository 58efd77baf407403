"""Lets a process that has no port of its own make links, through the peer that started it.

The ranks of a resumable job are such processes. A rank asks its peer, the *broker*, for a
connection to another rank. The broker connects to the other rank's peer as it would for a link of
its own, directly or through relays. Each peer then passes its end of the connection to its rank, as
a file descriptor. So ranks reach each other wherever their peers do, and no byte of theirs goes
through a peer. The ranks run the ordinary handshake on the connection, and ask for a new one if it
breaks.
"""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from phoenix import _limits
from phoenix._address import Address
from phoenix._transport.poller import READABLE, Poller
from phoenix._transport.relay.relays import Relays
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.dial import Dial, DialFailure, DirectSocket, OnDone
from phoenix._transport.tcp.listener import Listener
from phoenix._transport.tcp.reconnector import ConnectAttempt, MakeDial
from phoenix._transport.tcp.transport import TcpTransport

# The datagrams between a rank and its broker. A request is a rank's number. What the broker sends
# is a kind and a rank's number, with a descriptor unless no connection could be made.
REQUEST: Final = struct.Struct("<q")
_DELIVERY: Final = struct.Struct("<Bq")
INCOMING, DIRECT, RELAYED = range(3)
_NO_ADDRESS: Final[Address] = ("127.0.0.1", 0)  # for links whose connections the broker makes


def deliver(channel: socket.socket, kind: int, rank: int, connection: socket.socket | None) -> None:
    """As the broker, pass a connection to the rank at the other end of `channel`, and close it.

    If the rank has died or cannot take it now, the rank that asked will ask again.
    """
    with suppress(OSError):
        fds = [connection.fileno()] if connection else []
        socket.send_fds(channel, [_DELIVERY.pack(kind, rank)], fds)
    if connection:
        connection.close()


def connected_pair() -> tuple[socket.socket, socket.socket]:
    """Return both ends of a TCP connection on loopback, for two ranks that share their broker."""
    with socket.create_server(_NO_ADDRESS) as server:
        dialled = socket.create_connection(server.getsockname())
        sockets.tune(dialled)  # the listener that takes the other end tunes that
        while True:
            accepted, source = server.accept()
            if source == dialled.getsockname():
                return dialled, accepted
            accepted.close()


class _BrokeredAttempt:
    """One attempt to connect: it waits for the broker's connection, and runs a dial over that."""

    def __init__(self, poller: Poller, rank: int, make: MakeDial, on_done: OnDone) -> None:
        self._rank, self._make, self._on_done = rank, make, on_done
        self._dial: Dial | None = None
        self._is_waiting = True
        self._timer = poller.call_later(2 * _limits.CONNECT_SECONDS, lambda: self.take(None))

    @property
    def connected(self) -> bool:
        return self._dial is not None and self._dial.connected

    def take(self, connection: socket.socket | None) -> None:
        was_waiting, self._is_waiting = self._is_waiting, False
        self._timer.cancel()
        if was_waiting and connection:
            self._dial = self._make(self._rank, connection, self._on_done)
        elif was_waiting:
            self._on_done(DialFailure("its peer cannot be reached"))
        elif connection:
            connection.close()

    def cancel(self) -> None:
        self._is_waiting = False
        self._timer.cancel()
        if self._dial is not None:
            self._dial.cancel()


class _BrokerClient(Relays):
    """Takes the place of the relays in a rank, and gets every connection from the broker."""

    def attach(self, channel: socket.socket) -> None:
        self._channel = channel
        self._latest: dict[int, _BrokeredAttempt] = {}  # by rank
        channel.setblocking(False)
        self._poller.watch(channel, READABLE, self._on_delivery)

    def connect(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> ConnectAttempt:
        attempt = self._latest[peer] = _BrokeredAttempt(self._poller, peer, make, on_done)
        try:
            self._channel.send(REQUEST.pack(peer))
        except OSError:
            self._poller.call_soon(lambda: attempt.take(None))
        return attempt

    def _on_delivery(self, _: int) -> None:
        try:
            data, fds, *_rest = socket.recv_fds(self._channel, _DELIVERY.size, 1)
        except OSError:
            return
        kind, rank = _DELIVERY.unpack(data)
        cls: Callable[..., socket.socket] = DirectSocket if kind == DIRECT else socket.socket
        connection = cls(fileno=fds[0]) if fds else None
        if connection:
            connection.set_inheritable(False)
            sockets.keep_from_children(connection)
        if kind != INCOMING:
            self._latest[rank].take(connection)
        elif connection:
            self._admit(connection)


class BrokeredTransport(TcpTransport):
    """The transport of one rank of `size`. `channel` is its datagram socket to the broker."""

    _RELAYS = _BrokerClient

    def __init__(
        self,
        token: str,
        channel: socket.socket,
        rank: int,
        size: int,
        *,
        tls: bool,
        dead_after_s: float,
        shared_memory: bool = True,
    ) -> None:
        super().__init__(token, tls=tls, dead_after_s=dead_after_s, shared_memory=shared_memory)
        self.fd = self._poller.fd  # readable when a poll would find something to do
        assert isinstance(self.relays, _BrokerClient)
        with self._lock:
            self._listener = Listener(
                self._poller, None, self.settings, self._on_proved, lambda hop, _: hop.close()
            )
            self.relays.attach(channel)
        self.identify(rank)
        for other in range(size):
            if other != rank:
                self.introduce(other, _NO_ADDRESS)
