"""MPI's (buffer, count, datatype) triple, checked against the memory that it describes.

`buffers` builds these from the arguments of MPI calls. The datatypes here are annotated as
`Handle`, since `Datatype` itself uses this module to pack and unpack.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from phoenix.mpi._data.layout import DatatypeState
from phoenix.mpi._data.memory import BOTTOM, NO_BYTES, address_of, at_address, bytes_of
from phoenix.mpi._objects.conversions import as_count
from phoenix.mpi._objects.errors import ERR_BUFFER, ERR_COUNT, ERR_TYPE, MPIError
from phoenix.mpi._objects.handles import Handle

_FIRST_ADDRESS = 4096  # the first page of memory is never mapped, so lower addresses are mistakes


class TypedBuffer:
    """The memory that holds `count` items of `datatype`.

    If the items are contiguous, `view` is their bytes and can be sent or received directly. If they
    have gaps, `view` is None, and `read` and `write` pack and unpack them. `nbytes` is the packed
    size.
    """

    __slots__ = ("_memory", "_origin", "_runs", "count", "datatype", "nbytes", "view")

    _memory: memoryview
    _origin: int
    _runs: Any

    def __init__(self, view: memoryview | None, nbytes: int, count: int, datatype: Handle):
        self.view = view
        self.nbytes = nbytes
        self.count = count
        self.datatype: Any = datatype

    def read(self) -> memoryview:
        """Return the packed bytes. If there are no gaps, they are the program's own memory."""
        view = self.view
        return self._runs.pack(self._memory, self._origin) if view is None else view

    def write(self, data: Any) -> None:
        """Store packed bytes, of which there may be at most `nbytes`."""
        if self.view is None:
            self._runs.unpack(memoryview(data), self._memory, self._origin)
        elif len(data):
            self.view[: len(data)] = data


def locate(
    obj: Any, whole: memoryview, origin: int, count: int, datatype: Handle, writable: bool
) -> TypedBuffer:
    """Locate `count` items of `datatype` at byte `origin` of `whole`, which is the memory of `obj`.

    Raises ERR_BUFFER if the items reach outside the memory. The exception is a contiguous receive
    buffer, which is cut down to the memory that there is.
    """
    state = committed(datatype)
    if count < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {count}")
    nbytes = count * state.size
    runs = None if state.is_dense else state.layout.runs.repeated(count, state.extent)
    low, high = (0, nbytes) if runs is None else runs.bounds
    if nbytes and not 0 <= origin + low <= origin + high <= len(whole):
        whole, origin = _enclosing_memory(obj, whole, origin, low, high)
        if runs is None and writable and 0 <= origin <= len(whole):
            # MPI allows a count that is too large, so long as the message is not.
            high = nbytes = min(nbytes, len(whole) - origin)
        elif not 0 <= origin + low <= origin + high <= len(whole):
            raise MPIError(
                ERR_BUFFER,
                f"{count} of {datatype!r} reach from byte {origin + low} to {origin + high}, "
                f"and the buffer has {len(whole)}",
            )
    has_gaps = runs is not None and not runs.is_single
    view = None if has_gaps else whole[origin + low : origin + high] if nbytes else NO_BYTES
    made = TypedBuffer(view, nbytes, count, datatype)
    made._memory, made._origin, made._runs = whole, origin, runs
    return made


def _enclosing_memory(
    obj: Any, whole: memoryview, origin: int, low: int, high: int
) -> tuple[memoryview, int]:
    """Find the memory for an access that reaches outside `whole`, and the new origin within it.

    C programs treat a buffer as a bare address, and mpi4py programs inherit that. So a slice of an
    array gives access to the whole array, and BOTTOM makes the offsets absolute addresses.
    """
    if obj is BOTTOM and origin + low >= _FIRST_ADDRESS:
        return at_address(origin + low, high - low), -low
    base = obj.base if isinstance(obj, np.ndarray) else None
    if isinstance(base, np.ndarray) and base.flags.forc and len(whole):
        outer = bytes_of(base)
        return outer, origin + address_of(whole) - address_of(outer)
    return whole, origin


def committed(datatype: Handle) -> DatatypeState:
    """Return the state of a datatype, which must have been committed."""
    state: DatatypeState = datatype._live_state()
    if not state.is_committed:
        raise MPIError(ERR_TYPE, "the datatype has not been committed; call its Commit first")
    return state


def non_negative(value: Any, what: str) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"message: negative {what} {value}")
    return as_count(value)
