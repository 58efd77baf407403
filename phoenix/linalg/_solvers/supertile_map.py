"""A dataflow operation that calls a function once for each supertile of a matrix."""

from collections.abc import Callable
from typing import Any

from phoenix._space.vpset import VpSet
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._tiles import LocalTiles


class SupertileMap(Dataflow):
    """Calls `visit(vp)` for every supertile of `tiles`, and reports what it returns.

    Matrices of the same shape, block and layout have their supertiles at the same vps. So `visit`
    may read any of those, and write to `output`.
    """

    def __init__(
        self, tiles: LocalTiles, visit: Callable[[int], object], output: LocalTiles | None = None
    ) -> None:
        super().__init__(output)
        self.grid, self.visit = tiles.grid, visit

    async def results(self, name: str, *arguments: object) -> list[Any]:
        """Run the job-wide call, and return the results in the order of `grid.supertiles`."""
        return await self.perform(name, arguments, len(self.grid.supertiles))

    def start(self, vps: VpSet) -> None:
        for vp in self.grid.supertiles_in(vps):
            self.schedule(vp, (0,), self.report_visit)

    @task_action("map")
    def report_visit(self, vp: int) -> None:
        self.call.report(vp, self.visit(vp))
