"""When a rank that looks for files or messages has a stopped rank released for it."""

import pytest

from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.cut_search import StallWatch

SURVEYS_PER_S = 20


def times_of_releases(looks_at, *, is_replay, stops_at=0.0):
    """Survey two ranks for 20 s. Rank 0 stops at `stops_at`, and rank 1 looks at `looks_at`."""
    watch, times = StallWatch(is_cautious=is_replay), []
    for survey in range(20 * SURVEYS_PER_S):
        now = survey / SURVEYS_PER_S
        first = r.RankReport(r.PAUSED, stops=1) if now >= stops_at else r.RankReport(r.RUNNING)
        second = r.RankReport(r.RUNNING, polls=sum(each <= now for each in looks_at))
        watch.observe([first, second], now)
        if released := watch.ranks_to_release():
            assert released == [0]
            times.append(now)
    return times


def every(period_s, until_s):
    return [number * period_s for number in range(1, round(until_s / period_s) + 1)]


@pytest.mark.parametrize("is_replay", [False, True])
def test_looks_from_before_any_rank_stopped_release_nobody(is_replay):
    assert times_of_releases(every(0.01, 4), is_replay=is_replay, stops_at=5) == []


@pytest.mark.parametrize("start_s", [0.1, 5])
def test_a_set_up_that_looks_at_some_files_and_then_computes_releases_nobody(start_s):
    looks_at = [start_s + each for each in every(0.01, 0.3)]
    assert times_of_releases(looks_at, is_replay=True) == []


@pytest.mark.parametrize("is_replay", [False, True])
def test_releases_end_when_the_polling_has_ended(is_replay):
    assert 3 <= max(times_of_releases(every(0.01, 3), is_replay=is_replay)) <= 6.1


@pytest.mark.parametrize(
    ("is_replay", "period_s", "first_s"),
    [(False, 0.01, 0.05), (True, 0.01, 1.0), (False, 2, 4.0), (True, 2, 4.0)],
)
def test_a_rank_that_keeps_polling_has_the_other_released_at_each_survey(
    is_replay, period_s, first_s
):
    times = times_of_releases(every(period_s, 20), is_replay=is_replay)
    assert times[0] == first_s
    assert len(times) == round((20 - first_s) * SURVEYS_PER_S)
