"""Jobs that are large enough for trees of announcements, on the simulated network."""

import pytest
import trio

import phoenix
from phoenix.testing._simulation import Simulation
from tests.support.relay import RIGHT, relay
from tests.support.simulated import eventually, with_faults


def sent_by_leader(job):
    return sum(sent for sent, _ in job.lives[0].transport.stats().traffic.values())


def test_the_leader_sends_the_results_of_a_gather_only_a_few_times():
    job, peers = Simulation(40), 40

    async def main():
        before = await phoenix.once(sent_by_leader_of_job)
        parts = await phoenix.gather(lambda vps: bytes(1000))
        return len(parts), await phoenix.once(sent_by_leader_of_job) - before

    def sent_by_leader_of_job():
        return sent_by_leader(job)

    parts, sent_bytes = job.run(main)
    assert parts == peers
    assert sent_bytes < 9 * peers * 1000


@pytest.mark.parametrize("leavers", [slice(0, 10), slice(1, 20, 2)])
def test_half_the_peers_leave_at_once_and_then_one_crashes(leavers):
    async def script(job):
        await eventually(lambda: all(peer.membership.replicas.manifest for peer in job.everyone))
        for peer in job.everyone[leavers]:
            job.leave(peer)
        await eventually(lambda: len(job.running()) == 10)
        job.crash(job.running()[1])

    async def main():
        result = await relay()
        while not await phoenix.once(lambda: job.recoveries):
            await trio.sleep(0.02)
        return result

    job = with_faults(script, peers=20, checkpoint_every_s=0.02)
    assert job.run(main) == RIGHT
    assert (job.leaves, job.recoveries) == (10, 1)
