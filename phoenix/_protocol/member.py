"""One peer's side of membership, as a state machine with no I/O, clock or threads.

Messages, news of links and the program's requests go in through the methods of `Membership`. Each
returns the actions that the runtime must then carry out, in order. lifecycle.py has the states, the
table of transitions and the actions.

A job goes through *generations* (the views of a view-change protocol). Within a generation the
leader puts every change of membership in one order, and each member applies those changes to its
own copy of the roster. When a member is lost and the job has `--recover`, every survivor halts the
generation for good and takes part in an election (election.py). The election's plan names the
members of the next generation and the checkpoint that they go back to.

- Only `_move` changes the state, and only as the table allows.
- Only `end` ends a process, and the first ending is the one that counts.
- A halted generation never runs again, whatever is heard afterwards.
"""

from dataclasses import replace
from itertools import islice
from typing import Any

from phoenix._address import Address
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol import election as e
from phoenix._protocol import messages as m
from phoenix._protocol.announcements import AnnouncementQueue, Announcer
from phoenix._protocol.heartbeat import Ping, Pong
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.lifecycle import (
    LIVE_STATES,
    TRANSITIONS,
    Action,
    Activate,
    Ending,
    Introduce,
    MemberState,
    Notice,
    Send,
    TellLauncher,
    Trigger,
    Unlink,
)
from phoenix._protocol.recovery_plan import Inventory, RecoveryPlan
from phoenix._protocol.replica_store import ReplicaStore
from phoenix._protocol.roster import Member, Roster
from phoenix._protocol.suspect_items import Suspects
from phoenix.errors import InternalError, JoinError

# A member keeps links open to at most this many longer-serving members, to notice their exits.
_WATCHED_SENIORS = 64


class Membership:
    """One peer's state machine for joining, leaving and recovering.

    Other code reads its attributes, but changes them only through its methods.
    """

    def __init__(self, identity: Member, min_peers: int = 1) -> None:
        """`identity` describes this process. Its id and address are filled in later."""
        self.state = MemberState.JOINING
        self.is_live = True  # whether the state is one of LIVE_STATES
        self.ending: Ending | None = None
        self.me = -1
        self.roster = Roster({}, leader=-1)
        self.generation = 0
        self.settings = c.CheckpointSettings()
        self.replicas = ReplicaStore()
        self.is_leaving = False  # it has been told to leave, in this generation or an earlier one
        self.has_vote = False  # every member knows of it, so it counts in an election
        self.known_addresses: list[Address] = []  # where to apply, if it has to join again
        self.election: e.Election | None = None  # set while ELECTING
        self.plan: RecoveryPlan | None = None  # set while RESTORING
        self.suspect_items: Suspects = {}  # as in the last recovery plan
        self.output_files: set[str] = set()  # those of `phoenix.open` that it has heard of
        self.first_round = 0  # the checkpoint round when this peer joined or last recovered
        self._identity, self._min_peers = identity, min_peers
        self._ending_as_leaver = Ending("left")
        self._next_id = 0  # the job has given out every lower id
        self._losses: e.Losses = {}
        self._know_of_finish: set[int] = set()  # peers that know that the job has finished
        self._unanswered_pings: set[int] = set()
        self._job_has_started = False  # in any generation
        self._replay_has_failed = False
        self._reset_generation()

    def _reset_generation(self) -> None:
        """Reset the fields that describe one run of `main`, at the start and after each recovery.

        Halting for a recovery, or ending, does not reset them: they keep their last values.
        """
        self.is_active = False  # the generation has started, so this peer has an ownership map
        self.is_replaying = False  # `main` has yet to get back to the checkpoint
        self.is_dismissed = False
        self.has_returned = False  # from `main`
        self.job_is_stopping = False  # every peer is leaving, so the next checkpoint is the last
        self.coordinator: Coordinator | None = None  # set while this peer leads
        self.announcements = AnnouncementQueue()
        self._announcer = Announcer()
        self._is_parked = False  # the program waits in `leave()` for good
        # Requests for the leader, with their senders, that arrived before the coordinator did.
        self._early_requests: list[tuple[int, m.LeaderRequest]] = []
        self._suspects: dict[int, str] = {}  # losses that the leader has been told of
        self._overdue_suspects: dict[int, str] = {}  # those from before the last tick

    def _move(self, trigger: Trigger) -> None:
        if trigger not in TRANSITIONS[self.state]:
            raise InternalError(f"a peer in state {self.state.name} cannot {trigger.name}")
        self.state = TRANSITIONS[self.state][trigger]
        self.is_live = self.state in LIVE_STATES
        self.is_active |= trigger is Trigger.START
        self.is_replaying = (self.is_replaying or trigger is Trigger.REPLAY) and not self.is_active
        self.is_dismissed |= trigger is Trigger.DISMISS

    @property
    def is_member(self) -> bool:
        """Whether this peer has ever been admitted."""
        return self.roster.leader >= 0

    @property
    def is_superseded(self) -> bool:
        """Whether this peer has accepted a recovery plan, but has yet to restart `main` from it.

        `generation` already has the new number then. But the old `main`, if it is computing, runs
        on until its next `await`. Whatever it sends meanwhile must be dropped, or it would pass for
        a message of the new generation.
        """
        return self.plan is not None

    @property
    def name(self) -> str:
        """The name of this peer in errors and log lines."""
        return self.roster.name(self.me) if self.is_member else "a joiner"

    @property
    def recoveries(self) -> int:
        """How many times the job has recovered from a crash. `--resume` does not count."""
        return max(self.generation - self.settings.resume, 0)

    @property
    def voters(self) -> dict[int, Member]:
        """The peers that take part in an election: the members, or a recovery plan's members."""
        if self.plan is None:
            return self.roster.members
        return {member.id: member for member in self.plan.members}

    def describe(self, address: Address) -> Member:
        return replace(self._identity, id=self.me, address=address)

    # Becoming a member.

    def found(
        self, me: int, founders: list[Member], settings: c.CheckpointSettings
    ) -> list[Action]:
        """Start as one of the job's first members, who all know of each other."""
        self.me, self.settings, self.has_vote = me, settings, True
        self._move(Trigger.ADMIT)
        actions = [*self._set_roster(founders, founders[0].id), self._admitted()]
        return actions + self._lead_if_first(None) + self.report_ready() + self._ask_to_leave()

    def take_id(self, me: int) -> None:
        """Record the id that the leader has given this joiner."""
        self.me = me

    def accept_invitation(self, invited: m.JoinInvite) -> None:
        """Take on the job's settings, before this joiner sends any frame to a member."""
        self.settings, self.generation = invited.saving, invited.generation
        self.known_addresses = invited.addresses if self.settings.saves else []

    def accept_welcome(self, leader: int, welcome: m.JoinAccepted) -> list[Action]:
        """Become a member, with the roster that the leader sent when it admitted this joiner."""
        self._move(Trigger.ADMIT)
        actions = self._set_roster(welcome.members, leader)
        self.roster.leaving.update(welcome.leaving)
        if self.settings.recover:
            self.roster.joining.add(self.me)
        self.roster.serial, self._next_id = welcome.serial, welcome.next_id
        self.first_round = welcome.checkpoint_round
        self.replicas.calls.update(welcome.checkpoint_calls)
        actions += [self._admitted(), Notice.MEMBERS_CHANGED, *self._ask_to_leave()]
        if welcome.ownership is not None:
            self._move(Trigger.START)
            actions.append(Activate(welcome.ownership))
        return actions

    def begin_generation(self) -> list[Action]:
        """Restart under the agreed recovery plan, once the runtime has loaded its checkpoint."""
        plan, self.plan = self.plan, None
        assert plan is not None
        self._reset_generation()
        self._move(Trigger.REPLAY if plan.manifest else Trigger.ADMIT)
        actions = [*self._set_roster(plan.members, plan.members[0].id), Notice.MEMBERS_CHANGED]
        self.roster.serial = plan.serial
        if self.recoveries or plan.manifest:
            actions.append(Notice.RECOVERED)
        actions += self._lead_if_first(plan)
        return actions + ([] if plan.manifest else self.report_ready()) + self._ask_to_leave()

    def report_ready(self) -> list[Action]:
        """Tell the leader that this peer can start. After a recovery it must first replay."""
        return [self._to_leader(m.MemberReady(self.describe(self.roster.members[self.me].address)))]

    def rejoined(self) -> "Membership":
        """Return a fresh `Membership`, for a joiner that must apply again after a recovery."""
        fresh = Membership(self._identity, self._min_peers)
        addresses = [member.address for member in self.roster.members.values()]
        fresh.known_addresses = list(dict.fromkeys(self.known_addresses + addresses))
        fresh.is_leaving = self.is_leaving
        return fresh

    def _set_roster(self, members: list[Member], leader: int) -> list[Action]:
        self.roster = Roster({member.id: member for member in members}, leader)
        return [Introduce(member) for member in members if member.id != self.me]

    def _admitted(self) -> Action:
        return TellLauncher({"event": "member", "id": self.me, "recover": self.settings.recover})

    def _lead_if_first(self, plan: RecoveryPlan | None) -> list[Action]:
        if self.me != self.roster.leader:
            return []
        members = self.roster.members
        self.coordinator = Coordinator.for_founders(
            list(members.values()), self._min_peers, self.settings
        )
        actions = _sends(self.coordinator.continue_from(plan)) if plan else []
        if self.settings.recover:  # or a member could die unseen before it reports that it is ready
            actions.append(Send(tuple(members), m.OpenLink()))
        return actions

    # Messages of the present generation.

    def handle(self, sender: int, message: m.Message) -> list[Action]:
        """Act on a message from a member. Call this only while `is_member` and `is_live`."""
        roster = self.roster
        match message:
            case m.MemberLost(peer, cause, exited) if self.settings.recover:
                if peer in roster.members:
                    return self._declare_dead(peer, e.Loss(cause, exited))
            case m.LeaderRequest():
                return self._pass_to_coordinator(sender, message)
            case m.AllMembersReady(founders):
                roster.members.update((member.id, member) for member in founders)
                return [Notice.MEMBERS_CHANGED, *self._watch_seniors()]
            case m.JobStarted(ownership):
                self._move(Trigger.START)
                return [Activate(ownership)]
            case m.MemberJoined(member):
                return self._add(member)
            case c.VoteGranted():
                self.has_vote = True
                roster.joining.discard(self.me)
                ack = self._to_leader(c.VoterAck())
                return [*self._watch_seniors(), Notice.MEMBERS_CHANGED, ack]
            case c.JoinComplete(joiner):
                roster.joining.discard(joiner)
                return [Notice.MEMBERS_CHANGED]
            case m.MemberLeaving(leaver):
                roster.leaving.add(leaver)
                return [Notice.ROLES_CHANGED]
            case m.MemberLeft(leaver):
                roster.remove(leaver)
                self.announcements.passed_to.discard(leaver)
                if leaver == self.me:
                    return [Notice.MEMBERS_CHANGED, *self.end_as_leaver()]
                return [Notice.MEMBERS_CHANGED, Unlink(leaver, is_dead=False)]
            case m.NewLeader(leader):
                following = self._to_leader(m.NewLeaderAck())
                roster.leader = leader
                greeting = self._to_leader(m.OpenLink())
                return [
                    following,
                    Notice.ROLES_CHANGED,
                    greeting,
                    *self._abort_if_handover_failed(),
                ]
            case m.LeadershipTransfer(coordinator):
                return self._take_over(coordinator)
            case m.LeaveCommand():
                return self.leave()
            case m.JoinerEvicted(cause, job_is_over):
                return self.leave_unable_to_catch_up(cause, job_is_over)
            case m.LeaveGranted():
                self._move(Trigger.DISMISS)
                return [Notice.NEEDS_SAFE_POINT]
            case m.FlushMarker():
                return [self._to_leader(m.FlushAck(sender))]
            case c.Stopping():
                self.job_is_stopping = True
                return [*self._report_if_stuck(), Notice.NEEDS_SAFE_POINT]
            case c.Resume():
                return self.halt()
            case m.PublishedEvent(event):
                return [TellLauncher(event)]
            case m.Abort() if sender == self.me:  # this peer's coordinator has told everybody
                return self.end(Ending.of_abort(message))
            case m.Abort():
                return self.abort(Ending.of_abort(message), message, told_by=sender)
        return []

    def show(self, event: dict[str, Any]) -> list[Action]:
        """Have every launcher of the job show a log line or a progress bar."""
        # Its own launcher hears directly, or the last words before a failure could be lost.
        actions: list[Action] = [TellLauncher(event)]
        if any(each.launcher != self._identity.launcher for each in self.roster.members.values()):
            actions.append(self._to_leader(m.PublishEvent(event)))
        return actions

    def _add(self, member: Member) -> list[Action]:
        self.roster.add(member)
        if self.settings.recover:
            self.roster.joining.add(member.id)
        actions: list[Action] = [Introduce(member), Notice.MEMBERS_CHANGED]
        if self.settings.saves:
            self._next_id = max(self._next_id, member.id + 1)
            actions.append(self._to_leader(c.JoinerNoted(member.id)))
        return actions

    def _watch_seniors(self) -> list[Action]:
        """Open links to longer-serving members on other hosts, in order to notice their exits."""
        members, actions = self.roster.members, list[Action]()
        for member in islice(members.values(), _WATCHED_SENIORS if self.settings.recover else 0):
            if member.id == self.me:
                break
            if member.host != members[self.me].host and member.id not in self.roster.leaving:
                actions.append(Send((member.id,), m.OpenLink()))
        return actions

    def _to_leader(self, message: m.Message) -> Action:
        return Send((self.roster.leader,), message)

    # Leading.

    def announce(self, effects: list[m.Effect]) -> list[Action]:
        """Send messages as the leader, so that each member handles them in this order."""
        return _sends(self._announcer.route(self.me, effects))

    def _pass_to_coordinator(self, sender: int, request: m.LeaderRequest) -> list[Action]:
        if self.coordinator is None:
            self._early_requests.append((sender, request))
            return self._abort_if_handover_failed()
        return self._from_coordinator(self.coordinator.handle(sender, request))

    def _from_coordinator(self, effects: list[m.Effect]) -> list[Action]:
        if any(isinstance(message, m.LeadershipTransfer) for _, message in effects):
            self.coordinator = None  # it travels to the next leader in that message
        return self.announce(effects)

    def _take_over(self, coordinator: Coordinator) -> list[Action]:
        self.coordinator = coordinator
        self._announcer.dismissed.update(coordinator.departures.dismissed)
        actions = self._from_coordinator(coordinator.take_over())
        requests, self._early_requests = self._early_requests, []
        for sender, request in requests:
            actions += self._pass_to_coordinator(sender, request)
        return actions

    def _abort_if_handover_failed(self) -> list[Action]:
        """End the job if a member is lost while this peer waits to take over as the leader.

        The old leader's state may then never come. Nobody leaves during a handover, so the loss is
        a crash.
        """
        for _, request in self._early_requests if self.roster.leader == self.me else ():
            if isinstance(request, m.MemberLost) and request.peer in self.roster.members:
                return self._abort_for_loss(request.cause)
        return []

    # Leaving.

    def leave(self) -> list[Action]:
        """Ask the leader to let this peer leave. During a recovery, ask once that is over."""
        was_leaving, self.is_leaving = self.is_leaving, True
        if was_leaving or not self.is_live:
            return []
        return [Notice.BEGAN_LEAVING, *self._ask_to_leave()]

    def leave_unable_to_catch_up(self, cause: str, job_is_over: bool) -> list[Action]:
        """Leave the job, as an admitted joiner whose program cannot catch up for `cause`.

        The peer then exits with an error, unless `job_is_over`.
        """
        error = JoinError(f"this peer cannot catch up with the job: {cause}")
        late, refused = Ending("late", 0, str(error)), Ending("refused", 1, str(error), True, error)
        self._ending_as_leaver = late if job_is_over else refused
        return self.leave()

    def park(self) -> list[Action]:
        """Record that the program waits for good in `leave()`, outside any job-wide call."""
        self._is_parked = True
        return self._report_if_stuck()

    def relay_is_leaving(self, peer: int) -> list[Action]:
        """React to the leaving of the relay to `peer`: if `peer` is the leader, leave as well."""
        if peer != self.roster.leader or self.is_leaving or not (self.is_member and self.is_live):
            return []
        text = f"{self.name} leaves too: it reaches the job only through a peer that is leaving"
        shown = [] if self.is_replaying else self.show({"event": "log", "text": text})
        return shown + self.leave()

    def _ask_to_leave(self) -> list[Action]:
        return [self._to_leader(m.LeaveRequest())] if self.is_leaving and self.is_member else []

    def _report_if_stuck(self) -> list[Action]:
        """Tell the leader if this peer can never reach a stopping job's last checkpoint.

        That is so when its program waits in `leave()`, outside any job-wide call.
        """
        if not (self.job_is_stopping and self._is_parked) or self.is_dismissed:
            return []
        why = f"{self.name} called leave() where no checkpoint can be cut"
        return [self._to_leader(c.CannotReachCheckpoint(why))]

    # Ending.

    def end(self, ending: Ending) -> list[Action]:
        """End this process's time in the job. Every way of stopping comes through here."""
        if self.ending is not None:
            return []
        self._move(Trigger.END)
        self.ending = ending
        return [Notice.ENDED]

    def end_as_leaver(self) -> list[Action]:
        return self.end(self._ending_as_leaver)

    def note_return(self) -> list[Action]:
        """Record that `main` has returned on this peer."""
        self.has_returned = True
        return [Notice.LAST_CONTACT]

    def finish(self) -> list[Action]:
        """End this peer because the job has finished: as a leaver, if `main` has not returned."""
        return self.end(Ending("finished")) if self.has_returned else self.end_as_leaver()

    def fail(self, ending: Ending) -> list[Action]:
        """End this peer after an error of its own, and the job too unless it is still joining."""
        if self.state is MemberState.JOINING:
            return self.end(replace(ending, outcome="refused"))
        if self.is_live:
            ending = replace(ending, outcome="failed")
        return self.abort(ending, m.Abort("error", ending.status, ending.cause))

    def abort(
        self, ending: Ending, abort: m.Abort, *, told_by: int | None = None, is_first: bool = False
    ) -> list[Action]:
        """End this peer, and see to it that every member hears why.

        The leader, and the peer where the trouble began, tell everybody. The others tell only the
        leader, which keeps the number of messages linear. `is_first` means that the abort came from
        the `phoenix` command, so no other member knows yet.
        """
        is_recovering = self.state in (MemberState.ELECTING, MemberState.RESTORING)
        if is_recovering or (is_first and self.state is MemberState.REJOINING):
            return self._tell_voters(abort) + self.end(ending)
        if not self.is_live:
            return self.end(ending)
        leader = self.roster.leader
        tells_all = is_first or ending.own or self.coordinator is not None or leader == self.me
        audience = dict.fromkeys([leader, *(self.roster.members if tells_all else ())])
        others = tuple(peer for peer in audience if peer not in (self.me, told_by))
        return [Notice.LAST_CONTACT, Send(others, abort), *self.end(ending)]

    def resign(self, cause: str) -> list[Action]:
        """End at once, and have the others recover without this peer."""
        alarm = e.LossReport(self.generation, {self.me: e.Loss(cause, exited=True)})
        return self._tell_voters(alarm) + self.end(Ending.of_job_error("expelled", cause))

    # A peer that has finished stays until all know it, or the leader's crash would rerun the job.

    def announce_finish(self) -> list[Action]:
        leader = self.roster.leader
        return [] if leader == self.me else [Send((leader,), e.JobFinished(), in_election=True)]

    @property
    def finish_is_known(self) -> bool:
        """Whether this peer may exit, because the others know that the job has finished.

        The leader waits to hear that from every member that is not lost. Any other peer waits only
        for the leader.
        """
        leader = self.roster.leader
        awaited = self.voters.keys() - {self.me} if leader == self.me else {leader}
        return awaited <= self._know_of_finish | self._losses.keys()

    def confirm_finish(self) -> list[Action]:
        """Tell all members that the job has finished, unless the leader has confirmed that."""
        return (
            [] if self.roster.leader in self._know_of_finish else self._tell_voters(e.JobFinished())
        )

    # Losses.

    def link_lost(self, peer: int, reason: str, *, exited: bool) -> list[Action]:
        """Handle a broken link to `peer`. `exited` means that its process is known to be gone."""
        return self.note_loss(peer, reason, exited=exited) + self.suspect(peer, reason, exited)

    def link_closed(self, peer: int) -> list[Action]:
        """Handle `peer` closing its link in an orderly way.

        That counts as a crash only if one end of the link is the leader. Between two other members,
        the leader's explanation of why the peer has gone may still be on its way.
        """
        if self.ending is not None:
            self._know_of_finish.add(peer)
        reason = "it closed its connection"
        if self.roster.leader in (peer, self.me):
            return self.link_lost(peer, reason, exited=True)
        return self.note_loss(peer, reason, exited=True)

    def suspect(self, peer: int, reason: str, exited: bool = False) -> list[Action]:
        """Treat the member `peer` as dead: start a recovery, end the job, or tell the leader."""
        roster, on_disk = self.roster, self.replicas.on_disk
        if not self.is_live or peer not in roster.members:
            return []
        cause = f"{roster.name(peer)} was lost: {reason}"
        if on_disk and not self.settings.recover:
            cause += f"; --resume will go on from {on_disk[-1]}"
        if self.settings.recover and (peer == roster.leader or peer not in roster.leaving):
            return self._declare_dead(peer, e.Loss(cause, exited))
        if peer == roster.leader:
            return self._abort_for_loss(cause)
        # The leader may know better: that the peer has left, or what made it fail.
        self._suspects[peer] = cause
        return [self._to_leader(m.MemberLost(peer, cause, exited))]

    def tick(self) -> list[Action]:
        """End the job if the leader has not acted on a loss that this peer reported to it.

        Call this a few times a second, while `is_live`. The leader has until the second call after
        the report. On the leader, this is the coordinator's tick too.
        """
        overdue, self._overdue_suspects, self._suspects = self._overdue_suspects, self._suspects, {}
        for peer, cause in overdue.items() if self.is_live else ():
            if peer in self.roster.members and peer not in self.roster.leaving:
                return self._abort_for_loss(cause)
        return self._from_coordinator(self.coordinator.tick()) if self.coordinator else []

    def note_loss(self, peer: int, reason: str, *, exited: bool) -> list[Action]:
        """Record that `peer` is lost, for the current or next election.

        Unlike `suspect`, this does not stop a job that is running.
        """
        if peer < 0 or not self.settings.saves:
            return []
        name = self.voters.get(peer, f"peer {peer}")
        loss = self._losses.setdefault(peer, e.Loss(f"{name} was lost: {reason}", exited))
        if self.state is MemberState.ELECTING:
            assert self.election is not None
            return self._from_election(self.election.lose(peer, loss))
        return self.halt() if self.state is MemberState.RESTORING and peer in self.voters else []

    def _abort_for_loss(self, cause: str) -> list[Action]:
        abort = m.Abort("error", 1, cause)
        return self.abort(Ending.of_abort(abort), abort)

    def _declare_dead(self, peer: int, loss: e.Loss) -> list[Action]:
        self._losses.setdefault(peer, loss)
        return self.halt()

    # Recovering.

    def halt(self, *, replay_failed: bool = False) -> list[Action]:
        """Stop this run of `main` for good, and enter the election that plans the recovery.

        `replay_failed` says that `main` cannot get back to the checkpoint, so the job must start
        again from the beginning.
        """
        self._replay_has_failed |= replay_failed
        if self.state in (MemberState.ELECTING, MemberState.REJOINING, MemberState.ENDED):
            return []
        if self.state is MemberState.DISMISSED:
            return self.end_as_leaver()
        if not self.has_vote:
            # What this joiner has replayed may be a history that does not survive the recovery.
            self._move(Trigger.HALT_WITHOUT_VOTE)
            return [Notice.HALTED]
        actions: list[Action] = [Notice.HALTED] if self.is_live else []
        if self.is_live and (leader := self.coordinator) is not None:
            self._next_id = max(self._next_id, leader.next_id)
            # Only the leader can give a joiner its vote, so it knows who will never have one.
            for joiner in leader.checkpoints.non_voters if leader.checkpoints else ():
                self._losses[joiner] = e.Loss(f"peer {joiner} had not finished joining", True)
        self._move(Trigger.HALT)
        self.election = e.Election(self._inventory(), self.voters.values())
        return actions + self._from_election(self.election.begin(self._losses))

    def handle_election(self, sender: int, message: m.Message) -> list[Action]:
        """Act on a message of the election protocol, which may come in any state."""
        calls_for_election = isinstance(message, e.LossReport | e.StartViewChange)
        if isinstance(message, Ping):
            return [Send((sender,), Pong(), in_election=True)]
        if isinstance(message, Pong):
            self._unanswered_pings.discard(sender)
        elif isinstance(message, e.JobFinished):
            self._know_of_finish.add(sender)
            return self.finish() if self.has_returned else []
        elif self.ending is not None:
            if self.ending.outcome == "finished" and calls_for_election:
                return [Send((sender,), e.JobFinished(), in_election=True)]
        elif not self.has_vote:
            return self.halt()
        elif sender not in self.voters:
            return [Send((sender,), e.Expelled(), in_election=True)] if calls_for_election else []
        elif isinstance(message, e.Expelled):
            cause = f"this peer was declared dead, and the job goes on with {self.voters[sender]}"
            return self.end(Ending.of_job_error("expelled", cause))
        elif isinstance(
            message, e.LossReport | e.StartViewChange | e.ViewChangeVote | e.VoteRefused
        ):
            return self._vote(sender, message)
        elif self.election is None or sender not in self.election.losses:
            return self._accept_decision(message)
        return []

    def handle_after_halt(self, sender: int, message: m.Message) -> list[Action]:
        """Act on an ordinary message that comes during an election, if it ends the job."""
        if self.election is not None and sender in self.voters:
            if isinstance(message, m.Abort):
                return self.end(Ending.of_abort(message))
            if isinstance(message, m.CallClosed) and message.outcome.signature.name == m.RETURN:
                return self.finish() if self.has_returned else []
        return []

    def ping_candidate(self, patience_s: float) -> list[Action]:
        """Ping the election's candidate, to tell one that is slow to decide from a dead one."""
        assert self.election is not None
        self._unanswered_pings = set(self.election.alive[:1]) - {self.me}
        return [Send(tuple(self._unanswered_pings), Ping(patience_s), in_election=True)]

    def silent_voters(self) -> set[int]:
        """Return the peers that have not answered this one during the election.

        The candidate waits for everyone's vote. Any other peer waits for the candidate's Pong.
        """
        assert self.election is not None
        alive, reports = set(self.election.alive), self.election.reports
        return alive - reports.keys() if reports else alive & self._unanswered_pings

    def announce_decision(self, decision: RecoveryPlan | e.ViewChangeFailed) -> list[Action]:
        """As the election's candidate, send the survivors the recovery plan or the failure."""
        assert self.election is not None
        return self._from_election(self.election.announce(decision))

    def _inventory(self) -> Inventory:
        self._job_has_started |= self.is_active
        voters, replicas = self.voters, self.replicas
        return Inventory(
            self.describe(voters[self.me].address),
            self.generation,
            max(self._next_id, max(voters) + 1),
            self._job_has_started,
            replicas.manifest,
            list(replicas.copies),
            replicas.on_disk,
            self._replay_has_failed,
        )

    def _vote(
        self,
        sender: int,
        message: e.LossReport | e.StartViewChange | e.ViewChangeVote | e.VoteRefused,
    ) -> list[Action]:
        actions = []
        if self.election is None:
            if isinstance(message, e.ViewChangeVote | e.VoteRefused):
                return []
            is_late = isinstance(message, e.LossReport) and message.generation < self.generation
            if is_late and not message.losses.keys() & self.voters.keys():
                return []  # the alarm crossed the plan that answered it
            actions = self.halt()
        if self.election is not None:
            actions += self._from_election(self.election.handle(sender, message))
        return actions

    def _accept_decision(self, decision: m.Message) -> list[Action]:
        if isinstance(decision, e.ViewChangeFailed):
            return self.end(Ending.of_job_error(decision.outcome, decision.cause))
        if isinstance(decision, m.Abort):
            return self.end(Ending.of_abort(decision))
        if isinstance(decision, RecoveryPlan) and self.election is not None:
            return self._adopt(decision, self.election)
        return []

    def _adopt(self, plan: RecoveryPlan, election: e.Election) -> list[Action]:
        """Accept a recovery plan, and disconnect the peers that it leaves out.

        A member of the plan may have been lost since it reported. Then another election follows.
        """
        self._move(Trigger.ADOPT_PLAN)
        self.plan, self.election, self.generation = plan, None, plan.generation
        self._next_id, self._job_has_started = plan.next_id, plan.started
        self._replay_has_failed, self.suspect_items = plan.unreplayable, plan.suspects
        self.replicas.keep_only(plan.manifest if plan.stored is None else None)
        self.replicas.note_on_disk(plan.on_disk)
        restores = (*self.settings.restores, (plan.generation, plan.round))
        self.settings = replace(
            self.settings,
            first_run=plan.first_run,
            inherited_calls=plan.inherited_calls,
            restores=restores,
        )
        self.first_round = plan.round
        voters, actions = self.voters, list[Action]()
        dead = [peer for peer in election.members if peer not in voters]
        for peer in dead:
            actions += [Send((peer,), e.Expelled(), in_election=True), Unlink(peer, is_dead=True)]
        if may_still_run := [peer for peer in dead if not election.has_exited(peer)]:
            actions.append(TellLauncher({"event": "dead", "ids": may_still_run}))
        if plan.summary:
            actions.append(TellLauncher({"event": "say", "text": plan.summary}))
        self._losses = {peer: loss for peer, loss in election.losses.items() if peer in voters}
        return actions + (self.halt() if self._losses else [])

    def _from_election(self, effects: list[m.Effect]) -> list[Action]:
        actions: list[Action] = []
        for peers, message in effects:
            others = tuple(peer for peer in peers if peer != self.me)
            actions.append(Send(others, message, in_election=True))
            if self.me in peers:
                actions += self._accept_decision(message)
        return actions

    def _tell_voters(self, message: m.Message) -> list[Action]:
        others = [peer for peer in self.voters if peer != self.me and peer not in self._losses]
        return [Send(tuple(others), message, in_election=True)]


def _sends(effects: list[m.Effect]) -> list[Action]:
    return [Send(peers, message) for peers, message in effects]
