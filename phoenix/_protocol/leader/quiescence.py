"""Quiescence detection: finds a moment at which every peer is idle and no message is in flight.

Quiescence ends a `messages()` loop, and ends the job after `main` has returned everywhere. If some
peer is blocked on anything else at that moment, the job is deadlocked.

The method is termination detection by counting messages, in two waves:

1. A peer that has been idle for a moment sends an IdleReport, with the number of frames that it has
   sent minus the number that it has received. The leader waits until it has a report from every
   member and the numbers add up to zero.
2. That is not yet proof, because the reports were made at different times. A peer may have been
   woken after its report, and an uncounted receive can cancel out an uncounted send. So the leader
   sends an IdleProbe, which asks each peer whether it has done anything since its report.

If no peer has, then all the reports were true at the instant when the probe was sent. At that
instant every peer was idle and every frame sent had been received, so nothing could wake a peer
again.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from phoenix._protocol import messages as m
from phoenix._protocol.roster import Roster

_WAITS_SHOWN = 40


@dataclass
class QuiescenceDetector:
    """The leader's state for quiescence detection: the idle reports, and the probe that is out."""

    reports: dict[int, m.IdleReport] = field(default_factory=dict)  # each peer's latest
    round: int = 0  # numbers the probes, so that an answer to an old one does not count
    unanswered: set[int] | None = None  # who has yet to answer; None if no probe is out

    def report(self, peer: int, idle: m.IdleReport) -> None:
        self.reports[peer] = idle
        self.cancel_probe()

    def answer(self, peer: int, still: m.IdleProbeReply) -> None:
        """Count a peer's answer to the probe, or discard its report if it has been active since."""
        if not still.unchanged:
            self.forget(peer)
        elif still.round == self.round and self.unanswered is not None:
            self.unanswered.discard(peer)

    def forget(self, peer: int) -> None:
        self.reports.pop(peer, None)
        self.cancel_probe()

    def cancel_probe(self) -> None:
        """Abandon the probe that is out, because something has happened that may wake a peer."""
        self.unanswered = None

    @property
    def confirmed(self) -> bool:
        """Whether every member has answered the current probe, so that the job is quiescent."""
        return self.unanswered is not None and not self.unanswered

    @property
    def all_resting(self) -> bool:
        """Whether every peer that has reported is only waiting for messages() or the job to end."""
        return all(idle.resting for idle in self.reports.values())

    def probe(self, members: Collection[int]) -> list[m.Effect]:
        """Ask every member whether it is still idle, if their reports suggest that all are.

        Nothing is sent if a probe is already out. The reports must allow one of two conclusions.
        Either every peer is waiting for the job-wide call to end, or every peer can be woken only
        by a message, which is a deadlock. A peer that has a timer running, for example, can wake by
        itself.
        """
        if self.unanswered is not None or len(self.reports) < len(members):
            return []
        reports = self.reports.values()
        if sum(idle.balance for idle in reports):
            return []
        if not self.all_resting and any(idle.waits is None for idle in reports):
            return []
        self.round += 1
        self.unanswered = set(members)
        return [(tuple(members), m.IdleProbe(self.round))]


def deadlock_report(reports: dict[int, m.IdleReport], roster: Roster) -> str:
    """Return the text of the deadlock error, which lists what each peer's tasks wait for."""
    lines = [
        f"  {roster.name(peer)}: {wait}"
        for peer, idle in sorted(reports.items())
        for wait in idle.waits or ()
    ]
    if len(lines) > _WAITS_SHOWN:
        lines[_WAITS_SHOWN:] = [f"  and {len(lines) - _WAITS_SHOWN} more"]
    return "\n".join(["deadlock: every peer waits and no message is in flight", *lines])
