"""Checks the guarantees on what all the peers of a simulation send and receive.

It stands outside the job: it learns of each message from the sender and from the receiver, and
shares no code with routing. `Simulation` itself checks that no vp has two owners, and that no job
hangs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import trio

from phoenix._runtime.current import PEER
from phoenix._space.vpset import VpSet
from phoenix.testing._simulation import Simulation

# Far longer than any journey over the simulated wires, and far shorter than a peer's long pause.
PROMPT_S = 0.5


@dataclass
class Letter:
    sender: int
    phase: int
    dest: int | VpSet
    undelivered: VpSet
    is_due: bool = False  # the send returned on a member, so it must arrive
    receivers: list[int] = field(default_factory=list)


class Audit:
    def __init__(self, simulation: Simulation) -> None:
        self.letters: list[Letter] = []
        self.counts: dict[int, int] = {}  # deliveries, by vp
        self.settled = True  # no vp has moved, or will
        self._violate = simulation.violate
        self._latest: dict[tuple[int, int], int] = {}  # by sender and vp
        self._dropped_before = 0

    def post(self, dest: int | VpSet) -> int:
        """The number of a message that the calling peer is about to send."""
        peer = PEER.get()
        target = dest if isinstance(dest, VpSet) else VpSet.of([dest])
        self.letters.append(Letter(peer.me, peer.calls.finished, dest, target))
        return len(self.letters) - 1

    def posted(self, number: int) -> None:
        self.letters[number].is_due = PEER.get().membership.is_active

    def receive(self, dest: int | VpSet, number: int) -> None:
        peer, letter = PEER.get(), self.letters[number]
        covered = dest if isinstance(dest, VpSet) else VpSet.of([dest])
        if not covered <= peer.holdings.owned:
            self._violate(f"exactly once: peer {peer.me} got {letter} for vps that it does not own")
        if not covered or not covered <= letter.undelivered:
            kind = "broadcast" if isinstance(dest, VpSet) else "exactly once"
            self._violate(f"{kind}: {letter} reached {dest} twice, or without being sent there")
        letter.undelivered -= covered
        if letter.phase > peer.calls.finished:
            self._violate(f"order: peer {peer.me} got {letter} in phase {peer.calls.finished}")
        if isinstance(dest, int):
            if self._latest.get((letter.sender, dest), -1) > number:
                self._violate(f"order: {letter} was overtaken")
            self._latest[letter.sender, dest] = number
            self.counts[dest] = self.counts.get(dest, 0) + 1
        elif self.settled and peer.me in letter.receivers:
            self._violate(f"broadcast: peer {peer.me} got {letter} in two parts")
        letter.receivers.append(peer.me)

    def drop_before(self, phase: int) -> None:
        self._dropped_before = max(self._dropped_before, phase)

    def missing(self, before_phase: int) -> list[Letter]:
        return [
            letter
            for letter in self.letters
            if letter.is_due
            and letter.undelivered
            and self._dropped_before <= letter.phase < before_phase
        ]

    def expect_all_delivered(self, before_phase: int) -> None:
        for letter in self.missing(before_phase):
            kind = "broadcast" if isinstance(letter.dest, VpSet) else "exactly once"
            self._violate(f"{kind}: {letter} was lost")

    def expect(self, guarantee: str, found: Any, expected: Any) -> None:
        if found != expected:
            self._violate(f"{guarantee}: found {found!r}, and expected {expected!r}")

    @contextmanager
    def no_moves(self) -> Iterator[None]:
        holdings = PEER.get().holdings
        before = holdings.owned
        yield
        self.expect("safe points", holdings.owned, before)

    @contextmanager
    def promptly(self, guarantee: str) -> Iterator[None]:
        started = trio.current_time()
        yield
        if trio.current_time() - started > PROMPT_S:
            self._violate(f"{guarantee}: waited for {trio.current_time() - started:.2f} s")
