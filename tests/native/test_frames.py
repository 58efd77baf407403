"""The fast path's reader and writer of frames, against `Decoder` and the codec."""

import gc
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._comm.blocking.purposes import COLLECTIVE, EAGER
from phoenix._comm.collectives.channel import CollectiveLog
from phoenix._transport.frame import DirectFrame
from phoenix._transport.framing import SHORT_BODY_BYTES, Decoder
from phoenix._transport.reliable_stream import ReliableStream
from phoenix.errors import ProtocolError
from phoenix.mpi._data.buffer_arguments import BY_DTYPE
from phoenix.mpi._data.ops import SUM
from tests.native.channels import channel_pair, encoded, tcp_pair, waiting_bytes
from tests.native.ranks import MEDIA, check_in_c, world_of
from tests.support.frames import frames
from tests.support.tcp import block_until

RING_BYTES = 16 * 1024
ANY_TAG = -1


@pytest.fixture(scope="module")
def world():
    with world_of(2, "rings") as world:
        yield world


class Wire:
    """Takes the place of rank 0's link to rank 1, and holds whatever bytes a test likes."""

    is_idle = True

    def __init__(self, pair, medium):
        self.near, self.far = pair.channels if medium == "rings" else pair.sockets
        self.ring = self.near if medium == "rings" else None
        self.bypass = self.ring or self.near.fileno()
        self.byte_stream = ReliableStream()

    def before_native_read(self):
        pass

    def put(self, data):
        assert self.far.send(data) == len(data)
        if self.ring is None:
            block_until(lambda: waiting_bytes(self.near) == len(data))

    def left(self):
        """Read what the fast path has left."""
        is_empty = not (self.ring.is_readable() if self.ring else waiting_bytes(self.near))
        return b"" if is_empty else self.near.recv(1 << 20)


@contextmanager
def wire_of(world, medium, before_the_wrap=0, ring_bytes=RING_BYTES):
    links = world.ranks[0].links
    with channel_pair(ring_bytes, tcp_pair) as pair:
        for writer, reader in (pair.channels, pair.channels[::-1]):
            reader.recv(writer.send(bytes(ring_bytes - before_the_wrap)))
        if medium == "sockets":
            for each in pair.sockets:
                each.recv(1)  # the wake-up
        real, links[1] = links[1], Wire(pair, medium)
        try:
            yield links[1]
        finally:
            links[1] = real


def only_frame(data):
    """The frame that Python finds in `data`, which must be just one whole frame."""
    decoder = Decoder()
    [frame] = decoder.feed(data)
    assert decoder.is_between_frames and not decoder.has_signal
    return frame


# Pairs of a place and a new byte. Heads and envelopes are at the start.
_edits = st.lists(st.tuples(st.integers(0, 110), st.integers(0, 255)), max_size=2)
_cuts = st.none() | st.integers(0, 130)
_wraps = st.integers(0, 130)


def damaged(data, edits, cut):
    data = bytearray(data)
    for place, value in edits:
        data[place % len(data)] = value
    return bytes(data[:cut])


def check_receive(world, wire, data, room):
    """Whatever C takes must be the message that Python finds there. Say whether it took one."""
    rank, memory = world.ranks[0], bytearray(b"?" * (room + 8))
    wire.put(data)
    if room % 2:
        is_done = rank.spy.real.receive(rank.context, np.frombuffer(memory, "u1")[:room], 1, -1)
    else:
        message = rank.spy.real.receive_bytes(rank.context, 1, ANY_TAG)
        is_done = message is not None
    left = wire.left()
    taken = data[: len(data) - len(left)]
    assert taken + left == data and bool(taken) == is_done
    assert memory[room:] == b"?" * 8
    if is_done:
        frame = only_frame(taken)
        assert (type(frame), frame.purpose, frame.key) == (DirectFrame, EAGER, 0)
        assert frame.context == rank.context.id and len(frame.buffers) <= 1
        expected = bytes(frame.buffers[0] if frame.buffers else frame.body)
        assert (memory == expected.ljust(room + 8, b"?")) if room % 2 else (message == expected)
    assert wire.byte_stream.received == (0 if wire.ring else len(taken))
    wire.byte_stream.received = 0
    return is_done


def message(world, data, in_buffer):
    body, buffers = (b"", [memoryview(data)]) if in_buffer and data else (data, ())
    return DirectFrame(EAGER, world.ranks[0].context.id, 7, body, buffers)


@pytest.mark.parametrize("medium", MEDIA)
@settings(max_examples=300)
@given(st.sampled_from([0, 1, 21, 22, 465, 486, 487, 600]), st.booleans(), _edits, _cuts, _wraps)
def test_a_damaged_message_is_read_as_python_reads_it_or_not_at_all(
    world, medium, size, in_buffer, edits, cut, wrap
):
    whole = encoded(message(world, (bytes(range(256)) * 3)[:size], in_buffer))
    with wire_of(world, medium, wrap) as wire:
        for room in (600, 601):
            assert check_receive(world, wire, whole * 2, room)
            check_receive(world, wire, damaged(whole * 2, edits, cut), room)


@pytest.mark.parametrize("medium", MEDIA)
@pytest.mark.parametrize("in_buffer", [False, True])
def test_every_cut_and_every_flipped_bit_of_a_message(world, medium, in_buffer):
    whole = encoded(message(world, b"a message", in_buffer))
    with wire_of(world, medium) as wire:
        for place in range(len(whole)):
            assert not check_receive(world, wire, whole[:place], 99)
            for bit in range(8):
                data = damaged(whole * 9, [(place, whole[place] ^ 1 << bit)], None)
                check_receive(world, wire, data, 999)


@pytest.mark.parametrize("medium", MEDIA)
@given(frames, st.booleans())
def test_other_frames_are_left_for_python(world, medium, frame, is_nearly_a_message):
    if is_nearly_a_message and type(frame) is DirectFrame:
        frame = replace(frame, purpose=EAGER, context=world.ranks[0].context.id, key=frame.key % 2)
    with wire_of(world, medium) as wire:
        if check_receive(world, wire, encoded(frame), 99):
            assert not (frame.body and frame.buffers)


def test_a_short_frame_that_is_too_long_is_left_for_python_to_refuse(world):
    whole = bytearray(encoded(message(world, bytes(SHORT_BODY_BYTES), False)) + b"x")
    whole[1:5] = (SHORT_BODY_BYTES + 1).to_bytes(4, "little")
    with pytest.raises(ProtocolError):
        Decoder().feed(bytes(whole))
    with wire_of(world, "rings", ring_bytes=4 * RING_BYTES) as wire:
        assert not check_receive(world, wire, bytes(whole), 0)


@pytest.mark.parametrize("wrap", [0, 1, 25, 46, 47, 48, 20_000])
def test_a_message_is_written_as_python_writes_it(world, wrap):
    rank = world.ranks[0]
    for size in (0, 1, SHORT_BODY_BYTES, SHORT_BODY_BYTES + 1, 50_000, _limits.EAGER_BYTES):
        data = np.random.default_rng(size).bytes(size)
        with wire_of(world, "rings", wrap, 2 * _limits.EAGER_BYTES) as wire:
            assert rank.spy.real.send(rank.context, data, 1, 7)
            assert wire.far.recv(1 << 20) == encoded(message(world, data, size > SHORT_BODY_BYTES))


def _bcast(comm):
    return comm.bcast(bytes(238) if comm.rank else None, 1)


def _allreduce(count):
    def call(comm):
        comm.Allreduce(np.full(count, float(comm.rank)), total := np.zeros(count))
        return total.tobytes()

    return call


def _attempt(rank, count):
    """Rank 0's direct call of the fast path, which gives its result as bytes, or else None."""
    if not count:
        return rank.spy.real.bcast_bytes(rank.context, None, 1)
    total = np.zeros(count)
    is_done = rank.spy.real.allreduce(rank.context, np.zeros(count), total, SUM)
    return total.tobytes() if is_done else None


@pytest.mark.parametrize("count", [0, 1, 3, 1100], ids=["bcast", "float", "bytes", "array"])
def test_a_damaged_envelope_is_taken_only_if_python_would_find_the_awaited_one(world, count):
    [awaited] = check_in_c(world, _allreduce(count) if count else _bcast)[1].sent[0]
    whole, rank = encoded(awaited), world.ranks[0]
    *fields, awaited_value = codec.decode(awaited.body, awaited.buffers)

    def check(data, wrap):
        rank.context.collectives = CollectiveLog()
        with wire_of(world, "rings", wrap) as wire:
            wire.put(data)
            result, left = _attempt(rank, count), wire.left()
        rank.driver.unfinished.clear()
        if result is None:
            assert left == data
            return False
        frame = only_frame(data[: len(data) - len(left)])
        assert (frame.purpose, frame.context, frame.key) == (COLLECTIVE, rank.context.id, 0)
        *its_fields, value = codec.decode(frame.body, frame.buffers)
        assert its_fields == fields and type(value) is type(awaited_value)
        if count:
            value = np.frombuffer(value) if type(value) is bytes else value
            with np.errstate(all="ignore"):
                value = (np.zeros(count) + value).tobytes()
        assert result == value
        return True

    @given(_edits, _cuts, _wraps)
    def fuzz(edits, cut, wrap):
        check(damaged(whole + bytes(300), edits, cut), wrap)

    assert check(whole, 30)
    fuzz()
    for place in range(min(len(whole), 130)):
        assert not check(whole[:place], place)
        check(damaged(whole + bytes(300), [(place, whole[place] ^ 1)], None), place)


def test_calls_that_succeed_decline_or_raise_keep_no_references(world):
    rank, array, data = world.ranks[0], np.zeros(3), b"some bytes"
    fast, context = rank.spy.real, rank.context
    [envelope] = check_in_c(world, _allreduce(3))[1].sent[0]
    eager = encoded(message(world, data, False))
    spec = [array, 3, BY_DTYPE[array.dtype]]

    def calls(wire):
        context.collectives = CollectiveLog()
        wire.put(encoded(envelope) + eager * 3)
        assert fast.allreduce(context, spec, array, SUM)
        assert fast.receive(context, spec, 1, 7) and fast.receive_bytes(context, 1, 7)
        assert fast.complete(rank.comm.Irecv(array, 1, 7)._operation())
        assert fast.send(context, data, 1, 7) and fast.send(context, spec, 1, 7)
        assert not fast.allreduce(context, array, array, SUM)
        assert not fast.allreduce(context, data, array, SUM)
        assert not (fast.receive(context, array, 1, 7) or fast.receive(context, data, 1, 7))
        assert not (fast.bcast(context, array, 1) or fast.bcast_bytes(context, None, 1))
        assert fast.allreduce_float(context, 1.5, SUM) is None and not fast.barrier(context)
        with suppress(AttributeError):
            fast.send(array, data, 1, 7)
        rank.driver.unfinished.clear()
        wire.far.recv(1 << 20)
        array[:] = 0

    def census():
        gc.collect()
        watched = array, data, spec, context, context.id, context.matcher, context.matcher.posted
        watched += wire, wire.ring, SUM._state, spec[2], spec[2]._state, context.members
        return list(map(sys.getrefcount, watched)), sys.getallocatedblocks()

    with wire_of(world, "rings") as wire:
        for _ in range(300):
            calls(wire)
        references, blocks = census()
        for _ in range(1000):
            calls(wire)
        assert census()[0] == references and census()[1] - blocks < 500


@pytest.mark.parametrize(
    "name",
    [
        *("send", "receive", "receive_bytes", "complete", "barrier"),
        *("allreduce", "allreduce_float", "bcast", "bcast_bytes"),
    ],
)
def test_nonsense_arguments_decline_or_raise_and_leave_the_locks_free(world, name):
    rank = world.ranks[0]
    for count in range(6):
        for junk in (None, "text", -(2**70), [], np.zeros(4)[::2]):
            for first in (junk, rank.context) if name != "barrier" else (junk,):
                with suppress(TypeError, AttributeError):
                    assert not getattr(rank.spy.real, name)(*[first, *[junk] * 4][:count])
    assert not rank.lock._is_owned() and not rank.transport._lock._is_owned()
