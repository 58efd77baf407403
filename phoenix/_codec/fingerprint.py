"""Short digests and descriptions of values, with which peers check that they agree on a call."""

import contextlib
import dataclasses
import enum
import hashlib
import reprlib
import sys
import zlib
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from phoenix import _limits
from phoenix._codec import classes, writer
from phoenix._space.vpset import VpSet

_DIGEST_BYTES = 16
_DESCRIPTION_CHARACTERS = 200
_NAMED = (type, FunctionType, BuiltinFunctionType, MethodType)
_SHOWN_EXACTLY = frozenset({type(None), bool, int, float, complex, str})


def fingerprint(value: object) -> bytes:
    """A digest that is the same on every peer for equal values of the same types.

    Functions and classes count by name, and other unsendable values by their type's name.
    """
    return _digest(value, ())


def _digest(value: object, ancestors: tuple[int, ...]) -> bytes:
    name = classes.class_name(type(value)).replace("pathlib._local:", "pathlib:")  # Python 3.13
    digest = hashlib.blake2b(name.encode(), digest_size=_DIGEST_BYTES)
    if id(value) not in ancestors and len(ancestors) <= _limits.NESTING_DEPTH:
        # A registered encoder may fail, and then the value is not sendable: its type must do.
        with contextlib.suppress(Exception):
            digest.update(b"\0" + _content(value, (*ancestors, id(value))))
    return digest.digest()


def _content(value: Any, ancestors: tuple[int, ...]) -> bytes:
    cls = type(value)
    if cls is int:
        return b"%x" % value
    if cls in _SHOWN_EXACTLY:
        return (value if cls is str else repr(value)).encode(errors="surrogatepass")
    if cls is bytes:
        return bytes(value)
    if cls in (list, tuple):
        if _SHOWN_EXACTLY.issuperset(map(type, value)) and complex not in map(type, value):
            return writer.encode(value)[0]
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
        return classes.class_name(value).encode()
    if isinstance(value, enum.Enum):
        return str(value.name).encode()
    if numpy := sys.modules.get("numpy"):
        if cls is numpy.ndarray or isinstance(value, numpy.generic):
            return _array_content(numpy.asarray(value))
        if isinstance(value, numpy.dtype):
            return str(value).encode()
    if dataclasses.is_dataclass(cls) and not writer.is_registered(cls):
        # A field that equality ignores may differ between peers.
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
        return b"".join([_digest(getattr(value, name, None), ancestors) for name in names])
    reduced = writer.reduced(value)
    return b"" if reduced is None else _digest(tuple(reduced[1]), ancestors)


def _array_content(array: Any) -> bytes:
    import numpy as np

    dtype = array.dtype
    heading = f"{dtype.str}{array.shape}{dtype.names}".encode()
    if dtype.names is not None:
        # Field by field, since the padding between them holds anything.
        return heading + b"".join(_array_content(array[name]) for name in dtype.names)
    if dtype.kind == "T":
        return heading + fingerprint(array.tolist())
    if dtype.hasobject or not array.nbytes:
        return heading
    if dtype.char in "gG":  # padded too
        with np.errstate(all="ignore"):
            rounded = array.astype(np.complex128)
            rest = np.asarray(array - rounded).astype(np.complex128)
        return heading + _array_content(rounded) + _array_content(rest)
    return heading + b"%x" % _checksum(array, 0)


def _checksum(array: Any, crc: int) -> int:
    """The CRC of the elements in C order. It guards against mistakes, at memory speed."""
    if array.flags.c_contiguous or array.nbytes <= _limits.PIECE_BYTES or array.size == 1:
        return zlib.crc32(array.ravel().view("u1"), crc)
    if len(array) == 1:
        return _checksum(array[0], crc)
    half = len(array) // 2
    return _checksum(array[half:], _checksum(array[:half], crc))


class _Describer(reprlib.Repr):
    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, _NAMED):
            return value.__qualname__
        if type(value).__name__ == "ndarray" and value.size > self.maxlist:
            return f"<{value.dtype} array {value.shape}, digest {fingerprint(value).hex()[:6]}>"
        if not any("__repr__" in vars(cls) for cls in type(value).__mro__[:-1]):
            return f"<{type(value).__qualname__}>"
        return " ".join(super().repr_instance(value, level).split())


_describer = _Describer()
_describer.maxlevel = 4
_describer.maxstring = _describer.maxother = 80


def describe(value: object) -> str:
    """One short line about `value`, for an error message."""
    try:
        text = _describer.repr(value)
    except Exception:
        return f"<{type(value).__qualname__}>"
    if len(text) <= _DESCRIPTION_CHARACTERS:
        return text
    return text[: _DESCRIPTION_CHARACTERS - 3] + "..."
