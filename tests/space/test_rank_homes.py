from hypothesis import given
from hypothesis import strategies as st

from phoenix._space.rank_homes import home, living_in
from phoenix._space.vpset import VpSet


@given(st.integers(1, 300), st.data())
def test_a_rank_lives_at_its_home_and_not_beside_it(size, data):
    rank = data.draw(st.integers(0, size - 1))
    only_home = VpSet.of([home(rank, size)])
    assert living_in(only_home, size) == [rank]
    assert living_in(~only_home, size) == [other for other in range(size) if other != rank]


@given(st.integers(1, 100), st.integers(1, 20))
def test_equal_shares_hold_even_runs_of_ranks(size, peers):
    runs = [living_in(share, size) for share in VpSet.all().split(peers)]
    assert [rank for run in runs for rank in run] == list(range(size))
    assert max(map(len, runs)) <= -(-size // peers)
