"""Dataflow operations that copy a matrix: to or from a file, to another layout, or to an array.

Loading, saving and redistributing work in *stripes* of whole rows or columns. One vp, the *driver*,
starts a new stripe only when an earlier one has wholly arrived. This sliding window means that no
peer holds more than a few stripes, however slow the disk or a receiver is.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from phoenix import _limits
from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import SENIOR, Dataflow, task_action
from phoenix.linalg._files import MatrixReader, MatrixWriter, create_matrix
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._validation import converted

# A stripe's number and its count of elements, by which the driver knows when all have arrived.
StripeId: TypeAlias = tuple[int, int]
_Index: TypeAlias = Array | slice

_STRIPES_IN_FLIGHT = 4


def _overlaps(
    grid: TileGrid, rows: Array, left: int, right: int
) -> Iterator[tuple[int, Array, int, int]]:
    """Find the supertiles that overlap `rows` and the columns from `left` up to `right`.

    For each, yield its vp, the positions in `rows` of the rows it has, and the shared range of
    columns.
    """
    bands = np.array(grid.band_of)[rows // grid.block]
    for band in np.unique(bands).tolist():
        chosen = np.flatnonzero(bands == band)
        for j in range(left // grid.block, (right - 1) // grid.block + 1):
            span = grid.span(j)
            yield grid.vps[band][j], chosen, max(left, span.start), min(right, span.stop)


def as_index(indices: Array) -> _Index:
    """Turn rising indices into a slice if they have no gaps. NumPy copies a slice much faster."""
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last - first == len(indices) - 1 else indices


def _local_index(
    grid: TileGrid, vp: int, rows: Array, left: int, right: int
) -> tuple[_Index, slice]:
    """Translate rows and columns of the whole matrix into an index of the supertile at `vp`."""
    band, j = grid.supertiles[vp]
    start = j * grid.block
    return as_index(np.searchsorted(grid.rows[band], rows)), slice(left - start, right - start)


class _Transfer(Dataflow):
    """Copies `source` to `target` in stripes. A subclass may replace either end with a file.

    A stripe passes through `start_stripe` at the driver, `fetch` at each source supertile, `place`
    at each target supertile, and `finish_stripe` at the driver again. The driver makes the call's
    only report.
    """

    source: LocalTiles
    target: LocalTiles
    driver = SENIOR

    def plan_stripes(
        self, shape: tuple[int, int], item_bytes: int, *, by_rows: bool, multiple: int = 1
    ) -> None:
        """Cut the matrix into stripes, each a multiple of `multiple` rows or columns thick."""
        rows, columns = shape
        count, length = (rows, columns) if by_rows else (columns, rows)
        step = max(1, _limits.STRIPE_BYTES // (length * item_bytes * multiple)) * multiple
        cuts = [slice(at, min(at + step, count)) for at in range(0, count, step)]
        self.stripes = [
            (stripe, slice(0, columns)) if by_rows else (slice(0, rows), stripe) for stripe in cuts
        ]

    def start_stripes(self, window: int) -> None:
        """Start the first `window` stripes, and wait for stripe 0 to arrive."""
        for number in range(min(window, len(self.stripes))):
            self.schedule(self.driver, (1, number), self.start_stripe, number)
        self.schedule(self.driver, (0,), self.finish_stripe, 0, window, needs=[0])

    @task_action("issue")
    def start_stripe(self, vp: int, number: int) -> None:
        down, across = self.stripes[number]
        rows = np.arange(down.start, down.stop)
        self.extract((number, len(rows) * (across.stop - across.start)), rows, across)

    def extract(self, stripe_id: StripeId, rows: Array, across: slice) -> None:
        """Have every part of a stripe read from the source and passed to `scatter`."""
        grid = self.source.grid
        for vp, chosen, left, right in _overlaps(grid, rows, across.start, across.stop):
            self.schedule_remote(
                vp, (1, stripe_id[0]), self.fetch, stripe_id, rows[chosen], left, right
            )

    @task_action("fetch")
    def fetch(self, vp: int, stripe_id: StripeId, rows: Array, left: int, right: int) -> None:
        block = self.source[vp][_local_index(self.source.grid, vp, rows, left, right)]
        self.scatter(stripe_id, rows, left, block)

    def scatter(self, stripe_id: StripeId, rows: Array, left: int, block: Array) -> None:
        """Send each part of `block` to the target supertile in which it belongs."""
        block, right = converted(block, self.target.dtype), left + block.shape[1]
        for vp, chosen, start, stop in _overlaps(self.target.grid, rows, left, right):
            part = block[as_index(chosen), start - left : stop - left]
            self.schedule_remote(vp, (0,), self.place, stripe_id, rows[chosen], start, part)

    @task_action("place")
    def place(self, vp: int, stripe_id: StripeId, rows: Array, left: int, part: Array) -> None:
        """Write a part into its target supertile, and count its elements as arrived."""
        self.target[vp][_local_index(self.target.grid, vp, rows, left, left + part.shape[1])] = part
        self.count(self.driver, stripe_id[0], part.size, stripe_id[1])

    @task_action("retire")
    def finish_stripe(self, vp: int, number: int, window: int) -> None:
        """Slide the window on past a stripe that has wholly arrived. The last one ends the call."""
        self.take(vp, number)
        if number + window < len(self.stripes):
            self.schedule(vp, (1, number + window), self.start_stripe, number + window)
        if number + 1 < len(self.stripes):
            self.schedule(vp, (0,), self.finish_stripe, number + 1, window, needs=[number + 1])
        else:
            self.call.report(0, None)
            self.call.flush()
            self.stays = False


class TileTransfer(_Transfer):
    """Fills `target` from other tiles, in stripes of whole tile columns of the source.

    `shape`, `block` and `item_bytes` describe the source. Only the stripes depend on them.
    """

    # Any real vp will do as the driver. Unlike `SENIOR`, it can move if its peer leaves.
    driver = 0

    def __init__(
        self, target: LocalTiles, shape: tuple[int, int], block: int, item_bytes: int
    ) -> None:
        super().__init__(target)
        self.target = target
        self.plan_stripes(shape, item_bytes, by_rows=False, multiple=block)

    def start(self, vps: VpSet) -> None:
        if self.driver in vps:
            self.start_stripes(max(_STRIPES_IN_FLIGHT, len(self.call.peers)))


class Redistribution(TileTransfer):
    """Copies a matrix into another of a different layout, tile size or dtype."""

    def __init__(self, source: LocalTiles, target: LocalTiles) -> None:
        super().__init__(target, source.grid.shape, source.grid.block, source.dtype.itemsize)
        self.source = source


class _FileTransfer(_Transfer):
    """A transfer to or from a file on the longest-serving peer.

    A checkpoint cannot hold an open file, so none is taken during the transfer, and a recovery
    starts the whole transfer again.
    """

    def hold(self, on: bool) -> None:
        if on:
            self.call.decline("")

    def is_at_rest(self) -> bool:
        return False


class Loading(_FileTransfer):
    """Reads a file in stripes on the longest-serving peer, and scatters them to the supertiles."""

    def __init__(self, open_file: Callable[[], MatrixReader], target: LocalTiles) -> None:
        super().__init__(target)
        self.open_file, self.target = open_file, target

    def start(self, vps: VpSet) -> None:
        if self.call.is_senior:
            self.stays = True
            self.file = self.open_file()
            self.plan_stripes(
                self.target.grid.shape, self.target.dtype.itemsize, by_rows=self.file.by_rows
            )
            self.start_stripes(_STRIPES_IN_FLIGHT)

    def extract(self, stripe_id: StripeId, rows: Array, across: slice) -> None:
        self.scatter(stripe_id, rows, across.start, self.file.read(*self.stripes[stripe_id[0]]))


class Saving(_FileTransfer):
    """Assembles stripes on the longest-serving peer, and writes them to a file in order."""

    def __init__(self, source: LocalTiles, path: str) -> None:
        super().__init__()
        self.source, self.path = source, path
        self.file: MatrixWriter | None = None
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
            self.plan_stripes(
                self.source.grid.shape, self.source.dtype.itemsize, by_rows=self.file.by_rows
            )
            self.start_stripes(_STRIPES_IN_FLIGHT)

    def extract(self, stripe_id: StripeId, rows: Array, across: slice) -> None:
        self.filling[stripe_id[0]] = np.empty(
            (len(rows), across.stop - across.start), self.source.dtype
        )
        super().extract(stripe_id, rows, across)

    def scatter(self, stripe_id: StripeId, rows: Array, left: int, block: Array) -> None:
        self.schedule_remote(SENIOR, (0,), self.place, stripe_id, rows, left, block)

    @task_action("place")
    def place(self, vp: int, stripe_id: StripeId, rows: Array, left: int, part: Array) -> None:
        down, across = self.stripes[stripe_id[0]]
        left -= across.start
        self.filling[stripe_id[0]][as_index(rows - down.start), left : left + part.shape[1]] = part
        self.count(SENIOR, stripe_id[0], part.size, stripe_id[1])

    @task_action("retire")
    def finish_stripe(self, vp: int, number: int, window: int) -> None:
        assert self.file is not None
        self.file.write(*self.stripes[number], self.filling.pop(number))
        if number + 1 == len(self.stripes):
            self.file.commit()
        super().finish_stripe(vp, number, window)


class TileGather(Dataflow):
    """Copies a whole matrix to every peer, for `Matrix.to_numpy`.

    Each supertile is reported as a result of the call, rather than sent as a message. A peer that
    joins later can then replay the call from the result log.
    """

    def __init__(self, tiles: LocalTiles) -> None:
        super().__init__()
        self.tiles = tiles

    def start(self, vps: VpSet) -> None:
        for vp in self.tiles.grid.supertiles_in(vps):
            self.schedule(vp, (0,), self.report_supertile)

    @task_action("hand_in")
    def report_supertile(self, vp: int) -> None:
        self.call.report(vp, self.tiles[vp])

    def assemble(self, supertiles: list[Array]) -> Array:
        """Build the array from the reports, which are in vp order, freeing each as it goes."""
        grid = self.tiles.grid
        whole = np.empty(grid.shape, self.tiles.dtype)
        for band, j in reversed(grid.supertiles.values()):
            whole[as_index(grid.rows[band]), grid.span(j)] = supertiles.pop()
        return whole
