"""A job survives the loss of one peer or host at the moments when it has the fewest replicas.

Each history is also run with the rule that protects it taken out, and the checker must object.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import trio

import phoenix
from phoenix._protocol.leader import replicas
from phoenix._protocol.leader.checkpoints import Checkpoints
from phoenix.errors import JobError
from phoenix.testing._trials.checker import BrokenPromise, TrialFacts, check
from tests.support.simulated import with_faults

VPS = [(2 * index + 1) << 60 for index in range(5)]  # none in the last third of the space
ITEMS = 10_000  # on the slow links below, a copy takes many round trips


async def until(condition):
    while not condition():
        await trio.sleep(1e-5)


async def take_a_checkpoint(job):
    """Wait until every founder has logged that a checkpoint is whole."""
    events = job.history.events
    await until(lambda: sum(each.kind == "checkpoint whole" for each in events) >= job.peers)


async def shrink_by_a_leave(job):
    await take_a_checkpoint(job)
    job.leave(job.everyone[0])
    await until(lambda: len(job.running()) == 1)


async def shrink_by_a_kill(job):
    await take_a_checkpoint(job)
    job.crash(job.everyone[0])
    await until(lambda: job.recoveries)


async def do_nothing(job):
    await trio.sleep(0.01)


def job_with(faults, peers, **settings):
    """A job and its `main`, which holds some state until `await faults(job)` has returned."""
    is_done = []

    async def script(job):
        await faults(job)
        is_done.append(True)

    async def is_over():
        await trio.sleep(1e-3)
        return bool(is_done)

    async def main():
        store = phoenix.Store("state")
        await phoenix.gather(lambda vps: store.update({v: np.ones(ITEMS) for v in VPS if v in vps}))
        while not await phoenix.once(is_over):
            pass
        return sum(await phoenix.gather(lambda vps: sum(a.sum() for _, a in store.items(vps))))

    job = with_faults(script, peers, checkpoint_every_s=0.01, bytes_per_s=1e8, **settings)
    return job, main


def grow_then_kill(prepare, peers, **settings):
    """After `prepare`, a peer joins on a new host, and every older peer is killed at once."""

    async def faults(job):
        await prepare(job)
        older = job.running()
        joiner = job.join(on_a_new_host=True).number
        await until(lambda: joiner in job.history.members)
        for peer in older:
            job.crash(job.everyone[peer.number])

    return job_with(faults, peers, **settings)


def assert_is_caught(job, main, replicas):
    with pytest.raises(JobError, match="every copy"):
        job.run(main)
    with pytest.raises(BrokenPromise, match="replicas were due"):
        check(job.history.events, TrialFacts(0.02, replicas))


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
    assert "recovered on 1 peer, from checkpoint" in job.notices[-2]


@pytest.mark.parametrize("case", CASES)
def test_announcing_a_joiner_before_it_holds_the_checkpoint_is_caught(monkeypatch, case):
    monkeypatch.setattr(Checkpoints, "_must_hold_everything", lambda self, joiner, roster: False)
    prepare, peers, settings = CASES[case]
    assert_is_caught(*grow_then_kill(prepare, peers, **settings), replicas=3)


def test_a_job_that_started_on_one_peer_with_a_folder_goes_on_from_memory(tmp_path):
    job, main = grow_then_kill(take_a_checkpoint, 1, checkpoint_dir=tmp_path)
    assert job.run(main) == ITEMS * len(VPS)
    assert "recovered on 1 peer, from checkpoint" in job.notices[-2]


def test_a_lone_peer_has_no_checkpoint_so_its_joiner_starts_from_the_beginning():
    job, main = grow_then_kill(do_nothing, 1)
    assert job.run(main) == ITEMS * len(VPS)
    assert job.notices[-1].endswith("from the beginning")


@pytest.fixture
def large_parts(monkeypatch):
    monkeypatch.setattr(replicas, "SMALL_PART_BYTES", 0)


async def lose_a_host(job):
    await take_a_checkpoint(job)
    job.crash(job.everyone[2], silently=True)


def test_a_host_with_two_peers_may_vanish(large_parts):
    job, main = job_with(lose_a_host, 4, peers_per_host=2)
    assert job.run(main) == ITEMS * len(VPS)
    assert "recovered on 2 peers, from checkpoint" in job.notices[-2]


def test_replicas_that_ignore_hosts_are_caught(monkeypatch, large_parts):
    replicate = replicas.ReplicaPlacement.replicate

    def on_any_host(placement, candidates, before):
        return replicate(placement, [replace(each, host="") for each in candidates], before)

    monkeypatch.setattr(replicas.ReplicaPlacement, "replicate", on_any_host)
    assert_is_caught(*job_with(lose_a_host, 4, peers_per_host=2), replicas=2)


async def kill_the_leader_as_a_leaver_is_dismissed(job):
    """The leave begins while the second checkpoint is being replicated."""
    await until(lambda: (2, 0) in job.everyone[0].membership.replicas.copies)
    job.leave(job.everyone[2])
    await until(lambda: job.everyone[2].membership.is_dismissed)
    job.crash(job.everyone[0])


@pytest.mark.parametrize("seed", range(4, 8))
def test_the_leader_may_die_as_it_commits_a_checkpoint_and_dismisses_a_leaver(large_parts, seed):
    job, main = job_with(kill_the_leader_as_a_leaver_is_dismissed, 3, seed=seed)
    assert job.run(main) == ITEMS * len(VPS)


@pytest.mark.slow
def test_dismissing_a_leaver_before_the_commit_is_known_is_caught(monkeypatch, large_parts):
    needs_leavers = Checkpoints.needs_leavers

    def without_acks(checkpoints, roster):
        return needs_leavers(replace(checkpoints, unaware_of_commit=set()), roster)

    monkeypatch.setattr(Checkpoints, "needs_leavers", without_acks)
    # In about one seed of four, the crash loses the leader's last frames to the survivor.
    for seed in range(40):
        job, main = job_with(kill_the_leader_as_a_leaver_is_dismissed, 3, seed=seed)
        with suppress(JobError):
            job.run(main)
        if not job.results():
            break
    with pytest.raises(BrokenPromise, match="replicas were due"):
        check(job.history.events, TrialFacts(0.02, replicas=2))
