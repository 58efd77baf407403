"""One peer's own state machines: its router and its holdings."""

from phoenix._protocol import messages as m
from phoenix._protocol.holdings import BETWEEN, ENTERED, OPEN, Holdings, place_of
from phoenix._protocol.router import Router
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet

SOME = VpSet.range(0, 100)
MOVE = m.Moved(7, SOME, source=0, destination=1)


def router(me):
    return Router(me, Ownership.equal([0, 1, 2]))


def test_only_a_peer_that_used_the_old_path_holds_its_messages():
    assert not router(2).moved(MOVE)
    sender = router(2)
    sender.sent[0] += 1
    assert sender.moved(MOVE)
    assert (sender.fence_before(99), sender.fence_before(100)) == (7, None)
    sender.released(7)
    assert (sender.fence_before(99), sender.ownership.holder(99)) == (None, 1)


def test_an_heirs_own_messages_keep_to_the_old_path_until_the_move_is_announced():
    destination = router(1)
    destination.arriving(SOME)
    assert (destination.accepted >= SOME, destination.ownership.holder(5)) == (True, 0)


def test_a_donor_passes_on_the_sealed_part_of_a_broadcast():
    source = router(0)
    source.sealed(SOME, destination=1)
    assert source.spread(VpSet.range(50, 150)) == (
        VpSet.range(100, 150),
        [(1, VpSet.range(50, 100))],
    )
    assert source.balance() == 1


def test_vps_from_further_on_in_main_are_adopted_there_even_through_a_second_move():
    between, entered = place_of(4, BETWEEN), place_of(4, ENTERED)
    holdings = Holdings(VpSet.empty())
    holdings.install(m.Begin(1, SOME, entered, adopt=True))
    holdings.adopt(between)
    assert (holdings.held, holdings.owned) == (SOME, VpSet.empty())
    give = holdings.orders[2] = m.Give(2, VpSet.range(0, 50), destination=2, adopt=True)
    assert holdings.seal(give, give.vps, between).place == entered
    holdings.adopt(entered)
    assert holdings.owned == VpSet.range(50, 100)


def test_a_balancing_move_that_crosses_a_claim_is_not_adopted():
    holdings = Holdings(VpSet.range(200, 300))
    claim = holdings.claim(VpSet.range(200, 250))
    holdings.install(m.Begin(1, SOME, 0, adopt=True))
    holdings.granted(m.Granted(claim.claim, claim.vps))
    holdings.adopt(0)
    assert holdings.owned == VpSet.range(200, 250)


def test_a_grant_that_overtakes_the_opening_of_a_call_waits_for_its_state():
    holdings = Holdings(VpSet.empty())
    holdings.granted(m.Granted(holdings.claim(SOME).claim, SOME))
    holdings.adopt(place_of(0, ENTERED), uninstalled=[SOME])
    assert holdings.claims_granted == 0
    holdings.install(m.Begin(1, SOME, place_of(0, OPEN), adopt=False))
    holdings.adopt(place_of(0, OPEN))
    assert (holdings.claims_granted, holdings.owned) == (1, SOME)
