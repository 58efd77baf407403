"""Ordering and matching of the point-to-point messages of one rank on one communicator.

A rank that moves can overtake its own messages, so senders number them for each receiver, and a
message can be matched only once all earlier ones from its sender have come.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final, TypeAlias

from phoenix._comm.collectives.channel import Signal
from phoenix._comm.spill_store import SMALL_BYTES, TICKETS, Spilled, SpillStore, is_small
from phoenix._tags import stored_as


@stored_as("phoenix.ranks.mailbox:Wildcard")
class Wildcard(Enum):
    """Not -1, as in MPI: `recv(rank - 1)` on rank 0 should fail, not match everything."""

    ANY = "ANY"

    def __repr__(self) -> str:
        return "phoenix.ANY"


ANY: Final = Wildcard.ANY

Pattern: TypeAlias = int | Wildcard
# (place in the order of arrival, source, tag, value)
Letter: TypeAlias = tuple[int, int, int, Any]

# A receive from any rank looks at each of this many senders, and keeps more in a heap.
_FEW_SENDERS = 4


@dataclass(slots=True, eq=False)
class Watcher:
    """A receive or probe that waits. One that `claims` is handed the first matching letter, which
    goes no further if it also `takes`. The others are only woken to look again, so that cancelling
    them loses nothing."""

    source: Pattern
    tag: Pattern
    signal: Signal
    claims: bool
    takes: bool = True
    claimed: Letter | None = None


class Mailbox:
    def __init__(self, spill_store: SpillStore) -> None:
        self.sent: dict[int, int] = {}
        self.watchers: list[Watcher] = []
        self._spill_store = spill_store
        self._expected: dict[int, int] = {}
        # These two hold the depot's tickets for values, and a chain's letter stands for all of it.
        # An unmatched value without a ticket is charged SMALL_BYTES.
        self._ahead: dict[tuple[int, int], tuple[int, Any]] = {}
        self._unmatched: dict[int, deque[Letter]] = {}
        self._arrivals = 0
        # A heap of (arrival, sender), for letters with this tag that had come when it was made.
        self._turns: list[tuple[int, int]] = []
        self._turns_tag: Pattern = ANY
        self._turns_until = 0

    def deliver(self, source: int, number: int, tag: int, value: Any) -> None:
        """Take the message that `source` gave this number."""
        if number != self._expected.get(source, 0):
            self._ahead[source, number] = tag, self._spill_store.keep(value)
            return
        self._offer(source, tag, value)
        number += 1
        while (source, number) in self._ahead:
            tag, ticket = self._ahead.pop((source, number))
            self._offer(source, tag, self._spill_store.take(ticket))
            number += 1
        self._expected[source] = number

    def _offer(self, source: int, tag: int, value: Any) -> None:
        self._arrivals += 1
        letter = self._arrivals, source, tag, value
        awaited = False
        for watcher in self.watchers:
            if watcher.source in (source, ANY) and watcher.tag in (tag, ANY):
                watcher.signal.set()
                awaited = True
                if watcher.claims and watcher.claimed is None:
                    watcher.claimed = letter
                    if watcher.takes:
                        self.watchers.remove(watcher)
                        return
        letters = self._unmatched.get(source)
        spill_store = self._spill_store
        # What is small, or about to be received, is not worth a ticket.
        if (awaited and not letters) or (spill_store.room_bytes > 0 and is_small(value)):
            spill_store.room_bytes -= SMALL_BYTES
        elif (
            letters
            and letters[-1][2] == tag
            and spill_store.extend(letters[-1][3], value, letter[0])
        ):
            return
        else:
            letter = letter[0], source, tag, spill_store.keep(value)
        if letters:
            letters.append(letter)
        else:
            self._unmatched[source] = deque((letter,))

    def find(self, source: Pattern, tag: Pattern, take: bool) -> Letter | None:
        """The matching letter that came first, if there is one. Only `take` gives its value."""
        found: Letter | None = None
        found_at = 0
        for sender in self._likely_senders(tag) if source is ANY else (source,):
            for index, letter in enumerate(self._unmatched.get(sender, ())):
                if tag is ANY or letter[2] == tag:
                    if found is None or letter[0] < found[0]:
                        found, found_at = letter, index
                    break
        if found is None or not take:
            return found
        letters = self._unmatched[found[1]]
        if type(found[3]) not in TICKETS:
            self._spill_store.room_bytes += SMALL_BYTES
        else:
            arrival, sender, its_tag, ticket = found
            found = arrival, sender, its_tag, self._spill_store.take(ticket)
            if type(ticket) is Spilled and ticket.count:
                letters[found_at] = ticket.label, sender, its_tag, ticket
                return found
        del letters[found_at]
        if not letters:
            del self._unmatched[found[1]]
        return found

    def unmatched(self) -> list[Letter]:
        """The letters not yet received, in the order of arrival, with tickets for values."""
        return sorted(letter for letters in self._unmatched.values() for letter in letters)

    def count_unmatched(self) -> int:
        return sum(map(_count, self._unmatched.values()))

    def balance(self) -> int:
        """Messages sent, less messages received."""
        return sum(self.sent.values()) - sum(self._expected.values()) + self.count_unmatched()

    def discard(self) -> None:
        """Free what waits for a rank that has finished."""
        for ticket in list(self._tickets()):
            if type(ticket) is Spilled:
                self._spill_store.drop(ticket)
            else:
                self._release(ticket)

    def turn_back(self) -> Iterator[tuple[int, int, int, Any]]:
        """If any message is on disk, give up all, one at a time, as arguments for `deliver`.

        They are numbered as the last to have come, so what has yet to come stays behind them.
        """
        if not any(type(ticket) is Spilled for ticket in self._tickets()):
            return
        for source, letters in self._unmatched.items():
            self._expected[source] -= _count(letters)
        numbers = dict(self._expected)
        while (letter := self.find(ANY, ANY, True)) is not None:
            _, source, tag, value = letter
            yield source, numbers[source], tag, value
            numbers[source] += 1
        for key in list(self._ahead):
            tag, ticket = self._ahead.pop(key)
            yield *key, tag, self._spill_store.take(ticket)

    def export(self) -> tuple[Any, ...]:
        """A sendable form, for a rank that moves. It has no watchers, and nothing on disk."""
        take = self._release
        ahead = [(*key, tag, take(ticket)) for key, (tag, ticket) in self._ahead.items()]
        letters = [(source, tag, take(ticket)) for _, source, tag, ticket in self.unmatched()]
        return self.sent, self._expected, ahead, letters

    def snapshot(self) -> tuple[Any, ...]:
        """As `export`, but with what is on disk too, and giving up nothing."""
        spill_store = self._spill_store
        ahead = [
            (*key, tag, spill_store.peek(ticket)) for key, (tag, ticket) in self._ahead.items()
        ]
        letters = sorted(
            (arrival, source, tag, value)
            for first, source, tag, ticket in self.unmatched()
            for arrival, value in spill_store.peek_all(ticket, first)
        )
        return self.sent, self._expected, ahead, [letter[1:] for letter in letters]

    @classmethod
    def restore(cls, exported: tuple[Any, ...], spill_store: SpillStore) -> Mailbox:
        mailbox = cls(spill_store)
        mailbox.sent, mailbox._expected, ahead, letters = exported
        for letter in letters:
            mailbox._offer(*letter)
        for message in ahead:
            mailbox.deliver(*message)
        return mailbox

    def _likely_senders(self, tag: Pattern) -> Iterable[int]:
        """A few senders, among whom is that of the first letter with `tag`."""
        if len(self._unmatched) <= _FEW_SENDERS:
            return self._unmatched
        turns = self._turns if tag == self._turns_tag else []
        while turns:
            noted, sender = turns[0]
            arrival = self._first_arrival(sender, tag)
            if arrival == noted:
                return (sender,)
            if 0 < arrival <= self._turns_until:
                heapq.heapreplace(turns, (arrival, sender))
            else:
                heapq.heappop(turns)
        firsts = ((self._first_arrival(sender, tag), sender) for sender in self._unmatched)
        self._turns = sorted(turn for turn in firsts if turn[0])
        self._turns_tag, self._turns_until = tag, self._arrivals
        return [sender for _, sender in self._turns[:1]]

    def _first_arrival(self, sender: int, tag: Pattern) -> int:
        """0 if no letter of `sender` has `tag`."""
        for letter in self._unmatched.get(sender, ()):
            if tag is ANY or letter[2] == tag:
                return letter[0]
        return 0

    def _release(self, ticket: Any) -> Any:
        if type(ticket) not in TICKETS:
            self._spill_store.room_bytes += SMALL_BYTES
        return self._spill_store.take(ticket)

    def _tickets(self) -> Iterator[Any]:
        yield from (ticket for _, ticket in self._ahead.values())
        for letters in self._unmatched.values():
            yield from (letter[3] for letter in letters)


def _count(letters: deque[Letter]) -> int:
    return sum(ticket.count if type(ticket) is Spilled else 1 for _, _, _, ticket in letters)
