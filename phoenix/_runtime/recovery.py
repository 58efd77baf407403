"""Takes a process from one generation to the next: through the election, to a plan and its data.

Methods that are not async need the network's lock.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import trio

from phoenix._protocol import election as e
from phoenix._protocol import messages as m
from phoenix._protocol.heartbeat import Ping, Pong
from phoenix._protocol.recovery_plan import Inventory, Plan, draft
from phoenix._protocol.roster import Member
from phoenix._runtime.eviction import KILLING_S, ask_to_kill
from phoenix._runtime.failure import Ending, aborted, judged
from phoenix._runtime.generations import send_timeless
from phoenix._runtime.parts import Block
from phoenix._storage.result_log import ResultLog
from phoenix.errors import CheckpointError

if TYPE_CHECKING:
    from phoenix._runtime.supervisor import Supervisor

# A finished peer waits this long to hear that the others know.
_LINGER_S = 10.0


class Recovery:
    def __init__(self, life: Supervisor) -> None:
        self.has_vote = bool(life.launch.founders)
        self.next_id = 0
        self.plan: Plan | None = None  # agreed, and not yet begun
        self._life = life
        self._election: e.Election | None = None
        self._losses: e.Losses = {}
        self._finished: set[int] = set()  # peers that know that the job has
        self._pinged: set[int] = set()  # the candidate, until it answers
        self._started = self._futile = False

    @property
    def members(self) -> dict[int, Member]:
        if self.plan is None:
            return self._life.peer.roster.members
        return {member.id: member for member in self.plan.members}

    def note_loss(self, peer: int, reason: str, *, exited: bool) -> None:
        """Whether that halts a running generation is for its peer to say."""
        life = self._life
        if peer < 0 or not life.terms.saves:
            return
        name = self.members.get(peer, f"peer {peer}")
        loss = self._losses.setdefault(peer, e.Loss(f"{name} was lost: {reason}", exited))
        if life.ending is None and self._election is not None:
            self._emit(self._election.lose(peer, loss))
        elif self.plan is not None and peer in self.members:
            self.halt()
        life.wake()

    def note_goodbye(self, peer: int) -> None:
        if self._life.ending is not None:
            self._finished.add(peer)
        self.note_loss(peer, "it closed its connection", exited=True)

    def declare_dead(self, peer: int, loss: e.Loss) -> None:
        self._losses.setdefault(peer, loss)
        self.halt()

    def halt(self, *, futile: bool = False) -> None:
        """End the present generation, and take part in choosing the next."""
        life, peer = self._life, self._life.peer
        self._futile |= futile
        if self._election is not None or life.ending is not None:
            return
        if not self.has_vote:
            return life.start_over()
        if peer.dismissed and self.plan is None:
            return life.end(peer.farewell)
        if peer.ending is None:
            self._discount_novices()
            peer.halt()
        self._election = e.Election(self._stock(), self.members.values())
        return self._emit(self._election.begin(self._losses))

    def resign(self, cause: str) -> None:
        """Tell the others to go on without this peer, which is about to end."""
        me = self._life.peer.me
        alarm = e.Alarm(self._life.generation, {me: e.Loss(cause, exited=True)})
        self._tell_all(alarm)

    def abort(self, abort: m.Abort) -> None:
        """End the job, while it has no generation that could say so."""
        self._tell_all(abort)

    def receive(self, sender: int, message: m.Message) -> None:
        life = self._life
        if isinstance(message, Ping):
            send_timeless(life.transport, sender, Pong())
        elif isinstance(message, Pong):
            self._pinged.discard(sender)
        elif isinstance(message, e.Finished):
            self._finished.add(sender)
            self._finish()
        elif life.ending is not None:
            if life.ending.outcome == "finished" and isinstance(message, e.Alarm | e.Halt):
                send_timeless(life.transport, sender, e.Finished())
        elif not self.has_vote:
            life.start_over()
        elif sender not in self.members:
            if isinstance(message, e.Alarm | e.Halt):
                send_timeless(life.transport, sender, e.Expelled())
        elif isinstance(message, e.Expelled):
            cause = f"this peer was declared dead, and the job goes on with {self.members[sender]}"
            life.end(judged("expelled", cause))
        elif isinstance(message, e.Alarm | e.Halt | e.Report | e.Shunned):
            self._canvass(sender, message)
        elif self._election is None or sender not in self._election.losses:
            self._obey(message)
        life.wake()

    def overhear(self, sender: int, message: m.Message) -> None:
        """A word from the halted generation. Only the end of the job still counts."""
        if self._election is not None and sender in self.members:
            if isinstance(message, m.Abort):
                self._life.end(aborted(message))
            elif isinstance(message, m.Closed) and message.outcome.signature.name == m.RETURN:
                self._finish()

    async def next_generation(self) -> tuple[Plan, ResultLog, dict[int, list[Block]]] | None:
        """The agreed plan, its record and this peer's parts. None if there is to be no other."""
        life = self._life
        while life.ending is None and not life.is_starting_over:
            with life.lock:
                election, plan = self._election, self.plan
                is_complete = election is not None and election.is_complete
            if election is not None and is_complete:
                await self._decide(election)
            elif election is not None:
                await self._wait_for_reports(election)
            else:
                assert plan is not None
                return plan, *await self._fetch(plan)
        return None

    def begin(self, plan: Plan) -> bool:
        """Whether `plan` is still the one to begin."""
        if self.plan is not plan or self._election is not None or self._life.ending is not None:
            return False
        self.plan = None
        return True

    async def linger(self) -> None:
        """Stay until all know that the job has finished, or the lead's crash would rerun it."""
        life = self._life
        me, leader = life.peer.me, life.peer.roster.leader
        awaited = self.members.keys() - {me} if leader == me else {leader}
        with life.lock:
            if leader != me:
                send_timeless(life.transport, leader, e.Finished())
        with trio.move_on_after(_LINGER_S):
            while True:
                with life.lock:
                    if awaited <= self._finished | self._losses.keys():
                        break
                await life.woken()
        with life.lock:
            if leader not in self._finished:
                self._tell_all(e.Finished())

    def _discount_novices(self) -> None:
        """Only the lead can give a joiner its vote, so it knows who will never have one."""
        leader = self._life.peer.control.coordinator
        for joiner in leader.saving.unagreed if leader and leader.saving else ():
            self._losses[joiner] = e.Loss(f"peer {joiner} had not finished joining", exited=True)

    def _stock(self) -> Inventory:
        life, peer, replicas = self._life, self._life.peer, self._life.replicas
        self._started |= peer.active
        return Inventory(
            peer.describe(self.members[peer.me].address),
            life.generation,
            max(self.next_id, max(self.members) + 1),
            self._started,
            replicas.manifest,
            list(replicas.copies),
            replicas.on_disk,
            self._futile,
        )

    def _canvass(self, sender: int, message: e.Alarm | e.Halt | e.Report | e.Shunned) -> None:
        if self._election is None:
            if isinstance(message, e.Report | e.Shunned):
                return
            is_late = isinstance(message, e.Alarm) and message.generation < self._life.generation
            if is_late and not message.losses.keys() & self.members.keys():
                return  # it crossed the plan
            self.halt()
        if self._election is not None:
            self._emit(self._election.handle(sender, message))

    def _obey(self, decision: m.Message) -> None:
        life = self._life
        if isinstance(decision, e.Verdict):
            life.end(judged(decision.outcome, decision.cause))
        elif isinstance(decision, m.Abort):
            life.end(aborted(decision))
        elif isinstance(decision, Plan) and self._election is not None:
            self._adopt(decision, self._election)

    def _adopt(self, plan: Plan, election: e.Election) -> None:
        life = self._life
        self.plan, self._election, life.generation = plan, None, plan.generation
        self.next_id, self._started, self._futile = plan.next_id, plan.started, plan.futile
        life.replicas.keep_only(plan.manifest if plan.stored is None else None)
        life.replicas.on_disk = plan.on_disk
        members = self.members
        dead = [peer for peer in election.members if peer not in members]
        for peer in dead:
            send_timeless(life.transport, peer, e.Expelled())
            life.transport.drop(peer)
        if may_still_run := [peer for peer in dead if not election.has_exited(peer)]:
            life.launch.report({"event": "dead", "ids": may_still_run})
        life.say(plan.news)
        self._losses = {peer: loss for peer, loss in election.losses.items() if peer in members}
        if self._losses:
            self.halt()

    async def _wait_for_reports(self, election: e.Election) -> None:
        life, ballot = self._life, election.ballot
        limit_s = life.launch.evict_after_s
        with life.lock:
            # A candidate may rightly take long, over the disk or the others, but it must answer.
            self._pinged = set(election.alive[:1]) - {election.me}
            for candidate in self._pinged if limit_s else ():
                send_timeless(life.transport, candidate, Ping(limit_s or 0))
        with trio.move_on_after(limit_s or math.inf):
            while self._election is election and election.ballot == ballot:
                if election.is_complete or life.ending is not None:
                    break
                await life.woken()
            return
        with life.lock:
            if self._election is not election or election.ballot != ballot:
                return
            alive = set(election.alive)
            silent = alive - election.reports.keys() if election.reports else alive & self._pinged
            doomed = {peer for peer in silent if ask_to_kill(life, peer)}
        with trio.move_on_after(KILLING_S):
            while self._election is election and doomed - election.losses.keys():
                await life.woken()
        with life.lock:
            for peer in silent - election.losses.keys() if self._election is election else ():
                self.note_loss(peer, f"it did not answer for {limit_s:g} s", exited=False)

    async def _decide(self, election: e.Election) -> None:
        life = self._life
        with life.lock:
            if not election.is_complete:
                return
            ballot, causes = election.ballot, election.causes()
            verdict = None if election.has_majority else election.minority()
            plan = draft([election.reports[peer] for peer in election.alive])
        verdict = verdict or await self._complete(plan, causes)
        with life.lock:
            if election.ballot == ballot and life.ending is None:
                self._emit(election.announce(verdict or plan))

    async def _complete(self, plan: Plan, causes: str) -> e.Verdict | None:
        """Turn to the disk if memory does not serve."""
        life, terms = self._life, self._life.terms
        gone, trouble = plan.gone(), None
        if terms.folder is not None and not plan.futile and (gone or plan.manifest is None):
            from phoenix._storage import checkpoint_io

            def warn(text: str) -> None:
                life.say(f"warning: {text}")

            try:
                await life.machine.blocking(
                    partial(checkpoint_io.find, plan, terms, life.launch.program, warn)
                )
            except CheckpointError as error:
                trouble = str(error)
        if gone and plan.stored is None:
            advice = "with --checkpoint-dir, a job survives any number of crashes at once"
            trouble = trouble or ("no checkpoint is on disk yet" if terms.folder else advice)
            return e.Verdict("failed", f"the job cannot recover: {gone}, since {causes}; {trouble}")
        if trouble is not None:
            return e.Verdict("failed", f"{causes}; {trouble}" if causes else trouble)
        plan.share_out()
        plan.news = plan.describe(causes, terms)
        return None

    async def _fetch(self, plan: Plan) -> tuple[ResultLog, dict[int, list[Block]]]:
        life, me = self._life, self._life.peer.me
        if plan.stored is not None:
            from phoenix._storage import checkpoint_io

            assert life.terms.folder is not None
            return await life.machine.blocking(
                partial(checkpoint_io.load, plan, life.terms.folder, me)
            )
        if plan.manifest is None:
            return ResultLog(), {}
        with life.lock:
            copies = life.replicas.copies.items() if self.plan is plan else ()
            mine = {part: blocks for (_, part), blocks in copies if plan.destinations[part] == me}
        return life.peer.calls.result_log, mine

    def _finish(self) -> None:
        if self._life.peer.has_returned:
            self._life.end(Ending("finished"))

    def _tell_all(self, message: m.Message) -> None:
        for peer in self.members:
            if peer != self._life.peer.me and peer not in self._losses:
                send_timeless(self._life.transport, peer, message)

    def _emit(self, effects: list[m.Effect]) -> None:
        for peers, message in effects:
            for peer in peers:
                if peer == self._life.peer.me:
                    self._obey(message)
                else:
                    send_timeless(self._life.transport, peer, message)
        self._life.wake()
