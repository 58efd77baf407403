"""What checkpoints copy and send, how often they come, and where memory lets state go."""

import numpy as np
import pytest
import trio

import phoenix
from phoenix._protocol import checkpoint_schedule
from phoenix._runtime.checkpoints import checkpointer
from phoenix._space.vpset import SPACE
from phoenix._storage.unchanged_pieces import copy_changes, pieces_of
from phoenix.errors import DeadlockError
from phoenix.testing._simulation import Simulation
from tests.support.simulated import eventually, with_faults

SIZE = 100_000


class Mostly(phoenix.Rank):
    """Most of its state is constant. One array changes in a single byte, which no sample meets."""

    async def setup(self, steps, step_s):
        self.constant = np.random.default_rng(self.comm.rank).bytes(10 * SIZE)
        self.zeros = np.zeros(10 * SIZE, np.uint8)
        self.counter = np.zeros(SIZE, np.uint8)
        self.steps, self.step_s = steps, step_s

    async def step(self):
        await trio.sleep(self.step_s)
        self.counter[SIZE - 2] += await self.comm.allreduce(1) // self.comm.size
        return self.counter[SIZE - 2] < self.steps

    async def finish(self):
        is_intact = self.constant == np.random.default_rng(self.comm.rank).bytes(10 * SIZE)
        return is_intact and not self.zeros.any() and int(self.counter.sum())


async def mostly(steps=60, step_s=0.002, size=3):
    return await phoenix.run_ranks(Mostly, steps, step_s, size=size)


def committed(job):
    manifests = [peer.membership.replicas.manifest for peer in job.running()]
    return min(manifest.number if manifest else 0 for manifest in manifests)


def bytes_sent(job):
    return sum(sent for life in job.lives for sent, _ in life.transport.stats().traffic.values())


def test_what_has_not_changed_is_neither_copied_nor_sent_again():
    async def script(job):
        await eventually(lambda: committed(job) == 2)
        replicas, sent = job.lives[0].membership.replicas, bytes_sent(job)
        before = [
            piece for part in replicas.committed_parts().values() for piece in pieces_of(part)
        ]
        await eventually(lambda: committed(job) == 3)
        after = [piece for part in replicas.committed_parts().values() for piece in pieces_of(part)]
        new = [piece for piece in after if not any(piece is old for old in before)]
        assert 3 * SIZE <= sum(map(len, new)) < 4 * SIZE
        assert 6 * SIZE <= bytes_sent(job) - sent < 7 * SIZE
        job.crash(job.everyone[1])

    job = with_faults(script, erratic=False, checkpoint_every_s=0.02)
    assert job.run(mostly) == [60] * 3
    assert job.notices[0].endswith("from checkpoint 3")
    assert job.notices[1] == "work goes on, 0.0 s after recovery 1"


def test_a_copy_shares_no_memory_with_the_program_and_pairs_up_arrays_that_look_alike():
    arrays = [np.zeros(SIZE, np.uint8) for _ in range(3)]
    for number, array in enumerate(arrays):
        array[1] = number

    def copy(earlier):
        return copy_changes([(b"body", [array.data for array in arrays])], earlier)

    first = copy([])
    arrays[1][2] = 9
    [(_, old)], [(_, new)] = first, copy(first)
    assert [one is other for one, other in zip(old, new, strict=True)] == [True, False, True]
    assert (old[1][2], new[1][2]) == (0, 9)


def times_of_checkpoints(job):
    events = job.history.events
    return [each.at_s for each in events if (each.kind, each.process) == ("checkpoint whole", 0)]


def test_under_auto_a_small_job_is_saved_every_second():
    job = Simulation(3, recover=True, checkpoint_every_s="auto")
    assert job.run(mostly, 250, 0.02) == [250] * 3
    assert times_of_checkpoints(job)[:4] == pytest.approx([1, 2, 3, 4], abs=0.2)


def test_under_auto_slow_copies_make_checkpoints_rarer():
    job = Simulation(3, recover=True, checkpoint_every_s="auto", bytes_per_s=1e7)
    job.run(mostly, 200, 0.05)
    first, second, third, *_ = times_of_checkpoints(job)
    assert second - first > 5 > 2 > third - second  # only the first sends the constant part


def test_under_auto_a_large_state_is_not_copied_until_that_is_affordable(monkeypatch):
    for module in checkpoint_schedule, checkpointer:
        monkeypatch.setattr(module, "BYTES_PER_S", 21 * SIZE / (5 * 0.03))
    job = Simulation(3, recover=True, checkpoint_every_s="auto")
    job.run(mostly, 130, 0.05)
    assert times_of_checkpoints(job)[0] == pytest.approx(6, abs=0.2)
    assert job.notices == []


@pytest.mark.parametrize("in_ranks", [False, True])
def test_under_auto_a_deadlock_is_still_reported(in_ranks):
    class Stuck(phoenix.Rank):
        async def step(self):
            await trio.sleep(2.9)
            await self.comm.recv()

    async def main():
        await phoenix.once(phoenix.P_send, 0, None)
        if in_ranks:
            await phoenix.run_ranks(Stuck, size=3)
        async for _ in phoenix.messages():
            await trio.sleep(2.9)
            await phoenix.P_recv()

    with pytest.raises(DeadlockError):
        Simulation(3, recover=True, checkpoint_every_s="auto", limit_s=20).run(main)


def test_a_lone_peer_that_is_lost_just_after_a_join_loses_little():
    async def script(job):
        await trio.sleep(0.05)
        job.join()
        await eventually(lambda: committed(job))
        job.crash(job.everyone[0])

    job = with_faults(script, peers=1, checkpoint_every_s=1000)
    assert job.run(mostly) == [60] * 3
    assert job.notices[0].endswith("from checkpoint 1")


def test_a_joiner_with_little_memory_gets_a_share_that_fits_with_its_copies():
    async def script(job):
        await eventually(lambda: committed(job))
        job.memory_bytes[2] = memory_bytes
        job.join()

    state_bytes = 6 * 21 * SIZE
    memory_bytes = 5 * state_bytes // 10
    job = with_faults(script, peers=2, erratic=False, checkpoint_every_s=0.01)
    assert job.run(mostly, 40, 0.002, 6) == [40] * 6
    assert 0.08 < job.everyone[2].holdings.held.size / SPACE < 0.1
    [warning] = job.notices
    assert "simulated-2 gets a smaller share" in warning
