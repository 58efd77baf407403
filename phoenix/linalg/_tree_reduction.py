"""Combines one term from every supertile up a binary tree, for sums, norms and products."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._layouts import TileGrid


class TreeReduction(Dataflow):
    """Reduces the arrays `term(vp)` of the supertiles along `axis` of a matrix.

    The supertiles form *groups*: one for each tile column if `axis` is 0, one for each band if it
    is 1, and a single group if it is None. The terms of a group are combined up a binary tree in a
    fixed order, so the rounding does not depend on the peers. The root of each tree reports
    `finish(total)`.
    """

    def __init__(
        self,
        grid: TileGrid,
        axis: int | None,
        term: Callable[[int], Array],
        combine: Callable[[Array, Array], Array] = operator.add,
        finish: Callable[[Array], Any] = np.asarray,
    ) -> None:
        super().__init__()
        self.grid, self.axis = grid, axis
        self.term, self.combine, self.finish = term, combine, finish
        if axis is None:
            self.groups = [list(grid.supertiles)]
        else:
            self.groups = grid.vps if axis else [list(vps) for vps in zip(*grid.vps, strict=True)]
        self.places = {
            vp: (group, rank)
            for group, vps in enumerate(self.groups)
            for rank, vp in enumerate(vps)
        }

    async def by_group(self, name: str, arguments: tuple[object, ...]) -> list[Any]:
        """Run the job-wide call, and return the result of each group."""
        return await self.perform(name, arguments, len(self.groups))

    async def total(self, name: str, arguments: tuple[object, ...]) -> Array:
        """Run the job-wide call, and join the groups' results in the matrix's order."""
        parts = await self.by_group(name, arguments)
        return self.grid.in_row_order(parts) if self.axis == 1 else np.concatenate(parts)

    def start(self, vps: VpSet) -> None:
        for vp in self.grid.supertiles_in(vps):
            self.schedule(vp, (0, -self.places[vp][1]), self.compute)

    def _children(self, vp: int) -> range:
        group, rank = self.places[vp]
        return range(2 * rank + 1, min(2 * rank + 3, len(self.groups[group])))

    @task_action("compute")
    def compute(self, vp: int) -> None:
        self.schedule(vp, (-1,), self.add, self.term(vp), needs=self._children(vp))

    @task_action("add")
    def add(self, vp: int, total: Array) -> None:
        """Combine the children's totals with this term. Send that to the parent, or report it."""
        group, rank = self.places[vp]
        for child in self._children(vp):
            total = self.combine(total, self.take(vp, child))
        if rank:
            self.send([self.groups[group][(rank - 1) // 2]], rank, total)
        else:
            self.call.report(group, self.finish(total))
