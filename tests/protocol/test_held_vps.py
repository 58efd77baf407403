"""When a peer starts to own the vps that a move or a claim has brought it."""

from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import BETWEEN, ENTERED, OPEN, Holdings, place_of
from phoenix._space.vpset import VpSet

SOME = VpSet.range(0, 100)


def test_vps_from_further_on_in_main_are_adopted_there_even_through_a_second_move():
    between, entered = place_of(4, BETWEEN), place_of(4, ENTERED)
    holdings = Holdings(VpSet.empty())
    holdings.install(m.MoveBegin(1, SOME, entered, adopt=True))
    holdings.adopt(between)
    assert (holdings.held, holdings.owned) == (SOME, VpSet.empty())
    give = holdings.orders[2] = m.MoveOrder(2, VpSet.range(0, 50), destination=2, adopt=True)
    assert holdings.seal(give, give.vps, between).place == entered
    holdings.adopt(entered)
    assert holdings.owned == VpSet.range(50, 100)


def test_a_balancing_move_that_crosses_a_claim_is_not_adopted():
    holdings = Holdings(VpSet.range(200, 300))
    claim = holdings.claim(VpSet.range(200, 250))
    holdings.install(m.MoveBegin(1, SOME, 0, adopt=True))
    holdings.granted(m.ClaimGranted(claim.claim, claim.vps))
    holdings.adopt(0)
    assert holdings.owned == VpSet.range(200, 250)


def test_a_grant_that_overtakes_the_opening_of_a_call_waits_for_its_state():
    holdings = Holdings(VpSet.empty())
    holdings.granted(m.ClaimGranted(holdings.claim(SOME).claim, SOME))
    holdings.adopt(place_of(0, ENTERED), uninstalled=[SOME])
    assert holdings.claims_granted == 0
    holdings.install(m.MoveBegin(1, SOME, place_of(0, OPEN), adopt=False))
    holdings.adopt(place_of(0, OPEN))
    assert (holdings.claims_granted, holdings.owned) == (1, SOME)
