"""The undo log of one file of `phoenix.open`, with which it is cut back to a checkpoint.

An *epoch* is the time from one checkpoint to the next, and is numbered by the checkpoint's round.
Before the first write of an epoch, the writer records the file's length. Before it empties the
file, it also keeps a copy. To go back to a checkpoint is to undo its epoch and all later ones,
newest first. The log is in a folder beside the file, so that it outlasts the writer:

    .phoenix-files/NAME/FIRST_RUN/
        length.EPOCH.RUN.GENERATION.LENGTH   LENGTH is -1 if there was no file
        copy.EPOCH                           what the file held before it was emptied in that epoch
        pruned.EPOCH                         epochs up to this one can no longer be undone
        claim.RUN.GENERATION                 one peer of that generation has begun to undo
        ready.RUN.GENERATION                 it has finished, so the generation's peers may write

All of those but the copies are empty, and file_owner.py adds some more. FIRST_RUN is shared by a
run and all that resume it. Several peers may use one log at the same time. They need no file locks,
which some shared file systems lack. Every method blocks on the disk.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from phoenix._storage.checkpoint_folder import sync_to_disk
from phoenix._storage.file_owner import FileOwner
from phoenix.errors import CheckpointError

FOLDER_NAME: Final = ".phoenix-files"
_NO_FILE: Final = -1
_POLL_S: Final = 0.005


class Writer(NamedTuple):
    """The generation of a job that writes, and how the job has got there."""

    first_run: str
    run: str
    generation: int
    restores: tuple[tuple[int, int], ...]  # (generation, the epoch that it went back to)
    checkpoint_folder: str | None = None


class _Record(NamedTuple):
    """The length that the file had when an epoch began."""

    epoch: int
    run: str
    generation: int
    length: int

    @property
    def name(self) -> str:
        return ".".join(map(str, ("length", *self)))


class UndoLog:
    """One peer's access to the undo log of the file at `path`."""

    def __init__(self, path: Path, writer: Writer) -> None:
        self._path, self._writer = path, writer
        self._folder = path.parent / FOLDER_NAME / path.name / writer.first_run
        self._claim = self._folder / f"claim.{writer.run}.{writer.generation}"
        self._ready = self._claim.with_name(self._claim.name.replace("claim", "ready", 1))
        self.owner = FileOwner(path, self._folder, writer.checkpoint_folder)

    def check_is_present(self) -> None:
        """Raise if the file is there without its log, though an earlier run has made one."""
        if self._path.exists() and not self._folder.exists():
            raise CheckpointError(
                f"{self._path} cannot be cut back to the checkpoint without the hidden folder "
                f"{FOLDER_NAME} that was beside it; copy that along, or to go on with the file as "
                f"it is, create the folder {self._folder}"
            )

    def has_writes_to_undo(self) -> bool:
        return self.owner.is_superseded() or any(map(self._is_abandoned, self._records()))

    def take(self, say: Callable[[str], None], is_wanted: Callable[[], bool]) -> bool:
        """Undo what abandoned generations wrote, or wait for the peer that is doing so.

        Returns False if `is_wanted()` became false during the wait.
        """
        self._make_folder()
        while self._ready.name not in os.listdir(self._folder):
            try:
                self._claim.touch(exist_ok=False)
            except FileExistsError:
                if not is_wanted():
                    return False
                time.sleep(_POLL_S)
                continue
            try:
                self._shut_out_earlier_generations()
                self.owner.take_file(self._writer.run, say)
                self._undo(say)
                self._ready.touch()
            except BaseException:
                self._claim.unlink(missing_ok=True)  # or the other peers would wait for ever
                raise
        return True

    def check_still_taken(self) -> None:
        """Raise if another job, or a later generation of this one, has taken the file since."""
        if not self._ready.exists():
            raise CheckpointError(
                f"{self._path} is no longer this job's: another job has opened it with "
                f"phoenix.open, or {self._folder} was removed; give each job a file of its own"
            )

    def note_length(self, epoch: int, oldest_needed: int) -> None:
        """Prepare for the first write of `epoch`, and forget the epochs before `oldest_needed`."""
        # Read the length first. Peers record before they write, so if the epoch still has no
        # record, this is its starting length.
        length = self._length()
        records = self._records()
        if not records or records[-1].epoch < epoch:
            record = _Record(epoch, self._writer.run, self._writer.generation, length)
            (self._folder / record.name).touch()
            self._sync(self._folder)
            self._prune(records, oldest_needed)

    def keep_contents(self, temporary_name: str) -> None:
        """Prepare for the file to be emptied. `note_length` must have been called in this epoch."""
        record = self._records()[-1]
        copy, temporary = self._copy_of(record), self._folder / f"temporary.{temporary_name}"
        if record.length > 0 and self._length() > 0 and not copy.exists():
            shutil.copy2(self._path, temporary)
            self._sync(temporary)
            # If another peer has made its copy meanwhile, it may also have emptied the file.
            if copy.exists():
                temporary.unlink()
            else:
                temporary.rename(copy)
                self._sync(self._folder)

    def remove(self) -> None:
        """Remove the log, and the folders above it if that leaves them empty."""
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            self._folder.parent.rmdir()
            self._folder.parents[1].rmdir()

    def _make_folder(self) -> None:
        while True:
            self._folder.parents[1].mkdir(exist_ok=True)
            # Another job that finishes removes the folders above its own log, if they are empty.
            with suppress(FileNotFoundError):
                self._folder.parent.mkdir(exist_ok=True)
                return self._folder.mkdir(exist_ok=True)

    def _shut_out_earlier_generations(self) -> None:
        writer = self._writer
        for entry in [*self._folder.glob("claim.*"), *self._folder.glob("ready.*")]:
            _, run, generation = entry.name.split(".")
            if run == writer.run and int(generation) > writer.generation:
                raise CheckpointError(f"{self._path} is written by a job that has lost this peer")
            if (run, int(generation)) != (writer.run, writer.generation):
                entry.unlink(missing_ok=True)

    def _undo(self, say: Callable[[str], None]) -> None:
        """Undo the abandoned epochs. If this is interrupted, the next call carries on."""
        records = list(filter(self._is_abandoned, self._records()))
        if not records:
            return
        goal = self._goal(records[0])
        if any(0 < goal <= int(each.suffix[1:]) for each in self._folder.glob("pruned.*")):
            raise self._cannot_cut("that checkpoint is older than the newest two")
        if records[-1].run != self._writer.run:
            self._keep_removed_bytes(records, say)
        for record in reversed(records):
            with suppress(FileNotFoundError):
                self._copy_of(record).replace(self._path)
            if record.length == _NO_FILE:
                self._path.unlink(missing_ok=True)
            elif self._length() >= record.length:
                os.truncate(self._path, record.length)
            elif record == records[0] and record.length > 0:
                raise self._cannot_cut(f"it had {record.length:,} bytes then, and has lost some")
            (self._folder / record.name).unlink()
        for pruned in self._folder.glob("pruned.*") if goal == 0 else ():
            pruned.unlink()

    def _keep_removed_bytes(self, records: list[_Record], say: Callable[[str], None]) -> None:
        """Copy what a resumed run is about to remove, as it may hold results."""
        was_emptied = any(self._copy_of(record).exists() for record in records)
        start = 0 if was_emptied else max(records[0].length, 0)
        if self._length() > start:
            kept = self._folder.with_name(f"removed-{self._writer.run}")
            with self._path.open("rb") as source, kept.open("wb") as copy:
                source.seek(start)
                shutil.copyfileobj(source, copy)
            say(f"{self._path} was cut back to the checkpoint; what was removed is in {kept}")

    def _prune(self, records: list[_Record], oldest_needed: int) -> None:
        """Forget old epochs. A restart from the beginning needs the oldest record and copy."""
        old = [record for record in records if record.epoch < oldest_needed]
        first_with_copy = next((each for each in old if self._copy_of(each).exists()), None)
        kept = {record.epoch for record in (*old[:1], first_with_copy) if record}
        if unneeded := [record for record in old if record.epoch not in kept]:
            newest = unneeded[-1].epoch
            (self._folder / f"pruned.{newest}").touch()
            for earlier in self._folder.glob("pruned.*"):
                if int(earlier.suffix[1:]) < newest:
                    earlier.unlink(missing_ok=True)
            for record in unneeded:
                self._copy_of(record).unlink(missing_ok=True)
                (self._folder / record.name).unlink(missing_ok=True)

    def _goal(self, record: _Record) -> float:
        """The earliest epoch that the job has gone back to since `record` was made."""
        is_this_run = record.run == self._writer.run
        later = [
            epoch
            for generation, epoch in self._writer.restores
            if not is_this_run or generation > record.generation
        ]
        return min(later, default=float("inf"))

    def _is_abandoned(self, record: _Record) -> bool:
        return record.epoch >= self._goal(record)

    def _records(self) -> list[_Record]:
        """The log's records, oldest first."""
        names = [entry.name.split(".") for entry in self._folder.glob("length.*")]
        return sorted(
            _Record(int(epoch), run, int(generation), int(length))
            for _, epoch, run, generation, length in names
        )

    def _copy_of(self, record: _Record) -> Path:
        return self._folder / f"copy.{record.epoch}"

    def _length(self) -> int:
        try:
            # Opening the file makes NFS ask its server for the size, where a stat may be cached.
            with self._path.open("rb") as file:
                return file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return _NO_FILE

    def _sync(self, path: Path) -> None:
        """A job that has checkpoints on disk needs its log after a power failure too."""
        if self._writer.checkpoint_folder is not None:
            sync_to_disk(path)

    def _cannot_cut(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} cannot be cut back to the checkpoint: {why}; to go on with the file as "
            f"it is, empty {self._folder} and resume"
        )
