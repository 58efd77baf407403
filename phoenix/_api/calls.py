"""The basic job-wide calls: once, gather and messages."""

import inspect
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn, TypeVar, overload

import trio

from phoenix import _codec as codec
from phoenix._api import hooks
from phoenix._protocol import messages as m
from phoenix._protocol.leader.checkpoints import ONCE
from phoenix._runtime.current import current, watch_this_task
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call, Signal, Work, perform
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as

Result = TypeVar("Result")

# A stopping job waits this long for `once` to end, before it settles for running it again.
_ONCE_PATIENCE_S = 1.0


async def _result_of(fn: Callable[..., Any], *args: object) -> Any:
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


def _check_callable(fn: object, call: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{call} takes a function, not {type(fn).__name__}; pass it without calling it"
        )


class _Once(Work):
    def __init__(self, fn: Callable[..., Any], args: tuple[object, ...]) -> None:
        self._fn, self._args = fn, args
        self._repeatable_from = math.inf

    def begin(self, call: Call, vps: VpSet) -> None:
        self.stays = call.is_senior

    async def run(self) -> None:
        if self.stays:
            if self.call.recovering:
                self._repeatable_from = trio.current_time() + _ONCE_PATIENCE_S
                watch_this_task(self._note_use)
            try:
                self.call.report(0, await _result_of(self._fn, *self._args))
            finally:
                self.stays = False
                watch_this_task(None)

    def is_at_rest(self) -> bool:
        return not self.stays or trio.current_time() >= self._repeatable_from

    def _note_use(self) -> None:
        self._repeatable_from = math.inf
        watch_this_task(None)

    def busy(self) -> VpSet:
        return VpSet.all() if self.stays else VpSet.empty()


@overload
async def once(fn: Callable[..., Awaitable[Result]], *args: object) -> Result: ...
@overload
async def once(fn: Callable[..., Result], *args: object) -> Result: ...
@stored_as("phoenix.runtime.jobwide:once")
@hooks.operation
async def once(fn: Callable[..., Any], *args: object) -> Any:
    """Run `fn(*args)` on the longest-serving peer, and give its result to every peer."""
    _check_callable(fn, "once")
    [result] = await perform(ONCE, (fn, *args), _Once(fn, args), total=1)
    return result


class _Gather(Work):
    def __init__(self, peer: Peer, fn: Callable[[VpSet], Any]) -> None:
        self._peer, self._fn = peer, fn
        self._parts: list[tuple[int, int]] = []  # not yet started; the last goes first
        self._arrived = Signal()
        self._is_held = False

    def begin(self, call: Call, vps: VpSet) -> None:
        self._parts = vps.intervals()[::-1]

    async def run(self) -> None:
        while True:
            while self._parts and not self._is_held:
                # One interval at a time, or results could not come in vp order.
                lo, hi = self._parts.pop()
                self._peer.part_in_hand = VpSet.range(lo, hi)
                try:
                    self.call.report(lo, await _result_of(self._fn, VpSet.range(lo, hi)), hi - lo)
                finally:
                    self._peer.part_in_hand = VpSet.empty()
                await self.call.safe_point()
            await self.call.wait(self._arrived, "waits for the other peers' parts of gather")

    def busy(self) -> VpSet:
        return self._peer.part_in_hand

    def export(self, vps: VpSet) -> list[Any]:
        unstarted = VpSet.from_intervals(self._parts)
        self._parts = (unstarted - vps).intervals()[::-1]
        return [unstarted & vps]

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._arrived.set()

    def snapshot(self) -> list[Any]:
        """One item: the vps on which the function has yet to be called."""
        return [VpSet.from_intervals(self._parts)]

    def install(self, vps: VpSet, items: list[Any]) -> None:
        self._parts += items[0].intervals()
        self._arrived.set()


@overload
async def gather(fn: Callable[[VpSet], Awaitable[Result]]) -> list[Result]: ...
@overload
async def gather(fn: Callable[[VpSet], Result]) -> list[Result]: ...
@stored_as("phoenix.runtime.jobwide:gather")
@hooks.operation
async def gather(fn: Callable[[VpSet], Any]) -> list[Any]:
    """Call `fn(vps)` once on each of some parts that tile the space. Results come in vp order."""
    _check_callable(fn, "gather")
    return await perform("gather", (fn,), _Gather(current("gather"), fn), total=SPACE)


class _Messages:
    def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]:
        # Only the loop refers to this object, so it is freed when the loop is left.
        loop = _MessageLoop(current("messages"))
        return hooks.Steps("messages", loop) if hooks.HOOKS else loop

    def __iter__(self) -> NoReturn:
        raise TypeError("messages() is for a loop: async for dest, msg in phoenix.messages()")

    __await__ = __iter__


class _MessageLoop:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._entered = False
        self._ended = False

    def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]:
        return self

    async def __anext__(self) -> tuple[Any, Any]:
        peer = self._peer
        calls, waiting, mailbox = peer.calls, peer.waiting, peer.mailbox
        if self._ended:
            raise StopAsyncIteration
        if not self._entered:
            await calls.enter(m.Signature(m.MESSAGES, b"", ""))
            self._entered = True
        try:
            while True:
                await waiting.pace()
                seen = waiting.events
                if calls.is_closed:
                    break
                if peer.attention:
                    peer.settle(until_closed=True)
                if mailbox.ready and not ((peer.leaving or peer.is_held) and peer.is_paused()):
                    with peer.lock:
                        frame = mailbox.ready.popleft()
                    return frame.dest, codec.decode(frame.body, frame.buffers)
                if not waiting.spin(seen):
                    calls.resting_task = trio.lowlevel.current_task()
                    await waiting.sleep("waits in messages()")
                    calls.resting_task = None
        except trio.Cancelled:
            self._ended = True
            calls.abandon()
            raise
        self._ended = True
        calls.finish()
        raise StopAsyncIteration

    def __del__(self) -> None:
        if not self._entered or self._ended or self._peer.is_stopping:
            return
        if trio.lowlevel.in_trio_task() and trio.current_effective_deadline() == -math.inf:
            self._peer.calls.abandon()
        else:
            self._peer.calls.cut_short()


@stored_as("phoenix.runtime.jobwide:messages")
def messages() -> AsyncIterable[tuple[Any, Any]]:
    """`P_recv` in a loop that ends when every peer waits in it and nothing is in flight.

    Leaving the loop early ends it on every peer, and drops its remaining messages.
    """
    current("messages")
    return _Messages()
