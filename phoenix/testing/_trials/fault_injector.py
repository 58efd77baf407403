"""Faults without mercy, and the record of them that the judge needs.

Faults come in *bursts*. One lasts until the job is whole again, and may strike its recovery.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

import trio

from phoenix.testing._faults import Faults
from phoenix.testing._trials.checker import COPIES, Burst

if TYPE_CHECKING:
    from phoenix.testing._simulation import SimulatedPeer, Simulation

_KINDS = {"kill": 10, "vanish": 2, "partition": 4, "reset": 2}


class Havoc(Faults):
    def __init__(self, simulation: Simulation, random: Random) -> None:
        super().__init__(simulation, random)
        self._left = random.choice([1, 1, 2, 2, 3, 4, 6])
        # Or most faults would come before there is anything to lose.
        self._checkpoints_first = random.choice([0, 1, 1, 1, 2, 2, 3])
        self.burst = Burst()

    def on_message(self, kind: str, involved: list[SimulatedPeer]) -> None:
        if self._checkpoints_first:
            manifest = involved[1].membership.replicas.manifest
            if manifest is None or manifest.number < self._checkpoints_first:
                return
            self._checkpoints_first = 0
            self.strike_again_within(frames=80)
        super().on_message(kind, involved)

    def strike(self, involved: list[SimulatedPeer]) -> None:
        simulation, random = self._simulation, self._random
        running = simulation.running()
        staying = [
            peer for peer in running if peer.membership.is_member and not peer.membership.is_leaving
        ]
        if self._checkpoints_first or not self._left or len(running) < 2:
            return
        if len(staying) < 2 and random.random() < 0.9:
            return
        self._left -= 1
        if self.is_whole() and simulation.fabric.side is None:
            self.burst = Burst()
        burst = self.burst
        if not (burst.killed or burst.vanished or burst.sides):
            burst.copies = copies_landed(simulation)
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
            (burst.killed if kind == "kill" else burst.vanished).add(victim.number)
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
            self.burst.sides.append({peer.number for peer in side})
        self.burst.is_ragged |= lasts == 0.8
        if lasts is not None:
            fabric.at(trio.current_time() + lasts * fabric.dead_after_s, self._heal)

    def _heal(self) -> None:
        self._after = ""
        self.note("heal", [])
        self._simulation.heal()

    def _note_views(self) -> None:
        for peer in self._simulation.running():
            roster = peer.membership.roster
            if peer.membership.is_dismissed or not peer.membership.has_vote:
                self.burst.voteless.add(peer.number)
            staying = [
                each.pid for each in roster.members.values() if each.id not in roster.leaving
            ]
            for view in ([each.pid for each in roster.members.values()], staying):
                if view and view not in self.burst.views:
                    self.burst.views.append(view)


def copies_landed(simulation: Simulation) -> int:
    """The fewest copies of any part that is still being copied."""
    for peer in simulation.running():
        leader = peer.membership.coordinator
        if leader and leader.saving and (kept := leader.saving.kept) and kept.coming:
            return min(len(kept.holders[part]) for part, _ in kept.coming)
    return COPIES
