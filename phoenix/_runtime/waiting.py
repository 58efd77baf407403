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
from phoenix._runtime.trio_compat import cancellation_check, waits_for_children
from phoenix._transport.interface import PendingSend, SendsWritten

# What a task waits for, in a deadlock report. None: for something that needs no other program.
Why: TypeAlias = str | Callable[[], str] | None

# When more tasks than this wait for a turn, their time slices shrink in proportion. Otherwise
# thousands of busy ranks would keep the runtime's own tasks waiting for many seconds.
_FULL_SLICES = 128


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
    """Why a task sleeps in `Waiting.sleep`, whether vps may move meanwhile, and what wakes it."""

    why: Why
    at_safe_point: bool
    signal: Signal | None


class Waiting:
    """Puts one peer's tasks to sleep, and wakes them when something has happened.

    An *event* is anything that a task may be waiting for, such as a message arriving. Every event
    wakes all the tasks that sleep without a `Signal`. The tasks of a job-wide call each sleep on a
    signal, and an event wakes only one of them. That task delivers the call's messages for all of
    them, which sets the signals of those that can go on. So a thousand ranks on one peer do not all
    wake for each message.
    """

    def __init__(
        self, dispatcher: Dispatcher, meter: Meter, time_slice_s: float, settle: Callable[[], None]
    ) -> None:
        """`settle` is the function that a safe point calls to move vps to and from this peer."""
        self.events = 0  # counts whatever a waiting task may care about
        self.wakings = 0
        self.sleepers: dict[Task, Sleeper] = {}
        self.yield_at = -math.inf  # when the running task's time slice ends
        self.spin_s = 0.0  # how long to poll before sleeping
        self.safe_point_is_due = False  # the next safe point has something to do
        self.resting_task: Task | None = None  # waits for the whole job to be quiescent
        self.settle = settle
        self.may_be_cancelled = cancellation_check()
        self._lock, self._poll = dispatcher.lock, dispatcher.poll
        self._meter, self._slice_s = meter, time_slice_s
        self._thread = get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._unsignalled: dict[Task, None] = {}  # the sleepers that have no signal
        self._woken = 0  # tasks that are woken, and not yet running
        self._yielded = 0  # tasks that have used up a time slice, and wait for the next
        self._is_attended = False  # some task is about to deliver the call's messages
        self._wake_is_due = False
        self._was_alone = False  # no other task could run, when trio was last asked
        self._may_be_resting = trio.Event()
        dispatcher.on(SendsWritten, self.on_sends_written)

    @property
    def is_calm(self) -> bool:
        """Whether no task is about to wake: none has been woken, and no wake-up is queued."""
        return not (self._wake_is_due or self._woken)

    def allow_spinning(self, spin_s: float) -> None:
        self.spin_s = spin_s

    # Waking.

    def notify(self) -> None:
        """Count an event, and wake sleeping tasks to look at it. Any thread may call this."""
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
        """Have the program's next safe point check for moves and other pending changes.

        Safe points skip that check (`settle`) unless it is requested. Sleeping tasks are woken,
        since one may be waiting at a safe point already.
        """
        self.safe_point_is_due = True
        self.notify()

    def set_safe_point_due(self, is_due: bool) -> None:
        """Set whether the next safe point checks for moves of vps, without waking any task."""
        self.safe_point_is_due = is_due

    def on_trio_thread(self, action: Callable[[], None]) -> None:
        """Run `action` on trio's thread: at once if the caller is on it, or else soon."""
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
        """Wake another task to deliver a job-wide call's messages, in place of the caller.

        Only one task is woken to deliver for all, so a task that is cancelled must pass that on.
        """
        self._is_attended = False
        self.notify()

    # Waiting.

    async def pace(self, attending: bool = False) -> None:
        """Raise if this task is cancelled, and yield to other tasks if its time slice is over.

        With `attending`, the caller promises to deliver the job-wide call's messages next, so no
        other task is woken to do that meanwhile.
        """
        if perf_counter() < self.yield_at:
            await checkpoint_if_cancelled()
        else:
            self._is_attended |= attending
            self._yielded += 1
            try:
                await checkpoint()
            finally:
                self._yielded -= 1
            if attending:
                self._is_attended = False
            self._begin_time_slice()

    def end_time_slice(self) -> None:
        """Make the running task yield at its next `pace`."""
        self.yield_at = -math.inf

    async def until(self, done: Callable[[], object], why: Why, *, safe: bool = True) -> None:
        """Wait until `done()` is true. With `safe`, vps may move during the wait.

        `why` describes the wait in a deadlock report. If it is None, the task never counts as
        blocked.
        """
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
        """Wait until the transport has finished reading the buffers of `sends`.

        The frames go out whole whatever happens. So a cancellation only ends the wait, and is not
        raised: the program would take that to mean that nothing was sent. Trio raises it again at
        the task's next checkpoint.
        """
        try:
            for send in sends:
                send.awaited = True
            await self.until(lambda: all(send.written for send in sends), None, safe=False)
        except BaseException as error:
            with self._lock:
                for send in sends:
                    if not send.written:
                        send.detach()
            if not isinstance(error, trio.Cancelled):
                raise

    def spin(self, seen: int, attending: bool = False, spins: int = 1) -> bool:
        """Busy-poll the transport for an event, while no other task could use the core.

        Returns True if the `events` counter is no longer `seen`, and False if the caller should
        sleep. Polling stops after `spins * spin_s` seconds of silence. It goes on while the bytes
        of a large frame arrive, but returns True at the end of the time slice so that other tasks
        can run. `attending` is as in `pace`.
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
        """Sleep until `signal` is set or, if there is no signal, until the next event.

        An event may also wake a task whose signal is not set, so the caller must check again. `why`
        and `safe` are as in `until`.
        """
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
        self._begin_time_slice()

    # For quiescence and deadlock detection.

    def set_resting_task(self, task: Task | None) -> None:
        self.resting_task = task

    def note_activity(self) -> None:
        """Prompt the `IdleReporter` to check whether the leader needs a new idle report.

        Call this when a task has sent a message or gone to sleep. It does nothing unless a task is
        waiting for `messages()` or the whole job to end.
        """
        if self.resting_task is not None:
            self._may_be_resting.set()

    async def wait_for_activity(self) -> None:
        await self._may_be_resting.wait()
        self._may_be_resting = trio.Event()

    def blocked_tasks(self, root: Task, outer_nurseries: int = 0) -> dict[Task, Why] | None:
        """Return what `root` and its descendants wait for, if they all wait for other peers.

        Returns None if any of those tasks can go on without another peer. A task that only waits
        for its children counts as blocked, but is not listed. The tasks in the first
        `outer_nurseries` nurseries of `root` are ignored.
        """
        if not self.is_calm:
            return None
        blocked: dict[Task, Why] = {}
        sleepers, tasks = self.sleepers, [root]
        while tasks:
            task = tasks.pop()
            others = len(tasks)
            for nursery in task.child_nurseries[outer_nurseries if task is root else 0 :]:
                tasks += nursery.child_tasks
            if (sleeper := sleepers.get(task)) is not None:
                if sleeper.why is None:
                    return None
                blocked[task] = sleeper.why
            elif not (len(tasks) > others and waits_for_children(task.iter_await_frames())):
                return None
        return blocked if self.is_calm else None

    def _begin_time_slice(self) -> None:
        others = self._yielded + self._woken
        share = 1 if others <= _FULL_SLICES else _FULL_SLICES / others
        self.yield_at = perf_counter() + share * self._slice_s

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
