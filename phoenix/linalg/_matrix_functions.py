"""The public functions `eye`, `diagonal`, `sum` and `norm`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _layouts as layouts
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions import building, reductions
from phoenix.linalg._expressions.graph import Node
from phoenix.linalg._layouts import Layout
from phoenix.linalg._matrix import Expression, Operand, node_of


@stored_as("phoenix.linalg.expressions:eye")
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    block: int | None = None,
    layout: str | Layout = "auto",
) -> Expression:
    """An `N` x `M` expression with ones on diagonal `k`, and zeros elsewhere.

    It takes no memory as a part of an elementwise expression, and `await eye(n)` gives a Matrix.
    `block` and `layout` apply if it is not combined with a matrix that has its own.
    """
    shape = validation.checked_shape((N, N if M is None else M))
    dtype = validation.checked_dtype(dtype, np.dtype(float))
    if isinstance(layout, Layout):
        block, layout = layout.block if block is None else block, layout.name
    layouts.check_name(layout)
    placement = (None if block is None else validation.positive(block, "block"), layout)
    ones = building.identity(shape, validation.integer(k, "k"), dtype)
    return Expression(Node("placed", shape, dtype, (ones,), placement))


@stored_as("phoenix.linalg.expressions:diagonal")
@hooks.operation
async def diagonal(a: Operand, offset: int = 0) -> Array:
    """The elements `a[i, i + offset]`, as a NumPy vector on every peer."""
    return await reductions.diagonal_of(node_of(a, "a"), offset)


@stored_as("phoenix.linalg.expressions:sum")
@hooks.operation
async def sum(
    a: Operand, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False
) -> Any:
    """The sum of all elements as a NumPy scalar, or the sums along `axis` as an array.

    The order of the additions depends on the layout and the block, but not on the peers.
    """
    return await reductions.sum_of(node_of(a, "a"), axis, keepdims)


@stored_as("phoenix.linalg.expressions:norm")
@hooks.operation
async def norm(
    a: Operand,
    ord: float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    check_finite: bool = True,
) -> Any:
    """A matrix norm, or the vector norms along `axis`, as in `scipy.linalg.norm`.

    The matrix norms that need singular values (2, -2 and "nuc") raise NotImplementedError.
    """
    return await reductions.norm_of(node_of(a, "a"), ord, axis, keepdims, check_finite)
