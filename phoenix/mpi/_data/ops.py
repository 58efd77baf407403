"""`MPI.Op` and the predefined reduction operations, for Python objects and for buffers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix.mpi._data.buffer_arguments import parse_buffer
from phoenix.mpi._data.datatypes import Datatype
from phoenix.mpi._data.layout import DatatypeState
from phoenix.mpi._data.memory import buffer
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.conversions import checked_callable
from phoenix.mpi._objects.errors import ERR_OP, MPIError
from phoenix.mpi._objects.handles import Handle, State, method_property, predefine

Array: TypeAlias = NDArray[Any]

_BITWISE_FAMILIES = frozenset({"integer", "address"})
_LOGICAL_FAMILIES = _BITWISE_FAMILIES | {"logical"}
_ORDERED_FAMILIES = _BITWISE_FAMILIES | {"real"}
_NUMERIC_FAMILIES = _ORDERED_FAMILIES | {"complex"}


class BuiltinOp(State):
    """The state of a predefined operation, such as SUM.

    It has one function for Python objects and one for arrays, and applies only to datatypes of the
    given `families`.
    """

    commutes = True

    def __init__(
        self, on_objects: Callable[..., Any], ufunc: Callable[..., Any], families: frozenset[str]
    ) -> None:
        self.on_objects = on_objects
        self.ufunc = ufunc
        self.families = families

    def dtype_for(self, state: DatatypeState | None) -> np.dtype[Any]:
        """Return the dtype in which to combine this datatype's packed data, or raise ERR_OP."""
        if state is None or state.dtype is None or state.family not in self.families:
            what = state.name if state is not None and state.constant else "a derived datatype"
            raise MPIError(ERR_OP, f"{self.name} does not reduce {what}; use Op.Create")
        return np.dtype("b") if state.dtype.kind == "S" else state.dtype

    def combine(self, left: Array, right: Array, into: Array) -> None:
        if into.dtype.kind in "fc":
            with np.errstate(all="ignore"):  # as in C, overflow gives infinity and no warning
                self.ufunc(left, right, out=into)
        else:
            self.ufunc(left, right, out=into)


class UserOp(State):
    """The state of an operation made by Op.Create from the program's own function."""

    def __init__(self, function: Callable[..., Any], commutes: bool) -> None:
        self.function = function
        self.commutes = commutes
        self.name = f"Op.Create({getattr(function, '__name__', type(function).__name__)})"

    def on_objects(self, left: Any, right: Any) -> Any:
        return self.function(left, right, None)

    def combine(self, left: Array, right: Array, datatype: Datatype) -> Array:
        """Apply the function to two arrays of packed bytes, and return the packed result.

        `right` may be overwritten. The function expects buffers laid out as the datatype says, so
        data with gaps is unpacked for it first.
        """
        state = datatype._state
        count = len(right) // state.size if state.size else 0
        if not count:
            return right
        if state.is_dense:
            self.function(buffer(left), buffer(right), datatype)
            return right
        runs = state.layout.runs.repeated(count, state.extent)
        origin = max(-runs.bounds[0], 0)
        length = origin + max(runs.bounds[1], count * state.extent)
        first, second = np.zeros(length, np.uint8), np.zeros(length, np.uint8)
        runs.unpack(left.data, first.data, origin)
        runs.unpack(right.data, second.data, origin)
        self.function(buffer(first[origin:]), buffer(second[origin:]), datatype)
        return np.frombuffer(runs.pack(second.data, origin), np.uint8)


class Op(Handle):
    """A handle on a reduction operation. Calling it combines two Python objects."""

    _ERROR, _NULL = ERR_OP, "OP_NULL"

    def __call__(self, x: Any, y: Any) -> Any:
        if self._state is None:
            raise ValueError("cannot call an operation that is null, or has been freed")
        return self._state.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[..., Any], commute: bool = False) -> Self:
        return cls._from_state(UserOp(checked_callable(function, "function"), bool(commute)))

    def _reduce_by_value(self) -> tuple[Any, ...]:
        return type(self).Create, (self._state.function, self._state.commutes)

    def Is_commutative(self) -> bool:
        return bool(self._live_state().commutes)

    is_commutative = method_property("Is_commutative")
    is_predefined = property(lambda self: bool(self._constant()))

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        send, recv = parse_buffer(inbuf), parse_buffer(inoutbuf, True)
        check_matching(send, recv)
        state = self._live_state()
        left, right = np.frombuffer(send.read(), np.uint8), np.frombuffer(recv.read(), np.uint8)
        if isinstance(state, UserOp):
            right = state.combine(left, right, recv.datatype)
        else:
            dtype = state.dtype_for(recv.datatype._state)
            state.combine(left.view(dtype), right.view(dtype), right.view(dtype))
        recv.write(right.data)


def check_matching(send: TypedBuffer, recv: TypedBuffer, count: int | None = None) -> None:
    """Check that the send and receive buffers of a reduction agree in datatype and count.

    The error is a ValueError, because mpi4py makes this check itself before it calls MPI.
    """
    first, second = send.datatype._state, recv.datatype._state
    # NumPy has two names for 64-bit integers, which DLPack and so mpi4py do not tell apart.
    if first is not second and (first.dtype is None or first.dtype != second.dtype):
        raise ValueError("mismatch in send and receive MPI datatypes")
    count = recv.count if count is None else count
    if send.count != count:
        raise ValueError(f"mismatch in send count {send.count} and receive count {count}")


def _location_op(wins: Callable[[Any, Any], Any]) -> BuiltinOp:
    """Build MAXLOC or MINLOC, on (value, index) pairs. On a tie, the lower index wins."""

    def on_objects(x: Any, y: Any) -> Any:
        (u, i), (v, j) = x, y
        return (u, i) if wins(u, v) else (v, j) if wins(v, u) or j < i else (u, i)

    def on_arrays(left: Array, right: Array, out: Array) -> None:
        tied = (left["value"] == right["value"]) & (left["index"] < right["index"])
        out[...] = np.where(wins(left["value"], right["value"]) | tied, left, right)

    return BuiltinOp(on_objects, on_arrays, frozenset({"pair"}))


def _logical_op(ufunc: np.ufunc, on_truths: Callable[[bool, bool], bool]) -> BuiltinOp:
    return BuiltinOp(lambda x, y: on_truths(bool(x), bool(y)), ufunc, _LOGICAL_FAMILIES)


def _define(name: str, state: BuiltinOp) -> Op:
    return predefine(Op._from_state(state), name)


OP_NULL = predefine(Op(), "OP_NULL")
MAX = _define("MAX", BuiltinOp(lambda x, y: y if y > x else x, np.maximum, _ORDERED_FAMILIES))
MIN = _define("MIN", BuiltinOp(lambda x, y: y if y < x else x, np.minimum, _ORDERED_FAMILIES))
SUM = _define("SUM", BuiltinOp(operator.add, np.add, _NUMERIC_FAMILIES))
PROD = _define("PROD", BuiltinOp(operator.mul, np.multiply, _NUMERIC_FAMILIES))
LAND = _define("LAND", _logical_op(np.logical_and, operator.and_))
LOR = _define("LOR", _logical_op(np.logical_or, operator.or_))
LXOR = _define("LXOR", _logical_op(np.logical_xor, operator.xor))
BAND = _define("BAND", BuiltinOp(operator.and_, np.bitwise_and, _BITWISE_FAMILIES))
BOR = _define("BOR", BuiltinOp(operator.or_, np.bitwise_or, _BITWISE_FAMILIES))
BXOR = _define("BXOR", BuiltinOp(operator.xor, np.bitwise_xor, _BITWISE_FAMILIES))
MAXLOC = _define("MAXLOC", _location_op(operator.gt))
MINLOC = _define("MINLOC", _location_op(operator.lt))
# Only windows apply these two to buffers, and they do so without the ufunc.
REPLACE = _define("REPLACE", BuiltinOp(lambda x, y: y, np.add, frozenset()))
NO_OP = _define("NO_OP", BuiltinOp(lambda x, y: x, np.add, frozenset()))

__all__ = [
    "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR", "MAX", "MAXLOC", "MIN", "MINLOC", "NO_OP",
    "OP_NULL", "PROD", "REPLACE", "SUM", "Op",
]  # fmt: skip
