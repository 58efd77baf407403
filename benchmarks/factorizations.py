"""Cholesky and least squares on two peers, beside LAPACK on two threads."""

from collections.abc import Iterator

import harness
from factorizations_job import DRIVERS
from page import Block, Row, at_least, grid

JOB = harness.FOLDER / "factorizations_job.py"
RATE, LAPACK = "GFlop/s", "LAPACK"


def on_phoenix(*arguments: object) -> harness.Contender:
    return harness.phoenix_command(2, JOB, *arguments)


def on_lapack(routine: str, *arguments: object) -> harness.Contender:
    command = harness.python_command(JOB, *arguments, "--lapack", routine)
    return harness.with_env({"OPENBLAS_NUM_THREADS": "2"}, command)


def cholesky(quick: bool) -> Iterator[Block]:
    n, contenders = 1024 if quick else 8192, {}
    for triangle in "lower", "upper":
        contenders[triangle] = on_phoenix(triangle, n)
        contenders[f"{LAPACK}, {triangle}"] = on_lapack("potrf", triangle, n)
    rates = harness.alternate(contenders, 1 if quick else 3)[RATE]
    for triangle in "lower", "upper":
        rival = "DPOTRF, 2 threads", rates[f"{LAPACK}, {triangle}"]
        yield Row(f"n = {n}, {triangle}, GFlop/s", rates[triangle], *rival, at_least(0.9))


def least_squares(quick: bool) -> Iterator[Block]:
    shape = (8000, 100) if quick else (200_000, 500)
    ours = {"Phoenix": on_phoenix("lstsq", *shape)}
    drivers = {f"D{name.upper()}, 2 threads": on_lapack(name, "lstsq", *shape) for name in DRIVERS}
    # One run of each driver picks the rival, and then only that one takes turns with Phoenix.
    trials = harness.alternate(drivers, 1)
    ran = {name: each for name, each in trials[RATE].items() if isinstance(each, harness.Samples)}
    fastest = max(ran, key=lambda name: ran[name].median)
    rates = harness.alternate({**ours, fastest: drivers[fastest]}, 1 if quick else 3)[RATE]
    figure = f"{shape[0]:,} x {shape[1]}, GFlop/s"
    yield Row(figure, rates["Phoenix"], fastest, rates[fastest], at_least(0.9))
    yield grid({RATE: {name: each for name, each in trials[RATE].items() if name != fastest}})
