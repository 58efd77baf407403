"""Collectives: their times against mpi4py, their bytes, and how well `auto` chooses."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import harness
import numpy as np
import plots
from collectives_job import FLOAT, INTO_OUT, LARGE, OBJECT, ONE_ELEMENT
from harness import MIB, MPI_SHARED, MPI_TCP, PHOENIX, PHOENIX_TCP
from page import Block, Row, against_mpi4py, at_most, versus

import phoenix

JOB = harness.FOLDER / "collectives_job.py"


def contenders(figures: list[str], quick: bool) -> dict[str, harness.Contender]:
    arguments = 1 if quick else 15, *figures
    return harness.on_every_transport((JOB, "phoenix", *arguments), (JOB, "mpi", *arguments))


def allreduce(quick: bool) -> Iterator[Block]:
    targets = {FLOAT: (at_most(2.5), at_most(1.25)), LARGE["allreduce"]: (None, at_most(1.0))}
    results = harness.alternate(contenders([*targets, OBJECT], quick), 1 if quick else 9)
    yield from against_mpi4py(results, targets, [FLOAT])
    panels = {f"{figure} (less is better)": results[figure] for figure in targets}
    yield plots.bars("allreduce", "The time of an allreduce", panels)
    for figure, ours, rival in (
        (FLOAT, PHOENIX, MPI_SHARED),
        (f"On TCP: {FLOAT}", PHOENIX_TCP, MPI_TCP),
    ):
        yield Row(
            figure, results[FLOAT][ours], f"`allreduce(1.0)` of {rival}", results[OBJECT][rival]
        )


def measure(quick: bool) -> Iterator[Block]:
    large = [*(LARGE[name] for name in LARGE if name != "allreduce"), *INTO_OUT.values()]
    bounds = {ONE_ELEMENT: 2.5} | dict.fromkeys(large, 1.25)
    everyone = contenders(list(bounds), quick)
    over_tcp = {name: everyone[name] for name in (PHOENIX_TCP, MPI_TCP)}
    results = harness.alternate(over_tcp, 1 if quick else 7)
    for figure, bound in bounds.items():
        yield versus(results, figure, MPI_TCP, at_most(bound))


def wire(quick: bool) -> Iterator[Block]:
    from phoenix.testing._simulation import Simulation

    async def one_allreduce(comm: phoenix.Comm) -> None:
        await comm.allreduce(np.ones(MIB // 8))

    async def main(ranks: int) -> None:
        await phoenix.run_ranks(one_allreduce, size=ranks)

    def mebibytes(peers: int, ranks: int) -> float:
        simulation = Simulation(peers)
        simulation.run(main, ranks)
        return simulation.traffic.bytes.total() / MIB

    ranks = 8 if quick else 64
    for peers, bound in (2, 1.25), (3, 2.5), (4, 1.25):
        figure = f"{ranks} ranks on {peers} peers, simulated MiB"
        crowded, alone = mebibytes(peers, ranks), mebibytes(peers, peers)
        yield Row(figure, crowded, "one rank a peer", alone, at_most(bound))


def auto(quick: bool) -> Iterator[Block]:
    """From `phoenix bench`, with the default prices."""
    from phoenix._comm.collectives import ALGORITHMS

    eligible = {
        name: [each.name for each in choices.by_name.values() if each.in_rank_order]
        for name, choices in ALGORITHMS.items()
    }
    names = ",".join(name for name in eligible if len(eligible[name]) > 1)
    sweeps = [(2, "1K", 1)] if quick else [(2, "8M", 5), (16, "2M", 2)]
    rows = []
    for ranks, max_bytes, repeat in sweeps:
        command = [harness.script("phoenix"), "bench", "--json", "--peers=2", f"--ranks={ranks}"]
        command += [f"--max-bytes={max_bytes}", f"--repeat={repeat}", f"--collectives={names}"]
        output = harness.output_of(command, 600, {"PHOENIX_COST_MODEL": ""})
        for name, points in groupby(json.loads(output)["collectives"], itemgetter("collective")):
            rows.append([name, ranks, *judge(list(points), eligible[name])])
    header = ["", "Ranks", "Sizes within 15%", "Worst ratio", "There", "Measured / predicted"]
    yield harness.table(header, rows)


def judge(points: list[dict], eligible: list[str]) -> list[str]:
    ratios, errors = [], []
    for size, at_size in groupby(points, itemgetter("bytes")):
        by_name = {point["algorithm"]: point for point in at_size}
        best_s, best = min((by_name[name]["measured_s"], name) for name in eligible)
        chosen = by_name["auto"]
        where = f"{size:,} B: chose `{chosen['ran']}`; `{best}` was fastest"
        ratios.append((chosen["measured_s"] / best_s, where))
        errors.append(chosen["measured_s"] / chosen["loggp_s"])
    within, (worst, where) = sum(ratio <= 1.15 for ratio, _ in ratios), max(ratios)
    spread = f"{min(errors):.1f} to {max(errors):.1f}"
    return [f"{within} of {len(ratios)}", f"{worst:.2f}", where, spread]
