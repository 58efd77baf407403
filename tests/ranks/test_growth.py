"""Work grows with the number of ranks, and not with its square."""

import math

import pytest
import trio

import phoenix
from phoenix._protocol.held_vps import Holdings
from phoenix._runtime.machine import Machine
from phoenix.testing._simulation import _SimulatedMachine
from tests.support.counting import calls_made
from tests.support.ranks import run_ranks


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
