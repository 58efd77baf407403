"""A queue of work on each peer, balanced by stealing. `phoenix.map` and clusters are built on it.

Each item that has yet to run is in exactly one place: in a peer's queue, in a message that grants
it to another peer, or in a move. That invariant alone makes each item run once. Stealing only
decides where.

The stealing is lifeline-based. A peer that runs out of work (a *thief*) asks a fixed set of
*victims*, called its lifelines: the peers 1, 2, 4, ... places to either side of it. A victim with
nothing to spare remembers the request until it has some work, so idle peers never poll.
"""

from typing import Any

from phoenix._runtime.work import Signal, Work
from phoenix._space.vpset import VpSet

_REQUEST, _GRANT = "request", "grant"


class StealingQueue(Work):
    """One peer's queue of sendable items. A subclass runs them, and asks for more when idle."""

    def __init__(self) -> None:
        self._queue: list[Any] = []  # the items to run here, taken from the end
        self._running = False
        self._asked: set[int] = set()  # the victims that have not answered yet
        # For each peer that wants work: the vp to reply to, and the victim that it meant to ask.
        # The victim may be another peer, if the vp to which the request was sent has moved here.
        self._thieves: dict[int, tuple[int, int]] = {}
        self._changed = Signal()

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        """Handle another peer's request for items to run, or its answer that brings some."""
        if message[0] == _REQUEST:
            _, thief, reply_to, victim = message
            self._thieves[thief] = reply_to, victim
        else:
            _, victim, items = message
            self._asked.discard(victim)
            self._receive(items)
        self._share_with_thieves()

    def export(self, vps: VpSet) -> list[Any]:
        """Hand over the queued items and unanswered requests, if `vps` are this peer's last."""
        # Replies to this peer's requests may follow these vps elsewhere, so it must ask again.
        self._asked.clear()
        self._changed.set()
        if self.call.held - vps:
            return []
        remaining = self._queue, self._thieves
        self._queue, self._thieves = [], {}
        return [remaining]

    def install(self, vps: VpSet, items: list[Any]) -> None:
        self._asked.clear()
        for queue, thieves in items:
            self._receive(queue)
            self._thieves |= thieves
        self._share_with_thieves()

    def _receive(self, items: list[Any]) -> None:
        """Queue items that have come from another peer, behind those that are here."""
        self._queue[:0] = items

    def _share_with_thieves(self) -> None:
        """Divide the queue evenly between this peer and the peers that have asked it for items."""
        self._thieves.pop(self.call.me, None)
        while self._thieves:
            count = (len(self._queue) + self._running) // (len(self._thieves) + 1)
            count = max(count, len(self._queue) + self._running > 1)
            if not count:
                break
            reply_to, victim = self._thieves.pop(next(iter(self._thieves)))
            self.call.post(reply_to, (_GRANT, victim, self._queue[:count]))
            del self._queue[:count]
        self._changed.set()

    def _request_work(self) -> None:
        """Ask each peer in `_lifelines` for items, unless it has yet to answer an earlier request.

        Messages are addressed to vps. So the request goes to a vp that the other peer holds, and
        names a vp that is staying on this peer for the reply.
        """
        call = self.call
        # Read each of these once, because the progress thread may change them at any moment.
        staying, ownership = call.held - call.wanted, call.ownership
        if not staying:
            return
        reply_to = staying.intervals()[0][0]
        addresses = dict(zip(ownership.holders, ownership.starts, strict=True))
        for victim in _lifelines(call.me, sorted({*addresses, call.me})):
            if victim not in self._asked:
                self._asked.add(victim)
                call.post(addresses[victim], (_REQUEST, call.me, reply_to, victim))


def _lifelines(me: int, peers: list[int]) -> list[int]:
    """Return the peers 1, 2, 4, ... places before and after `me`, with `peers` taken as a ring.

    The relation is symmetric. So a joiner's requests wake exactly those idle peers that have the
    joiner as a lifeline, and should ask it for work in turn.
    """
    place = peers.index(me)
    distances = [1 << power for power in range((len(peers) - 1).bit_length())]
    return [peers[(place + side * step) % len(peers)] for step in distances for side in (1, -1)]
