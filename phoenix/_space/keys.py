"""From keys to vps.

Stored state depends on this mapping, so it must never change: a vp is the 8-byte BLAKE2b digest,
read big-endian, of the key's spelling below. No two different keys share a spelling.
"""

import operator
from hashlib import blake2b
from typing import Any, SupportsIndex, TypeAlias

from phoenix._tags import stored_as

Key: TypeAlias = str | bytes | SupportsIndex | tuple["Key", ...]

# Copying a hasher is cheaper than parsing its parameters again.
_new_hasher = blake2b(digest_size=8).copy


@stored_as("phoenix.space.keys:vp_of")
def vp_of(key: Key) -> int:
    """A stable, evenly spread vp for a str, bytes, int (NumPy's too) or tuple of them."""
    hasher = _new_hasher()
    hasher.update(_spelling(key))
    return int.from_bytes(hasher.digest())


def _spelling(key: Any) -> bytes:
    if isinstance(key, str):
        # File names that are not UTF-8 reach Python with lone surrogates.
        return b"s" + key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, tuple):
        return b"t" + b"".join([b"%x:%b" % (len(part), part) for part in map(_spelling, key)])
    if type(key).__name__ not in ("bool", "bool_"):
        try:
            return b"i%x" % operator.index(key)
        except TypeError:
            pass
    raise TypeError(
        f"vp_of takes a str, bytes, int or tuple of them, not {type(key).__name__} "
        f"({key!r:.60}); convert the key to one of those"
    )
