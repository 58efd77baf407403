"""A cluster's scheduler, alone and against a model of peers that steal, leave and die."""

import math
import random
from collections import Counter, deque

import pytest

from phoenix._cluster.scheduler import LOSSES_TO_FAIL, Scheduler, Task


def with_tasks(names, start=lambda task: True):
    scheduler = Scheduler(start)
    scheduler.waiting.extend(Task(number, name, 0, None) for number, name in enumerate(names))
    return scheduler


def dispatched(scheduler, peers, before=math.inf):
    batches = scheduler.dispatch(peers, before)
    return {peer: [task.number for task in batch] for peer, batch in batches.items()}


def test_unknown_and_long_tasks_go_alone_and_short_ones_in_batches():
    scheduler = with_tasks(["long", "short", "long", *["short"] * 10, "long", "short"])
    assert dispatched(scheduler, [0, 1]) == {0: [0], 1: [1]}
    scheduler.note_end(0, 5.0), scheduler.note_end(1, 1e-5)
    assert dispatched(scheduler, [0, 1]) == {0: [2], 1: list(range(3, 13))}
    assert dispatched(scheduler, [0, 1]) == {}


def test_cancelled_tasks_and_those_after_a_run_are_not_sent():
    scheduler = with_tasks("ffff", start=lambda task: task.number != 0)
    assert dispatched(scheduler, [0, 1, 2], before=3) == {0: [1], 1: [2]}
    assert [task.number for task in scheduler.waiting] == [3]


def test_only_a_task_that_was_surely_running_is_blamed():
    scheduler = with_tasks("fff")
    dispatched(scheduler, [0])
    scheduler.note_end(0, 0.0)
    assert dispatched(scheduler, [0]) == {0: [1, 2]}
    assert scheduler.note_loss(0) is None
    for peer in range(1, LOSSES_TO_FAIL + 1):
        scheduler.note_recovery({})
        assert dispatched(scheduler, [peer]) == {peer: [1]}
        blamed = scheduler.note_loss(peer)
        assert (blamed is not None) == (peer == LOSSES_TO_FAIL)
    assert (blamed.number, scheduler.waiting[0].losses) == (1, 0)


class ModelPeer:
    def __init__(self):
        self.inbox, self.outbox, self.queue = deque(), deque(), deque()
        self.running, self.batches, self.is_leaving = None, 0, False


def simulate(seed):
    """Return how often each task ended on a peer, and those whose news a crash has lost."""
    chance, scheduler = random.Random(seed), with_tasks("ab"[n % 7 == 0] for n in range(200))
    peers, leavers, next_id = {0: ModelPeer(), 1: ModelPeer()}, set(), 2
    ran, at_risk, delivered = Counter(), set(), []

    def hear(number, peer):
        kind, value = peer.outbox.popleft()
        if kind == "ended":
            delivered.append(scheduler.note_end(value, chance.choice([0, 0, 0.001, 1])).number)
        elif kind == "leaves":
            leavers.add(number)
            scheduler.note_leaver(number, value)
        elif kind == "refused":
            scheduler.requeue(value)
        else:
            (scheduler.note_taken if kind == "taken" else scheduler.note_long)(number, value)

    for _ in range(100_000):
        if not (scheduler.waiting or scheduler.sent):
            return ran, at_risk, delivered
        for number, batch in scheduler.dispatch(peers.keys() - leavers, math.inf).items():
            peers[number].inbox.append([task.number for task in batch])
        number, peer = chance.choice(list(peers.items()))
        action = chance.choices(
            ["read", "work", "report", "steal", "leave", "crash"], [30, 60, 60, 10, 0.3, 0.3]
        )[0]
        if action == "read" and peer.inbox:
            batch = peer.inbox.popleft()
            peer.batches += not peer.is_leaving
            peer.queue.extend(() if peer.is_leaving else batch)
        elif action == "work":
            if peer.running is not None:
                ran[peer.running] += 1
                peer.outbox.append(("ended", peer.running))
            peer.running = peer.queue.popleft() if peer.queue else None
        elif action == "report" and peer.outbox:
            hear(number, peer)
        elif action == "steal" and peer.queue and peer.running is not None:
            thief = chance.choice([each for each in peers.values() if not each.is_leaving])
            peer.outbox.append(("long", peer.running))
            thief.queue.append(stolen := peer.queue.pop())
            thief.outbox.append(("taken", [stolen]))
        elif action == "leave" and not peer.is_leaving:
            peer.is_leaving = True
            peer.outbox += [("leaves", peer.batches), ("refused", list(peer.queue))]
            peer.queue.clear()
            peers[next_id], next_id = ModelPeer(), next_id + 1
        elif action == "crash":
            at_risk |= {value for kind, value in peers.pop(number).outbox if kind == "ended"}
            assert scheduler.note_loss(number, most_losses=math.inf) is None
            for other, survivor in peers.items():
                while survivor.outbox:
                    hear(other, survivor)
                survivor.batches += 0 if survivor.is_leaving else len(survivor.inbox)
                survivor.inbox.clear(), survivor.queue.clear()
            scheduler.note_recovery(
                {p.running: n for n, p in peers.items() if p.running is not None}
            )
            peers[next_id], next_id = ModelPeer(), next_id + 1
    raise AssertionError(f"the tasks {list(scheduler.sent)} never ended")


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)])
def test_each_task_ends_once_and_runs_again_only_if_a_crash_lost_its_result(seeds):
    for seed in seeds:
        ran, at_risk, delivered = simulate(seed)
        assert sorted(delivered) == list(range(200)), seed
        assert {number for number, times in ran.items() if times > 1} <= at_risk, seed
