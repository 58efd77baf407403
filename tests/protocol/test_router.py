"""How one peer routes messages across a move, and how a broadcast spreads among many peers."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._protocol import messages as m
from phoenix._protocol.router import Router, split_broadcast
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from tests.support.spaces import fragmented, ownerships, vp_sets

OUTSIDER = 99_999
MOST_COPIES = 50_000
SOME = VpSet.range(0, 100)
MOVE = m.MoveCommitted(7, [m.Move(SOME, source=0, destination=1)])


def router(me):
    return Router(me, Ownership.equal([0, 1, 2]))


def test_only_a_peer_that_used_the_old_route_holds_its_messages():
    assert not router(2).moved(MOVE)
    sender = router(2)
    sender.sent[0] += 1
    assert sender.moved(MOVE)
    assert (sender.fence_before(99), sender.fence_before(100)) == (7, None)
    assert sender.cleared(7)
    assert (sender.fence_before(99), sender.ownership.holder(99)) == (None, 1)


def test_a_change_of_many_moves_is_released_by_its_last_fence():
    sender, others = router(2), VpSet.range(2**63, 2**63 + 5)
    sender.sent.update({0: 1, 1: 1})
    assert len(sender.moved(m.MoveCommitted(7, [*MOVE.moves, m.Move(others, 1, 0)]))) == 2
    assert (sender.cleared(7), sender.fence_before(0), sender.fence_before(2**63)) == (False, 7, 7)
    assert (sender.cleared(7), sender.fenced) == (True, {})


def test_a_destinations_own_messages_keep_to_the_old_route_until_the_move_is_announced():
    destination = router(1)
    destination.arriving(SOME)
    assert (destination.accepted >= SOME, destination.ownership.holder(5)) == (True, 0)


def test_a_source_passes_on_the_sealed_part_of_a_broadcast():
    source = router(0)
    source.sealed(SOME, destination=1)
    assert source.spread(VpSet.range(50, 150)) == (
        VpSet.range(100, 150),
        [(1, VpSet.range(50, 100))],
    )
    assert source.balance() == 1


@dataclass
class Spread:
    deliveries: list = field(default_factory=list)  # (peer, part)
    copies: Counter = field(default_factory=Counter)  # received over the wire, by peer
    depth: int = 0


def broadcast(sender, target, view_of):
    """Follows a broadcast to its end. Each peer knows what it holds, if not what others do."""
    spread = Spread()
    under_way = deque([(sender, target, 0)])
    while under_way:
        peer, part, hops = under_way.popleft()
        view = view_of(peer)
        spread.depth = max(spread.depth, hops)
        if kept := part & view.held_by(peer):
            spread.deliveries.append((peer, kept))
        onward = split_broadcast(part - kept, view)
        assert len(onward) <= 2
        for receiver, rest in onward:
            assert rest
            spread.copies[receiver] += 1
            under_way.append((receiver, rest, hops + 1))
        assert spread.copies.total() < MOST_COPIES, "the broadcast goes round in circles"
    return spread


def assert_tiled_at_the_owners(spread, target, ownership):
    assert VpSet.union_of(part for _, part in spread.deliveries) == target
    assert sum(part.size for _, part in spread.deliveries) == target.size
    assert all(part <= ownership.held_by(peer) for peer, part in spread.deliveries)


def check_settled(ownership, sender, target):
    spread = broadcast(sender, target, lambda _: ownership)
    owners = {peer for peer in ownership.holders if ownership.held_by(peer) & target}
    assert_tiled_at_the_owners(spread, target, ownership)
    assert Counter(peer for peer, _ in spread.deliveries) == Counter(owners)
    assert spread.copies == Counter(owners - {sender})
    assert spread.depth <= math.ceil(math.log2(len(owners | {sender})))
    return spread


@settings(max_examples=200)
@given(ownerships(), vp_sets, st.data())
def test_with_settled_maps_each_owner_gets_one_copy_in_few_hops(ownership, target, data):
    check_settled(ownership, data.draw(st.sampled_from([*ownership.holders, OUTSIDER])), target)


@pytest.mark.parametrize("intervals_each", [1, 4])
def test_depth_is_logarithmic_for_every_number_of_peers(intervals_each):
    rng = random.Random(0)
    for peers in range(1, 65):
        ownership = fragmented(rng, peers, peers * intervals_each)
        sender = rng.randrange(peers)
        for target in (VpSet.all(), ~ownership.held_by(sender)):
            assert check_settled(ownership, sender, target).depth == math.floor(math.log2(peers))
        # Only a sole owner is further from an outsider than the owners alone would suggest.
        depth = check_settled(ownership, OUTSIDER, VpSet.all()).depth
        assert depth <= max(1, math.ceil(math.log2(peers)))


def test_1024_peers_are_reached_in_10_hops_with_1023_copies():
    spread = check_settled(Ownership.equal(range(1024)), 500, VpSet.all())
    assert (spread.depth, spread.copies.total()) == (10, 1023)


@settings(max_examples=200)
@given(
    ownerships(),
    st.lists(st.tuples(vp_sets, st.integers(0, 63)), min_size=1, max_size=6),
    vp_sets,
    st.randoms(use_true_random=True),
)
def test_with_stale_maps_deliveries_still_tile_the_target(ownership, moves, target, rng):
    views = dict.fromkeys(range(64), ownership)
    for vps, destination in moves:
        for source, part in ownership.partition(vps).items():
            # Both ends of a move know of it; any other peer may have missed it.
            for peer in {source, destination, *rng.sample(range(64), 3)}:
                views[peer] = views[peer].assign(part, destination)
        ownership = ownership.assign(vps, destination)
    assert_tiled_at_the_owners(broadcast(rng.randrange(64), target, views.get), target, ownership)
