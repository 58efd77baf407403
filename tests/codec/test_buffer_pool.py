import numpy as np
import psutil
import pytest

from phoenix import _limits
from phoenix._codec import buffer_pool


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


@pytest.mark.parametrize("size", [16, 9001, 2**18, 2**20 + 1, _limits.SPARE_BUFFER_BYTES + 1])
def test_buffers_are_writable_aligned_and_of_the_size_asked(size):
    buffer = buffer_pool.allocate(size)
    buffer[-1] = 7
    assert (len(buffer), buffer.format, address(buffer) % 16) == (size, "B", 0)


@pytest.mark.parametrize(
    "view", [np.frombuffer, lambda buffer: np.ndarray(8, buffer=buffer), lambda buffer: buffer[8:]]
)
def test_a_block_is_used_again_only_once_nothing_views_it(view):
    buffer = buffer_pool.allocate(_limits.MIB)
    where, survivor = address(buffer), view(buffer)[1:]
    del buffer
    other = buffer_pool.allocate(_limits.MIB)
    assert address(other) != where
    del survivor
    assert address(buffer_pool.allocate(_limits.MIB)) == where


def test_larger_spares_are_used_until_they_waste_too_much(monkeypatch):
    monkeypatch.setattr(buffer_pool, "_pool", buffer_pool._BufferPool())
    monkeypatch.setattr(_limits, "EXCESS_BUFFER_BYTES", 5 * _limits.MIB)
    spares = [buffer_pool.allocate(size * _limits.MIB) for size in (4, 2, 3)]
    four, two, three = map(address, spares)
    spares.clear()
    kept = [buffer_pool.allocate(_limits.MIB) for _ in range(3)]
    assert [address(each) for each in kept[:2]] == [two, three]
    assert address(kept[2]) != four
    del kept[0]
    assert address(buffer_pool.allocate(2 * _limits.MIB + 1)) == four


def test_freed_blocks_go_back_to_the_system_and_leave_their_neighbours_whole():
    buffers = [buffer_pool.copy_of(bytes([number]) * 1_000_000) for number in range(200)]
    resident_bytes = psutil.Process().memory_info().rss
    kept = buffers[::20]
    buffers.clear()
    freed_bytes = resident_bytes - psutil.Process().memory_info().rss
    assert freed_bytes > 160 * _limits.MIB - _limits.SPARE_BUFFER_BYTES
    assert [bytes(each) for each in kept] == [bytes([n]) * 1_000_000 for n in range(0, 200, 20)]


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises(MemoryError):
        buffer_pool.allocate(2**60)
