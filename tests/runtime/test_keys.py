from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, integer_dtypes, unsigned_integer_dtypes

from phoenix._api.keys import vp_of

keys = st.recursive(
    st.text(max_size=3) | st.binary(max_size=3) | st.integers(),
    lambda parts: st.lists(parts, max_size=3).map(tuple),
    max_leaves=5,
)


# From coreutils, not from the code under test: printf sphoenix | b2sum -l 64
@pytest.mark.parametrize(
    ("key", "vp"),
    [
        ("phoenix", 0xA0BC5F2328437D5F),
        ("", 0xE64984C3AACF6EDE),
        ("é", 0xBAB7C93E186FFDF3),
        (b"phoenix", 0x75EEB7BC8F2DE589),
        (0, 0x7AF38095FD650CB3),
        (-255, 0xFA8F7DE7002A1B64),
        (2**70, 0x5DD884E11F3A63CE),
        ((), 0xCA73DCF5E072D4D6),
        (("a", (1, b"b")), 0x2B00D1FC5DCE9AC3),
    ],
)
def test_vps_of_keys_never_change(key, vp):
    assert vp_of(key) == vp


@given(st.sets(keys, max_size=10))
def test_different_keys_get_different_vps(distinct):
    assert len(set(map(vp_of, distinct))) == len(distinct)


def test_keys_that_read_alike_get_different_vps():
    alike = [1, "1", b"1", (1,), ((1,),), ("a", "b"), ("ab",), ("ab", ""), "\udc80", "?"]
    assert len(set(map(vp_of, alike))) == len(alike)


def test_numpy_keys_go_where_equal_python_keys_go():
    assert vp_of((np.int8(-3), np.uint64(7), np.str_("a"))) == vp_of((-3, 7, "a"))


@pytest.mark.parametrize("key_of", [int, str, lambda n: divmod(n, 128)])
def test_consecutive_keys_spread_evenly(key_of):
    counts = Counter(vp_of(key_of(n)) >> 60 for n in range(16_000))
    assert all(880 < counts[sixteenth] < 1120 for sixteenth in range(16))


@pytest.mark.parametrize("key", [1.0, None, True, np.True_, [1], (1, 2.5), Path("a")])
def test_other_keys_are_refused(key):
    with pytest.raises(TypeError, match="vp_of takes a str, bytes, int or tuple"):
        vp_of(key)


def assert_hashed_one_by_one(array):
    vps = vp_of(array)
    assert (vps.dtype, vps.shape) == (np.uint64, array.shape)
    assert vps.ravel().tolist() == [vp_of(key) for key in array.flat]


@given(
    arrays(
        integer_dtypes() | unsigned_integer_dtypes() | st.sampled_from(["U3", "S3"]),
        array_shapes(min_side=0, max_side=3),
    )
)
def test_an_array_of_keys_gives_the_vp_of_each(array):
    assert_hashed_one_by_one(array)
    assert_hashed_one_by_one(array.T)


def test_an_array_may_hold_any_keys_as_objects():
    assert_hashed_one_by_one(np.array([1, "1", b"1", (1, "a"), 2**70, 1], object))


def test_a_long_array_is_hashed_in_order(monkeypatch):
    monkeypatch.setattr("phoenix._api.keys._KEYS_AT_ONCE", 4)
    assert_hashed_one_by_one(np.arange(30)[::-1] % 11)


def test_an_integer_array_with_no_axes_is_still_one_key():
    vp = vp_of(np.array(7))
    assert type(vp) is int and vp == vp_of(7)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([1.0]), "not of float64"),
        (np.array([True]), "not of bool"),
        (np.array([1], "M8[ns]"), "not of datetime64"),
        (np.array([1, True], object), "not bool"),
        (np.array(["a", None]), "not NoneType"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_arrays_of_other_keys_are_refused(array, words):
    with pytest.raises((TypeError, ValueError), match=words):
        vp_of(array)


def test_a_record_is_hashed_as_the_tuple_of_its_fields():
    keys = np.rec.fromarrays([[3, 1, 3], ["x", "y", "x"]])
    assert vp_of(keys).tolist() == [vp_of((3, "x")), vp_of((1, "y")), vp_of((3, "x"))]
