"""LU factorisation, as tasks of the cells. docs/design/linalg.md explains the design.

In step k, the cells of tile column k become a *panel* of L, and each cell to their right is updated
by the part of the panel in its own band. A cell takes the steps in order; nothing else is ordered.

                       panel (j = k)                  to its right (j > k)
    one band is left   factor_panel                   update
    several are        nominate, elect*, eliminate    exchange, solve_top*, update
                                                      (* only in the band of the diagonal tile)

Swaps are not applied to earlier panels, which therefore never change: solves replay them in turn.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from phoenix._api.messaging import progress
from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg._blas import Array
from phoenix.linalg._flow import Action, Flow, Priority, task_action
from phoenix.linalg._pivots import Exchange, plan_exchange, swaps_for, winners_of
from phoenix.linalg._tiles import Tiles, snapshot, warm_buffer

# This many columns after the current panel are brought up to date, and factored, before the rest.
# Each is a narrow and so a slow product, but a panel that spans bands takes more messages to make.
LOOK_AHEAD, LOOK_AHEAD_2D = 1, 2
# The holders of the next panels are on the critical path, so this many are not left to wait for a
# panel at the bottom of a broadcast's tree.
DIRECT_PEERS = 4


class Factorization(Flow):
    """Factors `source` into `factors`, which may be the same.

    `riders` are a few right-hand sides. As extra columns of the last cells they are solved with L
    at almost no cost.
    """

    def __init__(self, source: Tiles, factors: Tiles, riders: Array) -> None:
        super().__init__(None if factors is source else factors)
        self.source, self.tiles, self.grid = source, factors, factors.grid
        self.riders = riders
        self.steps = self.grid.tile_columns
        self.window = factors.window
        self.look_ahead = LOOK_AHEAD if self.grid.bands == 1 else LOOK_AHEAD_2D
        self._exchanges: dict[int, Exchange] = {}

    async def outcome(self, arguments: tuple[object, ...]) -> tuple[list[Array], float, Array]:
        """The swaps of each step, the 1-norm of the matrix, and what became of the riders."""
        self.tiles.spares_in_use = self.riders.shape[1]
        try:
            reports = await self.perform("lu_factor", arguments, self.steps + self.grid.bands)
        finally:
            self.tiles.spares_in_use = 0
        swaps, norms = zip(*reports[: self.steps], strict=True)
        return list(swaps), max(norms), self.grid.in_row_order(reports[self.steps :])

    def start(self, vps: VpSet) -> None:
        grid = self.grid
        self.units = len(grid.cells)
        self.active = [grid.bands_from(step) for step in range(self.steps)]
        cells = grid.cells_in(vps)
        for vp in cells:
            self.schedule(vp, self._priority(vp, 0, brief=True), self.load)
        if cells and grid.diagonal(0) not in vps:
            # This peer would only wait for the first panel, and then for pages to receive it in.
            warm_buffer(len(self.tiles[cells[0]]) * grid.width(0) * self.tiles.dtype.itemsize)

    def _priority(self, vp: int, step: int, *, brief: bool = False) -> Priority:
        """Columns near the panel first, then brief tasks that others wait for, then by step."""
        j = self.grid.cells[vp][1]
        if j - step <= self.look_ahead:
            return (j - self.look_ahead, 0, j)
        return (step - 1, 1, j) if brief and step else (step, 2 - brief, j)

    def _enter(self, vp: int, step: int) -> None:
        band, j = self.grid.cells[vp]
        if band not in self.active[step]:
            self._finish(vp)
            return
        alone = len(self.active[step]) == 1
        priority = self._priority(vp, step, brief=not alone)
        if j > step:
            action = self.update if alone else self.exchange
            self.schedule(vp, priority, action, step, needs=[("panel", step)])
        elif alone:
            self.schedule(vp, priority, self.factor_panel, step, needs=self._pivot_needs(step))
        else:
            self.schedule(vp, priority, self.nominate, step)

    def _finish(self, vp: int) -> None:
        band, j = self.grid.cells[vp]
        if j == self.steps - 1:
            self.call.report(self.steps + band, self.tiles[vp][:, self.grid.width(j) :])

    @task_action("load")
    def load(self, vp: int) -> None:
        band, j = self.grid.cells[vp]
        cell = self.tiles[vp][:, : self.grid.width(j)]
        if j == self.steps - 1:
            self.tiles[vp][:, cell.shape[1] :] = self.riders[self.grid.rows[band]]
        if self.source is not self.tiles:
            cell[:] = self.source[vp]
        sums = blas.column_sums(cell)
        if not np.isfinite(sums).all() and not np.isfinite(cell).all():
            row, column = np.argwhere(~np.isfinite(cell))[0]
            raise ValueError(
                f"the matrix must not contain infs or NaNs, but has {cell[row, column]} at "
                f"[{self.grid.rows[band][row]}, {j * self.grid.block + column}]"
            )
        self.send([self.grid.diagonal(j)], ("sums", band), sums)
        self._enter(vp, 0)

    # The panel.

    def _pivot_needs(self, step: int) -> list[Hashable]:
        needs: list[Hashable] = [("sums", band) for band in range(self.grid.bands)]
        return [*needs, "room"] if step >= self.window else needs

    def _remaining(self, vp: int, step: int) -> Array:
        return self.tiles[vp][self.grid.above[self.grid.cells[vp][0]][step] :]

    def _factor_flops(self, rows: int, width: int) -> float:
        pivots = min(rows, width)
        return blas.flops(pivots**2 * (max(rows, width) / 2 - pivots / 6), self.tiles.dtype)

    @task_action("factor_panel")
    def factor_panel(self, vp: int, step: int) -> float:
        panel = self._remaining(vp, step)
        swaps = blas.factor(panel)
        self._report(vp, step, swaps, panel)
        self._publish(vp, step, swaps)
        self._finish(vp)
        return self._factor_flops(*panel.shape)

    @task_action("nominate")
    def nominate(self, vp: int, step: int) -> float:
        """Offer the rows that partial pivoting would choose from this band alone."""
        grid, panel = self.grid, self._remaining(vp, step)
        band, diagonal = grid.cells[vp][0], grid.diagonal(step)
        best = winners_of(blas.factor(snapshot(panel)))
        numbers = grid.rows[band][-len(panel) :][best] - step * grid.block
        self.send([diagonal], ("nominees", band), (numbers, panel[best]))
        priority = self._priority(vp, step)
        if vp == diagonal:
            needs = self._pivot_needs(step) + [("nominees", each) for each in self.active[step]]
            self.schedule(vp, priority, self.elect, step, needs=needs)
        self.schedule(vp, priority, self.eliminate, step, needs=["pivots"])
        return self._factor_flops(*panel.shape)

    @task_action("elect")
    def elect(self, vp: int, step: int) -> float:
        nominees = [self.take(vp, ("nominees", band)) for band in self.active[step]]
        numbers = np.concatenate([numbers for numbers, _ in nominees])
        rows = np.asfortranarray(np.concatenate([rows for _, rows in nominees]))
        swaps = swaps_for(numbers[winners_of(blas.factor(rows))])
        self._report(vp, step, swaps, rows)
        width = len(swaps)
        tops = (rows[:width].copy("F"), self._remaining(vp, step)[:width].copy("F"))
        column = [self.grid.vps[band][step] for band in self.active[step]]
        self.send(column, "pivots", (swaps, *tops))
        return self._factor_flops(*rows.shape)

    @task_action("eliminate")
    def eliminate(self, vp: int, step: int) -> float:
        swaps, new_top, old_top = self.take(vp, "pivots")
        if trade := self._exchange(step, swaps).trades.get(self.grid.cells[vp][0]):
            self.tiles[vp][trade.places] = old_top[trade.evicted]
        if vp == self.grid.diagonal(step):
            self._remaining(vp, step)[: len(swaps)] = new_top
        below = self._remaining(vp, step + 1)
        blas.divide_by_upper(below, new_top)
        self._publish(vp, step, swaps)
        return blas.flops(below.size * len(swaps) / 2, self.tiles.dtype)

    def _report(self, vp: int, step: int, swaps: Array, factored: Array) -> None:
        pivots, start = factored.diagonal(), step * self.grid.block
        if not pivots.all():
            column = start + np.flatnonzero(pivots == 0)[0]
            raise np.linalg.LinAlgError(f"the matrix is singular: column {column} has no pivot")
        if not np.isfinite(pivots).all():
            raise np.linalg.LinAlgError(
                f"the factors overflowed by column {start + len(pivots) - 1}; scale the matrix"
            )
        with np.errstate(over="ignore"):
            sums = np.sum([self.take(vp, ("sums", band)) for band in range(self.grid.bands)], 0)
        size = self.grid.shape[0]
        progress(size**3 - (size - start - len(swaps)) ** 3, size**3)
        self.call.report(step, (swaps, float(sums.max())))

    def _publish(self, vp: int, step: int, swaps: Array) -> None:
        if readers := self.grid.vps[self.grid.cells[vp][0]][step + 1 :]:
            # The panel never changes again, so only readers elsewhere need a copy.
            panel, held = self._remaining(vp, step), self.call.held
            self.send([each for each in readers if each in held], ("panel", step), (swaps, panel))
            if elsewhere := [each for each in readers if each not in held]:
                letter = swaps, snapshot(panel)
                for group in self._soonest_first(elsewhere):
                    self.send(group, ("panel", step), letter)

    def _soonest_first(self, readers: Sequence[int]) -> list[list[int]]:
        """The readers at each of the next panels' holders, and then all the others."""
        ownership = self.call.ownership
        by_holder: dict[int, list[int]] = {}
        for vp in readers:
            by_holder.setdefault(ownership.holder(vp), []).append(vp)
        groups = list(by_holder.values())
        return [*groups[:DIRECT_PEERS], [vp for group in groups[DIRECT_PEERS:] for vp in group]]

    # The cells to its right.

    def _exchange(self, step: int, swaps: Array) -> Exchange:
        if step not in self._exchanges:
            self._exchanges.pop(step - self.window, None)
            self._exchanges[step] = plan_exchange(self.grid, step, swaps)
        return self._exchanges[step]

    def _batch(self, vp: int, action: Action, step: int) -> list[int]:
        """`vp` and the cells to its right that can do the same now, unless it is urgent."""
        band, j = self.grid.cells[vp]
        if j - step <= self.look_ahead:
            return [vp]
        most = self.tiles.batch_cells(len(self._remaining(vp, step)))
        return [vp, *self.claim(self.grid.vps[band][j + 1 :], action, step, most - 1)]

    @task_action("exchange")
    def exchange(self, first: int, step: int) -> None:
        """Send winners to the top, and evicted rows from it, at the same time."""
        grid = self.grid
        band, top_band = grid.cells[first][0], grid.band_of[step]
        plan = self._exchange(step, self.read(first, ("panel", step))[0])
        own = plan.trades.get(band)
        for vp in self._batch(first, self.exchange, step):
            cell, j = self.tiles[vp], grid.cells[vp][1]
            if band != top_band:
                if own:
                    self.send([grid.vps[top_band][j]], ("winners", step, band), cell[own.places])
                needs = [("top", step), ("evicted", step)] if own else [("top", step)]
                self.schedule(vp, self._priority(vp, step), self.update, step, needs=needs)
                continue
            top = self._remaining(vp, step)[: grid.block]
            old_top = snapshot(top)
            top[plan.staying_slots] = old_top[plan.staying]
            if own:
                top[own.slots], cell[own.places] = cell[own.places], old_top[own.evicted]
            others = [other for other in plan.trades if other != band]
            for other in others:
                evicted = old_top[plan.trades[other].evicted]
                self.send([grid.vps[other][j]], ("evicted", step), evicted)
            priority = self._priority(vp, step, brief=True)
            winners = [("winners", step, other) for other in others]
            self.schedule(vp, priority, self.solve_top, step, needs=winners)

    @task_action("solve_top")
    def solve_top(self, first: int, step: int) -> float:
        """Make this step's tiles of U, and send each down its column."""
        grid = self.grid
        band = grid.cells[first][0]
        swaps, panel = self.read(first, ("panel", step))
        trades, columns = self._exchange(step, swaps).trades, 0
        for vp in self._batch(first, self.solve_top, step):
            top, j = self._remaining(vp, step)[: grid.block], grid.cells[vp][1]
            for other, trade in trades.items():
                if other != band:
                    top[trade.slots] = self.take(vp, ("winners", step, other))
            blas.solve_triangle(panel[: grid.block], top, lower=True)
            readers = [grid.vps[other][j] for other in self.active[step] if other != band]
            self.send(readers, ("top", step), snapshot(top))
            self.schedule(vp, self._priority(vp, step), self.update, step)
            columns += top.shape[1]
        return blas.flops(columns * grid.block**2 / 2, self.tiles.dtype)

    @task_action("update")
    def update(self, first: int, step: int) -> float:
        grid, block = self.grid, self.grid.block
        band = grid.cells[first][0]
        batch = self._batch(first, self.update, step)
        if len(batch) > 1:
            self.pack_arrivals(self.tiles, lambda j: j - step)
        swaps, panel = self.read(first, ("panel", step))
        start, below = grid.above[band][step : step + 2]
        tops = None if band == grid.band_of[step] else self._receive(batch, step, swaps)
        work = 0.0
        for columns, cells in self.tiles.joined(batch):
            top = cells[start:below] if tops is None else tops[:, columns]
            if len(self.active[step]) == 1:
                blas.swap_rows(cells[start:], swaps)
                blas.solve_lower_wide(panel[:block], top)
                work += top.size * block / 2
            blas.add_product(cells[below:], panel[below - start :], top, -1)
            work += cells[below:].size * block
        for vp in batch:
            self.take(vp, ("panel", step))
            self._enter(vp, step + 1)
        if step + self.window < self.steps:
            # A panel is made only when all have used an earlier one, so few are ever kept.
            readers = len(self.active[step]) * (self.steps - step - 1)
            self.count(grid.diagonal(step + self.window), "room", len(batch), readers)
        return blas.flops(work, self.tiles.dtype)

    def _receive(self, batch: list[int], step: int, swaps: Array) -> Array:
        """Put evicted rows in their places, and give the tiles of U side by side."""
        if trade := self._exchange(step, swaps).trades.get(self.grid.cells[batch[0]][0]):
            for vp in batch:
                self.tiles[vp][trade.places] = self.take(vp, ("evicted", step))
        return blas.side_by_side([self.take(vp, ("top", step)) for vp in batch])
