"""The public functions that solve dense linear systems: `lu_factor`, `lu_solve` and `solve`.

They check their arguments, run the operations in `_lu` and `_triangular_solve`, and warn of a
solution that cannot be trusted.
"""

import sys
import warnings
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import LinAlgWarning

from phoenix._api import hooks
from phoenix._api.store import store_names
from phoenix._runtime.current import current
from phoenix._runtime.failure import LIBRARIES
from phoenix._tags import stored_as
from phoenix.linalg import _condition as condition
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._lu import factorization_of
from phoenix.linalg._matrix import Matrix, invalidate, new_tiles, tiles_of
from phoenix.linalg._tiles import SPARE_COLUMNS, LocalTiles
from phoenix.linalg._triangular_solve import Substitution


@stored_as("phoenix.linalg.solvers:Factors")
class Factors:
    """The LU factors and row swaps of a matrix, as `lu_factor` returns them for `lu_solve`."""

    def __init__(self, matrix: Matrix, swaps: list[Array], norm: float) -> None:
        self._matrix, self._swaps, self._norm = matrix, swaps, norm

    @property
    def shape(self) -> tuple[int, int]:
        return self._matrix.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._matrix.dtype

    def __repr__(self) -> str:
        return f"<Factors of {self._matrix}>"

    @hooks.operation
    async def free(self) -> None:
        """Free the factors' memory on every peer, without waiting for garbage collection."""
        await self._matrix.free()


def _square_tiles(a: Matrix) -> LocalTiles:
    if isinstance(a, Factors):
        raise TypeError("a is already factored; solve with `await lu_solve(factors, b)`")
    tiles = tiles_of(a, "a")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"the matrix must be square, but is {a.shape[0]} x {a.shape[1]}")
    return tiles


def _right_hand_sides(b: Matrix | ArrayLike, size: int) -> LocalTiles | Array:
    """Check `b` against a system of `size` rows. Return its tiles, or an array of its columns."""
    sides: LocalTiles | Array
    if isinstance(b, Matrix):
        sides, rows = tiles_of(b, "b"), b.shape[0]
    else:
        sides = validation.as_columns(b, "b")
        sides, rows = sides.astype(validation.working_dtype(sides.dtype), copy=False), len(sides)
        if not np.isfinite(sides).all():
            raise ValueError("the right-hand side must not contain infs or NaNs")
    if rows != size:
        raise ValueError(f"the matrix is {size} x {size}, but b has {rows} rows")
    return sides


@stored_as("phoenix.linalg.solvers:lu_factor")
@hooks.operation
async def lu_factor(a: Matrix, overwrite_a: bool = False) -> Factors:
    """Compute the LU factorisation of a square matrix, with row pivoting.

    With `overwrite_a` the factors take over the memory of `a`, which cannot be used afterwards.
    Raises `numpy.linalg.LinAlgError` if `a` is exactly singular.
    """
    factors, _ = await _factor(a, _square_tiles(a).dtype, overwrite_a)
    return factors


async def _factor(
    a: Matrix, dtype: np.dtype[Any], overwrite: bool, rhs: Array | None = None
) -> tuple[Factors, Array]:
    """Factor `a` in `dtype`. Return the factors, and `rhs` after its forward substitution."""
    source = target = tiles_of(a)
    rhs = np.empty((a.shape[0], 0)) if rhs is None else rhs
    if not overwrite or dtype != a.dtype:
        target = await new_tiles(a.shape, dtype, a.block, a.layout.name)
    if overwrite:
        invalidate(a, "overwritten by its LU factors")
    arguments = (source.name, str(dtype), bool(overwrite), rhs)
    try:
        swaps, norm, rhs, _ = await factorization_of(source, target, rhs).factorize(arguments)
    except Exception:
        target.drop()
        raise
    finally:
        if overwrite and source is not target:
            source.drop()
    return Factors(Matrix(target), swaps, norm), rhs


@overload
async def lu_solve(factors: Factors, b: Matrix) -> Matrix: ...
@overload
async def lu_solve(factors: Factors, b: ArrayLike) -> Array: ...
@stored_as("phoenix.linalg.solvers:lu_solve")
@hooks.operation
async def lu_solve(factors: Factors, b: Matrix | ArrayLike) -> Matrix | Array:
    """Solve `a @ x = b`, for a vector or for each column. `x` is of the same kind as `b`.

    The first solve with these factors warns, with `scipy.linalg.LinAlgWarning`, if `a` is
    singular to working precision, and any solve warns if `x` overflows. `x` is no more accurate
    than the factors, whatever the precision of `b`.
    """
    if not isinstance(factors, Factors):
        validation.refuse_unawaited(factors, "factors")
        advice = "; for a matrix, use `await solve(a, b)`" if isinstance(factors, Matrix) else ""
        raise TypeError(f"lu_solve takes what lu_factor gave, not {type(factors).__name__}{advice}")
    return await _substitute(factors, b)


async def _substitute(factors: Factors, b: Matrix | ArrayLike) -> Matrix | Array:
    """Solve for the program's `b`, and warn of ill-conditioning or overflow."""
    tiles = tiles_of(factors._matrix, "the factors")
    sides = _right_hand_sides(b, factors.shape[0])
    dtype, output = np.result_type(tiles.dtype, sides.dtype), None
    if isinstance(sides, LocalTiles):
        output = await new_tiles(sides.grid.shape, dtype, sides.grid.block, sides.grid.name)
    elif not sides.size:
        return sides.astype(dtype)
    is_first = tiles.name not in _solved_before()
    flow = Substitution(tiles, factors._swaps, sides, output, probe=is_first)
    arguments = (tiles.name, sides.name if isinstance(sides, LocalTiles) else sides)
    parts = await flow.perform("lu_solve", arguments, flow.reports)
    if flow.probe:
        await _warn_if_singular(factors, parts.pop(0))
    if output:
        _warn_if_overflowed(dtype, is_finite=all(parts))
        return Matrix(output)
    x = np.concatenate(parts, axis=1)
    _warn_if_overflowed(dtype, is_finite=bool(np.isfinite(x).all()))
    return x[:, 0] if np.ndim(b) == 1 else x


async def _sweep(
    factors: Factors, b: Array, *, adjoint: bool = False, upper_only: bool = False
) -> Array:
    """Solve for an array that Phoenix computed itself, without checks or warnings.

    Every peer derived `b` from job-wide results, so it is left out of the call's digest.
    """
    tiles = tiles_of(factors._matrix)
    flow = Substitution(tiles, factors._swaps, b, adjoint=adjoint, upper_only=upper_only)
    parts = await flow.perform("lu_solve", (tiles.name, adjoint, upper_only), flow.reports)
    return np.concatenate(parts, axis=1)


async def _back_substitute(factors: Factors, rhs: Array) -> Array:
    """Finish a solve whose forward substitution was done during the factorisation.

    The last column of `rhs` is the probe for ill-conditioning, and is not returned.
    """
    x = await _sweep(factors, rhs, upper_only=True)
    await _warn_if_singular(factors, condition.norm(x[:, -1]))
    _warn_if_overflowed(x.dtype, is_finite=bool(np.isfinite(x[:, :-1]).all()))
    return x[:, :-1].copy()


def _warn(message: str) -> None:
    """Issue a LinAlgWarning that points at the program's own line, rather than at a library's."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LinAlgWarning, stacklevel=level)


def _warn_if_overflowed(dtype: np.dtype[Any], *, is_finite: bool) -> None:
    if not is_finite:
        message = f"The solution overflowed {dtype} and holds infs or NaNs: scale the system."
        _warn(message)


def _solved_before() -> set[str]:
    """The names of the factors that have been used for a solve, and so checked for conditioning.

    The first solve makes other job-wide calls than the rest. So these are kept where a peer gets
    them even if it jumps over that solve, in a `steps` loop.
    """
    return current("lu_solve").loops.notes


async def _warn_if_singular(factors: Factors, probed_norm: float) -> None:
    """Warn if the factored matrix is singular to working precision.

    Estimating the condition number takes several more solves. They are skipped if `probed_norm`,
    the norm of the probe's solution, shows that the matrix is far from singular.
    """
    solved_before = _solved_before()
    solved_before.intersection_update(store_names())
    solved_before.add(tiles_of(factors._matrix).name)
    eps = float(np.finfo(factors.dtype).eps)
    if factors._norm * probed_norm * eps < condition.PROBE_MARGIN:
        return

    async def solve_for(b: Array, adjoint: bool) -> Array:
        return await _sweep(factors, b, adjoint=adjoint)

    inverse_norm = await condition.inverse_norm(solve_for, factors.shape[0], factors.dtype)
    rcond = 1 / (factors._norm * inverse_norm)
    if not rcond >= eps:
        message = f"Ill-conditioned matrix (rcond={rcond:.6g}): result may not be accurate."
        _warn(message)


@overload
async def solve(a: Matrix, b: Matrix, overwrite_a: bool = False) -> Matrix: ...
@overload
async def solve(a: Matrix, b: ArrayLike, overwrite_a: bool = False) -> Array: ...
@stored_as("phoenix.linalg.solvers:solve")
@hooks.operation
async def solve(a: Matrix, b: Matrix | ArrayLike, overwrite_a: bool = False) -> Matrix | Array:
    """Solve `a @ x = b` by `lu_factor` and `lu_solve`, in the higher precision of `a` and `b`."""
    sides = _right_hand_sides(b, _square_tiles(a).grid.shape[0])
    dtype = np.result_type(a.dtype, np.finfo(sides.dtype).dtype)
    # A few right-hand sides, and the probe, fit in the spare columns of the factors. The
    # factorisation then does their forward substitution.
    rhs = None
    if (
        isinstance(sides, np.ndarray)
        and sides.shape[1] < SPARE_COLUMNS
        and np.can_cast(sides.dtype, dtype)
    ):
        rhs = np.column_stack([sides, condition.probe(a.shape[0])])
    factors, rhs = await _factor(a, dtype, overwrite_a and b is not a, rhs)
    try:
        if not rhs.size:
            return await _substitute(factors, b)
        x = await _back_substitute(factors, rhs)
        return x[:, 0] if np.ndim(b) == 1 else x
    finally:
        tiles_of(factors._matrix).drop()
