"""Runs contenders in turn on the same cores, and collects their figures.

A contender is a command, or a function, that gives a dict of figures. A command prints it with
`report`, from one of its processes.
"""

import importlib.util
import itertools
import json
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
MIB = 1 << 20
PHOENIX, PHOENIX_TCP, PHOENIX_PURE = "Phoenix", "Phoenix, TCP", "Phoenix, pure Python"
MPI_TCP, MPI_SHARED = "mpi4py, TCP", "mpi4py, shared memory"
OVER_TCP = "--transport", "tcp"  # flags of phoenix-run
PURE_PYTHON = {"PHOENIX_PURE_PYTHON": "1"}
# Otherwise glibc's history decides whether each large temporary array is faulted in afresh.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB)}

Figures = dict[str, float]
Contender = Sequence[str] | Callable[[], Figures]


class NotRun(Exception):
    """Why there is no figure. It can stand in for `Samples` until a number is asked of it."""

    @classmethod
    def because_of(cls, error: BaseException) -> "NotRun":
        if isinstance(error, cls):
            return error
        return cls(f"it failed ({type(error).__name__}: {error}".splitlines()[0] + ")")

    @property
    def median(self) -> float:
        raise self


# Commands.


def script(name: str) -> str:
    """A command of this Python's environment, or else of the PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def python_command(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def phoenix_command(peers: int, *arguments: object) -> list[str]:
    return [script("phoenix-run"), "-n", str(peers), *map(str, arguments)]


def mpiexec(processes: int, *, shared_memory: bool = False) -> list[str]:
    """Open MPI's launcher, over loopback TCP unless told otherwise. A command follows it."""
    command = [script("mpiexec"), "-n", str(processes), "--allow-run-as-root"]
    if processes > cores():
        command.append("--oversubscribe")
    # Naming the transports also spares it the search for others as it starts.
    command += ["--mca", "pml", "ob1", "--mca", "btl", "sm,self" if shared_memory else "tcp,self"]
    return [*command, "--mca", "btl_tcp_if_include", "lo"]


def mpi_command(processes: int, *arguments: object, shared_memory: bool = False) -> list[str]:
    """Run a Python program under Open MPI."""
    return [*mpiexec(processes, shared_memory=shared_memory), *python_command(*arguments)]


@contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen]:
    """A process that does not outlive the block, and nor does its group."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True} | options
    try:
        process = subprocess.Popen(
            command, env={**os.environ, **(env or {})}, process_group=0, **options
        )
    except FileNotFoundError:
        raise NotRun(f"there is no `{Path(command[0]).name}` command") from None
    with process:
        try:
            yield process
        finally:
            process.terminate()  # a launcher then ends those that are in other groups
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def await_line(process: subprocess.Popen, pattern: str) -> re.Match:
    """Read the output of a process up to the first line in which `pattern` is found."""
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
    raise NotRun(f"it ended without printing {pattern!r}")


def output_of(
    command: Sequence[str], timeout_s: float = 300, env: Mapping[str, str] | None = None
) -> str:
    with running(command, env) as process:
        try:
            output, _ = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise NotRun(f"it did not end in {timeout_s:g} s") from None
    if process.returncode:
        print(*command, f"\n{output}", file=sys.stderr)
        raise NotRun(f"it failed, with status {process.returncode}")
    return output


def run(
    command: Sequence[str], timeout_s: float = 300, env: Mapping[str, str] | None = None
) -> Figures:
    """Run a command, and give the last JSON object that it printed."""
    return last_report(output_of(command, timeout_s, env))


def last_report(output: str) -> Figures:
    reports = [line for line in output.splitlines() if line.startswith("{")]
    if not reports:
        print(output, file=sys.stderr)
        raise NotRun("it gave no figures")
    return json.loads(reports[-1])


def figures_of(contender: Contender) -> Figures:
    return contender() if callable(contender) else run(contender)


def with_env(env: Mapping[str, str], command: Sequence[str]) -> Contender:
    return lambda: run(command, env=env)


def needing(module: str, contender: Contender) -> Contender:
    def if_installed() -> Figures:
        if importlib.util.find_spec(module) is None:
            raise NotRun(f"{module} is not installed; the `bench` extra has it")
        return figures_of(contender)

    return if_installed


def on_every_transport(ours: Sequence[object], theirs: Sequence[object]) -> dict[str, Contender]:
    """Two peers with the arguments `ours`, and two ranks of Open MPI with the program `theirs`.

    Those that are compared with each other are neighbours, so that they run at nearly one time.
    """
    return {
        PHOENIX: phoenix_command(2, *ours),
        MPI_SHARED: needing("mpi4py", mpi_command(2, *theirs, shared_memory=True)),
        PHOENIX_TCP: phoenix_command(2, *OVER_TCP, *ours),
        MPI_TCP: needing("mpi4py", mpi_command(2, *theirs)),
        PHOENIX_PURE: with_env(PURE_PYTHON, phoenix_command(2, *OVER_TCP, *ours)),
    }


@contextmanager
def busy_loop() -> Iterator[None]:
    """Another program, which wants all of the last core."""
    with running(python_command("-c", "while True: pass")) as loop:
        os.sched_setaffinity(loop.pid, {max(os.sched_getaffinity(0))})
        yield


# For the programs that are timed.


def example(name: str) -> ModuleType:
    sys.path.append(str(ROOT / "examples"))
    return importlib.import_module(name)


def report(figures: Figures) -> None:
    print(json.dumps(figures), flush=True)


class Batches:
    """Times the body of a `for` loop over it, which may await. The first pass is a warm-up."""

    def __init__(self, count: int = 9) -> None:
        self._count, self._stamps = count, []

    def __iter__(self) -> Iterator[None]:
        for _ in range(self._count + 1):
            yield
            self._stamps.append(time.perf_counter())

    @property
    def median_s(self) -> float:
        return statistics.median(end - start for start, end in itertools.pairwise(self._stamps))


# Rounds.


@dataclass
class Samples:
    """One figure of one contender, over the rounds."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        low, high = short(min(self.values)), short(max(self.values))
        between = " to " if low.startswith("-") else "-"
        return low if low == high else f"{short(self.median)} ({low}{between}{high})"


def short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


# As `results[figure][contender]`.
Results = dict[str, dict[str, Samples | NotRun]]


def alternate(
    contenders: Mapping[str, Contender], rounds: int, fewer: Mapping[str, int] | None = None
) -> Results:
    """Taking turns spreads a noisy machine's drift over all.

    The first contender must run. Any other that fails, in any round, is `NotRun` in every figure.
    Slow ones can be given `fewer` rounds, which are then the first.
    """
    results: Results = {}
    failed: dict[str, NotRun] = {}
    for index, (name, contender) in itertools.product(range(rounds), contenders.items()):
        if name in failed or index >= (fewer or {}).get(name, rounds):
            continue
        try:
            figures = figures_of(contender)
        except (Exception, SystemExit) as error:
            if name == next(iter(contenders)):
                raise
            print(f"{name}: {error}", file=sys.stderr)
            failed[name] = NotRun.because_of(error)
            continue
        for figure, value in figures.items():
            results.setdefault(figure, {}).setdefault(name, Samples([])).values.append(value)
    return {figure: by_name | failed for figure, by_name in results.items()}


def repeat(contender: Contender, rounds: int) -> dict[str, Samples]:
    """The figures of a contender that has no rival."""
    return {figure: by_name[""] for figure, by_name in alternate({"": contender}, rounds).items()}


def best(
    by_name: Mapping[str, Samples | NotRun], prefix: str, choose: Callable = max
) -> Samples | NotRun:
    """A rival's best setting, of those whose names begin with `prefix`."""
    tried = [each for name, each in by_name.items() if name.startswith(prefix)]
    ran = [each for each in tried if isinstance(each, Samples)]
    return choose(ran, key=lambda each: each.median) if ran else tried[0]


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, ready for the docs."""

    def cell(value: object) -> str:
        text = f"not run: {value}" if isinstance(value, NotRun) else str(value)
        return " ".join(text.replace("|", "/").split())

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (each.partition(":") for each in lines)}
    flags = info.get("flags", "").split()
    notes = ["AVX-512"] if "avx512f" in flags else ["AVX2"] if "avx2" in flags else []
    notes += ["virtual"] * ("hypervisor" in flags)
    model = info.get("model name", platform.machine()) + f" ({', '.join(notes)})" * bool(notes)
    return f"{cores()} cores of {model}, {platform.system()}, Python {platform.python_version()}"
