"""Runs a program in a peer as Python would, but from the text that the job has compared.

A file may be edited while the job runs. So an import hook loads the program's own modules from the
launcher's copy of their text, both in the peer and in the children that `multiprocessing` starts.
The exception is a module that the program itself may have rewritten; see `_text_to_run`.
"""

import builtins
import contextlib
import functools
import linecache
import os
import re
import runpy
import sys
import time
import types
from collections.abc import Callable, Iterable
from importlib import machinery, util
from multiprocessing import spawn
from typing import Any, TypeAlias

from phoenix._cli.launcher.launch_config import LaunchConfig
from phoenix._cli.launcher.own_modules import is_own_folder
from phoenix._cli.launcher.script import Script
from phoenix._cli.launcher.script_copy import added_files
from phoenix.mpi._startup import script_context

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
# Signs that a program may write Python files, start a tool that does, or expect them to change.
_MAY_REWRITE = rb"""\b(subprocess|os\.system|invalidate_caches|reload)\b|\.py["']"""
# Signs that a program may run one of its files by its path, which the import hook does not see.
_MAY_RUN_BY_PATH = rb"\b(sys\.executable|spec_from_file_location|run_path)\b"
# Signs that a script may look for data above or deep below its folder, where a copy has no links.
_MAY_LOOK_AROUND = (
    rb"""parent\.parent|parents\[|["'/]\.\.["'/]|pardir|dirname\(.*dirname|rglob|os\.walk"""
)

# Compiles a module's text, given its `__file__` and its path from the program's folder.
Compiler: TypeAlias = Callable[[bytes, str, str], types.CodeType]


def run_as_main(
    config: LaunchConfig, say: Callable[[str], None], compiler: Compiler | None = None
) -> None:
    """Run the program as `python FLAGS NAME ARGUMENTS` would.

    `compiler`, if given, compiles the script and every module under its folder.
    """
    script, began, pid = config.script, time.time(), os.getpid()

    def on_unlisted(file: str) -> None:
        """Warn of a module that the launcher did not find, unless all peers must agree on it."""
        if not config.is_only_reader or os.stat(file).st_ctime > began:
            say(
                f"warning: {file} may differ between peers or runs: the launcher did not count it "
                f"among the modules of {script.label}, so it was not compared; unless the program "
                "writes that file, import it by its full name"
            )

    main, path = types.ModuleType("__main__"), _main_path(script)
    # Objects from the children of `multiprocessing` know the main module by the second name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins)
    _serve_imports(script, say, on_unlisted, compiler)
    _serve_children(script, path)
    entries = [os.path.join(script.folder, entry) for entry in script.path_entries]
    sys.path[:0] = [entry for entry in entries if entry not in sys.path]
    if script.instead_of or not {"-P", "-I"} & set(config.options.interpreter_flags):
        sys.path.insert(0, script.folder)
    if script.instead_of:
        sys.path.append(script.instead_of)  # for compiled modules, which are not sent

    def run_program() -> None:
        if path:
            vars(main).update(__file__=path, __cached__=None)
            sys.argv = [script.name, *script.arguments]
            loader = _TextLoader("__main__", path, script.source, script.file or "", compiler)
            exec(loader.get_code("__main__"), vars(main))
        else:
            sys.argv = ["-m", *script.arguments]
            # This is the function that `python -m` calls. Unlike `runpy.run_module`, it leaves the
            # module as `__main__` for threads and exit handlers.
            runpy._run_module_as_main(script.name)  # type: ignore[attr-defined]

    try:
        if script.runner:
            script_context.hold(script.command, run_program)
            sys.argv = [*script.runner, *script.command]
            runpy.run_module(script.runner[0], run_name="__main__")
        else:
            run_program()
    except (ModuleNotFoundError, FileNotFoundError) as error:
        if script.instead_of:
            error.add_note(
                f"Only {script.label} and its own Python modules came from the job. Install what "
                "else it needs, or copy the program's whole folder to this machine."
            )
        raise
    finally:
        if script.instead_of and os.getpid() == pid and (added := added_files(script)):
            say(f"the program wrote {added[0]} on {os.uname().nodename}, so that folder is kept")


def _main_path(script: Script) -> str | None:
    """Return the `__file__` of a script, or None for -m."""
    if script.file and script.instead_of:
        return _shown_path(script, script.file)
    return script.file and os.path.abspath(script.name)


def _shown_path(copy: Script, file: str) -> str:
    """Return the `__file__` for a file of a program that runs from a temporary copy.

    Programs find their data and put their results by `__file__`. So if this machine has its own
    version of the file, that is the one to name, unless the program might then run its text. A
    script that looks further than its own folder needs that name even if no such file is there.
    """
    local = os.path.join(copy.instead_of or copy.folder, file)
    looks_around = file == copy.file and re.search(_MAY_LOOK_AROUND, copy.source)
    if (os.path.isfile(local) or looks_around) and not _may_run_by_path(*copy.files.values()):
        return local
    return os.path.join(copy.folder, file)


@functools.cache
def _may_run_by_path(*texts: bytes) -> bool:
    return any(re.search(_MAY_RUN_BY_PATH, text) for text in texts)


class _TextLoader(machinery.SourceFileLoader):
    """Loads a module from given text, and neither reads nor writes cached bytecode."""

    def __init__(
        self, name: str, path: str, text: bytes, file: str = "", compiler: Compiler | None = None
    ) -> None:
        super().__init__(name, path)
        self._text, self._file, self._compiler = text, file, compiler

    def get_code(self, fullname: str) -> types.CodeType:
        if self._compiler is None:
            code = compile(self._text, self.path, "exec", dont_inherit=True)
        else:
            code = self._compiler(self._text, self.path, self._file)
        # Tracebacks and `inspect` read linecache, which never reloads an entry that has no time.
        lines = [f"{line}\n" for line in self.get_source(fullname).removesuffix("\n").split("\n")]
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return code

    def get_source(self, fullname: str) -> str:
        return util.decode_source(self._text)


def _text_to_run(script: Script, file: str, say: Callable[[str], None]) -> bytes:
    """Return the text for one of the program's modules, and warn if its file has changed.

    Nothing shows whether a person edited the file or the program generated it. An edit must not
    reach the job, but a generated module must. So the new text is used only by a program that could
    have written it.
    """
    text, path = script.files[file], os.path.join(script.folder, file)
    with contextlib.suppress(OSError):
        if script.instead_of:
            # This machine's own file counts only if it has changed since the copy was made.
            local = os.path.join(script.instead_of, file)
            if os.path.exists(local) and os.stat(local).st_ctime_ns > os.stat(path).st_ctime_ns:
                path = local
    try:
        with open(path, "rb") as opened:
            on_disk = opened.read()
    except OSError:
        return text
    if on_disk == text:
        return text
    changed = f"warning: {path} has changed since the job began"
    if script.mentions(_MAY_REWRITE):
        say(f"{changed}; the program may have written it, so it gets the new text, uncompared")
        return on_disk
    say(
        f"{changed}, and the job goes on with the old text; if the program writes that file, have "
        "it call importlib.invalidate_caches() before the import"
    )
    return text


class _OwnFinder(machinery.FileFinder):
    """Finds modules in one of the program's folders, and prefers the job's text to the disk's."""

    def __init__(
        self,
        path: str,
        script: Script,
        folder: str,
        say: Callable[[str], None],
        on_unlisted: Callable[[str], None],
        compiler: Compiler | None,
    ) -> None:
        super().__init__(path, *_LOADERS)
        self._compiler = compiler
        self._script, self._say, self._on_unlisted = script, say, on_unlisted
        self._folder = folder  # the way to `path` from the program's folder

    def find_spec(
        self, fullname: str, target: types.ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
            return spec
        script, last = self._script, fullname.rpartition(".")[2]
        for name in (f"{last}/__init__.py", f"{last}.py"):
            if (file := os.path.join(self._folder, name)) in script.modules or file == script.file:
                path = os.path.join(self.path, name)
                if script.instead_of:
                    path = _shown_path(script, file)
                text = _text_to_run(script, file, self._say)
                loader = _TextLoader(fullname, path, text, file, self._compiler)
                return util.spec_from_file_location(fullname, path, loader=loader)
        if spec and spec.origin and is_own_folder(self.path, last):
            self._on_unlisted(spec.origin)
            if self._compiler and isinstance(spec.loader, machinery.SourceFileLoader):
                text = spec.loader.get_data(spec.origin)
                file = os.path.join(self._folder, os.path.relpath(spec.origin, self.path))
                spec.loader = _TextLoader(fullname, spec.origin, text, file, self._compiler)
        return spec


def _serve_imports(
    script: Script,
    say: Callable[[str], None],
    on_unlisted: Callable[[str], None],
    compiler: Compiler | None = None,
) -> None:
    """Install the hook that gives each of the program's folders an `_OwnFinder`."""
    roots = [script.folder, *filter(None, [script.instead_of])]

    def finder_for(entry: str) -> _OwnFinder:
        for root in roots:
            for path in (os.path.abspath(entry), os.path.realpath(entry)):
                folder = "" if path == root else os.path.relpath(path, root)
                if is_own_folder(root, folder):
                    start = os.path.join(folder, "")
                    if os.path.isdir(path) or any(file.startswith(start) for file in script.files):
                        return _OwnFinder(entry, script, folder, say, on_unlisted, compiler)
        raise ImportError("not one of the program's folders")

    sys.path_hooks.insert(0, finder_for)
    for entry in list(sys.path_importer_cache):
        with contextlib.suppress(ImportError):
            sys.path_importer_cache[entry] = finder_for(entry)


def _serve_children(script: Script, main_path: str | None) -> None:
    """Have the children that are started by spawn or forkserver use the same text as this process.

    Such a child unpickles its parent's "preparation data" before it imports any of the program.
    """
    original = spawn.get_preparation_data

    class SetUpChild:
        def __reduce__(self) -> tuple[Any, ...]:
            return _set_up_child, (script, main_path)

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        # A fork server asks under this name, and may preload the script straight from the disk.
        if name == "ignore" and not _is_unchanged(script, script.files):
            data.pop("init_main_from_path", None)
        return data | {"phoenix_script": SetUpChild()}

    spawn.get_preparation_data = get_preparation_data


def _is_unchanged(script: Script, files: Iterable[str]) -> bool:
    """Return whether reading these files by their `__file__` is sure to give the job's text."""
    return not script.instead_of and all(map(script.is_on_disk, files))


def _set_up_child(script: Script, main_path: str | None) -> None:
    _serve_imports(
        script, lambda text: print(f"phoenix: {text}", file=sys.stderr), lambda path: None
    )
    _serve_children(script, main_path)
    if main_path and script.file and not _is_unchanged(script, [script.file]):
        # The child passes the script's path to `runpy.run_path`. If that path has a finder, runpy
        # asks the finder for `__main__` and does not read the file.
        loader = _TextLoader("__main__", main_path, script.source)
        spec = util.spec_from_file_location("__main__", main_path, loader=loader)
        finder: Any = types.SimpleNamespace(
            find_spec=lambda name, target=None: spec if name == "__main__" else None
        )
        sys.path_importer_cache[main_path] = finder
