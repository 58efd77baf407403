"""A file view: which of a file's bytes a rank sees, and in what order.

The filetype is laid end to end over the file, from the displacement on. The bytes that it covers
are the view's *data*. A *position* counts bytes of that data, and an *offset* bytes of the file.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from phoenix.mpi._data.datatypes import BYTE, Datatype
from phoenix.mpi._data.layout import Integers, Runs
from phoenix.mpi._data.typed_buffer import committed
from phoenix.mpi._io import external32
from phoenix.mpi._objects import errors
from phoenix.mpi._objects.errors import MPIError

LARGEST_OFFSET = 2**63 - 1

_RUNS_AT_ONCE = 1 << 16  # bounds the memory that an access needs for its list of runs
_REPRESENTATIONS = ("native", "internal", "external32")


class View:
    """The arguments of `Set_view`. It has handles of its own, so the program may free its types."""

    def __init__(
        self, disp: int = 0, etype: Datatype = BYTE, filetype: Datatype = BYTE, rep: str = "native"
    ) -> None:
        self.disp, self.datarep = disp, rep
        self.etype, self.filetype = Datatype(etype), Datatype(filetype)
        self.unit, tile = committed(etype).size, committed(filetype)
        self.is_external = rep.lower() == "external32"
        self._tile, self._extent = tile.layout.runs, tile.extent
        self._is_contiguous = self._tile.is_single and self._tile.size == tile.extent
        self._ends = np.cumsum(self._tile.lengths)  # the position after each run of the first row
        if rep.lower() not in _REPRESENTATIONS:
            text = f"{rep!r} is not one of the data representations {', '.join(_REPRESENTATIONS)}"
            raise MPIError(errors.ERR_UNSUPPORTED_DATAREP, text)
        if not self.unit or tile.size % self.unit:
            text = f"a filetype of {tile.size} bytes is not made of etypes of {self.unit}"
            raise MPIError(errors.ERR_ARG, text)
        if disp < 0:
            raise MPIError(errors.ERR_DISP, f"a view cannot start at byte {disp}")
        if tile.size and (tile.extent <= 0 or disp + self._tile.bounds[0] < 0):
            text = "a filetype needs a positive extent, and may not reach before the file's start"
            raise MPIError(errors.ERR_TYPE, text)
        if self.is_external:
            external32.check_filetype(tile)

    def arguments(self) -> tuple[int, Datatype, Datatype, str]:
        return self.disp, self.etype, self.filetype, self.datarep

    @cached_property
    def is_ordered(self) -> bool:
        """Whether later data always lies later in the file, as MPI requires for writing."""
        starts, ends = self._tile.starts, self._tile.starts + self._tile.lengths
        if not len(starts) or np.any(starts[1:] < ends[:-1]):
            return False
        span = int(ends[-1] - starts[0])
        for count, stride in reversed(self._tile.loops):
            if stride < span:
                return False
            span += (count - 1) * stride
        return span <= self._extent

    def check_access(self, position: int, nbytes: int) -> None:
        if position < 0:
            text = f"the offset {position // self.unit} is before the start of the view"
            raise MPIError(errors.ERR_OTHER, text)
        if nbytes and not self._tile.size:
            raise MPIError(errors.ERR_IO, f"the view is empty, so it has no {nbytes} bytes")
        if nbytes and self.bounds(position, nbytes)[1] > LARGEST_OFFSET:
            raise MPIError(errors.ERR_ARG, "the access reaches past the largest offset of a file")

    def offset_of(self, position: int) -> int:
        if not self._tile.size:
            return self.disp
        if self._is_contiguous:
            return self.disp + self._tile.bounds[0] + position
        run, skipped = self._run_at(position)
        row, index = divmod(run, len(self._ends))
        return int(self._offset_of_row(row)) + int(self._tile.starts[index]) + skipped

    def bounds(self, position: int, nbytes: int) -> tuple[int, int]:
        """The offsets between which some data lies. They are exact if the view is ordered."""
        if self.is_ordered:
            return self.offset_of(position), self.offset_of(position + nbytes - 1) + 1
        first, last = position // self._tile.size, (position + nbytes - 1) // self._tile.size
        low, high = self._tile.bounds
        return self.disp + first * self._extent + low, self.disp + last * self._extent + high

    def position_of(self, offset: int) -> int:
        """The position of the first data that lies at `offset` or after it."""
        tiles = (offset - self.disp - self._tile.bounds[0]) // max(self._extent, 1) + 1
        positions = range(min(max(tiles, 0) * self._tile.size, LARGEST_OFFSET))
        return bisect.bisect_left(positions, offset, key=self.offset_of)

    def count_runs(self, position: int, nbytes: int) -> int:
        if self._is_contiguous or not nbytes:
            return min(nbytes, 1)
        return self._run_at(position + nbytes - 1)[0] - self._run_at(position)[0] + 1

    def runs(self, position: int, nbytes: int) -> Iterator[Runs]:
        """Yield the runs of the file that hold some data, in the data's order and in batches."""
        if not nbytes:
            return
        if self._is_contiguous:
            yield Runs(np.array([self.offset_of(position)]), np.array([nbytes]))
            return
        first, skipped = self._run_at(position)
        last, last_byte = self._run_at(position + nbytes - 1)
        for start in range(first, last + 1, _RUNS_AT_ONCE):
            stop = min(start + _RUNS_AT_ONCE, last + 1)
            rows, indices = np.divmod(np.arange(start, stop), len(self._ends))
            starts: Integers = self._offset_of_row(rows) + self._tile.starts[indices]
            lengths = self._tile.lengths[indices]
            if stop > last:
                lengths[-1] = last_byte + 1
            if start == first:
                starts[0] += skipped
                lengths[0] -= skipped
            yield Runs.of(starts, lengths)

    # A *row* is one pass through the filetype's list of runs, which its loops and the tiling
    # repeat. Rows and runs are numbered through the whole view, so no filetype is ever unrolled.

    def _run_at(self, position: int) -> tuple[int, int]:
        """The number of the run that holds a position, and how far into that run it is."""
        row, within = divmod(position, int(self._ends[-1]))
        index = int(self._ends.searchsorted(within, "right"))
        return row * len(self._ends) + index, within - (int(self._ends[index - 1]) if index else 0)

    def _offset_of_row(self, row: Any) -> Any:
        """The offset from which a row's runs count. `row` is a number, or an array of them."""
        tile, row = divmod(row, math.prod(count for count, _ in self._tile.loops))
        offset = self.disp + tile * self._extent
        for count, stride in reversed(self._tile.loops):
            row, index = divmod(row, count)
            offset += index * stride
        return offset
