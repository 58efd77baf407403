"""The protocol that starts, checkpoints and restarts the ranks. There is no I/O or clock here.

The coordinator runs on the peer that holds rank 0. Its life is a series of epochs, and `_epoch`
tells the story of one:

1. Kill every rank, and wait until none is about to move.
2. Start new processes, put the files back, and run the script.
3. For each link of the checkpoint, wait until all ranks have replayed to it, and have them jump.
4. Survey the ranks from time to time, and take a checkpoint when one is asked for.

A crash ends the epoch at once. A move ends it just after a checkpoint, so that no work is lost. The
steps are generators, which yield when they must wait for an answer or for the time.
"""

import math
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from phoenix._protocol.messages import Message
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.cut_search import StallWatch

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]

CRASHES_TO_GIVE_UP = 3
# Each link is a whole snapshot, so a chain may not grow without bound.
MOST_LINKS = 16

_SETTLING_S = 0.03  # changes that come within this time share one restart
_QUICKEST_SURVEY_S, _SLOWEST_SURVEY_S = 0.002, 0.5
_SLOWEST_SURVEY_WITH_STOPS_S = 0.05
_FIRST_PATIENCE_S = 2.0  # for a cut, while some ranks are paused; it doubles when it runs out
_RETRY_S = 1.0
# Copying a checkpoint keeps the peers busy, so it waits while the ranks restart and connect.
# The first limit keeps a long set-up from leaving the snapshots without copies.
_LONGEST_RESTART_S, _CONNECTING_S = 10.0, 0.25
_OUTSIDE_LOOPS_S = 2.0  # a warning waits this long, since the other ranks may be about to finish


# What the coordinator asks its peer to do.


@dataclass
class SendOrder:
    """Send `order` to these ranks."""

    ranks: Sequence[int]
    epoch: int
    order: Message


@dataclass
class AskForCheckpoint:
    """The ranks' snapshots are newer than the job's checkpoint, so ask the leader for another."""

    paused_s: float = field(default=0.0, compare=False)  # for which the snapshots paused the ranks


@dataclass
class EndJob:
    """End the job. A `status` of 0 means that every rank has finished."""

    status: int
    cause: str = ""


@dataclass
class PrintLines:
    """Write these lines to the standard output."""

    lines: list[str]


CoordinatorEffect: TypeAlias = (
    SendOrder | AskForCheckpoint | EndJob | PrintLines | r.ShowLine | r.RanksRecover
)


@dataclass
class RanksRecord:
    """What the coordinator remembers. It moves with rank 0, and is saved in checkpoints."""

    epoch: int = 0
    number: int = 0  # of the newest snapshot that all ranks have, or 0
    links: int = 0  # in the chain that it ends
    # The hosts at the first start. They decide the result of Split_type, so they never change.
    hosts: list[str] = field(default_factory=list)
    # For each of the job's checkpoints that may still be restored, the number of its snapshot.
    checkpoints: dict[int, int] = field(default_factory=dict)
    oldest: int = 0  # the oldest snapshot in any of those; the undo data before it may be dropped
    is_recovering: bool = False  # the ranks start from a checkpoint, after a crash or a stop


class RankCoordinator:
    """Drives `size` ranks. Call `handle` and `advance`, and carry out what `advance` returns."""

    def __init__(self, size: int, record: RanksRecord, *, recovers: bool, roll_back_phases: int):
        self.record = record
        self.notes: dict[int, r.FileNotes] = {}  # the peer keeps these up to date
        self.wake_at = -math.inf  # when to call `advance` if no message comes
        self.has_stopped = False  # `stop_for_good` is done: the ranks are saved and dead
        self._size, self._recovers, self._roll_back_phases = size, recovers, roll_back_phases
        self._is_due = False  # a checkpoint has been asked for
        self._is_stopping = False
        self._crashes: Counter[int] = Counter()  # by rank, since the last snapshot
        self._warnings: set[str] = set()
        self._patience_s = _FIRST_PATIENCE_S
        self._effects: list[CoordinatorEffect] = []
        self._now = 0.0
        self._paused_at = 0.0  # when the first rank paused for the latest cut
        self._restarting_until = math.inf  # finite only while checkpoints wait for a restart
        self._begin_epoch()

    @property
    def has_news(self) -> bool:
        """Whether the ranks have snapshots that are in no checkpoint yet."""
        return self.record.number > max(self.record.checkpoints.values(), default=0)

    @property
    def is_restarting(self) -> bool:
        """Whether to decline a checkpoint. If there is news, AskForCheckpoint will follow."""
        return self._restarting_until < math.inf

    def request_snapshots(self) -> None:
        if not self._is_due:
            self._is_due = self._is_woken = True

    def stop_for_good(self) -> None:
        """Take a last snapshot and kill the ranks, because every peer is leaving."""
        if not self._is_stopping:
            self._is_stopping = True
            self._restart_soon()

    def handle(self, rank: int, epoch: int, message: Message) -> None:
        if epoch != self.record.epoch:
            return
        match message:
            case r.RankCrashed(cause):
                self._note_crash(rank, cause)
            case r.RankWanted():
                self._restart_soon()
            case r.RankChanged():
                self._is_woken = True
            case _:
                self._answers[rank] = message

    def advance(self, now: float) -> list[CoordinatorEffect]:
        self._now, self.wake_at = now, math.inf
        while next(self._steps, "ended") is not None:
            self._begin_epoch()
        if now >= self._restarting_until:
            self._restarting_until = math.inf
            if self.has_news:
                self._effects.append(AskForCheckpoint())
        self.wake_at = min(self.wake_at, self._restarting_until)
        effects, self._effects = self._effects, []
        return effects

    # Epochs.

    def _begin_epoch(self) -> None:
        self.record.epoch += 1
        self._answers: dict[int, Any] = {}
        self._is_live = False  # the replay is over, so killing the ranks would lose work
        self._must_restart = False  # end the epoch after the next snapshot
        self._is_woken = False  # there is news, so the next survey should not wait
        self._retry_at = self._now  # no snapshot is tried before this, unless all ranks are held
        self._changed_at = self._now  # surveys are frequent just after this time
        self._outside_since = math.inf  # some ranks have been in a loop, and others in none
        self._refused_since = math.inf  # every snapshot since then has been refused
        self._at_jump: list[r.RankReport] = []  # the reports before the replay's latest jump
        self._last_tried = self.record.number  # of the latest snapshot that was ordered
        self._steps = self._epoch()

    def _restart_soon(self) -> None:
        """End the epoch: at once if no work would be lost, and otherwise after a snapshot."""
        if self._is_live:
            self._must_restart = self._is_woken = True
            self._retry_at, self._refused_since = self._now, math.inf
        else:
            self._begin_epoch()

    def _note_crash(self, rank: int, cause: str) -> None:
        self._crashes[rank] += 1
        if not self._recovers:
            self._steps = self._end(1, f"{cause}; with --recover, the job would have gone on")
        elif self._crashes[rank] >= CRASHES_TO_GIVE_UP:
            count = f"{CRASHES_TO_GIVE_UP} times with no new checkpoint"
            self._steps = self._end(1, f"{cause}; it has now crashed {count}, so the job ends")
        else:
            self.record.is_recovering = True
            number = max(self.record.checkpoints, default=0) + self.has_news
            origin = f"checkpoint {number}" if self.record.number else "the beginning"
            text = f"{cause}; the ranks start again from {origin}"
            self._effects += r.ShowLine(text), r.RanksRecover(self.record.epoch, text)
            return self._begin_epoch()
        self.record.epoch += 1  # so that `handle` ignores whatever else comes

    def _epoch(self) -> Steps[None]:
        self._restarting_until = min(self._restarting_until, self._now + _LONGEST_RESTART_S)
        began_at = self._now
        places = yield from self._kill_and_settle()
        if self._is_stopping:
            self.has_stopped, self._restarting_until = True, math.inf
            self._effects.append(AskForCheckpoint())
            yield from self._wait_for_ever()
        record = self.record
        record.hosts = record.hosts or [each.host for each in places]
        peers = [each.peer for each in places]
        yield from self._ask(r.StartRank(record.number, peers, record.hosts, self.notes))
        for phase in range(self._roll_back_phases):
            yield from self._ask(r.RollBackFiles(phase))
        self._tell(r.RunScript())
        for _ in range(record.links):
            self._at_jump = yield from self._replay_to_link()
            yield from self._ask(r.JumpToLink())
            self._tell(r.ReleaseRank())
        self._is_live, self._changed_at = True, self._now
        self._restarting_until = self._now + _CONNECTING_S
        if record.is_recovering and record.links:
            text = f"work goes on from snapshot {record.number}, after {self._now - began_at:.1f} s"
            self._effects.append(r.ShowLine(f"{text} of starting and restoring the ranks"))
        record.is_recovering = False
        yield from self._run()

    def _kill_and_settle(self) -> Steps[list[r.RankIdle]]:
        """Kill the ranks, and return where they are once two rounds agree that none will move."""
        order, before = r.KillRank(self.record.number, self.record.links), None
        while True:
            places: list[r.RankIdle] = yield from self._ask(order)
            if self._is_stopping or (places == before and all(each.is_settled for each in places)):
                return places
            before, self._is_woken = places, False  # no news can shorten this wait
            yield from self._sleep(_SETTLING_S)

    def _replay_to_link(self) -> Steps[list[r.RankReport]]:
        """Wait until every rank has stopped in the loop of the next link, and return reports."""
        watch = StallWatch(is_cautious=True)
        while True:
            reports = yield from self._survey(watch)
            if watch.is_cut(with_open_collectives=True):
                return reports
            self._release(watch.ranks_to_release())
            yield from self._check_for_end(reports, watch)
            yield from self._sleep_after(reports)

    def _run(self) -> Steps[None]:
        """Watch the running ranks, and take checkpoints. Returns when they must be restarted."""
        watch = StallWatch()
        while True:
            reports = yield from self._survey(watch)
            is_due = self._is_due or self._must_restart
            is_all_held = all(each.state == r.HELD for each in reports)
            if is_all_held:
                is_wanted = is_due or any(each.wants_checkpoint for each in reports)
                is_wanted &= any(each.depth for each in reports)  # depth 0 is the script's end
            else:
                is_wanted = is_due and self._now >= self._retry_at and self._all_can_stop(reports)
            if is_wanted:
                if not is_all_held:
                    yield from self._ask(r.PrepareToSave())
                if (yield from self._checkpoint()) and self._must_restart:
                    return
                self._tell(r.ResumeRank())
                # The search for the cut may have taken some ranks on to other stops.
                reports = yield from self._survey(watch)
                is_all_held &= all(each.state == r.HELD for each in reports)
            if is_all_held:
                # Ranks that have left an outer loop wait for those in an inner one.
                deepest = max(each.depth for each in reports)
                self._retry_at, self._refused_since = self._now, math.inf  # a new loop may follow
                self._release([rank for rank, each in enumerate(reports) if each.depth == deepest])
            elif not is_wanted:
                to_release = watch.ranks_to_release()
                if any(each.state == r.ABSENT for each in reports):  # so all can never be held
                    to_release = [n for n, each in enumerate(reports) if each.state == r.HELD]
                self._release(to_release)
                yield from self._check_for_end(reports, watch)
            yield from self._sleep_after(reports)

    # Checkpoints.

    def _all_can_stop(self, reports: list[r.RankReport]) -> bool:
        """Return whether every rank is in a loop that can be saved. If not, warn of the cause."""
        outside = [rank for rank, each in enumerate(reports) if not _can_stop(each)]
        if refusal := next(filter(None, (reports[rank].refusal for rank in outside)), None):
            self._warn(refusal)
        elif outside and not self._warnings and any(each.is_in_loop for each in reports):
            self._outside_since = min(self._outside_since, self._now)
            if self._now - self._outside_since > _OUTSIDE_LOOPS_S:
                self._outside_since = math.inf
                self._warn(
                    f"checkpoints pause while rank {outside[0]} is in no loop that can be saved "
                    f"(it is at {reports[outside[0]].where}); they go on when every rank is in one"
                )
        else:
            self._outside_since = math.inf
        return not outside

    def _checkpoint(self) -> Steps[bool]:
        """Try to have every rank take a snapshot. The caller must resume or kill the ranks."""
        reports = yield from self._find_cut()
        if reports is None:
            return False
        if self._are_where_restored(reports):
            return True  # a snapshot would hold nothing new, yet would reset the count of crashes
        record, keep = self.record, max(each.links_needed for each in reports)
        self._retry_at = self._now + _RETRY_S
        if keep >= MOST_LINKS:
            self._warn(
                f"no checkpoint is taken in the loop at {reports[0].where}: it follows {keep} long "
                "loops, each of which needs a snapshot; call them from one `for` statement"
            )
            return False
        # Even a refused snapshot begins a new part of the files' undo journal, under its number. If
        # the next try had that number too, a restore would undo what was written between the two.
        self._last_tried += 1
        answers = yield from self._ask(r.SaveRank(self._last_tried, keep))
        if refusals := [each for each in answers if isinstance(each, r.SaveRefused)]:
            self._warn(refusals[0].warning)
            # Each try can cost a copy of the files that change, so tries come ever more rarely.
            self._refused_since = min(self._refused_since, self._now)
            self._is_due = False
            self._retry_at = self._now + max(_RETRY_S, (self._now - self._refused_since) / 2)
            return False
        record.number, record.links = self._last_tried, keep + 1
        self._tell(r.CommitLink(record.number, keep, record.oldest))
        self._is_due, self._retry_at, self._refused_since = False, self._now, math.inf
        self._crashes.clear()
        if not self._must_restart:
            self._effects.append(AskForCheckpoint(self._now - self._paused_at))
        return True

    def _are_where_restored(self, reports: list[r.RankReport]) -> bool:
        """Whether the ranks were restored to the ends of their loops, and have not left them."""
        return bool(self._at_jump) and all(
            (now.state, now.where, now.stops) == (r.HELD, then.where, then.stops + 1)
            and not now.wants_checkpoint
            for now, then in zip(reports, self._at_jump, strict=True)
        )

    def _find_cut(self) -> Steps[list[r.RankReport] | None]:
        """Pause the ranks, and return their reports once all have stopped. None means failure."""
        self._tell(r.PauseRank())
        watch, paused_at = StallWatch(), math.inf
        self._changed_at = self._now
        while True:
            reports = yield from self._survey(watch)
            if watch.is_cut():
                self._paused_at = min(paused_at, self._now)
                return reports
            if not all(map(_can_stop, reports)):
                return None
            yield from self._check_for_end(reports, watch)
            if any(each.state == r.PAUSED for each in reports):
                paused_at = min(paused_at, self._now)
            if self._now - paused_at > self._patience_s:
                # The ranks get to run for twice as long as they have been kept waiting.
                self._patience_s *= 2
                self._retry_at = self._now + (0 if self._must_restart else self._patience_s)
                if watch.releases > self._size:
                    self._warn(
                        f"no checkpoint has been taken in the loop at {reports[0].where}: the "
                        "ranks are never all at the top of an iteration at once; receive each "
                        "message in a later iteration than the one that sends it, or in the same",
                    )
                return None
            self._release(watch.ranks_to_release())
            yield from self._sleep_after(reports)

    # The end of the job.

    def _check_for_end(self, reports: list[r.RankReport], watch: StallWatch) -> Steps[None]:
        """End the job if every rank has exited, or if the ranks can never go on."""
        states = [each.state for each in reports]
        if not self._is_live and (gone := {r.EXITED, r.ABSENT} & set(states)):
            cause = (
                f"the replay of rank {states.index(min(gone))} exited before it reached its "
                "checkpoint, which is kept; make the script's set-up take the same path each time "
                "that it runs"
            )
            yield from self._end(1, cause)
        if set(states) <= {r.EXITED, r.ABSENT}:
            yield from self._end(0)
        if r.ABSENT in states and any(each.sent or each.stuck for each in reports):
            rank = states.index(r.ABSENT)
            cause = (
                f"rank {rank} exited without initializing and finalizing MPI, as every rank must"
            )
            yield from self._end(1, cause)
        if watch.is_quiet and all(each.stuck for each in reports):
            what = "deadlock" if self._is_live else "the replay cannot reach its checkpoint"
            waits = "".join(f"\n  {each.stuck}" for each in reports)
            yield from self._end(1, f"{what}: every rank waits for another{waits}")

    def _end(self, status: int, cause: str = "") -> Steps[None]:
        self._effects.append(EndJob(status, cause))
        self._is_live = True  # so that a move does not start the ranks again
        yield from self._wait_for_ever()

    # Sending and waiting.

    def _tell(self, order: Message) -> None:
        self._effects.append(SendOrder(range(self._size), self.record.epoch, order))

    def _release(self, ranks: list[int]) -> None:
        if ranks:
            self._effects.append(SendOrder(ranks, self.record.epoch, r.ReleaseRank()))
            self._changed_at = self._now

    def _warn(self, text: str) -> None:
        """Show a warning, unless one about the same loop has been shown."""
        if (subject := text.partition(": ")[0]) not in self._warnings:
            self._warnings.add(subject)
            self._effects.append(r.ShowLine(f"warning: {text}"))

    def _ask(self, order: Message) -> Steps[list[Any]]:
        """Send `order` to every rank, and return their answers."""
        self._answers = {}
        self._tell(order)
        while len(self._answers) < self._size:
            yield
        return [self._answers[rank] for rank in range(self._size)]

    def _survey(self, watch: StallWatch) -> Steps[list[r.RankReport]]:
        if self._is_woken:
            self._is_woken, self._changed_at = False, self._now
        reports: list[r.RankReport] = yield from self._ask(r.SurveyRank())
        watch.observe(reports, self._now)
        return reports

    def _sleep_after(self, reports: list[r.RankReport]) -> Steps[None]:
        """Wait for the next survey: briefly after a change, and then ever longer."""
        has_stops = any(each.state in (r.PAUSED, r.HELD) for each in reports)
        longest_s = _SLOWEST_SURVEY_WITH_STOPS_S if has_stops else _SLOWEST_SURVEY_S
        is_idle = self._is_live and not (has_stops or self._is_due or self._must_restart)
        seconds = max((self._now - self._changed_at) / 4, _QUICKEST_SURVEY_S)
        yield from self._sleep(longest_s if is_idle else min(seconds, longest_s))

    def _sleep(self, seconds: float) -> Steps[None]:
        until = self._now + seconds
        while self._now < until and not self._is_woken:
            self.wake_at = until
            yield

    def _wait_for_ever(self) -> Steps[None]:
        while True:
            yield


def _can_stop(report: r.RankReport) -> bool:
    return report.is_in_loop or report.state in (r.PAUSED, r.HELD)
