"""Where each of a peer's tasks and threads is.

It is read while the program runs, on whichever thread moves the bytes, so it is a glimpse, and no
error in reading it may reach the job.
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
from phoenix._runtime.failure import LIBRARIES
from phoenix._runtime.meter import Meter
from phoenix._runtime.waiting import Why

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

_INNERMOST_FRAMES = 20
_ATTEMPTS = 3


def stacks(peer: Peer, meter: Meter, trio_thread: int) -> list[dict[str, Any]]:
    """For each task and thread of the program: its "name", "doing", and "frames" of its own."""
    for _ in range(_ATTEMPTS):
        try:
            tasks = _tasks(peer, trio_thread) if meter.follows_trio else []
            return tasks + _threads(meter, trio_thread)
        except Exception as error:
            trouble = repr(error)
    return [{"name": "its tasks", "doing": f"change too fast to be read ({trouble})", "frames": []}]


def _tasks(peer: Peer, trio_thread: int) -> list[dict[str, Any]]:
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
        places = [
            place for place, (frame, _) in enumerate(running) if frames and frame is frames[0][0]
        ]
        if places:
            frames, doing = running[places[0] :], "runs"
        elif (sleeper := peer.waiting.sleepers.get(task)) is not None:
            doing = _words(sleeper.why) or _waits_in(frames)
        elif trio_compat.is_runnable(task):
            doing = "is ready to run"
        elif children and trio_compat.waits_for_children(frames):
            doing = "waits for its tasks"
        else:
            doing = _waits_in(frames)
        own = _own(frames)
        is_ours = task.name.startswith("phoenix.")
        if own or not is_ours:
            entries.append(
                {"name": "task" if is_ours else task.name, "doing": doing, "frames": own}
            )
    return entries[:1] + sorted(entries[1:], key=lambda each: (len(each["name"]), each["name"]))


def _threads(meter: Meter, trio_thread: int) -> list[dict[str, Any]]:
    innermost, entries = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread.ident is None or thread.ident == trio_thread or thread.name.startswith("phoenix"):
            continue
        if own := _own(_walk(innermost.get(thread.ident))):
            why = meter.blocked.get(thread.ident)
            doing = "is outside Phoenix" if why is None else _words(why)
            entries.append({"name": f"thread {thread.name}", "doing": doing, "frames": own})
    return entries


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return [] if frame is None else list(traceback.walk_stack(frame))[::-1]


def _own(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str, str]]:
    hidden = (*LIBRARIES, "<frozen ", threading.__file__)
    return [
        (path, line, frame.f_code.co_qualname, linecache.getline(path, line or 0).strip())
        for frame, line in frames
        if not (path := frame.f_code.co_filename).startswith(hidden)
    ][-_INNERMOST_FRAMES:]


def _waits_in(frames: list[tuple[FrameType, int]]) -> str:
    """Names the first function of a library that the program's innermost frame has called."""
    name = ""
    for frame, _ in reversed(frames):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            break
        if frame.f_globals.get("__name__") != "phoenix._api.hooks":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            name = f" in {package}.{frame.f_code.co_qualname}"
    return f"waits{name}"


def _words(why: Why) -> str:
    return (why() if callable(why) else why) or ""
