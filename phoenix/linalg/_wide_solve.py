"""Substitution for a wide matrix of right-hand sides, which stay put while the factors travel.

A chunk that visits every diagonal supertile is sent once for each stage. With many chunks it is far
cheaper to leave each at a *home* vp, and to broadcast the stage's *panel*: the part of its tile
column that lies in the triangle. A peer then takes its chunks through a stage in large products.

If the solution has one band, a chunk is one of its supertiles and is solved in place. Otherwise the
chunk is gathered at one supertile of its tile column, and scattered again after the last stage.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg import _condition as condition
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import task_action
from phoenix.linalg._tiles import LocalTiles, snapshot
from phoenix.linalg._triangular_solve import Substitution

# With fewer chunks than this, too few peers would have one to work on.
_FEWEST_CHUNKS = 3


class WideSubstitution(Substitution):
    """A `Substitution` that broadcasts the factors if `b` is a wide matrix.

    It makes the same reports, and it can resume the tasks of a plain `Substitution`.
    """

    @property
    def _solution(self) -> LocalTiles:
        assert self.output is not None
        return self.output

    @cached_property
    def _homes(self) -> list[int]:
        """The home vp of each chunk."""
        grid = self._solution.grid
        return [grid.vps[chunk % grid.bands][chunk] for chunk in range(self.chunks)]

    def start(self, vps: VpSet) -> None:
        if self.output is None or self.chunks < _FEWEST_CHUNKS:
            super().start(vps)
            return
        grid, window = self.output.grid, self.factors.window
        self.units = self.chunks
        for vp in grid.supertiles_in(vps):
            self.schedule(vp, (-1,), self.send_home)
            if vp == self._homes[grid.supertiles[vp][1]]:
                needs = [("b", band) for band in range(grid.bands)]
                self.schedule(vp, (-2,), self.gather_chunk, needs=needs)
        for stage in range(self.first_stage, self.last_stage + 1):
            if (vp := self.grid.diagonal(self._step(stage)[0])) in vps:
                room = [("room", stage)] if stage >= self.first_stage + window else []
                self.schedule(vp, (-3, stage), self.request_panel, stage, window, needs=room)

    # Tasks at the factors.

    def _panel_rows(self, stage: int) -> slice:
        """The matrix rows of a stage's panel, which include those of the diagonal tile."""
        step, sweep = self._step(stage)
        span = self.grid.span(step)
        return slice(span.start, self.grid.shape[0]) if sweep.lower else slice(0, span.stop)

    @task_action("request_panel")
    def request_panel(self, vp: int, stage: int, window: int) -> None:
        """Have the other bands send their parts of a stage's panel to its diagonal supertile."""
        own, step = self.grid.supertiles[vp]
        others = [band for band, _ in self._bands(stage) if band != own]
        for band in others:
            self.schedule_remote(self.grid.vps[band][step], (-3, stage), self.send_part, stage)
        needs = [("part", stage, band) for band in others]
        self.schedule(vp, (-3, stage), self.broadcast_panel, stage, window, needs=needs)

    @task_action("send_part")
    def send_part(self, vp: int, stage: int) -> None:
        band, step = self.grid.supertiles[vp]
        part, target = self.factors[vp][self._triangle_rows(band, stage)], self.grid.diagonal(step)
        self.send(
            [target], ("part", stage, band), part if target in self.call.held else snapshot(part)
        )

    @task_action("broadcast_panel")
    def broadcast_panel(self, vp: int, stage: int, window: int) -> None:
        """Put a stage's panel together, and send it to every chunk."""
        (own, step), rows = self.grid.supertiles[vp], self._panel_rows(stage)
        if self.grid.bands == 1:
            panel = self.factors[vp][rows]
            if not all(home in self.call.held for home in self._homes):
                panel = snapshot(panel)
        else:
            tile, span = self._diagonal_tile(step), self.grid.span(step)
            panel = np.empty((rows.stop - rows.start, len(tile)), tile.dtype, order="F")
            panel[span.start - rows.start : span.stop - rows.start] = tile
            for band, numbers in self._bands(stage):
                if band == own:
                    part = self.factors[vp][self._triangle_rows(band, stage)]
                else:
                    part = self.take(vp, ("part", stage, band))
                _put_rows(panel, numbers - rows.start, part)
        self.send(self._homes, ("panel", stage), (panel, window))

    # Tasks at the right-hand sides.

    @task_action("send_home")
    def send_home(self, vp: int) -> None:
        assert isinstance(self.b, LocalTiles)
        band, chunk = self.b.grid.supertiles[vp]
        self.send([self._homes[chunk]], ("b", band), self.b[vp])

    @task_action("gather_chunk")
    def gather_chunk(self, vp: int) -> None:
        """Make the working copy of a chunk. The home of the first chunk also keeps the probe."""
        grid = self._solution.grid
        chunk, size = grid.supertiles[vp][1], grid.shape[0]
        if grid.bands == 1:
            x = self._solution[vp]
        else:
            x = np.empty((size, grid.width(chunk)), self.dtype, order="F")
            self.send([vp], "chunk", x)
        for band, numbers in enumerate(grid.rows):
            _put_rows(x, numbers, self.take(vp, ("b", band)))
        self._prepare(x)
        if self._has_probe(chunk):
            self.send([vp], "probe", condition.probe(size).astype(self.dtype)[:, None])
        self._schedule_stage(vp, self.first_stage)

    def _schedule_stage(self, vp: int, stage: int) -> None:
        chunk = self._solution.grid.supertiles[vp][1]
        self.schedule(vp, (stage, chunk), self.apply_panel, stage, needs=[("panel", stage)])

    def _working_arrays(self, batch: list[int]) -> Iterator[Array]:
        """The chunks at `batch`, as the fewest arrays possible, and the probe if it is there."""
        if self._solution.grid.bands == 1:
            yield from (x for _, x in self._solution.joined(batch))
        else:
            yield from (self.read(vp, "chunk") for vp in batch)
        if self.probe and self._homes[0] in batch:
            yield self.read(self._homes[0], "probe")

    @task_action("apply_panel")
    def apply_panel(self, first: int, stage: int) -> float:
        """Take a batch of chunks through a stage."""
        (step, sweep), rows = self._step(stage), self._panel_rows(stage)
        panel, window = self.read(first, ("panel", stage))
        on_right = self._homes[self._solution.grid.supertiles[first][1] + 1 :]
        most = self._solution.batch_size(len(panel))
        batch = [first, *self.claim(on_right, self.apply_panel, stage, most - 1)]
        if self._solution.grid.bands == 1:
            self.repack_after_move(self._solution, lambda _: self.last_stage - stage)
        span, width = self.grid.span(step), panel.shape[1]
        if sweep.lower:
            tile, rest, others = panel[:width], panel[width:], slice(span.stop, rows.stop)
        else:
            tile, rest, others = panel[-width:], panel[:-width], slice(0, span.start)
        columns = 0
        for x in self._working_arrays(batch):
            if sweep.is_flipped:
                sweep.add_product(x[span], rest, x[others], -1)
            self._solve_tile(tile, stage, x)
            if not sweep.is_flipped:
                sweep.add_product(x[others], rest, x[span], -1)
            columns += x.shape[1]
        for vp in batch:
            self.take(vp, ("panel", stage))
            if stage < self.last_stage:
                self._schedule_stage(vp, stage + 1)
            else:
                self._finish(vp)
        if (later := stage + window) <= self.last_stage:
            # Flow control: a panel is sent only when every chunk has used the one a window earlier.
            maker = self.grid.diagonal(self._step(later)[0])
            self.count(maker, ("room", later), len(batch), self.chunks)
        return blas.flops(columns * (rest.size + tile.size / 2), self.dtype)

    def _finish(self, vp: int) -> None:
        """Report on a solved chunk, or send it to the supertiles that will."""
        chunk = self._solution.grid.supertiles[vp][1]
        if self._has_probe(chunk):
            self.call.report(0, condition.norm(self.take(vp, "probe")))
        if self._solution.grid.bands == 1:
            self.call.report(vp, bool(np.isfinite(self._solution[vp]).all()))
        else:
            self._send_to_output(chunk, self.take(vp, "chunk"))


def _put_rows(target: Array, numbers: Array, values: Array) -> None:
    """`target[numbers] = values`, by one fast copy for each run of consecutive numbers."""
    starts = [0, *np.flatnonzero(np.diff(numbers) != 1) + 1]
    for start, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
        target[numbers[start] : numbers[start] + end - start] = values[start:end]
