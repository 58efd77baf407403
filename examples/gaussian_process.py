"""Fit a Gaussian process to noisy samples of a function, and predict the function elsewhere.

phoenix-run -n 2 examples/gaussian_process.py --points 20000

The covariance matrix of 20,000 points takes 3.2 GB. It is spread over the peers and factored in
place, and peers may join or leave at any moment.
"""

import argparse

import numpy as np

import phoenix
from phoenix.linalg import Matrix, cho_solve, cholesky, diagonal, matmul

LENGTH_SCALE, NOISE = 0.2, 0.1
TEST_POINTS = 200


def landscape(places: np.ndarray) -> np.ndarray:
    """The function to be learnt, on the unit square."""
    east, north = places.T
    return np.sin(7 * east) * np.cos(5 * north) + east * north


def survey(points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return random places, noisy heights at those, and other places at which to predict."""
    random = np.random.default_rng(0)
    places = random.random((points, 2))
    heights = landscape(places) + random.normal(0, NOISE, points)
    return places, heights, random.random((TEST_POINTS, 2))


def kernel(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The squared-exponential covariance of places, whose coordinates are on the last axis."""
    squared_distance = (p[..., 0] - q[..., 0]) ** 2 + (p[..., 1] - q[..., 1]) ** 2
    return np.exp(squared_distance / (-2 * LENGTH_SCALE**2))


async def main(points: int, block: int | None) -> None:
    places, heights, new_places = await phoenix.once(survey, points)

    covariance = await Matrix.from_function(
        (points, points),
        lambda i, j: kernel(places[i], places[j]) + NOISE**2 * (i == j),
        block=block,
    )
    await phoenix.once(print, f"factoring the covariance of {points:,} points")
    factor = await cholesky(covariance, lower=True, overwrite_a=True)
    weights = await cho_solve((factor, True), heights)

    log_determinant = 2 * np.log(await diagonal(factor)).sum()
    likelihood = -(heights @ weights + log_determinant + points * np.log(2 * np.pi)) / 2
    await phoenix.once(lambda: print(f"log marginal likelihood: {likelihood:.4f}"))

    cross_covariance = await Matrix.from_function(
        (TEST_POINTS, points), lambda i, j: kernel(new_places[i], places[j])
    )
    errors = await matmul(cross_covariance, weights) - landscape(new_places)
    rms = np.sqrt(np.mean(errors**2))
    await phoenix.once(lambda: print(f"RMS error of predictions: {rms:.6f} (noise: {NOISE})"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=2000, metavar="N", help="samples to fit")
    parser.add_argument("--block", type=int, metavar="NB", help="the side of a tile")
    args = parser.parse_args()
    if args.points < 1:
        parser.error("--points must be at least 1")
    phoenix.run(main, args.points, args.block)
