"""Answers those who are not members: joiners, and the `phoenix` command.

The lead keeps nothing about an applicant that a successor would need, and the job does not depend
on one until it is welcomed. Every method needs the network's lock.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from phoenix._address import show_address
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.roster import Member
from phoenix._runtime.failure import aborted
from phoenix._runtime.status import status

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

# A joiner that finds itself behind this often is chasing calls that are shorter than its round
# trip. The next call then waits for it, for one tick at most.
_MISSES = 3


@dataclass
class Applicant:
    member: Member
    guest: int
    ask: m.Ask | None = None
    misses: int = 0


class Reception:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.applicants: dict[int, Applicant] = {}

    def receive(self, sender: int, message: m.Message) -> None:
        peer = self._peer
        tell = peer.control.tell
        match message:
            case m.Inquiry("status"):
                tell(sender, m.Answer(status(peer)))
            case m.Inquiry("program"):
                tell(sender, m.Answer((peer.launch.program, peer.launch.source)))
            case m.PleaseLeave(leaver):
                is_member = leaver in peer.roster.members
                tell(sender, m.Answer(None if is_member else list(peer.roster.members)))
                if is_member:
                    tell(leaver, message)
            case m.Abort():
                tell(sender, m.Answer(None))
                peer.control.abort(aborted(message), message, is_first=True)
            case m.Apply():
                self._consider(sender, message)
            case m.Ask() if sender in self.applicants:
                self.applicants[sender].ask = message

    def answer_applicants(self) -> None:
        control = self._peer.control
        for applicant in list(self.applicants.values()):
            coordinator = control.coordinator
            if coordinator is None or coordinator.retiring:
                del self.applicants[applicant.member.id]
                control.tell(applicant.member.id, self._redirect())
            elif applicant.ask is not None and self._answer(coordinator, applicant, applicant.ask):
                return  # the rest wait until this peer has caught up with its own log

    def lost(self, peer: int, reason: str) -> None:
        if (applicant := self.applicants.pop(peer, None)) is not None:
            cause = (
                f"the job cannot dial this peer back at {show_address(applicant.member.address)}: "
                f"{reason}; give --advertise an address that the other peers can reach"
            )
            self._peer.control.tell(applicant.guest, m.Refused(cause))

    def hang_up(self) -> None:
        """The generation has ended, so its applicants must start over."""
        for applicant in self.applicants.values():
            self._peer.transport.disconnect(applicant.member.id)
            self._peer.transport.disconnect(applicant.guest)

    def tick(self) -> None:
        control = self._peer.control
        if control.coordinator is not None and control.coordinator.door_held:
            control.emit(control.coordinator.hold_door(False))

    def _consider(self, guest: int, apply: m.Apply) -> None:
        peer = self._peer
        coordinator, tell = peer.control.coordinator, peer.control.tell
        if not peer.launch.program.matches(apply.program):
            cause = (
                f"the job runs {peer.launch.program}, and this peer {apply.program}; start the "
                "same program with the same arguments, or leave both out"
            )
            tell(guest, m.Refused(cause))
        elif coordinator is None or coordinator.retiring:
            tell(guest, self._redirect())
        elif apply.member.id < 0 or apply.generation != peer.life.generation:
            tell(guest, m.Named(coordinator.new_id(), peer.life.generation))
        else:
            member = apply.member
            self.applicants[member.id] = Applicant(member, guest)
            peer.transport.introduce(member.id, member.address)
            addresses = [each.address for each in peer.roster.members.values()]
            job = peer.observer.terms(), peer.life.terms, peer.life.generation, addresses
            tell(member.id, m.Invited(member.id, apply.attempt, *job))

    def _answer(self, coordinator: Coordinator, applicant: Applicant, ask: m.Ask) -> bool:
        """Say whether the answer changed anything here."""
        control, result_log = self._peer.control, self._peer.calls.result_log
        joiner = applicant.member.id
        if ask.known_calls < result_log.length or (coordinator.moves is not None and not ask.ready):
            outcomes = result_log.batch(ask.known_calls)
            applicant.ask = None
            control.tell(joiner, m.History(outcomes))
            if ask.known_calls + len(outcomes) == result_log.length:
                applicant.misses += 1
                if applicant.misses % _MISSES == 0:
                    coordinator.door_held = True
            return False
        effects = coordinator.admit(applicant.member, ask.signature)
        if effects is None:
            return False
        applicant.ask = None
        is_admitted = joiner in coordinator.roster.members
        if is_admitted:
            del self.applicants[joiner]
        control.emit(effects)
        return is_admitted

    def _redirect(self) -> m.Redirect:
        roster = self._peer.roster
        peers = [roster.leader, *roster.staying()]
        return m.Redirect([roster.members[each].address for each in peers], peers)
