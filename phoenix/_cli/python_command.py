"""The part of Python's own command line that `phoenix-run` accepts: interpreter flags and -m.

Each flag is kept as one word, such as "-O" or "-Werror", and -OO is kept as two of "-O".
"""

import argparse
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

_SWITCHES = {
    "-O": "skip assert statements; -OO also drops docstrings",
    "-B": "write no .pyc files",
    "-b": "warn when bytes and str are mixed; -bb makes that an error",
    "-u": "do not buffer output, which peers never do",
    "-E": "ignore the PYTHON* variables",
    "-s": "leave the user's site-packages out of sys.path",
    "-P": "leave the program's folder out of sys.path",
    "-I": "all of -E, -s and -P",
}


def add_python_flags(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of Python's that may stand among the launcher's own."""
    add = parser.add_argument_group("for the peers' Python").add_argument
    # As a switch, -m leaves the module's name to begin PROGRAM, where the launcher's flags end.
    add("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as in python -m")
    for flag, text in _SWITCHES.items():
        add(flag, dest="interpreter_flags", action="append_const", const=flag, help=text)
    for flag, text in ("-W", "add a warning filter"), ("-X", "set an option such as dev or utf8"):
        add(
            flag,
            dest="interpreter_flags",
            action="append",
            type=flag.__add__,
            metavar="ARG",
            help=text,
        )


def resolve_command(
    words: list[str], flags: list[str], is_module: bool, environment: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the peers' interpreter flags, and the command as FILE ARGS... or -m MODULE ARGS...

    `words` follow the launcher's flags, and may begin with `python`. Raises ValueError if the peers
    cannot do what they say.
    """
    if is_module:
        words = ["-m", *words]
    elif words and re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0])):
        _check_interpreter(words[0], environment)
        later_flags, words = _split_flags(words[1:])
        flags = merge_flags(flags, later_flags)
        if not words:
            raise ValueError("give a PROGRAM for Python to run")
    if words == ["-m"]:
        raise ValueError("-m needs the name of a module")
    if words[:2] == ["-m", "mpi4py"] and not _is_plain_program(words[2:]):
        # Before a plain program, `-m mpi4py` does nothing, and is dropped later. Here it has work.
        words = ["-m", "mpi4py.run", *words[2:]]
    if "-W" in flags or "-X" in flags:
        raise ValueError("-W and -X need an argument")
    return merge_flags(_inherited_flags(), flags), words


def _is_plain_program(words: list[str]) -> bool:
    """Return whether the words begin with a script or a module, as the launcher itself takes."""
    first = words[0] if words else "-"
    is_archive = os.path.isdir(first) or first.endswith((".zip", ".pyz"))
    return first == "-m" or not (first.startswith("-") or is_archive)


def merge_flags(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Return the flags of both lists. A flag in both counts once, so -O and -O do not make -OO."""
    return list((Counter(first) | Counter(second)).elements())


def _split_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the words that follow `python` into its flags and the command."""
    flags, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if not (match := re.fullmatch(r"-(?=.)([bBdEIOPqRsSuv]*)(?:([WXm])(.*))?", word)):
            raise ValueError(
                f"peers cannot run `python {word}`; give a file or -m MODULE, after flags such as "
                f"{', '.join(_SWITCHES)}, -W or -X"
            )
        flags += [f"-{letter}" for letter in match[1]]
        rest[:0] = filter(None, [match[3]])
        if match[2] == "m":
            return flags, ["-m", *rest]
        if match[2]:
            flags.append(f"-{match[2]}{rest.pop(0) if rest else ''}")
    return flags, rest


def _inherited_flags() -> list[str]:
    """Return the FLAGS of `python FLAGS -m phoenix run`, if that is how this launcher was started.

    Flags on the #! line of `phoenix-run` are the installer's choice, and are not passed on. Nor is
    -P, which there only protects the launcher from files in its working directory.
    """
    try:
        flags, command = _split_flags(sys.orig_argv[1:])
    except ValueError:
        return []
    if command[:2] != ["-m", "phoenix"]:
        return []
    replacements = {"-P": [], "-I": ["-E", "-s"]}
    return [each for flag in flags for each in replacements.get(flag, [flag])]


def _check_interpreter(name: str, environment: Mapping[str, str]) -> None:
    """Raise ValueError unless the command `name` is the interpreter that runs this launcher."""
    path = shutil.which(name, path=environment.get("PATH"))
    # Virtual environments link to one binary, and are told apart by the folder of the link.
    is_same = path and all(
        os.path.samefile(part(os.path.abspath(path)), part(sys.executable))
        for part in (str, os.path.dirname)
    )
    if not is_same:
        raise ValueError(
            f"{name} is {path or 'not found'}, but peers use the launcher's {sys.executable}; "
            f"leave out `{name}`, or start the launcher with the Python that you want, as in "
            f"`{name} -m phoenix run`"
        )
