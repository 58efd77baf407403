"""Writes the files of `phoenix.open` for one peer, so that a recovery can take those writes back.

No file is held open. Each write opens its file, appends and closes it, so a rank can move to
another peer at any safe point, and several peers can add lines to one file. `_storage/undo_log.py`
explains epochs, and how writes are undone.
"""

from __future__ import annotations

import os
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING

from phoenix import _limits
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol.member import Membership
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.launch_settings import Launch
from phoenix.errors import CheckpointError

if TYPE_CHECKING:
    from phoenix._storage.output_list import OutputList
    from phoenix._storage.undo_log import UndoLog


class OutputFiles:
    """The files that this peer writes in one generation.

    A file's *name* is its absolute path, or its path relative to the job's working directory.
    """

    def __init__(self, membership: Membership, dispatcher: Dispatcher, launch: Launch) -> None:
        self.changes = 0  # counts writes, since one after Paused voids a checkpoint's round
        self._membership, self._dispatcher, self._launch = membership, dispatcher, launch
        # The program may write from threads. This lock is held while the disk blocks, so neither it
        # nor the peer's lock is ever taken with the other held.
        self._lock = RLock()
        self.pid = os.getpid()  # a forked child inherits this object, but must not use it
        self._is_writable = False  # False during a replay, and once a recovery has begun
        self._epoch = 0
        self._logs: dict[Path, UndoLog | None] = {}  # None for a file that cannot be cut back
        self._noted_in: dict[Path, int] = {}  # the last epoch for which a length is on record
        self._announced: set[str] = set()
        self._backup_peer: int | None = None  # it has been told every name that this peer knows
        self._unsynced: set[Path] = set()
        self._unfinished_lines: dict[str, bytes] = {}  # by name
        # The epochs of the latest checkpoints, any of which the job may still go back to.
        self._in_memory: deque[int] = deque([0, 0], maxlen=2)
        self._on_disk = deque([0] * _limits.KEPT_CHECKPOINTS, maxlen=_limits.KEPT_CHECKPOINTS)
        dispatcher.on(c.FilesWritten, lambda _, notice: self.share_names(notice.names))

    # For the program.

    def name_of(self, path: str) -> str:
        """The name of the file at `path`, which stays right if the program changes directory."""
        if os.path.isabs(path) or os.getcwd() == self._launch.directory:
            return path
        whole, directory = Path(os.path.realpath(path)), self._job_directory()
        return str(whole.relative_to(directory) if whole.is_relative_to(directory) else whole)

    def path_of(self, name: str) -> Path:
        path = self._job_directory() / name
        real = Path(os.path.realpath(path))
        # A link such as /dev/stdout may lead to a pipe or an unlinked file, which has no path. The
        # real path is looked at twice, since another peer may create or remove the file meanwhile.
        has_no_path = not real.exists() and path.exists() and not real.exists()
        return path if has_no_path else real

    def open(self, name: str, *, empty: bool) -> bool:
        """Create a file if it is missing, or empty it. Return False if this peer may not write."""
        self._announce(name)
        with self._lock:
            if empty:
                self.flush()
            return self._change(name, b"", os.O_CREAT | (os.O_TRUNC if empty else 0))

    def write(self, name: str, data: bytes | memoryview, *, is_whole: bool) -> None:
        """Append `data` to a file. Unless it `is_whole`, keep it until its line has ended."""
        self._announce(name)
        with self._lock:
            self.changes += 1
            if start := self._unfinished_lines.pop(name, b""):
                data = start + data
            if is_whole or len(data) > _limits.PIECE_BYTES:
                self._change(name, data, 0)
            elif self._is_writable:
                self._unfinished_lines[name] = bytes(data)

    def flush(self) -> None:
        """Write the unfinished lines, before another peer or a checkpoint can depend on them."""
        if self._unfinished_lines:
            with self._lock:
                for name in list(self._unfinished_lines):
                    self._flush(name)

    def flush_file(self, name: str) -> None:
        with self._lock:
            self._flush(name)

    def prepare_to_read(self, name: str) -> None:
        """Bring a file up to date: undo what an abandoned generation wrote, and flush the rest."""
        with self._lock:
            if self._is_writable and self._membership.settings.restores:
                path = self.path_of(name)
                if path not in self._logs and self._new_log(path).has_writes_to_undo():
                    self._take(path)
            self.flush()  # the same file may have been opened under another name

    # For the runtime.

    def activate(self) -> None:
        self._epoch, self._is_writable = self._membership.first_round, True

    def halt(self) -> None:
        """Drop all further writes, since the recovery that has begun would only undo them."""
        self._is_writable = False

    def share_names(self, names: Sequence[str] = ()) -> None:
        """Note these names of files, and see that the oldest other member has all known names.

        So the two oldest members know every file, and one of them survives any single crash. Call
        this with the peer's lock held, and again whenever the members have changed.
        """
        membership = self._membership
        known = membership.output_files
        news = [name for name in names if name not in known]
        known.update(news)
        if not (known and membership.settings.recover and membership.is_live):
            return
        backup = next((peer for peer in membership.roster.staying() if peer != membership.me), None)
        if backup != self._backup_peer:
            self._backup_peer, news = backup, sorted(known)
        if news and backup is not None:
            self._dispatcher.tell(backup, c.FilesWritten(news))

    def cut_back(self) -> None:
        """After a recovery, put every file that the job is known to write back as it was.

        Call this only when all peers have stopped their earlier `main`. A file that no survivor has
        heard of is cut back when the program next uses it.
        """
        settings = self._membership.settings
        if not settings.restores:
            return
        listed = self._listed_names()
        if not self._membership.recoveries:  # so these are the files of an earlier run
            for name in listed:
                self._new_log(self.path_of(name)).check_is_present()
        for name in sorted({*self._known_names(), *listed}):
            self.prepare_to_read(name)

    def begin_epoch(self, epoch: int) -> None:
        """Note that this peer is saving its state, so later writes are not in that checkpoint."""
        self._epoch = epoch

    def note_committed(self, epoch: int) -> None:
        self._in_memory.append(epoch)

    def note_on_disk(self, epoch: int) -> None:
        self._on_disk.append(epoch)

    def sync(self) -> None:
        """Make what has been written as durable as a checkpoint on disk. Any thread may call."""
        with self._lock:
            paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())

    def note_finished(self) -> None:
        """Remove the undo logs of a job that has finished or, if it can be resumed, mark them."""
        membership = self._membership
        if membership.settings.folder is None:
            for name in self._known_names():
                self._new_log(self.path_of(name)).remove()
        elif membership.roster.leader == membership.me:
            for name in self._listed_names():
                with suppress(OSError):
                    self._new_log(self.path_of(name)).owner.note_finished()

    def _job_directory(self) -> Path:
        directory = self._membership.settings.directory
        # Another host may have the same files under another path.
        return Path(directory if os.path.isdir(directory) else self._launch.directory).absolute()

    def _flush(self, name: str) -> None:
        if data := self._unfinished_lines.pop(name, b""):
            self._change(name, data, 0)

    def _change(self, name: str, data: bytes | memoryview, flags: int) -> bool:
        """Open a file with `flags` and append `data`, having first recorded how to undo that."""
        if not self._is_writable:
            return False
        self.changes += 1
        path = self.path_of(name)
        try:
            if self._membership.settings.saves:
                self._prepare_undo(name, path, empties=bool(flags & os.O_TRUNC))
            elif path not in self._logs:
                self._logs[path] = None
                self._new_log(path).owner.supersede_others()
        except CheckpointError:
            if self._is_writable:
                raise
        if not self._is_writable:
            return False
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o666)
        except FileNotFoundError as error:
            if not flags & os.O_CREAT:
                error.add_note("it was removed, or is on a disk that not all of the peers share")
            raise
        try:
            while len(data):
                data = memoryview(data)[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
        return True

    def _prepare_undo(self, name: str, path: Path, *, empties: bool) -> None:
        settings = self._membership.settings
        log = self._logs[path] if path in self._logs else self._take(path)
        if log is None:
            return
        log.check_still_taken()
        if path not in self._noted_in and settings.folder is not None:
            with suppress(OSError):  # the next checkpoint warns of a folder that cannot be written
                self._output_list().add(settings.first_run, name)
        if self._noted_in.get(path) != (epoch := self._epoch):
            log.note_length(epoch, self._oldest_needed_epoch())
            self._noted_in[path] = epoch
        if empties:
            log.keep_contents(str(self._membership.me))
        if settings.folder is not None:
            self._unsynced.add(path)

    def _oldest_needed_epoch(self) -> int:
        settings = self._membership.settings
        if settings.folder is None:
            return self._in_memory[0]
        return min(self._on_disk[0], self._in_memory[0]) if settings.recover else self._on_disk[0]

    def _take(self, path: Path) -> UndoLog | None:
        """Start to use a file in this generation. A device or a pipe has no log."""
        log: UndoLog | None = None
        path.parent.stat()  # for the usual error if the folder is missing
        if not _is_special(path):
            log = self._new_log(path)
            if not log.take(self._launch.say, lambda: self._membership.is_live):
                self.halt()
        self._logs[path] = log
        return log

    def _announce(self, name: str) -> None:
        """Tell other peers of a file, in case this peer is lost."""
        settings = self._membership.settings
        if name in self._announced or not (settings.saves and self._is_writable):
            return
        self._announced.add(name)
        with self._dispatcher.lock:
            self.share_names([name])

    def _listed_names(self) -> list[str]:
        settings = self._membership.settings
        with suppress(OSError):
            if settings.folder is not None:
                return self._output_list().names(settings.first_run)
        return []

    def _known_names(self) -> list[str]:
        with self._dispatcher.lock:
            return list(self._membership.output_files)

    def _output_list(self) -> OutputList:
        from phoenix._storage.output_list import OutputList

        assert self._membership.settings.folder is not None
        return OutputList(self._membership.settings.folder, self._launch.program)

    def _new_log(self, path: Path) -> UndoLog:
        from phoenix._storage.undo_log import UndoLog, Writer

        settings, generation = self._membership.settings, self._membership.generation
        runs = settings.first_run, settings.run
        return UndoLog(path, Writer(*runs, generation, settings.restores, settings.folder))


def _is_special(path: Path) -> bool:
    """Whether `path` is there but is no regular file, as a device or a pipe is.

    This looks only once, since a peer that is undoing writes may remove the file at any moment.
    """
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False
