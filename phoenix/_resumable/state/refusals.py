"""Decides what to do about whatever a snapshot cannot hold, and words any refusal."""

import glob
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from phoenix._codec.user_classes import UnsendableValue
from phoenix._comm.blocking import threads
from phoenix._comm.blocking.driver import BlockingDriver
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.loops.marking import LoopSite
from phoenix._resumable.state import mpi_files
from phoenix._resumable.state.anchors import Anchors, Reference
from phoenix._resumable.state.library_objects import is_stream_writer
from phoenix._resumable.state.reducers import SnapshotReducer

# These only redraw progress bars.
_HARMLESS_THREADS = ("tqdm", "rich")


class SnapshotRefused(Exception):
    """Raised when no snapshot can be taken in a loop. Its text is the warning for the user."""

    def __init__(self, site: LoopSite, cause: str) -> None:
        super().__init__(f"no checkpoint is taken in the loop at {site}: {cause}")


def check_threads_and_children(site: LoopSite, references: Iterable[Reference]) -> None:
    """Refuse if the program has a thread or a child process, which a restore would lack."""
    others = [
        thread
        for thread in threads.of_the_program()
        if thread is not threading.main_thread()
        and type(thread).__module__.partition(".")[0] not in _HARMLESS_THREADS
        and not isinstance(thread, threading._DummyThread)
    ]
    children = _live_children()
    if not (others or children):
        return
    what = "a child process" if children else "a thread"
    for each in references:
        kind = type(each.value).__name__
        is_child = kind.endswith(("Popen", "Process")) and each.value.pid in children
        if is_child or kind.endswith(("Pool", "Executor")) or any(each.value is t for t in others):
            what += f" (`{each.shown}`)"
            break
    cure = "start it and wait for it within one iteration, or before the loop"
    raise SnapshotRefused(site, f"the program has {what} running, which cannot be saved; {cure}")


def _live_children() -> set[int]:
    """The children that have not exited, but for the helper that `multiprocessing` keeps."""
    children: set[int] = set()
    for listing in glob.glob("/proc/self/task/*/children"):
        with suppress(OSError):  # the thread has ended
            children.update(map(int, Path(listing).read_text().split()))
    if module := sys.modules.get("multiprocessing.resource_tracker"):
        children.discard(module._resource_tracker._pid)
    return set(filter(_is_running, children))


def _is_running(child: int) -> bool:
    try:
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:  # another thread has just collected it
        return False


def check_mpi_files(site: LoopSite, driver: BlockingDriver, files: RankFiles) -> None:
    """Refuse if a file is open through MPI-IO that a restore could not open again."""
    for file in mpi_files.open_files(driver):
        if not files.can_reopen(file.descriptor):
            raise SnapshotRefused(
                site,
                f"{file.path} is open through MPI-IO and could not be opened again, since it has "
                "been removed, or is a device or in a system folder; close it before the loop, or "
                "open and close it within one iteration",
            )


def set_aside_unsaveable(
    site: LoopSite,
    leaves: Iterable[Reference],
    reducer: SnapshotReducer,
    anchors: Anchors,
    *,
    save: Callable[[Any], object],
    used: set[str],
    is_dead: Callable[[Reference], bool],
) -> None:
    """Tell `reducer` what to do with each of the `leaves` that `save` fails for, or else refuse.

    `used` has the names that the loop may read.
    """
    ways: defaultdict[int, list[Reference]] = defaultdict(list)
    for each in leaves:
        ways[id(each.value)].append(each)
    for key, references in ways.items():
        value = references[0].value
        try:
            save(value)
            continue
        except UnsendableValue as failure:
            culprit = failure.value
        path = reducer.paths.get(key)
        names = {each.name for each in references} | anchors.names.get(path or "", set())
        if path is not None and not names & used:
            reducer.rebuilt[key] = path
        elif all(map(is_dead, references)):
            reducer.dropped[key] = f"`{references[0].shown}`"
        else:
            live = next(each for each in references if not is_dead(each))
            raise SnapshotRefused(site, _explain(live, culprit, is_anchor=path is not None))


def check_rebuilt(site: LoopSite, name: str, value: object) -> None:
    """Refuse `# phoenix: rebuild` for an object that the loop uses, if data would be lost."""
    if is_stream_writer(value):
        raise SnapshotRefused(site, _explain_stream_writer(name))


def _explain_stream_writer(name: str) -> str:
    cause = f"`{name}` is writing a compressed file or an archive, which cannot be saved or rebuilt"
    return f"{cause}; within each iteration, open it for appending and close it"


def _explain(reference: Reference, culprit: object, *, is_anchor: bool) -> str:
    if is_stream_writer(reference.value):
        return _explain_stream_writer(reference.shown)
    kind = type(reference.value).__name__
    if culprit is not reference.value:
        kind += f" that holds a {type(culprit).__name__}"
    cause = f"`{reference.shown}` is a {kind}, which cannot be saved, and the loop may change it"
    if kind == "generator":
        return f"{cause}; make it a list, or a class with `__next__`"
    if hasattr(reference.value, "cache_info"):
        cause = f"the cache of `{reference.shown}` is not saved, and holds a random generator"
        return f"{cause}; call the function before the loop, and keep its result in a variable"
    if is_anchor:
        comment = f"`# phoenix: rebuild {reference.name}`"
        return f"{cause}; if set-up's fresh copy will do, add the comment {comment}"
    return f"{cause}; make it before the loop, or `del` it before the iteration ends"
