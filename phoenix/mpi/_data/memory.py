"""Raw memory: viewing any buffer or DLPack object as flat bytes, addresses, and `MPI.buffer`."""

from __future__ import annotations

import ctypes
import operator
import sys
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from phoenix.mpi._objects.errors import ERR_ARG, ERR_NO_MEM, MPIError

NO_BYTES = memoryview(bytearray())
_NATIVE, _FOREIGN_ORDER = ("@=<", (">", "!")) if sys.byteorder == "little" else ("@=>!", ("<",))


class _SpecialAddress(int):
    """An address that MPI gives a special meaning: BOTTOM is 0 and IN_PLACE is 1."""

    def __repr__(self) -> str:
        return "IN_PLACE" if self else "BOTTOM"

    def __reduce__(self) -> str:
        return repr(self)


class BottomType(_SpecialAddress):
    """The type of BOTTOM, the buffer for datatypes whose offsets are absolute addresses."""

    def __new__(cls) -> BottomType:
        return BOTTOM


class InPlaceType(_SpecialAddress):
    """The type of IN_PLACE, which tells a collective to use one buffer for input and output."""

    def __new__(cls) -> InPlaceType:
        return IN_PLACE


BOTTOM: BottomType = int.__new__(BottomType, 0)
IN_PLACE: InPlaceType = int.__new__(InPlaceType, 1)


def bytes_of(obj: Any, writable: bool = False) -> memoryview:
    return bytes_and_code(obj, writable)[0]


def bytes_and_code(obj: Any, writable: bool) -> tuple[memoryview, str]:
    """Return a flat view of the object's memory, without copying, and its items' type code."""
    if obj is None or isinstance(obj, _SpecialAddress):
        return NO_BYTES, "B"
    if (
        isinstance(obj, np.ndarray) and obj.dtype.kind in "mM"
    ):  # dates and durations export no buffer
        obj = obj.view(np.int64)
    try:
        view = memoryview(obj)
    except TypeError:
        if hasattr(obj, "__dlpack__"):
            view = _from_dlpack(obj).data
        else:
            raise TypeError(
                f"expected a buffer or a DLPack object, not {type(obj).__name__}; "
                "the lower-case methods take any object"
            ) from None
    if writable and view.readonly:
        raise BufferError(f"MPI has to write to this {type(obj).__name__}, and it is not writable")
    if not view.contiguous:
        raise BufferError("the buffer is not contiguous; copy it, or describe it with a datatype")
    code = view.format.lstrip(_NATIVE)
    if code in ("l", "L") and view.itemsize == 4:  # a standard size, as ctypes gives it
        code = "i" if code == "l" else "I"
    if not view.nbytes:
        return NO_BYTES, code
    if view.c_contiguous:
        return view.cast("B"), code
    return np.asarray(view).T.data.cast("B"), code


def _from_dlpack(obj: Any) -> NDArray[Any]:
    """Return an array over a DLPack object's memory, which is writable if that memory is."""
    array = np.from_dlpack(obj)
    if array.flags.writeable:
        return array
    # NumPy marks memory from DLPack before 1.0 as read-only, although that protocol can only export
    # writable memory. So if the old form of the call succeeds, the memory is writable.
    try:
        obj.__dlpack__()
    except BufferError:
        return array
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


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

    def __new__(cls, buf: Any = None, /) -> Self:
        return cls._over(bytes_of(buf), buf)

    @classmethod
    def _over(cls, view: memoryview, obj: Any = None) -> Self:
        made = np.frombuffer(view, np.uint8).view(cls)
        made.obj = obj
        return made

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        if nbytes < 0:
            raise ValueError("expecting non-negative size")
        made = np.zeros(nbytes, np.uint8)
        return cls._over(made.data, made)

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        view = bytes_of(obj)
        return cls._over(view.toreadonly() if readonly else view, obj)

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there are no {nbytes} bytes at address {address}")
        view = at_address(operator.index(address), nbytes)
        return cls._over(view.toreadonly() if readonly else view)

    format = "B"
    address = property(lambda self: self.ctypes.data if len(self) else 0)
    readonly = property(lambda self: not self.flags.writeable)

    def cast(self, format: str, shape: Any = ...) -> Any:
        view: Any = self.data
        return view.cast(format) if shape is ... else view.cast(format, shape)

    def toreadonly(self) -> Self:
        return self._over(self.data.toreadonly(), self.obj)

    def release(self) -> None:
        # Arrays that were made from this one still point at the memory, so it is kept.
        self._released = getattr(self, "_released", ()), self.base
        self.obj = None
        self.__setstate__(np.empty(0, np.uint8).__reduce__()[2])  # type: ignore[arg-type]

    def __getitem__(self, item: Any) -> Any:
        part = self.data[_without_step(item)]
        return self._over(part, self.obj) if isinstance(item, slice) else part

    def __setitem__(self, item: Any, value: Any) -> None:
        if isinstance(item, slice) and hasattr(value, "__index__") and not np.ndim(value):
            value = bytes([value]) * len(self.data[item])
        self.data[_without_step(item)] = bytes_of(value) if isinstance(item, slice) else value

    def __iter__(self) -> Any:
        return iter(self.data)

    def __bool__(self) -> bool:
        return len(self) > 0

    def __eq__(self, other: object) -> Any:
        return self is other

    def __ne__(self, other: object) -> Any:
        return self is not other

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return f"<MPI.buffer of {len(self)} bytes>"

    __str__ = __repr__


def _without_step(item: Any) -> Any:
    if isinstance(item, slice) and item.step not in (None, 1):
        raise IndexError("slice with step not supported")
    return item


def Alloc_mem(size: int, info: Any = None) -> buffer:
    if size < 0:
        raise MPIError(ERR_ARG, f"cannot allocate {size} bytes")
    try:
        return buffer._over(np.zeros(size, np.uint8).data)
    except MemoryError:
        raise MPIError(ERR_NO_MEM, f"cannot allocate {size} bytes") from None


def Free_mem(mem: Any) -> None:
    if isinstance(mem, buffer):
        mem.release()


def Get_address(location: Any) -> int:
    return address_of(bytes_of(location))


def Aint_add(base: int, disp: int) -> int:
    return int(base) + int(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return int(addr1) - int(addr2)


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
