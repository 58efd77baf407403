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
    program may write and read parts in turn. Code that changes `entries` directly must not
    call `vps_in` or `count_in`, because their index would be stale.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Any] = {}
        self._sorted: SortedList | None = None
        self._unsorted: set[int] = set()  # keys that `_sorted` has yet to be given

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
        intervals = vps.intervals()
        if len(intervals) == 1:
            [(lo, hi)] = intervals
            keys = [vp for vp in self.entries if lo <= vp < hi]
        else:
            keys = [vp for vp in self.entries if vp in vps]
        self._forget_order()
        return list(zip(keys, map(self.entries.pop, keys), strict=True))

    def add(self, pairs: list[tuple[int, Any]]) -> None:
        self.entries.update(pairs)
        self._forget_order()

    def _keys(self) -> SortedList:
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
            shard.entries.clear()
