"""One member of a job: its place among the others, its safe points, and the parts that serve it.

The network's lock guards all state that the stand-in thread can reach. What the program sees (its
vps and stores) changes only on trio's thread, in `settle`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import trio

from phoenix._address import Address
from phoenix._api.store import Shard
from phoenix._protocol import messages as m
from phoenix._protocol.holdings import Holdings
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.recovery_plan import Plan
from phoenix._protocol.roster import Member, Roster
from phoenix._runtime.calls import Calls
from phoenix._runtime.control import Control
from phoenix._runtime.eviction import Eviction
from phoenix._runtime.failure import Ending, own_failure
from phoenix._runtime.handoff import Handoffs
from phoenix._runtime.inlet import Inlet
from phoenix._runtime.joiner import Joiner
from phoenix._runtime.launch import Launch
from phoenix._runtime.machine import Machine
from phoenix._runtime.mailbox import Mailbox
from phoenix._runtime.post import Post
from phoenix._runtime.reception import Reception
from phoenix._runtime.runner import Runner
from phoenix._runtime.saver import Saver
from phoenix._runtime.waiting import Waiting
from phoenix._runtime.watch import Watch
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import Frame
from phoenix._transport.interface import Transport
from phoenix.errors import JoinError

if TYPE_CHECKING:
    from phoenix._runtime.supervisor import Supervisor


class Peer:
    post: Post  # set once `active`

    def __init__(
        self, launch: Launch, transport: Transport, machine: Machine, life: Supervisor
    ) -> None:
        self.observer = launch.observer
        self.launch, self.transport, self.machine = launch, transport, machine
        self.life, self.lock, self.poll = life, life.lock, life.gate.poll
        self.me = -1
        self.roster = Roster({}, leader=-1)
        self.is_member = False
        self.active = False  # a member of a job that has started
        self.attention = False  # the next safe point has something to do
        self.pins = 0
        self.leaving = False
        self.dismissed = False
        self.is_held = False  # for a checkpoint
        self.is_parked = False  # in leave(), for good
        self.is_replaying = False  # a member on its way back to a checkpoint
        self.has_received = False
        self.has_returned = False
        self.is_stopping = False  # `main` is being cancelled
        self.result: Any = None
        self.exit: SystemExit | None = None  # how `main` ended, if not by returning
        self.ending: Ending | None = None
        self.farewell = Ending("left")
        self.main_task: trio.lowlevel.Task | None = None
        self.holdings = Holdings(VpSet.empty())
        self.part_in_hand = VpSet.empty()  # gather's function may use stores here, owned or not
        self.shards: defaultdict[str, Shard] = defaultdict(Shard)
        self.mailbox = Mailbox()
        self.waiting = Waiting(self)
        self.calls = Calls(self)
        self.handoffs = Handoffs(self)
        self.control = Control(self)
        self.reception = Reception(self)
        self.joiner = Joiner(self)
        self.watch = Watch(self)
        self.saver = Saver(self)
        self.eviction = Eviction(self)
        self.inlet = Inlet(self)
        self.runner = Runner(self)
        self._has_other_launchers = False

    @property
    def generation(self) -> int:
        """How often the job has recovered."""
        return max(self.life.generation - self.life.terms.resume, 0)

    def begin(self, plan: Plan | None = None) -> None:
        """Take a place among the founders, or the members of `plan`. Needs the lock."""
        self.observer.began(self)
        members = plan.members if plan else self.launch.founders
        if not members:
            return
        if plan is None:
            self.take_id(self.launch.number)
        self._become_member(members, members[0].id, is_news=plan is None)
        if plan is not None:
            self.roster.serial = plan.serial
            self.members_changed()
            if self.generation or plan.manifest:
                number = plan.manifest.number if plan.manifest else None
                self.observer.note("recovered", generation=self.generation, checkpoint=number)
        if self.me == self.roster.leader:
            leader = Coordinator.found(members, self.launch.min_peers, self.life.terms)
            self.control.coordinator = leader
            self.control.emit(leader.follow(plan) if plan else [])
            if self.life.terms.recover:  # or a founder could die unseen before it reports in
                self.control.emit([(tuple(self.roster.members), m.Greeting())])
        if plan is None or plan.manifest is None:
            self.report_in()
        else:
            self.is_replaying = True
        if self.leaving:
            self.control.request(m.WantsOut())

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        def stamped(generation: int) -> Iterator[Frame]:
            while not (self.ending and self.life.terms.saves) and (frame := next(frames, None)):
                frame.generation = generation
                yield frame

        self.transport.stream(peer, stamped(self.life.generation))

    # At safe points.

    def settle(self, *, until_closed: bool = False) -> None:
        """Let vps come and go. `until_closed`: not if a call has closed that the program is in."""
        calls, holdings = self.calls, self.holdings
        if calls.misuse is not None:
            raise calls.misuse
        with self.lock:
            if self.is_stopping or not self.is_member or (until_closed and calls.is_closed):
                return
            if calls.call is not None:
                calls.call.release()
            if not calls.may_move():
                return
            self.attention = False
            self.take_arrivals()
            if not self.pins:
                self.handoffs.serve_orders()
                if self.dismissed and not (calls.call is not None and calls.call.work.stays):
                    self.runner.stop()
            while holdings.last_chance:
                if declined := holdings.decline(holdings.last_chance.pop()):
                    self.control.request(declined)
            self.attention |= bool(holdings.has_news or self.handoffs.arrivals or self.dismissed)

    def take_arrivals(self) -> None:
        holdings = self.holdings
        try:
            self.handoffs.install_due()
            if holdings.has_news and not self.pins:
                before = holdings.owned, holdings.claims_granted
                holdings.adopt(
                    self.calls.place, [each.begin.vps for each in self.handoffs.arrivals]
                )
                if before != (holdings.owned, holdings.claims_granted):
                    self.mailbox.own(holdings.owned)
                    self.waiting.notify()
        except Exception as error:
            self.fail(error)  # state is lost, so the program must not catch this and go on

    def alert(self) -> None:
        self.attention = True
        self.waiting.notify()

    def is_frozen(self) -> bool:
        """A leaver stays at the first safe point that it reaches outside a call's work."""
        if not self.leaving or self.is_replaying or (self.saver.is_last and not self.dismissed):
            return False
        return not self.pins and self.calls.call is None

    def is_paused(self) -> bool:
        """Whether messages() must keep its next message back."""
        return (self.is_held and not self.pins) or self.is_frozen()

    def park(self) -> None:
        with self.lock:
            self.is_parked = True
            self.saver.note_parking()

    def visible(self) -> VpSet:
        return self.holdings.owned | self.part_in_hand

    def pin(self, change: int) -> None:
        with self.lock:
            self.pins += change
            if self.pins == max(change, 0):
                self.alert()

    def claim(self, vps: VpSet) -> int:
        claim = self.holdings.claim(vps)
        self.mailbox.own(self.holdings.owned)
        self.control.request(claim)
        return claim.claim

    def show(self, event: dict[str, Any]) -> None:
        with self.lock:
            if self.is_member and not self.is_replaying:
                # Not by way of the lead, or the last words before a failure could be lost.
                self.launch.report(event)
                if self._has_other_launchers:
                    self.control.request(m.Show(event))
            elif event["event"] == "log":
                self.joiner.defer(event)

    # Membership. These need the lock, unless they take it.

    def describe(self, address: Address) -> Member:
        host, pid = self.machine.identity()
        return Member(self.me, address, host, pid, self.launch.launcher, self.launch.weight)

    def report_in(self) -> None:
        self.control.request(m.Present(self.describe(self.roster.members[self.me].address)))

    def take_id(self, peer: int) -> None:
        self.me = peer
        self.transport.identify(peer)

    def welcome(self, leader: int, welcome: m.Welcome) -> None:
        self._become_member(welcome.members, leader)
        self.roster.leaving, self.roster.serial = set(welcome.leaving), welcome.serial
        self.calls.senior, self.life.recovery.next_id = welcome.senior, welcome.next_id
        self.members_changed()
        if self.leaving:
            self.control.request(m.WantsOut())
        if welcome.ownership is not None:
            self.activate(welcome.ownership)
        else:
            self.inlet.replay()

    def activate(self, ownership: Ownership) -> None:
        self.post = Post(self, ownership)
        self.holdings = Holdings(self.joiner.activate(ownership.held_by(self.me)))
        self.mailbox.own(self.holdings.owned)
        self.active, self.is_replaying = True, False
        self.saver.wake()
        self.joiner.send_deferred()
        self.inlet.replay()
        self.alert()

    def members_changed(self) -> None:
        members = self.roster.members
        launchers = {member.launcher for member in members.values()}
        self._has_other_launchers = launchers != {self.launch.launcher}
        addresses = [member.address for member in members.values()]
        self.launch.report(
            {"event": "members", "serial": self.roster.serial, "addresses": addresses}
        )
        if self.me in members and self.machine.spin_s:
            neighbours = sum(member.host == members[self.me].host for member in members.values())
            has_a_core = len(members) > 1 and neighbours <= self.machine.cores()
            self.waiting.spin_s = self.machine.spin_s if has_a_core else 0.0
        self.observer.members_changed()

    def leave(self) -> None:
        """Start to hand everything over. Any thread may call it, any number of times."""
        with self.lock:
            if self.leaving or self.ending is not None:
                return
            self.leaving = self.life.leaving = True
            self.machine.began_leaving()
            if self.is_member:
                self.control.request(m.WantsOut())
            elif not self.launch.founders and not self.joiner.may_be_welcomed:
                self.end(self.farewell)
            self.alert()

    def evict(self, cause: str, job_is_over: bool) -> None:
        error = JoinError(f"this peer cannot catch up with the job: {cause}")
        self.farewell = Ending("late", cause=str(error)) if job_is_over else own_failure(error, "")
        self.leave()

    def fail(self, error: BaseException) -> None:
        with self.lock:
            ending = own_failure(error, self.roster.name(self.me) if self.is_member else "a joiner")
            if self.is_member:
                ending.outcome = "failed"
                self.control.abort(ending, m.Abort("error", ending.status, ending.cause))
            else:
                ending.outcome = "refused"
                self.end(ending)

    def end(self, ending: Ending) -> None:
        if self.ending is None:
            self.life.end(ending)

    def halt(self) -> None:
        """End this generation, but not the process."""
        if (leader := self.control.coordinator) is not None:
            self.life.recovery.next_id = max(self.life.recovery.next_id, leader.next_id)
        self.reception.hang_up()
        self.stop(Ending("halted"))
        self.life.wake()

    def stop(self, ending: Ending) -> None:
        if self.ending is None:
            self.ending = ending
            self.waiting.on_trio_thread(self.runner.stop)
            self.waiting.notify()

    def discard_state(self) -> None:
        """After a halt, once `main` has unwound."""
        for shard in self.shards.values():
            shard.entries.clear()
        self.handoffs.arrivals.clear()
        self.mailbox.close()

    def _become_member(self, members: list[Member], leader: int, *, is_news: bool = True) -> None:
        self.roster = Roster({member.id: member for member in members}, leader)
        for member in members:
            if member.id != self.me:
                self.transport.introduce(member.id, member.address)
        self.is_member = True
        if is_news:
            self.launch.report(
                {"event": "member", "id": self.me, "recover": self.life.terms.recover}
            )
