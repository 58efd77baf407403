"""How tasks wait: briefly by polling the sockets themselves, then asleep in trio."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import trio
from trio.lowlevel import Task, checkpoint, checkpoint_if_cancelled

from phoenix._transport.interface import PendingSend

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

# What a task waits for, in a deadlock report. None: for something that needs no other program.
Why: TypeAlias = str | Callable[[], str] | None


class Signal:
    """A flag that one task can wait for, in `Call.wait`. Use it on trio's thread only."""

    __slots__ = ("_sleeper", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._sleeper: tuple[Waiting, Task] | None = None

    def set(self) -> None:
        self.is_set = True
        if self._sleeper is not None:
            self._sleeper[0].resume(self._sleeper[1])


class Sleeper(NamedTuple):
    why: Why
    at_safe_point: bool
    signal: Signal | None


class Waiting:
    def __init__(self, peer: Peer) -> None:
        self.events = 0  # counts whatever a waiting task may care about
        self.wakings = 0
        self.sleepers: dict[Task, Sleeper] = {}
        self.yield_at = -math.inf
        self.spin_s = 0.0
        self._peer = peer
        self._poll = peer.poll
        self._meter = peer.launch.observer.meter
        self._slice_s = peer.machine.time_slice_s
        self._thread = get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._unsignalled: dict[Task, None] = {}  # every event wakes all of these
        self._woken = 0  # and not yet running
        self._attended = False  # a task that delivers the call's messages is about to look
        self._wake_is_due = False
        self._was_alone = False  # no other task could run, when trio was last asked

    @property
    def is_calm(self) -> bool:
        """Whether every sleeping task has seen every event."""
        return not (self._wake_is_due or self._woken)

    def notify(self) -> None:
        """Something has changed. Any thread may say so."""
        self.events += 1
        if get_ident() == self._thread:
            if self._unsignalled or (self.sleepers and not self._attended):
                self._wake()
        elif not self._wake_is_due:
            self._wake_is_due = True
            self.on_trio_thread(self._wake)

    def on_trio_thread(self, action: Callable[[], None]) -> None:
        if get_ident() == self._thread:
            action()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(action)

    async def pace(self, attending: bool = False) -> None:
        """Honour cancellation, and let other tasks run once in each time slice.

        `attending`: the caller delivers the call's messages next, so no other task need be woken.
        """
        if perf_counter() < self.yield_at:
            await checkpoint_if_cancelled()
        else:
            self._attended |= attending
            await checkpoint()
            if attending:
                self._attended = False
            self.yield_at = perf_counter() + self._slice_s

    async def until(self, done: Callable[[], object], why: Why, *, safe: bool = True) -> None:
        peer = self._peer
        while True:
            await self.pace()
            seen = self.events
            if safe and peer.attention:
                peer.settle()
            if done():
                return
            if not self.spin(seen):
                await self.sleep(why, safe=safe)

    async def written(self, pending_sends: list[PendingSend]) -> None:
        """Return when the parcels' buffers are free. If cancelled, they still go out whole."""
        try:
            for pending in pending_sends:
                pending.awaited = True
            await self.until(lambda: all(each.written for each in pending_sends), None, safe=False)
        except BaseException:
            with self._peer.lock:
                for pending in pending_sends:
                    if not pending.written:
                        pending.detach()
            raise

    def spin(self, seen: int, attending: bool = False, spins: int = 1) -> bool:
        """Poll while nothing else could use the core. Say whether `events` has passed `seen`.

        It gives up after `spins` times `spin_s` of silence.
        """
        if self.events != seen:
            return True
        if self._woken or not self.spin_s:
            return False
        lock, poll = self._peer.lock, self._poll
        self._attended = attending
        is_timed = False
        try:
            if self._meter.is_on and self._meter.follows_trio:
                is_timed = True
                self._meter.rest()
            # Asking trio takes as long as an answer does to come, so one poll goes on old news.
            with lock:
                poll(True, self._was_alone)
            if self.events != seen:
                return True
            self._was_alone = not trio.lowlevel.current_statistics().tasks_runnable
            if not self._was_alone:
                return self.events != seen
            give_up_at = perf_counter() + spins * self.spin_s
            while True:
                with lock:
                    moved_bytes = poll(True, True)
                if self.events != seen:
                    return True
                now = perf_counter()
                if moved_bytes:
                    if now > self.yield_at:
                        return True  # to let other tasks run, and then go on polling
                    give_up_at = now + spins * self.spin_s
                elif now > give_up_at:
                    return False
        finally:
            self._attended = False
            if is_timed:
                self._meter.wake()

    async def sleep(self, why: Why, *, safe: bool = True, signal: Signal | None = None) -> None:
        """Sleep until `signal` is set, or perhaps just until the next event."""
        task = trio.lowlevel.current_task()
        self.sleepers[task] = Sleeper(why, safe, signal)
        if signal is None:
            self._unsignalled[task] = None
            self._peer.watch.poke()
        else:
            signal._sleeper = (self, task)

        def abort(_: object) -> trio.lowlevel.Abort:
            self._forget(task)
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
        self._woken -= 1
        if signal is not None:
            self._attended = False
        self.yield_at = perf_counter() + self._slice_s

    def resume(self, task: Task) -> None:
        self._forget(task)
        self._woken += 1
        trio.lowlevel.reschedule(task)

    def hand_over(self) -> None:
        """A task that was woken to look at events is cancelled instead, so wake another."""
        self._attended = False
        self.notify()

    def _forget(self, task: Task) -> None:
        self.wakings += 1
        signal = self.sleepers.pop(task).signal
        if signal is None:
            del self._unsignalled[task]
        else:
            signal._sleeper = None

    def _wake(self) -> None:
        self._wake_is_due = False
        for task in list(self._unsignalled):
            self.resume(task)
        # Any one task that waits for a signal can deliver for all the others.
        if self.sleepers and not self._attended:
            self._attended = True
            self.resume(next(reversed(self.sleepers)))
