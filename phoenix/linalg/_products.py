"""The public functions `matmul` and `hpl_residual`."""

from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _blas as blas
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions import building
from phoenix.linalg._expressions.array_products import checked_factor, kernel_times, times_array
from phoenix.linalg._expressions.evaluation import Evaluation
from phoenix.linalg._matrix import Matrix, Operand, computed, node_of
from phoenix.linalg._operands import is_distributed
from phoenix.linalg._tree_reduction import TreeReduction


@overload
async def matmul(a: Operand, b: Operand) -> Matrix: ...  # type: ignore[overload-overlap]
@overload
async def matmul(a: Operand, b: ArrayLike) -> Array: ...
@overload
async def matmul(a: ArrayLike, b: Operand) -> Array: ...
@stored_as("phoenix.linalg.products:matmul")
@hooks.operation
async def matmul(a: Any, b: Any) -> Matrix | Array:
    """Compute `a @ b`.

    If both are matrices or expressions, the result is a Matrix with the layout and block of `a`.
    If one of them is an array, so is the result.
    """
    is_left_spread, is_right_spread = is_distributed(a), is_distributed(b)
    if is_left_spread and is_right_spread:
        return await computed(building.product(node_of(a, "a"), node_of(b, "b")))
    node, values = (node_of(b, "b"), a) if is_right_spread else (node_of(a, "a"), b)
    array = checked_factor(node, values, on_left=is_right_spread)
    return await times_array(node, array, on_left=is_right_spread)


@stored_as("phoenix.linalg.products:hpl_residual")
@hooks.operation
async def hpl_residual(a: Operand, x: ArrayLike, b: ArrayLike) -> float:
    """Compute HPL's scaled residual, `|Ax - b| / (eps (|A| |x| + |b|) n)` in the infinity norm.

    HPL accepts a solve whose residual is below 16. With several right-hand sides the largest
    residual is returned. The result is infinite if any value is not finite.
    """
    node = node_of(a, "a")
    solutions, sides = validation.as_columns(x, "x"), validation.as_columns(b, "b")
    if sides.shape != (a.shape[0], solutions.shape[1]):
        raise ValueError(f"b has shape {np.shape(b)}, which is not that of a @ x")
    if len(solutions) != a.shape[1]:
        raise ValueError(f"a has {a.shape[1]} columns, but x has {len(solutions)} rows")
    with Evaluation() as evaluation:
        kernel, transposed = await evaluation.kernel_of(node)
        product = await kernel_times(evaluation, kernel, solutions, transposed)

        def row_sums(vp: int) -> Array:
            supertile = kernel.block(vp)
            return blas.column_sums(supertile if transposed else supertile.T)

        flow = TreeReduction(kernel.grid, 0 if transposed else 1, row_sums)
        a_norm = (await flow.total("hpl_residual", (kernel.signature,))).max()
    eps = float(np.finfo(product.dtype).eps) / 2
    with np.errstate(all="ignore"):
        error, x_norm, b_norm = (
            np.abs(part).max(0).astype(float) for part in (product - sides, solutions, sides)
        )
        scale = a_norm * x_norm + b_norm
        ratios = np.where(error == 0, 0, error / scale / (eps * a.shape[0]))
    is_finite = np.isfinite(ratios).all() and np.isfinite(scale).all()
    return float(ratios.max(initial=0)) if is_finite else np.inf
