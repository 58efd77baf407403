"""Has the kernel copy a large buffer straight between two ranks of one host, and not by a ring.

A rank sends the *location* of a buffer, and the other rank copies to or from it. Any copy may fail,
perhaps half way: Yama and some containers refuse them all. The bytes then go in a frame.

Revoking a location makes the other rank's copy fail, but cannot stop one that has begun. So memory
that its owner may want back early must only ever be read by others, and never written.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Final

from phoenix import _limits, _native

if _native.IS_COMPILED:
    from phoenix._native import _datapath

_REFUSALS: Final = errno.EPERM, errno.EACCES, errno.ENOSYS


class SingleCopy:
    """Makes one process's single copies, and stops trying once the kernel has refused one."""

    def __init__(self, *, is_wanted: bool) -> None:
        self.is_allowed = is_wanted and _native.IS_COMPILED

    def locate(self, buffer: memoryview) -> bytes:
        """Return the buffer's location, or nothing if it is not to be copied in this way."""
        least, most = _limits.LEAST_SINGLE_COPY_BYTES, _limits.MOST_SINGLE_COPY_BYTES
        return _datapath.locate(buffer) if self.is_allowed and least <= len(buffer) <= most else b""

    def revoke_locations(self) -> None:
        if _native.IS_COMPILED:
            _datapath.revoke_locations()

    def write(self, location: bytes, offset: int, data: memoryview) -> bool:
        """Copy `data` into a located buffer, and return whether that has worked."""
        return self.is_allowed and self._try(_datapath.write_remote, location, offset, data)

    def read(self, location: bytes, offset: int, buffer: memoryview) -> bool:
        """Fill `buffer` from a located one, and return whether that has worked."""
        return self.is_allowed and self._try(_datapath.read_remote, location, offset, buffer)

    def _try(
        self,
        copy: Callable[[bytes, int, memoryview], int],
        location: bytes,
        offset: int,
        local: memoryview,
    ) -> bool:
        error = copy(location, offset, local)
        if error in _REFUSALS:
            self.is_allowed = False
        return not error
