"""The job-wide call in which a cluster's peers take tasks, until the client has a program to run.

The queue is that of `phoenix.map`, but it is fed by the client, and the results go straight back
there. The client keeps every task until it has ended, so a checkpoint saves none of this.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import trio

from phoenix._api.work_stealing import StealingQueue
from phoenix._cluster import messages as c
from phoenix._cluster.peer.client_link import ClientLink
from phoenix._cluster.peer.task_runner import TaskRunner
from phoenix._codec.packed_value import pack
from phoenix._protocol import messages as m
from phoenix._space.vpset import VpSet

# A task that has run for this long has the others stolen from behind it.
_LONG_S = 0.005
_IDLE_S = 1.0
# After its last task, a peer stays alert for this long, so that a series need not wake it.
_ALERT_S = 0.1


class TaskQueue(StealingQueue):
    """One peer's queue in one epoch. Several threads use it, so the peer's lock guards it."""

    spins = 0  # polling would take the GIL from the task

    def __init__(
        self, link: ClientLink, runner: TaskRunner, on_open: Callable[[], None], *, steals: bool
    ) -> None:
        super().__init__()
        self._link, self._runner, self._on_open, self._steals = link, runner, on_open, steals
        self._peer, self._lock = link.peer, link.peer.lock
        self._is_alert = False  # `run` will look at the queue within `_LONG_S`
        self._dropped: set[int] = set()
        self._long_task: int | None = None  # the last that the client was told of

    # For the service and the runner, with the lock held.

    def add(self, tasks: list[c.SentTask]) -> None:
        self._queue[:0] = tasks[::-1]
        self._runner.wake()

    def take(self) -> c.SentTask | None:
        """Return the next task to run, if any. A leaver starts none."""
        self.stays = False
        while self._queue and self._link.client is not None and not self._is_leaving:
            task: c.SentTask = self._queue.pop()
            if task[1] in self._runner.setups:
                self.stays = True
                if not self._is_alert:
                    self._is_alert = True
                    self._peer.waiting.on_trio_thread(self._changed.set)
                return task
            self._link.send(c.TasksRefused([task[0]]))  # it was stolen, and overtook its set-up
        if self._is_leaving:
            self._peer.waiting.request_safe_point()
        return None

    def drop(self, numbers: set[int]) -> None:
        """Drop these tasks, and also any of them that are on their way from another peer."""
        self._dropped |= numbers
        self._queue[:] = [task for task in self._queue if task[0] not in numbers]

    def give_back(self) -> None:
        """Return the queued tasks to the client. Without one, they move with the last vps."""
        if self._queue and self._link.client is not None:
            self._link.send(c.TasksRefused([task[0] for task in self._queue]))
            self._queue.clear()

    def close_with(self, program: bytes | None) -> None:
        """End this call on every peer, with `program` as its result."""
        self._peer.dispatcher.request(m.CallResults(self.call.number, [(0, 1, pack(program))]))

    # For the runtime.

    async def run(self) -> None:
        with self._lock:
            self.stays = self._runner.running is not None
            self._on_open()
        while True:
            with self._lock:
                self._look_at_queue()
            # The timeout also shows that waiting for the client is no deadlock.
            with trio.move_on_after(_LONG_S if self._is_alert else _IDLE_S):
                await self.call.wait(self._changed, "")

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        with self._lock:
            super().deliver(dest, message)

    def export(self, vps: VpSet) -> list[Any]:
        with self._lock:
            return super().export(vps)

    def install(self, vps: VpSet, items: list[Any]) -> None:
        with self._lock:
            super().install(vps, items)

    @property
    def _is_leaving(self) -> bool:
        return self._peer.membership.is_leaving

    @property
    def _is_in_long_task(self) -> bool:
        runner = self._runner
        return runner.running is not None and perf_counter() >= runner.began_at + _LONG_S

    def _look_at_queue(self) -> None:
        runner = self._runner
        runner.send_outcomes()
        if self._is_in_long_task:
            if runner.running is not None and runner.running != self._long_task:
                self._long_task = runner.running
                self._link.send(c.TaskIsLong(runner.running))
            if self._queue and self._thieves:
                self._share_with_thieves()
            self._is_alert = False  # a request from a thief will wake this task
            return
        if runner.running is None and not self._queue and self._steals and not self._is_leaving:
            self._request_work()
        self._is_alert = perf_counter() < runner.began_at + _ALERT_S

    def _receive(self, items: list[Any]) -> None:
        items = [task for task in items if task[0] not in self._dropped]
        super()._receive(items)
        if self._is_leaving:
            self.give_back()
        elif items:
            self._link.send(c.TasksTaken([task[0] for task in items]))
            self._runner.wake()

    def _share_with_thieves(self) -> None:
        """Share only what waits behind a long task, since the client balances the rest."""
        self._running = self._is_in_long_task
        if self._running:
            super()._share_with_thieves()
        self._changed.set()
