"""A frame without a key lands in posted buffers, and leaves them alone once they are withdrawn."""

import random
from dataclasses import replace

import pytest

from phoenix import _limits, _native
from phoenix._comm.blocking.buffer_keys import BufferKeys
from phoenix._transport.frame import CALL, DirectFrame, Frame
from phoenix._transport.posted_frame import PostedFrame
from tests.support.tcp import block_until, in_trio, note, pretend_hosts_differ
from tests.transport.test_without_gil import linked, next_frame

SIZE = 16 * _limits.MIB  # more than a socket or a ring holds
PAYLOADS = [random.Random(seed).randbytes(_limits.MIB + 1) * 16 for seed in (0, 1)]
FRAME = Frame(CALL, 3, 7, b"body", [memoryview(each)[:SIZE] for each in PAYLOADS], 2)


@pytest.fixture(params=["tcp", "tls", "ring"])
def kind(request, monkeypatch):
    if request.param == "tls":
        pretend_hosts_differ(monkeypatch)
    if request.param == "ring" and not _native.IS_COMPILED:
        pytest.skip("needs the C extension")
    return request.param


def post(end, **changes):
    places = [bytearray(SIZE), bytearray(SIZE)]
    posted = PostedFrame(replace(FRAME, buffers=list(map(memoryview, places)), **changes))
    end.call("post_frame", posted)
    return posted, places


def withdraw_and_clear(end, posted, places):
    with end.lock:
        end.transport.withdraw_frame(posted, is_consumed=False)
        for place in places:
            place[:] = bytes(SIZE)


def is_intact(frame):
    return [bytes(each) for each in frame.buffers] == [each[:SIZE] for each in PAYLOADS]


def are_clear(places):
    return all(place == bytes(SIZE) for place in places)


@pytest.mark.parametrize("is_reset", [False, True])
@in_trio
async def test_the_frame_lands_in_the_posted_buffers(kind, is_reset):
    async with linked(kind) as (a, b):
        posted, places = post(b)
        with a.lock:
            a.send(1, FRAME)
            block_until(lambda: posted.is_claimed)
            if is_reset:
                b.call("reset", 0)
        frame = next_frame(b)
        b.transport.withdraw_frame(posted, is_consumed=True)
        assert all(each.obj is place for each, place in zip(frame.buffers, places, strict=True))
        assert is_intact(frame)


@pytest.mark.parametrize("moment", ["half read", "reset", "lent", "complete"])
@in_trio
async def test_a_frame_that_has_claimed_withdrawn_buffers_gets_its_own(kind, moment):
    if moment == "lent" and not _native.IS_COMPILED:
        pytest.skip("needs the C extension")
    async with linked(kind) as (a, b):
        posted, places = post(b)
        with a.lock:
            a.send(1, FRAME)
            block_until(lambda: places[0][:64] == PAYLOADS[0][:64])
            if moment == "reset":
                b.call("reset", 0)
            if moment == "lent":
                block_until(lambda: b.transport._links[0]._is_lent)
            if moment != "complete":
                assert not posted.is_complete
                withdraw_and_clear(b, posted, places)
        frame = next_frame(b)
        if moment == "complete":
            withdraw_and_clear(b, posted, places)
        assert is_intact(frame) and are_clear(places)


@in_trio
async def test_no_other_frame_lands_in_posted_buffers():
    changes = [{"kind": 1}, {"generation": 1}, {"phase": 4}, {"dest": 8}, {"body": b"bodz"}]
    async with linked("tcp") as (a, b):
        posts = [post(b, **change) for change in changes] + [post(b)]
        withdraw_and_clear(b, *posts[-1])
        a.send(1, note("first"))
        a.send(1, FRAME)
        assert next_frame(b) == note("first") and is_intact(next_frame(b))
        assert all(are_clear(places) for _, places in posts)


@in_trio
async def test_a_block_stops_arriving_in_the_buffer_of_a_failed_collective(kind):
    async with linked(kind) as (a, b):
        keys, place = BufferKeys(b.transport), bytearray(SIZE)
        _, key = keys.post(0, memoryview(place))
        with a.lock:
            a.send(1, DirectFrame(0, 0, 0, b"", FRAME.buffers[:1], key))
            block_until(lambda: place[:64] == PAYLOADS[0][:64])
            with b.lock:
                keys.withdraw(has_failed=True)
                place[:] = bytes(SIZE)
        a.send(1, note("after"))
        assert next_frame(b).key == key and next_frame(b) == note("after")
        assert are_clear([place])
