"""Bytes move while this process holds the GIL. The far ends are in another process."""

import ctypes
import hashlib
import os
import random
import select
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from threading import RLock

import pytest
import trio

from phoenix import _limits, _native
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, Frame
from phoenix._transport.poller import Poller
from phoenix._transport.relay.splices import Splices
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.link import TcpLink
from tests.support.tcp import (
    PATIENCE_S,
    block_until,
    ends,
    hung_up,
    in_trio,
    note,
    pretend_hosts_differ,
)

needs_extension = pytest.mark.skipif(not _native.IS_COMPILED, reason="needs the C extension")


@contextmanager
def far_end(program, *arguments, **options):
    """Run `program`. It is to wait for a line, do its work, and print a line."""
    argv = [sys.executable, "-c", program, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(argv, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def hold_the_gil_for(process):
    """Tell `process` to go on, and keep the GIL until it has answered. Return the answer."""
    libc = ctypes.PyDLL(None)  # unlike CDLL, it does not release the GIL for a call
    write, poll = libc.write, libc.poll
    watched = (ctypes.c_int * 2)(process.stdout.fileno(), select.POLLIN)
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(10 * PATIENCE_S)  # nor may another thread have it between the two calls
    try:
        write(process.stdin.fileno(), b"\n", 1)
        has_answered = poll(watched, 1, 1000 * PATIENCE_S)
    finally:
        sys.setswitchinterval(interval_s)
    assert has_answered == 1, "the bytes waited for the GIL"
    return process.stdout.readline().decode().strip()


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname(), PATIENCE_S), server.accept()[0]


class Relay:
    """A splice between the sockets `left` and `right`, whose poller runs only when told to."""

    def __enter__(self):
        (self.left, one), (self.right, other) = tcp_pair(), tcp_pair()
        self.hops, self.ended, self.poller = (one, other), [], Poller(RLock())
        self.poller.lock.acquire()
        for hop in self.hops:
            sockets.tune(hop)
        self.splices = Splices(self.poller)
        self.splice = self.splices.join(one, other, self.ended.append)
        return self

    def __exit__(self, *_):
        if not self.ended:
            self.splice.close()
        for each in (self.splices, self.poller, self.left, self.right):
            each.close()

    def poll_until_ended(self):
        while not self.ended:
            ready = self.poller.ready(PATIENCE_S)
            assert ready, "the splice never ended"
            for fd, mask in ready:
                self.poller.handlers.get(fd, lambda _: None)(mask)
        assert [hop.fileno() for hop in self.hops] == [-1, -1]


BOTH_WAYS = """
import os, socket, sys
from concurrent.futures import ThreadPoolExecutor
ends = [socket.socket(fileno=int(fd)) for fd in sys.argv[1:]]
payloads = [os.urandom(1 << 20) * 16 for _ in ends]
def say(end, payload):
    end.sendall(payload)
    end.shutdown(socket.SHUT_WR)
for end in ends:
    end.setblocking(True)
input()
with ThreadPoolExecutor(2) as pool:
    pool.map(say, ends, payloads)
    print([end.makefile("rb").read() for end in ends] == payloads[::-1], flush=True)
"""


@needs_extension
def test_a_relay_that_holds_the_gil_passes_on_bytes_and_hang_ups_both_ways():
    with Relay() as relay:
        fds = relay.left.fileno(), relay.right.fileno()
        with far_end(BOTH_WAYS, *fds, pass_fds=fds) as process:
            assert hold_the_gil_for(process) == "True"
        relay.poll_until_ended()


@needs_extension
def test_the_splicing_thread_stops_for_a_slow_receiver_and_passes_on_the_last_words():
    with Relay() as relay:
        block, digest, sent_bytes = os.urandom(1 << 16), hashlib.sha256(), 0
        while select.select([], [relay.left], [], 0.1)[1]:
            count = relay.left.send(block)
            digest.update(block[:count])
            sent_bytes += count
            assert sent_bytes < 128 << 20, "the relay reads without limit"
        relay.left.shutdown(socket.SHUT_WR)
        with relay.right.makefile("rb") as heard:
            assert hashlib.sha256(heard.read()).digest() == digest.digest()
        relay.right.sendall(b"the other way is still open")
        relay.right.close()
        assert hung_up(relay.left) == b"the other way is still open"
        relay.poll_until_ended()


@needs_extension
def test_the_splicing_thread_passes_on_a_reset_and_discards_what_follows():
    with Relay() as relay:
        sockets.abort(relay.left)
        assert hung_up(relay.right) == b""
        relay.right.sendall(bytes(16 << 20))
        relay.right.close()
        relay.poll_until_ended()


@needs_extension
def test_a_forked_child_neither_disturbs_a_splice_nor_keeps_it_open():
    with Relay() as relay:
        parent, child = tcp_pair()
        if not (pid := os.fork()):
            try:
                parent.close()
                relay.splice.close()
                child.sendall(b"closed")
                child.recv(1)
            finally:
                os._exit(0)
        with parent, child:
            assert parent.recv(6) == b"closed"
            relay.left.sendall(b"!")
            assert relay.right.recv(1) == b"!"
            relay.splice.close()
            assert hung_up(relay.left) == hung_up(relay.right) == b""
        os.waitpid(pid, 0)


# Large frames.

CHANNELS = {"ring": "SharedChannel", "socket": "socket", "tls": "TlsChannel"}
LARGE_BYTES = 24 * _limits.MIB  # more than the kernel's buffers hold


@pytest.fixture(params=CHANNELS)
def kind(request, monkeypatch):
    if request.param == "tls":
        pretend_hosts_differ(monkeypatch)
    return request.param


def noise(seed, size_bytes=LARGE_BYTES):
    block = random.Random(seed).randbytes(100_003)
    return memoryview(bytearray(block * (size_bytes // len(block) + 1)))[:size_bytes]


def large(payload):
    return Frame(USER, 0, 0, b"", [payload])


def next_frame(end):
    event = end.hear()
    assert event[0] == "frame", event
    return event[2]


def lent_link(end, peer):
    """Wait until the link to `peer` is lent, to a transfer thread that has no need of Python."""

    def is_lent():
        with end.inside():
            return link._is_lent and not end.transport._lender.thread.needs_attention()

    link = end.transport._links[peer]
    block_until(is_lent)
    return link


def stir(sender, end):
    """Have `end` lend its link. A full socket alone would not wake its progress thread."""
    sender.send(end.number, note("wake up"))
    assert next_frame(end) == note("wake up")
    lent_link(end, sender.number)


@asynccontextmanager
async def linked(kind):
    async with ends(2, shared_memory=kind == "ring") as (a, b):
        a.send(1, note("open"))
        b.hear()
        yield a, b


EXCHANGE = """
import os, sys
from tests.support.tcp import End, block_until, note
from tests.transport.test_without_gil import large, next_frame, noise
end = End(1, shared_memory=sys.argv[2] == "ring")
end.call("introduce", 0, ("127.0.0.1", int(sys.argv[1])))
end.send(0, note("open"))
end.hear()
with end.lock:  # so both frames stop in the middle
    pending = end.send(0, large(noise(1)))
    input()
is_right = next_frame(end).buffers[0] == noise(0)
block_until(lambda: pending.written)
print(is_right, flush=True)
input()
"""


@needs_extension
@pytest.mark.parametrize("is_far_end_pure", [False, True])
@in_trio
async def test_large_frames_go_both_ways_while_the_program_holds_the_gil(kind, is_far_end_pure):
    if is_far_end_pure and kind == "ring":
        pytest.skip("a pure peer has no rings")
    env = os.environ | {"PHOENIX_PURE_PYTHON": str(int(is_far_end_pure))}
    async with ends(1) as (end,):
        with far_end(EXCHANGE, end.address[1], kind, env=env) as process:
            end.hear()
            end.send(1, note("open"))
            block_until(lambda: end.transport._links[1]._decoder.partial)
            end.send(1, large(noise(0)))
            assert type(lent_link(end, 1)._channel).__name__ == CHANNELS[kind]
            assert hold_the_gil_for(process) == "True"
            assert next_frame(end).buffers[0] == noise(1)


@needs_extension
@in_trio
async def test_a_control_frame_overtakes_a_lent_frame_and_a_detached_one_is_unchanged(kind):
    async with linked(kind) as (a, b):
        with b.lock:  # nothing below may wait for this end
            pending = a.send(1, large(payload := noise(0)))
            stir(b, a)
            with a.lock:
                pending.detach()
            payload[:] = bytes(len(payload))
            lent_link(a, 1)
            a.send(1, note("urgent"), CONTROL)
        assert next_frame(b) == note("urgent")
        assert next_frame(b).buffers[0] == noise(0)


@needs_extension
@in_trio
async def test_the_end_of_a_lent_link_is_noticed_and_frees_the_send(kind):
    async with linked(kind) as (a, b):
        with b.lock:
            pending = a.send(1, large(noise(0)))
            stir(b, a)
            b.call("drop", 0)
        assert a.hear()[:2] == ("lost", 1)
        assert pending.written and a.transport._lender.thread is None


@needs_extension
@in_trio
async def test_a_lent_frame_may_be_larger_than_the_retransmit_buffer(kind, monkeypatch):
    monkeypatch.setattr(_limits, "UNACKNOWLEDGED_BYTES", 6 * _limits.MIB)
    async with linked(kind) as (a, b):
        a.send(1, large(noise(0)))
        b.send(0, large(noise(1)))
        assert next_frame(b).buffers[0] == noise(0)
        assert next_frame(a).buffers[0] == noise(1)


@needs_extension
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@in_trio
async def test_nothing_is_lost_however_loans_are_interrupted(kind, seed):
    chance, payload = random.Random(seed), noise(seed)
    sizes = [0, 1, 70_000, 300_000, 1040 * _limits.KIB, 3_000_000, 9_000_000]
    async with linked(kind) as pair:
        sent = {(end.number, lane): [] for end in pair for lane in (CONTROL, DATA, BULK)}
        for turn in range(30):
            end, lane = chance.choice(pair), chance.choice([CONTROL, DATA, DATA, DATA, BULK])
            buffers = [payload[turn:][:size] for size in chance.choices(sizes, k=turn % 3 + 1)]
            sent[end.number, lane].append(buffers)
            pending = end.send(1 - end.number, Frame(USER, 0, lane, b"", buffers), lane)
            block_until(lambda e=end, p=pending: not p or p.written or e.transport._lender.thread)
            victim = chance.choice(pair)
            if (interruption := chance.randrange(4)) == 0:
                victim.call("reset", 1 - victim.number)
            elif interruption == 1:
                victim.poll(True)
        for end in pair:
            while any(sent[1 - end.number, lane] for lane in (CONTROL, DATA, BULK)):
                frame = next_frame(end)
                expected = sent[1 - end.number, frame.dest].pop(0)
                assert list(map(bytes, frame.buffers)) == list(map(bytes, expected))


@needs_extension
@pytest.mark.parametrize("step", ["take_back", "_update_bypass"])
def test_a_link_whose_recall_is_interrupted_is_reported_lost(kind, step, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(TcpLink, step, real)
        raise KeyboardInterrupt

    async def main():
        async with linked(kind) as (a, b):
            with b.lock:  # so the frame stops in the middle
                pending = a.send(1, large(noise(0)))
                stir(b, a)
                with a.lock, pytest.raises(KeyboardInterrupt):
                    monkeypatch.setattr(TcpLink, step, interrupt)
                    a.transport.poll(True)
                a.send(1, note("after"))
                kind_of_event, peer, reason = a.hear()
            assert (kind_of_event, peer) == ("lost", 1) and "signal handler" in reason
            assert pending.written

    real = getattr(TcpLink, step)
    trio.run(main)
