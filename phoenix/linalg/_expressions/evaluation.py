"""Turns the graph of an expression into job-wide calls.

The nodes are visited from the leaves up, and each becomes a `Value`: an elementwise formula, seen
through a window. Work is put off for as long as a `Value` can describe it. Tiles are made only for
a product, for an operand that lies on another grid than its partners, and for the result.

Every choice depends only on the graph and on job-wide results, so all peers make the same calls.
Checkpoints hold those calls, so a change to the choices stops older checkpoints from resuming.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import numpy as np

from phoenix.linalg import _storage as storage
from phoenix.linalg._blas import Array
from phoenix.linalg._expressions.building import cast
from phoenix.linalg._expressions.graph import (
    Node,
    Shape,
    Window,
    as_slice,
    constant,
    in_order,
    with_last_uses,
)
from phoenix.linalg._expressions.kernel import Kernel
from phoenix.linalg._expressions.passes import ElementwisePass, WindowCopy
from phoenix.linalg._layouts import TileGrid, grid_of
from phoenix.linalg._summa import Summa
from phoenix.linalg._tiles import LocalTiles, free_unreachable
from phoenix.linalg._validation import working_dtype

# A formula that reads more temporary matrices than this is stored, so that they can be freed.
_MOST_TEMPORARIES = 2
# A window on a formula of constants is applied to the constants, if the formula is this small.
_MOST_REWRITTEN_NODES = 64
# The tile size for sharing out work on a formula of constants, which has no tiles of its own.
_NOMINAL_BLOCK = 256

# A block and the name of a layout. None and "auto" leave the choice to `new_tiles`.
Placement = tuple[int | None, str]
_ANYWHERE: Placement = (None, "auto")


@dataclass(eq=False)
class Value:
    """What a node comes to: the part of `formula` that `window` shows."""

    formula: Node  # has only the kinds "tiles", "constant" and "apply"
    window: Window
    grid: TileGrid | None = None  # of all the tiles in the formula, if it has any
    placement: Placement = _ANYWHERE  # for new tiles that hold this value
    temporaries: tuple[LocalTiles, ...] = ()  # those of the formula's tiles that were made for it
    size: int = 1  # the formula's nodes, with a shared one counted for each use, up to a limit
    # The copies made so far, by grid and orientation, in case the value is used again.
    copies: dict[tuple[Placement, bool], Value] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Whether the window shows all of the formula, transposed or not."""
        return self.window.covers(self.formula.shape)

    @property
    def is_plain(self) -> bool:
        return self.is_whole and not self.window.transposed

    def seen_through(self, window: Window) -> Value:
        return replace(self, window=self.window.then(window), copies={})

    def transposed(self) -> Value:
        return self.seen_through(Window.whole(self.window.shape, transposed=True))

    def kernel(self, grid: TileGrid | None = None) -> Kernel:
        """The formula without the window. `grid` is used if the formula has no tiles."""
        grid = self.grid or grid or grid_of("cyclic", self.formula.shape, _NOMINAL_BLOCK)
        return Kernel(self.formula, grid)


def _value_of_tiles(tiles: LocalTiles, *, is_temporary: bool) -> Value:
    grid = tiles.grid
    formula = Node("tiles", grid.shape, tiles.dtype, (), tiles)
    temporaries = (tiles,) if is_temporary else ()
    return Value(formula, Window.whole(grid.shape), grid, (grid.block, grid.name), temporaries)


def _rewritten(formula: Node, window: Window) -> Node:
    """Apply `window` to each array in a small formula of constants."""
    if formula.kind == "constant":
        if np.isscalar(array := formula.detail):
            return formula
        array = array[as_slice(window.rows)] if array.shape[0] > 1 else array
        array = array[:, as_slice(window.columns)] if array.shape[1] > 1 else array
        return constant(array.T if window.transposed else array)
    operands = tuple(_rewritten(operand, window) for operand in formula.operands)
    rows, columns = np.broadcast_shapes(*(operand.shape for operand in operands))
    return Node("apply", (rows, columns), formula.dtype, operands, formula.detail)


class Evaluation:
    """Computes expressions. As a context manager, it frees the temporary matrices at the end.

    Before that, a temporary that no `Value` refers to is freed when the next matrix is made.
    """

    def __init__(self) -> None:
        self._temporaries: WeakSet[LocalTiles] = WeakSet()
        self._has_made_tiles = False
        # For each temporary that is a copy of a matrix, by name: which matrix, and which window.
        self._origins: dict[str, tuple[str, Window]] = {}

    def __enter__(self) -> Evaluation:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A cancelled call may still be open, and then its tiles may still have to move.
        if self._has_made_tiles and (error is None or isinstance(error, Exception)):
            for tiles in list(self._temporaries):
                tiles.drop()
            free_unreachable()

    def adopt(self, tiles: LocalTiles) -> LocalTiles:
        """Count `tiles` among the temporaries."""
        self._temporaries.add(tiles)
        self._has_made_tiles = True
        return tiles

    async def value_of(self, root: Node) -> Value:
        """Do all the work for `root` that cannot be put off."""
        ordered = in_order(root)
        values = {
            node: _value_of_tiles(node.detail._usable_tiles("an operand"), is_temporary=False)
            for node in ordered
            if node.kind == "matrix"
        }
        for node, spent in with_last_uses(ordered):
            if node not in values:
                values[node] = await self._visit(node, [values[each] for each in node.operands])
            for operand in spent:
                del values[operand]
            if node is not root and len(values[node].temporaries) > _MOST_TEMPORARIES:
                values[node] = await self._settled(values[node])
        return values[root]

    async def kernel_of(self, root: Node) -> tuple[Kernel, bool]:
        """Return a kernel for `root`, and whether `root` is the transpose of that kernel."""
        value = await self.value_of(cast(root, working_dtype(root.dtype)))
        if not value.is_whole:
            value = await self._copy(value, value.placement)
        return value.kernel(), value.window.transposed

    async def result(self, root: Node) -> LocalTiles:
        """Compute `root` into tiles of its own, which outlive the evaluation."""
        tiles = await self._last_use(await self.value_of(root), may_share=False)
        self._temporaries.discard(tiles)
        return tiles

    async def array(self, root: Node) -> Array:
        """Compute `root` into an array on every peer."""
        value = await self.value_of(root)
        if value.is_whole and value.window.transposed:
            return await storage.to_array(await self._last_use(value.transposed()), transposed=True)
        return await storage.to_array(await self._last_use(value))

    async def stored(self, kernel: Kernel) -> LocalTiles:
        """The tiles that `kernel` reads if it does nothing else, and otherwise a temporary."""
        if kernel.tiles:
            return kernel.tiles
        target = await self._new_tiles(
            kernel.grid.shape, kernel.dtype, (kernel.grid.block, kernel.grid.name)
        )
        await ElementwisePass(kernel, target).store()
        return target

    async def multiply(self, left: LocalTiles, right: LocalTiles) -> LocalTiles:
        """Multiply matrices with equal blocks into a temporary that is laid out like `left`."""
        shape = (left.grid.shape[0], right.grid.shape[1])
        dtype = np.result_type(left.dtype, right.dtype)
        target = await self._new_tiles(shape, dtype, (left.grid.block, left.grid.name))
        arguments = (left.name, right.name)
        await Summa(left, right, target).perform("matmul", arguments, len(target.grid.supertiles))
        return target

    async def _visit(self, node: Node, operands: list[Value]) -> Value:
        if node.kind == "constant":
            return Value(node, Window.whole(node.shape))
        if node.kind == "placed":
            return replace(operands[0], placement=node.detail, copies={})
        if node.kind == "view":
            return operands[0].seen_through(Window.from_fields(node.detail))
        if node.kind == "product":
            return await self._product(*operands)
        return await self._elementwise(node, operands)

    async def _product(self, a: Value, b: Value) -> Value:
        placement = b.placement if a.placement == _ANYWHERE else a.placement
        left = await self._as_tiles(a, placement)
        layout = left.grid.name if b.grid is None else b.grid.name
        right = await self._as_tiles(b, (left.grid.block, layout))
        return _value_of_tiles(await self.multiply(left, right), is_temporary=True)

    async def _elementwise(self, node: Node, operands: list[Value]) -> Value:
        """Bring the operands onto one grid, and join their formulas.

        That grid is the one of the first operand that can stay where it is. If only transposed
        operands can, the others are transposed to match, and so is the result.
        """
        operands = [await self._broadcastable(each, node.shape) for each in operands]
        tiled = [each for each in operands if each.grid is not None]
        tiled.sort(key=lambda each: (not each.is_whole, each.window.transposed))
        placements = [each.placement for each in [*tiled, *operands]]
        placement = next((each for each in placements if each != _ANYWHERE), _ANYWHERE)
        transposed = bool(tiled) and tiled[0].is_whole and tiled[0].window.transposed
        grid = None
        parts: list[Value] = []
        for operand in operands:
            part = await self._aligned(operand, placement, transposed, [*operands, *parts])
            if part.grid is not None:
                grid, placement = part.grid, part.placement
            parts.append(part)
        shape = (node.shape[1], node.shape[0]) if transposed else node.shape
        formula = Node("apply", shape, node.dtype, tuple(p.formula for p in parts), node.detail)
        temporaries = tuple(dict.fromkeys(tiles for part in parts for tiles in part.temporaries))
        size = min(1 + sum(part.size for part in parts), _MOST_REWRITTEN_NODES + 1)
        return Value(formula, Window.whole(shape, transposed), grid, placement, temporaries, size)

    async def _broadcastable(self, value: Value, shape: Shape) -> Value:
        """Collect a row or column that is to be stretched to `shape`, since every peer needs it."""
        is_simple = value.grid is None and value.size <= _MOST_REWRITTEN_NODES
        if is_simple or value.window.shape == shape:
            return value
        array = await storage.to_array(await self._as_tiles(value, value.placement))
        formula = constant(array.astype(value.formula.dtype, copy=False))
        return Value(formula, Window.whole(formula.shape))

    async def _aligned(
        self, value: Value, placement: Placement, transposed: bool, partners: list[Value]
    ) -> Value:
        """Return `value`, or with `transposed` its transpose, as a plain formula at `placement`.

        If one of the `partners` reads a suitable copy already, no other is made.
        """
        wanted = value.transposed() if transposed else value
        if wanted.is_plain and (value.grid is None or value.placement == placement):
            return wanted
        if value.grid is None and value.size <= _MOST_REWRITTEN_NODES:
            formula = _rewritten(wanted.formula, wanted.window)
            return replace(wanted, formula=formula, window=Window.whole(formula.shape), copies={})
        if value.formula.kind != "tiles":
            return await self._copy(value, placement, transposed)
        origin = (value.formula.detail.name, wanted.window)
        for partner in partners:
            for tiles in partner.temporaries:
                if partner.placement == placement and self._origins.get(tiles.name) == origin:
                    return _value_of_tiles(tiles, is_temporary=True)
        copy = await self._copy(value, placement, transposed)
        self._origins[copy.temporaries[0].name] = origin
        return copy

    async def _settled(self, value: Value) -> Value:
        """Store the formula of `value`, and return the same window on those tiles."""
        whole = replace(value, window=Window.whole(value.formula.shape), copies={})
        return (await self._copy(whole, value.placement)).seen_through(value.window)

    async def _as_tiles(self, value: Value, placement: Placement) -> LocalTiles:
        """Tiles at `placement` that hold `value`. They may be the program's, or be used again."""
        if not (value.is_plain and value.formula.kind == "tiles" and value.placement == placement):
            value = await self._copy(value, placement)
        [tiles] = value.temporaries or [value.formula.detail]
        assert isinstance(tiles, LocalTiles)
        return tiles

    async def _last_use(self, value: Value, *, may_share: bool = True) -> LocalTiles:
        """Tiles that hold the final value. They are the program's own only if `may_share`.

        Nothing needs the temporaries after this, so the result may take the place of one.
        """
        if value.is_plain:
            if value.formula.kind == "tiles" and (may_share or value.temporaries):
                return await self._as_tiles(value, value.placement)
            for tiles in value.temporaries:
                if tiles.dtype == working_dtype(value.formula.dtype):
                    await ElementwisePass(value.kernel(), tiles, in_place=True).store()
                    return tiles
        return (await self._copy(value, value.placement)).temporaries[0]

    async def _copy(self, value: Value, placement: Placement, transposed: bool = False) -> Value:
        """Store `value`, or with `transposed` its transpose, in a temporary at `placement`."""
        if (known := value.copies.get((placement, transposed))) is not None:
            return known
        source = value.transposed() if transposed else value
        target = await self._new_tiles(source.window.shape, value.formula.dtype, placement)
        kernel = source.kernel(target.grid if source.is_plain else None)
        if source.is_plain and kernel.grid == target.grid:
            await ElementwisePass(kernel, target).store()
        elif source.is_plain and kernel.tiles:
            await storage.redistribute(kernel.tiles, target)
        else:
            await WindowCopy(kernel, source.window, target).store()
        copy = _value_of_tiles(target, is_temporary=True)
        # Booleans and integers are stored as floating point, but must keep their own arithmetic.
        copy.formula = cast(copy.formula, value.formula.dtype)
        value.copies[placement, transposed] = copy
        return copy

    async def _new_tiles(
        self, shape: Shape, dtype: np.dtype[Any], placement: Placement
    ) -> LocalTiles:
        return self.adopt(await storage.new_tiles(shape, working_dtype(dtype), *placement))
