"""Tracks the program's open files, describes them for a checkpoint, and reopens them from it."""

import fcntl
import io
import os
import stat
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from phoenix._resumable.files.callers import unwatched
from phoenix._resumable.files.operations import ONLY_AT_OPEN, FileOperations, place_of
from phoenix._resumable.files.text_position import text_position
from phoenix.errors import CheckpointError

RAW_FILE: Final = io.FileIO
_BUFFERED: Final = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
FILE_TYPES: Final = (RAW_FILE, *_BUFFERED, io.TextIOWrapper)
# The program keeps the result of `os.open` as a number, which must be free in a later process too.
_FIRST_BARE_DESCRIPTOR: Final = 600


@dataclass(eq=False)
class TrackedFile:
    """An open regular file. `layers` are its raw, buffered and text objects, if it has any."""

    descriptor: int
    opened_as: str
    flags: int
    site: str
    status: os.stat_result
    is_bare: bool = True  # the program closes the descriptor itself
    options: dict[str, Any] | None = None
    layers: list["weakref.ref[Any]"] = field(default_factory=list)

    @property
    def is_written(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    def objects(self) -> list[Any]:
        """Return the layers that are still usable, from the raw one up."""
        found = []
        with suppress(ValueError):  # raised by a layer that has been detached
            for reference in self.layers:
                if (layer := reference()) is None or layer.closed:
                    break
                found.append(layer)
        return found

    def is_open(self) -> bool:
        if not self.is_bare:
            return bool(self.objects())
        try:
            return os.path.samestat(os.fstat(self.descriptor), self.status)
        except OSError:
            return False


class OpenFileTable:
    def __init__(self, operations: FileOperations) -> None:
        self._operations = operations
        self.by_descriptor: dict[int, TrackedFile] = {}
        self._numbered: list[TrackedFile | None] = []  # in the order of the last save or jump
        self._unclaimed: dict[int, Any] = {}  # kept open from a jump until `resolve` asks for them

    def add(self, descriptor: int, path: str, flags: int, *, is_bare: bool) -> int:
        """Track a new descriptor, and return the number that the program is to use for it."""
        self.by_descriptor.pop(descriptor, None)
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            if is_bare and descriptor > 2:
                with suppress(OSError):
                    high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_BARE_DESCRIPTOR)
                    os.close(descriptor)
                    descriptor = high
                self.by_descriptor.pop(descriptor, None)
            site, path = self._operations.place(), os.path.normpath(path)
            self.by_descriptor[descriptor] = TrackedFile(descriptor, path, flags, site, status)
        return descriptor

    def attach(self, file: Any, options: dict[str, Any]) -> None:
        """Note the objects that `open` has made around a descriptor."""
        layers = layers_of(file)
        entry = self.by_descriptor.get(RAW_FILE.fileno(layers[0]))
        if entry and entry.is_open() and not entry.objects():
            entry.layers, entry.options = [weakref.ref(layer) for layer in layers], options
            entry.is_bare = not layers[0].closefd
            if entry.is_written:
                self._watch_seeks(entry, layers[0])

    def open_now(self) -> list[TrackedFile]:
        return [entry for entry in list(self.by_descriptor.values()) if entry.is_open()]

    def before_write(self, descriptor: int, offset: int | None) -> None:
        entry = self.by_descriptor.get(descriptor)
        if entry and entry.is_written and entry.is_open():
            with unwatched():
                self._operations.before_write(descriptor, offset)

    def save(self) -> list[dict[str, Any]]:
        self._unclaimed.clear()
        entries = self.open_now()
        positions = [self._flush(entry) for entry in entries]
        described = [self._describe(*each) for each in zip(entries, positions, strict=True)]
        self._numbered = [e if d["path"] else None for e, d in zip(entries, described, strict=True)]
        for entry in entries:
            self._watch_next_write(entry)
        return described

    def flush_to_stand_ins(self) -> None:
        for entry in self.open_now():
            for layer in entry.objects()[-1:]:
                with suppress(OSError):
                    layer.flush()

    def jump(self, described: list[dict[str, Any]]) -> None:
        """Make the open files be those of a checkpoint. They must have been flushed."""
        spare = self.open_now()
        matches: list[TrackedFile | None] = [None] * len(described)
        # A name that holds the time differs in the replay, but the same line opens the file.
        for fields in (("opened_as", "site"), ("opened_as",), ("site",)):
            for index, saved in enumerate(described):
                for entry in () if matches[index] else spare:
                    if _is_like(entry, saved, fields):
                        matches[index] = entry
                        spare.remove(entry)
                        break
        for entry in spare:
            for layer in entry.objects()[-1:]:
                layer.close()
            if entry.is_bare:
                os.close(entry.descriptor)
            del self.by_descriptor[entry.descriptor]
        tops = {n: top for n, e in enumerate(matches) if e for top in e.objects()[-1:]}
        self._numbered, self._unclaimed = [], tops
        for index, (saved, match) in enumerate(zip(described, matches, strict=True)):
            self._numbered.append(self._reopen(index, saved, match) if saved["path"] else None)
        self._give_to_logging([index for index, match in enumerate(matches) if not match])

    def reference_to(self, value: object) -> list[Any] | None:
        for index, entry in enumerate(self._numbered):
            for depth, layer in enumerate(entry.layers if entry else ()):
                if layer() is value:
                    return ["open", index, depth]
        return None

    def resolve(self, index: int, depth: int) -> object:
        entry = self._numbered[index]
        if entry is None or (layer := entry.layers[depth]()) is None:
            raise CheckpointError("a file that was open at the checkpoint could not be reopened")
        if self._unclaimed.get(index) is layer:
            del self._unclaimed[index]  # from now on, the file closes when the program drops it
        return layer

    def _flush(self, entry: TrackedFile) -> int:
        """Write out what is buffered, and return the position."""
        objects = entry.objects()
        if not objects:
            position = os.lseek(entry.descriptor, 0, os.SEEK_CUR)
        elif len(objects) == 3 and entry.options:
            position = text_position(objects[-1], entry.descriptor, entry.options["newline"])
        else:
            position = objects[-1].tell()
        if entry.is_written:
            for layer in objects[-1:]:
                layer.flush()
            with suppress(OSError):  # on NFS, other hosts see the bytes only after this
                os.fdatasync(entry.descriptor)
        return position

    def _describe(self, entry: TrackedFile, position: int) -> dict[str, Any]:
        place, objects = place_of(entry.descriptor), entry.objects()
        options = None
        if objects and entry.options:
            name = objects[0].name
            options = entry.options | {"name": name if isinstance(name, str | bytes) else None}
            if len(objects) == 3:
                options |= {"encoding": objects[2].encoding, "errors": objects[2].errors}
        return {
            "path": place and self._operations.view.visible(place),
            "opened_as": entry.opened_as,
            "site": entry.site,
            "flags": entry.flags & ~ONLY_AT_OPEN,
            "position": str(position),  # a text file's position may not fit in 64 bits
            "length": os.fstat(entry.descriptor).st_size,
            "descriptor": entry.descriptor if entry.is_bare else None,
            "layers": len(objects),
            "options": options,
        }

    def _reopen(self, index: int, saved: dict[str, Any], entry: TrackedFile | None) -> TrackedFile:
        descriptor = self._open_again(saved)
        if entry:
            for standard in (1, 2):  # the program may have sent its output to the file
                with suppress(OSError):
                    if os.path.samestat(os.fstat(standard), entry.status):
                        os.dup2(descriptor, standard)
            os.dup2(descriptor, entry.descriptor, os.get_inheritable(entry.descriptor))
            os.close(descriptor)
            entry.status, entry.opened_as = os.fstat(entry.descriptor), saved["opened_as"]
            entry.flags = saved["flags"]
        else:
            if saved["descriptor"] not in (None, descriptor):
                descriptor = _renumber(descriptor, saved)
            status = os.fstat(descriptor)
            entry = TrackedFile(
                descriptor, saved["opened_as"], saved["flags"], saved["site"], status
            )
            self.by_descriptor[descriptor] = entry
            if saved["options"]:
                options = {key: value for key, value in saved["options"].items() if key != "name"}
                file = open(descriptor, closefd=saved["descriptor"] is None, **options)  # noqa: SIM115
                self.attach(file, options)
                self._unclaimed[index] = file
        if objects := entry.objects():
            objects[0].name = saved["options"]["name"] or entry.descriptor
            objects[-1].seek(0, os.SEEK_END)  # this drops whatever had been read ahead
            objects[-1].seek(int(saved["position"]))
        else:
            os.lseek(entry.descriptor, int(saved["position"]), os.SEEK_SET)
        self._watch_next_write(entry)
        return entry

    def _open_again(self, saved: dict[str, Any]) -> int:
        operations, path, flags = self._operations, saved["path"], saved["flags"]
        place = operations.live_view.locate(path)
        if operations.overlay and (flags & os.O_ACCMODE or not os.path.isfile(place)):
            descriptor = operations.open_stand_in(path, os.O_WRONLY, [saved["length"], 0, 0, None])
            try:
                if flags & os.O_ACCMODE == os.O_RDWR and os.path.isfile(place):
                    with open(place, "rb") as source:
                        while (left := saved["length"] - source.tell()) and (
                            block := source.read(min(left, 1 << 20))
                        ):
                            os.write(descriptor, block)
                return os.open(f"/proc/self/fd/{descriptor}", flags & ~os.O_NOFOLLOW)
            finally:
                os.close(descriptor)
        try:
            return os.open(place, flags)
        except OSError as error:
            raise CheckpointError(
                f"{path} was open at the checkpoint, and cannot be opened now ({error.strerror}); "
                "put the file back, or start the job afresh"
            ) from None

    def _give_to_logging(self, new: list[int]) -> None:
        """Stop a handler with `delay=True` from opening its file again, which could empty it."""
        logging = sys.modules.get("logging")
        for reference in logging._handlerList if logging else ():
            handler = reference()
            if getattr(handler, "stream", True) is None:
                for index, file in list(self._unclaimed.items()):
                    if index in new and file.name == getattr(handler, "baseFilename", None):
                        handler.stream = self._unclaimed.pop(index)
                        break

    def _watch_seeks(self, entry: TrackedFile, raw: Any) -> None:
        """Have the raw file report the calls after which it may replace its own contents.

        A file that only grows needs no copy in the journal. The hooks are attributes of the raw
        object, which the layers above call by name. They refer to it weakly, so that it still
        closes as soon as the program drops it. The garbage collector clears weak references
        before it flushes a file, and the hooks then use the descriptor.
        """
        reference, descriptor = entry.layers[0], entry.descriptor

        def seek(offset: int, whence: int = os.SEEK_SET, /) -> int:
            if (file := reference()) is None:
                position = os.lseek(descriptor, offset, whence)
                with unwatched():
                    self._operations.before_write(descriptor, position)
                return position
            if offset or whence != os.SEEK_CUR:
                self._watch_next_write(entry)
            return RAW_FILE.seek(file, offset, whence)

        def truncate(size: int | None = None, /) -> int:
            self.before_write(descriptor, size)
            return RAW_FILE.truncate(reference(), size)  # type: ignore[arg-type]

        raw.seek, raw.truncate = seek, truncate

    def _watch_next_write(self, entry: TrackedFile) -> None:
        """Check the position at the next write only, so that later writes run at full speed."""
        if not entry.is_written or entry.flags & os.O_APPEND or not entry.layers:
            return
        reference, descriptor = entry.layers[0], entry.descriptor

        def check() -> Any:
            if (file := reference()) is None or not file.closed:
                with unwatched():
                    self._operations.before_write(descriptor, None)
            for name in ("write", "fileno") if file is not None else ():
                vars(file).pop(name, None)
            return file

        def write(data: Any, /) -> Any:
            return os.write(descriptor, data) if (file := check()) is None else file.write(data)

        def fileno() -> Any:  # NumPy's `tofile` asks for the descriptor, and writes to that
            return descriptor if (file := check()) is None else file.fileno()

        if (raw := reference()) is not None:
            raw.write, raw.fileno = write, fileno


def layers_of(file: Any) -> list[Any]:
    """Return a file object and those beneath it, from the raw one up."""
    if isinstance(file, io.TextIOWrapper):
        return [*layers_of(file.buffer), file]
    return [file.raw, file] if isinstance(file, _BUFFERED) else [file]


def _is_like(entry: TrackedFile, saved: dict[str, Any], fields: tuple[str, ...]) -> bool:
    objects, options = entry.objects(), saved["options"]
    if len(objects) == saved["layers"] == 3 and entry.options:
        ours = (objects[2].encoding, objects[2].errors, entry.options["newline"])
        if ours != (options["encoding"], options["errors"], options["newline"]):
            return False
    return (
        all(getattr(entry, name) == saved[name] for name in fields)
        and entry.flags & os.O_ACCMODE == saved["flags"] & os.O_ACCMODE
        and len(objects) == saved["layers"]
        and saved["descriptor"] == (entry.descriptor if entry.is_bare else None)
    )


def _renumber(descriptor: int, saved: dict[str, Any]) -> int:
    wanted: int = saved["descriptor"]
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, wanted)
    os.close(descriptor)
    if moved != wanted:
        os.close(moved)
        raise CheckpointError(
            f"{saved['path']} was open as descriptor {wanted}, which is now in use; open it with "
            "open() in place of os.open()"
        )
    return wanted
