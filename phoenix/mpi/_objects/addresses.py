"""`MPI._addressof`, whose result can serve as a key, but not as a pointer.

In mpi4py it is the address of a C handle. Phoenix has no such handle, and a C library that got a
readable address might carry on with whatever it found there. So the addresses lie where no process
can have memory. Reading one through ctypes raises an error, and any other access is a fault.
"""

import functools
import sys
import zlib
from typing import Any

from phoenix.mpi._objects.errors import unsupported
from phoenix.mpi._objects.handles import Handle, predefined
from phoenix.mpi._objects.status import Status

__all__ = ["_addressof"]

# Bit 62 makes an address invalid on x86-64, and bit 55 on ARM, which ignores the top byte. The
# addresses still fit in a signed 64-bit integer, as Numba needs.
_BASE = 1 << 62 | 1 << 55
_PREDEFINED_BASE = _BASE | 1 << 54
_END = _BASE + (1 << 55)


def _addressof(arg: Any) -> int:
    """Return a number that no other living MPI object has.

    A predefined object has the same number in every process, so the number survives a checkpoint.
    """
    if not isinstance(arg, Handle | Status):
        raise TypeError(f"expected an MPI object, not {type(arg).__name__}")
    _guard_ctypes()
    if isinstance(arg, Handle) and (name := arg._constant()) and predefined(name) is arg:
        return _PREDEFINED_BASE + 16 * zlib.crc32(name.encode())
    return _BASE + id(arg)


@functools.cache
def _guard_ctypes() -> None:
    """Add the audit hook, once. Hooks slow `id` and a few other calls, so it waits until needed."""
    sys.addaudithook(_refuse_access)


def _refuse_access(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("ctypes.cdata", "ctypes.string_at") and _BASE <= arguments[0] < _END:
        raise unsupported(
            "the C handle behind MPI._addressof (a library that calls MPI from C needs a real MPI)"
        )
