"""Builds the nodes of expressions, checking shapes, dtypes and indices by NumPy's rules."""

import operator
from typing import Any

import numpy as np

from phoenix.linalg import _validation as validation
from phoenix.linalg._expressions.graph import Function, Node, Window, constant


def from_values(values: Any) -> Node:
    """A node for a number or an array. The array is copied, since the program may change it."""
    if type(values) is bool:
        raise TypeError(
            f"{values} cannot be an operand of a matrix; if it is the result of `a == b` or "
            "`a != b`, which compare a Matrix by identity, write `np.equal(a, b)` or "
            "`np.not_equal(a, b)`, and otherwise convert it with int()"
        )
    if type(values) in (int, float, complex):
        return constant(values)  # NumPy lets a Python number take the precision of an array.
    array = validation.numbers(values, "an operand of a matrix")
    if array.ndim > 2:
        raise ValueError(f"a matrix cannot be combined with an array of shape {array.shape}")
    return constant(np.array(array, ndmin=2, order="F") if array.ndim else array[()])


def elementwise(function: Function, *operands: Node) -> Node:
    """Apply `function` to operands that are broadcast against each other."""
    try:
        rows, columns = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        shapes = " and ".join(str(operand.shape) for operand in operands)
        raise ValueError(
            f"operands could not be broadcast together with shapes {shapes}; a vector counts as a "
            "row, so write `vector[:, None]` for a column"
        ) from None
    _refuse_empty((rows, columns))
    # NumPy itself chooses the dtype, and refuses unsuitable ones, given operands with no elements.
    samples = [
        operand.detail if np.isscalar(operand.detail) else np.empty(0, operand.dtype)
        for operand in operands
    ]
    with np.errstate(all="ignore"):
        dtype = function(*samples).dtype
    if dtype.kind not in "biufc":
        raise TypeError(
            f"{function.name} gives values of dtype {dtype}, and a matrix holds numbers; use a "
            "ufunc that has loops for floating point"
        )
    return Node("apply", (rows, columns), dtype, operands, tuple(function))


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    return node if node.dtype == dtype else elementwise(Function("astype", dtype.str), node)


def identity(shape: tuple[int, int], offset: int, dtype: np.dtype[Any]) -> Node:
    """Ones on a diagonal. It compares row numbers with column numbers, so it stores no matrix."""
    offset = min(max(offset, -shape[0]), shape[1])
    rows = constant(np.arange(offset, offset + shape[0])[:, None])
    columns = constant(np.arange(shape[1])[None, :])
    return cast(elementwise(Function(np.equal), rows, columns), dtype)


def product(left: Node, right: Node) -> Node:
    check_inner_sizes(left.shape[1], right.shape[0])
    dtype = validation.working_dtype(np.result_type(left.dtype, right.dtype))
    operands = tuple(
        each if each.dtype.char in "fdFD" else cast(each, dtype) for each in (left, right)
    )
    node = Node("product", (left.shape[0], right.shape[1]), dtype, operands)
    if left.dtype == right.dtype == bool:  # NumPy's product of two masks is a mask
        return elementwise(Function(np.greater), node, constant(0))
    return node


def check_inner_sizes(columns: int, rows: int) -> None:
    if columns != rows:
        raise ValueError(f"in the product a @ b, a has {columns} columns, but b has {rows} rows")


def transpose(node: Node) -> Node:
    return _view(node, Window.whole(node.shape, transposed=True))


def _view(node: Node, window: Window) -> Node:
    return Node("view", window.shape, node.dtype, (node,), window.fields)


def indexed(node: Node, key: Any) -> tuple[Node, tuple[bool, ...]]:
    """Return the node for `node[key]`, and for each axis whether its index is an integer.

    Such an axis stays in the node, with length 1.
    """
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, part in enumerate(parts) if part is Ellipsis]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * (2 - len(parts) + len(dots))
    if len(parts) > 2:
        raise IndexError(f"a matrix has two dimensions, but {len(parts)} indices were given")
    window = Window(_chosen(parts[0], 0, node.shape[0]), _chosen(parts[1], 1, node.shape[1]))
    _refuse_empty(window.shape)
    return _view(node, window), tuple(not isinstance(part, slice) for part in parts)


def _chosen(index: Any, axis: int, size: int) -> range:
    """The positions along one axis that a slice or an integer picks."""
    if isinstance(index, slice):
        return range(size)[index]
    try:
        if isinstance(index, bool | np.bool_):
            raise TypeError
        position = operator.index(index)
    except TypeError:
        raise IndexError(
            f"a matrix takes only slices and integers as indices, not {type(index).__name__}; "
            "for a mask use `np.where(mask, a, 0)`, and for a list index `await a.to_numpy()`"
        ) from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")
    return range(position % size, position % size + 1)


def _refuse_empty(shape: tuple[int, int]) -> None:
    if 0 in shape:
        raise ValueError(
            f"the result would have shape {shape}, but a matrix needs at least one row and column"
        )
