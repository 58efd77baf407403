"""Sendable values for Hypothesis, and a comparison that is strict about types."""

import dataclasses
from pathlib import Path, PureWindowsPath

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from phoenix import _codec as codec
from phoenix._space.vpset import VpSet


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    y: object


@dataclasses.dataclass(slots=True)
class Slotted:
    first: object
    second: object


_atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(max_size=8),
    st.binary(max_size=8),
    st.sampled_from([Path(), Path("/a/é b"), PureWindowsPath(r"C:\x")]),
    st.lists(st.integers(0, 2**64 - 1), max_size=4).map(VpSet.of),
)
_keys = _atoms | st.tuples(_atoms, _atoms) | st.frozensets(_atoms, max_size=2)
_dtypes = numpy_st.scalar_dtypes() | numpy_st.byte_string_dtypes()
_dtypes |= numpy_st.unicode_string_dtypes() | numpy_st.array_dtypes(allow_subarrays=True)
arrays = numpy_st.arrays(_dtypes, numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3))
values = st.recursive(
    _atoms | arrays | numpy_st.scalar_dtypes().flatmap(numpy_st.from_dtype),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.sets(_keys, max_size=3),
        st.dictionaries(_keys, inner, max_size=3),
        st.builds(Point, inner, inner),
        st.builds(Slotted, inner, inner),
    ),
    max_leaves=8,
)


def through_bytes(value):
    body, buffers = codec.encode(value)
    return codec.decode(body, [memoryview(bytearray(buffer)) for buffer in buffers])


def assert_same(received, sent):
    assert type(received) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
        for name in sent.dtype.names or ():
            assert_same(received[name], sent[name])
        if not sent.dtype.names:
            np.testing.assert_array_equal(received, sent)
    elif isinstance(sent, list | tuple):
        for pair in zip(received, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, dict):
        assert_same(list(received.items()), list(sent.items()))
    elif isinstance(sent, set | frozenset):
        assert {(type(item), item) for item in received} == {(type(item), item) for item in sent}
    elif dataclasses.is_dataclass(sent):
        for field in dataclasses.fields(sent):
            assert_same(getattr(received, field.name), getattr(sent, field.name))
    else:
        assert received == sent
