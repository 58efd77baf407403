"""Binds BLAS and LAPACK so that they work in place on column-major views, and release the GIL.

`scipy.linalg.blas` holds the GIL and copies any block that is not contiguous. The function pointers
that SciPy exports for Cython reach the same library and do neither, so other threads can send and
receive messages during a call.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack

Array: TypeAlias = NDArray[Any]

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}

# SciPy 1.18 and later can be built to export routines that take 64-bit integers (ILP64). This
# setting is separate from the width that SciPy uses itself, and older versions do not have it.
_BLAS_BUILD = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
Integer = ctypes.c_int64 if _BLAS_BUILD.get("cython blas ilp64") else ctypes.c_int

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def routine(name: str, type_code: str) -> Callable[..., None]:
    """Return a routine such as "gemm", for the dtype with this type code, as a ctypes function."""
    full_name = _PREFIXES[type_code] + name
    capsule = cython_blas.__pyx_capi__.get(full_name) or cython_lapack.__pyx_capi__[full_name]
    signature = _capsule_name(capsule)
    arguments = [ctypes.c_void_p] * (signature.count(b",") + 1)
    return ctypes.CFUNCTYPE(None, *arguments)(_capsule_pointer(capsule, signature))


# Fortran takes everything by address, and ctypes passes the address of a bytes object's contents.
def integer(value: int) -> bytes:
    return bytes(Integer(value))


@cache
def scalar(value: float, type_code: str) -> bytes:
    return np.array(value, type_code).tobytes()


def is_column_major(a: Array) -> bool:
    rows, columns = a.shape
    down, across = a.strides
    return (rows == 1 or down == a.itemsize) and (columns == 1 or across >= rows * a.itemsize)


def readable(a: Array, like: Array) -> Array:
    """Return `a` in column-major order and with the dtype of `like`, copying only if need be."""
    if a.dtype == like.dtype and is_column_major(a):
        return a
    return np.array(a, like.dtype, order="F")


def place(a: Array) -> tuple[int, bytes]:
    """The address and leading dimension of `a`."""
    if not is_column_major(a):
        raise ValueError(f"BLAS cannot work in place on an array with strides {a.strides}")
    rows, columns = a.shape
    return a.ctypes.data, integer(a.strides[1] // a.itemsize if columns > 1 else rows)
