"""Tracks which vps one peer holds, which of them it owns, and which it must send away.

A peer *holds* a vp if the vp's state is on that peer. Job-wide calls work on all held vps. A peer
*owns* the held vps that its program can see. A vp is held but not owned in two cases: the program
has dropped it with a claim, or it came from a peer that was further on in `main`. In the second
case this peer *adopts* the vp when it gets as far itself, so that no part of `main` runs twice for
the same vp.

A *place* is a number that says how far a peer has got in `main`. It is 3k before job-wide call k,
3k + 1 after entering that call, and 3k + 2 once the call is open. To *seal* vps is to give them up
at the start of a move, and their state is labelled with the place at which that happened.
"""

from collections.abc import Iterable
from typing import Final

from phoenix._protocol import messages as m
from phoenix._space.vpset import VpSet

# The three stages of a job-wide call, as one peer sees them.
BETWEEN: Final = 0  # the program has not reached the call yet
ENTERED: Final = 1  # it waits for the other peers to reach the call
OPEN: Final = 2  # it does its part of the call's work


def place_of(call: int, stage: int) -> int:
    return 3 * call + stage


def call_at(place: int) -> int:
    """The number of the job-wide call that `place` is just before, or inside."""
    return place // 3


def is_open(place: int) -> bool:
    return place % 3 == OPEN


def may_install(sealed_at: int, place: int) -> bool:
    """Return whether a peer at `place` in `main` may install vps given up at `sealed_at`.

    State from inside an open call must wait until the call is open here too. Other state only needs
    this peer to have finished the same calls. In particular, the source may have entered the next
    call while this peer has not: otherwise a claim, which blocks before the call, could never take
    vps from a peer that is already waiting in it.
    """
    return place >= (sealed_at if is_open(sealed_at) else sealed_at - sealed_at % 3)


class Holdings:
    """The vps of one peer, and the moves and claims that are about to change them."""

    def __init__(self, vps: VpSet) -> None:
        self.held = vps
        self.owned = vps
        self.orders: dict[int, m.MoveOrder] = {}  # by number, what is left of each MoveOrder
        self.orders_to_decline: list[int] = []  # orders to try once more, and then decline
        self.claims_made = 0
        self.claims_granted = 0  # the number of the last claim that has taken effect
        self._grant: m.ClaimGranted | None = None  # received, but not yet in effect
        # Held vps that are not owned yet, each set with the place at which it will be.
        self._unadopted: list[tuple[int, VpSet]] = []

    def start_with(self, vps: VpSet) -> None:
        """Hold and own this peer's first share, when the job starts."""
        self.held = self.owned = vps

    @property
    def wanted(self) -> VpSet:
        """The held vps that the leader has ordered this peer to send away."""
        if not self.orders:
            return VpSet.empty()
        return VpSet.union_of(give.vps for give in self.orders.values()) & self.held

    @property
    def has_news(self) -> bool:
        """Whether a safe point has vps to send away, or vps for the program to start owning."""
        return bool(self.orders or self._unadopted or self._grant)

    def install(self, begin: m.MoveBegin, owned: VpSet | None = None) -> None:
        """Hold the vps of a move that has arrived. The program owns them after a later `adopt`.

        If `owned` is given, only those vps will be adopted. A checkpoint uses that to restore vps
        that were held but not owned.
        """
        self.held |= begin.vps
        # A peer that has made a claim owns only what it claimed. Balancing may have sent these vps
        # before the leader heard of the claim.
        if begin.adopt and not self.claims_made:
            self._unadopted.append((begin.place, begin.vps if owned is None else owned))

    def claim(self, vps: VpSet) -> m.ClaimRequest:
        """Stop owning everything outside `vps` at once, and return the request for the rest."""
        self.claims_made += 1
        self.owned &= vps
        self._unadopted.clear()
        self._grant = None
        return m.ClaimRequest(self.claims_made, vps)

    def granted(self, granted: m.ClaimGranted) -> None:
        """Keep the leader's answer to a claim for the next safe point, unless it is outdated."""
        if granted.claim == self.claims_made:
            self._grant = granted

    def adopt(self, place: int, uninstalled: Iterable[VpSet] = ()) -> None:
        """Let the program own the vps that it may have at `place` in `main`.

        Call this only at a safe point. `uninstalled` lists the vps whose state has arrived but is
        not installed yet. A granted claim takes effect only when none of its vps are among them.
        """
        if self._grant is not None and all(map(self._grant.vps.isdisjoint, uninstalled)):
            self.owned |= self._grant.vps & self.held
            self.claims_granted, self._grant = self._grant.claim, None
        for sealed_at, vps in self._unadopted:
            if sealed_at <= place:
                self.owned |= vps
        self._unadopted = [entry for entry in self._unadopted if entry[0] > place]

    def seal(self, give: m.MoveOrder, vps: VpSet, place: int) -> m.MoveBegin:
        """Give up `vps`, which are all or part of the order `give`, and return the MoveBegin.

        If some of the vps were still waiting to be adopted here, their state comes from further on
        in `main` than this peer. The message then carries that later place instead of `place`.
        """
        self.held -= vps
        self.owned -= vps
        for sealed_at, unadopted in self._unadopted:
            if not unadopted.isdisjoint(vps):
                place = max(place, sealed_at)
        self._unadopted = [(at, rest) for at, part in self._unadopted if (rest := part - vps)]
        if rest := give.vps - vps:
            self.orders[give.order] = m.MoveOrder(give.order, rest, give.destination, give.adopt)
        else:
            del self.orders[give.order]
        return m.MoveBegin(give.order, vps, place, give.adopt)

    def decline(self, order: int) -> m.MoveDeclined | None:
        """Cancel the rest of a MoveOrder. Return the MoveDeclined, or None if nothing was left."""
        give = self.orders.pop(order, None)
        return None if give is None else m.MoveDeclined(order, give.vps)
