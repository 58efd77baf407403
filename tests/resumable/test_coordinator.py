"""The coordinator, in seeded simulations of ranks that send, wait, move and crash.

A simulated rank runs a list of sends and receives in each iteration. Orders, answers and the ranks'
own messages are each delayed at random. The checks know nothing of how the cut is found.
"""

import copy
import random
from collections import Counter, defaultdict, deque
from unittest.mock import Mock

import pytest

from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.coordinator import (
    AskForCheckpoint,
    EndJob,
    RankCoordinator,
    RanksRecord,
    SendOrder,
)
from phoenix._resumable.supervision.local_ranks import LocalRanks, RankSlot
from phoenix._transport.tcp.transport import TcpTransport

ITERATIONS = 150
TICK_S = 0.001


def ring(rank, size):
    return [("send", (rank + 1) % size), ("recv", (rank - 1) % size)]


def wildcard_ring(rank, size):
    return [("send", (rank + 1) % size), ("recv", None)]


def halo(rank, size):
    neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < size]
    return [(verb, other) for verb in ("send", "recv") for other in neighbours]


def pipeline(rank, size):
    return [("recv", rank - 1)] * (rank > 0) + [("send", rank + 1)] * (rank < size - 1)


def star(rank, size):
    if rank:
        return [("send", 0), ("recv", 0)]
    return [("recv", None)] * (size - 1) + [("send", other) for other in range(1, size)]


def alone(rank, size):
    return []


class SimulatedRank:
    def __init__(self, world, rank):
        self.world, self.rank, self.body = world, rank, world.pattern(rank, world.size)
        self.iteration = self.position = self.sent = self.received = self.stops = 0
        self.inbox = Counter()
        self.is_running = self.is_pausing = self.has_stopped_here = self.is_finalizing = False
        self.is_replaying, self.restored_to = bool(world.snapshots), None
        self.state = r.RUNNING

    def step(self):
        if not self.is_running or self.state in (r.PAUSED, r.HELD, r.EXITED):
            return
        is_over = self.iteration == ITERATIONS
        if self.position == 0 and not self.has_stopped_here:
            self.has_stopped_here = True
            if is_over or self.is_pausing or self.is_replaying:
                self.state, self.stops = r.HELD if is_over else r.PAUSED, self.stops + 1
                return self.world.answer(self.rank, r.RankChanged())
        if is_over:
            # Finalize waits for all ranks.
            self.is_finalizing = True
            self.state = r.BLOCKED if self.yet_to_finalize() else r.EXITED
        elif self.position == len(self.body):
            self.world.work[self.rank, self.iteration] += not self.is_replaying
            self.iteration, self.position, self.has_stopped_here = self.iteration + 1, 0, False
        elif self.body[self.position][0] == "send":
            self.world.post(("data", self.rank, self.body[self.position][1]), self.rank)
            self.sent, self.position = self.sent + 1, self.position + 1
        else:
            sources = [s for s in +self.inbox if self.body[self.position][1] in (s, None)]
            self.state = r.RUNNING if sources else r.BLOCKED
            if sources:
                self.inbox[sources[0]] -= 1
                self.position += 1

    def obey(self, order):
        world = self.world
        match order:
            case r.RunScript():
                self.is_running = True
            case r.SurveyRank():
                return self.report()
            case r.PauseRank() | r.ResumeRank():
                self.is_pausing = isinstance(order, r.PauseRank)
                if self.state == r.PAUSED and not self.is_pausing:
                    self.state = r.RUNNING
            case r.ReleaseRank() if self.state in (r.PAUSED, r.HELD):
                self.state = r.RUNNING
            case r.SaveRank(number):
                world.check_cut()
                world.pending[number][self.rank] = self.iteration, +self.inbox
                return r.OrderDone()
            case r.JumpToLink():
                world.check_cut()
                self.iteration, self.inbox = copy.deepcopy(world.snapshots[self.rank])
                self.restored_to = self.iteration
                self.is_replaying, self.has_stopped_here = False, self.iteration < ITERATIONS
                return r.OrderDone()
            case r.RollBackFiles() | r.PrepareToSave():
                return r.OrderDone()
        return None

    def yet_to_finalize(self):
        finalizing = {number for number, rank in self.world.ranks.items() if rank.is_finalizing}
        return [number for number in range(self.world.size) if number not in finalizing]

    def report(self):
        awaited = []
        if self.state == r.BLOCKED:
            awaited = (
                self.yet_to_finalize() if self.is_finalizing else [self.body[self.position][1]]
            )
        return r.RankReport(
            self.state,
            self.sent,
            self.received,
            self.stops,
            is_in_loop=self.is_running and not self.is_finalizing and self.state != r.EXITED,
            depth=2,
            wants_checkpoint=self.iteration == ITERATIONS != self.restored_to,
            awaited=[each for each in awaited if each is not None],
            awaits_any=None in awaited,
            has_unreceived=bool(+self.inbox),
        )


class World:
    def __init__(self, pattern, size, seed, recovers=True):
        self.pattern, self.size, self.random = pattern, size, random.Random(seed)
        self.coordinator = RankCoordinator(
            size, RanksRecord(), recovers=recovers, roll_back_phases=2
        )
        self.ranks, self.epochs = {}, dict.fromkeys(range(size), 0)
        self.channels = defaultdict(deque)
        self.snapshots, self.pending = {}, defaultdict(dict)
        self.work, self.lines = Counter(), []
        self.now, self.ending, self.checkpoints_asked = 0.0, None, 0

    def post(self, channel, message):
        self.channels[channel].append(message)

    def answer(self, rank, message):
        self.post(("answer", rank), (self.epochs[rank], message))

    def check_cut(self):
        assert all(rank.state in (r.PAUSED, r.HELD) for rank in self.ranks.values())
        assert not any(queue for key, queue in self.channels.items() if key[0] == "data")

    def crash(self, rank):
        if self.ranks.pop(rank, None):
            self.answer(rank, r.RankCrashed(f"rank {rank} was killed"))

    def tick(self):
        self.now += TICK_S
        for key, queue in list(self.channels.items()):
            while queue and self.random.random() < 0.6:
                self.deliver(key, queue.popleft())
        for rank in self.ranks.values():
            if self.random.random() < 0.4 + 0.1 * (rank.rank % 3):
                rank.step()
        for effect in self.coordinator.advance(self.now):
            match effect:
                case SendOrder(ranks, epoch, order):
                    if isinstance(order, r.CommitLink):
                        self.snapshots = self.pending.pop(self.coordinator.record.number)
                    for rank in ranks:
                        self.post(("order", rank), (epoch, order))
                case AskForCheckpoint():
                    self.checkpoints_asked += 1
                case EndJob():
                    self.ending = effect
                case r.ShowLine(text):
                    self.lines.append(text)

    def deliver(self, key, message):
        if key[0] == "data":
            if rank := self.ranks.get(key[2]):
                rank.inbox[message] += 1
                rank.received += 1
        elif key[0] == "answer":
            self.coordinator.handle(key[1], *message)
        else:
            number, (self.epochs[key[1]], order) = key[1], message
            if isinstance(order, r.KillRank):
                self.ranks.pop(number, None)
                self.answer(number, r.RankIdle(0, "host", True))
            elif isinstance(order, r.StartRank):
                for other in range(self.size):
                    self.channels.pop(("data", other, number), None)
                self.ranks[number] = SimulatedRank(self, number)
                self.answer(number, r.OrderDone())
            elif (rank := self.ranks.get(number)) and (answer := rank.obey(order)):
                self.answer(number, answer)

    def run(self, disturb=lambda: None):
        while self.ending is None:
            assert self.now < 120, "the job hangs"
            self.tick()
            if self.random.random() < 0.01:
                self.coordinator.request_snapshots()
            disturb()
        return self.ending


def worlds(seeds):
    for pattern in (ring, wildcard_ring, halo, pipeline, star, alone):
        for seed in seeds:
            marks = [pytest.mark.slow] * (seed > 1)
            yield pytest.param(pattern, seed, marks=marks, id=f"{pattern.__name__}-{seed}")


@pytest.mark.parametrize(("pattern", "seed"), list(worlds(range(12))))
def test_planned_changes_repeat_no_iteration(pattern, seed):
    world = World(pattern, 2 + seed % 5, seed)
    moves = []

    def move():
        is_early = world.work.total() < 0.8 * ITERATIONS * world.size  # or the job may end first
        if world.random.random() < 0.005 and len(moves) < 10 and is_early:
            moves.append(world.now)
            world.answer(0, r.RankWanted())

    assert world.run(move) == EndJob(0)
    assert world.coordinator.record.epoch > 1 or not moves
    assert +world.work == Counter((n, i) for n in range(world.size) for i in range(ITERATIONS))
    assert not any(+rank.inbox for rank in world.ranks.values())
    assert world.lines == []


@pytest.mark.parametrize(("pattern", "seed"), list(worlds(range(12))))
def test_crashes_at_any_moment_lose_and_repeat_no_message(pattern, seed):
    world = World(pattern, 2 + seed % 5, seed)
    crashes = Counter()

    def crash():
        number = world.coordinator.record.number
        if world.random.random() < 0.008 and crashes[number] < 2 and crashes.total() < 10:
            crashes[number] += 1
            world.crash(world.random.randrange(world.size))

    assert world.run(crash) == EndJob(0)
    assert all(rank.iteration == ITERATIONS and not +rank.inbox for rank in world.ranks.values())
    said = [line for line in world.lines if not line.startswith("work goes on from snapshot")]
    assert all("the ranks start again from" in line for line in said)
    assert not said or said[-1].endswith("the beginning") or world.lines[-1] != said[-1]


def crash_rank_1_once_it_runs(world):
    return lambda: world.crash(1) if 1 in world.ranks and world.ranks[1].is_running else None


def test_three_crashes_with_no_new_checkpoint_end_the_job():
    world = World(ring, 3, 0)
    ending = world.run(crash_rank_1_once_it_runs(world))
    assert ending.status == 1 and "crashed 3 times" in ending.cause
    assert world.lines == ["rank 1 was killed; the ranks start again from the beginning"] * 2


def test_without_recovery_one_crash_ends_the_job():
    world = World(ring, 3, 0, recovers=False)
    assert world.run(crash_rank_1_once_it_runs(world)).status == 1
    assert world.lines == []


def test_a_stopping_job_saves_all_its_work_and_starts_no_rank_again():
    world = World(halo, 4, 0)
    while world.work.total() < 100:
        world.tick()
    world.coordinator.stop_for_good()
    while not world.coordinator.has_stopped:
        assert world.now < 120
        world.tick()
    assert sum(iteration for iteration, _ in world.snapshots.values()) == world.work.total()
    assert world.ranks == {}


def run_until_saved(world):
    while not world.snapshots:
        assert world.now < 120
        world.coordinator.request_snapshots()
        world.tick()


@pytest.mark.parametrize("is_set_up_endless", [False, True])
def test_a_checkpoint_waits_for_a_restart_but_not_for_ever(is_set_up_endless, monkeypatch):
    world = World(ring, 2, 0)
    while world.work.total() < 10:
        world.tick()
    world.answer(0, r.RankWanted())
    while not world.snapshots:
        world.tick()
    if is_set_up_endless:
        monkeypatch.setattr(SimulatedRank, "step", lambda rank: None)
    while not world.checkpoints_asked:
        assert world.coordinator.is_restarting and world.now < 11
        world.tick()
    assert not world.coordinator.is_restarting
    assert [rank.is_replaying for rank in world.ranks.values()] == [is_set_up_endless] * 2


def test_ranks_that_exit_during_their_replay_fail_the_job():
    world = World(ring, 2, 0)
    run_until_saved(world)
    world.crash(1)

    def exit_at_once():
        for rank in world.ranks.values():
            if rank.is_replaying:
                rank.state = r.EXITED

    ending = world.run(exit_at_once)
    assert ending.status == 1 and "exited before it reached its checkpoint" in ending.cause


@pytest.mark.parametrize(("number", "links", "chain"), [(5, 2, [1, 5]), (3, 2, [1, 3])])
def test_a_kill_that_overtakes_a_commit_leaves_the_coordinators_chain(number, links, chain):
    slot = RankSlot([{"number": 1}, {"number": 3}], None, 7, True, Mock(), {"number": 5})
    peer = Mock(transport=Mock(TcpTransport))
    ranks = LocalRanks(Mock(fixed={"size": 2}), peer, Mock(), {1: slot})
    ranks.obey(1, 9, r.KillRank(number, links))
    ranks.obey(1, 7, r.CommitLink(5, 1, 0))
    assert [link["number"] for link in slot.links] == chain and slot.pending is None
