"""A client's links to the peers of one job, and what it has heard from each of them."""

from collections.abc import Callable
from typing import Any

import trio

from phoenix._address import Address
from phoenix._cluster import messages as c
from phoenix._protocol.roster import Member
from phoenix._transport.frame import CONTROL, DirectFrame
from phoenix._transport.interface import LinkClosed, LinkLost
from phoenix._transport.tcp.transport import TcpTransport

_CLOSING_S = 0.5


def _link_of(peer: int) -> int:
    """Turn a peer's id into the negative number of a client's link to it, or the reverse."""
    return -1 - peer


class JobLinks:
    """Links to every member of the job, as members come and go."""

    def __init__(
        self,
        contact: dict[str, Any],
        greeting: Callable[[], list[object]],
        on_message: Callable[[int, Any], None],
        on_loss: Callable[[int, c.PeerState | None, str], None],
    ) -> None:
        """`contact` is a launcher's report. Each peer is first sent the messages of `greeting`."""
        self.linked: set[int] = set()
        self.states: dict[int, c.PeerState] = {}  # of the linked peers that have answered
        self.leaving: set[int] = set()
        self.unanswered: set[int] = set()  # in a roll call
        self.members: dict[int, Member] = {}  # as in the newest state of any peer
        self.generation = 0
        self._serial, self._dialled = -1, set[int]()
        self._greeting, self._on_message, self._on_loss = greeting, on_message, on_loss
        self._transport = TcpTransport(
            contact["token"], tls=contact["tls"], dead_after_s=contact["dead_after_s"]
        )
        self.fd = self._transport.context.poller.fd  # readable when `poll` has work
        for peer, (host, port) in enumerate(contact["addresses"]):
            self._dial(peer, (host, port))

    def staying(self) -> list[int]:
        """The members that have answered and are not leaving, oldest first."""
        return [peer for peer in self.members if peer in self.states and peer not in self.leaving]

    def in_epoch(self, epoch: c.Epoch) -> list[int]:
        """Those of them that take work for `epoch`."""
        states = self.states
        return [p for p in self.staying() if (states[p].generation, states[p].runs) == epoch]

    def agreed_epoch(self) -> c.Epoch | None:
        """The newest epoch, if every peer that has answered now takes work for it."""
        runs = {
            each.runs if each.generation == self.generation else None
            for each in self.states.values()
        }
        agreed = runs.pop() if len(runs) == 1 else None
        return None if agreed is None else (self.generation, agreed)

    def send(self, peer: int, message: object) -> None:
        self._transport.send(_link_of(peer), CONTROL, c.to_frame(message))

    def send_to_all(self, message: object) -> None:
        for peer in self.linked:
            self.send(peer, message)

    def call_roll(self) -> None:
        """Have every peer send its state again, to show that it lives."""
        self.unanswered = set(self.linked)
        self.send_to_all(c.Attach(wants_output=False))

    def poll(self) -> None:
        self._transport.poll(False)
        events = self._transport.events
        while events:
            link, event = events.popleft()
            if isinstance(event, Exception):
                raise event
            if (peer := _link_of(link)) not in self.linked:
                continue
            if isinstance(event, DirectFrame):
                self._on_frame(peer, c.from_frame(event))
            elif isinstance(event, LinkLost):
                self._lose(peer, event.reason)
            elif isinstance(event, LinkClosed):
                self._lose(peer, "it closed its connection")

    def close(self) -> None:
        trio.run(self._transport.close, _CLOSING_S if self.linked else 0)

    def _dial(self, peer: int, address: Address) -> None:
        self.linked.add(peer)
        self._dialled.add(peer)
        self._transport.introduce(_link_of(peer), address)
        for message in self._greeting():
            self.send(peer, message)

    def _on_frame(self, peer: int, message: Any) -> None:
        if isinstance(message, c.PeerState):
            self.states[peer] = message
            self.unanswered.discard(peer)
            if (message.generation, message.serial) >= (self.generation, self._serial):
                self._adopt_roster(message)
        elif isinstance(message, c.PeerLeaves):
            self.leaving.add(peer)
        self._on_message(peer, message)

    def _adopt_roster(self, state: c.PeerState) -> None:
        is_recovery = state.generation > self.generation
        members = {member.id: member for member in state.members}
        if (state.generation, state.serial) == (self.generation, self._serial):
            members = self.members | members  # the serial does not count the end of a join
        self.generation, self._serial, self.members = state.generation, state.serial, members
        for peer in members.keys() - self._dialled:
            self._dial(peer, members[peer].address)
        # A leaver closes its own link, after its last results. A peer that is lost may not.
        for peer in self.linked - members.keys() if is_recovery else ():
            self._transport.drop(_link_of(peer))
            self._lose(peer, "the job has gone on without it")

    def _lose(self, peer: int, reason: str) -> None:
        self.linked.remove(peer)
        self.unanswered.discard(peer)
        self._on_loss(peer, self.states.pop(peer, None), reason)
