"""Raw memory: viewing any buffer or DLPack object as flat bytes, addresses, and `MPI.buffer`."""

from __future__ import annotations

import ctypes
import operator
import sys
from typing import Any, Self

import numpy as np

from phoenix.mpi._data import dlpack
from phoenix.mpi._data.buffer_protocol import Exporter
from phoenix.mpi._objects.conversions import as_count
from phoenix.mpi._objects.errors import ERR_ARG, ERR_NO_MEM, MPIError
from phoenix.mpi._objects.info import INFO_NULL, Info, checked_hints

NO_BYTES = memoryview(bytearray())
_NATIVE, _FOREIGN_ORDER = ("@=<", (">", "!")) if sys.byteorder == "little" else ("@=>!", ("<",))


class _SpecialAddress(int, Exporter):
    """An address that MPI gives a special meaning: BOTTOM is 0 and IN_PLACE is 1.

    As in mpi4py, each is also a buffer of no bytes.
    """

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(NO_BYTES)

    def __repr__(self) -> str:
        return "IN_PLACE" if self else "BOTTOM"

    def __reduce__(self) -> str:
        return repr(self)


class BottomType(_SpecialAddress):
    """The type of BOTTOM, the buffer for datatypes whose offsets are absolute addresses."""

    def __new__(cls, _: int = 0, /) -> BottomType:
        return BOTTOM


class InPlaceType(_SpecialAddress):
    """The type of IN_PLACE, which tells a collective to use one buffer for input and output."""

    def __new__(cls, _: int = 0, /) -> InPlaceType:
        return IN_PLACE


BOTTOM: BottomType = int.__new__(BottomType, 0)
IN_PLACE: InPlaceType = int.__new__(InPlaceType, 1)


def bytes_of(obj: Any, writable: bool = False) -> memoryview:
    return bytes_and_code(obj, writable)[0]


def bytes_and_code(obj: Any, writable: bool) -> tuple[memoryview, str]:
    """Return a flat view of the object's memory, without copying, and its items' type code.

    None stands for a buffer of no bytes, as it does in a message.
    """
    if obj is None or isinstance(obj, _SpecialAddress):
        return NO_BYTES, "B"
    view, code = _exported(obj, writable)
    return view or NO_BYTES, code


def exported_bytes(obj: Any, writable: bool = False) -> memoryview:
    """Like `bytes_of`, but refuse None, and keep the address of a buffer that has no bytes."""
    return NO_BYTES if isinstance(obj, _SpecialAddress) else _exported(obj, writable)[0]


def _exported(obj: Any, writable: bool) -> tuple[memoryview, str]:
    if isinstance(obj, np.ndarray) and obj.dtype.kind in "mM":
        obj = obj.view(np.int64)  # dates and durations export no buffer
    try:
        view = memoryview(obj)
        code = view.format.lstrip(_NATIVE)
        if code in ("l", "L") and view.itemsize == 4:  # a standard size, as ctypes gives it
            code = "i" if code == "l" else "I"
    except TypeError:
        if not (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
            raise TypeError(
                f"expected a buffer or a DLPack object, not {type(obj).__name__}; "
                "the lower-case methods take any object"
            ) from None
        view = None
    if view is None:
        view, code = dlpack.bytes_and_code(obj)
    if writable and view.readonly:
        raise BufferError(
            f"MPI has to write to this {type(obj).__name__}, and it is not writable; "
            "receive into a writable copy"
        )
    if not view.contiguous:
        raise BufferError("the buffer is not contiguous; copy it, or describe it with a datatype")
    if not view.nbytes and view.ndim > 1:  # Python cannot cast such a view
        return NO_BYTES, code
    if view.c_contiguous:
        return view.cast("B"), code
    return np.asarray(view).T.data.cast("B"), code


def check_byte_order(code: str) -> None:
    if code.startswith(_FOREIGN_ORDER):
        raise BufferError(f"format string {code!r} with non-native byte order")


def address_of(view: memoryview) -> int:
    return 0 if view is NO_BYTES else int(np.frombuffer(view, np.uint8).ctypes.data)


def at_address(address: int, nbytes: int) -> memoryview:
    if not nbytes:
        return NO_BYTES
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


class buffer(np.ndarray[Any, Any]):
    """A view of raw bytes, as `mpi4py.MPI.buffer`.

    It subclasses `ndarray` only because a Python class cannot otherwise export memory on Python
    3.11. Many of the methods below undo an array's behaviour.
    """

    obj: Any = None
    _empty_at: int | None = None  # the address of a buffer of no bytes that views no memory

    def __new__(cls, buf: Any = BOTTOM, /) -> Self:
        made = cls.frombuffer(buf)
        made.obj = None if buf is BOTTOM else buf
        return made

    @classmethod
    def _over(cls, view: memoryview, obj: Any = None) -> Self:
        made = np.frombuffer(view, np.uint8).view(cls)
        made.obj = obj
        if view.obj is NO_BYTES.obj:
            made._empty_at = int(obj is IN_PLACE)
        return made

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        if (nbytes := as_count(nbytes)) < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        made = np.zeros(nbytes, np.uint8)
        return cls._over(made.data, made)

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        view = exported_bytes(obj)
        return cls._over(view.toreadonly() if readonly else view, obj)

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        address, nbytes = as_count(operator.index(address)), as_count(nbytes)
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there are no {nbytes} bytes at address {address}")
        view = at_address(address, nbytes)
        made = cls._over(view.toreadonly() if readonly else view)
        made._empty_at = None if nbytes else address
        return made

    @property
    def address(self) -> int:
        return int(self.ctypes.data) if self._empty_at is None else self._empty_at

    format = "B"
    readonly = property(lambda self: not self.flags.writeable)

    def cast(self, format: str, shape: Any = ...) -> Any:
        view: Any = self.data
        return view.cast(format) if shape is ... else view.cast(format, shape)

    def tobytes(self, order: Any = None) -> bytes:
        """Return a copy of the bytes. `order` is ignored, since there is only one dimension."""
        return self.data.tobytes()

    def toreadonly(self) -> Self:
        return self._part(self.data.toreadonly())

    def _part(self, view: memoryview) -> Self:
        made = self._over(view, self.obj)
        made._empty_at = self._empty_at
        return made

    def release(self) -> None:
        # Arrays that were made from this one still point at the memory, so it is kept.
        self._released = getattr(self, "_released", ()), self.base
        self.obj, self._empty_at = None, 0
        self.__setstate__(np.empty(0, np.uint8).__reduce__()[2])  # type: ignore[arg-type]

    def __getitem__(self, item: Any) -> Any:
        part = self.data[_checked_index(item)]
        return self._part(part) if isinstance(item, slice) else part

    def __setitem__(self, item: Any, value: Any) -> None:
        view, item = self.data, _checked_index(item)
        if not isinstance(item, slice):
            view[item] = _checked_byte(value)
        elif hasattr(value, "__index__") and not np.ndim(value):
            view[item] = bytes([_checked_byte(value)]) * len(view[item])
        else:
            view[item] = exported_bytes(value)

    def __delitem__(self, item: Any) -> None:
        raise NotImplementedError("bytes cannot be deleted from an MPI.buffer")

    def __contains__(self, value: object) -> bool:
        return value in self.data

    def __iter__(self) -> Any:
        return iter(self.data)

    def __bool__(self) -> bool:
        return len(self) > 0

    def __eq__(self, other: object) -> Any:
        return self is other

    def __ne__(self, other: object) -> Any:
        return self is not other

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return f"<MPI.buffer of {len(self)} bytes>"

    __str__ = __repr__


def _checked_index(item: Any) -> Any:
    if not isinstance(item, slice):
        return operator.index(item)
    if item.step not in (None, 1):
        raise IndexError("slice with step not supported")
    return item


def _checked_byte(value: Any) -> int:
    if not 0 <= (byte := as_count(value)) <= 255:
        raise OverflowError(f"a byte is 0 to 255, not {byte}")
    return byte


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    checked_hints(info)
    if (size := as_count(size)) < 0:
        raise MPIError(ERR_ARG, f"cannot allocate {size} bytes")
    try:
        return buffer._over(np.zeros(size, np.uint8).data if size else NO_BYTES)
    except MemoryError:
        raise MPIError(ERR_NO_MEM, f"cannot allocate {size} bytes") from None


def Free_mem(mem: Any) -> None:
    if isinstance(mem, buffer):
        mem.release()
    else:
        exported_bytes(mem)  # only a check, since the memory is freed with its last view


def Get_address(location: Any) -> int:
    if isinstance(location, buffer):
        return location.address
    if isinstance(location, _SpecialAddress):
        return int(location)
    return 0 if location is None else address_of(exported_bytes(location))


def Aint_add(base: int, disp: int) -> int:
    return as_count(base) + as_count(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return as_count(addr1) - as_count(addr2)


memory = buffer

__all__ = [
    "BOTTOM",
    "IN_PLACE",
    "Aint_add",
    "Aint_diff",
    "Alloc_mem",
    "BottomType",
    "Free_mem",
    "Get_address",
    "InPlaceType",
    "buffer",
    "memory",
]
