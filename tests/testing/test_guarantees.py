"""The seeded trials pass on the real runtime, and fail when a mechanism is broken."""

from dataclasses import replace

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import phoenix
from phoenix import VpSet
from phoenix._protocol import router as routing
from phoenix._protocol.held_vps import Holdings
from phoenix._protocol.router import Router
from phoenix._runtime.delivery import Delivery, Mailbox
from phoenix._runtime.idle_reporter import IdleReporter
from phoenix._runtime.migration import Migration
from phoenix._runtime.waiting import Waiting
from phoenix._transport.frame_queue import FrameQueue
from phoenix.testing._cluster import GuaranteeViolation
from phoenix.testing._simulation import Simulation
from phoenix.testing._transport import SimulatedSend
from phoenix.testing._trials.fault_free_trial import trial
from phoenix.testing._trials.message_audit import Audit
from tests.support.spaces import vp_sets


@pytest.mark.parametrize(
    "first", [0, 25, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(50, 200, 25))]
)
def test_seeds(first):
    simulations = [trial(seed) for seed in range(first, first + 25)]
    for count in ("joins", "leaves", "moves"):
        assert sum(getattr(each, count) for each in simulations) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("first", range(200, 700, 100))
def test_more_seeds(first):
    assert sum(trial(seed).moves for seed in range(first, first + 100)) >= 100


def test_a_seed_fixes_the_whole_run():
    def story(seed):
        simulation = trial(seed)
        return simulation.seconds, simulation.traffic, simulation.moves

    assert story(5) == story(5) != story(6)


def is_caught(words):
    for seed in range(300):
        try:
            trial(seed)
        except GuaranteeViolation as violation:
            assert f"--first {seed} " in violation.__notes__[-1]
            if words in str(violation):
                return True
    return False


def test_a_missing_fence_is_caught(monkeypatch):
    monkeypatch.setattr(Router, "fence_before", lambda self, vp: None)
    assert is_caught("overtaken")


def test_missing_forwarding_is_caught(monkeypatch):
    monkeypatch.setattr(Delivery, "_forward", lambda self, vp, frame: None)
    assert is_caught("was lost")


def test_a_batch_that_ignores_a_fence_is_caught(monkeypatch):
    monkeypatch.setattr(Delivery, "send_batch", Delivery._send_to_holders)
    assert is_caught("overtaken")


def test_losing_the_rest_of_a_batch_is_caught(monkeypatch):
    monkeypatch.setattr(FrameQueue, "appendleft", lambda self, frame: None)
    assert is_caught("was lost")


@pytest.mark.parametrize("change", [lambda parts: parts[:1], lambda parts: parts + parts[1:]])
def test_a_wrong_broadcast_split_is_caught(monkeypatch, change):
    split = routing.split_broadcast
    monkeypatch.setattr(routing, "split_broadcast", lambda *arguments: change(split(*arguments)))
    assert is_caught("broadcast: ")


def test_a_source_that_keeps_its_vps_is_caught(monkeypatch):
    seal = Holdings.seal

    def seal_and_keep(self, give, vps, place):
        begin = seal(self, give, vps, place)
        self.held |= vps
        return begin

    monkeypatch.setattr(Holdings, "seal", seal_and_keep)
    assert is_caught("one owner")


def test_mixed_phases_are_caught(monkeypatch):
    put = Mailbox.put
    monkeypatch.setattr(
        Mailbox, "put", lambda self, frame: put(self, replace(frame, phase=self.phase))
    )
    assert is_caught("in phase")


def test_moves_inside_pinned_are_caught(monkeypatch):
    monkeypatch.setattr(Migration, "pin", lambda self, change: None)
    assert is_caught("safe points")


def test_a_cancelled_send_that_keeps_the_senders_buffer_is_caught(monkeypatch):
    async def written(self, pending_sends: list[SimulatedSend]):
        pass

    monkeypatch.setattr("phoenix._runtime.waiting.Waiting.written", written)
    assert is_caught("cancellation")


def test_a_send_that_raises_cancelled_but_arrives_is_caught(monkeypatch):
    real = Waiting.written

    async def written(self, pending_sends):
        await real(self, pending_sends)
        await trio.lowlevel.checkpoint_if_cancelled()

    monkeypatch.setattr(Waiting, "written", written)
    assert is_caught("cancellation")


@pytest.mark.slow
def test_an_unreported_deadlock_is_caught(monkeypatch):
    monkeypatch.setattr(IdleReporter, "_waits", lambda self, task: None)
    assert is_caught("no silent hang")


@settings(max_examples=25)
@given(
    st.lists(vp_sets, min_size=1, max_size=3),
    st.lists(vp_sets, max_size=3),
    st.integers(1, 6),
    st.integers(0, 10_000),
)
@pytest.mark.slow
def test_broadcasts_that_race_with_joins_leaves_and_claims_tile_their_targets(
    targets, claims, peers, seed
):
    simulation = Simulation(peers, churn=True, seed=seed, limit_s=30)
    audit = Audit(simulation)
    audit.nothing_moves = False
    unclaimed = list(claims)

    async def broadcast_all():
        for target in targets:
            number = audit.sending(target)
            await phoenix.P_broadcast(target, number)
            audit.sent(number)
            await trio.sleep(1e-4)

    async def main():
        await broadcast_all()
        while True:
            async for dest, number in phoenix.messages():
                audit.receive(dest, number)
                if unclaimed:
                    await phoenix.P_set_assigned_vps(unclaimed.pop())
            if not claims or not await phoenix.once(lambda: bool(audit.missing(1))):
                break
            await phoenix.once(phoenix.P_set_assigned_vps, VpSet.all())

    simulation.run(main)
    assert len(audit.messages) >= len(targets)
    assert audit.missing(before_phase=1) == []
