"""Makes a connection along a route: a new *leg* beside each line, and a splice at each relay.

A leg is dialled by the end that dialled the line, and begins with a ticket that was sent on that
line and is good once. So only peers can make a peer relay, and only to another peer.

    upstream                                downstream
    "open", ticket, route        ->
                                 <-         "come", ticket     (if upstream is the one to dial)
    LEG, ticket                  <->                           (on the new connection)
    "never", ticket              <->                           (either gives up)

The last node sends one byte back along the chain, and then treats it as any call at its door.
"""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from phoenix import _limits
from phoenix._transport.handshake import LEG, LEG_BYTES
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.relay.control_link import Line
from phoenix._transport.relay.link_state import Route
from phoenix._transport.relay.splice import Splice
from phoenix._transport.tcp import sockets

_TICKET_BYTES: Final = LEG_BYTES - len(LEG)
_ARRIVED: Final = b"\x8b"


@dataclass
class _Hop:
    line: Line
    on_done: Callable[[socket.socket | None], None]
    leg: socket.socket | None = None  # while it connects


class Chains:
    def __init__(
        self,
        poller: Poller,
        node: int,
        dead_after_s: float,
        line_to: Callable[[int], Line | None],
        on_arrival: Callable[[socket.socket, Route], None],
    ) -> None:
        self.poller, self._dead_after_s = poller, dead_after_s
        self._node, self._line_to, self._on_arrival = node, line_to, on_arrival
        self._hops: dict[str, _Hop] = {}
        self._splices: dict[Splice, tuple[Line, Line]] = {}

    @property
    def is_carrying(self) -> bool:
        return bool(self._splices)

    def extend(self, route: Route, on_done: Callable[[socket.socket | None], None]) -> str | None:
        """Make the leg to the next node, and give its ticket. None: there is no line to it."""
        line = self._line_to(route[route.index(self._node) + 1])
        if line is None:
            return None
        ticket = os.urandom(_TICKET_BYTES).hex()
        self._hops[ticket] = _Hop(line, on_done)
        line.say("open", ticket, route)
        return ticket

    def cancel(self, ticket: str) -> None:
        if hop := self._take(ticket):
            hop.line.say("never", ticket)

    def hear(self, line: Line, word: str, ticket: str, route: Route = ()) -> None:
        if word == "open":
            if (
                len(self._hops) + len(self._splices) >= _limits.RELAYED_CONNECTIONS
                or self._node not in route
            ):
                return line.say("never", ticket)
            self._hops[ticket] = _Hop(line, partial(self._go_on, line, tuple(route)))
            if line.door is None:
                return line.say("come", ticket)
        if word == "never":
            self._fail(ticket)
        elif ticket in self._hops:
            self._dial(ticket)

    def on_leg(self, leg: socket.socket, opening: bytes) -> None:
        if hop := self._take(opening[len(LEG) :].hex()):
            hop.on_done(leg)
        else:
            leg.close()

    def lose(self, line: Line, closed: bool) -> None:
        """A process that ends closes its legs too, after its last words. A silent host cannot."""
        for ticket in [ticket for ticket, hop in self._hops.items() if hop.line is line]:
            self._fail(ticket)
        for splice, lines in list(self._splices.items()):
            if line in lines and not closed:
                splice.close()

    def close(self) -> None:
        for ticket in list(self._hops):
            self._fail(ticket)
        for splice in list(self._splices):
            splice.close()

    def _take(self, ticket: str) -> _Hop | None:
        hop = self._hops.pop(ticket, None)
        if hop and hop.leg:
            self.poller.discard(hop.leg)
        return hop

    def _fail(self, ticket: str) -> None:
        if hop := self._take(ticket):
            hop.on_done(None)

    def _dial(self, ticket: str) -> None:
        hop = self._hops[ticket]
        if hop.line.door is None or hop.leg is not None:
            return
        family, where = hop.line.door
        with suppress(OSError):
            hop.leg = socket.socket(family)
            sockets.tune(hop.leg, self._dead_after_s)
            sockets.limit_connecting(hop.leg, _limits.CONNECT_SECONDS)
            if hop.leg.connect_ex(where) in (0, errno.EINPROGRESS):
                return self.poller.watch(hop.leg, WRITABLE, partial(self._on_connected, ticket))
        hop.line.abort()

    def _on_connected(self, ticket: str, _: int) -> None:
        hop = self._hops[ticket]
        leg = hop.leg
        assert leg is not None
        try:
            leg.send(LEG + bytes.fromhex(ticket), sockets.SEND_FLAGS)
            sockets.limit_connecting(leg, 0)
        except BlockingIOError:
            return
        except OSError:
            return hop.line.abort()  # it promises a way that is no longer there
        del self._hops[ticket]
        self.poller.unwatch(leg)
        hop.on_done(leg)

    def _go_on(self, line: Line, route: Route, leg: socket.socket | None) -> None:
        if leg is None:
            return
        if route[-1] == self._node:
            with suppress(OSError):  # reading will tell
                leg.send(_ARRIVED, sockets.SEND_FLAGS)
            return self._on_arrival(leg, route)

        def join(onward: socket.socket | None) -> None:
            if onward is None:
                self.poller.discard(leg)
            else:
                self.poller.unwatch(leg)
                self._splices[Splice(self.poller, leg, onward, self._drop)] = line, onward_line

        def give_up(_: int) -> None:
            if _peek(leg) is not None:  # nothing is sent before the chain is whole: a hang-up
                self.cancel(ticket or "")
                self.poller.discard(leg)

        ticket = self.extend(route, join)
        if ticket is None:
            return leg.close()
        onward_line = self._hops[ticket].line
        self.poller.watch(leg, READABLE, give_up)

    def _drop(self, splice: Splice) -> None:
        del self._splices[splice]


class Chain:
    """The first node's view. `on_done` gets a connection to the last node's door, or None."""

    def __init__(
        self, chains: Chains, route: Route, on_done: Callable[[socket.socket | None], None]
    ) -> None:
        self.route = route
        self._chains, self._poller, self._on_done = chains, chains.poller, on_done
        self._leg: socket.socket | None = None
        self._ticket = chains.extend(route, self._on_leg)

    def cancel(self) -> None:
        if self._ticket is not None:
            self._chains.cancel(self._ticket)
        if self._leg is not None:
            self._poller.discard(self._leg)
            self._leg = None

    def _on_leg(self, leg: socket.socket | None) -> None:
        self._leg = leg
        if leg is None:
            self._on_done(None)
        else:
            self._poller.watch(leg, READABLE, self._on_readable)

    def _on_readable(self, _: int) -> None:
        leg = self._leg
        assert leg is not None
        if (heard := _peek(leg)) == _ARRIVED:
            leg.recv(1)
            self._leg = None
            self._poller.unwatch(leg)
            self._on_done(leg)
        elif heard is not None:
            self.cancel()
            self._on_done(None)


def _peek(leg: socket.socket) -> bytes | None:
    try:
        return leg.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
