"""The iterator of a `phoenix.steps` loop.

The loop's state is equal on all peers, so each member takes snapshots of it on its own, with no
message. It does so at the top of an iteration, after it has the iteration's item. A replay that
jumps there runs that iteration in full. So the last iteration is never skipped, and a `break` needs
no special case.
"""

import sys
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from itertools import islice
from pathlib import Path
from time import perf_counter, thread_time
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

import trio

from phoenix._api.steps.carried_variables import VariableWatch
from phoenix._api.steps.loop_state import LoopState
from phoenix._codec.fingerprint import fingerprint
from phoenix._protocol import messages as m
from phoenix._runtime.current import current
from phoenix._runtime.peer import Peer
from phoenix._tags import stored_as
from phoenix.errors import UsageError

Item = TypeVar("Item")

_ENDED: Any = object()
# A real job compares the peers' states in this many loops, and after that in ever fewer.
_FIRST_LOOPS = 32


@stored_as("phoenix.runtime.steps:steps")
def steps(iterable: Iterable[Item], state: object = None) -> AsyncIterable[Item]:
    """Mark a long loop in `main`: `async for i in phoenix.steps(range(n), state):`.

    `state` is a dict or an object that is equal on all peers, and holds all that one iteration
    passes to the next. A joiner, a recovery and a resume jump to the latest iteration, with `state`
    restored in place. The results of the earlier iterations' job-wide calls are dropped.
    """
    current("steps")
    if not isinstance(iterable, Iterable):
        advice = f"; write range({iterable})" if isinstance(iterable, int) else ""
        raise TypeError(f"steps takes an iterable first, not {type(iterable).__name__}{advice}")
    return _Steps(iterable, {} if state is None else state)


class _Steps(Generic[Item]):
    """What `steps` returns. Each `async for` over it is one loop."""

    def __init__(self, iterable: Iterable[Item], state: object) -> None:
        self._iterable, self._state = iterable, state

    def __aiter__(self) -> AsyncIterator[Item]:
        return _StepLoop(current("steps"), self._iterable, self._state, sys._getframe(1))

    def __iter__(self) -> NoReturn:
        raise TypeError("steps() is for an async loop: async for i in phoenix.steps(items, state)")

    __await__ = __iter__


class _StepLoop(Generic[Item]):
    """One run of a marked loop on one peer. `frame` is the frame of the `async for`."""

    def __init__(
        self, peer: Peer, iterable: Iterable[Item], state: object, frame: FrameType
    ) -> None:
        self._peer, self._loops, self._calls = peer, peer.loops, peer.calls
        self._where = f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        self._site = frame.f_code, frame.f_lineno
        self._check_place()
        self._iterable = iterable
        self._items: Iterator[Any] = iter(iterable)
        self._state = LoopState(state, self._where)
        self._number = number = self._loops.begun
        self._loops.begun += 1
        self._loops.running[number] = self
        self._begun_at_top = self._loops.begun  # as it was at the top of the last iteration
        self._iteration = -1
        self._top_at = 0.0  # when the last iteration of a replay began
        # How many job-wide calls had finished at the start, at the last top, and at the last top
        # that has a snapshot.
        self._first_call = self._call_at_top = self._call_at_snapshot = self._calls.finished
        self._is_strict = is_strict = peer.machine.is_strict
        self._is_checked = is_strict or number < _FIRST_LOOPS or number.bit_count() == 1
        self._variables = VariableWatch(frame, self._state, shares_process=is_strict)

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    async def __anext__(self) -> Item:
        peer, calls = self._peer, self._calls
        await peer.waiting.pace()
        self._check_place()
        self._end_inner_loops()
        self._iteration += 1
        item: Item = next(self._items, _ENDED)
        is_news = calls.finished > self._call_at_top or not self._iteration
        if peer.membership.is_active:
            # A real job checks ever more rarely, since a check costs as much as the state is large.
            is_due = self._is_strict or self._iteration.bit_count() <= 1 or item is _ENDED
            if self._is_checked and is_due and is_news:
                if self._is_strict:
                    self._check_variables()
                self._compare_states()
            if item is not _ENDED and calls.finished > self._call_at_snapshot:
                self._take_snapshot_if_due(item)
        elif item is not _ENDED and is_news:
            item = await self._jump(item)
        if item is _ENDED:
            self._loops.running.pop(self._number, None)
            raise StopAsyncIteration
        self._call_at_top, self._begun_at_top = calls.finished, self._loops.begun
        return item

    # Taking snapshots.

    def _take_snapshot_if_due(self, item: Item) -> None:
        """Take a snapshot, unless the last was so recent that they would take too much time."""
        peer, loops, began_at = self._peer, self._loops, perf_counter()
        with peer.lock:
            is_wanted = peer.admission.wants_snapshot()
        if not is_wanted and began_at < loops.next_snapshot_at.get(self._site, began_at):
            return
        processor_s = thread_time()  # which does not count the time that other processes take
        if self._is_strict or self._check_variables():  # a strict job has just checked them
            self._take_snapshot(item)
        cost_s = thread_time() - processor_s
        loops.next_snapshot_at[self._site] = began_at + cost_s / peer.machine.snapshot_share

    def _take_snapshot(self, item: Item) -> None:
        peer, loops = self._peer, self._loops
        self._call_at_snapshot = call = self._calls.finished
        place = self._number, self._first_call, call, self._iteration, fingerprint(item)
        of_runtime = loops.begun, peer.mailbox.first_live_phase, sorted(loops.notes)
        snapshot = m.LoopSnapshot(*place, *of_runtime, self._state.save())
        with peer.lock:
            if peer.membership.is_live:  # or the log may be on its way back to a checkpoint
                self._calls.add_snapshot(snapshot)
                peer.admission.answer_applicants()

    # Replaying.

    async def _jump(self, item: Item) -> Item:
        """Go to the latest iteration that has a snapshot, if that is later, and return its item."""
        peer, log = self._peer, self._calls.result_log
        iteration_s = trio.current_time() - self._top_at if self._iteration else None
        await peer.replay.fetch_snapshots(self._number, iteration_s)
        self._top_at = trio.current_time()
        with peer.lock:
            if peer.membership.is_active or log.latest_iteration(self._number) <= self._iteration:
                return item
            snapshot = log.latest_snapshot(self._number)
        loop = f"the steps loop at {self._where}"
        if snapshot.first_call != self._first_call:
            await peer.replay.refuse(
                f"{loop} begins after {self._first_call} job-wide calls, and the job's began after "
                f"{snapshot.first_call}"
            )
        item = self._skip_to(snapshot.iteration)
        if item is _ENDED or fingerprint(item) != snapshot.item_digest:
            how = "ends before" if item is _ENDED else "has another item for"
            await peer.replay.refuse(
                f"the iterable of {loop} {how} iteration {snapshot.iteration}, which the job has "
                "reached; it must give the same items every time, whatever the loop does"
            )
        if (lack := self._state.restore(snapshot.state)) is not None:
            await peer.replay.refuse(f"{lack} when {loop} begins")
        with peer.lock:
            self._calls.jump_to(snapshot)
        self._loops.begun, self._loops.notes = snapshot.loops_begun, set(snapshot.notes)
        self._iteration, self._call_at_snapshot = snapshot.iteration, snapshot.call
        return item

    def _skip_to(self, iteration: int) -> Any:
        """Pass over the items before `iteration`, and return its own, or `_ENDED`."""
        if type(self._iterable) is range:
            self._items = iter(self._iterable[iteration:])
        else:
            deque(islice(self._items, iteration - self._iteration - 1), maxlen=0)
        return next(self._items, _ENDED)

    # Checking the program.

    def _check_place(self) -> None:
        if (call := self._calls.signature) is not None:
            raise UsageError(
                f"the steps loop at {self._where} runs inside or alongside {call}; steps is for a "
                "loop around job-wide calls, so use a plain `for` here"
            )

    def _end_inner_loops(self) -> None:
        running = self._loops.running
        if self._number not in running:
            raise UsageError(
                f"the steps loop at {self._where} goes on after it has ended, or after an earlier "
                "one has gone on; such loops must be nested or come one after another"
            )
        if self._loops.begun != self._begun_at_top:
            for inner in [number for number in running if number > self._number]:
                del running[inner]

    def _check_variables(self) -> bool:
        """Return whether a snapshot would be right, because the loop carries no other variable.

        If it carries one, a real job only warns. Without snapshots, its replays are slow but right.
        """
        if not (names := self._variables.carried()):
            return True
        carries = (
            f"the steps loop at {self._where} carries {', '.join(names)} from one iteration to the "
            "next outside its state"
        )
        advice = (
            "make it part of this loop's state, and change that only in place, or else assign it "
            "in each iteration before using it"
        )
        if not all(map(str.isidentifier, names)):  # some were found in the functions that it uses
            advice += (
                "; a function that only `once` or `map` runs must be named in that call itself"
            )
        if self._is_strict:
            raise UsageError(f"{carries}, so a peer that jumps would have a stale value; {advice}")
        if (warning := (self._site, *names)) not in self._loops.warned_of_variables:
            self._loops.warned_of_variables.add(warning)
            self._peer.launch.say(
                f"warning: {carries}, so joiners and recoveries cannot jump ahead in it; {advice}"
            )
        return False

    def _compare_states(self) -> None:
        """Have the leader check that `state` is equal on all peers."""
        peer, membership = self._peer, self._peer.membership
        if len(membership.roster.members) > 1:
            report = m.StateDigests(
                self._number, self._iteration, self._where, self._state.digests()
            )
            with peer.lock:
                peer.dispatcher.tell(membership.roster.leader, report)
