"""The fast path for buffer arguments that are one contiguous run of bytes."""

from array import array
from typing import Any

import numpy as np

from phoenix.mpi._data.buffers import BY_DTYPE
from phoenix.mpi._data.datatypes import Datatype

_PLAIN_TYPES = frozenset({np.ndarray, bytes, bytearray, memoryview, array})
_ndarray = np.ndarray


def plain_bytes(spec: Any) -> memoryview | None:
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
