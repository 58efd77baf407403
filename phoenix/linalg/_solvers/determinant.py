"""The public `slogdet`, which reads a determinant off the diagonal of triangular factors."""

import math
from typing import Any, NamedTuple

import numpy as np

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg._matrix import Matrix, Operand, tiles_of
from phoenix.linalg._solvers import factors as lu
from phoenix.linalg._solvers.columns import exponents_of, log2_of, magnitudes, release, shifted
from phoenix.linalg._solvers.factors import Factors
from phoenix.linalg._solvers.functions import lu_factor
from phoenix.linalg._solvers.supertile_map import SupertileMap
from phoenix.linalg._triangular import square_matrix

_LOG_2 = 0.6931471805599453


@stored_as("phoenix.linalg.solvers:SlogdetResult")
class SlogdetResult(NamedTuple):
    """A determinant, which is `sign * exp(logabsdet)`."""

    sign: Any
    logabsdet: Any


@stored_as("phoenix.linalg.solvers:slogdet")
@hooks.operation
async def slogdet(
    a: Operand | Factors | tuple[Matrix, bool], *, overwrite_a: bool = False
) -> SlogdetResult:
    """Return the sign of a determinant and the natural logarithm of its magnitude, as NumPy does.

    `a` is a matrix, or what `lu_factor` or `cho_factor` gave for one. A singular matrix gives
    `(0, -inf)`. With `overwrite_a`, a Matrix is factored in place and cannot be used afterwards.
    """
    if isinstance(a, Factors):
        return await _of_lu(a)
    if isinstance(a, tuple | list) and len(a) == 2 and isinstance(a[0], Operand):
        triangle = await square_matrix(a[0], "the factor")
        phase, logarithm = await _diagonal_product(triangle, "the factor")
        return _result(1 if phase else 0, 2 * logarithm, triangle.dtype)
    matrix = await square_matrix(a, "a")
    try:
        factors = await lu_factor(matrix, overwrite_a or matrix is not a)
    except np.linalg.LinAlgError as error:
        if "singular" not in str(error):
            raise
        return _result(0, -np.inf, matrix.dtype)
    try:
        return await _of_lu(factors)
    finally:
        release(factors._matrix)


async def _of_lu(factors: Factors) -> SlogdetResult:
    phase, logarithm = await _diagonal_product(factors._matrix, "the factors")
    swaps = sum(np.count_nonzero(step != np.arange(len(step))) for step in factors._swaps)
    scaling = sum(int(exponents.sum()) for exponents in factors._exponents or ())
    if lu.has_grown_too_much(factors):
        lu.warn_of_growth(factors, "The R of qr(a) has the same determinant, up to its sign.")
    return _result(-phase if swaps % 2 else phase, logarithm - scaling * _LOG_2, factors.dtype)


def _result(sign: complex, logarithm: float, dtype: np.dtype[Any]) -> SlogdetResult:
    sign = sign if dtype.kind == "c" else sign.real
    return SlogdetResult(dtype.type(sign), np.finfo(dtype).dtype.type(logarithm))


async def _diagonal_product(a: Matrix, what: str) -> tuple[complex, float]:
    """The product of the diagonal, as its phase and the logarithm of its magnitude.

    The tasks take the logarithms, so that peers on different processors get the same result.
    """
    tiles = tiles_of(a, what)

    def of_tile(vp: int) -> tuple[complex, float] | None:
        band, j = tiles.grid.supertiles[vp]
        if vp != tiles.grid.diagonal(j):
            return None
        diagonal = tiles[vp][tiles.grid.above[band][j] :].diagonal()
        if not np.isfinite(diagonal).all():
            raise ValueError(f"{what} must not contain infs or NaNs")
        if not diagonal.all():
            return 0j, -np.inf
        exponents = exponents_of(log2_of(magnitudes(diagonal)))
        fractions = shifted(diagonal, -exponents, np.dtype(complex))
        logarithm = np.log(np.abs(fractions)).sum() + exponents.sum() * _LOG_2
        return complex((fractions / np.abs(fractions)).prod()), float(logarithm)

    parts = list(filter(None, await SupertileMap(tiles, of_tile).results("slogdet", tiles.name)))
    phase = math.prod((phase for phase, _ in parts), start=1 + 0j)
    # Rounding has moved the product off the unit circle.
    length = math.sqrt(phase.real * phase.real + phase.imag * phase.imag) or 1
    return phase / length, math.fsum(logarithm for _, logarithm in parts)
