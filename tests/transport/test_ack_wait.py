import pytest

from phoenix import _limits
from phoenix._transport.frame import USER, Frame
from phoenix._transport.tcp import ack_wait
from tests.support.tcp import block_until, ends, in_trio, note, until

SIZE = 600 * _limits.KIB


def link_up(a, b):
    a.send(1, note("open"))
    b.hear()


@in_trio
async def test_a_buffer_whose_receipt_comes_in_time_is_never_copied(monkeypatch):
    monkeypatch.setattr(ack_wait, "_COPY_BYTES_A_SECOND", 1)
    monkeypatch.setattr("phoenix._transport.retransmit.copy_of", pytest.fail)
    async with ends(2) as (a, b):
        link_up(a, b)
        pending = a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytearray(SIZE))]))
        assert len(b.hear()[2].buffers[0]) == SIZE
        await until(lambda: pending.written)
        assert not a.events


@in_trio
async def test_a_send_does_not_wait_for_a_receiver_that_is_busy():
    async with ends(2) as (a, b):
        link_up(a, b)
        lent = bytearray(b"x" * SIZE)
        with b.transport.lock:
            pending = a.send(1, Frame(USER, 0, 0, b"", [memoryview(lent)]))
            block_until(lambda: pending.written)
            lent[:] = bytes(SIZE)
            b.call("reset", 0)
        assert b.hear()[2].buffers[0] == b"x" * SIZE


@in_trio
async def test_a_frame_sent_during_the_wait_ends_it(monkeypatch):
    monkeypatch.setattr(ack_wait, "_COPY_BYTES_A_SECOND", 1)
    async with ends(2) as (a, b):
        link_up(a, b)
        with b.transport.lock:
            first = a.send(1, Frame(USER, 0, 0, b"", [memoryview(bytearray(SIZE))]))
            block_until(lambda: a.transport._links[1]._outbox.lingering)
            second = a.send(1, note("next"))
            block_until(lambda: first.written and second.written)
        b.hear()
        assert b.hear() == ("frame", 0, note("next"))


@in_trio
async def test_a_buffer_is_copied_even_if_a_receipt_waits_to_be_written():
    async with ends(2) as (a, b):
        link_up(a, b)
        link, lent = a.transport._links[1], bytearray(b"x" * 50_000)
        with a.transport.lock, b.transport.lock:
            link._want_to_write()
            link._on_given_back()  # a wait ends before the socket is next found writable
            link._send_receipt()
            if pending := a.send(1, Frame(USER, 0, 0, b"", [memoryview(lent)])):
                pending.detach()
            lent[:] = bytes(len(lent))
            a.send(1, note("next"))
            b.call("reset", 0)
        assert set(b.hear()[2].buffers[0]) == {ord("x")}
        assert b.hear() == ("frame", 0, note("next"))
