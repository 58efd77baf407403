import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._transport.frame import USER, Frame
from phoenix._transport.framing import CHUNK_BYTES, Decoder
from phoenix._transport.outbox import Outbox
from phoenix._transport.retransmit import Ledger
from phoenix.errors import ProtocolError

PATTERN = bytes(range(251)) * 9000
sizes = st.sampled_from([0, 1, 300, 16_384, 16_385, 70_000, 2 * CHUNK_BYTES])
amounts = st.integers(1, 40) | st.integers(1, 3 * CHUNK_BYTES)
steps = st.one_of(
    st.tuples(st.just("send"), st.integers(0, 2), sizes),
    st.tuples(st.sampled_from(["write", "arrive"]), amounts),
    st.tuples(st.sampled_from(["take_back", "give_back", "note_receipt", "hear_receipt", "reset"])),
)


class Channel:
    """One direction of a link, whose sender scribbles on each buffer as soon as it may."""

    def __init__(self):
        self.outbox, self.decoder = Outbox(), Decoder()
        self.outbox.is_worth_lingering = lambda lent_bytes: lent_bytes > 50_000
        self.in_flight, self.received, self.receipts = bytearray(), 0, []
        self.lent, self.sent, self.heard = [], [[], [], []], [[], [], []]

    def send(self, lane, size):
        content = PATTERN[len(self.sent[lane]) :][:size]
        buffer = bytearray(content)
        frame = Frame(USER, 0, lane, b"", [memoryview(buffer)] if size else ())
        self.lent.append((self.outbox.put(lane, frame), buffer))
        self.sent[lane].append(content)

    def write(self, count):
        if self.outbox.refill():
            data = b"".join(self.outbox.batch)[:count]
            self.in_flight += data
            self.outbox.advance(len(data))
        self._scribble(lambda pending: pending.written)

    def take_back(self):
        self._scribble(lambda pending: pending.detach() or True)

    def give_back(self):
        self.outbox.give_back()
        self._scribble(lambda pending: pending.written)

    def arrive(self, count):
        data, self.in_flight = bytes(self.in_flight[:count]), self.in_flight[count:]
        self.received += len(data)
        for frame in self.decoder.feed(data):
            lane, buffers = frame.dest, frame.buffers
            self.heard[lane].append(b"".join(buffers))

    def note_receipt(self):
        self.receipts.append(self.received)

    def hear_receipt(self):
        if self.receipts:
            self.outbox.ledger.acknowledge(self.receipts.pop(0))

    def reset(self):
        self.in_flight.clear()
        assert self.outbox.ledger.can_resume(self.received)
        self.outbox.rewind(self.received)

    def _scribble(self, is_free):
        for pending, buffer in self.lent:
            if is_free(pending):
                buffer[:] = bytes(len(buffer))


@settings(max_examples=60, deadline=None)
@given(st.lists(steps, max_size=30))
def test_any_order_of_writes_receipts_and_resets_delivers_each_frame_once(script):
    channel = Channel()
    for step, *arguments in script:
        getattr(channel, step)(*arguments)
    while channel.outbox.refill():
        channel.write(len(PATTERN))
    channel.reset()
    channel.write(1 << 40)
    channel.arrive(1 << 40)
    channel.give_back()
    is_same = channel.heard == channel.sent  # too long to show
    assert is_same
    assert all(pending.written for pending, _ in channel.lent)
    ledger = channel.outbox.ledger
    ledger.acknowledge(channel.received)
    assert (ledger.sent, ledger.unacknowledged()) == (channel.received, [])


def test_only_the_unacknowledged_tail_of_a_buffer_is_copied():
    ledger, lent = Ledger(), bytearray(PATTERN)
    ledger.lend([memoryview(lent)], len(lent))
    ledger.acknowledge(len(lent) - 20_000)
    ledger.own()
    lent.clear()  # raises while any view is left
    assert b"".join(ledger.unacknowledged()) == PATTERN[-20_000:]


def test_counts_that_cannot_be_true_are_refused():
    ledger = Ledger()
    ledger.recent += b"12345"
    ledger.acknowledge(2)
    assert [count for count in range(8) if ledger.can_resume(count)] == [2, 3, 4, 5]
    with pytest.raises(ProtocolError, match="acknowledged 6 bytes, of 5 sent"):
        ledger.acknowledge(6)
