"""The largest eigenvalue of a symmetric matrix, by power iteration. Blocks of rows live in a store,
and each iteration is one job-wide call. However long it has run, a peer joins or recovers at once,
because `phoenix.steps` lets it jump to the latest iteration.

    phoenix-run -n 2 --recover examples/power_iteration.py --size 1000
"""

import argparse
from dataclasses import dataclass
from functools import partial

import numpy as np

import phoenix
from phoenix import VpSet

BLOCKS = 16
HOMES = [(2 * number + 1) * 2**64 // (2 * BLOCKS) for number in range(BLOCKS)]

rows: phoenix.Store[np.ndarray] = phoenix.Store("rows")


@dataclass
class Estimate:
    """All that one iteration passes to the next. It is the same on every peer."""

    vector: np.ndarray
    value: float = 0.0


def rows_of(numbers: np.ndarray, size: int) -> np.ndarray:
    return 1 / (1 + (numbers[:, None] - np.arange(size)) ** 2)


def make_rows(size: int, vps: VpSet) -> None:
    for home, numbers in zip(HOMES, np.array_split(np.arange(size), BLOCKS), strict=True):
        if home in vps:
            rows[home] = rows_of(numbers, size)


def multiply(vector: np.ndarray, vps: VpSet) -> list[np.ndarray]:
    return [block @ vector for _, block in rows.items(vps)]


async def iterate(estimate: Estimate) -> float:
    """Improve `estimate`, and return how far it was from an eigenvector."""
    parts = await phoenix.gather(partial(multiply, estimate.vector))
    product = np.concatenate([piece for part in parts for piece in part])
    # Every peer must get the same bits here, which BLAS does not promise across processors.
    estimate.value = float(np.sum(estimate.vector * product))
    residual = float(np.abs(product - estimate.value * estimate.vector).max())
    estimate.vector = product / np.sqrt(np.sum(product**2))
    return residual


async def main(size: int = 64, tolerance: float = 1e-6, most: int = 1_000_000) -> float:
    await phoenix.gather(partial(make_rows, size))
    estimate = Estimate(np.full(size, size**-0.5))
    async for done in phoenix.steps(range(1, most + 1), estimate):  # noqa: B007
        if await iterate(estimate) < tolerance:
            break
    await phoenix.once(print, f"eigenvalue {estimate.value:.9f} after {done} iterations")
    return estimate.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The largest eigenvalue, by power iteration.")
    parser.add_argument("--size", type=int, default=64, help="rows of the matrix")
    parser.add_argument("--tolerance", type=float, default=1e-6)
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be at least 1")
    phoenix.run(main, options.size, options.tolerance)
