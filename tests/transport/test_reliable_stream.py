from threading import RLock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import _limits
from phoenix._transport import reliable_stream
from phoenix._transport.frame import USER, Frame
from phoenix._transport.framing import CHUNK_BYTES, Decoder, Outbox
from phoenix._transport.reliable_stream import ReliableStream, RetransmitBuffer
from phoenix.errors import ProtocolError
from tests.support.tcp import block_until, ends, in_trio, note, until

PATTERN = bytes(range(251)) * 9000
sizes = st.sampled_from([0, 1, 300, 16_384, 16_385, 70_000, 2 * CHUNK_BYTES])
amounts = st.integers(1, 40) | st.integers(1, 3 * CHUNK_BYTES)
steps = st.one_of(
    st.tuples(st.just("send"), st.integers(0, 2), sizes),
    st.tuples(st.sampled_from(["write", "arrive"]), amounts),
    st.tuples(st.sampled_from(["detach", "release", "note_ack", "hear_ack", "reset"])),
)


class Channel:
    """One direction of a link, whose sender scribbles on each buffer as soon as it may."""

    def __init__(self):
        self.stream, self.decoder = ReliableStream(), Decoder()
        self.outbox = Outbox(self.stream, RLock())
        self.stream.should_await_ack = lambda: self.stream.buffer.borrowed_bytes > 50_000
        self.in_flight, self.received, self.acks = bytearray(), 0, []
        self.lent, self.sent, self.heard = [], [[], [], []], [[], [], []]

    def send(self, lane, size):
        content = PATTERN[len(self.sent[lane]) :][:size]
        buffer = bytearray(content)
        frame = Frame(USER, 0, lane, b"", [memoryview(buffer)] if size else ())
        self.lent.append((self.outbox.put(lane, frame), buffer))
        self.sent[lane].append(content)

    def write(self, count):
        if self.outbox.refill():
            data = b"".join(self.stream.unwritten)[:count]
            self.in_flight += data
            self.stream.advance(len(data))
        self._scribble(lambda pending: pending.written)

    def detach(self):
        self._scribble(lambda pending: pending.detach() or True)

    def release(self):
        self.stream.release()
        self._scribble(lambda pending: pending.written)

    def arrive(self, count):
        data, self.in_flight = bytes(self.in_flight[:count]), self.in_flight[count:]
        self.received += len(data)
        for frame in self.decoder.feed(data):
            lane, buffers = frame.dest, frame.buffers
            self.heard[lane].append(b"".join(buffers))

    def note_ack(self):
        self.acks.append(self.received)

    def hear_ack(self):
        if self.acks:
            self.stream.buffer.acknowledge(self.acks.pop(0))

    def reset(self):
        self.in_flight.clear()
        assert self.stream.buffer.can_resume(self.received)
        self.stream.resume(self.received)

    def _scribble(self, is_free):
        for pending, buffer in self.lent:
            if is_free(pending):
                buffer[:] = bytes(len(buffer))


@settings(max_examples=60, deadline=None)
@given(st.lists(steps, max_size=30))
def test_any_order_of_writes_acks_and_resets_delivers_each_frame_once(script):
    channel = Channel()
    for step, *arguments in script:
        getattr(channel, step)(*arguments)
    while channel.outbox.refill():
        channel.write(len(PATTERN))
    channel.reset()
    channel.write(1 << 40)
    channel.arrive(1 << 40)
    channel.release()
    is_same = channel.heard == channel.sent  # too long to show
    assert is_same
    assert all(pending.written for pending, _ in channel.lent)
    kept = channel.stream.buffer
    kept.acknowledge(channel.received)
    assert (kept.sent, kept.unacknowledged()) == (channel.received, [])


def test_only_the_unacknowledged_tail_of_a_buffer_is_copied():
    kept, lent = RetransmitBuffer(), bytearray(PATTERN)
    kept.borrow([memoryview(lent)], len(lent))
    kept.acknowledge(len(lent) - 20_000)
    kept.copy_borrowed()
    lent.clear()  # raises while any view is left
    assert b"".join(kept.unacknowledged()) == PATTERN[-20_000:]


def test_counts_that_cannot_be_true_are_refused():
    kept = RetransmitBuffer()
    kept.recent += b"12345"
    kept.acknowledge(2)
    assert [count for count in range(8) if kept.can_resume(count)] == [2, 3, 4, 5]
    with pytest.raises(ProtocolError, match="acknowledged 6 bytes, of 5 sent"):
        kept.acknowledge(6)


SIZE = 600 * _limits.KIB


def link_up(a, b):
    a.send(1, note("open"))
    b.hear()


@in_trio
async def test_a_buffer_whose_ack_comes_in_time_is_never_copied(monkeypatch):
    monkeypatch.setattr(reliable_stream, "_COPY_BYTES_A_SECOND", 1)
    monkeypatch.setattr("phoenix._transport.reliable_stream.copy_of", pytest.fail)
    async with ends(2, shared_memory=False) as (a, b):
        link_up(a, b)
        pending = a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytearray(SIZE))]))
        assert len(b.hear()[2].buffers[0]) == SIZE
        await until(lambda: pending.written)
        assert not a.events


@in_trio
async def test_a_send_does_not_wait_for_a_receiver_that_is_busy():
    async with ends(2, shared_memory=False) as (a, b):
        link_up(a, b)
        lent = bytearray(b"x" * SIZE)
        with b.lock:
            pending = a.send(1, Frame(USER, 0, 0, b"", [memoryview(lent)]))
            block_until(lambda: pending.written)
            lent[:] = bytes(SIZE)
            b.call("reset", 0)
        assert b.hear()[2].buffers[0] == b"x" * SIZE


@in_trio
async def test_a_frame_sent_during_the_wait_ends_it(monkeypatch):
    monkeypatch.setattr(reliable_stream, "_COPY_BYTES_A_SECOND", 1)
    async with ends(2, shared_memory=False) as (a, b):
        link_up(a, b)
        with b.lock:
            first = a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytearray(SIZE))]))
            block_until(lambda: a.transport._links[1].byte_stream.awaiting_ack)
            second = a.send(1, note("next"))
            block_until(lambda: first.written and second.written)
        b.hear()
        assert b.hear() == ("frame", 0, note("next"))


@in_trio
async def test_a_buffer_is_copied_even_if_an_ack_waits_to_be_written():
    async with ends(2, shared_memory=False) as (a, b):
        link_up(a, b)
        link, lent = a.transport._links[1], bytearray(b"x" * 50_000)
        with a.inside(), b.lock:
            link._want_to_write()
            link._check_ack_wait()  # a wait ends before the socket is next found writable
            link._send_ack()
            if pending := a.send(1, Frame(USER, 0, 0, b"", [memoryview(lent)])):
                pending.detach()
            lent[:] = bytes(len(lent))
            a.send(1, note("next"))
            b.call("reset", 0)
        assert set(b.hear()[2].buffers[0]) == {ord("x")}
        assert b.hear() == ("frame", 0, note("next"))
