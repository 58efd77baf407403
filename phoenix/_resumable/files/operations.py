"""Carries out the program's file operations: for real when live, and from the log in a replay."""

import errno
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final

from phoenix._resumable.files import call_log, callers
from phoenix._resumable.files.call_log import UNKNOWN, CallPlayer, CallRecorder
from phoenix._resumable.files.journal import Change, UndoJournal, temporary_in
from phoenix._resumable.files.views import Act, DiskView, OverlayView

ONLY_AT_OPEN: Final = os.O_CREAT | os.O_EXCL | os.O_TRUNC
_TAIL_BYTES: Final = 256
_MOST_INPUTS: Final = 200
_MOST_APPENDED: Final = 1000
_MOST_REOPENINGS: Final = 100


class FileOperations:
    """The state behind the patched functions. All paths are absolute."""

    def __init__(
        self,
        journal: UndoJournal,
        scratch: str | None,
        say: Callable[[str], None],
        is_own_code: Callable[[str], bool],
    ) -> None:
        self.journal, self._say, self._is_own_code = journal, say, is_own_code
        self.is_rehearsal = bool(scratch)
        self.live_view = DiskView(journal)
        if scratch:
            self.live_view = OverlayView(DiskView(None), scratch, journal)
        self.overlay: OverlayView | None = None  # set during a replay
        self.player = CallPlayer(None)
        self.unrepeatable: str | None = None
        self.is_in_rehearsed_loop: Callable[[], bool] = lambda: False
        self.queries = 0
        self.inputs: dict[str, list[int]] = {}  # the size and time of the first files read
        self.appended: dict[str, None] = {}  # the files most recently opened for appending
        self.own_files: set[str] = set()  # those that Phoenix itself has opened for writing
        self._command_places: set[str] = set()  # those that a rehearsal has warned of
        self._ignored = callers.ignored_paths(journal.home)
        self._incomplete: set[int] = set()  # the inodes of stand-ins that lack some contents
        self.new_log()

    @property
    def view(self) -> DiskView:
        return self.overlay or self.live_view

    def new_log(self) -> None:
        self.recorder = CallRecorder(self.place)

    def hold_back(self, prefix: str | None) -> None:
        """Begin a new, empty overlay in a temporary folder or, with None, go live."""
        if self.overlay:
            shutil.rmtree(self.overlay.folder, ignore_errors=True)
        self.overlay = None
        self._incomplete.clear()
        if prefix:
            folder = os.path.realpath(tempfile.mkdtemp(prefix=prefix))
            self.overlay = OverlayView(self.live_view, folder, None)

    def place(self) -> str:
        """Name the line of the program that is running."""
        frame = callers.caller()
        while frame and not self._is_own_code(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return "a library"
        return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"

    def is_called_by_program(self) -> bool:
        frame = callers.caller()
        return frame is not None and self._is_own_code(frame.f_code.co_filename)

    def cannot_repeat(self, what: str) -> None:
        if not self.overlay and not self.unrepeatable:
            self.unrepeatable = f"{self.place()}, {what}"

    def before_command(self) -> None:
        """Warn if a rehearsed loop runs a command. This cannot wait, as the command may fail."""
        if self.overlay or not self.is_in_rehearsed_loop():
            return
        if (place := self.place()) not in self._command_places:
            self._command_places.add(place)
            self._say(
                f"warning: {place}, runs a command, which cannot see the files that the rehearsal "
                "keeps in its scratch folder; what the command writes is real, and a restore will "
                "not undo it, here or in a real job"
            )

    def absolute(self, path: Any, dir_fd: int | None = None) -> str | None:
        """Return the absolute form of a path argument, or None if it is not a usable path."""
        try:
            name = os.fsdecode(path)
            if not name or "\0" in name:
                return None
            if name.startswith("/"):
                return name
            start = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        except (TypeError, OSError):
            return None
        return os.path.join(self.view.visible(start), name)

    def is_ignored(self, path: str) -> bool:
        return self._ignored.match(os.path.normpath(path) + "/") is not None

    def ask(self, key: str, call: Callable[[], Any]) -> Any:
        """Make a call that changes nothing, and whose result is plain data."""
        if not self.overlay:
            return self.recorder.record(key, call, is_change=False)
        answer = self.player.answer(key, may_repeat=self.player.is_whole)
        return call() if answer is UNKNOWN else answer

    def change(self, name: str, change: Change, paths: Sequence[str], act: Act) -> None:
        key = key_for(name, *paths)
        if not self.overlay:
            self.recorder.record(key, lambda: self.view.change(change, paths, act), is_change=True)
        elif self.player.answer(key) is not UNKNOWN or self._is_left_over(change, paths[0]):
            self.overlay.imitate(change, paths, act)
        else:
            if change is Change.CREATE:
                self._make_missing_folders(paths[0])
            self.overlay.change(change, paths, act)

    def enter_folder(self, path: str) -> None:
        """Change the working directory. In a replay, the folder may no longer exist."""
        place = self.view.locate(path)
        if self.overlay and not os.path.isdir(place):
            os.makedirs(place := self.overlay.own_place(path), exist_ok=True)
        os.chdir(place)

    def before_write(self, descriptor: int, offset: int | None) -> None:
        """Keep the contents of an open file, if a write at `offset` would replace some of them."""
        if self.overlay:
            return
        status = os.fstat(descriptor)
        if (os.lseek(descriptor, 0, os.SEEK_CUR) if offset is None else offset) < status.st_size:
            if place := place_of(descriptor):
                self.journal.before(Change.OVERWRITE, [place])
            elif status.st_nlink:  # the file was removed, and lives on in the journal
                self.journal.unshare(status, always=True)

    def open(self, path: str, flags: int, mode: int) -> int:
        change = _change_of(flags)
        key = key_for("write" if change else "read", path)
        if self.overlay:
            seen = self.player.answer(key, may_repeat=change is Change.APPEND)
            if seen is not UNKNOWN:
                return self.open_stand_in(path, flags, seen)
            if self._is_left_over(change, path):
                return self.open_stand_in(path, flags, [0, 0, None, None])
            if flags & os.O_CREAT:
                self._make_missing_folders(path)
            return self.open_in_view(path, flags, mode, change)
        descriptor = -1

        def open_and_describe() -> list[Any] | None:
            nonlocal descriptor
            descriptor = self.open_in_view(path, flags, mode, change)
            return self._describe(descriptor, flags)

        if change is Change.APPEND and self.recorder.count(key) >= _MOST_REOPENINGS:
            seen = open_and_describe()  # a replay repeats the last recorded outcome
        else:
            seen = self.recorder.record(key, open_and_describe, is_change=bool(change))
        if seen and change is Change.APPEND:
            self.appended.pop(path, None)
            self.appended[path] = None
            if len(self.appended) > _MOST_APPENDED:
                self.appended.pop(next(iter(self.appended)), None)
        elif seen and not change and len(self.inputs) < _MOST_INPUTS:
            self.inputs.setdefault(path, seen[:2])
        return descriptor

    def open_stand_in(self, path: str, flags: int, seen: list[Any] | None) -> int:
        """In a replay, open something that looks as `path` did when the first run opened it."""
        assert self.overlay
        if seen is None:  # a folder, a pipe or a device
            place = self.live_view.locate(path)
            if os.path.isfile(place) or not os.path.exists(place):
                place = os.devnull if _change_of(flags) else self.overlay.folder
            return os.open(place, flags)
        size, _, _, content = seen
        is_written = _change_of(flags) is not None
        is_read = flags & os.O_ACCMODE != os.O_WRONLY
        source = None
        if is_read and size and content is None:
            source, size = self._find(path, seen)
        if source and not is_written and os.path.getsize(source) <= size:
            return os.open(source, flags & ~os.O_NOFOLLOW)
        place = self.overlay.own_place(path) if is_written else temporary_in(self.overlay.folder)
        if source and source != place:
            shutil.copyfile(source, place)
        with suppress(FileNotFoundError):
            os.chmod(place, 0o600)
        with open(os.open(place, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(content or b"")
            file.flush()
            status = os.fstat(file.fileno())
            if size == 0 or content or source:
                self._incomplete.discard(status.st_ino)
            elif status.st_size != size:
                self._incomplete.add(status.st_ino)
            file.truncate(size)
        descriptor = os.open(place, flags & ~ONLY_AT_OPEN)
        if not is_written:
            os.unlink(place)
        return descriptor

    def open_partial_stand_in(self, path: str, flags: int, size: int) -> int:
        """In a replay, open a stand-in that will lack what other ranks write to the file."""
        written = self.open_stand_in(path, os.O_WRONLY, [size, 0, None, None])
        try:
            self._incomplete.add(os.fstat(written).st_ino)
            return os.open(f"/proc/self/fd/{written}", flags & ~ONLY_AT_OPEN)
        finally:
            os.close(written)

    def open_in_view(self, path: str, flags: int, mode: int, change: Change | None) -> int:
        """Open a file without the log. `change` is what the journal must be able to undo."""
        place = self.view.locate(path)
        if not change or (os.path.exists(place) and not os.path.isfile(place)):
            return os.open(place, flags, mode)
        return int(self.view.change(change, [path], lambda place: os.open(place, flags, mode)))

    def _is_left_over(self, change: Change | None, path: str) -> bool:
        """Whether a creation that is not in the log would trip over the first run's file.

        The calls of a forked child are not in the log.
        """
        if change is not Change.CREATE:
            return False
        place = self.view.locate(path, follow=False)
        is_real = place == self.live_view.locate(self.view.resolve(path, False), follow=False)
        return is_real and os.path.lexists(place)

    def _make_missing_folders(self, path: str) -> None:
        """In a replay, let a creation that is not in the log succeed without its folder.

        The folder may be named after the time, and be made by another rank in its own overlay.
        """
        assert self.overlay
        if not os.path.lexists(self.overlay.locate(os.path.dirname(path))):
            self.overlay.own_place(path)

    def _describe(self, descriptor: int, flags: int) -> list[Any] | None:
        """Return a newly opened file's size, time, checksum of its end, and contents if small."""
        status = os.fstat(descriptor)
        size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            return None
        if flags & os.O_ACCMODE == os.O_WRONLY or not size:
            return [size, 0, None, None]
        tail = content = None
        with suppress(OSError):  # O_DIRECT and O_PATH do not allow these reads
            if size <= min(call_log.FILE_BYTES, self.recorder.content_room):
                self.recorder.content_room -= size
                content = os.pread(descriptor, size, 0)
                size = len(content)
            elif self.recorder.has_room(False):
                tail = _tail_checksum(descriptor, size)
        return [size, status.st_mtime_ns, tail, content]

    def _find(self, path: str, seen: list[Any]) -> tuple[str, int]:
        """Find the contents of a file that was too large to record: a place and a length."""
        assert self.overlay
        size, time, tail, _ = seen
        real, own = self.live_view.locate(path), self.overlay.own_place(path)
        earlier = self.journal.pre_images(os.path.realpath(real))
        # A rehearsal changes only its scratch folder, so the original is still on the disk.
        originals = [path, self.live_view.resolve(path)] if self.is_rehearsal else []
        for place in (real, *earlier, *originals):
            # Archives and images may give every file the same time.
            if size_and_time(place) == [size, time] and tail in (None, tail_checksum(place, size)):
                return place, size
        has_own = os.path.isfile(own) and os.stat(own).st_ino not in self._incomplete
        if has_own and os.path.getsize(own) == size and tail in (None, tail_checksum(own, size)):
            return own, size
        alike = [
            place
            for place in (*earlier, real)
            if tail is not None and tail_checksum(place, size) == tail
        ]
        if alike and alike[0] == self._only_grown(real, earlier, size):
            return alike[0], size
        if not (alike or has_own or os.path.isfile(real)):
            raise OSError(
                errno.ENOENT,
                "set-up read this file, which has been removed and was too large to record for "
                "the replay; put the file back, or have the program keep it",
            )
        # A file that ends as it did may still have changed further up.
        self._say(
            f"warning: {path} has changed since set-up read it, and was too large to record, so "
            "the replay may read other contents; saved variables are not affected, but whatever "
            "set-up rebuilds from the file may be"
        )
        if alike:
            return alike[0], size
        place = own if has_own else real
        return place, os.path.getsize(place)

    def _only_grown(self, real: str, earlier: list[str], size: int) -> str | None:
        """Return a version of a file to which the job has only added since it had `size` bytes."""
        if self.journal.first_length(os.path.realpath(real)) != size:
            return None
        first_copy = next(filter(os.path.isfile, earlier), None)
        if first_copy is None:
            return real
        # A copy of the same size and another time is from before set-up rewrote the file.
        return first_copy if os.path.getsize(first_copy) > size else None


def key_for(name: str, *paths: str) -> str:
    return "\0".join([name, *map(os.path.normpath, paths)])


def place_of(descriptor: int) -> str | None:
    """Return where an open file is now, after any renames, or None if it has been removed."""
    with suppress(OSError):
        place = os.readlink(f"/proc/self/fd/{descriptor}")
        is_removed_on_nfs = os.path.basename(place).startswith(".nfs")
        if os.path.samestat(os.stat(place), os.fstat(descriptor)) and not is_removed_on_nfs:
            return place
    return None


def size_and_time(place: str) -> list[int] | None:
    try:
        status = os.stat(place)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def tail_checksum(place: str, length: int) -> int | None:
    """Return a checksum of the bytes just before `length`, or None if they cannot be read."""
    with suppress(OSError), open(place, "rb", buffering=0) as file:
        return _tail_checksum(file.fileno(), length)
    return None


def _tail_checksum(descriptor: int, length: int) -> int:
    count = min(length, _TAIL_BYTES)
    return zlib.crc32(os.pread(descriptor, count, length - count))


def _change_of(flags: int) -> Change | None:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Change.CREATE
    if flags & os.O_TRUNC:
        return Change.EMPTY
    if flags & os.O_ACCMODE == os.O_RDONLY:
        return Change.APPEND if flags & os.O_CREAT else None
    return Change.APPEND if flags & os.O_APPEND else Change.OVERWRITE
