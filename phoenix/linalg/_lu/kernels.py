"""All of the LU's arithmetic, and all its copying of matrix data.

The tasks call these as `kernels.name(...)`. So a simulation can replace them, to charge for each
call or to leave out the arithmetic.
"""

import numpy as np

from phoenix.linalg._bindings import Array, integer, place, readable, routine, scalar
from phoenix.linalg._blas import column_sums, divide_by_upper, factor, solve_lower_wide, swap_rows
from phoenix.linalg._tiles import new_block, snapshot, warm_buffer

__all__ = [
    "column_sums",
    "copy",
    "diagonal",
    "divide_by_upper",
    "factor",
    "put_rows",
    "rows_side_by_side",
    "snapshot",
    "solve_lower_rows",
    "solve_lower_wide",
    "stack",
    "subtract_product",
    "swap_rows",
    "swap_rows_with",
    "take_rows",
    "triangle_sums",
    "uninitialized_rows",
    "warm_buffer",
]


def copy(target: Array, source: Array) -> None:
    target[:] = source


def diagonal(a: Array) -> Array:
    return a.diagonal()


def triangle_sums(a: Array) -> Array:
    """The sum of magnitudes down each column of the upper triangle of `a`."""
    return column_sums(np.tril(a.T).T)


def stack(parts: list[Array]) -> Array:
    """Copy `parts`, one above another, into a new column-major array."""
    stacked = new_block(sum(map(len, parts)), parts[0].shape[1], parts[0].dtype)
    return np.concatenate(parts, out=stacked)


def take_rows(a: Array, rows: Array) -> Array:
    """Copy some rows of `a` into a new row-major array."""
    taken: Array = np.ascontiguousarray(a[rows])
    return taken


def put_rows(a: Array, rows: Array, values: Array) -> None:
    a[rows] = values


def swap_rows_with(top: Array, others: dict[int, Array], partners: list[tuple[int, int]]) -> None:
    """Swap each row of `top` in turn with `others[key][row]`, for its (key, row) in `partners`.

    This is LASWP for a matrix whose rows lie in several column-major arrays.
    """
    swap, width, size = routine("swap", top.dtype.char), integer(top.shape[1]), top.itemsize
    (address, stride), places = place(top), {key: place(a) for key, a in others.items()}
    for i, (key, row) in enumerate(partners):
        other, other_stride = places[key]
        swap(width, address + i * size, stride, other + row * size, other_stride)


def uninitialized_rows(shape: tuple[int, ...], like: Array) -> Array:
    """Make a row-major array with the dtype of `like`."""
    return new_block(shape[1], shape[0], like.dtype).T


def rows_side_by_side(parts: list[Array]) -> Array:
    """Concatenate row-major arrays horizontally. A single one is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def solve_lower_rows(lu: Array, b: Array) -> None:
    """`b = inv(L) @ b`, for the unit lower triangle of `lu` and a row-major `b`."""
    lu, code = readable(lu, b), b.dtype.char
    # BLAS sees the transpose of `b`, so it divides that from the right by the transpose of L.
    routine("trsm", code)(
        *(b"R", b"L", b"T", b"U", integer(b.shape[1]), integer(len(b))),
        *(scalar(1, code), *place(lu), *place(b.T)),
    )


def subtract_product(c: Array, a: Array, b: Array) -> None:
    """`c -= a @ b`. `b` may be row-major or column-major, and is not copied in either case."""
    if not c.size:
        return
    is_row_major = b.strides[1] == b.itemsize and b.strides[0] >= b.shape[1] * b.itemsize
    a, stored, code = readable(a, c), readable(b.T if is_row_major else b, c), c.dtype.char
    routine("gemm", code)(
        *(b"N", b"T" if is_row_major else b"N", *map(integer, (*c.shape, len(b)))),
        *(scalar(-1, code), *place(a), *place(stored), scalar(1, code), *place(c)),
    )
