"""`phoenix.steps` on the simulated network: who jumps, to where, and what is dropped."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import trio

import phoenix
import phoenix.testing
from phoenix._runtime.current import PEER
from phoenix.errors import JobError, MismatchError, NotSendableError, UsageError
from phoenix.linalg import Matrix, lu_factor, lu_solve
from phoenix.testing._simulation import Simulation, _SimulatedMachine
from phoenix.testing._trials.programs import iterations, mix, powers
from tests.support.simulated import eventually, me, with_faults

ran = Counter()  # iterations, by (peer, generation)


@pytest.fixture(autouse=True)
def no_iteration_has_run():
    ran.clear()


@dataclass
class Walk:
    position: np.ndarray = field(default_factory=lambda: np.zeros(2))
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))
    total: int = 0


def note_iteration():
    """The counter is looked up by a string, so that `steps` does not take it for the program's."""
    globals()["ran"][me(), PEER.get().membership.generation] += 1


async def walk(count, nap_s=0.001):
    state = Walk()
    position = state.position
    async for i in phoenix.steps(range(count), state):
        note_iteration()
        position += state.rng.random(2)
        state.total = mix(state.total, await phoenix.once(abs, -i))
        await trio.sleep(nap_s)
    return i, state.total, position.tolist()


def at_iteration(job, count):
    return eventually(lambda: job.running()[0].calls.finished >= count)


@pytest.mark.parametrize("nap_s", [0, 0.001, 5])
def test_a_joiner_jumps_and_catches_up_however_long_the_code_between_calls(nap_s):
    async def script(job):
        while job.everyone[0].calls.finished < 30:
            await trio.sleep(nap_s / 3 + 1e-4)
        joined_at.append(job.everyone[0].calls.finished)
        joiner = job.join()
        while not joiner.membership.is_active:
            await trio.sleep(nap_s / 3 + 1e-4)
        joined_at.append(joiner.calls.finished)

    joined_at, count = [], 40 if nap_s > 1 else 150
    job = with_faults(script, 2, recover=False, erratic=False)
    job._limit_s = 1000
    job.run(walk, count, nap_s)
    assert ran[2, 0] <= count - 30 + 1
    assert joined_at[1] - joined_at[0] <= (3 if nap_s > 1 else 12)
    assert job.results() == [Simulation(1).run(walk, count, 0)] * 3


def test_a_recovery_jumps_to_its_checkpoint_although_the_job_had_gone_further():
    async def script(job):
        await at_iteration(job, 90)
        job.crash(job.everyone[0])

    job = with_faults(script, checkpoint_every_s=0.02, erratic=False)
    job.run(walk, 100)
    assert 10 < ran[1, 1] < 30
    assert job.results() == [Simulation(1).run(walk, 100)] * 2


def test_a_joiner_alone_can_go_back_to_a_checkpoint_from_before_its_time():
    async def script(job):
        await at_iteration(job, 70)
        joiner = job.join(on_a_new_host=True)
        await eventually(lambda: joiner.membership.has_vote)
        for founder in job.everyone[:2]:
            job.crash(founder)

    job = with_faults(script, 2, checkpoint_every_s=0.06, peers_per_host=2, erratic=False)
    assert job.run(walk, 100) == Simulation(1).run(walk, 100)
    assert job.notices[0].endswith("from checkpoint 1")


def test_a_joiner_starts_again_if_the_leader_that_kept_its_iteration_leaves():
    async def main():
        state = {"total": 0}
        async for i in phoenix.steps(range(12), state):
            state["total"] += await phoenix.once(abs, i)
            await trio.sleep(0.5 if me() == 2 else 0.1)
            state["total"] += await phoenix.once(abs, 1)
        return state["total"]

    async def script(job):
        await trio.sleep(0.25)
        job.join()
        await trio.sleep(0.01)
        job.leave(job.everyone[0])

    job = with_faults(script, 2, recover=False, erratic=False)
    job.run(main)
    assert (job.results(), job.everyone[2].me) == ([78, 78], 3)


def test_the_size_of_the_log_and_of_a_checkpoint_does_not_grow_and_a_resume_jumps(tmp_path):
    def sizes(count):
        folder = tmp_path / str(count)
        job = Simulation(2, recover=True, checkpoint_dir=folder, checkpoint_every_s=0.01)
        job.run(walk, count)
        log = job.everyone[1].calls.result_log
        files = max(folder.glob("checkpoint-*[0-9]")).iterdir()
        return sum(call in log for call in range(count)), sum(f.stat().st_size for f in files)

    (_, young_bytes), (kept, old_bytes) = sizes(20), sizes(200)
    assert kept <= 2
    assert old_bytes < 1.1 * young_bytes
    ran.clear()
    resumed = Simulation(3, checkpoint_dir=tmp_path / "200", resume=True)
    assert resumed.run(walk, 200) == Simulation(1).run(walk, 200)
    assert ran[2, 1] < 15


def test_snapshots_that_are_rare_only_mean_more_to_replay(monkeypatch):
    clock = itertools.count()
    for name in "perf_counter", "thread_time":
        monkeypatch.setattr(f"phoenix._api.steps.loop.{name}", lambda: next(clock))
    monkeypatch.setattr(_SimulatedMachine, "snapshot_share", 1 / 17)
    expected = Simulation(1).run(walk, 40)
    for seed in range(3):
        assert phoenix.testing.run(walk, 40, churn=True, crashes=True, seed=seed) == expected


async def early_exits():
    """Every iteration ends by leaving `messages()`, whose other messages must stay dropped."""
    state = {"rounds": 0}

    async def send_two():
        for _ in range(2):
            await phoenix.P_send(5, state["rounds"])

    async for _ in phoenix.steps(itertools.count(), state):
        if state["rounds"] == 12:
            break
        await phoenix.once(send_two)
        async for _, number in phoenix.messages():
            assert number == state["rounds"]
            break
        state["rounds"] += 1
    return state["rounds"], sum(call in PEER.get().calls.result_log for call in range(24)) < 20


async def refinement():
    """Only the first solve with these factors looks at their condition, by calls of its own."""
    a = await Matrix.from_function((8, 8), lambda i, j: 1 / (i + j + 1.0), block=4)
    factors, state = await lu_factor(a), {"x": np.ones(8)}
    async for _ in phoenix.steps(range(5), state):
        x = await lu_solve(factors, state["x"])
        state["x"] = x / np.abs(x).max()
    return state["x"].round(3).tolist()


@pytest.mark.parametrize("main", [iterations, powers, early_exits, refinement])
@pytest.mark.parametrize("seed", range(2))
def test_churn_and_crashes_change_nothing(main, seed):
    result = phoenix.testing.run(main, churn=True, crashes=True, seed=seed)
    assert result == phoenix.testing.run(main, peers=1)


def test_a_matrix_that_the_state_has_let_go_is_freed():
    async def main():
        state = {"a": await Matrix.random((4, 4))}
        async for i in phoenix.steps(range(4), state):
            state["a"] = await Matrix.random((4, 4), seed=i)
        return len(PEER.get().stores.shards)

    assert phoenix.testing.run(main, peers=1) == 2  # the last, and the one that it replaced


def test_without_steps_a_joiner_and_a_recovery_name_it():
    async def main():
        for i in range(200):
            await phoenix.once(abs, i)
            await trio.sleep(0.1)

    async def script(job):
        await trio.sleep(8)
        job.join()
        await trio.sleep(7)
        job.crash(job.everyone[2])
        job.crash(job.everyone[1])

    job = with_faults(script, 2, checkpoint_every_s=1, erratic=False)
    job.run(main)
    behind, _, resumed = job.notices
    assert "calls behind the job" in behind and "phoenix.steps" in behind
    assert resumed.startswith("work goes on, 14.") and "phoenix.steps" in resumed


# Mistakes.


def test_a_state_that_differs_between_peers_is_caught():
    async def main():
        state = {"same": 0, "own": 0}
        async for i in phoenix.steps(range(9), state):
            state["same"] += await phoenix.once(abs, i)
            state["own"] += me() * (i == 5)

    with pytest.raises(MismatchError, match=r"at iteration 6, in state\['own'\];"):
        phoenix.testing.run(main)


def test_in_a_real_job_mistakes_are_warnings(monkeypatch):
    async def main():
        state, total, history = {"own": 0}, 0, []
        async for i in phoenix.steps(range(9), state):
            total += await phoenix.once(abs, i + 1)
            history.append(total)
            state["own"] += me()

    monkeypatch.setattr(_SimulatedMachine, "is_strict", False)
    job = Simulation(2)
    job.run(main)
    carried, differs = job.notices
    assert "carries history, total from" in carried
    assert "differs between" in differs


@pytest.mark.parametrize("first", [0, 5])
def test_a_real_job_takes_no_snapshot_that_would_lose_a_carried_local(monkeypatch, first):
    async def main():
        total = 0
        async for i in phoenix.steps(range(16)):
            value = await phoenix.once(abs, i)
            if i >= first:
                total += value
            await phoenix.once(trio.sleep, 0.002)
        return total

    async def script(job):
        await at_iteration(job, 14)
        job.join()

    monkeypatch.setattr(_SimulatedMachine, "is_strict", False)
    job = with_faults(script, 1, recover=False, erratic=False)
    job.run(main)
    assert job.results() == [sum(range(first, 16))] * 2


def test_an_iterable_that_depends_on_the_loop_turns_a_joiner_away():
    async def main():
        state = {"n": 0}
        async for _ in phoenix.steps(iter(lambda: state["n"], 50), state):
            state["n"] += await phoenix.once(abs, 1)
            await trio.sleep(0.001)

    async def script(job):
        await at_iteration(job, 10)
        job.join()

    job = with_faults(script, 2, recover=False, erratic=False)
    job.run(main)
    [refusal] = job.refusals
    assert "has another item for iteration" in refusal


def test_a_resume_without_the_loop_is_refused(tmp_path):
    async def plain():
        await phoenix.once(abs, 0)

    Simulation(1, checkpoint_dir=tmp_path).run(walk, 20)
    with pytest.raises(JobError, match="where a steps loop began"):
        Simulation(1, checkpoint_dir=tmp_path, resume=True).run(plain)


async def loop_over(*arguments):
    async for _ in phoenix.steps(*arguments):
        await phoenix.once(abs, 0)


async def plain_for():
    for _ in phoenix.steps(range(2), {}):
        pass


async def inside_a_call():
    await phoenix.once(loop_over, range(2), {})


async def side_by_side():
    first, second = (aiter(phoenix.steps(range(3), {})) for _ in range(2))
    for loop in second, first, second:
        await anext(loop)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([loop_over, 10, {}], TypeError, r"write range\(10\)"),
        ([loop_over, range(2), 0.5], TypeError, "must be a dict or an object"),
        ([loop_over, range(2), {"g": (n for n in "")}], NotSendableError, r"line \d+.*\['g'\]"),
        ([plain_for], TypeError, "async for"),
        ([inside_a_call], UsageError, "runs inside or alongside once"),
        ([side_by_side], UsageError, "nested or come one after another"),
    ],
)
def test_misuse_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        phoenix.testing.run(*arguments, peers=1)
