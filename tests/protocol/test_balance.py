import random
from collections import Counter
from fractions import Fraction
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._protocol.leader.balance import rebalance
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE, VpSet
from tests.support.spaces import fragmented, ownerships

MOST_INTERVALS_A_PEER = 8


def checked_rebalance(before, weights):
    after = rebalance(before, weights)
    held, shares = before.sizes(), after.sizes()
    vps_per_weight = SPACE / sum(map(Fraction, weights.values()))
    fair = {peer: int(Fraction(weight) * vps_per_weight) for peer, weight in weights.items()}
    assert shares.keys() == {peer for peer in weights if weights[peer]}
    assert all(abs(size - fair[peer]) <= 0.15 * fair[peer] for peer, size in shares.items())
    least = sum(max(0, size - fair.get(peer, 0)) for peer, size in held.items())
    assert before.difference(after) <= 1.25 * least
    return after


def churn(ownership, fewest, most, changes, weight=lambda rng: 1):
    """Yields the map after each of some joins and leaves, which keep the peers within bounds."""
    rng = random.Random(most)
    weights = {peer: weight(rng) for peer in ownership.sizes()}
    joiners = count(len(weights))
    for _ in range(changes):
        if len(weights) <= fewest or (len(weights) < most and rng.random() < 0.5):
            weights[next(joiners)] = weight(rng)
        else:
            del weights[rng.choice(list(weights))]
        ownership = checked_rebalance(ownership, weights)
        yield ownership


def intervals_a_peer(ownership):
    return len(ownership) / len(ownership.sizes())


def spaced(ownership, points):
    """How many of `points` evenly spaced vps each peer holds."""
    return sorted(Counter(ownership.holder(SPACE * i // points) for i in range(points)).values())


@settings(max_examples=200)
@given(
    ownerships(),
    st.dictionaries(st.integers(0, 70), st.sampled_from([1, 0]) | st.floats(0.01, 100)).filter(
        lambda weights: any(weights.values())
    ),
)
def test_any_map_is_balanced_for_any_weights_in_one_step(before, weights):
    after = checked_rebalance(before, weights)
    assert rebalance(after, weights) is after
    assert rebalance(before, dict(reversed(weights.items()))) == after


@given(st.integers(1, 64), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_several_peers_may_join_and_leave_at_once(size, changes):
    peers, joiners = list(range(size)), count(size)
    ownership = Ownership.equal(peers)
    for joins, leaves in changes:
        peers += [next(joiners) for _ in range(joins)]
        del peers[: min(leaves, len(peers) - 1)]
        ownership = checked_rebalance(ownership, dict.fromkeys(peers, 1))


@pytest.mark.parametrize(
    ("fewest", "most", "changes"),
    [
        (1, 5, 400),
        (12, 24, 400),
        (50, 64, 200),
        pytest.param(1, 40, 4000, marks=pytest.mark.slow),
        pytest.param(200, 256, 1500, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("weight", [lambda rng: 1, lambda rng: rng.uniform(0.5, 4)])
def test_the_map_stays_proportional_to_the_peers_under_churn(fewest, most, changes, weight):
    maps = churn(Ownership.equal(range(most)), fewest, most, changes, weight)
    assert max(map(intervals_a_peer, maps)) <= MOST_INTERVALS_A_PEER


def test_the_map_stays_small_as_speeds_drift():
    rng = random.Random(0)
    ownership = Ownership.equal(range(12))
    for _ in range(300):
        ownership = checked_rebalance(ownership, {p: rng.uniform(0.8, 1.2) for p in range(12)})
        assert intervals_a_peer(ownership) <= MOST_INTERVALS_A_PEER


def test_churn_heals_a_fragmented_map():
    maps = list(churn(fragmented(random.Random(0), 8, 4000), 6, 10, 100))
    assert max(map(intervals_a_peer, maps[60:])) <= MOST_INTERVALS_A_PEER


@pytest.mark.slow
def test_the_map_stays_small_while_a_job_grows_to_1024_peers_and_shrinks():
    ownership = Ownership.equal([0])
    # Shrinking is the hard direction: a leaver's intervals stay behind among fewer peers.
    for sizes, most in [(range(2, 1025), MOST_INTERVALS_A_PEER), (range(1023, 0, -1), 12)]:
        for size in sizes:
            ownership = checked_rebalance(ownership, dict.fromkeys(range(size), 1))
            assert intervals_a_peer(ownership) <= most


@pytest.mark.parametrize("peers", [range(1025), range(1, 1024)], ids=["join", "leave"])
def test_one_change_among_1024_peers_disturbs_few_of_them(peers):
    before = Ownership.equal(range(1024))
    after = checked_rebalance(before, dict.fromkeys(peers, 1))
    assert before.difference(after) <= 1.25 * SPACE / 1024
    assert len(after.sizes().items() - before.sizes().items()) <= 12


def test_small_jobs_get_exact_shares():
    for ownership in churn(Ownership.equal([0, 1]), 1, 8, 200):
        sizes = ownership.sizes().values()
        assert max(sizes) - min(sizes) < SPACE * 1e-12


@pytest.mark.parametrize("points", [16, 64 * 64])
def test_rounding_misplaces_no_evenly_spaced_vp_as_a_job_grows(points):
    ownership = Ownership.equal([0])
    for size in (2, 3, 4):
        ownership = rebalance(ownership, dict.fromkeys(range(size), 1))
    assert spaced(ownership, points) == [points // 4] * 4


def test_replacing_both_peers_in_turn_keeps_evenly_spaced_vps_even():
    ownership = Ownership.equal([0, 1])
    for peers in ([0, 1, 2], [1, 2], [1, 2, 3], [2, 3]):
        ownership = checked_rebalance(ownership, dict.fromkeys(peers, 1))
        counts = spaced(ownership, 16)
        assert counts[-1] - counts[0] <= 1


def test_noise_in_weights_moves_nothing_but_a_real_change_does():
    ownership = Ownership.equal([0, 1])
    assert rebalance(ownership, {0: 1.01, 1: 0.99}) is ownership
    assert rebalance(ownership, {0: 11, 1: 9}) == Ownership.equal([0, 1], [11, 9])


def test_a_leaver_gives_up_even_a_single_vp():
    ownership = Ownership.equal([0, 1]).assign(VpSet.of([5]), 2)
    assert checked_rebalance(ownership, {0: 1, 1: 1}) == Ownership.equal([0, 1])


def test_some_peer_must_stay():
    with pytest.raises(ValueError, match="no peers"):
        rebalance(Ownership.equal([0]), {})
