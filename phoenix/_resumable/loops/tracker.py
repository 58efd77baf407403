"""Follows the program through its marked loops. It picks the loop for a checkpoint, and finds that
loop again in a replay.

The tracker keeps a stack with a `LoopRun` for each loop that is under way. A *position* is the path
down that stack. It says, for each loop, which entry of it this is within the enclosing iteration,
and which iteration it is in. A replay takes the same path, so it knows when it has arrived.

A checkpoint is taken in the outermost loop whose iterations come often enough. The loops inside
such an iteration are of no use, so they are switched off and run at full speed.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from types import CellType, FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

from phoenix._resumable.loops.iterators import LoopIterator
from phoenix._resumable.loops.marking import END_SITE, HOOKS, IS_DUE, IS_ON, LoopSite

# For each loop from the outermost: its key, which entry of it this is, and its iteration.
Position: TypeAlias = list[list[Any]]

# A loop that is entered more often than this in one enclosing iteration runs plain from then on.
# The rule counts, and does not time, so that a replay comes to the same decision.
_MOST_ENTRIES = 100
# After this many iterations, a loop whose iterations are this short is no longer followed.
_ITERATIONS_TO_JUDGE, _SHORT_ITERATION_S = 64, 0.0005
# An iteration is slow if it lasts a checkpoint interval, within these bounds.
_LEAST_SLOW_S, _MOST_SLOW_S = 0.5, 5.0
# No checkpoint is taken in a loop that is younger than this, since set-up has short loops too.
_LEAST_AGE_S = 0.25
# A quick iteration may be followed by a long one, as in `for steps in (10, 10**6)`. So an outermost
# loop marks its inner loops in this many iterations, however quick they are.
_FIRST_ITERATIONS = 8
# Noting an inner loop's anchors may take this long in all, plus this share of the time so far.
_NOTING_S, _NOTING_SHARE = 0.1, 0.02
_WARM_UP_ITERATIONS = 2  # of a forced loop, so that its state differs from the set-up's


@dataclass(frozen=True)
class LoopStop:
    """A place at which the program waits for the coordinator.

    A rank is *held* when it stops unasked: on leaving a long loop, or at the top of an iteration
    that follows one. A snapshot there spares a replay that loop, and lets the other ranks be saved.
    """

    where: str
    depth: int  # of held ranks, the deepest go on first
    links: int  # how many links of the chain a replay needs before it enters this loop
    is_held: bool = False
    wants_checkpoint: bool = False


class ReplayTarget(NamedTuple):
    """Where a link of the chain was saved."""

    position: Position
    is_at_exit: bool


@dataclass(eq=False)
class LoopRun:
    """One run of a loop, from entering it to leaving it."""

    site: LoopSite
    entry: int
    frame: FrameType
    cells: dict[str, CellType]
    links: int  # the length of the chain when the loop was entered
    is_on_path: bool  # the replay's next link is in this run, or inside it
    began_at: float = field(default_factory=monotonic)
    top_at: float = field(default_factory=monotonic)
    iterator: LoopIterator | None = None
    iteration: int = 0
    is_followed: bool = True  # the tracker hears of every iteration
    marks_inner_loops: bool = True  # in this iteration
    was_slow: bool = False  # the iteration before this one
    entries: Counter[LoopSite] = field(default_factory=Counter)  # of inner loops, in this iteration
    entry_state: Any = None  # from `LoopListener.note_entry`, at the first top
    stdin_reads: int = 0  # by then
    refusal: str = ""
    is_passed_over: bool = False  # noting its anchors would cost too much, so it is never picked
    has_checkpoint: bool = False
    has_inner_checkpoint: bool = False  # in this iteration
    is_at_exit: bool = False


class LoopListener(Protocol):
    """What the tracker tells the rest of the rank. All of it is called on the main thread."""

    def note_entry(self, run: LoopRun) -> None:
        """Set `run.entry_state` and `run.refusal`, at the top of the first iteration."""

    def wait_at(self, stop: LoopStop) -> None: ...

    def miss(self, cause: str) -> None:
        """End the process, because the replay can no longer reach its position."""


class LoopTracker:
    """The one tracker of a rank's process. Rewritten code calls it through `_ModuleHooks`."""

    def __init__(self, every_s: float, listener: LoopListener) -> None:
        self.stack: list[LoopRun] = []
        self.modules: dict[str, dict[str, Any]] = {}  # the globals of the program's own, by file
        self.sites: dict[str, list[LoopSite]] = {}  # by file
        self.links = 0  # in the chain, or passed so far in a replay
        self.target: ReplayTarget | None = None  # set during a replay
        self.is_pausing = False
        self.longest = 0.0, ""  # the time and the key of the longest outermost loop so far
        self.forced: str | None = None  # the key of the only loop to pick, however short it is
        self._listener = listener
        self._slow_s = min(max(every_s, _LEAST_SLOW_S), _MOST_SLOW_S)
        self._least_age_s = min(_LEAST_AGE_S, every_s)
        self._outermost_entries: Counter[LoopSite] = Counter()
        self._switched_off: set[LoopSite] = set()
        self._began_at = monotonic()
        self._noting_s: defaultdict[LoopSite, float] = defaultdict(float)
        self._thread: int | None = threading.get_ident()  # None while loops are not followed
        self._lock = threading.RLock()  # for the global variables, which `pause` sets too
        self._published = True, False
        global _tracker
        _tracker = self
        os.register_at_fork(after_in_child=lambda: setattr(self, "_thread", None))

    # For any thread.

    def pause(self, is_on: bool) -> None:
        self.is_pausing = is_on
        self._publish()

    def readiness(self) -> tuple[bool, str]:
        """Whether the program is in a loop in which it can stop and, if not, any reason to warn."""
        stack = list(self.stack)
        ripe = [run for depth, run in enumerate(stack) if self._is_ripe(run, stack[:depth])]
        if any(not run.refusal for run in ripe):
            return True, ""
        # An inner loop may yet be picked, unless the iterations have proved to be quick.
        return False, next((run.refusal for run in ripe if not self._may_be_slow(run)), "")

    # For the main thread, while the program is stopped.

    def position(self) -> Position:
        return [[run.site.key, run.entry, run.iteration] for run in self.stack]

    def note_checkpoint(self, links: int) -> None:
        self.links, self.stack[-1].has_checkpoint = links, True

    def note_jump(self, target: ReplayTarget | None) -> None:
        """Take on the position of the link that was sought. `target` is the next link, if any."""
        assert self.target is not None
        saved, is_at_exit = self.target
        self.links, self.target = self.links + 1, target
        for run in self.stack:
            run.began_at, run.was_slow, run.has_inner_checkpoint = -math.inf, True, False
        run = self.stack[-1]
        run.iteration, run.is_at_exit, run.has_checkpoint = saved[-1][2], is_at_exit, True
        run.was_slow, run.began_at = False, monotonic() - self._least_age_s
        for depth, each in enumerate(self.stack):
            each.is_on_path = self._is_on_path(each.site, each.entry, depth)
            if target is None and each.iterator:
                each.iterator.end_replay()
        run.marks_inner_loops = True

    # For the rewritten code.

    def register(self, namespace: dict[str, Any], file: str) -> None:
        sites = self.sites[file]
        for site in sites:
            site.namespace, namespace[site.switch] = namespace, True
        with self._lock:
            self.modules[file] = namespace
            namespace[HOOKS] = _ModuleHooks(file)
            namespace[IS_ON], namespace[IS_DUE] = self._published

    def enter(self, site: LoopSite, frame: FrameType, captures: Any) -> bool:
        """Begin a run of a loop, and return True, unless its plain copy is to be used."""
        if threading.get_ident() != self._thread:
            return False
        stack = self.stack
        entries = stack[-1].entries if stack else self._outermost_entries
        entries[site] = entry = entries[site] + 1
        if entry > _MOST_ENTRIES:
            site.namespace[site.switch] = False
            self._switched_off.add(site)
            return False
        if site.is_chosen:
            for run in stack:
                run.site.encloses_chosen = True
        cells = {}
        if captures is not None and captures.__closure__:
            cells = dict(zip(captures.__code__.co_freevars, captures.__closure__, strict=True))
        is_on_path = self._is_on_path(site, entry, len(stack))
        stack.append(LoopRun(site, entry, frame, cells, self.links, is_on_path))
        self._enter_level()
        return True

    def iterate(self, iterable: Any) -> Any:
        run = self.stack[-1]
        run.iterator = LoopIterator(iterable, is_replaying=run.is_on_path)
        return run.iterator.items

    def top(self) -> bool:
        """Note the top of an iteration, and stop there if need be. Returns whether to break."""
        if threading.get_ident() != self._thread:
            return False
        run = self.stack[-1]
        if run.is_followed:
            self._follow(run)
        if self.target is not None:
            self._replay_at(run)
        elif run.has_inner_checkpoint or self.is_pausing:
            is_held, run.has_inner_checkpoint = run.has_inner_checkpoint, False
            # At its first top a loop has done nothing, however long it took to note its anchors.
            has_begun = run.iteration > 1 or run.site.is_chosen
            if not run.refusal and (is_held or (has_begun and self._is_ripe(run, self.stack[:-1]))):
                run.has_checkpoint |= is_held
                self._stop(run, 2 * len(self.stack) + 1, is_held, is_held)
        return run.is_at_exit

    def finish(self) -> None:
        """Note that a loop has run out or met `break`, and stop here if it was a long one."""
        run = self.stack[-1]
        if threading.get_ident() != self._thread:
            return
        target = self.target
        if (
            target
            and target.is_at_exit
            and run.iteration
            and len(self.stack) == len(target.position)
        ):
            self._replay_at(run)  # other ranks have needed this one to run all of its loop again
        if self.target is not None:
            return
        if run.is_at_exit:  # a restore has jumped here, so the rank is held as it was then
            return self._stop(run, 2 * len(self.stack), True, False)
        has_checkpoint = run.has_checkpoint or run.has_inner_checkpoint
        # Ranks may run inner loops at their own pace, so without need they are not held there.
        is_long = (len(self.stack) == 1 or self.is_pausing) and self._is_ripe(run, self.stack[:-1])
        if not run.refusal and (has_checkpoint or is_long):
            run.is_at_exit = True
            self._stop(run, 2 * len(self.stack), True, has_checkpoint)

    def leave(self) -> None:
        run = self.stack.pop()
        if run.is_on_path and self._thread is not None and sys.exception() is None:
            self._listener.miss(f"it left the loop at {run.site} too soon")
        if self.stack:
            self.stack[-1].has_inner_checkpoint |= run.has_checkpoint or run.has_inner_checkpoint
        elif run.iteration > _WARM_UP_ITERATIONS + 1:
            self.longest = max(self.longest, (monotonic() - run.began_at, run.site.key))
        self._enter_level()

    def reach_end(self) -> None:
        """Stop before MPI is finalized, so that the ranks that are still at work can be saved."""
        if self.stack or not self.enter(END_SITE, sys._getframe(1), None):
            return
        run = self.stack[-1]
        self._follow(run)
        self._replay_at(run)
        if self.target is None and not run.refusal:
            self._stop(run, 0, True, False)
        self.leave()

    # Picking the loop.

    def _follow(self, run: LoopRun) -> None:
        """Count an iteration, and decide whether to mark the loops inside it."""
        now, run.iteration = monotonic(), run.iteration + 1
        lasted_s, run.top_at = now - run.top_at, now
        had_inner_loops = bool(run.entries)
        if had_inner_loops:
            run.entries.clear()
            self._enter_level()
        if run.iteration == 1:
            if self.target is None or run.is_on_path:
                self._note_entry(run)
            marks = not run.site.is_chosen
        else:
            run.was_slow = lasted_s >= self._slow_s
            is_early = len(self.stack) == run.entry == 1 and run.iteration <= _FIRST_ITERATIONS
            marks = (is_early or lasted_s >= self._slow_s / 4) and not run.site.is_chosen
            marks |= run.site.encloses_chosen
        if self.target is not None:
            marks = run.is_on_path
        elif run.iteration == _ITERATIONS_TO_JUDGE or run.iteration % 1024 == 0:
            is_quick = now - run.began_at < run.iteration * _SHORT_ITERATION_S
            run.is_followed = marks or not is_quick
        if run.is_passed_over or (self.target is not None and not run.is_on_path):
            run.is_followed = marks = False
        if marks != run.marks_inner_loops or not run.is_followed:
            run.marks_inner_loops = marks
            self._publish()

    def _note_entry(self, run: LoopRun) -> None:
        """Have the anchors noted, unless this inner loop has cost too much in that way already."""
        site, began_at = run.site, monotonic()
        allowed_s = _NOTING_S + _NOTING_SHARE * (began_at - self._began_at)
        is_needed = run.is_on_path or site.is_chosen or site.encloses_chosen or len(self.stack) == 1
        if not is_needed and self._noting_s[site] > allowed_s:
            run.is_passed_over = True
            return
        self._undisturbed(lambda: self._listener.note_entry(run))
        self._noting_s[site] += monotonic() - began_at

    def _is_ripe(self, run: LoopRun, enclosing: list[LoopRun]) -> bool:
        """Whether this is a loop for a checkpoint, leaving aside whether it can be saved."""
        site, now = run.site, monotonic()
        is_unfit = site.is_refused or run.refusal or run.is_passed_over
        if run.iteration == 0 or (enclosing and is_unfit):
            return False
        if self.forced is not None:
            return site.key == self.forced and run.iteration > _WARM_UP_ITERATIONS
        if site.is_chosen or site.encloses_chosen:
            return site.is_chosen and (run.iteration > 1 or bool(enclosing))
        is_old = now - run.began_at >= self._least_age_s
        return is_old and all(
            each.was_slow or now - each.top_at >= self._slow_s for each in enclosing
        )

    def _may_be_slow(self, run: LoopRun) -> bool:
        return bool(run.entries) and (run.iteration == 1 or run.was_slow)

    def _is_on_path(self, site: LoopSite, entry: int, depth: int) -> bool:
        """Whether the replay's next link is in this run of a loop, or inside it."""
        target = self.target.position if self.target else []
        if depth >= len(target) or target[depth][:2] != [site.key, entry]:
            return False
        parent = self.stack[depth - 1] if depth else None
        return parent is None or (parent.is_on_path and parent.iteration == target[depth - 1][2])

    def _replay_at(self, run: LoopRun) -> None:
        """Stop if this is the loop of the next link. After a jump, that may be so again."""
        while self.target is not None and run.is_on_path:
            target = self.target.position
            if len(self.stack) < len(target):
                if run.iteration > target[len(self.stack) - 1][2]:
                    self._listener.miss(f"the loop at {run.site} did not enter the loop inside it")
                return
            links = self.links
            self._stop(run, 0, False, False)
            if self.links == links:
                return  # another rank needs this one to go on first

    def _stop(self, run: LoopRun, depth: int, is_held: bool, wants_checkpoint: bool) -> None:
        stop = LoopStop(str(run.site), depth, run.links, is_held, wants_checkpoint)
        self._undisturbed(lambda: self._listener.wait_at(stop))
        self._publish()

    def _undisturbed(self, action: Callable[[], None]) -> None:
        """Call `action` with all loops plain, since pickling may run the program's own code.

        The time that it takes does not count towards any iteration, which might then seem slow.
        """
        self._thread, began_at = None, monotonic()
        try:
            action()
        finally:
            self._thread, spent_s = threading.get_ident(), monotonic() - began_at
            for each in self.stack:
                each.top_at += spent_s

    # Setting the global variables that rewritten code tests.

    def _enter_level(self) -> None:
        """Switch on the loops that were entered too often, as their counts are of another level."""
        while self._switched_off:
            site = self._switched_off.pop()
            site.namespace[site.switch] = True
        self._publish()

    def _publish(self) -> None:
        with self._lock:
            run = self.stack[-1] if self.stack else None
            is_on = run is None or run.marks_inner_loops
            wanted = is_on, run is not None and (run.is_followed or self.is_pausing)
            if wanted != self._published:
                self._published = wanted
                for namespace in self.modules.values():
                    namespace[IS_ON], namespace[IS_DUE] = wanted


_tracker: LoopTracker | None = None


def register(namespace: dict[str, Any], file: str) -> None:
    """Give a rewritten module its global variables. Its first statement calls this."""
    assert _tracker is not None
    _tracker.register(namespace, file)


class _ModuleHooks:
    """What one module's rewritten loops call.

    A library may pickle one of the module's functions with its globals, and run it in a process
    that has no tracker. There every loop is plain.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        if _tracker is not None:
            self.iterate, self.top = _tracker.iterate, _tracker.top
            self.finish, self.leave = _tracker.finish, _tracker.leave

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHooks, (self._file,)

    def enter(self, number: int, captures: Any = None) -> bool:
        return _tracker is not None and _tracker.enter(
            _tracker.sites[self._file][number], sys._getframe(1), captures
        )
