"""Copies a value for a message whose receiver is on the same peer.

The result is the same as encoding and decoding would give, but common values skip that work.
"""

import sys
from collections.abc import Callable
from typing import Any

from phoenix._codec.buffer_pool import copy_of
from phoenix._codec.decoder import decode
from phoenix._codec.encoder import PLAIN, encode
from phoenix._space.vpset import VpSet

_IMMUTABLE = PLAIN | {bytes, complex, VpSet}
_DIRECT_DEPTH = 3

# Fast copy functions by type. Each returns None if this particular value must be encoded after all.
_copiers: dict[type, Callable[[Any], Any]] = {}


def copy(value: object) -> Any:
    """Return a copy of `value` that is just what a receiver on another peer would get."""
    if type(value) in _IMMUTABLE:
        return value
    if (copied := _copied_directly(value, _DIRECT_DEPTH)) is not None:
        return copied
    body, buffers = encode(value)
    if not _copiers and "phoenix._codec.arrays" in sys.modules:
        from phoenix._codec import arrays

        _copiers.update(arrays.COPIERS)
    return decode(body, [copy_of(buffer) for buffer in buffers])


def _copied_directly(value: Any, depth_left: int) -> Any:
    """Copy arrays and shallow tuples and lists without encoding. Return None for anything else."""
    cls = type(value)
    if cls in _copiers:
        return _copiers[cls](value)
    if cls not in (tuple, list) or not depth_left:
        return None
    items = []
    for item in value:
        if type(item) not in _IMMUTABLE:
            item = _copied_directly(item, depth_left - 1)
            if item is None:
                return None
        items.append(item)
    return items if cls is list else tuple(items)
