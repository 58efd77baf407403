"""Hashes a program's keys to vps.

Stored state depends on this mapping, so it must never change. A key's vp is the 8-byte BLAKE2b
digest of `_key_bytes(key)`, read as a big-endian integer.
"""

from __future__ import annotations

import operator
import sys
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, overload

from phoenix._tags import stored_as

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Key: TypeAlias = str | bytes | SupportsIndex | tuple["Key", ...]

# Copying a hasher is cheaper than parsing its parameters again.
_new_hasher = blake2b(digest_size=8).copy
# An array's keys become Python objects this many at a time, which bounds the memory that they take.
_KEYS_AT_ONCE = 1 << 16


@overload
def vp_of(key: NDArray[Any]) -> NDArray[np.uint64]: ...  # type: ignore[overload-overlap]
@overload
def vp_of(key: Key) -> int: ...
@stored_as("phoenix.space.keys:vp_of")
def vp_of(key: Any) -> Any:
    """Hash a str, bytes, int (NumPy's too) or tuple of them to a vp.

    The result is the same on every peer and in every release, and keys spread evenly over the
    space. A NumPy array of keys gives a uint64 array of the same shape, with the vp of each.
    """
    hasher = _new_hasher()
    try:
        hasher.update(_key_bytes(key))
    except TypeError:
        # A program that has an array has loaded NumPy, and any other is spared that.
        if "numpy" not in sys.modules or not isinstance(key, sys.modules["numpy"].ndarray):
            raise
    else:
        return int.from_bytes(hasher.digest())
    return _vps_of_array(key)


def _vps_of_array(keys: NDArray[Any]) -> NDArray[np.uint64]:
    """Hash each key of an array. Equal keys are hashed only once, unless they are objects."""
    import numpy as np

    if keys.size and keys.dtype.kind not in "iuSUTO" and not keys.dtype.names:
        raise TypeError(
            "vp_of takes an array of integers, strings, bytes, records or objects, not of "
            f"{keys.dtype}; convert the keys to one of those"
        )
    if type(keys) is not np.ndarray and np.ma.is_masked(keys):
        raise ValueError("vp_of cannot hash masked keys; fill them or leave them out")
    flat, places = np.asarray(keys).ravel(), None
    if not flat.dtype.hasobject:
        flat, places = np.unique(flat, return_inverse=True)
    digests = bytearray()
    for start in range(0, len(flat), _KEYS_AT_ONCE):
        for data in map(_key_bytes, flat[start : start + _KEYS_AT_ONCE].tolist()):
            hasher = _new_hasher()
            hasher.update(data)
            digests += hasher.digest()
    vps = np.frombuffer(digests, ">u8").astype(np.uint64)
    return (vps if places is None else vps[places]).reshape(keys.shape)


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
    many = ", or many keys to a NumPy array" if hasattr(key, "__iter__") else ""
    raise TypeError(
        f"vp_of takes a str, bytes, int or tuple of them, not {type(key).__name__} "
        f"({key!r:.60}); convert the key to one of those{many}"
    )
