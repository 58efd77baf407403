"""The ranks that live on one peer: their snapshots, their processes, and the orders for them."""

import signal
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pickle import PickleBuffer
from typing import Any

import trio

from phoenix import _limits
from phoenix._protocol import messages as m
from phoenix._protocol.lifecycle import Ending
from phoenix._resumable.files import rank_files
from phoenix._resumable.state.regions import outline_of, regions_of
from phoenix._resumable.supervision import messages as r
from phoenix._resumable.supervision.connections import ConnectionBroker
from phoenix._resumable.supervision.job_facts import JobFacts
from phoenix._resumable.supervision.rank_process import RankProcess
from phoenix._resumable.supervision.ready_memory import ReadyMemory
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call
from phoenix._space.rank_homes import home, living_in

# Peers send each other `(way, rank, epoch, message)`, where `way` is one of these.
TO_COORDINATOR, TO_RANK, TO_PEERS = range(3)
_FAILURE_PATIENCE_S = 1.0  # for a failed rank to close its files, and for others to say why
_WORTH_PREPARING_BYTES = 4 * _limits.MIB
# For picking a loop, `--checkpoint-every auto` counts as this interval, so that the choice does not
# depend on what checkpoints turn out to cost.
_AUTO_EVERY_S = 5.0


@dataclass
class RankSlot:
    """One rank on this peer: its checkpoint, and its process if it has one."""

    links: list[r.Link]
    checkpoint_dir: str | None
    epoch: int = 0  # of the latest order
    is_busy: bool = False  # from StartRank until KillRank has been answered
    process: RankProcess | None = None
    pending: r.Link | None = None  # saved, and not yet committed
    surveyed_at: float | None = None  # set while the process owes an answer to SurveyRank
    suspended_at: float | None = None  # since when the process has been seen stopped by a signal
    eviction: str = ""  # why this peer has killed it, other than on KillRank
    has_finalized: bool = False
    end: str = ""  # EXITED or ABSENT, once the process has exited with status 0
    failure: r.RankFailed | None = None
    is_wanted: bool = False  # the coordinator has been sent RankWanted
    can_run: bool = True  # this host sees the rank's files
    shown: dict[str, Any] = field(default_factory=dict)  # for `phoenix top` and `stacks`

    @property
    def number(self) -> int:
        """The number of the snapshot that ends the chain, or 0."""
        return int(self.links[-1]["number"]) if self.links else 0

    def commit(self, number: int, keep: int) -> None:
        """Put the pending snapshot after the first `keep` links if it is `number`, or drop it."""
        if self.pending and self.pending["number"] == number:
            self.links = [*self.links[:keep], self.pending]
        self.pending = None


def abort_job(peer: Peer, status: int, cause: str) -> None:
    """End the whole job as failed, unless it is already ending or recovering."""
    with peer.lock:
        if peer.membership.is_live:
            ending = Ending("failed", status, cause, own=True)
            peer.dispatcher.apply(peer.membership.abort(ending, m.Abort("error", status, cause)))


class LocalRanks:
    """Acts for the ranks in `slots`, which the caller changes as ranks move here and away."""

    nursery: trio.Nursery  # for the tasks that serve processes; set it before the first order

    def __init__(self, facts: JobFacts, peer: Peer, call: Call, slots: dict[int, RankSlot]) -> None:
        self._facts, self._peer, self._call, self._slots = facts, peer, call, slots
        self._size = facts.fixed["size"]
        self._broker = ConnectionBroker(peer, call.generation, self._channel_of)

    def _answer(self, rank: int, message: m.Message) -> None:
        self._call.post(
            home(0, self._size), (TO_COORDINATOR, rank, self._slots[rank].epoch, message)
        )

    def newly_wanted(self) -> list[int]:
        """The running ranks that the leader has ordered elsewhere, unknown to the coordinator.

        A joiner may be getting a copy of the whole checkpoint, and a move would queue behind that.
        So the ranks compute until the join is complete, unless a leaver needs the move sooner.
        """
        roster = self._peer.membership.roster
        if roster.joining and not roster.leaving:
            return []
        return [
            rank
            for rank in living_in(self._call.wanted, self._size)
            if (slot := self._slots.get(rank)) and slot.is_busy and not slot.is_wanted
        ]

    def report_wanted(self) -> None:
        for rank in self.newly_wanted():
            self._slots[rank].is_wanted = True
            self._answer(rank, r.RankWanted())

    def evict_silent_ranks(self) -> None:
        """Under --evict-after, kill a rank that does not answer, which then counts as a crash.

        Only a survey must be answered in time. Starting, saving and jumping may rightly take long,
        so during those a rank is killed only if it stays suspended.
        """
        patience_s, now = self._peer.eviction.patience_s, trio.current_time()
        for slot in self._slots.values():
            if not (patience_s and slot.process):
                continue
            slot.suspended_at = (slot.suspended_at or now) if slot.process.is_suspended() else None
            if now > min(slot.surveyed_at or now, slot.suspended_at or now) + patience_s:
                slot.eviction = f"was unresponsive for {patience_s:g} s (--evict-after)"
                slot.process.send_signal(signal.SIGKILL)

    def obey(self, rank: int, epoch: int, order: m.Message) -> None:
        """Carry out an order of the coordinator, or pass it on to the rank's process."""
        slot = self._slots[rank]
        if epoch < slot.epoch:
            return
        slot.epoch = epoch
        match order:
            case r.KillRank(number, links):
                slot.commit(number, links - 1)
                if slot.process:
                    slot.process.kill()
                else:
                    self._become_idle(rank)
            case r.StartRank(peers=peers) if peers[rank] != self._call.me:
                self._answer(rank, r.RankWanted())  # it has just moved, so the epoch must end
            case r.StartRank():
                self._start(rank, order)
            case r.SurveyRank() if slot.end:
                self._answer(rank, r.RankReport(slot.end))
            case r.SurveyRank():
                slot.surveyed_at = trio.current_time()
            case r.RunScript():
                order = r.RunScript([outline_of(link["state"]) for link in slot.links])
            case r.PrepareToSave():
                self.nursery.start_soon(self._prepare_to_save, rank, slot, epoch)
            case r.CommitLink(number, keep):
                slot.commit(number, keep)
        if slot.process and not isinstance(order, r.KillRank | r.StartRank | r.PrepareToSave):
            slot.process.send(order)

    async def _prepare_to_save(self, rank: int, slot: RankSlot, epoch: int) -> None:
        """Get memory ready for a snapshot like the last, while the rank still computes.

        That shortens the pause, but delays the snapshot. A leaver has a deadline, and cannot wait.
        If no cut is found, the memory is kept, so that the next try is not delayed too.
        """
        process, roster = slot.process, self._peer.membership.roster

        def pays() -> bool:
            return slot.process is not None and not roster.leaving

        sizes = list(map(len, regions_of(slot.links[-1]["state"]))) if slot.links else []
        if process and not process.ready_memory and sum(sizes) >= _WORTH_PREPARING_BYTES and pays():
            with suppress(MemoryError):  # the snapshot may be smaller than the last
                process.ready_memory = await trio.to_thread.run_sync(
                    ReadyMemory,
                    sizes,
                    pays,
                    abandon_on_cancel=True,
                    limiter=trio.CapacityLimiter(1),
                )
        if self._slots.get(rank) is slot and slot.epoch == epoch:
            self._answer(rank, r.OrderDone())

    def _become_idle(self, rank: int) -> None:
        """Answer KillRank. If this host does not see the rank's files, have the rank moved."""
        slot, peer = self._slots[rank], self._peer
        slot.is_busy = slot.is_wanted = False
        # The launcher that took the snapshot surely sees its files. If they have changed since, the
        # roll-back and the replay cope or give the real cause, and a move would not help.
        is_foreign = slot.links and slot.links[-1].get("launcher") != peer.launch.launcher
        saved = slot.links[-1]["files"] if is_foreign else None
        if slot.can_run and (lack := rank_files.missing_files(saved, self._facts.values_of(rank))):
            slot.can_run = False
            cause = (
                f"{peer.membership.name} does not see {lack}; put that on a shared file system, "
                "and leave it as it was at the checkpoint"
            )
            peer.show({"event": "say", "text": f"warning: rank {rank} must run elsewhere: {cause}"})
            with peer.lock:
                peer.dispatcher.request(m.CannotRunRank(rank, cause))
        is_leaving = peer.membership.is_leaving and not peer.membership.job_is_stopping
        is_moving = is_leaving or home(rank, self._size) in self._call.wanted
        host = peer.machine.identity()[0]
        self._answer(rank, r.RankIdle(self._call.me, host, slot.can_run and not is_moving))
        peer.waiting.request_safe_point()

    def _start(self, rank: int, order: r.StartRank) -> None:
        facts, old = self._facts, self._slots[rank]
        assert old.number == order.number, "the ranks would start from different snapshots"
        facts.learn(order.notes)
        self._broker.peers = order.peers
        slot = self._slots[rank] = RankSlot(old.links, old.checkpoint_dir, old.epoch, is_busy=True)
        has_stdin = rank == 0 and facts.command.has_stdin
        process = slot.process = RankProcess(facts.command, facts.fixed["environment"], has_stdin)
        process.send(
            r.RankSetup(
                config=facts.command.config,
                rank=rank,
                hosts=order.hosts,
                run=facts.fixed["run"],
                directory=facts.fixed["directory"],
                cost_parameters=facts.fixed["cost_parameters"],
                every_s=self._peer.membership.settings.every_s or _AUTO_EVERY_S,
                checkpoint_dir=slot.checkpoint_dir,
                scratch=facts.scratch,
                has_stdin=has_stdin,
                has_a_core=self._ranks_on_this_host() <= self._peer.machine.cores(),
                notes=facts.values_of(rank),
                links=[link | {"state": None} for link in slot.links],
            )
        )
        self.nursery.start_soon(self._supervise, rank, process)

    def _ranks_on_this_host(self) -> int:
        with self._peer.lock:
            hosts = {n: each.host for n, each in self._peer.membership.roster.members.items()}
        return sum(hosts.get(peer) == hosts[self._call.me] for peer in self._broker.peers)

    async def _supervise(self, rank: int, process: RankProcess) -> None:
        """Serve a rank's process, and act on the way that it ends."""
        slot = self._slots[rank]
        connect = partial(self._broker.connect, process.broker, slot.epoch)
        try:
            code = await process.serve(partial(self._on_message, rank, process), connect)
        finally:
            slot.process = None
        who = f"rank {rank} ({self._peer.machine.identity()[0]}, pid {process.pid})"
        if slot.failure:
            abort_job(self._peer, slot.failure.status, slot.failure.cause)
        elif process.is_killed:
            self._become_idle(rank)
        elif code < 0:
            names = {int(known): known.name for known in signal.Signals}
            killer = names.get(-code, f"signal {-code}")
            cause = slot.eviction or f"was killed by {killer}"
            self._answer(rank, r.RankCrashed(f"{who} {cause}"))
        elif code:
            await self._fail_soon(r.RankFailed(code, f"{who} exited with status {code}"))
        else:
            slot.end = r.EXITED if slot.has_finalized else r.ABSENT
            self._answer(rank, r.RankReport(slot.end) if slot.surveyed_at else r.RankChanged())

    async def _fail_soon(self, failure: r.RankFailed) -> None:
        await trio.sleep(_FAILURE_PATIENCE_S)
        abort_job(self._peer, failure.status, failure.cause)

    def _on_message(self, rank: int, process: RankProcess, message: m.Message) -> None:
        """Act on a message from a rank's process, or pass it on to the coordinator."""
        slot = self._slots[rank]
        match message:
            case r.NotesChanged(notes):
                # The note that this replaces may be from a host whose clock is ahead.
                known = self._facts.notes.get(rank, {})
                for name, note in notes[rank].items():
                    note[0] = max(note[0], known.get(name, [0])[0] + 1)
                self._facts.learn(notes)
                self._call.post_to_all((TO_PEERS, rank, 0, message))
            case r.ShowLine(text):
                self._peer.show({"event": "say", "text": text})
            case _ if process.is_killed:
                pass  # its epoch is over
            case r.RankFailed():
                slot.failure = slot.failure or message
                self.nursery.start_soon(self._fail_soon, message)
            case r.RankFinalized():
                slot.has_finalized = True
            case r.RegionsWanted(index):
                regions = regions_of(slot.links[index]["state"])
                process.send(r.LinkRegions([PickleBuffer(each) for each in regions]))
            case r.LinkSaved(link):
                if process.ready_memory:
                    process.ready_memory.release_rest()
                    process.ready_memory = None
                slot.pending = link | {"launcher": self._peer.launch.launcher}
                self._answer(rank, r.OrderDone())
            case r.SaveRefused():
                process.ready_memory = None
                self._answer(rank, message)
            case r.RankReport():
                slot.surveyed_at, slot.shown, message.shown = None, message.shown, {}
                self._answer(rank, message)
            case _:
                self._answer(rank, message)

    def _channel_of(self, rank: int, epoch: int) -> socket.socket | None:
        slot = self._slots.get(rank)
        return slot.process.broker if slot and slot.process and slot.epoch == epoch else None
