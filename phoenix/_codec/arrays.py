"""Encodes NumPy arrays and scalars. This module is imported when the first of them is met."""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from phoenix import _limits
from phoenix._codec.buffer_pool import allocate
from phoenix._codec.user_classes import Builder, NeedsPickle

_SIMPLE_DTYPE = re.compile(r"[qQ]|[<>|][biufcSUVmM]\d+(\[\w+\])?")
# The encoded name of each numeric dtype. longlong is named by its character, because "<i8" would
# decode as int64, which compares equal but is a different type.
_NUMBER_NAMES = {
    type(dtype): dtype.char if dtype.char in "qQ" else dtype.str
    for dtype in map(np.dtype, "?bBhHiIlLqQefdgFDG")
}


class _UnsendableDtype(Exception):
    pass


def dtype_tree(dtype: np.dtype[Any]) -> Any:
    """Describe a dtype in plain values.

    A simple dtype is a string, a subarray is (base, shape), and a structured dtype is (fields, item
    size, is aligned, is a record).
    """
    if dtype.names is not None and dtype.fields is not None:
        fields = []
        for name in dtype.names:
            field_dtype, offset, *titles = dtype.fields[name]
            if titles and type(titles[0]) is not str:
                raise _UnsendableDtype
            fields.append((name, dtype_tree(field_dtype), offset, titles[0] if titles else None))
        return tuple(fields), dtype.itemsize, dtype.isalignedstruct, dtype.type is np.record
    if dtype.subdtype is not None:
        return dtype_tree(dtype.subdtype[0]), dtype.subdtype[1]
    if not _SIMPLE_DTYPE.fullmatch(dtype.str) or np.dtype(dtype.str) != dtype:
        raise _UnsendableDtype
    return dtype.str


@functools.lru_cache(maxsize=256)
def dtype_from_tree(tree: Any) -> np.dtype[Any]:
    """Rebuild a dtype from the result of `dtype_tree`, refusing any that could hold objects."""
    dtype: np.dtype[Any]
    if type(tree) is str:
        if not _SIMPLE_DTYPE.fullmatch(tree):
            raise ValueError(f"{tree!r:.40} is not a sendable dtype")
        dtype = np.dtype(tree)
    elif len(tree) == 2:
        dtype = np.dtype((dtype_from_tree(tree[0]), tree[1]))
    else:
        fields, itemsize, aligned, is_record = tree
        layout: Any = {
            "names": [name for name, _, _, _ in fields],
            "formats": [dtype_from_tree(inner) for _, inner, _, _ in fields],
            "offsets": [offset for _, _, offset, _ in fields],
            "titles": [title for _, _, _, title in fields],
            "itemsize": itemsize,
        }
        dtype = np.dtype(layout, align=bool(aligned))
        if is_record:
            dtype = np.dtype((np.record, dtype))
    return dtype


def _array(array: NDArray[Any], buffers: list[memoryview]) -> Any:
    """Encode an array: inside the body if it is small, and otherwise as a buffer."""
    dtype = array.dtype
    name = _NUMBER_NAMES.get(type(dtype))
    if name is None or not dtype.isnative:
        try:
            name = dtype_tree(dtype)
        except _UnsendableDtype:
            return _array_of_objects(array)
    fortran = array.ndim > 1 and _runs_down_columns(array)
    size = array.nbytes
    if size <= _limits.INLINE_BYTES:
        return {"array": (name, array.shape, fortran, array.tobytes("F" if fortran else "C"))}
    buffers.append(array.ravel("F" if fortran else "C").view(np.uint8).data)
    return {"array": (name, array.shape, fortran, {"buffer": size})}


def _runs_down_columns(array: NDArray[Any]) -> bool:
    """Whether to send `array` in Fortran order.

    That includes slices of Fortran arrays, so that they arrive in the order that BLAS needs.
    """
    flags, strides = array.flags, array.strides
    return not flags.c_contiguous and (flags.f_contiguous or 0 < abs(strides[0]) < abs(strides[-1]))


def _copy_of_numbers(array: NDArray[Any]) -> NDArray[Any] | None:
    """Copy a numeric array as sending it would. Return None if its dtype is not numeric."""
    if type(array.dtype) not in _NUMBER_NAMES:
        return None
    order: Literal["C", "F"] = "F" if array.ndim > 1 and _runs_down_columns(array) else "C"
    if array.nbytes < _limits.PIECE_BYTES:
        return array.copy(order)
    copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, allocate(array.nbytes), order=order)
    copy[...] = array
    return copy


def _array_of_objects(array: NDArray[Any]) -> Any:
    """Encode an array whose elements are pointers: strings as a list. Others need pickle."""
    dtype: Any = array.dtype
    if dtype.kind == "T":
        missing = (dtype.na_object,) if hasattr(dtype, "na_object") else ()
        if all(type(mark) in (type(None), float, str) for mark in missing):
            return {"strings": (array.shape, dtype.coerce, missing, array.ravel().tolist())}
    advice = f"its dtype is {dtype}; give it a dtype of plain data, convert it with .tolist()"
    raise NeedsPickle(array, advice)


def _build_array(parts: tuple[Any, ...]) -> NDArray[Any]:
    """Rebuild an array, directly on its buffer if that is writable and aligned."""
    name, shape, fortran, data = parts
    if type(data) is bytes:
        is_own = False
    elif type(data) is memoryview:
        is_own = not data.readonly
    else:
        raise ValueError("an array came without its bytes")
    memory = data if is_own else bytearray(data)
    array: NDArray[Any]
    if fortran:
        array = np.ndarray(shape, dtype_from_tree(name), memory, order="F")
    else:
        array = np.ndarray(shape, dtype_from_tree(name), memory)
    if array.nbytes != len(memory):
        raise ValueError(f"an array of {array.nbytes} bytes came with {len(memory)}")
    return array.copy("K") if is_own and not array.flags.aligned else array


def _build_strings(parts: tuple[Any, ...]) -> NDArray[Any]:
    shape, coerce, missing, items = parts
    if any(type(item) not in (type(None), float, str) for item in (*missing, *items)):
        raise ValueError("an array of strings holds something else")
    options = {"na_object": missing[0]} if missing else {}
    return np.array(items, np.dtypes.StringDType(coerce=coerce, **options)).reshape(shape)


def _scalar(scalar: np.generic, buffers: list[memoryview]) -> Any:
    name = _NUMBER_NAMES.get(type(scalar.dtype))
    if name is not None:
        return {"scalar": (name, scalar.tobytes())}
    # Strings are sent as themselves, because going through an array would drop trailing NULs.
    if isinstance(scalar, str):
        return {"scalar": (None, str.__str__(scalar))}
    if isinstance(scalar, bytes):
        return {"scalar": (None, bytes(memoryview(scalar))[: len(scalar)])}
    try:
        return {"scalar": (dtype_tree(scalar.dtype), scalar.tobytes())}
    except _UnsendableDtype:
        raise NeedsPickle(scalar, f"its dtype is {scalar.dtype}; convert it with .item()") from None


def _build_scalar(parts: tuple[Any, ...]) -> Any:
    name, data = parts
    if name is None:
        return np.str_(data) if type(data) is str else np.bytes_(bytes(memoryview(data)))
    return _build_array((name, (), False, data))[()]


def leaf_for(cls: type) -> Callable[[Any, list[memoryview]], Any] | None:
    """Return the encoder for a NumPy array or scalar type, or None for any other type."""
    if cls is np.ndarray:
        return _array
    # Reductions usually return these two types, so they have a faster encoding of their own.
    if cls is np.float64:
        return lambda number, _: {"float64": float(number)}
    if cls is np.int64:
        return lambda number, _: {"int64": int(number)}
    return _scalar if issubclass(cls, np.generic) else None


COPIERS: dict[type, Callable[[Any], Any]] = {
    np.ndarray: _copy_of_numbers,
    np.float64: np.float64,
    np.int64: np.int64,
}
BUILDERS: dict[str, Builder] = {
    "array": _build_array,
    "scalar": _build_scalar,
    "float64": lambda number: np.float64(float(number)),
    "int64": lambda number: np.int64(int(number)),
    "strings": _build_strings,
}
