"""Products of matrices, and HPL's residual."""

from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _blas as blas
from phoenix.linalg import _elements as elements
from phoenix.linalg._blas import Array
from phoenix.linalg._matrix import Matrix, new_tiles, tiles_of
from phoenix.linalg._summa import Summa
from phoenix.linalg._sums import BandSums

# Up to this many vectors are multiplied where the tiles of the matrix are, which then stay put.
_FEW_VECTORS = 16


@overload
async def matmul(a: Matrix, b: Matrix) -> Matrix: ...
@overload
async def matmul(a: Matrix, b: ArrayLike) -> Array: ...
@stored_as("phoenix.linalg.products:matmul")
@hooks.operation
async def matmul(a: Matrix, b: Matrix | ArrayLike) -> Matrix | Array:
    """`a @ b`: a Matrix with the layout and block of `a`, or an array if `b` is one."""
    tiles_of(a, "a")
    right = b if isinstance(b, Matrix) else elements.as_columns(b, "b")
    if a.shape[1] != right.shape[0]:
        raise ValueError(f"a has {a.shape[1]} columns, but b has {right.shape[0]} rows")
    if isinstance(right, Matrix):
        return await _times_matrix(a, right)
    product = await _times_array(a, right)
    return product[:, 0] if np.ndim(b) == 1 else product


async def _times_matrix(a: Matrix, b: Matrix) -> Matrix:
    tiles_of(b, "b")
    matching = b if b.block == a.block else await b.redistribute(block=a.block)
    try:
        shape, dtype = (a.shape[0], b.shape[1]), np.result_type(a.dtype, b.dtype)
        left, right = tiles_of(a), tiles_of(matching)
        c = await new_tiles(shape, dtype, a.block, a.layout.name)
        await Summa(left, right, c).perform("matmul", (left.name, right.name), len(c.grid.cells))
    finally:
        if matching is not b:
            tiles_of(matching).drop()
    return Matrix(c)


async def _times_array(a: Matrix, b: Array) -> Array:
    if b.shape[1] > _FEW_VECTORS:
        spread = await Matrix.from_numpy(b, block=a.block, layout=a.layout.name)
        product = await _times_matrix(a, spread)
        tiles_of(spread).drop()
        array = await product.to_numpy()
        tiles_of(product).drop()
        return array
    tiles, dtype = tiles_of(a), np.result_type(a.dtype, elements.working_dtype(b.dtype))

    def term(cell: Array, j: int) -> Array:
        product = np.zeros((len(cell), b.shape[1]), dtype, order="F")
        blas.add_product(product, cell, b[tiles.grid.span(j)], 1)
        return product

    return await BandSums(tiles, term).total("matmul", (tiles.name, b))


def _row_sums(cell: Array, j: int) -> Array:
    return blas.column_sums(cell.T)


@stored_as("phoenix.linalg.products:hpl_residual")
@hooks.operation
async def hpl_residual(a: Matrix, x: ArrayLike, b: ArrayLike) -> float:
    """`|Ax - b| / (eps (|A| |x| + |b|) n)` in the infinity norm. HPL passes a solve below 16.

    With several right-hand sides it is the worst. It is infinite if anything is not finite.
    """
    tiles = tiles_of(a, "a")
    solutions, sides = elements.as_columns(x, "x"), elements.as_columns(b, "b")
    if sides.shape != (a.shape[0], solutions.shape[1]):
        raise ValueError(f"b has shape {np.shape(b)}, which is not that of a @ x")
    product = await matmul(a, solutions)
    a_norm = (await BandSums(tiles, _row_sums).total("hpl_residual", (tiles.name,))).max()
    eps = float(np.finfo(product.dtype).eps) / 2
    with np.errstate(all="ignore"):
        error, x_norm, b_norm = (
            np.abs(part).max(0).astype(float) for part in (product - sides, solutions, sides)
        )
        scale = a_norm * x_norm + b_norm
        ratios = np.where(error == 0, 0, error / scale / (eps * a.shape[0]))
    is_finite = np.isfinite(ratios).all() and np.isfinite(scale).all()
    return float(ratios.max(initial=0)) if is_finite else np.inf
