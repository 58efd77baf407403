import os
import random
import select
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise

import pytest

from phoenix import _limits, _native
from phoenix._transport.client import ask
from phoenix._transport.frame import USER, Frame
from phoenix._transport.tcp import sockets
from phoenix._transport.tls import Cipher, TlsSocket, _has_libssl, encrypted_channel, make_context
from tests.support.frames import plain
from tests.support.proxy import Proxy
from tests.support.tcp import PATIENCE_S, TOKEN, End, ends, in_trio, note, pretend_hosts_differ

SECRET = "the plans of the fortress"
KEY = b"the key of a token"
CHANNEL = "TlsChannel" if _native.IS_COMPILED else "TlsSocket"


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
        assert type(a.transport._links[1]._channel).__name__ == CHANNEL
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


def shaken():
    """Both ends of a finished TLS handshake."""
    pair = Cipher(KEY, accepting=False), Cipher(KEY, accepting=True)
    for speaker, listener in [pair, pair[::-1]] * 3:
        if not speaker.is_ready:
            speaker.shake(b"")
        listener.incoming.write(speaker.seal(b""))
    assert all(end.is_ready for end in pair)
    return pair


@contextmanager
def channel_and_far_end():
    """The best channel that this process can make, and the far end's socket and cipher."""
    mine, theirs = shaken()
    with socket.create_server(("127.0.0.1", 0)) as server:
        far = socket.create_connection(server.getsockname(), PATIENCE_S)
        with far, server.accept()[0] as raw:
            sockets.tune(raw)
            channel = encrypted_channel(raw, mine)
            assert type(channel).__name__ == CHANNEL
            yield channel, raw, far, theirs


def read_to_the_end(channel, raw, heard):
    while channel.has_buffered() or select.select([raw], [], [], PATIENCE_S)[0]:
        with suppress(BlockingIOError):
            if not (data := channel.recv(100)):
                return
            heard += data
    raise AssertionError("the connection never ended")


@pytest.mark.parametrize("seed", range(3))
def test_any_pieces_pass_both_ways_between_the_channel_and_a_pure_one(seed):
    chance = random.Random(seed)
    payload = memoryview(chance.randbytes(3 * _limits.MIB))
    sizes = [0, 1, 5, 1000, 16_383, 16_384, 16_385, 131_072, 300_000]
    with channel_and_far_end() as (channel, raw, far, cipher):
        sockets.tune(far)
        for each in (raw, far):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 100_000)
        pure = TlsSocket(far, cipher)
        for writer, reader in ((channel, pure), (pure, channel)):
            heard, sent, offered, received = memoryview(bytearray(len(payload))), 0, 0, 0
            while received < len(payload):
                cuts = [sent, offered]  # a write must begin with all that the last one left
                cuts += [offered := offered + size for size in chance.choices(sizes, k=3)]
                with suppress(BlockingIOError):
                    sent += writer.sendmsg([payload[a:b] for a, b in pairwise(cuts)], (), 0)
                with suppress(BlockingIOError):
                    received += reader.recv_into(heard[received:][: chance.choice(sizes[1:])])
            assert heard == payload


@pytest.mark.parametrize("fault", ["altered", "replayed", "left out", "not encrypted"])
def test_nothing_is_believed_from_a_bad_record_on(fault):
    with channel_and_far_end() as (channel, raw, far, cipher):
        first, second, third = (cipher.seal(word) for word in (b"first", b"second", b"third"))
        bad = {
            "altered": second[:7] + bytes([second[7] ^ 1]) + second[8:],
            "replayed": first,
            "left out": b"",
            "not encrypted": b"\x17\x03\x03\x00\x06second",
        }[fault]
        far.sendall(first + bad + third)
        heard = bytearray()
        with pytest.raises(OSError):
            read_to_the_end(channel, raw, heard)
        assert heard == b"first"


def test_a_record_that_is_cut_short_is_not_passed_on():
    with channel_and_far_end() as (channel, raw, far, cipher):
        far.sendall(cipher.seal(b"first") + cipher.seal(b"second")[:-1])
        far.close()
        read_to_the_end(channel, raw, heard := bytearray())
        assert heard == b"first"


def test_a_channel_does_not_use_the_descriptor_of_a_closed_socket():
    with channel_and_far_end() as (channel, raw, _, _):
        raw.close()
        with socket.socket():  # which gets the same number
            for call in (lambda: channel.send(b"!", 0), lambda: channel.recv(1)):
                with pytest.raises(OSError, match="Bad file descriptor"):
                    call()


def test_a_write_to_a_broken_connection_raises_no_sigpipe():
    raised = []
    before = signal.signal(signal.SIGPIPE, lambda *_: raised.append(True))
    try:
        with channel_and_far_end() as (channel, raw, _, _), pytest.raises(BrokenPipeError):
            raw.shutdown(socket.SHUT_WR)
            channel.send(b"!", sockets.SEND_FLAGS)
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not raised


@pytest.mark.parametrize("accepting", [True, False])
@pytest.mark.parametrize("fault", [None, "wrong certificate", "no certificate", "TLS 1.2"])
def test_only_tls_1_3_with_the_certificate_of_the_token_gets_a_channel(fault, accepting):
    if fault == "no certificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if accepting else ssl.PROTOCOL_TLS_SERVER)
        context.check_hostname = False
    else:
        key = b"another key" if fault == "wrong certificate" else KEY
        context = make_context.__wrapped__(key, not accepting)
    context.verify_mode = ssl.CERT_NONE  # so that only the real end can refuse
    if fault == "TLS 1.2":
        context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    real = Cipher(KEY, accepting=accepting)
    other = context.wrap_bio(real.outgoing, real.incoming, not accepting)
    with pytest.raises(ssl.SSLError) if fault else nullcontext():
        for _ in range(3):
            with suppress(ssl.SSLError):
                other.do_handshake()
            real.shake(b"")
    assert real.is_ready == (fault is None)
    if fault and _native.IS_COMPILED:
        assert _has_libssl()
        with socket.socket() as raw, pytest.raises(ValueError, match="cannot be taken over"):
            _native._datapath.TlsChannel(raw, real.session._sslobj, real.session.context)


@in_trio
async def test_links_are_encrypted_in_python_where_the_library_is_not_found(monkeypatch):
    pretend_hosts_differ(monkeypatch)
    monkeypatch.setattr("phoenix._transport.tls._has_libssl", lambda: False)
    async with ends(2) as (a, b):
        a.send(1, note(SECRET))
        assert b.hear() == ("frame", 0, note(SECRET))
        assert isinstance(a.transport._links[1]._channel, TlsSocket)


HOSTS_DIFFER = """
from phoenix._transport.tcp import sockets
sockets.is_local = lambda _: False
"""
RANKS_OVER_TLS = """
import numpy as np
from phoenix.mpi import MPI

comm, channels = MPI.COMM_WORLD, set()
driver = comm._context.driver
other = 1 - comm.rank
# The sizes lie on both sides of one record. Tags out of order make the fast path look and decline.
for turn, size in enumerate([1, 60, 500, 2040, 2048, 5000] * 10):
    for tag in range(3):
        comm.Send(np.arange(size) + turn + tag, other, tag)
    for tag in (0, 1, 2) if turn % 5 else (2, 0, 1):
        if driver.fast_path.receive(comm._context, heard := np.empty(size, int), other, tag):
            channels.add(type(driver.transport._links[driver.peers[other]]._channel).__name__)
        else:
            comm.Recv(heard, other, tag)
        assert (heard == np.arange(size) + turn + tag).all()
    assert comm.allreduce(float(turn)) == 2 * turn
if "TlsChannel" in comm.bcast(channels, 0) | comm.bcast(channels, 1):
    print("bypassed")
"""


def test_the_fast_path_of_mpi_reads_from_an_encrypted_link_and_hides_nothing(jobs):
    jobs.program(HOSTS_DIFFER, "sitecustomize.py")
    program, env = jobs.program(RANKS_OVER_TLS), {"PYTHONPATH": str(jobs.folder)}
    job = jobs.run("--mpi4py", "-n", 2, program, env=env)
    assert ("bypassed" in job.stdout) == _native.IS_COMPILED
