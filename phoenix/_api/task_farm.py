"""The task farm behind `phoenix.map`, which balances the items among peers by work stealing.

Every peer has the whole list of items, so the queues hold only indices.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, overload

import trio

from phoenix._api import hooks
from phoenix._api.job_wide_calls import perform
from phoenix._api.work_stealing import StealingQueue
from phoenix._runtime.current import current
from phoenix._runtime.membership.item_announcer import ItemAnnouncer
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as

T = TypeVar("T")
R = TypeVar("R")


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
        await perform("map", (fn, listed), _EmptyMap(), 1)
        return []
    return await perform("map", (fn, listed), _TaskFarm(fn, listed), len(listed))


class _EmptyMap(Work):
    """The work of a `map` over no items.

    It is still a job-wide call, so that the job reports a mismatch if another peer does have items.
    """

    def begin(self, call: Call, vps: VpSet) -> None:
        if 0 in vps:
            call.report(0, None)


class _TaskFarm(StealingQueue):
    """One peer's part in a `map`: it runs the items in its queue, and steals when that is empty."""

    def __init__(self, fn: Callable[[Any], Any], items: list[Any]) -> None:
        super().__init__()
        self._fn = fn
        self._items = items
        self._is_held = False  # paused for a checkpoint

    def begin(self, call: Call, vps: VpSet) -> None:
        """Queue this peer's first items, which are in proportion to the vps that it holds."""
        count = len(self._items)
        for lo, hi in vps.intervals():
            self._queue += range(count * lo // SPACE, count * hi // SPACE)
        self._queue.reverse()

    async def run(self) -> None:
        failure: Exception | SystemExit | None = None
        announcer = current("map").items
        async with trio.open_nursery() as nursery:
            # This task delivers requests from thieves while an async `fn` is waiting.
            nursery.start_soon(self.call.wait, Signal(), "")
            try:
                await self._work(announcer)
            except (Exception, SystemExit) as error:
                failure = error
            finally:
                announcer.end()
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _work(self, announcer: ItemAnnouncer) -> None:
        """Run items until the call ends, which cancels this loop."""
        while True:
            if self._is_held or not self._queue:
                announcer.end()
            if self._is_held:
                self.call.rested()
                await self.call.wait(self._changed, "")
                continue
            if not self._queue:
                self._request_work()
                await self.call.wait(self._changed, "map waits for other peers' items")
                continue
            index = self._queue.pop()
            if not self._queue:
                # A busy victim answers only between items, so ask before running the last one.
                self._request_work()
            self._running = True
            announcer.begin(self.call.number, self._fn, index, self._items[index])
            try:
                result = self._fn(self._items[index])
                self.call.report(index, await result if inspect.isawaitable(result) else result)
            except (Exception, SystemExit) as error:
                error.add_note(f"raised by item {index} of map, {self._items[index]!r:.80}")
                raise
            self._running = False
            await self.call.safe_point()

    def busy(self) -> VpSet:
        """Keep all vps here while an item runs, because the function may be using their stores."""
        return self.call.held if self._running else VpSet.empty()

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._changed.set()

    def is_at_rest(self) -> bool:
        return not self._running

    def snapshot(self) -> list[Any]:
        """Return the indices that have yet to run. Idle peers ask again after a recovery."""
        return [(self._queue, {})]
