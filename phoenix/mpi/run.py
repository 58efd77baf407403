"""Phoenix's `mpi4py.run`: runs a script, a module or a command, after setting `mpi4py.rc`.

In mpi4py, the module's purpose is to end every rank when one of them raises an exception. Phoenix
does that for any program, so here it serves the command lines and the libraries that name it.
"""

import ast
import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

from phoenix import mpi
from phoenix.mpi._startup import script_context

__all__ = ["main", "run_command_line", "set_abort_status"]

_USAGE = """\
usage: python -m mpi4py [options] <pyfile> [arg] ...
   or: python -m mpi4py [options] -m <mod> [arg] ...
   or: python -m mpi4py [options] -c <cmd> [arg] ...
   or: python -m mpi4py [options] - [arg] ..."""
_OPTIONS = """\
options:
  -rc <key=value,...>  set these options in mpi4py.rc
  --version            print the version of mpi4py whose API Phoenix has
  --prefix             print the package's folder
  --mpi-library        print the path of the MPI module, as there is no C library
  --mpi-std-version    print the version of the MPI standard
  --mpi-lib-version    print Phoenix's version
  -h, --help           print this text"""


def run_command_line(args: Sequence[str] | None = None) -> None:
    """Run `[pyfile | -m mod | -c cmd | -] [arg] ...` as Python would, from `sys.argv` by default.

    A `pyfile` may also be a folder or a zip file that has a `__main__.py`.
    """
    words = list(sys.argv[1:] if args is None else args)
    if problem := _problem_with_command(words):
        raise ValueError(problem)
    if script_context.run_if_held(words):
        return
    first, *rest = words
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first in ("-c", "-"):
        source = rest.pop(0) if first == "-c" else sys.stdin.read()
        sys.argv[:] = [first, *rest]
        _run_source(source, "<string>" if first == "-c" else "<stdin>")
    else:
        sys.argv[:] = words
        if os.path.isfile(first) and not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        runpy.run_path(first, run_name="__main__")


def _problem_with_command(words: list[str]) -> str | None:
    if not words:
        return "give a script, -m MODULE, -c COMMAND or - to run"
    if words in (["-m"], ["-c"]):
        return f"{words[0]} needs an argument"
    if words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        return f"unknown option {words[0]}"
    return None


def _run_source(source: str, filename: str) -> None:
    """Run text in a new `__main__`, where pickle can find the classes that the text defines."""
    caller, module = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"] = module
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules["__main__"] = caller


def set_abort_status(status: object) -> None:
    """Have this process call `Abort` when it exits, in place of `Finalize`.

    `status` is an exit status, or an exception that stands for one. Zero or None cancels an
    earlier call. Nothing happens if `MPI` has not been imported, or is finalized before the exit.
    """
    if isinstance(status, SystemExit):
        status = status.code
    elif isinstance(status, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    if "phoenix.mpi.MPI" in sys.modules:
        from phoenix.mpi._startup import lifecycle

        lifecycle.abort_at_exit(status if isinstance(status, int) else int(status is not None))


def main() -> None:
    """Act on the command line of `python -m mpi4py`."""
    words = sys.argv[1:]
    while words:
        option, equals, value = words[0].partition("=")
        # Each long option may be written with one dash or two.
        name = option.removeprefix("-").removeprefix("-") if option.startswith("-") else ""
        if name in _INQUIRIES and not equals:
            print(_INQUIRIES[name]())
            return
        if name != "rc":
            break
        del words[0]
        if not (equals or words):
            _refuse(f"{option} needs an argument")
        _set_options(value if equals else words.pop(0))
    if problem := _problem_with_command(words):
        _refuse(problem)
    run_command_line(words)


def _set_options(text: str) -> None:
    for entry in text.split(","):
        key, _, value = (part.strip() for part in entry.partition("="))
        if not (key and value):
            _refuse(f"-rc takes key=value, and not {entry!r}")
        try:
            setattr(mpi.rc, key, _literal_or_text(value))
        except TypeError as error:
            _refuse(str(error))


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _refuse(problem: str) -> NoReturn:
    sys.exit(f"{problem}\n{_USAGE}")


def _uninitialized_mpi() -> Any:
    mpi.rc.initialize = False
    from phoenix.mpi import MPI

    return MPI


_INQUIRIES: dict[str, Callable[[], str]] = {
    **dict.fromkeys(("h", "help"), lambda: f"{_USAGE}\n{_OPTIONS}"),
    "version": lambda: f"mpi4py {mpi.__version__}",
    "prefix": lambda: os.path.dirname(mpi.__file__),
    "mpi-library": lambda: _uninitialized_mpi().__file__,
    "mpi-std-version": lambda: "MPI {}.{}".format(*_uninitialized_mpi().Get_version()),
    "mpi-lib-version": lambda: _uninitialized_mpi().Get_library_version(),
}

if __name__ == "__main__":
    main()
