"""Pickle as a last resort, for values that have no other encoding. It needs `--allow-pickle`.

A plain pickle names the module that defines each class, so a checkpoint would break when one of
Phoenix's classes moved. The pickles made here name those classes by their stable tags instead.
"""

import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from phoenix import _tags
from phoenix._codec.user_classes import UnsendableValue
from phoenix.errors import ProtocolError

_pickle_allowed = False


def allow_pickle(allowed: bool) -> None:
    """Set whether this process pickles values that it cannot otherwise send, and loads pickles."""
    global _pickle_allowed
    _pickle_allowed = allowed


def pickled(value: object, advice: str) -> bytes:
    """Pickle `value`. If pickle is not allowed, refuse the value with `advice` for the user."""
    if not _pickle_allowed:
        raise UnsendableValue(value, f"{advice}, or run with --allow-pickle")
    try:
        return dumps(value)
    except Exception as error:
        raise UnsendableValue(value, f"pickle cannot take it either ({error})") from error


def unpickled(parts: Sequence[bytes]) -> Any:
    """Decode a value that was sent as a pickle. Raises ProtocolError unless pickle is allowed."""
    if not _pickle_allowed:
        raise ProtocolError("a message holds a pickle; give every launcher --allow-pickle, or none")
    return loads(parts[0])


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _TagPickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _TagUnpickler(io.BytesIO(data)).load()


class _TagPickler(pickle.Pickler):
    """Pickles Phoenix's own classes and functions by their `stored_as` names, not their modules."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and (
            tag := _tags.tag_of(value.__module__, value.__qualname__)
        ):
            return _tags.find_tagged, (tag,)
        return NotImplemented


class _TagUnpickler(pickle.Unpickler):
    """An unpickler that also finds Phoenix's classes by their module names in the first release."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("phoenix.") and "._" in module and module != _tags.__name__:
            # A tag is the first release's name for the thing, without the underscores.
            try:
                return _tags.find_tagged(f"{module.replace('._', '.')}:{name}")
            except LookupError:
                pass
        return super().find_class(module, name)
