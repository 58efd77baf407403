"""Faults without mercy, and a judge of whether they excuse the end of a job.

Faults come in *bursts*. One lasts until the job is whole again, and may strike its recovery.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

import trio

from phoenix.testing.faults import Faults

if TYPE_CHECKING:
    from phoenix.testing.simulation import SimulatedPeer, Simulation

_KINDS = {"kill": 10, "vanish": 2, "partition": 4, "reset": 2}
_COPIES = 3  # of small state


class Havoc(Faults):
    def __init__(self, simulation: Simulation, random: Random) -> None:
        super().__init__(simulation, random)
        self._left = random.choice([1, 1, 2, 2, 3, 4, 6])
        self._heals_at: float | None = None
        # Of the present burst, by process:
        self._killed: set[int] = set()
        self._out_of_reach: set[int] = set()  # vanished, or on the far side of a partition
        self._sides: list[set[int]] = []
        self._views: list[set[int]] = []  # who the members were, as any of them saw it

    def strike(self, involved: list[SimulatedPeer]) -> None:
        simulation, random = self._simulation, self._random
        running = simulation.running()
        if not self._left or len(running) < 2:
            return
        self._left -= 1
        if self.is_whole():
            self._killed, self._out_of_reach, self._sides, self._views = set(), set(), [], []
        self._note_views()
        [kind] = random.choices(list(_KINDS), list(_KINDS.values()))
        victim = random.choice([peer for peer in involved if peer in running] or running)
        if random.random() < 0.2:
            victim = running[0]
        others = [peer for peer in running if peer is not victim]
        if kind == "reset":
            self.note(kind, [victim, other := random.choice(others)])
            simulation.reset(victim, other)
            return
        if kind == "partition":
            self._split([victim, *random.sample(others, random.choice([0, len(running) // 2 - 1]))])
        else:
            (self._killed if kind == "kill" else self._out_of_reach).add(victim.number)
            self.kill(victim, silently=kind == "vanish")
            if random.random() < 0.4:
                simulation.join()
        if random.random() < 0.35:
            self.strike_again_within(frames=60)

    def _split(self, side: list[SimulatedPeer]) -> None:
        simulation, fabric = self._simulation, self._simulation.fabric
        if fabric.side is not None:
            return
        self.note("partition", side)
        simulation.partition(side)
        # Unnoticed; noticed by some links only; noticed; and for ever.
        lasts = self._random.choice([0.1, 0.8, 1.1, 3, None])
        if lasts is None or lasts > 0.5:
            self._sides.append({peer.number for peer in side})
        if lasts is not None:
            fabric.at(trio.current_time() + lasts * fabric.dead_after_s, self._heal)

    def _heal(self) -> None:
        self._after = ""
        self.note("heal", [])
        self._simulation.heal()

    def _note_views(self) -> None:
        for peer in self._simulation.running():
            view = {member.pid for member in peer.roster.members.values()}
            if view and view not in self._views:
                self._views.append(view)

    def excuses_lost_copies(self) -> bool:
        self._note_views()
        lost = self._killed | self._out_of_reach
        cut_off = sum(max(len(side), len(self._views[0] - side)) for side in self._sides)
        return len(lost) + cut_off >= min(_COPIES, *map(len, self._views))

    def excuses_no_majority(self) -> bool:
        return True
