"""The LU factors of a matrix: making them, substituting with them, and judging them.

If the matrix A was scaled, these are the factors of S = R A C, where R and C are diagonal.
Everything here works with S.
"""

from typing import Any

import numpy as np

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _trust as trust
from phoenix.linalg._blas import Array
from phoenix.linalg._lu import factorization_of
from phoenix.linalg._matrix import Matrix, invalidate, new_tiles, tiles_of
from phoenix.linalg._solvers.columns import Columns, indices, shifted, strips
from phoenix.linalg._triangular_solve import Substitution
from phoenix.linalg._wide_solve import WideSubstitution

# SciPy's values of `trans`: solve with the matrix, its transpose or its conjugate transpose.
PLAIN, TRANSPOSED, ADJOINT = range(3)

# The growth of a random matrix of order n is near sqrt(n). Beyond this multiple of that, a solution
# is refined if it can be. Beyond this multiple of n, an unrefined one may fail HPL's test.
_GROWTH_MARGIN = 16


@stored_as("phoenix.linalg.solvers:Factors")
class Factors:
    """The LU factors and row swaps of a matrix, as `lu_factor` returns them for `lu_solve`."""

    # Factors in a checkpoint may lack these.
    _growth = 0.0
    _exponents: tuple[Array, Array] | None = None  # the base-2 logarithms of R and C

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


async def factor(
    a: Matrix,
    dtype: np.dtype[Any],
    exponents: tuple[Array, Array] | None,
    *,
    overwrite: bool,
    rhs: Array | None = None,
) -> tuple[Factors, Array]:
    """Scale and factor `a` in `dtype`. Return the factors, and `rhs` after forward substitution."""
    source = target = tiles_of(a)
    rhs = np.empty((a.shape[0], 0)) if rhs is None else rhs
    if not overwrite or dtype != a.dtype:
        target = await new_tiles(a.shape, dtype, a.block, a.layout.name)
    if overwrite:
        invalidate(a, "overwritten by its LU factors")

    def fill(vp: int, supertile: Array) -> None:
        assert exponents is not None
        rows, columns = (each[at] for each, at in zip(exponents, indices(source, vp), strict=True))
        for strip in strips(supertile):
            shifts = (columns[strip, None] + rows).T
            supertile[:, strip] = shifted(source[vp][:, strip], shifts, dtype)

    flow = factorization_of(source, target, rhs, fill if exponents else None)
    try:
        outcome = await flow.factorize((source.name, str(dtype), bool(overwrite), rhs))
    except Exception:
        target.drop()
        raise
    finally:
        if overwrite and source is not target:
            source.drop()
    factors = Factors(Matrix(target), outcome.swaps, outcome.norm)
    factors._growth, factors._exponents = outcome.growth, exponents
    return factors, outcome.rhs


async def substitute(
    factors: Factors, b: Columns, trans: int, *, probe: bool = False
) -> tuple[Columns, bool, float]:
    """Solve for `b`. Return the solution, whether it is finite, and the norm of the probe's.

    That norm is infinite unless `probe` is set.
    """
    tiles, output = tiles_of(factors._matrix), None
    sides = tiles_of(b) if isinstance(b, Matrix) else b
    if isinstance(b, Matrix):
        dtype = np.result_type(tiles.dtype, b.dtype)
        output = await new_tiles(b.shape, dtype, b.block, b.layout.name)
    transposed, adjoint = trans == TRANSPOSED, trans == ADJOINT
    flow = WideSubstitution(
        tiles, factors._swaps, sides, output, adjoint=adjoint, transposed=transposed, probe=probe
    )
    arguments = (tiles.name, tiles_of(b).name if isinstance(b, Matrix) else b)
    # Checkpoints hold the digest of a plain solve's arguments, which did not include `trans`.
    parts = await flow.perform(
        "lu_solve", (*arguments, trans) if trans else arguments, flow.reports
    )
    probed_norm = parts.pop(0) if probe else np.inf
    if output:
        return Matrix(output), all(parts), probed_norm
    x = np.concatenate(parts, axis=1)
    return x, bool(np.isfinite(x).all()), probed_norm


async def sweep(
    factors: Factors, b: Array, adjoint: bool = False, *, upper_only: bool = False
) -> Array:
    """Solve for an array that may differ between peers in its last bits.

    Every peer derived `b` from job-wide results, so it is left out of the call's digest.
    """
    tiles = tiles_of(factors._matrix)
    flow = Substitution(tiles, factors._swaps, b, adjoint=adjoint, upper_only=upper_only)
    parts = await flow.perform("lu_solve", (tiles.name, adjoint, upper_only), flow.reports)
    return np.concatenate(parts, axis=1)


def needs_refinement(factors: Factors) -> bool:
    """Whether the factors have grown far more than those of a random matrix do."""
    return not factors._growth <= _GROWTH_MARGIN * np.sqrt(factors.shape[0])


def has_grown_too_much(factors: Factors) -> bool:
    """Whether the factors have grown so much that an unrefined result cannot be trusted."""
    return not factors._growth <= _GROWTH_MARGIN * factors.shape[0]


def warn_of_growth(factors: Factors, advice: str) -> None:
    trust.warn(
        f"The LU factors grew to {factors._growth:.3g} times the size of the matrix: result may "
        f"not be accurate. {advice}"
    )
