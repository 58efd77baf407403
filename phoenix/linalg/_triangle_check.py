"""Checks one triangle of a matrix before a solve, and finds the range of its diagonal."""

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._tiles import LocalTiles


def refuse_non_finite(
    values: Array, rows: Array, left: int, what: str, *, transposed: bool = False
) -> None:
    """Raise ValueError for an inf or NaN in `values`, the `rows` of `what` from column `left` on.

    With `transposed`, the values came from the mirror image of that place.
    """
    is_finite = np.isfinite(values)
    if not is_finite.all():
        i, j = np.argwhere(~is_finite)[0]
        row, column = (left + j, rows[i]) if transposed else (rows[i], left + j)
        raise ValueError(
            f"{what} must not contain infs or NaNs, but has {values[i, j]} at [{row}, {column}]"
        )


class TriangleCheck(Dataflow):
    """Looks at the diagonal of a square matrix, and with `check_finite` at one whole triangle.

    With `unit`, the diagonal is taken to hold ones and is not read.
    """

    def __init__(
        self, tiles: LocalTiles, what: str, *, lower: bool, check_finite: bool, unit: bool = False
    ) -> None:
        super().__init__()
        self.tiles, self.grid, self.what = tiles, tiles.grid, what
        self.lower, self.check_finite, self.unit = lower, check_finite, unit

    async def diagonal_range(self) -> tuple[float, float, int]:
        """Return the diagonal's least and greatest magnitudes, and the first row with the least."""
        arguments = (self.tiles.name, self.lower, self.check_finite, self.unit)
        reports = await self.perform("check_triangle", arguments, len(self.grid.supertiles))
        ranges = [report for report in reports if report is not None]
        least, row, _ = min(ranges)
        return least, max(greatest for _, _, greatest in ranges), row

    def start(self, vps: VpSet) -> None:
        for vp in self.grid.supertiles_in(vps):
            self.schedule(vp, (0,), self.check)

    @task_action("check")
    def check(self, vp: int) -> None:
        """Check a supertile, and report the range of its part of the diagonal, if it has one."""
        grid, supertile = self.grid, self.tiles[vp]
        band, j = grid.supertiles[vp]
        rows, left = grid.rows[band], j * grid.block
        start, below = grid.above[band][j : j + 2]
        tile = supertile[start:below]
        if self.check_finite:
            rest = slice(below, None) if self.lower else slice(0, start)
            refuse_non_finite(supertile[rest], rows[rest], left, self.what)
            triangle = np.tril(tile, -self.unit) if self.lower else np.triu(tile, self.unit)
            refuse_non_finite(triangle, rows[start:below], left, self.what)
        if not tile.size:
            self.call.report(vp, None)
            return
        diagonal = np.ones(len(tile)) if self.unit else tile.diagonal()
        # The larger part stands for a complex magnitude, which could overflow.
        sizes = np.nan_to_num(np.maximum(np.abs(diagonal.real), np.abs(diagonal.imag)), nan=1)
        self.call.report(vp, (float(sizes.min()), left + int(sizes.argmin()), float(sizes.max())))
