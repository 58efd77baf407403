"""Parses mpi4py's buffer arguments into `TypedBuffer` objects.

An argument, called a *spec* here, is either an object that exports memory or a list such as `[buf,
count, displacement, datatype]`, in which all but `buf` may be left out. A missing datatype is
inferred from the buffer's format, and a missing count from its length.
"""

from __future__ import annotations

import itertools
from array import array
from typing import Any

import numpy as np

from phoenix.mpi._data.datatypes import BY_CODE, BYTE, Datatype, integers
from phoenix.mpi._data.memory import (
    BOTTOM,
    IN_PLACE,
    bytes_and_code,
    bytes_of,
    check_byte_order,
)
from phoenix.mpi._data.typed_buffer import TypedBuffer, committed, locate, non_negative
from phoenix.mpi._objects.handles import checked_state

BY_DTYPE = {np.dtype(code): BY_CODE[code] for code in "?bhiqlBHIQLefdgFDG"}
_PLAIN_TYPES = frozenset({np.ndarray, bytes, bytearray, memoryview, array})
_ndarray = np.ndarray


def contiguous_bytes(spec: Any) -> memoryview | None:
    """Return the bytes of a common, contiguous spec, in a fraction of the time of a full parse.

    Returns None for any other spec, valid or not. The caller then parses it in full, which raises
    the proper error if there is one.
    """
    kind = type(spec)
    try:
        if kind is _ndarray:
            return spec.data.cast("B") if spec.dtype in BY_DTYPE else None
        if kind is not list and kind is not tuple:
            is_typed = kind is bytearray or kind is bytes or (kind is array and spec.typecode < "u")
            return memoryview(spec).cast("B") if is_typed else None
        obj, datatype = spec[0], spec[-1]
        if type(obj) not in _PLAIN_TYPES or type(datatype) is not Datatype:
            return None
        view, state = memoryview(obj).cast("B"), datatype._state
        if not (state.is_dense and state.is_committed):
            return None
        if len(spec) == 2:
            return None if len(view) % state.size else view
        if len(spec) == 3 and type(spec[1]) is int and 0 <= spec[1] * state.size <= len(view):
            return view[: spec[1] * state.size]
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError):
        pass
    return None


def parse_buffer(spec: Any, writable: bool = False, blocks: int = 1) -> TypedBuffer:
    """Parse the spec of a single buffer. A contiguous NumPy array takes a fast path.

    If the buffer holds several `blocks`, as in a gather, a count in the spec is the count of each
    block.
    """
    obj = datatype = None
    if type(spec) is _ndarray:
        obj, datatype = spec, BY_DTYPE.get(spec.dtype)
    elif type(spec) in (list, tuple) and len(spec) == 2 and type(spec[1]) is Datatype:
        obj, datatype = spec
    if type(obj) is _ndarray and datatype is not None and blocks == 1:
        try:
            view, state = obj.data.cast("B"), datatype._state
            count, rest = divmod(len(view), state.size)
            if state.is_dense and state.is_committed and not (rest or (writable and view.readonly)):
                return TypedBuffer(view, len(view), count, datatype)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError):
            pass  # the general path below raises the proper error, if there is one
    obj, given, displacement, datatype = _split_spec(spec, list | tuple)
    whole, datatype = _bytes_and_datatype(obj, datatype, writable)
    displacement = 0 if displacement is None else non_negative(displacement, "displacement")
    if displacement:
        _check_displacement(displacement, whole, datatype)
    if given is None:
        count = _inferred_count(whole, datatype) - displacement
        if count % blocks:
            raise ValueError(f"message: {count} entries do not divide into {blocks} blocks")
    else:
        count = non_negative(given, "count") * blocks
        if obj is None and count:
            raise ValueError(f"message: buffer is None but count is {count}")
    return locate(obj, whole, displacement * committed(datatype).extent, count, datatype, writable)


def parse_blocks(spec: Any, blocks: int, writable: bool = False) -> list[TypedBuffer]:
    """Parse a buffer that has an equal block for each rank, as Gather takes."""
    whole = parse_buffer(spec, writable, blocks or 1)
    each, datatype = whole.count // (blocks or 1), whole.datatype
    if whole.view is not None and datatype._state.is_dense:
        size = each * datatype._state.size
        views = (whole.view[index * size : (index + 1) * size] for index in range(blocks))
        return [TypedBuffer(view, len(view), each, datatype) for view in views]
    step = each * datatype._state.extent
    return [
        locate(None, whole._memory, whole._origin + index * step, each, datatype, writable)
        for index in range(blocks)
    ]


def parse_v_blocks(spec: Any, blocks: int, writable: bool = False) -> list[TypedBuffer]:
    """Parse a buffer that has a count and a displacement for each rank, as Gatherv takes."""
    obj, counts, displacements, datatype = _split_spec(spec, tuple)
    whole, datatype = _bytes_and_datatype(obj, datatype, writable)
    if counts is None:
        each, longer = divmod(_inferred_count(whole, datatype), blocks or 1)
        counts = [each + (index < longer) for index in range(blocks)]
    counts = integers([counts] * blocks if _is_integer(counts) else counts, blocks)
    if displacements is None:
        displacements = list(itertools.accumulate(counts, initial=0))[:-1]
    elif _is_integer(displacements):
        displacements = [index * displacements for index in range(blocks)]
    extent = committed(datatype).extent
    return [
        locate(obj, whole, at * extent, count, datatype, writable)
        for count, at in zip(counts, integers(displacements, blocks), strict=True)
    ]


def parse_w_blocks(spec: Any, blocks: int, writable: bool = False) -> list[TypedBuffer]:
    """Parse a buffer that has a count, byte displacement and datatype per rank, as in Alltoallw."""
    if not isinstance(spec, list | tuple):
        raise ValueError("message: expecting a list or tuple that ends with a list of datatypes")
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    obj, *middle, datatypes = spec
    counts, displacements = middle[0] if len(middle) == 1 else middle or (None, None)
    counts = integers([1] * blocks if counts is None else counts, blocks)
    displacements = integers([0] * blocks if displacements is None else displacements, blocks)
    for datatype in datatypes:
        checked_state(datatype, Datatype, "each of the datatypes")
    whole = bytes_of(obj, writable)
    return [
        locate(obj, whole, at, count, datatype, writable)
        for count, at, datatype in zip(counts, displacements, datatypes, strict=True)
    ]


def _split_spec(spec: Any, pair: Any) -> tuple[Any, Any, Any, Any]:
    """Return a spec's object, count, displacement and datatype, with None for any left out.

    A count of the type `pair` with two items is read as (count, displacement).
    """
    if not isinstance(spec, list | tuple):
        if spec is None:
            raise TypeError("message: expecting buffer or list/tuple")
        return spec, None, None, None
    if len(spec) == 4:
        return spec[0], spec[1], spec[2], spec[3]
    if len(spec) == 3:
        obj, count, datatype = spec
    elif len(spec) != 2:
        raise ValueError("message: expecting 2 to 4 items")
    elif isinstance(spec[1], Datatype | str):
        obj, count, datatype = spec[0], None, spec[1]
    else:
        obj, count, datatype = spec[0], spec[1], None
    if isinstance(count, pair) and (len(count) == 2 or pair is not tuple):
        if len(count) != 2:
            raise ValueError(f"message: expecting a count and a displacement, not {count!r}")
        count, displacement = count
        return obj, count, displacement, datatype
    return obj, count, None, datatype


def _bytes_and_datatype(obj: Any, datatype: Any, writable: bool) -> tuple[memoryview, Datatype]:
    """Return the object's memory and its datatype, which is inferred if None is given."""
    whole, code = bytes_and_code(obj, writable)
    if isinstance(datatype, Datatype):
        return whole, datatype
    if datatype is None:
        if obj is None or obj is BOTTOM:
            return whole, BYTE
        check_byte_order(code)
        datatype = code
    if datatype not in BY_CODE:
        raise KeyError(f"cannot map {datatype!r} to MPI datatype; give one, as in [buf, MPI.BYTE]")
    return whole, BY_CODE[datatype]


def _check_displacement(displacement: int, whole: memoryview, datatype: Datatype) -> None:
    extent = datatype.extent if datatype else 0
    if extent <= 0:
        raise ValueError(f"message: a displacement counts in extents, and the extent is {extent}")
    if displacement * extent > len(whole):
        raise ValueError(
            f"message: displacement {displacement} is past the end of a buffer of "
            f"{len(whole) // extent} items"
        )


def _inferred_count(whole: memoryview, datatype: Datatype) -> int:
    """Return how many items of `datatype` fill the buffer exactly."""
    if not len(whole):
        return 0
    extent = datatype.extent if datatype else 0
    if extent <= 0 or len(whole) % extent:
        raise ValueError(
            f"message: cannot infer count, buffer length {len(whole)} is not a multiple of "
            f"datatype extent {extent}"
        )
    return int(len(whole) // extent)


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def is_in_place(spec: Any) -> bool:
    """Return whether a spec means IN_PLACE. As in mpi4py, None does too."""
    if isinstance(spec, list | tuple):
        return bool(spec) and spec[0] is IN_PLACE
    return spec is IN_PLACE or spec is None
