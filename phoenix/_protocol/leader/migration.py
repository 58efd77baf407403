"""The leader's side of migration: which vps should move, and which are moving.

A move has three phases:

1. *Planned.* Balancing or a claim wants the vps on another peer, but no order has gone out yet.
2. *Ordered.* The leader has sent MoveOrder to the source. The source streams the state to the
   destination, which reports MoveArrived. Until the source starts, the leader can cancel.
3. *Switching.* The leader has announced MoveCommitted, and waits for a RouteSwitched on behalf of
   every member. After that, no message is left on the old route (see router.py).

Two invariants keep this simple:

- `ownership` changes only on MoveArrived. So for each vp it names the one peer that has the state,
  or that had it last if the state is in transit.
- A vp is in at most one order or switch at a time. So a message is forwarded at most once for each
  move.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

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
    """A move whose state has arrived, but for which some members still use the old route."""

    source: int
    destination: int
    vps: VpSet
    senders: set[int]  # the members that may still have messages on the old route


@dataclass
class MigrationTracker:
    """The authoritative ownership map, and every move that is planned or under way.

    The methods that return effects return the messages for the coordinator to send.
    """

    ownership: Ownership
    manual: bool = False  # the program has claimed vps, so automatic balancing is off
    # By destination, the vps that balancing wants to move there.
    planned_moves: dict[int, VpSet] = field(default_factory=dict)
    # By claimant, the claims that have not been granted yet.
    claims: dict[int, m.ClaimRequest] = field(default_factory=dict)
    orders: dict[int, PendingOrder] = field(default_factory=dict)
    switches: dict[int, PendingSwitch] = field(default_factory=dict)
    serial: int = 0  # the last number given to an order or a switch

    def rebalance(self, weights: dict[int, float]) -> list[m.Effect]:
        """Plan shares in proportion to `weights`, whose keys are the peers that are staying.

        The new plan starts from the map as it will be once the current orders are carried out, so
        that moves under way are not undone without need. Orders that do not fit the new plan are
        cancelled. If balancing is off, only the orders towards a leaver are cancelled.
        """
        if self.manual:
            return self._recall(lambda order: order.destination not in weights)
        expected = self.ownership
        for order in self.orders.values():
            if order.destination in weights and not order.recalled:
                expected = expected.assign(order.vps, order.destination)
        target = balance.rebalance(expected, weights)
        self.planned_moves = target.partition(self.ownership.reassigned(target) | self._in_motion())
        return self._recall(
            lambda order: not order.vps <= self.planned_moves.get(order.destination, VpSet.empty())
        )

    def shuffle(self, vps: VpSet, destination: int) -> None:
        """Plan to move `vps` to `destination`, in place of any other plan for them."""
        if not self.manual:
            self.planned_moves = {
                peer: planned - vps for peer, planned in self.planned_moves.items()
            }
            self.planned_moves[destination] = (
                self.planned_moves.get(destination, VpSet.empty()) | vps
            )

    def claim(self, claimant: int, claim: m.ClaimRequest) -> list[m.Effect]:
        """Record a claim, and cancel the orders that conflict with it.

        Where claims overlap, the latest wins. The first claim of a job turns balancing off and
        cancels every order, since all of them came from balancing.
        """
        was_manual, self.manual = self.manual, True
        self.planned_moves.clear()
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

    def arrived(self, arrived: m.MoveArrived, members: Iterable[int]) -> list[m.Effect]:
        """Commit a move whose state has arrived: update the map and announce it to `members`."""
        order = self._remove_from_order(arrived.order, arrived.vps)
        self.ownership = self.ownership.assign(arrived.vps, order.destination)
        self.serial += 1
        everyone = tuple(members)
        self.switches[self.serial] = PendingSwitch(
            order.source, order.destination, arrived.vps, set(everyone)
        )
        return [
            (everyone, m.MoveCommitted(self.serial, arrived.vps, order.source, order.destination))
        ]

    def declined(self, declined: m.MoveDeclined) -> None:
        self._remove_from_order(declined.order, declined.vps)

    def switched(self, move: int, sender: int) -> bool:
        """Note that `sender` is off the old route of `move`, and return whether it was the last."""
        switch = self.switches.get(move)
        if switch is None:
            return False
        switch.senders.discard(sender)
        if switch.senders:
            return False
        del self.switches[move]
        return True

    def forget(self, peer: int) -> None:
        """Stop waiting for a peer that has left, and drop its claim."""
        self.claims.pop(peer, None)
        for move in list(self.switches):
            self.switched(move, peer)

    def involves(self, peer: int) -> bool:
        """Return whether `peer` holds any vps, or is the source or destination of a move."""
        moving: list[PendingOrder | PendingSwitch] = [
            *self.orders.values(),
            *self.switches.values(),
        ]
        return peer in self.ownership.holders or any(
            peer in (move.source, move.destination) for move in moving
        )

    def plan(
        self, roster: Roster, destination_for: Callable[[int, int], int | None]
    ) -> list[m.Effect]:
        """Send an order for every planned move that can start, and grant the claims that are met.

        Vps that are already moving wait for a later call of this method. For each balancing move,
        `destination_for(source, destination)` returns the peer that should get the vps, or None to
        put the move off.
        """
        if not (self.planned_moves or self.claims or roster.leaving):
            return []
        moving = self._in_motion()
        effects = self._plan_claims(roster, moving)
        for destination, planned in list(self.planned_moves.items()):
            for source, vps in self.ownership.partition(planned - moving).items():
                if source == destination:
                    self.planned_moves[destination] -= vps
                elif (chosen := destination_for(source, destination)) is not None:
                    effects.append(self._order(source, chosen, vps, adopt=True))
            if not self.planned_moves[destination]:
                del self.planned_moves[destination]
        if self.manual:
            # Balancing is off, so the leader keeps a leaver's vps until some peer claims them.
            moving = self._in_motion()
            for leaver in sorted(roster.leaving):
                if vps := self.ownership.held_by(leaver) - moving:
                    effects.append(self._order(leaver, roster.leader, vps, adopt=False))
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
        return (source,), m.MoveOrder(self.serial, vps, destination, adopt)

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

    def _in_motion(self) -> VpSet:
        """Return the vps whose last move is not complete, and which so may not start another."""
        moving: list[PendingOrder | PendingSwitch] = [
            *self.orders.values(),
            *self.switches.values(),
        ]
        return VpSet.union_of(move.vps for move in moving)
