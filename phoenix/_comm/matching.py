"""Matches the point-to-point messages of one rank on one communicator with its receives.

This is MPI's usual pair of queues. A message that arrives goes to the earliest *posted receive*
that matches its source and tag. If there is none, the message joins the *unexpected queue*, which
every later receive searches first. Messages from one sender are matched in the order sent.

A rank that moves can overtake its own messages. So such ranks give each message a sequence number,
and `Matcher.deliver` holds a message back until all earlier ones from its sender have come. Ranks
that never move get their messages in order, and call `Matcher.arrive` directly.

Both queues are searched from the front, which is quickest while matches are found near it. After a
long search, that queue is kept in an index (`match_indexes.py`) until it is nearly empty.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from itertools import chain, islice
from typing import Any, Final, TypeAlias

from phoenix._comm.match_indexes import PostedIndex, Unexpected, UnexpectedIndex
from phoenix._comm.request import BaseRequest, Wakeup
from phoenix._comm.spill_store import HANDLES, SMALL_BYTES, SpilledChain, SpillStore, is_small
from phoenix._tags import stored_as


@stored_as("phoenix.ranks.mailbox:Wildcard")
class Wildcard(Enum):
    """The type of `ANY`, which matches every source or tag.

    MPI uses -1 for this. Here `recv(rank - 1)` on rank 0 fails instead of matching everything.
    """

    ANY = "ANY"

    def __repr__(self) -> str:
        return "phoenix.ANY"


ANY: Final = Wildcard.ANY

Pattern: TypeAlias = int | Wildcard

# A search is long if it passes this many entries of a queue, or looks at more senders than this.
_LONG_SEARCH = 64
_FEW_SENDERS = 16
# An index is given up when it has no more entries than this.
_FEW_LEFT = 4
_UNEXPECTED_IN_REPORT = 3

# Makes an `Unexpected` from a tuple, without the Python call that the class's constructor costs.
_new_unexpected: Callable[[tuple[int, int, int, Any]], Unexpected] = partial(
    tuple.__new__, Unexpected
)


class Receive(BaseRequest):
    """A posted receive. It takes the first message that matches `source` and `tag`.

    Once it has matched, `source`, `tag` and `value` are the message's.
    """

    consumes = True

    def __init__(self, source: Pattern, tag: Pattern, wakeup: Wakeup) -> None:
        self.source = source
        self.tag = tag
        self.wakeup = wakeup

    def match(self, source: int, tag: int, value: Any) -> None:
        """Complete this receive with a message. The matcher has already removed the receive."""
        self.source, self.tag, self.value, self.done = source, tag, value, True
        self.wakeup.set()


class PostedProbe(Receive):
    """A posted probe, which is woken by each matching message but leaves it for a receive.

    A probe stays posted until it is withdrawn. Withdrawing it can never lose a message, so a wait
    that may be cancelled posts a probe, and takes the message only after it has woken.
    """

    consumes = False
    first: tuple[int, int] | None = None  # the source and tag of the first matching message

    def match(self, source: int, tag: int, value: Any) -> None:
        self.first = self.first or (source, tag)
        self.wakeup.set()


class Matcher:
    """The posted receives and the unexpected messages of one rank on one communicator."""

    # The C extension reads these, and finds slots sooner than other attributes.
    __slots__ = ("__dict__", "_index", "_unexpected", "posted")

    def __init__(self, spill_store: SpillStore) -> None:
        self.posted: list[Receive] | PostedIndex[Receive] = []  # in the order posted
        self.sent: dict[int, int] = {}  # the next sequence number to give, by receiver
        self._expected: dict[int, int] = {}  # the next sequence number to accept, by sender
        self._spill_store = spill_store
        # The tag and the value's handle of each message that overtook another, by sender and
        # sequence number.
        self._out_of_order: dict[tuple[int, int], tuple[int, Any]] = {}
        # The unexpected queue, by sender. An entry whose handle is a chain on disk stands for all
        # the messages of that chain. A value that has no handle is charged SMALL_BYTES.
        self._unexpected: dict[int, deque[Unexpected]] = {}
        # While there is an index, it has the entries. `_unexpected` then has an empty queue for
        # each of their senders, because the C extension asks it who has messages waiting.
        self._index: UnexpectedIndex | None = None
        self._arrivals = 0

    # Messages that come in.

    def deliver(self, source: int, sequence: int, tag: int, value: Any) -> None:
        """Pass a message to `arrive`, holding it until its sender's earlier ones have come."""
        if sequence != self._expected.get(source, 0):
            self._out_of_order[source, sequence] = tag, self._spill_store.keep(value)
            return
        self.arrive(source, tag, value)
        sequence += 1
        while (source, sequence) in self._out_of_order:
            tag, handle = self._out_of_order.pop((source, sequence))
            self.arrive(source, tag, self._spill_store.take(handle))
            sequence += 1
        self._expected[source] = sequence

    def arrive(self, source: int, tag: int, value: Any) -> None:
        """Give the sender's next message to the first receive that matches, or else queue it."""
        is_probed = False
        posted = self.posted
        if posted and (type(posted) is not list or len(posted) > _LONG_SEARCH):
            posted = self._likely_receives(source, tag)
        for receive in posted:
            if receive.source in (source, ANY) and receive.tag in (tag, ANY):
                if receive.consumes:
                    self.posted.remove(receive)
                    receive.match(source, tag, value)
                    return
                receive.match(source, tag, value)
                is_probed = True
        self._arrivals = order = self._arrivals + 1
        queue = self._unexpected.get(source)
        spill_store, index = self._spill_store, self._index
        # A value that is small, or is about to be received, is not worth measuring.
        if (is_probed and queue is None) or (spill_store.room_bytes > 0 and is_small(value)):
            spill_store.room_bytes -= SMALL_BYTES
        else:
            last = queue[-1] if queue else None if index is None else index.newest_from(source)
            if last and last.tag == tag and spill_store.extend(last.value, value, order):
                return
            value = spill_store.keep(value)
        arrival = _new_unexpected((order, source, tag, value))
        if queue:
            queue.append(arrival)
        elif index is None:
            self._unexpected[source] = deque((arrival,))
        else:
            index.add(arrival)
            if queue is None:
                self._unexpected[source] = deque()

    def _likely_receives(self, source: int, tag: int) -> list[Receive]:
        """Posted receives, in order, among which a short search finds those that a message gets."""
        posted = self.posted
        if isinstance(posted, list):
            for receive in islice(posted, _LONG_SEARCH):
                if (
                    receive.consumes
                    and receive.source in (source, ANY)
                    and receive.tag in (tag, ANY)
                ):
                    return posted
            posted = self._index_posted(posted)
        elif len(posted) <= _FEW_LEFT:
            self.posted = list(posted)
            return self.posted
        return posted.matching(source, tag)

    def _index_posted(self, posted: list[Receive]) -> PostedIndex[Receive]:
        self.posted = index = PostedIndex(posted, ANY)
        posted.clear()  # the C extension may still refer to the list
        return index

    # Receives.

    def post(self, receive: Receive) -> None:
        """Match `receive` with an unexpected message now, or else with the next that arrives."""
        found = self.find(receive.source, receive.tag, True) if self._unexpected else None
        if found is None:
            self.posted.append(receive)
        else:
            receive.match(found.source, found.tag, found.value)

    def withdraw(self, receive: Receive) -> bool:
        """Cancel a posted receive. Return False if it is no longer posted, as after a match."""
        posted = self.posted
        is_long = len(posted) > _LONG_SEARCH
        if is_long and isinstance(posted, list) and receive not in posted[:_LONG_SEARCH]:
            posted = self._index_posted(posted)
        if was_posted := receive in posted:
            posted.remove(receive)
        return was_posted

    def find(self, source: Pattern, tag: Pattern, take: bool) -> Unexpected | None:
        """The earliest unexpected message that matches, if there is one.

        With `take`, the message leaves the queue. Without it, use `peek` to read the value.
        """
        if self._index is not None or (source is ANY and len(self._unexpected) > _FEW_SENDERS):
            return self._find_in_index(source, tag, take)
        found: Unexpected | None = None
        found_at = 0
        for sender in self._unexpected if source is ANY else (source,):
            for index, arrival in enumerate(self._unexpected.get(sender, ())):
                if tag is ANY or arrival.tag == tag:
                    if found is None or arrival.order < found.order:
                        found, found_at = arrival, index
                    break
                if index >= _LONG_SEARCH:
                    return self._find_in_index(source, tag, take)
        if found is None or not take:
            return found
        order, sender, its_tag, handle = found
        queue = self._unexpected[sender]
        if type(handle) not in HANDLES:
            self._spill_store.room_bytes += SMALL_BYTES
        else:
            found = _new_unexpected((order, sender, its_tag, self._spill_store.take(handle)))
            if type(handle) is SpilledChain and handle.count:  # the rest of the chain stays queued
                queue[found_at] = _new_unexpected((handle.label, sender, its_tag, handle))
                return found
        del queue[found_at]
        if not queue:
            del self._unexpected[sender]
        return found

    def peek(self, arrival: Unexpected) -> Any:
        """Return the value of a message that `find` has left in the queue."""
        return self._spill_store.peek(arrival.value)

    def _find_in_index(self, source: Pattern, tag: Pattern, take: bool) -> Unexpected | None:
        """As `find`. This makes the index if there is none, and drops it once it is small."""
        index = self._index
        if index is None:
            index = self._index = UnexpectedIndex(self._entries())
            for queue in self._unexpected.values():
                queue.clear()
        found = index.first(None if source is ANY else source, None if tag is ANY else tag)
        if found is None or not take:
            return found
        order, sender, its_tag, handle = found
        value = self._release(handle)
        index.remove(found)
        if type(handle) is SpilledChain and handle.count:  # the rest of the chain stays queued
            index.add(_new_unexpected((handle.label, sender, its_tag, handle)))
        elif not index.counts[sender]:
            del self._unexpected[sender]
        if len(index.arrivals) <= _FEW_LEFT:
            for arrival in self.unexpected():
                self._unexpected[arrival.source].append(arrival)
            self._index = None
        return _new_unexpected((order, sender, its_tag, value))

    def _entries(self) -> Iterable[Unexpected]:
        """The entries of the unexpected queue, in no particular order across senders."""
        if self._index is not None:
            return self._index.arrivals.values()
        return chain.from_iterable(self._unexpected.values())

    # Reports.

    def unexpected(self) -> list[Unexpected]:
        """List the unexpected queue in order of arrival. Values may be spill store handles."""
        return sorted(self._entries())

    def count_unexpected(self) -> int:
        return sum(map(_count_messages, self._entries()))

    def balance(self) -> int:
        """Count the messages sent, less those received. Only those with sequence numbers count."""
        return sum(self.sent.values()) - sum(self._expected.values()) + self.count_unexpected()

    def describe_wait(self, source: Pattern, tag: Pattern, where: str = "") -> str:
        """For a deadlock report: what a receive waits for, and which messages came instead."""
        whom = "any rank" if source is ANY else f"rank {source}"
        text = f"for a message from {whom}, {'any tag' if tag is ANY else f'tag {tag}'}{where}"
        others = self.unexpected()[:_UNEXPECTED_IN_REPORT]
        if not others:
            return text
        shown = "; ".join(f"rank {other.source}, tag {other.tag}" for other in others)
        return f"{text} ({self.count_unexpected()} unmatched, from {shown})"

    # Moving, saving and ending. docs/design/checkpoint-format.md gives the saved form.

    def evict_spilled(self) -> Iterator[tuple[int, int, int, Any]]:
        """Remove and yield all waiting messages if any is on disk, and otherwise yield nothing.

        A rank that moves re-sends these messages to itself one by one, so that they are never all
        in memory at once. Each is yielded as (source, sequence, tag, value), the arguments of
        `deliver`.

        Queued messages have lost their sequence numbers. So if n from one sender are queued, the
        number expected from that sender is wound back by n, and the messages take those n numbers.
        They are then still matched before anything that the sender sent later.
        """
        if not any(type(handle) is SpilledChain for handle in self._handles()):
            return
        for entry in self._entries():
            self._expected[entry.source] -= _count_messages(entry)
        sequences = dict(self._expected)
        while (arrival := self.find(ANY, ANY, True)) is not None:
            yield arrival.source, sequences[arrival.source], arrival.tag, arrival.value
            sequences[arrival.source] += 1
        for key in list(self._out_of_order):
            tag, handle = self._out_of_order.pop(key)
            yield *key, tag, self._spill_store.take(handle)

    def export(self) -> tuple[Any, ...]:
        """Return the matcher's state as a sendable value. The matcher cannot be used afterwards.

        No receive may be posted, and no message may be on disk.
        """
        release = self._release
        ahead = [(*key, tag, release(handle)) for key, (tag, handle) in self._out_of_order.items()]
        unexpected = [(each.source, each.tag, release(each.value)) for each in self.unexpected()]
        return self.sent, self._expected, ahead, unexpected

    def snapshot(self) -> tuple[Any, ...]:
        """Return what `export` would, plus the messages on disk, leaving the matcher unchanged."""
        store = self._spill_store
        ahead = [(*key, tag, store.peek(kept)) for key, (tag, kept) in self._out_of_order.items()]
        arrivals = sorted(
            (order, entry.source, entry.tag, value)
            for entry in self.unexpected()
            for order, value in store.peek_all(entry.value, entry.order)
        )
        return self.sent, self._expected, ahead, [arrival[1:] for arrival in arrivals]

    @classmethod
    def restore(cls, saved: tuple[Any, ...], spill_store: SpillStore) -> Matcher:
        matcher = cls(spill_store)
        matcher.sent, matcher._expected, ahead, unexpected = saved
        for message in unexpected:
            matcher.arrive(*message)
        for message in ahead:
            matcher.deliver(*message)
        return matcher

    def discard(self) -> None:
        """Free the memory and disk of the messages that wait for a rank that has finished."""
        for handle in list(self._handles()):
            if type(handle) is SpilledChain:
                self._spill_store.drop(handle)
            else:
                self._release(handle)

    def _release(self, handle: Any) -> Any:
        if type(handle) not in HANDLES:
            self._spill_store.room_bytes += SMALL_BYTES
        return self._spill_store.take(handle)

    def _handles(self) -> Iterator[Any]:
        yield from (handle for _, handle in self._out_of_order.values())
        yield from (arrival.value for arrival in self._entries())


def _count_messages(entry: Unexpected) -> int:
    return entry.value.count if type(entry.value) is SpilledChain else 1
