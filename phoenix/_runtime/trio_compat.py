"""Everything that Phoenix needs from trio and that trio does not make public.

Deadlock reports need to know whether a sleeping task has a deadline, and whether a task only waits
for its children. Sends and receives need a quick check for cancellation. The simulation needs to
seed trio's scheduler. A later trio may change any of these, so each is checked before it is relied
on, and Phoenix still runs without them.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import trio
from trio.lowlevel import Task, current_task

_NURSERY_EXIT = "NurseryManager.__aexit__"

NO_DEADLOCK_REPORTS = (
    f"warning: this version of Phoenix cannot inspect the tasks of trio {trio.__version__}, so a "
    "deadlock will hang instead of being reported; upgrade Phoenix, or install an older trio"
)


def can_inspect_tasks() -> bool:
    """Whether `has_deadline` and `waits_for_children` work. Call this from a task."""
    task = current_task()
    try:
        with trio.CancelScope(shield=True):  # which hides any deadline further out
            sees_none = not has_deadline(task)
            with trio.move_on_after(3600):
                sees_one = has_deadline(task)
        exit_name = type(trio.open_nursery()).__aexit__.__code__.co_qualname
    except (AttributeError, TypeError):
        return False
    return sees_none and sees_one and exit_name == _NURSERY_EXIT


def cancellation_check() -> Callable[[], bool]:
    """Return a function that is False only when the calling task is not cancelled.

    Every send and receive must check for cancellation, and this costs half of what trio's public
    check does. If trio's names have changed, the function is always True, and its callers then go
    on to the public check. Call this from a task.
    """

    def is_cancelled() -> bool:
        return current_task()._cancel_status.effectively_cancelled

    try:
        with trio.CancelScope(shield=True) as scope:
            before = is_cancelled()
            scope.cancel()
            works = (before, is_cancelled()) == (False, True)
    except AttributeError:
        works = False
    return is_cancelled if works else lambda: True


def has_deadline(task: Any) -> bool:
    """Whether a timeout will wake `task`. Trio tells this only to the task itself."""
    return bool(task._cancel_status.effective_deadline() != math.inf)


def waits_for_children(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Whether a task with these await frames has reached the end of a nursery's block."""
    return any(frame.f_code.co_qualname == _NURSERY_EXIT for frame, _ in frames)


def is_runnable(task: Task) -> bool:
    """Whether trio has scheduled `task` to run. If trio does not say, the answer is no."""
    return getattr(task, "_next_send_fn", None) is not None


@contextmanager
def seeded_scheduler(seed: int) -> Iterator[None]:
    """Make the order in which trio shuffles runnable tasks depend on `seed` alone.

    This uses the two names by which trio lets Hypothesis do the same.
    """
    try:
        scheduler: Any = trio._core._run
        was_seeded, state = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    except AttributeError:
        scheduler = None
    if scheduler is None:
        text = f"trio {trio.__version__} cannot be seeded, so a simulation may not repeat exactly"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
        yield
        return
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_seeded
        scheduler._r.setstate(state)
