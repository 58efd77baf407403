"""Brings this peer's ranks to a state in which a checkpoint can save them.

While a checkpoint is wanted, every rank pauses at its next step boundary. If that stalls the job,
the peer that holds vp 0 acts as the *coordinator*. It surveys all ranks, asks `CutSearch` what to
do, and sends the order to every peer. This file does the messaging, and `consistent_cut` decides.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import trio

from phoenix._comm.async_driver import CONTROL, WORLD
from phoenix._comm.groups import Group, unpack_members
from phoenix._ranks.consistent_cut import (
    CatchUp,
    CutSearch,
    GiveUpCut,
    RankStatus,
    SaveByJournal,
    TakeSteps,
)
from phoenix._runtime.work import Call
from phoenix._space import rank_homes
from phoenix._space.vpset import SPACE, VpSet

_COORDINATOR_VP = 0
# A rank that polls for a message never lets the job stall, so it asks for surveys itself. It may
# not really need the message, so it asks ever less often, until the interval outlasts its step.
_FIRST_PAUSE_S, _PAUSE_GROWTH = 0.005, 1.3


class PausableRank(Protocol):
    """What `Quiescer` needs in order to pause a rank and resume it. `RankTask` implements it."""

    @property
    def has_journal(self) -> bool: ...

    def is_savable(self) -> bool: ...

    def stays_savable(self) -> bool: ...

    def status(self) -> RankStatus: ...

    def allow(self, steps: int) -> None: ...

    def catch_up(self, least: int, steps: int) -> None: ...

    def journal_every_step(self) -> None: ...


class Quiescer:
    """Pauses this peer's ranks for a checkpoint, in concert with the other peers.

    The peers' messages to each other are (CONTROL, subject, *details).
    """

    def __init__(
        self, call: Call, tasks: Mapping[int, PausableRank], size: int, groups: Mapping[str, Group]
    ) -> None:
        """`tasks` and `groups` are live views of this peer's ranks, and of their communicators."""
        self.is_held = False  # a checkpoint is wanted
        self.with_journals = False  # ranks that take a step must keep a journal of it
        self.paused: set[PausableRank] = set()
        self._doubtful: set[PausableRank] = set()  # those paused ranks that may not be savable
        self._call, self._tasks, self._size, self._groups = call, tasks, size, groups
        self._may_use_journals = False
        self._pause_s = self._ask_at = 0.0
        # Only the coordinator uses the rest.
        self._search = CutSearch(size)
        self._survey = 0
        self._is_stalled = False
        self._statuses: list[RankStatus] = []
        self._members: dict[str, Sequence[int]] = {WORLD: range(size)}  # by context id
        self._unanswered_vps = 0

    # For the scheduler.

    def hold(self, on: bool) -> None:
        """Make ranks pause between steps for a checkpoint if `on`, and otherwise let them run."""
        self.is_held = on
        self.with_journals = self._may_use_journals = False
        self._search, self._unanswered_vps = CutSearch(self._size), 0
        self._pause_s = _FIRST_PAUSE_S
        self._ask_at = trio.current_time() + self._pause_s
        for task in self._tasks.values():
            task.allow(0)

    def is_at_rest(self) -> bool:
        """Whether every rank here can be saved now."""
        if len(self.paused) >= len(self._tasks):
            tasks: Iterable[PausableRank] = self._doubtful
        elif self._may_use_journals:
            tasks = self._tasks.values()
        else:
            return False
        return all(
            (self._may_use_journals and task.has_journal) or task.is_savable() for task in tasks
        )

    def changed(self) -> None:
        """Tell the runtime to ask `is_at_rest` again, if the answer could be yes."""
        if self.is_held and (self._may_use_journals or len(self.paused) >= len(self._tasks)):
            self._call.rested()

    def stalled(self) -> None:
        """Handle a stall: no rank in the job can run, yet some cannot be saved.

        The peer that holds vp 0 asks for every rank's status, to decide which should take more
        steps.
        """
        if _COORDINATOR_VP in self._call.held:
            self._begin_survey(is_stalled=True)

    def deliver(self, dest: int | VpSet, message: tuple[Any, ...]) -> None:
        match message[1:]:
            case ("survey", number) if isinstance(dest, VpSet):
                statuses = [task.status() for task in self._tasks_in(dest)]
                named = {id for status in statuses for id in status.needs_any} - {WORLD}
                groups = {id: self._groups[id].saved for id in sorted(named)}
                fields = [status.as_tuple() for status in statuses]
                answer = CONTROL, "statuses", number, dest.size, fields, groups
                self._call.post(_COORDINATOR_VP, answer)
            case ("ask",) if self.is_held and not self._unanswered_vps:
                self._begin_survey(is_stalled=False)
            case ("statuses", number, vps, statuses, groups):
                if number == self._survey and self._unanswered_vps:
                    self._statuses += [RankStatus(*fields) for fields in statuses]
                    self._members |= {id: unpack_members(each) for id, each in groups.items()}
                    self._unanswered_vps -= vps
                    if not self._unanswered_vps:
                        self._decide()
            case ("go", ranks, steps, with_journals) if self.is_held:
                self._may_use_journals, self.with_journals = False, with_journals
                for task in self._tasks_in(dest, set(ranks)):
                    task.allow(steps)
            case ("catch up", least, steps) if self.is_held:
                self._may_use_journals = False
                for task in self._tasks_in(dest):
                    task.catch_up(least, steps)
            case ("cut",) if self.is_held:
                self._may_use_journals = True
                self.changed()
            case ("slow", ranks):
                for task in self._tasks_in(dest, set(ranks)):
                    task.journal_every_step()

    # For the ranks' tasks.

    def pause(self, task: PausableRank) -> None:
        self.paused.add(task)
        if not task.stays_savable():
            self._doubtful.add(task)
        self.changed()

    def unpaused(self, task: PausableRank) -> None:
        self.paused.discard(task)
        self._doubtful.discard(task)

    def polled(self) -> None:
        """Note that a rank on this peer polled for a message that had not come.

        Its sender may be paused for the checkpoint, so the coordinator is asked to collect every
        rank's status and let that sender go on. The requests are spaced out, at ever longer
        intervals.
        """
        if (now := trio.current_time()) >= self._ask_at:
            self._pause_s *= _PAUSE_GROWTH
            self._ask_at = now + self._pause_s
            self._call.post(_COORDINATOR_VP, (CONTROL, "ask"))

    def _tasks_in(self, vps: int | VpSet, among: set[int] | None = None) -> list[PausableRank]:
        assert isinstance(vps, VpSet)
        return [
            self._tasks[rank]
            for rank in rank_homes.living_in(vps, self._size)
            if rank in self._tasks and (among is None or rank in among)
        ]

    # The coordinator.

    def _begin_survey(self, *, is_stalled: bool) -> None:
        self._survey += 1
        self._is_stalled, self._statuses, self._unanswered_vps = is_stalled, [], SPACE
        self._tell_all("survey", self._survey)

    def _decide(self) -> None:
        match self._search.decide(self._statuses, self._members, self._is_stalled):
            case TakeSteps(ranks, steps, with_journals):
                self._tell_all("go", ranks, steps, with_journals)
            case CatchUp(least, steps):
                self._tell_all("catch up", least, steps)
            case SaveByJournal():
                self._tell_all("cut")
            case GiveUpCut(slow, warning):
                self._tell_all("slow", slow)
                self._call.decline(warning)

    def _tell_all(self, *message: object) -> None:
        self._call.post(VpSet.all(), (CONTROL, *message))
