"""An operation on one datatype, and the form in which a buffer travels while it is reduced."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from phoenix._comm.collectives.operations import Combiner, Vector, operation
from phoenix.mpi._communicators.movement import COPIED_BYTES
from phoenix.mpi._data.buffers import Span
from phoenix.mpi._data.datatypes import Datatype, Type
from phoenix.mpi._data.ops import Array, Builtin, Custom, Op
from phoenix.mpi._objects.errors import ERR_BUFFER, MPIError
from phoenix.mpi._objects.handles import checked

_DOUBLE = struct.Struct("d")
_ON_FLOATS: dict[Any, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
}


class Reducer:
    operation: Combiner
    text: str  # for the signature

    def vector(self, data: memoryview) -> Vector:
        raise NotImplementedError

    def room(self, part: Span | None) -> Array | None:
        """Where the result can be assembled, if that saves a copy."""
        return None

    def store(self, vector: Vector, part: Span, room: Array | None) -> None:
        raise NotImplementedError


class _AsWhole(Reducer):
    """A program's own function is given the whole buffer at once, as it is by Open MPI for small
    ones, since programs often rely on that."""

    def __init__(self, op: Custom, state: Type) -> None:
        datatype = Datatype._around(state)
        self.operation = Combiner(lambda left, right: op.combine(left, right.copy(), datatype))
        self.text = f"of {state.size} bytes, op from Op.Create"

    def vector(self, data: memoryview) -> Vector:
        return [np.frombuffer(data, np.uint8)]

    def store(self, vector: Vector, part: Span, room: Array | None) -> None:
        part.write(vector[0])


@dataclass(frozen=True)
class _InPlace(Combiner):
    def _on_arrays(self, left: Array, right: Array, into: Array) -> None:
        self.function(left, right, into)  # type: ignore[call-arg]


class _AsArray(Reducer):
    def __init__(self, op: Builtin, dtype: np.dtype[Any], text: str) -> None:
        self.operation = _InPlace(op.combine)  # type: ignore[arg-type]
        self._dtype, self.text = dtype, text

    def vector(self, data: memoryview) -> Vector:
        return np.frombuffer(data, self._dtype)

    def room(self, part: Span | None) -> Array | None:
        return None if part is None or part.view is None else np.frombuffer(part.view, self._dtype)

    def store(self, vector: Vector, part: Span, room: Array | None) -> None:
        if room is not None:
            room[:] = vector  # nothing, if it was assembled there
        else:
            part.write(vector.view(np.uint8))


class _AsBytes(Reducer):
    """Quicker to send than a small array. The algorithms take it for a bare number."""

    def __init__(self, op: Builtin, dtype: np.dtype[Any], text: str) -> None:
        def combine(left: bytes, right: bytes) -> bytes:
            total = np.frombuffer(bytearray(right), dtype)
            op.combine(np.frombuffer(left, dtype), total, total)
            return total.tobytes()

        self.operation, self.text = Combiner(combine), text

    def vector(self, data: memoryview) -> Vector:
        return bytes(data)

    def store(self, vector: Vector, part: Span, room: Array | None) -> None:
        part.write(vector[0] if type(vector) is list else vector)


class _AsFloat(Reducer):
    """One double, which iterative programs reduce at every step, needs no call of NumPy's."""

    def __init__(self, name: str, text: str) -> None:
        self.operation, self.text = operation(name), text

    def vector(self, data: memoryview) -> Vector:
        return _DOUBLE.unpack(data)[0]

    def store(self, vector: Vector, part: Span, room: Array | None) -> None:
        part.write(_DOUBLE.pack(vector[0] if type(vector) is list else vector))


def reducer_for(op: Op, part: Span, *, is_cut: bool = False) -> Reducer:
    """`is_cut`: the caller makes several vectors of the buffer."""
    state, datatype = checked(op, Op, "op"), part.datatype._state
    if part.nbytes < part.count * datatype.size:
        raise MPIError(ERR_BUFFER, f"the buffer is too small for {part.count} of {part.datatype!r}")
    if type(state) is Custom:
        return _AsWhole(state, datatype)
    return _predefined(state, datatype, None if is_cut else part.nbytes)


@lru_cache(maxsize=1024)
def _predefined(op: Builtin, datatype: Type, nbytes: int | None) -> Reducer:
    dtype = op.dtype_for(datatype)
    text = f"of {datatype.name if dtype.names else dtype}, op={op.name}"
    if nbytes is None or nbytes >= COPIED_BYTES:
        return _AsArray(op, dtype, text)
    if nbytes == _DOUBLE.size and dtype == np.float64 and op.ufunc in _ON_FLOATS:
        return _AsFloat(_ON_FLOATS[op.ufunc], text)
    return _AsBytes(op, dtype, text)
