"""The forms in which objects travel through the lower-case collectives."""

from __future__ import annotations

from typing import Any

from phoenix import _codec as codec
from phoenix._comm.collectives import Combiner
from phoenix.mpi._data.ops import Op
from phoenix.mpi._data.pickling import Packed, pack, unpack


def own(packed: Packed) -> Any:
    """This rank's own object, copied so that it shares no memory with what was passed in."""
    return unpack(packed if type(packed) is bytes else codec.copy(packed))


def packed_items(objects: Any, count: int) -> list[Packed]:
    objects = [None] * count if objects is None else list(objects)
    if len(objects) != count:
        raise ValueError(f"expecting {count} items, got {len(objects)}")
    return list(map(pack, objects))


def as_term(obj: Any) -> Any:
    """An object as it travels in a reduction: pickled, unless it is a plain number."""
    return obj if type(obj) is float or type(obj) is int else pack(obj, True)


def from_term(value: Any) -> Any:
    return value if type(value) is float or type(value) is int else unpack(value)


def on_objects(op: Any) -> tuple[Combiner, str]:
    """An operation that combines pickled objects, and its name for the call's signature."""
    if not callable(op):
        raise TypeError(f"op must be an MPI.Op or a function, not {type(op).__name__}")
    name = op._state.name if isinstance(op, Op) and op._live_state().constant else "a function"
    return Combiner(lambda left, right: as_term(op(from_term(left), from_term(right)))), name
