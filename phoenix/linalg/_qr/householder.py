"""The arithmetic of a QR on one peer: Householder reflectors, and scaling by powers of two.

The LAPACK routines here keep their reflectors in the compact WY form, and so spend most of their
time in matrix products even on a tall block. All arrays are column-major and are changed in place.
"""

import ctypes
from typing import TypeAlias

import numpy as np

from phoenix.errors import InternalError
from phoenix.linalg._bindings import Array, Integer, integer, place, readable, routine

# A unitary matrix, as LAPACK's V (the Householder vectors) and T (a triangle for each panel).
Reflectors: TypeAlias = tuple[Array, Array]

_NARROW_PANEL, _WIDE_PANEL = 32, 64
_COLUMNS_FOR_WIDE_PANELS = 384
# The exponent of a column of zeros, which must be less than that of any other column.
_ZERO_EXPONENT = -(1 << 16)


def _call(name: str, t: Array, columns: int, *arguments: object) -> None:
    """Call a routine that changes `columns` columns. Its workspace and status are added here."""
    work, status = np.empty(len(t) * columns, t.dtype), Integer()
    routine(name, t.dtype.char)(*arguments, work.ctypes.data, ctypes.byref(status))
    if status.value:
        raise InternalError(f"LAPACK's {name.upper()} rejected its argument {-status.value}")


def _new_t(a: Array) -> Array:
    columns = a.shape[1]
    panel = _WIDE_PANEL if columns >= _COLUMNS_FOR_WIDE_PANELS else _NARROW_PANEL
    return np.zeros((min(panel, columns), columns), a.dtype, order="F")


def _form(c: Array, adjoint: bool) -> bytes:
    if not adjoint:
        return b"N"
    return b"C" if c.dtype.kind == "c" else b"T"


def factor(a: Array) -> Reflectors:
    """Factor a block that is not wide (GEQRT). R is left in its upper triangle."""
    t = _new_t(a)
    _call("geqrt", t, a.shape[1], *map(integer, (*a.shape, len(t))), *place(a), *place(t))
    return a, t


def reflect(q: Reflectors, c: Array, *, adjoint: bool = False) -> None:
    """Multiply `c` by the Q that `factor` returned, or by its conjugate transpose (GEMQRT)."""
    if c.size:
        v, t = (readable(part, c) for part in q)
        sizes = map(integer, (*c.shape, v.shape[1], len(t)))
        operands = *place(v), *place(t), *place(c)
        _call("gemqrt", t, c.shape[1], b"L", _form(c, adjoint), *sizes, *operands)


def factor_pair(top: Array, bottom: Array) -> Reflectors:
    """Factor one upper triangle stacked on another (TPQRT). R is left in `top`."""
    t, order = _new_t(top), len(top)
    sizes = map(integer, (order, order, order, len(t)))
    _call("tpqrt", t, order, *sizes, *place(top), *place(bottom), *place(t))
    return bottom, t


def reflect_pair(q: Reflectors, top: Array, bottom: Array, *, adjoint: bool = False) -> None:
    """Like `reflect`, for the Q of `factor_pair` and `top` stacked on `bottom` (TPMQRT)."""
    if top.size:
        v, t = (readable(part, top) for part in q)
        order, columns = top.shape
        sizes = map(integer, (order, columns, order, order, len(t)))
        operands = *place(v), *place(t), *place(top), *place(bottom)
        _call("tpmqrt", t, columns, b"L", _form(top, adjoint), *sizes, *operands)


def upper(a: Array) -> Array:
    """A column-major copy of `a` with zeros below the diagonal."""
    return np.asfortranarray(np.tril(a.T).T)


def _real_parts(a: Array) -> Array:
    """A view with one row for each column of `a`, holding its real and imaginary parts."""
    return a.T.view(a.real.dtype)


def scale(a: Array, exponents: Array) -> None:
    """Multiply each column by two to the power of its exponent. Overflow gives infinities."""
    if exponents.any():
        parts = _real_parts(a)
        with np.errstate(over="ignore", under="ignore"):
            np.ldexp(parts, exponents[:, None], out=parts)


def largest_parts(a: Array) -> Array:
    """The largest magnitude of a real or imaginary part in each column. A NaN is passed on."""
    parts = _real_parts(a)
    largest: Array = np.maximum(parts.max(1), -parts.min(1))
    return largest


def normalize(a: Array, largest: Array) -> Array:
    """Bring huge and tiny columns near to 1, and return the exponents that would restore them.

    `largest` comes from `largest_parts`. Scaling a column scales that column of R and leaves Q as
    it is. With a power of two, it also causes no rounding.
    """
    exponents: Array = np.frexp(largest)[1]
    exponents[abs(exponents) < np.finfo(a.dtype).maxexp // 4] = 0
    scale(a, -exponents)
    exponents[largest == 0] = _ZERO_EXPONENT
    return exponents


def squared_norms(a: Array, exponents: Array) -> Array:
    """The squared 2-norm, in double precision, of each column after scaling by `exponents`."""
    wide = np.array(a, np.result_type(a.dtype, float), order="F")
    scale(wide, exponents)
    with np.errstate(over="ignore", under="ignore"):
        sums: Array = np.square(_real_parts(wide)).sum(1)
    return sums
