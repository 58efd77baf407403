"""State that moves with its vps."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from itertools import chain
from typing import Any, TypeVar

from sortedcontainers import SortedList  # type: ignore[import-untyped]

from phoenix._runtime.current import current
from phoenix._space.vpset import VpSet, checked_vp
from phoenix._tags import stored_as
from phoenix.errors import NotOwnedError

Value = TypeVar("Value")


class Shard:
    """One store's entries at one peer, for all the vps that it holds.

    The first read in vp order sorts the keys. Later ones only place the keys written since, so a
    program may write and read parts in turn. Whoever changes `entries` itself must read no part.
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
        """In order, and valid until the next change."""
        keys = self._keys()
        return chain.from_iterable(keys.irange(lo, hi - 1) for lo, hi in vps.intervals())

    def count_in(self, vps: VpSet) -> int:
        keys = self._keys()
        return sum(keys.bisect_left(hi) - keys.bisect_left(lo) for lo, hi in vps.intervals())

    def take(self, vps: VpSet) -> list[tuple[int, Any]]:
        """Remove and give the entries at `vps`."""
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


@stored_as("phoenix.runtime.store:Store")
class Store(MutableMapping[int, Value]):
    """A mapping from the vps that this peer owns to sendable values, which move with their vps.

    Stores of the same name are the same store. Values are live objects, valid until the next safe
    point. Iteration goes in vp order.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a store's name must be a str, not {type(name).__name__}")
        self.name = name

    def __getitem__(self, vp: int) -> Value:
        value: Value = self._shard_at(vp).entries[vp]
        return value

    def get(self, vp: int, default: Any = None) -> Any:
        return self._shard_at(vp).entries.get(vp, default)

    def __contains__(self, vp: object) -> bool:
        return vp in self._shard_at(vp).entries

    def __setitem__(self, vp: int, value: Value) -> None:
        self._shard_at(vp).put(int(vp), value)

    def __delitem__(self, vp: int) -> None:
        self._shard_at(vp).remove(int(vp))

    def __iter__(self) -> Iterator[int]:
        peer = current("Store")
        return iter(list(peer.shards[self.name].vps_in(peer.visible())))

    def __len__(self) -> int:
        peer = current("Store")
        shard, visible = peer.shards[self.name], peer.visible()
        return len(shard.entries) if visible == peer.holdings.held else shard.count_in(visible)

    def items(self, vps: VpSet | None = None) -> list[tuple[int, Value]]:  # type: ignore[override]
        """The `(vp, value)` pairs at `vps`, or at all the vps that this peer owns."""
        peer = current("Store")
        visible = peer.visible()
        if vps is None:
            vps = visible
        elif not isinstance(vps, VpSet):
            raise TypeError(f"Store.items takes a VpSet, not {type(vps).__name__}")
        elif not vps <= visible:
            raise self._not_owned(vps - visible, visible)
        shard = peer.shards[self.name]
        return [(vp, shard.entries[vp]) for vp in shard.vps_in(vps)]

    def popitem(self) -> tuple[int, Value]:
        """Remove and give the pair at the lowest vp that this peer owns."""
        peer = current("Store")
        for vp in peer.shards[self.name].vps_in(peer.visible()):
            return vp, self.pop(vp)
        raise KeyError(f"store {self.name!r} has no entry on this peer")

    def clear(self) -> None:
        """Remove the entries at the vps that this peer owns."""
        peer = current("Store")
        peer.shards[self.name].take(peer.visible())

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def _shard_at(self, vp: object) -> Shard:
        peer = current("Store")
        if vp not in peer.holdings.owned and vp not in peer.part_in_hand:
            raise self._not_owned(f"vp {checked_vp(vp)}", peer.visible())
        return peer.shards[self.name]

    def _not_owned(self, what: object, owned: VpSet) -> NotOwnedError:
        return NotOwnedError(
            f"store {self.name!r} was used at {what}, and this peer owns only {owned}; send a "
            "message there, and let the owner use the store"
        )
