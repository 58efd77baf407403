"""Searches for a consistent cut: a moment at which all ranks can be saved. There is no I/O here.

While a checkpoint is wanted, each rank pauses at its next step boundary. A rank in mid-step may
need a message from one that has paused, and then the job stalls. A *survey* collects the status of
every rank, and `CutSearch` turns it into an order:

- Only the ranks that are waited for take another step. Most programs so end up with every
  rank at a boundary, and nothing need be assumed about their steps.
- Many ranks that talk only to their neighbours drift several steps apart. They are all told at
  once to catch up with the furthest, since a survey for each step would cost more than the steps.
- If every such step leaves another rank waiting, ranks keep *journals* (logs of a step's messages,
  from which the step can be run again) and are saved in mid-step.
- If that fails too, the checkpoint is given up.

An order is safe whenever it arrives, since each peer checks for itself that its ranks can be saved.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The search turns to journals once the furthest waiting rank is this many steps beyond where the
# furthest was at the first stall. Ranks that merely had to catch up would have stopped by then.
_CATCH_UP_STEPS = 3
# For this many surveys at the start, releasing a paused rank that is waited for also releases every
# paused rank that has finished as many steps as a waiting one. Ranks that run in lockstep would
# otherwise be released one survey at a time.
_LEVELLING_SURVEYS = 3
# With more ranks than this, those first surveys may order ranks that have drifted to catch up.
_FEW_RANKS = 64
# A survey is fruitless if it finds the same ranks waiting in the same steps as the one before.
# After these numbers of them in a row, the search stops preferring to release ranks that are
# behind, turns to journals, and gives up.
_FRUITLESS_TO_TRY_ALL, _FRUITLESS_TO_JOURNAL, _FRUITLESS_TO_GIVE_UP = 3, 5, 8


@dataclass
class RankStatus:
    """What one rank reports while a checkpoint is wanted: its progress, and whom it waits for.

    The fields with defaults are set only if the rank cannot be saved as it is.
    """

    rank: int
    steps: int
    is_paused: bool
    is_savable: bool  # without a journal
    has_journal: bool = False
    has_sent: bool = False  # since its journal began
    is_polling: bool = False  # it has looked for a message and gone on without it
    is_slow: bool = False  # it made an earlier checkpoint fail, so it now journals every step
    needs: list[int] = field(default_factory=list)  # it waits for each of these world ranks
    # It waits for any one rank of each of these communicators, which are given by context id.
    needs_any: list[str] = field(default_factory=list)

    def as_tuple(self) -> tuple[Any, ...]:
        """The arguments that make this status again, which are much quicker to send than it is."""
        if self.is_savable:
            return self.rank, self.steps, self.is_paused, True
        return tuple(vars(self).values())


@dataclass
class TakeSteps:
    """An order for these paused ranks to take more steps."""

    ranks: list[int]
    steps: int
    with_journals: bool


@dataclass
class CatchUp:
    """An order for each rank that has taken at least `least` steps to pause only after `steps`."""

    least: int
    steps: int


@dataclass
class SaveByJournal:
    """An order to save each rank that is in mid-step as its last boundary plus a message log."""


@dataclass
class GiveUpCut:
    """An order to give up this attempt at a checkpoint."""

    slow: list[int]  # these should keep a journal of every step, for the next attempt
    warning: str = ""


class CutSearch:
    """Decides what ranks do next, during one attempt at a checkpoint."""

    def __init__(self, size: int) -> None:
        self._patience = 4 * size + 16  # surveys to try without journals, and again with them
        self._surveys = 0
        self._journals_since: int | None = None
        self._first_front: int | None = None  # the furthest waiting rank's steps at the first stall
        self._waiting: set[tuple[int, int]] = set()
        self._fruitless = 0
        self._released_at: dict[int, int] = {}

    def decide(
        self, statuses: list[RankStatus], members: Mapping[str, Sequence[int]], is_stalled: bool
    ) -> TakeSteps | CatchUp | SaveByJournal | GiveUpCut | None:
        """Return what the ranks should do next, given every unfinished rank's status.

        None means to go on waiting. `is_stalled` says that no rank can run. If it is False, the
        statuses were collected because a rank is polling for a message. `members` has the world
        ranks of each communicator that a status names.
        """
        unsaved = [each for each in statuses if not each.is_savable]
        waiting = [each for each in unsaved if is_stalled or each.is_polling or each.needs]
        if not waiting:
            return None
        before, self._waiting = self._waiting, {(each.rank, each.steps) for each in waiting}
        fruitless = self._fruitless + 1 if before == self._waiting else 0
        self._fruitless = fruitless if is_stalled else min(fruitless, _FRUITLESS_TO_TRY_ALL)
        if is_stalled:
            self._consider_journals(waiting)
            may_replay = self._journals_since is not None
            if all(each.has_journal and (may_replay or not each.has_sent) for each in waiting):
                return SaveByJournal()
            if self._fruitless >= _FRUITLESS_TO_GIVE_UP or (
                self._journals_since is not None
                and self._surveys > self._journals_since + self._patience
            ):
                return self._give_up([each for each in waiting if not each.has_journal])
        self._surveys += 1
        is_early = self._surveys <= _LEVELLING_SURVEYS and self._journals_since is None
        if is_stalled and is_early and (order := _catch_up(statuses, waiting)):
            return order
        ranks = self._ranks_to_release(
            waiting, {each.rank: each for each in statuses if each.is_paused}, members
        )
        if not ranks:
            return GiveUpCut([]) if is_stalled else None  # a deadlock, or a wait for another peer
        self._released_at |= dict.fromkeys(ranks, self._surveys)
        steps = 1 << max(self._fruitless - 1, 0) if is_stalled else 1
        return TakeSteps(ranks, steps, self._journals_since is not None)

    def _consider_journals(self, waiting: list[RankStatus]) -> None:
        """Have ranks log their steps, if more steps seem unlikely to bring all to a boundary."""
        front = max(each.steps for each in waiting)
        if self._first_front is None:
            self._first_front = front
        if self._journals_since is None and (
            front >= self._first_front + _CATCH_UP_STEPS
            or self._fruitless >= _FRUITLESS_TO_JOURNAL
            or self._surveys > self._patience
        ):
            self._journals_since = self._surveys

    def _ranks_to_release(
        self,
        waiting: list[RankStatus],
        paused: dict[int, RankStatus],
        members: Mapping[str, Sequence[int]],
    ) -> list[int]:
        """Choose the paused ranks that should take a step.

        Ranks that are waited for by name come first. For a receive from any rank, the search tries
        ranks at the waiter's step, or else ever more of the others, least recently released first.
        """
        needed = {rank for each in waiting for rank in each.needs if rank in paused}
        if self._surveys <= _LEVELLING_SURVEYS:
            # In lockstep all these would be asked for in turn, each in a survey of its own.
            levels = {each.steps for each in waiting if each.needs and not each.is_paused}
            needed |= {rank for rank, each in paused.items() if needed and each.steps in levels}
        if needed:
            return sorted(needed)
        named = {id for each in waiting for id in each.needs_any}
        candidates = {rank for id in named for rank in members[id] if rank in paused}
        # One rank may be enough, and each rank that starts a step may itself be left waiting.
        turns = sorted(candidates, key=lambda rank: (self._released_at.get(rank, 0), rank))
        levels = {each.steps for each in waiting if each.needs_any}
        if level := [rank for rank in turns if paused[rank].steps in levels]:
            return level
        if self._fruitless < _FRUITLESS_TO_TRY_ALL:
            front = max(levels, default=0)
            turns = [rank for rank in turns if paused[rank].steps < front] or turns
        return turns[: 4**self._fruitless] or [each.rank for each in waiting if each.is_paused]

    def _give_up(self, culprits: list[RankStatus]) -> GiveUpCut:
        """Return the order to abandon this checkpoint, because `culprits` cannot be saved.

        They will log every step from now on. The order has a warning for the user unless that may
        help, which is when they were stuck in the same steps and were not yet logging every step.
        """
        ranks = [each.rank for each in culprits]
        if self._fruitless and not any(each.is_slow for each in culprits):
            return GiveUpCut(ranks)
        return GiveUpCut(
            ranks,
            f"the ranks are never all between steps at once, and rank {min(ranks)} cannot be saved "
            "in mid-step: its step polls, uses stores or P_send, receives too much, or is too long",
        )


def _catch_up(statuses: list[RankStatus], waiting: list[RankStatus]) -> CatchUp | None:
    """Return an order to catch up, if many ranks seem to have drifted apart in a common loop.

    In such a loop a rank waits for one that is in the same step or the one before, so their counts
    of steps form an unbroken run. A rank below that run keeps a pace of its own, and is left alone.
    """
    steps = {each.rank: each.steps for each in statuses}
    if len(steps) <= _FEW_RANKS:
        return None
    for each in waiting:
        lags = (each.steps - steps.get(rank, each.steps) for rank in each.needs)
        if not each.needs or not all(0 <= lag <= 1 for lag in lags):
            return None
    levels = set(steps.values())
    least = front = max(each.steps for each in waiting)
    while least - 1 in levels:
        least -= 1
    return CatchUp(least, front + 1) if least < front else None
