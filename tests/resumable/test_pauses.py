"""What keeps a pause short: where a snapshot's bytes land, and when a peer asks for a restart."""

import ctypes
import mmap
import re
import socket
import threading
from pickle import PickleBuffer
from unittest.mock import Mock

import numpy as np
import pytest
import trio

from phoenix._limits import MIB
from phoenix._resumable.supervision import local_ranks
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.channel import PeerChannel, pieces_of
from phoenix._resumable.supervision.host import RankHost
from phoenix._resumable.supervision.local_ranks import LocalRanks, RankSlot
from phoenix._resumable.supervision.ready_memory import ReadyMemory
from phoenix._space.rank_homes import home
from phoenix._space.vpset import VpSet
from phoenix._transport.tcp.transport import TcpTransport
from tests.support import resumable


def test_a_rank_reads_regions_into_the_buffers_that_it_has_named():
    peer, rank = socket.socketpair()
    with peer, rank:
        channel = PeerChannel(rank.fileno())
        first, second = bytearray(3), bytearray(2)
        channel.expect([memoryview(first), memoryview(second)])
        messages = r.SurveyRank(), r.LinkRegions([PickleBuffer(b"abc"), PickleBuffer(b"de")])
        for message in (*messages, np.arange(3)):
            peer.sendall(b"".join(pieces_of(message)))
        *_, later = (channel.receive() for _ in range(3))
        channel._socket.detach()
    assert (first, second, later.tolist()) == (b"abc", b"de", [0, 1, 2])


@pytest.mark.parametrize(
    "sizes", [[5000, 1, 90_000], [5000, 1], [4097, 200_000, 7, 50_000], [95_001, 30, 30, 30], []]
)
def test_ready_memory_holds_a_snapshot_of_any_size(sizes):
    memory, buffers = ReadyMemory([5000, 1, 90_000], lambda: True), []
    for number, size in enumerate(sizes, 1):
        buffers.append(memory.take(size))
        buffers[-1][:] = bytes([number]) * size
    memory.release_rest()
    del memory
    assert buffers == [bytes([number]) * size for number, size in enumerate(sizes, 1)]


@pytest.mark.parametrize("steps", [0, 2, 8])
def test_memory_is_touched_only_for_as_long_as_that_pays(steps):
    answers = iter([True] * steps + [False])
    memory = ReadyMemory([64 * MIB], lambda: next(answers))
    assert resident_mib(memory._mapping) == pytest.approx(8 * steps, abs=2)  # one huge page
    memory.release_rest()
    assert resident_mib(memory._mapping) == 0


def resident_mib(mapping):
    pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
    start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE / MIB


def peer_with(joining=(), leaving=()):
    peer = Mock(transport=Mock(TcpTransport))
    peer.membership.roster = Mock(joining=set(joining), leaving=set(leaving))
    return peer


class SavedRank:
    """Rank 1 on its peer, in epoch 7, with one snapshot."""

    def __init__(self, size_bytes=8 * MIB, leaving=()):
        link = {"number": 1, "state": {"graph": (b"", [(bytes(size_bytes), 0)])}}
        self.process, self._call = Mock(ready_memory=None), Mock()
        slots = {1: RankSlot([link], None, 7, True, self.process)}
        self.ranks = LocalRanks(Mock(fixed={"size": 2}), peer_with((), leaving), self._call, slots)

    def prepare(self, meanwhile=lambda: None):
        """Give the order PrepareToSave, and return the answers."""

        async def main():
            async with trio.open_nursery() as self.ranks.nursery:
                self.ranks.obey(1, 7, r.PrepareToSave())
                meanwhile()

        self._call.post.reset_mock()
        trio.run(main)
        return [each.args[1][-1] for each in self._call.post.call_args_list]


@pytest.mark.parametrize(
    ("options", "is_prepared"), [({}, True), ({"size_bytes": 99}, False), ({"leaving": [3]}, False)]
)
def test_memory_is_made_ready_for_a_large_snapshot_unless_a_leaver_waits(options, is_prepared):
    rank = SavedRank(**options)
    assert rank.prepare() == [r.OrderDone()]
    assert isinstance(rank.process.ready_memory, ReadyMemory) == is_prepared
    rank.process.send.assert_not_called()


def test_memory_is_made_ready_once_and_off_the_peers_own_thread(monkeypatch):
    threads = []
    monkeypatch.setattr(
        local_ranks, "ReadyMemory", lambda *_: threads.append(threading.current_thread()) or Mock()
    )
    rank = SavedRank()
    assert rank.prepare() == rank.prepare() == [r.OrderDone()]
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_a_lack_of_memory_to_make_ready_does_not_stop_the_snapshot(monkeypatch):
    monkeypatch.setattr(local_ranks, "ReadyMemory", Mock(side_effect=MemoryError))
    assert SavedRank().prepare() == [r.OrderDone()]


def test_preparing_is_not_answered_in_a_later_epoch():
    rank = SavedRank()
    assert rank.prepare(lambda: rank.ranks.obey(1, 8, r.KillRank(1, 1))) == []


@pytest.mark.parametrize(
    ("joining", "leaving", "is_reported"), [([], [], True), ([2], [], False), ([2], [0], True)]
)
def test_a_wanted_rank_wakes_its_peer_once_when_the_join_is_complete(joining, leaving, is_reported):
    slots = {}
    host = RankHost(Mock(fixed={"size": 2}, notes={}), peer_with(joining, leaving), slots)
    call = Mock(wanted=VpSet.range(home(1, 2), home(1, 2) + 1))
    host.begin(call, VpSet.empty())
    slots |= {rank: RankSlot([], None, is_busy=True) for rank in range(2)}

    def is_woken():
        host._changed.is_set = False
        host.busy()
        return host._changed.is_set

    assert is_woken() == is_reported
    host._ranks.report_wanted()
    assert [each.args[1][-1] for each in call.post.call_args_list] == [r.RankWanted()] * is_reported
    assert not is_woken()


# Its state grows and shrinks, so the memory for a snapshot is now too small and now too large.
CHANGING = """
import os, time
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
early, late = np.arange(700_000) + comm.rank, np.arange(9)
for step in range(200):
    print("step", step)
    early += comm.allreduce(int(late.sum()) % 1000)
    late = np.resize(late, 100_000 * (1 + step * 3 % 7)) + step
    time.sleep(float(os.environ["PAUSE"]))
with open(f"sums-{comm.rank}", "w") as file:
    print(early.sum(), early[::9999], late.sum(), file=file)
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_large_snapshots_of_changing_size_survive_every_disturbance(tmp_path):
    (path := tmp_path / "changing.py").write_text(CHANGING)
    program = resumable.Program(path)
    expected = resumable.without_recovery(program, tmp_path / "plain")
    job = resumable.disturbed(program, tmp_path, resumable.every_disturbance)
    assert not job.warnings() and not re.search("from the beginning", job.stderr), job
    resumable.assert_same_files(job.files(), expected.files)


# In a replay, rank 1 reaches the loop with a large block that waits for a key from rank 0.
AWAITS_A_KEY = """
import os, time
import numpy as np
from mpi4py import MPI
from phoenix._comm.blocking import buffer_keys
from phoenix._resumable.state import mpi_state
from unittest.mock import DEFAULT, Mock

buffer_keys.PATIENCE_S = 2  # so that the wait lasts until the other ranks have come to the loop
comm = MPI.COMM_WORLD
if comm.rank:  # and these ranks end their jumps only after the wait
    mpi_state.restore = Mock(wraps=mpi_state.restore)
    mpi_state.restore.side_effect = lambda *_: time.sleep(3) or DEFAULT
mine, everything = np.full(2_000_000, comm.rank, np.uint8), np.zeros(2_000_000 * comm.size, "u1")
request = comm.Igather(mine, None) if comm.rank else None
for step in range(200):
    print("step", step)
    if step == 0:
        request = request or comm.Igather(mine, everything)
        request.Wait()
    everything += comm.allreduce(1)
    time.sleep(float(os.environ["PAUSE"]))
with open(f"sum-{comm.rank}", "w") as file:
    print(everything.sum(), file=file)
"""


@pytest.mark.slow
def test_a_replay_does_not_jump_while_a_block_waits_for_its_key(tmp_path):
    def kill_a_rank(job):
        job.wait_until_under_way()
        job.kill_rank()

    (path := tmp_path / "gather.py").write_text(AWAITS_A_KEY)
    program = resumable.Program(path)
    expected = resumable.without_recovery(program, tmp_path / "plain")
    job = resumable.disturbed(program, tmp_path, kill_a_rank)
    assert not job.warnings() and not re.search("from the beginning", job.stderr), job
    resumable.assert_same_files(job.files(), expected.files)
