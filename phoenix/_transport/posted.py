"""Receiving straight into a buffer that the program has posted.

The receiver posts a buffer and tells the sender its key. The sender puts that key in a
`DirectFrame`, and the transport fills the posted buffer in place of a fresh one.
"""

from itertools import count


class PostedBuffers:
    """The receive buffers that wait for a frame, by key. Each method is one atomic step."""

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}
        self._keys = count(1)

    def post(self, buffer: memoryview) -> int:
        key = next(self._keys)
        self._buffers[key] = buffer
        return key

    def withdraw(self, key: int) -> bool:
        """Say whether the buffer was still unused: no frame has begun to fill it."""
        return self._buffers.pop(key, None) is not None

    def claim(self, key: int, size_bytes: int) -> memoryview | None:
        """The start of the posted buffer, unless it is gone or too small."""
        buffer = self._buffers.pop(key, None)
        return None if buffer is None or len(buffer) < size_bytes else buffer[:size_bytes]
