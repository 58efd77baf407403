"""The channel that a collective runs over, and the log that keeps ranks' collectives in step.

Each rank numbers its collectives on a communicator in the order called. It also *signs* every
message with a description of the call: the collective, root, operation, shape, dtype and algorithm.
So a disagreement between ranks shows up without an extra round of messages, in one of three ways:

- A message meets a different signature, or a collective that is over. Every message is checked,
  whether or not it is awaited, so ranks that follow different schedules are caught too.
- No rank sends, because each takes another for the root. The deadlock report shows the signatures.
- No rank receives, because each takes itself for the root. The stray message is caught when it
  arrives, or else `audit` catches it before the ranks' results are returned.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias
from zlib import crc32

import numpy as np

from phoenix import _limits
from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.request import Wakeup
from phoenix._comm.spill_store import SpillStore
from phoenix._tags import stored_as
from phoenix.errors import MismatchError

# How many collectives a rank called, a digest of all their signatures, and the latest by number.
LogSummary: TypeAlias = tuple[int, int, dict[int, str]]

# The sequence number of a message that is outside the numbered ones between two ranks.
_ASIDE = -1

# From this size on, a copy costs more than the extra message that names a posted buffer.
POSTED_BYTES = _limits.MIB


class Envelope(NamedTuple):
    """One message of a collective. It is sent and saved as a plain tuple of these fields."""

    collective: int  # the collective's number on its communicator
    source: int
    sequence: int  # counts the source's messages to this receiver within the collective
    signature: str
    plan: Any  # see `Channel.plan`
    value: Any


# Makes an `Envelope` from a tuple, without the Python call that the class's constructor costs.
new_envelope: Callable[[tuple[Any, ...]], Envelope] = partial(tuple.__new__, Envelope)


@stored_as("phoenix.collectives.channel:SentAside")
@dataclass(frozen=True)
class SentAside:
    """A placeholder for an item that its rank has sent separately, with `Channel.send_aside`."""


class Carrier(Protocol):
    """What a driver provides for a collective: a way to send, and a way to wait.

    It must deliver each envelope once, in any order, to the receiving rank's `CollectiveLog`.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def network(self) -> NetworkModel:
        """The network model by which "auto" chooses an algorithm.

        It must be equal on every rank, wherever the ranks move.
        """

    def transmit(self, dest: int, envelope: Envelope, give: bool) -> Awaitable[None]:
        """Send to another rank, without waiting for it to receive.

        Afterwards the sender may change the value. With `give` the sender promises never to touch
        the value again, so no copy is needed.
        """

    def transmit_to_all(self, envelope: Envelope) -> Awaitable[None]:
        """Send every other rank its own copy of `envelope`, which goes only once to each peer."""

    @property
    def new_wakeup(self) -> Callable[[], Wakeup]: ...

    def wait(self, wakeup: Any, why: Callable[[], str], /) -> Awaitable[None]:
        """Wait until `wakeup` is set, and clear it. `why` is for the deadlock report."""


class BufferPoster(Protocol):
    """What a driver provides if it can receive an array straight into the program's memory."""

    def expect(self, source: int, place: memoryview | None) -> None:
        """Offer `place` for the next array that `source` aims here. None declines that array."""

    def aim(self, dest: int) -> Awaitable[None]:
        """Direct the next message's array at the place that `dest` offers, if it does so soon."""


class InPlaceReceiver(Protocol):
    """What a driver provides if it can receive in place without the sender's help."""

    def post_receive(self, like: Envelope, is_to_all: bool) -> Any:
        """Post the arrays in `like` for a message that is otherwise equal to it.

        Returns a handle for `withdraw_receive`, or None if nothing was posted.
        """

    def withdraw_receive(self, posted: Any, is_delivered: bool) -> None:
        """Stop all writing to the arrays. A message that is not delivered stops using them."""


class CollectiveLog:
    """Numbers one rank's collectives on one communicator, and passes each its messages.

    It keeps messages for collectives that the rank has not called yet, even if the rank has not yet
    made the communicator.
    """

    # The C extension reads these, and finds slots sooner than other attributes.
    __slots__ = ("__dict__", "count", "digest", "early", "recent")

    # A driver may set this to word `stray_error` for ranks that called the same collective. It
    # takes this rank, the message's source and the signature.
    explain_stray: Callable[[int, int, str], str] | None = None

    def __init__(self, spill_store: SpillStore | None = None) -> None:
        self.rank = -1  # until the rank has made the communicator
        self.count = 0  # of the collectives called so far
        self.digest = 0  # of all their signatures
        self.recent: dict[int, str] = {}  # the latest signatures, by number
        self.early: dict[int, list[Envelope]] = {}  # for collectives that are not yet signed
        self.open: dict[int, Channel] = {}
        self._spill_store = spill_store
        self._stored: set[int] = set()  # the collectives with early values in the spill store

    def bind(self, rank: int) -> None:
        self.rank = rank

    @property
    def is_in_use(self) -> bool:
        return self.rank >= 0 or bool(self.early)

    def deliver(self, envelope: Envelope) -> None:
        """Pass a message to its collective, or keep it until this rank calls that collective.

        Raises MismatchError if the sender called something else, or the collective is over here.
        """
        number = envelope.collective
        channel = self.open.get(number)
        if channel is not None and channel.signature:
            channel.accept(envelope)
        elif channel is not None or number >= self.count:
            # The next collective's messages are needed soon, so they are not worth measuring.
            if number > self.count and self._spill_store is not None:
                envelope = new_envelope((*envelope[:-1], self._spill_store.keep(envelope.value)))
                self._stored.add(number)
            self.early.setdefault(number, []).append(envelope)
        else:
            raise self.stray_error(number, envelope.source, envelope.signature)

    def stray_error(self, number: int, source: int, theirs: str) -> MismatchError:
        """Return the error for a message from `source` that collective `number` did not receive.

        `theirs` is the message's signature, which describes what the sender called.
        """
        mine = self.recent.get(number, "something else")
        if mine != theirs:
            return _mismatch(number, {self.rank: mine, source: theirs})
        if self.explain_stray is not None:
            return MismatchError(self.explain_stray(self.rank, source, mine))
        return MismatchError(
            f"rank {self.rank} left {mine} early, by an error or a cancellation, and rank {source} "
            "is still sending in it; a collective must run to its end on every rank"
        )

    def take_early(self, number: int) -> list[Envelope]:
        """Remove and return the messages that came before this rank began collective `number`."""
        envelopes = self.early.pop(number, [])
        if number not in self._stored or self._spill_store is None:
            return envelopes
        self._stored.remove(number)
        take = self._spill_store.take
        return [new_envelope((*each[:-1], take(each.value))) for each in envelopes]

    def abandon(self, number: int) -> None:
        """Forget the failed collective `number`, and drop the messages that were kept for it."""
        self.open.pop(number, None)
        self.take_early(number)

    def summary(self) -> LogSummary:
        """Summarise the collectives that this rank has called, for `audit` to compare."""
        return self.count, self.digest, self.recent

    # Moving and saving. docs/design/checkpoint-format.md gives the saved form.

    def evict_early(self) -> Iterator[Envelope]:
        """Remove and yield the messages of collectives that this rank has not yet begun.

        A rank that moves re-sends them to itself. One collective's are read into memory at a time.
        """
        for number in list(self.early):
            yield from self.take_early(number)

    def export(self) -> tuple[Any, ...]:
        """Return the log as a sendable value, with any messages on disk, and leave it unchanged."""
        store = self._spill_store
        early = {
            number: [(*e[:-1], e.value if store is None else store.peek(e.value)) for e in kept]
            for number, kept in self.early.items()
        }
        return self.rank, self.count, self.digest, self.recent, early

    @classmethod
    def restore(
        cls, saved: tuple[Any, ...], spill_store: SpillStore | None = None
    ) -> CollectiveLog:
        log = cls(spill_store)
        log.rank, log.count, log.digest, log.recent, early = saved
        log.early = {number: list(map(new_envelope, kept)) for number, kept in early.items()}
        return log


def audit(summaries: Mapping[int, LogSummary]) -> None:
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
    """One rank's end of one collective, through which an algorithm sends and receives.

    Making a channel takes the next number from the log. So make it when the collective is called,
    even if the collective runs later. Use it in a `with` block, which closes it.
    """

    __slots__ = (
        "_arrived",
        "_log",
        "_posted",
        "_received",
        "_sent",
        "_wakeup",
        "awaited",
        "carrier",
        "network",
        "number",
        "plan",
        "poster",
        "rank",
        "receiver",
        "signature",
        "size",
    )  # fmt: skip

    def __init__(
        self,
        carrier: Carrier,
        log: CollectiveLog,
        poster: BufferPoster | None = None,
        receiver: InPlaceReceiver | None = None,
    ) -> None:
        self.rank = carrier.rank
        self.size = carrier.size
        self.network = carrier.network
        self.number = log.count
        self.signature = ""
        # What only the root knows, such as the length of its value. Every message carries it.
        self.plan: Any = None
        self.carrier = carrier
        self.poster = poster
        self.receiver = receiver
        self._posted: dict[tuple[int, int], Any] = {}  # by source and sequence number
        self._log = log
        self._arrived: dict[tuple[int, int], Envelope] = {}
        self._sent: dict[int, int] = {}
        self._received: dict[int, int] = {}
        self.awaited: tuple[int, int] | None = None  # a source and a sequence number; None for any
        self._wakeup: Wakeup | None = None
        log.count += 1
        log.open[self.number] = self
        log.recent.pop(self.number - _limits.REMEMBERED_COLLECTIVES, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._posted:
            self._withdraw(next(iter(self._posted)))
        log = self._log
        del log.open[self.number]
        if self._arrived and kind is None:
            stray = next(iter(self._arrived.values()))
            raise log.stray_error(self.number, stray.source, stray.signature)

    def sign(self, signature: str) -> None:
        """Set the description of this rank's call, which every message's must then equal.

        This must come before any send or receive.
        """
        self.signature = signature
        log = self._log
        # The digest is a sum, because collectives that run at once may sign in any order.
        log.digest += crc32(signature.encode(), self.number)
        log.recent[self.number] = signature
        if log.early:
            for envelope in log.take_early(self.number):
                self.accept(envelope)

    def accept(self, envelope: Envelope) -> None:
        _, source, sequence, signature, _, _ = envelope
        if signature != self.signature:
            raise _mismatch(self.number, {self.rank: self.signature, source: signature})
        key = source, sequence
        self._arrived[key] = envelope
        if self._wakeup is not None and self.awaited in (key, None):
            self._wakeup.set()

    def send(self, dest: int, value: Any, give: bool = False) -> Awaitable[None]:
        """Send `value`. With `give` it is not copied, so nothing may refer to it afterwards."""
        sequence = self._sent.get(dest, 0)
        self._sent[dest] = sequence + 1
        fields = self.number, self.rank, sequence, self.signature, self.plan, value
        return self.carrier.transmit(dest, new_envelope(fields), give)

    def send_aside(self, dest: int, value: Any) -> Awaitable[None]:
        """Send `value` apart from the ordered messages to `dest`, at most once to each rank.

        The receiver takes it with `recv(source, aside=True)`, before or after the others.
        """
        envelope = new_envelope((self.number, self.rank, _ASIDE, self.signature, self.plan, value))
        return self.carrier.transmit(dest, envelope, False)

    def send_to_all(self, value: Any) -> Awaitable[None]:
        """As `send_aside` to every other rank, with one copy over the wire for each peer."""
        envelope = new_envelope((self.number, self.rank, _ASIDE, self.signature, self.plan, value))
        return self.carrier.transmit_to_all(envelope)

    async def recv(self, source: int, aside: bool = False) -> Any:
        """Wait for the next value from `source`, and return it. The caller is free to change it.

        With `aside`, wait instead for the value that `source` sent by `send_aside` or
        `send_to_all`.
        """
        if aside:
            key = source, _ASIDE
        else:
            key = source, self._received.get(source, 0)
            self._received[source] = key[1] + 1
        while key not in self._arrived:
            await self._wait(key)
        if self._posted and key in self._posted:
            self._withdraw(key)
        return self._arrived.pop(key).value

    # Receiving in place without the sender's help, which needs an `InPlaceReceiver`. `like` is the
    # awaited value, made of the contiguous arrays in which it should land. They may be written at
    # any time until `recv` returns that value, or the channel closes. The value then consists of
    # views of them if it did land there, so it must not be sent on with `give`. A value that comes
    # too early, or differs from `like` in structure, dtype or shape, arrives in memory of its own.

    def post(self, source: int, like: Any, skip: int = 0) -> None:
        """Post `like` for the value that `recv(source)` will return after `skip` others."""
        self._post(source, self._received.get(source, 0) + skip, like, False)

    def post_aside(self, source: int, like: Any, is_to_all: bool = False) -> None:
        """Post `like` for what `source` sends by `send_aside`, or else by `send_to_all`."""
        self._post(source, _ASIDE, like, is_to_all)

    def _post(self, source: int, sequence: int, like: Any, is_to_all: bool) -> None:
        key = source, sequence
        if self.receiver is not None and key not in self._arrived and key not in self._posted:
            envelope = Envelope(self.number, source, sequence, self.signature, self.plan, like)
            if (posted := self.receiver.post_receive(envelope, is_to_all)) is not None:
                self._posted[key] = posted

    def _withdraw(self, key: tuple[int, int]) -> None:
        assert self.receiver is not None
        self.receiver.withdraw_receive(self._posted.pop(key), key in self._arrived)

    def can_post(self, place: Any) -> bool:
        """Whether `place` is a large array, whose own memory can take the bytes of a message."""
        return (
            self.receiver is not None
            and type(place) is np.ndarray
            and place.nbytes >= POSTED_BYTES
            and place.dtype.kind in "biufcmMSU"
            and place.flags.c_contiguous
            and place.flags.aligned
        )

    # Receiving in place by keys. The receiver must expect each large array that is aimed at it, in
    # order, or the sender waits a while in vain. Without a `BufferPoster`, these are plain sends
    # and receives, except that `recv_in_place` uses `post` if it can.

    def may_be_posted(self, value: Any) -> bool:
        """Whether `value` could land in place, if it went straight to the rank that needs it."""
        is_large = type(value) is np.ndarray and value.nbytes >= POSTED_BYTES
        return is_large and self.poster is not None

    def send_in_place(
        self, dest: int, value: Any, give: bool = False, aside: bool = False
    ) -> Awaitable[None]:
        """Send `value`. If it is a large array, it may land in the place that `dest` expects it."""
        if self.poster is not None and self.may_be_posted(value):
            return _aim_and_send(self.poster, self.send_aside if aside else self.send, dest, value)
        return self.send_aside(dest, value) if aside else self.send(dest, value, give)

    def expect(self, source: int, place: memoryview | None) -> None:
        """Let the next large array that `source` aims here be written to `place`, from now on.

        The value that `recv` returns is then a view of `place`, if the array did land there.
        """
        if self.poster is not None:
            self.poster.expect(source, place)

    async def recv_in_place(self, source: int, like: Any, place: Any) -> Any:
        """Receive a vector that is as large as `like`, and that `source` sends with
        `send_in_place`.

        `place` is None, or a free and contiguous array of that size. If the vector lands there, the
        result is `place` itself.
        """
        if self.can_post(place):
            self.post(source, place)
        elif self.may_be_posted(like):
            self.expect(source, None if place is None else place.view(np.uint8).data)
        else:
            return await self.recv(source)
        value = await self.recv(source)
        return place if place is not None and np.may_share_memory(value, place) else value

    async def fetch_asides(self, items: list[Any]) -> list[Any]:
        """Given an item from each rank, replace each `SentAside` by the value that was sent."""
        return [
            await self.recv(source, aside=True) if type(item) is SentAside else item
            for source, item in enumerate(items)
        ]

    async def learn_plan(self) -> Any:
        """Wait for any message, and adopt and return its `plan`: what only the root knew at first.

        The message stays queued for `recv`.
        """
        while not self._arrived:
            await self._wait(None)
        self.plan = next(iter(self._arrived.values())).plan
        return self.plan

    @property
    def awaited_rank(self) -> int | None:
        """The rank that this collective last waited for, or None if any rank would do."""
        return None if self.awaited is None else self.awaited[0]

    def _wait(self, key: tuple[int, int] | None) -> Awaitable[None]:
        self.awaited = key
        if self._wakeup is None:
            self._wakeup = self.carrier.new_wakeup()
        return self.carrier.wait(self._wakeup, self._why)

    def _why(self) -> str:
        whom = "the root" if self.awaited is None else f"rank {self.awaited[0]}"
        return f"rank {self.rank} waits for {whom} in collective {self.number}, {self.signature}"


async def _aim_and_send(
    poster: BufferPoster, send: Callable[[int, Any], Awaitable[None]], dest: int, value: Any
) -> None:
    await poster.aim(dest)
    await send(dest, value)


def _mismatch(number: int, calls: dict[int, str]) -> MismatchError:
    sides = ", but ".join(f"rank {rank} called {call}" for rank, call in sorted(calls.items()))
    return MismatchError(
        f"ranks disagree on collective {number}: {sides}; "
        "every rank must call the same collectives, in the same order"
    )


def _history(rank: int, count: int, recent: dict[int, str]) -> str:
    last = f", ending with {recent[max(recent)]}" if recent else ""
    return f"rank {rank} called {count}{last}"
