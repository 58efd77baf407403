"""The public functions for positive definite matrices: `cholesky`, `cho_factor` and `cho_solve`."""

import math
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _trust as trust
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._cholesky.factorization import CholeskyFactorization
from phoenix.linalg._matrix import Matrix, Operand, invalidate, new_tiles, tiles_of
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._triangle_check import TriangleCheck
from phoenix.linalg._triangular import solve_with_triangle, square_matrix, substitute
from phoenix.linalg._triangular_solve import Substitution, TriangleSweep


@stored_as("phoenix.linalg.cholesky:cholesky")
@hooks.operation
async def cholesky(
    a: Operand, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Matrix:
    """Return the upper triangular `u` with `a = u.conj().T @ u`, or with `lower` its adjoint.

    Only the same triangle of `a` is read. With `overwrite_a` the factor takes over the memory of
    `a`, which cannot be used afterwards. Raises `numpy.linalg.LinAlgError` if `a` is not positive
    definite.
    """
    matrix = await square_matrix(a, "a")
    overwrite = bool(overwrite_a) or matrix is not a
    factor, _ = await _factor(
        matrix, matrix.dtype, overwrite, lower=bool(lower), check_finite=bool(check_finite)
    )
    return Matrix(factor)


@stored_as("phoenix.linalg.cholesky:cho_factor")
@hooks.operation
async def cho_factor(
    a: Operand, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Matrix, bool]:
    """Return `(c, lower)` for `cho_solve`, where `c` is the result of `cholesky`."""
    return await cholesky(a, lower, overwrite_a, check_finite), bool(lower)


@overload
async def cho_solve(  # type: ignore[overload-overlap]
    c_and_lower: tuple[Operand, bool], b: Operand, overwrite_b: bool = ..., check_finite: bool = ...
) -> Matrix: ...
@overload
async def cho_solve(
    c_and_lower: tuple[Operand, bool],
    b: ArrayLike,
    overwrite_b: bool = ...,
    check_finite: bool = ...,
) -> Array: ...
@stored_as("phoenix.linalg.cholesky:cho_solve")
@hooks.operation
async def cho_solve(
    c_and_lower: tuple[Operand, bool],
    b: Operand | ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Matrix | Array:
    """Solve `a @ x = b`, given `cho_factor(a)`. `x` is of the same kind as `b`.

    Warns with `scipy.linalg.LinAlgWarning` if `x` overflows.
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        validation.refuse_unawaited(c_and_lower, "c_and_lower")
        raise TypeError(
            f"cho_solve takes the pair that cho_factor gave, not {type(c_and_lower).__name__}; "
            "for a result of cholesky, pass (factor, lower)"
        )
    c, sweeps = c_and_lower[0], _sweeps(bool(c_and_lower[1]))
    return await solve_with_triangle(
        "cho_solve", c, "the factor", b, sweeps, overwrite_b=overwrite_b, check_finite=check_finite
    )


async def solve_positive_definite(
    a: Matrix, b: Matrix | Array, *, lower: bool, overwrite_a: bool
) -> Matrix | Array:
    """Solve `a @ x = b` in the higher precision of the two, and warn if `a` is ill-conditioned.

    The caller has checked that `a` is square and that `b` fits it.

    Both sides are first multiplied by a power of two that brings the diagonal near 1. That changes
    no digit, but keeps the factor, the norm and the condition estimate from under- or overflowing.
    """
    lower, dtype = bool(lower), np.result_type(a.dtype, np.finfo(b.dtype).dtype)
    check = TriangleCheck(tiles_of(a), "the matrix", lower=lower, check_finite=False)
    least, greatest, _ = await check.diagonal_range()
    exponent, overwrite = _balancing_exponent(least, greatest, dtype), overwrite_a and b is not a
    factor, norm = await _factor(a, dtype, overwrite, lower=lower, exponent=exponent, measure=True)
    sweeps = _sweeps(lower)

    async def solve_for(columns: Array, adjoint: bool) -> Array:
        # Peers may round `columns` differently, so those are left out of the call's digest.
        flow = Substitution(factor, [], columns, sweeps=sweeps)
        return np.concatenate(await flow.perform("cho_solve", (factor.name,), flow.reports), axis=1)

    try:
        x, probed_norm = await substitute(
            "cho_solve", factor, sweeps, b, probe=True, exponent=exponent
        )
        await trust.warn_if_singular(solve_for, a.shape[0], dtype, norm, probed_norm)
        return x
    finally:
        factor.drop()


def _balancing_exponent(least: float, greatest: float, dtype: np.dtype[Any]) -> int:
    """The even power of two that centres a range of magnitudes on 1, short of overflow."""
    low, high = math.frexp(least)[1], math.frexp(greatest)[1]
    return min(-(low + high) // 2, int(np.finfo(dtype).maxexp) - high) // 2 * 2


def _sweeps(lower: bool) -> list[TriangleSweep]:
    """The two triangular solves with a factor: with L and its adjoint, or U's adjoint and U."""
    return [TriangleSweep(lower, adjoint=not lower), TriangleSweep(lower, adjoint=lower)]


async def _factor(
    a: Matrix, dtype: np.dtype[Any], overwrite: bool, **options: Any
) -> tuple[LocalTiles, float]:
    """Run a `CholeskyFactorization` with `options` in `dtype`. Return the factor and the norm."""
    source = factor = tiles_of(a)
    if not overwrite or dtype != a.dtype:
        factor = await new_tiles(a.shape, dtype, a.block, a.layout.name)
    if overwrite:
        invalidate(a, "overwritten by its Cholesky factor")
    try:
        return factor, await CholeskyFactorization(source, factor, **options).factorize()
    except Exception:
        factor.drop()
        raise
    finally:
        if overwrite and source is not factor:
            source.drop()
