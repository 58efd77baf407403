"""Links in shared memory: when they are used, how they fall back, and what they leave behind."""

import errno
import gc
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from phoenix import _limits
from phoenix._native import _datapath
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, Frame
from tests.native.channels import HEADER_BYTES, is_readable, waiting_bytes
from tests.native.ranks import world_of
from tests.support.tcp import block_until, ends, in_trio, note, pretend_hosts_differ

ROOT = Path(__file__).parents[2]


def segments():
    """The size of each mapping of a segment in this process, by the segment's name."""
    found = {}
    pattern = r"^(\w+)-(\w+) .*memfd:(phoenix-\w+)"
    for start, end, name in re.findall(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE):
        found.setdefault(name, []).append(int(end, 16) - int(start, 16))
    return found


def greet(one, other):
    for sender, receiver in ((one, other), (other, one)):
        sender.send(receiver.number, note("hello"))
        assert receiver.hear() == ("frame", sender.number, note("hello"))


def shared(end):
    return end.transport.stats().shared


@in_trio
async def test_on_loopback_the_bytes_go_through_memory_and_not_the_socket():
    async with ends(2) as (one, other):
        greet(one, other)
        assert (shared(one), shared(other)) == ({1}, {0})
        with other.inside():
            one.send(1, note("x" * 9000))
            block_until(lambda: one.transport._links[1].ring.unread_bytes > 9000)
            link = other.transport._links[0]
            assert is_readable(link.raw, 20) and waiting_bytes(link.raw) == 1
        assert other.hear() == ("frame", 0, note("x" * 9000))


@pytest.mark.parametrize("refuser", ["dialler", "acceptor", "both"])
@in_trio
async def test_either_end_can_turn_shared_memory_off(refuser):
    async with ends(1, shared_memory=refuser == "acceptor") as (one,):  # noqa: SIM117
        async with ends(2, shared_memory=refuser == "dialler") as (_, other):
            one.call("introduce", 1, other.address)
            greet(one, other)
            assert not shared(one) and not shared(other)
            block_until(lambda: not segments())


@in_trio
async def test_links_between_hosts_use_no_shared_memory(monkeypatch):
    pretend_hosts_differ(monkeypatch)
    async with ends(2) as (one, other):
        greet(one, other)
        assert not shared(one) and not segments()


@pytest.mark.parametrize(
    ("refused", "call"),
    [("create_segment", 0), ("SharedChannel", 0), ("open_segment", 0), ("SharedChannel", 1)],
)
@in_trio
async def test_a_link_falls_back_to_tcp_if_the_system_refuses_a_step(monkeypatch, refused, call):
    real, calls = getattr(_datapath, refused), []

    def refuse(*arguments):
        calls.append(arguments)
        if len(calls) > call:
            raise OSError(errno.EPERM, "refused")
        return real(*arguments)

    monkeypatch.setattr(_datapath, refused, refuse)
    async with ends(2) as (one, other):
        greet(one, other)
        assert len(calls) == call + 1 and not shared(one) and not shared(other)
        block_until(lambda: not segments())
        assert not [path for path in descriptors() if "memfd:phoenix" in path]


def descriptors():
    return sorted(os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


CHILD = """
import os, sys, threading
from phoenix._transport.frame import USER, Frame
from tests.support.tcp import End, block_until, note

port, task = int(sys.argv[1]), sys.argv[2]
if task == "change user":
    os.setuid(65534)
end = End(1)
end.call("introduce", 0, ("127.0.0.1", port))
end.send(0, note("hello", end.address[1]))
end.hear()
if task == "flood":
    for number in range(10**9):
        data = memoryview(bytes([number % 251]) * 700_001)
        if pending := end.send(0, Frame(USER, number, 0, b"", [data])):
            block_until(lambda: pending.written)
end.send(0, note("again"))
end.hear()
"""


def start_child(jobs, parent, task, prefix=()):
    arguments = sys.executable, "-c", CHILD, parent.address[1], task
    child = jobs.spawn(*prefix, *arguments, env={"PYTHONPATH": str(ROOT)})
    _, _, hello = parent.hear()
    parent.call("introduce", 1, ("127.0.0.1", hello.dest))
    parent.send(1, note("welcome"))
    return child


UNSHARE = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"


@pytest.mark.parametrize("apart", ["not at all", "by user", "by pid namespace"])
@in_trio
async def test_processes_that_are_kept_apart_use_tcp(jobs, apart):
    prefix = UNSHARE if apart == "by pid namespace" else ()
    if apart == "by user" and os.geteuid():
        pytest.skip("only root can start a process as another user")
    if prefix and (not shutil.which("unshare") or subprocess.call([*prefix, "true"])):
        pytest.skip("this user cannot make a pid namespace")
    async with ends(1) as (parent,):
        child = start_child(jobs, parent, "change user" if apart == "by user" else "talk", prefix)
        assert parent.hear() == ("frame", 1, note("again")), child
        assert shared(parent) == ({1} if apart == "not at all" else set())


@pytest.mark.parametrize("frames", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (7, 40))])
@in_trio
async def test_a_peer_that_is_killed_in_mid_frame_leaves_nothing_torn_or_behind(jobs, frames):
    async with ends(1) as (parent,):
        child = start_child(jobs, parent, "flood")
        events = [parent.hear() for _ in range(frames)]
        with parent.inside():  # a frame is larger than the ring, so the child stops inside one
            ring = parent.transport._links[1].ring
            block_until(ring.is_readable)
            child.signal(signal.SIGKILL)
            child.wait()
        while events[-1][0] == "frame":
            events.append(parent.hear())
        assert events.pop()[:2] == ("lost", 1)
        for number, (_, _, frame) in enumerate(events):
            assert frame.phase == number
            assert bytes(frame.buffers[0]) == bytes([number % 251]) * 700_001
        assert not segments()
        assert not list(Path("/dev/shm").glob("*phoenix*"))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))]
)
def test_resets_in_mid_stream_lose_repeat_and_reorder_nothing(monkeypatch, seed):
    """Each new connection is in shared memory or not at random. Small rings cut frames often."""
    monkeypatch.setattr(_limits, "LARGE_RING_BYTES", 4096 if seed % 2 else 256 * 1024)
    generator, media = random.Random(seed), []
    sent, heard = {}, {}
    with world_of(2, "rings") as world:
        for rank in world.ranks:
            rank.on_frame = lambda peer, frame: heard.setdefault((peer, frame.dest), []).append(
                frame.body + b"".join(frame.buffers)
            )
        for step in range(1500):
            rank = generator.choice(world.ranks)
            peer, chance = 1 - rank.number, generator.random()
            if chance < 0.2:
                lane = generator.choice([CONTROL, DATA, BULK])
                data = bytearray(generator.randbytes(generator.choice([1, 90, 5000, 150_000])))
                sent.setdefault((rank.number, lane), []).append(bytes(data))
                parts = (bytes(data), ()) if len(data) < 99 else (b"", [memoryview(data)])
                if pending := rank.send(peer, Frame(USER, step, lane, *parts), lane):
                    pending.detach()
                data[:] = bytes(len(data))
            elif chance < 0.25 and rank.links[peer].is_open:
                media.append(bool(rank.links[peer].ring))
                for each in world.ranks:
                    each.transport.shares_memory = generator.random() < 0.8
                rank.call("reset", peer)
            else:
                rank.poll(generator.random() < 0.5)
        world.settle()
        assert not any(rank.events for rank in world.ranks)
    assert heard == sent
    assert set(media) == {False, True}


def test_resets_and_closing_leak_no_descriptor_or_mapping():
    def use_and_close():
        with world_of(2, "rings") as world:
            for number in range(8):
                world.ranks[0].send(1, note("a link that moves nothing waits longer to dial"))
                world.ranks[1].send(0, note("so both ends send"))
                world.settle()
                world.ranks[number % 2].call("reset", 1 - number % 2)
                if number % 3 == 0:  # so that both ends dial at once, and one offer is unused
                    world.ranks[1 - number % 2].call("reset", number % 2)
                world.settle()
                assert all(map(shared, world.ranks))
            block_until(lambda: [rank.poll(False) for rank in world.ranks] and len(segments()) == 1)

    use_and_close()
    gc.collect()
    before = len(descriptors())
    use_and_close()
    assert not segments() and len(descriptors()) == before


@pytest.mark.slow
@in_trio
async def test_of_the_links_that_a_peer_dials_only_a_few_get_large_rings():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024:
        pytest.skip("64 transports need more descriptors")
    async with ends(64) as (hub, *others):
        for other in others:
            hub.send(other.number, note("hello"))
        for other in others:
            other.hear()
        assert len(shared(hub)) == 63
        rings = [(sizes[0] - HEADER_BYTES) // 2 for sizes in segments().values()]
        few = _limits.LARGE_RING_LINKS
        small, large = [_limits.SMALL_RING_BYTES], [_limits.LARGE_RING_BYTES]
        assert sorted(rings) == small * (63 - few) + large * few


def test_an_idle_link_sleeps_and_a_frame_wakes_it():
    with world_of(2, "rings") as world:
        rank = world.ranks[0]
        for attentive in (True, False):
            world.ranks[1].send(0, note("wake up"))
            assert is_readable(rank.transport._poller.fd, 20)
            assert rank.poll(attentive)
            assert not rank.poll(False)
            assert not is_readable(rank.links[1].raw)


def test_a_writer_sleeps_while_its_ring_is_full_and_room_wakes_it():
    with world_of(2, "rings") as world:
        writer, reader = world.ranks
        data = memoryview(bytes(3 * _limits.LARGE_RING_BYTES))
        pending = writer.send(1, Frame(USER, 0, 0, b"", [data]))
        block_until(lambda: not writer.poll(False) and not is_readable(writer.transport._poller.fd))
        assert not pending.written
        reader.poll(False)
        assert is_readable(writer.links[1].raw, 20)


@in_trio
async def test_a_goodbye_comes_after_more_than_a_ring_of_frames():
    async with ends(2) as (one, other):
        greet(one, other)
        with other.inside():
            for number in range(200):
                one.send(1, note("x" * 9000, number))
            one.call("disconnect", 1)
        assert [other.hear()[2].dest for _ in range(200)] == list(range(200))
        assert other.hear() == ("goodbye", 0)
        block_until(lambda: not segments())
