"""Messages between two processes: latency, rate, bandwidth and the cost of waiting."""

from collections.abc import Iterator
from functools import partial

import harness
import isolation
import plots
from harness import MPI_SHARED, PHOENIX, PHOENIX_TCP
from messages_job import IDLE, LARGE, LATENCY, MEDIUM, MEDIUM_STREAM, RATE
from page import Block, Row, against_mpi4py, at_least, at_most, grid, times_faster, versus

JOB = harness.FOLDER / "messages_job.py"
RAY_GRAPH = "Ray compiled graph, shared memory"


def measure(quick: bool) -> Iterator[Block]:
    flags = ["--quick"] * quick

    def zmq(*settings: str) -> harness.Contender:
        return harness.needing("zmq", harness.python_command(JOB, "zmq", *settings, *flags))

    def ray(*settings: str) -> harness.Contender:
        return harness.needing("ray", partial(isolation.run, JOB, "ray", *settings, *flags))

    contenders = {
        **harness.on_every_transport((JOB, "phoenix", *flags), (JOB, "mpi", *flags)),
        "pyzmq, blocking, a core each": zmq("--cores=own"),
        "pyzmq, blocking, both on one core": zmq("--cores=one"),
        "pyzmq, polling": zmq("--polling"),
        "Ray actor": ray(),
        "Ray actor, all on one core": ray("--cores=one"),
        RAY_GRAPH: ray("--compiled"),
    }
    fewer = {
        name: 3 if "Ray" in name else 5 for name in contenders if name.startswith(("Ray", "pyzmq"))
    }
    results = harness.alternate(contenders, 1 if quick else 9, fewer)
    latency = results[LATENCY]
    for rival, prefix, factor in ("pyzmq with msgpack", "pyzmq", 8), ("Ray actor", "Ray actor", 40):
        theirs = harness.best(latency, prefix, min)
        yield Row(f"On TCP: {LATENCY}", latency[PHOENIX_TCP], rival, theirs, times_faster(factor))
    targets = {
        LATENCY: (at_most(1.25), at_most(0.9)),
        RATE: (at_least(1.0), at_least(3.0)),
        MEDIUM: (None, at_least(0.9)),
        LARGE: (None, at_least(1.0)),
        MEDIUM_STREAM: (None, None),
    }
    yield from against_mpi4py(results, targets, [LATENCY, RATE])

    panels = {f"{LATENCY} (less is better)": latency}
    yield plots.bars("latency", "The latency of each contender", panels)
    yield grid(results, [LATENCY])
    panels = {f"{figure} (more is better)": results[figure] for figure in (RATE, MEDIUM, LARGE)}
    yield plots.bars("throughput", "Rate and bandwidth against mpi4py", panels)
    yield Row(IDLE, results[IDLE][PHOENIX], target=at_most(1))
    yield versus(results, IDLE, MPI_SHARED)
