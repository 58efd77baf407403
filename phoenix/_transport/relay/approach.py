"""One try at a connection to a peer: a dial, and, if that does not do, a chain along a route."""

from __future__ import annotations

import math
import socket
from time import monotonic
from typing import TYPE_CHECKING, Final

from phoenix._transport.relay.circuits import Chain
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened
from phoenix._transport.tcp.dial import Dial, Failure, OnDone
from phoenix._transport.tcp.reconnector import MakeDial

if TYPE_CHECKING:
    from phoenix._transport.relay.relays import Relays

_UNANSWERED_S: Final = 0.3  # a dial has this long to itself
_UNPROVED_S: Final = 2.0  # or this long, if something answers: it may be a stranger
_DIAL_BACK_S: Final = 0.3  # then the peer has this long to dial back, before relays are used
_WAKING_S: Final = 1.0  # a peer that answers a chain has this long to answer the dial too
_SEARCH_S: Final = 2.0  # once the dial has failed, a route has this long to appear
_STALE_S: Final = 1.5  # a host's lines may be struck out this much later than its links
_CHAIN_S: Final = 10.0  # a chain that takes longer is begun again


class Approach:
    """Calls `on_done` once, from a later poll. `advance` must be called while it lasts."""

    def __init__(
        self, relays: Relays, peer: int, make: MakeDial, has_address: bool, on_done: OnDone
    ) -> None:
        self.peer = peer
        self.is_seeking = False
        self._relays, self._make, self._on_done = relays, make, on_done
        self._began_s = self._sought_s = self._chained_s = monotonic()
        self._routed_s = math.inf  # since when there has been a route
        self._is_undiallable = peer in relays.undiallable or not has_address
        self._failure = Failure("it cannot be dialled")
        self._dial = None if self._is_undiallable else make(peer, None, self._on_dialled)
        self._chain: Chain | None = None
        self._leg: socket.socket | None = None  # the whole chain, until the handshake begins
        self._handshake: Dial | None = None

    @property
    def connected(self) -> bool:
        """Kernels vouch for a way to the peer, so a wait means only that somebody is busy."""
        doubt_s = 0 if self._is_undiallable else _STALE_S
        return self._is_answered or monotonic() - self._routed_s >= doubt_s

    def cancel(self) -> None:
        self._relays.approaches.discard(self)
        for part in (self._dial, self._handshake):
            if part is not None:
                part.cancel()
        self._dial = self._handshake = None
        self._drop_chain()

    def advance(self) -> None:
        now_s, chart = monotonic(), self._relays.mesh.chart
        if self._chain is not None:
            is_intact = chart.is_intact(self._chain.route)
            if self._handshake is not None:
                return None if is_intact else self._finish(Failure("its relay was lost"))
            if is_intact and self._leg is not None:
                return self._shake_hands(now_s)
            if is_intact and now_s - self._chained_s < _CHAIN_S:
                return None
            self._drop_chain()
        if self._is_promising(now_s):
            return None
        if not self.is_seeking:
            self.is_seeking, self._sought_s = True, now_s
        route = chart.route(self.peer)
        if route is None:
            self._routed_s = math.inf
            return self._consider_giving_up(now_s)
        self._routed_s = min(self._routed_s, now_s)
        if len(route) == 2 or self._is_undiallable or now_s - self._sought_s > _DIAL_BACK_S:
            self._chain = Chain(self._relays.mesh.chains, route, self._on_chained)
            self._chained_s = now_s
        return None

    @property
    def _is_answered(self) -> bool:
        return self._dial is not None and self._dial.connected

    def _is_promising(self, now_s: float) -> bool:
        if self._is_answered:
            return self.peer in self._relays.diallable or now_s - self._began_s < _UNPROVED_S
        return self._dial is not None and now_s - self._began_s < _UNANSWERED_S

    def _consider_giving_up(self, now_s: float) -> None:
        relays, failure = self._relays, self._failure
        if relays.mesh.chart.has_exited(self.peer):
            self._finish(Failure("its process has ended", exited=True))
        elif self._dial is None and now_s - self._sought_s > _SEARCH_S:
            # A private address may be this machine's own too, and then says nothing of the peer.
            exited = failure.exited and relays.is_on_loopback(self.peer)
            reason = f"{failure.reason}, and no other peer has a way to it"
            self._finish(failure._replace(reason=reason, exited=exited))
        elif self._dial is None and not (self._is_undiallable or failure.final):
            self._dial = self._make(self.peer, None, self._on_dialled)  # a fault may be brief

    def _on_dialled(self, outcome: Opened | Failure) -> None:
        self._dial = None
        relays = self._relays
        if isinstance(outcome, Opened):
            relays.diallable.add(self.peer)
            self._finish(outcome)
        elif self.peer in relays.diallable and (outcome.exited or outcome.final):
            self._finish(outcome)
        else:
            self._failure = outcome
            if not self.is_seeking:
                relays.review_soon()

    def _on_chained(self, leg: socket.socket | None) -> None:
        if leg is None:
            self._drop_chain()  # the next review tries again
        else:
            self._leg, self._chained_s = leg, monotonic()
            self._shake_hands(self._chained_s)

    def _shake_hands(self, now_s: float) -> None:
        assert self._chain is not None and self._leg is not None
        if self._is_answered and now_s - self._chained_s < _WAKING_S:
            return
        if self._dial is not None:
            self._dial.cancel()
        leg, self._leg, self._dial = self._leg, None, None
        self._relays.legs[leg] = self._chain.route
        self._handshake = self._make(self.peer, leg, self._on_proved)

    def _on_proved(self, outcome: Opened | Failure) -> None:
        self._handshake = None
        if isinstance(outcome, Opened):
            self._relays.undiallable.add(self.peer)
        self._finish(outcome)

    def _finish(self, outcome: Opened | Failure) -> None:
        self.cancel()
        self._on_done(outcome)

    def _drop_chain(self) -> None:
        if self._chain is not None:
            self._chain.cancel()
        if self._leg is not None:
            sockets.abort(self._leg)
        self._chain = self._leg = None
