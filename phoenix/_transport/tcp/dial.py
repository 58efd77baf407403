"""Dialling: makes an outgoing connection and runs the handshake on it, without blocking.

The handshake has no deadline as long as the other end's kernel answers, since that end's process
may hold the GIL for minutes. If this end is the busy one, and the other hangs up on it, it dials
again.
"""

import errno
import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread
from time import monotonic
from typing import NamedTuple, TypeAlias

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._transport.handshake import NO_LINK, ONE_SHOT, Dialler, LinkGreeting
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ConnectionSettings, OpenConnection
from phoenix._transport.tcp.shared_memory import SegmentOffer
from phoenix._transport.tcp.sockets import SEND_FLAGS, Endpoint
from phoenix.errors import ProtocolError


class DialFailure(NamedTuple):
    """Why a dial gave no connection, and what that shows about the peer."""

    reason: str
    exited: bool = False  # the address is this machine's, and nothing listens there
    final: bool = False  # something else answers there, so dialling again is useless
    refused: bool = False  # the host, or a firewall, refused the connection


class DialRequest(NamedTuple):
    """What a dial says in its handshake: who is dialling, which peer it wants, and for what."""

    source: int
    target: int
    purpose: int = ONE_SHOT
    greeting: LinkGreeting = NO_LINK
    ring_bytes: int = 0  # if not 0, offer rings of this size to a peer on the same host


class DirectSocket(socket.socket):
    """A connection that another process has made for this one, and that passes no relay."""


OnDone: TypeAlias = Callable[[OpenConnection | DialFailure], None]


class Dial:
    """One outgoing connection, from resolving its address to the end of its handshake.

    It calls `on_done` once, from a later poll, with the open connection or the reason for the
    failure. `where` is an address, or an existing connection that leads to the other end: through
    relays, unless it is a `DirectSocket`.
    """

    def __init__(
        self,
        poller: Poller,
        settings: ConnectionSettings,
        where: Address | socket.socket,
        request: DialRequest,
        on_done: OnDone,
        connect_s: float = _limits.CONNECT_SECONDS,
    ) -> None:
        self.connected = False  # the other end's kernel has answered, and its process not yet
        self.connected_at_s = -math.inf
        self.socket: socket.socket | None = None
        self._poller, self._settings, self._request, self._on_done = (
            poller,
            settings,
            request,
            on_done,
        )
        self._connect_s = connect_s
        self._endpoints: list[Endpoint] = []  # the first is being tried
        self._offer: SegmentOffer | None = None
        self._hang_ups = 0
        self._cancelled = False
        self._address = None if isinstance(where, socket.socket) else where
        if isinstance(where, socket.socket):
            self.socket = where
            poller.watch(where, WRITABLE, self._on_connected)
        elif endpoint := sockets.numeric_endpoint(where):
            self._connect([endpoint])
        else:
            Thread(target=self._resolve, args=[where], name="phoenix resolver", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled = True
        self._hang_up()

    def _resolve(self, address: Address) -> None:
        try:
            self._poller.call_soon(partial(self._connect, sockets.resolve(address)))
        except OSError as error:
            self._fail(DialFailure(sockets.explain(error), final=error.errno is None))

    def _connect(self, endpoints: list[Endpoint]) -> None:
        if self._cancelled:
            return
        self._endpoints = endpoints
        family, where = endpoints[0]
        try:
            self.socket = socket.socket(family)
            sockets.tune(self.socket, self._settings.dead_after_s)
            sockets.limit_connecting(self.socket, self._connect_s)
            code = self.socket.connect_ex(where)
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            self._poller.watch(self.socket, WRITABLE, self._on_connected)
        except OSError as error:
            self._try_next(error)

    def _on_connected(self, _: int) -> None:
        connection, request = self.socket, self._request
        is_relayed = self._address is None and not isinstance(connection, DirectSocket)
        assert connection is not None
        try:
            if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            connection.setblocking(False)
            self._handshake = Dialler(
                self._settings.token,
                request.source,
                request.target,
                purpose=request.purpose,
                stance=self._settings.stance(connection, is_relayed=is_relayed),
                port=0 if is_relayed else connection.getsockname()[1],
                mark=sockets.mark(connection),
                greeting=request.greeting if is_relayed else self._with_offer(connection),
            )
            connection.send(self._handshake.hello, SEND_FLAGS)
            sockets.limit_connecting(connection, self._settings.dead_after_s)
        except BlockingIOError:
            return
        except (ConnectionResetError, BrokenPipeError):
            self.connected_at_s = monotonic()
            return self._dial_again()
        except OSError as error:
            return self._try_next(error)
        self.connected, self.connected_at_s = True, monotonic()
        self._poller.watch(connection, READABLE, self._on_readable)

    def _with_offer(self, connection: socket.socket) -> LinkGreeting:
        """Return the greeting, with an offer of shared memory if one is wanted and can be made."""
        greeting, size_bytes = self._request.greeting, self._request.ring_bytes
        if size_bytes and self._offer is None and sockets.is_local(connection):
            with suppress(OSError):
                self._offer = SegmentOffer(connection, size_bytes)
        return greeting._replace(segment=self._offer.name) if self._offer else greeting

    def _on_readable(self, _: int) -> None:
        connection, handshake = self.socket, self._handshake
        assert connection is not None
        try:
            while not handshake.proved:
                data = connection.recv(handshake.needed)
                if not data:
                    return self._dial_again()
                if reply := handshake.receive(data):
                    connection.send(reply, SEND_FLAGS)
            sockets.limit_connecting(connection, 0)
        except BlockingIOError:
            return
        except ConnectionError:
            return self._dial_again()
        except (OSError, ProtocolError) as error:
            return self._try_next(error)
        self.socket, self.connected = None, False
        self._poller.unwatch(connection)
        offer, is_dialled = self._close_offer(), self._address is not None
        ring = offer.channel if offer and handshake.greeting.segment == offer.name else None
        self._on_done(OpenConnection(connection, handshake, is_dialled=is_dialled, ring=ring))

    def _close_offer(self) -> SegmentOffer | None:
        offer, self._offer = self._offer, None
        if offer is not None:
            offer.close()
        return offer

    def _dial_again(self) -> None:
        """Dial again because the other end hung up during the handshake.

        The dial fails instead after several hang-ups in a row that each came soon after connecting.
        """
        self._hang_up()
        prompt = monotonic() - self.connected_at_s < _limits.HANDSHAKE_SECONDS
        self._hang_ups = self._hang_ups + 1 if prompt else 0
        if self._endpoints and self._hang_ups < _limits.DIAL_ATTEMPTS:
            self._connect(self._endpoints)
        else:
            self._fail(DialFailure("it hangs up during the handshake"))

    def _try_next(self, error: Exception) -> None:
        """Go on to the host's next address, or fail if that was the last."""
        self._hang_up()
        if len(self._endpoints) > 1:
            return self._connect(self._endpoints[1:])
        refused = isinstance(error, ConnectionRefusedError)
        exited = refused and any(map(sockets.is_vacant, self._endpoints))
        final = isinstance(error, ProtocolError)
        return self._fail(DialFailure(sockets.explain(error), exited, final, refused))

    def _fail(self, failure: DialFailure) -> None:
        where = "through a relay" if self._address is None else f"to {show_address(self._address)}"

        def report() -> None:
            if not self._cancelled:
                self._on_done(failure._replace(reason=f"cannot connect {where}: {failure.reason}"))

        self._poller.call_soon(report)

    def _hang_up(self) -> None:
        self.connected = False
        self._close_offer()
        if self.socket is not None:
            # Reset it, since the other end may have opened its link on this connection already.
            self._poller.unwatch(self.socket)
            sockets.abort(self.socket)
            self.socket = None
