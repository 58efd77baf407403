"""Who is declared dead, and who is known to have exited."""

import ctypes
import errno
import select
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import trio

from phoenix import _limits
from phoenix._transport.frame import USER, Frame
from phoenix._transport.interface import Exited
from phoenix._transport.tcp import sockets
from tests.support.proxy import Proxy
from tests.support.tcp import (
    PATIENCE_S,
    End,
    block_until,
    ends,
    in_trio,
    note,
    pretend_hosts_differ,
    until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads and filters Linux's sockets")

NEVER_S = 100_000
FLOOD = Frame(USER, 0, 0, b"", [memoryview(bytes(48 * _limits.MIB))])  # fills any window
SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27
DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))

# Peer 1. It forks a child that outlives it, and answers each frame with its number.
OTHER = """
import os, sys
from phoenix._transport.tcp import sockets
from tests.support.tcp import End, note

if sys.argv[1] == "True":
    sockets.is_local = lambda _: False
end = End(1, dead_after_s=float(sys.argv[2]))
print(end.address[1], flush=True)
end.hear()
started, start = os.pipe()
if not os.fork():
    os.write(start, b"!")
    os.read(0, 1)
    os._exit(0)
os.read(started, 1)
end.send(0, note("forked"))
while True:
    end.send(0, note("got", end.hear()[2].dest))
"""


@contextmanager
def other_process(a, far, dead_after_s=NEVER_S, route=lambda address: address):
    command = [sys.executable, "-c", OTHER, str(far), str(dead_after_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.address = "127.0.0.1", int(process.stdout.readline())
            a.call("introduce", 1, route(process.address))
            a.send(1, note("open"))
            assert a.hear() == ("frame", 1, note("forked"))
            yield process
        finally:
            process.kill()


def has_keepalive(end, peer):
    return end.transport._reconnectors[peer].keepalive._connection is not None


@contextmanager
def vanished(end):
    """Its process does nothing, and every packet to or from it is dropped."""
    with end.lock:
        held = [sock for sock in sockets._private if sock.fileno() >= 0]
        program = struct.pack("HP", 1, ctypes.addressof(DROP_ALL))
        for sock in held:
            with suppress(OSError):  # closed meanwhile
                sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
        yield
        for sock in held:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)


async def link_up(a, b):
    a.send(1, note("open"))
    b.hear()
    await until(lambda: has_keepalive(a, 1) and has_keepalive(b, 0))


@pytest.mark.parametrize("far", [False, True])
@in_trio
async def test_a_killed_peer_is_known_to_have_exited_whatever_it_left_unread(far, monkeypatch):
    if far:
        pretend_hosts_differ(monkeypatch)
    async with ends(1, dead_after_s=NEVER_S) as (a,):
        with other_process(a, far) as process:
            await until(lambda: not far or has_keepalive(a, 1))
            process.send_signal(signal.SIGSTOP)
            pending = a.send(1, FLOOD)
            process.kill()
            what, who, reason = a.hear()
            assert (what, who, type(reason), pending.written) == ("lost", 1, Exited, True)


@in_trio
async def test_a_new_process_at_the_same_port_is_not_the_same_peer():
    async with ends(1, dead_after_s=NEVER_S) as (a,):
        with other_process(a, far=False) as process, a.lock:
            process.kill()
            process.wait()
            destination = End(1, port=process.address[1])
            a.send(1, note("for the old one"))
        assert isinstance(a.hear()[2], Exited)
        assert not destination.events
        await destination.transport.close(0)


@pytest.mark.parametrize("far", [False, True])
@in_trio
async def test_a_firewalls_refusals_do_not_pass_for_an_exit(far, monkeypatch):
    if far:
        pretend_hosts_differ(monkeypatch)
    async with ends(2, dead_after_s=NEVER_S) as (a, b):
        a.send(1, note("open"))
        b.hear()
        refusals = []
        with monkeypatch.context() as firewall:
            firewall.setattr(
                socket.socket, "connect_ex", lambda *_: refusals.append(1) or errno.ECONNREFUSED
            )
            a.call("reset", 1)
            a.send(1, note("through"))
            await until(lambda: len(refusals) > 3)
        assert b.hear() == ("frame", 0, note("through"))
        assert not a.events


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "reset", "reset by a proxy"])
@in_trio
async def test_a_stopped_peer_with_a_full_window_is_never_dead(fault, monkeypatch):
    pretend_hosts_differ(monkeypatch)
    async with ends(1, dead_after_s=2) as (a,):
        with Proxy(None) as proxy:

            def route(address):
                proxy.target = address
                return proxy.address if "proxy" in fault else address

            with other_process(a, True, 2, route) as process:
                process.send_signal(signal.SIGSTOP)
                a.send(1, FLOOD)
                for _ in range(3):
                    if fault == "reset":
                        with a.inside():
                            a.transport._reconnectors[1].keepalive.close()
                            a.call("reset", 1)
                    proxy.reset()
                    await trio.sleep(2.2)  # the time that it must not die of
                process.send_signal(signal.SIGCONT)
                a.send(1, note("after", 7))
                assert [a.hear()[2] for _ in range(2)] == [note("got", 0), note("got", 7)]


@pytest.mark.slow
@pytest.mark.parametrize("state", ["idle", "unacknowledged", "window full", "dialling"])
@in_trio
async def test_a_vanished_host_is_dead_but_not_known_to_have_exited(state, monkeypatch):
    pretend_hosts_differ(monkeypatch)
    async with ends(2, dead_after_s=2) as (a, b):
        await link_up(a, b)
        with b.lock:
            if state == "window full":
                a.send(1, FLOOD)
                block_until(lambda: a.transport._links[1].byte_stream.buffer.sent > _limits.MIB)
            with vanished(b):
                if state == "unacknowledged":
                    a.send(1, note("anybody?"))
                elif state == "dialling":
                    a.call("reset", 1)
                what, _, reason = a.hear()
        assert (what, type(reason)) == ("lost", str)
        assert "could not be reached for 2 s" in reason


@pytest.mark.slow
@in_trio
async def test_a_partition_that_heals_in_time_loses_nothing(monkeypatch):
    pretend_hosts_differ(monkeypatch)
    async with ends(2, dead_after_s=9) as (a, b):
        await link_up(a, b)
        with vanished(b):
            a.send(1, note("during"))
            await until(lambda: not a.transport._links[1].is_open)
        assert b.hear() == ("frame", 0, note("during"))
        assert not a.events


@in_trio
async def test_a_keepalive_connection_that_is_reset_before_its_welcome_is_no_sign_of_an_exit(
    monkeypatch,
):
    pretend_hosts_differ(monkeypatch)
    async with ends(2, dead_after_s=NEVER_S) as (a, b):
        await link_up(a, b)
        signs, proved, listener = [], [], b.transport._listener
        b.transport._reconnectors[0].keepalive._on_exit = lambda: signs.append("exit")
        on_proved, listener._on_proved = listener._on_proved, lambda *call: proved.append(call)
        with a.inside():
            a.transport._reconnectors[1].keepalive.close()
        await until(lambda: proved)
        with a.inside(), b.inside():
            a.transport._reconnectors[1].keepalive.close()
            assert select.select([proved[0][0]], [], [], PATIENCE_S)[0]
            on_proved(*proved[0])
            b.poll(False)
        assert not signs


@pytest.mark.parametrize("host", ["127.0.0.1", "not loopback"])
@in_trio
async def test_a_peer_that_exits_while_its_call_waits_is_known_to_have_exited(host, monkeypatch):
    if host == "not loopback":
        monkeypatch.setattr(sockets, "is_loopback", lambda _: False)
    async with ends(2, dead_after_s=NEVER_S) as (low, high):
        low.transport.relays.diallable.add(1)
        with socket.create_server(("127.0.0.1", 0)) as busy:
            low.call("introduce", 1, busy.getsockname())
            low.send(1, note("from low"))
            with busy.accept()[0] as call:
                call.recv(1)
                high.send(0, note("from high"))
                await until(lambda: low.transport._reconnectors[1].held_call)
                await high.transport.close(0)
                busy.close()
        what, who, reason = low.hear()
        assert (what, who, type(reason)) == ("lost", 1, Exited)


def test_a_connection_on_loopback_is_still_local_after_a_reset():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
    ):
        sockets.abort(listener.accept()[0])
        assert select.select([near], [], [], PATIENCE_S)[0]
        assert sockets.is_local(near)
