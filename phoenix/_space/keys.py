"""Hashes a program's keys to vps.

Stored state depends on this mapping, so it must never change. A key's vp is the 8-byte BLAKE2b
digest of `_key_bytes(key)`, read as a big-endian integer.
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
    """Hash a str, bytes, int (NumPy's too) or tuple of them to a vp.

    The result is the same on every peer and in every release, and keys spread evenly over the
    space.
    """
    hasher = _new_hasher()
    hasher.update(_key_bytes(key))
    return int.from_bytes(hasher.digest())


def _key_bytes(key: Any) -> bytes:
    """Serialise a key so that no two different keys give the same bytes.

    A leading letter gives the type, and each part of a tuple is prefixed with its length.
    """
    if isinstance(key, str):
        # File names that are not UTF-8 reach Python with lone surrogates.
        return b"s" + key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, tuple):
        return b"t" + b"".join([b"%x:%b" % (len(part), part) for part in map(_key_bytes, key)])
    if type(key).__name__ not in ("bool", "bool_"):
        try:
            return b"i%x" % operator.index(key)
        except TypeError:
            pass
    raise TypeError(
        f"vp_of takes a str, bytes, int or tuple of them, not {type(key).__name__} "
        f"({key!r:.60}); convert the key to one of those"
    )
