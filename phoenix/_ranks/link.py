"""One rank's end of one communicator."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from phoenix import _codec as codec
from phoenix._comm.collectives.channel import Envelope, Signal
from phoenix._comm.matching import ANY, Letter, Pattern, Watcher
from phoenix._ranks.port import Port, TaskPort
from phoenix._ranks.request import Requests
from phoenix._ranks.switchboard import Endpoint, Message, Switchboard, copied
from phoenix._runtime.work import Call
from phoenix._space.vpset import VpSet
from phoenix.errors import NotSendableError

WORLD = ""

_SENDS_BETWEEN_TURNS = 64
_UNMATCHED_IN_REPORT = 3


class Seat:
    """What all the communicators of one rank share while it is on this peer."""

    def __init__(self, call: Call, switchboard: Switchboard, endpoint: Endpoint) -> None:
        self.call = call
        self.switchboard = switchboard
        self.endpoint = endpoint
        self.port = TaskPort(call, endpoint.missed)
        self.requests = Requests(call, switchboard, self.port, endpoint.missed)

    def world(self) -> Link:
        return Link(self, WORLD, range(self.switchboard.size))


class Link:
    """Carries point-to-point messages, and is the `channel.Link` under the collectives.

    It only points to the endpoint's state, so it can be made anew from `name` and `members` (the
    world ranks, in this communicator's order). Its callers have checked their ranks and tags.
    """

    def __init__(self, seat: Seat, name: str, members: Sequence[int]) -> None:
        switchboard, endpoint = seat.switchboard, seat.endpoint
        self.seat = seat
        self.name = name
        self.members = members
        self.size = len(members)
        self._endpoint = endpoint
        endpoint.members[name] = members
        self.ledger = endpoint.ledgers[name]
        self.rank = self.ledger.rank = members.index(endpoint.rank)
        self.port: Port = seat.port
        self._mailbox = endpoint.mailboxes[name]
        self._switchboard = switchboard
        self._homes, self.network = switchboard.homes, switchboard.network
        if name != WORLD:
            self._homes = [switchboard.homes[rank] for rank in members]
            self.network = switchboard.network_of(members)

    def through(self, port: Port) -> Link:
        """The same link, for an operation that waits in another way."""
        link = copy.copy(self)
        link.port = port
        return link

    async def send(self, value: Any, dest: int, tag: int) -> None:
        sent = self._mailbox.sent
        number = sent.get(dest, 0)
        sent[dest] = number + 1
        try:
            await self._carry(dest, (self.name, self.rank, number, tag, value), False)
        except Exception as error:
            # Nothing went, and a gap in the numbers would hold back every later message.
            sent[dest] = number
            if isinstance(error, NotSendableError):
                raise _refusal(value) from None
            raise
        if number % _SENDS_BETWEEN_TURNS == _SENDS_BETWEEN_TURNS - 1:
            await self.port.let_others_run()

    def find(self, source: Pattern, tag: Pattern) -> Letter | None:
        letter = self._mailbox.find(source, tag, False)
        if letter is None:
            self._endpoint.missed()
        return letter

    async def match(self, source: Pattern, tag: Pattern, take: bool) -> Letter:
        """Wait for a matching letter."""
        mailbox = self._mailbox
        letter = mailbox.find(source, tag, take)
        if letter is not None:
            return letter
        watcher = Watcher(source, tag, self.new_signal(), not self.port.cancellable, take)
        mailbox.watchers.append(watcher)
        try:
            while letter is None:
                await self.wait(watcher.signal, lambda: self._awaited(source, tag))
                letter = watcher.claimed or mailbox.find(source, tag, take)
        finally:
            if watcher.claimed is None or not take:
                mailbox.watchers.remove(watcher)
        return letter

    def transmit(self, dest: int, envelope: Envelope, give: bool) -> Awaitable[None]:
        return self._carry(dest, (self.name, *envelope), give)

    async def transmit_to_all(self, envelope: Envelope) -> None:
        message, journal = (self.name, *envelope), self._endpoint.journal
        if journal is not None and journal.is_repeat(-1, message):
            return
        others = VpSet.of(home for rank, home in enumerate(self._homes) if rank != self.rank)
        await self.port.send(others, message)

    def new_signal(self) -> Signal:
        return self.port.new_signal()

    def wait(self, signal: Any, why: Callable[[], str]) -> Awaitable[None]:
        if self.name == WORLD:
            return self.port.wait(signal, why)
        return self.port.wait(
            signal, lambda: f"{why()} (in the communicator of world ranks {list(self.members)})"
        )

    async def _carry(self, dest: int, message: Message, give: bool) -> None:
        journal = self._endpoint.journal
        if journal is not None and journal.is_repeat(self.members[dest], message):
            return
        home = self._homes[dest]
        if home in self._switchboard.endpoints:
            self._switchboard.deliver(home, message if give else copied(message))
        elif give:
            self.seat.call.post(home, message)
        else:
            await self.port.send(home, message)

    def _awaited(self, source: Pattern, tag: Pattern) -> str:
        whom = "any rank" if source is ANY else f"rank {source}"
        which = "any tag" if tag is ANY else f"tag {tag}"
        text = f"rank {self.rank} waits for a message from {whom}, {which}"
        letters = self._mailbox.unmatched()
        if not letters:
            return text
        shown = [f"rank {sender}, tag {other}" for _, sender, other, _ in letters]
        count = self._mailbox.count_unmatched()
        return f"{text} ({count} unmatched, from {'; '.join(shown[:_UNMATCHED_IN_REPORT])})"


def _refusal(value: Any) -> NotSendableError:
    """The error for `value` alone, whose path does not lead through our own header."""
    try:
        codec.encode(value)
    except NotSendableError as error:
        return error
    return NotSendableError(f"a {type(value).__name__} is too large or too deep to be sent")
