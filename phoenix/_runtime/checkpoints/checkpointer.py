"""A member's side of a coordinated checkpoint: pausing, and saving its state.

`_protocol/leader/checkpoints.py` has the leader's side, and describes the protocol. Messages are
handled on any thread. Whatever touches the program's state happens in one task on trio's thread,
while the program's own tasks are suspended.
"""

import math
from functools import cached_property

import trio

from phoenix._locks import needs_lock
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_schedule import BYTES_PER_S, CheckpointSchedule
from phoenix._protocol.held_vps import Holdings
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.checkpoints.output_files import OutputFiles
from phoenix._runtime.checkpoints.replica_transfer import ReplicaTransfer, check_room
from phoenix._runtime.checkpoints.writer import CheckpointWriter
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.migration import Migration
from phoenix._runtime.observer import Observer
from phoenix._runtime.stores import Stores
from phoenix._runtime.waiting import Waiting
from phoenix._storage.state_blocks import Block, save_messages, save_state, size_bytes
from phoenix._storage.unchanged_pieces import copy_changes
from phoenix.errors import PhoenixError

# A held peer checks whether it is at rest this often: soon after a change, and then ever less.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0003, 0.02
# A pinned task may need the very peers that are held, so it is not awaited for long.
_PINNED_S = 0.05
_FAILURES_TO_WARN = 8


class Checkpointer:
    """Takes this peer through each attempt at a checkpoint, and frees those that are obsolete."""

    def __init__(
        self,
        holdings: Holdings,
        stores: Stores,
        files: OutputFiles,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        delivery: Delivery,
        calls: CallTracker,
        migration: Migration,
        writer: CheckpointWriter,
        observer: Observer,
    ) -> None:
        self.attempt = 0  # the number of the attempt for which this peer is held, or 0
        self.number = 0  # of the checkpoint that the latest attempt was for
        self.last_saved = 0  # the number of the latest checkpoint that every member has saved
        self.trouble = ""  # why this peer last gave a checkpoint up, if the user was warned
        self._lock = dispatcher.lock
        self._holdings, self._stores, self._membership = holdings, stores, membership
        self._dispatcher, self._waiting, self._delivery = dispatcher, waiting, delivery
        self._files, self._calls, self._migration = files, calls, migration
        self._writer, self._observer = writer, observer
        self._woken = trio.Event()
        self._now = trio.lowlevel.current_clock().current_time  # which any thread may call
        self._saved_bytes = 0  # the size of this peer's part of its last checkpoint
        self._transfer = ReplicaTransfer(membership.replicas, dispatcher)
        # The attempt that is under way.
        self._hold: c.Hold | None = None
        self._round = 0
        self._is_stalled = False  # the leader has said so, and the work has not yet been told
        self._reported: tuple[int, ...] | None = None  # what this peer last told the leader
        self._save: c.Save | None = None
        self._own_part: list[Block] = []
        self._has_answered = False  # this peer has saved or given up, and waits for the leader
        self._pinned_at = math.inf
        self._pause_s = _FIRST_PAUSE_S
        dispatcher.on(c.Hold, self._on_hold)
        dispatcher.on(c.RepeatRound, self._on_again)
        dispatcher.on(c.Save, self._on_save)
        dispatcher.on(c.Proceed, self._on_proceed)
        dispatcher.on(c.WritePart, self._on_write)
        dispatcher.on(c.Discarded, self._on_discarded)
        dispatcher.on(c.Committed, self._on_committed)
        dispatcher.on(c.OnDisk, self._on_disk)

    @cached_property
    def _schedule(self) -> CheckpointSchedule:
        """The schedule is made on first use, as a joiner does not know the interval at first."""
        return CheckpointSchedule(self._membership.settings.every_s, self._now())

    async def run(self) -> None:
        while True:
            self._woken = trio.Event()
            self._files.flush()
            with self._lock:
                wake_at = self._advance(trio.current_time())
                save = self._save_messages_if_ready()
            if save is not None:
                self._save_part(*save)
            del save
            with trio.move_on_at(wake_at):
                await self._woken.wait()

    def wake(self) -> None:
        """Wake the task in `run`, to check if it can pause or save. Any thread may call this."""
        self._waiting.on_trio_thread(lambda: self._woken.set())

    @needs_lock
    def give_up(
        self,
        why: str = "",
        *,
        timed_out: bool = False,
        part: c.Part | None = None,
        cost_s: float = 0.0,
    ) -> None:
        """Tell the leader that this peer cannot take part in the checkpoint being attempted.

        `why`, if given, is shown as a warning. The other arguments are as in CannotCheckpoint.
        """
        if self._hold is not None and not self._has_answered:
            self._has_answered, self.trouble = True, why
            self._dispatcher.request(c.CannotCheckpoint(self.attempt, why, timed_out, part, cost_s))

    # The leader's messages.

    def _on_hold(self, leader: int, hold: c.Hold) -> None:
        self._hold, self.attempt, self._pinned_at = hold, hold.attempt, math.inf
        self.number = hold.number
        replicas = self._membership.replicas
        if not self._membership.settings.recover:
            replicas.calls.clear()  # the last checkpoint has been written
        replicas.calls[hold.number] = hold.call
        self._observer.note("checkpoint began", number=hold.number)
        self._waiting.request_safe_point()
        self._on_again(leader, c.RepeatRound(hold.attempt, stalled=False))

    def _on_again(self, _: int, again: c.RepeatRound) -> None:
        self._round, self._is_stalled, self._pause_s = again.round, again.stalled, _FIRST_PAUSE_S
        self._reported = self._save = None
        self._own_part, self._has_answered = [], False
        self.wake()

    def _on_save(self, _: int, save: c.Save) -> None:
        self._save = save
        self.wake()

    def _on_proceed(self, _: int, proceed: c.Proceed) -> None:
        membership, hold = self._membership, self._hold
        assert hold is not None
        if proceed.saved:
            self.last_saved, self._saved_bytes = hold.number, sum(map(size_bytes, self._own_part))
            self._observer.note("checkpoint cut", number=hold.number)
            if membership.settings.recover:
                membership.replicas.add(hold.number, membership.me, self._own_part)
            if proceed.to_disk:
                self._writer.keep_until_written(self._own_part)
        else:
            del membership.replicas.calls[hold.number]
        self._schedule.ended(self._now(), proceed, hurry=membership.job_is_stopping)
        self._hold, self._save, self._own_part = None, None, []
        self.attempt = 0
        self._waiting.request_safe_point()
        self.wake()

    def _on_write(self, leader: int, write: c.WritePart) -> None:
        self._writer.write_part(leader, write.name, self._own_part)

    def _on_committed(self, _: int, committed: c.Committed) -> None:
        self._membership.replicas.commit(committed.manifest)
        self._files.note_committed(committed.manifest.round)
        self._observer.note("checkpoint done", number=committed.manifest.number)
        self._note_background_work(committed.manifest.number)
        self._dispatcher.request(c.CommitAck(committed.manifest.number))

    def _on_discarded(self, _: int, discarded: c.Discarded) -> None:
        self._membership.replicas.discard(discarded.number)
        self.trouble = "there is no memory for a copy on another peer"
        self._note_background_work(discarded.number)

    def _on_disk(self, _: int, on_disk: c.OnDisk) -> None:
        self._writer.note_on_disk(on_disk)
        self._note_background_work(on_disk.number)

    def _note_background_work(self, number: int | None) -> None:
        """Act on the end of copying or writing checkpoint `number`."""
        if number == self.last_saved:
            self._schedule.note_background_work(self._now())
        self._calls.compact_log()

    # On trio's thread.

    def _advance(self, now: float) -> float:
        """Ask for a checkpoint if one is due, or go on pausing for the one being attempted.

        Returns the time at which to call this again.
        """
        membership = self._membership
        if not (membership.is_active and membership.is_live and membership.settings.saves):
            return math.inf
        schedule = self._schedule
        if self._calls.call is not None:
            self._calls.call.release()
        if self._hold is None:
            if schedule.is_due(now) and membership.roster.leader == membership.me:
                self._dispatcher.request(c.CheckpointDue(schedule.allowed_growth_bytes(now)))
            return schedule.due_at
        if self._has_answered:
            return math.inf
        units = self._calls.call and self._calls.call.work.units
        if schedule.is_overdue(now, self.attempt, units or 0):
            self.give_up(timed_out=True)
        else:
            self._come_to_rest(self._hold, now, schedule)
        self._pause_s = min(1.5 * self._pause_s, _LONGEST_PAUSE_S)
        return now + self._pause_s

    def _come_to_rest(self, hold: c.Hold, now: float, schedule: CheckpointSchedule) -> None:
        """Pause the program for a checkpoint, and send the leader Paused whenever it has stopped.

        The program has stopped if it can be saved, or if it is blocked on other peers. The report
        has counts of frames, from which the leader can tell when nothing is in flight. A task
        inside `pinned()` cannot be saved, so the attempt is then given up.
        """
        call, pins = self._calls.call, self._migration.pins
        if not self._is_at_the_hold(hold):
            return
        if call is not None:
            call.hold()
            if self._is_stalled:
                self._is_stalled = False
                call.stalled(self._round - self.attempt)
            call.flush()
        if self._hold is not hold or self._has_answered:  # the work has declined or finished
            return
        at_rest = self._is_at_rest()
        self._pinned_at = min(self._pinned_at, now) if pins else math.inf
        if pins and at_rest:
            is_between_calls = call is None and self._waiting.resting_task is None
            if is_between_calls or now >= self._pinned_at + _PINNED_S:
                why = f"{self._membership.name} stays inside pinned()"
                self.give_up(why if schedule.failures >= _FAILURES_TO_WARN else "")
        elif self._save is None and (at_rest or (call is not None and call.is_blocked())):
            sent, received, *_ = counts = self._counts()
            if (at_rest, *counts) != self._reported:
                self._reported, self._pause_s = (at_rest, *counts), _FIRST_PAUSE_S
                activity = self._waiting.wakings + sent
                self._dispatcher.request(c.Paused(self._round, at_rest, sent - received, activity))

    def _is_at_the_hold(self, hold: c.Hold) -> bool:
        """Whether this peer is in the job-wide call that `hold` names, with no vps moving."""
        calls, holdings, migration = self._calls, self._holdings, self._migration
        if calls.finished != hold.call or calls.is_closed or calls.signature is None:
            return False
        if hold.is_open != (calls.call is not None):
            return False
        is_moving = migration.arrivals or self._delivery.router.fenced or holdings.orders
        return not (is_moving or (holdings.has_news and not migration.pins))

    def _is_at_rest(self) -> bool:
        calls = self._calls
        assert calls.signature is not None
        if calls.call is not None:
            return not self._delivery.mailbox.private and calls.call.is_at_rest()
        return calls.signature.name != m.MESSAGES or self._waiting.resting_task is not None

    def _counts(self) -> tuple[int, int, int, int]:
        """Frames sent, frames received, results reported, and changes to files."""
        router, call = self._delivery.router, self._calls.call
        reports = call.reports_made if call is not None else 0
        return (
            sum(router.sent.values()),
            sum(router.received.values()),
            reports,
            self._files.changes,
        )

    def _save_messages_if_ready(self) -> tuple[c.Save, list[Block]] | None:
        """Copy the unreceived messages for a checkpoint, and return the Save order with them.

        Returns None unless the leader has sent Save and this peer has done nothing since it
        reported Paused. If it has done something, the leader is told so.
        """
        save, hold, mailbox = self._save, self._hold, self._delivery.mailbox
        if save is None or hold is None or self._has_answered or not self._membership.is_live:
            return None
        self._files.begin_epoch(save.round)
        if self._reported != (True, *self._counts()):
            self._has_answered = True
            self._dispatcher.request(c.Saved(save.round, None))
        elif self._is_at_the_hold(hold) and self._is_at_rest() and not self._migration.pins:
            try:
                return save, save_messages(mailbox.ready, mailbox.parked)
            except MemoryError:
                self.give_up("there is no memory for a copy of the waiting messages")
        return None

    def _save_part(self, save: c.Save, messages: list[Block]) -> None:
        """Copy the program's state for a checkpoint, and answer the leader with Saved.

        Copying takes long, so it is done without the lock.
        """
        call, shards, part = self._calls.call, self._stores.shards, None
        try:
            items = call.snapshot() if call is not None else []
            if items is None:
                return  # the call has failed, which ends the hold
            entries = {name: list(shard.entries.items()) for name, shard in shards.items()}
            views = save_state(self._holdings.owned, entries, items, save.reports)
            part = c.Part(self._holdings.held, sum(map(size_bytes, views + messages)))
            growth_bytes, allowed = part.size_bytes - self._saved_bytes, save.allowed_growth_bytes
            if allowed is not None and growth_bytes > allowed:
                with self._lock:
                    self.give_up(part=part, cost_s=growth_bytes / BYTES_PER_S)
                return
            blocks = copy_changes(views, self._committed_blocks()) + messages
            check_room()
        except (PhoenixError, MemoryError) as error:
            no_memory = f"{self._membership.name} has no memory for a copy of its state"
            with self._lock:
                self.give_up(no_memory if isinstance(error, MemoryError) else str(error), part=part)
            return
        with self._lock:
            if self._save is save and self._membership.is_live:
                self._own_part, self._has_answered = blocks, True
                paused_s = self._schedule.held_s(self._now())
                self._dispatcher.request(c.Saved(save.round, part, paused_s))

    def _committed_blocks(self) -> list[Block]:
        """All that this peer has of the last checkpoint, beginning with its own part.

        After a leave or a recovery, some of its state is in the replica of another peer's part.
        """
        with self._lock:
            parts = self._membership.replicas.committed_parts()
        own = parts.pop(self._membership.me, [])
        return [*own, *(block for blocks in parts.values() for block in blocks)]
