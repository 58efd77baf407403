"""How a joiner finds a job, and catches up with it.

A joiner runs `main` from the top while owning no vps, and takes the results of finished job-wide
calls from the result log, which it fetches from the leader. A peer that goes back to a checkpoint
does much the same, with a `Replayer`. A peer has one or the other, and uses it through the same
methods: `catch_up`, `fetch_snapshots`, `refuse`, `defer`, `stuck`, `initial_vps`, `send_deferred`.
"""

from typing import Any, NoReturn

import trio

from phoenix._address import Address, show_address
from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.joiner_lag import LagWatch
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.migration import Migration
from phoenix._runtime.waiting import Waiting
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import Frame, detached
from phoenix._transport.frame_queue import FrameQueue
from phoenix._transport.interface import Transport
from phoenix.errors import JoinError

_RETRY_S = 0.02
_FRUITLESS_ROUNDS = 4  # through all the contacts, before giving up
_CLIENT_NUMBERS = 999


class Joiner:
    """Applies to a running job, and fetches its result log while `main` replays.

    The joiner dials any member as a client, and is redirected to the leader. The leader gives it an
    id and dials it back. When the program first needs the job after the log's end, the joiner asks
    to be a member. The answer is more of the log, "enter the open call first", or a welcome.

    A founder has a `Joiner` too, but never applies.
    """

    def __init__(
        self,
        transport: Transport,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        delivery: Delivery,
        calls: CallTracker,
        migration: Migration,
        launch: Launch,
        machine: Machine,
    ) -> None:
        self.has_history = False  # the first part of the result log has come, so `main` can start
        self._lock = dispatcher.lock
        self._transport, self._membership, self._dispatcher = transport, membership, dispatcher
        self._waiting, self._delivery, self._calls = waiting, delivery, calls
        self._migration, self._launch, self._machine = migration, launch, machine
        # Applying.
        self._attempt = 0
        self._address: Address = ("", 0)  # at which the job can reach this peer
        self._client: int | None = None  # the link of the present attempt
        self._leader: int | None = None  # set once the leader has dialled back
        self._suggested: list[Address] = []  # by the last redirection
        self._ids: dict[Address, int] = {}  # of the peers at those addresses
        self._named_in = 0  # the generation that gave this peer its id
        self._was_answered = bool(membership.known_addresses)
        self._trouble = ""
        # Catching up.
        self._unanswered: m.CatchUpRequest | None = m.CatchUpRequest(0, ready=False, signature=None)
        self._has_whole_log = False  # the last answer had all that the leader's log had then
        self._invitations = 0
        self._lag, self._now = LagWatch(), trio.lowlevel.current_clock().current_time
        self._put_off_at = -1  # the call that must be entered first
        self._deferred_frames = FrameQueue[Frame]()
        self._deferred_claim: VpSet | None = None
        self._deferred_logs: list[dict[str, Any]] = []
        dispatcher.while_joining(self._receive)

    # Catching up.

    async def catch_up(self, signature: m.Signature | None = None) -> None:
        """Ask the leader to admit this joiner, and wait until its program can go on.

        `signature` is the job-wide call that the program has entered, if any. On return this peer
        is a member, or has more of the result log to replay, or has been told that it must first
        enter the call that the job is in.
        """
        membership, calls = self._membership, self._calls

        def is_answered() -> bool:
            with self._lock:
                if membership.is_active or calls.is_closed:
                    return True
                if signature is None and self._put_off_at == calls.finished:
                    return True
                if self._unanswered is None and membership.is_live and not membership.is_member:
                    self._ask(ready=True, signature=signature)
                return False

        await self._waiting.until(is_answered, None, safe=False)
        with self._lock:
            is_dropped = calls.is_closed and calls.finished not in calls.result_log
            if signature is None or not is_dropped:
                return
            if self._invitations > 1:
                # Only the earlier leader has kept the rest of this iteration, so start again.
                self._dispatcher.apply(membership.halt())
        await self.refuse(f"it makes the job-wide call {signature} where a steps loop began")

    async def fetch_snapshots(self, loop: int, iteration_s: float | None) -> None:
        """Fetch the whole result log, so that the `steps` loop `loop` can jump as far as possible.

        `iteration_s` is the time that replaying the last iteration took, or None at the loop's
        start. If the job has begun a later iteration meanwhile, replaying that would leave this
        peer behind again. So it waits for the job to begin one more, and then starts level. It does
        not wait for long, because an iteration that replays much faster than it runs needs no wait.
        """
        log = self._calls.result_log
        with self._lock:
            known = log.latest_iteration(loop)
        await self._fetch_whole_log(0.0)
        with self._lock:
            is_outrun = log.latest_iteration(loop) > known
        if is_outrun and iteration_s is not None:
            await self._fetch_whole_log(max(2 * iteration_s, _RETRY_S))

    async def refuse(self, cause: str) -> NoReturn:
        """Give up joining, because `main` does not take the way that it took in the job."""
        self._dispatcher.fail(JoinError(f"this peer cannot catch up with the job: {cause}"))
        await trio.sleep_forever()

    async def _fetch_whole_log(self, patience_s: float) -> None:
        def is_answered() -> bool:
            with self._lock:
                return self._unanswered is None

        await self._waiting.until(is_answered, None, safe=False)  # another task may have asked
        self._has_whole_log = False
        while not (self._has_whole_log or self._membership.is_member):
            with self._lock:
                if self._unanswered is None:
                    self._ask(ready=False, patience_s=patience_s)
            await self._waiting.until(is_answered, None, safe=False)
            patience_s = 0.0

    def _ask(
        self, *, ready: bool, signature: m.Signature | None = None, patience_s: float = 0.0
    ) -> None:
        log = self._calls.result_log
        self._unanswered = m.CatchUpRequest(
            log.length, ready, signature, log.last_position, patience_s
        )
        self._send_question()

    @needs_lock
    def defer(self, what: Frame | VpSet | dict[str, Any]) -> None:
        """Keep a message, a claim or a log line until this peer is a member.

        It is dropped if the log shows that the job has already gone past this part of `main`.
        """
        if self._calls.is_closed:
            return
        if isinstance(what, VpSet):
            self._deferred_claim = what
        elif isinstance(what, dict):
            self._deferred_logs.append(what)
        else:
            self._deferred_frames.append(detached(what))

    @needs_lock
    def stuck(self, waits: list[str]) -> None:
        """Fail with a JoinError, because the replay waits for messages that will never come.

        `waits` describes what each blocked task waits for.
        """
        cause = (
            f"this peer cannot catch up with the job: it {'; it '.join(waits)}, but messages that "
            "the job has already received are not replayed; receive them in messages() instead"
        )
        self._dispatcher.fail(JoinError(cause))

    def initial_vps(self, share: VpSet) -> VpSet:
        """Return the vps to hold from the start. With no checkpoint to load, that is `share`."""
        return share

    @needs_lock
    def send_deferred(self) -> None:
        self._delivery.send_all(self._deferred_frames)
        if self._deferred_claim is not None:
            self._migration.claim(self._deferred_claim)
        for event in self._deferred_logs:
            self._dispatcher.apply(self._membership.show(event))

    # Applying.

    async def apply_until_admitted(self) -> None:
        """Apply at each of the job's addresses in turn, until this peer is admitted or gives up.

        This follows redirections, and applies again if the leader leaves meanwhile.
        """
        membership, fruitless = self._membership, 0
        while not membership.is_member:
            self._trouble = ""
            contacts = self._suggested or await self._contacts()
            was_suggested, self._suggested = bool(self._suggested), []
            for contact in contacts:
                await self._apply_at(contact)
                if self._suggested or membership.is_member:
                    break
            else:
                fruitless += not was_suggested
                if not contacts or fruitless >= _FRUITLESS_ROUNDS:
                    with self._lock:
                        self._give_up()
                    return
            if not self._suggested or was_suggested:
                await trio.sleep(_RETRY_S)

    @needs_lock
    def end_if_leaving(self) -> None:
        """End a joiner that was told to leave, unless the leader may already have admitted it."""
        membership = self._membership
        question = self._unanswered
        may_be_welcomed = question and not question.patience_s and self._leader is not None
        is_outside = not (membership.is_member or self._launch.founders or may_be_welcomed)
        if membership.is_leaving and is_outside:
            self._dispatcher.apply(membership.end_as_leaver())

    @needs_lock
    def link_lost(self, peer: int, reason: str) -> None:
        if peer == self._leader and self._membership.settings.saves:
            self._dispatcher.apply(self._membership.halt())  # the job may recover
        elif peer == self._leader:
            self._end_late()  # a leader that merely leaves redirects its applicants first
        elif peer == self._client:
            self._client, self._trouble = None, reason
            self._waiting.notify()

    def _receive(self, sender: int, message: m.Message) -> bool:
        """Handle a message about joining. Return False for any other, which must wait."""
        if isinstance(message, m.JoinInvite):
            self._on_invited(sender, message)
        elif sender in (self._client, self._leader):
            self._on_answer(sender, message)
            self.end_if_leaving()
            self._waiting.notify()
        elif isinstance(message, m.JoinRequest):
            self._transport.disconnect(sender)  # this peer was a member, and is joining again
        else:
            return False
        return True

    def _on_invited(self, leader: int, invited: m.JoinInvite) -> None:
        if invited.attempt == self._attempt and self._client is not None:
            self._membership.accept_invitation(invited)
            self._launch.observer.adopt(invited.terms)
            self._hang_up()
            self._leader, self._was_answered = leader, True
            self._invitations += 1
            self._send_question()

    def _on_answer(self, sender: int, answer: m.Message) -> None:
        result_log = self._calls.result_log
        match answer:
            case m.IdAssigned(number, generation):
                self._named_in = generation
                self._membership.take_id(number)
                self._transport.identify(number)
                self._send_application()
            case m.JoinRedirect(addresses, peers):
                self._hang_up()
                self._ids = dict(zip(addresses[::-1], peers[::-1], strict=True))
                self._leader, self._suggested, self._was_answered = None, addresses, True
            case m.JoinRefused(cause):
                self._dispatcher.fail(JoinError(cause))
            case m.JoinTooLate():
                self._end_late()
            case m.CatchUpResults(entries, is_all):
                self._unanswered, self.has_history, self._has_whole_log = None, True, is_all
                length_before = result_log.length
                result_log.extend(entries)
                if result_log.length > length_before:
                    self._deferred_frames.close()
                    self._deferred_claim, self._deferred_logs = None, []
            case m.CallsFinished(calls) if result_log.last_position == (0, 0):
                if warning := self._lag.observe(self._now(), self._calls.finished, calls):
                    self._launch.say(f"warning: {warning}")
            case m.JoinDeferred():
                self._unanswered, self._put_off_at = None, result_log.length
            case m.JoinAccepted():
                self._unanswered = None
                self._calls.note_opened(answer.senior)
                self._dispatcher.apply(self._membership.accept_welcome(sender, answer))

    async def _contacts(self) -> list[Address]:
        contacts = await self._machine.contacts(self._launch)
        return contacts and list(dict.fromkeys([*contacts, *self._membership.known_addresses]))

    async def _apply_at(self, contact: Address) -> None:
        """Apply at one address, and wait until that has succeeded or come to nothing."""
        try:
            address = await self._transport.address_toward(contact, self._ids)
        except OSError as error:
            self._trouble = self._trouble or f"{show_address(contact)}: {error}"
            return
        with self._lock:
            self._attempt += 1
            self._client = -1 - self._attempt % _CLIENT_NUMBERS
            self._transport.introduce(self._client, contact)
            self._address = address
            self._send_application()

        def is_over() -> bool:
            return self._membership.is_member or (self._client is None and self._leader is None)

        await self._waiting.until(is_over, None, safe=False)

    def _send_application(self) -> None:
        if self._client is not None:
            member = self._membership.describe(self._address)
            application = m.JoinRequest(member, self._launch.program, self._attempt, self._named_in)
            self._dispatcher.tell(self._client, application)

    def _send_question(self) -> None:
        if self._unanswered is not None and self._leader is not None:
            self._dispatcher.tell(self._leader, self._unanswered)

    def _hang_up(self) -> None:
        if self._client is not None:
            self._transport.disconnect(self._client)
            self._client = None

    def _give_up(self) -> None:
        if self._was_answered or not self._trouble:
            self._end_late()
        else:
            self._dispatcher.fail(JoinError(f"this peer cannot join the job: {self._trouble}"))

    def _end_late(self) -> None:
        if self._membership.is_live:
            ending = Ending("late", cause="the job ended before this peer had caught up")
            self._dispatcher.apply(self._membership.end(ending))
