"""A value as one piece of bytes, to be kept. Checkpoints hold these, so the layout is fixed.

It is the number of buffers, the lengths of the body and of each buffer, and then all of them.
"""

import struct
from typing import Any

from phoenix import _codec as codec
from phoenix._codec import memory


def pack(value: object) -> bytes:
    """`value` encoded into one piece that shares no memory with it."""
    body, buffers = codec.encode(value)
    head = struct.pack(f"<{len(buffers) + 2}Q", len(buffers), len(body), *map(len, buffers))
    return b"".join([head, body, *buffers])


def unpack(packed: bytes) -> Any:
    (count,) = struct.unpack_from("<Q", packed)
    body_bytes, *sizes = struct.unpack_from(f"<{count + 1}Q", packed, 8)
    start = 8 * (count + 2) + body_bytes
    body = packed[start - body_bytes : start]
    buffers = []
    for size in sizes:
        buffers.append(memory.copy_of(memoryview(packed)[start : start + size]))
        start += size
    return codec.decode(body, buffers)
