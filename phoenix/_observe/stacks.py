"""Takes a snapshot of where each of a peer's tasks and threads is, for `phoenix stacks`.

The program is not paused for this. The snapshot is taken on whichever thread is serving the
network, so tasks may change while they are read. An error from such a race leads to another
attempt, and must never reach the job.
"""

from __future__ import annotations

import linecache
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from phoenix._runtime import trio_compat
from phoenix._runtime.busy_meter import Meter
from phoenix._runtime.failure import LIBRARIES
from phoenix._runtime.waiting import Why

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

_INNERMOST_FRAMES = 20
_ATTEMPTS = 3


def stacks(peer: Peer, meter: Meter, trio_thread: int) -> list[dict[str, Any]]:
    """Return an entry for each task and thread of the program.

    An entry has a "name", a phrase for what it is "doing", and the "frames" of its stack that are
    in the program's own code.
    """
    for _ in range(_ATTEMPTS):
        try:
            tasks = _tasks(peer, trio_thread) if meter.follows_trio else []
            return tasks + _threads(meter, trio_thread)
        except Exception as error:
            trouble = repr(error)
    return [{"name": "its tasks", "doing": f"change too fast to be read ({trouble})", "frames": []}]


def _tasks(peer: Peer, trio_thread: int) -> list[dict[str, Any]]:
    """Describe `main` and all the tasks under it, with `main` first.

    A running task has no chain of awaits to follow, so its stack is taken from trio's thread.
    Phoenix's own tasks are left out unless they are running the program's code.
    """
    if peer.main_task is None:
        doing = "waits for the job to start" if peer.membership.is_member else "waits to join"
        return [{"name": "main", "doing": doing, "frames": []}]
    running = _walk(sys._current_frames().get(trio_thread))
    entries, tasks = [], [peer.main_task]
    while tasks:
        task = tasks.pop()
        children = [child for each in task.child_nurseries for child in list(each.child_tasks)]
        tasks += children
        frames, doing = list(task.iter_await_frames()), "waits"
        positions = [
            position
            for position, (frame, _) in enumerate(running)
            if frames and frame is frames[0][0]
        ]
        if positions:
            frames, doing = running[positions[0] :], "runs"
        elif (sleeper := peer.waiting.sleepers.get(task)) is not None:
            doing = _wait_text(sleeper.why) or _waits_in(frames)
        elif trio_compat.is_runnable(task):
            doing = "is ready to run"
        elif children and trio_compat.waits_for_children(frames):
            doing = "waits for its tasks"
        else:
            doing = _waits_in(frames)
        own = _program_frames(frames)
        is_internal = task.name.startswith("phoenix.")
        if own or not is_internal:
            entries.append(
                {"name": "task" if is_internal else task.name, "doing": doing, "frames": own}
            )
    return entries[:1] + sorted(entries[1:], key=lambda each: (len(each["name"]), each["name"]))


def _threads(meter: Meter, trio_thread: int) -> list[dict[str, Any]]:
    """Describe the threads, other than trio's and Phoenix's, that are in the program's code."""
    innermost, entries = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread.ident is None or thread.ident == trio_thread or thread.name.startswith("phoenix"):
            continue
        if own := _program_frames(_walk(innermost.get(thread.ident))):
            why = meter.blocked.get(thread.ident)
            doing = "is outside Phoenix" if why is None else _wait_text(why)
            entries.append({"name": f"thread {thread.name}", "doing": doing, "frames": own})
    return entries


def program_frames_of(innermost: FrameType | None) -> list[tuple[str, int, str, str]]:
    """Describe the program's own frames in the stack that ends at `innermost`."""
    return _program_frames(_walk(innermost))


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Return the stack that ends at `frame`, outermost first, with each frame's line number."""
    return [] if frame is None else list(traceback.walk_stack(frame))[::-1]


def _program_frames(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str, str]]:
    """Return the path, line, function and source of the innermost frames outside the libraries."""
    hidden = (*LIBRARIES, "<frozen ", "<string>", threading.__file__)
    return [
        (path, line, frame.f_code.co_qualname, linecache.getline(path, line or 0).strip())
        for frame, line in frames
        if not (path := frame.f_code.co_filename).startswith(hidden)
    ][-_INNERMOST_FRAMES:]


def _waits_in(frames: list[tuple[FrameType, int]]) -> str:
    """Return a phrase such as "waits in trio.sleep", naming the program's last library call."""
    name = ""
    for frame, _ in reversed(frames):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            break
        if frame.f_globals.get("__name__") != "phoenix._api.hooks":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            name = f" in {package}.{frame.f_code.co_qualname}"
    return f"waits{name}"


def _wait_text(why: Why) -> str:
    return (why() if callable(why) else why) or ""
