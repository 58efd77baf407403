"""Sums of one term from every cell, along the bands: for norms and products with a few vectors."""

from collections.abc import Callable

from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._flow import Flow, task_action
from phoenix.linalg._tiles import Tiles


class BandSums(Flow):
    """`term(cell, j)` has a row for each of the cell's. Terms add up a tree, in one fixed order."""

    def __init__(self, tiles: Tiles, term: Callable[[Array, int], Array]) -> None:
        super().__init__()
        self.tiles, self.grid, self.term = tiles, tiles.grid, term

    async def total(self, name: str, arguments: tuple[object, ...]) -> Array:
        return self.grid.in_row_order(await self.perform(name, arguments, self.grid.bands))

    def start(self, vps: VpSet) -> None:
        for vp in self.grid.cells_in(vps):
            self.schedule(vp, (0, -self.grid.cells[vp][1]), self.compute)

    def _children(self, j: int) -> range:
        return range(2 * j + 1, min(2 * j + 3, self.grid.tile_columns))

    @task_action("compute")
    def compute(self, vp: int) -> None:
        j = self.grid.cells[vp][1]
        self.schedule(vp, (-1,), self.add, self.term(self.tiles[vp], j), needs=self._children(j))

    @task_action("add")
    def add(self, vp: int, total: Array) -> None:
        band, j = self.grid.cells[vp]
        for child in self._children(j):
            total = total + self.take(vp, child)
        if j:
            self.send([self.grid.vps[band][(j - 1) // 2]], j, total)
        else:
            self.call.report(band, total)
