"""Compiles the optional C extension. The build hook, the Makefile and the tests all use this.

It needs only the standard library, and builds for the Python that runs it. CC, CFLAGS and LDFLAGS
have their usual meanings.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCE_FOLDER = Path(__file__).resolve().parents[1] / "phoenix" / "_native"
FILE_NAME = "_datapath" + sysconfig.get_config_var("EXT_SUFFIX")

# A reduction must give the same bits in C as in NumPy, so the compiler may neither reorder nor fuse
# floating-point operations. No flag names a processor, since hosts may share one install.
_FLAGS = [
    *("-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-fast-math", "-ffp-contract=off"),
    "-fno-trapping-math",  # changes no value, and lets comparisons be vectorised
]
_SANITIZER_FLAGS = [
    *("-O1", "-g", "-fno-omit-frame-pointer"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]
_LOAD = (
    "import sys, importlib.util as u;"
    "u.module_from_spec(u.spec_from_file_location('_datapath', sys.argv[1]))"
)


class BuildError(Exception):
    """The extension could not be built. The text says why."""


def find_compiler() -> list[str] | None:
    """Return the command in CC, or else the first usual compiler on the PATH."""
    named = shlex.split(os.environ.get("CC", ""))
    commands = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def missing_requirement() -> str | None:
    """Say what this machine lacks for building the extension, if anything."""
    if sys.platform != "linux":
        return "it needs Linux"
    if find_compiler() is None:
        return "there is no C compiler; install gcc or clang, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are missing; install them (on Debian, python3-dev)"
    return None


def is_current(target: Path) -> bool:
    """Whether `target` is newer than the sources, and than the flags in this file."""
    inputs = [*SOURCE_FOLDER.rglob("*.[ch]"), Path(__file__)]
    return target.exists() and all(p.stat().st_mtime <= target.stat().st_mtime for p in inputs)


def build(target: Path, *, is_strict: bool = False, is_sanitized: bool = False) -> None:
    """Compile the extension as `target`, or raise BuildError."""
    if reason := missing_requirement():
        raise BuildError(reason)
    headers = dict.fromkeys(sysconfig.get_path(name) for name in ("include", "platinclude"))
    command = [
        *(find_compiler() or []),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *_FLAGS,
        *(["-Wall", "-Werror"] if is_strict else []),
        *(_SANITIZER_FLAGS if is_sanitized else []),
        *("-shared", "-fPIC", "-pthread"),
        *(f"-I{folder}" for folder in headers),
        *sorted(map(str, SOURCE_FOLDER.rglob("*.c"))),
        *shlex.split(os.environ.get("LDFLAGS", "")),
        *("-lm", "-ldl"),
    ]
    # The file is replaced and not overwritten, since a running job may have the old one mapped.
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        fresh = Path(scratch, target.name)
        _run([*command, "-o", str(fresh)], "the compiler failed")
        if not is_sanitized:  # that build loads only after the sanitizer's own library
            _run([sys.executable, "-I", "-c", _LOAD, str(fresh)], "the result does not load")
        fresh.replace(target)


def _run(command: list[str], failure: str) -> None:
    try:
        status = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    except OSError as error:
        raise BuildError(f"{failure}: {error}") from None
    if status:
        raise BuildError(f"{failure}, with status {status}")


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile Phoenix's C extension.")
    parser.add_argument("--into", type=Path, default=SOURCE_FOLDER, help="the folder for it")
    parser.add_argument("--if-changed", action="store_true", help="keep a build that is current")
    parser.add_argument("--optional", action="store_true", help="exit 0 even if it is not built")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument("--sanitize", action="store_true", help="check addresses and behaviour")
    given = parser.parse_args()
    target = given.into / FILE_NAME
    if given.if_changed and is_current(target):
        return 0
    try:
        build(target, is_strict=given.strict, is_sanitized=given.sanitize)
    except BuildError as error:
        target.unlink(missing_ok=True)  # a build of older sources may not fit the Python code
        print(f"Phoenix's C extension was not built: {error}", file=sys.stderr)
        if not given.optional:
            return 1
        print("Phoenix will run in pure Python, over TCP", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
