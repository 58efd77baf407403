"""The entries of `phoenix.Store` that one peer holds."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from sortedcontainers import SortedList  # type: ignore[import-untyped]

from phoenix._protocol.held_vps import Holdings
from phoenix._space.vpset import VpSet


class Shard:
    """One store's entries at one peer, for all the vps that it holds.

    The first read in vp order sorts the keys. Later ones only place the keys written since, so a
    program may write and read parts in turn. Moves use the same index. Code that adds or removes
    keys by itself must get the dict from `unindexed_entries`.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Any] = {}
        self._sorted: SortedList | None = None
        self._unsorted: set[int] = set()  # keys that `_sorted` has yet to be given
        self._may_index = True
        self._was_scanned = False

    def unindexed_entries(self) -> dict[int, Any]:
        """Return `entries` for the caller to change at will. No index is kept from now on."""
        self._may_index = False
        self._forget_order()
        return self.entries

    def put(self, vp: int, value: Any) -> None:
        if self._sorted is not None and vp not in self.entries:
            self._unsorted.add(vp)
        self.entries[vp] = value

    def remove(self, vp: int) -> None:
        del self.entries[vp]
        if vp in self._unsorted:
            self._unsorted.remove(vp)
        elif self._sorted is not None:
            self._sorted.remove(vp)

    def vps_in(self, vps: VpSet) -> Iterator[int]:
        """The keys within `vps`, in order. The iterator is valid until the next change."""
        keys = self._keys()
        return chain.from_iterable(keys.irange(lo, hi - 1) for lo, hi in vps.intervals())

    def count_in(self, vps: VpSet) -> int:
        keys = self._keys()
        return sum(keys.bisect_left(hi) - keys.bisect_left(lo) for lo, hi in vps.intervals())

    def take(self, vps: VpSet) -> list[tuple[int, Any]]:
        """Remove and return the entries at `vps`."""
        keys = self._scan(vps) if self._is_worth_scanning() else self._take_from_index(vps)
        return list(zip(keys, map(self.entries.pop, keys), strict=True))

    def add(self, pairs: list[tuple[int, Any]]) -> None:
        if self._sorted is not None:
            self._unsorted.update(vp for vp, _ in pairs if vp not in self.entries)
        self.entries.update(pairs)

    def clear(self) -> None:
        self.entries.clear()
        self._forget_order()

    def _is_worth_scanning(self) -> bool:
        """One look at every key costs less than sorting them, so only a second move sorts."""
        return not self._may_index or (self._sorted is None and not self._was_scanned)

    def _scan(self, vps: VpSet) -> list[int]:
        self._was_scanned = True
        intervals = vps.intervals()
        if len(intervals) == 1:
            [(lo, hi)] = intervals
            return [vp for vp in self.entries if lo <= vp < hi]
        return [vp for vp in self.entries if vp in vps]

    def _take_from_index(self, vps: VpSet) -> list[int]:
        index, keys = self._keys(), []
        for lo, hi in vps.intervals() if index else ():
            start, stop = index.bisect_left(lo), index.bisect_left(hi)
            if start < stop:
                keys += index[start:stop]
                del index[start:stop]
        return keys

    def _keys(self) -> SortedList:
        if not self._may_index:
            return SortedList(self.entries)
        if self._sorted is None:
            self._sorted = SortedList(self.entries)
        elif self._unsorted:
            self._sorted.update(self._unsorted)
            self._unsorted = set()
        return self._sorted

    def _forget_order(self) -> None:
        self._sorted, self._unsorted = None, set()


class Stores:
    """One peer's entries of every store, and the vps at which the program may use them."""

    def __init__(self, holdings: Holdings) -> None:
        self.shards: defaultdict[str, Shard] = defaultdict(Shard)  # by the store's name
        self.lent = VpSet.empty()  # the part that the function of a `gather` is working on
        self._holdings = holdings

    def visible(self) -> VpSet:
        return self._holdings.owned | self.lent

    @contextmanager
    def lending(self, vps: VpSet) -> Iterator[None]:
        """Let the program use the entries at `vps`, which this peer holds but may not own."""
        self.lent = vps
        try:
            yield
        finally:
            self.lent = VpSet.empty()

    def discard(self) -> None:
        for shard in self.shards.values():
            shard.clear()
