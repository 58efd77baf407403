"""Simulates teaching_job.py, charging for the processor's time, and with other broadcasts.

The runtime divides a broadcast in one way only, and the example knows nothing of costs. So both
are patched here, for the length of one simulation.
"""

import dataclasses
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import trio
from teaching_job import example, timed_factor

import phoenix
from phoenix import VpSet
from phoenix._protocol import router as routing
from phoenix._protocol.router import Router
from phoenix._runtime.current import current
from phoenix.testing._simulation import Simulation


@dataclasses.dataclass(frozen=True)
class Costs:
    """What the simulation charges. By default, measured times and a 10 Gb/s network."""

    update_s: float = 22e-6  # the three steps of the example's tiles
    solve_s: float = 50e-6
    factor_s: float = 45e-6
    message_s: float = 30e-6  # to send a tile and take its delivery, on one peer
    wire_s: float = 65e-6  # more, at each end, for a copy that crosses the network
    latency_s: float = 50e-6
    bytes_per_s: float = 1.25e9


def halves(target, ownership):
    """Cut at the middle of the smallest aligned range that holds `target`, whoever owns what."""
    intervals = target.intervals()
    first, last = intervals[0][0], intervals[-1][1] - 1
    low_bits = max((first ^ last).bit_length() - 1, 0)
    lower = target & VpSet.range(0, last >> low_bits << low_bits)
    return [
        (ownership.holder(half.intervals()[0][0]), half) for half in (lower, target - lower) if half
    ]


def split_at_midpoint(target, ownership):
    shares = ownership.partition(target)
    return list(shares.items()) if len(shares) == 1 else halves(target, ownership)


def spread_by_halving(router, target):
    """Keep nothing until halving has made a piece that is wholly this peer's."""
    if target <= router.accepted:
        return target, []
    here, onward = VpSet.empty(), []
    for peer, half in halves(target, router.ownership):
        kept, passed = (
            spread_by_halving(router, half)
            if peer == router.me
            else (VpSet.empty(), [(peer, half)])
        )
        here, onward = here | kept, onward + passed
    return here, onward


SPLITS = {
    "boundary": ExitStack,
    "midpoint": lambda: patch.object(routing, "split_broadcast", split_at_midpoint),
    "halving": lambda: patch.object(Router, "spread", spread_by_halving),
}


class ExampleSimulation(Simulation):
    """Charges a peer's processor for messages, and for the steps of the example."""

    def __init__(self, peers, costs):
        super().__init__(peers, latency_s=costs.latency_s, bytes_per_s=costs.bytes_per_s)
        self._costs = costs
        self._frames_charged = Counter()
        self._owed_s = 0.0  # by the task that is running; it pays before it next waits

    async def _pay(self, more_s=0.0):
        router = current("simulation").delivery.router
        frames = sum(router.sent.values()) + sum(router.received.values())
        new_frames = frames - self._frames_charged[router.me]
        seconds = self._owed_s + more_s + new_frames * self._costs.wire_s
        self._frames_charged[router.me], self._owed_s = frames, 0.0
        if seconds:
            await trio.sleep(seconds)

    @contextmanager
    def charging_the_example(self):
        costs, step, messages = self._costs, example.Tile.step, phoenix.messages

        def charged_step(tile):
            self._owed_s += (costs.factor_s, costs.solve_s, costs.update_s)[len(tile.needs())]
            step(tile)

        def charged(send):
            async def charged_send(dest, message):
                await self._pay(costs.message_s / 2)
                await send(dest, message)

            return charged_send

        async def charged_messages():
            async for delivery in messages():
                self._owed_s += costs.message_s / 2
                yield delivery
                await self._pay()

        sends = {name: charged(getattr(phoenix, name)) for name in ("P_send", "P_broadcast")}
        with (
            patch.object(example.Tile, "step", charged_step),
            patch.object(phoenix, "messages", charged_messages),
            patch.multiple(example, **sends),
        ):
            yield


def simulate(contender, peers, costs, size):
    method, _, split = contender.partition(", ")
    simulation = ExampleSimulation(peers, costs)
    sent_bytes = []
    with SPLITS[split or "boundary"](), simulation.charging_the_example():
        figures = simulation.run(
            timed_factor, method, size, lambda: sent_bytes.append(simulation.traffic.bytes.total())
        )
    return {**figures, "bytes": sent_bytes[1] - sent_bytes[0]}


def messages_of_one_broadcast(split, peers):
    async def main():
        await phoenix.once(phoenix.P_broadcast, VpSet.all(), None)
        async for _ in phoenix.messages():
            pass

    simulation = Simulation(peers)
    with SPLITS[split]():
        simulation.run(main)
    return simulation.traffic.messages.total()
