"""This peer's part of `run_ranks`: one trio task for each rank that lives here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import trio

from phoenix._comm.async_driver import CONTROL, Demultiplexer
from phoenix._ranks import garbage
from phoenix._ranks.quiesce import Quiescer
from phoenix._ranks.rank_task import SETUP, MovableRanks, RankTask, SavedRank, is_rank_class
from phoenix._runtime.current import current
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space import rank_homes
from phoenix._space.vpset import VpSet

_FINISHED_IN_REPORT = 16
_FAILURES_IN_REPORT = 3
# A pause of this many ranks collects garbage only after this many new objects for each rank.
_MANY_RANKS, _OBJECTS_PER_RANK = 256, 100


class RankScheduler(Work):
    """Starts, moves and saves the ranks on this peer, as the runtime asks.

    A rank whose vp this peer holds, and which has no `RankTask` here, has finished.
    """

    def __init__(
        self,
        program: Any,
        args: tuple[Any, ...],
        size: int,
        peers: int,
        cost_parameters: str,
        hosts: Sequence[int] = (),
        splits_at_root: bool = False,
    ) -> None:
        self.units = self._size = size
        self._program = program
        self._args = args
        self._living_in = partial(rank_homes.living_in, size=size)
        homes = [rank_homes.home(rank, size) for rank in range(size)]
        self._demultiplexer = Demultiplexer(
            homes, self._living_in, peers, cost_parameters, hosts, splits_at_root
        )
        self._tasks: dict[int, RankTask] = {}  # by rank
        self._movable = MovableRanks()
        self._occupied = VpSet.empty()  # the vps of the ranks in `_tasks`
        self._changed_homes: set[int] = set()  # where `_occupied` may be out of date
        self._unstarted: list[tuple[RankTask, Callable[[], Awaitable[None]]]] = []
        self._failure: BaseException | None = None
        self._changed = Signal()
        self._is_running = False

    def begin(self, call: Call, vps: VpSet) -> None:
        self._quiescer = Quiescer(call, self._tasks, self._size, self._demultiplexer.groups)
        for rank in self._living_in(vps):
            task = self._add(rank)
            self._unstarted.append((task, partial(task.start, self._program, self._args)))

    async def run(self) -> None:
        observer = current("run_ranks").observer
        observer.count_backlog_with(self._count_unexpected)
        with closing(self._demultiplexer.spill_store), ExitStack() as stack:
            stack.callback(observer.count_backlog_with, lambda: 0)
            stack.callback(self._note_end)
            self._is_running = True
            async with trio.open_nursery() as nursery:
                while self._failure is None:
                    while self._unstarted:
                        task, body = self._unstarted.pop()
                        nursery.start_soon(self._run_rank, task, body, name=f"rank {task.number}")
                        del task, body  # or the rank's state would stay in memory after it left
                    await self.call.wait(self._changed, self._describe_idle_ranks)
                nursery.cancel_scope.cancel()
        raise self._failure

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        if message[0] == CONTROL:
            self._quiescer.deliver(dest, message)
            return
        self._demultiplexer.deliver(dest, message)
        if self._quiescer.is_held:
            self._quiescer.changed()  # the message may have completed a request

    # Moves.

    def busy(self) -> VpSet:
        if changed := self._changed_homes:
            taken = VpSet.of(home for home in changed if home in self._demultiplexer.drivers)
            self._occupied = (self._occupied - VpSet.of(changed)) | taken
            changed.clear()
        if not self._movable.now:
            return self._occupied
        return self._occupied - VpSet.of(task.home for task in self._movable.now)

    def export(self, vps: VpSet) -> list[Any]:
        items = []
        for rank in self._living_in(vps):
            if rank in self._tasks:
                items.append(self._tasks[rank].depart())
                self._remove(self._tasks[rank])
        return items

    def install(self, vps: VpSet, items: list[Any]) -> None:
        for item in items:
            saved = SavedRank(*item)
            task = self._add(saved.endpoint[0])
            task.restore_messages(saved)
            if saved.next_method == SETUP:
                body = partial(task.start, self._program, self._args)
            else:
                # The messages are in the endpoint, and must not be kept in memory twice.
                body = partial(task.resume, self._program, saved._replace(endpoint=(), journal=()))
            self._unstarted.append((task, body))
            self._changed.set()

    # Checkpoints.

    def hold(self, on: bool) -> None:
        is_function = not is_rank_class(self._program)
        if on and is_function and any(task.has_started for task in self._tasks.values()):
            self.call.decline("")  # a plain function has no step boundary at which to stop
        else:
            if on and len(self._tasks) >= _MANY_RANKS and self._is_running:
                garbage.postpone(self, _OBJECTS_PER_RANK * len(self._tasks))
            self._quiescer.hold(on)
            if not on:
                garbage.allow(self)

    def is_at_rest(self) -> bool:
        return self._quiescer.is_at_rest()

    def stalled(self, round: int) -> None:
        self._quiescer.stalled()

    def snapshot(self) -> list[Any]:
        return [task.snapshot() for task in self._tasks.values()]

    # The tasks.

    def _add(self, rank: int) -> RankTask:
        task = RankTask(self.call, self._demultiplexer, rank, self._movable, self._quiescer)
        self._tasks[rank] = task
        self._demultiplexer.attach(task.driver)
        self._changed_homes.add(task.home)
        return task

    def _remove(self, task: RankTask) -> None:
        # A rank can leave and come back, with a new task, before its old task ends.
        if self._tasks.get(task.number) is task:
            del self._tasks[task.number]
            self._demultiplexer.detach(task.driver)
            self._changed_homes.add(task.home)
            self._quiescer.changed()

    async def _run_rank(self, task: RankTask, body: Callable[[], Awaitable[None]]) -> None:
        try:
            await body()
        except (Exception, SystemExit) as error:
            # `run` raises the error, so that the caller sees the error itself and not a group.
            error.add_note(f"raised by rank {task.number} of {self._size}")
            if self._failure is None:
                self._failure = error
            self._changed.set()
        else:
            self._remove(task)
            self._changed.set()  # the rank's result must be sent, and its vp may be wanted
        finally:
            task.driver.stop_posting()

    def _note_end(self) -> None:
        self._is_running = False
        garbage.allow(self)

    def _count_unexpected(self) -> int:
        drivers = self._demultiplexer.drivers.values()
        return sum(driver.endpoint.count_unexpected() for driver in drivers)

    def _describe_idle_ranks(self) -> str:
        """List the finished ranks and failed requests, which a deadlock report would else omit."""
        finished = [rank for rank in self._living_in(self.call.held) if rank not in self._tasks]
        lines = [f"rank {rank} has finished" for rank in finished[:_FINISHED_IN_REPORT]]
        if len(finished) > len(lines):
            lines.append(f"so have {len(finished) - len(lines)} more")
        lines += [
            f"a request of rank {rank} failed with {request.error!r:.200}"
            for rank, task in sorted(self._tasks.items())
            for request in task.driver.unsettled
            if request.error is not None
        ][:_FAILURES_IN_REPORT]
        return ", ".join(lines)
