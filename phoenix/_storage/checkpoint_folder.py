"""Manages the folder that holds a job's checkpoints, on storage that all peers share.

A crash at any moment leaves the last good checkpoint usable:

- A checkpoint is committed by an atomic rename. Its files are written in a sub-folder whose name
  ends in `.draft`, which loses that suffix only when all of them are synced to the disk.
- An old checkpoint is removed only after a newer one is committed.
- The checkpoints of another run are moved to a sub-folder `set-aside-N`, and are never removed.
- Files and folders that are not named like checkpoints are never touched.
"""

import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedWriter
from pathlib import Path
from typing import Any, Final, Self

from phoenix import _limits
from phoenix._storage import checkpoint_format
from phoenix._storage.checkpoint_format import NewerFormatError, PartChecksum
from phoenix.errors import CheckpointError

_MANIFEST: Final = "manifest"
_DRAFT: Final = ".draft"
_CHECKPOINT_NAME: Final = re.compile(r"checkpoint-([0-9]{8,})(\.draft)?")
_SET_ASIDE_NAME: Final = re.compile(r"set-aside-[0-9]+")


@dataclass
class StoredCheckpoint:
    """A committed checkpoint as its manifest describes it. `name` is the name of its sub-folder."""

    name: str
    summary: dict[str, Any]
    parts: dict[str, PartChecksum]


class CheckpointFolder:
    """Writes, finds and reads the checkpoints in one folder.

    To write a checkpoint, one peer calls `new_name`, each peer calls `write_part`, and then one
    peer calls `commit` or `discard`. Every method blocks on the disk. The methods that write raise
    OSError, and those that read raise CheckpointError.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._damaged: set[str] = set()  # these do not count among the checkpoints to keep

    def new_name(self) -> str:
        """Create the draft of a new checkpoint, numbered after all others, and return its name."""
        self.folder.mkdir(parents=True, exist_ok=True)
        number = max(map(number_of, self._names_newest_first()), default=0)
        while True:
            number += 1
            name = f"checkpoint-{number:08}"
            with suppress(FileExistsError):  # on NFS, the listing may be out of date
                (self.folder / (name + _DRAFT)).mkdir()
                return name

    def write_part(
        self, name: str, part: str, blocks: Iterable[bytes | memoryview]
    ) -> PartChecksum:
        """Write one file of the draft `name`, and return its size and checksum for `commit`."""
        if not checkpoint_format.PART_NAME.fullmatch(part) or part == _MANIFEST:
            raise ValueError(f"{part!r} cannot name a part of a checkpoint")
        draft = self.folder / (name + _DRAFT)
        if not draft.is_dir():
            raise FileNotFoundError(f"{draft} is not there; do all peers share {self.folder}?")
        with _synced_file(draft / part) as file:
            return checkpoint_format.write_blocks(file, blocks)

    def link_part(self, source: str, name: str, part: str, size_bytes: int) -> bool:
        """Give the draft `name` a hard link to a file of the checkpoint `source`, if possible.

        It is not if that file is gone or has the wrong size, or if the file system has no links.
        """
        path = self.folder / source / part
        with suppress(OSError):
            if path.stat().st_size == size_bytes:
                os.link(path, self.folder / (name + _DRAFT) / part)
                return True
        return False

    def commit(
        self, name: str, summary: Mapping[str, Any], parts: Mapping[str, PartChecksum]
    ) -> None:
        """Write the manifest, make the draft a real checkpoint, and remove the oldest checkpoints.

        Other peers wrote most of the parts, so this first checks that each is visible here in full.
        """
        draft = self.folder / (name + _DRAFT)
        for part, (size_bytes, _) in parts.items():
            # Opening the file makes NFS ask its server for the size, where a stat may be cached.
            with (draft / part).open("rb") as written:
                if written.seek(0, os.SEEK_END) != size_bytes:
                    raise OSError(f"{draft / part} is not as its peer wrote it")
        with _synced_file(draft / _MANIFEST) as file:
            file.write(checkpoint_format.encode_manifest(summary, parts))
        sync_to_disk(draft)
        draft.rename(self.folder / name)
        sync_to_disk(self.folder)
        with suppress(OSError):
            self._prune(name)

    def discard(self, name: str) -> None:
        """Remove the draft of a checkpoint that will not be committed."""
        shutil.rmtree(self.folder / (name + _DRAFT), ignore_errors=True)

    def discard_drafts(self) -> None:
        for name in self._names_newest_first():
            self.discard(name.removesuffix(_DRAFT))

    def set_aside(self) -> Path | None:
        """Move the committed checkpoints, if any, into a new sub-folder, and return its path."""
        if not self.committed():
            return None
        last = max((number_of(run.folder.name) for run in self.set_aside_runs()), default=0)
        place = self.folder / f"set-aside-{last + 1}"
        place.mkdir()
        self.move_to(place)
        self.discard_drafts()
        return place

    def move_to(self, place: Path) -> None:
        """Move the committed checkpoints to `place`. The newest goes last, in case of a crash."""
        for name in reversed(self.committed()):
            (self.folder / name).rename(place / name)
        sync_to_disk(place)
        sync_to_disk(self.folder)

    def set_aside_runs(self) -> list[Self]:
        """Return the sub-folders that `set_aside` has made, oldest first."""
        names = [path.name for path in self.folder.glob("set-aside-*")]
        ordered = sorted(filter(_SET_ASIDE_NAME.fullmatch, names), key=number_of)
        return [type(self)(self.folder / name) for name in ordered]

    def committed(self) -> list[str]:
        """Return the names of the committed checkpoints, newest first. Raises OSError."""
        try:
            return [name for name in self._names_newest_first() if not name.endswith(_DRAFT)]
        except FileNotFoundError:
            return []

    def newest_run(self) -> str | None:
        """Return the id of the run that wrote the newest readable manifest, if there is one.

        The first release recorded no id, and gives "".
        """
        for name in self.committed():
            with suppress(CheckpointError):
                return str(self.stored(name).summary.get("run", ""))
        return None

    def newest(
        self, warn: Callable[[str], None], *, drafts: bool = True
    ) -> StoredCheckpoint | None:
        """Return the newest checkpoint that passes every checksum, or None if none was committed.

        Drafts and damaged checkpoints are skipped, with a call of `warn` for each. If all committed
        checkpoints are damaged this raises CheckpointError, so that the job does not silently start
        again from the beginning. Without `drafts`, those are skipped silently.
        """
        try:
            entries = self._names_newest_first() if drafts else self.committed()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(f"{self.folder} cannot be read: {error.strerror}") from error
        faults = []
        for name in entries:
            if name.endswith(_DRAFT):
                warn(f"{self.folder / name} is torn, as its writers did not finish; skipping it")
                continue
            try:
                return self.verified(name)
            except NewerFormatError:
                raise
            except CheckpointError as error:
                self._damaged.add(name)
                faults.append(str(error))
                warn(f"{error}; skipping it")
        if faults:
            raise CheckpointError(
                f"no checkpoint in {self.folder} is whole: {faults[0]}; restore one from a backup, "
                "or move them away to start afresh"
            )
        return None

    def read_part(self, stored: StoredCheckpoint, part: str) -> Iterator[memoryview]:
        """Yield the blocks of one file of a checkpoint."""
        with self._reading(stored.name, part) as path, path.open("rb") as file:
            yield from checkpoint_format.read_blocks(file, stored.parts[part])

    def stored(self, name: str) -> StoredCheckpoint:
        """Read the manifest of a checkpoint, without checking its other files."""
        with self._reading(name, _MANIFEST) as path, path.open("rb") as file:
            summary, parts = checkpoint_format.decode_manifest(
                file.read(_limits.MANIFEST_BYTES + 1)
            )
            # The first release did not record the time.
            summary.setdefault("time", os.fstat(file.fileno()).st_mtime)
        return StoredCheckpoint(name, summary, parts)

    def verified(self, name: str) -> StoredCheckpoint:
        """Read every byte of a checkpoint, and raise CheckpointError if any is wrong."""
        stored = self.stored(name)
        for part in stored.parts:
            deque(self.read_part(stored, part), maxlen=0)
        return stored

    @contextmanager
    def _reading(self, name: str, file: str) -> Iterator[Path]:
        """Yield the path of a checkpoint's file, and name that file in any error."""
        checkpoint = self.folder / name
        try:
            yield checkpoint / file
        except NewerFormatError as error:
            raise NewerFormatError(f"{checkpoint} {error}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint} is damaged: its file {file} {error}") from None
        except OSError as error:
            cause = f"its file {file} cannot be read ({error.strerror})"
            raise CheckpointError(f"{checkpoint} is damaged: {cause}") from error

    def _names_newest_first(self) -> list[str]:
        return sorted(
            filter(_CHECKPOINT_NAME.fullmatch, os.listdir(self.folder)), key=number_of, reverse=True
        )

    def _prune(self, newest: str) -> None:
        """Remove what is older than `newest`, except for the latest few intact checkpoints."""
        older = [name for name in self._names_newest_first() if number_of(name) < number_of(newest)]
        intact = [name for name in older if not name.endswith(_DRAFT) and name not in self._damaged]
        for name in set(older) - set(intact[: _limits.KEPT_CHECKPOINTS - 1]):
            # Rename it to a draft first, so that a half-removed checkpoint does not look damaged.
            draft = self.folder / (name.removesuffix(_DRAFT) + _DRAFT)
            (self.folder / name).rename(draft)
            shutil.rmtree(draft, ignore_errors=True)


def locate(path: str | os.PathLike[str]) -> tuple[CheckpointFolder, str | None]:
    """Interpret a user's path: return its folder, and a name if the path is of one checkpoint."""
    place = Path(os.path.abspath(path))
    try:
        names = os.listdir(place)
    except OSError as error:
        raise CheckpointError(
            f"{place} cannot be read: {error.strerror}; give a job's --checkpoint-dir, or one "
            "checkpoint in it"
        ) from None
    if _CHECKPOINT_NAME.fullmatch(place.name) or {_MANIFEST, "record"} <= set(names):
        return CheckpointFolder(place.parent), place.name
    return CheckpointFolder(place), None


def main_folder(path: str) -> Path:
    """Return a checkpoint folder's real path or, for a set-aside run, that of the folder above."""
    folder = Path(os.path.realpath(path))
    return folder.parent if _SET_ASIDE_NAME.fullmatch(folder.name) else folder


def number_of(name: str) -> int:
    """Return the number at the end of the name of a checkpoint, a set-aside run or a file."""
    return int(name.removesuffix(_DRAFT).rpartition("-")[2])


@contextmanager
def _synced_file(path: Path) -> Iterator[BufferedWriter]:
    """Open a file for writing, and sync it to the disk at the end. On an error, remove the file."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with suppress(OSError):  # free the space, which the program may need
            path.unlink()
        raise


def sync_to_disk(path: Path) -> None:
    """Make a file, or the names in a folder, survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
