import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix._observe.clock_sync import JobClock


def ask(clock, now, offset, delays):
    """Run one round of synchronisation with a leader whose clock is `offset` ahead."""
    for out, back in delays:
        again = clock.sample(now, now + out + offset, now + out + back)
        now += out + back
    assert not again


def test_the_quickest_round_trip_sets_the_clock_and_a_slow_round_does_not_spoil_it():
    clock = JobClock()
    ask(clock, 10.0, 500.0, [(0.03, 0.001)] * 7 + [(0.0001, 0.0001)])
    assert clock.at(5.0) == pytest.approx(505.0, abs=1e-9)
    ask(clock, 12.0, 500.0, [(0.03, 0.001)] * 8)
    assert clock.at(100.0) == pytest.approx(600.0, abs=1e-9)


def test_drift_is_followed():
    clock = JobClock()
    for now in range(0, 3600, 2):
        ask(clock, now, now * 5e-5, [(0.0001, 0.0001)] * 8)
    assert clock.at(3600.0) == pytest.approx(3600.18, abs=0.0002)


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=8))
def test_corrections_neither_turn_time_back_nor_change_the_past(offsets):
    clock, told = JobClock(), {}
    for now, offset in enumerate(offsets):
        clock.set(offset, now)
        told |= {now + tenth / 10: clock.at(now + tenth / 10) for tenth in range(10)}
    assert list(told.values()) == sorted(told.values())
    assert [clock.at(local) for local in told] == pytest.approx(list(told.values()), abs=1e-9)
