"""Arbitrary frames, and a way to compare them."""

from dataclasses import replace

from hypothesis import strategies as st

from phoenix._space.vpset import VpSet
from phoenix._transport.frame import DirectFrame, Frame

_words = st.integers(0, 2**64 - 1)

_bodies = st.binary(max_size=40)
_buffers = st.just(()) | st.lists(_bodies.map(memoryview), max_size=3)
_numbers = st.integers(0, 2**32 - 1)

frames = st.builds(
    Frame,
    st.integers(0, 2),
    _words,
    _words | st.just(-1) | st.lists(_words, max_size=3).map(VpSet.of),
    _bodies,
    _buffers,
    _numbers,
) | st.builds(DirectFrame, st.integers(0, 7), _words, _numbers, _bodies, _buffers, _words)


def plain(frame):
    return replace(frame, buffers=[bytes(buffer) for buffer in frame.buffers])
