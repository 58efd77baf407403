"""`SharedChannel` by itself: the bytes, the wake-ups, the end, and what cannot crash it."""

import errno
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from phoenix._native import _datapath
from phoenix._transport.tcp import sockets
from tests.native.channels import HEADER_BYTES, channel_pair, is_readable, tcp_pair, waiting_bytes
from tests.support.tcp import PATIENCE_S

ends = st.integers(0, 1)


class TwoQueues(RuleBasedStateMachine):
    """The model of a channel is a bounded queue of bytes in each direction."""

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.queues = [bytearray(), bytearray()]  # by writer
        self.written, self.is_blocked = [0, 0], [False, False]
        self.random = random.Random(0)

    @initialize(capacity=st.sampled_from([1, 8, 64]))
    def open(self, capacity):
        self.capacity = capacity
        self.channels, self.sockets, _ = self.stack.enter_context(channel_pair(capacity))

    def teardown(self):
        self.stack.close()

    @rule(end=ends, sizes=st.lists(st.integers(0, 70), min_size=1, max_size=3))
    def write(self, end, sizes):
        pieces, channel = list(map(self.random.randbytes, sizes)), self.channels[end]
        fitting = b"".join(pieces)[: self.capacity - len(self.queues[end])]
        write, data = (channel.sendmsg, pieces) if pieces[1:] else (channel.send, pieces[0])
        if sum(sizes) and not fitting:
            with pytest.raises(BlockingIOError):
                write(data)
        else:
            assert write(data) == len(fitting)
        self.queues[end] += fitting
        self.written[end] += len(fitting)
        self.is_blocked[end] = len(fitting) < sum(sizes)

    @rule(end=ends, most=st.integers(1, 70), into=st.booleans())
    def read(self, end, most, into):
        channel, queue, gap = self.channels[end], self.queues[1 - end], bytearray(most)

        def read():
            return gap[: channel.recv_into(gap)] if into else channel.recv(most)

        if queue:
            assert read() == queue[:most]
        else:
            with pytest.raises(BlockingIOError):
                read()
        del queue[:most]

    @rule(end=ends)
    def sleep(self, end):
        self.channels[end].sleep()
        assert is_readable(self.sockets[end]) == self.has_work(end)

    def has_work(self, end):
        has_room = len(self.queues[end]) < self.capacity
        return bool(self.queues[1 - end]) or (self.is_blocked[end] and has_room)

    @invariant()
    def an_end_with_work_has_exactly_one_wake_up(self):
        for end in (0, 1):
            assert self.has_work(end) <= waiting_bytes(self.sockets[end]) <= 1

    @invariant()
    def the_counts_agree(self):
        for end, channel in enumerate(self.channels):
            assert channel.copy_unread() == self.queues[end]
            assert channel.unread_bytes == len(self.queues[end])
            assert channel.written_bytes == self.written[end]
            assert channel.read_bytes == self.written[1 - end] - len(self.queues[1 - end])
            assert channel.is_readable() == bool(self.queues[1 - end])
            assert channel.is_blocked == self.is_blocked[end]


TestAgainstTheModel = TwoQueues.TestCase
TestAgainstTheModel.settings = settings(max_examples=40, stateful_step_count=60)


@pytest.mark.parametrize("capacity", [1, 8, 64])
def test_a_long_random_walk_through_the_model(capacity):
    """Hypothesis favours short runs, in which a sleeping writer is seldom given room."""
    model, number = TwoQueues(), random.Random(capacity).randrange
    with model.stack:
        model.open(capacity)
        for _ in range(3000):
            action, end = number(3), number(2)
            if action == 0:
                model.write(end, [number(capacity + 2) for _ in range(number(1, 4))])
            elif action == 1:
                model.read(end, number(1, 2 * capacity + 1), bool(number(2)))
            else:
                model.sleep(end)
            model.an_end_with_work_has_exactly_one_wake_up()
            model.the_counts_agree()


@pytest.mark.parametrize("ring_bytes", [4096, 128 * 1024])
def test_two_threads_that_sleep_whenever_they_can_exchange_every_byte(ring_bytes):
    """Long copies release the GIL, so the two ends really run at once."""
    streams = [random.Random(end).randbytes(500 * min(ring_bytes, 16384)) for end in (0, 1)]

    def exchange(end):
        channel, choose = pair.channels[end], random.Random(end).choice
        received = bytearray(len(streams[end]))
        unsent, gap = memoryview(streams[end]), memoryview(received)
        while unsent or gap:
            with suppress(BlockingIOError):
                unsent = unsent[channel.send(unsent[: choose([1, 999, 70_000, 300_000])]) :]
            with suppress(BlockingIOError):
                gap = gap[channel.recv_into(gap[: choose([1, 999, 70_000, 300_000])]) :]
            if channel.is_blocked or (gap and not unsent):
                channel.sleep()
                assert is_readable(pair.sockets[end], PATIENCE_S), "a wake-up was lost"
        return received == streams[1 - end]

    with channel_pair(ring_bytes, tcp_pair) as pair, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(exchange, (0, 1))) == [True, True]


@pytest.mark.parametrize("is_reset", [False, True])
def test_the_end_of_the_connection_comes_after_the_data(is_reset):
    with channel_pair(64, tcp_pair) as ((writer, reader), (near, far), _):
        writer.send(b"last words")
        writer.close()
        sockets.abort(near) if is_reset else near.close()
        heard = b""
        with pytest.raises(ConnectionResetError if is_reset else EOFError):
            while is_readable(far, PATIENCE_S):
                reader.sleep()
                if reader.is_readable():
                    if not (data := reader.recv(3)):
                        raise EOFError
                    heard += data
        assert heard == b"last words"


# The offsets of both ends' two counts and of their requests for a wake-up.
_fields = st.sampled_from(range(0, 768, 128))
_values = st.integers(0, 200) | st.integers(0, 2**64 - 1) | st.integers(2**64 - 200, 2**64 - 1)


@given(st.lists(st.tuples(_fields, _values), min_size=1, max_size=8))
def test_damaged_counters_never_move_more_than_a_ring_at_once(damage):
    with channel_pair(64) as pair, mmap.mmap(pair.segment_fd, HEADER_BYTES) as header:
        for offset, value in damage:
            header[offset : offset + 8] = value.to_bytes(8, "little")
            for channel in pair.channels:
                assert len(channel.copy_unread()) == channel.unread_bytes <= 64
                with suppress(BlockingIOError):
                    assert len(channel.recv(1 << 20)) <= 64
                with suppress(BlockingIOError):
                    assert channel.recv_into(bytearray(9000)) <= 9000
                with suppress(BlockingIOError):
                    assert channel.send(bytes(9000)) <= 9000
                channel.sleep()


@pytest.mark.parametrize("ring_bytes", [0, 3, 100, -1, -2048, -(2**62), 2**62])
def test_a_ring_whose_size_is_not_a_sane_power_of_two_is_refused(ring_bytes, jobs):
    """This runs in a child, since the fault would be a SIGBUS."""
    source = f"""if True:
        from phoenix._native._datapath import SharedChannel, create_segment
        try:
            SharedChannel(create_segment("test", {ring_bytes}), False, 0)
        except OSError:
            print("refused")
    """
    assert jobs.python("-c", source).stdout == "refused\n"


def test_a_file_that_could_shrink_is_refused(tmp_path):
    with open(os.memfd_create("test"), "wb") as unsealed, open(tmp_path / "file", "w+b") as plain:
        for file in (unsealed, plain):
            file.truncate(HEADER_BYTES + 128)
            with pytest.raises(OSError, match="Invalid argument"):
                _datapath.SharedChannel(file.fileno(), False, -1)


def test_a_segment_cannot_be_resized_and_opens_only_by_its_name():
    with channel_pair(64) as pair, open(os.devnull) as other:
        with pytest.raises(PermissionError):
            os.ftruncate(pair.segment_fd, 0)
        os.close(_datapath.open_segment("test", os.getpid(), pair.segment_fd))
        before = os.listdir("/proc/self/fd")
        for name, fd in [("tes", pair.segment_fd), ("test", other.fileno()), ("test", 2**30)]:
            with pytest.raises(OSError):
                _datapath.open_segment(name, os.getpid(), fd)
        assert os.listdir("/proc/self/fd") == before


def refuses_all_use(channel):
    numbers = []
    for method, argument in [("send", b"x"), ("recv", 1), ("recv_into", bytearray(1))]:
        try:
            getattr(channel, method)(argument)
        except OSError as error:
            numbers.append(error.errno)
    channel.sleep()
    return numbers == [errno.EBADF] * 3 and not channel.copy_unread() and channel.is_readable()


def test_a_closed_channel_refuses_all_use():
    with channel_pair(64) as pair:
        pair.channels[0].send(b"x")
        pair.channels[0].close()
        assert refuses_all_use(pair.channels[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_a_channel_or_disturb_its_parent():
    with channel_pair(64) as ((writer, reader), (_, far), _):
        writer.send(b"for the parent")
        if not (child := os.fork()):
            try:
                os._exit(0 if refuses_all_use(writer) and refuses_all_use(reader) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert is_readable(far) and reader.recv(64) == b"for the parent"


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("send", (), TypeError),
        ("send", ("text",), TypeError),
        ("send", (memoryview(bytes(8))[::2],), BufferError),
        ("sendmsg", (), TypeError),
        ("sendmsg", (5,), TypeError),
        ("sendmsg", ([None],), TypeError),
        ("recv", (-1,), OSError),
        ("recv", (2**70,), OverflowError),
        ("recv", ("1",), TypeError),
        ("recv_into", (b"read only",), BufferError),
        ("recv_into", (None,), TypeError),
    ],
)
def test_a_bad_argument_raises_and_moves_nothing(method, arguments, error):
    with channel_pair(64) as ((one, other), _, _):
        other.send(b"kept")
        with pytest.raises(error):
            getattr(one, method)(*arguments)
        assert (one.written_bytes, one.recv(64)) == (0, b"kept")


def test_a_bad_later_piece_ends_the_write_and_no_buffer_stays_held():
    with channel_pair(64) as ((one, other), _, _):
        piece, gap = bytearray(b"good"), bytearray(9)
        references = sys.getrefcount(piece), sys.getrefcount(gap)
        assert one.sendmsg([piece, None, piece]) == other.recv_into(gap) == 4
        with pytest.raises(BlockingIOError):
            other.recv_into(gap)
        assert (sys.getrefcount(piece), sys.getrefcount(gap)) == references
