"""Ranks against mpi4py, on free cores and on a shared one; and `map` against its ideal."""

from collections.abc import Iterator

import harness
from page import Block, Row, at_most
from ranks_job import EMPTY, MOVES, PEERS, RANKS, SECOND_CORE, STEP

JOB = harness.FOLDER / "ranks_job.py"


def measure(quick: bool) -> Iterator[Block]:
    n = 512 if quick else 4096

    def ours(program: str, steps: int) -> harness.Contender:
        command = harness.phoenix_command(PEERS, *harness.OVER_TCP, JOB, program, n, steps)
        return harness.with_env(harness.STEADY_MALLOC, command)

    def theirs(steps: int, strips: int) -> harness.Contender:
        command = harness.mpi_command(PEERS, JOB, "mpi", n, steps, strips)
        return harness.needing("mpi4py", harness.with_env(harness.STEADY_MALLOC, command))

    def compare(steps: int, rounds: int, **others: harness.Contender) -> harness.Results:
        rivals = {f"mpi4py {strips}": theirs(steps, strips) for strips in (1, RANKS // PEERS)}
        contenders = {"Phoenix": ours("phoenix", steps), **rivals, **others}
        return harness.alternate(contenders, 1 if quick else rounds)

    times = compare(30, 3)[STEP]
    rival = "mpi4py", harness.best(times, "mpi4py", min)
    yield Row("Heat, ms a step", times["Phoenix"], *rival, at_most(1.1))

    with harness.busy_loop():
        results = compare(50, 2, still=ours("still", 50))
    times, figure = results[STEP], "With a busy loop on the second core, ms a step"
    yield Row(figure, times["Phoenix"], "mpi4py", harness.best(times, "mpi4py", min))
    yield Row(figure, times["Phoenix"], "its ranks held still", times["still"])
    for figure in MOVES, SECOND_CORE:
        yield Row(figure, results[figure]["Phoenix"])


def mapping(quick: bool) -> Iterator[Block]:
    job = harness.phoenix_command(PEERS, JOB, "map", 20 if quick else 500)
    for figure, samples in harness.repeat(job, 1 if quick else 3).items():
        yield Row(figure, samples, target=None if figure == EMPTY else at_most(1.1))
