"""Chooses powers of two by which to scale the rows and columns of a badly scaled matrix.

One quick pass clears an ordinary matrix. Any other is scaled so that the sums of magnitudes in its
rows and columns are all near 1: on one side if that is enough, or else by Sinkhorn's iteration.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from phoenix._api.job_wide_calls import is_inherited_call
from phoenix.linalg._blas import Array
from phoenix.linalg._solvers.columns import indices, log2_of, magnitudes, strips
from phoenix.linalg._solvers.supertile_map import SupertileMap
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._tree_reduction import TreeReduction

# Rows, or columns, whose sizes differ by at most this many bits are left as they are.
_EVEN_BITS = 6
# The iteration ends when a round would change the rows' sizes, relative to each other, by less.
_SETTLED_BITS = 2
_ROUNDS = 6
# The quick pass looks at this many elements of each row and of each column.
_SAMPLES = 16
# BLAS may count elements in 32 bits.
_LONGEST_VECTOR = 1 << 30
# Weights may differ by this many bits, and sums be this small, before underflow could matter.
_WEIGHT_BITS, _SMALLEST_SUM = 500, 2.0**-900


class Scaling(NamedTuple):
    """How to scale a matrix: element (i, j) is to be multiplied by `2**(rows[i] + columns[j])`."""

    exponents: tuple[Array, Array] | None = None  # of the rows and the columns, if it needs any
    largest: float = -np.inf  # the base-2 logarithm of its largest element, before scaling


async def choose_scaling(tiles: LocalTiles, dtype: np.dtype[Any]) -> Scaling:
    """Decide how to scale a square matrix that is to be factored in `dtype`.

    A matrix that is not finite, or has a row or column of zeros, is left for the LU to refuse.
    """
    if is_inherited_call():  # the first release did not scale matrices
        return Scaling()
    flow = SupertileMap(tiles, lambda vp: _bounds(tiles, vp))
    bounds = log2_of(await flow.results("matrix_range", tiles.name))
    largest = float(bounds[:, 0].max())
    if not np.isfinite(largest):
        return Scaling()
    is_even = largest - bounds[:, 1:].min(0).max() <= _EVEN_BITS
    exponents = None if is_even else await _balance(tiles)
    if exponents is None and abs(largest) > np.finfo(dtype).maxexp // 2:
        zeros = np.zeros(tiles.grid.shape[0], np.intc)
        exponents = zeros - int(largest), zeros
    return Scaling(exponents, largest)


def _bounds(tiles: LocalTiles, vp: int) -> tuple[float, float, float]:
    """Return a supertile's largest magnitude, and its part in two lower bounds.

    Over all supertiles, the least of either bound is a magnitude that every row and every column
    reaches. The first comes from the diagonal, and suits sparse and kernel matrices. The second
    comes from the first few rows and columns, and suits dense ones.
    """
    grid, supertile = tiles.grid, tiles[vp]
    band, j = grid.supertiles[vp]
    parts = tiles.entries[vp].reshape(-1).view(supertile.real.dtype)
    find = blas.isamax if parts.dtype == np.float32 else blas.idamax
    pieces = (parts[at : at + _LONGEST_VECTOR] for at in range(0, len(parts), _LONGEST_VECTOR))
    largest = max(abs(piece[find(piece)]) for piece in pieces)
    on_diagonal = at_edges = np.inf
    if vp == grid.diagonal(j):
        on_diagonal = magnitudes(supertile[grid.above[band][j] :].diagonal()).min()
    if not j:
        at_edges = magnitudes(supertile[:, :_SAMPLES]).max(1).min()
    if band == grid.band_of[0]:
        at_edges = min(at_edges, magnitudes(supertile[:_SAMPLES]).max(0).min())
    return float(largest), float(on_diagonal), float(at_edges)


async def _balance(tiles: LocalTiles) -> tuple[Array, Array] | None:
    """Return exponents for the rows and the columns, or None if they are even enough already.

    Scaling only the rows, or only the columns, is tried first. Starting with the wrong side, as
    LAPACK's GEEQU may, would scale each row by its element in a huge column. That spoils the
    pivots, and in a sparse matrix later rounds are slow to undo it.
    """

    async def negated_sums(weights: Array, *, of_rows: bool) -> Array:
        def term(vp: int) -> Array:
            rows, columns = indices(tiles, vp)
            block, across = (tiles[vp].T, columns) if of_rows else (tiles[vp], rows)
            return _log_column_sums(block, weights[across])

        flow = TreeReduction(tiles.grid, int(of_rows), term, _log_add)
        return -await flow.total("matrix_sums", (tiles.name, of_rows))

    zeros = np.zeros(tiles.grid.shape[0])
    rows = await negated_sums(zeros, of_rows=True)
    if not np.isfinite(rows).all():
        return None
    columns = await negated_sums(rows, of_rows=False)
    if not np.isfinite(columns).all():
        return None
    if np.ptp(columns) <= _EVEN_BITS:
        return None if np.ptp(rows) <= _EVEN_BITS else _rounded(rows, zeros)
    columns_alone = await negated_sums(zeros, of_rows=False)
    rows_after = await negated_sums(columns_alone, of_rows=True)
    if np.ptp(rows_after) <= _EVEN_BITS:
        return _rounded(zeros, columns_alone)
    if np.ptp(rows_after) < np.ptp(columns):
        rows, columns = rows_after, await negated_sums(rows_after, of_rows=False)
    for _ in range(_ROUNDS):
        before, rows = rows, await negated_sums(columns, of_rows=True)
        if np.ptp(rows - before) < _SETTLED_BITS:
            break
        columns = await negated_sums(rows, of_rows=False)
    return _rounded(rows, columns)


def _rounded(rows: Array, columns: Array) -> tuple[Array, Array]:
    return np.rint(rows).astype(np.intc), np.rint(columns).astype(np.intc)


def _log_add(left: Array, right: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.logaddexp2(left, right))


def _log_column_sums(block: Array, weights: Array) -> Array:
    """`log2(2**weights @ abs(block))`, for weights and elements of any size."""
    heaviest, parts = weights.max(), []
    factors, is_narrow = np.exp2(weights - heaviest), np.ptp(weights) <= _WEIGHT_BITS
    with np.errstate(all="ignore"):
        for strip in strips(block):
            values = magnitudes(block[:, strip])
            sums = factors @ values
            logarithms = np.log2(sums) + heaviest
            is_safe = is_narrow & (sums >= _SMALLEST_SUM) & (sums < np.inf)
            if not is_safe.all() and (unsafe := ~is_safe & values.any(0)).any():
                terms = np.log2(values[:, unsafe], dtype=float) + weights[:, None]
                top = terms.max(0)
                logarithms[unsafe] = top + np.log2(np.exp2(terms - top).sum(0))
            parts.append(logarithms)
    return np.concatenate(parts)
