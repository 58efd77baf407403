"""The cells of one matrix that this peer holds, and their memory.

A peer's cells of one band lie side by side in one slab, so a single wide BLAS call can update many.
Yet each is a store entry of its own, which moves alone and gives its pages back when it is gone.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from phoenix import _limits
from phoenix._codec.memory import allocate, huge_pages
from phoenix._runtime.work import drop_store, held_entries, next_call_number, store_names
from phoenix.linalg._blas import Array
from phoenix.linalg._grid import Grid

# A square matrix has room for this many more columns in its last cells, for right-hand sides.
SPARE_COLUMNS = 4

_MAPPED_BYTES = 2 * _limits.MIB
_CACHE_LINE_BYTES = 64
# From this width on, GEMM spends little of its time packing its left operand.
_WIDE_COLUMNS = 1024
_FEWEST_PANELS, _MOST_PANELS = 4, 8

_STORE_PREFIX = "phoenix.matrix."
_reachable: "weakref.WeakSet[Tiles]" = weakref.WeakSet()


def free_unreachable() -> None:
    """Free the cells of matrices that the program has let go of, and any that came here since.

    No finalizer does it, since the collector may run even while those cells are being moved.
    """
    kept = {id(tiles.entries) for tiles in _reachable}
    for name in store_names():
        if name.startswith(_STORE_PREFIX) and id(held_entries(name)) not in kept:
            drop_store(name)


class Tiles:
    """Names the matrix that the next job-wide call makes."""

    def __init__(self, grid: Grid, dtype: np.dtype[Any]) -> None:
        free_unreachable()
        self.grid = grid
        self.dtype = dtype
        self.spares_in_use = 0
        self.name = f"{_STORE_PREFIX}{next_call_number()}"
        # An entry is its cell transposed and padded, and so contiguous: it moves without a copy.
        self.entries: dict[int, Array] = held_entries(self.name)
        _reachable.add(self)

    @property
    def traits(self) -> tuple[object, ...]:
        """What peers must agree on when they make a matrix."""
        return self.grid.shape, str(self.dtype), self.grid.block, self.grid.name

    @property
    def window(self) -> int:
        """How many tile columns like these may be on their way at once."""
        panel_bytes = self.grid.shape[0] * self.grid.block * self.dtype.itemsize
        return min(max(_limits.PANEL_BYTES // panel_bytes, _FEWEST_PANELS), _MOST_PANELS)

    def __getitem__(self, vp: int) -> Array:
        """The cell at `vp`, column-major."""
        band, j = self.grid.cells[vp]
        return self.entries[vp].T[: self.grid.above[band][-1], : self._width(j, self.spares_in_use)]

    def _width(self, j: int, spares: int) -> int:
        return self.grid.width(j) + (spares if j == self.grid.tile_columns - 1 else 0)

    def allocate(self, vps: Iterable[int]) -> None:
        """Make cells of zeros. They take no memory until they are written."""
        grid = self.grid
        spares = SPARE_COLUMNS if grid.shape[0] == grid.shape[1] else 0
        columns: dict[int, list[int]] = {}
        for band, j in sorted(grid.cells[vp] for vp in vps):
            columns.setdefault(band, []).append(j)
        for band, held in columns.items():
            length = _padded(grid.above[band][-1], self.dtype.itemsize)
            parts = _slab([length * self._width(j, spares) for j in held], self.dtype)
            for j, part in zip(held, parts, strict=True):
                self.entries[grid.vps[band][j]] = part.reshape(-1, length)

    def batch_cells(self, rows: int) -> int:
        """How many cells of `rows` one task should multiply into."""
        block = self.grid.block
        return -(-max(_WIDE_COLUMNS, _limits.TASK_FLOPS // (2 * rows * block)) // block)

    def joined(self, vps: list[int]) -> Iterator[tuple[slice, Array]]:
        """The cells at `vps`, all of one band, as few arrays as their places in memory allow.

        Each comes with the columns that it would have if all were set side by side.
        """
        first, start, end, next_address = vps[0], 0, 0, None
        for vp in vps:
            entry = self.entries[vp]
            address = entry.ctypes.data
            if end and address != next_address:
                yield slice(start, end), self._widened(first, end - start)
                first, start = vp, end
            end += self._width(self.grid.cells[vp][1], self.spares_in_use)
            next_address = address + entry.nbytes
        yield slice(start, end), self._widened(first, end - start)

    def pack(self, vps: list[int]) -> None:
        """Copy cells of one band into a new slab, if they lie scattered, as after a move."""
        if len(vps) > 1 and 2 * len(list(self.joined(vps))) > len(vps):
            old = {vp: self.entries[vp] for vp in vps}
            self.allocate(vps)
            for vp in vps:
                self.entries[vp][:] = old.pop(vp)

    def _widened(self, vp: int, width: int) -> Array:
        cell = self[vp]
        if cell.shape[1] == width:
            return cell
        column_bytes = self.entries[vp][0].nbytes
        return as_strided(cell, (len(cell), width), (cell.itemsize, column_bytes))

    def drop(self) -> None:
        self.entries.clear()
        drop_store(self.name)


def snapshot(block: Array) -> Array:
    """A column-major copy to send, in a recycled buffer: fresh pages cost more than the copy."""
    copy: Array = np.ndarray(block.shape, block.dtype, allocate(block.nbytes), order="F")
    copy[:] = block
    return copy


def warm_buffer(size_bytes: int) -> None:
    """Fault in a recycled buffer now, for the next message of that size."""
    np.frombuffer(allocate(size_bytes), np.uint8)[:: mmap.PAGESIZE] = 0


def _padded(rows: int, item_bytes: int) -> int:
    """An odd number of cache lines, so that the elements of a row do not evict each other."""
    per_line = _CACHE_LINE_BYTES // item_bytes
    return rows if rows < 32 * per_line else (-(-rows // per_line) | 1) * per_line


def _slab(sizes: list[int], dtype: np.dtype[Any]) -> list[Array]:
    """Flat arrays of zeros, each starting where the one before ends."""
    total_bytes = sum(sizes) * dtype.itemsize
    if total_bytes < _MAPPED_BYTES:
        return np.split(np.zeros(sum(sizes), dtype), np.cumsum(sizes)[:-1])
    memory = huge_pages(total_bytes)
    parts, start = [], 0
    for size in sizes:
        # Every view of a part keeps it alive, as do unsent messages.
        part = np.frombuffer(memory, dtype, size, start)
        weakref.finalize(part, _release, memory, start, start + part.nbytes).atexit = False
        parts.append(part)
        start += part.nbytes
    return parts


def _release(memory: mmap.mmap, start: int, end: int) -> None:
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        memory.madvise(mmap.MADV_DONTNEED, start, end - start)
