"""`split` through rank 0 gives what an allgather gives, with less work."""

import pytest
import trio

import phoenix
from phoenix._comm import groups
from phoenix._ranks import comm as comm_module
from phoenix._ranks import run, split
from phoenix.errors import MismatchError
from tests.support.counting import lines_run
from tests.support.ranks import run_on, run_ranks
from tests.support.simulated import killing_when

CHOICES = {
    "rows": lambda rank: (rank // 4, 0),
    "reversed columns": lambda rank: (rank % 3, -rank),
    "uneven": lambda rank: (None if rank == 4 else "ab"[rank % 3 == 1], rank * 5 % 7),
    "equal numbers": lambda rank: ([1, 1.0, True, 2][rank % 4], 0),
    "unhashable": lambda rank: ([rank % 2], -rank),
    "unsortable": lambda rank: (rank % 2, None if rank == 3 else 0),
    "nobody": lambda rank: (None, 0),
}


def count_as_many(monkeypatch, modules=(groups, comm_module, run)):
    for module in modules:
        monkeypatch.setattr(module, "FEW_MEMBERS", 2)


@pytest.mark.parametrize("name", CHOICES)
def test_both_algorithms_give_the_same_groups_and_errors(monkeypatch, name):
    async def program(comm):
        try:
            group = await comm.split(*CHOICES[name](comm.rank))
        except TypeError as error:
            return str(error)
        if group is None:
            return None
        half = await group.split(group.rank % 2, -group.rank)
        return await group.allgather(comm.rank), await half.allgather(comm.rank)

    expected = run_ranks(program, size=11)
    count_as_many(monkeypatch)
    assert run_ranks(program, size=11) == expected


def test_a_call_that_began_without_the_new_algorithm_never_uses_it(monkeypatch):
    async def program(comm):
        return (await comm.split(0)).size

    count_as_many(monkeypatch, (groups, comm_module))
    monkeypatch.delattr(split, "through_root")
    assert run_ranks(program, size=5) == [5] * 5


def test_a_rank_that_calls_something_else_is_reported(monkeypatch):
    async def program(comm):
        await (comm.allgather(0) if comm.rank == 3 else comm.split(0))

    count_as_many(monkeypatch)
    with pytest.raises(MismatchError, match="split"):
        run_ranks(program, size=5)


@pytest.mark.parametrize("name", ["reversed columns", "uneven"])
def test_groups_survive_a_recovery(monkeypatch, name):
    setups, steps = [], []

    class Grouped(phoenix.Rank):
        async def setup(self):
            setups.append(self.comm.rank)
            self.group, self.seen = await self.comm.split(*CHOICES[name](self.comm.rank)), []

        async def step(self):
            steps.append(self.comm.rank)
            await trio.sleep(0.001)
            self.seen.append(self.group and await self.group.allgather(self.comm.rank))
            return len(self.seen) < 12

        async def finish(self):
            return self.seen

    expected = run_ranks(Grouped, size=9, peers=1)
    count_as_many(monkeypatch)
    setups.clear()
    steps.clear()
    job = killing_when(lambda: steps.count(0) >= 10)
    assert run_on(job, Grouped, size=9) == expected
    assert (job.recoveries, len(setups)) == (1, 9)


@pytest.mark.parametrize("members", [[5], [3, 1], [0, 4, 8], [2, 0, 1]])
def test_members_are_the_same_after_packing(members):
    assert list(groups.unpack_members(groups.pack_members(members))) == members


@pytest.mark.slow
@pytest.mark.parametrize("key", [lambda rank: 0, lambda rank: rank * 7 % 11])
def test_splitting_ten_times_the_ranks_takes_about_ten_times_the_work(key):
    class Splits(phoenix.Rank):
        async def setup(self):
            self.half = await self.comm.split(self.comm.rank % 2, key(self.comm.rank))

    def lines(size):
        return lines_run(lambda: run_ranks(Splits, size=size))

    lines(2)  # imports
    fixed, few, many = map(lines, (2, 140, 1400))
    assert many - fixed < 12 * (few - fixed)
