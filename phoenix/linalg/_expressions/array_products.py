"""Multiplies a matrix or an expression by an array that every peer has, from either side."""

from typing import Any

import numpy as np

from phoenix.linalg import _blas as blas
from phoenix.linalg import _storage as storage
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions import building
from phoenix.linalg._expressions.evaluation import Evaluation
from phoenix.linalg._expressions.graph import Node
from phoenix.linalg._expressions.kernel import Kernel
from phoenix.linalg._tree_reduction import TreeReduction

# A product with up to this many vectors is computed where the matrix's tiles are, without moving
# them.
_FEW_VECTORS = 16


def checked_factor(node: Node, values: Any, *, on_left: bool) -> Array:
    """Return `values` as an array, after checking that it can multiply `node` from that side."""
    what = "a" if on_left else "b"
    array = validation.numbers(values, what)
    if not array.ndim:
        raise ValueError(f"{what} must have one or two dimensions; to scale a matrix, use `*`")
    validation.as_columns(array, what)
    if on_left:
        building.check_inner_sizes(array.shape[-1], node.shape[0])
    else:
        building.check_inner_sizes(node.shape[1], len(array))
    return array


async def times_array(node: Node, array: Array, *, on_left: bool) -> Array:
    """Compute `node @ array`, or with `on_left` `array @ node`. No transpose is ever stored."""
    if on_left:
        return (await times_array(building.transpose(node), array.T, on_left=False)).T
    with Evaluation() as evaluation:
        kernel, transposed = await evaluation.kernel_of(node)
        vectors = validation.as_columns(array, "b")
        product = await kernel_times(evaluation, kernel, vectors, transposed)
    return product[:, 0] if array.ndim == 1 else product


async def kernel_times(
    evaluation: Evaluation, kernel: Kernel, vectors: Array, transposed: bool
) -> Array:
    """Multiply `kernel`, or its transpose, by the columns of `vectors`."""
    if vectors.shape[1] <= _FEW_VECTORS:
        return await _times_few(kernel, vectors, transposed)
    tiles, dtype = await evaluation.stored(kernel), validation.working_dtype(vectors.dtype)
    values = vectors.T if transposed else vectors
    spread = await storage.from_array(values, dtype, tiles.grid.block, tiles.grid.name)
    evaluation.adopt(spread)
    product = await evaluation.multiply(*((spread, tiles) if transposed else (tiles, spread)))
    spread.drop()
    array = await storage.to_array(product, transposed=transposed)
    product.drop()
    return array


async def _times_few(kernel: Kernel, vectors: Array, transposed: bool) -> Array:
    """Let each supertile multiply its part of the vectors, and add up the terms."""
    grid, count = kernel.grid, vectors.shape[1]
    dtype = np.result_type(kernel.dtype, validation.working_dtype(vectors.dtype))

    def term(vp: int) -> Array:
        supertile, (band, j) = kernel.block(vp), grid.supertiles[vp]
        product = np.zeros((supertile.shape[transposed], count), dtype, order="F")
        part = vectors[grid.rows[band] if transposed else grid.span(j)]
        blas.add_product(product, supertile, part, 1, transposed=transposed)
        return product

    flow = TreeReduction(grid, 0 if transposed else 1, term)
    name = "transposed matmul" if transposed else "matmul"
    return await flow.total(name, (kernel.signature, vectors))
