"""Joins, leaves and moves at seeded moments.

The program's length is unknown, in time and in messages. So the gaps grow in both measures: a short
program meets several events, and a long one meets some all the way through.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

import trio

from phoenix._protocol import messages as m
from phoenix._space.vpset import SPACE, VpSet

if TYPE_CHECKING:
    from phoenix.testing._simulation import Simulation

_FIRST_GAP_STEPS = 20
_GROWTH = 1.22


class Churn:
    def __init__(self, simulation: Simulation, random: Random, latency_s: float) -> None:
        self._simulation, self._random, self._latency_s = simulation, random, latency_s
        self._gap_steps = float(_FIRST_GAP_STEPS)
        self._steps_left = random.uniform(0, self._gap_steps)

    def step(self) -> None:
        """A frame has been delivered, a piece of work done, or a call made by a lone peer."""
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._gap_steps *= _GROWTH
            self._steps_left = self._random.uniform(0, self._gap_steps)
            self._act()

    async def run(self) -> None:
        while True:
            await trio.sleep(self._random.uniform(0, 20 * self._latency_s + trio.current_time()))
            self._act()

    def _act(self) -> None:
        simulation, random = self._simulation, self._random
        running = simulation.running()
        staying = [
            peer for peer in running if peer.membership.is_active and not peer.membership.is_leaving
        ]
        if not staying:
            return
        choice = random.random()
        if (choice < 0.35 or len(running) == 1) and len(running) < 2 * simulation.peers + 2:
            simulation.join()
        elif choice < 0.65 and len(staying) > 1:
            # The longest-serving peer has the most to pass on, so it goes most often.
            simulation.leave(staying[0] if random.random() < 0.4 else random.choice(staying))
        elif choice < 0.68:
            latecomers = [peer for peer in running if not peer.membership.is_member]
            if latecomers:
                simulation.leave(random.choice(latecomers))
        else:
            cuts = sorted(random.randrange(SPACE + 1) for _ in range(2 * random.randint(1, 3)))
            vps = VpSet.from_intervals(zip(cuts[::2], cuts[1::2], strict=True))
            asker = random.choice(staying)
            with asker.lock:
                asker.dispatcher.request(m.Shuffle(vps, random.choice(staying).me))
