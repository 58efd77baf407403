"""Distributed right-looking LU factorisation, written as dataflow tasks.

In step k, the supertiles of tile column k are factored into a *panel* of L. Each supertile to the
right is then updated with the part of the panel that lies in its own band. Every supertile takes
the steps in order, but there is no barrier, so different supertiles may be in different steps.

If the remaining rows all lie in one band, LAPACK factors the panel with partial pivoting. If they
lie in several, the pivots are chosen by tournament pivoting, as in communication-avoiding LU
(CALU), and rows must be swapped between bands. The tasks of a step are:

    bands left   in the panel (j = k)    to its right (j > k)
    one          factor_panel            update
    several      select_candidates,      exchange_rows,
                 select_pivots*,         solve_u_tile*,
                 apply_pivots            update
    (* only in the band of the diagonal tile)

A supertile's tile in tile row k is called its *top*. Pivot rows from below are swapped into the
top, and the rows that they push out are *displaced*. The inputs that tasks send have these keys:

    "sums"       a supertile's column sums, for the norm of the matrix
    "nominees"   a band's candidate pivot rows
    "pivots"     the chosen swaps, with the panel's top after and before them
    "panel"      the swaps, and one band's part of the finished panel
    "winners"    pivot rows on their way to the top
    "evicted"    displaced rows on their way from the top
    "top"        a finished tile of U
    "room"       permission to make the next panel (flow control)

Swaps are not applied to earlier panels, so a finished panel never changes. Solves apply each step's
swaps in turn instead. docs/design/linalg.md gives the reasons for the design.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from phoenix._api.messaging import progress
from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Action, Dataflow, Priority, task_action
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles, snapshot, warm_buffer

# The look-ahead depth: this many tile columns after the current panel are updated and factored
# before the rest. Each costs a narrow and therefore slow product. A 2-D layout looks further ahead,
# because its panels take more messages to make.
LOOK_AHEAD, LOOK_AHEAD_2D = 1, 2
# The peers that hold the next panels are on the critical path. This many of them are sent a panel
# directly, so that they do not wait at the bottom of a broadcast tree.
DIRECT_PEERS = 4

# Writes the matrix's values into the factors' supertile at a vp, in place of a plain copy.
Filler: TypeAlias = Callable[[int, Array], None]


class Outcome(NamedTuple):
    """What a factorisation tells every peer."""

    swaps: list[Array]  # of each step
    norm: float  # the 1-norm of the matrix
    rhs: Array  # inv(L) P rhs
    # The largest ratio of the 1-norm of a column of U to that of the same column of the matrix.
    # Steps that the first release did are not counted, so it may be 0.
    growth: float


class LUFactorization(Dataflow):
    """Factors the matrix `source` into `factors`, which may be the same storage.

    `rhs` holds a few right-hand sides, or none. They are appended to the last tile column, so the
    factorisation also does their forward substitution at almost no cost.
    """

    def __init__(
        self, source: LocalTiles, factors: LocalTiles, rhs: Array, fill: Filler | None = None
    ) -> None:
        super().__init__(None if factors is source else factors)
        self.source, self.tiles, self.grid = source, factors, factors.grid
        self.rhs, self.fill = rhs, fill
        self.steps = self.grid.tile_columns
        self.window = factors.window
        self.look_ahead = LOOK_AHEAD if self.grid.bands == 1 else LOOK_AHEAD_2D
        self._swap_plans: dict[int, SwapPlan] = {}

    async def factorize(self, arguments: tuple[object, ...]) -> Outcome:
        """Run the job-wide call."""
        self.tiles.spares_in_use = self.rhs.shape[1]
        try:
            reports = await self.perform("lu_factor", arguments, self.steps + self.grid.bands)
        finally:
            self.tiles.spares_in_use = 0
        steps = reports[: self.steps]
        return Outcome(
            swaps=[step[0] for step in steps],
            norm=max(step[1] for step in steps),
            rhs=self.grid.in_row_order(reports[self.steps :]),
            growth=max((step[2] for step in steps if len(step) > 2), default=0.0),
        )

    def start(self, vps: VpSet) -> None:
        grid = self.grid
        self.units = len(grid.supertiles)
        self.active_bands = [grid.bands_from(step) for step in range(self.steps)]
        supertiles = grid.supertiles_in(vps)
        for vp in supertiles:
            self.schedule(vp, self._priority(vp, 0, brief=True), self.load)
        if supertiles and grid.diagonal(0) not in vps:
            # This peer is idle until the first panel comes, so it prepares the memory to receive
            # it.
            warm_buffer(len(self.tiles[supertiles[0]]) * grid.width(0) * self.tiles.dtype.itemsize)

    def _priority(self, vp: int, step: int, *, brief: bool = False) -> Priority:
        """The priority of a supertile's task in `step`. Lower tuples run first.

        Columns within the look-ahead come first, from left to right. Other tasks run oldest step
        first. A `brief` task is a short one that other peers wait for, so it runs ahead of the long
        updates.
        """
        j = self.grid.supertiles[vp][1]
        if j - step <= self.look_ahead:
            return (j - self.look_ahead, 0, j)
        return (step - 1, 1, j) if brief and step else (step, 2 - brief, j)

    def _schedule_step(self, vp: int, step: int) -> None:
        """Schedule a supertile's first task of `step`, or finish it if it has no rows left."""
        band, j = self.grid.supertiles[vp]
        if band not in self.active_bands[step]:
            self._finish(vp)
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

    def _finish(self, vp: int) -> None:
        """Report a band's part of the right-hand sides, if this finished supertile carries them."""
        band, j = self.grid.supertiles[vp]
        if j == self.steps - 1:
            self.call.report(self.steps + band, self.tiles[vp][:, self.grid.width(j) :])

    @task_action("load")
    def load(self, vp: int) -> None:
        """Copy a supertile from the source, check that it is finite, and start it on step 0."""
        band, j = self.grid.supertiles[vp]
        supertile = self.tiles[vp][:, : self.grid.width(j)]
        if j == self.steps - 1:
            self.tiles[vp][:, supertile.shape[1] :] = self.rhs[self.grid.rows[band]]
        if self.fill:
            self.fill(vp, supertile)
        elif self.source is not self.tiles:
            supertile[:] = self.source[vp]
        sums = blas.column_sums(supertile)
        if not np.isfinite(sums).all() and not np.isfinite(supertile).all():
            row, column = np.argwhere(~np.isfinite(supertile))[0]
            raise ValueError(
                f"the matrix must not contain infs or NaNs, but has {supertile[row, column]} at "
                f"[{self.grid.rows[band][row]}, {j * self.grid.block + column}]"
            )
        self.send([self.grid.diagonal(j)], ("sums", band), sums)
        self._schedule_step(vp, 0)

    # Tasks in the panel.

    def _pivot_needs(self, step: int) -> list[Hashable]:
        """The inputs that the diagonal supertile must have before it chooses this step's pivots."""
        needs: list[Hashable] = [("sums", band) for band in range(self.grid.bands)]
        return [*needs, "room"] if step >= self.window else needs

    def _remaining(self, vp: int, step: int) -> Array:
        """A view of a supertile's rows from tile row `step` downwards."""
        return self.tiles[vp][self.grid.above[self.grid.supertiles[vp][0]][step] :]

    def _factor_flops(self, rows: int, width: int) -> float:
        pivots = min(rows, width)
        return blas.flops(pivots**2 * (max(rows, width) / 2 - pivots / 6), self.tiles.dtype)

    @task_action("factor_panel")
    def factor_panel(self, vp: int, step: int) -> float:
        """Factor a panel that lies in one supertile, with partial pivoting, and broadcast it."""
        panel = self._remaining(vp, step)
        swaps = blas.factor(panel)
        self._report_pivots(vp, step, swaps, panel)
        self._broadcast_panel(vp, step, swaps)
        self._finish(vp)
        return self._factor_flops(*panel.shape)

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
        self._report_pivots(vp, step, swaps, rows)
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

    def _report_pivots(self, vp: int, step: int, swaps: Array, factored: Array) -> None:
        """Report a step's swaps and largest column sum, or raise if a pivot is zero or infinite."""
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

    def _broadcast_panel(self, vp: int, step: int, swaps: Array) -> None:
        """Send one band's part of a finished panel to the supertiles on its right."""
        if readers := self.grid.vps[self.grid.supertiles[vp][0]][step + 1 :]:
            # The panel never changes again, so only readers elsewhere need a copy.
            panel, held = self._remaining(vp, step), self.call.held
            self.send([each for each in readers if each in held], ("panel", step), (swaps, panel))
            if elsewhere := [each for each in readers if each not in held]:
                message = swaps, snapshot(panel)
                for group in self._broadcast_groups(elsewhere):
                    self.send(group, ("panel", step), message)

    def _broadcast_groups(self, readers: Sequence[int]) -> list[list[int]]:
        """Group `readers`: one group for each holder of the next panels, and one for the rest."""
        ownership = self.call.ownership
        by_holder: dict[int, list[int]] = {}
        for vp in readers:
            by_holder.setdefault(ownership.holder(vp), []).append(vp)
        groups = list(by_holder.values())
        return [*groups[:DIRECT_PEERS], [vp for group in groups[DIRECT_PEERS:] for vp in group]]

    # Tasks to the right of the panel.

    def _swap_plan(self, step: int, swaps: Array) -> SwapPlan:
        """Return the step's `SwapPlan`. The plans of recent steps are cached."""
        if step not in self._swap_plans:
            self._swap_plans.pop(step - self.window, None)
            self._swap_plans[step] = plan_swaps(self.grid, step, swaps)
        return self._swap_plans[step]

    def _batch(self, vp: int, action: Action, step: int) -> list[int]:
        """Return `vp` and claim the supertiles on its right that are ready for the same task.

        A supertile within the look-ahead is urgent, so it runs alone.
        """
        band, j = self.grid.supertiles[vp]
        if j - step <= self.look_ahead:
            return [vp]
        most = self.tiles.batch_size(len(self._remaining(vp, step)))
        return [vp, *self.claim(self.grid.vps[band][j + 1 :], action, step, most - 1)]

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

    @task_action("update")
    def update(self, first: int, step: int) -> float:
        """Apply a step's trailing update, `A -= L @ U`, to a batch of supertiles.

        Nearly all the flops are here. If only one band is left, the task first swaps the rows and
        solves for the tiles of U itself. Otherwise those tiles are already in place, or have
        arrived as inputs.
        """
        grid, block = self.grid, self.grid.block
        band = grid.supertiles[first][0]
        batch = self._batch(first, self.update, step)
        if len(batch) > 1:
            self.repack_after_move(self.tiles, lambda j: j - step)
        swaps, panel = self.read(first, ("panel", step))
        start, below = grid.above[band][step : step + 2]
        tops = None if band == grid.band_of[step] else self._take_u_tiles(batch, step, swaps)
        work = 0.0
        for columns, supertiles in self.tiles.joined(batch):
            top = supertiles[start:below] if tops is None else tops[:, columns]
            if len(self.active_bands[step]) == 1:
                blas.swap_rows(supertiles[start:], swaps)
                blas.solve_lower_wide(panel[:block], top)
                work += top.size * block / 2
            blas.add_product(supertiles[below:], panel[below - start :], top, -1)
            work += supertiles[below:].size * block
        for vp in batch:
            self.take(vp, ("panel", step))
            self._schedule_step(vp, step + 1)
        if step + self.window < self.steps:
            # Flow control: panel k + window is made only when every supertile has used panel k.
            # That bounds the memory of the panels that wait at a slow peer.
            readers = len(self.active_bands[step]) * (self.steps - step - 1)
            self.count(grid.diagonal(step + self.window), "room", len(batch), readers)
        return blas.flops(work, self.tiles.dtype)

    def _take_u_tiles(self, batch: list[int], step: int, swaps: Array) -> Array:
        """Store the displaced rows sent to `batch`, and return its tiles of U as one array."""
        if band_swaps := self._swap_plan(step, swaps).by_band.get(
            self.grid.supertiles[batch[0]][0]
        ):
            for vp in batch:
                self.tiles[vp][band_swaps.places] = self.take(vp, ("evicted", step))
        return blas.side_by_side([self.take(vp, ("top", step)) for vp in batch])


def _origins(swaps: Array) -> dict[int, int]:
    """Map each row position that `swaps` touch to the position that its row came from."""
    origins: dict[int, int] = {}
    for place, other in enumerate(swaps.tolist()):
        origins[place], origins[other] = origins.get(other, other), origins.get(place, place)
    return origins


def pivot_rows_of(swaps: Array) -> Array:
    """The original positions of the rows that LAPACK-style `swaps` bring to the top, in order."""
    origins = _origins(swaps)
    return np.array([origins[place] for place in range(len(swaps))])


def swaps_for(pivot_rows: Array) -> Array:
    """The LAPACK-style swaps that bring `pivot_rows` to the top. It inverts `pivot_rows_of`."""
    places: dict[int, int] = {}
    origins: dict[int, int] = {}
    swaps = []
    for place, row in enumerate(pivot_rows.tolist()):
        other, displaced = places.get(row, row), origins.get(place, place)
        places[displaced], origins[other] = other, displaced
        swaps.append(other)
    return np.array(swaps, np.intc)


@dataclass(frozen=True)
class BandSwaps:
    """The rows that one band swaps with the top in one step.

    The rows `places` of the band's supertile go to the rows `slots` of the top. They are replaced
    by the rows `displaced` of the top as it was before the step.
    """

    places: Array
    slots: Array
    displaced: Array


@dataclass(frozen=True)
class SwapPlan:
    """One step's row swaps, rearranged so that all bands can do their part at the same time.

    Pivot rows that are in the top already move from its rows `staying` to its rows `staying_slots`.
    """

    by_band: dict[int, BandSwaps]  # only the bands that have a pivot row below the top
    staying: Array
    staying_slots: Array


def plan_swaps(grid: TileGrid, step: int, swaps: Array) -> SwapPlan:
    """Turn a step's sequence of swaps, counted from the panel's first row, into a `SwapPlan`."""
    origins, pivot_rows = _origins(swaps), pivot_rows_of(swaps)
    rows = pivot_rows + step * grid.block
    below = pivot_rows >= len(swaps)
    bands = np.array(grid.band_of)[rows // grid.block]
    by_band = {}
    for band in np.unique(bands[below]).tolist():
        slots = np.flatnonzero(below & (bands == band))
        displaced = np.array([origins[place] for place in pivot_rows[slots].tolist()])
        by_band[band] = BandSwaps(np.searchsorted(grid.rows[band], rows[slots]), slots, displaced)
    return SwapPlan(by_band, pivot_rows[~below], np.flatnonzero(~below))
