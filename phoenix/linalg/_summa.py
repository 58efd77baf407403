"""The product of two distributed matrices, as a dataflow operation."""

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._tiles import LocalTiles


class Summa(Dataflow):
    """Computes C = A B by SUMMA, the scalable universal matrix multiplication algorithm.

    In step k, tile column k of A is broadcast along the bands of C, and tile row k of B is
    broadcast down its columns. Each supertile of C adds the product of the two, and reports after
    its last step.

    Step k + window is released when every supertile has finished step k. So the next panels arrive
    during the current product, but few are ever kept. All three matrices must have the same tile
    size, and `c` must have the bands of `a`.
    """

    def __init__(self, a: LocalTiles, b: LocalTiles, c: LocalTiles) -> None:
        super().__init__(c)
        self.a, self.b, self.c = a, b, c
        self.steps = a.grid.tile_columns
        self.window = c.window

    def _release_vp(self, step: int) -> int:
        """The vp that counts finished supertiles and decides when `step` may be broadcast."""
        return self.a.grid.vps[0][step]

    def start(self, vps: VpSet) -> None:
        self.units = len(self.c.grid.supertiles)
        for step in range(self.steps):
            if self._release_vp(step) in vps:
                needs = ["room"] if step >= self.window else []
                self.schedule(self._release_vp(step), (-1, step), self.release, step, needs=needs)
        for vp in self.c.grid.supertiles_in(vps):
            self._schedule_step(vp, 0)

    @task_action("release")
    def release(self, vp: int, step: int) -> None:
        """Tell the holders of this step's tile column of A and tile row of B to broadcast them."""
        for band in self.a.grid.vps:
            self.schedule_remote(band[step], (-1, step), self.send_across, step)
        for source in self.b.grid.vps[self.b.grid.band_of[step]]:
            self.schedule_remote(source, (-1, step), self.send_down, step)

    @task_action("send_across")
    def send_across(self, vp: int, step: int) -> None:
        """Broadcast a supertile of A along its band of C."""
        self.send(self.c.grid.vps[self.a.grid.supertiles[vp][0]], ("a", step), self.a[vp])

    @task_action("send_down")
    def send_down(self, first: int, step: int) -> None:
        """Broadcast this peer's tiles in tile row `step` of B, each down its column of C."""
        grid = self.b.grid
        band = grid.band_of[step]
        start, end = grid.above[band][step : step + 2]
        for vp in [first, *self.claim(grid.vps[band], self.send_down, step, grid.tile_columns)]:
            column = [row[grid.supertiles[vp][1]] for row in self.c.grid.vps]
            self.send(column, ("b", step), self.b[vp][start:end])

    def _schedule_step(self, vp: int, step: int) -> None:
        if step == self.steps:
            self.call.report(vp, None)
        else:
            priority = (step, *self.c.grid.supertiles[vp])
            self.schedule(vp, priority, self.multiply, step, needs=[("a", step), ("b", step)])

    @task_action("multiply")
    def multiply(self, first: int, step: int) -> float:
        """Add one step's product to a batch of supertiles of C that are ready for it."""
        grid = self.c.grid
        band, j = grid.supertiles[first]
        left = self.read(first, ("a", step))
        most = self.c.batch_size(len(left))
        batch = [first, *self.claim(grid.vps[band][j + 1 :], self.multiply, step, most - 1)]
        right = blas.side_by_side([self.take(vp, ("b", step)) for vp in batch])
        self.repack_after_move(self.c, lambda _: self.steps - step)
        for columns, supertiles in self.c.joined(batch):
            blas.add_product(supertiles, left, right[:, columns], 1)
        for vp in batch:
            self.take(vp, ("a", step))
            self._schedule_step(vp, step + 1)
        if step + self.window < self.steps:
            self.count(
                self._release_vp(step + self.window), "room", len(batch), len(grid.supertiles)
            )
        return blas.flops(len(left) * right.size, self.c.dtype)
