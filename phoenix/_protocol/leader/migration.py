"""The lead's account of which vps should move, and which are moving.

A move goes: Give to the donor; state to the heir; Arrived; Moved to all; Switched from all.

- `ownership` changes only on Arrived, so it names the one peer that has, or last had, the state.
- A vp is in at most one order or switch. So a message is forwarded at most once for each move.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from phoenix._protocol import messages as m
from phoenix._protocol.leader import balance
from phoenix._protocol.roster import Roster
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


@dataclass
class Order:
    source: int
    destination: int
    vps: VpSet  # neither arrived nor declined yet
    recalled: bool = False


@dataclass
class Switch:
    source: int
    destination: int
    vps: VpSet
    senders: set[int]  # whose old path may still carry messages


@dataclass
class Moves:
    ownership: Ownership
    manual: bool = False  # somebody has claimed, so balancing is off
    wishes: dict[int, VpSet] = field(default_factory=dict)  # by heir, for balance
    claims: dict[int, m.Claim] = field(default_factory=dict)  # by claimant, not yet granted
    orders: dict[int, Order] = field(default_factory=dict)
    switches: dict[int, Switch] = field(default_factory=dict)
    serial: int = 0

    def rebalance(self, weights: dict[int, float]) -> list[m.Effect]:
        """Aim for shares in proportion to `weights`, whose keys are the peers that stay."""
        if self.manual:
            return self._recall(lambda order: order.destination not in weights)
        expected = self.ownership
        for order in self.orders.values():
            if order.destination in weights and not order.recalled:
                expected = expected.assign(order.vps, order.destination)
        target = balance.rebalance(expected, weights)
        self.wishes = target.partition(self.ownership.reassigned(target) | self._in_motion())
        return self._recall(
            lambda order: not order.vps <= self.wishes.get(order.destination, VpSet.empty())
        )

    def shuffle(self, vps: VpSet, destination: int) -> None:
        if not self.manual:
            self.wishes = {peer: wish - vps for peer, wish in self.wishes.items()}
            self.wishes[destination] = self.wishes.get(destination, VpSet.empty()) | vps

    def claim(self, claimant: int, claim: m.Claim) -> list[m.Effect]:
        was_manual, self.manual = self.manual, True
        self.wishes.clear()
        for peer, earlier in self.claims.items():
            self.claims[peer] = m.Claim(earlier.claim, earlier.vps - claim.vps)
        self.claims[claimant] = claim
        return self._recall(
            lambda order: (
                not was_manual
                or (order.destination != claimant and not order.vps.isdisjoint(claim.vps))
            )
        )

    def recall_all(self, *, at_once: bool) -> list[m.Effect]:
        return self._recall(lambda order: True, at_once=at_once)

    def arrived(self, arrived: m.Arrived, members: Iterable[int]) -> list[m.Effect]:
        order = self._shorten(arrived.order, arrived.vps)
        self.ownership = self.ownership.assign(arrived.vps, order.destination)
        self.serial += 1
        everyone = tuple(members)
        self.switches[self.serial] = Switch(
            order.source, order.destination, arrived.vps, set(everyone)
        )
        return [(everyone, m.Moved(self.serial, arrived.vps, order.source, order.destination))]

    def declined(self, declined: m.Declined) -> None:
        self._shorten(declined.order, declined.vps)

    def switched(self, move: int, sender: int) -> bool:
        """Say whether that was the last sender of the move."""
        switch = self.switches.get(move)
        if switch is None:
            return False
        switch.senders.discard(sender)
        if switch.senders:
            return False
        del self.switches[move]
        return True

    def forget(self, peer: int) -> None:
        self.claims.pop(peer, None)
        for move in list(self.switches):
            self.switched(move, peer)

    def involves(self, peer: int) -> bool:
        moving: list[Order | Switch] = [*self.orders.values(), *self.switches.values()]
        return peer in self.ownership.holders or any(
            peer in (move.source, move.destination) for move in moving
        )

    def plan(
        self, roster: Roster, destination_for: Callable[[int, int], int | None]
    ) -> list[m.Effect]:
        """Order every move that can start. `heir_for(donor, heir)` may put off or redirect one."""
        if not (self.wishes or self.claims or roster.leaving):
            return []
        moving = self._in_motion()
        effects = self._plan_claims(roster, moving)
        for destination, wish in list(self.wishes.items()):
            for source, vps in self.ownership.partition(wish - moving).items():
                if source == destination:
                    self.wishes[destination] -= vps
                elif (taker := destination_for(source, destination)) is not None:
                    effects.append(self._order(source, taker, vps, adopt=True))
            if not self.wishes[destination]:
                del self.wishes[destination]
        if self.manual:
            moving = self._in_motion()
            for leaver in sorted(roster.leaving):
                if vps := self.ownership.held_by(leaver) - moving:
                    effects.append(self._order(leaver, roster.leader, vps, adopt=False))
        return effects

    def _plan_claims(self, roster: Roster, moving: VpSet) -> list[m.Effect]:
        effects: list[m.Effect] = []
        for claimant, claim in list(self.claims.items()):
            parts = self.ownership.partition(claim.vps - moving)
            here = parts.pop(claimant, VpSet.empty())
            if here == claim.vps or claimant in roster.leaving:
                del self.claims[claimant]
                effects.append(((claimant,), m.Granted(claim.claim, here)))
            else:
                for source, vps in parts.items():
                    effects.append(self._order(source, claimant, vps, adopt=False))
        return effects

    def _order(self, source: int, destination: int, vps: VpSet, *, adopt: bool) -> m.Effect:
        self.serial += 1
        self.orders[self.serial] = Order(source, destination, vps)
        return (source,), m.Give(self.serial, vps, destination, adopt)

    def _shorten(self, number: int, vps: VpSet) -> Order:
        order = self.orders[number]
        order.vps -= vps
        if not order.vps:
            del self.orders[number]
        return order

    def _recall(self, is_stale: Callable[[Order], bool], *, at_once: bool = True) -> list[m.Effect]:
        effects: list[m.Effect] = []
        for number, order in self.orders.items():
            if not order.recalled and is_stale(order):
                order.recalled = True
                effects.append(((order.source,), m.Recall(number, at_once)))
        return effects

    def _in_motion(self) -> VpSet:
        moving: list[Order | Switch] = [*self.orders.values(), *self.switches.values()]
        return VpSet.union_of(move.vps for move in moving)
