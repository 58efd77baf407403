"""Brings the ranks of a resumable job to a consistent cut. There is no I/O here.

Each rank stops at the next top of its loop. A rank in mid-iteration may then wait for a message
from one that has stopped, so the stopped rank is released for one more iteration. The cut is found
when every rank has stopped and no message is in flight. As in Mattern's four-counter method, that
is believed only when two surveys in a row show the same counts, and the counts cancel.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from phoenix._resumable.supervision.messages import BLOCKED, HELD, PAUSED, RankReport

# How long a rank must poll, or be blocked, before a stopped rank is released for it. A rank that
# polls may only be computing, and one that is blocked may have a large message on its way.
# Releasing a paused rank in vain costs one iteration. Releasing a held rank ends the checkpoints in
# that loop, so the wait is longer.
_POLLING_S = {PAUSED: 0.02, HELD: 1.0}
_BLOCKED_S = {PAUSED: 0.02, HELD: 0.3}
# A report may not name the rank that is really awaited. So when no rank has done anything for this
# long, a stopped rank is released although nobody seems to need it.
_ALL_BLOCKED_S, _ALL_POLLING_S = 0.3, 10.0
# Releases can go round in a cycle. After this many, a random half of the needed ranks is released.
_RELEASES_BEFORE_CHANCE = 12


@dataclass
class _Quiet:
    """Since when a rank has shown the same counts."""

    counts: tuple[object, ...]
    since: float


class _Polling:
    """Tells a rank that keeps looking for a message or a file from one that looked and went on."""

    def __init__(self, polls: int, now: float) -> None:
        self._polls_before = self._polls = polls
        self._began_at = self._last_at = now

    def observe(self, polls: int, now: float) -> None:
        if polls == self._polls_before:
            self._began_at = now
        elif polls > self._polls:
            self._polls, self._last_at = polls, now

    def has_lasted(self, seconds: float, now: float) -> bool:
        """Whether the rank has polled for `seconds`, and seems to be polling still.

        It may sleep between polls, so it counts until it has been silent for as long as it polled.
        """
        lasted_s, silent_s = self._last_at - self._began_at, now - self._last_at
        return self._polls > self._polls_before + 1 and lasted_s >= max(seconds, silent_s)


class StallWatch:
    """Follows successive surveys, and says which stopped ranks others are waiting for."""

    def __init__(self, *, is_cautious: bool = False) -> None:
        """`is_cautious` is for a replay, in which a needless release may take a rank too far."""
        self._is_cautious = is_cautious
        self.is_quiet = False  # no message is in flight, and no rank has changed its state
        self.releases = 0
        self._reports: Sequence[RankReport] = ()
        self._quiet: dict[int, _Quiet] = {}
        self._polling: dict[int, _Polling] = {}
        self._has_seen_stop = False
        self._released_at: dict[int, int] = {}
        self._now = 0.0
        self._chance = random.Random(0)

    def observe(self, reports: Sequence[RankReport], now: float) -> None:
        is_same = [each.state for each in reports] == [each.state for each in self._reports]
        self.is_quiet = is_same and sum(each.sent - each.received for each in reports) == 0
        self._reports, self._now = reports, now
        for rank, each in enumerate(reports):
            counts = each.sent, each.received, each.stops, each.state in (PAUSED, HELD)
            has_changed = rank not in self._quiet or self._quiet[rank].counts != counts
            if has_changed:
                self._quiet[rank], self.is_quiet = _Quiet(counts, now), False
            # Polls from before any rank stopped do not show that a stopped one is needed.
            if has_changed or not self._has_seen_stop:
                self._polling[rank] = _Polling(each.polls, now)
            else:
                self._polling[rank].observe(each.polls, now)
        self._has_seen_stop |= any(each.state in (PAUSED, HELD) for each in reports)

    def is_cut(self, *, with_open_collectives: bool = False) -> bool:
        """Whether all ranks have stopped, in a state that can be saved or replaced."""
        return self.is_quiet and all(
            each.state in (PAUSED, HELD) and (with_open_collectives or not each.open_collectives)
            for each in self._reports
        )

    def ranks_to_release(self) -> list[int]:
        """Choose the stopped ranks that must go on, since others cannot until they do."""
        chosen = self._needed(PAUSED) or self._needed(HELD) or self._last_resort()
        if chosen:
            self.releases += 1
            if self.releases > _RELEASES_BEFORE_CHANCE:
                chosen = self._chance.sample(chosen, (len(chosen) + 1) // 2)
            self._released_at |= dict.fromkeys(chosen, self.releases)
        return sorted(chosen)

    def _needed(self, state: str) -> list[int]:
        """The ranks in `state` that some rank is waiting for."""
        reports = self._reports
        stopped = {rank for rank, each in enumerate(reports) if each.state == state}
        waiting = [rank for rank in range(len(reports)) if self._is_waiting(rank, state)]
        if not (stopped and waiting):
            return []
        awaited = {rank: self._awaited_by(reports[rank]) for rank in waiting}
        active = set(range(len(reports))) - set(waiting)
        if not self.is_quiet or any(reports[rank].state not in (PAUSED, HELD) for rank in active):
            # Others still run, so only a rank that waits for none of those is surely stalled.
            return list(
                {
                    other
                    for rank in waiting
                    if not reports[rank].awaits_any
                    and awaited[rank] <= stopped
                    and self._now - self._quiet[rank].since
                    >= _BLOCKED_S[HELD if self._is_cautious else state]
                    for other in awaited[rank]
                }
            )
        if named := stopped & set().union(*awaited.values()):
            return list(named)
        if any(reports[rank].awaits_any or not awaited[rank] for rank in waiting):
            # Any one rank may be enough, and each that goes on may be left waiting in its turn.
            # One with an unreceived message is likely to be behind. It is not always chosen, since
            # that message may be for a much later iteration.
            behind = {rank for rank in stopped if reports[rank].has_unreceived}
            if behind and (self.releases < _RELEASES_BEFORE_CHANCE or self._chance.random() < 0.75):
                stopped = behind
            return [self._longest_unreleased(stopped)]
        return []

    def _last_resort(self) -> list[int]:
        """One stopped rank, if all the others seem to wait only for each other.

        Either they do need a stopped rank, or they are deadlocked. A deadlock is reported only when
        every rank waits in MPI, so in both cases the stopped ranks must go on.
        """
        reports = self._reports
        stopped = {rank for rank, each in enumerate(reports) if each.state in (PAUSED, HELD)}
        others = set(range(len(reports))) - stopped
        if not (self.is_quiet and stopped and others):
            return []
        patience_s = _ALL_BLOCKED_S if all(reports[n].stuck for n in others) else _ALL_POLLING_S
        quiet_s = self._now - max(self._quiet[rank].since for rank in others)
        if quiet_s < patience_s or not all(self._is_waiting(rank, HELD) for rank in others):
            return []
        return [self._longest_unreleased(stopped)]

    def _longest_unreleased(self, ranks: set[int]) -> int:
        return min(ranks, key=lambda rank: (self._released_at.get(rank, 0), rank))

    def _is_waiting(self, rank: int, for_state: str) -> bool:
        """Whether `rank` seems to need another. `for_state` is that of the rank to be released."""
        report = self._reports[rank]
        if report.state in (PAUSED, HELD):
            return bool(report.open_collectives)
        patience_s = _POLLING_S[HELD if self._is_cautious else for_state]
        return report.state == BLOCKED or self._polling[rank].has_lasted(patience_s, self._now)

    def _awaited_by(self, report: RankReport) -> set[int]:
        """The ranks that `report` names, and those that have not begun its open collectives."""
        behind = {
            rank
            for rank, other in enumerate(self._reports)
            for context, number in report.open_collectives.items()
            if other.collectives.get(context, number + 1) <= number
        }
        return behind if report.state in (PAUSED, HELD) else behind | set(report.awaited)
