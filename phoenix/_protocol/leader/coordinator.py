"""The lead: the one place where joins, leaves, moves and job-wide calls are put in order.

- The lead is the longest-serving peer that is not leaving. All it knows is in this object, which
  is sendable, so a lead that wants to leave first passes it on.
- Each member hears one unbroken log: a successor speaks only after every member has acknowledged
  the last word of the lead before it.
- A leaver is dismissed when it holds nothing and no message can still be on its way to it, and it
  has left when all that it sent has arrived.
"""

from dataclasses import dataclass, field
from functools import partial

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.calls import Tally
from phoenix._protocol.leader.checkpoints import Checkpoints
from phoenix._protocol.leader.departures import Departures
from phoenix._protocol.leader.migration import Moves
from phoenix._protocol.leader.quiescence import Quiet, deadlock_report
from phoenix._protocol.leader.speeds import Speeds
from phoenix._protocol.recovery_plan import Plan
from phoenix._protocol.roster import Member, Roster
from phoenix._space.ownership import Ownership

STOPPED_STATUS = 75  # EX_TEMPFAIL: schedulers take it as "run me again"
STOPPING = "every peer is leaving, so the job stops unfinished"


@dataclass
class Coordinator:
    roster: Roster
    min_peers: int
    absent: set[int]  # founders that have not reported in
    next_id: int
    changed: list[Member] = field(default_factory=list)  # founders, as they reported in
    moves: Moves | None = None  # None until the job starts
    tally: Tally = field(default_factory=Tally)
    quiet: Quiet = field(default_factory=Quiet)
    speeds: Speeds = field(default_factory=Speeds)
    novices: set[int] = field(default_factory=set)  # joiners yet to enter a call
    departures: Departures = field(default_factory=Departures)
    unfollowing: set[int] | None = None  # set while the lead is passed on
    backlog: list[tuple[int, m.Request]] = field(default_factory=list)
    door_held: bool = False  # no call opens, so that a joiner can catch up
    over: bool = False
    saving: Checkpoints | None = None  # set if the job takes checkpoints

    @staticmethod
    def found(
        founders: list[Member], min_peers: int, terms: s.CheckpointSettings | None = None
    ) -> "Coordinator":
        members = {member.id: member for member in founders}
        roster = Roster(members, leader=founders[0].id)
        saving = Checkpoints(terms, must_resume=terms.resume) if terms and terms.saves else None
        return Coordinator(roster, min_peers, set(members), max(members) + 1, saving=saving)

    def follow(self, plan: Plan) -> list[m.Effect]:
        """Have the members that were just found go on from `plan`, once they have all replayed."""
        assert self.saving is not None
        self.saving = Checkpoints.after(plan, self.saving.terms)
        self.next_id, self.roster.serial = plan.next_id, plan.serial
        if plan.started:
            self.min_peers = 1
        if plan.manifest is not None:
            self.moves = Moves(plan.ownership, plan.manifest.manual)
            self.tally.number = plan.manifest.call
        return self.saving.mend(self.roster)

    @property
    def retiring(self) -> bool:
        return self.unfollowing is not None

    def handle(self, sender: int, request: m.Request) -> list[m.Effect]:
        if self.over or sender not in self.roster.members:
            return []
        if isinstance(request, m.Lost):
            lost_a_member = request.peer in self.roster.members
            return self._abort("error", 1, request.cause) if lost_a_member else []
        if self.unfollowing is not None:
            if not isinstance(request, m.Following):
                self.backlog.append((sender, request))
                return []
            self.unfollowing.remove(sender)
            return [] if self.unfollowing else [((self.roster.leader,), m.Succession(self))]
        if isinstance(request, m.Show):
            return self._show(request.event, self.roster.members[sender].launcher)
        return self._advance(self._apply(sender, request))

    def take_over(self) -> list[m.Effect]:
        """Go on, at the successor, from where the last lead stopped."""
        self.unfollowing, self.door_held = None, False
        backlog, self.backlog = self.backlog, []
        effects = self._advance([self._to_all(m.Greeting())])
        for sender, request in backlog:
            effects += self.handle(sender, request)
        return effects

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def hold_door(self, held: bool) -> list[m.Effect]:
        self.door_held = held
        return [] if self.retiring or self.over else self._advance([])

    def admit(self, member: Member, signature: m.Signature | None) -> list[m.Effect] | None:
        """Answer a joiner that has the whole record. None: ask again after the next event."""
        tally, saving = self.tally, self.saving
        if self.over or self.retiring or self.absent or tally.outcome is not None:
            return None
        if saving is not None and (saving.is_saving or saving.is_last):
            return None
        if signature is not None and signature.name == m.RETURN and tally.name != m.RETURN:
            return [((member.id,), m.Over())]
        if signature is None and tally.senior is not None:
            return [((member.id,), m.NotYet())]
        if signature and (cause := tally.disagreement(signature, f"the joining {member}")):
            return [((member.id,), m.Refused(cause))]
        effects = saving.release(self.roster) if saving else []
        effects.append(self._to_all(m.Joined(member)))
        self.roster.add(member)
        self.door_held = False
        if signature is not None:
            tally.enter(member.id, signature, str(member))
        elif self.moves is not None:
            self.novices.add(member.id)
        welcome = m.Welcome(
            list(self.roster.members.values()),
            sorted(self.roster.leaving),
            self.roster.serial,
            self.moves.ownership if self.moves else None,
            tally.senior,
            self.next_id,
        )
        effects.append(((member.id,), welcome))
        effects += saving.admitted(member.id, self.roster) if saving else []
        return self._advance(effects + self._rebalance())

    def _apply(self, sender: int, request: m.Request) -> list[m.Effect]:
        match request:
            case m.Present(member):
                return self._note_presence(member)
            case m.WantsOut():
                return self._note_leaver(sender)
            case s.SavingRequest():
                assert self.saving is not None
                return self.saving.handle(sender, request, self.roster, self.tally)
            case m.Farewell(flushing):
                self.departures.note_farewell(sender, flushing)
            case m.Flushed(leaver):
                if leaver in self.roster.members:
                    self.departures.note_flush(leaver, sender)
            case m.Idle(call):
                if call == self.tally.number:
                    self.quiet.report(sender, request)
            case m.Still():
                self.quiet.answer(sender, request)
            case m.Entered(call) | m.Reported(call) | m.Failed(call) | m.CutShort(call):
                if call == self.tally.number:
                    return self._apply_to_call(sender, request)
            case _:
                assert self.moves is not None
                return self._apply_to_moves(self.moves, sender, request)
        return []

    def _apply_to_call(self, sender: int, request: m.Request) -> list[m.Effect]:
        match request:
            case m.Entered(_, signature):
                who = self.roster.name(sender)
                if cause := self.tally.disagreement(signature, who):
                    return self._abort("mismatch", 1, cause)
                self.tally.enter(sender, signature, who)
                self.novices.discard(sender)
            case m.Reported() if self.tally.outcome is None:
                self.tally.report(request)
            case m.Failed(_, error):
                self.tally.decide([], error)
            case m.CutShort():
                self.tally.decide([], cut_short=True)
        return []

    def _apply_to_moves(self, moves: Moves, sender: int, request: m.Request) -> list[m.Effect]:
        match request:
            case m.Claim():
                self.quiet.disturb()
                return moves.claim(sender, request)
            case m.Shuffle(vps, destination) if destination in self.roster.staying():
                moves.shuffle(vps, destination)
            case m.Arrived():
                self.speeds.window.clear()
                return moves.arrived(request, self.roster.members)
            case m.Declined():
                moves.declined(request)
            case m.Switched(move, peer, fenced):
                moves.switched(move, peer)
                if fenced and peer in self.roster.members:
                    return [((peer,), m.Released(move))]
            case m.Speed(call) if call == self.tally.number and not moves.orders:
                if self.speeds.observe(sender, request, self._hints()):
                    return self._rebalance()
        return []

    def _note_presence(self, member: Member) -> list[m.Effect]:
        self.absent.discard(member.id)
        if member != self.roster.members[member.id] or member.id == self.roster.leader:
            self.roster.members[member.id] = member
            self.changed.append(member)
        if self.absent:
            return []
        effects = [self._to_all(m.Assembled(self.changed))]
        if self.moves is not None:  # from a checkpoint
            effects += [self._to_all(m.Started(self.moves.ownership)), *self._rebalance()]
        return effects

    def _note_leaver(self, peer: int) -> list[m.Effect]:
        roster, saving = self.roster, self.saving
        if saving is not None and saving.is_last:
            return []
        roster.leaving.add(peer)
        effects = [self._to_all(m.Leaving(peer)), *self._rebalance()]
        if saving is not None and roster.staying():
            effects += [] if saving.is_saving else saving.release(roster)
            effects += saving.mend(roster)
        return effects

    def _advance(self, effects: list[m.Effect]) -> list[m.Effect]:
        """Add to `effects` whatever has become possible."""
        if self.absent or self.over:
            return effects
        if (saving := self.saving) is not None:
            effects += self._stop_if_none_would_remain(saving)
            if saving.last_words is not None:
                cause = f"{STOPPING}; {saving.last_words}"
                return effects + self._abort("stopped", STOPPED_STATUS, cause)
            if saving.has_last:
                return effects
        if self.roster.leaving:
            effects += self._see_off_leavers()
            if self.over or self.retiring:
                return effects
        if self.moves is None:
            return effects + self._start()
        if saving is not None and self.tally.outcome is not None:
            effects += saving.release(self.roster)
        effects += self._advance_call(self.moves)
        if effects:
            self.quiet.disturb()
        if self.over or self.door_held or self.moves.switches:
            return effects
        if self.quiet.confirmed:
            return self._advance(self._conclude_from_quiet())
        return effects + self.quiet.probe(self.roster.members)

    def _stop_if_none_would_remain(self, saving: Checkpoints) -> list[m.Effect]:
        roster = self.roster
        if saving.is_last or saving.terms.folder is None or self.moves is None:
            return []
        if len(roster.leaving | saving.warned) < len(roster.members):
            return []
        saving.stop()
        roster.leaving = set(self.departures.dismissed)  # the rest work on as if they stayed
        self.moves.wishes.clear()
        return [self._to_all(s.Stopping())]

    def _see_off_leavers(self) -> list[m.Effect]:
        roster = self.roster
        if len(roster.leaving) == len(roster.members):
            cause = f"{STOPPING}; no checkpoint was written"
            return self._abort("stopped", STOPPED_STATUS, cause)
        if roster.leader in roster.leaving:
            roster.leader = roster.staying()[0]
            self.unfollowing = set(roster.members)
            return [self._to_all(m.NewLeader(roster.leader))]
        effects: list[m.Effect] = []
        while (leaver := self.departures.next_to_go(roster.members.keys())) is not None:
            effects.append(self._to_all(m.Left(leaver)))
            self._remove(leaver)
            effects += self.saving.forget(leaver, roster) if self.saving else []
        if self.saving is not None and self.saving.needs_leavers:
            return effects
        for peer in sorted(roster.leaving - self.departures.dismissed):
            if self.moves is None or not self.moves.involves(peer):
                self.departures.dismissed.add(peer)
                if self.saving is not None:
                    self.saving.dismissed(peer)
                effects.append(((peer,), m.Dismissed()))
        return effects

    def _remove(self, peer: int) -> None:
        self.roster.remove(peer)
        self.departures.forget(peer)
        self.novices.discard(peer)
        self.tally.entered.discard(peer)
        self.quiet.forget(peer)
        if self.moves is not None:
            self.moves.forget(peer)

    def _start(self) -> list[m.Effect]:
        hints = self._hints()
        if len(hints) < self.min_peers:
            return []
        if self.saving is not None and self.saving.must_resume:
            self.over = not self.saving.unagreed
            return [((self.roster.leader,), s.Resume())] if self.over else []
        self.moves = Moves(Ownership.equal(list(hints), list(hints.values())))
        return [self._to_all(m.Started(self.moves.ownership))]

    def _advance_call(self, moves: Moves) -> list[m.Effect]:
        tally = self.tally
        all_entered = len(tally.entered) == len(self.roster.members)
        if all_entered and tally.outcome is not None:
            if moves.orders:
                return moves.recall_all(at_once=True)
            self.over = tally.name == m.RETURN
            self.tally = Tally(tally.number + 1)
            self.quiet.reports.clear()
            self.speeds = Speeds(self.speeds.measured)
            closed = self._to_all(m.Closed(tally.outcome))
            return [closed] if self.over else [closed, *self._plan(moves)]
        saving = self.saving
        if saving is not None and saving.cut is not None:
            # Peers that are held in messages() can still trade vps, and a claim may need them to.
            may_move = tally.name == m.MESSAGES and not saving.is_saving
            effects = self._plan(moves) if may_move else []
            return effects + saving.advance(self.roster, tally, moves)
        wanted = saving if saving and all_entered and saving.wants(self.roster, tally) else None
        if wanted and (tally.senior is not None or tally.ends_when_quiet):
            if moves.orders and tally.senior is not None:
                return moves.recall_all(at_once=wanted.is_last)
            return wanted.hold(self.roster, tally)
        if not all_entered or tally.senior is not None or tally.ends_when_quiet or self.door_held:
            return self._plan(moves)
        effects = []
        if not tally.opening:
            # One round of moves fits in here, or a run of short calls would starve a leaver.
            tally.opening = True
            effects = self._plan(moves)
        if moves.orders:
            return effects + moves.recall_all(at_once=False)
        if wanted:
            return effects + wanted.hold(self.roster, tally)
        tally.senior = self.roster.leader
        opened = self._to_all(m.Opened(tally.senior))
        return [*effects, opened, *self._plan(moves)]

    def _plan(self, moves: Moves) -> list[m.Effect]:
        return moves.plan(self.roster, partial(self.tally.destination_for, self.roster))

    def _conclude_from_quiet(self) -> list[m.Effect]:
        reports = self.quiet.reports
        resting = self.quiet.all_resting
        self.quiet = Quiet(round=self.quiet.round)
        if resting:
            self.tally.decide([])
            unread = sum(idle.unread for idle in reports.values())
            if self.tally.name != m.RETURN or not unread:
                return []
            counted = "1 message was" if unread == 1 else f"{unread} messages were"
            text = f"warning: {counted} never received"
            if self.moves is not None and self.moves.manual:
                text += "; messages to unowned vps wait for a claim"
            return self._show({"event": "log", "text": text})
        behind = self.roster.members.keys() - self.tally.entered
        never_took_part = {peer for peer in self.novices if not reports[peer].has_received}
        if self.tally.entered and behind and behind <= never_took_part:
            self.novices -= behind
            cause = f"it waits for a message, and the job has gone on to {self.tally.signature}"
            return [(tuple(sorted(behind)), m.Evicted(cause, self.tally.name == m.RETURN))]
        return self._abort("deadlock", 1, deadlock_report(reports, self.roster))

    def _hints(self) -> dict[int, float]:
        return {peer: self.roster.members[peer].weight for peer in self.roster.staying()}

    def _rebalance(self) -> list[m.Effect]:
        hints = self._hints()
        if self.moves is None or not hints:
            return []
        self.speeds.restart()
        return self.moves.rebalance(self.speeds.weights(hints))

    def _show(self, event: dict[str, object], shown_at: str | None = None) -> list[m.Effect]:
        return [(self.roster.one_for_each_launcher(but=shown_at), m.Shown(event))]

    def _abort(self, reason: str, status: int, cause: str) -> list[m.Effect]:
        self.over = True
        return [self._to_all(m.Abort(reason, status, cause))]

    def _to_all(self, message: m.Message) -> m.Effect:
        return tuple(self.roster.members), message
