"""Circuits: connections that follow a route through relays.

A circuit has one new TCP connection, called a *hop*, beside each control link of the route. Each
relay *splices* its two hops together, by copying bytes between them.

A hop is dialled by the end that dialled the control link. It begins with a single-use ticket that
was sent on that control link. So only a peer can make a peer relay, and only to another peer.

    upstream                                downstream
    "open", ticket, route        ->
                                 <-         "come", ticket     (if upstream is the one to dial)
    HOP, ticket                  <->                           (on the new connection)
    "never", ticket              <->                           (either gives up)

The last node sends one byte back along the circuit. It then gives the connection to its listener,
which runs the usual handshake with the first node.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from phoenix import _limits
from phoenix._transport.handshake import HOP, HOP_BYTES
from phoenix._transport.poller import READABLE, WRITABLE, Poller
from phoenix._transport.relay.control_link import ControlLink
from phoenix._transport.relay.link_state import Route
from phoenix._transport.relay.splices import AnySplice, Splices
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.sockets import SEND_FLAGS

_TICKET_BYTES: Final = HOP_BYTES - len(HOP)
_ARRIVED: Final = b"\x8b"


@dataclass
class _PendingHop:
    """A hop for which a ticket exists, but no connection yet."""

    link: ControlLink
    on_done: Callable[[socket.socket | None], None]
    hop: socket.socket | None = None  # while this end is dialling it


class CircuitSwitch:
    """This node's part in all circuits: it makes hops, and splices those that pass through."""

    def __init__(
        self,
        poller: Poller,
        node: int,
        dead_after_s: float,
        link_to: Callable[[int], ControlLink | None],
        on_arrival: Callable[[socket.socket, Route], None],
    ) -> None:
        self.poller, self._dead_after_s = poller, dead_after_s
        self._node, self._link_to, self._on_arrival = node, link_to, on_arrival
        self._pending: dict[str, _PendingHop] = {}
        self._splicing = Splices(poller)
        self._splices: dict[AnySplice, tuple[ControlLink, ControlLink]] = {}

    @property
    def is_carrying(self) -> bool:
        return bool(self._splices)

    def extend(self, route: Route, on_done: Callable[[socket.socket | None], None]) -> str | None:
        """Begin the hop to the route's next node, and return its ticket.

        `on_done` gets the hop's socket, or None if it fails. If there is no control link to that
        node, this returns None and never calls `on_done`.
        """
        link = self._link_to(route[route.index(self._node) + 1])
        if link is None:
            return None
        ticket = os.urandom(_TICKET_BYTES).hex()
        self._pending[ticket] = _PendingHop(link, on_done)
        link.send("open", ticket, route)
        return ticket

    def cancel(self, ticket: str) -> None:
        if pending := self._take(ticket):
            pending.link.send("never", ticket)

    def on_row(self, link: ControlLink, word: str, ticket: str, route: Route = ()) -> None:
        """Handle a neighbour's message about the hop with this `ticket`.

        `word` is "open" (make the hop, as part of `route`), "come" (this node is to dial it) or
        "never" (give it up).
        """
        if word == "open":
            if (
                len(self._pending) + len(self._splices) >= _limits.RELAYED_CONNECTIONS
                or self._node not in route
            ):
                return link.send("never", ticket)
            self._pending[ticket] = _PendingHop(
                link, partial(self._on_upstream_hop, link, tuple(route))
            )
            if link.endpoint is None:
                return link.send("come", ticket)
        if word == "never":
            self._fail(ticket)
        elif ticket in self._pending:
            self._dial(ticket)

    def on_hop(self, hop: socket.socket, opening: bytes) -> None:
        """Take a connection that the listener accepted, and close it unless its ticket is valid."""
        if pending := self._take(opening[len(HOP) :].hex()):
            pending.on_done(hop)
        else:
            hop.close()

    def on_link_lost(self, link: ControlLink, closed: bool) -> None:
        """Give up the hops and splices beside a control link that has ended.

        If the link was `closed` in order, its splices are left to finish: the ending process closes
        its hops too, after its last bytes. A host that has gone silent cannot do that.
        """
        for ticket in [ticket for ticket, pending in self._pending.items() if pending.link is link]:
            self._fail(ticket)
        for splice, links in list(self._splices.items()):
            if link in links and not closed:
                splice.close()

    def close(self) -> None:
        for ticket in list(self._pending):
            self._fail(ticket)
        for splice in list(self._splices):
            splice.close()
        self._splicing.close()

    def _take(self, ticket: str) -> _PendingHop | None:
        pending = self._pending.pop(ticket, None)
        if pending and pending.hop:
            self.poller.discard(pending.hop)
        return pending

    def _fail(self, ticket: str) -> None:
        if pending := self._take(ticket):
            pending.on_done(None)

    def _dial(self, ticket: str) -> None:
        pending = self._pending[ticket]
        if pending.link.endpoint is None or pending.hop is not None:
            return
        family, where = pending.link.endpoint
        with suppress(OSError):
            pending.hop = socket.socket(family)
            sockets.tune(pending.hop, self._dead_after_s)
            sockets.limit_connecting(pending.hop, _limits.CONNECT_SECONDS)
            if pending.hop.connect_ex(where) in (0, errno.EINPROGRESS):
                return self.poller.watch(pending.hop, WRITABLE, partial(self._on_connected, ticket))
        pending.link.abort()

    def _on_connected(self, ticket: str, _: int) -> None:
        pending = self._pending[ticket]
        hop = pending.hop
        assert hop is not None
        try:
            hop.send(HOP + bytes.fromhex(ticket), SEND_FLAGS)
            sockets.limit_connecting(hop, 0)
        except BlockingIOError:
            return
        except OSError:
            return pending.link.abort()  # the control link advertises a way that is gone
        del self._pending[ticket]
        self.poller.unwatch(hop)
        pending.on_done(hop)

    def _on_upstream_hop(self, link: ControlLink, route: Route, hop: socket.socket | None) -> None:
        """The hop from upstream is ready. End the circuit here, or extend it and splice the two."""
        if hop is None:
            return
        if route[-1] == self._node:
            with suppress(OSError):  # the next read will show what is wrong
                hop.send(_ARRIVED, SEND_FLAGS)
            return self._on_arrival(hop, route)

        def join(onward: socket.socket | None) -> None:
            if onward is None:
                self.poller.discard(hop)
            else:
                self.poller.unwatch(hop)
                self._splices[self._splicing.join(hop, onward, self._drop)] = link, onward_link

        def give_up(_: int) -> None:
            # Nothing is sent until the circuit is complete, so this can only be a hang-up.
            if _peek(hop) is not None:
                self.cancel(ticket or "")
                self.poller.discard(hop)

        ticket = self.extend(route, join)
        if ticket is None:
            return hop.close()
        onward_link = self._pending[ticket].link
        self.poller.watch(hop, READABLE, give_up)

    def _drop(self, splice: AnySplice) -> None:
        del self._splices[splice]


class Circuit:
    """A circuit that this node is building, as its first node.

    `on_done` gets a connection that leads to the last node's listener, or None if that fails.
    """

    def __init__(
        self, circuits: CircuitSwitch, route: Route, on_done: Callable[[socket.socket | None], None]
    ) -> None:
        self.route = route
        self._switch, self._poller, self._on_done = circuits, circuits.poller, on_done
        self._hop: socket.socket | None = None
        self._ticket = circuits.extend(route, self._on_hop)

    def cancel(self) -> None:
        if self._ticket is not None:
            self._switch.cancel(self._ticket)
        if self._hop is not None:
            self._poller.discard(self._hop)
            self._hop = None

    def _on_hop(self, hop: socket.socket | None) -> None:
        self._hop = hop
        if hop is None:
            self._on_done(None)
        else:
            self._poller.watch(hop, READABLE, self._on_readable)

    def _on_readable(self, _: int) -> None:
        hop = self._hop
        assert hop is not None
        if (heard := _peek(hop)) == _ARRIVED:
            hop.recv(1)
            self._hop = None
            self._poller.unwatch(hop)
            self._on_done(hop)
        elif heard is not None:
            self.cancel()
            self._on_done(None)


def _peek(hop: socket.socket) -> bytes | None:
    """The next byte, without consuming it. None if there is none yet, and empty after a hang-up."""
    try:
        return hop.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
