"""`Store`: a program's state, which moves with its vps."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

from phoenix._runtime.current import current_using_state
from phoenix._runtime.stores import Shard
from phoenix._space.vpset import VpSet, checked_vp
from phoenix._tags import stored_as
from phoenix.errors import NotOwnedError

Value = TypeVar("Value")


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
        peer = current_using_state("Store")
        return iter(list(peer.stores.shards[self.name].vps_in(peer.stores.visible())))

    def __len__(self) -> int:
        peer = current_using_state("Store")
        shard, visible = peer.stores.shards[self.name], peer.stores.visible()
        return len(shard.entries) if visible == peer.holdings.held else shard.count_in(visible)

    def items(self, vps: VpSet | None = None) -> list[tuple[int, Value]]:  # type: ignore[override]
        """The `(vp, value)` pairs at `vps`, or at all the vps that this peer owns."""
        peer = current_using_state("Store")
        visible = peer.stores.visible()
        if vps is None:
            vps = visible
        elif not isinstance(vps, VpSet):
            raise TypeError(f"Store.items takes a VpSet, not {type(vps).__name__}")
        elif not vps <= visible:
            raise self._not_owned(vps - visible, visible)
        shard = peer.stores.shards[self.name]
        return [(vp, shard.entries[vp]) for vp in shard.vps_in(vps)]

    def popitem(self) -> tuple[int, Value]:
        """Remove and return the `(vp, value)` pair at the lowest owned vp that has one."""
        peer = current_using_state("Store")
        for vp in peer.stores.shards[self.name].vps_in(peer.stores.visible()):
            return vp, self.pop(vp)
        raise KeyError(f"store {self.name!r} has no entry on this peer")

    def clear(self) -> None:
        """Remove the entries at the vps that this peer owns."""
        peer = current_using_state("Store")
        peer.stores.shards[self.name].take(peer.stores.visible())

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def _shard_at(self, vp: object) -> Shard:
        peer = current_using_state("Store")
        if vp not in peer.holdings.owned and vp not in peer.stores.lent:
            raise self._not_owned(f"vp {checked_vp(vp)}", peer.stores.visible())
        return peer.stores.shards[self.name]

    def _not_owned(self, what: object, owned: VpSet) -> NotOwnedError:
        return NotOwnedError(
            f"store {self.name!r} was used at {what}, and this peer owns only {owned}; send a "
            "message there, and let the owner use the store"
        )


# For matrices, which keep their tiles in stores and use them at held vps, owned or not.


def held_entries(name: str) -> dict[int, Any]:
    """Return a store's own dict of entries, which includes vps that are here but not owned."""
    return current_using_state("a job-wide call").stores.shards[name].unindexed_entries()


def store_names() -> list[str]:
    return list(current_using_state("a job-wide call").stores.shards)


def drop_store(name: str) -> None:
    current_using_state("a job-wide call").stores.shards.pop(name, None)
