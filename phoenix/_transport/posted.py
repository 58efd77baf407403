"""Receiving straight into a buffer that the program has posted.

The receiver posts a buffer and tells the sender its key. The sender aims a frame at that key, and
the decoder has the kernel fill the posted buffer in place of a fresh one. The frame then arrives
as any other, so the receiver must copy if its last buffer is not the posted one.
"""

from itertools import count
from typing import Final

from phoenix._transport.frame import Frame

AIMED: Final = 8  # added to the kind of a frame whose body starts with a key
KEY_BYTES: Final = 8

_posted: Final[dict[int, memoryview]] = {}
_keys: Final = count()


def post(buffer: memoryview) -> int:
    """Offer writable, contiguous bytes for one frame."""
    key = next(_keys)
    _posted[key] = buffer
    return key


def withdraw(key: int) -> bool:
    """Say whether the buffer is free again: no frame has begun to land in it."""
    return _posted.pop(key, None) is not None


def aimed(frame: Frame, key: int) -> Frame:
    """`frame`, for another process, with its last buffer bound for the one posted as `key`."""
    kind, phase, dest, body, buffers = frame
    if not buffers:
        return frame
    return kind | AIMED, phase, dest, key.to_bytes(KEY_BYTES, "little") + body, buffers


def claim(key: bytes, size_bytes: int) -> memoryview | None:
    """The start of the posted buffer, unless it is gone or too small."""
    buffer = _posted.pop(int.from_bytes(key, "little"), None)
    return None if buffer is None or len(buffer) < size_bytes else buffer[:size_bytes]
