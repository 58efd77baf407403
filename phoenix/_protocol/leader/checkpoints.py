"""The leader's side of checkpoints: taking them, replicating them, and giving joiners a vote.

Taking a checkpoint
-------------------
This is a blocking coordinated checkpoint. All members pause until no message is in flight, so the
states that they save form a consistent cut, and no channel contents need to be logged. The cut is
always inside a job-wide call that every member has entered, because a replay of `main` can find
that place again.

1. The leader sends Hold. Each member pauses its work and answers with Paused, which carries the
   number of frames that it has sent less the number that it has received.
2. When all members are at rest, those numbers sum to zero and no vp is moving, the leader sends
   Save. A member saves only if its counts are still those that it last reported, and a report that
   crosses the Save voids the round. Together these ensure that nothing is in flight across the cut.
3. Each member copies its state and answers with Saved. The leader sends Proceed, and work resumes.
4. In the background, parts are replicated to other members and written to disk. When every replica
   has landed, the leader sends Committed, and members free the previous checkpoint.

A part of the new checkpoint shares with the old one whatever has not changed, and only the rest is
sent. Under `--checkpoint-every auto`, Save says by how much a member's state may have grown. A
member whose state has grown more puts the checkpoint off, before it has copied anything.

A hold never outlasts its call, and is abandoned when a peer joins or starts to leave. If a replica
of the new checkpoint finds no memory, the leader sends Discarded in place of Committed.

Changing the members
--------------------
The job must survive the loss of any one member at any moment, also while the members change.

- A joiner starts as a non-voter, like a learner in Raft. It gets its vote (VoteGranted) once every
  member has noted it, so that all sides of a later split count it. If it will be the job's second
  peer, or the first peer on a second host, it must also hold the whole checkpoint first: from the
  moment it is announced, the job promises to survive on that peer alone.
- The joiner acknowledges its vote, and only then do the others announce it (JoinComplete) and
  count on its replicas. A non-voter starts over in a recovery, and its replicas are lost with it.
  Joiners go through these steps one at a time, and no checkpoint is begun meanwhile.
- A leaver is dismissed only when no replica or file depends on it, and every member that stays
  knows which checkpoint is committed. After that it is never asked for a copy.
"""

from dataclasses import dataclass, field

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.call_progress import CallProgress
from phoenix._protocol.leader.migration import MigrationTracker
from phoenix._protocol.leader.replicas import ReplicaPlacement
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._protocol.roster import Member, Roster
from phoenix._space.vpset import SPACE

ONCE = "once"  # a checkpoint inside this call saves none of its progress
_MOST_ROUNDS_WITHOUT_PROGRESS = 2
# The most copies of its state that a job has in memory at once, with the live one. Under --recover
# there are two each of the last checkpoint and of the next.
_COPIES_TO_RECOVER, _COPIES_TO_WRITE = 5, 2


@dataclass
class CheckpointAttempt:
    """One try at pausing all members and having them save, from Hold to Proceed."""

    number: int  # that of its first round
    reports: dict[int, s.Paused] = field(default_factory=dict)  # by member, in the present round
    manifest: s.Manifest | None = None  # set while the members save
    # Each member's frame balance and activity counter in the round before.
    previous: dict[int, tuple[int, int]] = field(default_factory=dict)
    activity: int = -1  # the sum of the activity counters at the last stall
    rounds_without_progress: int = 0
    # Ranks that are processes compute on during a checkpoint, unless the job was stopping when it
    # began. Ending the job with such a checkpoint would lose what they have done since.
    may_be_last: bool = True
    longest_pause_s: float = 0.0  # of the members that have saved


@dataclass
class Checkpoints:
    """The part of the leader's state that exists only in a job that takes checkpoints."""

    settings: s.CheckpointSettings
    number: int = 1  # of the next checkpoint
    committed: ReplicaPlacement | None = None  # the checkpoint that a recovery would use
    pending: ReplicaPlacement | None = None  # a newer one, whose replicas are still being sent
    unaware_of_commit: set[int] = field(default_factory=set)  # members that owe a CommitAck
    on_disk: list[str] = field(default_factory=list)
    writing: bool = False  # a checkpoint is being written to disk
    must_resume: bool = False
    unreplayable: bool = False  # the program cannot be replayed, so no checkpoints are taken

    state_bytes: int = 0  # of the whole job, as far as the last attempt could tell

    due: bool = False
    allowed_growth_bytes: int | None = None  # as in Save
    is_urgent: bool = False  # the job has gained its second peer, and has no checkpoint since
    prepared_s: float = 0.0  # the work has paused this long, to prepare the checkpoint that is due
    attempt: CheckpointAttempt | None = None
    round: int = 0  # counts the rounds of Paused reports, through all attempts
    restored_open_call: int = -1  # it has saved progress, so it cannot be cut until it reopens
    failed_call: int = -1  # an attempt failed in this call, so wait until one is due again

    # The non-voters in order of admission, each with the members that have not yet noted it.
    non_voters: dict[int, set[int]] = field(default_factory=dict)
    new_voter: int | None = None  # a joiner that was sent its vote, and has not acknowledged it

    about_to_leave: set[int] = field(default_factory=set)
    is_last: bool = False  # no peer would remain, so the next checkpoint ends the job
    has_last: bool = False  # that checkpoint is saved, and nobody proceeds from it
    stop_message: str | None = None  # says what was written; set when the job can stop

    @staticmethod
    def after(plan: RecoveryPlan, settings: s.CheckpointSettings) -> "Checkpoints":
        """Return the checkpoint state with which the leader starts after the recovery `plan`."""
        checkpoints = Checkpoints(settings, on_disk=plan.on_disk, unreplayable=plan.unreplayable)
        if (manifest := plan.manifest) is not None:
            checkpoints.number, checkpoints.round = manifest.number + 1, manifest.round
            checkpoints.state_bytes = sum(part.size_bytes for part in manifest.parts.values())
            checkpoints.restored_open_call = manifest.call if manifest.is_open else -1
            if plan.stored is None:
                holders = {part: set(peers) for part, peers in plan.holders.items()}
                checkpoints.committed = ReplicaPlacement(manifest, holders)
        return checkpoints

    @property
    def is_saving(self) -> bool:
        return self.attempt is not None and self.attempt.manifest is not None

    @property
    def needed_bytes(self) -> int:
        """The most memory that the job's state takes, with its copies."""
        copies = _COPIES_TO_RECOVER if self.settings.recover else _COPIES_TO_WRITE
        return copies * self.state_bytes

    @property
    def calls(self) -> dict[int, int]:
        """By number, the job-wide call in which each checkpoint in memory was taken."""
        placements = filter(None, (self.committed, self.pending))
        return {each.manifest.number: each.manifest.call for each in placements}

    @property
    def _is_replicating(self) -> bool:
        return self.pending is not None or bool(self.committed and self.committed.in_flight)

    @property
    def _is_anyone_joining(self) -> bool:
        return bool(self.non_voters) or self.new_voter is not None

    def handle(
        self, sender: int, request: s.CheckpointRequest, roster: Roster, current_call: CallProgress
    ) -> list[m.Effect]:
        """Act on a member's message about checkpoints, and return the messages to send.

        Answers that belong to an earlier attempt, or an earlier round of this one, are ignored.
        """
        attempt = self.attempt
        match request:
            case s.CheckpointDue() if attempt is None:
                self._note_due(request)
            case s.PlaceReplicas():
                return self.replicate(roster)
            case s.Paused() if attempt is not None and request.round == self.round:
                if self.is_saving:
                    return self._start_round(attempt, roster, stalled=False)
                attempt.reports[sender] = request
            case s.CannotCheckpoint(number, why) if (
                attempt is not None and number == attempt.number
            ):
                self.failed_call = current_call.number
                if request.part is not None and request.part.vps:
                    self.state_bytes = request.part.size_bytes * SPACE // request.part.vps.size
                if request.cost_s:  # the timer will say when the checkpoint is affordable
                    self.due = self.is_last or self.is_urgent
                effects = self.release(roster, timed_out=request.timed_out, cost_s=request.cost_s)
                return effects + (
                    warn_all(roster, f"no checkpoint was taken: {why}") if why else []
                )
            case s.Saved() if attempt is not None and request.round == self.round:
                attempt.longest_pause_s = max(attempt.longest_pause_s, request.paused_s)
                return self._note_saved_part(attempt, sender, request.part, roster)
            case s.ReplicaStored(number, part) if placement := self._placement(number):
                placement.copied(part, sender)
                return self._commit_if_replicated(roster) + self._promote_joiner(roster)
            case s.ReplicaFailed(number, part) if placement := self._placement(number):
                placement.failed(part, sender)
                return self._warn_of_no_memory(placement, sender, roster) + self.replicate(roster)
            case s.CommitAck(number) if self.committed and self.committed.manifest.number == number:
                self.unaware_of_commit.discard(sender)
            case s.CheckpointWritten():
                return self._note_file(request, roster)
            case s.JoinerNoted(joiner) if joiner in self.non_voters:
                self.non_voters[joiner].discard(sender)
                return self._promote_joiner(roster)
            case s.VoterAck() if sender == self.new_voter:
                self.new_voter = None
                if len(self._staying_voters(roster)) == 2 and not self._can_keep_alone(
                    current_call
                ):
                    self.due, self.is_urgent, self.failed_call = True, True, -1
                return [(tuple(roster.members), s.JoinComplete(sender)), *self.replicate(roster)]
            case s.AboutToLeave():
                self.about_to_leave.add(sender)
            case s.CannotReachCheckpoint(why) if not self.has_last:
                self.stop_message = not_written(why, self.on_disk)
        return []

    # Taking a checkpoint.

    def _note_due(self, due: s.CheckpointDue) -> None:
        # A slow disk must not hold up the checkpoints that are kept in memory.
        is_busy = self.pending if self.settings.recover else self.writing
        if due.allowed_growth_bytes is not None and is_busy:
            return  # under `auto`, the interval depends on how long the last checkpoint takes
        self.due, self.failed_call = True, -1
        self.allowed_growth_bytes = due.allowed_growth_bytes
        self.prepared_s += due.cost_s

    def _can_keep_alone(self, current_call: CallProgress) -> bool:
        """Whether a checkpoint is of any use to a job of one peer.

        One in that peer's memory would die with the peer, but not with a rank that is a process of
        its own. A cluster goes back to its checkpoint after an error too.
        """
        is_kept = self.settings.folder is not None or self.settings.between_runs
        return is_kept or current_call.name == m.RANK_PROCESSES

    def should_hold(self, roster: Roster, current_call: CallProgress) -> bool:
        """Whether to pause for a checkpoint now. All members must be in `current_call`."""
        if (
            not self.due
            or self.unreplayable
            or roster.leaving
            or current_call.number == self.failed_call
        ):
            return False
        if self.settings.between_runs and (
            current_call.name != m.SAVE_RUN or current_call.number in self.calls.values()
        ):
            return False
        if current_call.senior is None:  # the call has not opened
            if current_call.name == m.RETURN or current_call.number == self.restored_open_call:
                return False
            if current_call.name == m.RANK_PROCESSES and not self.is_last:
                return False  # no rank has started yet
        elif current_call.name == ONCE and not self.is_last:
            return False
        if self.is_last or not self.settings.recover:
            return not self.writing
        is_useful = len(roster.members) > 1 or self._can_keep_alone(current_call)
        return is_useful and not self._is_replicating and not self._is_anyone_joining

    def hold(self, roster: Roster, current_call: CallProgress) -> list[m.Effect]:
        """Start an attempt at a checkpoint, by telling every member to pause."""
        self.round += 1
        may_be_last = self.is_last or current_call.name != m.RANK_PROCESSES
        self.attempt = CheckpointAttempt(self.round, may_be_last=may_be_last)
        hold = s.Hold(self.round, self.number, current_call.number, current_call.senior is not None)
        return [(tuple(roster.members), hold)]

    def release(
        self, roster: Roster, *, timed_out: bool = False, cost_s: float = 0.0
    ) -> list[m.Effect]:
        """Abandon any attempt at a checkpoint, and resume the members. One is still due."""
        if self.attempt is None:
            return []
        self.attempt = None
        self.round += 1
        return [(tuple(roster.members), s.Proceed(False, timed_out=timed_out, cost_s=cost_s))]

    def advance(
        self, roster: Roster, current_call: CallProgress, moves: MigrationTracker
    ) -> list[m.Effect]:
        """Order the members to save, if all of them have paused and no message is in flight."""
        attempt = self.attempt
        assert attempt is not None
        assert current_call.signature is not None
        if self.is_saving or moves.orders or moves.switches:
            return []
        reports = attempt.reports.values()
        if len(reports) < len(roster.members) or sum(each.balance for each in reports) != 0:
            return []
        if not all(each.at_rest for each in reports):
            return self._break_stall(attempt, roster, current_call)
        is_open = current_call.senior is not None
        place = current_call.number, current_call.signature, is_open
        attempt.manifest = s.Manifest(self.number, *place, moves.manual, {}, self.round)
        others = tuple(peer for peer in roster.members if peer != roster.leader)
        # Ranks that are processes have taken their snapshots by now, so waiting would save little.
        must_save = self.is_last or self.is_urgent or current_call.name == m.RANK_PROCESSES
        growth_bytes = None if must_save else self.allowed_growth_bytes
        return [
            (others, s.Save(self.round, [], growth_bytes)),
            ((roster.leader,), s.Save(self.round, current_call.results_so_far(), growth_bytes)),
        ]

    def stop(self) -> None:
        """Make the next checkpoint the job's last, because every peer is about to leave."""
        self.is_last, self.due, self.failed_call = True, True, -1
        if self.unreplayable:
            self.stop_message = not_written("the program cannot be replayed", self.on_disk)

    def _break_stall(
        self, attempt: CheckpointAttempt, roster: Roster, current_call: CallProgress
    ) -> list[m.Effect]:
        """Handle a member that cannot pause for the checkpoint, as it waits for one that has.

        Each member reports its frames sent less its frames received. Counts taken at different
        moments can sum to zero while frames are in flight, so the stall is believed only when two
        rounds in a row agree, as in Mattern's four-counter method. Every member may then run its
        program a little further. If that changes nothing several times, the attempt is abandoned.
        """
        counts = {peer: (each.balance, each.activity) for peer, each in attempt.reports.items()}
        if counts != attempt.previous:
            attempt.previous = counts
            return self._start_round(attempt, roster, stalled=False)
        activity = sum(each.activity for each in attempt.reports.values())
        if activity == attempt.activity:
            attempt.rounds_without_progress += 1
        else:
            attempt.activity, attempt.rounds_without_progress = activity, 0
        if attempt.rounds_without_progress < _MOST_ROUNDS_WITHOUT_PROGRESS:
            return self._start_round(attempt, roster, stalled=True)
        self.failed_call = current_call.number
        return self.release(roster)

    def _start_round(
        self, attempt: CheckpointAttempt, roster: Roster, *, stalled: bool
    ) -> list[m.Effect]:
        self.round += 1
        attempt.reports, attempt.manifest = {}, None
        return [(tuple(roster.members), s.RepeatRound(self.round, stalled))]

    def _note_saved_part(
        self, attempt: CheckpointAttempt, peer: int, part: s.Part | None, roster: Roster
    ) -> list[m.Effect]:
        """Record one member's part. After the last, resume work and start to replicate and write.

        If the previous checkpoint is still being written, this one stays in memory only.
        """
        manifest = attempt.manifest
        assert manifest is not None
        if part is None:
            return self._start_round(attempt, roster, stalled=False)
        manifest.parts[peer] = part
        if len(manifest.parts) < len(roster.members):
            return []
        manifest.parts = {peer: manifest.parts[peer] for peer in roster.members}
        self.attempt, self.due, self.number = None, False, self.number + 1
        self.state_bytes = sum(part.size_bytes for part in manifest.parts.values())
        cost_s = self.prepared_s + attempt.longest_pause_s
        self.is_urgent, self.prepared_s = False, 0.0
        to_disk = self.settings.folder is not None and not self.writing
        self.writing |= to_disk
        file: list[m.Effect] = [((roster.leader,), s.WriteCheckpoint(manifest))] if to_disk else []
        if self.is_last and to_disk and attempt.may_be_last:
            self.has_last = True
            return file
        self.due = self.is_last
        effects = [(tuple(roster.members), s.Proceed(True, to_disk, cost_s=cost_s)), *file]
        if self.settings.recover:
            self.pending = ReplicaPlacement(manifest, {peer: {peer} for peer in manifest.parts})
            effects.append(((roster.leader,), s.PlaceReplicas()))
        return effects

    def _note_file(self, filed: s.CheckpointWritten, roster: Roster) -> list[m.Effect]:
        self.writing = False
        if filed.trouble is None:
            self.on_disk = [*(self.on_disk[:1] or [filed.name]), filed.name]
            if self.has_last:
                self.stop_message = f"a checkpoint was written to {filed.name}; go on with --resume"
            return [(tuple(roster.members), s.OnDisk(self.on_disk, filed.number, filed.round))]
        trouble = f"{self.settings.folder} cannot be written: {filed.trouble}"
        if self.has_last:
            self.stop_message = not_written(trouble, self.on_disk)
            return []
        return warn_all(roster, f"a checkpoint is not on disk, as {trouble}; the job goes on")

    # Replicating it.

    def replicate(self, roster: Roster) -> list[m.Effect]:
        """Order the replicas that the newest checkpoint lacks, and commit it if it lacks none.

        This also gives a waiting joiner its vote in elections, if it is ready for that.
        """
        effects: list[m.Effect] = []
        newest = self.pending or self.committed
        if newest is not None and not self.is_last:
            if not (newest is self.pending and newest.full):
                before = self.committed if newest is self.pending else None
                effects = newest.replicate(self._staying_voters(roster), before)
            effects += self._commit_if_replicated(roster)
        return effects + self._promote_joiner(roster)

    def _placement(self, number: int) -> ReplicaPlacement | None:
        placements = filter(None, (self.committed, self.pending))
        return next((each for each in placements if each.manifest.number == number), None)

    def _warn_of_no_memory(
        self, placement: ReplicaPlacement, peer: int, roster: Roster
    ) -> list[m.Effect]:
        trouble = f"there is no memory to copy it to {roster.name(peer)}"
        if placement is self.pending:
            return warn_all(roster, f"a checkpoint is not kept in memory, as {trouble}")
        risk = "the job may not survive a crash until the next one"
        return warn_all(roster, f"the last checkpoint lacks a replica, as {trouble}; {risk}")

    def _commit_if_replicated(self, roster: Roster) -> list[m.Effect]:
        """Once no replica of the new checkpoint is in flight, commit it or else discard it."""
        if self.pending is None or not self.pending.is_settled:
            return []
        if self.pending.full:
            discarded, self.pending = s.Discarded(self.pending.manifest.number), None
            # The members may have changed since the committed checkpoint was last replicated.
            return [(tuple(roster.members), discarded), *self.replicate(roster)]
        self.committed, self.pending = self.pending, None
        self.unaware_of_commit = set(roster.members)
        return [(tuple(roster.members), s.Committed(self.committed.manifest))]

    def _staying_voters(self, roster: Roster) -> list[Member]:
        """Return the members that can be trusted with replicas: not leaving, and fully joined.

        A joiner that has yet to acknowledge its vote in elections may have to start over in a
        recovery, and would lose its replicas.
        """
        return [
            roster.members[peer]
            for peer in roster.staying()
            if peer not in self.non_voters and peer != self.new_voter
        ]

    # Changing the members.

    def admitted(self, joiner: int, roster: Roster) -> list[m.Effect]:
        """Record a joiner that has no vote in elections yet, and tell it of the checkpoints."""
        self.non_voters[joiner] = roster.members.keys() - {joiner}
        effects: list[m.Effect] = [((joiner,), s.OnDisk(self.on_disk, None))]
        return effects + (
            [((joiner,), s.Committed(self.committed.manifest))] if self.committed else []
        )

    def needs_leavers(self, roster: Roster) -> bool:
        """Return whether leavers must stay for now, because a checkpoint may depend on them.

        A leaver's replicas are replaced only in the newest checkpoint. If the leader died before
        any survivor had heard that this checkpoint was committed, they would go back to the one
        before, and would need the leaver's replicas of that.
        """
        is_busy = self.writing or self.attempt or self._is_replicating or self._is_anyone_joining
        return bool(is_busy or self.unaware_of_commit - roster.leaving)

    def dismissed(self, peer: int) -> None:
        for placement in (self.committed, self.pending):
            if placement is not None:
                placement.forget(peer)

    def forget(self, peer: int, roster: Roster) -> list[m.Effect]:
        """Stop waiting for answers from a peer that has left."""
        self.about_to_leave.discard(peer)
        self.unaware_of_commit.discard(peer)
        for unaware in self.non_voters.values():
            unaware.discard(peer)
        return self._promote_joiner(roster)

    def _promote_joiner(self, roster: Roster) -> list[m.Effect]:
        """Give the next joiner its vote in elections, or first order the replicas that it needs."""
        if self.new_voter is not None or not self.non_voters:
            return []
        joiner, unaware = next(iter(self.non_voters.items()))
        if unaware:
            return []
        if self._must_hold_everything(joiner, roster):
            if self.pending is not None:
                return []  # the committed checkpoint is about to be replaced
            if self.committed is not None and not self.committed.holds_all_it_can(joiner):
                return [] if self.is_last else self.committed.copy_everything_to(joiner)
        del self.non_voters[joiner]
        self.new_voter = joiner
        return [((joiner,), s.VoteGranted())]

    def _must_hold_everything(self, joiner: int, roster: Roster) -> bool:
        """Return whether `joiner` needs a copy of the whole checkpoint before it gets a vote.

        It does if the loss of one other peer, or of one other host, would leave only the joiner.
        """
        voters = self._staying_voters(roster)
        hosts = {voter.host for voter in voters}
        adds_a_second_host = len(hosts) == 1 and roster.members[joiner].host not in hosts
        return joiner not in roster.leaving and (len(voters) < 2 or adds_a_second_host)


def not_written(why: str, on_disk: list[str]) -> str:
    """The end of the last line that a stopping job prints, if it could not write a checkpoint."""
    earlier = f"; --resume will go on from the earlier {on_disk[-1]}" if on_disk else ""
    return f"no checkpoint was written, as {why}{earlier}"


def warn_all(roster: Roster, text: str) -> list[m.Effect]:
    """Have every launcher of the job print a warning."""
    return [(tuple(roster.members), m.PublishedEvent({"event": "say", "text": f"warning: {text}"}))]
