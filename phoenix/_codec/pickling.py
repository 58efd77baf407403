"""Pickles that name Phoenix's own classes and functions by their stable tags.

A plain pickle names the module that defines a class. A program's object that holds, say, a `Store`
could then not be loaded from a checkpoint once that class had moved to another module.
"""

import io
import pickle
from types import FunctionType
from typing import Any

from phoenix import _tags


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _TagPickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _TagUnpickler(io.BytesIO(data)).load()


class _TagPickler(pickle.Pickler):
    """Writes a tagged class or function as a call of `find_tagged` with its tag."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and (
            tag := _tags.tag_of(value.__module__, value.__qualname__)
        ):
            return _tags.find_tagged, (tag,)
        return NotImplemented


class _TagUnpickler(pickle.Unpickler):
    """Also loads the first release's pickles, which name the modules of that release."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("phoenix.") and "._" in module and module != _tags.__name__:
            # A tag is the first release's name for the thing, without the underscores.
            try:
                return _tags.find_tagged(f"{module.replace('._', '.')}:{name}")
            except LookupError:
                pass
        return super().find_class(module, name)
