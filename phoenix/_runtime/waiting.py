"""How tasks wait: briefly by polling the transport themselves, and then asleep in trio.

A switch between trio's tasks costs as much as a whole small message. So a task that waits first
spins on the transport, if nothing else could use the core, and tasks yield to trio only once in
each time slice. Most waits are also safe points, at which vps may come and go.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import perf_counter
from typing import NamedTuple, TypeAlias

import trio
from trio.lowlevel import Task, checkpoint, checkpoint_if_cancelled

from phoenix._runtime.busy_meter import Meter
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.trio_compat import waits_for_children
from phoenix._transport.interface import PendingSend, SendsWritten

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
    """What is known of a task that sleeps in `Waiting.sleep`."""

    why: Why
    at_safe_point: bool
    signal: Signal | None


class Waiting:
    """The sleeping tasks of one peer, and the count of events that wakes them.

    A task that sleeps without a signal is woken by every event. Of the tasks that sleep on a
    signal, only one is woken: it delivers the call's messages for all of them, and that sets the
    signals. So a thousand ranks on one peer do not all wake for each message.
    """

    def __init__(
        self, dispatcher: Dispatcher, meter: Meter, time_slice_s: float, settle: Callable[[], None]
    ) -> None:
        """`settle` does the work of a safe point."""
        self.events = 0  # counts whatever a waiting task may care about
        self.wakings = 0
        self.sleepers: dict[Task, Sleeper] = {}
        self.yield_at = -math.inf  # when the running task's time slice ends
        self.spin_s = 0.0  # how long to poll before sleeping
        self.safe_point_is_due = False  # the next safe point has something to do
        self.resting_task: Task | None = None  # waits for the whole job to be quiescent
        self.settle = settle
        self._lock, self._poll = dispatcher.lock, dispatcher.poll
        self._meter, self._slice_s = meter, time_slice_s
        self._thread = get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._unsignalled: dict[Task, None] = {}  # the sleepers that have no signal
        self._woken = 0  # tasks that are woken, and not yet running
        self._is_attended = False  # a task that delivers the call's messages is about to look
        self._wake_is_due = False
        self._was_alone = False  # no other task could run, when trio was last asked
        self._may_be_resting = trio.Event()
        dispatcher.on(SendsWritten, self.on_sends_written)

    @property
    def is_calm(self) -> bool:
        """Whether every sleeping task has seen every event."""
        return not (self._wake_is_due or self._woken)

    def allow_spinning(self, spin_s: float) -> None:
        self.spin_s = spin_s

    # Waking.

    def notify(self) -> None:
        """Wake the tasks that wait for something to change. Any thread may call this."""
        self.events += 1
        if get_ident() == self._thread:
            if self._unsignalled or (self.sleepers and not self._is_attended):
                self._wake()
        elif not self._wake_is_due:
            self._wake_is_due = True
            self.on_trio_thread(self._wake)

    def on_sends_written(self, peer: int, event: SendsWritten) -> None:
        self.notify()

    def request_safe_point(self) -> None:
        """Have the next safe point call `settle`, and wake the tasks that wait at one."""
        self.safe_point_is_due = True
        self.notify()

    def set_safe_point_due(self, is_due: bool) -> None:
        """Say whether the next safe point must call `settle`, without waking any task."""
        self.safe_point_is_due = is_due

    def on_trio_thread(self, action: Callable[[], None]) -> None:
        """Run `action` now if this is trio's thread, and otherwise as soon as that is free."""
        if get_ident() == self._thread:
            action()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(action)

    def resume(self, task: Task) -> None:
        self._forget(task)
        self._woken += 1
        trio.lowlevel.reschedule(task)

    def hand_over(self) -> None:
        """The task that was woken to deliver messages has been cancelled, so wake another."""
        self._is_attended = False
        self.notify()

    # Waiting.

    async def pace(self, attending: bool = False) -> None:
        """Honour cancellation, and let other tasks run once in each time slice.

        `attending`: the caller delivers the call's messages next, so no other task need be woken.
        """
        if perf_counter() < self.yield_at:
            await checkpoint_if_cancelled()
        else:
            self._is_attended |= attending
            await checkpoint()
            if attending:
                self._is_attended = False
            self.yield_at = perf_counter() + self._slice_s

    async def until(self, done: Callable[[], object], why: Why, *, safe: bool = True) -> None:
        """Wait until `done()` is true. With `safe`, the wait is a safe point."""
        while True:
            await self.pace()
            seen = self.events
            if safe and self.safe_point_is_due:
                self.settle()
            if done():
                return
            if not self.spin(seen):
                await self.sleep(why, safe=safe)

    async def written(self, sends: list[PendingSend]) -> None:
        """Return when the sends' buffers are free. If cancelled, the frames still go out whole."""
        try:
            for send in sends:
                send.awaited = True
            await self.until(lambda: all(send.written for send in sends), None, safe=False)
        except BaseException:
            with self._lock:
                for send in sends:
                    if not send.written:
                        send.detach()
            raise

    def spin(self, seen: int, attending: bool = False, spins: int = 1) -> bool:
        """Poll while nothing else could use the core. Say whether `events` has passed `seen`.

        It gives up after `spins` times `spin_s` of silence. While bytes of a large frame are
        arriving it goes on, but returns True at the end of the time slice so that other tasks run.
        """
        if self.events != seen:
            return True
        if self._woken or not self.spin_s:
            return False
        lock, poll = self._lock, self._poll
        self._is_attended = attending
        is_timed = False
        try:
            if self._meter.is_on and self._meter.follows_trio:
                is_timed = True
                self._meter.rest()
            # Asking trio whether other tasks can run takes as long as a round trip, so the first
            # poll uses the previous answer.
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
                    has_moved_bytes = poll(True, True)
                if self.events != seen:
                    return True
                now = perf_counter()
                if has_moved_bytes:
                    if now > self.yield_at:
                        return True
                    give_up_at = now + spins * self.spin_s
                elif now > give_up_at:
                    return False
        finally:
            self._is_attended = False
            if is_timed:
                self._meter.wake()

    async def sleep(self, why: Why, *, safe: bool = True, signal: Signal | None = None) -> None:
        """Sleep until `signal` is set, or perhaps just until the next event."""
        task = trio.lowlevel.current_task()
        self.sleepers[task] = Sleeper(why, safe, signal)
        if signal is None:
            self._unsignalled[task] = None
            self.note_activity()
        else:
            signal._sleeper = (self, task)

        def abort(_: object) -> trio.lowlevel.Abort:
            self._forget(task)
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
        self._woken -= 1
        if signal is not None:
            self._is_attended = False
        self.yield_at = perf_counter() + self._slice_s

    # For quiescence and deadlock detection.

    def set_resting_task(self, task: Task | None) -> None:
        self.resting_task = task

    def note_activity(self) -> None:
        """A task has sent or gone to sleep, so a resting peer has a new report to make."""
        if self.resting_task is not None:
            self._may_be_resting.set()

    async def wait_for_activity(self) -> None:
        await self._may_be_resting.wait()
        self._may_be_resting = trio.Event()

    def blocked_tasks(self, root: Task, outer_nurseries: int = 0) -> dict[Task, Why] | None:
        """The sleepers among `root` and its descendants, if all those tasks wait for other peers.

        The answer is None if any of them can go on without another peer. A task that only waits
        for its children counts as blocked. The first `outer_nurseries` of `root` are left out.
        """
        blocked: dict[Task, Why] = {}
        tasks = [(root, outer_nurseries)]
        while tasks:
            task, outer = tasks.pop()
            nurseries = task.child_nurseries[outer:]
            children = [(child, 0) for nursery in nurseries for child in nursery.child_tasks]
            tasks += children
            if (sleeper := self.sleepers.get(task)) is not None:
                if sleeper.why is None:
                    return None
                blocked[task] = sleeper.why
            elif not (children and waits_for_children(task.iter_await_frames())):
                return None
        return blocked if self.is_calm else None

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
        if self.sleepers and not self._is_attended:
            self._is_attended = True
            self.resume(next(reversed(self.sleepers)))
