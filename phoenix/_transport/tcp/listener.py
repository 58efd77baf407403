"""The listener: accepts connections, and runs the handshake on them."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

from phoenix import _limits
from phoenix._locks import needs_lock
from phoenix._transport.handshake import CLIENT, HOP, HOP_BYTES, Acceptor, HandshakeRefusal
from phoenix._transport.poller import READABLE, Poller, ScheduledCall
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ConnectionSettings
from phoenix._transport.tcp.sockets import SEND_FLAGS

_ACCEPTS_A_TURN: Final = 32
_EXHAUSTED: Final = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_EXHAUSTED_PAUSE_S: Final = 0.1


class _UnprovedConnection(NamedTuple):
    """An accepted connection whose dialler has not yet proved that it knows the token."""

    handshake: Acceptor
    deadline_s: float
    opening: bytearray  # the first bytes that it sent, which may be a relay ticket


class Listener:
    """Owns the listening socket, and each accepted connection until its handshake is over.

    A connection whose dialler proves the token goes to `on_proved`. One that starts with a relay
    ticket instead goes to `on_hop`. Diallers without the token are limited in time and in number,
    so they cannot keep peers out. Without a listening socket, connections come only from `admit`.
    """

    def __init__(
        self,
        poller: Poller,
        listening: socket.socket | None,
        settings: ConnectionSettings,
        on_proved: Callable[[socket.socket, Acceptor], None],
        on_hop: Callable[[socket.socket, bytes], None],
    ) -> None:
        self.listening = listening
        self.number = CLIENT  # this peer's id, which a hello may ask for
        self._poller, self._settings, self._on_proved = poller, settings, on_proved
        self._on_hop, self._lock = on_hop, poller.lock
        self._unproved: dict[socket.socket, _UnprovedConnection] = {}  # oldest first
        self._timer: ScheduledCall | None = None
        if listening is not None:
            listening.setblocking(False)
            listening.set_inheritable(False)
            sockets.keep_from_children(listening)
            poller.watch(listening, READABLE, self._accept)

    @needs_lock
    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for connection in list(self._unproved):
            self._reject(connection)
        if self.listening is not None:
            self._poller.discard(self.listening)

    @needs_lock
    def admit(self, connection: socket.socket) -> None:
        """Begin the handshake on a connection that was accepted here or came through relays."""
        if len(self._unproved) >= _limits.UNPROVED_CONNECTIONS:
            self._evict()
        settings, (_, port) = self._settings, sockets.far_end(connection) or ("", 0)
        stance, mark = settings.stance(connection), sockets.mark(connection)
        handshake = Acceptor(settings.token, self.number, stance=stance, port=port, mark=mark)
        deadline_s = time.monotonic() + _limits.HANDSHAKE_SECONDS
        self._unproved[connection] = _UnprovedConnection(handshake, deadline_s, bytearray())
        try:
            sockets.tune(connection, settings.dead_after_s)
            self._poller.watch(connection, READABLE, partial(self._read_handshake, connection))
        except OSError:
            return self._reject(connection)
        self._read_handshake(connection)
        if self._timer is None and self._unsigned():
            self._set_timer(_limits.HANDSHAKE_SECONDS)

    @needs_lock
    def _accept(self, _: int) -> None:
        assert self.listening is not None
        for _ in range(_ACCEPTS_A_TURN):
            try:
                connection = self.listening.accept()[0]
            except OSError as error:
                if error.errno in _EXHAUSTED and not self._evict():
                    # Out of descriptors. The socket stays readable, so watching it would spin.
                    self._poller.unwatch(self.listening)
                    self._set_timer(_EXHAUSTED_PAUSE_S)
                return
            self.admit(connection)

    def _read_handshake(self, connection: socket.socket, _: int = READABLE) -> None:
        """Read what has arrived of a handshake or a ticket, and pass the connection on if it is
        done.
        """
        handshake, opening = (
            self._unproved[connection].handshake,
            self._unproved[connection].opening,
        )
        is_hop = opening.startswith(HOP)
        try:
            while len(opening) < HOP_BYTES if is_hop else not handshake.proved:
                data = connection.recv(HOP_BYTES - len(opening) if is_hop else handshake.needed)
                if not data:
                    return self._reject(connection)
                opening += data[: HOP_BYTES - len(opening)]
                is_hop = opening.startswith(HOP)
                if not is_hop and (reply := handshake.receive(data)):
                    connection.send(reply, SEND_FLAGS)
        except BlockingIOError:
            return
        except OSError:
            return self._reject(connection)
        except HandshakeRefusal as refusal:
            with suppress(OSError):
                connection.send(refusal.reply, SEND_FLAGS)
                connection.recv(4 * _limits.KIB)  # unread bytes would turn the close into a reset
            return self._reject(connection)
        del self._unproved[connection]
        self._poller.unwatch(connection)
        if is_hop:
            return self._on_hop(connection, bytes(opening))
        self._on_proved(connection, handshake)

    def _unsigned(self) -> list[socket.socket]:
        """Return the connections that have not yet sent a hello signed with the token.

        Only these are closed at their deadline. A dialler that has sent one may just be busy.
        """
        return [
            sock for sock, caller in self._unproved.items() if not caller.handshake.has_signed_hello
        ]

    def _evict(self) -> bool:
        """Close the oldest connection that is still in its handshake. Return False if none is.

        Connections that have not sent a hello signed with the token go first.
        """
        oldest = next(iter(self._unsigned() or self._unproved), None)
        if oldest is not None:
            self._reject(oldest)
        return oldest is not None

    def _reject(self, connection: socket.socket) -> None:
        del self._unproved[connection]
        self._poller.discard(connection)

    def _set_timer(self, delay_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._poller.call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        """Resume accepting if that was paused, and close connections that are past their time."""
        self._timer = None
        if self.listening is not None:
            self._poller.watch(self.listening, READABLE, self._accept)
        # This end may have been the busy one, so first read whatever has arrived.
        for connection in self._unsigned():
            self._read_handshake(connection)
        for connection in self._unsigned():
            remaining_s = self._unproved[connection].deadline_s - time.monotonic()
            if remaining_s > 0:
                return self._set_timer(remaining_s)
            self._reject(connection)
