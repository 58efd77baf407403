"""A folder of checkpoints, on storage that all peers share. Every method blocks.

- A checkpoint is written under a draft's name, and renamed once all of it is on the disk.
- An old one is removed only after a newer one is whole, so a failure never costs the last.
- Nothing is touched that does not have a checkpoint's name.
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
from typing import Any, Final

from phoenix import _limits
from phoenix._storage import checkpoint_format
from phoenix._storage.checkpoint_format import NewerFormatError, Receipt
from phoenix.errors import CheckpointError

_MANIFEST: Final = "manifest"
_DRAFT: Final = ".draft"
_ENTRY: Final = re.compile(r"checkpoint-([0-9]{8,})(\.draft)?")


@dataclass
class Stored:
    name: str
    summary: dict[str, Any]
    parts: dict[str, Receipt]


class CheckpointFolder:
    """Writing raises OSError, and reading CheckpointError."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._damaged: set[str] = set()

    def new_name(self) -> str:
        """Begin a checkpoint that is newer than any here."""
        self.folder.mkdir(parents=True, exist_ok=True)
        number = max(map(_number, self._entries()), default=0)
        while True:
            number += 1
            name = f"checkpoint-{number:08}"
            with suppress(FileExistsError):  # a shared folder's listing may be stale
                (self.folder / (name + _DRAFT)).mkdir()
                return name

    def write_part(self, name: str, part: str, blocks: Iterable[bytes | memoryview]) -> Receipt:
        if not checkpoint_format.PART_NAME.fullmatch(part) or part == _MANIFEST:
            raise ValueError(f"{part!r} cannot name a part of a checkpoint")
        draft = self.folder / (name + _DRAFT)
        if not draft.is_dir():
            raise FileNotFoundError(f"{draft} is not there; do all peers share {self.folder}?")
        with _durable(draft / part) as file:
            return checkpoint_format.write_blocks(file, blocks)

    def commit(self, name: str, summary: Mapping[str, Any], parts: Mapping[str, Receipt]) -> None:
        draft = self.folder / (name + _DRAFT)
        for part, (size_bytes, _) in parts.items():
            # Opening, unlike a bare stat, makes NFS ask its server.
            with (draft / part).open("rb") as written:
                if written.seek(0, os.SEEK_END) != size_bytes:
                    raise OSError(f"{draft / part} is not as its peer wrote it")
        with _durable(draft / _MANIFEST) as file:
            file.write(checkpoint_format.encode_manifest(summary, parts))
        _sync_folder(draft)
        draft.rename(self.folder / name)
        _sync_folder(self.folder)
        with suppress(OSError):
            self._prune(name)

    def discard(self, name: str) -> None:
        """Give up a checkpoint that was not committed."""
        shutil.rmtree(self.folder / (name + _DRAFT), ignore_errors=True)

    def newest(self, warn: Callable[[str], None]) -> Stored | None:
        """The newest checkpoint that passes every checksum. None if none was ever committed."""
        try:
            entries = self._entries()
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
                return self._verified(name)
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

    def read_part(self, stored: Stored, part: str) -> Iterator[memoryview]:
        with self._blamed_on(stored.name, part) as path, path.open("rb") as file:
            yield from checkpoint_format.read_blocks(file, stored.parts[part])

    def _verified(self, name: str) -> Stored:
        with self._blamed_on(name, _MANIFEST) as path, path.open("rb") as file:
            stored = Stored(
                name, *checkpoint_format.decode_manifest(file.read(_limits.MANIFEST_BYTES + 1))
            )
        for part in stored.parts:
            deque(self.read_part(stored, part), maxlen=0)
        return stored

    @contextmanager
    def _blamed_on(self, name: str, file: str) -> Iterator[Path]:
        whole = self.folder / name
        try:
            yield whole / file
        except NewerFormatError as error:
            raise NewerFormatError(f"{whole} {error}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{whole} is damaged: its file {file} {error}") from None
        except OSError as error:
            cause = f"its file {file} cannot be read ({error.strerror})"
            raise CheckpointError(f"{whole} is damaged: {cause}") from error

    def _entries(self) -> list[str]:
        """Newest first."""
        return sorted(filter(_ENTRY.fullmatch, os.listdir(self.folder)), key=_number, reverse=True)

    def _prune(self, newest: str) -> None:
        older = [name for name in self._entries() if _number(name) < _number(newest)]
        sound = [name for name in older if not name.endswith(_DRAFT) and name not in self._damaged]
        for name in set(older) - set(sound[: _limits.KEPT_CHECKPOINTS - 1]):
            # A draft first, so that one that is half removed does not look damaged.
            draft = self.folder / (name.removesuffix(_DRAFT) + _DRAFT)
            (self.folder / name).rename(draft)
            shutil.rmtree(draft, ignore_errors=True)


def _number(name: str) -> int:
    return int(name.removesuffix(_DRAFT).rpartition("-")[2])


@contextmanager
def _durable(path: Path) -> Iterator[BufferedWriter]:
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with suppress(OSError):  # the program may need the room
            path.unlink()
        raise


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
