"""Reduction operations, on objects and on packed buffers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix.mpi._data.buffers import Span, span
from phoenix.mpi._data.datatypes import Datatype, Type
from phoenix.mpi._data.memory import buffer
from phoenix.mpi._objects.errors import ERR_OP, MPIError
from phoenix.mpi._objects.handles import Handle, State, predefine, through

Array: TypeAlias = NDArray[Any]

_BITS = frozenset({"integer", "address"})
_TRUTHS = _BITS | {"logical"}
_ORDERED = _BITS | {"real"}
_NUMBERS = _ORDERED | {"complex"}


class Builtin(State):
    commutes = True

    def __init__(
        self, on_objects: Callable[..., Any], ufunc: Callable[..., Any], families: frozenset[str]
    ) -> None:
        self.on_objects = on_objects
        self.ufunc = ufunc
        self.families = families

    def dtype_for(self, state: Type | None) -> np.dtype[Any]:
        """What packed data of this type is combined as."""
        if state is None or state.dtype is None or state.family not in self.families:
            what = state.name if state is not None and state.constant else "a derived datatype"
            raise MPIError(ERR_OP, f"{self.name} does not reduce {what}; use Op.Create")
        return np.dtype("b") if state.dtype.kind == "S" else state.dtype

    def combine(self, left: Array, right: Array, into: Array) -> None:
        if into.dtype.kind in "fc":
            with np.errstate(all="ignore"):  # C gives an infinity without a word
                self.ufunc(left, right, out=into)
        else:
            self.ufunc(left, right, out=into)


class Custom(State):
    def __init__(self, function: Callable[..., Any], commutes: bool) -> None:
        self.function = function
        self.commutes = commutes
        self.name = f"Op.Create({getattr(function, '__name__', type(function).__name__)})"

    def on_objects(self, left: Any, right: Any) -> Any:
        return self.function(left, right, None)

    def combine(self, left: Array, right: Array, datatype: Datatype) -> Array:
        """Packed bytes. The function sees them spread out, as the program's buffers are."""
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
    _ERROR, _NULL = ERR_OP, "OP_NULL"

    def __call__(self, x: Any, y: Any) -> Any:
        if self._state is None:
            raise ValueError("cannot call an operation that is null, or has been freed")
        return self._state.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[..., Any], commute: bool = False) -> Self:
        return cls._around(Custom(function, bool(commute)))

    def _recipe(self) -> tuple[Any, ...]:
        return type(self).Create, (self._state.function, self._state.commutes)

    def Is_commutative(self) -> bool:
        return bool(self._live().commutes)

    is_commutative = through("Is_commutative")
    is_predefined = property(lambda self: bool(self._constant()))

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        given, kept = span(inbuf), span(inoutbuf, True)
        check_alike(given, kept)
        state = self._live()
        left, right = np.frombuffer(given.read(), np.uint8), np.frombuffer(kept.read(), np.uint8)
        if isinstance(state, Custom):
            right = state.combine(left, right, kept.datatype)
        else:
            dtype = state.dtype_for(kept.datatype._state)
            state.combine(left.view(dtype), right.view(dtype), right.view(dtype))
        kept.write(right.data)


def check_alike(given: Span, kept: Span, count: int | None = None) -> None:
    """mpi4py checks this itself, and so raises ValueError."""
    first, second = given.datatype._state, kept.datatype._state
    # NumPy has two names for 64-bit integers, which DLPack and so mpi4py do not tell apart.
    if first is not second and (first.dtype is None or first.dtype != second.dtype):
        raise ValueError("mismatch in send and receive MPI datatypes")
    count = kept.count if count is None else count
    if given.count != count:
        raise ValueError(f"mismatch in send count {given.count} and receive count {count}")


def _located(wins: Callable[[Any, Any], Any]) -> Builtin:
    """Of equal values, the lower index wins."""

    def on_objects(x: Any, y: Any) -> Any:
        (u, i), (v, j) = x, y
        return (u, i) if wins(u, v) else (v, j) if wins(v, u) or j < i else (u, i)

    def on_arrays(left: Array, right: Array, out: Array) -> None:
        tied = (left["value"] == right["value"]) & (left["index"] < right["index"])
        out[...] = np.where(wins(left["value"], right["value"]) | tied, left, right)

    return Builtin(on_objects, on_arrays, frozenset({"pair"}))


def _logical(ufunc: np.ufunc, on_truths: Callable[[bool, bool], bool]) -> Builtin:
    return Builtin(lambda x, y: on_truths(bool(x), bool(y)), ufunc, _TRUTHS)


def _define(name: str, state: Builtin) -> Op:
    return predefine(Op._around(state), name)


OP_NULL = predefine(Op(), "OP_NULL")
MAX = _define("MAX", Builtin(lambda x, y: y if y > x else x, np.maximum, _ORDERED))
MIN = _define("MIN", Builtin(lambda x, y: y if y < x else x, np.minimum, _ORDERED))
SUM = _define("SUM", Builtin(operator.add, np.add, _NUMBERS))
PROD = _define("PROD", Builtin(operator.mul, np.multiply, _NUMBERS))
LAND = _define("LAND", _logical(np.logical_and, operator.and_))
LOR = _define("LOR", _logical(np.logical_or, operator.or_))
LXOR = _define("LXOR", _logical(np.logical_xor, operator.xor))
BAND = _define("BAND", Builtin(operator.and_, np.bitwise_and, _BITS))
BOR = _define("BOR", Builtin(operator.or_, np.bitwise_or, _BITS))
BXOR = _define("BXOR", Builtin(operator.xor, np.bitwise_xor, _BITS))
MAXLOC = _define("MAXLOC", _located(operator.gt))
MINLOC = _define("MINLOC", _located(operator.lt))
# Only windows apply these two to buffers, and they need no arithmetic.
REPLACE = _define("REPLACE", Builtin(lambda x, y: y, np.add, frozenset()))
NO_OP = _define("NO_OP", Builtin(lambda x, y: x, np.add, frozenset()))

__all__ = [
    "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR", "MAX", "MAXLOC", "MIN", "MINLOC", "NO_OP",
    "OP_NULL", "PROD", "REPLACE", "SUM", "Op",
]  # fmt: skip
