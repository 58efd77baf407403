"""PageRank of a random graph. In each round, every link carries a message to the page it leads to.

phoenix-run -n 2 examples/pagerank.py --pages 1000000 --links 10000000
"""

import argparse
from dataclasses import dataclass

import numpy as np

import phoenix
from phoenix import VpSet

DAMPING = 0.85
# Up to this many peers get work. But a block's messages are combined, so larger blocks send fewer.
BLOCKS = 8

# Each page has a vp, and the pages of a block have consecutive ones. The block is stored at the
# first of them, its home. The homes are evenly spaced, from an arbitrary start. So the chance that
# a boundary between two peers falls inside a block is only the number of pages in 2**64.
SPACING = 2**64 // BLOCKS
HOMES = [number * SPACING + phoenix.vp_of("pagerank") % SPACING for number in range(BLOCKS)]


@dataclass
class Block:
    """Some pages, and the links that leave them. Pages are counted from the start of the block."""

    ranks: np.ndarray  # by page
    received: np.ndarray  # by page, the sum of this round's messages so far
    degrees: np.ndarray  # by page, how many links leave it
    sources: np.ndarray  # by link, the page that it leaves
    targets: np.ndarray  # by link, the vp of the page that it leads to


blocks: phoenix.Store[Block] = phoenix.Store("blocks")


def pages_of(number: int, pages: int) -> range:
    size = -(-pages // BLOCKS)
    return range(pages)[number * size : (number + 1) * size]


def links_of(number: int, pages: int, links: int) -> tuple[np.ndarray, np.ndarray]:
    """The sources and targets of the links that leave a block. Early pages are linked to most."""
    own, random = pages_of(number, pages), np.random.default_rng(number)
    count = links * own.stop // pages - links * own.start // pages
    sources = random.integers(own.start, own.stop, count)
    return sources, (pages * random.random(count) ** 2).astype(np.int64)


async def build(pages: int, links: int) -> None:
    def make_blocks(vps: VpSet) -> None:
        for number, home in enumerate(HOMES):
            if home in vps and (own := pages_of(number, pages)):
                sources, targets = links_of(number, pages, links)
                order = np.argsort(targets)  # messages are combined fastest if their vps are sorted
                target_blocks, places = np.divmod(targets[order], len(pages_of(0, pages)))
                blocks[home] = Block(
                    ranks=np.full(len(own), 1 / pages),
                    received=np.zeros(len(own)),
                    degrees=np.bincount(sources - own.start, minlength=len(own)),
                    sources=sources[order] - own.start,
                    targets=np.array(HOMES, np.uint64)[target_blocks] + places.astype(np.uint64),
                )

    await phoenix.gather(make_blocks)


async def send_shares(vps: VpSet) -> float:
    """Share each page's rank among its links, and return the rank of the pages that have none."""
    stranded = 0.0
    for _, block in blocks.items(vps):
        shares = block.ranks / np.maximum(block.degrees, 1)
        await phoenix.P_send_many(block.targets, shares.take(block.sources), combine="sum")
        stranded += block.ranks[block.degrees == 0].sum()
    return stranded


def receive_shares(vps: np.ndarray, shares: np.ndarray) -> None:
    """Add a batch of messages to their pages, taking together each run that is for one block."""
    numbers = vps // np.uint64(SPACING)
    cuts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    for start, end in zip([0, *cuts], [*cuts, len(vps)], strict=True):
        home = HOMES[numbers[start]]
        places = (vps[start:end] - np.uint64(home)).view(np.int64)
        np.add.at(blocks[home].received, places, shares[start:end])


async def one_round(pages: int) -> None:
    stranded = sum(await phoenix.gather(send_shares))
    async for vps, shares in phoenix.messages(batches=True):
        receive_shares(vps, shares)

    def update(vps: VpSet) -> None:
        for _, block in blocks.items(vps):
            block.ranks = (1 - DAMPING) / pages + DAMPING * (block.received + stranded / pages)
            block.received[:] = 0

    await phoenix.gather(update)


async def best_pages(pages: int, top: int) -> list[tuple[int, float]]:
    def best_of(vps: VpSet) -> list[tuple[int, float]]:
        return [
            (pages_of(home // SPACING, pages)[place], float(block.ranks[place]))
            for home, block in blocks.items(vps)
            for place in np.argsort(-block.ranks, kind="stable")[:top]
        ]

    found = [pair for part in await phoenix.gather(best_of) for pair in part]
    return sorted(found, key=lambda pair: -pair[1])[:top]


async def main(pages: int, links: int, rounds: int, top: int) -> list[tuple[int, float]]:
    await build(pages, links)
    # All that a round changes is in the store, so the loop needs no state of its own.
    async for done in phoenix.steps(range(1, rounds + 1)):
        await one_round(pages)
        phoenix.progress(done, rounds)
    best = await best_pages(pages, top)
    await phoenix.once(print, "\n".join(f"{rank:.9e} page {page}" for page, rank in best))
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="PageRank of a random graph.")
    parser.add_argument("--pages", type=int, default=100_000)
    parser.add_argument("--links", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--top", type=int, default=5, help="how many of the best pages to show")
    arguments = parser.parse_args()
    if min(arguments.pages, arguments.top) < 1 or min(arguments.links, arguments.rounds) < 0:
        parser.error("--pages and --top must be at least 1, and --links and --rounds at least 0")
    phoenix.run(main, arguments.pages, arguments.links, arguments.rounds, arguments.top)
