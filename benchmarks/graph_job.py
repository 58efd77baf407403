"""The PageRanks that graph.py times: phoenix|numpy|numpy-sorted PAGES LINKS ROUNDS"""

import sys
import time

import harness
import numpy as np

import phoenix

example = harness.example("pagerank")

ROUND, WHOLE, BEST = "ms a round", "s in all", "the best rank"


def figures(started, built, finished, rounds, best_rank):
    return {ROUND: (finished - built) / rounds * 1e3, WHOLE: finished - started, BEST: best_rank}


def in_numpy(pages, links, rounds, is_sorted):
    """With `is_sorted`, each block's links are sorted by target, as they are in the example."""
    started, parts = time.perf_counter(), []
    for number in range(example.BLOCKS):
        sources, targets = example.links_of(number, pages, links)
        order = np.argsort(targets) if is_sorted else slice(None)
        parts.append((sources[order], targets[order]))
    sources, targets = map(np.concatenate, zip(*parts, strict=True))
    degrees = np.bincount(sources, minlength=pages)
    ranks, damping = np.full(pages, 1 / pages), example.DAMPING
    shares = np.empty(links)  # reused, since faulting in so large an array is much of a round
    built = time.perf_counter()
    for _ in range(rounds):
        (ranks / np.maximum(degrees, 1)).take(sources, out=shares, mode="wrap")
        received = np.bincount(targets, shares, pages)
        stranded = ranks[degrees == 0].sum()
        ranks = (1 - damping) / pages + damping * (received + stranded / pages)
    harness.report(figures(started, built, time.perf_counter(), rounds, ranks.max()))


async def in_phoenix(pages, links, rounds):
    started = await phoenix.once(time.perf_counter)
    await example.build(pages, links)
    built = await phoenix.once(time.perf_counter)
    for _ in range(rounds):
        await example.one_round(pages)
    finished = await phoenix.once(time.perf_counter)
    [(_, best_rank)] = await example.best_pages(pages, 1)
    await phoenix.once(harness.report, figures(started, built, finished, rounds, best_rank))


if __name__ == "__main__":
    program, sizes = sys.argv[1], map(int, sys.argv[2:])
    if program == "phoenix":
        phoenix.run(in_phoenix, *sizes)
    else:
        in_numpy(*sizes, is_sorted=program == "numpy-sorted")
