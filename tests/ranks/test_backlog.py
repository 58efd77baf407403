"""Messages that wait for a rank: on disk past a limit, and counted if never received."""

import errno
import random
import tempfile
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import phoenix
from phoenix import ANY, _limits
from phoenix import _codec as codec
from phoenix._comm.matching import Matcher
from phoenix._comm.spill_store import SpillStore
from phoenix.errors import DeadlockError, PhoenixError
from phoenix.testing._simulation import Simulation
from tests.support.ranks import run_on, run_ranks

together_and_apart = pytest.mark.parametrize("peers", [1, 2])


@pytest.fixture
def files(monkeypatch):
    """Makes the limits small, and lists the files that are then opened."""
    monkeypatch.setattr(_limits, "RANK_MESSAGES_MEMORY_BYTES", 1000)
    monkeypatch.setattr(_limits, "RANK_MESSAGES_FILE_BYTES", 100_000)
    opened, usual = [], tempfile.TemporaryFile

    def listed(**options):
        opened.append(usual(**options))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", listed)
    return opened


@given(st.randoms(use_true_random=True), st.sampled_from([0, 500, 2000, 10**9]))
def test_a_matcher_matches_alike_wherever_its_messages_are_and_however_it_moves(rng, room_bytes):
    tags = [[rng.randrange(2) for _ in range(12)] for _ in range(2)]
    values = [[rng.choice([tuple, list])((s, n)) for n in range(12)] for s in range(2)]
    coming = [(s, n, tags[s][n], values[s][n]) for n in range(12) for s in range(2)]
    left = [list(range(12)), list(range(12))]
    with closing(SpillStore()) as spill_store:
        spill_store.room_bytes = room_bytes
        matcher = Matcher(spill_store)
        while any(left):
            choice = rng.random()
            if choice < 0.65 and coming:
                matcher.deliver(*coming.pop(rng.randrange(min(3, len(coming)))))
            elif choice < 0.95:
                tag = rng.choice([0, 1, ANY])
                if arrival := matcher.find(rng.choice([0, 1, ANY]), tag, True):
                    source = arrival[1]
                    first = next(n for n in left[source] if tag in (ANY, tags[source][n]))
                    assert arrival[2:] == (tags[source][first], values[source][first])
                    left[source].remove(first)
            else:
                coming[:0] = matcher.evict_spilled()
                matcher = Matcher.restore(codec.copy(matcher.export()), spill_store)
        assert (coming, matcher.balance(), spill_store.room_bytes) == ([], -24, room_bytes)


def test_any_source_takes_the_earliest_arrival_from_disk_too(files):
    matcher = Matcher(SpillStore())
    order = [(source, number) for number in range(20) for source in (2, 0, 1)]
    for source, number in order:
        matcher.deliver(source, number, 0, (source, number))
    assert [matcher.find(ANY, ANY, True)[3] for _ in order] == order
    assert files and all(file.closed for file in files)


@together_and_apart
@pytest.mark.parametrize("collective", [False, True])
def test_a_backlog_stays_out_of_memory_and_frees_the_disk(files, peers, collective):
    async def program(comm):
        if comm.rank == 0:
            for number in range(200):
                value = {"array": np.full(10_000, number)}
                await (comm.bcast(value) if collective else comm.send(value, 1))
                await trio.sleep(0.001)
            return None
        await trio.sleep(0.02)
        tracemalloc.start()
        await trio.sleep(1)
        held_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        for number in range(200):
            value = await (comm.bcast() if collective else comm.recv())
            value["array"] -= number
            assert value["array"].shape == (10_000,) and not value["array"].any()
        assert files and all(file.closed for file in files)
        return held_bytes

    assert run_ranks(program, size=2, peers=peers)[1] < 2_000_000  # of 16 MB


def test_a_flood_of_small_messages_needs_no_memory_for_each(files):
    with closing(SpillStore()) as spill_store:
        matcher = Matcher(spill_store)
        for number in range(3000):
            matcher.deliver(0, number, 0, number)
        assert len(matcher.unexpected()) < 10 and matcher.count_unexpected() == 3000


def test_a_deadlock_report_counts_the_messages_on_disk(files):
    async def program(comm):
        for number in range(50):
            await comm.send(number, 0)
        await comm.recv(0, tag=1)

    with pytest.raises(DeadlockError, match="50 unmatched"):
        run_ranks(program, size=1)
    assert files and all(file.closed for file in files)


@together_and_apart
def test_a_full_disk_is_a_clear_error(files, monkeypatch, peers):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def program(comm):
        for number in range(50):
            await comm.send(number, 1)
        await comm.barrier()

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(PhoenixError, match=r"outgrew memory.*No space left.*TMPDIR"):
        run_ranks(program, size=2, peers=peers)


def test_a_finished_rank_frees_its_backlog_while_others_go_on(files):
    async def program(comm):
        if comm.rank == 0:
            for number in range(50):
                await comm.send(number, 1)
        await comm.barrier()
        await trio.sleep(1 - comm.rank)
        return [file.closed for file in files]

    assert run_ranks(program, size=2, peers=1) == [[True], [False]]


@together_and_apart
@pytest.mark.parametrize(
    ("before", "after", "words"),
    [(0, 0, None), (1, 0, "1 message between ranks was"), (2, 3, "5 messages between ranks were")],
)
def test_messages_never_received_are_counted_in_one_warning(peers, before, after, words):
    async def program(comm):
        other = await comm.split(0, key=-comm.rank)
        await comm.sendrecv("received", 1 - comm.rank, ANY)
        for _ in range(before * comm.rank):
            await comm.send("waits", 0)
        await comm.barrier()
        for _ in range(after * comm.rank):
            await trio.sleep(1)
            await other.send("comes after its rank has finished", 1)

    simulation = Simulation(peers)
    run_on(simulation, program, size=2)
    assert simulation.logs == ([f"warning: {words} never received"] if words else [])


class Hoarder(phoenix.Rank):
    """Receives late and in every way, so that it moves with a backlog. Leaves one message."""

    async def setup(self, seed):
        self.random = np.random.default_rng([seed, self.comm.rank])
        self.half = await self.comm.split(self.comm.rank % 2)
        self.turn = self.moves = self.broadcasts = 0
        self.left = [list(range(24)) for _ in range(self.comm.size)]

    async def step(self):
        comm, turn = self.comm, self.turn
        for dest in range(comm.size):
            value = turn, np.full(self.random.choice([1, 1, 2000]), turn)
            if self.random.random() < 0.3:
                comm.start(comm.send, value, dest, turn // 3 % 2)
            else:
                await comm.send(value, dest, turn // 3 % 2)
        self.turn += 1
        while self.broadcasts < self.turn and (self.half.rank == 0 or self.turn % 8 == 0):
            algorithm = ("range", "binomial", "scatter_allgather")[self.broadcasts % 3]
            assert await self.half.bcast(self.broadcasts, algorithm=algorithm) == self.broadcasts
            self.broadcasts += 1
        for _ in range(self.random.integers(4)):
            await self.try_to_receive()
        await trio.sleep(0.001 * (comm.rank % 3))
        return self.turn < 24

    async def try_to_receive(self):
        tag = (0, 1, ANY)[self.random.integers(3)]
        with trio.move_on_after(self.random.random() * 0.001):
            if self.random.random() < 0.5:
                self.check(tag, *await self.comm.recv(ANY, tag, status=True))
            elif found := await self.comm.probe(ANY, tag, wait=False):
                request = self.comm.start(self.comm.recv, *found, status=True)
                assert request.done
                self.check(tag, *await request.wait())

    def check(self, pattern, value, source, tag):
        first = next(turn for turn in self.left[source] if pattern in (ANY, turn // 3 % 2))
        assert (value[0], tag) == (first, first // 3 % 2) and (value[1] == first).all()
        self.left[source].remove(first)

    async def arrived(self):
        self.moves += 1

    async def finish(self):
        while sum(map(len, self.left)) > 1:
            self.check(ANY, *await self.comm.recv(status=True))
        return self.moves


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_backlogs_on_disk_move_with_their_ranks(files, seed):
    simulation = Simulation(random.Random(seed).randint(2, 4), churn=True, seed=seed, limit_s=60)
    assert sum(run_on(simulation, Hoarder, seed, size=6)) > 0
    assert simulation.logs == ["warning: 6 messages between ranks were never received"]
    assert files and all(file.closed for file in files)
