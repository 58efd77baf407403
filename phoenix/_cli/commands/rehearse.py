"""`phoenix rehearse`: tries a checkpoint and a restore of an mpi4py program, before a long run."""

import argparse
import os

from phoenix._cli.flag_definitions import add_flags, flags_given

_FLAGS = ("checkpoint_every", "export")
_WARNING = (
    "what the program writes through Python's open, os, pathlib and shutil goes to a scratch "
    "folder; any other write, such as by a compiled library or another program, is real"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", metavar="N", default="2", help="the number of ranks (2)")
    add_flags(parser, _FLAGS)
    parser.add_argument("-m", action="store_true", help="PROGRAM is the name of a module")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("words", metavar="ARGS", nargs=argparse.REMAINDER)


def run(given: argparse.Namespace) -> int:
    """Become a launcher, whose one peer runs all the ranks under the coordinator that rehearses."""
    import tempfile

    from phoenix._cli.launcher.console import Console
    from phoenix._cli.options import parse_options
    from phoenix._cli.run import launch

    flags = ["--mpi4py", "--recover", "-n", "1", "--ranks", given.n, *flags_given(given, _FLAGS)]
    # Phoenix's variables may name a real job or its checkpoints, which a rehearsal must not touch.
    environment = {key: text for key, text in os.environ.items() if not key.startswith("PHOENIX_")}
    options = parse_options([*flags, *["-m"] * given.m, given.program, *given.words], environment)
    console = Console()
    console.say(f"warning: {_WARNING}")
    with tempfile.TemporaryDirectory(prefix="phoenix-rehearsal-") as options.rehearsal_dir:
        return launch(options, console)
