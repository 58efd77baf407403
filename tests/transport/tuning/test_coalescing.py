import math
import socket

import pytest

from phoenix._transport.frame import CONTROL, USER, Frame
from phoenix._transport.tcp import tuning
from tests.support.proxy import Proxy
from tests.support.tcp import ends, in_trio, note, pretend_hosts_differ, until

pytestmark = pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="needs Linux")

BURST = [note(str(number)) for number in range(100)]


@pytest.fixture(autouse=True)
def any_pace_is_a_burst(monkeypatch):
    monkeypatch.setattr(tuning, "_BURST_SECONDS", math.inf)


async def link_up(a, b):
    a.send(1, note("open"))
    b.hear()
    await until(lambda: a.transport._links[1].is_idle)


def is_gathering(end):
    return not end.transport._links[1].raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def send_burst(end):
    for frame in BURST:
        end.send(1, frame)


def hear_burst(end):
    assert [end.hear()[2] for _ in BURST] == BURST


@pytest.mark.parametrize("encrypted", [False, True])
@in_trio
async def test_a_burst_arrives_while_its_sender_does_nothing_more(monkeypatch, encrypted):
    if encrypted:
        pretend_hosts_differ(monkeypatch)
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        with a.lock:
            send_burst(a)
            hear_burst(b)
            assert is_gathering(a)


@in_trio
async def test_nothing_is_held_behind_a_frame_that_is_not_acknowledged_at_once(monkeypatch):
    acknowledged = []
    monkeypatch.setattr("phoenix._transport.tcp.tuning.quick_ack", acknowledged.append)
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        with a.lock:
            for frame in BURST[:40]:
                acknowledged.clear()
                a.send(1, frame)
                b.hear()
                assert acknowledged or not is_gathering(a)
            assert is_gathering(a)


@pytest.mark.parametrize("option", [None, -1], ids=["unknown", "refused"])
@in_trio
async def test_a_reader_whose_kernel_cannot_acknowledge_at_once_answers_a_burst(
    monkeypatch, option
):
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        monkeypatch.setattr(tuning, "_QUICKACK", option)
        with a.lock:
            send_burst(a)
            hear_burst(b)
            assert is_gathering(a)
        kept = a.transport._links[1].byte_stream.buffer
        await until(lambda: kept.acknowledged == kept.sent)


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda a: a.poll(True),
        lambda a: a.send(1, note("urgent"), CONTROL),
        lambda a: a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytes(20_000))])),
        lambda a: a.call("disconnect", 1),
    ],
    ids=["a wait", "a control frame", "an array", "a goodbye"],
)
@in_trio
async def test_anything_else_ends_a_burst(interrupt):
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        with a.lock:
            send_burst(a)
            assert is_gathering(a)
            interrupt(a)
            assert not is_gathering(a)
        hear_burst(b)


@in_trio
async def test_frames_with_waits_between_them_are_no_burst():
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        for frame in BURST:
            a.poll(True)
            a.send(1, frame)
            assert not is_gathering(a)


@in_trio
async def test_slow_frames_are_no_burst(monkeypatch):
    monkeypatch.setattr(tuning, "_BURST_SECONDS", 0)
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        send_burst(a)
        assert not is_gathering(a)


@in_trio
async def test_nothing_is_gathered_for_a_proxy_which_may_delay_its_acknowledgements():
    async with ends(2, shared_memory=False) as (a, b):
        with Proxy(b.address) as proxy:
            a.call("introduce", 1, proxy.address)
            await link_up(a, b)
            send_burst(a)
            assert not is_gathering(a)
            hear_burst(b)


@in_trio
async def test_what_was_held_when_the_connection_broke_is_sent_again():
    async with ends(2, shared_memory=False) as (a, b):
        await link_up(a, b)
        with a.lock, b.lock:
            send_burst(a)
            assert is_gathering(a)
            a.call("reset", 1)
        a.send(1, note("last"))
        hear_burst(b)
        assert b.hear()[2] == note("last")
