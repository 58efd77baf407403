"""Carries the protocol's messages, and gives each to the part of the peer that it concerns.

Every method needs the network's lock. Messages to this peer itself join one queue with those from
others, so a handler never runs inside another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from phoenix import _codec as codec
from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.election import Loss
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.roster import Member
from phoenix._runtime.failure import Ending, aborted
from phoenix._transport.frame import CONTROL, PROTOCOL, Frame, Lane
from phoenix._transport.interface import Exited

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

_WATCHED_SENIORS = 64


class Control:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.coordinator: Coordinator | None = None  # set while this peer leads
        # By class, for parts that have messages of their own. Each takes (sender, message).
        self.handlers: dict[type[m.Message], Callable[[int, Any], None]] = {}
        self._inbox: deque[tuple[int, m.Message]] = deque()
        self._handling = False
        self._too_early: list[tuple[int, m.Request]] = []  # came before the coordinator did
        self._lost: dict[int, str] = {}  # told to the lead
        self._overdue: dict[int, str] = {}  # and unanswered for a tick

    def tell(self, peer: int, message: m.Message, lane: Lane = CONTROL) -> None:
        if peer == self._peer.me:
            self.receive(peer, message)
        else:
            self._peer.transport.send(
                peer,
                lane,
                Frame(PROTOCOL, 0, 0, *codec.encode(message), self._peer.life.generation),
            )

    def request(self, request: m.Request) -> None:
        self.tell(self._peer.roster.leader, request)

    def receive(self, sender: int, message: m.Message) -> None:
        self._inbox.append((sender, message))
        self._drain()

    def emit(self, effects: Iterable[m.Effect]) -> None:
        me, transport = self._peer.me, self._peer.transport
        for peers, message in effects:
            frame = None
            for peer in peers:
                if peer == me:
                    self._inbox.append((me, message))
                else:
                    frame = frame or Frame(
                        PROTOCOL, 0, 0, *codec.encode(message), self._peer.life.generation
                    )
                    transport.send(peer, CONTROL, frame)
            if isinstance(message, m.Succession):
                self.coordinator = None
        self._drain()

    def lost(self, peer: int, reason: str) -> None:
        """Take a member for dead. The job ends, or recovers."""
        roster, life = self._peer.roster, self._peer.life
        if peer not in roster.members:
            return
        cause, exited = f"{roster.name(peer)} was lost: {reason}", isinstance(reason, Exited)
        if life.replicas.on_disk and not life.terms.recover:
            cause += f"; --resume will go on from {life.replicas.on_disk[-1]}"
        if life.terms.recover and (peer == roster.leader or peer not in roster.leaving):
            life.recovery.declare_dead(peer, Loss(cause, exited))
        elif peer == roster.leader:
            self._abort_for_loss(cause)
        else:
            # The lead may know better: that the peer has left, or what made it fail.
            self._lost[peer] = cause
            self.request(m.Lost(peer, cause, exited))

    def abort(
        self, ending: Ending, abort: m.Abort, *, told_by: int | None = None, is_first: bool = False
    ) -> None:
        """End this peer, and see to it that every member hears why."""
        peer = self._peer
        if peer.ending is not None:
            return
        peer.observer.parting()
        roster = peer.roster
        tells_all = (
            is_first or ending.own or self.coordinator is not None or roster.leader == peer.me
        )
        audience = [roster.leader, *(roster.members if tells_all else ())]
        for member in dict.fromkeys(audience):
            if member not in (peer.me, told_by):
                self.tell(member, abort)
        peer.end(ending)

    def tick(self) -> None:
        roster = self._peer.roster
        for peer, cause in self._overdue.items():
            if peer in roster.members and peer not in roster.leaving:
                self._abort_for_loss(cause)
        self._overdue, self._lost = self._lost, {}
        self._peer.reception.tick()
        self._peer.eviction.tick()

    def _drain(self) -> None:
        if self._handling:
            return
        self._handling = True
        peer = self._peer
        try:
            while self._inbox and peer.ending is None:
                self._handle(*self._inbox.popleft())
                if not self._inbox and peer.reception.applicants:
                    peer.reception.answer_applicants()
        except Exception as error:
            peer.fail(error)
        finally:
            self._handling = False

    def _handle(self, sender: int, message: m.Message) -> None:
        peer = self._peer
        if (handler := self.handlers.get(type(message))) is not None:
            handler(sender, message)
        elif isinstance(message, m.Lost) and peer.life.terms.recover:
            if message.peer in peer.roster.members:
                peer.life.recovery.declare_dead(message.peer, Loss(message.cause, message.exited))
        elif isinstance(message, m.Request):
            if self.coordinator is None:
                self._too_early.append((sender, message))
                self._check_losses_before_succession()
            else:
                self.emit(self.coordinator.handle(sender, message))
        elif sender < 0 or isinstance(message, m.Ask):
            peer.reception.receive(sender, message)
        elif not (self._handle_moves(message) or self._handle_members(message)):
            self._handle_rest(sender, message)

    def _handle_moves(self, message: m.Message) -> bool:
        peer = self._peer
        match message:
            case m.Give(order):
                peer.holdings.orders[order] = message
                peer.alert()
            case m.Recall(order, at_once=False):
                peer.holdings.last_chance.append(order)
                peer.alert()
            case m.Recall(order):
                if declined := peer.holdings.decline(order):
                    self.request(declined)
            case m.Granted():
                peer.holdings.granted(message)
                peer.alert()
            case m.Moved():
                peer.post.moved(message)
            case m.Fence():
                peer.post.pass_fence(message)
            case m.Released(move):
                peer.post.released(move)
                peer.waiting.notify()
            case _:
                return False
        return True

    def _handle_members(self, message: m.Message) -> bool:
        peer = self._peer
        roster = peer.roster
        match message:
            case m.Assembled(founders):
                roster.members.update((member.id, member) for member in founders)
                peer.members_changed()
                if peer.life.terms.recover:
                    self._watch_seniors()
            case m.Joined(member):
                self._add(member)
            case m.Leaving(leaver):
                roster.leaving.add(leaver)
                peer.observer.members_changed()
            case m.Left(leaver):
                self._remove(leaver)
            case m.NewLeader(leader):
                self.request(m.Following())
                roster.leader = leader
                peer.observer.members_changed()
                self.tell(leader, m.Greeting())
                self._check_losses_before_succession()
            case m.Succession(coordinator):
                self.coordinator = coordinator
                self.emit(coordinator.take_over())
                too_early, self._too_early = self._too_early, []
                for sender, request in too_early:
                    self._handle(sender, request)
            case s.Agreed():
                peer.life.recovery.has_vote = True
                if peer.life.terms.recover:
                    self._watch_seniors()
            case s.Resume():
                peer.life.recovery.halt()
            case m.PleaseLeave():
                peer.leave()
            case m.Evicted(cause, job_is_over):
                peer.evict(cause, job_is_over)
            case m.Dismissed():
                peer.dismissed = True
                peer.alert()
            case _:
                return False
        return True

    def _handle_rest(self, sender: int, message: m.Message) -> None:
        peer = self._peer
        match message:
            case m.Started(ownership):
                peer.activate(ownership)
            case m.Opened(senior):
                peer.calls.senior = senior
                peer.alert()
            case m.Closed(outcome):
                peer.calls.closed(outcome)
                peer.alert()
                if outcome.signature.name == m.RETURN:
                    peer.end(Ending("finished") if peer.has_returned else peer.farewell)
            case m.Probe():
                self.request(peer.watch.answer(message))
            case m.Flush():
                self.request(m.Flushed(sender))
            case m.Shown(event):
                peer.launch.report(event)
            case m.Abort():
                if sender != peer.me:
                    self.abort(aborted(message), message, told_by=sender)
                else:
                    peer.end(aborted(message))

    def _check_losses_before_succession(self) -> None:
        # The coordinator may never come. Nobody leaves while it is on its way, so this is a crash.
        roster = self._peer.roster
        for _, request in self._too_early if roster.leader == self._peer.me else ():
            if isinstance(request, m.Lost) and request.peer in roster.members:
                self._abort_for_loss(request.cause)

    def _watch_seniors(self) -> None:
        """Open links to other hosts, since only a link can tell that a peer there has exited."""
        roster, me = self._peer.roster, self._peer.me
        for member in islice(roster.members.values(), _WATCHED_SENIORS):
            if member.id == me:
                break
            if member.host != roster.members[me].host and member.id not in roster.leaving:
                self.tell(member.id, m.Greeting())

    def _abort_for_loss(self, cause: str) -> None:
        abort = m.Abort("error", 1, cause)
        self.abort(aborted(abort), abort)

    def _add(self, member: Member) -> None:
        peer = self._peer
        peer.roster.add(member)
        peer.transport.introduce(member.id, member.address)
        peer.members_changed()
        if peer.life.terms.saves:
            peer.life.recovery.next_id = max(peer.life.recovery.next_id, member.id + 1)
            self.request(s.Noted(member.id))

    def _remove(self, leaver: int) -> None:
        peer = self._peer
        peer.roster.remove(leaver)
        peer.members_changed()
        if leaver == peer.me:
            peer.end(peer.farewell)
            return
        peer.transport.disconnect(leaver)
        if peer.active:
            peer.post.router.forget(leaver)
        peer.waiting.notify()
