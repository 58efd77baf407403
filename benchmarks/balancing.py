"""How well `rebalance` does over a long series of joins and leaves. No job is run."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator

import harness
from page import Block, Row, at_most

from phoenix._protocol.leader.balance import rebalance
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import SPACE

RANKS = 16
COLUMNS = [
    "Peers",
    "Changes",
    "Worst share, from fair",
    "Most moved / least needed",
    "Intervals a peer: mean, most",
    f"Excess of {RANKS} ranks: mean, most",
    "Median time",
]


def excess_ranks(ownership: Ownership, peers: int) -> int:
    held = Counter(ownership.holder(SPACE * rank // RANKS) for rank in range(RANKS))
    return max(held.values()) + RANKS // -peers


def churn(
    fewest: int, most: int, changes: int, join_chance: float
) -> tuple[list[str], float, float]:
    """Gives a line of the table, the worst share's error, and the most moved over the least."""
    rng = random.Random(0)
    peers = list(range(most))
    ownership = Ownership.equal(peers)
    errors, moved, intervals, excess, seconds = [], [], [], [], []
    for joiner in range(most, most + changes):
        if len(peers) == fewest or (len(peers) < most and rng.random() < join_chance):
            peers.append(joiner)
        else:
            peers.remove(rng.choice(peers))
        start = time.process_time()
        plan = rebalance(ownership, dict.fromkeys(peers, 1))
        seconds.append(time.process_time() - start)
        fair, held = SPACE / len(peers), ownership.sizes()
        errors.append(max(abs(size / fair - 1) for size in plan.sizes().values()))
        moved.append(ownership.difference(plan) / sum(max(0, fair - held.get(p, 0)) for p in peers))
        intervals.append(len(plan) / len(peers))
        excess.append(excess_ranks(plan, len(peers)))
        ownership = plan
    line = [
        f"{fewest:,} to {most:,}" if join_chance else f"{most:,} down to {fewest:,}",
        f"{changes:,}",
        f"{max(errors):.1%}",
        f"{max(moved):.2f}",
        f"{statistics.mean(intervals):.1f}, {max(intervals):.1f}",
        f"{statistics.mean(excess):.2f}, {max(excess)}" if most < RANKS else "",
        f"{statistics.median(seconds) * 1e3:.1f} ms",
    ]
    return line, max(errors), max(moved)


def measure(quick: bool) -> Iterator[Block]:
    sizes = [(2, 4), (4, 8), (12, 24), (48, 64), (1000, 1024)]
    series = [(fewest, most, 10 if quick else 2000, 0.5) for fewest, most in sizes]
    series.append((2, 16, 14, 0) if quick else (2, 1024, 1022, 0))
    lines, errors, moved = zip(*(churn(*each) for each in series), strict=True)
    yield harness.table(COLUMNS, lines)
    yield Row("Worst share, % from fair", 100 * max(errors), target=at_most(15))
    yield Row("Most moved / least needed", max(moved), target=at_most(1.25))
