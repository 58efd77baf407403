"""Finds the moment at which every peer is idle and nothing is in flight.

Peers push an Idle report when they have been idle for a moment. When all have, and their counts of
frames cancel out, a probe asks each whether its report has held ever since. If all have, then all
held at the instant when the probe was sent.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from phoenix._protocol import messages as m
from phoenix._protocol.roster import Roster

_WAITS_SHOWN = 40


@dataclass
class Quiet:
    reports: dict[int, m.Idle] = field(default_factory=dict)
    round: int = 0
    unanswered: set[int] | None = None  # None: no probe is out

    def report(self, peer: int, idle: m.Idle) -> None:
        self.reports[peer] = idle
        self.disturb()

    def answer(self, peer: int, still: m.Still) -> None:
        if not still.unchanged:
            self.forget(peer)
        elif still.round == self.round and self.unanswered is not None:
            self.unanswered.discard(peer)

    def forget(self, peer: int) -> None:
        self.reports.pop(peer, None)
        self.disturb()

    def disturb(self) -> None:
        """The lead has said something that may wake a peer, so a probe that is out is void."""
        self.unanswered = None

    @property
    def confirmed(self) -> bool:
        return self.unanswered is not None and not self.unanswered

    @property
    def all_resting(self) -> bool:
        return all(idle.resting for idle in self.reports.values())

    def probe(self, members: Collection[int]) -> list[m.Effect]:
        if self.unanswered is not None or len(self.reports) < len(members):
            return []
        reports = self.reports.values()
        if sum(idle.balance for idle in reports):
            return []
        if not self.all_resting and any(idle.waits is None for idle in reports):
            return []
        self.round += 1
        self.unanswered = set(members)
        return [(tuple(members), m.Probe(self.round))]


def deadlock_report(reports: dict[int, m.Idle], roster: Roster) -> str:
    lines = [
        f"  {roster.name(peer)}: {wait}"
        for peer, idle in sorted(reports.items())
        for wait in idle.waits or ()
    ]
    if len(lines) > _WAITS_SHOWN:
        lines[_WAITS_SHOWN:] = [f"  and {len(lines) - _WAITS_SHOWN} more"]
    return "\n".join(["deadlock: every peer waits and no message is in flight", *lines])
