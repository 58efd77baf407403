"""The structures that `assume_a` names, and the matrices that they stand for."""

from typing import Any

import numpy as np

from phoenix.linalg import _blas as blas
from phoenix.linalg import _condition as condition
from phoenix.linalg import _trust as trust
from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix, tiles_of
from phoenix.linalg._operands import as_matrix
from phoenix.linalg._solvers.columns import indices, map_blocks, release, strips
from phoenix.linalg._tree_reduction import TreeReduction
from phoenix.linalg._triangular_solve import Substitution, TriangleSweep

GENERAL, POSITIVE = "general", "positive definite"
LOWER, UPPER = "lower triangular", "upper triangular"
_SYMMETRIC, _HERMITIAN = "symmetric", "hermitian"
# How far from the diagonal the elements that are read may be.
_BANDWIDTHS = {"diagonal": 0, "tridiagonal": 1}
_NAMES = (GENERAL, POSITIVE, LOWER, UPPER, _SYMMETRIC, _HERMITIAN, *_BANDWIDTHS)
_ALIASES = {
    "gen": GENERAL,
    "banded": GENERAL,
    "pos": POSITIVE,
    "sym": _SYMMETRIC,
    "her": _HERMITIAN,
}


def named(assume_a: object) -> str:
    """Return the full name of a structure."""
    if assume_a is None:
        return GENERAL
    if isinstance(assume_a, str) and (name := _ALIASES.get(assume_a, assume_a)) in _NAMES:
        return name
    choices = ", ".join(map(repr, [*_NAMES, *_ALIASES]))
    raise ValueError(f"assume_a={assume_a!r:.60} is not a matrix structure; choose {choices}")


async def completed(a: Matrix, structure: str, *, lower: bool) -> Matrix:
    """Return a new matrix that has `structure`, made from the part of `a` that SciPy reads."""

    def banded(i: Array, j: Array, block: Array) -> Array:
        return np.where(np.abs(i[:, None] - j) <= _BANDWIDTHS[structure], block, 0)

    def mirrored(i: Array, j: Array, block: Array, mirror: Array) -> Array:
        if structure == _HERMITIAN:
            block, mirror = np.where(i[:, None] == j, block.real, block), mirror.conj()
        return np.where(_in_triangle(i, j, lower=lower), block, mirror)

    if structure in _BANDWIDTHS:
        return await as_matrix(await map_blocks(structure, banded, a.dtype, a), "a")
    transpose = await as_matrix(a.T, "a")
    try:
        assert transpose.layout == a.layout
        name = f"{structure} from {'lower' if lower else 'upper'}"
        return await as_matrix(await map_blocks(name, mirrored, a.dtype, a, transpose), "a")
    finally:
        release(transpose)


async def warn_if_triangle_is_singular(a: Matrix, dtype: np.dtype[Any], *, lower: bool) -> None:
    """Warn if a triangle of `a` is singular to the precision of `dtype`."""
    tiles, size = tiles_of(a), a.shape[0]

    def column_sums(vp: int) -> Array:
        (rows, columns), sums = indices(tiles, vp), []
        for strip in strips(tiles[vp]):
            is_read = _in_triangle(rows, columns[strip], lower=lower)
            sums.append(blas.column_sums(np.where(is_read, tiles[vp][:, strip], 0)))
        return np.concatenate(sums)

    async def solve_for(b: Array, adjoint: bool) -> Array:
        flow = Substitution(tiles, [], b, sweeps=[TriangleSweep(lower, adjoint=adjoint)])
        parts = await flow.perform("solve_triangular", (tiles.name, lower, adjoint), flow.reports)
        return np.concatenate(parts, axis=1)

    sums = await TreeReduction(tiles.grid, 0, column_sums).total("triangle_sums", (tiles.name,))
    probed = await solve_for(condition.probe(size).astype(dtype)[:, None], False)
    await trust.warn_if_singular(solve_for, size, dtype, float(sums.max()), condition.norm(probed))


def _in_triangle(rows: Array, columns: Array, *, lower: bool) -> Array:
    return rows[:, None] >= columns if lower else rows[:, None] <= columns
