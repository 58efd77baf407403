"""The leader's state machine, which puts joins, leaves, moves and job-wide calls in one order.

The leader is the longest-serving member that is not leaving. It acts as a sequencer: members send
it requests, and it answers with messages that every member receives in the same order. As in
etcd's raft, this code does no I/O and reads no clock. Each method takes one input and returns
effects, which are messages with their receivers, and the runtime sends them.

The leader's state is not replicated. If the leader crashes, the job either ends or goes back to a
checkpoint under a new leader (see election.py). If the leader wants to leave, it first transfers
the leadership:

1. It sends NewLeader to all members, and from then on only queues the requests that it receives.
2. Each member answers with NewLeaderAck, and sends its later requests to the successor.
3. When all have answered, the old leader sends its whole `Coordinator` to the successor, which
   handles the queued requests. So every member has received the old leader's last message before
   the successor sends its first, and members see one unbroken log.

Any other member leaves in three steps. Its vps are moved away. It is dismissed once it holds
nothing and no message can still be on its way to it. It has left once everything that it sent has
arrived.

The other modules of this package each keep one part of the leader's state.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.call_progress import CallProgress
from phoenix._protocol.leader.checkpoints import Checkpoints, warn_all
from phoenix._protocol.leader.departures import DepartureTracker
from phoenix._protocol.leader.memory_limits import MemoryLimits
from phoenix._protocol.leader.migration import MigrationTracker
from phoenix._protocol.leader.quiescence import QuiescenceDetector, deadlock_report
from phoenix._protocol.leader.rank_placement import place_ranks
from phoenix._protocol.leader.speeds import SpeedEstimator
from phoenix._protocol.recovery_plan import RecoveryPlan
from phoenix._protocol.roster import Member, Roster
from phoenix._space.ownership import Ownership

STOPPED_STATUS = 75  # EX_TEMPFAIL: schedulers take it as "run me again"
STOPPING = "every peer is leaving, so the job stops unfinished"
# Planning takes long in a job with more members than this. So there, the joins and leaves that come
# while vps are moving share one new plan, at the next tick.
MEMBERS_TO_PLAN_AT_ONCE = 16


@dataclass
class Coordinator:
    """Everything that the leader knows. It is a sendable value, so that it can be transferred."""

    roster: Roster
    min_peers: int
    absent: set[int]  # founders that have not reported in
    next_id: int  # for the next joiner
    reported_in: list[Member] = field(default_factory=list)  # founders, as they reported in
    moves: MigrationTracker | None = None  # None until the job starts
    current_call: CallProgress = field(default_factory=CallProgress)
    quiescence: QuiescenceDetector = field(default_factory=QuiescenceDetector)
    speeds: SpeedEstimator = field(default_factory=SpeedEstimator)
    memory: MemoryLimits = field(default_factory=MemoryLimits)
    must_rebalance: bool = False  # the members or their weights have changed since the last plan
    new_joiners: set[int] = field(default_factory=set)  # joiners that have not entered a call
    departures: DepartureTracker = field(default_factory=DepartureTracker)
    not_yet_following: set[int] | None = None  # during a transfer: who owes a NewLeaderAck
    backlog: list[tuple[int, m.LeaderRequest]] = field(default_factory=list)  # queued in a transfer
    waits_for_joiner: bool = False  # the next call waits briefly, so that a joiner can catch up
    over: bool = False  # the job, or this generation of it, has ended
    checkpoints: Checkpoints | None = None  # set if the job takes checkpoints
    # In a resumable mpi4py job: why a peer cannot run a rank, by (peer, rank).
    refused_ranks: dict[tuple[int, int], str] = field(default_factory=dict)

    @staticmethod
    def for_founders(
        founders: list[Member], min_peers: int, settings: s.CheckpointSettings | None = None
    ) -> "Coordinator":
        """Return the leader's state for a job that starts or recovers. `founders[0]` leads."""
        members = {member.id: member for member in founders}
        roster = Roster(members, leader=founders[0].id)
        checkpoints = (
            Checkpoints(settings, must_resume=settings.resume)
            if settings and settings.saves
            else None
        )
        return Coordinator(
            roster, min_peers, set(members), max(members) + 1, checkpoints=checkpoints
        )

    def continue_from(self, plan: RecoveryPlan) -> list[m.Effect]:
        """Set up the job to go on from the recovery `plan`, once all members have replayed."""
        assert self.checkpoints is not None
        self.checkpoints = Checkpoints.after(plan, self.checkpoints.settings)
        self.next_id, self.roster.serial = plan.next_id, plan.serial
        if plan.started:
            self.min_peers = 1
        if plan.manifest is not None:
            self.moves = MigrationTracker(plan.ownership, plan.manifest.manual)
            self.current_call.number = plan.manifest.call
            self.memory.note_need(self.checkpoints.needed_bytes)
        return self.checkpoints.replicate(self.roster)

    @property
    def is_transferring(self) -> bool:
        """Whether the leadership is being transferred to another member."""
        return self.not_yet_following is not None

    def handle(self, sender: int, request: m.LeaderRequest) -> list[m.Effect]:
        """Take one request from a member, and return the messages to send."""
        if self.over or sender not in self.roster.members:
            return []
        if isinstance(request, m.MemberLost):
            lost_a_member = request.peer in self.roster.members
            return self._abort("error", 1, request.cause) if lost_a_member else []
        if self.not_yet_following is not None:
            if not isinstance(request, m.NewLeaderAck):
                self.backlog.append((sender, request))
                return []
            self.not_yet_following.remove(sender)
            return (
                []
                if self.not_yet_following
                else [((self.roster.leader,), m.LeadershipTransfer(self))]
            )
        if isinstance(request, m.PublishEvent):
            return self._show(request.event, self.roster.members[sender].launcher)
        return self._advance(self._apply(sender, request))

    def take_over(self) -> list[m.Effect]:
        """Start to lead as the successor, and handle the requests queued during the transfer."""
        self.not_yet_following, self.waits_for_joiner = None, False
        backlog, self.backlog = self.backlog, []
        effects = [self._to_all(m.OpenLink())]
        # The leavers come first. If this peer is one of them, it then picks a successor that stays.
        for sender, request in backlog:
            if isinstance(request, m.LeaveRequest):
                effects += self._note_leaver(sender)
        effects = self._advance(effects)
        for sender, request in backlog:
            if not isinstance(request, m.LeaveRequest):
                effects += self.handle(sender, request)
        return effects

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def wait_for_joiner(self) -> None:
        """Keep the next job-wide call from opening, until a joiner is admitted or a tick comes."""
        self.waits_for_joiner = True

    def tick(self) -> list[m.Effect]:
        """Do what has been put off for a moment. Call this a few times a second."""
        if self.is_transferring or self.over:
            return []
        ends_wait = self._is_held_for_joiner
        self.waits_for_joiner &= not ends_wait
        if self.must_rebalance:
            return self._advance(self._rebalance(at_once=True))
        return self._advance([]) if ends_wait else []

    @property
    def _is_held_for_joiner(self) -> bool:
        return self.waits_for_joiner and len(self.current_call.entered) == len(self.roster.members)

    def admit(self, member: Member, signature: m.Signature | None) -> list[m.Effect] | None:
        """Answer a joiner that has replayed the whole result log and asks to become a member.

        `signature` is the job-wide call that the joiner has entered, if any. The answer is
        JoinAccepted, or JoinTooLate if the joiner's `main` has returned before the job's, or
        JoinDeferred if a call is open that the joiner must enter first, or JoinRefused if it has
        entered a different call. Returns the messages to send, or None if the members cannot change
        just now, in which case the caller should try again after the next event.
        """
        current_call, checkpoints = self.current_call, self.checkpoints
        if self.over or self.is_transferring or self.absent or current_call.outcome is not None:
            return None
        if checkpoints is not None and (checkpoints.is_saving or checkpoints.is_last):
            return None
        if signature is not None and signature.name == m.RETURN and current_call.name != m.RETURN:
            return [((member.id,), m.JoinTooLate())]
        if signature is None and current_call.senior is not None:
            return [((member.id,), m.JoinDeferred())]
        if signature and (cause := current_call.disagreement(signature, f"the joining {member}")):
            return [((member.id,), m.JoinRefused(cause))]
        effects = checkpoints.release(self.roster) if checkpoints else []
        effects.append(self._to_all(m.MemberJoined(member)))
        self.roster.add(member)
        self.waits_for_joiner = False
        if signature is not None:
            current_call.enter(member.id, signature, str(member))
        elif self.moves is not None:
            self.new_joiners.add(member.id)
        welcome = m.JoinAccepted(
            list(self.roster.members.values()),
            sorted(self.roster.leaving),
            self.roster.serial,
            self.moves.ownership if self.moves else None,
            current_call.senior,
            self.next_id,
            checkpoints.round if checkpoints else 0,
            checkpoints.calls if checkpoints else {},
        )
        effects.append(((member.id,), welcome))
        effects += checkpoints.admitted(member.id, self.roster) if checkpoints else []
        return self._advance(effects + self._rebalance())

    def _apply(self, sender: int, request: m.LeaderRequest) -> list[m.Effect]:
        """Record what `request` says. `_advance` then takes the steps that it has made possible."""
        match request:
            case m.MemberReady(member):
                return self._note_ready(member)
            case m.LeaveRequest():
                return self._note_leaver(sender)
            case s.CheckpointRequest():
                assert self.checkpoints is not None
                effects = self.checkpoints.handle(sender, request, self.roster, self.current_call)
                return effects + self._fit_into_memory(self.checkpoints)
            case m.LeaverFinished(flushing):
                self.departures.note_finished(sender, flushing, self.roster.members.keys())
            case m.FlushAck(leaver):
                if leaver in self.roster.members:
                    self.departures.note_flush(leaver, sender)
            case m.IdleReport(call):
                if call == self.current_call.number:
                    self.quiescence.report(sender, request)
            case m.IdleProbeReply():
                self.quiescence.answer(sender, request)
            case (
                m.CallEntered(call)
                | m.CallResults(call)
                | m.CallFailed(call)
                | m.CallCutShort(call)
            ):
                if call == self.current_call.number:
                    return self._apply_to_call(sender, request)
            case _:
                assert self.moves is not None
                return self._apply_to_moves(self.moves, sender, request)
        return []

    def _apply_to_call(self, sender: int, request: m.LeaderRequest) -> list[m.Effect]:
        match request:
            case m.CallEntered(_, signature):
                who = self.roster.name(sender)
                if cause := self.current_call.disagreement(signature, who):
                    return self._abort("mismatch", 1, cause)
                self.current_call.enter(sender, signature, who)
                self.new_joiners.discard(sender)
                if self.moves is not None:
                    self.moves.note_progress([sender])
            case m.CallResults() if self.current_call.outcome is None:
                self.current_call.report(request)
            case m.CallFailed(_, error):
                self.current_call.decide([], error)
            case m.CallCutShort():
                self.current_call.decide([], cut_short=True)
        return []

    def _apply_to_moves(
        self, moves: MigrationTracker, sender: int, request: m.LeaderRequest
    ) -> list[m.Effect]:
        match request:
            case m.ClaimRequest():
                self.quiescence.cancel_probe()
                return moves.claim(sender, request)
            case m.MoveRequest(vps, destination) if destination in self.roster.staying():
                moves.shuffle(vps, destination)
            case m.CannotRunRank(rank, cause):
                self.refused_ranks[sender, rank] = cause
                return self._rebalance(at_once=True)
            case m.MoveArrived():
                self.speeds.window.clear()
                moves.arrived(request)
            case m.MoveDeclined():
                moves.declined(request)
            case m.RouteSwitched(change):
                moves.switched(change, sender)
            case m.SpeedSample(call) if call == self.current_call.number and not moves.orders:
                staying = len(self.roster.members) - len(self.roster.leaving)
                is_full = self.speeds.add_sample(sender, request) >= staying
                if is_full and self.speeds.compare(self._staying_weights()):
                    return self._rebalance()
        return []

    def _note_ready(self, member: Member) -> list[m.Effect]:
        """Record that a starting peer is ready. After the last one, announce the members."""
        self.absent.discard(member.id)
        if member != self.roster.members[member.id] or member.id == self.roster.leader:
            self.roster.members[member.id] = member
            self.reported_in.append(member)
        if self.absent:
            return []
        effects = [self._to_all(m.AllMembersReady(self.reported_in))]
        if self.moves is not None:  # the ownership came from a checkpoint
            effects += [self._to_all(m.JobStarted(self.moves.ownership)), *self._rebalance()]
        return effects

    def _note_leaver(self, peer: int) -> list[m.Effect]:
        """Mark `peer` as leaving, and start to move its vps and replicas to those that stay."""
        roster, checkpoints = self.roster, self.checkpoints
        if checkpoints is not None and checkpoints.is_last:
            return []
        roster.leaving.add(peer)
        effects = [self._to_all(m.MemberLeaving(peer))]
        effects += [*self.moves.note_leaver(peer), *self._rebalance()] if self.moves else []
        if checkpoints is not None and roster.staying():
            effects += [] if checkpoints.is_saving else checkpoints.release(roster)
            effects += checkpoints.replicate(roster)
        return effects

    def _advance(self, effects: list[m.Effect]) -> list[m.Effect]:
        """Add to `effects` every step that has become possible. This runs after each input.

        The steps come in order of priority: stopping the job, seeing leavers out, starting the job,
        advancing the job-wide call, and last quiescence detection, which is meaningful only when
        nothing else is happening.
        """
        if self.absent or self.over:
            return effects
        if (checkpoints := self.checkpoints) is not None:
            effects += self._stop_if_none_would_remain(checkpoints)
            if checkpoints.stop_message is not None:
                cause = f"{STOPPING}; {checkpoints.stop_message}"
                return effects + self._abort("stopped", STOPPED_STATUS, cause)
            if checkpoints.has_last:
                return effects
        if self.roster.leaving:
            effects += self._advance_leavers()
            if self.over or self.is_transferring:
                return effects
        if self.moves is None:
            return effects + self._start()
        effects += self.moves.announce(self.roster.members)
        if self.must_rebalance:
            effects += self._rebalance()
        if checkpoints is not None and self.current_call.outcome is not None:
            effects += checkpoints.release(self.roster)
        effects += self._advance_call(self.moves)
        if effects:
            self.quiescence.cancel_probe()
        if self.over or self._is_held_for_joiner or self.must_rebalance or self.moves.switches:
            return effects
        if self.quiescence.confirmed:
            return self._advance(self._conclude_from_quiescence())
        return effects + self.quiescence.probe(self.roster.members)

    def _stop_if_none_would_remain(self, checkpoints: Checkpoints) -> list[m.Effect]:
        """If every peer is about to leave, keep them all at work until a checkpoint is on disk."""
        roster = self.roster
        if checkpoints.is_last or checkpoints.settings.folder is None or self.moves is None:
            return []
        if len(roster.leaving | checkpoints.about_to_leave) < len(roster.members):
            return []
        checkpoints.stop()
        roster.leaving = set(self.departures.dismissed)  # the others work on as if they stayed
        self.moves.stop_balancing()
        self.must_rebalance = False
        return [self._to_all(s.Stopping())]

    def _advance_leavers(self) -> list[m.Effect]:
        """Transfer the leadership if the leader is leaving, or else remove and dismiss leavers."""
        roster = self.roster
        if len(roster.leaving) == len(roster.members):
            cause = f"{STOPPING}; no checkpoint was written"
            return self._abort("stopped", STOPPED_STATUS, cause)
        if roster.leader in roster.leaving:
            roster.leader = roster.staying()[0]
            self.not_yet_following = set(roster.members)
            return [self._to_all(m.NewLeader(roster.leader))]
        effects: list[m.Effect] = []
        while (leaver := self.departures.next_flushed_leaver()) is not None:
            effects.append(self._to_all(m.MemberLeft(leaver)))
            self._remove(leaver)
            effects += self.checkpoints.forget(leaver, roster) if self.checkpoints else []
        if self.checkpoints is not None and self.checkpoints.needs_leavers(roster):
            return effects
        involved = self.moves.involved if self.moves else set()
        for peer in sorted(roster.leaving - involved - self.departures.dismissed):
            self.departures.dismissed.add(peer)
            if self.checkpoints is not None:
                self.checkpoints.dismissed(peer)
            effects.append(((peer,), m.LeaveGranted()))
        return effects

    def _remove(self, peer: int) -> None:
        self.roster.remove(peer)
        self.departures.forget(peer)
        self.new_joiners.discard(peer)
        self.current_call.entered.discard(peer)
        self.quiescence.forget(peer)
        if self.moves is not None:
            self.moves.forget(peer)

    def _start(self) -> list[m.Effect]:
        """Share out the vps, once `min_peers` members are there.

        A job that resumes from disk starts with an election instead, so it waits until every joiner
        has a vote.
        """
        weights = self._staying_weights()
        if len(weights) < self.min_peers:
            return []
        if self.checkpoints is not None and self.checkpoints.must_resume:
            self.over = not self.checkpoints.non_voters
            return [((self.roster.leader,), s.Resume())] if self.over else []
        self.moves = MigrationTracker(Ownership.equal(list(weights), list(weights.values())))
        return [self._to_all(m.JobStarted(self.moves.ownership))]

    def _advance_call(self, moves: MigrationTracker) -> list[m.Effect]:
        """Take the next step of the present job-wide call: close it, checkpoint it, or open it.

        No vp may be between two peers when a call opens or closes, so moves that are under way are
        recalled first. At other times, moves are planned as usual. `messages()` and the return from
        `main` never open, and end by quiescence instead.
        """
        current_call = self.current_call
        all_entered = len(current_call.entered) == len(self.roster.members)
        if all_entered and current_call.outcome is not None:
            if moves.orders:
                return moves.recall_all(at_once=True)
            self.over = current_call.name == m.RETURN
            self.current_call = CallProgress(current_call.number + 1)
            self.quiescence.reports.clear()
            self.speeds = SpeedEstimator(self.speeds.measured)
            closed = self._to_all(m.CallClosed(current_call.outcome))
            if self.over:
                return [closed]
            moves.note_progress(self.roster.members)
            return [*moves.announce(self.roster.members, at_once=True), closed, *self._plan(moves)]
        checkpoints = self.checkpoints
        if checkpoints is not None and checkpoints.attempt is not None:
            # Peers that are held in messages() can still trade vps, and a claim may need them to.
            may_move = current_call.name == m.MESSAGES and not checkpoints.is_saving
            effects = self._plan(moves) if may_move else []
            return effects + checkpoints.advance(self.roster, current_call, moves)
        is_due = (
            checkpoints is not None
            and all_entered
            and checkpoints.should_hold(self.roster, current_call)
        )
        checkpoint = checkpoints if is_due else None
        if checkpoint and (current_call.senior is not None or current_call.ends_at_quiescence):
            if moves.orders and current_call.senior is not None:
                return moves.recall_all(at_once=checkpoint.is_last)
            return checkpoint.hold(self.roster, current_call)
        if (
            not all_entered
            or current_call.senior is not None
            or current_call.ends_at_quiescence
            or self.waits_for_joiner
        ):
            return self._plan(moves)
        effects = []
        if not current_call.opening:
            # One round of moves fits in here, or a run of short calls would starve a leaver.
            current_call.opening = True
            effects = self._plan(moves)
        if moves.orders:
            return effects + moves.recall_all(at_once=False)
        if checkpoint:
            return effects + checkpoint.hold(self.roster, current_call)
        current_call.senior = self.roster.leader
        effects += moves.announce(self.roster.members, at_once=True)
        opened = self._to_all(m.CallOpened(current_call.senior))
        if (signature := current_call.signature) and signature.name == m.RANK_PROCESSES:
            effects += self._place_ranks(moves, signature.total, is_starting=True)
        return [*effects, opened, *self._plan(moves)]

    def _plan(self, moves: MigrationTracker) -> list[m.Effect]:
        """Order the moves that can start, between peers that are at the same place in `main`."""
        return moves.plan(self.roster, partial(self.current_call.destination_for, self.roster))

    def _conclude_from_quiescence(self) -> list[m.Effect]:
        """Decide what it means that every peer is idle and no message is in flight.

        If all peers are ready for the call to end, it ends. If the only peers outside the call are
        joiners that wait for a message from before their time, they are evicted. Anything else is a
        deadlock.
        """
        reports = self.quiescence.reports
        resting = self.quiescence.all_resting
        self.quiescence = QuiescenceDetector(round=self.quiescence.round)
        if resting:
            self.current_call.decide([])
            unread = sum(idle.unread for idle in reports.values())
            if self.current_call.name != m.RETURN or not unread:
                return []
            counted = "1 message was" if unread == 1 else f"{unread} messages were"
            text = f"warning: {counted} never received"
            if self.moves is not None and self.moves.manual:
                text += "; messages to unowned vps wait for a claim"
            return self._show({"event": "log", "text": text})
        behind = self.roster.members.keys() - self.current_call.entered
        never_took_part = {peer for peer in self.new_joiners if not reports[peer].has_received}
        if self.current_call.entered and behind and behind <= never_took_part:
            self.new_joiners -= behind
            cause = (
                f"it waits for a message, and the job has gone on to {self.current_call.signature}"
            )
            return [
                (tuple(sorted(behind)), m.JoinerEvicted(cause, self.current_call.name == m.RETURN))
            ]
        return self._abort("deadlock", 1, deadlock_report(reports, self.roster))

    def _staying_weights(self) -> dict[int, float]:
        return {peer: self.roster.members[peer].weight for peer in self.roster.staying()}

    def _rebalance(self, *, at_once: bool = False) -> list[m.Effect]:
        """Choose a new map for the members that are staying. A large job may put that off."""
        moves, roster = self.moves, self.roster
        if moves is None or len(roster.leaving) == len(roster.members):
            return []
        is_large = len(roster.members) > MEMBERS_TO_PLAN_AT_ONCE
        self.must_rebalance = is_large and bool(moves.moving) and not at_once
        if self.must_rebalance:
            return []
        if (signature := self.current_call.signature) and signature.name == m.RANK_PROCESSES:
            effects = self._place_ranks(moves, signature.total)
        else:
            self.speeds.restart()
            weights = self.speeds.weights(self._staying_weights())
            effects = moves.rebalance(self.memory.limit(weights, roster.members))
        while self.memory.warnings and not moves.manual:
            effects += warn_all(roster, self.memory.warnings.pop())
        return effects

    def _fit_into_memory(self, checkpoints: Checkpoints) -> list[m.Effect]:
        """Rebalance if the size of the job's state has changed, and some host's memory matters."""
        if checkpoints.is_last or not self.memory.note_need(checkpoints.needed_bytes):
            return []
        was_limiting = self.memory.is_limiting
        self.memory.limit(self.speeds.weights(self._staying_weights()), self.roster.members)
        return self._rebalance() if was_limiting or self.memory.is_limiting else []

    def _place_ranks(
        self, moves: MigrationTracker, size: int, *, is_starting: bool = False
    ) -> list[m.Effect]:
        """Share out the ranks of a resumable job, or end the job if no peer can run one of them."""
        staying, refused = self.roster.staying(), self.refused_ranks
        for (_, rank), cause in refused.items():
            if all((peer, rank) in refused for peer in staying):
                return self._abort("error", 1, f"no peer can run rank {rank}: {cause}")
        weights = self.memory.limit(self._staying_weights(), self.roster.members)
        members = [replace(self.roster.members[peer], weight=weights[peer]) for peer in staying]
        choose = partial(
            place_ranks, size=size, staying=members, refused=refused, is_starting=is_starting
        )
        return moves.aim_for(choose, staying)

    def _show(self, event: dict[str, object], shown_at: str | None = None) -> list[m.Effect]:
        """Pass a log or progress event to one member of each launcher, except `shown_at`."""
        return [(self.roster.one_for_each_launcher(but=shown_at), m.PublishedEvent(event))]

    def _abort(self, reason: str, status: int, cause: str) -> list[m.Effect]:
        self.over = True
        return [self._to_all(m.Abort(reason, status, cause))]

    def _to_all(self, message: m.Message) -> m.Effect:
        return tuple(self.roster.members), message
