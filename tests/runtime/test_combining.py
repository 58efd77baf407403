"""Combining gives what a plain loop over Python's own numbers gives, or refuses."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix._api import combining
from phoenix._api.combining import combined

WAYS = {"sum": sum, "prod": math.prod, "min": min, "max": max}
# Neighbours that are equal as floats, and that only the low bits of a sorted word tell apart.
VPS = [0, 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]


def combine(vps, values, way):
    distinct, results = combined(np.array(vps, np.uint64), values, way)
    assert len(set(distinct.tolist())) == len(distinct)
    return dict(zip(distinct.tolist(), results.tolist(), strict=True)), results.dtype


def by_loop(vps, values, way):
    groups = {}
    for vp, value in zip(vps, values, strict=True):
        groups.setdefault(vp, []).append(value)
    return {vp: WAYS[way](group) for vp, group in groups.items()}


@st.composite
def integer_messages(draw):
    dtype = np.dtype(draw(st.sampled_from(["i1", "u1", ">i4", "i8", "u8"])))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = st.integers(max(low, -3), 3) | st.sampled_from([low, high, high // 2, high // 2 + 1])
    pairs = draw(st.lists(st.tuples(st.sampled_from(VPS), values), max_size=12))
    return [vp for vp, _ in pairs], np.array([value for _, value in pairs], dtype)


@pytest.mark.parametrize("way", WAYS)
@given(integer_messages())
def test_integers_combine_exactly_or_overflow_is_reported(way, messages):
    vps, values = messages
    expected, limits = by_loop(vps, values.tolist(), way), np.iinfo(values.dtype)
    if all(limits.min <= result <= limits.max for result in expected.values()):
        assert combine(vps, values, way) == (expected, values.dtype)
    else:
        with pytest.raises(OverflowError, match=f"the {way} of the values for vp"):
            combine(vps, values, way)


@pytest.mark.parametrize("way", ["sum", "min", "max"])
@pytest.mark.parametrize("distinct", [3, 700])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_runs_that_cross_stretches_are_combined_whole(monkeypatch, way, distinct, is_sorted):
    monkeypatch.setattr(combining, "_STRETCH_ROWS", 16)
    random = np.random.default_rng(0)
    vps = random.choice(random.integers(0, 2**64, distinct, np.uint64), 1000)
    vps = (np.sort(vps) if is_sorted else vps).tolist()
    values = random.integers(-99, 99, (1000, 2)).astype(float)
    first, second = (by_loop(vps, column.tolist(), way) for column in values.T)
    assert combine(vps, values[:, 0], way)[0] == first
    assert combine(vps, values, way)[0] == {vp: [first[vp], second[vp]] for vp in first}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [2, 20])
def test_a_nan_wins_wherever_it_is(way, count):
    for place in range(count):
        values = np.ones(count + 1)
        values[place] = np.nan
        results, _ = combine([7] * count + [8], values, way)
        assert math.isnan(results[7]) and results[8] == 1


def test_a_sum_of_booleans_counts_them():
    assert combine([5, 5, 5], np.array([True, False, True]), "sum") == ({5: 2}, np.int64)
    assert combine([5], np.array([True]), "sum") == ({5: 1}, np.int64)
    assert combine([5, 5], np.array([True, False]), "prod") == ({5: False}, bool)


def test_short_floats_are_rounded_only_once():
    assert combine([5] * 4096, np.ones((4096, 1), np.float16), "sum") == ({5: [4096]}, np.float16)
    assert combine([5] * 3, np.array([2**24, 1, 1], np.float32), "sum")[0] == {5: 2**24 + 2}


def test_a_huge_product_is_refused_unless_it_has_a_zero():
    values = np.full(5000, 3)
    with pytest.raises(OverflowError, match="vp 5 does not fit their dtype, int64"):
        combine([5] * 5000, values, "prod")
    values[-1] = 0
    assert combine([5] * 5000, values, "prod")[0] == {5: 0}


def test_the_results_are_not_the_callers_arrays():
    vps, values = np.arange(4, dtype=np.uint64), np.arange(4.0)
    distinct, results = combined(vps, values, "sum")
    assert not np.shares_memory(distinct, vps) and not np.shares_memory(results, values)
