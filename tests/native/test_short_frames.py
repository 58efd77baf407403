"""The extension's writer and reader of short frames, against `short` and `Decoder`."""

from collections import deque
from contextlib import suppress
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._native._datapath import read_short, write_short
from phoenix._transport.frame import USER, DirectFrame, Frame
from phoenix._transport.framing import Decoder, short
from phoenix.errors import ProtocolError
from tests.native.channels import channel_pair, encoded
from tests.support.frames import frames, plain

RING_BYTES = 1 << 20


def link_of(channel):
    return SimpleNamespace(ring=channel, bypass=channel, is_idle=True)


def rest_of(channel):
    return channel.recv(RING_BYTES) if channel.is_readable() else b""


def decoded(data):
    """The frames that Python finds in `data`, up to any error."""
    decoder, found = Decoder(), []
    with suppress(ProtocolError):
        for at in range(len(data)):
            found += decoder.feed(data[at : at + 1])
            if decoder.ended or decoder.partial:  # a damaged head may claim gigabytes
                break
    return list(map(plain, found))


@given(frames)
def test_a_frame_is_written_just_if_and_as_python_would_write_it_short(frame):
    with channel_pair(RING_BYTES) as ((near, far), _, _):
        is_written = write_short(link_of(near), frame, DirectFrame)
        assert (rest_of(far), is_written) == (short(frame) or b"", short(frame) is not None)


def test_nothing_is_written_to_a_link_that_is_busy_or_has_too_little_room():
    frame = Frame(USER, 0, 2**64 - 1, bytes(100))
    with channel_pair(4096) as ((near, _), _, _):
        assert not write_short(SimpleNamespace(ring=near, is_idle=False), frame, DirectFrame)
        while write_short(link_of(near), frame, DirectFrame):
            pass
        assert near.written_bytes == 4096 - 4096 % len(short(frame))


@settings(max_examples=200)
@given(st.lists(frames, max_size=4), st.data())
def test_the_reader_takes_only_what_python_would_and_leaves_the_rest_whole(sent, data):
    stream = bytearray(b"".join(map(encoded, sent))[:2000])
    for _ in range(data.draw(st.integers(0, 2)) if stream else 0):
        stream[data.draw(st.integers(0, len(stream) - 1))] = data.draw(st.integers(0, 255))
    stream = bytes(stream[: data.draw(st.integers(0, len(stream)) | st.none())])
    events = deque()
    with channel_pair(RING_BYTES) as ((near, far), _, _):
        far.send(stream)
        assert read_short(link_of(near), 7, events, Frame, DirectFrame) == bool(events)
        rest = rest_of(near)
    assert b"".join(short(frame) for _, frame in events) + rest == stream
    assert all(peer == 7 for peer, _ in events)
    assert [plain(frame) for _, frame in events] + decoded(rest) == decoded(stream)
    assert not (rest[:1] == b"\3" and decoded(rest)), "a whole short frame was left"
