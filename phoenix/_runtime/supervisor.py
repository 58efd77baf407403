"""One process's whole time in a job: it runs a `Peer` for each generation, and recovers in between.

The supervisor carries out the actions of the `Membership` state machine, and does the waiting and
the disk work that an election needs. A job without checkpoints has just one generation.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import trio

from phoenix._locks import new_lock
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol import messages as m
from phoenix._protocol import suspect_items
from phoenix._protocol.election import Election, ViewChangeFailed
from phoenix._protocol.leader.checkpoints import not_written
from phoenix._protocol.leader.coordinator import STOPPED_STATUS, STOPPING
from phoenix._protocol.lifecycle import (
    Action,
    Activate,
    Ending,
    Introduce,
    MemberState,
    Notice,
    TellLauncher,
    Unlink,
)
from phoenix._protocol.member import Membership
from phoenix._protocol.recovery_plan import RecoveryPlan, draft_plan
from phoenix._protocol.roster import Member
from phoenix._runtime import trio_compat
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.failure import is_cancellation, sole_cause
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.membership.eviction import KILLING_S
from phoenix._runtime.membership.replayer import SavedParts
from phoenix._runtime.peer import Peer
from phoenix._storage.result_log import ResultLog
from phoenix._transport.interface import Transport
from phoenix.errors import CheckpointError

if TYPE_CHECKING:
    from phoenix._runtime.checkpoints.folder_claim import FolderClaim

# How long closing the transport may wait for queued frames to go out.
_PATIENCE_S = 10.0
_PATIENCE_AFTER_FAILURE_S = 0.5
# How long a finished peer waits to hear that the others know of the finish.
_LINGER_S = 10.0
# How long a peer that has ended waits for the disk, to release its files or checkpoint folder.
_RELEASE_S = 2.0
# After a second loss in one item of `map`, a launcher that saw both crash gets this long to stop
# the job, before the item can take another peer.
_LAUNCHER_VERDICT_S = 1.0


class Supervisor:
    """Owns what outlasts a recovery: the transport, the dispatcher and the state machine."""

    def __init__(
        self,
        launch: Launch,
        make_transport: Callable[[], Transport],
        machine: Machine,
        peer_class: type[Peer] = Peer,
    ) -> None:
        self.launch, self.machine = launch, machine
        self.lock = new_lock()
        self._make_transport, self._peer_class = make_transport, peer_class
        self._thread, self._token = get_ident(), trio.lowlevel.current_trio_token()
        self._changed = trio.Event()
        self._claim: FolderClaim | None = None
        identity = Member(-1, ("", 0), *machine.identity(), launch.launcher, launch.weight)
        identity = replace(
            identity,
            versions=launch.program.versions,
            why_pure_python=launch.why_pure_python,
            memory_bytes=machine.memory_bytes(),
        )
        self._set_up(Membership(identity, launch.min_peers), launch.evict_after_s)

    @property
    def ending(self) -> Ending | None:
        return self.membership.ending

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        """Run `main` as a peer, through any recoveries, and return how this peer ended."""
        self._reports_deadlocks = trio_compat.can_inspect_tasks()
        if not self._reports_deadlocks:
            self.launch.say(trio_compat.NO_DEADLOCK_REPORTS)
        await self._take_part(main)
        while self.ending is None:  # a joiner that a recovery has caught without a vote
            with self.lock:
                self._set_up(self.membership.rejoined(), self.peer.eviction.patience_s)
                self.peer.joiner.end_if_leaving()
            await self._take_part(main)
        if self.ending.outcome == "finished":
            return replace(self.ending, error=self.peer.exit)
        return self.ending

    # For other threads, such as the one that acts on SIGTERM.

    def forewarn(self) -> bool:
        """Warn the leader that this peer is about to leave, and return whether that was done.

        Only a job with a checkpoint folder is warned. If all its peers are leaving, it then writes
        a checkpoint and moves nothing.
        """
        with self.lock:
            membership = self.membership
            is_running = membership.state is MemberState.RUNNING and not membership.is_leaving
            if membership.settings.folder is None or not is_running:
                return False
            self.dispatcher.request(c.AboutToLeave())
            return True

    def leave(self) -> None:
        """Start to hand over this peer's vps and leave the job. Repeated calls are harmless."""
        with self.lock:
            self.dispatcher.apply(self.membership.leave())

    def end(self, ending: Ending) -> None:
        """End this peer at once, without telling the other peers."""
        with self.lock:
            self.dispatcher.apply(self.membership.end(ending))

    def overdue(self, excuse: str) -> None:
        """End this peer, which failed to leave within `--grace`. `excuse` says why it failed."""
        with self.lock:
            membership, grace = self.membership, f"{self.launch.grace_s:g} s"
            advice = "reach a safe point more often, or raise --grace"
            if self.launch.observer.describe_ranks is not None:
                advice = "heed any warning about the program's loop, or raise --grace"
            trouble = f"could not hand over within {grace}, because {excuse}; {advice}"
            if membership.job_is_stopping and membership.is_live:
                why = f"none was done within the grace of {grace}: {excuse}"
                cause = f"{STOPPING}; {not_written(why, membership.replicas.on_disk)}"
                abort = m.Abort("stopped", STOPPED_STATUS, cause)
                self.dispatcher.apply(membership.abort(Ending.of_abort(abort, own=True), abort))
            elif membership.settings.recover and membership.is_member and self.ending is None:
                self.dispatcher.apply(membership.resign(f"{membership.name} {trouble}"))
            else:
                self.dispatcher.fail(SystemExit(f"it {trouble}"), even_if_halted=True)

    # Acting for the state machine.

    def _carry_out(self, action: Action) -> None:
        peer, membership, observer = self.peer, self.membership, self.launch.observer
        match action:
            case Introduce():
                self.transport.introduce(action.member.id, action.member.address)
            case Unlink(is_dead=True):
                self.transport.drop(action.peer)
            case Unlink():
                self.transport.disconnect(action.peer)
                peer.member_left(action.peer)
            case TellLauncher():
                self.launch.report(action.event)
            case Activate():
                peer.activate(action.ownership)
            case Notice.MEMBERS_CHANGED:
                peer.members_changed()
                if membership.settings.folder is not None and self._claim is None:
                    self._new_claim(membership.settings).keep()  # this peer has just joined
            case Notice.ROLES_CHANGED:
                peer.files.share_names()
                observer.members_changed()
            case Notice.RECOVERED:
                number = self._restored_checkpoint
                observer.note("recovered", generation=membership.recoveries, checkpoint=number)
            case Notice.BEGAN_LEAVING:
                self.machine.began_leaving()
                peer.began_leaving()
            case Notice.NEEDS_SAFE_POINT:
                peer.waiting.request_safe_point()
            case Notice.LAST_CONTACT:
                observer.flush_to_leader()
            case Notice.HALTED:
                peer.files.halt()
                peer.items.halt()
                peer.stop()
                peer.admission.hang_up()
            case Notice.ENDED:
                assert membership.ending is not None
                try:
                    self.machine.ended(membership.ending)
                finally:
                    peer.stop()

    # Generations.

    def _set_up(self, membership: Membership, evict_after_s: float | None) -> None:
        self.membership, self.transport = membership, self._make_transport()
        self.dispatcher = Dispatcher(
            self.transport, membership, self.lock, self._carry_out, self._note_change
        )
        self._make_peer(ResultLog(), None, evict_after_s)

    def _make_peer(
        self, result_log: ResultLog, saved: SavedParts | None, evict_after_s: float | None
    ) -> None:
        lasting = self.launch, self.machine, self.transport, self.membership, self.dispatcher
        self.peer = self._peer_class(*lasting, result_log, saved, evict_after_s)
        self._restored_checkpoint = saved.manifest.number if saved else None

    async def _take_part(self, main: Callable[[], Awaitable[Any]]) -> None:
        """Start the transport, run `main` through any recoveries, and close the transport."""
        try:
            with self.lock:
                self.transport.start(self.dispatcher.pump)
                self.launch.observer.began(self.peer)
                if self.launch.founders and self.membership.is_live:
                    self._found()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.transport.serve)
                try:
                    await self._take_folder()
                    await self._run_generations(main)
                except CheckpointError as error:
                    self.dispatcher.fail(error, even_if_halted=True)
                nursery.cancel_scope.cancel()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self.dispatcher.fail(sole_cause(raised), even_if_halted=True)
        finally:
            await self._close()

    def _found(self) -> None:
        launch, folder = self.launch, self.launch.checkpoint_dir
        resume = launch.resume and folder is not None
        settings = c.CheckpointSettings(
            launch.recover,
            launch.checkpoint_every_s,
            folder,
            resume,
            launch.allow_changed,
            launch.resume_own_only,
            run=f"{launch.job_id:x}",
            directory=launch.directory,
            first_run=f"{launch.job_id:x}",
            between_runs=launch.checkpoints_between_runs,
        )
        if folder is not None:
            self._new_claim(settings)
        self.transport.identify(launch.number)
        self.dispatcher.apply(self.membership.found(launch.number, launch.founders, settings))

    def _new_claim(self, settings: c.CheckpointSettings) -> "FolderClaim":
        from phoenix._runtime.checkpoints.folder_claim import FolderClaim

        self._claim = FolderClaim(settings, self.launch)
        return self._claim

    async def _take_folder(self) -> None:
        """As a founder, claim the checkpoint folder before `main` starts, or else end the job."""
        if self._claim is None or not self.launch.founders:
            return
        try:
            await self.machine.blocking(self._claim.take)
        except CheckpointError as error:
            with self.lock:
                if self.ending is None:
                    refusal = Ending.of_job_error("failed", str(error))
                    self.dispatcher.apply(self.membership.fail(refusal))

    async def _run_generations(self, main: Callable[[], Awaitable[Any]]) -> None:
        membership = self.membership
        await self.peer.run(main, self._reports_deadlocks)
        while await self._recover():
            self.machine.tidy()
            await self.peer.run(main, self._reports_deadlocks)
        if self.ending is None or self.ending.outcome != "finished":
            return
        if membership.settings.recover:
            await self._linger()
        if membership.output_files or membership.settings.folder is not None:
            with trio.move_on_after(_RELEASE_S):
                await self.machine.blocking(self.peer.files.note_finished)

    async def _linger(self) -> None:
        """Wait until the other peers know that the job has finished.

        Otherwise, if the leader crashed now, those that had not heard would run the job again.
        """
        membership = self.membership
        with self.lock:
            self.dispatcher.apply(membership.announce_finish())
        await self._until(lambda: membership.finish_is_known, _LINGER_S)
        with self.lock:
            self.dispatcher.apply(membership.confirm_finish())

    async def _close(self) -> None:
        ending, patience_s = self.ending, _PATIENCE_AFTER_FAILURE_S
        if ending is not None and ending.status == 0:
            # A leaver goes on relaying until the others have found another way.
            patience_s = max(_PATIENCE_S, self.launch.grace_s * (ending.outcome == "left"))
        with trio.CancelScope(shield=True):
            await self.transport.close(patience_s)
            claim, self._claim = self._claim, None
            if claim is not None:
                with trio.move_on_after(_RELEASE_S):
                    await self.machine.blocking(claim.release)
        with self.lock:
            self.membership.replicas.keep_only(None)
            self.peer.mailbox.close()
            self.peer.calls.result_log.close()

    # Recovering.

    async def _recover(self) -> bool:
        """Take part in elections until this peer is ready to run `main` again, and return True.

        Returns False if there is nothing to recover from, or if this peer is out of the job.
        """
        membership = self.membership
        while True:
            with self.lock:
                election, plan = membership.election, membership.plan
                if membership.state not in (MemberState.ELECTING, MemberState.RESTORING):
                    return False
                self.peer.discard_state()
                is_complete = election is not None and election.is_complete
            if election is not None:
                await (self._decide(election) if is_complete else self._await_election(election))
            elif plan is not None and await self._restore(plan):
                return True

    async def _await_election(self, election: Election) -> None:
        """Wait until the election ends, starts a new ballot, or has all its votes.

        Under `--evict-after`, peers that do not answer in time are declared lost. A silent peer's
        launcher first gets a moment to kill it, so that the peer is known to have exited.
        """
        membership, eviction, ballot = self.membership, self.peer.eviction, election.ballot
        patience_s = eviction.patience_s

        def is_on() -> bool:
            return membership.election is election and membership.ending is None

        def has_moved_on() -> bool:
            return not is_on() or election.ballot != ballot or election.is_complete

        with self.lock:
            if patience_s and is_on():
                self.dispatcher.apply(membership.ping_candidate(patience_s))
        await self._until(has_moved_on, patience_s or math.inf)
        with self.lock:
            if has_moved_on():
                return
            silent = membership.silent_voters()
            being_killed = {peer for peer in silent if eviction.ask_launcher_to_kill(peer)}
        await self._until(lambda: not is_on() or being_killed <= election.losses.keys(), KILLING_S)
        with self.lock:
            for peer in silent - election.losses.keys() if is_on() else ():
                reason = f"it did not answer for {patience_s:g} s"
                self.dispatcher.apply(membership.note_loss(peer, reason, exited=False))

    async def _decide(self, election: Election) -> None:
        """Announce a recovery plan, or that the job cannot go on, once all votes are in.

        Only the election's candidate calls this.
        """
        with self.lock:
            if not election.is_complete:
                return
            ballot, causes = election.ballot, election.causes()
            verdict = None if election.has_majority else election.no_majority()
            plan = draft_plan([election.reports[peer] for peer in election.alive])
            plan.first_run = self.membership.settings.first_run
            plan.inherited_calls = self.membership.settings.inherited_calls
            running = self.peer.items.running_on(filter(election.has_exited, election.losses))
            plan.suspects = suspect_items.after_losses(self.membership.suspect_items, running)
        if blame := suspect_items.verdict(plan.suspects, len(plan.members)):
            verdict = verdict or ViewChangeFailed("failed", blame)
        elif any(len(times) > 1 for times in plan.suspects.values()):
            await trio.sleep(_LAUNCHER_VERDICT_S)
        verdict = verdict or await self._complete(plan, causes)
        with self.lock:
            is_on = self.membership.election is election and self.ending is None
            if is_on and election.ballot == ballot:
                self.dispatcher.apply(self.membership.announce_decision(verdict or plan))

    async def _complete(self, plan: RecoveryPlan, causes: str) -> ViewChangeFailed | None:
        """Choose the checkpoint of a recovery plan, and which peer restores each part of it.

        Returns None on success, or else the failure to announce. `causes` describes the losses for
        the user.
        """
        settings, gone, trouble = self.membership.settings, plan.lost_parts(), None
        if settings.folder is not None and not plan.unreplayable:
            assert self._claim is not None
            try:
                await self.machine.blocking(partial(self._claim.complete, plan))
            except CheckpointError as error:
                trouble = str(error)
        if gone and plan.stored is None:
            advice = "with --checkpoint-dir, a job survives any number of crashes at once"
            trouble = trouble or ("no checkpoint is on disk yet" if settings.folder else advice)
            return ViewChangeFailed(
                "failed", f"the job cannot recover: {gone}, since {causes}; {trouble}"
            )
        if trouble is not None:
            return ViewChangeFailed("failed", f"{causes}; {trouble}" if causes else trouble)
        plan.assign_parts()
        plan.summary = plan.describe(causes, settings)
        return None

    async def _restore(self, plan: RecoveryPlan) -> bool:
        """Load this peer's share of the plan's checkpoint, and make a new `Peer` to run from it.

        Returns False if another peer was lost meanwhile, which makes the plan obsolete.
        """
        membership, manifest, old = self.membership, plan.manifest, self.peer
        result_log, parts = old.calls.result_log, None
        if plan.stored is not None:
            from phoenix._storage import checkpoint_io

            assert membership.settings.folder is not None
            load = partial(checkpoint_io.load, plan, membership.settings.folder, membership.me)
            result_log, parts = await self.machine.blocking(load)
        with self.lock:
            if membership.plan is not plan or membership.state is not MemberState.RESTORING:
                return False
            if parts is None:
                parts = {
                    part: blocks
                    for (_, part), blocks in membership.replicas.copies.items()
                    if plan.destinations[part] == membership.me
                }
            if manifest is None:
                result_log = ResultLog()
            if result_log is not old.calls.result_log:
                old.calls.result_log.close()
            result_log.truncate(manifest.call if manifest else 0)
            saved = SavedParts(manifest, parts, plan.stored is None) if manifest else None
            self._make_peer(result_log, saved, old.eviction.patience_s)
            if membership.recoveries:
                furthest = max(old.calls.finished, old.items.interrupted_call)
                self.peer.items.interrupted_call = furthest
            observer = self.launch.observer
            observer.began(self.peer)
            observer.note_restored(self._restored_checkpoint, is_from_disk=plan.stored is not None)
            self.dispatcher.apply(membership.begin_generation())
        return True

    async def _until(self, done: Callable[[], bool], patience_s: float) -> None:
        """Wait until `done()`, for at most `patience_s`. Use this only while no `Peer` runs."""
        with trio.move_on_after(patience_s):
            while True:
                with self.lock:
                    if done():
                        return
                await self._changed.wait()
                self._changed = trio.Event()

    def _note_change(self) -> None:
        if get_ident() == self._thread:
            self._changed.set()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._note_change)
