"""Any sendable value as one run of bytes, for broadcasts that cut it into pieces."""

from typing import Any, TypeAlias

import numpy as np

from phoenix import _codec as codec
from phoenix._comm.collectives.arguments import Array, empty

# (the encoded body if it is short, the length of each part that is in the bytes)
Layout: TypeAlias = tuple[bytes | None, tuple[int, ...]]

_SHORT_BODY = 256
_ALIGNMENT = 64


def pack(value: Any) -> tuple[Layout, Array]:
    """The bytes of a single large array are a view of it."""
    body, buffers = codec.encode(value)
    parts = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    if len(parts) == 1 and len(body) <= _SHORT_BODY:
        return (bytes(body), (len(parts[0]),)), parts[0]
    parts.append(np.frombuffer(body, np.uint8))
    layout = None, tuple(map(len, parts))
    data = room(layout)
    for place, part in zip(_places(layout), parts, strict=True):
        data[place] = part
    return layout, data


def room(layout: Layout) -> Array:
    body, lengths = layout
    if body is not None:
        return empty(lengths[0], np.uint8)
    return np.zeros(_places(layout)[-1].stop, np.uint8)  # the padding is sent too


def unpack(layout: Layout, data: Array) -> Any:
    body = layout[0]
    parts = [data[place].data for place in _places(layout)]
    return codec.decode(bytes(parts.pop()) if body is None else body, parts)


def _places(layout: Layout) -> list[slice]:
    places, start = [], 0
    for length in layout[1]:
        places.append(slice(start, start + length))
        start += length + -length % _ALIGNMENT
    return places
