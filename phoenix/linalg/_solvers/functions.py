"""The public `solve`, `lu_factor`, `lu_solve` and `inv`, which check their arguments."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._cholesky import solve_positive_definite
from phoenix.linalg._matrix import Matrix, Operand, invalidate, tiles_of
from phoenix.linalg._matrix_functions import eye
from phoenix.linalg._operands import as_matrix
from phoenix.linalg._solvers import structure
from phoenix.linalg._solvers.columns import Columns, release
from phoenix.linalg._solvers.equilibration import choose_scaling
from phoenix.linalg._solvers.factors import ADJOINT, PLAIN, TRANSPOSED, Factors, factor
from phoenix.linalg._solvers.general import solve_by_factors, solve_general
from phoenix.linalg._triangular import right_hand_sides, solve_triangular, square_matrix

Precision = Literal["full", "mixed"]


class _SolveOptions(TypedDict, total=False):
    lower: bool
    overwrite_b: bool
    check_finite: bool
    assume_a: str | None
    transposed: bool
    precision: Precision


async def _unfactored(a: object) -> Matrix:
    if isinstance(a, Factors):
        raise TypeError("a is already factored; solve with `await lu_solve(factors, b)`")
    return await square_matrix(a, "a")


async def _columns_of(b: object, size: int, temporaries: ExitStack) -> Columns:
    """Check `b`, and return it as a Matrix or as a two-dimensional array."""
    sides = await right_hand_sides(b, size)
    if sides is not b:
        temporaries.callback(release, sides)
    return sides[:, None] if isinstance(sides, np.ndarray) and sides.ndim == 1 else sides


def _finished(x: Columns, b: Any, *, overwrite_b: bool) -> Columns:
    """Give `x` as many dimensions as `b` has, and free `b` if the program has given it up."""
    if overwrite_b and isinstance(b, Matrix) and b._invalid_because is None:
        invalidate(b, "overwritten by a solve").drop()
    return x[:, 0] if isinstance(x, np.ndarray) and np.ndim(b) == 1 else x


@stored_as("phoenix.linalg.solvers:lu_factor")
@hooks.operation
async def lu_factor(a: Operand, overwrite_a: bool = False, check_finite: bool = True) -> Factors:
    """Compute the LU factorisation of a square matrix, with row pivoting.

    With `overwrite_a` the factors take over the memory of `a`, which cannot be used afterwards.
    Raises `numpy.linalg.LinAlgError` if `a` is exactly singular. Infs and NaNs are always refused,
    whatever `check_finite` says.
    """
    matrix = await _unfactored(a)
    exponents, _ = await choose_scaling(tiles_of(matrix), matrix.dtype)
    overwrite = bool(overwrite_a) or matrix is not a
    factors, _ = await factor(matrix, matrix.dtype, exponents, overwrite=overwrite)
    return factors


@overload
async def lu_solve(  # type: ignore[overload-overlap]
    factors: Factors, b: Operand, trans: int = 0, overwrite_b: bool = ..., check_finite: bool = ...
) -> Matrix: ...
@overload
async def lu_solve(
    factors: Factors,
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = ...,
    check_finite: bool = ...,
) -> Array: ...
@stored_as("phoenix.linalg.solvers:lu_solve")
@hooks.operation
async def lu_solve(
    factors: Factors,
    b: Operand | ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Matrix | Array:
    """Solve `a @ x = b`, for a vector or for each column. `x` is of the same kind as `b`.

    `trans=1` solves with the transpose of `a`, and `trans=2` with its conjugate transpose.

    The first solve with these factors warns, with `scipy.linalg.LinAlgWarning`, if `a` is
    singular to working precision. Any solve warns if `x` overflows, or if the factors have grown
    too large to trust. `x` is no more accurate than the factors, whatever the precision of `b`.
    """
    if not isinstance(factors, Factors):
        validation.refuse_unawaited(factors, "factors")
        advice = "; for a matrix, use `await solve(a, b)`" if isinstance(factors, Operand) else ""
        raise TypeError(f"lu_solve takes what lu_factor gave, not {type(factors).__name__}{advice}")
    if not isinstance(trans, int | np.integer) or trans not in (PLAIN, TRANSPOSED, ADJOINT):
        raise ValueError(
            f"trans must be 0, 1 for the transpose, or 2 for the conjugate transpose, "
            f"not {trans!r:.60}"
        )
    tiles_of(factors._matrix, "the factors")
    with ExitStack() as temporaries:
        sides = await _columns_of(b, factors.shape[0], temporaries)
        x = await solve_by_factors(factors, sides, int(trans))
    return _finished(x, b, overwrite_b=overwrite_b)


@overload
async def solve(  # type: ignore[overload-overlap]
    a: Operand, b: Operand, overwrite_a: bool = False, **options: Unpack[_SolveOptions]
) -> Matrix: ...
@overload
async def solve(
    a: Operand, b: ArrayLike, overwrite_a: bool = False, **options: Unpack[_SolveOptions]
) -> Array: ...
@stored_as("phoenix.linalg.solvers:solve")
@hooks.operation
async def solve(
    a: Operand,
    b: Operand | ArrayLike,
    overwrite_a: bool = False,
    *,
    lower: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    precision: Precision = "full",
) -> Matrix | Array:
    """Solve `a @ x = b`, in the higher precision of `a` and `b`. `x` is of the same kind as `b`.

    `assume_a`, `lower` and `transposed` are as in SciPy. With `precision="mixed"`, `a` is factored
    in single precision and `x` is refined to double. If that fails, `a` is factored again in
    double. Warns with `scipy.linalg.LinAlgWarning` if `x` cannot be trusted.
    """
    kind = structure.named(assume_a)
    if precision not in ("full", "mixed"):
        raise ValueError(f"precision must be 'full' or 'mixed', not {precision!r:.60}")
    if precision == "mixed" and kind in (structure.POSITIVE, structure.LOWER, structure.UPPER):
        raise ValueError(
            f"precision='mixed' is for solves by LU, and assume_a={assume_a!r} does not use one; "
            "leave out one of the two"
        )
    with ExitStack() as temporaries:
        matrix = await _unfactored(a)
        if matrix is not a:
            temporaries.callback(tiles_of(matrix).drop)
        sides = await _columns_of(b, matrix.shape[0], temporaries)
        overwrite = matrix is not a or (bool(overwrite_a) and b is not a)
        by_lu = partial(
            solve_general, b=sides, trans=int(bool(transposed)), mixed=precision == "mixed"
        )
        if kind == structure.GENERAL:
            remake = None if matrix is a else partial(as_matrix, a, "a")
            x = await by_lu(matrix, overwrite=overwrite, remake=remake)
        elif kind == structure.POSITIVE:
            if transposed and matrix.dtype.kind == "c":
                raise NotImplementedError(
                    "transposed=True is not supported for a complex matrix with assume_a='pos'; "
                    "pass a.conj(), which is its transpose"
                )
            x = await solve_positive_definite(matrix, sides, lower=lower, overwrite_a=overwrite)
        elif kind in (structure.LOWER, structure.UPPER):
            is_lower = kind == structure.LOWER
            x = await solve_triangular(matrix, sides, int(bool(transposed)), is_lower)
            dtype = np.result_type(matrix.dtype, np.finfo(x.dtype).dtype)
            await structure.warn_if_triangle_is_singular(matrix, dtype, lower=is_lower)
        else:
            remake = partial(structure.completed, matrix, kind, lower=bool(lower))
            whole = await remake()
            temporaries.callback(tiles_of(whole).drop)
            x = await by_lu(whole, overwrite=True, remake=remake)
        if overwrite and matrix._invalid_because is None:
            invalidate(matrix, "overwritten by a solve").drop()
    return _finished(x, b, overwrite_b=overwrite_b)


@stored_as("phoenix.linalg.solvers:inv")
@hooks.operation
async def inv(
    a: Operand,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Matrix:
    """Return the inverse of `a`, in the same layout. It raises and warns as `solve` does."""
    matrix = await _unfactored(a)
    identity = eye(matrix.shape[0], dtype=matrix.dtype, layout=matrix.layout)
    try:
        # A computed expression is not overwritten unasked, since refinement may need it.
        return await solve(matrix, identity, overwrite_a, assume_a=assume_a, lower=lower)
    finally:
        if matrix is not a and matrix._invalid_because is None:
            release(matrix)
