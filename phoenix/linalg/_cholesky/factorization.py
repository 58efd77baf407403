"""Distributed right-looking Cholesky factorisation, written as dataflow tasks.

In step k, tile column k is factored from the diagonal down into a *panel* of L. Every tile (i, j)
with i >= j > k then loses the product of the panel's tile i and the adjoint of its tile j. So a
supertile reads two *parts* of the panel: that of its own band, and the one that holds tile j. Every
supertile takes the steps in order, but there is no barrier between them.

The work is always done in the lower triangle. For an upper factor, each tile above the diagonal is
first *mirrored* to its place below. Tile (k, j) of U is the adjoint of the panel's tile j, which
its supertile reads in step k anyway, so the factor needs no messages to get back.

The inputs that tasks send have these keys:

    "mirror"     a tile of the upper triangle, transposed
    "diagonal"   the factored diagonal tile
    "panel"      one band's part of a finished panel, without the diagonal tile
    "room"       permission to make the next panel (flow control)
    "columns"    a supertile's column sums, for the norm of the matrix
    "rows"       its row sums, which are the column sums of the triangle that is not stored

docs/design/cholesky.md gives the reasons for the design.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable

import numpy as np

from phoenix._api.messaging import progress
from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg._blas import Array
from phoenix.linalg._cholesky import kernels
from phoenix.linalg._dataflow import Dataflow, Priority, task_action
from phoenix.linalg._tiles import LocalTiles, snapshot
from phoenix.linalg._triangle_check import refuse_non_finite

# This many tile columns after the current panel are updated and factored before the rest.
_LOOK_AHEAD = 2
_AT_ONCE: Priority = (-_LOOK_AHEAD - 1,)


class CholeskyFactorization(Dataflow):
    """Factors one triangle of `source` into `factor`, which may be the same storage.

    The other triangle of `factor` becomes zero. The matrix is first multiplied by `2**exponent`,
    and with `measure` its 1-norm is computed after that.
    """

    def __init__(
        self,
        source: LocalTiles,
        factor: LocalTiles,
        *,
        lower: bool,
        check_finite: bool = True,
        exponent: int = 0,
        measure: bool = False,
    ) -> None:
        super().__init__(None if factor is source else factor)
        self.source, self.tiles, self.grid = source, factor, factor.grid
        self.lower, self.check_finite = lower, check_finite
        self.exponent, self.measure = exponent, measure
        self.steps, self.window = self.grid.tile_columns, factor.window
        self.units = len(self.grid.supertiles)
        # The numbers of each band's tile rows, in rising order.
        self.tile_rows: list[list[int]] = [[] for _ in range(self.grid.bands)]
        for i, band in enumerate(self.grid.band_of):
            self.tile_rows[band].append(i)
        self._updates: dict[int, int] = {}

    async def factorize(self) -> float:
        """Run the job-wide call. Return the norm, or 0 without `measure`."""
        options = self.lower, self.check_finite, self.exponent, self.measure
        arguments = (self.source.name, self.tiles.name, str(self.tiles.dtype), *options)
        norms = self.steps if self.measure else 0
        reports = await self.perform("cholesky", arguments, norms + len(self.grid.supertiles))
        return float(max(reports[:norms], default=0))

    def start(self, vps: VpSet) -> None:
        grid = self.grid
        for vp in grid.supertiles_in(vps):
            band, j = grid.supertiles[vp]
            mirrored = [] if self.lower else self._tile_rows_below(band, j)
            priority = min(self._priority(vp, 0), (0, 1, j))
            self.schedule(vp, priority, self.load, needs=[("mirror", i) for i in mirrored])
            if j < self.window:
                self._request_mirrors(band, j)
            if self.measure and vp == grid.diagonal(j):
                self.schedule(vp, _AT_ONCE, self.report_norm, needs=self._sums_of(j))

    # Which supertiles take part in a step, and when.

    def _tile_rows_below(self, band: int, j: int) -> list[int]:
        return self.tile_rows[band][bisect_right(self.tile_rows[band], j) :]

    def _reaches_diagonal(self, band: int, j: int) -> bool:
        """Whether a supertile has a tile on or below the diagonal."""
        above = self.grid.above[band]
        return above[j] < above[-1]

    def _is_updated(self, band: int, j: int, step: int) -> bool:
        """Whether a supertile on the right of the panel has work to do in `step`."""
        return self._reaches_diagonal(band, j) or (
            not self.lower and band == self.grid.band_of[step]
        )

    def _updates_in(self, step: int) -> int:
        """The number of supertiles that are updated in `step`."""
        if step not in self._updates:
            bands, columns = range(self.grid.bands), range(step + 1, self.steps)
            self._updates[step] = sum(self._is_updated(b, j, step) for b in bands for j in columns)
        return self._updates[step]

    def _parts_read(self, vp: int, step: int) -> set[Hashable]:
        """The keys of the one or two parts of a panel that update a supertile."""
        band, j = self.grid.supertiles[vp]
        own = [band] if self._reaches_diagonal(band, j) else []
        return {("panel", step, each) for each in (self.grid.band_of[j], *own)}

    def _readers(self, part: int, step: int) -> list[int]:
        """The vps that read the band `part` of a panel, from left to right."""
        grid = self.grid
        return [
            grid.vps[band][j]
            for j in range(step + 1, self.steps)
            for band in (range(grid.bands) if grid.band_of[j] == part else [part])
            if self._reaches_diagonal(part, j) and self._is_updated(band, j, step)
        ]

    def _priority(self, vp: int, step: int) -> Priority:
        """Columns within the look-ahead come first, and the other updates oldest step first."""
        j = self.grid.supertiles[vp][1]
        return (j - _LOOK_AHEAD, 0, j) if j - step <= _LOOK_AHEAD else (step, 2, j)

    def _schedule_from(self, vp: int, step: int) -> None:
        """Schedule a supertile's next task, in `step` or later, or report that it is finished."""
        band, j = self.grid.supertiles[vp]
        if not self._reaches_diagonal(band, j):
            # All that is left for this supertile is to write its tiles of U.
            rows = self.tile_rows[band]
            if self.lower or (index := bisect_left(rows, step)) == len(rows):
                self.call.report(vp, None)
                return
            step = rows[index]
        priority = self._priority(vp, step)
        if step < j:
            self.schedule(vp, priority, self.update, step, needs=self._parts_read(vp, step))
        elif vp == self.grid.diagonal(j):
            needs = ["room"] if step >= self.window else []
            self.schedule(vp, priority, self.factor_diagonal, needs=needs)
        else:
            self.schedule(vp, priority, self.finish_panel, needs=["diagonal"])

    def _rows_of(self, i: int) -> slice:
        """Where tile row `i` lies in the supertiles of its band."""
        above = self.grid.above[self.grid.band_of[i]]
        return slice(above[i], above[i + 1])

    # Tasks that put the matrix in the lower triangle.

    def _request_mirrors(self, band: int, j: int) -> None:
        """Have the tiles of the upper triangle sent whose mirror images lie in a supertile."""
        if not self.lower:
            holders = self.grid.vps[self.grid.band_of[j]]
            for i in self._tile_rows_below(band, j):
                self.schedule_remote(holders[i], _AT_ONCE, self.send_mirror, j)

    @task_action("mirror")
    def send_mirror(self, vp: int, i: int) -> None:
        """Send the transpose of this supertile's tile in tile row `i` to its place below."""
        grid, j = self.grid, self.grid.supertiles[vp][1]
        target, tile = grid.vps[grid.band_of[j]][i], self.source[vp][self._rows_of(i)].T
        # The tile is not overwritten until its target has read it, so a view is safe here.
        self.send([target], ("mirror", j), tile if target in self.call.held else snapshot(tile))

    @task_action("load")
    def load(self, vp: int) -> None:
        """Fill a supertile from the diagonal down, check it, and start it on step 0."""
        grid, supertile = self.grid, self.tiles[vp]
        band, j = grid.supertiles[vp]
        start, below = grid.above[band][j : j + 2]
        if not self.lower:
            for i in self._tile_rows_below(band, j):
                supertile[self._rows_of(i)] = self.take(vp, ("mirror", i))
            if j + self.window < self.steps:
                # Flow control: only a window of tile columns is on its way at any time.
                self._request_mirrors(band, j + self.window)
        elif self.source is self.tiles:
            supertile[:start] = 0
        else:
            supertile[below:] = self.source[vp][below:]
        tile = supertile[start:below]
        if tile.size:
            original = self.source[vp][start:below]
            tile[:] = np.triu(original.T).T if self.lower else np.triu(original).T
        values = supertile[start:]
        if self.check_finite:
            rows = grid.rows[band][start:]
            refuse_non_finite(values, rows, j * grid.block, "the matrix", transposed=not self.lower)
        if self.tiles.dtype.kind == "c":
            np.fill_diagonal(tile, tile.diagonal().real)
            if not self.lower:
                np.conjugate(values, out=values)
        blas.scale(values, self.exponent)
        if self.measure and values.size:
            self._send_sums(band, j, values)
        self._schedule_from(vp, 0)

    # The norm. Column c of the whole matrix is made of column c and row c of the lower triangle.

    def _send_sums(self, band: int, j: int, values: Array) -> None:
        grid = self.grid
        down, along = kernels.magnitude_sums(values)
        if band == grid.band_of[j]:
            down += along[: len(down)] - np.abs(values.diagonal())
        self.send([grid.diagonal(j)], ("columns", band), down)
        readers = [grid.diagonal(i) for i in self._tile_rows_below(band, j)]
        self.send(readers, ("rows", j), along)

    def _sums_of(self, j: int) -> list[tuple[str, int]]:
        """The keys of the sums that make up those of tile column `j`."""
        columns = [("columns", band) for band in self.grid.bands_from(j)]
        return columns + [("rows", k) for k in range(j)]

    @task_action("norm")
    def report_norm(self, vp: int) -> None:
        """Report the largest sum of magnitudes in a tile column of the whole matrix."""
        band, j = self.grid.supertiles[vp]
        total = np.zeros(self.grid.width(j))
        for kind, number in self._sums_of(j):
            sums = self.take(vp, (kind, number))
            first = (
                0 if kind == "columns" else self._rows_of(j).start - self.grid.above[band][number]
            )
            with np.errstate(over="ignore"):
                total += sums[first : first + len(total)]
        self.call.report(j, float(total.max()))

    # Tasks in the panel.

    @task_action("factor")
    def factor_diagonal(self, vp: int) -> float:
        """Factor a diagonal tile, and send it to the supertiles of its panel."""
        grid, step = self.grid, self.grid.supertiles[vp][1]
        tile, span = self.tiles[vp][self._rows_of(step)], grid.span(step)
        if failed := kernels.factor_tile(tile):
            raise np.linalg.LinAlgError(
                f"{span.start + failed}-th leading minor of the array is not positive definite"
            )
        column = [grid.vps[band][step] for band in grid.bands_from(step)]
        self.send(column, "diagonal", factored := snapshot(tile))
        if not self.lower:
            kernels.copy_conjugate(tile, factored.T)
        self.schedule(vp, self._priority(vp, step), self.finish_panel, needs=["diagonal"])
        size = grid.shape[0]
        progress(size**3 - (size - span.stop) ** 3, size**3)
        return blas.flops(len(tile) ** 3 / 6, tile.dtype)

    @task_action("divide")
    def finish_panel(self, vp: int) -> float:
        """Divide one band's part of a panel by the diagonal tile, and broadcast it."""
        band, step = self.grid.supertiles[vp]
        part = self.tiles[vp][self.grid.above[band][step + 1] :]
        kernels.divide_by_adjoint(part, self.take(vp, "diagonal"))
        if part.size:
            self._broadcast(part, band, step)
            if not self.lower:
                part[:] = 0
        self.call.report(vp, None)
        return blas.flops(part.size * part.shape[1] / 2, part.dtype)

    def _broadcast(self, part: Array, band: int, step: int) -> None:
        """Send a part of a panel: directly to the peer that needs it first, and then by tree."""
        key, by_holder = ("panel", step, band), self.by_holder(self._readers(band, step))
        local, groups = by_holder.pop(self.call.me, []), list(by_holder.values())
        # A lower factor never changes again, so only readers elsewhere need a copy of it.
        copy = snapshot(part) if groups or not self.lower else part
        self.send(local, key, part if self.lower else copy)
        if groups:
            self.send(groups[0], key, copy)
            self.send([vp for group in groups[1:] for vp in group], key, copy)

    # Tasks to the right of the panel.

    def _batch(self, vp: int, step: int) -> list[int]:
        """Return `vp`, and unless it is urgent, claim those on its right that are ready too."""
        band, j = self.grid.supertiles[vp]
        if j - step <= _LOOK_AHEAD:
            return [vp]
        above = self.grid.above[band]
        most = self.tiles.batch_size(max(1, above[-1] - above[j]))
        return [vp, *self.claim(self.grid.vps[band][j + 1 :], self.update, step, most - 1)]

    def _panel_tile(self, vp: int, step: int) -> Array:
        """The panel's tile in the tile row that has the number of this supertile's tile column."""
        j = self.grid.supertiles[vp][1]
        band = self.grid.band_of[j]
        first = self._rows_of(j).start - self.grid.above[band][step + 1]
        tile: Array = self.read(vp, ("panel", step, band))[first : first + self.grid.width(j)]
        return tile

    @task_action("update")
    def update(self, first: int, step: int) -> float:
        """Apply a step's trailing update to a batch of supertiles. Nearly all flops are here."""
        grid, batch = self.grid, self._batch(first, step)
        if len(batch) > 1:
            self.repack_after_move(self.tiles, lambda j: j - step)
        tiles = kernels.stacked([self._panel_tile(vp, step) for vp in batch])
        work = 0.0
        for columns, supertiles in self.tiles.joined(batch):
            vps = batch[columns.start // grid.block : -(-columns.stop // grid.block)]
            if not self.lower and grid.supertiles[first][0] == grid.band_of[step]:
                kernels.copy_conjugate(supertiles[self._rows_of(step)], tiles[columns].T)
            work += self._subtract(vps, step, supertiles, tiles[columns])
        for vp in batch:
            for key in self._parts_read(vp, step):
                self.take(vp, key)
            self._schedule_from(vp, step + 1)
        if step + self.window < self.steps:
            # Flow control: panel k + window is made only when every supertile has used panel k.
            maker = grid.diagonal(step + self.window)
            self.count(maker, "room", len(batch), self._updates_in(step))
        return blas.flops(work, self.tiles.dtype)

    def _subtract(self, vps: list[int], step: int, supertiles: Array, tiles: Array) -> float:
        """Update the adjacent supertiles at `vps`, given their stacked `_panel_tile`s.

        Return the number of multiplications.
        """
        grid, block = self.grid, self.grid.block
        band, leftmost = grid.supertiles[vps[0]]
        if not self._reaches_diagonal(band, leftmost):
            return 0
        above, part = grid.above[band], self.read(vps[0], ("panel", step, band))
        tops, elements = [], 0.0
        for index, j in enumerate(grid.supertiles[vp][1] for vp in vps):
            columns = slice(index * block, (index + 1) * block)
            if grid.band_of[j] == band:
                kernels.subtract_square(supertiles[self._rows_of(j), columns], tiles[columns])
            tops.append(above[j + 1] - above[step + 1])
            elements += (above[-1] - (above[j] + above[j + 1]) / 2) * grid.width(j)
        kernels.subtract_staircase(supertiles[above[step + 1] :], part, tiles, tops, block)
        return elements * block
