"""The script in one rank: where it stops, the links that it saves, and its replay through them.

A checkpoint is a *chain* of snapshots, its *links*. Mostly it has one. A program with several long
loops also keeps a link from the end of each earlier loop, so that a replay can jump over that loop
and run only the short stretch to the next.
"""

import ast
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import decode_source
from types import CodeType, FrameType
from typing import Any

from phoenix._comm.blocking.driver import BlockingDriver
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.loops import marking
from phoenix._resumable.loops.tracker import LoopRun, LoopStop, LoopTracker, ReplayTarget
from phoenix._resumable.state import mpi_files
from phoenix._resumable.state.refusals import SnapshotRefused, check_mpi_files
from phoenix._resumable.state.snapshot import ProgramState
from phoenix.errors import CheckpointError


class ResumableProgram:
    """Joins the loop tracker, the program's state and its files. It is the tracker's listener."""

    def __init__(
        self,
        driver: BlockingDriver,
        files: RankFiles,
        links: list[dict[str, Any]],
        every_s: float,
        wait_at: Callable[[LoopStop], None],
        miss: Callable[[str], None],
    ) -> None:
        """`links` is the chain to replay to, without its states. `miss` must end the process."""
        self.wait_at, self.miss = wait_at, miss
        self.tracker = LoopTracker(every_s, self)
        self.state = ProgramState(self.tracker, driver, files)
        self._driver, self._files, self._links = driver, files, links
        self._states: list[Any] = []  # the outlines of the links that are yet to be reached
        self._saved: dict[str, Any] = {}  # the link of the latest `save`, without its state
        self._compiled_names: set[str] | None = None
        self._paths: dict[str, str] = {}  # the program's files, by the names that its code has
        self._streams: list[int] = []  # the real stdout and stderr, while they are silenced

    @property
    def is_replaying(self) -> bool:
        return self.tracker.target is not None

    @property
    def target(self) -> str:
        """Name the place that the replay is looking for."""
        link = self._links[min(self.tracker.links, len(self._links) - 1)]
        return f"its checkpoint at {link['where']}"

    # Starting.

    def read_text(self, files: Mapping[str, bytes]) -> None:
        """Look through the whole program, before any of it is compiled."""
        trees = []
        for text in files.values():
            with contextlib.suppress(SyntaxError, ValueError):  # its import will say so
                trees.append(ast.parse(text))
        self._compiled_names = marking.names_given_to_compilers(trees)

    def compile(self, text: bytes, path: str, file: str, warn: Callable[[str], None]) -> CodeType:
        """Compile one of the program's own modules. `file` is its path from the script's."""
        module = marking.mark(decode_source(text), path, file, self._compiled_names)
        self._paths[path], self.tracker.sites[file] = file, module.sites
        self.state.trees.append(module.tree)
        self.state.rebuilt_names |= module.rebuilt
        for warning in module.warnings:
            warn(f"warning: {warning}")
        return module.code

    def is_own_code(self, path: str) -> bool:
        return path in self._paths

    def begin(self, states: list[Any]) -> None:
        if self._links:
            self._states, self.tracker.target = states, _target_of(self._links[0])
            self._files.begin_replay(self._links[0]["log"])
            self._silence()

    def check_is_live(self, error: BaseException | None = None) -> None:
        """End the process if the script is ending, although its replay has not jumped."""
        if self.is_replaying:
            self.miss(f"the script ended with {error!r}" if error else "the script ended first")

    # For any thread.

    def place_of(self, frames: Mapping[int, FrameType]) -> str:
        """Name the line of the program's own code that the main thread is at."""
        frame = frames.get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_code.co_filename not in self._paths:
            frame = frame.f_back
        if frame is None:
            return "the end of the script"
        return f"{self._paths[frame.f_code.co_filename]}, line {frame.f_lineno}"

    # For the tracker.

    def note_entry(self, run: LoopRun) -> None:
        try:
            if run.iterator is not None and run.iterator.obstacle:
                cause = f"it runs over {run.iterator.obstacle}, whose position cannot be saved"
                raise SnapshotRefused(run.site, f"{cause}; loop over a list or a range")
            if self._files.unrepeatable:
                self.state.check_threads_and_children()  # which can name the variable
                cause = f"{self._files.unrepeatable}, which a restore would do again"
                raise SnapshotRefused(run.site, f"{cause}; {self._files.cure}")
        except SnapshotRefused as refusal:
            run.refusal = str(refusal)
        else:
            run.entry_state = self.state.note_entry(is_replaying=self.is_replaying)
            run.stdin_reads = self._files.stdin_reads

    # On the main thread, while it is stopped.

    def save(self, number: int, keep: int) -> dict[str, Any]:
        """Return the link that is to follow the first `keep`. Raises SnapshotRefused."""
        run, files = self.tracker.stack[-1], self._files
        try:
            if files.stdin_reads != run.stdin_reads:
                cause = f"it reads stdin ({files.stdin_place}), which cannot be read twice"
                raise SnapshotRefused(run.site, f"{cause}; read the input before the loop")
            check_mpi_files(run.site, self._driver, files)
            if refusal := files.refusal():
                raise SnapshotRefused(run.site, refusal)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, ValueError):  # the program has closed it
                    stream.flush()
            self._saved = {
                "number": number,
                "where": str(run.site),
                "position": self.tracker.position(),
                "is_at_exit": run.is_at_exit,
                "files": files.save(number),
                # What the program did with files between the link before and this loop.
                "log": self._links[keep]["log"] if keep < len(self._links) else files.peek_log(),
            }
            return self._saved | {"state": self.state.save()}
        except SnapshotRefused:
            run.site.is_refused = True
            raise
        except (MemoryError, OSError) as error:
            raise SnapshotRefused(run.site, f"taking the snapshot failed with {error!r}") from None

    def commit(self, keep: int, oldest: int) -> None:
        self._links[keep:] = [self._saved]
        self._files.take_log()
        self._files.forget_before(oldest)
        self.tracker.note_checkpoint(len(self._links))

    def jump(self, fetch: Callable[[int, list[memoryview]], None]) -> None:
        """Replace the replay's state with that of the next link.

        `fetch` gets the link's index and a buffer for each of its regions, and fills those.
        """
        tracker, files = self.tracker, self._files
        link, *later = self._links[tracker.links :]
        run = tracker.stack[-1]
        try:
            if run.entry_state is None:
                raise CheckpointError(run.refusal)
            files.jump(link["files"], is_last=not later)
            replayed = mpi_files.open_files(self._driver)
            self.state.restore(self._states.pop(0), partial(fetch, tracker.links))
            mpi_files.disown(replayed, self._driver)
        except CheckpointError as error:
            self.miss(str(error))
        except Exception as error:  # loading a pickle may raise anything
            self.miss(f"loading the snapshot raised {error!r}")
        tracker.note_jump(_target_of(later[0]) if later else None)
        for each in tracker.stack:
            each.stdin_reads = files.stdin_reads
            if each.entry_state is not None and not later:
                each.entry_state.anchors.let_go()
        if later:
            files.begin_replay(later[0]["log"])
        else:
            self.end_silence()

    # A replay prints nothing.

    def _silence(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            for fd in (1, 2):
                self._streams.append(os.dup(fd))
                os.dup2(nowhere.fileno(), fd)

    def end_silence(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError):
                stream.flush()
        for fd, real in enumerate(self._streams, 1):
            with contextlib.suppress(OSError):  # the program may have closed or redirected it
                if os.path.samestat(os.fstat(fd), os.stat(os.devnull)):
                    os.dup2(real, fd)
            os.close(real)
        self._streams = []


def _target_of(link: dict[str, Any]) -> ReplayTarget:
    return ReplayTarget(link["position"], link["is_at_exit"])
