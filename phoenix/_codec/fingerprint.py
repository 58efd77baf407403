"""Digests and short descriptions of values.

Peers compare digests to check that they made a job-wide call with the same arguments, and show the
descriptions if they did not. Checkpoints store digests, so the digest of a value must never change.
"""

import contextlib
import dataclasses
import enum
import hashlib
import reprlib
import sys
import zlib
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from phoenix import _limits
from phoenix._codec import encoder, user_classes
from phoenix._space.vpset import VpSet

_DIGEST_BYTES = 16
_DESCRIPTION_CHARACTERS = 200
_NAMED = (type, FunctionType, BuiltinFunctionType, MethodType)
_SHOWN_EXACTLY = frozenset({type(None), bool, int, float, complex, str})


def fingerprint(value: object) -> bytes:
    """Return a digest that is the same on every peer for equal values of the same types.

    A function or class is hashed by its name. Any other value that is not plain is hashed by the
    name of its type alone.
    """
    return _digest(value, ())


def _digest(value: object, ancestors: tuple[int, ...]) -> bytes:
    """Hash a value's type and content. `ancestors` holds its containers' ids, to stop at cycles."""
    # Python 3.13 defines the path classes in `pathlib._local`.
    name = user_classes.class_name(type(value)).replace("pathlib._local:", "pathlib:")
    digest = hashlib.blake2b(name.encode(), digest_size=_DIGEST_BYTES)
    if id(value) not in ancestors and len(ancestors) <= _limits.NESTING_DEPTH:
        # A registered encoder may raise. The value is then unsendable, so only its type is hashed.
        with contextlib.suppress(Exception):
            digest.update(b"\0" + _content(value, (*ancestors, id(value))))
    return digest.digest()


def _content(value: Any, ancestors: tuple[int, ...]) -> bytes:
    """The bytes that represent a value in its digest. The order of a set or dict is ignored."""
    cls = type(value)
    if cls is int:
        return b"%x" % value
    if cls in _SHOWN_EXACTLY:
        return (value if cls is str else repr(value)).encode(errors="surrogatepass")
    if cls is bytes:
        return bytes(value)
    if cls in (list, tuple):
        if _SHOWN_EXACTLY.issuperset(map(type, value)) and complex not in map(type, value):
            return encoder.encode(value)[0]
        return b"".join([_digest(item, ancestors) for item in value])
    if cls in (set, frozenset):
        return b"".join(sorted([_digest(item, ancestors) for item in value]))
    if cls is dict:
        pairs = [_digest(key, ancestors) + _digest(item, ancestors) for key, item in value.items()]
        return b"".join(sorted(pairs))
    if cls is VpSet:
        return VpSet.to_bytes(value)
    if isinstance(value, PurePath):
        return str(value).encode(errors="surrogatepass")
    if isinstance(value, _NAMED):
        return user_classes.class_name(value).encode()
    if isinstance(value, enum.Enum):
        return str(value.name).encode()
    if numpy := sys.modules.get("numpy"):
        if cls is numpy.ndarray or isinstance(value, numpy.generic):
            return _array_content(numpy.asarray(value))
        if isinstance(value, numpy.dtype):
            return str(value).encode()
    if dataclasses.is_dataclass(cls) and not encoder.is_registered(cls):
        # A field that equality ignores may differ between peers.
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
        return b"".join([_digest(getattr(value, name, None), ancestors) for name in names])
    reduced = encoder.reduced(value)
    return b"" if reduced is None else _digest(tuple(reduced[1]), ancestors)


def _array_content(array: Any) -> bytes:
    """The bytes that represent an array in its digest: its dtype, its shape and a checksum."""
    import numpy as np

    dtype = array.dtype
    heading = f"{dtype.str}{array.shape}{dtype.names}".encode()
    if dtype.names is not None:
        # Go field by field, because the padding between fields may hold any bytes.
        return heading + b"".join(_array_content(array[name]) for name in dtype.names)
    if dtype.kind == "T":
        return heading + fingerprint(array.tolist())
    if dtype.hasobject or not array.nbytes:
        return heading
    # Long doubles have padding too, so each is hashed as a double and its rounding error.
    if dtype.char in "gG":
        with np.errstate(all="ignore"):
            rounded = array.astype(np.complex128)
            rest = np.asarray(array - rounded).astype(np.complex128)
        return heading + _array_content(rounded) + _array_content(rest)
    return heading + b"%x" % _checksum(array, 0)


def _checksum(array: Any, crc: int) -> int:
    """Continue `crc` over the elements in C order, copying only small pieces of a strided array.

    A CRC is enough, since it guards against mistakes rather than attacks, and it runs at memory
    speed.
    """
    if array.flags.c_contiguous or array.nbytes <= _limits.PIECE_BYTES or array.size == 1:
        return zlib.crc32(array.ravel().view("u1"), crc)
    if len(array) == 1:
        return _checksum(array[0], crc)
    half = len(array) // 2
    return _checksum(array[half:], _checksum(array[:half], crc))


class _Describer(reprlib.Repr):
    """A `reprlib.Repr` that leaves out memory addresses, and summarises large arrays."""

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, _NAMED):
            return value.__qualname__
        if type(value).__name__ == "ndarray" and value.size > self.maxlist:
            return f"<{value.dtype} array {value.shape}, digest {fingerprint(value).hex()[:6]}>"
        if isinstance(value, partial) and "ndarray" in (type(each).__name__ for each in value.args):
            # Its own repr would print the arrays, which takes longer than a job-wide call does.
            return f"partial{self.repr1((value.func, *value.args), level)}"
        if not any("__repr__" in vars(cls) for cls in type(value).__mro__[:-1]):
            return f"<{type(value).__qualname__}>"
        return " ".join(super().repr_instance(value, level).split())


_describer = _Describer()
_describer.maxlevel = 4
_describer.maxstring = _describer.maxother = 80


def describe(value: object) -> str:
    """Describe `value` in one short line, for an error message."""
    try:
        text = _describer.repr(value)
    except Exception:
        return f"<{type(value).__qualname__}>"
    if len(text) <= _DESCRIPTION_CHARACTERS:
        return text
    return text[: _DESCRIPTION_CHARACTERS - 3] + "..."
