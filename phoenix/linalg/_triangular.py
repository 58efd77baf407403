"""The public `solve_triangular`, and the steps that it shares with the Cholesky solves."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _trust as trust
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix, Operand, invalidate, new_tiles, tiles_of
from phoenix.linalg._operands import as_matrix, is_distributed
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._triangle_check import TriangleCheck
from phoenix.linalg._triangular_solve import TriangleSweep
from phoenix.linalg._wide_solve import WideSubstitution

_FORMS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}


def _drop_if_computed(value: Matrix | Array, argument: object) -> None:
    """Free `value` if it is a temporary, computed from the expression `argument`."""
    if isinstance(value, Matrix) and value is not argument:
        tiles_of(value).drop()


async def square_matrix(a: object, what: str) -> Matrix:
    matrix = await as_matrix(a, what)
    rows, columns = matrix.shape
    if rows != columns:
        _drop_if_computed(matrix, a)
        raise ValueError(f"the matrix must be square, but is {rows} x {columns}")
    return matrix


async def right_hand_sides(b: Any, size: int) -> Matrix | Array:
    """Check `b` against a system of `size` rows. Return it as a Matrix, or as a finite array."""
    sides: Matrix | Array
    if is_distributed(b):
        sides = await as_matrix(b, "b")
    else:
        sides = validation.as_columns(b, "b")
        sides = sides.astype(validation.working_dtype(sides.dtype), copy=False)
        if not np.isfinite(sides).all():
            raise ValueError("the right-hand side must not contain infs or NaNs")
        sides = sides[:, 0] if np.ndim(b) == 1 else sides
    if sides.shape[0] != size:
        _drop_if_computed(sides, b)
        raise ValueError(f"the matrix is {size} x {size}, but b has {sides.shape[0]} rows")
    return sides


async def substitute(
    name: str,
    tiles: LocalTiles,
    sweeps: Sequence[TriangleSweep],
    b: Matrix | Array,
    *,
    probe: bool = False,
    exponent: int = 0,
) -> tuple[Matrix | Array, float]:
    """Solve for what `right_hand_sides` returned, in a call named `name`, and warn of overflow.

    Return the solution, and the 1-norm of the probe's solution, which is 0 if none was solved for.
    """
    dtype, output = np.result_type(tiles.dtype, b.dtype), None
    sides: LocalTiles | Array
    if isinstance(b, Matrix):
        sides = tiles_of(b, "b")
        output = await new_tiles(b.shape, dtype, b.block, b.layout.name)
    elif b.size:
        sides = b.reshape(len(b), -1)
    else:
        return b.astype(dtype), 0.0
    flow = WideSubstitution(tiles, [], sides, output, sweeps=sweeps, probe=probe, exponent=exponent)
    forms = [(sweep.lower, sweep.unit, sweep.adjoint, sweep.transposed) for sweep in sweeps]
    arguments = (tiles.name, sides.name if isinstance(sides, LocalTiles) else sides, forms)
    parts = await flow.perform(name, arguments, flow.reports)
    probed_norm = parts.pop(0) if probe else 0.0
    if output:
        trust.warn_if_overflowed(dtype, is_finite=all(parts))
        return Matrix(output), probed_norm
    x = np.concatenate(parts, axis=1).reshape(b.shape)
    trust.warn_if_overflowed(dtype, is_finite=bool(np.isfinite(x).all()))
    return x, probed_norm


async def solve_with_triangle(
    name: str,
    a: object,
    what: str,
    b: object,
    sweeps: Sequence[TriangleSweep],
    *,
    overwrite_b: bool,
    check_finite: bool,
) -> Matrix | Array:
    """Check the program's `a` and `b`, and solve by `sweeps`, which all use the same triangle."""
    with ExitStack() as temporaries:
        matrix = await square_matrix(a, what)
        temporaries.callback(_drop_if_computed, matrix, a)
        sides = await right_hand_sides(b, matrix.shape[0])
        temporaries.callback(_drop_if_computed, sides, b)
        tiles, lower, unit = tiles_of(matrix), sweeps[0].lower, sweeps[0].unit
        check = TriangleCheck(tiles, what, lower=lower, check_finite=bool(check_finite), unit=unit)
        least, _, row = await check.diagonal_range()
        if not least:
            raise np.linalg.LinAlgError(f"singular matrix: resolution failed at diagonal {row}")
        x, _ = await substitute(name, tiles, sweeps, sides)
    if overwrite_b and isinstance(b, Matrix) and b is not a:
        invalidate(b, "overwritten by a solve").drop()
    return x


@overload
async def solve_triangular(  # type: ignore[overload-overlap]
    a: Operand,
    b: Operand,
    trans: int | str = ...,
    lower: bool = ...,
    unit_diagonal: bool = ...,
    overwrite_b: bool = ...,
    check_finite: bool = ...,
) -> Matrix: ...
@overload
async def solve_triangular(
    a: Operand,
    b: ArrayLike,
    trans: int | str = ...,
    lower: bool = ...,
    unit_diagonal: bool = ...,
    overwrite_b: bool = ...,
    check_finite: bool = ...,
) -> Array: ...
@stored_as("phoenix.linalg.triangular:solve_triangular")
@hooks.operation
async def solve_triangular(
    a: Operand,
    b: Operand | ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Matrix | Array:
    """Solve `a @ x = b`, reading only one triangle of `a`. `x` is of the same kind as `b`.

    `trans` 1 or "T" solves with the transpose of `a`, and 2 or "C" with its conjugate transpose.
    With `unit_diagonal`, the diagonal is taken to hold ones. Otherwise a zero there raises
    `numpy.linalg.LinAlgError`. Warns with `scipy.linalg.LinAlgWarning` if `x` overflows.
    """
    if not isinstance(trans, int | np.integer | str) or trans not in _FORMS:
        raise ValueError(f"trans must be 0 or 'N', 1 or 'T', or 2 or 'C', not {trans!r:.60}")
    sweep = TriangleSweep(
        bool(lower), bool(unit_diagonal), _FORMS[trans] == "C", _FORMS[trans] == "T"
    )
    return await solve_with_triangle(
        "solve_triangular", a, "a", b, [sweep], overwrite_b=overwrite_b, check_finite=check_finite
    )
