"""Runs one rank on this peer, from its start or arrival until it finishes or moves away.

Between two steps, at a *boundary*, a rank is only its attributes and its messages. There it can
move to another peer, or pause and be saved. A rank in mid-step can be saved only by its *journal*:
its state at the last boundary, and a log of its messages since.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import trio

from phoenix import _codec as codec
from phoenix._comm.async_driver import WORLD, AsyncDriver, Demultiplexer, StartedRequest
from phoenix._comm.matching import ANY
from phoenix._comm.request import BaseRequest
from phoenix._ranks import state
from phoenix._ranks.comm import Comm
from phoenix._ranks.consistent_cut import RankStatus
from phoenix._ranks.quiesce import Quiescer
from phoenix._ranks.rank import Rank
from phoenix._ranks.replay_journal import Journal
from phoenix._ranks.torch_modes import RankModes
from phoenix._runtime import dropped_coroutines
from phoenix._runtime.current import watch_this_task
from phoenix._runtime.work import Call, Signal
from phoenix.errors import NotSendableError, UsageError

SETUP, STEP, FINISH = "setup", "step", "finish"


class SavedRank(NamedTuple):
    """A rank as it moves or is saved. docs/design/checkpoint-format.md describes the fields.

    It is stored as a plain tuple, without the last field unless the rank was in mid-step.
    """

    endpoint: tuple[Any, ...]
    next_method: str
    steps: int
    attributes: state.PackedAttributes
    open_receives: list[state.SavedReceive]
    journal: tuple[Any, ...] = ()


@dataclass
class MovableRanks:
    """The ranks on this peer that are between steps, and so can be moved to another peer.

    The runtime may move those in `now`. Those in `soon` are wanted for a move, and enter `now`
    together after one turn of trio's scheduler, so that a single move takes them all.
    """

    now: set[RankTask] = field(default_factory=set)
    soon: set[RankTask] = field(default_factory=set)


class RankTask:
    """Calls one rank's `setup`, `step` and `finish`, and stops between them when it is asked to."""

    def __init__(
        self,
        call: Call,
        demultiplexer: Demultiplexer,
        number: int,
        movable: MovableRanks,
        quiescer: Quiescer,
    ) -> None:
        self.driver = AsyncDriver(call, demultiplexer, number, self._on_miss)
        self.number = number
        self.home = self.driver.home
        self.has_started = False
        self._call = call
        self._movable = movable
        self._quiescer = quiescer
        self._rank: Rank | None = None
        self._modes = RankModes()
        self._next = SETUP
        self._steps = 0
        self._has_departed = False
        self._journal: Journal | None = None
        self._is_slow = False  # it made a checkpoint fail, so it now journals every step
        self._allowed_steps = 0  # that it may take although a checkpoint is wanted
        self._released = Signal()
        self._has_polled = False  # since the last survey, it went on without a message
        self._holds_its_requests: bool | None = None  # caches `state.holds_open_requests`

    # Running.

    async def start(self, program: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Run the rank from its beginning."""
        dropped_coroutines.watch()
        self._modes.begin()
        comm = Comm(self.driver.open())
        await self._pause_if_held()
        self.has_started = True
        if not is_rank_class(program):
            await self._report(await _call(program, comm, *_private_copies(args)))
            return
        self._begin_journal(self._call.recovering)
        self._rank = program()
        self._rank.comm = comm
        await _call(self._rank.setup, *_private_copies(args))
        dropped_coroutines.check()
        self._next = STEP
        state.pack(self._rank, self.driver)  # to fail early if the rank could never move
        await self._at_boundary()
        await self._run_steps()

    async def resume(self, kind: type[Rank], saved: SavedRank) -> None:
        """Go on with a rank that has moved here, or that a checkpoint held.

        The rank takes a step before it can move again, so no amount of moving can stop progress.
        """
        self.has_started = True
        self._next, self._steps = saved.next_method, saved.steps
        dropped_coroutines.watch()
        modes = saved.attributes.get(state.TORCH_MODES)
        requests = [state.start_again(self.driver, receive) for receive in saved.open_receives]
        self._rank = state.unpack(kind, saved.attributes, self.driver, requests)
        self._modes.begin(modes and state.unpack_value(modes))
        saved.attributes.clear()
        requests.clear()
        await _call(self._rank.arrived)
        dropped_coroutines.check()
        self._end_journal()
        await self._pause_if_held()
        self._begin_journal(self._quiescer.with_journals or self._next == FINISH)
        await self._run_steps()

    async def _run_steps(self) -> None:
        task, call = self.driver.task, self._call
        while self._rank is not None and self._next == STEP:
            started, waited_before_s = perf_counter(), task.waited_s
            again = await _call(self._rank.step)
            computed_s = perf_counter() - started - (task.waited_s - waited_before_s)
            dropped_coroutines.check()
            if not isinstance(again, bool | np.bool_):
                raise UsageError(
                    f"{type(self._rank).__qualname__}.step returned {again!r:.60}; "
                    "it must return True to be called again, or False to finish"
                )
            self._steps += 1
            if self._steps == 1:
                state.pack(self._rank, self.driver)  # the first step often adds attributes
            await call.computed(1, max(computed_s, 0.0))
            if again:
                await self._at_boundary()
            else:
                # A collective in `finish` may wait for ranks that have many steps to go, so
                # `finish` needs a journal if checkpoints are to be taken meanwhile.
                self._next = FINISH
                self._end_journal()
                self._begin_journal(call.recovering)
        if self._rank is not None:
            await self._report(await _call(self._rank.finish))

    async def _at_boundary(self) -> None:
        """Offer the rank for a move between two steps, and pause it if a checkpoint is wanted.

        A rank with an open request or a journal is not offered. If the runtime does not take the
        rank at this safe point, the rank goes on. It must not wait for a move, because other ranks
        may need messages from its next step to finish their own.
        """
        call, quiescer = self._call, self._quiescer
        is_recovering = call.recovering
        if is_recovering:
            self._end_journal()
        if not self.driver.has_open_requests and self._journal is None:
            if self.home in call.wanted:
                await self._become_movable_together()
            else:
                self._movable.now.add(self)
        await call.safe_point()
        if quiescer.is_held:
            self._holds_its_requests = None
            await self._pause_if_held()
        self._movable.now.discard(self)
        if is_recovering and self._rank is not None:
            self._end_journal()
            self._begin_journal(quiescer.with_journals or self._is_slow or not self._steps)

    async def _become_movable_together(self) -> None:
        """Mark this rank as movable, after yielding once so that other ranks can end their steps.

        Ranks that were woken at the same time thus go in one move.
        """
        movable = self._movable
        movable.soon.add(self)
        await trio.lowlevel.checkpoint()
        movable.now.update(movable.soon)
        movable.soon.clear()

    async def _report(self, result: Any) -> None:
        """Send the finished rank's result, with what `run_ranks` needs for its final checks."""
        dropped_coroutines.check()
        await self.driver.settle()
        try:
            codec.encode(result)
        except NotSendableError as error:
            raise NotSendableError(f"the result of rank {self.number}: {error}") from None
        if self._journal is not None:
            self._journal.check_repeated()
        endpoint = self.driver.endpoint
        self._call.report(self.number, (result, endpoint.summaries(), endpoint.balance()))
        # The task and its driver refer to each other, so their memory is freed by hand.
        endpoint.discard()
        self._set_journal(None)
        self._rank = None

    # Moving.

    def depart(self) -> tuple[Any, ...]:
        """Remove the rank for a move, and return the fields of its `SavedRank`. Its task ends."""
        attributes = self._pack()
        self._rank, self._has_departed = None, True
        self._movable.now.remove(self)
        self._quiescer.unpaused(self)
        self._released.set()
        # Posted to the rank's own vp, these follow the rank without all being in memory at once.
        for message in self.driver.evict_spilled():
            self._call.post(self.home, message)
        return self.driver.endpoint.export(), self._next, self._steps, attributes, []

    def restore_messages(self, saved: SavedRank) -> None:
        """Rebuild the endpoint of a rank that has come here, before any new message reaches it."""
        received = []
        if saved.journal:
            # The journal copies the saved rank first, since restoring lets the endpoint change it.
            journal = Journal(self.number, saved[:-1])
            received = journal.replay(saved.journal)
            self._set_journal(journal)
        self.driver.endpoint.restore(saved.endpoint)
        for message in received:
            self.driver.deliver(message)

    # Checkpoints.

    @property
    def has_journal(self) -> bool:
        return self._journal is not None and self._journal.is_usable

    def is_savable(self) -> bool:
        """Whether the rank can be saved as it is, without a journal."""
        return self in self._quiescer.paused and self._is_self_contained()

    def stays_savable(self) -> bool:
        """Whether the rank, which has paused, can be saved whatever messages reach it meanwhile."""
        return not self.driver.has_open_requests and self._is_self_contained()

    def snapshot(self) -> tuple[Any, ...]:
        """The fields of a `SavedRank`, for a checkpoint. The rank is unchanged."""
        if self.is_savable():
            return self._save()
        assert self._journal is not None
        return self._journal.export(self._steps + 1)

    def allow(self, steps: int) -> None:
        """Let the rank take `steps` more steps before it pauses for the checkpoint.

        If no checkpoint is wanted any more, the rank resumes whatever `steps` is.
        """
        self._allowed_steps = steps
        if steps or not self._quiescer.is_held:
            self._quiescer.unpaused(self)
            self._released.set()

    def catch_up(self, least: int, steps: int) -> None:
        """Let the rank go on until it has taken `steps` in all, if it has already taken `least`."""
        if least <= self._steps < steps:
            is_in_step = self not in self._quiescer.paused
            self.allow(steps - self._steps - is_in_step)

    def journal_every_step(self) -> None:
        self._is_slow = True

    def status(self) -> RankStatus:
        """Report the rank's progress and whom it waits for, for the checkpoint's `CutSearch`."""
        is_paused = self in self._quiescer.paused
        status = RankStatus(self.number, self._steps, is_paused, self.is_savable())
        if not status.is_savable:
            status.has_journal = self.has_journal
            status.has_sent = bool(self._journal and self._journal.sent)
            status.is_polling, status.is_slow = self._has_polled, self._is_slow
            status.needs, status.needs_any = _awaited_ranks(self.driver, is_paused)
        self._has_polled = False
        return status

    def _on_miss(self) -> None:
        if self._quiescer.is_held:
            self._has_polled = True
            self._quiescer.polled()

    async def _pause_if_held(self) -> None:
        quiescer = self._quiescer
        while quiescer.is_held and not self._allowed_steps and not self._has_departed:
            quiescer.pause(self)
            await self._call.wait(self._released, "")
        self._allowed_steps = max(self._allowed_steps - 1, 0)

    def _is_self_contained(self) -> bool:
        """Whether `_save` would capture the whole rank, which must be between steps.

        It would not if the rank has yet to repeat messages that it sent before a crash, or has an
        open request that cannot be restarted. Only receives and probes can be, and only if the
        rank's attributes hold them.
        """
        if self._journal is not None and self._journal.due:
            return False
        if self._rank is None or not self.driver.has_open_requests:
            return True
        if state.open_receives(self.driver) is None:
            return False
        if self._holds_its_requests is None:
            self._holds_its_requests = state.holds_open_requests(self._rank, self.driver)
        return self._holds_its_requests

    def _save(self) -> tuple[Any, ...]:
        driver = self.driver
        receives = state.open_receives(driver) or {}
        packed = {} if self._rank is None else self._pack(list(receives))
        return driver.endpoint.snapshot(), self._next, self._steps, packed, list(receives.values())

    def _pack(self, receives: Sequence[BaseRequest] = ()) -> state.PackedAttributes:
        assert self._rank is not None
        packed = state.pack(self._rank, self.driver, receives)
        if modes := self._modes.save():
            packed[state.TORCH_MODES] = state.pack_value(modes)
        return packed

    def _begin_journal(self, is_wanted: bool) -> None:
        """Start logging the next step, if `is_wanted` and the rank's present state can be saved."""
        if is_wanted and self._journal is None:
            # State that cannot be saved is an error only when a checkpoint or a move needs it.
            with suppress(UsageError, MemoryError):
                if self._is_self_contained():
                    self._set_journal(Journal(self.number, self._save()))
        if self._journal is not None:
            # Stores and the messages of vps are saved as they are at the checkpoint, so a step that
            # has used them cannot be run again.
            watch_this_task(self._journal.invalidate)

    def _end_journal(self) -> None:
        """Drop the log of the last step, unless the rank still cannot be saved without it."""
        self._holds_its_requests, self._has_polled = None, False
        if (journal := self._journal) is not None:
            if self._steps >= journal.due_in_step:
                journal.check_repeated()
            if not journal.due and (not journal.is_usable or self._is_self_contained()):
                self._set_journal(None)
                watch_this_task(None)

    def _set_journal(self, journal: Journal | None) -> None:
        self._journal = journal
        self.driver.set_message_log(journal)


def is_rank_class(program: Any) -> bool:
    return isinstance(program, type) and issubclass(program, Rank)


def _awaited_ranks(driver: AsyncDriver, is_paused: bool) -> tuple[list[int], list[str]]:
    """Return the ranks that a rank waits for, as `RankStatus.needs` and `RankStatus.needs_any`.

    A receive that was started and that nobody waits for counts only if there is no other wait, and
    not at all in a paused rank. A running rank with no known wait might need any rank.
    """
    contexts = driver.endpoint.contexts.values()
    waits = [
        (context, channel.awaited_rank)
        for context in contexts
        for channel in context.collectives.open.values()
    ]
    background_waits = waits[:0]
    for context in () if is_paused else contexts:
        for receive in context.matcher.posted:
            is_idle = isinstance(receive.wakeup, StartedRequest) and not receive.wakeup.waiters
            source = None if receive.source is ANY else receive.source
            (background_waits if is_idle else waits).append((context, source))
    needs: list[int] = []
    groups: list[str] = []
    for context, source in waits or background_waits:
        if source is not None:
            needs.append(context.members[source])
        else:
            groups.append(context.id)
    return needs, groups if needs or groups or is_paused else [WORLD]


def _call(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    coroutine = function(*args)
    if not inspect.isawaitable(coroutine):
        name = getattr(function, "__qualname__", repr(function))
        raise UsageError(f"{name} must be defined with `async def`")
    return coroutine


def _private_copies(arguments: tuple[Any, ...]) -> list[Any]:
    """Copy the arguments of `run_ranks` for one rank, keeping what their objects share.

    If ranks on one peer shared a mutable argument, results would depend on their placement.
    Functions are not copied, any more than globals are, and unsendable arguments cannot be.
    """
    copied = [
        index
        for index, argument in enumerate(arguments)
        if not inspect.isroutine(argument) and _is_sendable(argument)
    ]
    copies = dict(zip(copied, codec.copy([arguments[index] for index in copied]), strict=True))
    return [copies.get(index, argument) for index, argument in enumerate(arguments)]


def _is_sendable(value: object) -> bool:
    try:
        codec.encode(value)
    except NotSendableError:
        return False
    return True
