"""A late peer's way into a job.

It applies as a guest, is named and dialled back by the lead, and fetches the record as it replays.
When the program first needs the job after the record's end, it asks to be a member. The answer is
more of the record, "not until you enter the open call", or a welcome.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import trio

from phoenix._address import Address, show_address
from phoenix._protocol import messages as m
from phoenix._runtime.failure import Ending
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import Frame, detached
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import JoinError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

_RETRY_S = 0.02
_FRUITLESS_ROUNDS = 4
_GUEST_NUMBERS = 999


class Joiner:
    """Methods that are not async need the network's lock."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.has_history = False
        self._attempt = 0
        self._address: Address = ("", 0)
        self._guest: int | None = None  # the connection of the present attempt
        self._leader: int | None = None  # set once it has dialled back
        self._suggested: list[Address] = []
        self._ids: dict[Address, int] = {}
        self._named_in = 0  # the generation that gave this peer its id
        self._was_answered = False
        self._trouble = ""
        self._ask: m.Ask | None = m.Ask(0, ready=False, signature=None)  # unanswered
        self._put_off_at = -1  # the call that must be entered first
        self._frames = FrameQueue[Frame]()
        self._claim: VpSet | None = None
        self._events: list[dict[str, Any]] = []

    @property
    def may_be_welcomed(self) -> bool:
        return self._ask is not None and self._leader is not None

    def is_talking_to(self, sender: int) -> bool:
        return sender in (self._guest, self._leader)

    async def keep_in_touch(self) -> None:
        peer = self._peer
        fruitless = 0
        self._was_answered = bool(peer.life.acquaintances)
        while not peer.is_member:
            self._trouble = ""
            contacts = self._suggested or await self._contacts()
            was_suggested, self._suggested = bool(self._suggested), []
            for contact in contacts:
                await self._apply_at(contact)
                if self._suggested or peer.is_member:
                    break
            else:
                fruitless += not was_suggested
                if not contacts or fruitless >= _FRUITLESS_ROUNDS:
                    with peer.lock:
                        self._give_up()
                    return
            if not self._suggested or was_suggested:
                await trio.sleep(_RETRY_S)

    async def catch_up(self, signature: m.Signature | None = None) -> None:
        """Return as a member, with more to replay, or with word to enter the open call first."""
        peer = self._peer
        calls = peer.calls

        def is_answered() -> bool:
            with peer.lock:
                if peer.active or calls.is_closed:
                    return True
                if signature is None and self._put_off_at == calls.finished:
                    return True
                if self._ask is None and not peer.is_member and not peer.is_stopping:
                    self._ask = m.Ask(calls.finished, ready=True, signature=signature)
                    self._send_ask()
                return False

        await peer.waiting.until(is_answered, None, safe=False)

    def defer(self, what: Frame | VpSet | dict[str, Any]) -> None:
        """Keep a message, a claim or a log line for the welcome, unless it is only replayed."""
        if self._peer.calls.is_closed:
            return
        if isinstance(what, VpSet):
            self._claim = what
        elif isinstance(what, dict):
            self._events.append(what)
        else:
            self._frames.append(detached(what))

    def activate(self, share: VpSet) -> VpSet:
        """The job has started for this peer. Say how much of its share it holds at once."""
        return share

    def stuck(self, waits: list[str]) -> None:
        """The replay waits for what will never come."""
        cause = (
            f"this peer cannot catch up with the job: it {'; it '.join(waits)}, but messages that "
            "the job has already received are not replayed; receive them in messages() instead"
        )
        self._peer.fail(JoinError(cause))

    def send_deferred(self) -> None:
        peer = self._peer
        peer.post.send_all(self._frames)
        if self._claim is not None:
            peer.claim(self._claim)
        for event in self._events:
            peer.show(event)

    def invited(self, leader: int, invited: m.Invited) -> None:
        if invited.attempt == self._attempt and self._guest is not None:
            life = self._peer.life
            life.adopt(invited.saving, invited.generation)
            life.acquaintances = invited.addresses if invited.saving.saves else []
            self._peer.observer.adopt(invited.terms)
            self._hang_up()
            self._leader, self._was_answered = leader, True
            self._send_ask()

    def receive(self, sender: int, message: m.Message) -> None:
        peer = self._peer
        match message:
            case m.Named(number, generation):
                self._named_in = generation
                peer.take_id(number)
                self._send_application()
            case m.Redirect(addresses, peers):
                self._hang_up()
                self._ids = dict(zip(addresses[::-1], peers[::-1], strict=True))
                self._leader, self._suggested, self._was_answered = None, addresses, True
            case m.Refused(cause):
                peer.fail(JoinError(cause))
            case m.Over():
                self._end_late()
            case m.History(outcomes):
                self._ask, self.has_history = None, True
                for outcome in outcomes:
                    peer.calls.result_log.append(outcome)
                if outcomes:
                    self._frames.close()
                    self._claim, self._events = None, []
            case m.NotYet():
                self._ask, self._put_off_at = None, peer.calls.result_log.length
            case m.Welcome():
                self._ask = None
                peer.welcome(sender, message)
        if peer.leaving and not peer.is_member and not self.may_be_welcomed:
            peer.end(peer.farewell)
        peer.waiting.notify()

    def lost(self, sender: int, reason: str) -> None:
        if sender == self._leader and self._peer.life.terms.saves:
            self._peer.life.start_over()
        elif sender == self._leader:
            self._end_late()  # a lead that merely leaves sends its applicants on first
        elif sender == self._guest:
            self._guest, self._trouble = None, reason
            self._peer.waiting.notify()

    async def _contacts(self) -> list[Address]:
        peer = self._peer
        contacts = await peer.machine.contacts(peer.launch)
        return contacts and list(dict.fromkeys([*contacts, *peer.life.acquaintances]))

    async def _apply_at(self, contact: Address) -> None:
        peer = self._peer
        try:
            address = await peer.transport.address_toward(contact, self._ids.get(contact))
        except OSError as error:
            self._trouble = self._trouble or f"{show_address(contact)}: {error}"
            return
        with peer.lock:
            self._attempt += 1
            self._guest = -1 - self._attempt % _GUEST_NUMBERS
            peer.transport.introduce(self._guest, contact)
            self._address = address
            self._send_application()
        await peer.waiting.until(
            lambda: peer.is_member or (self._guest is None and self._leader is None),
            None,
            safe=False,
        )

    def _send_application(self) -> None:
        peer = self._peer
        if self._guest is not None:
            member = peer.describe(self._address)
            apply = m.Apply(member, peer.launch.program, self._attempt, self._named_in)
            peer.control.tell(self._guest, apply)

    def _send_ask(self) -> None:
        if self._ask is not None and self._leader is not None:
            self._peer.control.tell(self._leader, self._ask)

    def _hang_up(self) -> None:
        if self._guest is not None:
            self._peer.transport.disconnect(self._guest)
            self._guest = None

    def _give_up(self) -> None:
        if self._was_answered or not self._trouble:
            self._end_late()
        else:
            self._peer.fail(JoinError(f"this peer cannot join the job: {self._trouble}"))

    def _end_late(self) -> None:
        self._peer.end(Ending("late", cause="the job ended before this peer had caught up"))
