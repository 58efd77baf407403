"""Computes a whole elementwise formula on small pieces of a supertile, which is *loop fusion*."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from phoenix._codec.fingerprint import fingerprint
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions.graph import Function, Node, in_order, with_last_uses
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._validation import converted

Index: TypeAlias = Array | slice

# A piece has about this many elements, so that the intermediate results stay in cache.
_PIECE_ELEMENTS = 1 << 15
_PIECE_ROWS = 1 << 12
_SHOWN_FUNCTIONS = 6
_ALL = slice(None)


class Kernel:
    """A formula of constants, elementwise functions, and tiles that all lie on `grid`.

    Each supertile of the result depends only on the supertiles at the same vp. So an operation can
    read a kernel wherever it would read a matrix, and the result need never be stored.
    """

    def __init__(self, root: Node, grid: TileGrid) -> None:
        self.root, self.grid, self.dtype = root, grid, root.dtype
        self._nodes = in_order(root)
        self._leaves = [node for node in self._nodes if not node.operands]
        self._steps = [
            (node, Function(*node.detail), spent)
            for node, spent in with_last_uses(self._nodes)
            if node.operands
        ]

    @property
    def tiles(self) -> LocalTiles | None:
        """The matrix that the formula consists of, if it does nothing but read one."""
        return self.root.detail if self.root.kind == "tiles" else None

    @property
    def signature(self) -> str:
        """What peers must agree on: a digest of the formula, after some words for an error."""
        if self.tiles:
            return self.tiles.name
        numbers = {node: number for number, node in enumerate(self._nodes)}
        leaves = [
            leaf.detail.name if leaf.kind == "tiles" else leaf.detail for leaf in self._leaves
        ]
        steps = [
            (function.name, node.dtype.str, function.output, *map(numbers.get, node.operands))
            for node, function, _ in self._steps
        ]
        names = " ".join(function.name for _, function, _ in self._steps[-_SHOWN_FUNCTIONS:])
        return f"{names} #{fingerprint((self.grid.shape, leaves, steps)).hex()}"

    def pieces(
        self, vp: int, rows: Index = _ALL, columns: slice = _ALL
    ) -> Iterator[tuple[slice, slice, Array]]:
        """Compute some rows and columns of the supertile at `vp`, a piece at a time.

        Each piece is yielded after its place among those rows and columns. It may be a view of an
        operand, and must not be changed.
        """
        matrix_rows, matrix_columns = self._positions(vp, rows, columns)

        def cut_constant(array: Array) -> Array:
            across = array[:, self.grid.span(self.grid.supertiles[vp][1])][:, columns]
            array = across if array.shape[1] > 1 else array
            return array[matrix_rows] if len(array) > 1 else array

        parts = self._load(vp, (rows, columns), cut_constant)
        height = min(len(matrix_rows), _PIECE_ROWS)
        width = _PIECE_ELEMENTS // height
        for left in range(0, len(matrix_columns), width):
            across = slice(left, min(left + width, len(matrix_columns)))
            for top in range(0, len(matrix_rows), height):
                down = slice(top, min(top + height, len(matrix_rows)))
                # Tiles are column-major and NumPy broadcasts into row-major results, so the formula
                # is applied to transposes.
                piece = self._run({leaf: _cut(part, down, across) for leaf, part in parts.items()})
                yield down, across, np.broadcast_to(piece, (across.stop - left, down.stop - top)).T

    def write(self, vp: int, target: Array, rows: Index = _ALL, columns: slice = _ALL) -> None:
        """Compute into `target`, which may be the supertile of one of the formula's operands."""
        for down, across, piece in self.pieces(vp, rows, columns):
            target[down, across] = converted(piece, target.dtype)

    def block(self, vp: int, rows: Index = _ALL, columns: slice = _ALL) -> Array:
        """Return some rows and columns of the supertile at `vp`, which must not be changed."""
        if self.tiles:
            return self.tiles[vp][rows, columns]
        shape = [len(positions) for positions in self._positions(vp, rows, columns)]
        block = np.empty(shape, self.dtype, order="F")
        self.write(vp, block, rows, columns)
        return block

    def elements(self, vp: int, rows: Array, columns: Array) -> Array:
        """Compute the elements at pairs of a row and a column of the supertile at `vp`."""
        positions = self._positions(vp, rows, columns)
        parts = self._load(
            vp, (rows, columns), lambda array: np.broadcast_to(array, self.grid.shape)[positions]
        )
        return np.broadcast_to(self._run(parts), len(rows))

    def _positions(self, vp: int, rows: Index, columns: Index) -> tuple[Array, Array]:
        """Translate rows and columns of a supertile into those of the whole matrix."""
        band, j = self.grid.supertiles[vp]
        span = self.grid.span(j)
        return self.grid.rows[band][rows], np.arange(span.start, span.stop)[columns]

    def _load(
        self, vp: int, index: tuple[Index, Index], cut_constant: Callable[[Array], Array]
    ) -> dict[Node, Any]:
        """The part of each leaf that corresponds to `index` of the supertile at `vp`."""
        parts = {}
        for leaf in self._leaves:
            if leaf.kind == "tiles":
                parts[leaf] = leaf.detail[vp][index]
            else:
                parts[leaf] = leaf.detail if np.isscalar(leaf.detail) else cut_constant(leaf.detail)
        return parts

    def _run(self, values: dict[Node, Any]) -> Any:
        """Apply the formula to the values of its leaves. Each is dropped after its last use."""
        for node, function, spent in self._steps:
            values[node] = function(*[values[operand] for operand in node.operands])
            for operand in spent:
                del values[operand]
        return values[self.root]


def _cut(part: Any, down: slice, across: slice) -> Any:
    """The transpose of one piece of a leaf. An axis of length 1 is left to be broadcast."""
    if not isinstance(part, np.ndarray):
        return part
    return part[down if part.shape[0] > 1 else _ALL, across if part.shape[1] > 1 else _ALL].T
