"""A small LU on bare messages, with three ways to send a finished tile to those that need it.

    phoenix-run -n 4 examples/lu_messages.py --send partial

Each tile lives at a vp, and takes its next step as soon as the tiles that it needs have arrived.
Nothing else orders the work. There is no pivoting, so the program makes a diagonally dominant
matrix, which needs none. To solve real systems, see lu.py.
"""

import argparse
import functools
import sys
import time
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import lu_factor, solve_triangular

import phoenix
from phoenix import P_broadcast, P_send, VpSet

SENDS = ("each", "broadcast", "partial")

tiles = phoenix.Store("tiles")


@dataclass
class Tile:
    """Tile (i, j) takes min(i, j) updates, then one last step that makes it part of L or U."""

    i: int
    j: int
    values: np.ndarray
    steps_done: int = 0
    inputs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def needs(self) -> list[tuple[int, int]]:
        k = self.steps_done
        if k < min(self.i, self.j):
            return [(self.i, k), (k, self.j)]
        return [] if self.i == self.j else [(k, k)]

    def is_finished(self) -> bool:
        return self.steps_done > min(self.i, self.j)

    def step(self) -> None:
        inputs = [self.inputs.pop(position) for position in self.needs()]
        if len(inputs) == 2:
            self.values -= inputs[0] @ inputs[1]
        elif self.i == self.j:
            self.values, _ = lu_factor(self.values)  # a dominant diagonal causes no swaps
        elif self.i < self.j:
            self.values = solve_triangular(inputs[0], self.values, lower=True, unit_diagonal=True)
        else:
            self.values = solve_triangular(inputs[0], self.values.T, trans="T").T
        self.steps_done += 1


@functools.cache
def vp_at(i: int, j: int) -> int:
    """The vp of tile (i, j), made by reversing and interleaving the bits of i and j.

    That scatters neighbouring tiles, so any peer's share holds an even sample of the matrix.
    """
    bits = zip(f"{j:032b}"[::-1], f"{i:032b}"[::-1], strict=True)
    return int("".join(map("".join, bits)), 2)


def consumers(i: int, j: int, count: int) -> list[int]:
    """The vps of the tiles that need tile (i, j) once it is finished.

    They are to the right of a tile of L, below a tile of U, and both ways from a diagonal tile.
    """
    right = [vp_at(i, column) for column in range(j + 1, count)] if i >= j else []
    below = [vp_at(row, j) for row in range(i + 1, count)] if i <= j else []
    return right + below


async def publish(tile: Tile, count: int, send: str) -> None:
    message = (tile.i, tile.j, tile.values)
    vps = consumers(tile.i, tile.j, count)
    if send == "each":
        for vp in vps:
            await P_send(vp, message)
    elif vps:
        await P_broadcast(VpSet.all() if send == "broadcast" else VpSet.of(vps), message)


async def advance(tile: Tile, count: int, send: str) -> None:
    while not tile.is_finished() and all(position in tile.inputs for position in tile.needs()):
        tile.step()
        if tile.is_finished():
            await publish(tile, count, send)


async def factor(count: int, send: str) -> None:
    """Turn `count` x `count` tiles into L and U."""
    await phoenix.once(P_send, vp_at(0, 0), "start")
    async for dest, message in phoenix.messages():
        if message == "start":
            await advance(tiles[dest], count, send)
            continue
        i, j, values = message
        # A broadcast arrives once, and `dest` is all of its vps that this peer owns.
        for vp in [dest] if send == "each" else [v for v in consumers(i, j, count) if v in dest]:
            tile = tiles[vp]
            tile.inputs[i, j] = values
            await advance(tile, count, send)


async def create(n: int, block: int) -> int:
    """Make the tiles of a random matrix, and return how many there are each way."""
    sizes = [min(block, n - start) for start in range(0, n, block)]

    def create_part(vps: VpSet) -> None:
        for i, j in np.ndindex(len(sizes), len(sizes)):
            if vp_at(i, j) in vps:
                values = np.random.default_rng([i, j]).uniform(-0.5, 0.5, (sizes[i], sizes[j]))
                tiles[vp_at(i, j)] = Tile(i, j, values + n * np.eye(sizes[i]) if i == j else values)

    await phoenix.gather(create_part)
    return len(sizes)


async def times(part: str, x: np.ndarray, block: int) -> np.ndarray:
    """The product of x with the tiles: all of them ("A"), or their triangle "L" or "U"."""

    def partial_product(vps: VpSet) -> np.ndarray:
        y = np.zeros_like(x)
        for _, tile in tiles.items(vps):
            values, top, left = tile.values, tile.i * block, tile.j * block
            if part != "A":
                upper = np.triu(values, top - left)
                values = upper if part == "U" else values - upper
            y[top : top + block] += values @ x[left : left + block]
        return y

    return sum(await phoenix.gather(partial_product)) + (x if part == "L" else 0)


async def main(n: int, block: int, send: str) -> bool:
    count = await create(n, block)
    x = np.random.default_rng(0).normal(size=n)
    expected = await times("A", x, block)

    started = await phoenix.once(time.time)
    await factor(count, send)
    seconds = await phoenix.once(time.time) - started

    found = await times("L", await times("U", x, block), block)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    passed = bool(error < 16 * n * np.finfo(float).eps)
    verdict = f"|LUx - Ax| / |Ax| = {error:.1e}, {'PASSED' if passed else 'FAILED'}"
    await phoenix.once(print, f"n = {n}, block {block}, send {send}: {seconds:.3f} s; {verdict}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A small LU on bare messages.")
    parser.add_argument("--size", type=int, default=2048, metavar="N")
    parser.add_argument("--block", type=int, default=64, metavar="NB")
    parser.add_argument(
        "--send",
        choices=SENDS,
        default="partial",
        help="a message for each consumer; a broadcast to the whole space; or a broadcast to the "
        "rest of the row or column (default)",
    )
    arguments = parser.parse_args()
    if min(arguments.size, arguments.block) < 1:
        parser.error("--size and --block must be at least 1")
    sys.exit(0 if phoenix.run(main, arguments.size, arguments.block, arguments.send) else 1)
