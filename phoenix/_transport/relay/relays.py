"""Chooses how each link connects: by a direct dial, or by a circuit through other peers.

A circuit is only another way to get a connection. The handshake and TLS run from end to end, and
losing a relay is like any other reset, from which the link recovers. docs/design/relays.md
describes the protocol.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Final
from weakref import WeakKeyDictionary

from phoenix._address import Address
from phoenix._locks import needs_lock
from phoenix._transport.handshake import CLIENT
from phoenix._transport.poller import Poller, ScheduledCall
from phoenix._transport.relay.circuits import Circuit
from phoenix._transport.relay.link_state import Route
from phoenix._transport.relay.mesh import ControlMesh
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ConnectionSettings, OpenConnection
from phoenix._transport.tcp.dial import Dial, DialFailure, OnDone
from phoenix._transport.tcp.reconnector import ConnectAttempt, MakeDial

# A direct dial has this long before a route is sought. It has longer if a kernel has answered,
# though not for ever, since another program may listen at the same private address.
_UNANSWERED_S: Final = 0.3
_UNPROVED_S: Final = 2.0
_DIAL_BACK_S: Final = 0.3  # then the peer has this long to dial back, before relays are used
_WAKING_S: Final = 1.0  # a peer that answers a circuit has this long to answer the dial too
_SEARCH_S: Final = 2.0  # once the dial has failed, a route has this long to appear
_STALE_S: Final = 1.5  # a dead host's routes may last this much longer than its links
_CIRCUIT_S: Final = 10.0  # a circuit that takes longer to build is begun again

_TICK_S: Final = 0.1
# A link stays this long on a route that is not the best, since the whole job may be ending.
_SETTLE_S: Final = 0.5
# If no other route has appeared after this long, there is taken to be none.
_NO_OTHER_ROUTE_S: Final = 3.0
_NO_OTHER_ROUTE_WHILE_BUSY_S: Final = 8.0  # if a peer that might offer one has yet to answer


@dataclass
class _LinkRoute:
    """The route that a link's present connection follows, starting at this node."""

    route: Route
    was_intact: bool = False
    worse_since_s: float = math.inf


class Relays:
    """Starts every attempt to connect, and moves relayed links to better routes.

    It calls `reset(peer, cause, silent_s)` to make a link reconnect, `admit` with each circuit that
    ends here, and `on_relay_leaving(peer)` while the only route to a peer is through a relay that
    is leaving.
    """

    def __init__(
        self,
        poller: Poller,
        settings: ConnectionSettings,
        *,
        reset: Callable[[int, str, float], None],
        admit: Callable[[socket.socket], None],
        on_relay_leaving: Callable[[int], None],
    ) -> None:
        self.mesh = ControlMesh(poller, settings, self._on_arrival, self.review_soon)
        self.attempts: set[RoutedAttempt] = set()
        self.diallable: set[int] = set()  # peers whose address is known to work from here
        self.undiallable: set[int] = set()  # peers that were reached only by a circuit
        # The route of each circuit whose handshake is not yet over.
        self.circuit_routes: WeakKeyDictionary[socket.socket, Route] = WeakKeyDictionary()
        self._expected: dict[Address, int] = {}
        self._poller, self._lock = poller, poller.lock
        self._reset_link, self._admit, self._on_relay_leaving = reset, admit, on_relay_leaving
        self._routes: dict[int, _LinkRoute] = {}
        # The routes of links that have just broken. A relay hangs up on a silent host's links
        # before its announcement of the silence has spread, and that silence must still count.
        self._broken: dict[int, Route] = {}
        self._timer: ScheduledCall | None = None
        self._is_closed = False

    @property
    def is_needed(self) -> bool:
        """Whether other peers would lose their route if this process ended now."""
        return self.mesh.circuits.is_carrying or self.mesh.table.would_partition()

    @needs_lock
    def start(self) -> None:
        """Turn routing on if any of the job's starting peers is on another host.

        Such a peer may be able to dial out but not be dialled. The peers known so far are the
        starting ones.
        """
        self.diallable.update(filter(self.is_on_loopback, self.mesh.addresses))
        self.mesh.is_active = len(self.diallable) < len(self.mesh.addresses)
        self._review_if_active()

    @needs_lock
    def identify(self, peer: int) -> None:
        self.mesh.table.declare(peer=peer)
        self._review_if_active()

    @needs_lock
    def expect(self, ids: dict[Address, int]) -> None:
        """Note which peers listen where, so that a joiner's client links to them can be relayed.

        These ids are forgotten when the first real member is introduced.
        """
        if ids != self._expected:
            self._forget_expected()
            self._expected = dict(ids)
            self.mesh.addresses.update((peer, address) for address, peer in ids.items())

    @needs_lock
    def introduce(self, peer: int, address: Address) -> None:
        if peer >= 0:
            self._forget_expected()
            self.mesh.addresses[peer], self.mesh.is_joining = address, False
            self._review_if_active()

    @needs_lock
    def forget(self, peer: int) -> None:
        # An ending process still has its last frames to deliver, by whatever way.
        if not self.mesh.table.own.withdrawing:
            self.mesh.forget(peer)

    @needs_lock
    def drop(self, peer: int) -> None:
        self.forget(peer)
        if peer >= 0:
            self.mesh.dropped.add(peer)
            self._review_if_active()

    def is_on_loopback(self, peer: int) -> bool:
        return sockets.is_loopback(self.mesh.addresses.get(peer, ("", 0))[0])

    @needs_lock
    def relayed(self) -> dict[int, list[int]]:
        """The ids of the relays on each link that has any, by peer."""
        table, routes = self.mesh.table, self._routes.items()
        return {
            peer: via
            for peer, current in routes
            if peer >= 0 and (via := table.relays(current.route))
        }

    @needs_lock
    def connect(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> ConnectAttempt:
        """Begin an attempt to connect to `peer`, which calls `on_done` with the result.

        If the id of the peer at `address` is unknown, no route can be found, so the attempt is a
        direct dial only.
        """

        def on_client_done(outcome: OpenConnection | DialFailure) -> None:
            if isinstance(outcome, OpenConnection) and outcome.is_dialled and address is not None:
                self.mesh.attach_at(address)
            on_done(outcome)

        if (current := self._routes.pop(peer, None)) and current.was_intact:
            self._broken[peer] = current.route
        target = self._expected.get(address, CLIENT) if peer < 0 and address else peer
        if target < 0:
            return make(CLIENT, None, on_client_done)
        return self.attempt(target, address, make, on_client_done if peer < 0 else on_done)

    @needs_lock
    def attempt(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> ConnectAttempt:
        """Begin to connect to a peer whose id is known, and leave its link's route as it is."""
        attempt = RoutedAttempt(self, peer, make, bool(address), on_done)
        self.attempts.add(attempt)
        self._review_in(0 if peer in self.undiallable else _TICK_S)
        return attempt

    @needs_lock
    def on_link_opened(self, peer: int, opened: OpenConnection) -> None:
        self._routes.pop(peer, None)
        self._broken.pop(peer, None)
        _, port = self.mesh.addresses.get(peer, ("", None))
        if route := self.circuit_routes.pop(opened.raw, None):
            self._routes[peer] = _LinkRoute(route)
            self.mesh.table.declare(dependent=True)
            self.review_soon()
        elif opened.is_direct and opened.is_local and port == opened.greeting.port:
            self.diallable.add(peer)

    @needs_lock
    def on_link_ended(self, peer: int) -> None:
        self._routes.pop(peer, None)
        self._broken.pop(peer, None)
        self.diallable.discard(peer)
        self.undiallable.discard(peer)
        self.forget(peer)

    @needs_lock
    def withdraw(self) -> None:
        """Announce that this process is ending, so that the links it relays find other routes."""
        self.mesh.table.declare(withdrawing=True)
        self._review_if_active()

    @needs_lock
    def close(self) -> None:
        self._is_closed = True
        self.mesh.close()

    def review_soon(self) -> None:
        self._review_in(0)

    def _forget_expected(self) -> None:
        for peer in self._expected.values():
            self.mesh.forget(peer)
        self._expected = {}

    def _on_arrival(self, hop: socket.socket, route: Route) -> None:
        self.circuit_routes[hop] = route[::-1]
        self._admit(hop)

    def _review_if_active(self) -> None:
        if self.mesh.is_active:
            self.review_soon()

    def _review_in(self, delay_s: float) -> None:
        if self._timer is not None:
            if self._timer.due_s <= monotonic() + delay_s:
                return
            self._timer.cancel()
        self._timer = self._poller.call_later(delay_s, self._review)

    @needs_lock
    def _review(self) -> None:
        """Advance every attempt to connect, reroute links, and dial any missing control links.

        This schedules itself again while any of that is unfinished.
        """
        self._timer = None
        if self._is_closed:
            return
        mesh = self.mesh
        for peer, route in list(self._broken.items()):
            if mesh.table.has_fallen_silent(route):
                del self._broken[peer]
                self._reset(peer, "its relayed connection was lost", mesh.silent_s)
        for attempt in list(self.attempts):
            if attempt in self.attempts:
                attempt.advance()
        rerouting = [
            peer
            for peer, current in list(self._routes.items())
            if self._needs_new_route(peer, current)
        ]
        wants = {each.peer for each in self.attempts if each.is_seeking}.union(rerouting)
        if mesh.maintain(wants) or self.attempts or rerouting:
            self._review_in(_TICK_S)

    def _needs_new_route(self, peer: int, current: _LinkRoute) -> bool:
        """Make the link to `peer` reconnect if its route is broken or a better one exists.

        A route should be replaced if one of its relays is ending, or if the two ends have become
        neighbours. Returns True while the link is on such a route. If every route is through an
        ending relay for too long, this calls `on_relay_leaving` instead.
        """
        table, now_s = self.mesh.table, monotonic()
        if not table.is_intact(current.route):
            if current.was_intact:
                silent_s = self.mesh.silent_s if table.has_fallen_silent(current.route) else 0.0
                self._reset(peer, "its relayed connection was lost", silent_s)
            return False
        current.was_intact = True
        best = table.route(peer) if peer >= 0 else None
        if best is None or any(table.announcements[end].withdrawing for end in (best[0], best[-1])):
            return False
        if table.is_lasting(current.route) and (len(best) > 2 or len(current.route) == 2):
            current.worse_since_s = math.inf
            return False
        current.worse_since_s = min(current.worse_since_s, now_s)
        if not table.is_lasting(best):
            patience_s = (
                _NO_OTHER_ROUTE_WHILE_BUSY_S if self.mesh.awaits_answer else _NO_OTHER_ROUTE_S
            )
            if now_s - current.worse_since_s > patience_s:
                self._on_relay_leaving(peer)
        elif now_s - current.worse_since_s > _SETTLE_S:
            self._reset(peer, "its relay was replaced")
        return True

    def _reset(self, peer: int, cause: str, silent_s: float = 0.0) -> None:
        self._routes.pop(peer, None)
        self._reset_link(peer, cause, silent_s)


class RoutedAttempt:
    """One attempt to connect to a peer: first a direct dial, then a circuit if the dial fails.

    It calls `on_done` once, from a later poll. `Relays` calls `advance` regularly until then.
    """

    def __init__(
        self, relays: Relays, peer: int, make: MakeDial, has_address: bool, on_done: OnDone
    ) -> None:
        self.peer = peer
        self.is_seeking = False
        self._relays, self._make, self._on_done = relays, make, on_done
        self._began_s = self._sought_s = self._circuit_at_s = monotonic()
        self._routed_s = math.inf  # since when there has been a route
        self._is_undiallable = peer in relays.undiallable or not has_address
        self._failure = DialFailure("it cannot be dialled")
        self._dial = None if self._is_undiallable else make(peer, None, self._on_dialled)
        self._circuit: Circuit | None = None
        self._hop: socket.socket | None = None  # the finished circuit, until the handshake begins
        self._handshake: Dial | None = None

    @property
    def connected(self) -> bool:
        """Whether the peer's host is known to be reachable, by the direct dial or by a route.

        Any further delay then means only that a process is busy.
        """
        doubt_s = 0 if self._is_undiallable else _STALE_S
        return self._is_answered or monotonic() - self._routed_s >= doubt_s

    def cancel(self) -> None:
        self._relays.attempts.discard(self)
        for part in (self._dial, self._handshake):
            if part is not None:
                part.cancel()
        self._dial = self._handshake = None
        self._drop_circuit()

    def advance(self) -> None:
        """Move the attempt on from the direct dial to a search for a route, and then to a circuit.

        A circuit that is being built is kept while its route is intact. Without a circuit, the
        direct dial first gets a short time to itself. Then this node announces that it seeks the
        peer, and builds a circuit once there is a route. A route through relays is used only after
        a pause, in which the peer may dial a control link back and so give a route of one hop.
        """
        now_s, table = monotonic(), self._relays.mesh.table
        if self._circuit is not None:
            is_intact = table.is_intact(self._circuit.route)
            if self._handshake is not None:
                return None if is_intact else self._finish(DialFailure("its relay was lost"))
            if is_intact and self._hop is not None:
                return self._shake_hands(now_s)
            if is_intact and now_s - self._circuit_at_s < _CIRCUIT_S:
                return None
            self._drop_circuit()
        if self._is_promising(now_s):
            return None
        if not self.is_seeking:
            self.is_seeking, self._sought_s = True, now_s
        route = table.route(self.peer)
        if route is None:
            self._routed_s = math.inf
            return self._consider_giving_up(now_s)
        self._routed_s = min(self._routed_s, now_s)
        if len(route) == 2 or self._is_undiallable or now_s - self._sought_s > _DIAL_BACK_S:
            self._circuit = Circuit(self._relays.mesh.circuits, route, self._on_circuit)
            self._circuit_at_s = now_s
        return None

    @property
    def _is_answered(self) -> bool:
        return self._dial is not None and self._dial.connected

    def _is_promising(self, now_s: float) -> bool:
        """Whether the direct dial should still be given time, before a route is sought."""
        if self._is_answered:
            return self.peer in self._relays.diallable or now_s - self._began_s < _UNPROVED_S
        return self._dial is not None and now_s - self._began_s < _UNANSWERED_S

    def _consider_giving_up(self, now_s: float) -> None:
        """Fail the attempt if the peer has exited or the search for a route has timed out.

        Otherwise repeat a failed direct dial, if that could help. Called while there is no route.
        """
        relays, failure = self._relays, self._failure
        if relays.mesh.table.has_exited(self.peer):
            self._finish(DialFailure("its process has ended", exited=True))
        elif self._dial is None and now_s - self._sought_s > _SEARCH_S:
            # A private address may be this machine's own too, so its vacancy proves no exit.
            exited = failure.exited and relays.is_on_loopback(self.peer)
            reason = f"{failure.reason}, and no other peer has a way to it"
            self._finish(failure._replace(reason=reason, exited=exited))
        elif self._dial is None and not (self._is_undiallable or failure.final):
            self._dial = self._make(self.peer, None, self._on_dialled)  # the fault may have passed

    def _on_dialled(self, outcome: OpenConnection | DialFailure) -> None:
        self._dial = None
        relays = self._relays
        if isinstance(outcome, OpenConnection):
            relays.diallable.add(self.peer)
            self._finish(outcome)
        elif self.peer in relays.diallable and (outcome.exited or outcome.final):
            self._finish(outcome)
        else:
            self._failure = outcome
            if not self.is_seeking:
                relays.review_soon()

    def _on_circuit(self, hop: socket.socket | None) -> None:
        if hop is None:
            self._drop_circuit()  # the next review tries again
        else:
            self._hop, self._circuit_at_s = hop, monotonic()
            self._shake_hands(self._circuit_at_s)

    def _shake_hands(self, now_s: float) -> None:
        """Run the handshake over the finished circuit, unless the dial may be about to succeed."""
        assert self._circuit is not None and self._hop is not None
        if self._is_answered and now_s - self._circuit_at_s < _WAKING_S:
            return
        if self._dial is not None:
            self._dial.cancel()
        hop, self._hop, self._dial = self._hop, None, None
        self._relays.circuit_routes[hop] = self._circuit.route
        self._handshake = self._make(self.peer, hop, self._on_proved)

    def _on_proved(self, outcome: OpenConnection | DialFailure) -> None:
        self._handshake = None
        if isinstance(outcome, OpenConnection):
            self._relays.undiallable.add(self.peer)
        self._finish(outcome)

    def _finish(self, outcome: OpenConnection | DialFailure) -> None:
        self.cancel()
        self._on_done(outcome)

    def _drop_circuit(self) -> None:
        if self._circuit is not None:
            self._circuit.cancel()
        if self._hop is not None:
            sockets.abort(self._hop)
        self._circuit = self._hop = None
