"""Work grows with the number of ranks, and not with its square."""

import gc
import math

import pytest
import trio

import phoenix
from phoenix._protocol.held_vps import Holdings
from phoenix._ranks import garbage, scheduler
from phoenix._ranks.consistent_cut import CatchUp, CutSearch, RankStatus, TakeSteps
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.work import Call
from phoenix.testing._simulation import Simulation, _SimulatedMachine
from tests.support.counting import calls_made, lines_run
from tests.support.ranks import run_on, run_ranks


class Leaving(phoenix.Rank):
    """The second peer leaves while all of its ranks are in mid-step."""

    async def setup(self):
        self.steps, self.has_moved = 0, False

    async def step(self):
        self.steps += 1
        if (self.comm.rank, self.steps) == (self.comm.size - 1, 1):
            await phoenix.leave()
            await trio.sleep(0.05)  # virtual, for the order to come while all wait for this rank
        await self.exchange()
        return self.steps < 3

    async def arrived(self):
        self.has_moved = True

    async def finish(self):
        return self.has_moved


class Lockstep(Leaving):
    async def exchange(self):
        await self.comm.allreduce(1)


class Pipeline(Leaving):
    """Each rank wakes the one below it, so they come to rest one by one."""

    async def exchange(self):
        comm = self.comm
        if comm.rank == 0:
            await comm.send(None, comm.size - 1)
        await comm.recv((comm.rank + 1) % comm.size)
        if comm.rank:
            await comm.send(None, comm.rank - 1)


@pytest.fixture(autouse=True)
def as_on_real_peers(monkeypatch):
    """The simulation switches tasks at every chance, which alone would make ranks rest together."""
    monkeypatch.setattr(_SimulatedMachine, "time_slice_s", math.inf)
    monkeypatch.setattr(_SimulatedMachine, "computed", Machine.computed)


def move_half(program, size):
    assert sum(run_ranks(program, size=size)) == size // 2


def test_ranks_that_rest_together_move_together(monkeypatch):
    seal, moves = Holdings.seal, []
    monkeypatch.setattr(Holdings, "seal", lambda *args: moves.append(args) or seal(*args))
    move_half(Lockstep, 100)
    assert 1 <= len(moves) <= 10


@pytest.mark.slow
@pytest.mark.parametrize("program", [Lockstep, Pipeline])
def test_moving_ten_times_the_ranks_takes_about_ten_times_the_calls(program):
    move_half(program, 2)  # imports
    fixed, few, many = (calls_made(move_half, program, size) for size in (2, 40, 400))
    assert many - fixed < 12 * (few - fixed)


# The pause for a checkpoint.


def run_with_checkpoints(program, size):
    return run_on(Simulation(2, recover=True, checkpoint_every_s=0.01), program, size=size)


class Straggler(phoenix.Rank):
    """One rank keeps a checkpoint waiting, while the others have paused or wait for that rank."""

    async def setup(self):
        self.steps = 0

    async def step(self):
        self.steps += 1
        if (self.comm.rank, self.steps) == (0, 2):
            await trio.sleep(0.5)  # virtual
        await self.comm.bcast(None)
        return self.steps < 4


def test_blocked_ranks_are_not_looked_at_in_every_poll(monkeypatch):
    is_blocked, costs = Call.is_blocked, []

    def counted(call):
        costs.append(lines_run(is_blocked, call))
        return is_blocked(call)

    monkeypatch.setattr(Call, "is_blocked", counted)
    run_with_checkpoints(Straggler, 20)
    assert sum(cost < 10 for cost in costs) > 15


def test_paused_ranks_are_not_looked_at_in_every_poll(monkeypatch):
    is_at_rest, costs = Call.is_at_rest, []

    def counted(call):
        if answer := is_at_rest(call):
            costs.append(lines_run(is_at_rest, call))
        return answer

    monkeypatch.setattr(Call, "is_at_rest", counted)
    run_with_checkpoints(Straggler, 40)
    assert max(costs) < 20


def test_collections_are_rare_only_during_a_pause(monkeypatch):
    snapshot, seen, usual = Call.snapshot, [], gc.get_threshold()
    monkeypatch.setattr(scheduler, "_MANY_RANKS", 1)
    monkeypatch.setattr(scheduler, "_OBJECTS_PER_RANK", 50_000)
    monkeypatch.setattr(
        Call, "snapshot", lambda call: seen.append(gc.get_threshold()[0]) or snapshot(call)
    )
    run_with_checkpoints(Straggler, 4)
    assert 100_000 in seen
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("chosen", [0, 123])
def test_a_threshold_that_the_program_sets_during_a_pause_stays(chosen):
    usual = gc.get_threshold()
    try:
        garbage.postpone("a peer", 100_000)
        gc.set_threshold(chosen)
        garbage.allow("a peer")
        assert gc.get_threshold()[0] == chosen
    finally:
        gc.set_threshold(*usual)


def decide_for_staircase(size, stride):
    """Each rank waits for the one below, which is `stride` steps behind. Rank 0 has paused."""
    statuses = [
        RankStatus(rank, 10 + stride * rank, False, False, needs=[rank - 1])
        for rank in range(1, size)
    ]
    statuses += [RankStatus(0, 10, True, True), RankStatus(size, 2, True, True)]
    return CutSearch(size + 1).decide(statuses, {}, True)


def test_only_many_ranks_in_a_common_loop_are_told_to_catch_up():
    assert decide_for_staircase(100, 1) == CatchUp(10, 110)
    assert decide_for_staircase(100, 2) == TakeSteps([0], 1, False)
    assert decide_for_staircase(10, 1) == TakeSteps([0], 1, False)


class Drifting(phoenix.Rank):
    """A ring in which rank 0 lags, so each later rank gets one step further than the last."""

    async def setup(self):
        self.steps = self.total = 0

    async def step(self):
        rank, size = self.comm.rank, self.comm.size
        if (rank, self.steps) == (0, 1):
            await trio.sleep(0.1)  # virtual, so that a checkpoint falls due
        self.total += await self.comm.sendrecv(self.steps, (rank + 1) % size, (rank - 1) % size)
        self.steps += 1
        return self.steps < 30

    async def finish(self):
        return self.total


def test_one_survey_brings_a_ring_that_has_drifted_to_rest(monkeypatch):
    decide, snapshot, orders, saved = CutSearch.decide, Call.snapshot, [], []
    monkeypatch.setattr("phoenix._ranks.consistent_cut._FEW_RANKS", 4)
    monkeypatch.setattr(CutSearch, "decide", lambda *a: orders.append(decide(*a)) or orders[-1])
    monkeypatch.setattr(Call, "snapshot", lambda call: saved.append(len(orders)) or snapshot(call))
    assert run_with_checkpoints(Drifting, 12) == [sum(range(30))] * 12
    assert (type(orders[0]), saved[0]) == (CatchUp, 1)
