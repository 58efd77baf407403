"""The leader's side of migration: which vps should move, and which are moving.

A move has three phases:

1. *Planned.* Balancing or a claim wants the vps on another peer, but no order has gone out yet.
2. *Ordered.* The leader has sent MoveOrder to the source. The source streams the state to the
   destination, which reports MoveArrived. Until the source starts, the leader can cancel.
3. *Switching.* The leader has announced MoveCommitted, and waits for a RouteSwitched from every
   member. After that, no message is left on the old route (see router.py).

Each MoveCommitted is one *change* of the map, and a *switch* is the wait until every member has
answered it. The moves that arrive during one switch wait, and are announced together as the next
change. This is group commit: hundreds of moves take only a few changes.

Two invariants keep this simple:

- `ownership` changes only on MoveArrived. So for each vp it names the one peer that has the state,
  or that had it last if the state is in transit.
- A vp is in at most one order or switch at a time. So a message is forwarded at most once for each
  move.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from phoenix._protocol import messages as m
from phoenix._protocol.leader import balance
from phoenix._protocol.roster import Roster
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


@dataclass
class PendingOrder:
    """A MoveOrder that the leader has sent and that has not been fully carried out or declined."""

    source: int
    destination: int
    vps: VpSet  # those that have neither arrived nor been declined yet
    recalled: bool = False  # the source has been sent CancelMoveOrder


@dataclass
class PendingSwitch:
    """A change of the map that has been announced, while some members still use the old routes."""

    moves: list[m.Move]
    senders: set[int]  # the members that may still have messages on the old routes


@dataclass
class MigrationTracker:
    """The authoritative ownership map, and every move that is planned or under way.

    The methods that return effects return the messages for the coordinator to send. `plan` runs
    after every input, so it looks only at the vps for which something has changed.
    """

    ownership: Ownership
    manual: bool = False  # the program has claimed vps, so automatic balancing is off
    target: Ownership | None = None  # the map that balancing aims for, if any
    unplanned: VpSet = field(default_factory=VpSet.empty)  # `plan` must compare these with that
    # By peer, the vps whose moves must wait until that peer gets further in `main`.
    put_off: dict[int, VpSet] = field(default_factory=dict)
    # By claimant, the claims that have not been granted yet.
    claims: dict[int, m.ClaimRequest] = field(default_factory=dict)
    has_news: bool = False  # `plan` must look at the claims and the leavers again
    orders: dict[int, PendingOrder] = field(default_factory=dict)
    unannounced: list[m.Move] = field(default_factory=list)  # arrived during a switch
    switches: dict[int, PendingSwitch] = field(default_factory=dict)
    # The vps whose last move is not complete, and which so may not start another.
    moving: VpSet = field(default_factory=VpSet.empty)
    serial: int = 0  # the last number given to an order or a switch

    @cached_property
    def involved(self) -> set[int]:
        """The peers that hold any vps, or are the source or destination of a move."""
        moves: list[PendingOrder | m.Move] = [*self.orders.values(), *self.unannounced]
        moves += [move for switch in self.switches.values() for move in switch.moves]
        ends = (peer for move in moves for peer in (move.source, move.destination))
        return {*self.ownership.holders, *ends}

    def rebalance(self, weights: dict[int, float]) -> list[m.Effect]:
        """Plan shares in proportion to `weights`, whose keys are the peers that are staying.

        The new plan starts from the map as it will be once the current orders are carried out, so
        that moves under way are not undone without need. Orders that do not fit the new plan are
        cancelled. This does nothing if balancing is off.
        """
        if self.manual:
            return []
        return self.aim_for(lambda expected: balance.rebalance(expected, weights), weights)

    def aim_for(
        self, choose: Callable[[Ownership], Ownership], staying: Collection[int]
    ) -> list[m.Effect]:
        """Plan the moves to the map that `choose` makes of the one that current orders lead to."""
        expected = self.ownership
        for order in self.orders.values():
            if order.destination in staying and not order.recalled:
                expected = expected.assign(order.vps, order.destination)
        self.target = target = choose(expected)
        self.unplanned, self.put_off = self.ownership.reassigned(target), {}
        return self._recall(lambda order: [*target.partition(order.vps)] != [order.destination])

    def stop_balancing(self) -> None:
        """Start no more moves towards the present target."""
        self.target, self.unplanned, self.put_off = None, VpSet.empty(), {}

    def note_leaver(self, leaver: int) -> list[m.Effect]:
        """Cancel the orders towards a peer that has begun to leave."""
        self.has_news = True
        return self._recall(lambda order: order.destination == leaver)

    def note_progress(self, peers: Iterable[int]) -> None:
        """Have `plan` try again the moves that waited for these peers to get further in `main`."""
        if self.put_off:
            waiting = [self.put_off.pop(peer) for peer in peers if peer in self.put_off]
            self.unplanned |= VpSet.union_of(waiting)

    def shuffle(self, vps: VpSet, destination: int) -> None:
        """Plan to move `vps` to `destination`, in place of any other plan for them."""
        if not self.manual:
            self.target = (self.target or self.ownership).assign(vps, destination)
            self.unplanned |= vps

    def claim(self, claimant: int, claim: m.ClaimRequest) -> list[m.Effect]:
        """Record a claim, and cancel the orders that conflict with it.

        Where claims overlap, the latest wins. The first claim of a job turns balancing off and
        cancels every order, since all of them came from balancing.
        """
        was_manual, self.manual, self.has_news = self.manual, True, True
        self.stop_balancing()
        for peer, earlier in self.claims.items():
            self.claims[peer] = m.ClaimRequest(earlier.claim, earlier.vps - claim.vps)
        self.claims[claimant] = claim
        return self._recall(
            lambda order: (
                not was_manual
                or (order.destination != claimant and not order.vps.isdisjoint(claim.vps))
            )
        )

    def recall_all(self, *, at_once: bool) -> list[m.Effect]:
        """Cancel every order, so that a call can open or close with no vps in transit."""
        return self._recall(lambda order: True, at_once=at_once)

    def arrived(self, arrived: m.MoveArrived) -> None:
        """Update the map for a move whose state has arrived. `announce` tells the members."""
        order = self._remove_from_order(arrived.order, arrived.vps)
        self.ownership = self.ownership.assign(arrived.vps, order.destination)
        self.unannounced.append(m.Move(arrived.vps, order.source, order.destination))

    def announce(self, members: Iterable[int], *, at_once: bool = False) -> list[m.Effect]:
        """Announce the moves that have arrived. They wait for a pending switch unless `at_once`."""
        if not self.unannounced or (self.switches and not at_once):
            return []
        moves, self.unannounced, everyone = self.unannounced, [], tuple(members)
        self.serial += 1
        self.switches[self.serial] = PendingSwitch(moves, set(everyone))
        return [(everyone, m.MoveCommitted(self.serial, moves))]

    def declined(self, declined: m.MoveDeclined) -> None:
        self._remove_from_order(declined.order, declined.vps)
        self._end_moves(declined.vps)

    def switched(self, change: int, sender: int) -> None:
        """Note that `sender` is off the old routes of `change`."""
        switch = self.switches[change]
        switch.senders.discard(sender)
        if not switch.senders:
            del self.switches[change]
            self._end_moves(VpSet.union_of(move.vps for move in switch.moves))

    def forget(self, peer: int) -> None:
        """Stop waiting for a peer that has left, and drop its claim."""
        self.claims.pop(peer, None)
        self.note_progress([peer])
        for change in list(self.switches):
            self.switched(change, peer)

    def plan(
        self, roster: Roster, destination_for: Callable[[int, int], int | None]
    ) -> list[m.Effect]:
        """Send an order for every planned move that can start, and grant the claims that are met.

        Vps that are already moving wait for a later call of this method. For each balancing move,
        `destination_for(source, destination)` returns the peer that should get the vps, or None to
        put the move off.
        """
        effects: list[m.Effect] = []
        if self.unplanned and self.target is not None:
            effects += self._plan_balancing(self.target, roster, destination_for)
        if self.has_news and self.manual:
            effects += self._plan_claims(roster, self.moving)
            # Balancing is off, so the leader keeps a leaver's vps until some peer claims them.
            for leaver in sorted(roster.leaving):
                if vps := self.ownership.held_by(leaver) - self.moving:
                    effects.append(self._order(leaver, roster.leader, vps, adopt=False))
        self.unplanned, self.has_news = VpSet.empty(), False
        return effects

    def _plan_balancing(
        self, target: Ownership, roster: Roster, destination_for: Callable[[int, int], int | None]
    ) -> list[m.Effect]:
        effects = []
        for destination, planned in target.partition(self.unplanned - self.moving).items():
            if destination in roster.leaving or destination not in roster.members:
                continue  # the target is out of date, and the coordinator is about to replace it
            for source, vps in self.ownership.partition(planned).items():
                if source == destination:
                    continue
                if (chosen := destination_for(source, destination)) is not None:
                    effects.append(self._order(source, chosen, vps, adopt=True))
                    continue
                for peer in source, destination:
                    self.put_off[peer] = self.put_off.get(peer, VpSet.empty()) | vps
        return effects

    def _plan_claims(self, roster: Roster, moving: VpSet) -> list[m.Effect]:
        """Grant each claim whose vps are all on the claimant, and order the moves for the rest.

        A claimant that is leaving is granted only what it already has.
        """
        effects: list[m.Effect] = []
        for claimant, claim in list(self.claims.items()):
            parts = self.ownership.partition(claim.vps - moving)
            here = parts.pop(claimant, VpSet.empty())
            if here == claim.vps or claimant in roster.leaving:
                del self.claims[claimant]
                effects.append(((claimant,), m.ClaimGranted(claim.claim, here)))
            else:
                for source, vps in parts.items():
                    effects.append(self._order(source, claimant, vps, adopt=False))
        return effects

    def _order(self, source: int, destination: int, vps: VpSet, *, adopt: bool) -> m.Effect:
        self.serial += 1
        self.orders[self.serial] = PendingOrder(source, destination, vps)
        self.moving |= vps
        vars(self).pop("involved", None)
        return (source,), m.MoveOrder(self.serial, vps, destination, adopt)

    def _end_moves(self, vps: VpSet) -> None:
        """Let `vps` move again, now that their move is complete or has been declined."""
        self.moving -= vps
        self.unplanned |= vps
        self.has_news = True
        vars(self).pop("involved", None)

    def _remove_from_order(self, number: int, vps: VpSet) -> PendingOrder:
        """Take arrived or declined vps out of an order, and drop the order if none are left."""
        order = self.orders[number]
        order.vps -= vps
        if not order.vps:
            del self.orders[number]
        return order

    def _recall(
        self, is_stale: Callable[[PendingOrder], bool], *, at_once: bool = True
    ) -> list[m.Effect]:
        """Cancel the orders for which `is_stale` is true, each only once."""
        effects: list[m.Effect] = []
        for number, order in self.orders.items():
            if not order.recalled and is_stale(order):
                order.recalled = True
                effects.append(((order.source,), m.CancelMoveOrder(number, at_once)))
        return effects
