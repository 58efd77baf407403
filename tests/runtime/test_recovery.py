"""Checkpoints and recovery, on the simulated network."""

import threading
from collections import Counter

import pytest
import trio

import phoenix
from phoenix import P_get_assigned_vps, P_recv, P_send, P_set_assigned_vps, VpSet
from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages, election
from phoenix._protocol import messages as m
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._runtime.current import PEER
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._storage import state_blocks
from phoenix._storage.result_log import ResultLog
from phoenix._transport.frame import ELECTION, PROTOCOL
from phoenix.errors import DeadlockError, JobError, MismatchError
from phoenix.testing._simulation import Simulation
from tests.support.relay import HOPS, RIGHT, VPS, relay
from tests.support.simulated import eventually, me, with_faults


def kept(job, number=1):
    manifests = [life.membership.replicas.manifest for life in job.lives if life.ending is None]
    return all(manifest and manifest.number >= number for manifest in manifests)


def after_a_checkpoint(action, peers=3, **settings):
    async def script(job):
        await eventually(lambda: kept(job, 2))
        if (rest := action(job)) is not None:
            await rest

    return with_faults(script, peers, **settings)


def kill(*victims):
    def action(job):
        for victim in victims:
            job.crash(job.everyone[victim])

    return action


def outcomes(job):
    return [life.ending.outcome for life in job.lives]


@pytest.mark.parametrize(("peers", "victim"), [(3, 0), (3, 2), (2, 0), (2, 1)])
def test_survivors_go_back_to_the_checkpoint_and_not_to_the_beginning(peers, victim):
    job, runs = after_a_checkpoint(kill(victim), peers), Counter()
    assert job.run(relay, runs) == RIGHT
    assert (job.recoveries, runs["deal"]) == (1, 1)
    assert f"recovered on {peers - 1} peer" in job.notices[0]


@pytest.mark.parametrize("after_s", [0, 1e-4, 1e-3])
def test_before_the_first_checkpoint_the_job_starts_again(after_s):
    async def script(job):
        await trio.sleep(after_s)
        job.crash(job.everyone[0])

    job = with_faults(script, checkpoint_every_s=30)
    assert job.run(relay) == RIGHT
    assert job.notices[0].endswith("from the beginning")


def kill_on(monkeypatch, job, kind, who, when=lambda message: True):
    """Crash the sender or the receiver of the first such message, as it arrives."""
    sort, struck = Dispatcher._sort, []

    def watch(dispatcher, sender, frame):
        sort(dispatcher, sender, frame)
        if frame.kind in (PROTOCOL, ELECTION) and not struck and sender >= 0:
            message = codec.decode(frame.body, frame.buffers)
            if isinstance(message, kind) and when(message):
                struck.append(kind)
                by_id = {peer.me: peer for peer in job.everyone}
                job.crash(by_id[sender] if who == "sender" else by_id[dispatcher._membership.me])

    monkeypatch.setattr(Dispatcher, "_sort", watch)
    return struck


@pytest.mark.parametrize("who", ["sender", "receiver"])
@pytest.mark.parametrize(
    "kind",
    [
        *(
            checkpoint_messages.Hold,
            checkpoint_messages.Save,
            checkpoint_messages.Saved,
            checkpoint_messages.Proceed,
            checkpoint_messages.ReplicaHeader,
            checkpoint_messages.Committed,
        ),
        *(
            m.MoveBegin,
            m.MoveCommitted,
            m.MemberJoined,
            m.JoinAccepted,
            checkpoint_messages.VoteGranted,
            m.NewLeader,
            m.LeadershipTransfer,
        ),
        *(m.LeaveGranted, m.LeaverFinished, m.JoinInvite, m.CatchUpResults),
    ],
)
def test_a_crash_in_a_checkpoint_a_join_or_a_leave_is_survived(monkeypatch, kind, who):
    async def churn(job):
        job.join()
        await eventually(lambda: job.everyone[3].membership.is_active or struck)
        await trio.sleep(1e-3)
        if not struck:
            job.leave(job.everyone[0])

    job = after_a_checkpoint(churn)
    struck = kill_on(
        monkeypatch, job, kind, who, lambda _: job.lives[1].membership.replicas.manifest
    )
    assert job.run(relay) == RIGHT
    assert struck
    assert "expelled" not in outcomes(job)


@pytest.mark.parametrize("who", ["sender", "receiver"])
@pytest.mark.parametrize(
    "kind", [election.StartViewChange, election.ViewChangeVote, RecoveryPlan, m.JobStarted]
)
def test_a_crash_in_a_recovery_is_survived(monkeypatch, kind, who):
    job, runs = after_a_checkpoint(kill(0), peers=4), Counter()
    struck = kill_on(monkeypatch, job, kind, who, lambda _: job.lives[0].ending)
    assert job.run(relay, runs) == RIGHT
    assert (len(struck), runs["deal"]) == (1, 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_leads_crash_as_it_announces_the_end_does_not_rerun_the_job(monkeypatch, seed):
    job = with_faults(lambda job: trio.sleep(0), peers=4, seed=seed)
    kill_on(
        monkeypatch, job, m.CallClosed, "sender", lambda it: it.outcome.signature.name == m.RETURN
    )
    assert job.run(relay) == RIGHT
    assert (job.recoveries, outcomes(job)[1:]) == (0, ["finished"] * 3)


def test_of_two_equal_sides_only_that_of_the_longest_serving_goes_on():
    job = after_a_checkpoint(lambda job: job.partition(job.everyone[1:3]), peers=4)
    assert job.run(relay) == RIGHT
    assert outcomes(job) == ["finished", "expelled", "expelled", "finished"]
    assert "no majority (2 of 4 members)" in job.lives[1].ending.cause


def test_a_peer_that_was_declared_dead_stops_when_it_is_heard_from_again():
    def evict(job):
        peer = job.everyone[0]
        with peer.lock:
            peer.dispatcher.apply(peer.membership.suspect(2, "it was evicted"))

    job = after_a_checkpoint(evict)
    assert job.run(relay) == RIGHT
    assert outcomes(job) == ["finished", "finished", "expelled"]


def test_joiners_do_not_make_a_majority_for_an_isolated_lead():
    async def isolate(job):
        job.partition([job.everyone[0], job.join(), job.join(), job.join()])

    job = after_a_checkpoint(isolate)
    assert job.run(relay) == RIGHT
    assert [peer for peer, outcome in enumerate(outcomes(job)) if outcome == "finished"] == [1, 2]


def test_when_every_copy_is_gone_the_job_says_what_was_lost():
    job = after_a_checkpoint(kill(0, 1, 2, 3), peers=5)
    with pytest.raises(JobError, match=r"every copy of what peers? [\d, ]+ saved in checkpoint"):
        job.run(relay)


def test_when_every_copy_is_gone_the_disk_serves(tmp_path):
    async def script(job):
        await eventually(lambda: len(set(job.lives[4].membership.replicas.on_disk)) == 2)
        kill(0, 1, 2, 3)(job)

    job, runs = with_faults(script, peers=5, checkpoint_dir=tmp_path), Counter()
    assert (job.run(relay, runs), runs["deal"]) == (RIGHT, 1)
    assert f"from {tmp_path}" in job.notices[-2]


def test_an_earlier_runs_checkpoint_is_no_fall_back(tmp_path):
    Simulation(2, checkpoint_dir=tmp_path).run(relay)

    async def script(job):
        await trio.sleep(1e-3)
        job.crash(job.everyone[0])

    job = with_faults(script, checkpoint_dir=tmp_path, checkpoint_every_s=30)
    assert job.run(relay) == RIGHT
    assert "earlier run" in job.notices[0]
    assert job.notices[1].endswith("from the beginning")


def test_leavers_hand_on_their_replicas():
    async def replace_all(job):
        for life in job.lives:
            life.peer.checkpointer._schedule.due_at = 30
        job.join(), job.join()
        await eventually(lambda: all(peer.membership.is_active for peer in job.everyone))
        job.leave(job.everyone[0]), job.leave(job.everyone[1])
        await eventually(lambda: len(job.running()) == 2)
        job.crash(job.everyone[2])

    async def main(runs):
        counts = await relay(runs)
        await phoenix.once(eventually, lambda: job.recoveries)
        return counts

    job, runs = after_a_checkpoint(replace_all, peers=2), Counter()
    assert (job.run(main, runs), runs["deal"]) == (RIGHT, 1)


def test_an_exception_in_the_program_still_ends_the_job():
    async def main():
        await relay()
        if me() == 1:
            raise ValueError("mine")
        await relay()

    job = with_faults(lambda job: trio.sleep(0))
    with pytest.raises(ValueError, match="mine"):
        job.run(main)
    assert (job.recoveries, set(outcomes(job))) == (0, {"failed"})


def test_claims_survive_and_what_was_dropped_stays_unowned():
    async def main():
        await P_set_assigned_vps(VpSet.of(VPS[me() :: 3]))
        await phoenix.gather(len_of)
        counts = await relay()
        return counts, sum(await phoenix.gather(lambda vps: (vps & P_get_assigned_vps()).size))

    def len_of(vps):
        return vps.size

    assert after_a_checkpoint(kill(1)).run(main) == (RIGHT, len(VPS))


def test_a_pinned_sender_is_awaited_and_does_not_send_twice():
    async def send(task_status):
        with phoenix.pinned():
            task_status.started()
            await trio.sleep(0.1)
            await P_send(VPS[0], HOPS)

    async def main():
        seen = phoenix.Store("seen")
        async with trio.open_nursery() as nursery:
            await nursery.start(send)
            async for vp, left in phoenix.messages():
                seen[vp] = seen.get(vp, 0) + 1
                await trio.sleep(0.02)
                if left:
                    await P_send(VPS[left % len(VPS)], left - 1)
        return sum(await phoenix.gather(lambda vps: sum(n for _, n in seen.items(vps))))

    job = after_a_checkpoint(kill(0))
    assert (job.run(main), job.recoveries) == (3 * (HOPS + 1), 1)


def test_a_program_that_cannot_be_replayed_starts_again_and_says_why():
    async def main():
        await P_send(P_get_assigned_vps().intervals()[0][0] if P_get_assigned_vps() else 0, None)
        await P_recv()
        return await relay()

    job = after_a_checkpoint(kill(0))
    assert job.run(main) == RIGHT
    assert any("cannot be replayed" in notice for notice in job.notices)


def test_a_replay_that_takes_another_way_is_an_error():
    async def main():
        await phoenix.once(abs, PEER.get().membership.recoveries)
        await relay()

    with pytest.raises(MismatchError, match=r"call 1 is now once\(abs, 1\), and was once\(abs, 0"):
        after_a_checkpoint(kill(0)).run(main)


def test_what_cannot_be_saved_is_named_and_the_job_goes_on():
    async def main():
        if 0 in P_get_assigned_vps():
            phoenix.Store("odd")[0] = threading.Lock()
        return await relay()

    job = with_faults(lambda job: trio.sleep(0))
    assert job.run(main) == RIGHT
    [warning] = job.notices
    assert "store 'odd' at vp 0 must be saved" in warning


def test_waiting_messages_that_do_not_fit_in_memory_cost_only_the_checkpoint(monkeypatch):
    def refuse(frame):
        raise MemoryError

    async def main():
        for number in range(5 * (0 in P_get_assigned_vps())):
            await P_send(0, number)
        for _ in range(20):
            await phoenix.once(trio.sleep, 0.5)
        got = [number async for _, number in phoenix.messages()]
        return max(await phoenix.gather(lambda vps: got))

    monkeypatch.setattr(state_blocks, "_plain_message", refuse)
    job = with_faults(lambda job: trio.sleep(0))
    assert job.run(main) == [0, 1, 2, 3, 4]
    assert any("no memory for a copy of the waiting messages" in each for each in job.notices)


def test_holds_do_not_hide_a_deadlock():
    async def wait_for_ever(vps):
        await P_recv()

    async def main():
        await phoenix.gather(wait_for_ever)

    with pytest.raises(DeadlockError):
        with_faults(lambda job: trio.sleep(0)).run(main)


def test_a_joiner_adopts_the_jobs_settings():
    async def replace(job):
        job.join()
        replicas = job.lives[2].membership.replicas

        def has_all_of_its_own_checkpoint():
            return replicas.manifest and 2 in replicas.manifest.parts

        await eventually(has_all_of_its_own_checkpoint)
        kill(0, 1)(job)

    job = after_a_checkpoint(replace, peers=2)
    assert job.run(relay) == RIGHT
    assert outcomes(job) == ["crashed", "crashed", "finished"]


@pytest.mark.parametrize("length", range(5))
def test_the_record_can_be_cut_back_in_memory_and_on_disk(length):
    result_log = ResultLog(memory_bytes=1200)
    entries = [m.Outcome(m.Signature("f", b"", ""), [bytes([index])]) for index in range(8)]
    for outcome in entries[:4]:
        result_log.append(outcome)
    result_log.truncate(length)
    for outcome in entries[4:]:
        result_log.append(outcome)
    assert [outcome for _, outcome in result_log.batch(0, (0, 0))[0]] == entries[:length] + entries[
        4:
    ]
    result_log.close()
