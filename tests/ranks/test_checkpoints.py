"""Ranks go on from a checkpoint, whatever the shape of their talk."""

import itertools
from collections import Counter

import numpy as np
import pytest
import trio

import phoenix
from phoenix import ANY, Rank, _limits
from phoenix._ranks.replay_journal import Journal
from phoenix.testing._trials import programs
from phoenix.testing._trials.programs import NAP_S, mix
from tests.support.ranks import run_on, run_ranks
from tests.support.simulated import killing_when, with_faults

STEPS = 40


@pytest.fixture(autouse=True)
def longer(monkeypatch):
    monkeypatch.setattr(programs, "_STEPS", STEPS)


@pytest.fixture
def replays(monkeypatch):
    """The ranks that were restored in mid-step, having sent something."""
    seen, replay = [], Journal.replay

    def spy(journal, saved):
        received = replay(journal, saved)
        seen.extend([journal] if journal.sent else [])
        return received

    monkeypatch.setattr(Journal, "replay", spy)
    return seen


def counted(program):
    counts = Counter()

    class Counted(program):
        async def setup(self):
            counts["setup", self.comm.rank] += 1
            await super().setup()

        async def step(self):
            counts[self.comm.rank] += 1
            return await super().step()

    return Counted, counts


def survive(program, size=4, watched=0, at_step=30, **settings):
    """Kill a peer late in the run. The results must be right, and `watched` must not start over."""
    expected = run_ranks(program, size=size, peers=1)
    kind, counts = counted(program)
    job = killing_when(lambda: counts[watched] >= at_step, **settings)
    assert run_on(job, kind, size=size) == expected
    assert job.recoveries == 1
    assert counts["setup", watched] == 1
    return job


class Halo(programs._Stepper):
    """Nothing keeps far ranks in step."""

    async def exchange(self):
        rank, size = self.comm.rank, self.comm.size
        up, down = rank - 1 if rank else None, rank + 1 if rank + 1 < size else None
        above = await self.comm.sendrecv(self.value, down, up)
        below = await self.comm.sendrecv(self.value, up, down)
        self.value = mix(self.value, above or 0, below or 0)


class Farmer(Rank):
    async def setup(self):
        self.steps = 0

    async def step(self):
        self.steps += 1
        if self.comm.rank == 0:
            number, asker, _ = await self.comm.recv(status=True)
            await self.comm.send(number + 1, asker)
            return self.steps < STEPS * (self.comm.size - 1)
        await trio.sleep(NAP_S)
        assert await self.comm.sendrecv(self.steps, 0, 0) == self.steps + 1
        return self.steps < STEPS


class Poller(programs._Stepper):
    async def exchange(self):
        await self.comm.send(self.value, (self.comm.rank + 1) % self.comm.size)
        while await self.comm.probe(wait=False) is None:
            await trio.sleep(10 * NAP_S)
        self.value = mix(self.value, await self.comm.recv())


class Ring(programs._Stepper):
    """Nothing says whom a rank waits for."""

    async def exchange(self):
        passed = await self.comm.sendrecv(self.value, (self.comm.rank + 1) % self.comm.size, ANY)
        self.value = mix(self.value, passed)


class Prober(programs._Stepper):
    """Keeps a probe and a receive open on a sub-communicator, in a container."""

    async def prepare(self):
        self.half = await self.comm.split(self.comm.rank % 2)
        self.post()

    def post(self):
        self.open = [self.half.start(self.half.probe), self.half.start(self.half.recv, tag=7)]

    async def exchange(self):
        await self.half.send(self.value, 1 - self.half.rank, 7)
        self.value = mix(self.value, *await self.open[0].wait(), await self.open[1].wait())
        if self.steps < STEPS - 1:
            self.post()


@pytest.mark.parametrize(
    "program", [programs.Lockstep, programs.Overlap, Halo, Ring, Farmer, Prober]
)
@pytest.mark.parametrize("seed", range(2))
def test_ordinary_programs_are_saved_between_steps(program, seed, replays):
    survive(program, watched=1, seed=seed, victim=seed)
    assert not replays


def test_ranks_that_poll_are_saved_between_steps(replays):
    survive(Poller)
    assert not replays


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_are_never_all_between_steps_are_replayed(seed, replays):
    survive(programs.Leapfrog, seed=seed, victim=seed)
    assert replays


class Relay(Rank):
    """Rank 0 is always in mid-step when the others are not, and takes what comes first."""

    async def setup(self):
        self.steps, self.heard = 0, []
        if self.comm.rank:
            await self.comm.recv(0, 0)

    async def step(self):
        self.steps += 1
        if self.comm.rank == 0:
            for rank in (1, 2):
                await self.comm.send(None, rank)
            for _ in (1, 2):
                self.heard.append(await self.comm.recv())
                for rank in (1, 2):
                    await self.comm.send(self.heard[-1], rank, 1)
        else:
            await trio.sleep(NAP_S)
            await self.comm.send(self.comm.rank, 0)
            self.heard += [await self.comm.recv(0, 1) for _ in (1, 2)]
            if self.steps < STEPS:
                await self.comm.recv(0, 0)
        return self.steps < STEPS

    async def finish(self):
        return self.heard


@pytest.mark.parametrize("seed", range(4))
def test_wildcards_match_in_a_replay_as_they_did(seed, replays):
    kind, counts = counted(Relay)
    heard = run_on(killing_when(lambda: counts[0] >= 30, seed=seed), kind, size=3)
    assert heard[0] == heard[1] == heard[2] and len(heard[0]) == 2 * STEPS
    assert replays and {tuple(heard[0][at : at + 2]) for at in range(0, STEPS, 2)} > {(1, 2)}


def test_a_replay_that_sends_something_else_is_an_error():
    clock = itertools.count()

    class Fickle(programs.Leapfrog):
        async def exchange(self):
            self.value = next(clock)
            await super().exchange()

    kind, counts = counted(Fickle)
    with pytest.raises(phoenix.UsageError, match=r"ran a step again .* sent something else"):
        run_on(killing_when(lambda: counts[0] >= 30), kind, size=2)


def test_a_replay_that_leaves_a_message_out_is_an_error():
    done = set()

    class Forgetful(programs.Leapfrog):
        async def exchange(self):
            if (self.comm.rank, self.steps) not in done:
                done.add((self.comm.rank, self.steps))
                await self.other.send(None, self.comm.rank)
            await super().exchange()

        async def prepare(self):
            self.other = await self.comm.split(0)
            await super().prepare()

    with pytest.raises(phoenix.UsageError, match="left out a message"):
        run_on(killing_when(lambda: (0, 30) in done), Forgetful, size=2)


@pytest.mark.parametrize("effect", ["store", "send"])
def test_a_step_with_effects_outside_its_rank_is_never_replayed(effect, replays):
    current_call = phoenix.Store("tally")

    class Meddler(programs.Leapfrog):
        async def exchange(self):
            if effect == "store":
                vp = phoenix.P_get_assigned_vps().intervals()[0][0]
                current_call[vp] = current_call.get(vp, 0) + 1
            else:
                await phoenix.P_send(0, None)
            await super().exchange()

    kind, counts = counted(Meddler)

    async def main():
        await phoenix.run_ranks(kind, size=2)
        async for vp, _ in phoenix.messages():
            current_call[vp] = current_call.get(vp, 0) + 1
        return sum(await phoenix.gather(lambda vps: sum(n for _, n in current_call.items(vps))))

    job = killing_when(lambda: counts[0] >= 30, victim=1)
    assert job.run(main) == 2 * STEPS
    assert job.recoveries == 1 and not replays
    assert any("cannot be saved in mid-step" in line for line in job.notices + job.logs)


class Uneven(programs._Stepper):
    """Rank 0 has long finished, and rank 1 waits in `finish`."""

    async def step(self):
        return await super().step() and self.comm.rank > 1

    async def prepare(self):
        self.rest = await self.comm.split(self.comm.rank > 0)

    async def finish(self):
        return await self.rest.allgather(self.steps)


def test_ranks_that_finish_early_do_not_stop_checkpoints():
    survive(Uneven, watched=3)


class Bursts(programs._Stepper):
    """Each step of rank 0 takes in 300 steps of rank 1."""

    async def step(self):
        self.steps += 1
        if self.comm.rank:
            await trio.sleep(NAP_S / 10)
            await self.comm.send(self.steps, 0)
            return self.steps < 1500
        self.value = mix(self.value, *[await self.comm.recv() for _ in range(300)])
        return self.steps < 5


@pytest.mark.slow
def test_a_rank_with_very_long_steps_is_saved_in_them():
    survive(Bursts, size=2, watched=1, at_step=1400)


def test_waiting_messages_on_disk_are_saved(monkeypatch):
    class Hoarder(programs._Stepper):
        async def exchange(self):
            await self.comm.send(np.full(50, self.steps), 1 - self.comm.rank, self.steps // 9)

        async def finish(self):
            return [int((await self.comm.recv())[0]) for _ in range(STEPS)]

    monkeypatch.setattr(_limits, "RANK_MESSAGES_MEMORY_BYTES", 2000)
    survive(Hoarder, size=2)


async def slow_function(comm):
    for _ in range(50):
        await trio.sleep(NAP_S)
        total = await comm.allreduce(comm.rank)
    return total


def test_functions_start_again_from_the_beginning():
    job = killing_when(lambda: trio.current_time() > 25 * NAP_S)
    assert run_on(job, slow_function, size=4) == [6] * 4
    assert job.recoveries == 1


def test_functions_are_not_stalled_by_attempts_at_checkpoints():
    def seconds(every_s):
        job = with_faults(lambda _: trio.sleep(0), checkpoint_every_s=every_s, erratic=False)
        run_on(job, slow_function, size=4)
        return job.seconds

    assert seconds(2e-3) < 1.1 * seconds(1e3)  # virtual time


def test_a_deadlock_is_still_reported():
    class Stuck(programs._Stepper):
        async def exchange(self):
            if self.steps == 20:
                await self.comm.recv()

    with pytest.raises(phoenix.DeadlockError, match="rank 1 waits for a message from any rank"):
        run_on(with_faults(lambda _: trio.sleep(0), checkpoint_every_s=5e-3), Stuck, size=3)


def test_a_deadlock_is_reported_though_every_checkpoint_of_it_succeeds():
    class Stuck(programs._Stepper):
        async def exchange(self):
            await self.comm.recv()

    with pytest.raises(phoenix.DeadlockError):
        run_on(with_faults(lambda _: trio.sleep(0), checkpoint_every_s=0.1), Stuck, size=3)
