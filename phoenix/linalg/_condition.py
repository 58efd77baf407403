"""Estimates the 1-norm of a matrix's inverse from solves alone, to detect ill-conditioning."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from phoenix.linalg._blas import Array

# For a Gaussian vector g, the chance that |inv(A) g| < PROBE_MARGIN * |inv(A)| is below
# PROBE_MARGIN. So one solve with g is enough to clear most matrices.
PROBE_MARGIN = 1e-4
_ROUNDS = 5


def probe(size: int) -> Array:
    """A fixed Gaussian vector. The size of its solution is a cheap first test of conditioning."""
    return np.random.default_rng(2002).standard_normal(size)


async def inverse_norm(
    solve: Callable[[Array, bool], Awaitable[Array]], size: int, dtype: np.dtype[Any]
) -> float:
    """Estimate the 1-norm of the inverse by Hager's method, as LAPACK's GECON does.

    The method climbs towards the column of the inverse with the largest norm, and gives a lower
    bound. Higham's safeguard also tries a vector of alternating signs, for the matrices on which
    that climb fails. `solve(b, adjoint)` must solve for the columns of `b`.
    """
    alternating = np.linspace(1, 2, size) * (-1) ** np.arange(size)
    starts = np.stack([np.ones(size), alternating], axis=1)
    solutions = await solve((starts / np.abs(starts).sum(0)).astype(dtype), False)
    x, estimate, column = solutions[:, :1], 0.0, -1
    for _ in range(_ROUNDS):
        if not np.isfinite(x).all():
            return np.inf
        if norm(x) <= estimate:
            break
        estimate = norm(x)
        signs = np.exp(1j * np.angle(x)) if dtype.kind == "c" else np.where(x < 0, -1, 1)
        slopes = _moduli(await solve(signs.astype(dtype), True))[:, 0]
        if column >= 0 and slopes[column] >= slopes.max():
            break
        column = int(slopes.argmax())
        x = await solve(np.eye(size, 1, -column, dtype), False)
    return max(estimate, norm(solutions[:, 1]))


def norm(x: Array) -> float:
    """The 1-norm of a vector, summed in double precision."""
    with np.errstate(over="ignore"):
        return float(_moduli(x).sum(dtype=float))


def _moduli(x: Array) -> Array:
    """Absolute values that are the same on every processor, since peers branch on them.

    The last bit of `np.abs` of a complex number is not. Each operation here is exactly rounded.
    """
    if x.dtype.kind != "c":
        return np.asarray(np.abs(x))
    parts = np.abs(x.real), np.abs(x.imag)
    larger, smaller = np.maximum(*parts), np.minimum(*parts)
    with np.errstate(all="ignore"):
        ratio = np.where(smaller < larger, smaller / larger, 1)
        return np.asarray(larger * np.sqrt(1 + ratio * ratio))
