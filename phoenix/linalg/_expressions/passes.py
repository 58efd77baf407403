"""The dataflow operations that store a kernel, copy a window on it, or pick elements from it."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._copying import StripeId, TileTransfer, as_index
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._expressions.graph import Window, as_slice
from phoenix.linalg._expressions.kernel import Kernel
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles


class ElementwisePass(Dataflow):
    """Stores a kernel in tiles on the same grid. Nothing is sent, and each supertile reports.

    With `in_place`, the target exists already, and is an operand that nothing else needs.
    """

    def __init__(self, kernel: Kernel, target: LocalTiles, *, in_place: bool = False) -> None:
        super().__init__(None if in_place else target)
        self.kernel, self.target = kernel, target

    async def store(self) -> None:
        arguments = (self.kernel.signature, *self.target.parameters)
        await self.perform("Expression.compute", arguments, len(self.target.grid.supertiles))

    def start(self, vps: VpSet) -> None:
        for vp in self.target.grid.supertiles_in(vps):
            self.schedule(vp, self.target.grid.supertiles[vp], self.fill)

    @task_action("fill")
    def fill(self, vp: int) -> None:
        self.kernel.write(vp, self.target[vp])
        self.call.report(vp, None)


class WindowCopy(TileTransfer):
    """Copies a slice of a kernel, transposed or not, into tiles of any layout.

    The stripes are made of the slice's columns. Rows and columns are numbered within the slice,
    except where they are read from the kernel.
    """

    def __init__(self, kernel: Kernel, window: Window, target: LocalTiles) -> None:
        shape = len(window.rows), len(window.columns)
        super().__init__(target, shape, kernel.grid.block, target.dtype.itemsize)
        self.kernel, self.window = kernel, window

    async def store(self) -> None:
        arguments = (self.kernel.signature, self.window.fields, *self.target.parameters)
        await self.perform("Expression.copy", arguments, 1)

    @cached_property
    def _bands(self) -> dict[int, tuple[Array, Array]]:
        """For each band with rows in the slice: their numbers there, and in its supertiles."""
        grid, rows = self.kernel.grid, _as_array(self.window.rows)
        return {
            band: (chosen, np.searchsorted(grid.rows[band], rows[chosen]))
            for band, chosen in _grouped(_bands_of(grid, rows)).items()
        }

    def extract(self, stripe_id: StripeId, rows: Array, across: slice) -> None:
        grid = self.kernel.grid
        for j, chosen in _grouped(_as_array(self.window.columns[across]) // grid.block).items():
            left = across.start + int(chosen[0])
            for band in self._bands:
                self.schedule_remote(
                    grid.vps[band][j], (1, stripe_id[0]), self.cut, stripe_id, left, len(chosen)
                )

    @task_action("cut")
    def cut(self, vp: int, stripe_id: StripeId, left: int, width: int) -> None:
        """Read this supertile's part of `width` columns of the slice, and send it on."""
        band, j = self.kernel.grid.supertiles[vp]
        rows, local_rows = self._bands[band]
        columns, start = self.window.columns[left : left + width], j * self.kernel.grid.block
        local_columns = range(columns.start - start, columns.stop - start, columns.step)
        index = as_index(local_rows) if self.window.rows.step > 0 else local_rows
        block = self.kernel.block(vp, index, as_slice(local_columns))
        if not self.window.transposed:
            self.scatter(stripe_id, rows, left, block)
            return
        # The rows become columns, and `scatter` takes only columns that have no gaps between them.
        gaps = (np.flatnonzero(np.diff(rows) > 1) + 1).tolist()
        for top, bottom in pairwise([0, *gaps, len(rows)]):
            run = block[top:bottom].T
            self.scatter(stripe_id, np.arange(left, left + width), int(rows[top]), run)


class ElementGather(Dataflow):
    """Computes the elements of a kernel at `zip(rows, columns)`, and gives them to every peer."""

    def __init__(self, kernel: Kernel, rows: range, columns: range) -> None:
        super().__init__()
        self.kernel, self.window = kernel, Window(rows, columns)
        self.rows, self.columns = _as_array(rows), _as_array(columns)
        grid = kernel.grid
        keys = self.columns // grid.block * grid.bands + _bands_of(grid, self.rows)
        # For each supertile that has any of the elements, their positions in the result.
        self.positions = {
            grid.vps[key % grid.bands][key // grid.bands]: chosen
            for key, chosen in _grouped(keys).items()
        }

    async def collect(self, name: str) -> Array:
        arguments = (self.kernel.signature, self.window.fields)
        parts = await self.perform(name, arguments, len(self.positions))
        elements = np.empty(len(self.rows), self.kernel.dtype)
        for vp, part in zip(sorted(self.positions), parts, strict=True):
            elements[self.positions[vp]] = part
        return elements

    def start(self, vps: VpSet) -> None:
        for vp in self.positions:
            if vp in vps:
                self.schedule(vp, (0,), self.report_elements)

    @task_action("hand_in")
    def report_elements(self, vp: int) -> None:
        grid, chosen = self.kernel.grid, self.positions[vp]
        band, j = grid.supertiles[vp]
        rows = np.searchsorted(grid.rows[band], self.rows[chosen])
        columns = self.columns[chosen] - j * grid.block
        self.call.report(vp, self.kernel.elements(vp, rows, columns).copy())


def _as_array(indices: range) -> Array:
    return np.fromiter(indices, np.intp, len(indices))


def _bands_of(grid: TileGrid, rows: Array) -> Array:
    bands: Array = np.array(grid.band_of)[rows // grid.block]
    return bands


def _grouped(keys: Array) -> dict[int, Array]:
    """For each value in `keys`, the rising positions at which it occurs."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=True))
