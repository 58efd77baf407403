"""The seeded trials with faults pass on the real runtime, and fail when recovery is broken."""

from collections import Counter

import pytest
import trio

import phoenix
from phoenix import _codec as codec
from phoenix._protocol.election import Election
from phoenix._protocol.leader import replicas
from phoenix._protocol.leader.checkpoints import Checkpoints
from phoenix._ranks.rank_task import RankTask
from phoenix._runtime.current import PEER
from phoenix.linalg._dataflow import Dataflow
from phoenix.testing._cluster import GuaranteeViolation
from phoenix.testing._simulation import Simulation
from phoenix.testing._trials import programs
from phoenix.testing._trials.fault_trial import FaultTrial
from tests.support.simulated import with_faults


def run_trials(seeds):
    done = [FaultTrial(seed) for seed in seeds]
    for trial in done:
        trial.run()
    return done


def test_seeds():
    assert sum(trial.simulation.recoveries for trial in run_trials(range(12))) >= 5


def test_a_founder_leaves_before_all_founders_are_ready():
    for trial in run_trials([20532, 20551]):
        kinds = [event.kind for event in trial.simulation.history.events]
        assert kinds.index("leave") < kinds.index("joined")


def test_a_joiner_keeps_a_replica_that_overtakes_the_news_of_the_checkpoint_before():
    [trial] = run_trials([2891])
    assert trial.outcome == "the right answer"


def test_a_joiner_that_misses_its_refusal_in_a_partition_is_refused_again():
    [trial] = run_trials([9562])
    [cause] = trial.simulation.refusals
    assert "cannot dial this peer back" in cause


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4299, 5099])
def test_a_narrow_majority_outlasts_a_split_that_begins_during_an_election(seed):
    [trial] = run_trials([seed])
    assert trial.outcome != "no majority"


@pytest.mark.slow
@pytest.mark.timeout(300)  # 200 seeds take about a minute on an idle core
def test_more_seeds():
    done = run_trials(range(20, 220))
    assert Counter(trial.outcome for trial in done)["the right answer"] > 140
    kinds = {event.kind for trial in done for event in trial.simulation.history.events}
    assert kinds >= {"kill", "vanish", "partition", "heal", "reset"}


def test_a_seed_fixes_the_whole_run():
    def story(seed):
        [trial] = run_trials([seed])
        return trial.simulation.seconds, trial.simulation.traffic, trial.simulation.history.events

    assert story(5) == story(5) != story(6)


@pytest.mark.parametrize("churn", [False, True])
def test_a_users_program_survives_all_its_crashes(churn):
    generations = set()

    async def main():
        generations.add(PEER.get().membership.recoveries)
        return await programs.relay()

    expected = phoenix.testing.run(main, peers=1)
    for seed in range(3):
        assert phoenix.testing.run(main, peers=3, churn=churn, crashes=True, seed=seed) == expected
    assert len(generations) > 1


def split_in_two(other, heals_after_s, seed):
    async def script(job):
        await trio.sleep(0.003 + seed * 0.0007)
        job.partition([job.everyone[0], job.everyone[other]])
        await trio.sleep(heals_after_s)
        job.heal()

    async def main():
        return [await programs.relay() for _ in range(2)]

    job = with_faults(script, peers=4, seed=seed)
    assert job.run(main) == Simulation(1).run(main)
    return [life.ending.outcome for life in job.lives]


@pytest.mark.parametrize("other", [1, 2, 3])
@pytest.mark.parametrize("heals_after_s", [0.1, 1e3])
def test_of_an_even_split_only_the_side_of_the_longest_serving_goes_on(other, heals_after_s):
    expected = ["finished" if peer in (0, other) else "expelled" for peer in range(4)]
    assert split_in_two(other, heals_after_s, seed=other) == expected


def test_a_brief_partition_harms_nobody():
    assert split_in_two(1, 0.005, seed=0) == ["finished"] * 4


def test_both_sides_going_on_is_caught(monkeypatch):
    monkeypatch.setattr(Election, "has_majority", True)
    with pytest.raises(GuaranteeViolation, match="majority: peer"):
        split_in_two(1, 1e3, seed=0)


def is_caught(words, program=None):
    for trial in map(FaultTrial, range(1000)):
        try:
            if program is None or trial.names == [program]:
                trial.run()
        except (GuaranteeViolation, phoenix.PhoenixError) as error:
            assert f"--faults --first {trial.seed} " in error.__notes__[-1]
            if words in str(error):
                return True
    return False


def test_stopping_in_spite_of_a_majority_is_caught(monkeypatch):
    monkeypatch.setattr(Election, "has_majority", False)
    assert is_caught("should have survived")


@pytest.mark.slow
def test_missing_replicas_are_caught(monkeypatch):
    replicate = replicas.ReplicaPlacement.replicate
    monkeypatch.setattr(replicas.ReplicaPlacement, "replicate", lambda it, *_: replicate(it, []))
    assert is_caught("should have survived: ")


@pytest.mark.slow
def test_a_joiner_that_is_announced_without_its_replicas_is_caught(monkeypatch):
    monkeypatch.setattr(Checkpoints, "_must_hold_everything", lambda self, joiner, roster: False)
    assert is_caught("replicas were due")


@pytest.mark.slow
def test_a_leaver_that_never_leaves_is_caught(monkeypatch):
    monkeypatch.setattr(Checkpoints, "needs_leavers", lambda self, roster: True)
    assert is_caught("have not left")


@pytest.mark.slow
def test_checkpoints_that_stop_are_caught(monkeypatch):
    monkeypatch.setattr(replicas.ReplicaPlacement, "copied", lambda self, part, peer: None)
    assert is_caught("no checkpoint has been taken")


@pytest.mark.slow
def test_state_that_a_checkpoint_leaves_out_is_caught(monkeypatch):
    snapshot = RankTask.snapshot

    def stale(resident):
        endpoint, method, steps, packed, *rest = snapshot(resident)
        return endpoint, method, steps, packed | {"value": (codec.encode(0)[0], [])}, *rest

    monkeypatch.setattr(RankTask, "snapshot", stale)
    assert is_caught("a wrong answer", "lockstep")


@pytest.mark.slow
def test_a_lost_task_is_caught(monkeypatch):
    monkeypatch.setattr(Dataflow, "snapshot", lambda self: [])
    monkeypatch.setattr("phoenix.testing._trials.fault_trial._LIMIT_S", 0.2)
    assert is_caught("no silent hang", "lu_by_columns")
