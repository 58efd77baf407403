"""The `phoenix bench` command: its flags, and the launcher that it starts to do the measuring.

bench_job.py is the program that the peers run. bench_report.py and bench_plot.py present the
results.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from phoenix import _limits
from phoenix._runtime.host.cores import usable_cores
from phoenix.errors import PhoenixError, UsageError

# This variable names the file for the results. Only the peers that this command starts have it, so
# peers that join from other launchers write nothing.
RESULT_VARIABLE = "PHOENIX_BENCH_RESULT"

_PROGRAM = "from phoenix._cli.commands.bench_job import start\n\nstart()\n"
_JOB_FLAGS = {
    "--job-file": "FILE",
    "--join": "JOB",
    "--listen": "HOST:PORT",
    "--advertise": "HOST:PORT",
    "--min-peers": "N",
}
_UNITS = {"": 1, "K": _limits.KIB, "M": _limits.MIB, "G": _limits.GIB}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group(
        "the job",
        "These are phoenix-run's flags. To measure a network, give --job-file, --listen and "
        "--min-peers here, and run `phoenix-run --join FILE` on the other machines.",
    )
    job.add_argument("-n", "--peers", metavar="N", type=_count, help="peers to start here")
    for flag, metavar in _JOB_FLAGS.items():
        job.add_argument(flag, metavar=metavar)

    add = parser.add_argument_group("what to measure").add_argument
    add("--collectives", metavar="NAME,...", help="these only, or none (default: all)")
    add("--ranks", metavar="N", type=_count, help="ranks in a collective (default: one a peer)")
    add("--max-bytes", metavar="SIZE", type=_size, default="8M", help="the largest value (8M)")
    add("--repeat", metavar="N", type=_count, default=10, help="timings of a large value (10)")

    add = parser.add_argument_group("the report").add_argument
    add("--predict", metavar="N,...", type=_counts, default="16,256", help="peer counts (16,256)")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", metavar="FILE", type=Path, help="draw measured and predicted times")
    add("--load", metavar="FILE", type=Path, help="take the measurements from an earlier --json")


def run(arguments: argparse.Namespace) -> int:
    """Measure a job or load earlier measurements, print the report, and return the exit status."""
    from phoenix._cli.commands import bench_report

    if arguments.plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib; install phoenix-runtime[plot]")
        from phoenix._cli.commands import bench_plot

        bench_plot.check_path(arguments.plot)
    if arguments.load:
        try:
            report = bench_report.build(json.loads(arguments.load.read_text()), arguments.predict)
        except OSError as error:
            raise UsageError(f"cannot read {arguments.load}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, ArithmeticError):
            raise UsageError(f"{arguments.load} is not from `phoenix bench --json`") from None
    else:
        status, measured = _measure(arguments)
        if status:
            return status
        report = bench_report.build(measured, arguments.predict)
    print(json.dumps(report) if arguments.json else bench_report.as_text(report))
    if arguments.plot:
        bench_plot.draw(report, arguments.plot)
    return 0


def _measure(arguments: argparse.Namespace) -> tuple[int, Any]:
    """Run the benchmark job. Return the launcher's exit status and what the peers measured."""
    settings = {
        "collectives": _collectives(arguments.collectives),
        "ranks": arguments.ranks,
        "max_bytes": arguments.max_bytes,
        "repeat": arguments.repeat,
    }
    with tempfile.TemporaryDirectory() as folder:
        program, result = Path(folder, "phoenix-bench.py"), Path(folder, "result.json")
        program.write_text(_PROGRAM)
        command = [sys.executable, "-P", "-m", "phoenix._cli.run", *_job_flags(arguments)]
        if not arguments.join:
            command += [str(program), json.dumps(settings)]
        environment = os.environ | {RESULT_VARIABLE: str(result)}
        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as launcher:
            # The benchmark's ranks cannot move to other peers, so a graceful leave gains nothing.
            # Both signals therefore stop the job.
            for number in signal.SIGTERM, signal.SIGINT:
                signal.signal(number, lambda *_: launcher.send_signal(signal.SIGINT))
        if launcher.returncode:
            return max(launcher.returncode, 1), None
        if not result.exists():
            raise PhoenixError("these peers did not see a `phoenix bench` job to its end")
        return 0, json.loads(result.read_text())


def _job_flags(arguments: argparse.Namespace) -> list[str]:
    """Return the flags for `phoenix-run`, with a number of peers that suits a benchmark."""
    given = {flag: getattr(arguments, flag[2:].replace("-", "_")) for flag in _JOB_FLAGS}
    peers = arguments.peers
    if not (arguments.join or arguments.job_file or arguments.min_peers):
        peers = peers or max(usable_cores(), 2)
    elif not os.environ.get("PHOENIX_PEERS"):
        peers = peers or 1  # so that the pair that is timed spans two machines
    return [f"{flag}={value}" for flag, value in {**given, "--peers": peers}.items() if value]


def _collectives(text: str | None) -> list[str]:
    from phoenix._comm.collectives import ALGORITHMS

    names = list(ALGORITHMS) if text is None else [] if text == "none" else text.split(",")
    for name in names:
        if name not in ALGORITHMS:
            raise UsageError(
                f"there is no collective {name!r}; use {', '.join(ALGORITHMS)} or none"
            )
    return list(dict.fromkeys(names))


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _limits.RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_limits.RANKS}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",") if part]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.upper())
    if (
        not match
        or not _limits.KIB <= (size := int(match[1]) * _UNITS[match[2]]) <= 4 * _limits.GIB
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1K to 4G, such as 16M")
    return size
