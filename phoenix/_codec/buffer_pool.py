"""Allocates the buffers that large messages and arrays are received or copied into.

Faulting in fresh pages costs several times more than receiving into them. So large buffers lie on
huge pages, and return to a pool once the last array that views them is gone. The pool may hand out
a block that is too large, so a series of shrinking messages, such as an LU's panels, needs no fresh
pages.
"""

import ctypes
import mmap
import weakref
from collections import deque
from contextlib import suppress
from threading import Lock
from typing import Final, NamedTuple

from phoenix import _limits

# Smaller buffers are ordinary bytearrays.
_MAPPED_BYTES: Final = 256 * _limits.KIB
_HUGE_PAGE_BYTES: Final = 2 * _limits.MIB
# Blocks of up to an eighth of this size are cut from one shared mapping, to share its huge pages.
_ARENA_BYTES: Final = 32 * _limits.MIB


class _PoolBlock(NamedTuple):
    """A range of a memory mapping that the pool hands out as one buffer."""

    mapping: mmap.mmap  # is unmapped when its last block is gone
    start: int
    capacity: int
    excess: int = 0  # bytes more than its present user asked for


class _BufferPool:
    """A thread-safe pool of free blocks. It releases the oldest when it holds too many bytes."""

    def __init__(self) -> None:
        self._spare_bytes = 0
        self._excess_bytes = 0  # the total excess of the blocks in use
        self._spares: deque[_PoolBlock] = deque()  # oldest first
        self._returned: deque[_PoolBlock] = deque()  # not yet counted among the spares
        self._arena: mmap.mmap | None = None
        self._cut_bytes = 0
        self._lock = Lock()

    def take(self, capacity: int) -> _PoolBlock:
        """Return a block of at least `capacity` bytes: a spare if any fits, or else a new one."""
        with self._lock:
            self._collect_returned()
            if block := self._best_spare(capacity):
                self._spares.remove(block)
                self._spare_bytes -= block.capacity
                self._excess_bytes += block.capacity - capacity
                return _PoolBlock(
                    block.mapping, block.start, block.capacity, block.capacity - capacity
                )
            if capacity > _ARENA_BYTES // 8:
                return _PoolBlock(huge_pages(capacity), 0, capacity)
            if self._arena is None or self._cut_bytes + capacity > _ARENA_BYTES:
                self._arena, self._cut_bytes = huge_pages(_ARENA_BYTES), 0
            self._cut_bytes += capacity
            return _PoolBlock(self._arena, self._cut_bytes - capacity, capacity)

    def _best_spare(self, capacity: int) -> _PoolBlock | None:
        """Find the smallest spare block that is large enough, preferring the most recently used."""
        best, largest = None, capacity + _limits.EXCESS_BUFFER_BYTES - self._excess_bytes
        for block in reversed(self._spares):
            if block.capacity == capacity:
                return block
            if capacity < block.capacity <= largest:
                best, largest = block, block.capacity - 1
        return best

    def give_back(self, block: _PoolBlock) -> None:
        self._returned.append(block)
        # The garbage collector may call this while this very thread holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._collect_returned()
            finally:
                self._lock.release()

    def _collect_returned(self) -> None:
        """Make the returned blocks spares, and release the oldest spares that exceed the limit."""
        while self._returned:
            block = self._returned.popleft()
            self._spares.append(block)
            self._spare_bytes += block.capacity
            self._excess_bytes -= block.excess
        while self._spare_bytes > _limits.SPARE_BUFFER_BYTES:
            mapping, start, capacity, _ = self._spares.popleft()
            self._spare_bytes -= capacity
            mapping.madvise(mmap.MADV_DONTNEED, start, capacity)


_pool: Final = _BufferPool()


def allocate(size_bytes: int) -> memoryview:
    """Return a writable, uninitialised buffer, aligned for every dtype. Raises MemoryError."""
    if size_bytes < _MAPPED_BYTES:
        return memoryview(bytearray(size_bytes))
    capacity = _size_class(size_bytes)
    if capacity > _limits.SPARE_BUFFER_BYTES:
        return memoryview(huge_pages(capacity))[:size_bytes]
    block = _pool.take(capacity)
    # Every view of the buffer keeps `lease` alive, so the block is free once `lease` is collected.
    lease = (ctypes.c_char * capacity).from_buffer(block.mapping, block.start)
    weakref.finalize(lease, _pool.give_back, block).atexit = False
    return memoryview(lease).cast("B")[:size_bytes]


def copy_of(data: bytes | memoryview) -> memoryview:
    copy = allocate(len(data))
    copy[:] = data
    return copy


def _size_class(size_bytes: int) -> int:
    """Round a size up to whole pages, by at most about an eighth, so similar sizes share blocks."""
    step = max(mmap.PAGESIZE, min(1 << (size_bytes.bit_length() - 4), _HUGE_PAGE_BYTES))
    return -(-size_bytes // step) * step


def huge_pages(size_bytes: int) -> mmap.mmap:
    """Map new zeroed memory, on huge pages if the system has them. Raises MemoryError."""
    try:
        mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for a buffer of {size_bytes:,} bytes") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
