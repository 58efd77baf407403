"""The BLAS and LAPACK calls that several operations share. They work in place on views."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.linalg import blas

from phoenix.errors import InternalError
from phoenix.linalg._bindings import Array as Array
from phoenix.linalg._bindings import Integer, integer, place, readable, routine, scalar

# Up to this many vectors are multiplied by GEMV. GEMM first packs its left operand, which costs
# more than reading that operand once for each vector.
_VECTORS = 2
# From this length on, a call of ASUM for each column is faster than NumPy.
_LONG_COLUMN = 384
_CACHED_ELEMENTS = 1 << 15
# The order of the diagonal blocks that `solve_lower_wide` inverts. It must be a power of two. With
# 256, an LU's backward error would be ten times as large.
_INVERTED_ROWS = 32
# An inverse with a larger element is not used. After pivoting, the elements are seldom over 2, but
# they can reach 2**30.
_LARGEST_IN_INVERSE = 4


def _form(adjoint: bool, transposed: bool) -> bytes:
    """The letter that tells BLAS to use a matrix, its conjugate transpose or its transpose."""
    return b"C" if adjoint else b"T" if transposed else b"N"


def add_product(
    c: Array, a: Array, b: Array, sign: float, *, adjoint: bool = False, transposed: bool = False
) -> None:
    """`c += sign * a @ b`. With `adjoint` or `transposed`, that form of `a` takes its place."""
    rows, inner = a.shape[::-1] if adjoint or transposed else a.shape
    if c.shape != (rows, b.shape[1]) or inner != b.shape[0]:
        raise ValueError(f"the product of {a.shape} and {b.shape} does not fit {c.shape}")
    if not c.size or not inner:
        return
    target = place(c)
    a, b, code = readable(a, c), readable(b, c), c.dtype.char
    form = _form(adjoint, transposed)
    if c.shape[1] <= _VECTORS:
        matrix = (form, integer(a.shape[0]), integer(a.shape[1]), scalar(sign, code), *place(a))
        for x, y in zip(b.T, c.T, strict=True):
            routine("gemv", code)(
                *matrix, x.ctypes.data, integer(1), scalar(1, code), y.ctypes.data, integer(1)
            )
        return
    routine("gemm", code)(
        *(form, b"N", integer(rows), integer(c.shape[1]), integer(inner)),
        *(scalar(sign, code), *place(a), *place(b), scalar(1, code), *target),
    )


def _solve(side: bytes, lu: Array, b: Array, lower: bool, form: bytes, unit: bool) -> None:
    order = b.shape[side == b"R"]
    if lu.shape != (order, order):
        raise ValueError(f"a triangle of shape {lu.shape} does not fit {b.shape}")
    if not b.size:
        return
    lu, code = readable(lu, b), b.dtype.char
    routine("trsm", code)(
        *(side, b"L" if lower else b"U", form, b"U" if unit else b"N"),
        *(integer(b.shape[0]), integer(b.shape[1]), scalar(1, code), *place(lu), *place(b)),
    )


def solve_triangle(
    lu: Array,
    b: Array,
    *,
    lower: bool,
    adjoint: bool = False,
    transposed: bool = False,
    unit: bool | None = None,
) -> None:
    """`b = inv(T) @ b`, where T is a triangle of `lu`, or its adjoint or transpose.

    With `unit`, T has ones on its diagonal. By default only the lower triangle has, as in an LU.
    """
    _solve(b"L", lu, b, lower, _form(adjoint, transposed), lower if unit is None else unit)


def divide_by_upper(b: Array, lu: Array) -> None:
    """`b = b @ inv(U)`, where U is the upper triangle of `lu`."""
    _solve(b"R", lu, b, lower=False, form=b"N", unit=False)


def solve_lower_wide(lu: Array, b: Array) -> None:
    """Compute `b = inv(L) @ b` for the unit lower triangle of `lu`, faster when `b` is wide.

    TRSM runs at a third of the speed of GEMM. So L is halved recursively down to small diagonal
    blocks, and `b` is multiplied by the inverses of those blocks. If an inverse is large enough to
    cost accuracy, the function falls back to TRSM.
    """
    order, code = len(b), b.dtype.char
    if lu.shape != (order, order) or order <= _INVERTED_ROWS or b.shape[1] < _INVERTED_ROWS:
        return solve_triangle(lu, b, lower=True)
    lu, inverses = readable(lu, b), _identities(order, code).copy("F")
    # Blocks are addressed by pointer, since making NumPy views would take longer than the products.
    in_l, in_inverses, in_b = _locator(lu), _locator(inverses), _locator(b)
    one, minus_one, columns = scalar(1, code), scalar(-1, code), integer(b.shape[1])
    trsm, trmm, gemm = (routine(name, code) for name in ("trsm", "trmm", "gemm"))
    unit_lower = b"L", b"L", b"N", b"U"
    strips = [
        (top, integer(min(_INVERTED_ROWS, order - top))) for top in range(0, order, _INVERTED_ROWS)
    ]
    for top, rows in strips:
        trsm(*unit_lower, rows, rows, one, *in_l(top, top), *in_inverses(0, top))
    if not np.abs(inverses).max() <= _LARGEST_IN_INVERSE:
        return solve_triangle(lu, b, lower=True)
    for top, rows in strips:
        # The recursion is unrolled. A first half of `half` rows ends at `top`, so subtract its
        # contribution from the second half before solving that.
        if half := top & -top:
            shape = integer(min(half, order - top)), columns, integer(half)
            operands = *in_l(top, top - half), *in_b(top - half, 0)
            gemm(b"N", b"N", *shape, minus_one, *operands, one, *in_b(top, 0))
        trmm(*unit_lower, rows, columns, one, *in_inverses(0, top), *in_b(top, 0))


@lru_cache(maxsize=4)
def _identities(columns: int, type_code: str) -> Array:
    """Small identity matrices, side by side."""
    identity = np.eye(_INVERTED_ROWS, dtype=type_code)
    return np.asfortranarray(identity[:, np.arange(columns) % _INVERTED_ROWS])


def _locator(a: Array) -> Callable[[int, int], tuple[int, bytes]]:
    """Return a function of (row, column) that equals `place(a[row:, column:])`, but is faster."""
    (address, leading), down, across = place(a), a.itemsize, a.strides[1]
    return lambda row, column: (address + row * down + column * across, leading)


def factor(a: Array) -> Array:
    """Factor `a` in place by LU with partial pivoting (GETRF), and return the row swaps.

    Row `i` was swapped with row `result[i]`, for each `i` in turn. A zero pivot is left on the
    diagonal for the caller to find.
    """
    swaps = np.empty(min(a.shape), Integer)
    status = Integer()
    routine("getrf", a.dtype.char)(
        integer(a.shape[0]), integer(a.shape[1]), *place(a), swaps.ctypes.data, ctypes.byref(status)
    )
    if status.value < 0:
        raise InternalError(
            f"LAPACK's GETRF rejected its argument {-status.value} for a block of shape {a.shape}; "
            "check that SciPy runs with the LAPACK, and the integer width, that it was built for"
        )
    # The swaps are sent to other peers and saved, so their type does not depend on SciPy's build.
    return swaps.astype(np.intc) - 1


def scale(a: Array, exponent: int) -> None:
    """`a *= 2**exponent`, even if that factor is beyond the range of the dtype."""
    if not exponent:
        return
    is_extreme = abs(exponent) >= -np.finfo(a.dtype).minexp
    with np.errstate(all="ignore"):
        for part in (exponent // 2, exponent - exponent // 2) if is_extreme else (exponent,):
            a *= 2.0**part


def swap_rows(a: Array, swaps: Array, *, undo: bool = False) -> None:
    """Apply to `a` the row swaps that `factor` returned (LASWP), or with `undo` reverse them."""
    from_one = np.add(swaps, 1, dtype=Integer)
    routine("laswp", a.dtype.char)(
        *(integer(a.shape[1]), *place(a), integer(1), integer(len(swaps))),
        *(from_one.ctypes.data, integer(-1 if undo else 1)),
    )


def column_sums(a: Array) -> Array:
    """The sum of magnitudes down each column, as double-precision numbers."""
    if a.dtype.kind == "f" and len(a) >= _LONG_COLUMN:
        sums = np.array(list(map(blas.dasum if a.dtype == np.float64 else blas.sasum, a.T)))
        if np.isfinite(sums).all():  # SASUM adds in single precision, and so may overflow
            return sums
    step = max(1, _CACHED_ELEMENTS // len(a))
    with np.errstate(over="ignore"):
        parts = [np.abs(a[:, at : at + step]).sum(0, float) for at in range(0, a.shape[1], step)]
    return np.concatenate(parts)


def flops(multiply_adds: float, dtype: np.dtype[Any]) -> float:
    return multiply_adds * (8 if dtype.kind == "c" else 2)


def side_by_side(blocks: list[Array]) -> Array:
    """Concatenate the blocks horizontally into one column-major array."""
    return blocks[0] if len(blocks) == 1 else np.concatenate([block.T for block in blocks]).T
