"""The promises of `interface.py`, checked on TCP, shared memory, a relay and the simulation."""

from contextlib import asynccontextmanager
from random import Random

import pytest
import trio
import trio.testing

from phoenix import _limits, _native
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import BULK, CALL, CONTROL, DATA, TO_SENIOR, USER, DirectFrame, Frame
from phoenix._transport.interface import Dropped
from phoenix.testing._transport import SimulatedNetwork, SimulatedTransport
from tests.support.frames import plain
from tests.support.tcp import Owner, ends, note, until, web

NOISE = Random(0).randbytes(5 * _limits.MIB)  # several chunks, on any link


@asynccontextmanager
async def tcp():
    async with ends(2, shared_memory=False) as (a, b):
        yield a, b


@asynccontextmanager
async def shared_memory():
    async with ends(2) as (a, b):
        yield a, b


@asynccontextmanager
async def relayed():
    async with web(3, [(1, 0), (2, 0)]) as (_, a, b):
        a.send(b.number, note("open"))
        await hear(b)
        assert a.call("stats").relayed == {b.number: [0]}
        yield a, b


@asynccontextmanager
async def simulated():
    network = SimulatedNetwork(Random(0), 0.001, 1e9, erratic=True, dead_after_s=30)
    addresses = [("a", 1), ("b", 1)]
    a, b = (Owner(SimulatedTransport(network, at), n, at) for n, at in enumerate(addresses))
    a.call("introduce", b.number, b.address)
    b.call("introduce", a.number, a.address)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(network.run)
        yield a, b
        nursery.cancel_scope.cancel()


REAL_NETWORKS = [tcp, relayed, *[shared_memory] * _native.IS_COMPILED]


def on_each(*networks):
    """Run an async test once on each network, with the two ends of a link as its arguments."""

    def decorate(test):
        @pytest.mark.parametrize("network", networks or [*REAL_NETWORKS, simulated])
        def run(network):
            async def main():
                async with network() as (a, b):
                    await test(a, b)

            clock = trio.testing.MockClock(autojump_threshold=0) if network is simulated else None
            trio.run(main, clock=clock)

        return run

    return decorate


async def hear(end):
    await until(lambda: end.events)
    return end.hear()


def array(number, data=NOISE):
    return Frame(USER, 0, number, b"", [memoryview(data)])


@on_each()
async def test_every_field_of_a_frame_arrives_with_its_senders_id(a, b):
    for frame in [
        Frame(USER, 3, 2**64 - 1, b"short", (), 7),
        Frame(CALL, 4, TO_SENIOR, b"", (), 8),
        Frame(USER, 5, VpSet.of([1, 9]), b"long" * 9000, [memoryview(b""), memoryview(b"xy")], 9),
    ]:
        for sender, receiver in ((a, b), (b, a)):
            sender.send(receiver.number, frame)
            what, who, arrived = await hear(receiver)
            assert (what, who, plain(arrived)) == ("frame", sender.number, plain(frame))


@on_each()
async def test_each_lane_keeps_its_order_and_nothing_overtakes_a_control_frame(a, b):
    dice = Random(1)
    lanes = [dice.choice([CONTROL, DATA, BULK]) for _ in range(60)]
    for number, lane in enumerate(lanes):
        size = dice.choice([0, 0, 5000, 70_000, 1_500_000])
        a.send(b.number, array(number, NOISE[:size]) if size else note("", number), lane)
    heard = [(await hear(b))[2].dest for _ in lanes]
    for lane in (CONTROL, DATA, BULK):
        sent = [number for number, each in enumerate(lanes) if each == lane]
        assert [number for number in heard if lanes[number] == lane] == sent
    for place, number in enumerate(heard):
        assert lanes[number] != CONTROL or max(heard[: place + 1]) == number


@on_each()
async def test_streams_are_drawn_as_there_is_room_and_arrive_one_after_another(a, b):
    drawn = []

    def frames(numbers):
        for number in numbers:
            drawn.append(number)
            yield array(number)

    with a.lock:
        for numbers in ([0, 1, 2], [], [3, 4]):
            a.call("stream", b.number, frames(numbers))
        assert len(drawn) <= 1
    for number in range(5):
        frame = (await hear(b))[2]
        assert (frame.dest, frame.buffers[0] == NOISE) == (number, True)


@on_each()
async def test_an_error_in_a_stream_is_an_event(a, b):
    def broken():
        yield note("whole")
        raise KeyError("stream")

    a.call("stream", b.number, broken())
    what, error = await hear(a)
    assert (what, type(error)) == ("error", KeyError)


@on_each()
async def test_an_awaited_send_is_reported_and_its_buffer_is_then_free(a, b):
    lent = bytearray(NOISE * 4)  # more than the kernel takes at once
    with a.lock:
        pending = a.send(b.number, array(0, lent))
        assert not pending.written
        pending.awaited = True
    assert await hear(a) == ("written",)
    assert pending.written
    lent[:] = bytes(len(lent))
    assert (await hear(b))[2].buffers[0].tobytes().count(NOISE) == 4


@on_each()
async def test_a_detached_send_does_not_see_later_changes_to_its_buffer(a, b):
    for number in range(3):
        lent = bytearray(NOISE)
        if pending := a.send(b.number, array(number, lent)):
            pending.detach()
        lent[:] = bytes(len(lent))
    assert [(await hear(b))[2].buffers[0] == NOISE for _ in range(3)] == [True] * 3


@on_each()
async def test_a_frame_for_an_unknown_peer_is_discarded(a, b):
    assert a.send(99, array(0)) is None
    a.send(b.number, note("next"))
    assert await hear(b) == ("frame", a.number, note("next"))
    assert not a.events


@on_each()
async def test_a_goodbye_follows_every_lane_and_is_reported_only_at_the_other_end(a, b):
    for lane in (BULK, DATA, CONTROL):
        a.send(b.number, array(lane), lane)
    a.call("disconnect", b.number)
    assert a.send(b.number, note("too late")) is None
    assert {(await hear(b))[2].dest for _ in range(3)} == {CONTROL, DATA, BULK}
    assert await hear(b) == ("goodbye", a.number)
    await until(lambda: b.number not in a.call("stats").traffic)
    assert b.send(a.number, array(0)) is None
    assert not a.events and not b.events


@on_each()
async def test_closing_says_goodbye(a, b):
    a.send(b.number, array(0))
    await a.transport.close(20)
    assert (await hear(b))[2].buffers[0] == NOISE
    assert await hear(b) == ("goodbye", a.number)


@on_each()
async def test_a_dropped_peer_is_told_so_and_is_never_heard_again(a, b):
    a.send(b.number, note("open"))
    await hear(b)
    with a.lock:
        b.send(a.number, note("on its way"))
        pending = a.send(b.number, array(0, NOISE * 4))
        a.call("drop", b.number)
    while (event := await hear(b))[0] == "frame":
        pass
    assert (event[:2], type(event[2])) == (("lost", a.number), Dropped)
    await until(lambda: pending.written)
    a.call("introduce", b.number, b.address)
    assert a.send(b.number, array(0)) is None
    assert not a.events


@on_each()
async def test_a_posted_buffer_can_be_withdrawn_once(a, b):
    keys = [a.call("post_buffer", memoryview(bytearray(8))) for _ in range(2)]
    assert 0 not in keys and keys[0] != keys[1]
    assert [a.call("withdraw_buffer", keys[0]) for _ in range(2)] == [True, False]


@on_each(*REAL_NETWORKS)  # the simulation carries no DirectFrame
async def test_a_direct_frame_is_received_into_its_posted_buffer_unless_withdrawn(a, b):
    for is_withdrawn in (False, True):
        posted = bytearray(len(NOISE))
        key = b.call("post_buffer", memoryview(posted))
        assert not is_withdrawn or b.call("withdraw_buffer", key)
        a.send(b.number, DirectFrame(1, 2, 3, b"body", [memoryview(NOISE)], key))
        frame = (await hear(b))[2]
        assert (frame.purpose, frame.context, frame.tag, frame.key) == (1, 2, 3, key)
        assert frame.buffers[0] == NOISE
        assert (frame.buffers[0].obj is posted) == any(posted) == (not is_withdrawn)
        assert not b.call("withdraw_buffer", key)


@on_each(tcp, simulated)
async def test_the_end_of_a_link_to_a_joiners_earlier_id_does_not_end_its_new_one(a, b):
    a.send(b.number, note("for the old id"))
    await hear(b)
    a.send(b.number, Frame(USER, 0, 0, b"", [memoryview(NOISE)]), BULK)  # delays the goodbye
    a.call("disconnect", b.number)
    b.call("identify", 7)
    a.call("introduce", 7, b.address)
    a.send(7, note("for the new id"), CONTROL)
    while await hear(b) != ("frame", a.number, note("for the new id")):
        pass
    a.send(7, Frame(USER, 0, 1, b"", [memoryview(NOISE)]), BULK)
    kind, _, frame = await hear(b)
    assert (kind, frame.dest) == ("frame", 1)
    b.send(a.number, note("answer"))
    while (event := await hear(a))[0] != "frame":
        pass
    assert event == ("frame", 7, note("answer"))
