"""Keeps this process joined to the others by lines, and its chart of them current.

Lines are few. A joiner dials one to its first contact, and a peer that has ever had one keeps a
route to the lowest id, so the lines mostly form a star. Others are dialled only while some peer is
sought that no route leads to. A job on loopback that nobody joins has none.
"""

import math
import os
import socket
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any, Final

from phoenix._address import Address
from phoenix._transport.handshake import GUEST, LINE
from phoenix._transport.poller import Alarm, Poller
from phoenix._transport.relay.circuits import Chains
from phoenix._transport.relay.control_link import Line
from phoenix._transport.relay.link_state import Advert, Chart, Route
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened, Terms
from phoenix._transport.tcp.dial import Call, Dial, Failure

# While a peer is sought, twice as many others are dialled after each such pause.
_WIDEN_S: Final = 0.2
_WIDEN_WHILE_BUSY_S: Final = 2.0  # if its kernel has answered
_REDIAL_S: Final = 1.0
# The kernel sends its tries ever further apart, and would be slow to find a partition healed.
_CONNECT_S: Final = 3.0
_REMEMBERED: Final = 32  # exits, and silences


class Mesh:
    def __init__(
        self,
        poller: Poller,
        terms: Terms,
        on_arrival: Callable[[socket.socket, Route], None],
        on_change: Callable[[], None],
    ) -> None:
        self.chart = Chart(int.from_bytes(os.urandom(6)))
        self.chains = Chains(poller, self.chart.node, terms.dead_after_s, self._line_to, on_arrival)
        self.silent_s = max(terms.dead_after_s / 3, 1.5)  # then a line is given up
        self.addresses: dict[int, Address] = {}
        self.lines: list[Line] = []
        self.shunned: set[int] = set()  # given up by the job, and so no use as relays
        self.is_applying = True  # it knows no members yet
        self._contact: Address | None = None
        self._anchor: Line | None = None
        self._poller, self._terms, self._on_change = poller, terms, on_change
        self.is_awake = False  # it keeps a route to the lowest id
        self._alarm: Alarm | None = None
        self._dials: dict[int, Dial] = {}
        self._dialled_s: dict[int, float] = {}
        self._widened_s, self._width = math.inf, 1

    @property
    def awaits_answer(self) -> bool:
        """Whether a line would be made, were its other end not busy."""
        return any(dial.connected for dial in self._dials.values())

    def forget(self, peer: int) -> None:
        self.addresses.pop(peer, None)
        self._dialled_s.pop(peer, None)
        if dial := self._dials.pop(peer, None):
            dial.cancel()

    def anchor(self, address: Address) -> None:
        """Make this joiner findable by way of whoever listens at `address`."""
        is_alone = all(each.withdrawing for each in self.chart.reachable()[1:])
        if is_alone:
            self._contact = address
            self._dial(GUEST, address)

    def add(self, opened: Opened, *, is_anchor: bool = False) -> None:
        try:
            line = Line(self._poller, opened, self._hear, self._on_end)
        except OSError:
            return sockets.abort(opened.raw)
        self.is_awake = True
        self.lines.append(line)
        if is_anchor:
            self._anchor = line
        if self._alarm is None:
            self._check_hosts()
        line.say("hello", self.chart.node)
        self._on_change()

    def tend(self, wants: Iterable[int]) -> bool:
        """Dial what lines are missing, and spread the news. Say whether to call again soon."""
        chart, now_s = self.chart, monotonic()
        chart.declare(wants=sorted(wants))
        for stuck in [each for each in self.lines if self._peer_at(each) in self.shunned]:
            stuck.abort()
        is_seeking = self._seek(now_s)
        for neighbour, adverts in chart.news().items():
            if line := self._line_to(neighbour):
                line.say("news", adverts)
        return is_seeking

    def close(self) -> None:
        for dial in self._dials.values():
            dial.cancel()
        self.chains.close()
        for line in self.lines:
            line.close()
        self.lines.clear()

    def _check_hosts(self) -> None:
        remote = [line for line in self.lines if not sockets.is_local(line.raw)]
        for line in remote:
            if sockets.silence_s(line.raw) > self.silent_s and not sockets.is_readable(line.raw):
                self.chart.declare(silent=[*self.chart.own.silent, line.node][-_REMEMBERED:])
                line.abort()
        tick_s = min(self._terms.dead_after_s / 20, 1.0)  # that of links, so one waking serves all
        delay_s = tick_s - monotonic() % tick_s
        self._alarm = self._poller.call_later(delay_s, self._check_hosts) if remote else None

    def _seek(self, now_s: float) -> bool:
        chart, me = self.chart, self.chart.own.peer
        everyone = chart.reachable()
        near = {each.peer for each in chart.reachable(lasting=True)}
        gone = {each.peer for each in everyone if each.withdrawing}
        outsiders = sorted(self.addresses.keys() - near - gone)
        sought = set(chart.own.wants)
        if self.is_awake and not chart.own.withdrawing:
            sought.update(sorted(self.addresses.keys() - gone - {me})[:1])
        sought -= near
        # One who cannot dial this peer may yet be dialled by it.
        callers = [
            each.peer
            for each in everyone
            if me in each.wants and each.node not in chart.own.neighbours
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
        is_adrift = self._contact is not None and not (self._anchor and self._anchor.is_open)
        is_adrift &= len(everyone) == 1 if self.is_applying else bool(sought)
        if is_adrift:
            self._try(GUEST, now_s)
        return bool(sought or asked_for or is_adrift)

    def _try(self, peer: int, now_s: float) -> None:
        address = self._contact if peer == GUEST else self.addresses.get(peer)
        if address and now_s - self._dialled_s.get(peer, -_REDIAL_S) >= _REDIAL_S:
            self._dial(peer, address)

    def _dial(self, peer: int, address: Address) -> None:
        if peer not in self._dials:
            self._dialled_s[peer] = monotonic()
            call, on_done = Call(LINE, peer), partial(self._on_dialled, peer)
            self._dials[peer] = Dial(self._poller, self._terms, address, call, on_done, _CONNECT_S)

    def _on_dialled(self, peer: int, outcome: Opened | Failure) -> None:
        del self._dials[peer]
        if isinstance(outcome, Opened):
            self._dialled_s[peer] = monotonic()
            self.add(outcome, is_anchor=peer == GUEST)
        elif peer == GUEST:
            self._on_change()

    def _peer_at(self, line: Line) -> int:
        advert = None if line.node is None else self.chart.adverts.get(line.node)
        return advert.peer if advert else GUEST

    def _line_to(self, node: int) -> Line | None:
        return next((line for line in self.lines if line.node == node), None)

    def _hear(self, line: Line, row: list[Any]) -> None:
        match row:
            case ["hello", int(node)] if line.node is None and node != self.chart.node:
                line.node = node
                self.chart.attach(node)
            case ["news", adverts] if line.node is not None:
                self.chart.learn(line.node, [Advert(*fields) for fields in adverts])
            case ["open" | "come" | "never" as word, str(ticket), *route] if line.node is not None:
                self.chains.hear(line, word, ticket, *route)
            case _:
                raise ValueError(row)
        self._on_change()

    def _on_end(self, line: Line, closed: bool) -> None:
        chart = self.chart
        self.lines.remove(line)
        if line.node is not None:
            if self._line_to(line.node):
                chart.attach(line.node)
            else:
                chart.detach(line.node)
            peer, exited = self._peer_at(line), chart.own.exited
            if closed and line.is_direct and peer >= 0 and peer not in exited:
                chart.declare(exited=[*exited, peer][-_REMEMBERED:])
        self.chains.lose(line, closed)
        self._on_change()
