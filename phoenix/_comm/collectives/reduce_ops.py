"""Reduction operations, and the vectors that the reduction algorithms work on.

The algorithms see every value as a *vector*, which they may cut into slices and combine element by
element. A vector has one of three forms:

- A flat array, if the operation is elementwise and the value is a plain array or a tensor.
- A bare number, because that is quickest to send. `sliceable` wraps it in a list when needed.
- Otherwise a list whose single element is the whole value. That includes subclasses of arrays, such
  as masked arrays, which have arithmetic of their own.
"""

import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix._codec import tensors
from phoenix._comm.collectives.arguments import (
    Array,
    Out,
    begin_collective,
    describe,
    empty_array,
    finish_value,
)
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.selection import Algorithm, AlgorithmTable
from phoenix._tags import stored_as
from phoenix.errors import UsageError

Vector: TypeAlias = Any
Function: TypeAlias = Callable[[Any, Any], Any]

NUMBER_DESCRIPTION = "a number"


@stored_as("phoenix.collectives.operations:Reduction")
@dataclass(frozen=True)
class Reduction:
    """An associative function of two values, with the properties that algorithms may rely on.

    `commutative` allows the ring algorithms, which do not combine in rank order. `elementwise` says
    that the function may be applied to matching slices of flattened arrays, and keeps their dtype.
    """

    function: Function
    commutative: bool = False
    elementwise: bool = False


@dataclass(frozen=True)
class Combiner(Reduction):
    """A reduction in the form that the algorithms use, which combines vectors."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def vector(self, x: Any) -> tuple[Vector, str]:
        """Return `x` as a vector, and a description of `x` that must be the same on every rank."""
        x = codec.copy(x)  # the function may change its arguments, or return one
        if self.elementwise and type(x) is np.ndarray:
            return x.reshape(-1), describe(x)
        return [x], "any value"

    def combine(self, mine: Vector, theirs: Vector, mine_first: bool, into: Vector = None) -> Any:
        """Combine two vectors, with `mine` as the left operand if `mine_first` is set.

        For arrays, the result overwrites `into`, or `theirs` if `into` is None.
        """
        left, right = (mine, theirs) if mine_first else (theirs, mine)
        if type(mine) is list:
            return list(map(self._on_values, left, right))
        if type(mine) is not np.ndarray:
            return self.function(left, right)
        into = theirs if into is None else into
        self._on_arrays(left, right, into)
        return into

    def _on_values(self, left: Any, right: Any) -> Any:
        return self.function(left, right)

    def _on_arrays(self, left: Array, right: Array, into: Array) -> None:
        into[...] = self.function(left, right)


@dataclass(frozen=True)
class _NamedCombiner(Combiner):
    """One of the operations that users name by a string, such as "sum"."""

    label: str = ""
    ufunc: Callable[..., Any] = np.add

    @property
    def name(self) -> str:
        return self.label

    def vector(self, x: Any) -> tuple[Vector, str]:
        if type(x) is float or type(x) is int:
            return x, NUMBER_DESCRIPTION
        if isinstance(x, np.ndarray):
            kind = x.dtype.kind
            if kind in "biufcmM":
                # Adding NumPy's booleans gives their `or`; a sum should count them.
                dtype = np.int64 if kind == "b" and self.ufunc is np.add else None
                if type(x) is np.ndarray or isinstance(x, np.memmap):
                    return np.asarray(x, dtype).ravel(), describe(x)
                return [codec.copy(x.astype(dtype) if dtype else x)], describe(x)
        elif tensors.is_tensor(x):
            return self.vector(tensors.to_array(x))[0], describe(x).replace("Parameter", "Tensor")
        elif isinstance(x, bool | np.bool_):
            return int(x) if self.ufunc is np.add else bool(x), NUMBER_DESCRIPTION
        elif isinstance(x, numbers.Number):
            return x, NUMBER_DESCRIPTION
        raise UsageError(
            f"op={self.name!r} works on numbers and numeric arrays, not {describe(x)}; "
            "make it an array or a tensor, or give a function as op"
        )

    def _on_values(self, left: Any, right: Any) -> Any:
        # For a `numpy.matrix`, the operator `*` is not elementwise.
        return (self.ufunc if isinstance(left, np.ndarray) else self.function)(left, right)

    def _on_arrays(self, left: Array, right: Array, into: Array) -> None:
        if self.ufunc is np.multiply and into.dtype.kind == "c":
            # NumPy fuses a complex product's multiply and add in some loops and not in others, so
            # its bits would depend on the processor and on how the vector was cut.
            real = left.real * right.real - left.imag * right.imag
            into.imag = left.real * right.imag + left.imag * right.real
            into.real = real
        else:
            self.ufunc(left, right, out=into)


def _minimum(left: Any, right: Any) -> Any:
    return left if left <= right or left != left else right  # a NaN wins, as in arrays


def _maximum(left: Any, right: Any) -> Any:
    return left if left >= right or left != left else right


_NAMED = {
    label: _NamedCombiner(function, True, True, label, ufunc)
    for label, function, ufunc in [
        ("sum", operator.add, np.add),
        ("prod", operator.mul, np.multiply),
        ("min", _minimum, np.minimum),
        ("max", _maximum, np.maximum),
    ]
}

Op: TypeAlias = str | Function | Reduction


def operation(op: Op) -> Combiner:
    """Return the `Combiner` for a user's `op` argument."""
    if isinstance(op, str) and op in _NAMED:
        return _NAMED[op]
    if isinstance(op, Combiner):
        return op
    if isinstance(op, Reduction):
        return Combiner(op.function, op.commutative, op.elementwise)
    if op is sum or op is np.sum or op is np.prod or op is np.min or op is np.max:
        raise UsageError(
            f"op combines two values, and {op.__name__} reduces a sequence; write the name as a "
            f"string, one of {', '.join(_NAMED)}"
        )
    if callable(op):
        return Combiner(op)
    raise UsageError(f"there is no op {op!r}; use one of {', '.join(_NAMED)}, or a function")


def begin_reduction(
    channel: Channel,
    algorithms: AlgorithmTable,
    name: str,
    out: Out,
    op: Combiner,
    description: str,
    nbytes: int,
) -> Algorithm:
    """Do `begin_collective`, and refuse an algorithm whose combining order does not suit `op`."""
    chosen = begin_collective(
        channel, algorithms, name, out, describe_with_op(description, op), nbytes
    )
    if not (chosen.in_rank_order or op.commutative):
        others = [each.name for each in algorithms.by_name.values() if each.in_rank_order]
        raise UsageError(
            f"{algorithms.collective} by {name!r} does not combine in rank order, and {op.name} "
            f"is not known to be commutative; use one of auto, {', '.join(others)}, or pass "
            "phoenix.Reduction(function, commutative=True)"
        )
    return chosen


def describe_with_op(description: str, op: Combiner) -> str:
    return f"{description}, op={op.name}, "


def shared_nbytes(vector: Vector) -> int:
    """Return a size that is the same on all ranks, for `auto` to choose by.

    Only arrays are known to be equally large everywhere, so any other vector counts as 0.
    """
    return vector.nbytes if type(vector) is np.ndarray else 0


def sliceable(vector: Vector) -> Vector:
    return vector if isinstance(vector, list | np.ndarray) else [vector]


def result_buffer(vector: Vector, out: Out = None) -> Vector:
    """Return a buffer in which to assemble a result like `vector`: `out` itself, if it fits."""
    if type(vector) is not np.ndarray:
        return [None]
    place = result_place(vector, out)
    return empty_array(len(vector), vector.dtype) if place is None else place


def result_place(vector: Vector, out: Out) -> Out:
    """Return `out` as a flat array if a result like `vector` fits it, and otherwise None."""
    if (
        out is None
        or type(vector) is not np.ndarray
        or not out.flags.c_contiguous
        or out.dtype != vector.dtype
        or out.size != len(vector)
    ):
        return None
    return np.asarray(out).reshape(-1)


def finish_reduction(channel: Channel, vector: Vector, like: Any, out: Out, is_input: bool) -> Any:
    """Turn a reduced vector back into a value with the shape of `like`, for the caller."""
    if type(vector) is np.ndarray:
        result = finish_value(channel, vector.reshape(like.shape), out, is_input)
        is_array = type(like) is np.ndarray or out is not None or not tensors.is_tensor(like)
        return result if is_array else tensors.from_array(result, like)
    return finish_value(channel, vector[0] if type(vector) is list else vector, out)
