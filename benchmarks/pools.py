"""A `Cluster` as a pool of two workers, against the pools that people have now."""

from collections.abc import Iterator
from functools import partial

import harness
import isolation
from harness import PHOENIX
from page import Block, Row, at_least, at_most, grid, versus
from pools_job import ARRAY, GROWTH_MEMORY, GROWTH_TIME, RATE, ROUND_TRIP, START

JOB = harness.FOLDER / "pools_job.py"
PROCESSES, MPI, DASK, RAY = "ProcessPoolExecutor", "mpi4py.futures", "Dask", "Ray"


def measure(quick: bool) -> Iterator[Block]:
    flags = ["--quick"] * quick
    futures = "-m", "mpi4py.futures", JOB, "mpi", *flags
    contenders = {
        PHOENIX: harness.python_command(JOB, "phoenix", *flags),
        PROCESSES: harness.python_command(JOB, "processes", *flags),
        MPI: harness.needing("mpi4py", harness.mpi_command(3, *futures, shared_memory=True)),
        DASK: harness.needing("distributed", partial(isolation.run, JOB, "dask", *flags)),
        RAY: harness.needing("ray", partial(isolation.run, JOB, "ray", *flags)),
        "Phoenix, `-m mpi4py.futures`": harness.phoenix_command(3, "--mpi4py", *futures),
    }
    results = harness.alternate(contenders, 1 if quick else 5, {DASK: 3, RAY: 3})
    for figure, target in (RATE, at_least(1)), (ROUND_TRIP, at_most(1)), (ARRAY, at_most(1)):
        for rival in PROCESSES, MPI, DASK, RAY:
            yield versus(results, figure, rival, target)
    yield versus(results, START, DASK, at_most(0.5))
    growth = harness.repeat(harness.python_command(JOB, "growth", *flags), 1 if quick else 3)
    yield Row(GROWTH_TIME, growth[GROWTH_TIME], target=at_most(12))
    yield Row(GROWTH_MEMORY, growth[GROWTH_MEMORY], target=at_most(1.1))
    yield grid(results)
