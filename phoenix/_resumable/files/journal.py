"""The undo journal: what each path held before the job first changed it in an epoch.

An *epoch* is the time from one checkpoint to the next, and has the number of the first. All ranks
share a journal folder, and each publishes a path's pre-image before changing the path. Only the
first to publish succeeds. No rank can have changed the path before that, so the published
pre-image is the state at the start of the epoch, and the ranks need no locks and no common clock.
"""

import errno
import hashlib
import json
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, Final

UNDO_PREFIX: Final = ".phoenix-undo-"
KEPT_PREFIX: Final = ".phoenix-kept-"
HIDDEN: Final = (UNDO_PREFIX, KEPT_PREFIX)
START: Final = -1  # the epoch before the first checkpoint
_CACHED_PATHS: Final = 50_000
_ABOUT: Final = "Phoenix needs this folder to put a job's files back to a checkpoint.\n"


class Change(Enum):
    """What a call does to its path. RENAME and LINK have two paths."""

    CREATE = auto()  # fails if the path exists
    APPEND = auto()
    OVERWRITE = auto()
    EMPTY = auto()
    METADATA = auto()
    LINK_METADATA = auto()  # of a symbolic link itself, where the path is one
    REMOVE = auto()
    RENAME = auto()
    LINK = auto()


class UndoJournal:
    """One rank's access to the journal folders. All paths are absolute, with no symbolic links."""

    def __init__(
        self, run: str, rank: int, home: str, scratch: str | None, announce: Callable[[], None]
    ) -> None:
        self.name, self.home, self.epoch = UNDO_PREFIX + run, home, START
        # For each folder that this rank has used, some of the paths that it has written there.
        self.folders: dict[str, dict[str, None]] = {}
        self._rank, self._scratch, self._announce = rank, scratch, announce
        self._being_saved: int | None = None
        self._markers: dict[str, str] = {}
        self._folder_of: dict[str, str] = {}
        self._lacks_data: dict[str, bool] = {}  # has an entry for each path noted in this epoch
        self._lengths: dict[str, int] = {}  # of the same paths, when the epoch began

    @property
    def usual_folder(self) -> str:
        return os.path.join(self._scratch or self.home, self.name)

    def before(self, change: Change, paths: Sequence[str]) -> None:
        """Record what is needed to undo a change that is about to be made."""
        path, target = paths[0], paths[-1]
        if change is Change.CREATE:
            if not os.path.lexists(path):
                self._note(path)
        elif change is Change.APPEND:
            self._note(path)
        elif change in (Change.OVERWRITE, Change.EMPTY):
            self._note(path, _copy)
            with suppress(FileNotFoundError, NotADirectoryError):
                self.unshare(os.stat(path))
        elif not os.path.lexists(path):
            return  # the call will fail
        elif change in (Change.METADATA, Change.LINK_METADATA):
            self._note(path)
        elif change is Change.REMOVE:
            self._note(path, link_or_copy)
        elif change is Change.LINK:
            self._note(path, _copy)
            self._note(target)
        else:
            self._note(target, link_or_copy)
            keep = link_or_copy if self.folder_for(path) == self.folder_for(target) else _copy
            for each in _tree(path):
                self._note(each, keep)
                self._note(target + each[len(path) :])

    def before_write_at(self, path: str, offset: int) -> None:
        """Record what is needed to undo a change to a file's bytes from `offset` on.

        What the file has gained in this epoch will be cut off, so it needs no copy. That lets
        several ranks add their parts to a file in any order.
        """
        self._note(path)
        if offset < self._lengths.get(path, math.inf):
            self._note(path, _copy)
        if offset < (status := os.stat(path)).st_size:
            self.unshare(status)

    def unshare(self, status: os.stat_result, *, always: bool = False) -> None:
        """Replace by copies the pre-images that are hard links to a file about to be changed."""
        if (status.st_nlink == 1 and not always) or not stat.S_ISREG(status.st_mode):
            return
        for folder in list(self.folders):
            for _, epoch in reversed(epochs(folder)):  # `forget_before` moves them to the first
                for name in names_in(epoch):
                    data = f"{epoch}/{name}"
                    with suppress(FileNotFoundError):
                        if name.endswith(".data") and os.path.samestat(os.stat(data), status):
                            _copy(data, temporary := temporary_in(folder))
                            os.replace(temporary, data)

    @contextmanager
    def ending_epoch(self, following: int) -> Iterator[None]:
        """Keep the last flushes out of the `following` epoch, which other ranks may have begun."""
        self._being_saved = following
        try:
            yield
        finally:
            self._being_saved = None

    def begin_epoch(self, number: int, lengths: dict[str, int]) -> dict[str, Any]:
        """Begin an epoch with the lengths of the growing files, and describe the folders."""
        self.epoch = number
        self._lacks_data.clear()
        self._lengths.clear()
        places = {path: self.folder_for(path) for path in lengths}
        described = {}
        for folder in sorted({*self.folders, *places.values()}):
            here = {path: lengths[path] for path in lengths if places[path] == folder}
            written = [*here, *self.folders.get(folder, ())]
            example = next(filter(os.path.lexists, written), None)
            if example or not is_temporary(folder):
                self._enter(folder)
                described[folder] = {"token": os.urandom(8).hex(), "lengths": here, "file": example}
                write_lengths(folder, number, self._rank, described[folder])
        return described

    def forget_before(self, number: int) -> None:
        """Merge older epochs into the first, which a restart from the beginning still needs."""
        for folder in list(self._markers):
            ranks = [int(name.partition(".")[0]) for name in names_in(f"{folder}/writers")]
            if self._rank != min(ranks, default=None):
                continue
            first = f"{folder}/epochs/{START}"
            os.makedirs(first, exist_ok=True)
            for epoch in [place for each, place in epochs(folder) if START < each < number]:
                # The tokens go first, so that a half-merged epoch cannot be restored.
                for name in sorted(names_in(epoch), key=lambda name: (name[:4] != "rank", name)):
                    key, _, suffix = name.partition(".")
                    with suppress(FileNotFoundError):
                        if not suffix or (suffix == "data" and _has_bytes(read(f"{first}/{key}"))):
                            publish(f"{epoch}/{name}", f"{first}/{name}")
                        else:
                            os.unlink(f"{epoch}/{name}")
                with suppress(OSError):
                    os.rmdir(epoch)

    def pre_images(self, path: str) -> list[str]:
        """Return the places where earlier contents of `path` may be."""
        return [f"{epoch}/{key_of(path)}.data" for _, epoch in epochs(self.folder_for(path))]

    def first_length(self, path: str) -> int | None:
        """Return the length of a file before the job first changed it, if the job has done so."""
        for _, epoch in epochs(self.folder_for(path)):
            with suppress(FileNotFoundError):
                length: int | None = read(f"{epoch}/{key_of(path)}").get("length")
                return length
        return None

    def folder_for(self, path: str) -> str:
        """Choose the journal folder for a path. Every rank makes the same choice."""
        if self._scratch:
            return self.usual_folder
        parent = os.path.dirname(path)
        if parent not in self._folder_of:
            if len(self._folder_of) > _CACHED_PATHS:
                self._folder_of.clear()
            self._folder_of[parent] = os.path.join(self._base_above(parent), self.name)
        return self._folder_of[parent]

    def _base_above(self, folder: str) -> str:
        """Find a writable folder on the same device that the program is unlikely to remove."""
        base, device = None, None
        while True:
            with suppress(OSError):
                status = os.stat(folder)
                if device not in (None, status.st_dev):
                    break
                device = status.st_dev
                if stat.S_ISDIR(status.st_mode) and os.access(folder, os.W_OK | os.X_OK):
                    base = folder
                    holds_home = os.path.commonpath([folder, self.home]) == folder
                    is_shared = status.st_mode & stat.S_ISVTX
                    if holds_home or is_shared or folder == os.path.expanduser("~"):
                        break
            if folder == "/":
                break
            folder = os.path.dirname(folder)
        return base or (self.home if os.access(self.home, os.W_OK) else tempfile.gettempdir())

    def _enter(self, folder: str) -> None:
        """Create the folder on first use, and later check that this process may still write."""
        if folder not in self._markers:
            self.folders.setdefault(folder, {})
            self._announce()
            os.makedirs(folder, mode=0o700, exist_ok=True)
            os.makedirs(f"{folder}/writers", exist_ok=True)
            marker = f"{folder}/writers/{self._rank}.{os.urandom(8).hex()}"
            for path, text in ((f"{folder}/README", _ABOUT), (marker, "")):
                with open(path, "w", encoding="ascii") as file:
                    file.write(text)
            self._markers[folder] = marker
        elif not os.path.lexists(self._markers[folder]):
            raise OSError(
                errno.ESTALE,
                f"this process may no longer change files: the job has restarted without it, or "
                f"{folder} was removed; leave that folder in place while the job runs",
            )

    def _note(self, path: str, keep: Callable[[str, str], None] | None = None) -> None:
        """Publish what `path` is and, with `keep`, its contents, unless this epoch has them."""
        folder = self.folder_for(path)
        self._enter(folder)
        lacks_data = self._lacks_data.get(path)
        if lacks_data is None:
            if len(self._lacks_data) > _CACHED_PATHS:
                self._lacks_data.clear()
                self._lengths.clear()
            if len(written := self.folders[folder]) > 1000:
                self.folders[folder] = written = dict.fromkeys(
                    [*filter(os.path.lexists, list(written))][:100]
                )
            written[path] = None
            state = describe(path)
            record = f"{self._newest_epoch(folder)}/{key_of(path)}"
            if os.path.exists(record) or not publish(_written(folder, state), record):
                state = read(record)
            lacks_data, self._lengths[path] = _has_bytes(state), state.get("length", 0)
        if keep and lacks_data:
            name = f"{key_of(path)}.data"
            if not os.path.exists(f"{self._newest_epoch(folder)}/{name}"):
                # If the file has gone, another rank has published its contents meanwhile.
                with suppress(FileNotFoundError, IsADirectoryError):
                    keep(path, temporary := temporary_in(folder))
                    publish(temporary, f"{self._newest_epoch(folder)}/{name}")
            lacks_data = False
        self._lacks_data[path] = lacks_data

    def _newest_epoch(self, folder: str) -> str:
        """Other ranks may be in a later epoch, if a checkpoint was abandoned half way."""
        found = [each for each in epochs(folder) if each[0] != self._being_saved]
        if found and found[-1][0] >= self.epoch:
            return found[-1][1]
        os.makedirs(place := f"{folder}/epochs/{self.epoch}", exist_ok=True)
        return place


def describe(path: str) -> dict[str, Any]:
    """Return the record of what is at `path` now."""
    try:
        status = os.lstat(path)
        state = {"path": path, "kind": "other", "mode": stat.S_IMODE(status.st_mode)}
        if stat.S_ISREG(status.st_mode):
            # Opening the file makes NFS ask its server for the size, where a stat may be cached.
            with suppress(PermissionError), open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
            return state | {"kind": "file", "length": status.st_size}
        if stat.S_ISLNK(status.st_mode):
            return {"path": path, "kind": "link", "target": os.readlink(path)}
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return {"path": path, "kind": "absent"}
    return state | {"kind": "folder"} if stat.S_ISDIR(status.st_mode) else state


def write_lengths(folder: str, epoch: int, rank: int, described: dict[str, Any]) -> None:
    os.makedirs(place := f"{folder}/epochs/{epoch}", exist_ok=True)
    os.replace(_written(folder, described), f"{place}/rank.{rank}")


def epochs(folder: str) -> list[tuple[int, str]]:
    """Return the number and path of each epoch in a journal folder, oldest first."""
    return sorted((int(name), f"{folder}/epochs/{name}") for name in names_in(f"{folder}/epochs"))


def is_temporary(folder: str) -> bool:
    """Whether a journal folder is for temporary files, which each host has for itself."""
    return os.path.dirname(folder) in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")


def key_of(path: str) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read(record: str) -> Any:
    with open(record, "rb") as file:
        return json.load(file)


def temporary_in(folder: str) -> str:
    return f"{folder}/temporary.{os.urandom(8).hex()}"


def publish(source: str, target: str) -> bool:
    """Move `source` to `target` atomically. If `target` exists, drop `source` and return False."""
    try:
        os.link(source, target, follow_symlinks=False)
        is_first = True
    except FileExistsError:
        is_first = False
    except OSError:  # the file system has no hard links
        if is_first := not os.path.lexists(target):
            os.rename(source, target)
            return True
    os.unlink(source)
    return is_first


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        _copy(source, target)


def _copy(source: str, target: str) -> None:
    shutil.copy2(source, target)


def _written(folder: str, value: object) -> str:
    with open(temporary := temporary_in(folder), "w", encoding="ascii") as file:
        file.write(json.dumps(value))
    return temporary


def _has_bytes(state: dict[str, Any]) -> bool:
    return bool(state.get("length"))


def _tree(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        for name in names_in(path):
            yield from _tree(f"{path}/{name}")
