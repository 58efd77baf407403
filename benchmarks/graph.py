"""PageRank in batches of messages on two peers, against one process of plain NumPy."""

import math
from collections.abc import Iterator

import harness
from graph_job import BEST, ROUND, WHOLE
from page import Block, Row, at_most

JOB = harness.FOLDER / "graph_job.py"
RIVAL = "NumPy, one process"


def measure(quick: bool) -> Iterator[Block]:
    pages, links, rounds = (10_000, 100_000, 3) if quick else (1_000_000, 10_000_000, 20)
    commands = {"Phoenix": harness.phoenix_command(2, JOB, "phoenix", pages, links, rounds)}
    for name in "numpy", "numpy-sorted":
        commands[name] = harness.python_command(JOB, name, pages, links, rounds)
    results = harness.alternate(
        {name: harness.with_env(harness.STEADY_MALLOC, each) for name, each in commands.items()},
        1 if quick else 5,
    )
    expected = results[BEST]["numpy"].median
    if not all(math.isclose(rank, expected) for rank in results[BEST]["Phoenix"].values):
        raise harness.NotRun("Phoenix and NumPy found different ranks")
    for key, figure in (ROUND, ROUND), (WHOLE, f"the graph and {rounds} rounds, s"):
        ours, theirs = results[key]["Phoenix"], harness.best(results[key], "numpy", min)
        yield Row(f"PageRank, {links:,} links: {figure}", ours, RIVAL, theirs, at_most(3))
