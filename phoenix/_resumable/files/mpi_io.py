"""MPI-IO's calls on the file system, with the undo journal when live, and the log in a replay.

MPI-IO differs from Python's files in that several ranks write parts of one file. So a write before
the file's present end may still replace nothing that a checkpoint needs. And no rank's overlay has
the whole file, so a replay cannot read back what set-up wrote, and gets that from the log.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Final

from phoenix._resumable.files.call_log import UNKNOWN
from phoenix._resumable.files.callers import unwatched
from phoenix._resumable.files.journal import Change
from phoenix._resumable.files.open_files import OpenFileTable
from phoenix._resumable.files.operations import FileOperations, key_for, place_of
from phoenix.mpi._io.storage import Storage

# These keys have no path, so that they also serve a file whose name holds the time.
_READ: Final = "MPI-IO read"
_SIZE: Final = "MPI-IO size"


class JournaledStorage(Storage):
    """Its descriptors are in the table of open files, so a jump reopens them as they were."""

    def __init__(self, operations: FileOperations, table: OpenFileTable) -> None:
        self._operations, self._table = operations, table
        self._written: set[str] = set()  # the files opened for writing, whose reads are logged

    @unwatched()
    def absolute(self, path: str) -> str:
        return self._operations.absolute(path) or path

    @unwatched()
    def open(self, path: str, flags: int) -> int:
        operations = self._operations
        if not path or operations.is_ignored(path):
            return super().open(path, flags)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            descriptor = (self._open_stand_in if operations.overlay else self._open)(path, flags)
            self._written.add(os.path.normpath(path))
        elif self._was_written(path) and operations.overlay:
            # The log has the reads, so it does not matter if the file has changed or gone.
            seen = operations.player.answer(key_for("read", path))
            size = seen[0] if isinstance(seen, list) else 0
            descriptor = operations.open_partial_stand_in(path, flags, size)
        else:
            descriptor = operations.open(path, flags, 0o666)
        return self._table.add(descriptor, path, flags, is_bare=True)

    def _was_written(self, path: str) -> bool:
        """The answer is logged, since a replay skips the loops in which the file was written."""
        key = key_for("MPI-IO written", path)
        return bool(self._operations.ask(key, lambda: os.path.normpath(path) in self._written))

    def _open(self, path: str, flags: int) -> int:
        """Open a file for writing. The journal needs no copy of it until `changing` says so."""
        operations, descriptor = self._operations, -1

        def open_and_measure() -> int:
            nonlocal descriptor
            change = Change.CREATE if flags & os.O_EXCL else Change.APPEND
            descriptor = operations.open_in_view(path, flags, 0o666, change)
            return os.fstat(descriptor).st_size

        operations.recorder.record(key_for("MPI-IO open", path), open_and_measure, is_change=True)
        return descriptor

    def _open_stand_in(self, path: str, flags: int) -> int:
        size = self._operations.player.answer(key_for("MPI-IO open", path))
        return self._operations.open_partial_stand_in(path, flags, 0 if size is UNKNOWN else size)

    @unwatched()
    def delete(self, path: str) -> None:
        if not path or self._operations.is_ignored(path):
            super().delete(path)
        else:
            self._operations.change("unlink", Change.REMOVE, [path], os.unlink)

    @unwatched()
    def size(self, descriptor: int) -> int:
        self._operations.queries += 1
        return int(self._operations.ask(_SIZE, partial(super().size, descriptor)))

    @unwatched()
    def read(self, descriptor: int, offset: int, into: memoryview, fill: Callable[[], int]) -> int:
        """Every read has an entry in the log, which is None if a replay can repeat the read."""
        operations, recorder = self._operations, self._operations.recorder
        if operations.overlay:
            seen = operations.player.answer(_READ)
            if not isinstance(seen, list) or seen[:2] != [offset, len(into)]:
                return fill()
            into[: len(seen[2])] = seen[2]
            return len(seen[2])
        count, seen = fill(), None
        entry = self._table.by_descriptor.get(descriptor)
        if entry and (entry.is_written or entry.opened_as in self._written):
            if count <= recorder.content_room and recorder.has_room(False):
                recorder.content_room -= count
                seen = [offset, len(into), bytes(into[:count])]
            elif not recorder.lost_read:
                recorder.lost_read = (
                    f"{operations.place()}, read more of {os.path.basename(entry.opened_as)} "
                    "through MPI-IO than can be recorded for a file that it opened for writing"
                )
        recorder.record(_READ, lambda: seen, is_change=False)
        return count

    @contextmanager
    def changing(self, descriptor: int, offset: int) -> Iterator[None]:
        operations = self._operations
        with unwatched():
            if descriptor in self._table.by_descriptor and not operations.overlay:
                if place := place_of(descriptor):
                    operations.journal.before_write_at(place, offset)
                else:
                    operations.before_write(descriptor, offset)
            yield
