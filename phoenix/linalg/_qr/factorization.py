"""The public function `qr`, and the operation that writes Q and R out as matrices."""

import math
from collections.abc import Hashable
from typing import Literal, overload

import numpy as np

from phoenix import _limits
from phoenix._api import hooks
from phoenix._tags import stored_as
from phoenix.linalg import _blas as blas
from phoenix.linalg import _memory_check as capacity
from phoenix.linalg._bindings import Array
from phoenix.linalg._layouts import grid_of
from phoenix.linalg._matrix import Matrix, Operand, invalidate, new_tiles, tiles_of
from phoenix.linalg._operands import as_matrix
from phoenix.linalg._qr import householder
from phoenix.linalg._qr.householder import Reflectors
from phoenix.linalg._qr.sweeps import Blocks, Processed, Sweep, Write
from phoenix.linalg._qr.tsqr import Reduced, Tsqr, check_room, cut_leaves, normalized
from phoenix.linalg._tiles import LocalTiles, new_block

# A block of a wide matrix's trailing columns has enough of them for BLAS to be efficient.
_FEWEST_TRAILING_COLUMNS = 128


@overload
async def qr(
    a: Operand,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: Literal["full", "economic"] = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Matrix, Matrix]: ...
@overload
async def qr(
    a: Operand,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = ...,
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Matrix, ...]: ...
@stored_as("phoenix.linalg.qr:qr")
@hooks.operation
async def qr(
    a: Operand,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Matrix, ...]:
    """Factor an m x n matrix as `q @ r`, with orthonormal columns in `q` and `r` upper triangular.

    With k = min(m, n), the mode "full" returns `(q, r)` of m x m and m x n, "economic" returns them
    as m x k and k x n, and "r" returns `(r,)` of m x n. The diagonal of `r` is real and not
    negative. With `overwrite_a`, `a` cannot be used afterwards. `lwork` and `check_finite` have no
    effect: NaN and infinity always raise ValueError.
    """
    if mode == "raw":
        raise ValueError(
            'mode="raw" is not supported, since these reflectors form a tree and are not in '
            'LAPACK\'s format; use mode="economic", or lstsq'
        )
    if mode not in ("full", "qr", "economic", "r"):  # "qr" is SciPy's other name for "full"
        raise ValueError(f'mode must be "full", "economic" or "r", not {mode!r:.60}')
    if pivoting:
        raise ValueError(
            "pivoting=True is not supported; lstsq finds the rank, and solves rank-deficient "
            "problems, without it"
        )
    matrix = await as_matrix(a, "a")
    source, is_ours = tiles_of(matrix), matrix is not a
    factors: tuple[LocalTiles, ...] = ()
    try:
        flow = await _plan(source, mode, may_overwrite=is_ours or bool(overwrite_a))
        if overwrite_a:
            is_ours = True
            invalidate(matrix, "overwritten by its QR factors")
        await flow.reports_by_sweep("qr", (source.name, mode, bool(overwrite_a)))
        factors = tuple(flow.matrices[name] for name in "qr" if name in flow.matrices)
    finally:
        if is_ours and source not in factors:
            source.drop()
    return tuple(map(Matrix, factors))


async def _plan(a: LocalTiles, mode: str, *, may_overwrite: bool) -> "QRFactorization":
    """Check that the factors fit in memory, and create their storage and the operation."""
    (m, n), dtype = a.grid.shape, a.dtype
    order = width = min(m, n)
    inner = order if mode == "economic" else m
    if mode != "r" and inner > order:
        q_bytes = m * m * dtype.itemsize
        if q_bytes > capacity.SURELY_FITS_BYTES:
            room = (await capacity.survey()).spread_bytes
            advice = f'pass mode="economic" for its first {n} columns'
            capacity.refuse_over(room, q_bytes, f"the full Q of {m} x {m}", advice)
        # A leaf also writes a square part of the full Q, which should be no larger than a stripe.
        width = max(2 * order, math.isqrt(_limits.STRIPE_BYTES // dtype.itemsize))
    leaves = cut_leaves(m, order, width, dtype)
    reuses_a = may_overwrite and inner == n
    elements = order * n
    if mode != "r":
        reflectors = (m + (leaves.count - 1) * order) * order
        elements += reflectors + (0 if reuses_a else m * inner)
    await check_room(leaves, order, width, dtype, elements * dtype.itemsize)

    r = await new_tiles((inner, n), dtype, a.grid.block, a.grid.name)
    if mode == "r":
        return QRFactorization({"a": a, "r": r}, ["r"], leaves)
    if reuses_a:
        return QRFactorization({"a": a, "q": a, "r": r}, ["r"], leaves)
    # One call fills both factors, so they cannot both be named after its number alone.
    q = LocalTiles(grid_of(a.grid.name, (m, inner), a.grid.block), dtype, f"{r.name}.q")
    return QRFactorization({"a": a, "q": q, "r": r}, ["q", "r"], leaves)


class QRFactorization(Tsqr):
    """Factors the matrix "a" into "r" and, if there is one, "q".

    Q is formed by multiplying its reflectors into an identity. "q" may be "a" itself, since every
    leaf has been read before the first is written. A full Q has further columns, which belong to
    the rows that a node left out of its R. Each node adds an identity for these to the operand, so
    they are zero outside its own rows. The operand's columns come in groups of `order`, and each
    group's label is the column of Q at which it starts.

    Of a wide matrix, only the leading square is factored. The sweep "trailing" then multiplies the
    other columns by the conjugate transpose of Q.
    """

    def __init__(self, matrices: dict[str, LocalTiles], created: list[str], leaves: Blocks) -> None:
        (m, n), dtype = matrices["a"].grid.shape, matrices["a"].dtype
        super().__init__(matrices, created, leaves, min(m, n), dtype)
        self.is_full = "q" in matrices and matrices["q"].grid.shape[1] > self.order
        if "q" in matrices:
            self.sweeps["down"] = Sweep(leaves, lambda *_: ["leaf", "down"], self._write_q)
        if n > m:
            self.trailing = Blocks.cut(m, n, m * dtype.itemsize, min(m, _FEWEST_TRAILING_COLUMNS))
            self.sweeps["trailing"] = Sweep(self.trailing, self._fetch_trailing, self._project)

    def fetch_leaf(self, vp: int, leaf: int) -> list[Hashable]:
        return self.fetch(vp, "a", self.leaves.span(leaf), range(self.order))

    def load_leaf(self, vp: int, leaf: int) -> tuple[Array, Array]:
        return self._load(vp, self.leaves.span(leaf), range(self.order))

    def _load(self, vp: int, rows: range, columns: range) -> tuple[Array, Array]:
        block = new_block(len(rows), len(columns), self.dtype)
        self.assemble(vp, "a", rows, columns, block)
        return block, normalized(block, "a", rows.start, columns.start)

    def factor_leaf(self, vp: int, leaf: int) -> tuple[Reflectors, Reduced, float]:
        """Factor a leaf. If it is the only one, of a wide matrix, start the trailing columns."""
        reflectors, reduced, flops = super().factor_leaf(vp, leaf)
        if "trailing" in self.sweeps:
            readers = [self.trailing.vp(block) for block in range(self.trailing.count)]
            self.send(readers, "leading", (reflectors, _signs(reduced[0])))
            self.open_sweep("trailing")
        return reflectors, reduced, flops

    def use_root(self, vp: int, reduced: Reduced) -> Processed:
        r, exponents, _ = reduced
        signs = _signs(r)
        if "down" in self.sweeps:
            self.multiply_by_q(np.diag(signs).T, np.array([0]))
        r *= signs[:, None]
        return Processed(0, writes=[_part_of_r(householder.upper(r), exponents, 0)])

    def stack_operand(self, row: int, top: Array, labels: Array) -> tuple[Array, Array, Array]:
        if not self.is_full:
            return super().stack_operand(row, top, labels)
        order, columns = top.shape
        widened = np.zeros((order, columns + order), self.dtype, order="F")
        widened[:, :columns] = top
        bottom = np.eye(order, columns + order, columns, self.dtype, order="F")
        return widened, bottom, np.append(labels, row)

    def _write_q(self, vp: int, leaf: int) -> Processed:
        reflectors, (operand, labels) = self.take(vp, "leaf"), self.take(vp, "down")
        rows, order = self.leaves.span(leaf), self.order
        product, flops = self.expand(reflectors, operand)
        writes = [
            Write("q", rows.start, left, product[:, i * order : (i + 1) * order])
            for i, left in enumerate(labels.tolist())
        ]
        if self.is_full:
            rest = np.eye(len(rows), len(rows) - order, -order, self.dtype, order="F")
            householder.reflect(reflectors, rest)
            writes.append(Write("q", rows.start, rows.start + order, rest))
            flops += blas.flops(2 * order * rest.size, self.dtype)
        return Processed(flops, writes=writes)

    def _fetch_trailing(self, vp: int, block: int) -> list[Hashable]:
        return ["leading", *self.fetch(vp, "a", range(self.order), self.trailing.span(block))]

    def _project(self, vp: int, block: int) -> Processed:
        columns, (reflectors, signs) = self.trailing.span(block), self.take(vp, "leading")
        values, exponents = self._load(vp, range(self.order), columns)
        householder.reflect(reflectors, values, adjoint=True)
        values *= signs[:, None]
        flops = blas.flops(self.order * values.size, self.dtype)
        return Processed(flops, writes=[_part_of_r(values, exponents, columns.start)])


def _signs(r: Array) -> Array:
    """The signs of the diagonal of `r`, which LAPACK makes real. Zero counts as positive."""
    return np.where(r.diagonal().real < 0, -1, 1).astype(r.dtype)


def _part_of_r(values: Array, exponents: Array, left: int) -> Write:
    """Undo the scaling of the columns of R from `left` on, and check that they are in range."""
    householder.scale(values, exponents)
    is_finite = np.isfinite(householder.largest_parts(values))
    if not is_finite.all():
        raise np.linalg.LinAlgError(
            f"column {left + is_finite.argmin()} of R overflows {values.dtype}; scale a down"
        )
    return Write("r", 0, left, values)
