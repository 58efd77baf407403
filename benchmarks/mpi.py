"""One mpi4py program on Phoenix and on Open MPI; and on Phoenix with TLS and without."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import isolation
from harness import MPI_SHARED, MPI_TCP, PHOENIX, PHOENIX_PURE, PHOENIX_TCP
from mpi_job import (
    ALLREDUCE,
    BARRIER,
    BCAST,
    BCAST_STREAM,
    BUSY_SEND,
    HALO,
    OBJECT_ARRAY,
    SEND,
    SEND_STREAM,
)
from page import Block, Row, Summary, against_mpi4py, at_most, versus

JOB = harness.FOLDER / "mpi_job.py"
# The most time that Phoenix may take, as a ratio: by default, and with both on TCP.
BOUNDS = {
    SEND["8 bytes"]: (1.0, 0.9),
    SEND["64 KiB"]: (0.8, 1.0),
    SEND["1 MiB"]: (0.8, 1.0),
    SEND["16 MiB"]: (0.9, 1.0),
    ALLREDUCE["8 bytes"]: (1.0, 1.0),
    ALLREDUCE["64 KiB"]: (0.6, 1.0),
    ALLREDUCE["1 MiB"]: (0.9, 0.9),
    ALLREDUCE["16 MiB"]: (0.9, 0.9),
    HALO: (1.25, 1.0),
    BARRIER: (1.5, 1.0),
    BCAST: (1.0, 1.0),
}
README_COLUMNS = {
    "Both by default": (PHOENIX, MPI_SHARED),
    "Both on TCP": (PHOENIX_TCP, MPI_TCP),
    "Pure Python, against the default": (PHOENIX_PURE, MPI_SHARED),
    "Pure Python, against TCP": (PHOENIX_PURE, MPI_TCP),
}


def measure(quick: bool) -> Iterator[Block]:
    program = JOB, *["--quick"] * quick, *BOUNDS, SEND_STREAM, BCAST_STREAM, OBJECT_ARRAY
    contenders = harness.on_every_transport(("--mpi4py", *program), program)
    results = harness.alternate(contenders, 1 if quick else 9)
    targets = {figure: (at_most(auto), at_most(tcp)) for figure, (auto, tcp) in BOUNDS.items()}
    targets |= {
        SEND_STREAM: (at_most(1), at_most(0.33)),
        BCAST_STREAM: (None, None),
        OBJECT_ARRAY: (None, at_most(0.25)),
    }
    yield from against_mpi4py(results, targets, BOUNDS)
    lines = []
    for figure in BOUNDS:
        pairs = ([results[figure][name] for name in pair] for pair in README_COLUMNS.values())
        ratios = (Row(figure, ours, theirs=theirs).ratio() or "not run" for ours, theirs in pairs)
        lines.append([figure.removesuffix(", us"), *ratios])
    yield Summary(harness.table(["Phoenix's time / mpi4py's", *README_COLUMNS], lines))


def across(hosts: tuple[isolation.Host, isolation.Host], *arguments: object) -> harness.Figures:
    """Runs a job with a peer on each host, and returns what rank 0 reports."""
    first, second = hosts
    with tempfile.TemporaryDirectory() as folder:
        job_file = Path(folder, "job.json")
        founding = "--job-file", job_file, "--listen", first.address, "--min-peers", 2
        founder = harness.phoenix_command(1, *founding, *arguments)
        joiner = harness.phoenix_command(1, "--join", job_file, *arguments)
        with harness.running([*second.prefix, *joiner]):
            return harness.run([*first.prefix, *founder], timeout_s=120)


def tls(quick: bool) -> Iterator[Block]:
    # Twice the time is half the bandwidth.
    bounds = {SEND["8 bytes"]: 1.5, SEND["16 MiB"]: 2.0, BUSY_SEND: 2.0}
    # Namespaces of one machine might share memory, which real hosts cannot.
    program = *harness.OVER_TCP, "--mpi4py", JOB, *["--quick"] * quick, *bounds
    with isolation.two_hosts() as hosts:
        contenders = {
            PHOENIX: partial(across, hosts, *program),
            "`--no-tls`": partial(across, hosts, "--no-tls", *program),
        }
        results = harness.alternate(contenders, 1 if quick else 7)
    for figure, bound in bounds.items():
        yield versus(results, figure, "`--no-tls`", at_most(bound))
    idle = results[SEND["16 MiB"]]["`--no-tls`"]
    yield Row(BUSY_SEND, results[BUSY_SEND][PHOENIX], "`--no-tls`, not computing", idle)
