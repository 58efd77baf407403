"""The arithmetic of a Cholesky factorisation, done in place on views by BLAS and LAPACK."""

import ctypes
from collections.abc import Sequence

import numpy as np

from phoenix.errors import InternalError
from phoenix.linalg._bindings import Array, Integer, integer, place, readable, routine, scalar
from phoenix.linalg._tiles import new_block

# `divide_by_adjoint` leaves triangles up to this order to TRSM.
_SMALL_TRIANGLE = 64
# The elements of a row are copied slowly if they are a power of two apart.
_PADDING_ROWS = 8
_CACHED_ELEMENTS = 1 << 15


def factor_tile(tile: Array) -> int:
    """Replace the lower triangle of `tile` by its Cholesky factor (POTRF).

    Return the order of the first leading minor that is not positive definite, or 0 if all are.
    """
    status = Integer()
    routine("potrf", tile.dtype.char)(b"L", integer(len(tile)), *place(tile), ctypes.byref(status))
    if status.value < 0:
        raise InternalError(
            f"LAPACK's POTRF rejected its argument {-status.value} for a tile of {len(tile)} rows; "
            "check that SciPy runs with the LAPACK, and the integer width, that it was built for"
        )
    # Some implementations accept a pivot that is NaN.
    broken = np.flatnonzero(~np.isfinite(tile.diagonal()[: status.value or None]))
    return int(broken[0]) + 1 if len(broken) else status.value


def divide_by_adjoint(b: Array, tile: Array) -> None:
    """`b = b @ inv(L).conj().T`, where L is the lower triangle of `tile`.

    TRSM can be three times as slow as GEMM, so L is halved recursively, which leaves most of the
    work to GEMM. Nothing is inverted, because the blocks of L may be ill-conditioned.
    """
    order, code = len(tile), b.dtype.char
    if order > _SMALL_TRIANGLE:
        half = order // 2
        divide_by_adjoint(b[:, :half], tile[:half, :half])
        subtract_product(b[:, half:], b[:, :half], tile[half:, :half])
        divide_by_adjoint(b[:, half:], tile[half:, half:])
    elif b.size:
        tile = readable(tile, b)
        routine("trsm", code)(
            *(b"R", b"L", b"C", b"N", integer(len(b)), integer(order)),
            *(scalar(1, code), *place(tile), *place(b)),
        )


def subtract_product(c: Array, left: Array, right: Array) -> None:
    """`c -= left @ right.conj().T` (GEMM)."""
    if c.shape != (len(left), len(right)) or left.shape[1] != right.shape[1]:
        raise ValueError(f"the product of {left.shape} and {right.shape} does not fit {c.shape}")
    if c.size:
        left, right, code = readable(left, c), readable(right, c), c.dtype.char
        routine("gemm", code)(
            *(b"N", b"C", integer(len(left)), integer(len(right)), integer(left.shape[1])),
            *(scalar(-1, code), *place(left), *place(right), scalar(1, code), *place(c)),
        )


def subtract_square(c: Array, a: Array) -> None:
    """`c -= a @ a.conj().T`, in the lower triangle of `c` only (SYRK or HERK)."""
    if c.shape != (len(a), len(a)):
        raise ValueError(f"the square of {a.shape} does not fit {c.shape}")
    a, code = readable(a, c), c.dtype.char
    routine("herk" if c.dtype.kind == "c" else "syrk", code)(
        *(b"L", b"N", integer(len(c)), integer(a.shape[1])),
        *(scalar(-1, code.lower()), *place(a), scalar(1, code.lower()), *place(c)),
    )


def subtract_staircase(
    c: Array, left: Array, right: Array, tops: Sequence[int], block: int
) -> None:
    """Do `subtract_product` in each `block` columns of `c` only from their row in `tops` down.

    `tops` must not fall. The rows that all columns share take one wide product, and the steps above
    them are halved recursively, so that the products are large and none of their work is wasted.
    """
    if not tops:
        return
    top, middle = tops[-1], len(tops) // 2
    subtract_product(c[top:], left[top:], right)
    for first, end in (0, middle), (middle, len(tops) - 1):
        columns = slice(first * block, end * block)
        subtract_staircase(c[:top, columns], left[:top], right[columns], tops[first:end], block)


def stacked(tiles: Sequence[Array]) -> Array:
    """Concatenate tiles vertically into a column-major array that is quick to transpose."""
    rows = sum(map(len, tiles))
    room = new_block(rows + _PADDING_ROWS, tiles[0].shape[1], tiles[0].dtype)
    return np.concatenate(tiles, out=room[:rows])


def copy_conjugate(target: Array, source: Array) -> None:
    target[:] = source
    if target.dtype.kind == "c":
        np.conjugate(target, out=target)


def magnitude_sums(a: Array) -> tuple[Array, Array]:
    """The sums of magnitudes down each column and along each row, in double precision."""
    down, along = np.zeros(a.shape[1]), np.zeros(len(a))
    step = max(1, _CACHED_ELEMENTS // max(1, len(a)))
    with np.errstate(over="ignore"):
        for at in range(0, a.shape[1], step):
            magnitudes = np.abs(a[:, at : at + step]).astype(float, copy=False)
            down[at : at + step] = magnitudes.sum(0)
            along += magnitudes.sum(1)
    return down, along
