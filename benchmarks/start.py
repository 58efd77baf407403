"""The time to start and end an empty job of two processes."""

import compileall
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import harness
import plots
from harness import MPI_SHARED, PHOENIX, PHOENIX_PURE
from page import Block, at_most, versus

import phoenix

FIGURE = "An empty mpi4py job of 2 ranks, ms"
WITH_NUMPY = "The same, but it imports NumPy, ms"
EMPTY = "from mpi4py import MPI\n"  # which initialises MPI, and finalises it at the exit
PROGRAMS = {FIGURE: EMPTY, WITH_NUMPY: f"import numpy\n{EMPTY}"}
NATIVE = "import phoenix\nasync def main(): pass\nphoenix.run(main)\n"


def wall_times(
    commands: Mapping[str, list[str]], env: Mapping[str, str] | None = None
) -> harness.Figures:
    figures = {}
    for figure, command in commands.items():
        started = time.perf_counter()
        harness.output_of(command, env=env)
        figures[figure] = (time.perf_counter() - started) * 1e3
    return figures


def measure(quick: bool) -> Iterator[Block]:
    compileall.compile_dir(Path(phoenix.__file__).parent, quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as folder:
        paths = {figure: Path(folder, f"job{index}.py") for index, figure in enumerate(PROGRAMS)}
        for figure, path in paths.items():
            path.write_text(PROGRAMS[figure])
        native = Path(folder, "native.py")
        native.write_text(NATIVE)

        def each_program(
            command_for: Callable[[Path], list[str]], env: Mapping[str, str] | None = None
        ) -> harness.Contender:
            return partial(
                wall_times, {figure: command_for(path) for figure, path in paths.items()}, env
            )

        ours = partial(harness.phoenix_command, 2, "--mpi4py")
        contenders = {
            PHOENIX: each_program(ours),
            MPI_SHARED: each_program(partial(harness.mpi_command, 2, shared_memory=True)),
            PHOENIX_PURE: each_program(ours, harness.PURE_PYTHON),
            "Phoenix, an empty `main`": partial(
                wall_times, {FIGURE: harness.phoenix_command(2, native)}
            ),
        }
        harness.alternate(contenders, 1)  # fills the caches
        results = harness.alternate(contenders, 1 if quick else 11)
    for figure in PROGRAMS:
        yield versus(results, figure, MPI_SHARED, at_most(1.25), headline=True)
    panels = {f"{figure} (less is better)": results[figure] for figure in PROGRAMS}
    yield plots.bars("start", "The time of an empty job", panels)
