"""The job-wide calls `once`, `gather` and `messages`, and `perform`, which runs any `Work`."""

import inspect
import math
import pprint
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

import trio

from phoenix import _codec as codec
from phoenix._api import hooks, messaging
from phoenix._codec.exceptions import unpack_exception
from phoenix._codec.fingerprint import describe, fingerprint
from phoenix._codec.packed_value import unpack
from phoenix._protocol import messages as m
from phoenix._protocol.leader.checkpoints import ONCE
from phoenix._runtime.current import current, current_using_state, watch_this_task
from phoenix._runtime.peer import Peer
from phoenix._runtime.stores import Stores
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as
from phoenix._transport.frame import TO_EACH, Frame

Result = TypeVar("Result")

# A stopping job waits this long for `once` to end, before it settles for running it again.
_ONCE_PATIENCE_S = 1.0
_LOGGING_FUNCTIONS = ("debug", "info", "warning", "error", "exception", "critical", "log")


async def perform(
    name: str, arguments: object, work: Work, total: int, *, only_shows: bool = False
) -> list[Any]:
    """Make a job-wide call in which `work` does this peer's part, and return all the results.

    The call ends when the weights that all peers have passed to `Call.report` add up to `total`.
    Every peer then gets the reported values in the order of their keys, or the same exception. A
    peer that replays the call gets those from the result log, and never touches `work`. `name` and
    `arguments` must be the same on all peers. With `only_shows`, that holds only for the first
    argument, which is a function that shows the others.
    """
    peer = current(name)
    shown = ", ".join(map(describe, arguments if isinstance(arguments, tuple) else [arguments]))
    signature = m.Signature(name, fingerprint(arguments), shown, total, only_shows)
    outcome = await peer.make_call(work, signature)
    if outcome.error is not None:
        raise unpack_exception(unpack(outcome.error))
    return [unpack(value) for value in outcome.values]


def next_call_number() -> int:
    """The number of the next job-wide call, which is the same on every peer, joiners too."""
    return current("a job-wide call").calls.finished


def is_inherited_call() -> bool:
    """Whether the first release has made the next job-wide call, in a checkpoint that was resumed.

    An operation that has gained a call since then must leave that out, or it would not replay.
    """
    peer = current("a job-wide call")
    return peer.calls.finished < peer.membership.settings.inherited_calls


async def _result_of(fn: Callable[..., Any], *args: object) -> Any:
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


def _check_callable(fn: object, call: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{call} takes a function, not {type(fn).__name__}; pass it without calling it"
        )


def _only_shows(fn: object) -> bool:
    """Whether `fn` does nothing but show its arguments, as `print` does."""
    while isinstance(fn, partial):
        fn = fn.func
    name, owner = getattr(fn, "__name__", None), getattr(fn, "__self__", None)
    if owner is sys.stdout or owner is sys.stderr:
        return name == "write"
    if getattr(fn, "__module__", None) == "logging":
        return name in _LOGGING_FUNCTIONS
    return any(fn is each for each in (print, pprint.pprint, pprint.pp, messaging.log))


class _Once(Work):
    """One peer's part in `once`. Only the peer that led when the call opened runs the function.

    No checkpoint can save a function that is half done. But a job that is stopping may take one
    from which the function runs again, provided that it has not yet used stores or messages.
    """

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
    work = _Once(fn, args)
    [result] = await perform(ONCE, (fn, *args), work, total=1, only_shows=_only_shows(fn))
    return result


class _Gather(Work):
    """One peer's part in `gather`: calls the function on each interval of vps that it gets."""

    def __init__(self, stores: Stores, fn: Callable[[VpSet], Any]) -> None:
        self._stores, self._fn = stores, fn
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
                with self._stores.lending(part := VpSet.range(lo, hi)):
                    self.call.report(lo, await _result_of(self._fn, part), hi - lo)
                await self.call.safe_point()
            await self.call.wait(self._arrived, "waits for the other peers' parts of gather")

    def busy(self) -> VpSet:
        return self._stores.lent

    def export(self, vps: VpSet) -> list[Any]:
        unstarted = VpSet.from_intervals(self._parts)
        self._parts = (unstarted - vps).intervals()[::-1]
        return [unstarted & vps]

    def hold(self, on: bool) -> None:
        self._is_held = on
        self._arrived.set()

    def snapshot(self) -> list[Any]:
        """Return a single item: the vps on which the function has yet to be called."""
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
    """Call `fn(vps)` on every peer, for each interval of its vps, and return all the results.

    Each vp is in exactly one interval. Every peer gets the same list, in vp order.
    """
    _check_callable(fn, "gather")
    return await perform("gather", (fn,), _Gather(current("gather").stores, fn), total=SPACE)


class _Messages:
    """What `messages()` returns. Each `async for` over it is one job-wide call."""

    def __init__(self, batches: bool) -> None:
        self._batches = batches

    def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]:
        # Only the loop refers to this object, so it is freed when the loop is left.
        loop = _MessageLoop(current_using_state("messages"), self._batches)
        return hooks.HookedIterator("messages", loop) if hooks.HOOKS else loop

    def __iter__(self) -> NoReturn:
        raise TypeError("messages() is for a loop: async for dest, msg in phoenix.messages()")

    __await__ = __iter__


class _MessageLoop:
    """The iterator of one `messages()` loop. Python tells it of a `break` only by freeing it."""

    def __init__(self, peer: Peer, batches: bool) -> None:
        self._peer = peer
        self._entered = False
        self._ended = False
        self._as_batch: Callable[[Frame], tuple[Any, Any]] | None = None
        if batches:
            from phoenix._api.batches import as_batch  # only now, since it loads NumPy

            self._as_batch = as_batch

    def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]:
        return self

    async def __anext__(self) -> tuple[Any, Any]:
        peer = self._peer
        calls, waiting, mailbox = peer.calls, peer.waiting, peer.mailbox
        if self._ended:
            raise StopAsyncIteration
        if not self._entered:
            await peer.enter_call(m.Signature(m.MESSAGES, b"", ""))
            self._entered = True
        try:
            while True:
                await waiting.pace()
                seen = waiting.events
                if calls.is_closed:
                    break
                if waiting.safe_point_is_due:
                    peer.settle(until_closed=True)
                may_pause = peer.membership.is_leaving or peer.checkpointer.attempt
                if mailbox.ready.count and not (may_pause and self._is_paused()):
                    with peer.lock:
                        frame = mailbox.ready.popleft()
                        if frame.buffers and frame.dest == TO_EACH:
                            if self._as_batch is None:
                                return mailbox.first_of(frame)
                            frame = mailbox.with_following(frame)
                    if self._as_batch is not None:
                        return self._as_batch(frame)
                    return frame.dest, codec.decode(frame.body, frame.buffers)
                if peer.is_stopping:
                    await peer.unwind()
                if not waiting.spin(seen):
                    waiting.set_resting_task(trio.lowlevel.current_task())
                    await waiting.sleep("waits in messages()")
                    waiting.set_resting_task(None)
        except trio.Cancelled:
            self._ended = True
            calls.abandon()
            raise
        self._ended = True
        peer.finish_call()
        raise StopAsyncIteration

    def _is_paused(self) -> bool:
        """Whether to withhold the next message: during a checkpoint, or as this peer leaves."""
        migration, is_held = self._peer.migration, bool(self._peer.checkpointer.attempt)
        return (is_held and not migration.pins) or migration.must_stay_at_safe_point()

    def __del__(self) -> None:
        if not self._entered or self._ended or self._peer.is_stopping:
            return
        if trio.lowlevel.in_trio_task() and trio.current_effective_deadline() == -math.inf:
            self._peer.calls.abandon()
        else:
            self._peer.calls.cut_short()


@stored_as("phoenix.runtime.jobwide:messages")
def messages(*, batches: bool = False) -> AsyncIterable[tuple[Any, Any]]:
    """Yield `(dest, msg)` as `P_recv` does, until all peers are idle and nothing is in flight.

    With `batches`, yield `(vps, values)` as `P_recv_many` does. Leaving the loop early ends it on
    every peer, and drops its remaining messages.
    """
    current("messages")
    return _Messages(batches)
