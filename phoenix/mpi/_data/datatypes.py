"""`Datatype`: constructors and inquiries. The predefined ones are in `_predefined.py`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from phoenix.mpi._data import layout
from phoenix.mpi._data.layout import Layout
from phoenix.mpi._data.memory import bytes_of
from phoenix.mpi._objects import constants
from phoenix.mpi._objects.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_F,
    UNDEFINED,
)
from phoenix.mpi._objects.errors import ERR_ARG, ERR_COUNT, ERR_TRUNCATE, ERR_TYPE, MPIError
from phoenix.mpi._objects.handles import Attributes, State, checked, through

# Filled by _predefined.py: by NumPy's, struct's or the buffer protocol's code; and by name.
BY_CODE: dict[str, Datatype] = {}
BY_NAME: dict[str, Datatype] = {}


class Type(State):
    """`parts` are the (type, count) that it holds, in order; a predefined type has none."""

    is_committed = False
    dtype: np.dtype[Any] | None = None  # of the packed form, if it is a predefined type or a Dup
    family = ""  # which says what operations apply
    combiner = "NAMED"

    def __init__(self, shape: Layout, parts: Sequence[tuple[Type, int]] = ()) -> None:
        self.layout = shape
        self.size = shape.runs.size
        self.extent = shape.extent
        self.is_dense = shape.is_dense
        self.parts = [(part, count) for part, count in parts if count and part.size]
        self.elements: int = sum(p.elements * n for p, n in self.parts) if parts else 1
        basics = {part.basic for part, _ in self.parts}
        # The predefined type that it is all made of, if there is one.
        self.basic: Type | None = basics.pop() if len(basics) == 1 else None
        self.made_from: Any = None
        self.arguments: dict[str, Any] = {}

    def elements_in(self, nbytes: int) -> int:
        """How many basic elements `nbytes` of a message hold, or UNDEFINED."""
        whole, rest = divmod(nbytes, self.size) if self.size else (0, 0)
        elements = whole * self.elements
        for part, count in self.parts:
            taken = min(rest, part.size * count)
            inner = part.elements_in(taken)
            if inner == UNDEFINED:
                return UNDEFINED
            elements, rest = elements + inner, rest - taken
        return UNDEFINED if rest else elements


class Datatype(Attributes):
    _ERROR, _NULL = ERR_TYPE, "DATATYPE_NULL"

    def _elements(self, nbytes: int) -> int:
        return int(self._live().elements_in(nbytes))

    def Get_size(self) -> int:
        return int(self._live().size)

    def Get_extent(self) -> tuple[int, int]:
        return self._live().layout.lb, self._state.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = self._live().layout.runs.bounds
        return low, high - low

    size = through("Get_size")
    lb = property(lambda self: self.Get_extent()[0])
    extent = property(lambda self: self.Get_extent()[1])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))

    def Commit(self) -> Self:
        self._live().is_committed = True
        return self

    def Free(self) -> None:
        if not self._live().constant:
            self._delete_attributes()
        super().Free()

    def _derive(self, combiner: str, shape: Layout, copies: int, **arguments: Any) -> Self:
        state = Type(shape.padded(), [(self._state, copies)])
        state.combiner, state.made_from, state.arguments = combiner, self._state, arguments
        return self._around(state)

    def Dup(self) -> Self:
        old = self._live()
        new = self._derive("DUP", old.layout, 1)
        state = new._state
        state.is_committed, state.dtype, state.family = old.is_committed, old.dtype, old.family
        self._copy_attributes(new)
        return new

    def Create_contiguous(self, count: int) -> Self:
        old, count = self._live(), _count(count)
        return self._derive(
            "CONTIGUOUS", old.layout.repeated(count, old.extent), count, count=count
        )

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", count, blocklength, stride, self.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", count, blocklength, stride, 1)

    def _vector(self, combiner: str, count: int, length: int, stride: int, unit: int) -> Self:
        old, count, stride = self._live(), _count(count), operator.index(stride)
        (length,) = _lengths([length])
        shape = old.layout.repeated(length, old.extent).repeated(count, stride * unit)
        arguments = {"count": count, "blocklength": length, "stride": stride}
        return self._derive(combiner, shape, count * length, **arguments)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("INDEXED", _lengths(blocklengths), displacements, self.extent)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("HINDEXED", _lengths(blocklengths), displacements, 1)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed(
            "INDEXED_BLOCK", _lengths([blocklength])[0], displacements, self.extent
        )

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed("HINDEXED_BLOCK", _lengths([blocklength])[0], displacements, 1)

    def _indexed(self, combiner: str, given: int | list[int], places: Any, unit: int) -> Self:
        lengths = given if isinstance(given, list) else [given] * len(places)
        places = integers(places, len(lengths))
        offsets = np.array(places, np.int64) * unit
        shape = self._live().layout.in_blocks(np.array(lengths, np.int64), offsets)
        arguments = {"blocklengths" if isinstance(given, list) else "blocklength": given}
        return self._derive(combiner, shape, sum(lengths), **arguments, displacements=places)

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence[Any]
    ) -> Self:
        lengths = _lengths(blocklengths)
        places = integers(displacements, len(lengths))
        types = [checked(each, Datatype, "each of datatypes") for each in datatypes]
        if len(types) != len(lengths):
            raise ValueError(f"expecting {len(lengths)} datatypes, got {len(types)}")
        fields = [
            each.layout.repeated(length, each.extent).shifted(place)
            for each, length, place in zip(types, lengths, places, strict=True)
        ]
        state = Type(layout.joined(fields).padded(), list(zip(types, lengths, strict=True)))
        state.combiner, state.made_from = "STRUCT", types
        state.arguments = {"blocklengths": lengths, "displacements": places}
        return cls._around(state)

    def Create_subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int = 0
    ) -> Self:
        sizes = integers(sizes)
        subsizes, starts = integers(subsizes, len(sizes)), integers(starts, len(sizes))
        shape, stride = self._live().layout, self.extent
        for axis in _fastest_first(len(sizes), order):
            if subsizes[axis] < 1 or not 0 <= starts[axis] <= sizes[axis] - subsizes[axis]:
                raise MPIError(ERR_ARG, f"an array of {sizes} has no {subsizes} at {starts}")
            shape = shape.repeated(subsizes[axis], stride).shifted(starts[axis] * stride)
            stride *= sizes[axis]
        arguments = {"sizes": sizes, "subsizes": subsizes, "starts": starts, "order": order}
        return self._derive("SUBARRAY", shape.resized(0, stride), math.prod(subsizes), **arguments)

    def Create_darray(
        self, size: int, rank: int, gsizes: Any, distribs: Any, dargs: Any, psizes: Any,
        order: int = ORDER_C,
    ) -> Self:  # fmt: skip
        gsizes = integers(gsizes)
        distribs, dargs, psizes = (integers(x, len(gsizes)) for x in (distribs, dargs, psizes))
        if math.prod(psizes) != size or not 0 <= rank < size:
            raise MPIError(ERR_ARG, f"a grid of {psizes} has no rank {rank} of {size}")
        coordinates = np.unravel_index(rank, psizes)
        shape, stride, copies = self._live().layout, self.extent, 1
        for axis in _fastest_first(len(gsizes), order):
            total, among, block = gsizes[axis], psizes[axis], dargs[axis]
            if distribs[axis] == DISTRIBUTE_NONE:
                block = total
            elif block == constants.DISTRIBUTE_DFLT_DARG:
                block = -(-total // among) if distribs[axis] == DISTRIBUTE_BLOCK else 1
            if block < 1 or (distribs[axis] == DISTRIBUTE_BLOCK and block * among < total):
                raise MPIError(ERR_ARG, f"{among} blocks of {block} do not cover {total}")
            firsts = np.arange(coordinates[axis] * block, total, block * among)
            lengths = np.minimum(block, total - firsts)
            shape = shape.resized(0, stride).in_blocks(lengths, firsts * stride)
            stride, copies = stride * total, copies * int(lengths.sum())
        return self._derive(
            "DARRAY", shape.resized(0, stride), copies, size=size, rank=rank, gsizes=gsizes,
            distribs=distribs, dargs=dargs, psizes=psizes, order=order,
        )  # fmt: skip

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = integers([lb, extent])
        shape = self._live().layout.resized(lb, extent)
        return self._derive("RESIZED", shape, 1, lb=lb, extent=extent)

    Create_dup, Resized = Dup, Create_resized

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        family = {1: "INTEGER", 2: "REAL", 3: "COMPLEX", 4: "LOGICAL"}.get(typeclass)
        if not BY_NAME.get(f"{family}{size}"):
            raise MPIError(ERR_ARG, f"no datatype of class {typeclass} has {size} bytes")
        return cls._around(BY_NAME[f"{family}{size}"]._state)

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Self:
        pair = BY_NAME.get(f"{value._live().constant}_{index._live().constant}")
        return cls._around(pair._state if pair and pair._state.family == "pair" else None)

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The type that it was made from, how, and with what arguments."""
        state = self._live()
        arguments = {k: v[:] if isinstance(v, list) else v for k, v in state.arguments.items()}
        if state.combiner == "STRUCT":
            types = [Datatype._around(each) for each in state.made_from]
            return Datatype(), "STRUCT", arguments | {"datatypes": types}
        old = Datatype._around(state.made_from) if state.made_from else self
        return old, state.combiner, arguments

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        old, combiner, arguments = self.decode()
        if combiner == "NAMED":
            raise MPIError(ERR_TYPE, f"{self!r} is predefined, and so has no contents")
        types = arguments.pop("datatypes", [old])
        in_bytes = {"lb", "extent"}
        if combiner[0] == "H" or combiner == "STRUCT":
            in_bytes = {"stride", "displacements"}
        numbers: list[int] = []
        addresses: list[int] = []
        for key, value in arguments.items():
            (addresses if key in in_bytes else numbers).extend(np.ravel(value).tolist())
        if lists := [value for value in arguments.values() if isinstance(value, list)]:
            numbers.insert(2 if combiner == "DARRAY" else 0, len(lists[0]))
        return numbers, addresses, [], types

    def Get_envelope(self) -> tuple[int, ...]:
        contents = [(), (), (), ()] if self.is_named else self.Get_contents()
        return (*map(len, contents), self.combiner)

    contents = through("Get_contents")
    envelope = through("Get_envelope")
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self._live().combiner}"))
    is_named = property(lambda self: self._live().combiner == "NAMED")
    is_predefined = property(lambda self: bool(self._constant()))

    def _recipe(self) -> tuple[Any, ...]:
        return _remake, (type(self), *self.decode(), self._state.is_committed)

    @property
    def typechar(self) -> str:
        if self._state is None:
            return ""
        if self._state.family == "address":
            return "p"
        dtype = self._state.dtype
        return "V" if dtype is None else "c" if dtype.char == "S" else str(dtype.char)

    @property
    def typestr(self) -> str:
        if self.typechar in ("", "V"):
            return self.typechar and f"V{self.extent}"
        return str(self._state.dtype.str[1:])

    def tocode(self) -> str:
        if self.typechar in ("", "V"):
            raise ValueError(f"{self!r} has no character code or type string")
        return self.typechar

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in BY_CODE:
            raise ValueError(f"cannot map code {code!r} to MPI datatype")
        return BY_CODE[code]

    def Pack_size(self, count: int, comm: Any) -> int:
        return _count(count) * self.Get_size()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        span, part = self._packing(inbuf, outbuf, position, unpacks=False)
        part[:] = span.read()
        return position + len(part)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        span, part = self._packing(outbuf, inbuf, position, unpacks=True)
        span.write(part)
        return position + len(part)

    def _packing(self, spread: Any, packed: Any, at: int, unpacks: bool) -> tuple[Any, memoryview]:
        from phoenix.mpi._data import buffers

        count = len(bytes_of(spread)) // self.extent if self.extent else 0
        span = buffers.span([spread, count, self], writable=unpacks)
        room = bytes_of(packed, writable=not unpacks)
        if not 0 <= at <= len(room) - span.nbytes:
            raise MPIError(
                ERR_TRUNCATE if at >= 0 else ERR_ARG,
                f"a packed buffer of {len(room)} bytes has no {span.nbytes} at position {at}",
            )
        return span, room[at : at + span.nbytes]


def _remake(
    kind: type[Datatype], old: Datatype, combiner: str, arguments: dict[str, Any], commit: bool
) -> Datatype:
    new = kind._around(getattr(old, f"Create_{combiner.lower()}")(**arguments)._state)
    return new.Commit() if commit else new


def integers(values: Any, expected: int | None = None) -> list[int]:
    if expected is not None and len(values) != expected:
        raise ValueError(f"expecting {expected} items, got {len(values)}")
    return [int(operator.index(value)) for value in values]


def _count(count: int) -> int:
    if operator.index(count) < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {count}")
    return int(count)


def _lengths(values: Any) -> list[int]:
    lengths = integers(values)
    if min(lengths, default=0) < 0:
        raise MPIError(ERR_ARG, f"a block's length cannot be {min(lengths)}")
    return lengths


def _fastest_first(dimensions: int, order: int) -> range:
    if order not in (ORDER_C, ORDER_F):
        raise MPIError(ERR_ARG, f"order must be ORDER_C or ORDER_FORTRAN, not {order!r}")
    return range(dimensions)[:: -1 if order == ORDER_C else 1]


__all__ = ["Datatype"]
