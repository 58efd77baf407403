"""Replaces `open` and the file functions of `os` by wrappers that go through FileOperations."""

import builtins
import fcntl
import functools
import gc
import io
import os
import shutil
import stat
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final, Self

from phoenix._resumable.files import callers
from phoenix._resumable.files.callers import unwatched, watch
from phoenix._resumable.files.journal import HIDDEN, Change
from phoenix._resumable.files.open_files import RAW_FILE, OpenFileTable
from phoenix._resumable.files.operations import FileOperations, key_for, place_of
from phoenix._tags import stored_as

Function = Callable[..., Any]

_CHANGES: Final = {
    Change.CREATE: ("mkdir", "mkfifo", "mknod", "symlink"),
    Change.OVERWRITE: ("truncate",),
    Change.METADATA: ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr"),
    Change.REMOVE: ("remove", "unlink", "rmdir"),
    Change.RENAME: ("rename", "replace"),
    Change.LINK: ("link",),
}
_QUERIES: Final = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr", "statvfs")
_STRUCTURES: Final = {"stat": os.stat_result, "lstat": os.stat_result, "statvfs": os.statvfs_result}
# The index of the argument that gives the offset. The others write at the file's position.
_WRITES: Final = {"write": None, "writev": None, "pwrite": 1, "pwritev": 1, "ftruncate": 0}


class WatchedFunction:
    """Calls `handler(original, ...)` for the program, and `original` for Phoenix itself.

    Like a built-in function, and unlike a Python one, it does not become a method in a class.
    """

    after_own_call: Function | None = None

    def __init__(self, module: str, original: Function, handler: Function) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._original, self._handler = module, original, handler

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if watch.is_off:
            return self._original(*arguments, **keywords)
        if callers.is_called_by_phoenix():
            result = self._original(*arguments, **keywords)
            if self.after_own_call:
                self.after_own_call(result)
            return result
        watch.is_off = True
        try:
            return self._handler(self._original, *arguments, **keywords)
        finally:
            watch.is_off = False

    def __reduce__(self) -> str:
        return self._original.__name__

    def __repr__(self) -> str:
        return repr(self._original)


class _DescriptorFunction(WatchedFunction):
    """Calls `handler` for every caller. Looking up a descriptor is quicker than finding those."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._handler(*arguments, **keywords)


class FilePatches:
    """`open_stdin` returns a new text file that reads the recorded stdin."""

    def __init__(
        self, operations: FileOperations, table: OpenFileTable, open_stdin: Function
    ) -> None:
        self._operations, self._table, self._open_stdin = operations, table, open_stdin

    def install(self) -> None:
        handlers: dict[str, Function] = dict.fromkeys(_QUERIES, self._query)
        for change, names in _CHANGES.items():
            handlers |= dict.fromkeys(names, functools.partial(self._change, change))
        handlers |= {"open": self._os_open, "listdir": self._list, "scandir": self._list}
        handlers |= {"chdir": self._chdir, "getcwd": self._getcwd, "getcwdb": self._getcwd}
        new: dict[Any, Any] = {io.open: WatchedFunction("io", io.open, self._open)}
        for name, handler in handlers.items():
            new[getattr(os, name)] = WatchedFunction("os", getattr(os, name), handler)
        new[io.open].after_own_call = new[os.open].after_own_call = self._note_own_file
        for name, index in _WRITES.items():
            setattr(os, name, self._watched_write(getattr(os, name), index))
        os.close = self._watched_close(os.close)
        for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            group.update([new[function] for function in group if function in new])
        os.supports_effective_ids.update([new[each] for each in os.supports_effective_ids])
        rebind(new)
        builtins.open = io.open
        io.FileIO = self._watched_raw_file()  # type: ignore[misc, assignment]
        # The other version of `rmtree` opens each folder, which a replay may not have.
        vars(shutil)["_use_fd_functions"] = shutil.rmtree.avoids_symlink_attacks = False
        if hasattr(shutil, "_rmtree_impl"):
            vars(shutil)["_rmtree_impl"] = vars(shutil)["_rmtree_unsafe"]
        gc.callbacks.append(callers.watch_finalizers)

    def _note_own_file(self, opened: Any) -> None:
        descriptor = opened if isinstance(opened, int) else opened.fileno()
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
            with unwatched():
                self._operations.own_files.update(filter(None, [place_of(descriptor)]))

    def _watched(self, path: Any, dir_fd: int | None = None) -> str | None:
        full = self._operations.absolute(path, dir_fd)
        return None if full is None or self._operations.is_ignored(full) else full

    def _query(self, original: Function, /, path: Any = None, *rest: Any, **keywords: Any) -> Any:
        operations, name = self._operations, original.__name__
        operations.queries += 1
        if (full := self._watched(path, keywords.get("dir_fd"))) is None:
            return original(path, *rest, **keywords)
        follow = keywords.get("follow_symlinks", name not in ("lstat", "readlink"))

        def call() -> Any:
            result = original(operations.view.locate(full, follow), *rest, **keywords)
            if name in _STRUCTURES:
                fields, extra = result.__reduce__()[1]
                return [list(fields), extra]
            return result

        detail = "".join(f" {each}" for each in (*rest, keywords.get("mode")) if each is not None)
        kind = "lstat" if name == "stat" and not follow else name
        with _naming(path):
            result = operations.ask(key_for(kind + detail, full), call)
        if name in _STRUCTURES:
            return _STRUCTURES[name](*result)
        if name == "readlink" and isinstance(os.fspath(path), bytes):
            return os.fsencode(result)
        return list(result) if isinstance(result, list) else result

    def _list(self, original: Function, /, path: Any = None) -> Any:
        operations, is_scan = self._operations, original.__name__ == "scandir"
        operations.queries += 1
        given = "." if path is None else path
        if (full := self._watched(given)) is None:
            found = original(path)
            return found if is_scan else [n for n in found if not os.fsdecode(n).startswith(HIDDEN)]
        with _naming(given):
            entries = operations.ask(key_for("list", full), lambda: operations.view.entries(full))
        folder = os.fspath(given)
        names = list(map(os.fsencode, entries) if isinstance(folder, bytes) else entries)
        if not is_scan:
            return names
        return _FolderScan(map(functools.partial(_FolderEntry, folder), names, entries.values()))

    def _change(self, change: Change, original: Function, /, *given: Any, **keywords: Any) -> Any:
        name, arguments = original.__name__, list(given)
        has_two = change in (Change.RENAME, Change.LINK)
        for key in (("src", "dst") if has_two or name == "symlink" else ("path",))[len(given) :]:
            if key in keywords:
                arguments.append(keywords.pop(key))
        first = int(name == "symlink")
        folders = ("src_dir_fd", "dst_dir_fd") if has_two else ("dir_fd",)
        end = first + len(folders)
        named = arguments[first:end]
        found = map(self._operations.absolute, named, map(keywords.get, folders))
        paths = [path for path in found if path is not None]
        if len(paths) < len(folders) or all(map(self._operations.is_ignored, paths)):
            if name == "truncate" and named and isinstance(named[0], int):
                self._table.before_write(named[0], 0)
            return original(*arguments, **keywords)
        if change is Change.METADATA and not keywords.get("follow_symlinks", name != "lchown"):
            change = Change.LINK_METADATA

        def act(*places: str) -> None:
            original(*arguments[:first], *places, *arguments[end:], **keywords)

        with _naming(*named):
            return self._operations.change(name, change, paths, act)

    def _chdir(self, original: Function, /, path: Any) -> None:
        operations = self._operations
        if (full := self._watched(path)) is None:
            original(path)
            return
        with _naming(path):
            operations.ask(key_for("chdir", full), lambda: operations.enter_folder(full))
            operations.enter_folder(full)

    def _getcwd(self, original: Function, /) -> str | bytes:
        place = original()
        path = self._operations.view.visible(os.fsdecode(place))
        return os.fsencode(path) if isinstance(place, bytes) else path

    def _os_open(
        self,
        original: Function,
        /,
        path: Any,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> Any:
        if (full := self._watched(path, dir_fd)) is None:
            return original(path, flags, mode, dir_fd=dir_fd)
        with _naming(path):
            if flags & os.O_TMPFILE == os.O_TMPFILE:  # the file has no name, so harms nothing
                return original(self._operations.view.locate(full), flags, mode)
            descriptor = self._operations.open(full, flags, mode)
        return self._table.add(descriptor, full, flags, is_bare=True)

    def _opener(self, file: Any, opener: Function | None) -> Function | None:
        """Return the opener to use in place of the program's own."""
        if opener:
            return unwatched(False)(opener)  # it will call `os.open`
        if (full := self._watched(file)) is None:
            return None

        def open_watched(name: Any, flags: int) -> int:
            with _naming(name):
                descriptor = self._operations.open(full, flags, 0o666)
            return self._table.add(descriptor, full, flags, is_bare=False)

        return open_watched

    def _open(
        self,
        original: Function,
        /,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Function | None = None,
    ) -> Any:
        if mode in ("r", "rt", "rb") and (file == 0 or str(file) == "/dev/stdin"):
            text = self._open_stdin()
            text.reconfigure(encoding=encoding, errors=errors, newline=newline)
            return text.detach() if mode == "rb" else text
        options = {"mode": mode, "buffering": buffering, "encoding": encoding}
        options |= {"errors": errors, "newline": newline}
        opened = original(file, closefd=closefd, opener=self._opener(file, opener), **options)
        self._table.attach(opened, options)
        return opened

    def _watched_raw_file(self) -> type:
        def initialise(
            original: Function,
            /,
            raw: Any,
            file: Any,
            mode: str = "r",
            closefd: bool = True,
            opener: Function | None = None,
        ) -> None:
            original(raw, file, mode, closefd, self._opener(file, opener))
            self._table.attach(raw, {"mode": mode.replace("b", "") + "b", "buffering": 0})

        watched = WatchedFunction("io", RAW_FILE.__init__, initialise)
        return subclass_in_place_of(RAW_FILE, __init__=lambda *given, **k: watched(*given, **k))

    def _watched_write(self, original: Function, index: int | None) -> Function:
        table = self._table

        def write(descriptor: int, /, *arguments: Any) -> Any:
            if (entry := table.by_descriptor.get(descriptor)) and not watch.is_off:
                is_append = entry.flags & os.O_APPEND and original.__name__ != "ftruncate"
                if not is_append:
                    table.before_write(descriptor, None if index is None else arguments[index])
            return original(descriptor, *arguments)

        return _DescriptorFunction("os", original, write)

    def _watched_close(self, original: Function) -> Function:
        def close(fd: int) -> None:
            self._table.by_descriptor.pop(fd, None)
            original(fd)

        return _DescriptorFunction("os", original, close)


@stored_as("phoenix.resumable.files:_FolderEntry")
class _FolderEntry:
    """Stands for an `os.DirEntry`, which cannot be created from a record."""

    __class__ = property(lambda _: os.DirEntry)

    def __init__(self, folder: Any, name: Any, letter: str) -> None:
        self.name, self.path, self._letter = name, os.path.join(folder, name), letter
        self._statuses: dict[bool, os.stat_result] = {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (os.path.dirname(self.path), self.name, self._letter)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._statuses:
            self._statuses[follow_symlinks] = os.stat(self.path, follow_symlinks=follow_symlinks)
        return self._statuses[follow_symlinks]

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._letter == "l"

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("d", stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("f", stat.S_ISREG, follow_symlinks)

    def _is(self, letter: str, test: Callable[[int], bool], follow: bool) -> bool:
        if follow and self.is_symlink():
            with suppress(FileNotFoundError):
                return test(self.stat().st_mode)
        return self._letter == letter


@stored_as("phoenix.resumable.files:_FolderScan")
class _FolderScan:
    """Stands for the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterator[_FolderEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _FolderEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def subclass_in_place_of(base: type, **methods: Any) -> type:
    """Subclass a built-in type, such that the built-in's instances still pass `isinstance`."""

    class Accepting(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, base) if cls is made else type.__subclasscheck__(cls, other)

    module = base.__module__.lstrip("_")
    made: type = Accepting(base.__name__, (base,), methods | {"__module__": module})
    return made


def rebind(new: dict[Any, Any]) -> None:
    """Replace functions wherever the modules that are already imported have bound them."""
    by_id = {id(old): wrapper for old, wrapper in new.items()}
    for name, module in list(sys.modules.items()):
        if name in ("posix", "_io") or not isinstance(module, types.ModuleType):
            continue
        for key, value in list(vars(module).items()):
            if id(value) in by_id:
                vars(module)[key] = by_id[id(value)]
            elif isinstance(value, type) and name.startswith(("glob", "pathlib", "tempfile")):
                _rebind_in_class(value, by_id)


def _rebind_in_class(owner: type, by_id: dict[int, Any]) -> None:
    for key, member in list(vars(owner).items()):
        function = member.__func__ if isinstance(member, staticmethod) else member
        if id(function) in by_id:
            setattr(owner, key, by_id[id(function)])
        elif isinstance(function, types.FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(by_id.get(id(v), v) for v in function.__defaults__)


@contextmanager
def _naming(*paths: Any) -> Iterator[None]:
    """Make an error name the paths as the program gave them."""
    try:
        yield
    except OSError as error:
        if error.filename is None or not any(part in str(error.filename) for part in HIDDEN):
            error.filename = os.fspath(paths[0])
            if len(paths) > 1:
                error.filename2 = os.fspath(paths[1])
        raise
