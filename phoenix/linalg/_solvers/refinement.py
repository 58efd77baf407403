"""Iterative refinement, which gets an accurate solution from inaccurate LU factors.

The factors may be inaccurate because they are in single precision, or because they have grown.
Each round computes the residual with the matrix itself, and solves for a correction.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phoenix.linalg import _condition as condition
from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix
from phoenix.linalg._products import matmul
from phoenix.linalg._solvers import columns
from phoenix.linalg._solvers.columns import Columns, log2_maxima, log2_of, release
from phoenix.linalg._solvers.factors import Factors, substitute

_MOST_ROUNDS = 30  # as in LAPACK's DSGESV
# The residual that is accepted, on HPL's scale. The rest of HPL's 16 covers the error of `log2_of`,
# and of `magnitudes` for complex numbers.
_HPL_RESIDUAL = 8


@dataclass(frozen=True)
class Refinement:
    """Solves `a @ x = b` to the precision of `dtype`, by `factors` and `trans`.

    `a` is scaled as the factors are, and transposed already if `trans` says so. `exponents` are
    those by which its rows and columns were scaled, and `largest` is the base-2 logarithm of its
    largest element before that.
    """

    a: Matrix
    factors: Factors
    trans: int
    dtype: np.dtype[Any]
    exponents: tuple[Array, Array] | None
    largest: float

    async def solve(self, b: Columns) -> tuple[Columns, float] | None:
        """Return the solution and the norm of the probe's, or None if either does not converge.

        The probe is refined too, because inaccurate factors hide how ill-conditioned `a` is.
        """
        probe = condition.probe(b.shape[0]).astype(np.finfo(self.dtype).dtype)[:, None]
        if not isinstance(b, Matrix):
            both = await self._iterate(np.column_stack([b, probe]))
            if not isinstance(both, np.ndarray):
                return None
            return both[:, :-1].copy(), condition.norm(both[:, -1])
        probed = await self._iterate(probe)
        if not isinstance(probed, np.ndarray):
            return None
        x = await self._iterate_matrix(b)
        return None if x is None else (x, condition.norm(probed))

    async def _iterate_matrix(self, b: Matrix) -> Columns | None:
        """Iterate in the layout of `a`, which is that of its products."""
        if (b.block, b.layout.name) == (self.a.block, self.a.layout.name):
            return await self._iterate(b)
        aligned, x = await b.redistribute(self.a.layout), None
        try:
            x = await self._iterate(aligned)
            return await x.redistribute(b.layout) if isinstance(x, Matrix) else None
        finally:
            release(aligned, x)

    async def _iterate(self, b: Columns) -> Columns | None:
        """Refine from zero until the residual is small, or until it falls too slowly."""
        b_sizes = residual_sizes = await log2_maxima(b)
        if (b_sizes == np.inf).any():
            raise ValueError(columns.NOT_FINITE)
        unscaled_b_sizes = await log2_maxima(b, -self.exponents[0]) if self.exponents else b_sizes
        x: Columns | None = None
        residual = b
        excesses: list[float] = []
        try:
            while not _is_hopeless(excesses):
                previous, x = x, await self._corrected(x, residual, residual_sizes)
                release(previous, None if residual is b else residual)
                residual = b
                x_sizes = await log2_maxima(x)
                if (x_sizes == np.inf).any():
                    break
                residual = await self._residual(x, b)
                residual_sizes = await log2_maxima(residual)
                unscaled = residual_sizes, x_sizes
                if self.exponents:
                    row_exponents, column_exponents = self.exponents
                    unscaled = (
                        await log2_maxima(residual, -row_exponents),
                        await log2_maxima(x, column_exponents),
                    )
                excess = max(
                    self._excess_over_lapack(residual_sizes, x_sizes),
                    self._excess_over_hpl(*unscaled, unscaled_b_sizes),
                )
                if excess <= 0:
                    solution, x = x, None
                    return solution
                excesses.append(excess)
            return None
        finally:
            release(x, None if residual is b else residual)

    async def _corrected(self, x: Columns | None, residual: Columns, its_sizes: Array) -> Columns:
        """Add to `x` the solution for `residual`, which is solved in the factors' precision.

        Each column is first scaled to about 1, so that it fits the range of that precision.
        """
        dtype = np.result_type(self.dtype, residual.dtype)
        narrow = np.result_type(self.factors.dtype, "F" if dtype.kind == "c" else "f")
        shifts = columns.exponents_of(its_sizes)
        sides, step = await columns.scaled(residual, None, -shifts, narrow), None

        def add(_: Array, j: Array, step: Array, x: Array | float = 0) -> Array:
            return columns.shifted(step, shifts[j], dtype) + x

        try:
            step, _, _ = await substitute(self.factors, sides, self.trans)
            return await columns.map_blocks("refine", add, dtype, step, *([] if x is None else [x]))
        finally:
            release(sides, step)

    async def _residual(self, x: Columns, b: Columns) -> Columns:
        with np.errstate(all="ignore"):
            product = await matmul(self.a, x)
        try:
            return await columns.map_blocks(
                "residual", lambda i, j, left, right: left - right, x.dtype, b, product
            )
        finally:
            release(product)

    def _excess_over_lapack(self, residual_sizes: Array, x_sizes: Array) -> float:
        """By how many bits the scaled system misses the test of DSGESV, with the 1-norm of `a`."""
        tolerance = np.sqrt(self.a.shape[0]) * float(np.finfo(self.dtype).eps)
        return _excess(residual_sizes, x_sizes + log2_of(self.factors._norm) + log2_of(tolerance))

    def _excess_over_hpl(self, residual_sizes: Array, x_sizes: Array, b_sizes: Array) -> float:
        """By how many bits the unscaled system misses HPL's test.

        The largest element stands in for the infinity norm, which is at least as large.
        """
        tolerance = _HPL_RESIDUAL * self.a.shape[0] * float(np.finfo(self.dtype).eps) / 2
        allowed = np.maximum(x_sizes + self.largest, b_sizes) + log2_of(tolerance)
        return _excess(residual_sizes, allowed)


def _excess(found: Array, allowed: Array) -> float:
    """The most by which an element of `found` is over what is `allowed`, or 0."""
    over = found > allowed
    return float((found[over] - allowed[over]).max(initial=0))


def _is_hopeless(excesses: list[float]) -> bool:
    """Whether the rounds that are left cannot remove the excess, at the rate of the last two."""
    if len(excesses) < 3:
        return np.inf in excesses
    bits_per_round = (excesses[-3] - excesses[-1]) / 2
    return not bits_per_round * (_MOST_ROUNDS - len(excesses)) >= excesses[-1]
