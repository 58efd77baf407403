"""Memory that a peer touches before its rank pauses, so that a snapshot arrives without faults.

The first touch of a page costs more than the copy into it, and on some virtual machines ten times
more. The memory is always new, so it can never be that of a snapshot which is still in use.
"""

import mmap
from collections.abc import Callable

from phoenix import _limits
from phoenix._codec.buffer_pool import huge_pages
from phoenix._resumable.supervision import channel

_ALIGNMENT = 64
_STEP_BYTES = 8 * _limits.MIB


class ReadyMemory:
    """One block from which the buffers of one snapshot are cut. It lasts as long as they do."""

    def __init__(self, sizes: list[int], still_pays: Callable[[], bool]) -> None:
        """Map enough for buffers of `sizes`, and touch it for as long as `still_pays` says so.

        Other threads run meanwhile. Raises MemoryError.
        """
        import numpy as np  # a peer whose ranks have no large arrays does without it

        self._mapping = huge_pages(sum(_round_up(size, _ALIGNMENT) for size in sizes))
        self._used_bytes = 0
        block = np.frombuffer(self._mapping, np.uint8)
        for start in range(0, len(block), _STEP_BYTES):
            if not still_pays():
                break
            block[start : start + _STEP_BYTES : mmap.PAGESIZE] = 0

    def take(self, size_bytes: int) -> memoryview:
        """Return a buffer from the block, or other memory if the snapshot has outgrown it."""
        start = self._used_bytes
        if start + size_bytes > len(self._mapping):
            self.release_rest()  # so that the peer does not hold both
            return channel.new_buffer(size_bytes)
        self._used_bytes += _round_up(size_bytes, _ALIGNMENT)
        return memoryview(self._mapping)[start : start + size_bytes]

    def release_rest(self) -> None:
        """Give the system back the pages that no buffer has taken."""
        if (start := _round_up(self._used_bytes, mmap.PAGESIZE)) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, start)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
