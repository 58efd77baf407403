"""One rank's stay on this peer: from its start or arrival, to its end or departure."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
import trio

from phoenix import _codec as codec
from phoenix._ranks import state, waits
from phoenix._ranks.comm import Comm
from phoenix._ranks.cut import Status
from phoenix._ranks.journal import Journal
from phoenix._ranks.link import Seat
from phoenix._ranks.muster import Muster
from phoenix._ranks.rank import Rank
from phoenix._runtime.current import watch_this_task
from phoenix._runtime.work import Signal
from phoenix.errors import NotSendableError, UsageError

# A rank, as it moves or is saved; docs/design/checkpoint-format.md gives the fields:
# (endpoint, the method that it runs next, steps taken, attributes, open receives[, journal])
Item: TypeAlias = tuple[Any, ...]
SETUP, STEP, FINISH = "setup", "step", "finish"


class Resident:
    def __init__(
        self, seat: Seat, resting: set[Resident], gathering: set[Resident], muster: Muster
    ) -> None:
        """The rank is in `resting` while `depart` may take it away, and `gathering` just before."""
        self.seat = seat
        self.number = seat.endpoint.rank
        self.home = seat.switchboard.homes[self.number]
        self.has_started = False
        self.is_slow = False  # keeps a journal of every step
        self._resting, self._gathering = resting, gathering
        self._muster = muster
        self._next = SETUP
        self._steps = 0
        self._rank: Rank | None = None
        self._has_departed = False
        self._allowed = 0  # steps that it may take in spite of a hold
        self._released = Signal()
        self._has_polled = False
        self._holds_its_requests: bool | None = None
        seat.endpoint.on_miss = self._missed

    async def start(self, program: Callable[..., Any], args: tuple[Any, ...]) -> None:
        comm = Comm(self.seat.world())
        await self._stand_by()
        self.has_started = True
        if not is_rank_class(program):
            await self._report(await _call(program, comm, *map(_private, args)))
            return
        self._begin_journal(self.seat.call.recovering)
        self._rank = program()
        self._rank.comm = comm
        await _call(self._rank.setup, *map(_private, args))
        self._next = STEP
        state.pack(self._rank, self.seat)
        await self._rest()
        await self._step_on()

    async def resume(self, kind: type[Rank], item: Item) -> None:
        """A step follows every arrival, so that no amount of moving can stop progress."""
        self.has_started = True
        _, self._next, self._steps, packed, receives = item[:5]
        requests = [waits.post_again(self.seat, receive) for receive in receives]
        self._rank = state.unpack(kind, packed, self.seat, requests)
        packed.clear()
        requests.clear()
        await _call(self._rank.arrived)
        self._end_journal()
        await self._stand_by()
        self._begin_journal(self._muster.with_journals or self._next == FINISH)
        await self._step_on()

    def depart(self) -> Item:
        """Everything that the rank is, as one sendable value. Its task here then ends."""
        assert self._rank is not None
        packed = state.pack(self._rank, self.seat)
        self._rank, self._has_departed = None, True
        self._resting.remove(self)
        self._muster.standing.discard(self)
        self._released.set()
        # As waiting messages of its vp, these follow the rank without all being in memory at once.
        for message in self.seat.endpoint.turn_back():
            self.seat.call.post(self.home, message)
        return self.seat.endpoint.export(), self._next, self._steps, packed, []

    # For checkpoints.

    @property
    def has_journal(self) -> bool:
        journal = self.seat.endpoint.journal
        return journal is not None and journal.is_usable

    def is_savable(self) -> bool:
        return self in self._muster.standing and self._is_clean()

    def snapshot(self) -> Item:
        if self.is_savable():
            return self._item()
        journal = self.seat.endpoint.journal
        assert journal is not None
        return journal.export(self._steps + 1)

    def allow(self, steps: int) -> None:
        """Take this many steps in spite of a hold, or all if it has ended."""
        self._allowed = steps
        if steps or not self._muster.is_held:
            self._muster.standing.discard(self)
            self._released.set()

    def status(self) -> Status:
        status = Status(self.number, self._steps, self in self._muster.standing, self.is_savable())
        if not status.is_savable:
            journal = self.seat.endpoint.journal
            status.has_journal, status.has_sent = self.has_journal, bool(journal and journal.sent)
            status.is_polling, status.is_slow = self._has_polled, self.is_slow
            status.needs, status.needs_any = waits.awaited(self.seat, status.stands_by)
        self._has_polled = False
        return status

    def _missed(self) -> None:
        if self._muster.is_held:
            self._has_polled = True
            self._muster.polled()

    def _is_clean(self) -> bool:
        """At a boundary: whether `_item` would be all that there is to the rank."""
        journal = self.seat.endpoint.journal
        if journal is not None and journal.due:
            return False
        if self._rank is None or not self.seat.requests.any_open:
            return True
        if waits.open_receives(self.seat) is None:
            return False
        if self._holds_its_requests is None:
            self._holds_its_requests = state.holds_open_requests(self._rank, self.seat)
        return self._holds_its_requests

    def _item(self) -> Item:
        receives = waits.open_receives(self.seat) or {}
        packed = {} if self._rank is None else state.pack(self._rank, self.seat, list(receives))
        endpoint = self.seat.endpoint.snapshot()
        return endpoint, self._next, self._steps, packed, list(receives.values())

    async def _stand_by(self) -> None:
        muster = self._muster
        while muster.is_held and not self._allowed and not self._has_departed:
            muster.standing.add(self)
            muster.changed()
            await self.seat.call.wait(self._released, "")
        self._allowed = max(self._allowed - 1, 0)

    def _begin_journal(self, is_wanted: bool) -> None:
        endpoint = self.seat.endpoint
        if is_wanted and endpoint.journal is None:
            # State that cannot be saved is an error only when a checkpoint or a move needs it.
            with suppress(UsageError):
                if self._is_clean():
                    endpoint.journal = Journal(self.number, self._item())
        if endpoint.journal is not None:
            # Stores and the messages of vps are saved as they are at the checkpoint, so a step that
            # has used them cannot be run again.
            watch_this_task(endpoint.journal.spoil)

    def _end_journal(self) -> None:
        """At a boundary. The journal goes on if the rank cannot be saved here."""
        self._holds_its_requests, self._has_polled = None, False
        endpoint = self.seat.endpoint
        if (journal := endpoint.journal) is not None:
            if self._steps >= journal.due_in_step:
                journal.check_repeated()
            if not journal.due and (not journal.is_usable or self._is_clean()):
                endpoint.journal = None
                watch_this_task(None)

    # Its life.

    async def _step_on(self) -> None:
        port, call = self.seat.port, self.seat.call
        while self._rank is not None and self._next == STEP:
            port.waited_s = 0.0
            started = perf_counter()
            again = await _call(self._rank.step)
            computed_s = perf_counter() - started - port.waited_s
            if not isinstance(again, bool | np.bool_):
                raise UsageError(
                    f"{type(self._rank).__qualname__}.step returned {again!r:.60}; "
                    "it must return True to be called again, or False to finish"
                )
            self._steps += 1
            if self._steps == 1:
                state.pack(self._rank, self.seat)
            await call.computed(1, max(computed_s, 0.0))
            if again:
                await self._rest()
            else:
                # A collective in `finish` may wait for ranks that have far to go.
                self._next = FINISH
                self._end_journal()
                self._begin_journal(call.recovering)
        if self._rank is not None:
            await self._report(await _call(self._rank.finish))

    async def _rest(self) -> None:
        """Offer to move, but never wait to: others may need this rank to reach their own rest."""
        seat, muster = self.seat, self._muster
        is_recovering = seat.call.recovering
        if is_recovering:
            self._end_journal()
        if not seat.requests.any_open and seat.endpoint.journal is None:
            if self.home in seat.call.wanted:
                await self._rest_together()
            else:
                self._resting.add(self)
        await seat.call.safe_point()
        if muster.is_held:
            self._holds_its_requests = None
            await self._stand_by()
        self._resting.discard(self)
        if is_recovering and self._rank is not None:
            self._end_journal()
            self._begin_journal(muster.with_journals or self.is_slow or not self._steps)

    async def _rest_together(self) -> None:
        """Let the ranks that were woken with this one end their steps, so all go in one move."""
        self._gathering.add(self)
        await trio.lowlevel.checkpoint()
        self._resting |= self._gathering
        self._gathering.clear()

    async def _report(self, result: Any) -> None:
        await self.seat.requests.settle()
        try:
            codec.encode(result)
        except NotSendableError as error:
            raise NotSendableError(f"the result of rank {self.number}: {error}") from None
        endpoint = self.seat.endpoint
        if endpoint.journal is not None:
            endpoint.journal.check_repeated()
        ledgers = endpoint.ledgers
        summaries = {name: (ledger.rank, ledger.summary()) for name, ledger in ledgers.items()}
        self.seat.call.report(self.number, (result, summaries, endpoint.balance()))
        endpoint.discard()


def is_rank_class(program: Any) -> bool:
    return isinstance(program, type) and issubclass(program, Rank)


def _call(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    coroutine = function(*args)
    if not inspect.isawaitable(coroutine):
        name = getattr(function, "__qualname__", repr(function))
        raise UsageError(f"{name} must be defined with `async def`")
    return coroutine


def _private(argument: Any) -> Any:
    """Ranks that share a peer must not share an argument, or results would depend on placement."""
    try:
        return codec.copy(argument)
    except NotSendableError:
        return argument
