"""Connections to peers that cannot be dialled. See docs/design/relays.md.

A relay is only another way to get a connection: the handshake and TLS run from end to end, and a
relay that goes is a reset, which the link mends. Every method needs the network's lock.
"""

import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Final, Protocol
from weakref import WeakKeyDictionary

from phoenix._address import Address
from phoenix._transport.handshake import GUEST
from phoenix._transport.poller import Alarm, Poller
from phoenix._transport.relay.approach import Approach
from phoenix._transport.relay.link_state import Route
from phoenix._transport.relay.mesh import Mesh
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened, Terms
from phoenix._transport.tcp.dial import Failure, OnDone
from phoenix._transport.tcp.reconnector import Attempt, MakeDial

_TICK_S: Final = 0.1
# A link stays this long on a route that could be bettered, since the whole job may be ending.
_SETTLE_S: Final = 0.5
# With no other route after this long, there is taken to be none.
_STRANDED_S: Final = 3.0
_STRANDED_WHILE_BUSY_S: Final = 8.0  # if a peer that might offer one is yet to answer


class Host(Protocol):
    poller: Poller
    terms: Terms

    def reset(self, peer: int, cause: str, silent_s: float = 0.0) -> None: ...


@dataclass
class _Way:
    """The route of a link's present connection, from this end."""

    route: Route
    was_intact: bool = False
    poor_since_s: float = math.inf


class Relays:
    def __init__(
        self,
        host: Host,
        admit: Callable[[socket.socket], None],
        on_stranded: Callable[[int], None],
    ) -> None:
        self.mesh = Mesh(host.poller, host.terms, self._on_arrival, self.review_soon)
        self.approaches: set[Approach] = set()
        self.diallable: set[int] = set()  # its address is known to be its own, from here
        self.undiallable: set[int] = set()
        self.legs: WeakKeyDictionary[socket.socket, Route] = WeakKeyDictionary()
        self.expected: dict[Address, int] = {}
        self._host, self._admit, self._on_stranded = host, admit, on_stranded
        self._ways: dict[int, _Way] = {}
        # A relay hangs up on a silent host's links before the news of why has spread.
        self._broken: dict[int, Route] = {}
        self._alarm: Alarm | None = None
        self._is_closed = False

    @property
    def is_needed(self) -> bool:
        """Whether others would lose their way if this process ended now."""
        return self.mesh.chains.is_carrying or self.mesh.chart.would_come_apart()

    def start(self) -> None:
        """The peers known so far are founders. One on another host may be able only to dial out."""
        self.diallable.update(filter(self.is_on_loopback, self.mesh.addresses))
        self.mesh.is_awake = len(self.diallable) < len(self.mesh.addresses)
        self._review_if_awake()

    def identify(self, peer: int) -> None:
        self.mesh.chart.declare(peer=peer)
        self._review_if_awake()

    def expect(self, whose: dict[Address, int]) -> None:
        self._forget_expected()
        self.expected = whose
        self.mesh.addresses.update((peer, address) for address, peer in whose.items())

    def introduce(self, peer: int, address: Address) -> None:
        if peer >= 0:
            self._forget_expected()
            self.mesh.addresses[peer], self.mesh.is_applying = address, False
            self._review_if_awake()

    def forget(self, peer: int) -> None:
        # An ending process still has its last frames to deliver, by whatever way.
        if not self.mesh.chart.own.withdrawing:
            self.mesh.forget(peer)

    def drop(self, peer: int) -> None:
        self.forget(peer)
        if peer >= 0:
            self.mesh.shunned.add(peer)
            self._review_if_awake()

    def is_on_loopback(self, peer: int) -> bool:
        return sockets.is_loopback(self.mesh.addresses.get(peer, ("", 0))[0])

    def relayed(self) -> dict[int, list[int]]:
        chart, ways = self.mesh.chart, self._ways.items()
        return {peer: via for peer, way in ways if peer >= 0 and (via := chart.relays(way.route))}

    def connect(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> Attempt:
        def anchor(outcome: Opened | Failure) -> None:
            if isinstance(outcome, Opened) and outcome.is_dialled and address is not None:
                self.mesh.anchor(address)
            on_done(outcome)

        if (way := self._ways.pop(peer, None)) and way.was_intact:
            self._broken[peer] = way.route
        target = self.expected.get(address, GUEST) if peer < 0 and address else peer
        if target < 0:
            return make(GUEST, None, anchor)
        approach = Approach(self, target, make, bool(address), anchor if peer < 0 else on_done)
        self.approaches.add(approach)
        self._review_in(0 if target in self.undiallable else _TICK_S)
        return approach

    def opened(self, peer: int, opened: Opened) -> None:
        self._ways.pop(peer, None)
        self._broken.pop(peer, None)
        _, port = self.mesh.addresses.get(peer, ("", None))
        if route := self.legs.pop(opened.raw, None):
            self._ways[peer] = _Way(route)
            self.mesh.chart.declare(dependent=True)
            self.review_soon()
        elif opened.is_direct and opened.is_local and port == opened.greeting.port:
            self.diallable.add(peer)

    def ended(self, peer: int) -> None:
        self._ways.pop(peer, None)
        self._broken.pop(peer, None)
        self.diallable.discard(peer)
        self.undiallable.discard(peer)
        self.forget(peer)

    def withdraw(self) -> None:
        self.mesh.chart.declare(withdrawing=True)
        self._review_if_awake()

    def close(self) -> None:
        self._is_closed = True
        self.mesh.close()

    def review_soon(self) -> None:
        self._review_in(0)

    def _forget_expected(self) -> None:
        for peer in self.expected.values():
            self.mesh.forget(peer)
        self.expected = {}

    def _on_arrival(self, leg: socket.socket, route: Route) -> None:
        self.legs[leg] = route[::-1]
        self._admit(leg)

    def _review_if_awake(self) -> None:
        if self.mesh.is_awake:
            self.review_soon()

    def _review_in(self, delay_s: float) -> None:
        if self._alarm is not None:
            if self._alarm.due_s <= monotonic() + delay_s:
                return
            self._alarm.cancel()
        self._alarm = self._host.poller.call_later(delay_s, self._review)

    def _review(self) -> None:
        self._alarm = None
        if self._is_closed:
            return
        mesh = self.mesh
        for peer, route in list(self._broken.items()):
            if mesh.chart.has_fallen_silent(route):
                del self._broken[peer]
                self._reset(peer, "its relayed connection was lost", mesh.silent_s)
        for approach in list(self.approaches):
            if approach in self.approaches:
                approach.advance()
        poor = [peer for peer, way in list(self._ways.items()) if self._is_poor(peer, way)]
        wants = {each.peer for each in self.approaches if each.is_seeking}.union(poor)
        if mesh.tend(wants) or self.approaches or poor:
            self._review_in(_TICK_S)

    def _is_poor(self, peer: int, way: _Way) -> bool:
        """Move a link off a route that is broken or bettered. Say whether it waits to be moved."""
        chart, now_s = self.mesh.chart, monotonic()
        if not chart.is_intact(way.route):
            if way.was_intact:
                silent_s = self.mesh.silent_s if chart.has_fallen_silent(way.route) else 0.0
                self._reset(peer, "its relayed connection was lost", silent_s)
            return False
        way.was_intact = True
        best = chart.route(peer) if peer >= 0 else None
        if best is None or any(chart.adverts[end].withdrawing for end in (best[0], best[-1])):
            return False
        if chart.is_lasting(way.route) and (len(best) > 2 or len(way.route) == 2):
            way.poor_since_s = math.inf
            return False
        way.poor_since_s = min(way.poor_since_s, now_s)
        if not chart.is_lasting(best):
            patience_s = _STRANDED_WHILE_BUSY_S if self.mesh.awaits_answer else _STRANDED_S
            if now_s - way.poor_since_s > patience_s:
                self._on_stranded(peer)
        elif now_s - way.poor_since_s > _SETTLE_S:
            self._reset(peer, "its relay was replaced")
        return True

    def _reset(self, peer: int, cause: str, silent_s: float = 0.0) -> None:
        self._ways.pop(peer, None)
        self._host.reset(peer, cause, silent_s)
