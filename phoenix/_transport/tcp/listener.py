"""The listening port, and the connections on it that have not yet proved the token."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

from phoenix import _limits
from phoenix._transport.handshake import GUEST, LEG, LEG_BYTES, Acceptor, Refusal
from phoenix._transport.poller import READABLE, Alarm, Poller
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Terms
from phoenix._transport.tcp.sockets import SEND_FLAGS

_ACCEPTS_A_TURN: Final = 32
_EXHAUSTED: Final = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_EXHAUSTED_PAUSE_S: Final = 0.1


class _Caller(NamedTuple):
    handshake: Acceptor
    deadline_s: float
    opening: bytearray  # its first bytes


class Door:
    def __init__(
        self,
        poller: Poller,
        listener: socket.socket,
        terms: Terms,
        on_proved: Callable[[socket.socket, Acceptor], None],
        on_leg: Callable[[socket.socket, bytes], None],
    ) -> None:
        self.listener = listener
        self.number = GUEST  # of the peer that answers
        self._poller, self._terms, self._on_proved = poller, terms, on_proved
        self._on_leg = on_leg
        self._callers: dict[socket.socket, _Caller] = {}  # oldest first
        self._alarm: Alarm | None = None
        listener.setblocking(False)
        listener.set_inheritable(False)
        sockets.keep_from_children(listener)
        poller.watch(listener, READABLE, self._accept)

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        for connection in list(self._callers):
            self._turn_away(connection)
        self._poller.discard(self.listener)

    def admit(self, connection: socket.socket) -> None:
        """Hear out a caller, on a connection that was accepted here or made in some other way."""
        if len(self._callers) >= _limits.UNPROVED_CONNECTIONS:
            self._evict()
        terms, (_, port) = self._terms, sockets.far_end(connection) or ("", 0)
        stance, mark = terms.stance(connection), sockets.mark(connection)
        handshake = Acceptor(terms.token, self.number, stance=stance, port=port, mark=mark)
        deadline_s = time.monotonic() + _limits.HANDSHAKE_SECONDS
        self._callers[connection] = _Caller(handshake, deadline_s, bytearray())
        try:
            sockets.tune(connection, terms.dead_after_s)
            self._poller.watch(connection, READABLE, partial(self._listen_to, connection))
        except OSError:
            return self._turn_away(connection)
        self._listen_to(connection)
        if self._alarm is None and self._strangers():
            self._set_alarm(_limits.HANDSHAKE_SECONDS)

    def _accept(self, _: int) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                connection = self.listener.accept()[0]
            except OSError as error:
                if error.errno in _EXHAUSTED and not self._evict():
                    # The listener stays readable, so watching it would spin.
                    self._poller.unwatch(self.listener)
                    self._set_alarm(_EXHAUSTED_PAUSE_S)
                return
            self.admit(connection)

    def _listen_to(self, connection: socket.socket, _: int = READABLE) -> None:
        handshake, opening = self._callers[connection].handshake, self._callers[connection].opening
        is_leg = opening.startswith(LEG)
        try:
            while len(opening) < LEG_BYTES if is_leg else not handshake.proved:
                data = connection.recv(LEG_BYTES - len(opening) if is_leg else handshake.needed)
                if not data:
                    return self._turn_away(connection)
                opening += data[: LEG_BYTES - len(opening)]
                is_leg = opening.startswith(LEG)
                if not is_leg and (reply := handshake.receive(data)):
                    connection.send(reply, SEND_FLAGS)
        except BlockingIOError:
            return
        except OSError:
            return self._turn_away(connection)
        except Refusal as refusal:
            with suppress(OSError):
                connection.send(refusal.reply, SEND_FLAGS)
                connection.recv(4 * _limits.KIB)  # unread bytes would turn the close into a reset
            return self._turn_away(connection)
        del self._callers[connection]
        self._poller.unwatch(connection)
        if is_leg:
            return self._on_leg(connection, bytes(opening))
        self._on_proved(connection, handshake)

    def _strangers(self) -> list[socket.socket]:
        """Callers with a deadline. One whose hello was signed may just be busy."""
        return [sock for sock, caller in self._callers.items() if not caller.handshake.vouched]

    def _evict(self) -> bool:
        oldest = next(iter(self._strangers() or self._callers), None)
        if oldest is not None:
            self._turn_away(oldest)
        return oldest is not None

    def _turn_away(self, connection: socket.socket) -> None:
        del self._callers[connection]
        self._poller.discard(connection)

    def _set_alarm(self, delay_s: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._poller.call_later(delay_s, self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm = None
        self._poller.watch(self.listener, READABLE, self._accept)
        # This end may have been the busy one, so hear each out first.
        for connection in self._strangers():
            self._listen_to(connection)
        for connection in self._strangers():
            remaining_s = self._callers[connection].deadline_s - time.monotonic()
            if remaining_s > 0:
                return self._set_alarm(remaining_s)
            self._turn_away(connection)
