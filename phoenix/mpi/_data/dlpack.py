"""Views the memory of an object that offers DLPack, such as a PyTorch tensor.

The tensor's header is read here and not by `numpy.from_dlpack`, which refuses the types that NumPy
lacks, such as bfloat16, and does not keep the exporting object alive.
"""

import ctypes
import math
from struct import Struct
from typing import Any

import numpy as np

# DLPack's `DLTensor`: data, device type and number, dimensions, the items' kind, bits and lanes,
# shape, strides and byte offset.
_TENSOR = Struct("PiiiBBHPPQ")
# What `DLManagedTensorVersioned` has before its tensor: major and minor version, the exporter's
# context, its deleter, and flags.
_PREFIX = Struct("IIPPQ")
_READ_ONLY = 1
# The CPU's memory, pinned memory of CUDA and of ROCm, and CUDA's managed memory.
_HOST_DEVICES = (1, 3, 11, 13)
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TYPE_CODES = {
    (_KINDS[np.dtype(code).kind], 8 * np.dtype(code).itemsize, 1): code
    for code in "?bhiqlBHIQLgefdGFD"  # of two codes for one type, the later one is kept
}

_CAPSULE_ARGUMENTS = ctypes.py_object, ctypes.c_char_p
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_ARGUMENTS)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Owner:
    """Keeps a tensor's capsule and its exporter alive for as long as an array uses the memory.

    The capsule is never marked as consumed, so its own destructor releases the tensor.
    """

    def __init__(self, exporter: Any, capsule: Any, interface: dict[str, Any]) -> None:
        self._exporter, self._capsule = exporter, capsule
        self.__array_interface__ = interface

    def __del__(self) -> None:
        # The capsule goes first, since its destructor reads a header that the exporter may own.
        self._capsule = None


def bytes_and_code(exporter: Any) -> tuple[memoryview, str]:
    """Return a flat view of the exporter's memory, and its items' type code."""
    _check_device(exporter.__dlpack_device__()[0])
    try:
        capsule = exporter.__dlpack__(max_version=(1, 0))
    except TypeError:  # the exporter is older than DLPack 1.0
        capsule = exporter.__dlpack__()
    header, is_read_only = _header_of(capsule)
    data, device, _, ndim, kind, bits, lanes, shape_at, strides_at, offset = _read(_TENSOR, header)
    _check_device(device)
    shape = _dimensions(shape_at, ndim)
    items = math.prod(shape)
    if items and strides_at and not _is_contiguous(shape, _dimensions(strides_at, ndim)):
        raise BufferError("the tensor is not contiguous; copy it, or describe it with a datatype")
    if bits * lanes % 8:
        raise BufferError(f"the tensor's items have {bits * lanes} bits, and MPI sends whole bytes")
    code = _TYPE_CODES.get((kind, bits, lanes)) or f"DLPack type {kind} of {lanes} x {bits} bits"
    if not items:
        return memoryview(b"" if is_read_only else bytearray()), code
    if not data:
        raise BufferError(f"the tensor has {items} items, but no memory")
    interface = {
        "version": 3,
        "typestr": "|u1",
        "shape": (items * bits * lanes // 8,),
        "data": (data + offset, is_read_only),
    }
    return np.asarray(_Owner(exporter, capsule, interface)).data, code


def _header_of(capsule: Any) -> tuple[int, bool]:
    """Return the address of a capsule's `DLTensor`, and whether its memory is read-only."""
    if _is_capsule(capsule, b"dltensor"):
        return _pointer_in(capsule, b"dltensor"), False  # this form exports only writable memory
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ returned a {type(capsule).__name__}, not an unused capsule")
    address = _pointer_in(capsule, b"dltensor_versioned")
    major, minor, _, _, flags = _read(_PREFIX, address)
    if major != 1:
        raise BufferError(f"the tensor follows DLPack {major}.{minor}, and Phoenix reads version 1")
    return address + _PREFIX.size, bool(flags & _READ_ONLY)


def _check_device(device: int) -> None:
    if device not in _HOST_DEVICES:
        raise BufferError(
            f"the tensor is on a device of DLPack type {device}, and Phoenix sends only from the "
            "host's memory; copy it to the CPU"
        )


def _read(layout: Struct, address: int) -> tuple[Any, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))


def _dimensions(address: int, ndim: int) -> list[int]:
    """Read a shape or strides."""
    if not ndim:
        return []
    if ndim < 0 or not address:
        raise BufferError(f"the tensor has {ndim} dimensions, but no shape")
    return memoryview(ctypes.string_at(address, 8 * ndim)).cast("q").tolist()


def _is_contiguous(shape: list[int], strides: list[int]) -> bool:
    """Return whether the items have no gaps, in C's order or Fortran's. Strides count in items."""
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    for fastest_first in (axes[::-1], axes):
        expected = 1
        for length, stride in fastest_first:
            if stride != expected or length < 0:
                break
            expected *= length
        else:
            return True
    return False
