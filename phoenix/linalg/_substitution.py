"""Solving with LU factors. The factors stay where they are, and right-hand sides visit them.

A *chunk* of right-hand sides visits the diagonal cells, down the matrix and back up. Each solves
for its own rows, and has the cells of its column take their share out of the other rows. Chunks
follow each other, a few at a time, so with many right-hand sides all peers work at once.
"""

from typing import Any

import numpy as np

from phoenix._space.vpset import VpSet
from phoenix.linalg import _blas as blas
from phoenix.linalg import _condition as condition
from phoenix.linalg._blas import Array
from phoenix.linalg._flow import Flow, task_action
from phoenix.linalg._tiles import Tiles


class Substitution(Flow):
    """Solves A X = B, or with A's conjugate transpose if `adjoint`, or with U if `upper_only`.

    `b` is an array, whose chunks are reported, or a matrix, whose solution goes to `output`, each
    cell of which reports whether it is finite. With `probe`, `condition.probe` goes along, and the
    1-norm of its solution is reported first.
    """

    def __init__(
        self,
        factors: Tiles,
        swaps: list[Array],
        b: Array | Tiles,
        output: Tiles | None = None,
        *,
        adjoint: bool = False,
        upper_only: bool = False,
        probe: bool = False,
    ) -> None:
        super().__init__(output)
        self.factors, self.grid, self.swaps = factors, factors.grid, swaps
        self.b, self.adjoint, self.probe = b, adjoint, probe
        self.dtype = np.result_type(factors.dtype, b.dtype)
        self.steps = self.grid.tile_columns
        self.first_stop = self.steps if upper_only else 0
        if isinstance(b, Tiles):
            self.chunks, parts = b.grid.tile_columns, len(b.grid.cells)
        else:
            self.chunks = parts = -(-b.shape[1] // self.grid.block)
        self.reports = parts + probe

    def start(self, vps: VpSet) -> None:
        if self.grid.diagonal(0) in vps:
            self.schedule(self.grid.diagonal(0), (0,), self.open)

    @task_action("open")
    def open(self, vp: int) -> None:
        window = (self.b if isinstance(self.b, Tiles) else self.factors).window
        for chunk in range(min(window, self.chunks)):
            self._admit(vp, chunk, window)

    def _admit(self, vp: int, chunk: int, window: int) -> None:
        needs = []
        if isinstance(self.b, Tiles):
            for band, row in enumerate(self.b.grid.vps):
                self.ask(row[chunk], (-1,), self.fetch)
                needs.append(("b", chunk, band))
        self.schedule(vp, (0, chunk), self.set_out, chunk, needs=needs)
        self.schedule(vp, (-1,), self.come_home, chunk, window, needs=[("x", chunk)])

    @task_action("fetch")
    def fetch(self, vp: int) -> None:
        assert isinstance(self.b, Tiles)
        band, chunk = self.b.grid.cells[vp]
        self.send([self.grid.diagonal(0)], ("b", chunk, band), self.b[vp])

    @task_action("set_out")
    def set_out(self, vp: int, chunk: int) -> None:
        size, block = self.grid.shape[0], self.grid.block
        parts: list[tuple[Any, Array]]
        if isinstance(self.b, Tiles):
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
        if isinstance(self.b, Tiles) and not np.isfinite(x).all():
            raise ValueError("the right-hand side must not contain infs or NaNs")
        self._send_to(self.first_stop, chunk, x)

    def _send_to(self, stop: int, chunk: int, x: Array) -> None:
        self.ask(self.grid.diagonal(self._step(stop)[0]), (0, chunk), self.visit, chunk, stop, x)

    def _has_probe(self, chunk: int) -> bool:
        return self.probe and not chunk

    def _step(self, stop: int) -> tuple[int, bool]:
        """The step at a chunk's `stop`, and whether it uses L there rather than U."""
        is_descending = stop < self.steps
        return stop if is_descending else 2 * self.steps - 1 - stop, is_descending != self.adjoint

    def _triangle_rows(self, band: int, stop: int) -> slice:
        """The rows of a cell that are in the triangle in use, but not in the diagonal tile."""
        (step, lower), above = self._step(stop), self.grid.above[band]
        return slice(above[step + 1], above[-1]) if lower else slice(0, above[step])

    def _bands(self, stop: int) -> list[tuple[int, Array]]:
        """Each band that has such rows, with their numbers in the matrix."""
        bands = enumerate(self.grid.rows)
        rows = [(band, rows[self._triangle_rows(band, stop)]) for band, rows in bands]
        return [pair for pair in rows if len(pair[1])]

    def _solve_tile(self, vp: int, stop: int, x: Array) -> None:
        step, lower = self._step(stop)
        span = self.grid.span(step)
        start, end = self.grid.above[self.grid.band_of[step]][step : step + 2]
        if lower and not self.adjoint:
            blas.swap_rows(x[span.start :], self.swaps[step])
        blas.solve_triangle(self.factors[vp][start:end], x[span], lower=lower, adjoint=self.adjoint)
        if lower and self.adjoint:
            blas.swap_rows(x[span.start :], self.swaps[step], undo=True)

    @task_action("visit")
    def visit(self, vp: int, chunk: int, stop: int, x: Array) -> float:
        step, _ = self._step(stop)
        own = x[self.grid.span(step)]
        work = own.size * len(own) / 2
        if not self.adjoint:
            self._solve_tile(vp, stop, x)
        if self.grid.bands == 1:
            rows = self._triangle_rows(0, stop)
            target, operand = (own, x[rows]) if self.adjoint else (x[rows], own)
            blas.add_product(target, self.factors[vp][rows], operand, -1, adjoint=self.adjoint)
            work += own.size * len(x[rows])
            self._go_on(vp, chunk, stop, x)
        else:
            needs = []
            for band, numbers in self._bands(stop):
                operand = x[numbers] if self.adjoint else own.copy("F")
                cell = self.grid.vps[band][step]
                self.ask(cell, (0, chunk), self.multiply, chunk, stop, operand)
                needs.append(("product", chunk, band))
            self.schedule(vp, (0, chunk), self.subtract, chunk, stop, x, needs=needs)
        return blas.flops(work, self.dtype)

    @task_action("multiply")
    def multiply(self, vp: int, chunk: int, stop: int, operand: Array) -> float:
        band, step = self.grid.cells[vp]
        part = self.factors[vp][self._triangle_rows(band, stop)]
        product = np.zeros((part.shape[self.adjoint], operand.shape[1]), self.dtype, order="F")
        blas.add_product(product, part, operand, 1, adjoint=self.adjoint)
        self.send([self.grid.diagonal(step)], ("product", chunk, band), product)
        return blas.flops(part.size * operand.shape[1], self.dtype)

    @task_action("subtract")
    def subtract(self, vp: int, chunk: int, stop: int, x: Array) -> None:
        span = self.grid.span(self._step(stop)[0])
        with np.errstate(all="ignore"):  # the condition estimate says so, once
            for band, numbers in self._bands(stop):
                x[span if self.adjoint else numbers] -= self.take(vp, ("product", chunk, band))
        self._go_on(vp, chunk, stop, x)

    def _go_on(self, vp: int, chunk: int, stop: int, x: Array) -> None:
        if self.adjoint:
            self._solve_tile(vp, stop, x)
        if stop + 1 == 2 * self.steps:
            self.send([vp], ("x", chunk), x)
        else:
            self._send_to(stop + 1, chunk, x)

    @task_action("come_home")
    def come_home(self, vp: int, chunk: int, window: int) -> None:
        x = self.take(vp, ("x", chunk))
        if self._has_probe(chunk):
            self.call.report(0, condition.norm(x[:, -1]))
            x = x[:, :-1]
        if self.output:
            for row, numbers in zip(self.output.grid.vps, self.output.grid.rows, strict=True):
                self.ask(row[chunk], (-1,), self.store, x[numbers] if len(numbers) < len(x) else x)
        else:
            self.call.report(1 + chunk, x)
        if chunk + window < self.chunks:
            self._admit(vp, chunk + window, window)

    @task_action("store")
    def store(self, vp: int, values: Array) -> None:
        assert self.output is not None
        self.output[vp][:] = values
        self.call.report(vp, bool(np.isfinite(values).all()))
