"""Buffers for arriving bytes.

Faulting in fresh pages costs several times more than receiving into them. So large buffers lie on
huge pages, and are used again once the last array that viewed them is gone. A spare that is too
large will do, so that a run of shrinking messages, such as an LU's panels, needs no fresh pages.
"""

import ctypes
import mmap
import weakref
from collections import deque
from contextlib import suppress
from threading import Lock
from typing import Final, NamedTuple

from phoenix import _limits

_MAPPED_BYTES: Final = 256 * _limits.KIB
_HUGE_PAGE_BYTES: Final = 2 * _limits.MIB
# Blocks up to an eighth of this are cut side by side from one mapping, to share huge pages.
_ARENA_BYTES: Final = 32 * _limits.MIB


class _Block(NamedTuple):
    mapping: mmap.mmap  # is unmapped when its last block is gone
    start: int
    capacity: int
    excess: int = 0  # over what its present user asked for


class _Pool:
    def __init__(self) -> None:
        self._spare_bytes = 0
        self._excess_bytes = 0  # of the blocks in use
        self._spares: deque[_Block] = deque()  # oldest first
        self._returned: deque[_Block] = deque()  # not yet counted among the spares
        self._arena: mmap.mmap | None = None
        self._cut_bytes = 0
        self._lock = Lock()

    def take(self, capacity: int) -> _Block:
        with self._lock:
            self._tidy()
            if block := self._best_spare(capacity):
                self._spares.remove(block)
                self._spare_bytes -= block.capacity
                self._excess_bytes += block.capacity - capacity
                return _Block(block.mapping, block.start, block.capacity, block.capacity - capacity)
            if capacity > _ARENA_BYTES // 8:
                return _Block(huge_pages(capacity), 0, capacity)
            if self._arena is None or self._cut_bytes + capacity > _ARENA_BYTES:
                self._arena, self._cut_bytes = huge_pages(_ARENA_BYTES), 0
            self._cut_bytes += capacity
            return _Block(self._arena, self._cut_bytes - capacity, capacity)

    def _best_spare(self, capacity: int) -> _Block | None:
        """The newest of the smallest that will do."""
        best, largest = None, capacity + _limits.EXCESS_BUFFER_BYTES - self._excess_bytes
        for block in reversed(self._spares):
            if block.capacity == capacity:
                return block
            if capacity < block.capacity <= largest:
                best, largest = block, block.capacity - 1
        return best

    def give_back(self, block: _Block) -> None:
        self._returned.append(block)
        # The garbage collector may call this while this very thread holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._lock.release()

    def _tidy(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._spares.append(block)
            self._spare_bytes += block.capacity
            self._excess_bytes -= block.excess
        while self._spare_bytes > _limits.SPARE_BUFFER_BYTES:
            mapping, start, capacity, _ = self._spares.popleft()
            self._spare_bytes -= capacity
            mapping.madvise(mmap.MADV_DONTNEED, start, capacity)


_pool: Final = _Pool()


def allocate(size_bytes: int) -> memoryview:
    """Writable bytes of any content, aligned for every dtype. Raises MemoryError."""
    if size_bytes < _MAPPED_BYTES:
        return memoryview(bytearray(size_bytes))
    capacity = _size_class(size_bytes)
    if capacity > _limits.SPARE_BUFFER_BYTES:
        return memoryview(huge_pages(capacity))[:size_bytes]
    block = _pool.take(capacity)
    # Every view and array keeps the lease alive, so its death says that the block is free.
    lease = (ctypes.c_char * capacity).from_buffer(block.mapping, block.start)
    weakref.finalize(lease, _pool.give_back, block).atexit = False
    return memoryview(lease).cast("B")[:size_bytes]


def copy_of(data: bytes | memoryview) -> memoryview:
    copy = allocate(len(data))
    copy[:] = data
    return copy


def _size_class(size_bytes: int) -> int:
    """Round up to whole pages, by about an eighth, so that similar sizes share blocks."""
    step = max(mmap.PAGESIZE, min(1 << (size_bytes.bit_length() - 4), _HUGE_PAGE_BYTES))
    return -(-size_bytes // step) * step


def huge_pages(size_bytes: int) -> mmap.mmap:
    """Fresh zeros, on huge pages where the system has them. Raises MemoryError."""
    try:
        mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for a buffer of {size_bytes:,} bytes") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
