"""The tasks with which the first release factored a matrix of several bands.

They run only when a job resumes from a checkpoint that the first release took in such an LU. No
new factorisation schedules them. Each supertile goes through these tasks in a step, until only one
band has rows left and the tasks of `one_band.py` take over:

    in the panel (j = k)    select_candidates, select_pivots*, apply_pivots
    to its right (j > k)    exchange_rows, solve_u_tile*, update
    (* only in the band of the diagonal tile)
"""

import numpy as np

from phoenix.linalg import _blas as blas
from phoenix.linalg._bindings import Array
from phoenix.linalg._dataflow import task_action
from phoenix.linalg._lu.many_bands import ManyBandLU
from phoenix.linalg._lu.one_band import OneBandLU
from phoenix.linalg._lu.swaps import pivot_rows_of, swaps_for
from phoenix.linalg._tiles import snapshot


class CompatibleManyBandLU(ManyBandLU, OneBandLU):
    """A `ManyBandLU` that can also run the tasks which it finds in an old checkpoint."""

    def _schedule_step(self, vp: int, step: int) -> None:
        """Schedule a supertile's first task of `step`, or finish it if it has no rows left."""
        band, j = self.grid.supertiles[vp]
        if band not in self.active_bands[step]:
            self._report_rhs(vp)
            return
        alone = len(self.active_bands[step]) == 1
        priority = self._priority(vp, step, brief=not alone)
        if j > step:
            action = self.update if alone else self.exchange_rows
            self.schedule(vp, priority, action, step, needs=[("panel", step)])
        elif alone:
            self.schedule(vp, priority, self.factor_panel, step, needs=self._pivot_needs(step))
        else:
            self.schedule(vp, priority, self.select_candidates, step)

    @task_action("nominate")
    def select_candidates(self, vp: int, step: int) -> float:
        """Play the tournament's first round: pick the pivot rows of this band's part of the panel.

        A copy is factored only to learn which rows partial pivoting would choose. The original
        values of those rows go to the diagonal supertile.
        """
        grid, panel = self.grid, self._remaining(vp, step)
        band, diagonal = grid.supertiles[vp][0], grid.diagonal(step)
        best = pivot_rows_of(blas.factor(snapshot(panel)))
        numbers = grid.rows[band][-len(panel) :][best] - step * grid.block
        self.send([diagonal], ("nominees", band), (numbers, panel[best]))
        priority = self._priority(vp, step)
        if vp == diagonal:
            needs = self._pivot_needs(step) + [
                ("nominees", each) for each in self.active_bands[step]
            ]
            self.schedule(vp, priority, self.select_pivots, step, needs=needs)
        self.schedule(vp, priority, self.apply_pivots, step, needs=["pivots"])
        return self._factor_flops(*panel.shape)

    @task_action("elect")
    def select_pivots(self, vp: int, step: int) -> float:
        """Play the tournament's final round: factor all bands' candidates to choose the pivots.

        That also yields the factored diagonal tile. It is sent to the whole panel with the swaps
        and the old top, from which each band takes the displaced rows that it is due.
        """
        candidates = [self.take(vp, ("nominees", band)) for band in self.active_bands[step]]
        numbers = np.concatenate([numbers for numbers, _ in candidates])
        rows = np.asfortranarray(np.concatenate([rows for _, rows in candidates]))
        swaps = swaps_for(numbers[pivot_rows_of(blas.factor(rows))])
        self._check_pivots(step, rows)
        self.schedule(vp, self._last_priority(step), self.report_step, step, swaps)
        width = len(swaps)
        tops = (rows[:width].copy("F"), self._remaining(vp, step)[:width].copy("F"))
        column = [self.grid.vps[band][step] for band in self.active_bands[step]]
        self.send(column, "pivots", (swaps, *tops))
        return self._factor_flops(*rows.shape)

    @task_action("eliminate")
    def apply_pivots(self, vp: int, step: int) -> float:
        """Finish one band's part of the panel: swap its rows, divide by U, and broadcast it."""
        swaps, new_top, old_top = self.take(vp, "pivots")
        if band_swaps := self._swap_plan(step, swaps).by_band.get(self.grid.supertiles[vp][0]):
            self.tiles[vp][band_swaps.places] = old_top[band_swaps.displaced]
        if vp == self.grid.diagonal(step):
            self._remaining(vp, step)[: len(swaps)] = new_top
        below = self._remaining(vp, step + 1)
        blas.divide_by_upper(below, new_top)
        self._broadcast_panel(vp, step, swaps)
        return blas.flops(below.size * len(swaps) / 2, self.tiles.dtype)

    @task_action("exchange")
    def exchange_rows(self, first: int, step: int) -> None:
        """Start a step's row swaps in a batch of supertiles to the right of the panel.

        Each band sends its pivot rows to the band of the diagonal tile. At the same time that band
        sends out the displaced rows, and does the swaps that stay within it. Neither side waits for
        the other before it sends.
        """
        grid = self.grid
        band, top_band = grid.supertiles[first][0], grid.band_of[step]
        plan = self._swap_plan(step, self.read(first, ("panel", step))[0])
        own = plan.by_band.get(band)
        for vp in self._batch(first, self.exchange_rows, step):
            supertile, j = self.tiles[vp], grid.supertiles[vp][1]
            if band != top_band:
                if own:
                    self.send(
                        [grid.vps[top_band][j]], ("winners", step, band), supertile[own.places]
                    )
                needs = [("top", step), ("evicted", step)] if own else [("top", step)]
                self.schedule(vp, self._priority(vp, step), self.update, step, needs=needs)
                continue
            top = self._remaining(vp, step)[: grid.block]
            old_top = snapshot(top)
            top[plan.staying_slots] = old_top[plan.staying]
            if own:
                top[own.slots], supertile[own.places] = (
                    supertile[own.places],
                    old_top[own.displaced],
                )
            others = [other for other in plan.by_band if other != band]
            for other in others:
                displaced = old_top[plan.by_band[other].displaced]
                self.send([grid.vps[other][j]], ("evicted", step), displaced)
            priority = self._priority(vp, step, brief=True)
            pivot_rows = [("winners", step, other) for other in others]
            self.schedule(vp, priority, self.solve_u_tile, step, needs=pivot_rows)

    @task_action("solve_top")
    def solve_u_tile(self, first: int, step: int) -> float:
        """Put the pivot rows in the top, solve for a tile of U, and send it down the column."""
        grid = self.grid
        band = grid.supertiles[first][0]
        swaps, panel = self.read(first, ("panel", step))
        by_band, columns = self._swap_plan(step, swaps).by_band, 0
        for vp in self._batch(first, self.solve_u_tile, step):
            top, j = self._remaining(vp, step)[: grid.block], grid.supertiles[vp][1]
            for other, band_swaps in by_band.items():
                if other != band:
                    top[band_swaps.slots] = self.take(vp, ("winners", step, other))
            blas.solve_triangle(panel[: grid.block], top, lower=True)
            readers = [grid.vps[other][j] for other in self.active_bands[step] if other != band]
            self.send(readers, ("top", step), snapshot(top))
            self.schedule(vp, self._priority(vp, step), self.update, step)
            columns += top.shape[1]
        return blas.flops(columns * grid.block**2 / 2, self.tiles.dtype)

    def _apply_panel(self, batch: list[int], step: int, swaps: Array, panel: Array) -> float:
        """Update a batch of supertiles, whose tiles of U are in place or have arrived as inputs."""
        if len(self.active_bands[step]) == 1:
            return super()._apply_panel(batch, step, swaps, panel)
        band, work = self.grid.supertiles[batch[0]][0], 0.0
        start, below = self.grid.above[band][step : step + 2]
        tops = None if start < below else self._take_u_tiles(batch, step, swaps)
        for columns, supertiles in self.tiles.joined(batch):
            top = supertiles[start:below] if tops is None else tops[:, columns]
            blas.add_product(supertiles[below:], panel[below - start :], top, -1)
            work += supertiles[below:].size * self.grid.block
        return work

    def _take_u_tiles(self, batch: list[int], step: int, swaps: Array) -> Array:
        """Store the displaced rows sent to `batch`, and return its tiles of U as one array."""
        if band_swaps := self._swap_plan(step, swaps).by_band.get(
            self.grid.supertiles[batch[0]][0]
        ):
            for vp in batch:
                self.tiles[vp][band_swaps.places] = self.take(vp, ("evicted", step))
        return blas.side_by_side([self.take(vp, ("top", step)) for vp in batch])
