"""The user's program as a launcher holds it: its text, its own modules and its arguments."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from phoenix._cli.launcher.own_modules import find_own_modules, own_path_entries
from phoenix._protocol.roster import Program
from phoenix.errors import UsageError

# Installers write the second form if the interpreter's path is long or has a space in it.
_PYTHON_SHEBANG = re.compile(rb"#![^\n]*python[^\n]*|#!/bin/sh\n'''exec' [^\n]*\n' '''")
# The modules of mpi4py that run another program, as in `python -m mpi4py.run script.py`.
_RUNNERS = ("mpi4py.run", "mpi4py.futures")


@dataclass(frozen=True)
class Script:
    """A program as it was when its launcher read it. Peers run this text, whatever is on disk."""

    name: str  # the script's path, or the name that follows -m
    arguments: tuple[str, ...]
    source: bytes  # empty for -m, whose main module is among `modules` unless it is installed
    file: str | None  # the script's name in `folder`, or None for -m
    folder: str  # the real path of the script's folder or, for -m, of the working directory
    modules: dict[str, bytes] = field(default_factory=dict)  # by path from `folder`
    path_entries: list[str] = field(default_factory=list)  # subfolders to have on sys.path
    # If `folder` is a temporary copy, this is where the program would otherwise have been.
    instead_of: str | None = None
    runner: tuple[str, ...] = ()  # one of `_RUNNERS` and its options, if it is to run the program

    @property
    def command(self) -> list[str]:
        """The words that name the program and give its arguments, without the runner's."""
        return [*([] if self.file else ["-m"]), self.name, *self.arguments]

    @property
    def files(self) -> dict[str, bytes]:
        """The text of the script and of its modules, by path from `folder`."""
        return self.modules | ({self.file: self.source} if self.file else {})

    @property
    def label(self) -> str:
        own = self.name if self.file else f"-m {self.name}"
        return " ".join(["-m", *self.runner, own]) if self.runner else own

    @property
    def program(self) -> Program:
        """The identity of the program under this interpreter, which the job compares."""
        digest = _hash(self.source if self.file else self.label.encode(errors="surrogateescape"))
        if self.runner:
            digest = _hash(ascii((self.runner, digest)).encode())
        modules = tuple((path, _hash(text)) for path, text in sorted(self.modules.items()))
        return Program(self.label, digest, self.arguments, modules, _installed_versions())

    @property
    def digest(self) -> str:
        """A hash of all the text and the arguments, which must match among a job's launchers."""
        program = self.program
        return _hash(ascii((program.digest, program.arguments, program.modules)).encode())

    def has_digest(self, digest: str) -> bool:
        """Compare with a job file's digest, which in the first release left out the modules."""
        return digest in (self.digest, _hash(ascii((self.program.digest, self.arguments)).encode()))

    def is_on_disk(self, path: str) -> bool:
        """Return whether the file at `path` from `folder` holds the text that the program has."""
        whole = os.path.join(self.folder, path)
        if not (os.path.isfile(whole) and os.access(whole, os.R_OK)):
            return False
        with open(whole, "rb") as file:
            return file.read() == self.files[path]

    def mentions(self, pattern: bytes) -> bool:
        """Return whether a regular expression matches anywhere in the program's text."""
        return any(re.search(pattern, text) for text in self.files.values())

    def to_json(self) -> dict[str, Any]:
        modules = {path: text.decode("latin-1") for path, text in self.modules.items()}
        fields = vars(self) | {"source": self.source.decode("latin-1"), "modules": modules}
        if not self.runner:
            del fields["runner"]  # which a joiner of an earlier release does not know
        return fields


def decode_script(fields: dict[str, Any]) -> Script:
    """Reverse `Script.to_json`."""
    restored = {
        "arguments": tuple(fields["arguments"]),
        "runner": tuple(fields.get("runner", ())),
        "source": fields["source"].encode("latin-1"),
        "modules": {path: text.encode("latin-1") for path, text in fields["modules"].items()},
    }
    return Script(**fields | restored)


def read_script(command: list[str]) -> Script:
    """Read the program that the words PROGRAM ARGS... or -m MODULE ARGS... name."""
    runner, inner = _split_runner(command)
    return replace(_read_program(inner), runner=runner)


def _split_runner(command: list[str]) -> tuple[tuple[str, ...], list[str]]:
    """Split `-m RUNNER OPTIONS PROGRAM ARGS...` before PROGRAM, if that is a script or a module.

    It is that program which peers must compare, send to joiners and checkpoint. Anything else, such
    as -c, --version or a zip file, is left to the runner.
    """
    if command[0] != "-m" or command[1] not in _RUNNERS:
        return (), command
    import zipfile  # which is slow to import, and seldom needed

    at = 2
    while at < len(command) and (option := re.fullmatch(r"--?rc(=.*)?", command[at])):
        at += 1 if option[1] else 2
    match command[at:]:
        case ["-m", _, *_]:
            return tuple(command[1:at]), command[at:]
        case [path, *_] if not (path[:1] == "-" or os.path.isdir(path) or zipfile.is_zipfile(path)):
            return tuple(command[1:at]), command[at:]
    return (), command


def _read_program(command: list[str]) -> Script:
    name, *arguments = command
    if name == "-m":
        name = arguments.pop(0)
        if name.endswith(".py") and os.path.isfile(name):
            raise UsageError(f"{name} is a file; leave out -m, or give the name of a module")
        return _with_modules(Script(name, tuple(arguments), b"", None, os.getcwd()))
    on_path = None if os.sep in name or os.path.isfile(name) else shutil.which(name)
    try:
        with open(on_path or name, "rb") as opened:
            source = opened.read()
    except OSError as error:
        is_package = os.path.isfile(os.path.join(name, "__main__.py"))
        advice = "; to run a package, give its name after -m" if is_package else ""
        raise UsageError(f"cannot read the program {name}: {error.strerror}{advice}") from None
    if on_path:
        if not (shebang := _PYTHON_SHEBANG.match(source)):
            raise UsageError(f"{on_path} is not a Python script; give a Python file or -m MODULE")
        # The #! line names this machine's interpreter, so it must not count when peers compare.
        name, source = on_path, b"#!python" + source[shebang.end() :]
    folder, file = os.path.split(os.path.realpath(name))
    return _with_modules(Script(name, tuple(arguments), source, file, folder))


def _with_modules(script: Script) -> Script:
    main = script.source if script.file else script.name
    found = find_own_modules(script.folder, main, script.arguments)
    modules = {path: text for path, text in found.items() if path != script.file}
    entries = own_path_entries(script.folder)
    used = [entry for entry in entries if any(path.startswith(f"{entry}/") for path in modules)]
    return replace(script, modules=modules, path_entries=used)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _installed_versions() -> tuple[tuple[str, str], ...]:
    """Return the versions of this Python, and of the NumPy and SciPy that it would import.

    A version is read from the name of the metadata folder beside the package. Asking
    `importlib.metadata` would add tens of milliseconds to the start of every peer.
    """
    versions = {"Python": sys.version.split()[0]}
    for name in ("NumPy", "SciPy"):
        if (spec := importlib.util.find_spec(name.lower())) and spec.origin:
            site = os.path.dirname(os.path.dirname(spec.origin))
            for entry in sorted(os.listdir(site)) if os.path.isdir(site) else ():
                if match := re.fullmatch(rf"{spec.name}-(\d[^-]*).*\.(dist|egg)-info", entry):
                    versions[name] = match[1]
    return tuple(versions.items())
