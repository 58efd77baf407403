"""Keeps this process connected to the others by control links, and its link-state table current.

There are few control links. A joiner dials one to its first contact, and a peer that has ever had
one keeps a route to the lowest id, so they mostly form a star. More are dialled only while a peer
is wanted to which there is no route. A job on loopback that nobody joins has none.
"""

import math
import os
import socket
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any, Final

from phoenix._address import Address
from phoenix._transport.handshake import CLIENT, CONTROL_LINK
from phoenix._transport.poller import Poller, ScheduledCall
from phoenix._transport.relay.circuits import CircuitSwitch
from phoenix._transport.relay.control_link import ControlLink
from phoenix._transport.relay.link_state import Announcement, LinkStateTable, Route
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ConnectionSettings, OpenConnection
from phoenix._transport.tcp.dial import Dial, DialFailure, DialRequest

# While a peer is sought, twice as many others are dialled after each such pause.
_WIDEN_S: Final = 0.2
_WIDEN_WHILE_BUSY_S: Final = 2.0  # the pause, if the sought peer's kernel has answered
_REDIAL_S: Final = 1.0
# A dial is restarted after this long. The kernel's own retries grow ever further apart, so it would
# be slow to notice that a partition has healed.
_CONNECT_S: Final = 3.0
_REMEMBERED: Final = 32  # how many exits, and how many silent nodes, an announcement lists


class ControlMesh:
    """This node's control links, with the link-state table and the circuits that depend on them.

    `on_change` is called when the links or the table may have changed, and should lead to a call of
    `maintain`. `on_arrival` gets each circuit that ends at this node.
    """

    def __init__(
        self,
        poller: Poller,
        settings: ConnectionSettings,
        on_arrival: Callable[[socket.socket, Route], None],
        on_change: Callable[[], None],
    ) -> None:
        self.table = LinkStateTable(int.from_bytes(os.urandom(6)))
        self.circuits = CircuitSwitch(
            poller, self.table.node, settings.dead_after_s, self._link_to, on_arrival
        )
        # A control link is given up when its host has been silent for this long.
        self.silent_s = max(settings.dead_after_s / 3, 1.5)
        self.addresses: dict[int, Address] = {}
        self.links: list[ControlLink] = []
        self.dropped: set[int] = set()  # peers that the job has given up, which must not relay
        self.is_joining = True  # this process knows no members yet
        self._contact: Address | None = None
        self._contact_link: ControlLink | None = None
        self._poller, self._settings, self._on_change = poller, settings, on_change
        self.is_active = False  # this node keeps a route to the lowest id
        self._timer: ScheduledCall | None = None
        self._dials: dict[int, Dial] = {}
        self._dialled_s: dict[int, float] = {}
        self._widened_s, self._width = math.inf, 1

    @property
    def awaits_answer(self) -> bool:
        """Whether a control link is being dialled to a peer whose process is too busy to answer."""
        return any(dial.connected for dial in self._dials.values())

    def forget(self, peer: int) -> None:
        self.addresses.pop(peer, None)
        self._dialled_s.pop(peer, None)
        if dial := self._dials.pop(peer, None):
            dial.cancel()

    def attach_at(self, address: Address) -> None:
        """Dial a control link to `address` if this joiner has none, so that peers can find it.

        Control links that lead only to nodes whose processes are ending do not count.
        """
        is_alone = all(each.withdrawing for each in self.table.reachable()[1:])
        if is_alone:
            self._contact = address
            self._dial(CLIENT, address)

    def add(self, opened: OpenConnection, *, is_contact: bool = False) -> None:
        """Start a control link on a connection that either end has dialled."""
        try:
            link = ControlLink(self._poller, opened, self._on_row, self._on_end)
        except OSError:
            return sockets.abort(opened.raw)
        self.is_active = True
        self.links.append(link)
        if is_contact:
            self._contact_link = link
        if self._timer is None:
            self._check_hosts()
        link.send("hello", self.table.node)
        self._on_change()

    def maintain(self, wants: Iterable[int]) -> bool:
        """Dial the control links that are missing, and send neighbours the announcements they lack.

        `wants` are the peers to which this node needs a route. Returns whether to call again soon.
        """
        table, now_s = self.table, monotonic()
        table.declare(wants=sorted(wants))
        for stuck in [each for each in self.links if self._peer_at(each) in self.dropped]:
            stuck.abort()
        is_seeking = self._seek(now_s)
        for neighbour, announcements in table.news().items():
            if link := self._link_to(neighbour):
                link.send("news", announcements)
        return is_seeking

    def close(self) -> None:
        for dial in self._dials.values():
            dial.cancel()
        self.circuits.close()
        for link in self.links:
            link.close()
        self.links.clear()

    def _check_hosts(self) -> None:
        """Give up the control links whose hosts have gone silent, and schedule the next check."""
        remote = [link for link in self.links if not sockets.is_local(link.raw)]
        for link in remote:
            if sockets.silence_s(link.raw) > self.silent_s and not sockets.is_readable(link.raw):
                self.table.declare(silent=[*self.table.own.silent, link.node][-_REMEMBERED:])
                link.abort()
        # These are the ticks on which links are checked, so that one wake-up serves both.
        tick_s = min(self._settings.dead_after_s / 20, 1.0)
        delay_s = tick_s - monotonic() % tick_s
        self._timer = self._poller.call_later(delay_s, self._check_hosts) if remote else None

    def _seek(self, now_s: float) -> bool:
        """Dial control links that could supply a missing route. Return True while one is missing.

        A node *seeks* a peer when it needs a route to that peer. Three kinds of peer are dialled
        directly: those that this node seeks, those that seek this node, and those without a route
        that any other node seeks. If a sought peer stays out of reach, the search widens to the
        other peers without a route, since any of them may be able to relay.
        """
        table, me = self.table, self.table.own.peer
        everyone = table.reachable()
        near = {each.peer for each in table.reachable(lasting=True)}
        gone = {each.peer for each in everyone if each.withdrawing}
        outsiders = sorted(self.addresses.keys() - near - gone)
        sought = set(table.own.wants)
        if self.is_active and not table.own.withdrawing:
            sought.update(sorted(self.addresses.keys() - gone - {me})[:1])
        sought -= near
        # This peer may be able to dial a peer that cannot dial it.
        callers = [
            each.peer
            for each in everyone
            if me in each.wants and each.node not in table.own.neighbours
        ]
        asked_for = [peer for each in everyone[1:] for peer in each.wants if peer in outsiders]
        for peer in (*sought, *callers, *asked_for):
            self._try(peer, now_s)
        is_answered = all(peer in self._dials and self._dials[peer].connected for peer in sought)
        if not sought:
            self._width, self._widened_s = 1, math.inf
        elif self._widened_s == math.inf:
            self._widened_s = now_s
        elif now_s - self._widened_s > (_WIDEN_WHILE_BUSY_S if is_answered else _WIDEN_S):
            for peer in outsiders[: self._width]:
                self._try(peer, now_s)
            self._width, self._widened_s = min(2 * self._width, len(outsiders) + 1), now_s
        # The first contact may be a tunnel or a forwarded port, which no roster lists.
        needs_contact = self._contact is not None and not (
            self._contact_link and self._contact_link.is_open
        )
        needs_contact &= len(everyone) == 1 if self.is_joining else bool(sought)
        if needs_contact:
            self._try(CLIENT, now_s)
        return bool(sought or asked_for or needs_contact)

    def _try(self, peer: int, now_s: float) -> None:
        address = self._contact if peer == CLIENT else self.addresses.get(peer)
        if address and now_s - self._dialled_s.get(peer, -_REDIAL_S) >= _REDIAL_S:
            self._dial(peer, address)

    def _dial(self, peer: int, address: Address) -> None:
        if peer not in self._dials:
            self._dialled_s[peer] = monotonic()
            call, on_done = DialRequest(CONTROL_LINK, peer), partial(self._on_dialled, peer)
            self._dials[peer] = Dial(
                self._poller, self._settings, address, call, on_done, _CONNECT_S
            )

    def _on_dialled(self, peer: int, outcome: OpenConnection | DialFailure) -> None:
        del self._dials[peer]
        if isinstance(outcome, OpenConnection):
            self._dialled_s[peer] = monotonic()
            self.add(outcome, is_contact=peer == CLIENT)
        elif peer == CLIENT:
            self._on_change()

    def _peer_at(self, link: ControlLink) -> int:
        announcement = None if link.node is None else self.table.announcements.get(link.node)
        return announcement.peer if announcement else CLIENT

    def _link_to(self, node: int) -> ControlLink | None:
        return next((link for link in self.links if link.node == node), None)

    def _on_row(self, link: ControlLink, row: list[Any]) -> None:
        match row:
            case ["hello", int(node)] if link.node is None and node != self.table.node:
                link.node = node
                self.table.attach(node)
            case ["news", announcements] if link.node is not None:
                self.table.learn(link.node, [Announcement(*fields) for fields in announcements])
            case ["open" | "come" | "never" as word, str(ticket), *route] if link.node is not None:
                self.circuits.on_row(link, word, ticket, *route)
            case _:
                raise ValueError(row)
        self._on_change()

    def _on_end(self, link: ControlLink, closed: bool) -> None:
        table = self.table
        self.links.remove(link)
        if link.node is not None:
            if self._link_to(link.node):
                table.attach(link.node)
            else:
                table.detach(link.node)
            peer, exited = self._peer_at(link), table.own.exited
            if closed and link.is_direct and peer >= 0 and peer not in exited:
                table.declare(exited=[*exited, peer][-_REMEMBERED:])
        self.circuits.on_link_lost(link, closed)
        self._on_change()
