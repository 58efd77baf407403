import os
import socket
import subprocess
import sys

import pytest

from phoenix import _limits
from phoenix._transport.client import ask
from phoenix._transport.frame import USER, Frame
from phoenix._transport.tcp import sockets
from phoenix._transport.tls import TlsSocket
from tests.support.frames import plain
from tests.support.proxy import Proxy
from tests.support.tcp import PATIENCE_S, TOKEN, End, ends, in_trio, note, pretend_hosts_differ

SECRET = "the plans of the fortress"


@pytest.mark.parametrize("tls", [True, False])
@in_trio
async def test_a_tunnel_sees_frames_only_without_tls_and_never_the_token(tls):
    async with ends(2, tls=tls) as (a, b):
        with Proxy(b.address, keeps=True) as tunnel:
            a.call("introduce", 1, tunnel.address)
            a.send(1, note(SECRET))
            assert b.hear() == ("frame", 0, note(SECRET))
            assert (SECRET.encode() not in tunnel.seen) == tls
            assert TOKEN.encode() not in tunnel.seen
            assert TOKEN not in repr(a.transport.settings)


@pytest.mark.parametrize("listen", ["127.0.0.1", "::"])
def test_only_the_two_ends_of_one_connection_share_a_mark(listen, monkeypatch):
    if listen == "::" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    with sockets.listen((listen, 0)) as listener:
        address = "127.0.0.1", listener.getsockname()[1]
        with (
            socket.create_connection(address) as near,
            listener.accept()[0] as far,
            socket.create_connection(address) as another,
        ):
            here = sockets.mark(near)
            assert here == sockets.mark(far) != sockets.mark(another)
            monkeypatch.setattr(sockets, "_network_stack", lambda: "the far end of a tunnel")
            assert sockets.mark(far) != here


@in_trio
async def test_an_altered_record_is_sent_again_rather_than_believed():
    async with ends(2) as (a, b):
        with Proxy(b.address) as tunnel:
            a.call("introduce", 1, tunnel.address)
            a.send(1, note("open"))
            b.hear()

            def alter_once(data):
                tunnel.alter = lambda data: data
                return data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]

            tunnel.alter = alter_once
            a.send(1, note(SECRET))
            assert b.hear() == ("frame", 0, note(SECRET))


@in_trio
async def test_frames_of_any_size_cross_a_full_encrypted_connection(monkeypatch):
    pretend_hosts_differ(monkeypatch)
    noise = memoryview(os.urandom(_limits.MIB + 1) * 12)
    sizes = [0, 1, 4096, 16_383, 16_384, 16_385, 131_072, len(noise), 3, 70_000]
    frames = [Frame(USER, 0, size, b"body", [noise[:size], noise[:7]]) for size in sizes]
    frames += [note("x" * 9001, number) for number in range(100)]
    async with ends(2) as (a, b):
        a.send(1, note("open"))
        b.hear()
        assert isinstance(a.transport._links[1]._channel, TlsSocket)
        with b.lock:
            for frame in frames:
                a.send(1, frame)
        assert all(plain(b.hear()[2]) == plain(frame) for frame in frames)


@pytest.mark.parametrize("tls", [True, False])
@in_trio
async def test_peers_that_disagree_on_tls_are_told(tls):
    async with ends(1, tls=tls) as (a,):
        other = End(1, tls=not tls)
        other.call("introduce", 0, a.address)
        other.send(0, note(SECRET))
        assert "give --no-tls to every launcher" in other.hear()[2]
        assert not a.events
        await other.transport.close(0)


@pytest.mark.parametrize("tls", [True, False])
@in_trio
async def test_a_command_from_another_host_uses_tls_whatever_the_job_does(tls, monkeypatch):
    pretend_hosts_differ(monkeypatch)
    question = Frame(USER, 0, 0, SECRET.encode() * 30_000, [memoryview(b"beside")])
    async with ends(1, tls=tls) as (a,):
        a.on_frame = a.send
        with Proxy(a.address, keeps=True) as path:
            assert plain(ask(path.address, TOKEN, question, PATIENCE_S)) == plain(question)
            assert a.hear() == ("goodbye", -1000)
            assert SECRET.encode() not in path.seen


def test_links_within_a_machine_do_not_load_cryptography():
    program = """
import sys
from tests.support.tcp import End, note
a, b = End(0), End(1)
a.call("introduce", 1, b.address)
a.send(1, note("hello"))
print(b.hear()[0], "cryptography" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "frame False\n"
