"""Copying a matrix in stripes: from a file to cells, from cells to a file, or between layouts.

One *conductor* starts each stripe when an earlier one has wholly arrived, so no peer holds more
than a few, however slow the disk or a receiver is.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from phoenix import _limits
from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._elements import converted
from phoenix.linalg._files import Sink, Source, create_matrix
from phoenix.linalg._flow import SENIOR, Flow, task_action
from phoenix.linalg._grid import Grid
from phoenix.linalg._tiles import Tiles

# Which stripe a part is of, and how many elements that stripe has.
_Tag: TypeAlias = tuple[int, int]
_Index: TypeAlias = Array | slice

_STRIPES_IN_FLIGHT = 4


def _overlaps(
    grid: Grid, rows: Array, left: int, right: int
) -> Iterator[tuple[int, Array, int, int]]:
    """Each cell that meets a block: its vp, which of `rows` it has, and the shared columns."""
    bands = np.array(grid.band_of)[rows // grid.block]
    for band in np.unique(bands).tolist():
        chosen = np.flatnonzero(bands == band)
        for j in range(left // grid.block, (right - 1) // grid.block + 1):
            span = grid.span(j)
            yield grid.vps[band][j], chosen, max(left, span.start), min(right, span.stop)


def _compact(indices: Array) -> _Index:
    """Rising indices as a slice where they allow, which NumPy copies much faster."""
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last - first == len(indices) - 1 else indices


def _within(grid: Grid, vp: int, rows: Array, left: int, right: int) -> tuple[_Index, slice]:
    """A block of the matrix, as an index into the cell at `vp`."""
    band, j = grid.cells[vp]
    start = j * grid.block
    return _compact(np.searchsorted(grid.rows[band], rows)), slice(left - start, right - start)


class _Transfer(Flow):
    """From the cells of `source` to those of `target`, unless a subclass replaces one end.

    The conductor makes the only report.
    """

    source: Tiles
    target: Tiles
    conductor = SENIOR

    def cut(self, tiles: Tiles, *, by_rows: bool, multiple: int = 1) -> None:
        rows, columns = tiles.grid.shape
        count, length = (rows, columns) if by_rows else (columns, rows)
        step = max(1, _limits.STRIPE_BYTES // (length * tiles.dtype.itemsize * multiple)) * multiple
        cuts = [slice(at, min(at + step, count)) for at in range(0, count, step)]
        self.stripes = [
            (cut, slice(0, columns)) if by_rows else (slice(0, rows), cut) for cut in cuts
        ]

    def conduct(self, window: int) -> None:
        for number in range(min(window, len(self.stripes))):
            self.schedule(self.conductor, (1, number), self.issue, number)
        self.schedule(self.conductor, (0,), self.retire, 0, window, needs=[0])

    @task_action("issue")
    def issue(self, vp: int, number: int) -> None:
        down, across = self.stripes[number]
        rows = np.arange(down.start, down.stop)
        self.extract((number, len(rows) * (across.stop - across.start)), rows, across)

    def extract(self, tag: _Tag, rows: Array, across: slice) -> None:
        grid = self.source.grid
        for vp, chosen, left, right in _overlaps(grid, rows, across.start, across.stop):
            self.ask(vp, (1, tag[0]), self.fetch, tag, rows[chosen], left, right)

    @task_action("fetch")
    def fetch(self, vp: int, tag: _Tag, rows: Array, left: int, right: int) -> None:
        block = self.source[vp][_within(self.source.grid, vp, rows, left, right)]
        self.scatter(tag, rows, left, block)

    def scatter(self, tag: _Tag, rows: Array, left: int, block: Array) -> None:
        block, right = converted(block, self.target.dtype), left + block.shape[1]
        for vp, chosen, start, stop in _overlaps(self.target.grid, rows, left, right):
            part = block[_compact(chosen), start - left : stop - left]
            self.ask(vp, (0,), self.place, tag, rows[chosen], start, part)

    @task_action("place")
    def place(self, vp: int, tag: _Tag, rows: Array, left: int, part: Array) -> None:
        self.target[vp][_within(self.target.grid, vp, rows, left, left + part.shape[1])] = part
        self.count(self.conductor, tag[0], part.size, tag[1])

    @task_action("retire")
    def retire(self, vp: int, number: int, window: int) -> None:
        self.take(vp, number)
        if number + window < len(self.stripes):
            self.schedule(vp, (1, number + window), self.issue, number + window)
        if number + 1 < len(self.stripes):
            self.schedule(vp, (0,), self.retire, number + 1, window, needs=[number + 1])
        else:
            self.call.report(0, None)
            self.call.flush()
            self.stays = False


class Redistribution(_Transfer):
    conductor = 0  # any vp will do, and unlike the senior peer it can move

    def __init__(self, source: Tiles, target: Tiles) -> None:
        super().__init__(target)
        self.source, self.target = source, target

    def start(self, vps: VpSet) -> None:
        self.cut(self.source, by_rows=False, multiple=self.source.grid.block)
        if self.conductor in vps:
            self.conduct(max(_STRIPES_IN_FLIGHT, len(self.call.peers)))


class _FileTransfer(_Transfer):
    """An open file cannot be saved, so a recovery starts the whole transfer again."""

    def hold(self, on: bool) -> None:
        if on:
            self.call.decline("")

    def is_at_rest(self) -> bool:
        return False


class Loading(_FileTransfer):
    def __init__(self, open_file: Callable[[], Source], target: Tiles) -> None:
        super().__init__(target)
        self.open_file, self.target = open_file, target

    def start(self, vps: VpSet) -> None:
        if self.call.is_senior:
            self.stays = True
            self.file = self.open_file()
            self.cut(self.target, by_rows=self.file.by_rows)
            self.conduct(_STRIPES_IN_FLIGHT)

    def extract(self, tag: _Tag, rows: Array, across: slice) -> None:
        self.scatter(tag, rows, across.start, self.file.read(*self.stripes[tag[0]]))


class Saving(_FileTransfer):
    def __init__(self, source: Tiles, path: str) -> None:
        super().__init__()
        self.source, self.path = source, path
        self.file: Sink | None = None
        self.filling: dict[int, Array] = {}

    async def perform(self, name: str, arguments: tuple[object, ...], reports: int) -> list[Any]:
        try:
            return await super().perform(name, arguments, reports)
        finally:
            if self.file:
                self.file.abort()

    def start(self, vps: VpSet) -> None:
        if self.call.is_senior:
            self.stays = True
            self.file = create_matrix(self.path, self.source.grid.shape, self.source.dtype)
            self.cut(self.source, by_rows=self.file.by_rows)
            self.conduct(_STRIPES_IN_FLIGHT)

    def extract(self, tag: _Tag, rows: Array, across: slice) -> None:
        self.filling[tag[0]] = np.empty((len(rows), across.stop - across.start), self.source.dtype)
        super().extract(tag, rows, across)

    def scatter(self, tag: _Tag, rows: Array, left: int, block: Array) -> None:
        self.ask(SENIOR, (0,), self.place, tag, rows, left, block)

    @task_action("place")
    def place(self, vp: int, tag: _Tag, rows: Array, left: int, part: Array) -> None:
        down, across = self.stripes[tag[0]]
        left -= across.start
        self.filling[tag[0]][_compact(rows - down.start), left : left + part.shape[1]] = part
        self.count(SENIOR, tag[0], part.size, tag[1])

    @task_action("retire")
    def retire(self, vp: int, number: int, window: int) -> None:
        assert self.file is not None
        self.file.write(*self.stripes[number], self.filling.pop(number))
        if number + 1 == len(self.stripes):
            self.file.commit()
        super().retire(vp, number, window)


class Collection(Flow):
    """Each cell reports its values, as a late joiner too must get them, from the record."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__()
        self.tiles = tiles

    def start(self, vps: VpSet) -> None:
        for vp in self.tiles.grid.cells_in(vps):
            self.schedule(vp, (0,), self.hand_in)

    @task_action("hand_in")
    def hand_in(self, vp: int) -> None:
        self.call.report(vp, self.tiles[vp])

    def assemble(self, cells: list[Array]) -> Array:
        grid = self.tiles.grid
        whole = np.empty(grid.shape, self.tiles.dtype)
        for band, j in reversed(grid.cells.values()):
            whole[_compact(grid.rows[band]), grid.span(j)] = cells.pop()
        return whole
