"""The job's side of joining: answers applicants, feeds them the result log, and admits them.

The leader keeps nothing about an applicant that its successor would need, and the job does not
depend on an applicant until it is welcomed. So applicants can be redirected or lost at any time.
"""

import math
from dataclasses import dataclass

import trio

from phoenix._address import show_address
from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import Coordinator
from phoenix._protocol.member import Membership
from phoenix._protocol.roster import Member, Program
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.launch_settings import Launch
from phoenix._storage.result_log import ResultLog
from phoenix._transport.interface import Transport

# A joiner that finds itself behind this often is chasing calls that are shorter than its round
# trip. The next call then waits for it, for one tick at most.
_MISSES = 3
_PROGRESS_S = 1.0  # between two CallsFinished


@dataclass
class _Applicant:
    member: Member
    client: int  # the link on which it applied
    question: m.CatchUpRequest | None = None  # not yet answered
    misses: int = 0
    waits_until: float = -math.inf  # for a snapshot that is newer than those in `question`


class Admission:
    """Answers joiners that apply to this member. Only the leader admits; others redirect."""

    def __init__(
        self,
        transport: Transport,
        result_log: ResultLog,
        membership: Membership,
        dispatcher: Dispatcher,
        launch: Launch,
    ) -> None:
        self._lock = dispatcher.lock
        self._transport, self._result_log = transport, result_log
        self._membership, self._dispatcher, self._launch = membership, dispatcher, launch
        self._applicants: dict[int, _Applicant] = {}
        # Why each joiner that could not be reached was refused. A lost link is never made again, so
        # one that has missed its refusal and applies again must be told once more.
        self._refusals: dict[int, str] = {}
        self._now = trio.lowlevel.current_clock().current_time  # which any thread may call
        self._progress_at = -math.inf
        dispatcher.on_client(m.JoinRequest, self._on_application)
        dispatcher.on(m.CatchUpRequest, self._on_question)
        dispatcher.after_messages(self.answer_applicants)

    @needs_lock
    def applicants(self) -> list[Member]:
        return [applicant.member for applicant in self._applicants.values()]

    @needs_lock
    def wants_snapshot(self) -> bool:
        """Whether a joiner waits for the next iteration of a `steps` loop, to jump to it."""
        return any(each.question and each.question.patience_s for each in self._applicants.values())

    @needs_lock
    def link_lost(self, peer: int, reason: str) -> None:
        if (applicant := self._forget(peer)) is not None:
            cause = (
                f"the job cannot dial this peer back at {show_address(applicant.member.address)}: "
                f"{reason}; give --advertise an address that the other peers can reach"
            )
            self._refusals[peer] = cause
            self._dispatcher.tell(applicant.client, m.JoinRefused(cause))

    @needs_lock
    def hang_up(self) -> None:
        """Disconnect the joiners that are applying, which must start over after a recovery."""
        for applicant in self._applicants.values():
            self._transport.disconnect(applicant.member.id)
            self._transport.disconnect(applicant.client)

    @needs_lock
    def tick(self) -> None:
        """Tell the joiners how far the job is, and answer those that have waited long enough."""
        if self._applicants and self._now() >= self._progress_at:
            self._progress_at = self._now() + _PROGRESS_S
            progress = m.CallsFinished(self._result_log.length)
            self._dispatcher.emit([(tuple(self._applicants), progress)])
        if self.wants_snapshot():
            self.answer_applicants()

    def _forget(self, joiner: int) -> _Applicant | None:
        self._result_log.fetched_by_joiners.pop(joiner, None)
        return self._applicants.pop(joiner, None)

    def _on_application(self, client: int, application: m.JoinRequest) -> None:
        """Answer a JoinRequest: refuse or redirect the joiner, give it an id, or invite it."""
        membership, program, tell = self._membership, self._launch.program, self._dispatcher.tell
        coordinator, member = membership.coordinator, application.member
        if not program.matches(application.program):
            tell(client, m.JoinRefused(_mismatch(program, application.program)))
        elif coordinator is None or coordinator.is_transferring:
            tell(client, self._redirection())
        elif member.id < 0 or application.generation != membership.generation:
            tell(client, m.IdAssigned(coordinator.new_id(), membership.generation))
        elif member.id in self._refusals:
            tell(client, m.JoinRefused(self._refusals[member.id]))
        else:
            self._applicants[member.id] = _Applicant(member, client)
            self._transport.introduce(member.id, member.address)
            addresses = [each.address for each in membership.roster.members.values()]
            job = self._launch.observer.terms(), membership.settings, membership.generation
            tell(member.id, m.JoinInvite(member.id, application.attempt, *job, addresses))

    def _on_question(self, sender: int, question: m.CatchUpRequest) -> None:
        if (applicant := self._applicants.get(sender)) is not None:
            applicant.question, applicant.waits_until = question, self._now() + question.patience_s

    @needs_lock
    def answer_applicants(self) -> None:
        """Answer the joiners' pending CatchUpRequests, or redirect them to a new leader.

        Call this only when no message is queued, so the result log agrees with the coordinator.
        """
        for applicant in list(self._applicants.values()):
            coordinator = self._membership.coordinator
            if coordinator is None or coordinator.is_transferring:
                self._forget(applicant.member.id)
                self._dispatcher.tell(applicant.member.id, self._redirection())
            elif applicant.question and self._answer(coordinator, applicant, applicant.question):
                return  # the rest wait until this peer has handled the messages that it has caused

    def _answer(
        self, coordinator: Coordinator, applicant: _Applicant, question: m.CatchUpRequest
    ) -> bool:
        """Send a joiner more of the result log or, if it has it all, ask to have it admitted.

        Returns True if the coordinator has sent messages that this peer must handle before it
        answers another joiner.
        """
        log, joiner = self._result_log, applicant.member.id
        has_started = coordinator.moves is not None
        if question.known_calls < log.length or (has_started and not question.ready):
            self._send_entries(coordinator, applicant, question)
            return False
        answer = coordinator.admit(applicant.member, question.signature)
        if answer is None:
            return False
        applicant.question = None
        is_admitted = joiner in coordinator.roster.members
        if is_admitted:
            self._forget(joiner)
        self._dispatcher.announce(answer)
        return is_admitted

    def _send_entries(
        self, coordinator: Coordinator, applicant: _Applicant, question: m.CatchUpRequest
    ) -> None:
        """Send a joiner more of the result log, unless it would rather wait for a snapshot.

        A joiner that has waited for one is now level with the job, so the next call waits for it.
        """
        log, joiner = self._result_log, applicant.member.id
        has_new_snapshot = log.last_position > question.known_position
        if not has_new_snapshot and self._now() < applicant.waits_until:
            return
        entries, is_all = log.batch(question.known_calls, question.known_position)
        log.fetched_by_joiners[joiner] = log.length if is_all else entries[-1][0]
        applicant.question = None
        self._dispatcher.tell(joiner, m.CatchUpResults(entries, is_all))
        has_missed = is_all and question.ready
        applicant.misses += has_missed
        is_level = has_new_snapshot and question.patience_s
        if is_level or (has_missed and applicant.misses % _MISSES == 0):
            coordinator.wait_for_joiner()

    def _redirection(self) -> m.JoinRedirect:
        roster = self._membership.roster
        peers = [roster.leader, *roster.staying()]
        return m.JoinRedirect([roster.members[each].address for each in peers], peers)


def _mismatch(job: Program, joiner: Program) -> str:
    """Tell a joiner how its program differs from the job's."""
    if (job.digest, job.arguments) != (joiner.digest, joiner.arguments):
        return (
            f"the job runs {job}, and this peer {joiner}; start the same program with the same "
            "arguments, or leave both out"
        )
    return (
        f"this peer's copy of {joiner.name} differs from the job's in "
        f"{', '.join(job.differing_modules(joiner))}; use the same files as the job, or give "
        "--join without the program and its arguments to get them from the job"
    )
