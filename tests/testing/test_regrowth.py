"""A job that has announced a second peer or host at once survives the loss of the first."""

import numpy as np
import pytest
import trio

import phoenix
from phoenix._protocol.leader.checkpoints import Checkpoints
from phoenix.errors import JobError
from phoenix.testing._trials.checker import BrokenPromise, TrialFacts, check
from tests.support.simulated import with_faults

VPS = [(2 * index + 1) << 60 for index in range(8)]
ITEMS = 10_000  # on the slow links below, a copy takes many round trips


async def until(condition):
    while not condition():
        await trio.sleep(1e-5)


def has_happened(job, kind):
    return any(event.kind == kind for event in job.history.events)


async def shrink_by_a_leave(job):
    await until(lambda: has_happened(job, "checkpoint whole"))
    job.leave(job.everyone[0])
    await until(lambda: len(job.running()) == 1)


async def shrink_by_a_kill(job):
    await until(lambda: has_happened(job, "checkpoint whole"))
    job.crash(job.everyone[0])
    await until(lambda: job.recoveries)


async def take_a_checkpoint(job):
    await until(lambda: has_happened(job, "checkpoint whole"))


async def do_nothing(job):
    await trio.sleep(0.01)


def grow_then_kill(prepare, peers, **settings):
    """After `prepare`, a peer joins on a new host, and every older peer is killed at once."""
    killed = []

    async def script(job):
        await prepare(job)
        older = job.running()
        joiner = job.join(on_a_new_host=True).number
        await until(lambda: joiner in job.history.members)
        for peer in older:
            job.crash(job.everyone[peer.number])
        killed.extend(older)

    async def is_over():
        await trio.sleep(1e-3)
        return bool(killed)

    async def main():
        store = phoenix.Store("state")
        await phoenix.gather(lambda vps: store.update({v: np.ones(ITEMS) for v in VPS if v in vps}))
        while not await phoenix.once(is_over):
            pass
        return sum(await phoenix.gather(lambda vps: sum(a.sum() for _, a in store.items(vps))))

    job = with_faults(script, peers, checkpoint_every_s=0.05, bytes_per_s=1e8, **settings)
    return job, main


CASES = {
    "after a leave": (shrink_by_a_leave, 2, {}),
    "after a recovery": (shrink_by_a_kill, 2, {}),
    "a second host": (take_a_checkpoint, 2, {"peers_per_host": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_joiner_alone_goes_on_from_the_checkpoint(case):
    prepare, peers, settings = CASES[case]
    job, main = grow_then_kill(prepare, peers, **settings)
    assert job.run(main) == ITEMS * len(VPS)
    assert "recovered on 1 peer, from checkpoint" in job.notices[-1]


@pytest.mark.parametrize("case", CASES)
def test_announcing_a_joiner_before_it_holds_the_checkpoint_is_caught(monkeypatch, case):
    monkeypatch.setattr(Checkpoints, "_must_hold_everything", lambda self, joiner, roster: False)
    prepare, peers, settings = CASES[case]
    job, main = grow_then_kill(prepare, peers, **settings)
    with pytest.raises(JobError, match="every copy"):
        job.run(main)
    with pytest.raises(BrokenPromise, match="replicas were due"):
        check(job.history.events, TrialFacts(0.02, replicas=3))


def test_a_job_that_started_on_one_peer_with_a_folder_goes_on_from_memory(tmp_path):
    job, main = grow_then_kill(take_a_checkpoint, 1, checkpoint_dir=tmp_path)
    assert job.run(main) == ITEMS * len(VPS)
    assert "recovered on 1 peer, from checkpoint" in job.notices[-1]


def test_a_lone_peer_has_no_checkpoint_so_its_joiner_starts_from_the_beginning():
    job, main = grow_then_kill(do_nothing, 1)
    assert job.run(main) == ITEMS * len(VPS)
    assert job.notices[-1].endswith("from the beginning")
