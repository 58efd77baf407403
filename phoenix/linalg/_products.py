"""Matrix products and HPL's residual: the public functions, and their dataflow operations."""

from collections.abc import Callable
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._space.vpset import VpSet
from phoenix._tags import stored_as
from phoenix.linalg import _blas as blas
from phoenix.linalg import _validation as validation
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._matrix import Matrix, new_tiles, tiles_of
from phoenix.linalg._tiles import LocalTiles

# A product with up to this many vectors is computed where the matrix's tiles are, without moving
# them.
_FEW_VECTORS = 16


@overload
async def matmul(a: Matrix, b: Matrix) -> Matrix: ...
@overload
async def matmul(a: Matrix, b: ArrayLike) -> Array: ...
@stored_as("phoenix.linalg.products:matmul")
@hooks.operation
async def matmul(a: Matrix, b: Matrix | ArrayLike) -> Matrix | Array:
    """Compute `a @ b`.

    If `b` is a Matrix, so is the result, with the layout and block of `a`. Otherwise it is an
    array.
    """
    tiles_of(a, "a")
    right = b if isinstance(b, Matrix) else validation.as_columns(b, "b")
    if a.shape[1] != right.shape[0]:
        raise ValueError(f"a has {a.shape[1]} columns, but b has {right.shape[0]} rows")
    if isinstance(right, Matrix):
        return await _times_matrix(a, right)
    product = await _times_array(a, right)
    return product[:, 0] if np.ndim(b) == 1 else product


async def _times_matrix(a: Matrix, b: Matrix) -> Matrix:
    tiles_of(b, "b")
    matching = b if b.block == a.block else await b.redistribute(block=a.block)
    try:
        shape, dtype = (a.shape[0], b.shape[1]), np.result_type(a.dtype, b.dtype)
        left, right = tiles_of(a), tiles_of(matching)
        c = await new_tiles(shape, dtype, a.block, a.layout.name)
        await Summa(left, right, c).perform(
            "matmul", (left.name, right.name), len(c.grid.supertiles)
        )
    finally:
        if matching is not b:
            tiles_of(matching).drop()
    return Matrix(c)


async def _times_array(a: Matrix, b: Array) -> Array:
    if b.shape[1] > _FEW_VECTORS:
        spread = await Matrix.from_numpy(b, block=a.block, layout=a.layout.name)
        product = await _times_matrix(a, spread)
        tiles_of(spread).drop()
        array = await product.to_numpy()
        tiles_of(product).drop()
        return array
    tiles, dtype = tiles_of(a), np.result_type(a.dtype, validation.working_dtype(b.dtype))

    def term(supertile: Array, j: int) -> Array:
        product = np.zeros((len(supertile), b.shape[1]), dtype, order="F")
        blas.add_product(product, supertile, b[tiles.grid.span(j)], 1)
        return product

    return await BandSums(tiles, term).total("matmul", (tiles.name, b))


def _row_sums(supertile: Array, j: int) -> Array:
    return blas.column_sums(supertile.T)


@stored_as("phoenix.linalg.products:hpl_residual")
@hooks.operation
async def hpl_residual(a: Matrix, x: ArrayLike, b: ArrayLike) -> float:
    """Compute HPL's scaled residual, `|Ax - b| / (eps (|A| |x| + |b|) n)` in the infinity norm.

    HPL accepts a solve whose residual is below 16. With several right-hand sides the largest
    residual is returned. The result is infinite if any value is not finite.
    """
    tiles = tiles_of(a, "a")
    solutions, sides = validation.as_columns(x, "x"), validation.as_columns(b, "b")
    if sides.shape != (a.shape[0], solutions.shape[1]):
        raise ValueError(f"b has shape {np.shape(b)}, which is not that of a @ x")
    product = await matmul(a, solutions)
    a_norm = (await BandSums(tiles, _row_sums).total("hpl_residual", (tiles.name,))).max()
    eps = float(np.finfo(product.dtype).eps) / 2
    with np.errstate(all="ignore"):
        error, x_norm, b_norm = (
            np.abs(part).max(0).astype(float) for part in (product - sides, solutions, sides)
        )
        scale = a_norm * x_norm + b_norm
        ratios = np.where(error == 0, 0, error / scale / (eps * a.shape[0]))
    is_finite = np.isfinite(ratios).all() and np.isfinite(scale).all()
    return float(ratios.max(initial=0)) if is_finite else np.inf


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


class BandSums(Dataflow):
    """Sums one term from every supertile along each band, for norms and matrix-vector products.

    `term(supertile, j)` returns an array with a row for each row of the supertile in tile column
    `j`. The terms are added up a binary tree in a fixed order, so the rounding is reproducible.
    """

    def __init__(self, tiles: LocalTiles, term: Callable[[Array, int], Array]) -> None:
        super().__init__()
        self.tiles, self.grid, self.term = tiles, tiles.grid, term

    async def total(self, name: str, arguments: tuple[object, ...]) -> Array:
        """Run the job-wide call, and return the sums in the matrix's row order."""
        return self.grid.in_row_order(await self.perform(name, arguments, self.grid.bands))

    def start(self, vps: VpSet) -> None:
        for vp in self.grid.supertiles_in(vps):
            self.schedule(vp, (0, -self.grid.supertiles[vp][1]), self.compute)

    def _children(self, j: int) -> range:
        return range(2 * j + 1, min(2 * j + 3, self.grid.tile_columns))

    @task_action("compute")
    def compute(self, vp: int) -> None:
        j = self.grid.supertiles[vp][1]
        self.schedule(vp, (-1,), self.add, self.term(self.tiles[vp], j), needs=self._children(j))

    @task_action("add")
    def add(self, vp: int, total: Array) -> None:
        """Add the children's sums to this term. Send the total to the parent, or report it."""
        band, j = self.grid.supertiles[vp]
        for child in self._children(j):
            total = total + self.take(vp, child)
        if j:
            self.send([self.grid.vps[band][(j - 1) // 2]], j, total)
        else:
            self.call.report(band, total)
