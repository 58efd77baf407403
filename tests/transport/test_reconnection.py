"""Whatever happens to a connection between two live peers, their link loses nothing."""

import os
import random
from contextlib import asynccontextmanager

import pytest

from phoenix import _limits
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, DirectFrame, Frame
from phoenix._transport.interface import Dropped, Exited
from tests.support.proxy import Proxy
from tests.support.tcp import block_until, ends, in_trio, note, pretend_hosts_differ, until

NOISE = os.urandom(3 * _limits.MIB)
either_way = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])


@asynccontextmanager
async def proxied(budget=lambda: float("inf"), cut_in_order=False, **options):
    """Two ends that reach each other only through proxies, and the one by which `a` dials."""
    async with ends(2, **options) as (a, b):
        with (
            Proxy(b.address, budget, cut_in_order=cut_in_order) as toward_b,
            Proxy(a.address, budget, cut_in_order=cut_in_order) as toward_a,
        ):
            a.call("introduce", 1, toward_b.address)
            b.call("introduce", 0, toward_a.address)
            yield a, b, toward_b


def greet(a, b):
    a.send(b.number, note("open"))
    assert b.hear() == ("frame", a.number, note("open"))


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cut_in_order", [False, True], ids=["reset", "closed"])
@in_trio
async def test_frames_arrive_once_and_in_order_through_cuts_at_any_byte(tls, cut_in_order):
    dice = random.Random(1)
    sizes = [dice.choice([0, 0, 0, 9, 5000, 70_000, 300_000]) for _ in range(60)] + [len(NOISE)]

    def budget():
        return dice.randrange(dice.choice([100_000, 2_000_000]))

    async with proxied(budget, cut_in_order, tls=tls) as (a, b, proxy):
        for number, size in enumerate(sizes):
            for end in (a, b):
                lent = bytearray(NOISE[:size])
                with end.lock:
                    frame = Frame(USER, 0, number, b"body", [memoryview(lent)] if size else ())
                    if pending := end.send(1 - end.number, frame, number % 3):
                        pending.detach()
                    lent[:] = bytes(size)
        for end in (a, b):
            heard = [end.hear() for _ in sizes]
            assert {event[0] for event in heard} == {"frame"}
            for lane in (CONTROL, DATA, BULK):
                numbers = [frame.dest for *_, frame in heard if frame.dest % 3 == lane]
                assert numbers == list(range(lane, len(sizes), 3))
            assert all(b"".join(frame.buffers) == NOISE[: sizes[frame.dest]] for *_, frame in heard)
        assert proxy.cuts > 3
        assert not a.events and not b.events


@either_way
@in_trio
async def test_a_cut_at_each_step_of_the_handshake_loses_nothing(tls):
    for length in range(20, 2200, 250) if tls else range(20, 360, 20):
        budgets = iter([length])
        async with proxied(lambda: next(budgets, float("inf")), tls=tls) as (a, b, _):  # noqa: B023
            greet(a, b)
            greet(b, a)


@either_way
@in_trio
async def test_a_buffer_released_may_change_though_its_bytes_were_lost(tls):
    async with proxied(tls=tls) as (a, b, proxy):
        greet(a, b)
        proxy.is_swallowing = True
        lent, posted = bytearray(NOISE), memoryview(bytearray(len(NOISE)))
        frame = DirectFrame(0, 0, 0, b"", [memoryview(lent)], b.transport.post_buffer(posted))
        pending = a.send(1, frame)
        await until(lambda: pending is None or pending.written)
        lent[:] = bytes(len(lent))
        proxy.reset()
        assert b.hear()[2].buffers[0].obj is posted.obj
        assert posted == NOISE


@either_way
@pytest.mark.parametrize("lost", ["the goodbye", "word of its arrival"])
@in_trio
async def test_a_goodbye_survives_a_reset(tls, lost):
    async with proxied(tls=tls) as (a, b, proxy):
        greet(a, b)
        proxy.is_swallowing = lost == "the goodbye"
        if not proxy.is_swallowing:
            link = b.transport._links[0]
            proxy.alter = lambda data: b"" if link._decoder.ended and not proxy.cuts else data
        a.send(1, note("last"))
        a.call("disconnect", 1)
        await until(lambda: proxy.swallowed_bytes or proxy.cuts)
        proxy.reset()
        assert [b.hear(), b.hear()] == [("frame", 0, note("last")), ("goodbye", 0)]
        await until(lambda: not a.transport._by_name)
        assert not a.events


@either_way
@in_trio
async def test_a_client_keeps_its_number_through_a_reset(tls):
    async with proxied(tls=tls) as (a, b, proxy):
        a.call("introduce", -1, proxy.address)
        a.send(-1, note("question"))
        assert b.hear() == ("frame", -1000, note("question"))
        proxy.is_swallowing = True
        b.send(-1000, note("answer"))
        await until(lambda: proxy.swallowed_bytes)
        proxy.reset()
        assert a.hear() == ("frame", -1, note("answer"))


@in_trio
async def test_unacknowledged_bytes_are_bounded_and_the_link_goes_on_at_the_bound(monkeypatch):
    monkeypatch.setattr(_limits, "UNACKNOWLEDGED_BYTES", _limits.MIB)
    async with proxied(tls=False) as (a, b, proxy):
        greet(a, b)
        proxy.is_swallowing = True
        for number in range(600):
            for end in (a, b):
                end.send(1 - end.number, note("x" * 10_000, number))
        await until(lambda: proxy.swallowed_bytes >= 2 * _limits.MIB - 100)
        assert a.call("stats").traffic[1][0] < 1.1 * _limits.MIB
        proxy.reset()
        for end in (a, b):
            assert [end.hear()[2].dest for _ in range(600)] == list(range(600))
        kept = a.transport._links[1].byte_stream.buffer
        await until(lambda: kept.sent - kept.acknowledged < _limits.MIB)


@pytest.mark.parametrize("far", [False, True])
@in_trio
async def test_both_ends_may_reset_and_dial_at_once_over_and_over(far, monkeypatch):
    if far:
        pretend_hosts_differ(monkeypatch)
    async with ends(2) as (a, b):
        for number in range(12):
            with a.lock, b.lock:
                for end in (a, b):
                    end.send(1 - end.number, note("next", number))
                    end.call("reset", 1 - end.number)
            assert a.hear() == ("frame", 1, note("next", number))
            assert b.hear() == ("frame", 0, note("next", number))


@in_trio
async def test_a_dropped_peer_hears_a_last_word_and_is_never_taken_back():
    async with ends(2) as (a, b):
        greet(a, b)
        with a.lock:
            a.send(1, note("last word"), CONTROL)
            a.call("drop", 1)
        assert b.hear() == ("frame", 0, note("last word"))
        for _ in range(2):
            what, who, reason = b.hear()
            assert (what, who) == ("lost", 0) and isinstance(reason, Dropped)
            b.call("introduce", 0, a.address)
            b.send(0, note("let me back"))
        a.call("introduce", 1, b.address)
        assert a.send(1, note("to nobody")) is None
        assert not a.events


@pytest.mark.slow
@in_trio
async def test_a_proxy_that_is_gone_is_not_taken_for_an_exit():
    async with proxied(dead_after_s=2) as (a, b, proxy):
        greet(a, b)
        b.call("introduce", 0, proxy.address)
        proxy.stop()
        for end in (a, b):
            what, _, reason = end.hear()
            assert what == "lost" and not isinstance(reason, Exited)
            assert "could not be reached for 2 s" in reason


@in_trio
async def test_a_link_that_ends_lets_go_of_the_frame_that_was_arriving():
    async with ends(2) as (a, b):
        greet(a, b)
        link, posted = b.transport._links[0], bytearray(48 * _limits.MIB)
        key = b.transport.post_buffer(memoryview(posted))
        with a.lock:
            a.send(1, DirectFrame(0, 0, 0, b"", [memoryview(bytes(len(posted)))], key))
            a.poll(False)
            block_until(lambda: link.byte_stream.received > 1000)
            b.call("drop", 0)
        posted.clear()  # refused while anything views it
