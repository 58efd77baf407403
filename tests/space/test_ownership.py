import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix._space.ownership import Ownership, proportional_sizes
from phoenix._space.vpset import SPACE, VpSet
from tests.support.spaces import ownerships, vp_sets


@given(ownerships(most_peers=8))
def test_every_view_of_a_map_agrees(ownership):
    shares = {peer: ownership.held_by(peer) for peer in ownership.holders}
    assert ownership.sizes() == {peer: share.size for peer, share in shares.items()}
    assert sum(ownership.sizes().values()) == SPACE
    assert ownership.held_by(99) == VpSet.empty()
    for lo, hi, holder in ownership.intervals():
        assert ownership.holder(lo) == ownership.holder(hi - 1) == holder
        assert VpSet.range(lo, hi) <= shares[holder]


@given(ownerships(most_peers=8), vp_sets, st.integers(0, 8))
def test_assign_changes_exactly_the_given_vps(before, vps, destination):
    after = before.assign(vps, destination)
    assert after == Ownership(after.starts, after.holders)  # which checks them
    for peer in range(9):
        share = before.held_by(peer)
        assert after.held_by(peer) == (share | vps if peer == destination else share - vps)
    assert (
        before.difference(after)
        == after.difference(before)
        == (vps - before.held_by(destination)).size
    )


@given(ownerships(most_peers=8), vp_sets)
def test_partition_gives_each_holder_its_part_in_order(ownership, vps):
    parts = ownership.partition(vps)
    expected = {peer: ownership.held_by(peer) & vps for peer in ownership.holders}
    assert parts == {peer: part for peer, part in expected.items() if part}
    assert list(parts.values()) == sorted(parts.values(), key=VpSet.intervals)


@given(st.lists(st.just(0) | st.floats(1e-9, 1e9), min_size=1).filter(any))
def test_proportional_sizes_are_right_to_one_vp(weights):
    sizes = proportional_sizes(weights)
    total = sum(map(Fraction, weights))
    assert sum(sizes) == SPACE
    for size, weight in zip(sizes, weights, strict=True):
        assert abs(size - SPACE * Fraction(weight) / total) < 1


def test_starting_peers_get_equal_contiguous_shares():
    assert Ownership.equal([7, 2, 5]).intervals() == [
        (0, SPACE // 3, 7),
        (SPACE // 3, 2 * SPACE // 3, 2),
        (2 * SPACE // 3, SPACE, 5),
    ]


def test_a_starting_peer_of_no_weight_holds_nothing():
    assert Ownership.equal([0, 1, 2], [1, 0, 3]).sizes() == {0: SPACE // 4, 2: 3 * SPACE // 4}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Ownership((1,), (0,)), "cover the space"),
        (lambda: Ownership((0, SPACE), (0, 1)), "cover the space"),
        (lambda: Ownership((0, 5), (0,)), "one holder for each start"),
        (lambda: Ownership((0, 5, 5), (0, 1, 2)), "must rise"),
        (lambda: Ownership((0, 5), (1, 1)), "differ in holder"),
        (lambda: Ownership.from_runs([(5, 0)]), "do not fill the space"),
        (lambda: Ownership.equal([]), "no peers"),
        (lambda: Ownership.equal([0, 1], [1]), "as many weights"),
        (lambda: Ownership.equal([0, 1], [0, 0]), "not all 0"),
        (lambda: Ownership.equal([0, 1], [2, -1]), "not negative"),
        (lambda: Ownership.equal([0], [math.nan]), "finite"),
    ],
)
def test_malformed_maps_are_refused(build, words):
    with pytest.raises(ValueError, match=words):
        build()
