"""`MPI.Datatype`, with its constructors and inquiries, and the predefined datatypes.

The constructors check their arguments and build on the old type's `Layout`. `layout` has the
arithmetic, and does the packing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from phoenix.mpi._data.layout import DatatypeState, Layout, Runs, joined
from phoenix.mpi._data.memory import exported_bytes
from phoenix.mpi._data.typed_buffer import TypedBuffer, locate, non_negative
from phoenix.mpi._objects import constants
from phoenix.mpi._objects.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_F,
)
from phoenix.mpi._objects.conversions import as_count, as_int
from phoenix.mpi._objects.errors import ERR_ARG, ERR_COUNT, ERR_TRUNCATE, ERR_TYPE, MPIError
from phoenix.mpi._objects.handles import (
    Attributes,
    check_comm,
    checked_state,
    method_property,
    predefine,
)

# The predefined datatypes, by type code (NumPy's, struct's or the buffer protocol's) and by name.
BY_CODE: dict[str, Datatype] = {}
BY_NAME: dict[str, Datatype] = {}


class Datatype(Attributes):
    """A handle on an MPI datatype, which describes how a message's elements lie in memory."""

    _ERROR, _NULL = ERR_TYPE, "DATATYPE_NULL"

    def _elements(self, nbytes: int) -> int:
        return int(self._live_state().elements_in(nbytes))

    def Get_size(self) -> int:
        return int(self._live_state().size)

    def Get_extent(self) -> tuple[int, int]:
        return self._live_state().layout.lb, self._state.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = self._live_state().layout.runs.bounds
        return low, high - low

    size = method_property("Get_size")
    lb = property(lambda self: self.Get_extent()[0])
    extent = property(lambda self: self.Get_extent()[1])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))

    def Commit(self) -> Self:
        self._live_state().is_committed = True
        return self

    def Free(self) -> None:
        if not self._live_state().constant:
            self._delete_attributes()
        super().Free()

    def _derive(self, combiner: str, layout: Layout, copies: int, **arguments: Any) -> Self:
        """Return a new datatype that holds `copies` of this one, arranged as `layout`.

        `combiner` and `arguments` record the constructor's call, for `decode`.
        """
        state = DatatypeState(layout.padded(), [(self._state, copies)])
        state.combiner, state.old_types, state.arguments = combiner, self._state, arguments
        return self._from_state(state)

    def Dup(self) -> Self:
        old = self._live_state()
        new = self._derive("DUP", old.layout, 1)
        state = new._state
        state.is_committed, state.dtype, state.family = old.is_committed, old.dtype, old.family
        self._copy_attributes(new)
        return new

    def Create_contiguous(self, count: int) -> Self:
        old, count = self._live_state(), _checked_count(count)
        return self._derive(
            "CONTIGUOUS", old.layout.repeated(count, old.extent), count, count=count
        )

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("VECTOR", count, blocklength, stride, self.extent)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("HVECTOR", count, blocklength, stride, 1)

    def _vector(self, combiner: str, count: int, length: int, stride: int, unit: int) -> Self:
        """Build a vector type. The stride counts in `unit` bytes: the extent, or 1 for hvector."""
        old, count, stride = self._live_state(), _checked_count(count), as_count(stride)
        (length,) = _checked_lengths([as_count(length)])
        layout = old.layout.repeated(length, old.extent).repeated(count, stride * unit)
        arguments = {"count": count, "blocklength": length, "stride": stride}
        return self._derive(combiner, layout, count * length, **arguments)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("INDEXED", _checked_lengths(blocklengths), displacements, self.extent)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("HINDEXED", _checked_lengths(blocklengths), displacements, 1)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed(
            "INDEXED_BLOCK",
            _checked_lengths([as_count(blocklength)])[0],
            displacements,
            self.extent,
        )

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed(
            "HINDEXED_BLOCK", _checked_lengths([as_count(blocklength)])[0], displacements, 1
        )

    def _indexed(
        self, combiner: str, given: int | list[int], displacements: Any, unit: int
    ) -> Self:
        """Build an indexed type. `given` is the length of every block, or a list of lengths.

        The displacements count in `unit` bytes: the extent, or 1 for hindexed.
        """
        lengths = given if isinstance(given, list) else [given] * len(displacements)
        displacements = integers(displacements, len(lengths))
        offsets = np.array(displacements, np.int64) * unit
        layout = self._live_state().layout.in_blocks(np.array(lengths, np.int64), offsets)
        arguments = {"blocklengths" if isinstance(given, list) else "blocklength": given}
        return self._derive(
            combiner, layout, sum(lengths), **arguments, displacements=displacements
        )

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence[Any]
    ) -> Self:
        lengths = _checked_lengths(blocklengths)
        displacements = integers(displacements, len(lengths))
        types = [checked_state(each, Datatype, "each of datatypes") for each in datatypes]
        if len(types) != len(lengths):
            raise ValueError(f"expecting {len(lengths)} datatypes, got {len(types)}")
        fields = [
            each.layout.repeated(length, each.extent).shifted(offset)
            for each, length, offset in zip(types, lengths, displacements, strict=True)
        ]
        state = DatatypeState(joined(fields).padded(), list(zip(types, lengths, strict=True)))
        state.combiner, state.old_types = "STRUCT", types
        state.arguments = {"blocklengths": lengths, "displacements": displacements}
        return cls._from_state(state)

    def Create_subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int = 0
    ) -> Self:
        """Describe a rectangular part of an array. The new type's extent is the whole array's."""
        sizes = integers(sizes)
        subsizes, starts = integers(subsizes, len(sizes)), integers(starts, len(sizes))
        layout, stride, order = self._live_state().layout, self.extent, as_int(order)
        if not sizes:
            layout, stride = layout.repeated(0, stride), 0
        for axis in _axes_fastest_first(len(sizes), order):
            if subsizes[axis] < 1 or not 0 <= starts[axis] <= sizes[axis] - subsizes[axis]:
                raise MPIError(ERR_ARG, f"an array of {sizes} has no {subsizes} at {starts}")
            layout = layout.repeated(subsizes[axis], stride).shifted(starts[axis] * stride)
            stride *= sizes[axis]
        arguments = {"sizes": sizes, "subsizes": subsizes, "starts": starts, "order": order}
        return self._derive("SUBARRAY", layout.resized(0, stride), math.prod(subsizes), **arguments)

    def Create_darray(
        self, size: int, rank: int, gsizes: Any, distribs: Any, dargs: Any, psizes: Any,
        order: int = ORDER_C,
    ) -> Self:  # fmt: skip
        """Describe the part of an array that `rank` holds in a block-cyclic distribution.

        Each axis is dealt out in blocks to the ranks along the same axis of the process grid. The
        block and undistributed cases are cyclic with blocks so large that no rank gets two.
        """
        size, rank, order, gsizes = as_int(size), as_int(rank), as_int(order), integers(gsizes)
        distribs, dargs, psizes = (integers(x, len(gsizes)) for x in (distribs, dargs, psizes))
        if math.prod(psizes) != size or not 0 <= rank < size:
            raise MPIError(ERR_ARG, f"a grid of {psizes} has no rank {rank} of {size}")
        if not set(distribs) <= {DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC, DISTRIBUTE_NONE}:
            raise MPIError(ERR_ARG, f"distribs must be DISTRIBUTE_ constants, not {distribs}")
        coordinates = np.unravel_index(rank, psizes)
        layout, stride, copies = self._live_state().layout, self.extent, 1
        for axis in _axes_fastest_first(len(gsizes), order):
            total, ranks, block = gsizes[axis], psizes[axis], dargs[axis]
            if distribs[axis] == DISTRIBUTE_NONE:
                block = total
            elif block == constants.DISTRIBUTE_DFLT_DARG:
                block = -(-total // ranks) if distribs[axis] == DISTRIBUTE_BLOCK else 1
            if block < 1 or (distribs[axis] == DISTRIBUTE_BLOCK and block * ranks < total):
                raise MPIError(ERR_ARG, f"{ranks} blocks of {block} do not cover {total}")
            firsts = np.arange(coordinates[axis] * block, total, block * ranks)
            lengths = np.minimum(block, total - firsts)
            layout = layout.resized(0, stride).in_blocks(lengths, firsts * stride)
            stride, copies = stride * total, copies * int(lengths.sum())
        return self._derive(
            "DARRAY", layout.resized(0, stride), copies, size=size, rank=rank, gsizes=gsizes,
            distribs=distribs, dargs=dargs, psizes=psizes, order=order,
        )  # fmt: skip

    def Create_resized(self, lb: int, extent: int) -> Self:
        lb, extent = as_count(lb), as_count(extent)
        layout = self._live_state().layout.resized(lb, extent)
        return self._derive("RESIZED", layout, 1, lb=lb, extent=extent)

    Create_dup, Resized = Dup, Create_resized

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        typeclass, size = as_int(typeclass), as_int(size)
        family = {1: "INTEGER", 2: "REAL", 3: "COMPLEX", 4: "LOGICAL"}.get(typeclass)
        if not (match := BY_NAME.get(f"{family}{size}")):
            raise MPIError(ERR_ARG, f"no datatype of class {typeclass} has {size} bytes")
        if family in ("INTEGER", "REAL", "COMPLEX") and BY_NAME[family].size == size:
            match = BY_NAME[family]  # Open MPI prefers REAL to REAL4, and so on
        return cls._from_state(match._state)

    @classmethod
    def Get_value_index(cls, value: Datatype, index: Datatype) -> Self:
        states = checked_state(value, Datatype, "value"), checked_state(index, Datatype, "index")
        pair = BY_NAME.get("_".join(state.constant for state in states))
        return cls._from_state(pair._state if pair and pair._state.family == "pair" else None)

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """Return the type that this was made from, the constructor's name and its arguments."""
        state = self._live_state()
        arguments = {k: v[:] if isinstance(v, list) else v for k, v in state.arguments.items()}
        if state.combiner == "STRUCT":
            types = [Datatype._from_state(each) for each in state.old_types]
            return Datatype(), "STRUCT", arguments | {"datatypes": types}
        old = Datatype._from_state(state.old_types) if state.old_types else self
        return old, state.combiner, arguments

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        """Return the constructor's arguments as MPI's lists: integers, addresses, counts and types.

        Arguments in bytes are addresses, and the rest are integers. The list of large counts is
        always empty.
        """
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

    contents = method_property("Get_contents")
    envelope = method_property("Get_envelope")
    combiner = property(lambda self: getattr(constants, f"COMBINER_{self._live_state().combiner}"))
    is_named = property(lambda self: self._live_state().combiner == "NAMED")
    is_predefined = property(lambda self: bool(self._constant()))

    def _reduce_by_value(self) -> tuple[Any, ...]:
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
        check_comm(comm)
        return _checked_count(count) * self.Get_size()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        check_comm(comm)
        items, part = self._prepare_pack(inbuf, outbuf, as_count(position), is_unpack=False)
        part[:] = items.read()
        return int(position) + len(part)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        check_comm(comm)
        items, part = self._prepare_pack(outbuf, inbuf, as_count(position), is_unpack=True)
        items.write(part)
        return int(position) + len(part)

    def _prepare_pack(
        self, unpacked: Any, packed: Any, at: int, is_unpack: bool
    ) -> tuple[TypedBuffer, memoryview]:
        """Return the two sides of a Pack or Unpack: the typed items, and their packed bytes."""
        count = len(exported_bytes(unpacked)) // self.extent if self.extent else 0
        whole = exported_bytes(unpacked, writable=is_unpack)
        items = locate(unpacked, whole, 0, non_negative(count, "count"), self, is_unpack)
        memory = exported_bytes(packed, writable=not is_unpack)
        if not 0 <= at <= len(memory) - items.nbytes:
            raise MPIError(
                ERR_TRUNCATE if at >= 0 else ERR_ARG,
                f"a packed buffer of {len(memory)} bytes has no {items.nbytes} at position {at}",
            )
        return items, memory[at : at + items.nbytes]


def _remake(
    kind: type[Datatype], old: Datatype, combiner: str, arguments: dict[str, Any], commit: bool
) -> Datatype:
    """Rebuild a pickled datatype by calling its constructor again. Pickles hold this name."""
    new = kind._from_state(getattr(old, f"Create_{combiner.lower()}")(**arguments)._state)
    return new.Commit() if commit else new


def integers(values: Any, expected: int | None = None) -> list[int]:
    """Convert a sequence to a list of ints, and check its length if `expected` is given."""
    if expected is not None and len(values) != expected:
        raise ValueError(f"expecting {expected} items, got {len(values)}")
    return [int(operator.index(value)) for value in values]


def _checked_count(count: int) -> int:
    if (count := as_count(count)) < 0:
        raise MPIError(ERR_COUNT, f"a count cannot be {count}")
    return count


def _checked_lengths(values: Any) -> list[int]:
    lengths = integers(values)
    if min(lengths, default=0) < 0:
        raise MPIError(ERR_ARG, f"a block's length cannot be {min(lengths)}")
    return lengths


def _axes_fastest_first(dimensions: int, order: int) -> range:
    """Return an array's axes, starting with the one whose index changes fastest in memory."""
    if order not in (ORDER_C, ORDER_F):
        raise MPIError(ERR_ARG, f"order must be ORDER_C or ORDER_FORTRAN, not {order!r}")
    return range(dimensions)[:: -1 if order == ORDER_C else 1]


# The predefined datatypes, grouped into the families that decide which reductions apply. An entry
# is "NAME:code:ALIAS...", with NumPy's type code. A code maps back to the first entry that has it.
_PREDEFINED = {
    "integer": """
        SIGNED_CHAR:b SHORT:h:SIGNED_SHORT INT:i:SIGNED_INT LONG:l:SIGNED_LONG
        LONG_LONG:q:SIGNED_LONG_LONG UNSIGNED_CHAR:B UNSIGNED_SHORT:H UNSIGNED:I:UNSIGNED_INT
        UNSIGNED_LONG:L UNSIGNED_LONG_LONG:Q INT8_T:i1:SINT8_T INT16_T:i2:SINT16_T
        INT32_T:i4:SINT32_T INT64_T:i8:SINT64_T UINT8_T:u1 UINT16_T:u2 UINT32_T:u4 UINT64_T:u8
        INTEGER:i:F_INT INTEGER1:i1 INTEGER2:i2 INTEGER4:i4 INTEGER8:i8 BYTE:B CHAR:S1 CHARACTER:S1
    """,
    "address": "AINT:p OFFSET:i8 COUNT:n",
    "real": """
        FLOAT16_T:e FLOAT:f:FLOAT32_T DOUBLE:d:FLOAT64_T LONG_DOUBLE:g REAL:f:F_FLOAT
        DOUBLE_PRECISION:d:F_DOUBLE REAL4:f REAL8:d REAL16:g
    """,
    "complex": """
        C_FLOAT_COMPLEX:F:C_COMPLEX C_DOUBLE_COMPLEX:D C_LONG_DOUBLE_COMPLEX:G CXX_FLOAT_COMPLEX:F
        CXX_DOUBLE_COMPLEX:D CXX_LONG_DOUBLE_COMPLEX:G COMPLEX:F:F_COMPLEX:F_FLOAT_COMPLEX
        DOUBLE_COMPLEX:D:F_DOUBLE_COMPLEX COMPLEX8:F COMPLEX16:D COMPLEX32:G
    """,
    "logical": """
        C_BOOL:?:BOOL CXX_BOOL:? LOGICAL:i:F_BOOL LOGICAL1:? LOGICAL2:i2 LOGICAL4:i4 LOGICAL8:i8
    """,
    "opaque": "WCHAR:U1 PACKED:B",
}
# The value types of the value-index pairs that MAXLOC and MINLOC reduce.
_PAIRS = ("SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")
# mpi4py has these names, as null handles when its MPI library lacks the type.
_UNAVAILABLE = ("BFLOAT16_T", "INTEGER16", "LOGICAL16", "REAL2", "COMPLEX4")
# Further spellings of the type codes above.
_CODE_ALIASES = {
    "b1": "?", "f2": "e", "f4": "f", "f8": "d", "f16": "g", "c8": "F", "c16": "D", "c32": "G",
    "Zf": "F", "Zd": "D", "Zg": "G", "N": "L", "P": "L", "c": "S1", "a": "S1",
    "S": "S1", "s": "S1", "1s": "S1", "U": "U1", "u": "u2", "1u": "u2", "w": "U1", "1w": "U1",
    "M": "i8", "M8": "i8", "m": "i8", "m8": "i8",
}  # fmt: skip


def _define(name: str, state: DatatypeState, dtype: np.dtype[np.generic], family: str) -> Datatype:
    state.is_committed, state.dtype, state.family, state.basic = True, dtype, family, state
    BY_NAME[name] = predefine(Datatype._from_state(state), name)
    return BY_NAME[name]


def _define_predefined() -> None:
    for family, entries in _PREDEFINED.items():
        for name, code, *aliases in (entry.split(":") for entry in entries.split()):
            dtype = np.dtype("p" if code == "n" else code)
            layout = Layout(Runs.of([0], [dtype.itemsize]), 0, dtype.itemsize, dtype.alignment)
            BY_CODE.setdefault(code, _define(name, DatatypeState(layout), dtype, family))
            BY_NAME.update(dict.fromkeys(aliases, BY_NAME[name]))
    index = BY_NAME["INT"]._state
    for name in _PAIRS:
        value = BY_NAME[name]._state
        layout = joined([value.layout, index.layout.shifted(max(value.size, index.size))]).padded()
        dtype = np.dtype([("value", value.dtype), ("index", index.dtype)])
        _define(f"{name}_INT", DatatypeState(layout, [(value, 1), (index, 1)]), dtype, "pair")
    BY_NAME["TWOINT"] = BY_NAME["INT_INT"]
    BY_NAME["TWOINT"].name = "MPI_2INT"
    BY_NAME["LONG_LONG"].name = "MPI_LONG_LONG_INT"
    BY_NAME["C_COMPLEX"].name = "MPI_C_COMPLEX"
    BY_NAME["DATATYPE_NULL"] = predefine(Datatype(), "DATATYPE_NULL")
    BY_NAME.update({name: Datatype() for name in _UNAVAILABLE})
    BY_CODE.update({code: BY_CODE[same] for code, same in _CODE_ALIASES.items()})


_define_predefined()
globals().update(BY_NAME)
BYTE = BY_NAME["BYTE"]
DATATYPE_NULL = BY_NAME["DATATYPE_NULL"]
_typedict = BY_CODE  # private in mpi4py, but many programs use it

__all__ = ["Datatype", "_typedict"]
__all__ += list(BY_NAME)
