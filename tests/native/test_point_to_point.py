"""Sends and receives match in MPI's order, whichever of C and Python handles each message."""

import itertools
import random
import sys

import numpy as np
import pytest

from phoenix import _limits
from phoenix._comm.blocking.purposes import EAGER
from phoenix._transport.frame import DirectFrame
from phoenix.mpi._communicators import fast_path
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG
from phoenix.mpi._objects.errors import ERR_TRUNCATE, MPIError
from phoenix.mpi._objects.status import Status
from phoenix.mpi._startup import lifecycle
from tests.native.channels import encoded
from tests.native.ranks import MEDIA, world_of


@pytest.fixture(params=MEDIA)
def world(request, monkeypatch):
    with world_of(3, request.param) as world:
        monkeypatch.setattr(lifecycle, "engine", lambda: world.ranks[0].driver.engine)
        monkeypatch.setattr(lifecycle, "fast_path", lambda: world.ranks[0].driver.fast_path)
        yield world


def put(world, source, tag, data):
    world.put(source, 0, DirectFrame(EAGER, world.ranks[0].context.id, tag, data))


def play(world, seed):
    """Run a seeded script of sends and receives, and return what each receive got.

    A sender is changed only after Python has read all that waits, so that the order of arrival is
    fixed. A model of MPI's two queues says which receives can be waited for, and what they get.
    """
    choose, rank = random.Random(seed).choice, world.ranks[0]
    posted, unexpected, matched, got = [], [], [], []
    sender = 1

    def pair_off(receive, message):
        source, tag, _ = message
        if receive["source"] in (source, ANY_SOURCE) and receive["tag"] in (tag, ANY_TAG):
            receive["message"] = message
            return True
        return False

    def check(receive, status=None):
        source, tag, data = receive["message"]
        assert receive["buffer"] == data.ljust(12, b"?")
        assert status is None or (status.source, status.tag, status.count) == (
            source,
            tag,
            len(data),
        )
        got.append(receive["message"])

    for number in range(120):
        action = choose(["send"] * 8 + ["receive"] * 8 + ["wait"] * 4 + ["poll"])
        if action == "send":
            message = sender, choose([0, 1]), b"%d" % number * choose([1, 3])
            put(world, *message)
            if receive := next((each for each in posted if pair_off(each, message)), None):
                posted[:] = [each for each in posted if each is not receive]
                matched.append(receive)
            else:
                unexpected.append(message)
        elif action == "receive":
            receive = {
                "buffer": bytearray(b"?" * 12),
                "source": choose([sender] * 6 + [3 - sender, ANY_SOURCE]),
                "tag": choose([0, 1, ANY_TAG, ANY_TAG]),
            }
            arguments = tuple(receive.values())
            if message := next((each for each in unexpected if pair_off(receive, each)), None):
                unexpected.remove(message)
            if message and choose([True, False]):
                rank.comm.Recv(*arguments)
                check(receive)
            elif message or len(posted) < 3:
                receive["request"] = rank.comm.Irecv(*arguments)
                (matched if message else posted).append(receive)
        elif action == "wait" and matched:
            receive = matched.pop(choose(range(len(matched))))
            receive["request"].Wait(status := choose([None, Status()]))
            assert not receive["request"]
            check(receive, status)
        elif action == "poll":
            world.settle()
            sender = choose([1, 2])
    Request.Waitall([receive["request"] for receive in matched])
    for receive in matched:
        check(receive)
    return got


def test_matching_follows_the_model_with_and_without_the_extension(world):
    done = set()
    for seed in range(30):
        world.renew()
        world.ranks[0].use_extension(False)
        expected = play(world, seed)
        world.renew()
        assert play(world, seed) == expected
        done.update(world.ranks[0].spy.done)
    assert done == {"receive", "start_receive", "complete", "wait_all"}


def test_a_receive_does_not_overtake_a_message_that_the_transport_has_queued(world):
    rank = world.ranks[0]
    put(world, 1, 0, b"1")
    rank.transport.poll(False)
    put(world, 1, 0, b"2")
    rank.comm.Recv(buffer := bytearray(1), 1, 0)
    assert buffer == b"1"


def test_a_message_on_another_communicator_is_not_taken(world):
    other = world.ranks[0].comm
    world.put(1, 0, DirectFrame(EAGER, world.ranks[0].context.id + 1, 0, b"x"))
    put(world, 1, 0, b"y")
    other.Recv(buffer := bytearray(1), 1, 0)
    assert buffer == b"y"


@pytest.mark.parametrize("is_posted", [False, True])
def test_a_message_that_does_not_fit_is_an_error_and_spoils_no_other(world, is_posted):
    rank, memory = world.ranks[0], np.zeros(8, np.uint8)

    def receive():
        rank.comm.Irecv(memory[:4], 1).Wait() if is_posted else rank.comm.Recv(memory[:4], 1)

    put(world, 1, 0, b"12345")
    with pytest.raises(MPIError, match="sent 5 bytes") as caught:
        receive()
    assert caught.value.Get_error_class() == ERR_TRUNCATE
    assert rank.spy.done == ["start_receive"] * is_posted
    put(world, 1, 0, b"abcd")
    receive()
    assert memory.tobytes() == b"abcd\0\0\0\0"
    assert rank.spy.done[-1] == ("wait_all" if is_posted else "receive")


def test_waitall_ends_requests_of_every_kind(world):
    rank, first, second = world.ranks[0], np.zeros((2, 1)), bytearray(3)
    persistent, inactive = rank.comm.Recv_init(second, 2, 5), rank.comm.Recv_init(second, 2, 6)
    persistent.Start()
    requests = [rank.comm.Irecv(first, 1), rank.comm.Isend(b"out", 1), Request()]
    put(world, 1, 4, np.array([1.0, 2.0]).tobytes())
    put(world, 2, 5, b"abc")
    assert Request.Waitall([*requests, persistent, inactive]) is True
    assert rank.spy.done == ["start_receive", "start_send", "wait_all"]
    assert (first.tolist(), second) == ([[1.0], [2.0]], b"abc")
    assert not any(requests) and persistent and inactive
    persistent.Start()  # which only an inactive request allows


def test_waitall_leaves_a_receive_that_python_has_truncated_for_python_to_report(world):
    rank = world.ranks[0]
    requests = [rank.comm.Isend(b"", 1), rank.comm.Irecv(bytearray(2), 1)]
    put(world, 1, 0, b"too long")
    world.settle()
    with pytest.raises(MPIError, match="sent 8 bytes"):
        Request.Waitall(requests)
    with pytest.raises(TypeError, match=r"expected an MPI\.Request"):
        Request.Waitall([rank.comm.Isend(b"", 1), None])


@pytest.mark.parametrize("is_waiting", [False, True])
def test_an_exchange_sends_once_wherever_its_receive_is_done(world, is_waiting):
    rank, buffer = world.ranks[0], bytearray(2)
    if is_waiting:
        put(world, 2, 7, b"in")
    else:
        rank.before_waiting = lambda: put(world, 2, 7, b"in")
    rank.comm.Sendrecv(b"out", 1, 3, buffer, 2, 7)
    with pytest.raises(BufferError):
        rank.comm.Sendrecv(b"never", 1, 3, b"read-only", 2, 7)
    world.settle()
    assert buffer == b"in" and rank.spy.done[0] == "exchange"
    assert [(each.tag, each.body) for _, each in world.ranks[1].heard] == [(3, b"out")]


def test_half_a_message_leaves_no_trace_in_a_receive_that_another_message_gets(world):
    """A receive from any rank goes to the first whole message, which here is the shorter one."""
    rank, anyones, its_own = world.ranks[0], bytearray(b"?" * 999), bytearray(999)
    requests = [rank.comm.Irecv(anyones, ANY_SOURCE), rank.comm.Irecv(its_own, 1)]
    whole = encoded(DirectFrame(EAGER, rank.context.id, 0, b"L" * 999))
    channel = world.ranks[1].links[0]._channel
    channel.send(whole[:600])

    def send_the_rest():
        put(world, 2, 0, b"short")
        rank.serve_until(requests[0]._operation().is_done)
        channel.send(whole[600:])

    rank.before_waiting = send_the_rest
    requests[1].Wait()
    assert (anyones, its_own) == (b"short".ljust(999, b"?"), b"L" * 999)


def test_sends_keep_their_order_and_their_bytes_while_the_link_is_full(world):
    sender, receiver, _ = world.ranks
    sizes = random.Random(0).choices([0, 8, 16_384, 16_385, _limits.EAGER_BYTES], k=120)
    memory, receiver.is_puppet = np.zeros(_limits.EAGER_BYTES, np.uint8), True
    for number, size in enumerate(sizes):
        memory[:] = number
        sender.comm.Send(memory[:size], 1, number)
        if number % 40 == 39:
            receiver.poll(False)  # which makes room, while frames are still queued
    world.settle()
    heard = [(each.tag, b"".join([each.body, *each.buffers])) for _, each in receiver.heard]
    assert heard == [(number, bytes([number]) * size) for number, size in enumerate(sizes)]
    assert len(sender.spy.done) == sender.driver.job.sent[1] == len(sizes)


def test_objects_and_exchanges(world):
    def call(comm):
        if comm.rank == 1:
            comm.send({"a": 1}, 0, 3)
            comm.Send(b"", 0, 3)
            comm.Sendrecv_replace(bytearray(b"from 1"), 0, 4, 0, 4)
        elif comm.rank == 0:
            objects = comm.recv(source=1, tag=3), comm.recv(source=1)
            comm.Sendrecv_replace(buffer := bytearray(b"from 0"), 1, 4, 1, 4)
            return objects, buffer

    expected = world.run(call)
    assert expected[0].result == (({"a": 1}, None), b"from 1")
    assert world.replay(call, 0, expected) == expected[0]
    assert world.ranks[0].spy.done == ["receive_bytes", "receive_bytes", "send", "complete"]
    assert world.replay(call, 1, expected) == expected[1]


@pytest.mark.parametrize(
    "arguments",
    [
        (np.zeros(4)[::2], 1, 0),
        (np.zeros((2, 2), order="F"), 1, 0),
        (np.zeros(2, ">f8"), 1, 0),
        (np.zeros(2, object), 1, 0),
        (np.zeros(()), 1, 0),
        (np.zeros(0), 1, 0),
        ("text", 1, 0),
        (b"x", 3, 0),
        (b"x", 2**64 + 1, 0),
        (b"x", 1, -1),
        (b"x", 1, 2**31),
        (b"x", 1, 2**31 - 1),
        (b"x", True, np.int8(1)),
    ],
)
def test_an_unusual_send_does_what_it_does_in_python(world, arguments):
    def call(comm):
        try:
            return comm.rank or comm.Send(*arguments)
        except (TypeError, ValueError, OverflowError, BufferError, KeyError) as error:
            return repr(error)

    assert world.run(call, compiled=[0]) == world.run(call)


def test_a_rank_that_is_being_timed_keeps_the_fast_path_and_counts_its_waits(world):
    rank, meter = world.ranks[0], world.ranks[0].driver.job.meter
    meter.switch_on()
    rank.comm.Send(b"x", 1)
    busy_s, timed_s = meter.busy_s()
    assert busy_s == timed_s
    put(world, 1, 0, b"y")
    rank.comm.Recv(bytearray(1), 1)
    busy_s, timed_s = meter.busy_s()
    assert rank.spy.done == ["send", "receive"] and 0 < busy_s < timed_s


def test_a_call_inside_another_is_refused(world):
    rank = world.ranks[0]
    put(world, 1, 0, b"x")
    for call in (rank.comm.Send, rank.comm.Recv):
        with rank.lock, pytest.raises(MPIError, match="in the middle of another MPI call"):
            call(bytearray(1), 1)


@pytest.mark.parametrize("seed", range(4))
def test_resets_lose_and_repeat_nothing_that_the_fast_path_has_moved(world, seed):
    generator, ranks = random.Random(seed), world.ranks[:2]
    unreceived, memory, kinds = [[], []], np.zeros(40_000, np.uint8), set()
    for step in range(600):
        me = generator.randrange(2)
        rank, other = ranks[me], ranks[1 - me]
        if generator.random() < 0.5:
            data = generator.randbytes(generator.choice([1, 500, 20_000, 40_000]))
            rank.comm.Send(data, 1 - me)
            unreceived[1 - me].append(data)
        elif unreceived[me]:
            data = unreceived[me].pop(0)
            rank.before_waiting = world.settle
            rank.comm.Recv(memory, 1 - me)
            assert memory[: len(data)].tobytes() == data
            if rank.spy.done[-1:] == ["receive"]:
                kinds.add(rank.links[1 - me].ring is None)
        if step % 15 == 0:
            other.transport.shares_memory = generator.random() < 0.7
            rank.call("reset", 1 - me)
    world.settle()
    for rank, left in zip(ranks, unreceived, strict=True):
        assert rank.context.matcher.count_unexpected() == len(left)
    assert kinds == {False, True}


@pytest.mark.parametrize(("backlog", "is_left_alone"), [(1, True), (20, False)])
def test_a_poll_leaves_a_ring_alone_only_while_its_backlog_shrinks_quickly(backlog, is_left_alone):
    with world_of(2, "rings") as world:
        sender, receiver = world.ranks
        ring, readable = receiver.links[0].ring, []
        receiver.driver.engine.poll = lambda _: readable.append(ring.is_readable())
        fast_path.install(receiver.driver)
        fast = receiver.driver.fast_path
        for _ in range(1 + backlog):
            sender.comm.Send(b"x", 1)
        assert fast.receive_bytes(receiver.context, 0, 0) == b"x"
        readable.clear()
        while len(readable) < 2:
            assert fast.receive_bytes(receiver.context, 0, 99) is None
        assert readable == [not is_left_alone, True] and ring.is_readable()


@pytest.mark.parametrize("size", [8, 20_000])
def test_a_signal_handler_that_raises_in_the_fast_path_leaves_no_frame_uncounted(world, size):
    """Handlers run in Python code, so each function that the extension calls raises in turn."""
    sender, receiver = world.ranks[1], world.ranks[0]
    data, got = bytes(range(8)) * (size // 8), bytearray(size)

    def with_interrupts(call, *arguments):
        """Try `call` until it has had no Python function left to interrupt."""
        for spared in itertools.count():
            calls = itertools.count()

            def interrupt(frame, event, argument, spared=spared, calls=calls):
                if event == "call" and next(calls) == spared:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(interrupt)
                return call(*arguments)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)

    assert with_interrupts(sender.spy.real.send, sender.context, data, 0, 0)
    while not with_interrupts(receiver.spy.real.receive, receiver.context, got, 1, 0):
        pass
    world.settle()
    assert got == data and not receiver.heard
    assert sender.driver.job.sent == {0: 1} and receiver.driver.job.received == {1: 1}


def test_receives_are_posted_and_matched_while_python_has_indexed_them(world):
    rank, count = world.ranks[0], 300
    buffers = [bytearray(3) for _ in range(count + 1)]
    requests = [rank.comm.Irecv(buffers[tag], 1, tag) for tag in range(count)]
    put(world, 1, count - 1, b"%3d" % (count - 1))
    requests.pop().Wait()
    assert not isinstance(rank.context.matcher.posted, list)
    requests.append(rank.comm.Irecv(buffers[count], 1, count))
    for tag in count, *reversed(range(count - 1)):
        put(world, 1, tag, b"%3d" % tag)
    Request.Waitall(requests)
    assert list(map(int, buffers)) == list(range(count + 1))
    assert rank.context.matcher.posted == []
