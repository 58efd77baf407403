"""Elementwise work on right-hand sides and solutions, which may be arrays or matrices.

Peers branch on what these functions return. For an array each peer computes that itself, so only
operations that round alike on every processor are used.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix, new_tiles, tiles_of
from phoenix.linalg._solvers.supertile_map import SupertileMap
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._tree_reduction import TreeReduction

Columns: TypeAlias = Array | Matrix

NOT_FINITE = "the right-hand side must not contain infs or NaNs"
# Temporaries of about this many elements stay in cache.
_ELEMENTS = 1 << 16


def release(*values: Columns | None) -> None:
    """Free those of `values` that are matrices. All peers must do so between the same two calls."""
    for value in values:
        if isinstance(value, Matrix):
            tiles_of(value).drop()


def indices(tiles: LocalTiles, vp: int) -> tuple[Array, Array]:
    """The numbers, in the whole matrix, of the rows and of the columns of a supertile."""
    band, j = tiles.grid.supertiles[vp]
    return tiles.grid.rows[band], j * tiles.grid.block + np.arange(tiles.grid.width(j))


def strips(block: Array) -> list[slice]:
    """Cut the columns of `block` into ranges that fit in cache."""
    rows, columns = block.shape
    step = max(1, _ELEMENTS // rows)
    return [slice(at, min(at + step, columns)) for at in range(0, columns, step)]


def magnitudes(values: Array) -> Array:
    """Absolute values. For a complex number, that of its larger part, which cannot overflow."""
    if values.dtype.kind == "c":
        return np.asarray(np.maximum(np.abs(values.real), np.abs(values.imag)))
    return np.asarray(np.abs(values))


def log2_of(values: Any) -> Array:
    """The base-2 logarithms of magnitudes, less by at most 0.09. A NaN counts as infinite.

    Interpolating between powers of two is exact, whereas `np.log2` differs between processors.
    """
    fractions, exponents = np.frexp(np.asarray(values, float))
    logarithms = np.where(fractions == 0, -np.inf, exponents + 2 * fractions - 2)
    return np.where(np.isnan(fractions), np.inf, logarithms)


def shifted(values: Array, exponents: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values * 2**exponents` in `dtype`. Only the result can overflow or underflow."""
    values = values.astype(np.result_type(values, dtype), copy=False)
    result, exponents = np.empty_like(values, dtype), exponents.astype(np.intc)
    with np.errstate(all="ignore"):
        result.real = np.ldexp(values.real, exponents)
        if dtype.kind == "c":
            result.imag = np.ldexp(values.imag, exponents)
    return result


async def log2_maxima(values: Columns, row_exponents: Array | None = None) -> Array:
    """The base-2 logarithm of each column's largest element, as if the rows had been scaled."""

    def of_block(block: Array, rows: Array | slice) -> Array:
        if row_exponents is None:
            return log2_of(magnitudes(block).max(0))
        shifts = row_exponents[rows, None]
        parts = [(log2_of(magnitudes(block[:, each])) + shifts).max(0) for each in strips(block)]
        return np.concatenate(parts)

    if not isinstance(values, Matrix):
        return of_block(values, slice(None))
    tiles = tiles_of(values)
    flow = TreeReduction(
        tiles.grid, 0, lambda vp: of_block(tiles[vp], indices(tiles, vp)[0]), np.maximum
    )
    return await flow.total("column_sizes", (tiles.name,))


async def map_blocks(
    name: str, formula: Callable[..., Array], dtype: np.dtype[Any], *operands: Columns
) -> Columns:
    """Return `formula(rows, columns, *blocks)`, for corresponding blocks of `operands`.

    `rows` and `columns` are the blocks' indices in the whole. The operands are all arrays, or all
    matrices of one layout. `name` is that of the job-wide call.
    """
    first = operands[0]
    if not isinstance(first, Matrix):
        with np.errstate(all="ignore"):
            return formula(*map(np.arange, first.shape), *operands).astype(dtype, copy=False)
    sources = [tiles_of(each) for each in operands if isinstance(each, Matrix)]
    target = await new_tiles(first.shape, dtype, first.block, first.layout.name)

    def write(vp: int) -> None:
        (rows, columns), supertile = indices(target, vp), target[vp]
        with np.errstate(all="ignore"):
            for strip in strips(supertile):
                blocks = (source[vp][:, strip] for source in sources)
                supertile[:, strip] = formula(rows, columns[strip], *blocks)

    await SupertileMap(target, write, target).results(name, *(each.name for each in sources))
    return Matrix(target)


async def scaled(
    values: Columns, rows: Array | None, columns: Array, dtype: np.dtype[Any]
) -> Columns:
    """Return a copy in `dtype`, with element (i, j) multiplied by `2**(rows[i] + columns[j])`."""

    def formula(i: Array, j: Array, block: Array) -> Array:
        return shifted(block, columns[j] if rows is None else rows[i, None] + columns[j], dtype)

    return await map_blocks("scale", formula, dtype, values)


def exponents_of(column_sizes: Array) -> Array:
    """Round finite `log2_maxima` down to integers. A column of zeros gets 0."""
    return np.floor(np.where(np.isfinite(column_sizes), column_sizes, 0)).astype(np.intc)
