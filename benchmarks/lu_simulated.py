"""The LU's flops and bytes by peer, counted on the simulated network."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import harness
from page import Block, Row, at_most

from phoenix.linalg import Matrix, lu_factor
from phoenix.testing._simulation import Simulation


@dataclass
class Counts:
    layout: str
    flops: list[float]
    bytes_sent: list[int]


def count(peers: int, tiles: int, block: int) -> Counts:
    async def main(factor: bool) -> str:
        # The tiles are small to save time, so `auto` would never choose two dimensions.
        layout = "cyclic" if peers < 12 else "cyclic-2d"
        a = await Matrix.random((tiles * block, tiles * block), block=block, layout=layout)
        name = a.layout.name
        if factor:
            await lu_factor(a, overwrite_a=True)
        return name

    # Subtracting a run that only makes the matrix leaves the factorisation's part.
    whole, setup = Simulation(peers), Simulation(peers)
    name = whole.run(main, True)
    setup.run(main, False)
    return Counts(
        name,
        [whole.work[peer] - setup.work[peer] for peer in range(peers)],
        [whole.traffic.bytes[peer] - setup.traffic.bytes[peer] for peer in range(peers)],
    )


def measure(quick: bool) -> Iterator[Block]:
    tiles = 8 if quick else 64
    runs = {peers: count(peers, tiles, 8) for peers in ([3, 64] if quick else [*range(3, 17), 64])}
    busiest = {peers: max(run.flops) * peers / sum(run.flops) for peers, run in runs.items()}
    lines = [
        ["Busiest peer's flops / mean", *(f"{ratio:.2f}" for ratio in busiest.values())],
        ["Dimensions of the layout", *(1 + run.layout.endswith("2d") for run in runs.values())],
    ]
    yield harness.table(["Simulated peers", *runs], lines)
    yield Row("Busiest / mean, on 64 peers", busiest.pop(64), target=at_most(1.2))
    yield Row("The worst of 3 to 16 peers", max(busiest.values()), target=at_most(1.12))

    sent = {peers: count(peers, tiles, 32).bytes_sent for peers in (16, 32, 64)}
    lines = []
    for peers, each in sent.items():
        mean, most = sum(each) / peers / harness.MIB, max(each) / harness.MIB
        figures = mean, most, sum(each) / peers / (sum(sent[16]) / 16), math.sqrt(16 / peers)
        lines.append([peers, *(f"{figure:.2f}" for figure in figures)])
    header = ["Simulated peers", "Mean MiB sent", "Most", "Mean / that of 16", "sqrt(16 / P)"]
    yield harness.table(header, lines)
