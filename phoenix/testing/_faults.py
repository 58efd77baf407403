"""Crashes, resets and partitions at seeded moments.

Moments drawn from the clock would seldom fall inside a hand-off or a recovery. So faults also
follow the protocol's messages, the more likely the rarer a message's kind has been.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

import trio

from phoenix._transport.frame import ELECTION, PROTOCOL, Frame
from phoenix.testing._fabric import End

if TYPE_CHECKING:
    from phoenix.testing._simulation import SimulatedPeer, Simulation

_CLASS_NAME = re.compile(rb"phoenix[\w.]*:(\w+)", re.ASCII)
_CHANCE_AT_A_FIRST_MESSAGE = 0.03


@dataclass
class Fault:
    at_s: float
    kind: str  # kill, vanish, partition, heal or reset
    peers: list[int]  # by process
    after: str  # the kind of message that had just arrived, if any

    def __str__(self) -> str:
        return f"{self.at_s:.6f} s: {self.kind} {self.peers} {self.after and 'after '}{self.after}"


class Faults:
    """Kills one peer at a time, and starts another in its place. A job must survive all of it."""

    def __init__(self, simulation: Simulation, random: Random) -> None:
        self.history: list[Fault] = []
        self._simulation, self._random = simulation, random
        self._seen: Counter[str] = Counter()
        self._after = ""
        self._frames_to_go = 0

    async def run(self) -> None:
        fabric = self._simulation.fabric
        fabric.on_frame = self._on_frame
        while True:
            # The program's length is unknown, so the gaps grow with it.
            await trio.sleep(self._random.uniform(0, fabric.delay_s(100) + 2 * trio.current_time()))
            self._after = ""
            self.strike([])

    def strike(self, involved: list[SimulatedPeer]) -> None:
        members = [peer for peer in self._simulation.running() if peer.membership.is_member]
        if self.is_whole():
            self.kill(
                self._random.choice([peer for peer in involved if peer in members] or members)
            )
            self._simulation.join()
        elif len(self._simulation.running()) == 1:
            self._simulation.join()

    def strike_again_within(self, frames: int) -> None:
        self._frames_to_go = self._random.randint(1, frames)

    def is_whole(self) -> bool:
        """Whether the job has got over every fault, and has a peer to spare."""
        simulation = self._simulation
        members = [peer for peer in simulation.running() if peer.membership.is_member]
        numbers = {peer.number for peer in members}
        return sum(not peer.membership.is_leaving for peer in members) > 1 and all(
            simulation.lives[peer.number].membership.is_protected
            and {member.pid for member in peer.membership.roster.members.values()} == numbers
            for peer in members
        )

    def kill(self, peer: SimulatedPeer, *, silently: bool = False) -> None:
        self.note("vanish" if silently else "kill", [peer])
        self._simulation.crash(peer, silently=silently)

    def note(self, kind: str, peers: list[SimulatedPeer]) -> None:
        numbers = [peer.number for peer in peers]
        self.history.append(Fault(trio.current_time(), kind, numbers, self._after))

    def on_message(self, kind: str, involved: list[SimulatedPeer]) -> None:
        """`involved` are its sender and its receiver."""
        self._seen[kind] += 1
        self._frames_to_go -= 1
        chance = _CHANCE_AT_A_FIRST_MESSAGE / self._seen[kind]
        if not self._frames_to_go or self._random.random() < chance:
            self._after = kind
            self.strike(involved)

    def _on_frame(self, end: End, frame: Frame) -> None:
        found = _CLASS_NAME.search(frame.body[:120]) if frame.kind in (PROTOCOL, ELECTION) else None
        everyone = self._simulation.everyone
        involved = [everyone[end.address[1]], everyone[end.transport.address[1]]]
        self.on_message(found[1].decode() if found else "data", involved)
