"""The tasks of the LU in a one-dimensional layout, where a supertile is a whole tile column.

LAPACK factors each panel with partial pivoting, and the row swaps need no messages. The inputs have
these keys:

    "sums"    the 1-norms of a supertile's columns, for the norm of the matrix
    "panel"   the swaps, and the finished panel
    "room"    permission to make the next panel (flow control)
"""

from collections.abc import Hashable

from phoenix._space.vpset import VpSet
from phoenix.linalg._bindings import Array
from phoenix.linalg._blas import flops
from phoenix.linalg._dataflow import Action, task_action
from phoenix.linalg._lu import kernels
from phoenix.linalg._lu.factorization import LUFactorization


class OneBandLU(LUFactorization):
    """The LU of a matrix with a single band."""

    def start(self, vps: VpSet) -> None:
        supertiles = self.grid.supertiles_in(vps)
        for vp in supertiles:
            self.schedule(vp, self._priority(vp, 0, brief=True), self.load)
        if supertiles and self.grid.diagonal(0) not in vps:
            self._warm_buffer(self.grid.shape[0])

    @task_action("load")
    def load(self, vp: int) -> None:
        band, j = self.grid.supertiles[vp]
        self.send([self.grid.diagonal(j)], ("sums", band), self._load(vp))
        self._schedule_step(vp, 0)

    def _schedule_step(self, vp: int, step: int) -> None:
        priority = self._priority(vp, step)
        if self.grid.supertiles[vp][1] > step:
            self.schedule(vp, priority, self.update, step, needs=[("panel", step)])
        else:
            self.schedule(vp, priority, self.factor_panel, step, needs=self._pivot_needs(step))

    def _pivot_needs(self, step: int) -> list[Hashable]:
        """The inputs that the diagonal supertile must have before it chooses this step's pivots."""
        needs: list[Hashable] = [("sums", band) for band in range(self.grid.bands)]
        return [*needs, "room"] if step >= self.window else needs

    @task_action("factor_panel")
    def factor_panel(self, vp: int, step: int) -> float:
        """Factor a panel that lies in one supertile, with partial pivoting, and broadcast it."""
        panel = self._remaining(vp, step)
        swaps = kernels.factor(panel)
        self._check_pivots(step, panel)
        self._broadcast_panel(vp, step, swaps)
        self._report_rhs(vp)
        self.schedule(vp, self._last_priority(step), self.report_step, step, swaps)
        return self._factor_flops(*panel.shape)

    def _broadcast_panel(self, vp: int, step: int, swaps: Array) -> None:
        """Send a finished panel to the supertiles on its right."""
        by_holder = self.by_holder(self.grid.vps[self.grid.supertiles[vp][0]][step + 1 :])
        # The panel never changes again, so only readers elsewhere need a copy.
        panel = self._remaining(vp, step)
        self.send(by_holder.pop(self.call.me, []), ("panel", step), (swaps, panel))
        if by_holder:
            message = swaps, kernels.snapshot(panel)
            self._broadcast(list(by_holder.values()), ("panel", step), message)

    @task_action("report_step")
    def report_step(self, vp: int, step: int, swaps: Array) -> None:
        of_a = [self.take(vp, ("sums", band)) for band in range(self.grid.bands)]
        self._report_step(step, swaps, of_a, [self._sums_of_u(vp)])

    def _batch(self, vp: int, action: Action, step: int) -> list[int]:
        """Return `vp` and claim the supertiles on its right that are ready for the same task.

        A supertile within the look-ahead is urgent, so it runs alone.
        """
        band, j = self.grid.supertiles[vp]
        if j - step <= self._look_ahead(j):
            return [vp]
        most = self.tiles.batch_size(len(self._remaining(vp, step)))
        return [vp, *self.claim(self.grid.vps[band][j + 1 :], action, step, most - 1)]

    @task_action("update")
    def update(self, first: int, step: int) -> float:
        """Swap the rows of a batch of supertiles, solve for their tiles of U, and subtract `L @ U`.

        Nearly all the flops are here.
        """
        batch = self._batch(first, self.update, step)
        if len(batch) > 1:
            self.repack_after_move(self.tiles, lambda j: j - step)
        work = self._apply_panel(batch, step, *self.read(first, ("panel", step)))
        for vp in batch:
            self.take(vp, ("panel", step))
            self._schedule_step(vp, step + 1)
        if step + self.window < self.steps:
            # Flow control: panel k + window is made only when every supertile has used panel k.
            # That bounds the memory of the panels that wait at a slow peer.
            readers = len(self.active_bands[step]) * (self.steps - step - 1)
            self.count(self.grid.diagonal(step + self.window), "room", len(batch), readers)
        return flops(work, self.tiles.dtype)

    def _apply_panel(self, batch: list[int], step: int, swaps: Array, panel: Array) -> float:
        """Do the arithmetic of `update`, and return the number of multiply-adds."""
        block, work = self.grid.block, 0.0
        start = self.grid.above[self.grid.supertiles[batch[0]][0]][step]
        for _, supertiles in self.tiles.joined(batch):
            top, below = supertiles[start : start + block], supertiles[start + block :]
            kernels.swap_rows(supertiles[start:], swaps)
            kernels.solve_lower_wide(panel[:block], top)
            kernels.subtract_product(below, panel[block:], top)
            work += (top.size / 2 + below.size) * block
        return work
