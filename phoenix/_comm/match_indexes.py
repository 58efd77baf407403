"""The indexes to which a `Matcher` turns when a search of one of its two queues was long.

Each finds what a search from the front of the queue would find, in logarithmic time or better.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from sortedcontainers import SortedList  # type: ignore[import-untyped]


class Unexpected(NamedTuple):
    """A message in the unexpected queue."""

    order: int  # its place in the order of arrival, counted from 1
    source: int
    tag: int
    value: Any  # while the message is queued, this may be a handle from the spill store


class UnexpectedIndex:
    """The unexpected queue, sorted by what receives ask for and then by order of arrival.

    A receive names a source, a tag, both or neither. Each of those four *shapes* has a sorted list
    of its own, which is made when a receive of that shape first comes.
    """

    def __init__(self, arrivals: Iterable[Unexpected]) -> None:
        self.arrivals: dict[int, Unexpected] = {}  # by order
        self.counts: Counter[int] = Counter()  # by sender
        self._newest: dict[int, int] = {}  # the order of each sender's last arrival
        self._sorted: dict[tuple[bool, bool], SortedList] = {}  # by shape
        for arrival in arrivals:
            self.add(arrival)

    def add(self, arrival: Unexpected) -> None:
        order, source, _, _ = arrival
        self.arrivals[order] = arrival
        self.counts[source] += 1
        if order > self._newest.get(source, 0):
            self._newest[source] = order
        for shape, keys in self._sorted.items():
            keys.add(_key(shape, arrival))

    def remove(self, arrival: Unexpected) -> None:
        del self.arrivals[arrival.order]
        self.counts[arrival.source] -= 1
        for shape, keys in self._sorted.items():
            keys.remove(_key(shape, arrival))

    def newest_from(self, source: int) -> Unexpected | None:
        """The last arrival from `source`, unless it has been removed."""
        return self.arrivals.get(self._newest.get(source, 0))

    def first(self, source: int | None, tag: int | None) -> Unexpected | None:
        """The earliest arrival that matches, if there is one. None matches any source or tag."""
        shape = source is not None, tag is not None
        keys = self._sorted.get(shape)
        if keys is None:
            keys = SortedList(_key(shape, each) for each in self.arrivals.values())
            self._sorted[shape] = keys
        wanted = source or 0, tag or 0
        key = next(keys.irange(wanted), None)
        return self.arrivals[key[2]] if key is not None and key[:2] == wanted else None


def _key(shape: tuple[bool, bool], arrival: Unexpected) -> tuple[int, int, int]:
    return arrival.source if shape[0] else 0, arrival.tag if shape[1] else 0, arrival.order


class _Posted(Protocol):
    @property
    def source(self) -> Hashable: ...

    @property
    def tag(self) -> Hashable: ...

    @property
    def consumes(self) -> bool: ...


Posted = TypeVar("Posted", bound=_Posted)


class PostedIndex(Generic[Posted]):
    """The posted receives, grouped by their source and tag. It stands in for a list of them."""

    def __init__(self, receives: Iterable[Posted], wildcard: Hashable) -> None:
        """`wildcard` is the source or tag of a receive that accepts any."""
        self._wildcard = wildcard
        self._count = 0  # of the receives ever added, which numbers them
        self._places: dict[Posted, tuple[tuple[Hashable, Hashable], int]] = {}
        # A plain dict would be slow to find its first item after many had been removed.
        self._groups: dict[tuple[Hashable, Hashable], OrderedDict[int, Posted]] = {}
        for receive in receives:
            self.append(receive)

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Posted]:
        return iter(self._places)

    def __contains__(self, receive: object) -> bool:
        return receive in self._places

    def append(self, receive: Posted) -> None:
        pattern = receive.source, receive.tag
        self._count += 1
        self._places[receive] = pattern, self._count
        self._groups.setdefault(pattern, OrderedDict())[self._count] = receive

    def remove(self, receive: Posted) -> None:
        pattern, number = self._places.pop(receive)
        group = self._groups[pattern]
        del group[number]
        if not group:
            del self._groups[pattern]

    def matching(self, source: int, tag: int) -> list[Posted]:
        """The receives that a message matches, in the order posted, up to one that consumes it."""
        wildcard, found = self._wildcard, []
        patterns = (source, tag), (source, wildcard), (wildcard, tag), (wildcard, wildcard)
        groups = [self._groups[each].items() for each in patterns if each in self._groups]
        for _, receive in groups[0] if len(groups) == 1 else heapq.merge(*groups):
            found.append(receive)
            if receive.consumes:
                break
        return found
