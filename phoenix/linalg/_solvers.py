"""Solving dense linear systems."""

import sys
import warnings
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import LinAlgWarning

from phoenix._api import hooks
from phoenix._runtime.failure import LIBRARIES
from phoenix._tags import stored_as
from phoenix.linalg import _condition as condition
from phoenix.linalg import _elements as elements
from phoenix.linalg._blas import Array
from phoenix.linalg._lu import Factorization
from phoenix.linalg._matrix import Matrix, give_up, new_tiles, tiles_of
from phoenix.linalg._substitution import Substitution
from phoenix.linalg._tiles import SPARE_COLUMNS, Tiles


@stored_as("phoenix.linalg.solvers:Factors")
class Factors:
    """What `lu_factor` gives, for `lu_solve`."""

    def __init__(self, matrix: Matrix, swaps: list[Array], norm: float) -> None:
        self._matrix, self._swaps, self._norm = matrix, swaps, norm
        self._is_judged = False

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
        """Give the memory back now."""
        await self._matrix.free()


def _square_tiles(a: Matrix) -> Tiles:
    if isinstance(a, Factors):
        raise TypeError("a is already factored; solve with `await lu_solve(factors, b)`")
    tiles = tiles_of(a, "a")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"the matrix must be square, but is {a.shape[0]} x {a.shape[1]}")
    return tiles


def _right_hand_sides(b: Matrix | ArrayLike, size: int) -> Tiles | Array:
    sides: Tiles | Array
    if isinstance(b, Matrix):
        sides, rows = tiles_of(b, "b"), b.shape[0]
    else:
        sides = elements.as_columns(b, "b")
        sides, rows = sides.astype(elements.working_dtype(sides.dtype), copy=False), len(sides)
        if not np.isfinite(sides).all():
            raise ValueError("the right-hand side must not contain infs or NaNs")
    if rows != size:
        raise ValueError(f"the matrix is {size} x {size}, but b has {rows} rows")
    return sides


@stored_as("phoenix.linalg.solvers:lu_factor")
@hooks.operation
async def lu_factor(a: Matrix, overwrite_a: bool = False) -> Factors:
    """Factor a square matrix, with row pivoting. `overwrite_a` saves a copy, and uses `a` up.

    Raises `numpy.linalg.LinAlgError` if it is exactly singular.
    """
    factors, _ = await _factor(a, _square_tiles(a).dtype, overwrite_a)
    return factors


async def _factor(
    a: Matrix, dtype: np.dtype[Any], overwrite: bool, riders: Array | None = None
) -> tuple[Factors, Array]:
    source = target = tiles_of(a)
    riders = np.empty((a.shape[0], 0)) if riders is None else riders
    if not overwrite or dtype != a.dtype:
        target = await new_tiles(a.shape, dtype, a.block, a.layout.name)
    if overwrite:
        give_up(a, "overwritten by its LU factors")
    arguments = (source.name, str(dtype), bool(overwrite), riders)
    try:
        swaps, norm, riders = await Factorization(source, target, riders).outcome(arguments)
    except Exception:
        target.drop()
        raise
    finally:
        if overwrite and source is not target:
            source.drop()
    return Factors(Matrix(target), swaps, norm), riders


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
        elements.refuse_unawaited(factors, "factors")
        advice = "; for a matrix, use `await solve(a, b)`" if isinstance(factors, Matrix) else ""
        raise TypeError(f"lu_solve takes what lu_factor gave, not {type(factors).__name__}{advice}")
    return await _substitute(factors, b)


async def _substitute(factors: Factors, b: Matrix | ArrayLike) -> Matrix | Array:
    tiles = tiles_of(factors._matrix, "the factors")
    sides = _right_hand_sides(b, factors.shape[0])
    dtype, output = np.result_type(tiles.dtype, sides.dtype), None
    if isinstance(sides, Tiles):
        output = await new_tiles(sides.grid.shape, dtype, sides.grid.block, sides.grid.name)
    elif not sides.size:
        return sides.astype(dtype)
    flow = Substitution(tiles, factors._swaps, sides, output, probe=not factors._is_judged)
    arguments = (tiles.name, sides.name if isinstance(sides, Tiles) else sides)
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
    """For a `b` that all peers worked out from job-wide results, and so need not compare."""
    tiles = tiles_of(factors._matrix)
    flow = Substitution(tiles, factors._swaps, b, adjoint=adjoint, upper_only=upper_only)
    parts = await flow.perform("lu_solve", (tiles.name, adjoint, upper_only), flow.reports)
    return np.concatenate(parts, axis=1)


async def _finish_riders(factors: Factors, riders: Array) -> Array:
    x = await _sweep(factors, riders, upper_only=True)
    await _warn_if_singular(factors, condition.norm(x[:, -1]))
    _warn_if_overflowed(x.dtype, is_finite=bool(np.isfinite(x[:, :-1]).all()))
    return x[:, :-1].copy()


def _warn(message: str) -> None:
    """At the program's own line."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LinAlgWarning, stacklevel=level)


def _warn_if_overflowed(dtype: np.dtype[Any], *, is_finite: bool) -> None:
    if not is_finite:
        message = f"The solution overflowed {dtype} and holds infs or NaNs: scale the system."
        _warn(message)


async def _warn_if_singular(factors: Factors, probed_norm: float) -> None:
    """Estimating the condition takes several more solves, which the probe mostly spares."""
    factors._is_judged = True
    eps = float(np.finfo(factors.dtype).eps)
    if factors._norm * probed_norm * eps < condition.PROBE_DOUBT:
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
    """`lu_factor`, then `lu_solve`, in the higher precision of `a` and `b`."""
    sides = _right_hand_sides(b, _square_tiles(a).grid.shape[0])
    dtype = np.result_type(a.dtype, np.finfo(sides.dtype).dtype)
    riders = None
    if (
        isinstance(sides, np.ndarray)
        and sides.shape[1] < SPARE_COLUMNS
        and np.can_cast(sides.dtype, dtype)
    ):
        riders = np.column_stack([sides, condition.probe(a.shape[0])])
    factors, riders = await _factor(a, dtype, overwrite_a and b is not a, riders)
    try:
        if not riders.size:
            return await _substitute(factors, b)
        x = await _finish_riders(factors, riders)
        return x[:, 0] if np.ndim(b) == 1 else x
    finally:
        tiles_of(factors._matrix).drop()
