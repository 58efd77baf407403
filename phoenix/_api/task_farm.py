"""The task farm behind `phoenix.map`.

Every peer has the items, so only their indices travel. An index is always in exactly one place: a
peer's queue, a grant in flight, or a move. That alone makes each item run once; stealing only
decides where.

A peer that runs dry asks its lifelines, the peers 1, 2, 4, ... places to either side. One with
nothing to spare remembers the request until it has, so idle peers never poll.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, overload

import trio

from phoenix._api import hooks
from phoenix._api.calls import perform
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as

T = TypeVar("T")
R = TypeVar("R")

_REQUEST, _GRANT = "request", "grant"


@overload
async def map(fn: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]: ...
@overload
async def map(fn: Callable[[T], R], items: Iterable[T]) -> list[R]: ...
@stored_as("phoenix.runtime.farm:map")
@hooks.operation
async def map(fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Call `fn(item)` once for each item, somewhere in the job, and return the results in order.

    Idle peers take items from busy ones. `fn` may be async, may send, and may use stores: the vps
    of its peer stay put while it runs. This is a job-wide call, so all peers give the same items.
    """
    if not callable(fn):
        raise TypeError(f"map takes a function and then the items, not {fn!r:.60} first")
    listed = list(items)
    if not listed:
        await perform("map", (fn, listed), _Nothing(), 1)
        return []
    return await perform("map", (fn, listed), _Farm(fn, listed), len(listed))


class _Nothing(Work):
    """A call all the same, so that a peer whose items are not empty gets an error."""

    def begin(self, call: Call, vps: VpSet) -> None:
        if 0 in vps:
            call.report(0, None)


class _Farm(Work):
    def __init__(self, fn: Callable[[Any], Any], items: list[Any]) -> None:
        self._fn = fn
        self._items = items
        self._queue: list[int] = []  # taken from the end
        self._running = False
        self._is_held = False
        self._asked: set[int] = set()
        # For each peer that wants work: a vp of its own, and whom it meant to ask.
        self._thieves: dict[int, tuple[int, int]] = {}
        self._changed = Signal()

    def begin(self, call: Call, vps: VpSet) -> None:
        count = len(self._items)
        for lo, hi in vps.intervals():
            self._queue += range(count * lo // SPACE, count * hi // SPACE)
        self._queue.reverse()

    async def run(self) -> None:
        failure: Exception | SystemExit | None = None
        async with trio.open_nursery() as nursery:
            # While an async `fn` waits, this task answers thieves.
            nursery.start_soon(self.call.wait, Signal(), "")
            try:
                await self._work()
            except (Exception, SystemExit) as error:
                failure = error
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _work(self) -> None:
        while True:
            if self._is_held:
                self.call.rested()
                await self.call.wait(self._changed, "")
                continue
            if not self._queue:
                self._ask()
                await self.call.wait(self._changed, "map waits for other peers' items")
                continue
            index = self._queue.pop()
            if not self._queue:
                # A peer that computes answers only between items, so ask one item early.
                self._ask()
            self._running = True
            try:
                result = self._fn(self._items[index])
                self.call.report(index, await result if inspect.isawaitable(result) else result)
            except Exception as error:
                error.add_note(f"raised by item {index} of map, {self._items[index]!r:.80}")
                raise
            self._running = False
            await self.call.safe_point()

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        if message[0] == _REQUEST:
            _, thief, reply_to, victim = message
            self._thieves[thief] = reply_to, victim
        else:
            _, victim, indices = message
            self._asked.discard(victim)
            self._queue[:0] = indices
        self._share()

    def busy(self) -> VpSet:
        return self.call.held if self._running else VpSet.empty()

    def export(self, vps: VpSet) -> list[Any]:
        # Answers to earlier requests may go with these vps.
        self._asked.clear()
        self._changed.set()
        if self.call.held - vps:
            return []
        left = self._queue, self._thieves
        self._queue, self._thieves = [], {}
        return [left]

    def install(self, vps: VpSet, items: list[Any]) -> None:
        self._asked.clear()
        for indices, thieves in items:
            self._queue[:0] = indices
            self._thieves |= thieves
        self._share()

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._changed.set()

    def is_at_rest(self) -> bool:
        return not self._running

    def snapshot(self) -> list[Any]:
        """[(indices not yet begun, {})]. After a recovery, idle peers ask anew."""
        return [(self._queue, {})]

    def _share(self) -> None:
        """Divide the queue evenly between this peer and those that want work."""
        self._thieves.pop(self.call.me, None)
        while self._thieves:
            count = (len(self._queue) + self._running) // (len(self._thieves) + 1)
            count = max(count, len(self._queue) + self._running > 1)
            if not count:
                break
            reply_to, victim = self._thieves.pop(next(iter(self._thieves)))
            self.call.post(reply_to, (_GRANT, victim, self._queue[:count]))
            del self._queue[:count]
        self._changed.set()

    def _ask(self) -> None:
        call = self.call
        # Each is read once, since the network's thread may change it at any moment.
        staying, ownership = call.held - call.wanted, call.ownership
        if not staying:
            return
        reply_to = staying.intervals()[0][0]
        addresses = dict(zip(ownership.holders, ownership.starts, strict=True))
        for victim in _lifelines(call.me, sorted({*addresses, call.me})):
            if victim not in self._asked:
                self._asked.add(victim)
                call.post(addresses[victim], (_REQUEST, call.me, reply_to, victim))


def _lifelines(me: int, peers: list[int]) -> list[int]:
    """They are mutual, so a joiner's requests wake just the idle peers that should ask it."""
    place = peers.index(me)
    distances = [1 << power for power in range((len(peers) - 1).bit_length())]
    return [peers[(place + side * step) % len(peers)] for step in distances for side in (1, -1)]
