"""Takes messages to the ranks that live on this peer."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix._comm.collectives import model
from phoenix._comm.collectives.channel import Ledger
from phoenix._comm.matching import Mailbox
from phoenix._comm.spill_store import SpillStore
from phoenix._ranks import placement
from phoenix._ranks.journal import Journal
from phoenix._space.vpset import SPACE, VpSet

# A message is a tuple that starts with its communicator's name and ends with its value. Between
# them is (source, number, tag), or the rest of a collective's envelope.
Message: TypeAlias = tuple[Any, ...]
_POINT_TO_POINT_LENGTH = 5


def copied(message: Message) -> Message:
    """Only the value can change, so only it is copied."""
    return (*message[:-1], codec.copy(message[-1]))


class Endpoint:
    """What one rank has been sent, by communicator. A message may come before the rank has made
    the communicator."""

    def __init__(self, rank: int, spill_store: SpillStore) -> None:
        self.rank = rank
        self.mailboxes: defaultdict[str, Mailbox] = defaultdict(lambda: Mailbox(spill_store))
        self.ledgers: defaultdict[str, Ledger] = defaultdict(lambda: Ledger(spill_store))
        self.members: dict[str, Sequence[int]] = {}  # the world ranks of each communicator
        self.journal: Journal | None = None
        self.on_miss: Callable[[], None] | None = None

    def missed(self) -> None:
        """The rank has looked for a message, and gone on without it."""
        if self.journal is not None:
            self.journal.missed()
        if self.on_miss is not None:
            self.on_miss()

    def deliver(self, message: Any) -> None:
        if self.journal is not None:
            self.journal.received(message)
        if len(message) == _POINT_TO_POINT_LENGTH:
            name, source, number, tag, value = message
            self.mailboxes[name].deliver(source, number, tag, value)
        else:
            self.ledgers[message[0]].deliver(message[1:])

    def balance(self) -> int:
        """Point-to-point messages sent, less those received."""
        return sum(mailbox.balance() for mailbox in self.mailboxes.values())

    def discard(self) -> None:
        for mailbox in self.mailboxes.values():
            mailbox.discard()
        self.journal = self.on_miss = None

    def turn_back(self) -> Iterator[Message]:
        """Give up the messages that `export` cannot hold. They must be delivered again."""
        for name, mailbox in self.mailboxes.items():
            yield from ((name, *message) for message in mailbox.turn_back())
        for name, ledger in self.ledgers.items():
            yield from ((name, *envelope) for envelope in ledger.turn_back())

    def export(self) -> tuple[Any, ...]:
        mailboxes = {name: mailbox.export() for name, mailbox in self.mailboxes.items()}
        ledgers = {name: ledger.export() for name, ledger in self.ledgers.items()}
        return self.rank, mailboxes, ledgers

    def snapshot(self) -> tuple[Any, ...]:
        """As `export`, but with what is on disk too, and giving up nothing."""
        mailboxes = {name: mailbox.snapshot() for name, mailbox in self.mailboxes.items()}
        ledgers = {name: ledger.snapshot() for name, ledger in self.ledgers.items()}
        return self.rank, mailboxes, ledgers

    @classmethod
    def restore(cls, exported: tuple[Any, ...], spill_store: SpillStore) -> Endpoint:
        rank, mailboxes, ledgers = exported
        endpoint = cls(rank, spill_store)
        for name, kept in mailboxes.items():
            endpoint.mailboxes[name] = Mailbox.restore(kept, spill_store)
        for name, kept in ledgers.items():
            endpoint.ledgers[name] = Ledger.restore(kept, spill_store)
        return endpoint


class Switchboard:
    """The endpoints on this peer, and the requests that their messages have woken."""

    def __init__(self, size: int, peers: int, parameters: str) -> None:
        """`peers` and the cost model's `parameters` are the same on every peer."""
        self.size = size
        self.homes = [placement.home(rank, size) for rank in range(size)]
        self.endpoints: dict[int, Endpoint] = {}  # by vp
        self.spill_store = SpillStore()
        self.woken: deque[Callable[[], None]] = deque()
        self._peers = peers
        self._parameters = parameters
        self._resuming = False
        self.network = self.network_of(range(size))

    def network_of(self, members: Sequence[int]) -> model.Network:
        """What a communicator's collectives plan for: the peers as they were at the start."""
        peers = {self.homes[member] * self._peers // SPACE for member in members}
        return model.network(len(peers), self._parameters)

    def deliver(self, dest: int | VpSet, message: Message) -> None:
        """Take over `message`. It is dropped if its rank has finished."""
        if isinstance(dest, int):
            endpoint = self.endpoints.get(dest)
            if endpoint is not None:
                endpoint.deliver(message)
        else:
            homes = [self.homes[rank] for rank in placement.living_in(dest, self.size)]
            for home in homes:
                if home in self.endpoints:
                    self.endpoints[home].deliver(message if home == homes[-1] else copied(message))
        if self.woken:
            self.resume_requests()

    def resume_requests(self) -> None:
        """One request's sends wake the next, so they run from a queue, never inside each other."""
        if self._resuming:
            return
        self._resuming = True
        try:
            while self.woken:
                self.woken.popleft()()
        finally:
            self._resuming = False
