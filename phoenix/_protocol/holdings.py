"""Which vps one peer holds, owns and must give away.

*Held* vps have their state here, and job-wide calls work on them. *Owned* vps are the held ones
that the program sees. They differ for vps that were dropped, and for vps that came from a peer
further on in `main`: those are adopted when this peer gets as far.

A *place* in `main` is 3k before call k, 3k + 1 after entering it, and 3k + 2 once it is open.
"""

from collections.abc import Iterable
from typing import Final

from phoenix._protocol import messages as m
from phoenix._space.vpset import VpSet

BETWEEN: Final = 0
ENTERED: Final = 1
OPEN: Final = 2


def place_of(call: int, stage: int) -> int:
    return 3 * call + stage


def is_open(place: int) -> bool:
    return place % 3 == OPEN


def may_install(sealed_at: int, place: int) -> bool:
    # State sealed on entering a call must be installable earlier, or a claim could not take it.
    return place >= (sealed_at if is_open(sealed_at) else sealed_at - sealed_at % 3)


class Holdings:
    def __init__(self, vps: VpSet) -> None:
        self.held = vps
        self.owned = vps
        self.orders: dict[int, m.Give] = {}
        self.last_chance: list[int] = []  # orders to decline after one more try
        self.claims_made = 0
        self.claims_granted = 0
        self._grant: m.Granted | None = None
        self._unadopted: list[tuple[int, VpSet]] = []

    @property
    def wanted(self) -> VpSet:
        if not self.orders:
            return VpSet.empty()
        return VpSet.union_of(give.vps for give in self.orders.values()) & self.held

    @property
    def has_news(self) -> bool:
        return bool(self.orders or self._unadopted or self._grant)

    def install(self, begin: m.Begin, owned: VpSet | None = None) -> None:
        """`owned`: the part to adopt, if not all."""
        self.held |= begin.vps
        # Balancing may have sent these before the lead heard of this peer's claim.
        if begin.adopt and not self.claims_made:
            self._unadopted.append((begin.place, begin.vps if owned is None else owned))

    def claim(self, vps: VpSet) -> m.Claim:
        self.claims_made += 1
        self.owned &= vps
        self._unadopted.clear()
        self._grant = None
        return m.Claim(self.claims_made, vps)

    def granted(self, granted: m.Granted) -> None:
        if granted.claim == self.claims_made:
            self._grant = granted

    def adopt(self, place: int, uninstalled: Iterable[VpSet] = ()) -> None:
        """At a safe point, own what is due. A grant waits until all its state is installed."""
        if self._grant is not None and all(map(self._grant.vps.isdisjoint, uninstalled)):
            self.owned |= self._grant.vps & self.held
            self.claims_granted, self._grant = self._grant.claim, None
        for sealed_at, vps in self._unadopted:
            if sealed_at <= place:
                self.owned |= vps
        self._unadopted = [entry for entry in self._unadopted if entry[0] > place]

    def seal(self, give: m.Give, vps: VpSet, place: int) -> m.Begin:
        """Give up `vps`, which are part of the order `give`."""
        self.held -= vps
        self.owned -= vps
        for sealed_at, unadopted in self._unadopted:
            if not unadopted.isdisjoint(vps):
                place = max(place, sealed_at)
        self._unadopted = [(at, rest) for at, part in self._unadopted if (rest := part - vps)]
        if rest := give.vps - vps:
            self.orders[give.order] = m.Give(give.order, rest, give.destination, give.adopt)
        else:
            del self.orders[give.order]
        return m.Begin(give.order, vps, place, give.adopt)

    def decline(self, order: int) -> m.Declined | None:
        give = self.orders.pop(order, None)
        return None if give is None else m.Declined(order, give.vps)
