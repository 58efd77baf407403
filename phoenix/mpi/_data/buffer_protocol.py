"""`Exporter`, a base class that lets a Python class export memory through `__buffer__`.

Python 3.12 supports that method itself (PEP 688). On 3.11, this module uses ctypes to build a C
type whose buffer slot calls the method.
"""

import ctypes
import sys
from typing import TYPE_CHECKING, Any

_GET_BUFFER_SLOT, _MAY_BE_A_BASE = 1, 1 << 10  # Py_bf_getbuffer and Py_TPFLAGS_BASETYPE
_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_get_buffer = _GetBuffer(("PyObject_GetBuffer", ctypes.pythonapi))


class _Slot(ctypes.Structure):
    """CPython's `PyType_Slot`."""

    _fields_ = (("slot", ctypes.c_int), ("function", _GetBuffer))


class _Spec(ctypes.Structure):
    """CPython's `PyType_Spec`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def _export(exporter: Any, view: int, flags: int) -> Any:
    """Implement the buffer slot by calling `__buffer__`.

    An exception cannot leave a ctypes callback, so `__buffer__` must return flat, writable bytes,
    which satisfy every request.
    """
    return _get_buffer(exporter.__buffer__(flags), view, flags)


if TYPE_CHECKING or sys.version_info >= (3, 12):

    class Exporter:
        pass

else:
    _slots = (_Slot * 2)(_Slot(_GET_BUFFER_SLOT, _GetBuffer(_export)))
    _spec = _Spec(b"phoenix.mpi._data.buffer_protocol.Exporter", 0, 0, _MAY_BE_A_BASE, _slots)
    _make_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec))
    Exporter = _make_type(("PyType_FromSpec", ctypes.pythonapi))(_spec)
