"""What a collective runs over: numbered, signed messages between the ranks of one communicator.

Ranks number their collectives in the order called, and sign every message with what they called:
the collective, root, operation, shape, dtype and algorithm. A disagreement so shows without an
extra round, in one of three ways:

- A message meets a different signature, or a collective that is over. Every message is checked,
  whether or not it is awaited, so ranks that follow different schedules are caught too.
- Nobody sends (each takes another for the root). The deadlock report shows their signatures.
- Nobody receives (each takes itself for the root). The stray message is caught when it arrives,
  or else `audit` catches it before the ranks' results are returned.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from zlib import crc32

from phoenix import _limits
from phoenix._tags import stored_as
from phoenix.errors import MismatchError

if TYPE_CHECKING:
    from phoenix._comm.collectives.model import Network

# (collective's number, source, index among the source's messages, signature, plan, value)
Envelope: TypeAlias = tuple[int, int, int, str, Any, Any]
# (collectives called, digest of all their signatures, the latest signatures by number)
Summary: TypeAlias = tuple[int, int, dict[int, str]]

# The index of a message that stands outside the numbered ones between two ranks.
_ASIDE = -1


@stored_as("phoenix.collectives.channel:SentAside")
@dataclass(frozen=True)
class SentAside:
    """Stands for an item that its rank has sent with `send_aside`."""


class Signal(Protocol):
    def set(self) -> None: ...


class SpillStore(Protocol):
    """Bounds the memory of waiting values."""

    def keep(self, value: Any) -> Any:
        """A ticket for `value`."""

    def take(self, ticket: Any) -> Any:
        """The ticket's value. What is not a ticket stands for itself."""

    def peek(self, ticket: Any) -> Any:
        """What `take` would give."""


class Link(Protocol):
    """One rank's way to the others. It must deliver each envelope once, in any order, to the
    receiving rank's `Ledger`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def network(self) -> Network:
        """What `auto` plans for. It must be equal on every rank, wherever they move."""

    def transmit(self, dest: int, envelope: Envelope, give: bool) -> Awaitable[None]:
        """Send to another rank, without waiting for it to receive. Afterwards the sender may
        change the value; but with `give` it never touches the value again, so no copy is needed."""

    def transmit_to_all(self, envelope: Envelope) -> Awaitable[None]:
        """Give every other rank a copy of its own, by the runtime's range broadcast."""

    def new_signal(self) -> Signal: ...

    def wait(self, signal: Any, why: Callable[[], str]) -> Awaitable[None]:
        """Wait until `signal` is set, and clear it. `why` is for the deadlock report."""


class Ledger:
    """One rank's collectives on one communicator. It can take messages before the rank has made
    that communicator."""

    def __init__(self, spill_store: SpillStore | None = None) -> None:
        self.spill_store = spill_store
        self.rank = -1
        self.count = 0
        self.digest = 0
        self.recent: dict[int, str] = {}
        self.early: dict[int, list[Envelope]] = {}
        self.open: dict[int, Channel] = {}
        self._ticketed: set[int] = set()  # collectives with early values in the depot

    def deliver(self, envelope: Envelope) -> None:
        """Take a message. Raises MismatchError if it shows a disagreement."""
        number = envelope[0]
        channel = self.open.get(number)
        if channel is not None and channel.signature:
            channel.accept(envelope)
        elif channel is not None or number >= self.count:
            # The next collective's messages are needed soon, and are not worth weighing.
            if number > self.count and self.spill_store is not None:
                envelope = (*envelope[:5], self.spill_store.keep(envelope[5]))
                self._ticketed.add(number)
            self.early.setdefault(number, []).append(envelope)
        else:
            raise self.stray(envelope)

    def stray(self, envelope: Envelope) -> MismatchError:
        number, source, _, theirs, _, _ = envelope
        mine = self.recent.get(number, "something else")
        if mine != theirs:
            return _mismatch(number, {self.rank: mine, source: theirs})
        return MismatchError(
            f"rank {self.rank} left {mine} early, by an error or a cancellation, and rank {source} "
            "is still sending in it; a collective must run to its end on every rank"
        )

    def take_early(self, number: int) -> list[Envelope]:
        envelopes = self.early.pop(number, [])
        if number not in self._ticketed or self.spill_store is None:
            return envelopes
        self._ticketed.remove(number)
        return [(*envelope[:5], self.spill_store.take(envelope[5])) for envelope in envelopes]

    def turn_back(self) -> Iterator[Envelope]:
        """Give up the early messages, a collective at a time, to be delivered again."""
        for number in list(self.early):
            yield from self.take_early(number)

    def export(self) -> tuple[Any, ...]:
        """A sendable form, for a rank that moves. It has no collective open, and no tickets."""
        return self.rank, self.count, self.digest, self.recent, self.early

    def snapshot(self) -> tuple[Any, ...]:
        """As `export`, but with the values of tickets, and giving up nothing."""
        early = dict(self.early)
        if (spill_store := self.spill_store) is not None:
            for number in self._ticketed:
                early[number] = [(*each[:5], spill_store.peek(each[5])) for each in early[number]]
        return self.rank, self.count, self.digest, self.recent, early

    @classmethod
    def restore(cls, exported: tuple[Any, ...], spill_store: SpillStore | None = None) -> Ledger:
        ledger = cls(spill_store)
        ledger.rank, ledger.count, ledger.digest, ledger.recent, ledger.early = exported
        return ledger

    def summary(self) -> Summary:
        """What a rank that has finished hands to `audit`."""
        return self.count, self.digest, self.recent


def audit(summaries: Mapping[int, Summary]) -> None:
    """Raise MismatchError unless these ranks of one communicator called the same collectives."""
    first = min(summaries)
    count, digest, recent = summaries[first]
    for rank, (other_count, other_digest, other_recent) in sorted(summaries.items()):
        if (other_count, other_digest) == (count, digest):
            continue
        for number in sorted(recent.keys() & other_recent.keys()):
            if recent[number] != other_recent[number]:
                raise _mismatch(number, {first: recent[number], rank: other_recent[number]})
        raise MismatchError(
            f"ranks disagree on their collectives: {_history(first, count, recent)}, but "
            f"{_history(rank, other_count, other_recent)}; every rank must call the same ones"
        )


class Channel:
    """One rank's end of one collective. Making it takes the collective's number, so make it when
    the collective is called, even if that runs later."""

    __slots__ = (
        "_arrived", "_awaited", "_ledger", "_link", "_received", "_sent", "_signal",
        "network", "number", "plan", "rank", "signature", "size",
    )  # fmt: skip

    def __init__(self, link: Link, ledger: Ledger) -> None:
        self.rank = ledger.rank = link.rank
        self.size = link.size
        self.network = link.network
        self.number = ledger.count
        self.signature = ""
        # What only the root knows, such as the length of its value. Every message carries it.
        self.plan: Any = None
        self._link = link
        self._ledger = ledger
        self._arrived: dict[tuple[int, int], Envelope] = {}
        self._sent: dict[int, int] = {}
        self._received: dict[int, int] = {}
        self._awaited: tuple[int, int] | None = None  # None: any message
        self._signal: Signal | None = None
        ledger.count += 1
        ledger.open[self.number] = self
        ledger.recent.pop(self.number - _limits.REMEMBERED_COLLECTIVES, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ledger = self._ledger
        del ledger.open[self.number]
        if self._arrived and kind is None:
            raise ledger.stray(next(iter(self._arrived.values())))

    def sign(self, signature: str) -> None:
        """Say what this rank called. It comes before any message."""
        self.signature = signature
        ledger = self._ledger
        # A sum, because collectives that run at once may sign in any order.
        ledger.digest += crc32(signature.encode(), self.number)
        ledger.recent[self.number] = signature
        if ledger.early:
            for envelope in ledger.take_early(self.number):
                self.accept(envelope)

    def accept(self, envelope: Envelope) -> None:
        _, source, index, signature, _, _ = envelope
        if signature != self.signature:
            raise _mismatch(self.number, {self.rank: self.signature, source: signature})
        key = source, index
        self._arrived[key] = envelope
        if self._signal is not None and self._awaited in (key, None):
            self._signal.set()

    def send(self, dest: int, value: Any, give: bool = False) -> Awaitable[None]:
        """With `give`, nothing may refer to `value` or its parts afterwards."""
        index = self._sent.get(dest, 0)
        self._sent[dest] = index + 1
        envelope = self.number, self.rank, index, self.signature, self.plan, value
        return self._link.transmit(dest, envelope, give)

    def send_aside(self, dest: int, value: Any) -> Awaitable[None]:
        """Send out of turn, at most once to each rank. It is taken with `aside=True`."""
        envelope = self.number, self.rank, _ASIDE, self.signature, self.plan, value
        return self._link.transmit(dest, envelope, False)

    def send_to_all(self, value: Any) -> Awaitable[None]:
        """As `send_aside` to every other rank, with one copy over the wire for each peer."""
        envelope = self.number, self.rank, _ASIDE, self.signature, self.plan, value
        return self._link.transmit_to_all(envelope)

    async def recv(self, source: int, aside: bool = False) -> Any:
        """The next value from `source`, which the caller is free to change."""
        if aside:
            key = source, _ASIDE
        else:
            key = source, self._received.get(source, 0)
            self._received[source] = key[1] + 1
        while key not in self._arrived:
            await self._wait(key)
        return self._arrived.pop(key)[5]

    async def fetch_asides(self, items: list[Any]) -> list[Any]:
        """An item from each rank, with each `SentAside` replaced by what it stands for."""
        return [
            await self.recv(source, aside=True) if type(item) is SentAside else item
            for source, item in enumerate(items)
        ]

    async def learn_plan(self) -> Any:
        """Wait for any message, without taking it, and adopt its plan."""
        while not self._arrived:
            await self._wait(None)
        self.plan = next(iter(self._arrived.values()))[4]
        return self.plan

    @property
    def awaited_rank(self) -> int | None:
        """Whom it last waited for, if that was one rank."""
        return None if self._awaited is None else self._awaited[0]

    def _wait(self, key: tuple[int, int] | None) -> Awaitable[None]:
        self._awaited = key
        if self._signal is None:
            self._signal = self._link.new_signal()
        return self._link.wait(self._signal, self._why)

    def _why(self) -> str:
        whom = "the root" if self._awaited is None else f"rank {self._awaited[0]}"
        return f"rank {self.rank} waits for {whom} in collective {self.number}, {self.signature}"


def _mismatch(number: int, calls: dict[int, str]) -> MismatchError:
    sides = ", but ".join(f"rank {rank} called {call}" for rank, call in sorted(calls.items()))
    return MismatchError(
        f"ranks disagree on collective {number}: {sides}; "
        "every rank must call the same collectives, in the same order"
    )


def _history(rank: int, count: int, recent: dict[int, str]) -> str:
    last = f", ending with {recent[max(recent)]}" if recent else ""
    return f"rank {rank} called {count}{last}"
