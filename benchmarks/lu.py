"""LU and matmul beside their rivals."""

from collections.abc import Iterator
from functools import partial

import harness
import hpl
import hpl_fetch
import isolation
import plots
from page import Block, Row, at_least, at_most, grid, times_faster

JOB = harness.FOLDER / "lu_job.py"
RATE, PEAK = "GFlop/s", "peak MiB of a peer"
MIXED = "Phoenix, mixed precision"
# The best chunk for each layout of Dask's workers, as a part of n.
DASK_CHUNKS = {"threads": 16, "processes": 8}


def solver(n: int, peers: int = 2, *flags: str) -> list[str]:
    return harness.phoenix_command(peers, JOB, "solve", n, *flags)


def on_hpl(n: int, tuning: hpl.Tuning) -> harness.Contender:
    return lambda: hpl.solve(hpl_fetch.program(), n, tuning)


def on_dask(n: int) -> dict[str, harness.Contender]:
    job, environment = harness.FOLDER / "dask_job.py", {"OPENBLAS_NUM_THREADS": "1"}
    return {
        f"Dask, 2 {workers}, chunks of {n // count}": harness.needing(
            "distributed", partial(isolation.run, job, workers, n, n // count, env=environment)
        )
        for workers, count in DASK_CHUNKS.items()
    }


def against_hpl(
    n: int, rounds: int, ours: dict[str, harness.Contender], slow: dict[str, harness.Contender]
) -> harness.Results:
    """Each of Phoenix's runs is next to one of HPL's, so that they run at nearly one time."""
    rivals = {f"HPL, {tuning}": on_hpl(n, tuning) for tuning in hpl.finalists(n)}
    contenders = {"Phoenix": solver(n), **rivals, **ours, **slow}
    return harness.alternate(contenders, rounds, dict.fromkeys(slow, 2))


def memory(n: int, peak: harness.Samples) -> Row:
    share_mib = 8 * n**2 / 2 / harness.MIB
    figure = f"Peak MiB of a peer, n = {n}; its share is {share_mib:,.0f}"
    return Row(figure, peak, target=at_most(round(1.3 * share_mib + 200)))


def measure(quick: bool) -> Iterator[Block]:
    usual, small = (1024, 512) if quick else (8192, 2048)
    mixed = {MIXED: solver(usual, 2, "--precision", "mixed")}
    results = {
        usual: against_hpl(usual, 1 if quick else 5, mixed, on_dask(usual)),
        small: against_hpl(small, 1 if quick else 11, {}, {}),
    }
    # HPL's rules do not allow mixed precision, so it has a time but no rate.
    rates = {
        f"n = {n}, GFlop/s": {name: rate for name, rate in each[RATE].items() if name != MIXED}
        for n, each in results.items()
    }
    first, second = rates
    for figure, rival, bound in (first, "HPL", 1.05), (second, "HPL", 1.0), (first, "Dask", 2.5):
        ours, theirs = rates[figure]["Phoenix"], harness.best(rates[figure], rival)
        yield Row(f"LU, {figure}", ours, rival, theirs, at_least(bound), headline=True)
    times = results[usual]["seconds"]
    rival = "HPL, in double precision", harness.best(times, "HPL", min)
    figure = f"Mixed precision, n = {usual}, s"
    yield Row(figure, times[MIXED], *rival, times_faster(1.6), headline=True)
    panels = {f"{figure} (more is better)": each for figure, each in rates.items()}
    yield plots.bars("lu", "The rate of each contender's LU", panels)
    yield grid(rates)
    yield memory(usual, results[usual][PEAK]["Phoenix"])


def loaded(quick: bool) -> Iterator[Block]:
    n = 1024 if quick else 12288
    looking_ahead = max(hpl.finalists(n), key=lambda tuning: tuning.depth)
    contenders = {"Phoenix": solver(n, 2, "--bind"), "HPL": on_hpl(n, looking_ahead)}
    with harness.busy_loop():
        results = harness.alternate(contenders, 1 if quick else 2)
    rates, figure = results[RATE], f"n = {n}, a busy loop on one core, GFlop/s"
    yield Row(figure, rates["Phoenix"], "HPL, same load", rates["HPL"], at_least(1.2))
    yield Row("Peak MiB of a peer", results[PEAK]["Phoenix"])


def in_two_dimensions(quick: bool) -> Iterator[Block]:
    n = 1024 if quick else 8192
    contenders = {layout: solver(n, 2, "--layout", layout) for layout in ("cyclic-2d", "cyclic")}
    rates = harness.alternate(contenders, 1 if quick else 3)[RATE]
    figure = f"`cyclic-2d`, n = {n}, 2 peers, GFlop/s"
    yield Row(figure, rates["cyclic-2d"], "`cyclic`", rates["cyclic"], at_least(0.95))


def more_peers(quick: bool) -> Iterator[Block]:
    n, bounds = 1024 if quick else 8192, {8: 0.75, 3: 0.85, 5: 0.85}
    contenders = {f"{peers} peers": solver(n, peers) for peers in (2, *bounds)}
    rates = harness.alternate(contenders, 1 if quick else 3, {"3 peers": 2, "5 peers": 2})[RATE]
    for peers, bound in sorted(bounds.items()):
        figure = f"n = {n}, {peers} peers on 2 cores, GFlop/s"
        yield Row(figure, rates[f"{peers} peers"], "2 peers", rates["2 peers"], at_least(bound))


def large(quick: bool) -> Iterator[Block]:
    n, usual = (2048, 1024) if quick else (20480, 8192)
    results = harness.alternate({"large": solver(n), "usual": solver(usual)}, 1)
    rates = results[RATE]
    yield Row(f"n = {n}, GFlop/s", rates["large"], f"n = {usual}", rates["usual"], at_least(1))
    yield memory(n, results[PEAK]["large"])


def product(quick: bool) -> Iterator[Block]:
    n = 1024 if quick else 8192
    dgemm = harness.python_command(JOB, "dgemm", n)
    contenders = {
        "Phoenix": harness.phoenix_command(2, JOB, "matmul", n),
        "DGEMM": harness.with_env({"OPENBLAS_NUM_THREADS": "2"}, dgemm),
    }
    rates = harness.alternate(contenders, 1 if quick else 2)[RATE]
    rival = "DGEMM, 2 threads", rates["DGEMM"]
    yield Row(f"n = {n}, GFlop/s", rates["Phoenix"], *rival, at_least(0.85))
