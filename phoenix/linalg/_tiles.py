"""Local storage: the supertiles of one matrix that this peer holds, and their memory.

A peer's supertiles of one band lie side by side in one allocation, a *slab*, so that a single wide
BLAS call can update many of them. Each supertile is also a store entry of its own. It can therefore
move alone, and its pages go back to the system when it has gone.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from phoenix import _limits
from phoenix._api.job_wide_calls import next_call_number
from phoenix._api.steps.anchors import LIBRARY_STAND_INS
from phoenix._api.store import drop_store, held_entries, store_names
from phoenix._codec.buffer_pool import allocate, huge_pages
from phoenix._tags import stored_as
from phoenix.linalg._blas import Array
from phoenix.linalg._layouts import TileGrid, grid_of

# The last supertiles of a square matrix have room for this many more columns, so that an LU can
# factor the matrix augmented with a few right-hand sides.
SPARE_COLUMNS = 4

# A slab of at least this size is mapped on huge pages.
_MAPPED_BYTES = 2 * _limits.MIB
_CACHE_LINE_BYTES = 64
# From this width on, GEMM spends little of its time packing its left operand.
_WIDE_COLUMNS = 1024
_FEWEST_PANELS, _MOST_PANELS = 4, 8

_STORE_PREFIX = "phoenix.matrix."
_reachable: "weakref.WeakSet[LocalTiles]" = weakref.WeakSet()


def free_unreachable() -> None:
    """Free the local supertiles of every matrix that the program has no reference to.

    That includes supertiles that moved here after the reference was dropped. A finalizer cannot do
    this, because the garbage collector may run while those supertiles are being moved.
    """
    kept = {id(tiles.entries) for tiles in _reachable}
    for name in store_names():
        if name.startswith(_STORE_PREFIX) and id(held_entries(name)) not in kept:
            drop_store(name)


@stored_as("phoenix.linalg.tiles:Tiles")
class LocalTiles:
    """This peer's supertiles of one matrix, kept in a store and indexed by vp.

    The store is named after the number of the next job-wide call, so all peers agree on the name.
    Create an instance just before the call that fills the matrix.
    """

    def __init__(self, grid: TileGrid, dtype: np.dtype[Any], name: str | None = None) -> None:
        """`name` is given only to refer to a matrix that exists already."""
        if name is None:
            free_unreachable()
        self.grid = grid
        self.dtype = dtype
        # How many of the spare columns count as part of the last supertiles.
        self.spares_in_use = 0
        self.name = name or f"{_STORE_PREFIX}{next_call_number()}"
        # Each entry is a supertile, transposed and padded. That makes the array contiguous, so it
        # can be sent without a copy.
        self.entries: dict[int, Array] = held_entries(self.name)
        _reachable.add(self)

    @property
    def parameters(self) -> tuple[object, ...]:
        """The shape, dtype, tile size and layout, on which all peers must agree."""
        return self.grid.shape, str(self.dtype), self.grid.block, self.grid.name

    @property
    def window(self) -> int:
        """How many panels (tile columns) of this matrix an operation may have in flight at once."""
        panel_bytes = self.grid.shape[0] * self.grid.block * self.dtype.itemsize
        return min(max(_limits.PANEL_BYTES // panel_bytes, _FEWEST_PANELS), _MOST_PANELS)

    def __getitem__(self, vp: int) -> Array:
        """A column-major view of the supertile at `vp`."""
        band, j = self.grid.supertiles[vp]
        return self.entries[vp].T[: self.grid.above[band][-1], : self._width(j, self.spares_in_use)]

    def _width(self, j: int, spares: int) -> int:
        return self.grid.width(j) + (spares if j == self.grid.tile_columns - 1 else 0)

    def allocate(self, vps: Iterable[int]) -> None:
        """Create zeroed supertiles at `vps`. They take no memory until they are written."""
        grid = self.grid
        spares = SPARE_COLUMNS if grid.shape[0] == grid.shape[1] else 0
        columns: dict[int, list[int]] = {}
        for band, j in sorted(grid.supertiles[vp] for vp in vps):
            columns.setdefault(band, []).append(j)
        for band, held in columns.items():
            length = _padded(grid.above[band][-1], self.dtype.itemsize)
            parts = _slab([length * self._width(j, spares) for j in held], self.dtype)
            for j, part in zip(held, parts, strict=True):
                self.entries[grid.vps[band][j]] = part.reshape(-1, length)

    def batch_size(self, rows: int) -> int:
        """How many supertiles with `rows` rows one task should update in a single product."""
        block = self.grid.block
        return -(-max(_WIDE_COLUMNS, _limits.TASK_FLOPS // (2 * rows * block)) // block)

    def joined(self, vps: list[int]) -> Iterator[tuple[slice, Array]]:
        """View the supertiles at `vps`, all of one band, as the fewest arrays possible.

        Supertiles that are adjacent in memory become one wide array. Each array is yielded after
        the slice of columns that it would occupy if all of `vps` were concatenated.
        """
        first, start, end, next_address = vps[0], 0, 0, None
        for vp in vps:
            entry = self.entries[vp]
            address = entry.ctypes.data
            if end and address != next_address:
                yield slice(start, end), self._widened(first, end - start)
                first, start = vp, end
            end += self._width(self.grid.supertiles[vp][1], self.spares_in_use)
            next_address = address + entry.nbytes
        yield slice(start, end), self._widened(first, end - start)

    def pack(self, vps: list[int]) -> None:
        """Copy supertiles of one band into a new slab if they are scattered, as after a move."""
        if len(vps) > 1 and 2 * len(list(self.joined(vps))) > len(vps):
            old = {vp: self.entries[vp] for vp in vps}
            self.allocate(vps)
            for vp in vps:
                self.entries[vp][:] = old.pop(vp)

    def _widened(self, vp: int, width: int) -> Array:
        """A view of `width` columns that starts at `vp` and extends over its neighbours."""
        supertile = self[vp]
        if supertile.shape[1] == width:
            return supertile
        column_bytes = self.entries[vp][0].nbytes
        return as_strided(supertile, (len(supertile), width), (supertile.itemsize, column_bytes))

    def drop(self) -> None:
        """Free this peer's part of the matrix."""
        self.entries.clear()
        drop_store(self.name)


_EXISTING_TILES = "phoenix.linalg.tiles:existing_tiles"


@stored_as(_EXISTING_TILES)
def _existing_tiles(
    name: str, shape: tuple[int, int], dtype: str, block: int, layout: str
) -> LocalTiles:
    return LocalTiles(grid_of(layout, shape, block), np.dtype(dtype), name)


# The snapshot of a `steps` loop holds only a matrix's name, since the tiles stay in their store.
LIBRARY_STAND_INS[LocalTiles] = lambda tiles: (_EXISTING_TILES, (tiles.name, *tiles.parameters))


def new_block(rows: int, columns: int, dtype: np.dtype[Any]) -> Array:
    """An uninitialised column-major array in a pooled buffer, whose pages are already mapped."""
    return np.ndarray((rows, columns), dtype, allocate(rows * columns * dtype.itemsize), order="F")


def snapshot(block: Array) -> Array:
    """Copy `block` in column-major order, for sending.

    The copy is in a pooled buffer, because faulting in fresh pages costs more than copying.
    """
    copy = new_block(len(block), block.shape[1], block.dtype)
    copy[:] = block
    return copy


def warm_buffer(size_bytes: int) -> None:
    """Fault in the pages of a pooled buffer, ready for the next message of that size."""
    np.frombuffer(allocate(size_bytes), np.uint8)[:: mmap.PAGESIZE] = 0


def _padded(rows: int, item_bytes: int) -> int:
    """The leading dimension for `rows` rows. Long columns take an odd number of cache lines.

    Otherwise the elements of a row could map to the same cache set and evict each other.
    """
    per_line = _CACHE_LINE_BYTES // item_bytes
    return rows if rows < 32 * per_line else (-(-rows // per_line) | 1) * per_line


def _slab(sizes: list[int], dtype: np.dtype[Any]) -> list[Array]:
    """Allocate flat arrays of zeros with these sizes, each starting where the one before ends."""
    total_bytes = sum(sizes) * dtype.itemsize
    if total_bytes < _MAPPED_BYTES:
        return np.split(np.zeros(sum(sizes), dtype), np.cumsum(sizes)[:-1])
    memory = huge_pages(total_bytes)
    parts, start = [], 0
    for size in sizes:
        # A part's pages are released when its last view is gone. Unsent messages count as views.
        part = np.frombuffer(memory, dtype, size, start)
        weakref.finalize(part, _release, memory, start, start + part.nbytes).atexit = False
        parts.append(part)
        start += part.nbytes
    return parts


def _release(memory: mmap.mmap, start: int, end: int) -> None:
    """Give the whole pages between two offsets back to the system."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        memory.madvise(mmap.MADV_DONTNEED, start, end - start)
