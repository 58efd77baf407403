"""What the LU's costed simulation predicts, and how well it predicts real runs."""

import itertools
from collections.abc import Iterator
from functools import partial

import harness
import lu_calibration
from costed_lu import breakdown, simulate
from costed_simulation import ONE_HOST
from lu import JOB
from page import Block, Row, Target, at_least, at_most

LAYOUTS = "cyclic", "cyclic-2d"
WITHIN_A_FIFTH = Target("0.8 to 1.2", lambda ratio: 0.8 <= ratio <= 1.2)


def against_real_peers(quick: bool) -> Iterator[Block]:
    """Each round measures the costs anew, as the machine's speed drifts."""
    problems = [(512, 64)] if quick else [(2048, 64), (4096, 128)]
    cases = {
        f"n = {n}, tiles of {block}, `{layout}`, {peers} peer{'s' * (peers > 1)}, simulated ms": (
            (n, peers, block, layout)
        )
        for (n, block), layout, peers in itertools.product(problems, LAYOUTS, (1, 2))
    }

    def simulated() -> harness.Figures:
        alone = lu_calibration.measure(shared_memory=True, quick=quick)
        costs = {1: alone, 2: lu_calibration.beside_another_peer(alone, quick)}
        return {
            name: simulate(costs[peers], n, peers, *tiling, ONE_HOST).seconds * 1e3
            for name, (n, peers, *tiling) in cases.items()
        }

    def real_ms(n: int, peers: int, block: int, layout: str) -> float:
        command = harness.phoenix_command(
            peers, JOB, "factor", n, "--block", block, "--layout", layout
        )
        return harness.run(command, env={"OPENBLAS_NUM_THREADS": "1"})["seconds"] * 1e3

    def real() -> harness.Figures:
        return {name: real_ms(*case) for name, case in cases.items()}

    results = harness.alternate({"simulated": simulated, "real": real}, 1 if quick else 3)
    for figure, times in results.items():
        yield Row(figure, times["simulated"], "real", times["real"], WITHIN_A_FIFTH)


def scaling(quick: bool) -> Iterator[Block]:
    run = partial(simulate, lu_calibration.measure(shared_memory=False, quick=quick))
    small, large, many = (512, 2048, 8) if quick else (2048, 32768, 64)
    alone, on_15, on_16 = (run(small, peers, 64) for peers in (1, 15, 16))
    large_alone, on_many = run(large, 1), run(large, many)
    speed_up = alone.seconds / on_16.seconds
    figure = f"Simulated speed-up on 16 peers, n = {small}, tiles of 64"
    yield Row(figure, speed_up, target=Target("over 6", lambda speed_up: speed_up > 6))
    yield Row("The same on 15", alone.seconds / on_15.seconds, "on 16", speed_up, at_least(0.9))
    efficiency = large_alone.seconds / on_many.seconds / many
    figure = f"Simulated efficiency on {many} peers, n = {large}, %"
    yield Row(figure, 100 * efficiency, target=at_least(70))
    yield breakdown([alone, on_16, large_alone, on_many])


def choices(quick: bool) -> Iterator[Block]:
    """`auto` and the default block, against both layouts with that block and the next sizes."""
    run = partial(simulate, lu_calibration.measure(shared_memory=False, quick=quick))
    problems = [(512, 4)] if quick else [(2048, 4), (2048, 16), (8192, 4), (8192, 16), (8192, 32)]
    lines, worst = [], 0.0
    for n, peers in problems:
        auto = run(n, peers)
        blocks = auto.block // 2, auto.block, auto.block * 2
        seconds = {
            (block, layout): run(n, peers, block, layout).seconds
            for layout, block in itertools.product(LAYOUTS, blocks)
            if (block, layout) != (auto.block, auto.layout)
        } | {(auto.block, auto.layout): auto.seconds}
        ratio = auto.seconds / min(seconds.values())
        worst = max(worst, ratio)
        cells = [
            " / ".join(harness.short(seconds[block, layout] * 1e3) for block in blocks)
            for layout in LAYOUTS
        ]
        choice = f"`{auto.layout}`, {auto.block}"
        lines.append([n, peers, " / ".join(map(str, blocks)), *cells, choice, f"{ratio:.2f}x"])
    times = [f"`{layout}`, simulated ms" for layout in LAYOUTS]
    yield harness.table(["n", "Peers", "Blocks", *times, "`auto`", "Its time / the best"], lines)
    yield Row("The worst of those simulated ratios", worst, target=at_most(1.1))
