"""The graph of an expression: its immutable nodes, and walks over them that do not recurse."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from phoenix.linalg._blas import Array

Shape: TypeAlias = tuple[int, int]

# Each kind of node keeps something else in `Node.detail`:
#   matrix    the program's Matrix, which may yet be freed or overwritten
#   tiles     a LocalTiles, which takes the place of a matrix while an expression is computed
#   constant  a number, or a read-only array with two dimensions
#   apply     the arguments of `Function`, to apply to the operands element by element
#   view      the fields of a `Window` on the operand
#   product   nothing
#   placed    the block and the layout that the program chose for the operand
Kind: TypeAlias = Literal["matrix", "tiles", "constant", "apply", "view", "product", "placed"]


class Node:
    """One step of an expression. `dtype` is NumPy's, so it may be one that no Matrix can hold."""

    __slots__ = ("depth", "detail", "dtype", "kind", "operands", "shape")

    def __init__(
        self,
        kind: Kind,
        shape: Shape,
        dtype: np.dtype[Any],
        operands: tuple[Node, ...] = (),
        detail: Any = None,
    ) -> None:
        self.kind, self.shape, self.dtype = kind, shape, dtype
        self.operands, self.detail = operands, detail
        self.depth: int = 1 + max((operand.depth for operand in operands), default=0)


def constant(value: Any) -> Node:
    """A node for a number or a two-dimensional array, which nothing else may change."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
        return Node("constant", (value.shape[0], value.shape[1]), value.dtype, (), value)
    return Node("constant", (1, 1), np.result_type(type(value)), (), value)


# The elementwise functions that are not ufuncs. Checkpoints store their names.
_NAMED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "astype": np.asarray,
    "imag": np.imag,
    "pow": operator.pow,  # Unlike np.power, this squares and takes square roots directly.
    "real": np.real,
    "where": np.where,
}


class Function(NamedTuple):
    """An elementwise function: a ufunc, or the name of another function."""

    callee: np.ufunc | str
    dtype: str | None = None  # passed on as a keyword
    output: int | None = None  # which result to take, if a ufunc has several

    @property
    def name(self) -> str:
        return self.callee if isinstance(self.callee, str) else self.callee.__name__

    def __call__(self, *values: Any) -> Array:
        callee = _NAMED_FUNCTIONS[self.callee] if isinstance(self.callee, str) else self.callee
        results = callee(*values) if self.dtype is None else callee(*values, dtype=self.dtype)
        result: Array = results if self.output is None else results[self.output]
        return result


def as_slice(indices: range) -> slice:
    """The slice that picks `indices`. A range that falls to 0 may have a negative stop."""
    return slice(indices.start, None if indices.stop < 0 else indices.stop, indices.step)


@dataclass(frozen=True)
class Window:
    """Chooses `rows` and `columns` of a matrix, and then transposes them if `transposed`."""

    rows: range
    columns: range
    transposed: bool = False

    @classmethod
    def whole(cls, shape: Shape, transposed: bool = False) -> Window:
        return cls(range(shape[0]), range(shape[1]), transposed)

    @classmethod
    def from_fields(cls, fields: tuple[Any, ...]) -> Window:
        return cls(range(*fields[0]), range(*fields[1]), fields[2])

    @property
    def fields(self) -> tuple[Any, ...]:
        """The window as plain values, for a digest or a checkpoint."""
        bounds = [(each.start, each.stop, each.step) for each in (self.rows, self.columns)]
        return *bounds, self.transposed

    @property
    def shape(self) -> Shape:
        rows, columns = len(self.rows), len(self.columns)
        return (columns, rows) if self.transposed else (rows, columns)

    def covers(self, shape: Shape) -> bool:
        """Whether the window has all the rows and columns of `shape`, in their order."""
        return self == Window.whole(shape, self.transposed)

    def then(self, outer: Window) -> Window:
        """The single window that shows what `outer` shows of this one."""
        down, across = as_slice(outer.rows), as_slice(outer.columns)
        if self.transposed:
            down, across = across, down
        return Window(self.rows[down], self.columns[across], self.transposed != outer.transposed)


def in_order(root: Node) -> list[Node]:
    """List each node once, after its operands.

    The deepest operand comes first, so that few results wait for their use at any time.
    """
    ordered, seen, stack = [], set(), [(root, False)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            deepest_first = sorted(node.operands, key=lambda operand: -operand.depth)
            stack.extend((operand, False) for operand in reversed(deepest_first))
    return ordered


def with_last_uses(ordered: list[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield each node together with those of its operands that no later node needs."""
    last_user = {operand: node for node in ordered for operand in node.operands}
    for node in ordered:
        yield node, [each for each in dict.fromkeys(node.operands) if last_user[each] is node]


def flattened(root: Node) -> tuple[tuple[Any, ...], ...]:
    """The graph as a flat table, which can be pickled however deep the graph is."""
    numbers = {node: number for number, node in enumerate(in_order(root))}
    return tuple(
        (node.kind, node.shape, node.dtype.str, tuple(map(numbers.get, node.operands)), node.detail)
        for node in numbers
    )


def unflattened(table: tuple[tuple[Any, ...], ...]) -> Node:
    nodes: list[Node] = []
    for kind, shape, dtype, operands, detail in table:
        nodes.append(Node(kind, shape, np.dtype(dtype), tuple(nodes[i] for i in operands), detail))
    return nodes[-1]
