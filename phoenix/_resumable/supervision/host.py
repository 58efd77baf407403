"""The `Work` that holds one peer's ranks, and the coordinator if rank 0 is among them.

To the runtime a resumable job is one long job-wide call. A rank's snapshots are an item of its
progress, at the rank's vp. So the runtime moves them, copies them to other peers, writes them to
disk and brings them back, just as it does for any other call. A rank's vp is busy while the rank
has a process.
"""

from dataclasses import asdict, replace
from typing import Any

import trio

from phoenix import _limits
from phoenix._protocol import checkpoint_messages as c
from phoenix._resumable.files import rank_files
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.coordinator import (
    AskForCheckpoint,
    CoordinatorEffect,
    EndJob,
    PrintLines,
    RankCoordinator,
    RanksRecord,
    SendOrder,
)
from phoenix._resumable.supervision.job_facts import JobFacts
from phoenix._resumable.supervision.local_ranks import (
    TO_PEERS,
    TO_RANK,
    LocalRanks,
    RankSlot,
    abort_job,
)
from phoenix._resumable.supervision.rehearsal import Rehearsal
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.rank_homes import home, living_in
from phoenix._space.vpset import VpSet

_KEPT_ON_DISK = _limits.KEPT_CHECKPOINTS + 1  # one more may be on its way there
_IDLE_S = 1.0


class RankHost(Work):
    """Joins this peer's ranks and the coordinator to the runtime's moves and checkpoints."""

    def __init__(self, facts: JobFacts, peer: Peer, slots: dict[int, RankSlot]) -> None:
        """`slots` is empty, and will be kept filled with this peer's ranks."""
        self._facts, self._peer, self._slots = facts, peer, slots
        self._size = facts.fixed["size"]
        self._coordinator: RankCoordinator | None = None
        self._changed = Signal()
        self._is_held = False  # the coordinator is paused, so that a checkpoint can be saved
        self._offered: tuple[int, int] | None = None  # a checkpoint, and the snapshot in it
        self._in_memory = 0  # the checkpoint that was committed when that one was offered
        self._recovered_epoch = 0  # the latest that a crash has ended
        self._on_disk: list[int] = []  # the numbers of the latest checkpoints to be written

    # For the runtime.

    def begin(self, call: Call, vps: VpSet) -> None:
        self._ranks = LocalRanks(self._facts, self._peer, call, self._slots)
        fresh: list[Any] = [("rank", rank, [], {}) for rank in living_in(vps, self._size)]
        self.install(vps, fresh + [("coordinator", {})] * (home(0, self._size) in vps))
        if self._facts.notes:  # this is a recovery, and some survivors may lack these
            call.post_to_all((TO_PEERS, 0, 0, r.NotesChanged(self._facts.notes)))

    async def run(self) -> None:
        async with trio.open_nursery() as self._ranks.nursery:
            while True:
                wake_at = trio.current_time() + _IDLE_S
                self._ranks.report_wanted()
                self._ranks.evict_silent_ranks()
                # The checkpointer saves only when no message is in flight, so surveys pause.
                if self._coordinator and not self._is_held:
                    for effect in self._coordinator.advance(trio.current_time()):
                        self._carry_out(effect)
                    wake_at = min(wake_at, self._coordinator.wake_at)
                with trio.move_on_at(wake_at):
                    await self.call.wait(self._changed, "supervises its ranks")

    def deliver(self, dest: Any, message: Any) -> None:
        way, rank, epoch, body = message
        if isinstance(body, r.RanksRecover):
            if body.epoch > self._recovered_epoch:  # a peer may get a broadcast in several parts
                self._recovered_epoch = body.epoch
                self._peer.observer.note_rank_recovery(body.text)
        elif way == TO_PEERS:
            self._facts.learn(body.notes)
        elif way == TO_RANK:
            self._ranks.obey(rank, epoch, body)
        elif self._coordinator:
            self._coordinator.handle(rank, epoch, body)
        self._changed.set()

    def busy(self) -> VpSet:
        # While a move waits, the runtime asks this at every wait of `run`. So waking `run` when it
        # has nothing to report would make it spin, and starve the tasks that receive snapshots.
        if self._ranks.newly_wanted():
            self._changed.set()
        homes = (home(rank, self._size) for rank, slot in self._slots.items() if slot.is_busy)
        return VpSet.from_intervals((vp, vp + 1) for vp in homes)

    def export(self, vps: VpSet) -> list[Any]:
        items = self._items(living_in(vps, self._size))
        for rank in living_in(vps, self._size):
            del self._slots[rank]
        if 0 not in self._slots:
            self._coordinator = None
        return items

    def install(self, vps: VpSet, items: list[Any]) -> None:
        settings = self._peer.membership.settings
        for item in items:
            match item:
                case ("rank", rank, links, notes):
                    self._slots[rank] = RankSlot(links, settings.folder)
                    self._facts.learn({rank: notes})
                case ("coordinator", record):
                    self._coordinator = self._new_coordinator(RanksRecord(**record))
                    self._coordinator.notes = self._facts.notes
        self._changed.set()

    def hold(self, on: bool) -> None:
        """Let a checkpoint go ahead if the ranks have new snapshots. Otherwise ask for those.

        In that case the checkpoint is declined, and the coordinator asks the leader for another
        once it has the snapshots. The same happens while the ranks restart. A job that is stopping
        declines until its ranks are dead.
        """
        coordinator, self._is_held = self._coordinator, False
        self._changed.set()
        if coordinator is None:
            return
        if not on:
            self._note_if_saved(coordinator.record)
        elif self._peer.membership.job_is_stopping:
            coordinator.stop_for_good()
            self._is_held = coordinator.has_stopped
        elif coordinator.has_news:
            self._is_held = not coordinator.is_restarting
        else:
            coordinator.request_snapshots()
        if on and not self._is_held:
            self.call.decline()

    def is_at_rest(self) -> bool:
        return self._is_held or self._coordinator is None

    def snapshot(self) -> list[Any]:
        if self._coordinator is None:
            return self._items(list(self._slots))
        # The saved record must already list the checkpoint that it is in. The live record does so
        # only once every peer has saved its part, in `_note_if_saved`.
        record = self._coordinator.record
        self._offered = number, _ = self._peer.checkpointer.number, record.number
        # Every member has paused, and so has heard of this commit. Some may miss the next one.
        committed = self._peer.membership.replicas.manifest
        self._in_memory = committed.number if committed else 0
        checkpoints = record.checkpoints | {number: record.number}
        saved = replace(record, checkpoints=checkpoints, is_recovering=True)
        return [*self._items(list(self._slots))[:-1], ("coordinator", asdict(saved))]

    def _items(self, ranks: list[int]) -> list[Any]:
        notes = self._facts.notes
        items: list[Any] = [
            ("rank", rank, self._slots[rank].links, notes.get(rank, {})) for rank in ranks
        ]
        if self._coordinator and 0 in ranks:
            items.append(("coordinator", asdict(self._coordinator.record)))
        return items

    # Acting for the coordinator.

    def _new_coordinator(self, record: RanksRecord) -> RankCoordinator:
        phases = rank_files.ROLL_BACK_PHASES
        if self._facts.scratch is not None:
            return Rehearsal(self._size, roll_back_phases=phases)
        recovers = self._peer.membership.settings.recover
        return RankCoordinator(self._size, record, recovers=recovers, roll_back_phases=phases)

    def _carry_out(self, effect: CoordinatorEffect) -> None:
        match effect:
            case SendOrder(ranks, epoch, order):
                for rank in ranks:
                    self.call.post(home(rank, self._size), (TO_RANK, rank, epoch, order))
            case AskForCheckpoint(paused_s):
                with self._peer.lock:
                    self._peer.dispatcher.request(c.CheckpointDue(cost_s=paused_s))
            case EndJob(0):
                self.call.report(0, None, self._size)
            case EndJob(status, cause):
                abort_job(self._peer, status, cause)
            case PrintLines(lines):
                print(*lines, sep="\n", flush=True)
            case r.ShowLine(text):
                self._peer.show({"event": "say", "text": text})
            case r.RanksRecover():
                self.call.post_to_all((TO_PEERS, 0, 0, effect))

    def _note_if_saved(self, record: RanksRecord) -> None:
        """Record which snapshot the last checkpoint holds, and which are no longer in any."""
        peer, (number, snapshot), self._offered = self._peer, self._offered or (0, 0), None
        if not number or peer.checkpointer.last_saved != number:
            return  # the attempt was declined or abandoned
        record.checkpoints[number] = snapshot
        settings = peer.membership.settings
        if (written := peer.observer.checkpoint_on_disk) and written not in self._on_disk:
            self._on_disk = [*self._on_disk, written][-_KEPT_ON_DISK:]
        # Find the oldest checkpoint that a recovery or --resume could use. 0 means unknown.
        oldest = self._in_memory if settings.recover else number
        if settings.folder is not None:
            oldest = min(oldest, *self._on_disk) if len(self._on_disk) == _KEPT_ON_DISK else 0
        record.oldest = record.checkpoints.get(oldest, record.oldest)
        record.checkpoints = {n: each for n, each in record.checkpoints.items() if n >= oldest}
