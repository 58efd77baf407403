"""A checkpoint that finds no memory is skipped, and the one before it stays good."""

import numpy as np
import pytest
import trio

import phoenix
from phoenix._protocol.checkpoint_messages import ReplicaHeader
from phoenix._ranks import rank_task
from phoenix._runtime.checkpoints import checkpointer, replica_transfer
from phoenix._storage import checkpoint_io
from phoenix._storage.unchanged_pieces import pieces_of
from tests.support.simulated import eventually, with_faults

STEPS = 40


class Counter(phoenix.Rank):
    async def setup(self):
        self.total = 0

    async def step(self):
        await trio.sleep(0.001)
        self.total += await self.comm.allreduce(1)
        return self.total < 3 * STEPS

    async def finish(self):
        return self.total


async def main():
    return await phoenix.run_ranks(Counter, size=3)


def refuse(*_):
    raise MemoryError


def committed(job):
    replicas = [life.membership.replicas for life in job.lives if life.ending is None]
    return {each.manifest and each.manifest.number for each in replicas}


PLACES = {
    "snapshot": (rank_task.RankTask, "_save"),
    "encode": (checkpointer, "save_state"),
    "copy": (checkpointer, "copy_changes"),
    "reserve": (checkpointer, "check_room"),
    "send": (replica_transfer, "_cut"),
    "begin to receive": (replica_transfer, "check_room"),
    "receive": (replica_transfer._IncomingReplica, "add"),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_job_goes_on_and_can_recover_from_the_checkpoint_before(place, monkeypatch):
    async def script(job):
        await eventually(lambda: committed(job) == {1})
        monkeypatch.setattr(*PLACES[place], refuse)
        await eventually(lambda: job.notices)
        await trio.sleep(0.002)
        assert {key[0] for life in job.lives for key in life.membership.replicas.copies} == {1}
        monkeypatch.undo()
        job.crash(job.everyone[1])

    job = with_faults(script, erratic=False, checkpoint_every_s=0.01)
    assert job.run(main) == [3 * STEPS] * 3
    assert job.notices[0].startswith("warning") and "no memory" in job.notices[0]
    assert job.notices[-2].endswith("recovered on 2 peers, from checkpoint 1")


def test_no_memory_for_writing_costs_only_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_io, "write_part", refuse)
    job = with_faults(lambda job: trio.sleep(0), checkpoint_dir=tmp_path, checkpoint_every_s=0.01)
    assert job.run(main) == [3 * STEPS] * 3
    [warning] = job.notices
    assert "not on disk" in warning and "no memory" in warning


@pytest.mark.parametrize("seed", range(3))
def test_peers_join_and_leave_though_no_replica_fits(seed, monkeypatch):
    async def script(job):
        await eventually(lambda: committed(job) == {1})
        monkeypatch.setattr(replica_transfer, "check_room", refuse)
        for founder in job.everyone[:2]:
            joiner = job.join(on_a_new_host=True)
            await eventually(lambda joiner=joiner: joiner.membership.has_vote)
            job.leave(founder)
            await eventually(lambda founder=founder: founder.membership.ending)
        job.join()

    job = with_faults(script, 2, seed=seed, erratic=False, checkpoint_every_s=0.01)
    assert job.run(main) == [3 * STEPS] * 3
    assert job.leaves == 2
    assert any("lacks a replica" in notice for notice in job.notices)


@pytest.mark.parametrize("sizes", [[[5]], [[8], [8, 0]], [[3, 0, 13, 1], [20], [1, 7, 8]]])
def test_a_replica_is_rebuilt_from_its_pieces(sizes, monkeypatch):
    monkeypatch.setattr(replica_transfer, "_FRAME_BYTES", 8)
    random = np.random.default_rng(0)
    blocks = [
        (random.bytes(body), [memoryview(random.bytes(size)) for size in buffers])
        for body, *buffers in sizes
    ]
    incoming = replica_transfer._IncomingReplica(ReplicaHeader(1, 0, sizes), [])
    *earlier, last = map(incoming.add, replica_transfer._cut(pieces_of(blocks)))
    assert last and not any(earlier)
    assert incoming.blocks == blocks
