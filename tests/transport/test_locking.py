"""Who holds the transport's lock, and who must not."""

import threading
from contextlib import nullcontext

import pytest

from phoenix._locks import is_held
from phoenix._transport.frame import DATA, USER, Frame
from phoenix._transport.reliable_stream import ReliableStream
from tests.support.tcp import ends, in_trio, note, until


async def pumps_seen(around):
    """Make every caller of the pump call it. Return (thread, whether the lock was held) pairs."""
    seen = set()
    async with ends(2) as (a, b):
        transport, pump = b.transport, b.transport._pump

        def watched():
            with around(transport):
                seen.add((threading.current_thread().name, is_held(transport._lock)))
                pump()

        transport._pump = watched
        a.send(1, note("for the progress thread"))
        b.hear()
        transport._progress.stop()
        a.send(1, note("for serve"))
        await until(lambda: b.events)
        assert len(seen) == 2
        await transport.close(20)
    return seen


@in_trio
async def test_the_pump_is_never_called_with_the_transports_lock_held():
    seen = await pumps_seen(lambda _: nullcontext())
    assert seen == {("phoenix progress", False), (threading.current_thread().name, False)}


@in_trio
async def test_a_pump_under_the_lock_would_be_noticed():
    seen = await pumps_seen(lambda transport: transport._lock)
    assert {was_held for _, was_held in seen} == {True}


@pytest.mark.parametrize(
    "enter",
    [
        lambda transport: transport._links[1].send(DATA, note("unguarded")),
        lambda transport: transport._links[1]._read(),
        lambda transport: transport._reconnectors[1].reset("unguarded"),
        lambda transport: transport._listener._accept(0),
        lambda transport: transport._poller.call_later(1, print),
        lambda transport: transport.relays.forget(1),
        lambda transport: transport._say_goodbye(1),
    ],
    ids=["send", "read", "reconnector", "listener", "poller", "relays", "transport"],
)
@in_trio
async def test_entering_a_part_without_the_lock_is_an_error_in_tests(enter):
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        with a.lock, pytest.raises(AssertionError, match="called without its lock"):
            enter(a.transport)


@in_trio
async def test_detaching_a_send_takes_the_transports_lock(monkeypatch):
    held = []
    async with ends(2) as (a, _):
        with a.lock:
            pending = a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytes(100))]))
            monkeypatch.setattr(
                ReliableStream, "copy_borrowed", lambda _: held.append(is_held(a.transport._lock))
            )
            pending.detach()
    assert held == [True]


@in_trio
async def test_an_interrupt_in_a_poll_does_not_leave_the_lock_held():
    def interrupt():
        raise KeyboardInterrupt

    async with ends(1) as (a,):
        with a.lock, pytest.raises(KeyboardInterrupt):
            a.transport._poller.call_soon(interrupt)
            a.poll(False)
        assert not is_held(a.transport._lock)
