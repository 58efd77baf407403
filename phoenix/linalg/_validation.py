"""Checks the shapes, dtypes and arrays that a program passes to the matrix functions."""

import inspect
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import issparse

from phoenix.linalg._blas import Array


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r:.60}")
    return operator.index(value)


def positive(value: Any, what: str) -> int:
    if (number := integer(value, what)) < 1:
        raise ValueError(f"{what} must be at least 1, not {number}")
    return number


def checked_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise TypeError(f"a shape is (rows, columns), not {shape!r:.60}")
    return positive(shape[0], "the number of rows"), positive(shape[1], "the number of columns")


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The BLAS dtype (real or complex, single or double) in which to compute with `dtype`."""
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def checked_dtype(wanted: DTypeLike | None, found: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a new matrix: `wanted` if given, or else one that suits values of `found`."""
    if wanted is None:
        return working_dtype(found)
    dtype = np.dtype(wanted)
    if dtype.char not in "fdFD":
        raise TypeError(f"a Matrix holds float32, float64, complex64 or complex128, not {dtype}")
    return np.dtype(dtype.char)


def refuse_unawaited(value: object, what: str) -> None:
    """Raise a helpful TypeError if `value` is a coroutine, which means a forgotten `await`."""
    if inspect.iscoroutine(value):
        raise TypeError(f"{what} is a coroutine; put `await` before {value.__qualname__}(...)")


def numbers(values: ArrayLike, what: str) -> Array:
    """Return `values` as a dense numeric array. `what` names them in an error."""
    refuse_unawaited(values, what)
    parts = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        raise TypeError(f"{what} is masked, and matrices here have no mask; pass .filled(value)")
    if issparse(values):
        raise TypeError(f"{what} is sparse, and matrices here are dense; pass its .toarray()")
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        held = f"an array of {array.dtype}" if array.ndim else type(values).__name__
        raise TypeError(f"{what} must hold numbers, but is {held}")
    return array


def as_columns(values: ArrayLike, what: str) -> Array:
    """Return `values` as a two-dimensional array. A vector becomes one column."""
    array = numbers(values, what)
    if array.ndim not in (1, 2):
        raise ValueError(f"{what} must have one or two dimensions, but has shape {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert `values` to `dtype`. Raises on overflow, or if imaginary parts would be lost."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        if values.imag.any():
            raise TypeError(
                f"{dtype} cannot hold the imaginary parts of these values; pass a complex dtype"
            )
        values = values.real
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype, copy=False)
    except FloatingPointError:
        raise ValueError(f"some of these values are too large for {dtype}") from None
