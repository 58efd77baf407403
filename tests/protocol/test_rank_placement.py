"""Sharing out the ranks of a resumable job."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from phoenix._protocol.leader.rank_placement import place_ranks
from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.rank_homes import home


def members(launchers, weights=None):
    weights = weights or [1.0] * len(launchers)
    pairs = enumerate(zip(launchers, weights, strict=True))
    return [Member(id, ("", 0), "", 0, launcher, weight) for id, (launcher, weight) in pairs]


def holders(ownership, size):
    return [ownership.holder(home(rank, size)) for rank in range(size)]


@given(st.integers(1, 20), st.integers(1, 8), st.sets(st.integers(0, 9), min_size=1))
def test_ranks_are_shared_evenly_and_few_move(size, founders, staying):
    before = Ownership.equal(range(founders))
    peers = [member for member in members("a" * 10) if member.id in staying]
    after = place_ranks(before, size, peers, ())
    old, new = Counter(holders(before, size)), Counter(holders(after, size))
    assert set(after.holders) <= staying
    assert {new[peer] for peer in staying} <= {size // len(staying), -(-size // len(staying))}
    moved = sum(a != b for a, b in zip(holders(before, size), holders(after, size), strict=True))
    assert moved == (old - new).total()
    assert place_ranks(after, size, peers, ()) == after


def test_a_joiner_of_another_launcher_takes_a_rank_though_each_peer_has_only_one():
    before = Ownership.equal(range(4))
    assert 4 in holders(place_ranks(before, 4, members("aaaab"), ()), 4)
    assert holders(place_ranks(before, 4, members("abcde"), ()), 4) == [0, 1, 2, 3]


def test_weights_count():
    after = place_ranks(Ownership.equal([0]), 8, members("ab", [1.0, 3.0]), ())
    assert Counter(holders(after, 8)) == {0: 2, 1: 6}


def test_a_refused_rank_goes_elsewhere_and_another_takes_its_place():
    after = place_ranks(Ownership.equal([0, 1]), 2, members("ab"), {(1, 1)})
    assert holders(after, 2) == [1, 0]
    assert place_ranks(after, 2, members("ab"), {(1, 1)}) == after
