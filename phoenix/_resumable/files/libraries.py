"""Wraps what changes files without Python's `open`: native libraries, `mmap` and commands."""

import errno
import functools
import mmap
import os
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final, NamedTuple

from phoenix._resumable.files.call_log import UNKNOWN
from phoenix._resumable.files.callers import LIBRARY_MARK
from phoenix._resumable.files.journal import Change
from phoenix._resumable.files.open_files import OpenFileTable
from phoenix._resumable.files.operations import FileOperations, place_of
from phoenix._resumable.files.patches import Function, WatchedFunction, subclass_in_place_of


class _NativeOpener(NamedTuple):
    """A function that opens a file in native code. Its mode, if any, follows its path."""

    attribute: str
    position: int
    path_keyword: str
    mode_keyword: str | None
    default_mode: str
    is_repeatable: bool = False  # it writes a whole file, and keeps nothing open
    companions: tuple[str, ...] = ()  # the suffixes of further files that it writes


_SQLITE: Final = _NativeOpener("connect", 0, "database", None, "a", False, ("-journal", "-wal"))
_OPENERS: Final = {
    "h5py._hl.files": _NativeOpener("File.__init__", 1, "name", "mode", "r"),
    "netCDF4": _NativeOpener("Dataset", 1, "filename", "mode", "r"),
    "tables.file": _NativeOpener("File.__init__", 1, "filename", "mode", "r"),
    "sqlite3.dbapi2": _SQLITE,
    "sqlite3": _SQLITE,
    "dbm.gnu": _NativeOpener("open", 0, "filename", "flags", "r"),
    "dbm.ndbm": _NativeOpener("open", 0, "filename", "flags", "r", False, (".db", ".dir", ".pag")),
    "torch.serialization": _NativeOpener("save", 1, "f", None, "w", is_repeatable=True),
}


class LibraryPatches:
    """Patches the standard library at once, and others on import, as a finder in `meta_path`."""

    def __init__(self, operations: FileOperations, table: OpenFileTable) -> None:
        self._operations, self._table = operations, table

    def install(self) -> None:
        for name in _OPENERS.keys() & sys.modules.keys():
            self._patch(sys.modules[name])
        sys.meta_path.insert(0, self)
        for module, name in ((os, "system"), (subprocess, "run"), (subprocess, "call")):
            wrapper = WatchedFunction(module.__name__, getattr(module, name), self._command)
            setattr(module, name, wrapper)
        _wrap_method(subprocess.Popen, "__init__", self._start_process)
        for name in ("posix_spawn", "posix_spawnp", "spawnv", "spawnve", "spawnvp", "spawnvpe"):
            setattr(os, name, WatchedFunction("os", getattr(os, name), self._start_process))
        _wrap_method(vars(tempfile)["_RandomNameSequence"], "__next__", self._temporary_name)
        watched = WatchedFunction("mmap", mmap.mmap.__new__, self._map)
        vars(mmap)["mmap"] = subclass_in_place_of(mmap.mmap, __new__=staticmethod(watched))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OPENERS:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                execute(module)
                self._patch(module)

            vars(loader)["exec_module"] = execute_and_patch
        return spec

    def _patch(self, module: ModuleType) -> None:
        opener = _OPENERS[module.__name__]
        handler = functools.partial(self._open_natively, module.__name__.split(".")[0], opener)
        name, _, method = opener.attribute.partition(".")
        found: Any = getattr(module, name, None)
        if found is None or isinstance(found, WatchedFunction):
            return
        if method:
            _wrap_method(found, method, handler)
        elif isinstance(found, type):  # an extension's class cannot be changed
            made = subclass_in_place_of(found, __slots__=())
            _wrap_method(made, "__init__", handler)
            setattr(module, name, made)
        else:
            setattr(module, name, WatchedFunction(module.__name__, found, handler))

    def _open_natively(
        self, library: str, opener: _NativeOpener, original: Function, /, *given: Any, **keys: Any
    ) -> Any:
        operations, arguments, index = self._operations, list(given), opener.position
        name: Any = given[index] if len(given) > index else keys.get(opener.path_keyword)
        mode, form = opener.default_mode, "{}"
        if opener.mode_keyword:
            asked = given[index + 1] if len(given) > index + 1 else keys.get(opener.mode_keyword)
            mode = asked or mode
        if opener is _SQLITE and isinstance(name, str) and name.startswith("file:"):
            parts = urllib.parse.urlsplit(name)
            name, form = urllib.parse.unquote(parts.path), f"file:{{}}?{parts.query}"
            mode = "r" if "mode=ro" in parts.query or "immutable=1" in parts.query else mode
            name = None if "mode=memory" in parts.query else name
        is_file = name != ":memory:" and "://" not in str(name)
        path = operations.absolute(name) if is_file else None
        if path and not operations.is_ignored(path):
            if mode.startswith("r") and "+" not in mode:
                place = operations.view.locate(path)
            else:
                if not opener.is_repeatable:
                    operations.cannot_repeat(f"wrote {os.fsdecode(name)} through {library}")
                for suffix in opener.companions:
                    operations.view.change(Change.OVERWRITE, [path + suffix], str)
                if operations.overlay and opener.is_repeatable:
                    place = operations.overlay.own_place(path)
                else:
                    place = operations.view.change(Change.OVERWRITE, [path], str)
            if place != path:
                place = place if form == "{}" else form.format(urllib.parse.quote(place))
                if len(given) > index:
                    arguments[index] = place
                else:
                    keys[opener.path_keyword] = place
        return original(*arguments, **keys)

    def _map(
        self, original: Function, kind: type, /, fileno: int, *arguments: Any, **keywords: Any
    ) -> Any:
        given = dict(zip(("length", "flags", "prot", "access"), arguments, strict=False)) | keywords
        is_written = (
            given.get("access", mmap.ACCESS_DEFAULT) in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE)
            and given.get("prot", mmap.PROT_WRITE) & mmap.PROT_WRITE
            and given.get("flags", mmap.MAP_SHARED) & mmap.MAP_SHARED
        )
        if is_written and fileno in self._table.by_descriptor and (place := place_of(fileno)):
            self._operations.cannot_repeat(f"wrote {os.path.basename(place)} through a memory map")
            self._table.before_write(fileno, 0)
        return original(kind, fileno, *arguments, **keywords)

    def _temporary_name(self, original: Function, names: object, /) -> Any:
        """Give a replay the names of the first run, so that it finds their files in the log."""
        operations = self._operations
        if not operations.is_called_by_program():
            return original(names) + LIBRARY_MARK
        key = f"temporary name\0{operations.place()}"
        if not operations.overlay:
            return operations.recorder.record(key, lambda: original(names), is_change=True)
        name = operations.player.answer(key)
        return original(names) if name is UNKNOWN else name

    def _start_process(self, original: Function, /, *arguments: Any, **keywords: Any) -> Any:
        if self._operations.is_called_by_program():
            if self._operations.overlay:
                raise self._not_recorded()
            self._operations.before_command()
            how = "subprocess.Popen" if original.__name__ == "__init__" else original.__name__
            self._operations.cannot_repeat(f"started a process with {how}")
        return original(*arguments, **keywords)

    def _command(self, original: Function, /, *arguments: Any, **keywords: Any) -> Any:
        """Run a command of the program once, and give a replay the recorded result."""
        operations = self._operations
        if not operations.is_called_by_program():
            return original(*arguments, **keywords)
        operations.before_command()
        key = f"{original.__name__}\0{operations.place()}"
        check = original.__name__ == "run" and keywords.pop("check", False)

        def run() -> list[Any]:
            try:
                result = original(*arguments, **keywords)
            except subprocess.TimeoutExpired as error:
                return [None, error.output, error.stderr]
            if isinstance(result, int):
                return [result]
            return [result.returncode, result.stdout, result.stderr]

        command = arguments[0] if arguments else keywords.get("args", "")
        if not operations.overlay:
            outcome = operations.recorder.record(key, run, is_change=True)
        elif (outcome := operations.player.answer(key)) is UNKNOWN:
            raise self._not_recorded()
        if outcome[0] is None:
            raise subprocess.TimeoutExpired(command, keywords.get("timeout", 0), *outcome[1:])
        if len(outcome) == 1:
            return outcome[0]
        completed: subprocess.CompletedProcess[Any] = subprocess.CompletedProcess(command, *outcome)
        if check:
            completed.check_returncode()
        return completed

    def _not_recorded(self) -> OSError:
        return OSError(
            errno.EPERM,
            f"{self._operations.place()}, runs a command in the replay that it did not run at "
            "first, and which might harm the job's files; make set-up do the same in every run",
        )


def _wrap_method(owner: type, name: str, handler: Function) -> None:
    original = getattr(owner, name)
    watched = WatchedFunction(owner.__module__, original, handler)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return watched(*arguments, **keywords)

    setattr(owner, name, method)
