"""What the LU factorisation does in every layout: loading, ordering its tasks, and reporting.

The factorisation is right-looking. In step k, tile column k is factored into a *panel* of L. Each
supertile to the right is then updated with the part of the panel that lies in its own band. Every
supertile takes the steps in order, but there is no barrier, so different supertiles may be in
different steps. `one_band.py` and `many_bands.py` have the tasks of a step.

Swaps are not applied to earlier panels, so a finished panel never changes. Solves apply each step's
swaps in turn instead.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from phoenix._api.messaging import progress
from phoenix.linalg._bindings import Array
from phoenix.linalg._blas import flops
from phoenix.linalg._dataflow import Dataflow, Priority
from phoenix.linalg._lu import kernels
from phoenix.linalg._lu.swaps import SwapPlan, plan_swaps
from phoenix.linalg._tiles import LocalTiles

# This many tile columns after the current panel are updated and factored before the rest. Each
# costs a narrow and therefore slower product.
LOOK_AHEAD = 1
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
        self.units = len(self.grid.supertiles)
        self.active_bands = [self.grid.bands_from(step) for step in range(self.steps)]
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

    def _look_ahead(self, j: int) -> int:
        """Tile column `j` is urgent from this many steps before its own."""
        return LOOK_AHEAD

    def _priority(self, vp: int, step: int, *, brief: bool = False) -> Priority:
        """The priority of a supertile's task in `step`. Lower tuples run first.

        Columns within the look-ahead come first, from left to right. Other tasks run oldest step
        first. A `brief` task is a short one that other peers wait for, so it runs ahead of the long
        updates.
        """
        j = self.grid.supertiles[vp][1]
        if step >= (urgent_from := j - self._look_ahead(j)):
            return (urgent_from, 0, j)
        return (step - 1, 1, j) if brief and step else (step, 2 - brief, j)

    def _last_priority(self, step: int) -> Priority:
        """The priority of a task that only the step's report waits for. It fills idle time."""
        return (self.steps, step)

    def _remaining(self, vp: int, step: int) -> Array:
        """A view of a supertile's rows from tile row `step` downwards."""
        return self.tiles[vp][self.grid.above[self.grid.supertiles[vp][0]][step] :]

    def _factor_flops(self, rows: int, width: int) -> float:
        pivots = min(rows, width)
        return flops(pivots**2 * (max(rows, width) / 2 - pivots / 6), self.tiles.dtype)

    def _swap_plan(self, step: int, swaps: Array) -> SwapPlan:
        """Return the step's `SwapPlan`. The plans of recent steps are cached."""
        if step not in self._swap_plans:
            self._swap_plans.pop(step - self.window, None)
            self._swap_plans[step] = plan_swaps(self.grid, step, swaps)
        return self._swap_plans[step]

    def _warm_buffer(self, rows: int) -> None:
        """Prepare the memory to receive the first panel, while this peer has to wait for it."""
        kernels.warm_buffer(rows * self.grid.width(0) * self.tiles.dtype.itemsize)

    def _load(self, vp: int) -> Array:
        """Fill a supertile, check that it is finite, and return the 1-norms of its columns."""
        band, j = self.grid.supertiles[vp]
        supertile = self.tiles[vp][:, : self.grid.width(j)]
        if j == self.steps - 1:
            kernels.copy(self.tiles[vp][:, supertile.shape[1] :], self.rhs[self.grid.rows[band]])
        if self.fill:
            self.fill(vp, supertile)
        elif self.source is not self.tiles:
            kernels.copy(supertile, self.source[vp])
        sums = kernels.column_sums(supertile)
        if not np.isfinite(sums).all() and not np.isfinite(supertile).all():
            row, column = np.argwhere(~np.isfinite(supertile))[0]
            raise ValueError(
                f"the matrix must not contain infs or NaNs, but has {supertile[row, column]} at "
                f"[{self.grid.rows[band][row]}, {j * self.grid.block + column}]"
            )
        return sums

    def _check_pivots(self, step: int, factored: Array) -> None:
        """Raise if a pivot is zero or infinite. Otherwise note the progress."""
        pivots, start = kernels.diagonal(factored), step * self.grid.block
        if not pivots.all():
            column = start + np.flatnonzero(pivots == 0)[0]
            raise np.linalg.LinAlgError(f"the matrix is singular: column {column} has no pivot")
        if not np.isfinite(pivots).all():
            raise np.linalg.LinAlgError(
                f"the factors overflowed by column {start + len(pivots) - 1}; scale the matrix"
            )
        size = self.grid.shape[0]
        progress(size**3 - (size - start - len(pivots)) ** 3, size**3)

    def _broadcast(self, by_holder: Sequence[list[int]], key: Hashable, value: object) -> None:
        """Send an input to lists of vps, each at one peer: the first directly, the rest by tree."""
        for readers in by_holder[:DIRECT_PEERS]:
            self.send(readers, key, value)
        self.send([vp for readers in by_holder[DIRECT_PEERS:] for vp in readers], key, value)

    def _sums_of_u(self, vp: int) -> Array:
        """The 1-norms of the columns of a finished supertile's part of U."""
        band, j = self.grid.supertiles[vp]
        supertile, width = self.tiles[vp], self.grid.width(j)
        start, end = self.grid.above[band][j : j + 2]
        sums = kernels.column_sums(supertile[:start, :width]) if start else np.zeros(width)
        if start < end:  # the diagonal tile, which U shares with L
            with np.errstate(over="ignore"):
                sums += kernels.triangle_sums(supertile[start:end, :width])
        return sums

    def _report_step(self, step: int, swaps: Array, of_a: list[Array], of_u: list[Array]) -> None:
        """Report a step's swaps, norm and growth, given parts of the column sums of A and of U."""
        with np.errstate(all="ignore"):
            a_sums, u_sums = np.sum(of_a, 0), np.sum(of_u, 0)
            growth = np.nan_to_num(u_sums / a_sums, nan=np.inf, posinf=np.inf).max()
        self.call.report(step, (swaps, float(a_sums.max()), float(growth)))

    def _report_rhs(self, vp: int) -> None:
        """Report a band's part of the right-hand sides, if this finished supertile carries them."""
        band, j = self.grid.supertiles[vp]
        if j == self.steps - 1:
            self.call.report(self.steps + band, self.tiles[vp][:, self.grid.width(j) :])
