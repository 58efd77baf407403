"""Creates the tiles of a new matrix, and copies arrays and other tiles into and out of them.

These job-wide calls work on `LocalTiles`, so that both `Matrix` and expressions can use them.
"""

from typing import Any

import numpy as np

from phoenix.linalg import _default_layout as default_layout
from phoenix.linalg import _layouts as layouts
from phoenix.linalg import _memory_check as capacity
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._copying import Redistribution, TileGather
from phoenix.linalg._from_function import Fill, Formula
from phoenix.linalg._layouts import Layout, grid_of
from phoenix.linalg._tiles import LocalTiles


async def new_tiles(
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    block: int | None,
    layout: str | Layout,
    room: capacity.MemoryCapacity | None = None,
) -> LocalTiles:
    """Choose the layout and create the storage of a matrix that the next job-wide call must fill.

    Raises MemoryError if the matrix would not fit in the job's memory.
    """
    if isinstance(layout, Layout):
        block = layout.block if block is None else block
        layout = layout.name
    layouts.check_name(layout)
    block = None if block is None else validation.positive(block, "block")
    size_bytes = shape[0] * shape[1] * dtype.itemsize
    if room or block is None or layout == "auto" or size_bytes > capacity.SURELY_FITS_BYTES:
        room = room or await capacity.survey()
        what = f"a {shape[0]} x {shape[1]} matrix of {dtype}"
        capacity.refuse_over(room.spread_bytes, size_bytes, what, "add hosts or free matrices")
        layout, block = default_layout.choose(shape, room.cores, layout, block, room.layout_rules)
    assert block is not None
    return LocalTiles(grid_of(layout, shape, min(block, 1 << 31)), dtype)


async def fill(tiles: LocalTiles, formula: Formula, how: str, definition: object) -> LocalTiles:
    """Fill `tiles` from `formula`. Peers check that they agree on `definition`, its source."""
    arguments = (definition, *tiles.parameters)
    await Fill(tiles, formula).perform(f"Matrix.{how}", arguments, len(tiles.grid.supertiles))
    return tiles


async def from_array(
    values: Array, dtype: np.dtype[Any], block: int | None, layout: str | Layout
) -> LocalTiles:
    """Copy a two-dimensional array, which is equal on every peer, into new tiles."""
    tiles = await new_tiles(validation.checked_shape(values.shape), dtype, block, layout)

    def pick(i: Array, j: Array) -> Array:
        part: Array = values[i[:, 0], j[0, 0] : j[0, -1] + 1]
        return part

    return await fill(tiles, pick, "from_numpy", values)


async def to_array(tiles: LocalTiles, *, transposed: bool = False) -> Array:
    """Return the whole matrix, or its transpose, as an array on every peer."""
    rows, columns = tiles.grid.shape
    size_bytes = rows * columns * tiles.dtype.itemsize
    if size_bytes > capacity.SURELY_FITS_BYTES:
        # The reported supertiles and the assembled array exist together for a moment.
        room = (await capacity.survey()).whole_bytes // 2
        what = f"each peer's copy of a {rows} x {columns} matrix of {tiles.dtype}"
        capacity.refuse_over(room, size_bytes, what, "save it instead")
    flow = TileGather(tiles)
    arguments = (tiles.name, "transposed") if transposed else (tiles.name,)
    array = flow.assemble(
        await flow.perform("Matrix.to_numpy", arguments, len(tiles.grid.supertiles))
    )
    return array.T if transposed else array


async def redistribute(source: LocalTiles, target: LocalTiles) -> None:
    """Copy `source` into the new tiles `target`, which have the same shape."""
    arguments = (source.name, *target.parameters)
    await Redistribution(source, target).perform("Matrix.redistribute", arguments, 1)
