import os
import select
import socket
import threading

import psutil
import pytest
import trio

from phoenix import _limits
from phoenix._transport.frame import CONTROL, USER, Frame
from phoenix._transport.interface import RelayLeaving, SendsWritten
from phoenix._transport.tcp.transport import TcpTransport
from phoenix.errors import JoinError
from tests.support.tcp import TOKEN, End, block_until, ends, has_ipv6, in_trio, note

LARGE = os.urandom(_limits.MIB + 1) * 48  # more than the kernel's buffers take at once


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


def connections_to(*addresses):
    return sum(tuple(c.raddr) in addresses for c in psutil.Process().net_connections())


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("epoll", [True, False])
@in_trio
async def test_frames_of_any_size_arrive_in_order_while_trio_is_busy(host, epoll, monkeypatch):
    if host == "::1" and not has_ipv6():
        pytest.skip("no IPv6 on loopback")
    if not epoll:
        monkeypatch.delattr(select, "epoll", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    sizes = [0, 1, 5000, 70_000, 3, 9 * _limits.MIB, 2]
    async with ends(2, host) as (a, b):
        for size in sizes:
            a.send(1, Frame(USER, 7, size, b"body", [memoryview(LARGE)[:size]]))
            a.send(1, note("between"))
        for size in sizes:
            _, peer, frame = b.hear()
            head, (buffer,) = [frame.kind, frame.phase, frame.dest, frame.body], frame.buffers
            assert (peer, head) == (0, [USER, 7, size, b"body"])
            assert bytes(buffer) == LARGE[:size]
            assert b.hear() == ("frame", 0, note("between"))
        b.send(0, note("back"))
        assert a.hear() == ("frame", 1, note("back"))
        assert connections_to(a.address, b.address) == 1


@pytest.mark.parametrize("driver", ["poll", "serve"])
@in_trio
async def test_trios_thread_moves_bytes_without_the_progress_thread(driver, monkeypatch):
    monkeypatch.setattr("phoenix._transport.progress_thread.ProgressThread.start", lambda _: None)
    async with ends(2) as (a, b):
        a.send(1, note("hello"))
        while not b.events:
            if driver == "poll":
                a.poll(True), b.poll(True)
            else:
                await trio.lowlevel.checkpoint()
        assert b.hear() == ("frame", 0, note("hello"))
        assert a.send(1, note("at once")) is None


@in_trio
async def test_peers_that_dial_each_other_at_once_lose_nothing():
    for _ in range(10):
        async with ends(3) as everyone:
            with everyone[0].lock, everyone[1].lock, everyone[2].lock:
                for end in everyone:
                    for peer in {0, 1, 2} - {end.number}:
                        end.send(peer, note("crossing"))
            for end in everyone:
                expected = [("frame", peer, note("crossing")) for peer in {0, 1, 2} - {end.number}]
                assert sorted([end.hear(), end.hear()]) == expected
            assert connections_to(*(end.address for end in everyone)) == 3


@in_trio
async def test_a_waiting_call_is_taken_when_the_lower_peers_own_dial_fails():
    async with ends(2) as (low, high):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            low.call("introduce", 1, silent.getsockname())
            low.send(1, note("from low"))
            with silent.accept()[0] as call:
                call.recv(1)
                high.send(0, note("from high"))
                while not low.transport._reconnectors[1].held_call:
                    await trio.lowlevel.checkpoint()
                silent.close()
        assert high.hear() == ("frame", 0, note("from low"))
        assert low.hear() == ("frame", 1, note("from high"))


@in_trio
async def test_small_frames_survive_a_full_socket_and_control_overtakes_them():
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        with b.lock:
            count = 0
            while a.send(1, note("x" * 9001, count)) is None:
                count += 1
            with a.lock:
                a.send(1, note("data", count + 1))
                a.send(1, note("control", count + 2), CONTROL)
        heard = [b.hear()[2].dest for _ in range(count + 3)]
        assert heard.index(count + 2) < heard.index(count + 1)
        assert [dest for dest in heard if dest != count + 2] == list(range(count + 2))


@in_trio
async def test_an_awaited_pending_send_is_announced_even_on_a_new_link():
    async with ends(2) as (a, _):
        with a.lock:
            pending = a.send(1, note("first"))
            assert not pending.written
            pending.awaited = True
        assert a.hear() == ("written",)
        assert pending.written


@in_trio
async def test_a_goodbye_follows_all_that_was_queued_or_streamed():
    async with ends(2) as (a, b):
        with a.lock:
            a.call("stream", 1, (Frame(USER, 0, n, b"", [memoryview(LARGE)]) for n in range(2)))
            a.call("disconnect", 1)
            assert a.send(1, note("too late")) is None
        b.send(0, Frame(USER, 0, 0, b"", [memoryview(LARGE)]))
        await a.transport.close(20)
        assert [bytes(b.hear()[2].buffers[0]) == LARGE for _ in range(2)] == [True, True]
        assert b.hear() == ("goodbye", 0)
        assert b.send(0, note("to nobody")) is None
        assert {event[0] for event in a.events} <= {"frame"}


@in_trio
async def test_a_busy_peer_reads_the_goodbye_of_one_that_is_long_gone():
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        with b.lock:
            a.send(1, note("last"))
            await a.transport.close(0)
            for _ in range(3):
                b.send(0, note("into the void"))
        assert [b.hear(), b.hear()] == [("frame", 0, note("last")), ("goodbye", 0)]


@in_trio
async def test_a_link_cut_in_mid_frame_is_lost_and_frees_its_pending_sends():
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        with b.lock:
            pending = b.send(0, Frame(USER, 0, 0, b"", [memoryview(LARGE)]))
            a.send(1, Frame(USER, 0, 0, b"", [memoryview(LARGE)]))
            await a.transport.close(0)
        assert b.hear()[:2] == ("lost", 0)
        assert pending.written


@in_trio
async def test_failed_dials_say_why():
    async with ends(2) as (a, b):
        outsider = End(7, token="another token")
        cases = {
            5: (unused_address(), "Connection refused"),
            6: (b.address, "not peer 6"),
            7: (outsider.address, "refused the token"),
            8: (("bad..name", 1), "not a host name"),
        }
        pending_sends = {}
        for peer, (address, _) in cases.items():
            a.call("introduce", peer, address)
            pending_sends[peer] = a.send(peer, note("hello"))
        while cases:
            what, who, reason = a.hear()
            address, complaint = cases.pop(who)
            assert what == "lost" and pending_sends[who].written
            assert complaint in reason and f"{address[0]}:{address[1]}" in reason
        await outsider.transport.close(0)


@in_trio
async def test_a_client_dials_by_name_and_is_answered_under_a_fresh_number():
    async with ends(2) as (a, b):
        for number in (-1000, -1001):
            a.call("introduce", -1, ("localhost", b.address[1]))
            a.send(-1, note("question"))
            assert b.hear() == ("frame", number, note("question"))
            b.send(number, note("answer"))
            assert a.hear() == ("frame", -1, note("answer"))
            a.call("disconnect", -1)
            assert b.hear() == ("goodbye", number)


@in_trio
async def test_errors_of_streams_are_reported():
    def broken():
        yield note("whole")
        raise KeyError("stream")

    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        a.call("stream", 1, broken())
        assert isinstance(a.hear()[1], KeyError)
        while (event := b.hear())[0] == "frame":
            assert event[2] == note("whole")
        assert event[:2] == ("lost", 0)


@pytest.mark.parametrize(
    ("options", "host", "port"),
    [
        ({}, "127.0.0.1", None),
        ({"listen": ("0.0.0.0", 0)}, "127.0.0.1", None),
        ({"advertise": ("node7", 0)}, "node7", None),
        ({"advertise": ("node7", 7400)}, "node7", 7400),
    ],
)
@in_trio
async def test_a_joiner_advertises_the_address_that_reached_the_job(options, host, port):
    async with ends(1) as (a,):
        joiner = TcpTransport(TOKEN, **options)
        with pytest.raises(ConnectionRefusedError):
            await joiner.address_toward(unused_address())
        address = await joiner.address_toward(a.address)
        assert address == (host, port or address[1])
        if port is None:
            socket.create_connection(("127.0.0.1", address[1])).close()
        await joiner.close(0)


@in_trio
async def test_a_port_in_use_is_not_mistaken_for_an_unreachable_job():
    async with ends(1) as (a,):
        joiner = TcpTransport(TOKEN, listen=a.address)
        with pytest.raises(JoinError, match=r"cannot listen at .* in use"):
            await joiner.address_toward(a.address)
        await joiner.close(0)


@in_trio
async def test_closing_frees_every_descriptor_and_the_progress_thread():
    descriptors = psutil.Process().num_fds()
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
    assert psutil.Process().num_fds() <= descriptors
    assert not [thread for thread in threading.enumerate() if "progress" in thread.name]
    assert not a.poll(False)


@in_trio
async def test_a_spinning_receiver_hears_every_link_and_every_end(monkeypatch):
    monkeypatch.setattr("phoenix._transport.progress_thread.ProgressThread.start", lambda _: None)
    async with ends(3) as (a, b, c):

        def spin():
            while not a.events:
                for end in (b, c, a):
                    end.poll(True)
            return a.hear()

        for number, sender in enumerate([b, b, c, b, c, c, c, b]):
            sender.send(0, note("next", number))
            assert spin() == ("frame", sender.number, note("next", number))
        for sender in (b, c):
            sender.call("disconnect", 0)
            assert spin() == ("goodbye", sender.number)


def queue_last_words(receiver, senders):
    """Have each sender send a frame and say goodbye, and leave all that in `receiver`'s queue."""
    for sender in senders:
        sender.send(receiver.number, note("last"))
        sender.call("disconnect", receiver.number)

    def has_all():
        receiver.transport.poll(False)
        return len(receiver.transport.events) == 2 * len(senders)

    block_until(has_all)


@pytest.mark.parametrize(
    ("method", "left"), [("drop", []), ("disconnect", [("frame", 1, note("last"))])]
)
@in_trio
async def test_ending_a_link_withdraws_its_queued_events_and_no_others(method, left):
    async with ends(3) as (a, b, c):
        with a.lock:
            queue_last_words(a, [b, c])
            a.transport.events.extend([(1, RelayLeaving()), (1, SendsWritten())])
            a.call(method, 1)
            a.poll(False)
        assert [event for event in a.events if event[1:2] == (1,)] == left
        others = [event for event in a.events if event[1:2] != (1,)]
        assert others == [("frame", 2, note("last")), ("goodbye", 2), ("written",)]


@in_trio
async def test_closing_leaves_queued_events_for_the_owner():
    async with ends(2) as (a, b):
        a.transport._progress.stop()
        queue_last_words(a, [b])
        a.call("introduce", 1, b.address)
        await a.transport.close(0)
        assert list(a.events) == [("frame", 1, note("last")), ("goodbye", 1)]


@pytest.mark.parametrize("ending", ["drop", "close"])
@in_trio
async def test_a_send_that_is_given_up_outside_a_poll_is_still_reported(ending):
    async with ends(2) as (a, b):
        with b.lock:
            with a.lock:
                a.send(1, Frame(USER, 0, 0, b"", [memoryview(LARGE)])).awaited = True
            if ending == "drop":
                a.call("drop", 1)
            else:
                await a.transport.close(0)
            assert a.hear() == ("written",)
