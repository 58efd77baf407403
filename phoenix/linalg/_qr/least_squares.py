"""The public function `lstsq`, and its operations for tall and for wide matrices."""

import hashlib
import math
from collections.abc import Hashable
from contextlib import ExitStack
from numbers import Real
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _blas as blas
from phoenix.linalg import _trust as trust
from phoenix.linalg import _validation as validation
from phoenix.linalg._bindings import Array
from phoenix.linalg._matrix import Matrix, Operand, new_tiles, tiles_of
from phoenix.linalg._operands import as_matrix, is_distributed
from phoenix.linalg._qr import householder
from phoenix.linalg._qr.householder import Reflectors
from phoenix.linalg._qr.sweeps import Blocks, Processed, Sweep, Write
from phoenix.linalg._qr.tsqr import Reduced, Tsqr, check_room, cut_leaves, normalized
from phoenix.linalg._tiles import LocalTiles, new_block

# The right-hand sides: a distributed matrix, or an array of columns that every peer has.
_Sides: TypeAlias = LocalTiles | Array

# Rounding can turn a singular value of zero into a few epsilons of the largest, which is over
# SciPy's default cutoff. A singular value that is kept gets a warning below this many epsilons.
_DOUBTFUL_EPSILONS = 16


@overload
async def lstsq(  # type: ignore[overload-overlap]
    a: Operand,
    b: Operand,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Matrix, Array, int, Array]: ...
@overload
async def lstsq(
    a: Operand,
    b: ArrayLike,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Array, Any, int, Array]: ...
@stored_as("phoenix.linalg.qr:lstsq")
@hooks.operation
async def lstsq(
    a: Operand,
    b: Operand | ArrayLike,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Matrix | Array, Any, int, Array]:
    """Find the `x` of least norm among those that minimise the 2-norm of `b - a @ x`.

    Returns `(x, residues, rank, s)` as SciPy does, with `x` of the same kind as `b`. `s` holds the
    singular values of `a`, and those up to `cond * s[0]` count as zero. `a` and `b` are never
    overwritten, and NaN and infinity always raise ValueError.
    """
    if lapack_driver not in (None, "gelsd", "gelss"):
        raise ValueError(
            f"lapack_driver={lapack_driver!r:.60} is not supported; leave it out, for the results "
            'of "gelsd" and "gelss"'
        )
    if cond is not None and not isinstance(cond, Real):
        raise TypeError(f"cond must be a real number or None, not {cond!r:.60}")
    if cond is not None and math.isnan(cond):
        raise ValueError("cond must not be NaN; leave it out to use the dtype's epsilon")
    with ExitStack() as temporaries:

        async def tiles_for(operand: object, what: str) -> LocalTiles:
            matrix = await as_matrix(operand, what)
            if matrix is not operand:
                temporaries.callback(tiles_of(matrix).drop)
            return tiles_of(matrix)

        source = await tiles_for(a, "a")
        sides = await tiles_for(b, "b") if is_distributed(b) else _columns(b)
        x, residues, rank, s = await _solve(source, sides, cond)
    if cond is None and rank:
        _warn_if_rank_is_doubtful(s[:rank])
    if isinstance(x, np.ndarray) and np.ndim(b) == 1:
        return x[:, 0], residues[0] if residues.size else residues, rank, s
    return x, residues, rank, s


def _warn_if_rank_is_doubtful(kept: Array) -> None:
    largest, smallest = float(kept[0]), float(kept[-1])
    noise = _DOUBTFUL_EPSILONS * float(np.finfo(kept.dtype).eps)
    if math.isfinite(largest) and smallest < noise * largest:
        trust.warn(
            f"The rank of a is in doubt: a singular value of {smallest / largest:.2g} times the "
            "largest was kept, and may be only rounding error. x may not be accurate; "
            f"pass a larger cutoff, such as cond={10 * noise:.0e}."
        )


def _columns(b: Any) -> Array:
    columns = validation.as_columns(b, "b")
    return validation.converted(columns, validation.working_dtype(columns.dtype))


def _shape(b: _Sides) -> tuple[int, ...]:
    return b.grid.shape if isinstance(b, LocalTiles) else b.shape


async def _solve(
    a: LocalTiles, b: _Sides, cond: float | None
) -> tuple[Matrix | Array, Array, int, Array]:
    (m, n), (rows, sides) = a.grid.shape, _shape(b)
    if rows != m:
        raise ValueError(f"a is {m} x {n}, but b has {rows} rows")
    dtype, order = np.result_type(a.dtype, b.dtype), min(m, n)
    eps = float(np.finfo(dtype).eps)
    # LAPACK replaces a cutoff that is out of range by the unit roundoff.
    cutoff = eps if cond is None else float(cond) if 0 < cond < 1 else eps / 2
    leaves = cut_leaves(max(m, n), order, order + sides, dtype)
    arguments = (a.name, b.name if isinstance(b, LocalTiles) else b, cutoff)

    async def new_x(kept_rows: int) -> LocalTiles | None:
        """Check the memory, with `kept_rows` rows of reflectors, and create a distributed `x`."""
        await check_room(leaves, order, order + sides, dtype, kept_rows * order * dtype.itemsize)
        if isinstance(b, LocalTiles):
            return await new_tiles((n, sides), dtype, b.grid.block, b.grid.name)
        return None

    if m >= n:
        x = await new_x(0)
        reports = await Overdetermined(a, b, x, leaves, cutoff).reports_by_sweep("lstsq", arguments)
        ((rank, s, residues, part),) = reports["root"]
        parts = [part]
    else:
        # A single leaf is in memory anyway, so nothing would be saved by factoring it twice.
        for keeps_leaves in (leaves.count == 1, True):
            x = await new_x((leaves.count - 1) * order + keeps_leaves * n)
            flow = Underdetermined(a, b, x, leaves, cutoff, keeps_leaves=keeps_leaves)
            reports = await flow.reports_by_sweep("lstsq", (*arguments, keeps_leaves))
            ((rank, s),), parts = reports["root"], reports["down"]
            if all(part is not None for part in parts):
                break
            if x:
                x.drop()
    if not m > n == rank:
        residues = np.empty(0, dtype)
    solution = Matrix(x) if x else np.concatenate(parts)
    is_finite = all(parts) if isinstance(solution, Matrix) else bool(np.isfinite(solution).all())
    trust.warn_if_overflowed(dtype, is_finite=is_finite)
    return solution, residues, rank, s


class _LeastSquares(Tsqr):
    """What the operations for both shapes share. The solution goes to `x`, or else is reported."""

    def __init__(
        self, a: LocalTiles, b: _Sides, x: LocalTiles | None, leaves: Blocks, cutoff: float
    ) -> None:
        named = {"a": a, "b": b, "x": x}
        matrices = {name: tiles for name, tiles in named.items() if isinstance(tiles, LocalTiles)}
        dtype = np.result_type(a.dtype, b.dtype)
        super().__init__(matrices, ["x"] if x else [], leaves, min(a.grid.shape), dtype)
        self.b, self.sides, self.cutoff = b, _shape(b)[1], cutoff

    def fetch_b(self, vp: int, rows: range) -> list[Hashable]:
        return self.fetch(vp, "b", rows, range(self.sides)) if "b" in self.matrices else []

    def load_b(self, vp: int, rows: range, out: Array) -> Array:
        """Copy rows of `b` into `out`, and return the exponents from `normalized`."""
        if isinstance(self.b, LocalTiles):
            self.assemble(vp, "b", rows, range(self.sides), out)
        else:
            out[:] = self.b[rows.start : rows.stop]
        return normalized(out, "b", rows.start, 0)

    def solve_small(
        self, r: Array, exponents: Array, c: Array, *, adjoint: bool = False
    ) -> tuple[Array, int, int, Array]:
        """Solve with R, or its conjugate transpose, by a singular value decomposition.

        Returns the solution times 2**e, the exponent e, the rank and the singular values.
        """
        common = int(exponents.max())
        householder.scale(r, exponents - common)
        # NumPy calls GELSD as SciPy does, but releases the GIL, so the peer still answers others.
        with np.errstate(over="ignore", under="ignore"):
            y, _, rank, s = np.linalg.lstsq(r.conj().T if adjoint else r, c, self.cutoff)
            return np.asfortranarray(y), common, int(rank), np.ldexp(s, common)

    def svd_flops(self) -> float:
        return blas.flops(self.order**2 * (4 * self.order / 3 + 4 * self.sides), self.dtype)

    def put_x(self, top: int, values: Array, exponents: Array) -> tuple[object, list[Write]]:
        """Scale rows of the solution, and return what to report and to write for them.

        The report is the rows themselves, or for a distributed solution whether they are finite.
        """
        householder.scale(values, exponents)
        if "x" in self.matrices:
            return bool(np.isfinite(values).all()), [Write("x", top, 0, values)]
        return values, []


class Overdetermined(_LeastSquares):
    """Solves with a tall or square A = Q R, as x = pinv(R) Q^H b.

    The rows of `b` go up the tree beside those of A, so no reflector is kept.
    """

    def fetch_leaf(self, vp: int, leaf: int) -> list[Hashable]:
        rows = self.leaves.span(leaf)
        return self.fetch(vp, "a", rows, range(self.order)) + self.fetch_b(vp, rows)

    def load_leaf(self, vp: int, leaf: int) -> tuple[Array, Array]:
        rows, order = self.leaves.span(leaf), self.order
        block = new_block(len(rows), order + self.sides, self.dtype)
        self.assemble(vp, "a", rows, range(order), block[:, :order])
        exponents = normalized(block[:, :order], "a", rows.start, 0)
        return block, np.concatenate([exponents, self.load_b(vp, rows, block[:, order:])])

    def use_root(self, vp: int, reduced: Reduced) -> Processed:
        (top, exponents, residues), order = reduced, self.order
        x, excess, rank, s = self.solve_small(top[:, :order], exponents[:order], top[:, order:])
        part, writes = self.put_x(0, x, exponents[order:] - excess)
        with np.errstate(over="ignore", under="ignore"):
            return Processed(self.svd_flops(), (rank, s, residues.astype(s.dtype), part), writes)


class Underdetermined(_LeastSquares):
    """Solves with a wide A, whose conjugate transpose is Q R, as x = Q pinv(R^H) b.

    The reflectors of the leaves are as large as A. So unless `keeps_leaves`, each leaf is factored
    again on the way down. That is valid only if it gives the same R, which another kind of
    processor may not. A leaf whose R differs reports None, and the solution must be discarded.
    """

    def __init__(
        self,
        a: LocalTiles,
        b: _Sides,
        x: LocalTiles | None,
        leaves: Blocks,
        cutoff: float,
        *,
        keeps_leaves: bool,
    ) -> None:
        super().__init__(a, b, x, leaves, cutoff)
        self.keeps_leaves = keeps_leaves
        self.sweeps["down"] = Sweep(leaves, self._prepare_x, self._write_x)

    def fetch_leaf(self, vp: int, leaf: int) -> list[Hashable]:
        return self.fetch(vp, "a", range(self.order), self.leaves.span(leaf))

    def load_leaf(self, vp: int, leaf: int) -> tuple[Array, Array]:
        columns = self.leaves.span(leaf)
        block = new_block(len(columns), self.order, self.dtype)
        self.assemble(vp, "a", range(self.order), columns, block.T)
        if self.dtype.kind == "c":
            np.conjugate(block, out=block)
        return block, normalized(block, "a", 0, columns.start, flipped=True)

    def keep_leaf(self, vp: int, reflectors: Reflectors, reduced: Reduced) -> None:
        self.send([vp], "leaf", reflectors if self.keeps_leaves else _digest(reduced))

    def prepare_root(self, vp: int, _: int) -> list[Hashable]:
        return super().prepare_root(vp, 0) + self.fetch_b(vp, range(self.order))

    def use_root(self, vp: int, reduced: Reduced) -> Processed:
        b = np.empty((self.order, self.sides), self.dtype, order="F")
        exponents = self.load_b(vp, range(self.order), b)
        y, excess, rank, s = self.solve_small(reduced[0], reduced[1], b, adjoint=True)
        self.multiply_by_q(y, exponents - excess)
        return Processed(self.svd_flops(), (rank, s))

    def _prepare_x(self, vp: int, leaf: int) -> list[Hashable]:
        return ["leaf", "down", *([] if self.keeps_leaves else self.fetch_leaf(vp, leaf))]

    def _write_x(self, vp: int, leaf: int) -> Processed:
        kept, (operand, exponents) = self.take(vp, "leaf"), self.take(vp, "down")
        reflectors, flops = kept, 0.0
        if not self.keeps_leaves:
            reflectors, reduced, flops = self.factor_leaf(vp, leaf)
            if _digest(reduced) != kept:
                return Processed(flops, None)
        x, more_flops = self.expand(reflectors, operand)
        return Processed(
            flops + more_flops, *self.put_x(self.leaves.span(leaf).start, x, exponents)
        )


def _digest(reduced: Reduced) -> bytes:
    return hashlib.sha256(reduced[0].T.data).digest()
