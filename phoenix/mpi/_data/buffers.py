"""Buffer arguments, in all their forms, as spans of memory."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from phoenix.mpi._data.datatypes import BY_CODE, Datatype, Type, integers
from phoenix.mpi._data.memory import (
    BOTTOM,
    IN_PLACE,
    NO_BYTES,
    address_of,
    at_address,
    bytes_and_code,
    bytes_of,
    check_byte_order,
)
from phoenix.mpi._data.predefined import BYTE
from phoenix.mpi._objects.errors import ERR_BUFFER, ERR_COUNT, ERR_TYPE, MPIError

_FIRST_ADDRESS = 4096  # nothing lives in the first page
BY_DTYPE = {np.dtype(code): BY_CODE[code] for code in "?bhiqlBHIQLefdgFDG"}
_ndarray = np.ndarray


class Span:
    """`count` of `datatype`, somewhere in memory. `view` is its bytes, unless it has gaps."""

    __slots__ = ("_memory", "_origin", "_runs", "count", "datatype", "nbytes", "view")

    _memory: memoryview
    _origin: int
    _runs: Any

    def __init__(self, view: memoryview | None, nbytes: int, count: int, datatype: Datatype):
        self.view = view
        self.nbytes = nbytes
        self.count = count
        self.datatype = datatype

    def read(self) -> memoryview:
        """The packed bytes, which are the program's own if there are no gaps."""
        view = self.view
        return self._runs.pack(self._memory, self._origin) if view is None else view

    def write(self, data: Any) -> None:
        """Fill from flat packed bytes, of which there are at most `nbytes`."""
        if self.view is None:
            self._runs.unpack(memoryview(data), self._memory, self._origin)
        elif len(data):
            self.view[: len(data)] = data


def span(spec: Any, writable: bool = False, blocks: int = 1) -> Span:
    """With `blocks`, a count that is given is that of each of so many blocks."""
    array = datatype = None
    if type(spec) is _ndarray:
        array, datatype = spec, BY_DTYPE.get(spec.dtype)
    elif type(spec) in (list, tuple) and len(spec) == 2 and type(spec[1]) is Datatype:
        array, datatype = spec
    if type(array) is _ndarray and datatype is not None and blocks == 1:
        try:
            view, state = array.data.cast("B"), datatype._state
            count, rest = divmod(len(view), state.size)
            if state.is_dense and state.is_committed and not (rest or (writable and view.readonly)):
                return Span(view, len(view), count, datatype)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError):
            pass  # the long way says what is wrong, if anything is
    obj, given, displacement, datatype = _parts(spec, list | tuple)
    whole, datatype = _typed(obj, datatype, writable)
    displacement = 0 if displacement is None else _natural(displacement, "displacement")
    if given is None:
        count = _entries(whole, datatype) - displacement
        if count < 0:
            raise ValueError(f"message: displacement {displacement} is past the buffer's end")
        if count % blocks:
            raise ValueError(f"message: {count} entries do not divide into {blocks} blocks")
    else:
        count = _natural(given, "count") * blocks
        if obj is None and count:
            raise ValueError(f"message: buffer is None but count is {count}")
    return place(obj, whole, displacement * committed(datatype).extent, count, datatype, writable)


def blocks_of(spec: Any, blocks: int, writable: bool = False) -> list[Span]:
    """A buffer with an equal block for each rank."""
    whole = span(spec, writable, blocks or 1)
    each, datatype = whole.count // (blocks or 1), whole.datatype
    if whole.view is not None and datatype._state.is_dense:
        size = each * datatype._state.size
        views = (whole.view[index * size : (index + 1) * size] for index in range(blocks))
        return [Span(view, len(view), each, datatype) for view in views]
    step = each * datatype._state.extent
    return [
        place(None, whole._memory, whole._origin + index * step, each, datatype, writable)
        for index in range(blocks)
    ]


def vector_of(spec: Any, blocks: int, writable: bool = False) -> list[Span]:
    """A buffer with counts and displacements."""
    obj, counts, places, datatype = _parts(spec, tuple)
    whole, datatype = _typed(obj, datatype, writable)
    if counts is None:
        each, longer = divmod(_entries(whole, datatype), blocks or 1)
        counts = [each + (index < longer) for index in range(blocks)]
    counts = integers([counts] * blocks if _is_integer(counts) else counts, blocks)
    if places is None:
        places = list(itertools.accumulate(counts, initial=0))[:-1]
    elif _is_integer(places):
        places = [index * places for index in range(blocks)]
    extent = committed(datatype).extent
    return [
        place(obj, whole, at * extent, count, datatype, writable)
        for count, at in zip(counts, integers(places, blocks), strict=True)
    ]


def mixed_of(spec: Any, blocks: int, writable: bool = False) -> list[Span]:
    """A buffer with a datatype for each rank, and displacements in bytes."""
    if not isinstance(spec, list | tuple):
        raise TypeError("message: expecting a list/tuple")
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    obj, *middle, datatypes = spec
    counts, places = middle[0] if len(middle) == 1 else middle or (None, None)
    counts = integers([1] * blocks if counts is None else counts, blocks)
    places = integers([0] * blocks if places is None else places, blocks)
    whole = bytes_of(obj, writable)
    return [
        place(obj, whole, at, count, datatype, writable)
        for count, at, datatype in zip(counts, places, datatypes, strict=True)
    ]


def place(
    obj: Any, whole: memoryview, origin: int, count: int, datatype: Datatype, writable: bool
) -> Span:
    """`count` of `datatype`, from `origin` in the bytes `whole` of `obj`."""
    state = committed(datatype)
    if count < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {count}")
    nbytes = count * state.size
    runs = None if state.is_dense else state.layout.runs.repeated(count, state.extent)
    low, high = (0, nbytes) if runs is None else runs.bounds
    if nbytes and not 0 <= origin + low <= origin + high <= len(whole):
        whole, origin = _widened(obj, whole, origin, low, high)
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
    made = Span(view, nbytes, count, datatype)
    made._memory, made._origin, made._runs = whole, origin, runs
    return made


def _widened(
    obj: Any, whole: memoryview, origin: int, low: int, high: int
) -> tuple[memoryview, int]:
    """As in C, a slice may stand for an address in its array, and BOTTOM for address 0."""
    if obj is BOTTOM and origin + low >= _FIRST_ADDRESS:
        return at_address(origin + low, high - low), -low
    base = obj.base if isinstance(obj, np.ndarray) else None
    if isinstance(base, np.ndarray) and base.flags.forc and len(whole):
        outer = bytes_of(base)
        return outer, origin + address_of(whole) - address_of(outer)
    return whole, origin


def committed(datatype: Datatype) -> Type:
    state: Type = datatype._live()
    if not state.is_committed:
        raise MPIError(ERR_TYPE, "the datatype has not been committed; call its Commit first")
    return state


def _parts(spec: Any, pair: Any) -> tuple[Any, Any, Any, Any]:
    """The object, count, displacement and type; a `pair` holds the middle two."""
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
    if isinstance(count, pair) and len(count) == 2:
        count, displacement = count
        return obj, count, displacement, datatype
    return obj, count, None, datatype


def _typed(obj: Any, datatype: Any, writable: bool) -> tuple[memoryview, Datatype]:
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


def _entries(whole: memoryview, datatype: Datatype) -> int:
    if not len(whole):
        return 0
    extent = datatype.extent if datatype else 0
    if extent <= 0 or len(whole) % extent:
        raise ValueError(
            f"message: cannot infer count, buffer length {len(whole)} is not a multiple of "
            f"datatype extent {extent}"
        )
    return int(len(whole) // extent)


def _natural(value: Any, what: str) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"message: negative {what} {value}")
    return int(value)


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def is_in_place(spec: Any) -> bool:
    """mpi4py takes None for IN_PLACE too."""
    if isinstance(spec, list | tuple):
        return bool(spec) and spec[0] is IN_PLACE
    return spec is IN_PLACE or spec is None
