import struct
import tracemalloc
from itertools import zip_longest
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import _limits
from phoenix._transport import framing
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, Frame
from phoenix.errors import NotSendableError, ProtocolError
from tests.support.frames import frames, plain

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def wire_chunks(lane, frame, chunk_bytes=framing.CHUNK_BYTES):
    return [b"".join(chunk) for chunk in framing.chunks(lane, frame, chunk_bytes)]


def decode(*parts):
    decoder = framing.Decoder()
    return [plain(frame) for part in parts for frame in decoder.feed(part)]


def flat_chunk(form=0, count=0, dest=0, body_bytes=0, rest=b""):
    payload = struct.pack("<BIQQBIQ", USER, 0, 0, dest, form, count, body_bytes) + rest
    return struct.pack("<BI", DATA, len(payload)) + payload


@seeded
@given(st.lists(frames, max_size=3), st.integers(7, 100))
def test_frames_survive_a_cut_at_every_byte(sent, chunk_bytes):
    data = b"".join(chunk for frame in sent for chunk in wire_chunks(DATA, frame, chunk_bytes))
    expected = [plain(frame) for frame in sent]
    for cut in range(len(data) + 1):
        assert decode(data[:cut], data[cut:]) == expected
    assert decode(*(bytes([byte]) for byte in data)) == expected


@seeded
@given(frames, st.integers(1, 50))
def test_bytes_may_be_received_straight_into_the_gap(frame, step):
    data, decoder, received = b"".join(wire_chunks(DATA, frame, 20)), framing.Decoder(), []
    while data:
        if decoder.owed:
            gap = decoder.gap()[:step]
            gap[:], data = data[: len(gap)], data[len(gap) :]
            received += decoder.filled(len(gap))
        else:
            received += decoder.feed(data[:step])
            data = data[step:]
    assert [plain(frame) for frame in received] == [plain(frame)]
    assert not any(buffer.readonly for buffer in received[0].buffers)


@seeded
@given(st.tuples(frames, frames, frames))
def test_lanes_interleave(sent):
    lanes = [wire_chunks(lane, sent[lane], 9) for lane in (CONTROL, DATA, BULK)]
    data = b"".join(b"".join(turn) for turn in zip_longest(*lanes, fillvalue=b""))
    by_last_chunk = sorted(range(3), key=lambda lane: len(lanes[lane]))
    assert decode(data) == [plain(sent[lane]) for lane in by_last_chunk]


def test_a_long_body_and_thousands_of_buffers_fit_the_kernels_limits():
    buffers = [memoryview(struct.pack("<I", index)) for index in range(3000)]
    frame = Frame(USER, 1, 2, bytes(range(256)) * 10_000, buffers)
    assert max(map(len, framing.chunks(DATA, frame))) <= 512
    assert decode(*wire_chunks(DATA, frame)) == [plain(frame)]


def test_the_documented_bytes():
    assert framing.short(Frame(1, 2, 3, b"hi", (), 4)).hex() == (
        "03" "02000000" "01" "04000000" "0200000000000000" "0300000000000000" "6869"
    )  # fmt: skip
    assert wire_chunks(DATA, Frame(USER, 0, 5, b"b", [memoryview(b"xy")])) == [
        flat_chunk(count=1, dest=5, body_bytes=1, rest=struct.pack("<Q", 2) + b"bxy")
    ]


def test_nothing_is_read_after_the_goodbye():
    decoder = framing.Decoder()
    frame = Frame(USER, 0, 0, b"last", ())
    assert decoder.feed(framing.short(frame) + framing.GOODBYE + b"\xff" * 9) == [frame]
    assert decoder.ended


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("<BI", DATA, 2**32 - 1),
        struct.pack("<BI", DATA, 0),
        struct.pack("<BIBIQQ", 3, 2**32 - 1, 0, 0, 0, 0),
        flat_chunk(body_bytes=2**63),
        flat_chunk(count=2**32 - 1),
        flat_chunk(count=2, rest=struct.pack("<QQ", _limits.MESSAGE_BYTES, 1)),
        flat_chunk(form=2, dest=2**40),
        flat_chunk(form=2, dest=3, rest=b"abc"),
        flat_chunk(form=9),
        flat_chunk(rest=b"surplus"),
        flat_chunk(body_bytes=5) + framing.GOODBYE,
    ],
)
def test_nonsense_is_refused_without_a_large_allocation(data):
    tracemalloc.start()
    try:
        with mock.patch("mmap.mmap", side_effect=AssertionError), pytest.raises(ProtocolError):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < _limits.MIB
    finally:
        tracemalloc.stop()


@seeded
@given(frames, st.data())
def test_a_damaged_stream_raises_only_our_error(frame, data):
    damaged = bytearray(b"".join(wire_chunks(DATA, frame, 50)))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    with mock.patch.object(_limits, "MESSAGE_BYTES", _limits.MIB):
        try:
            received = decode(bytes(damaged))
        except ProtocolError:
            return
    assert len(received) <= 2


def test_the_sender_refuses_a_message_over_the_limit(monkeypatch):
    monkeypatch.setattr(_limits, "MESSAGE_BYTES", 10)
    with pytest.raises(NotSendableError, match="11 bytes"):
        framing.chunks(DATA, Frame(USER, 0, 0, b"", [memoryview(bytes(11))]))
