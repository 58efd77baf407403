"""Visits a matrix in blocks that are independent of its tiles, a few blocks at a time.

A tall matrix may have only one or two supertiles, so work that stayed with the tiles would keep
only one or two peers busy. A *sweep* cuts the work into *blocks* instead, at vps that are evenly
spaced. Each block fetches the elements that it needs, computes, and writes its results to tiles.

A *lane* is a run of consecutive blocks, of which only one is in progress. A sweep starts as a
single lane, and a lane splits in two whenever there are too few for the present number of peers.
So the lanes bound the memory in use, and they affect the order of the work but not its results.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from phoenix import _limits
from phoenix._space.vpset import SPACE, VpSet
from phoenix.linalg._bindings import Array
from phoenix.linalg._copying import as_index
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles

# With several lanes, a peer can compute in one while the elements for the others are on their way.
# Lanes split in halves, so a peer may have up to twice this many.
LANES_PER_PEER = 4
# To get this many blocks, a sweep makes them smaller than a stripe, by up to the second number.
_WANTED_BLOCKS, _MOST_SHRINKING = 64, 8

# The priority of the short tasks that other peers may be waiting for.
URGENT = (0,)


@dataclass(frozen=True)
class Blocks:
    """The rows or columns from `start` up to `stop`, cut into `count` nearly equal blocks."""

    start: int
    stop: int
    count: int

    @classmethod
    def cut(cls, start: int, stop: int, line_bytes: int, fewest_lines: int) -> "Blocks":
        """Cut lines of `line_bytes` each into blocks of about a stripe's size."""
        in_stripe = _limits.STRIPE_BYTES // line_bytes
        lines = min(in_stripe, max((stop - start) // _WANTED_BLOCKS, in_stripe // _MOST_SHRINKING))
        return cls(start, stop, max(1, (stop - start) // max(lines, fewest_lines)))

    def span(self, block: int) -> range:
        length = self.stop - self.start
        return range(*(self.start + i * length // self.count for i in (block, block + 1)))

    def vp(self, block: int) -> int:
        return (2 * block + 1) * SPACE // (2 * self.count)


class Write(NamedTuple):
    """Values for the rectangle of a named matrix that has its first element at (top, left)."""

    matrix: str
    top: int
    left: int
    values: Array


class Processed(NamedTuple):
    """The outcome of one block. Its `report` is made once all its `writes` have arrived."""

    flops: float
    report: object = None
    writes: Sequence[Write] = ()


class Sweep(NamedTuple):
    """The work on some blocks. Both functions take a block's vp and its number."""

    blocks: Blocks
    prepare: Callable[[int, int], list[Hashable]]  # returns the keys of the inputs to wait for
    process: Callable[[int, int], Processed]


class _Overlap(NamedTuple):
    """The elements that a supertile has in common with a rectangle of its matrix."""

    vp: int
    bounds: tuple[int, int, int, int]  # top, bottom, left and right, within the supertile
    in_rectangle: tuple[Array | slice, slice]


def _overlaps(grid: TileGrid, rows: range, columns: range) -> Iterator[_Overlap]:
    for band, numbers in enumerate(grid.rows):
        top, bottom = np.searchsorted(numbers, (rows.start, rows.stop)).tolist()
        if top == bottom:
            continue
        down = as_index(numbers[top:bottom] - rows.start)
        for j in range(columns.start // grid.block, (columns.stop - 1) // grid.block + 1):
            span = grid.span(j)
            left, right = max(span.start, columns.start), min(span.stop, columns.stop)
            bounds = top, bottom, left - span.start, right - span.start
            across = slice(left - columns.start, right - columns.start)
            yield _Overlap(grid.vps[band][j], bounds, (down, across))


class SweepFlow(Dataflow):
    """An operation that is made of sweeps. Tasks refer to sweeps and to matrices by name."""

    def __init__(self, matrices: dict[str, LocalTiles], created: Sequence[str]) -> None:
        """`created` names those of the `matrices` that the operation allocates."""
        super().__init__()
        self.matrices, self._created = matrices, created
        self.sweeps: dict[str, Sweep] = {}

    async def reports_by_sweep(
        self, name: str, arguments: tuple[object, ...]
    ) -> dict[str, list[Any]]:
        """Run the job-wide call, and return each sweep's reports in the order of its blocks."""
        counts = {label: sweep.blocks.count for label, sweep in self.sweeps.items()}
        self.units = max(counts.values())
        try:
            reports = iter(await self.perform(name, arguments, sum(counts.values())))
        except Exception:
            for matrix in self._created:
                self.matrices[matrix].drop()
            raise
        finally:
            # The sweeps refer back to this object, and that cycle would keep the matrices alive.
            self.sweeps = {}
        return {label: [next(reports) for _ in range(count)] for label, count in counts.items()}

    def start(self, vps: VpSet) -> None:
        for matrix in self._created:
            tiles = self.matrices[matrix]
            tiles.allocate(tiles.grid.supertiles_in(vps))

    def open_sweep(self, sweep: str) -> None:
        """Start a sweep. This must happen exactly once in the job, on any peer."""
        self._continue_lane(sweep, 0, self.sweeps[sweep].blocks.count, 1)

    def _continue_lane(self, sweep: str, block: int, end: int, lanes: int) -> None:
        vp = self.sweeps[sweep].blocks.vp(block)
        self.schedule_remote(vp, URGENT, self.enter_block, sweep, block, end, lanes)

    @task_action("enter")
    def enter_block(self, vp: int, sweep: str, block: int, end: int, lanes: int) -> None:
        """Prepare the next block of a lane that stops before `end`. There are about `lanes`."""
        while lanes < LANES_PER_PEER * len(self.call.peers) and end - block > 1:
            middle, lanes = (block + end + 1) // 2, 2 * lanes
            self._continue_lane(sweep, middle, end, lanes)
            end = middle
        needs = self.sweeps[sweep].prepare(vp, block)
        # The longest lane goes first, since its later blocks may belong to a peer that is idle.
        priority = (2, block - end)
        self.schedule(vp, priority, self.process_block, sweep, block, end, lanes, needs=needs)

    @task_action("process")
    def process_block(self, vp: int, sweep: str, block: int, end: int, lanes: int) -> float:
        """Do a block's work, and send what it writes to the supertiles."""
        flops, report, writes = self.sweeps[sweep].process(vp, block)
        key, total = ("written", sweep), sum(write.values.size for write in writes)
        for matrix, top, left, values in writes:
            rows, columns = range(top, top + len(values)), range(left, left + values.shape[1])
            for target, bounds, index in _overlaps(self.matrices[matrix].grid, rows, columns):
                arguments = matrix, bounds, values[index], vp, key, total
                self.schedule_remote(target, URGENT, self.write_part, *arguments)
        if not total:
            self.send([vp], key, None)
        self.schedule(vp, URGENT, self.leave_block, sweep, block, end, lanes, report, needs=[key])
        return flops

    @task_action("leave")
    def leave_block(
        self, vp: int, sweep: str, block: int, end: int, lanes: int, report: object
    ) -> None:
        """Report a block whose writes have all arrived, and go on to the next one of its lane."""
        self.take(vp, ("written", sweep))
        earlier = list(self.sweeps.values())[: list(self.sweeps).index(sweep)]
        self.call.report(sum(other.blocks.count for other in earlier) + block, report)
        if block + 1 < end:
            self._continue_lane(sweep, block + 1, end, lanes)

    def _part(self, vp: int, matrix: str, bounds: Sequence[int]) -> Array:
        top, bottom, left, right = bounds
        return self.matrices[matrix][vp][top:bottom, left:right]

    @task_action("write")
    def write_part(
        self,
        vp: int,
        matrix: str,
        bounds: Sequence[int],
        values: Array,
        writer: int,
        key: Hashable,
        total: int,
    ) -> None:
        """Store values in a supertile, and count them towards the `total` that `writer` sent."""
        self._part(vp, matrix, bounds)[:] = values
        self.count(writer, key, values.size, total)

    def fetch(self, vp: int, matrix: str, rows: range, columns: range) -> list[Hashable]:
        """Ask for a rectangle of a matrix to be sent to `vp`, and return the keys of its parts."""
        keys: list[Hashable] = []
        for source, bounds, _ in _overlaps(self.matrices[matrix].grid, rows, columns):
            self.schedule_remote(source, URGENT, self.send_part, matrix, bounds, vp)
            keys.append((matrix, source))
        return keys

    @task_action("send")
    def send_part(self, vp: int, matrix: str, bounds: Sequence[int], reader: int) -> None:
        self.send([reader], (matrix, vp), self._part(vp, matrix, bounds))

    def assemble(self, vp: int, matrix: str, rows: range, columns: range, out: Array) -> None:
        """Copy the parts that `fetch` asked for into `out`."""
        for source, _, index in _overlaps(self.matrices[matrix].grid, rows, columns):
            out[index] = self.take(vp, (matrix, source))
