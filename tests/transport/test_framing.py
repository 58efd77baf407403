import struct
import tracemalloc
from itertools import zip_longest
from threading import RLock
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import _limits
from phoenix._transport import framing, reliable_stream
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, DirectFrame, Frame
from phoenix._transport.framing import CHUNK_BYTES, Decoder, Outbox, chunks
from phoenix._transport.interface import PostedBuffers
from phoenix._transport.reliable_stream import ReliableStream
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


def named_frame(name, data=None):
    return Frame(USER, 0, name, b"", () if data is None else [memoryview(data)])


class Wire:
    def __init__(self):
        self.stream, self.decoder, self.frames = ReliableStream(), Decoder(), []
        self.outbox = Outbox(self.stream, RLock())

    def write(self, count):
        self.outbox.refill()
        data = b"".join(self.stream.unwritten)[:count]
        self.stream.advance(len(data))
        self.frames += self.decoder.feed(data)

    def drain(self):
        while self.outbox.refill():
            self.write(300_001)
        return [frame.dest for frame in self.frames]


def test_control_overtakes_and_the_other_lanes_take_turns():
    wire = Wire()
    wire.outbox.put(DATA, named_frame(1, bytes(6 * CHUNK_BYTES)))
    wire.outbox.put(DATA, named_frame(2))
    wire.write(10)
    wire.outbox.put(BULK, named_frame(3, bytes(2 * CHUNK_BYTES)))
    wire.outbox.put(CONTROL, named_frame(4, bytes(3 * CHUNK_BYTES)))
    assert wire.drain() == [4, 3, 1, 2]


def test_a_pending_send_detached_half_way_no_longer_reads_the_senders_memory():
    wire, data = Wire(), bytearray(b"a" * 3 * CHUNK_BYTES)
    pending = wire.outbox.put(DATA, named_frame(1, data))
    wire.write(1000)
    pending.detach()
    data.clear()  # raises while any view is left
    wire.drain()
    assert pending.written
    assert wire.frames[0].buffers[0] == b"a" * 3 * CHUNK_BYTES


def test_a_backlog_goes_to_disk_and_keeps_its_order_and_its_pending_sends(monkeypatch):
    monkeypatch.setattr(_limits, "QUEUE_MEMORY_BYTES", 10_000)
    wire, last = Wire(), bytearray(b"last")
    for name in range(500):
        wire.outbox.put(DATA, named_frame(name))
    pending = wire.outbox.put(DATA, named_frame(500, last))
    pending.awaited = True
    last.clear()
    assert not pending.written
    assert wire.drain() == list(range(501))
    assert pending.written and wire.stream.owes_notice
    assert wire.frames[-1].buffers[0] == b"last"


def test_streams_are_drawn_only_when_there_is_room():
    wire, drawn = Wire(), []

    def pieces(names):
        for name in names:
            drawn.append(name)
            yield named_frame(name, bytes(CHUNK_BYTES // 2))

    wire.outbox.streams += [pieces([1, 2]), pieces([]), pieces([3])]
    wire.write(10)
    assert drawn == [1]
    assert wire.drain() == [1, 2, 3]


def test_a_buffer_that_awaits_its_ack_through_a_reconnection_is_not_read_once_released():
    stream, lent = ReliableStream(), bytearray(b"x" * 600_000)
    outbox = Outbox(stream, RLock())
    stream.should_await_ack = lambda: True
    pending = outbox.put(DATA, named_frame(1, lent))
    outbox.refill()
    stream.advance(sum(map(len, stream.unwritten)))
    assert not pending.written
    stream.resume(0)
    stream.release()
    assert pending.written
    lent[:] = bytes(len(lent))
    [whole] = Decoder().feed(b"".join(stream.unwritten))
    [arrived] = whole.buffers
    assert set(arrived) == {ord("x")}


def test_detaching_many_pending_sends_copies_the_batch_ahead_of_them_once(monkeypatch):
    wire, copied, lent = Wire(), [], bytearray(b"x" * 600_000)

    def counting(pieces):
        copied.extend(len(piece) for piece in pieces if not isinstance(piece, bytes))
        return real(pieces)

    real = reliable_stream.copied
    for module in (framing, reliable_stream):
        monkeypatch.setattr(module, "copied", counting)
    for _ in range(2):
        first = wire.outbox.put(DATA, named_frame(0, lent))
        wire.write(100)
        for number in range(1, 20):
            wire.outbox.put(DATA, named_frame(number)).detach()
        first.detach()
        lent[:] = bytes(len(lent))
        assert wire.drain() == list(range(20))
        assert set(wire.frames[0].buffers[0]) == {ord("x")}
        lent[:], wire.frames = b"x" * len(lent), []
    assert sum(copied) < 2 * len(lent)


PAYLOAD = bytes(range(256)) * 40
BUFFERS = PostedBuffers()


def carried(key):
    frame = DirectFrame(2, 3, 7, b"body", [memoryview(b"first"), memoryview(PAYLOAD)], key)
    [arrived] = Decoder(BUFFERS).feed(b"".join(b"".join(chunk) for chunk in chunks(DATA, frame)))
    assert plain(arrived) == DirectFrame(2, 3, 7, b"body", [b"first", PAYLOAD], key)
    return arrived.buffers[-1]


@pytest.mark.parametrize("room", [0, 5])
def test_the_last_buffer_lands_where_it_was_aimed(room):
    posted = bytearray(len(PAYLOAD) + room)
    key = BUFFERS.post(memoryview(posted))
    assert carried(key).obj is posted
    assert posted == PAYLOAD + bytes(room)
    assert not BUFFERS.withdraw(key)


def test_a_buffer_that_is_too_small_is_left_alone():
    posted = bytearray(len(PAYLOAD) - 1)
    carried(BUFFERS.post(memoryview(posted)))
    assert not any(posted)


def test_a_withdrawn_buffer_is_left_alone():
    posted = bytearray(len(PAYLOAD))
    key = BUFFERS.post(memoryview(posted))
    assert BUFFERS.withdraw(key)
    carried(key)
    assert not any(posted)
