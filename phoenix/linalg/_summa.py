"""C = A B by SUMMA.

In step k, tile column k of A is broadcast along the bands of C, and tile row k of B down its
columns; each cell of C adds the product. A step is sent once all cells have finished one a few
before it, so the next panels arrive during the current product, and few are ever kept.
"""

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg._flow import Flow, task_action
from phoenix.linalg._tiles import Tiles


class Summa(Flow):
    """All three have one block size, and `c` has the bands of `a`. Each cell of `c` reports."""

    def __init__(self, a: Tiles, b: Tiles, c: Tiles) -> None:
        super().__init__(c)
        self.a, self.b, self.c = a, b, c
        self.steps = a.grid.tile_columns
        self.window = c.window

    def _gate(self, step: int) -> int:
        return self.a.grid.vps[0][step]

    def start(self, vps: VpSet) -> None:
        self.units = len(self.c.grid.cells)
        for step in range(self.steps):
            if self._gate(step) in vps:
                needs = ["room"] if step >= self.window else []
                self.schedule(self._gate(step), (-1, step), self.release, step, needs=needs)
        for vp in self.c.grid.cells_in(vps):
            self._enter(vp, 0)

    @task_action("release")
    def release(self, vp: int, step: int) -> None:
        for band in self.a.grid.vps:
            self.ask(band[step], (-1, step), self.send_across, step)
        for source in self.b.grid.vps[self.b.grid.band_of[step]]:
            self.ask(source, (-1, step), self.send_down, step)

    @task_action("send_across")
    def send_across(self, vp: int, step: int) -> None:
        self.send(self.c.grid.vps[self.a.grid.cells[vp][0]], ("a", step), self.a[vp])

    @task_action("send_down")
    def send_down(self, first: int, step: int) -> None:
        grid = self.b.grid
        band = grid.band_of[step]
        start, end = grid.above[band][step : step + 2]
        for vp in [first, *self.claim(grid.vps[band], self.send_down, step, grid.tile_columns)]:
            column = [row[grid.cells[vp][1]] for row in self.c.grid.vps]
            self.send(column, ("b", step), self.b[vp][start:end])

    def _enter(self, vp: int, step: int) -> None:
        if step == self.steps:
            self.call.report(vp, None)
        else:
            priority = (step, *self.c.grid.cells[vp])
            self.schedule(vp, priority, self.multiply, step, needs=[("a", step), ("b", step)])

    @task_action("multiply")
    def multiply(self, first: int, step: int) -> float:
        grid = self.c.grid
        band, j = grid.cells[first]
        left = self.read(first, ("a", step))
        most = self.c.batch_cells(len(left))
        batch = [first, *self.claim(grid.vps[band][j + 1 :], self.multiply, step, most - 1)]
        right = blas.side_by_side([self.take(vp, ("b", step)) for vp in batch])
        self.pack_arrivals(self.c, lambda _: self.steps - step)
        for columns, cells in self.c.joined(batch):
            blas.add_product(cells, left, right[:, columns], 1)
        for vp in batch:
            self.take(vp, ("a", step))
            self._enter(vp, step + 1)
        if step + self.window < self.steps:
            self.count(self._gate(step + self.window), "room", len(batch), len(grid.cells))
        return blas.flops(len(left) * right.size, self.c.dtype)
