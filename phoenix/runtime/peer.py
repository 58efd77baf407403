"""One member of a job: runs `main`, and holds the parts that serve it.

The network's lock guards all state that the stand-in thread can reach. What the program sees (its
vps and stores) changes only on trio's thread, in `settle`.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from phoenix.errors import JoinError
from phoenix.protocol import messages as m
from phoenix.protocol.coordinator import Coordinator
from phoenix.protocol.holdings import Holdings
from phoenix.protocol.roster import Member, Roster
from phoenix.runtime.calls import Calls
from phoenix.runtime.control import Control
from phoenix.runtime.current import PEER
from phoenix.runtime.failure import Ending, is_cancellation, own_failure, sole_cause
from phoenix.runtime.handoff import Handoffs
from phoenix.runtime.inlet import Inlet
from phoenix.runtime.joiner import Joiner
from phoenix.runtime.launch import Launch
from phoenix.runtime.machine import Machine
from phoenix.runtime.mailbox import Mailbox
from phoenix.runtime.network import Network
from phoenix.runtime.post import Post
from phoenix.runtime.reception import Reception
from phoenix.runtime.store import Shelf
from phoenix.runtime.waiting import Waiting
from phoenix.runtime.watch import Watch
from phoenix.space.ownership import Ownership
from phoenix.space.vpset import VpSet
from phoenix.wire.frame import DATA, Address

_PATIENCE_S = 10.0
_PATIENCE_AFTER_FAILURE_S = 0.5


class Peer:
    post: Post  # set once `active`

    def __init__(self, launch: Launch, network: Network, machine: Machine) -> None:
        self.observer = launch.observer
        self.launch, self.network, self.machine = launch, network, machine
        self.lock = network.lock
        self.me = -1
        self.roster = Roster({}, lead=-1)
        self.is_member = False
        self.active = False  # a member of a job that has started
        self.attention = False  # the next safe point has something to do
        self.pins = 0
        self.leaving = False
        self.dismissed = False
        self.has_received = False
        self.has_returned = False
        self.is_stopping = False  # `main` is being cancelled
        self.result: Any = None
        self.ending: Ending | None = None
        self.farewell = Ending("left")
        self.main_task: trio.lowlevel.Task | None = None
        self.holdings = Holdings(VpSet.empty())
        self.part_in_hand = VpSet.empty()  # gather's function may use stores here, owned or not
        self.shelves: defaultdict[str, Shelf] = defaultdict(Shelf)
        self.mailbox = Mailbox()
        self.waiting = Waiting(self)
        self.calls = Calls(self)
        self.handoffs = Handoffs(self)
        self.control = Control(self)
        self.reception = Reception(self)
        self.joiner = Joiner(self)
        self.watch = Watch(self)
        self.inlet = Inlet(self)
        self._main_scope = trio.CancelScope()
        self._has_other_launchers = False
        self._exit: SystemExit | None = None

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        token = PEER.set(self)
        try:
            with self.lock:
                self.observer.began(self)
                if self.launch.founders:
                    self._found()
                self.network.start(self.inlet)
                if self.is_member:
                    address = self.roster.members[self.me].address
                    self.control.request(m.Present(self.describe(address)))
                    if self.leaving:
                        self.control.request(m.WantsOut())
            async with trio.open_nursery() as helpers:
                for helper in (self.network.serve, self.watch.tick, self.watch.report_rest):
                    helpers.start_soon(helper)
                if not self.is_member:
                    helpers.start_soon(self.joiner.keep_in_touch)
                await self._run_main(main)
                await self._say_farewell()
                helpers.cancel_scope.cancel()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self.fail(sole_cause(raised))
        finally:
            self.is_stopping = True
            await self._close()
            PEER.reset(token)
        assert self.ending is not None
        if self.ending.outcome == "finished":
            self.ending.error = self._exit
        return self.ending

    # At safe points.

    def settle(self, *, until_closed: bool = False) -> None:
        """Let vps come and go. `until_closed`: not if a call has closed that the program is in."""
        calls, holdings = self.calls, self.holdings
        if calls.misuse is not None:
            raise calls.misuse
        with self.lock:
            if self.is_stopping or not self.is_member or (until_closed and calls.is_closed):
                return
            if not calls.may_move():
                return
            self.attention = False
            self.take_arrivals()
            if not self.pins:
                self.handoffs.serve_orders()
                if self.dismissed and not (calls.call is not None and calls.call.work.stays):
                    self._stop_main()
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
        return self.leaving and not self.pins and self.calls.call is None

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
            if self.is_member:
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

    def take_id(self, peer: int) -> None:
        self.me = peer
        self.network.identify(peer)

    def welcome(self, lead: int, welcome: m.Welcome) -> None:
        self._become_member(welcome.members, lead)
        self.roster.leaving, self.roster.serial = set(welcome.leaving), welcome.serial
        self.calls.senior = welcome.senior
        self.members_changed()
        if self.leaving:
            self.control.request(m.WantsOut())
        if welcome.ownership is not None:
            self.activate(welcome.ownership)
        else:
            self.inlet.replay()

    def activate(self, ownership: Ownership) -> None:
        self.post = Post(self, ownership)
        self.holdings = Holdings(ownership.held_by(self.me))
        self.mailbox.own(self.holdings.owned)
        self.active = True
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
            self.leaving = True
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
            self.ending = ending
            self.machine.ended(ending)
            self.waiting.on_trio_thread(self._stop_main)
            self.waiting.notify()

    def _found(self) -> None:
        launch = self.launch
        self.take_id(launch.number)
        self._become_member(launch.founders, launch.founders[0].id)
        if self.me == self.roster.lead:
            self.control.coordinator = Coordinator.found(launch.founders, launch.min_peers)

    def _become_member(self, members: list[Member], lead: int) -> None:
        self.roster = Roster({member.id: member for member in members}, lead)
        for member in members:
            if member.id != self.me:
                self.network.introduce(member.id, member.address)
        self.is_member = True
        self.launch.report({"event": "member", "id": self.me})

    # The life of `main`.

    async def _run_main(self, main: Callable[[], Awaitable[Any]]) -> None:
        try:
            with self._main_scope:
                # In a task of its own, so that the watch can tell the program's tasks from ours.
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._live, main, name="main")
        except (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self.fail(sole_cause(raised))

    async def _live(self, main: Callable[[], Awaitable[Any]]) -> None:
        await self.waiting.until(
            lambda: self.active or (self.joiner.has_history and not self.is_member),
            None,
            safe=False,
        )
        self.main_task = trio.lowlevel.current_task()
        try:
            self.result = await main()
        except (SystemExit, BaseExceptionGroup) as raised:
            error = sole_cause(raised)
            if not isinstance(error, SystemExit) or error.code not in (0, None):
                raise
            self._exit = error
        self.has_returned = True
        with self.lock:
            self.observer.parting()
        await self.calls.enter(m.Signature(m.RETURN, b"", ""))
        self.calls.resting_task = self.main_task
        await self.waiting.until(lambda: False, "has returned from main")

    def _stop_main(self) -> None:
        self.is_stopping = True
        self._main_scope.cancel()

    async def _say_farewell(self) -> None:
        def is_clear() -> bool:
            return self.ending is not None or not (self.active and self.post.router.fenced)

        await self.waiting.until(is_clear, None, safe=False)
        with self.lock:
            if self.ending is None:
                self.observer.parting()
                receivers = list(self.post.router.sent) if self.active else []
                for receiver in receivers:
                    self.control.tell(receiver, m.Flush(), DATA)
                self.control.request(m.Farewell(receivers))
        await self.waiting.until(lambda: self.ending is not None, None, safe=False)

    async def _close(self) -> None:
        went_well = self.ending is not None and self.ending.status == 0
        with trio.CancelScope(shield=True):
            await self.network.close(_PATIENCE_S if went_well else _PATIENCE_AFTER_FAILURE_S)
        self.mailbox.close()
        self.calls.record.close()
