"""Distributed forward and back substitution with triangular factors, written as dataflow tasks.

The factors stay where they are, and the right-hand sides travel in *chunks* of one tile's width.
With n tile columns, a chunk passes through 2n *stages*: a *sweep* down the diagonal for the first
triangle, and one back up for the second. A solve with a single triangle makes only one sweep. At
each stage the diagonal supertile solves for its own rows of the chunk, and the rest of that tile
column subtracts their contribution from the rows still unsolved.

A few chunks are pipelined one behind another, so with many right-hand sides all peers work at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg import _condition as condition
from phoenix.linalg._blas import Array
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._tiles import LocalTiles

# Triangles up to this order, and solves for up to this many columns, are left to TRSM.
_SMALL_TRIANGLE = 64


def rows_of(x: Array, numbers: Array) -> Array:
    """`x[numbers]`, but in column-major order like `x`, which is much faster."""
    return np.take(x.T, numbers, axis=1).T


@dataclass(frozen=True)
class TriangleSweep:
    """A solve with one triangle of a matrix, or with that triangle's adjoint or transpose."""

    lower: bool
    unit: bool = False  # whether the diagonal is taken to hold ones
    adjoint: bool = False
    transposed: bool = False

    @property
    def is_flipped(self) -> bool:
        """Whether the stored columns are used as rows."""
        return self.adjoint or self.transposed

    @property
    def descends(self) -> bool:
        """Whether the first row is solved first."""
        return self.lower != self.is_flipped

    def solve(self, tile: Array, x: Array) -> None:
        """Solve with a diagonal tile, in place in `x`.

        TRSM can be three times as slow as GEMM. So for a wide `x` the tile is halved recursively,
        which leaves most of the work to GEMM.
        """
        if min(x.shape) <= _SMALL_TRIANGLE:
            form = {"adjoint": self.adjoint, "transposed": self.transposed}
            blas.solve_triangle(tile, x, lower=self.lower, unit=self.unit, **form)
            return
        top, bottom = slice(len(x) // 2), slice(len(x) // 2, None)
        first, second = (top, bottom) if self.descends else (bottom, top)
        self.solve(tile[first, first], x[first])
        self.add_product(
            x[second], tile[bottom, top] if self.lower else tile[top, bottom], x[first], -1
        )
        self.solve(tile[second, second], x[second])

    def add_product(self, target: Array, tiles: Array, x: Array, sign: float) -> None:
        """Add the product of off-diagonal tiles and `x` to `target`."""
        blas.add_product(target, tiles, x, sign, adjoint=self.adjoint, transposed=self.transposed)


class Substitution(Dataflow):
    """Solves A X = B, given the LU factors of A and the row swaps of each step.

    With `adjoint` it solves with the conjugate transpose of A, and with `transposed` with the plain
    one. With `upper_only` it does only the back substitution with U. For other factors than an
    LU's, pass no swaps and one or two `sweeps`. Of two, the first must descend and the second not.

    If `b` is an array, each chunk of the solution is reported. If `b` is a distributed matrix, the
    solution goes to `output`, and each supertile of that reports whether it is finite. With
    `probe`, the vector `condition.probe` is solved too, and the 1-norm of its solution is the first
    report. `b`, but not the probe, is multiplied by `2**exponent`.
    """

    def __init__(
        self,
        factors: LocalTiles,
        swaps: list[Array],
        b: Array | LocalTiles,
        output: LocalTiles | None = None,
        *,
        adjoint: bool = False,
        transposed: bool = False,
        upper_only: bool = False,
        probe: bool = False,
        sweeps: Sequence[TriangleSweep] = (),
        exponent: int = 0,
    ) -> None:
        super().__init__(output)
        self.factors, self.grid, self.swaps = factors, factors.grid, swaps
        self.b, self.probe, self.exponent = b, probe, exponent
        self.dtype = np.result_type(factors.dtype, b.dtype)
        self.steps = self.grid.tile_columns
        if not sweeps:
            sweeps = [TriangleSweep(lower, lower, adjoint, transposed) for lower in (True, False)]
            sweeps = sweeps[1:] if upper_only else sweeps
        self.sweeps = {sweep.descends: sweep for sweep in sweeps}
        self.first_stage = 0 if True in self.sweeps else self.steps
        self.last_stage = (2 if False in self.sweeps else 1) * self.steps - 1
        if isinstance(b, LocalTiles):
            self.chunks, parts = b.grid.tile_columns, len(b.grid.supertiles)
        else:
            self.chunks = parts = -(-b.shape[1] // self.grid.block)
        self.reports = parts + probe

    def start(self, vps: VpSet) -> None:
        if self.grid.diagonal(0) in vps:
            self.schedule(self.grid.diagonal(0), (0,), self.admit_first_chunks)

    @task_action("open")
    def admit_first_chunks(self, vp: int) -> None:
        """Fill the pipeline. Each later chunk is admitted when an earlier one finishes."""
        window = (self.b if isinstance(self.b, LocalTiles) else self.factors).window
        for chunk in range(min(window, self.chunks)):
            self._admit(vp, chunk, window)

    def _admit(self, vp: int, chunk: int, window: int) -> None:
        """Schedule a chunk's first and last tasks, which run at the first diagonal supertile."""
        needs = []
        if isinstance(self.b, LocalTiles):
            for band, row in enumerate(self.b.grid.vps):
                self.schedule_remote(row[chunk], (-1,), self.fetch)
                needs.append(("b", chunk, band))
        self.schedule(vp, (0, chunk), self.assemble_chunk, chunk, needs=needs)
        self.schedule(vp, (-1,), self.finish_chunk, chunk, window, needs=[("x", chunk)])

    @task_action("fetch")
    def fetch(self, vp: int) -> None:
        """Send one supertile of a distributed `b` to the vp that assembles its chunk."""
        assert isinstance(self.b, LocalTiles)
        band, chunk = self.b.grid.supertiles[vp]
        self.send([self.grid.diagonal(0)], ("b", chunk, band), self.b[vp])

    @task_action("set_out")
    def assemble_chunk(self, vp: int, chunk: int) -> None:
        """Copy a chunk of `b` into one working array, and send that to the first stage."""
        size, block = self.grid.shape[0], self.grid.block
        parts: list[tuple[Any, Array]]
        if isinstance(self.b, LocalTiles):
            bands = enumerate(self.b.grid.rows)
            parts = [(rows, self.take(vp, ("b", chunk, band))) for band, rows in bands]
        else:
            parts = [(slice(None), self.b[:, chunk * block : (chunk + 1) * block])]
        width = parts[0][1].shape[1]
        x = np.empty((size, width + self._has_probe(chunk)), self.dtype, order="F")
        for rows, part in parts:
            x[rows, :width] = part
        if self._has_probe(chunk):
            x[:, -1] = condition.probe(size)
        self._prepare(x[:, :width])
        self._send_to_stage(self.first_stage, chunk, x)

    def _prepare(self, x: Array) -> None:
        """Check and scale a working copy of some right-hand sides."""
        if isinstance(self.b, LocalTiles) and not np.isfinite(x).all():
            raise ValueError("the right-hand side must not contain infs or NaNs")
        blas.scale(x, self.exponent)

    def _send_to_stage(self, stage: int, chunk: int, x: Array) -> None:
        self.schedule_remote(
            self.grid.diagonal(self._step(stage)[0]), (0, chunk), self.solve_stage, chunk, stage, x
        )

    def _has_probe(self, chunk: int) -> bool:
        return self.probe and not chunk

    def _step(self, stage: int) -> tuple[int, TriangleSweep]:
        """The tile column of a stage, and the sweep to which the stage belongs."""
        descends = stage < self.steps
        return stage if descends else 2 * self.steps - 1 - stage, self.sweeps[descends]

    def _triangle_rows(self, band: int, stage: int) -> slice:
        """A supertile's rows that are in the stage's triangle, but not in the diagonal tile."""
        (step, sweep), above = self._step(stage), self.grid.above[band]
        return slice(above[step + 1], above[-1]) if sweep.lower else slice(0, above[step])

    def _bands(self, stage: int) -> list[tuple[int, Array]]:
        """Each band for which `_triangle_rows` is not empty, with those rows' numbers in `x`."""
        bands = enumerate(self.grid.rows)
        rows = [(band, rows[self._triangle_rows(band, stage)]) for band, rows in bands]
        return [pair for pair in rows if len(pair[1])]

    def _solve_tile(self, tile: Array, stage: int, x: Array) -> None:
        """Solve with the stage's diagonal `tile`, in place in `x`.

        The step's row swaps are applied just before a solve with L, or undone just after a solve
        with its transpose.
        """
        step, sweep = self._step(stage)
        span = self.grid.span(step)
        has_swaps = sweep.lower and bool(self.swaps)
        if has_swaps and not sweep.is_flipped:
            blas.swap_rows(x[span.start :], self.swaps[step])
        sweep.solve(tile, x[span])
        if has_swaps and sweep.is_flipped:
            blas.swap_rows(x[span.start :], self.swaps[step], undo=True)

    def _diagonal_tile(self, step: int) -> Array:
        start, end = self.grid.above[self.grid.band_of[step]][step : step + 2]
        return self.factors[self.grid.diagonal(step)][start:end]

    @task_action("visit")
    def solve_stage(self, vp: int, chunk: int, stage: int, x: Array) -> float:
        """Take a chunk through one stage, at that stage's diagonal supertile.

        A plain solve is right-looking: it solves with the diagonal tile, and then updates the
        unsolved rows. A transposed solve reads the same tile column as a row, so it is
        left-looking: it first subtracts the contribution of the solved rows, and solves last.

        With one band the whole tile column is here. With several, each band computes its own
        product in `multiply`, and `subtract` collects them.
        """
        step, sweep = self._step(stage)
        own = x[self.grid.span(step)]
        work = own.size * len(own) / 2
        if not sweep.is_flipped:
            self._solve_tile(self._diagonal_tile(step), stage, x)
        if self.grid.bands == 1:
            rows = self._triangle_rows(0, stage)
            target, operand = (own, x[rows]) if sweep.is_flipped else (x[rows], own)
            sweep.add_product(target, self.factors[vp][rows], operand, -1)
            work += own.size * len(x[rows])
            self._finish_stage(vp, chunk, stage, x)
        else:
            needs = []
            for band, numbers in self._bands(stage):
                operand = rows_of(x, numbers) if sweep.is_flipped else own.copy("F")
                supertile = self.grid.vps[band][step]
                self.schedule_remote(supertile, (0, chunk), self.multiply, chunk, stage, operand)
                needs.append(("product", chunk, band))
            self.schedule(vp, (0, chunk), self.subtract, chunk, stage, x, needs=needs)
        return blas.flops(work, self.dtype)

    @task_action("multiply")
    def multiply(self, vp: int, chunk: int, stage: int, operand: Array) -> float:
        """Multiply one band's off-diagonal tiles by part of a chunk, and send the product back."""
        (band, step), sweep = self.grid.supertiles[vp], self._step(stage)[1]
        part = self.factors[vp][self._triangle_rows(band, stage)]
        product = np.zeros((part.shape[sweep.is_flipped], operand.shape[1]), self.dtype, order="F")
        sweep.add_product(product, part, operand, 1)
        self.send([self.grid.diagonal(step)], ("product", chunk, band), product)
        return blas.flops(part.size * operand.shape[1], self.dtype)

    @task_action("subtract")
    def subtract(self, vp: int, chunk: int, stage: int, x: Array) -> None:
        """Subtract the bands' products from the chunk, and finish the stage."""
        step, sweep = self._step(stage)
        # An overflow is reported once, by the warning after the solve.
        with np.errstate(all="ignore"):
            for band, numbers in self._bands(stage):
                rows = self.grid.span(step) if sweep.is_flipped else numbers
                x[rows] -= self.take(vp, ("product", chunk, band))
        self._finish_stage(vp, chunk, stage, x)

    def _finish_stage(self, vp: int, chunk: int, stage: int, x: Array) -> None:
        """Pass the chunk on to its next stage, or to `finish_chunk` after the last."""
        step, sweep = self._step(stage)
        if sweep.is_flipped:
            self._solve_tile(self._diagonal_tile(step), stage, x)
        if stage == self.last_stage:
            self.send([self.grid.diagonal(0)], ("x", chunk), x)
        else:
            self._send_to_stage(stage + 1, chunk, x)

    @task_action("come_home")
    def finish_chunk(self, vp: int, chunk: int, window: int) -> None:
        """Report a solved chunk, or send it to the output matrix, and admit the next chunk."""
        x = self.take(vp, ("x", chunk))
        if self._has_probe(chunk):
            self.call.report(0, condition.norm(x[:, -1]))
            x = x[:, :-1]
        if self.output:
            self._send_to_output(chunk, x)
        else:
            self.call.report(1 + chunk, x)
        if chunk + window < self.chunks:
            self._admit(vp, chunk + window, window)

    def _send_to_output(self, chunk: int, x: Array) -> None:
        assert self.output is not None
        for row, numbers in zip(self.output.grid.vps, self.output.grid.rows, strict=True):
            values = rows_of(x, numbers) if len(numbers) < len(x) else x
            self.schedule_remote(row[chunk], (-1,), self.store, values)

    @task_action("store")
    def store(self, vp: int, values: Array) -> None:
        """Write one supertile of the solution, and report whether it is finite."""
        assert self.output is not None
        self.output[vp][:] = values
        self.call.report(vp, bool(np.isfinite(values).all()))
