"""Whether this process uses pickle, and the names that its pickles give to Phoenix's classes.

A plain pickle names the module that defines each class, so a checkpoint would break when one of
Phoenix's classes moved. The pickles made here name those classes by their stable tags instead.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from phoenix import _tags
from phoenix.errors import ProtocolError

_is_allowed = True


def allow_pickle(allowed: bool) -> None:
    """Set whether this process pickles values that it cannot otherwise send, and loads pickles."""
    global _is_allowed
    _is_allowed = allowed


def is_pickle_allowed() -> bool:
    return _is_allowed


@contextmanager
def pickle_only_if(allowed: bool) -> Iterator[None]:
    """Turn pickle off inside the block, unless `allowed`. This never turns it on."""
    before = _is_allowed
    allow_pickle(before and allowed)
    try:
        yield
    finally:
        allow_pickle(before)


def loads(
    data: bytes, buffers: Iterable[Any] = (), resolve: Callable[[Any], Any] | None = None
) -> Any:
    """Load a pickle. Raises ProtocolError unless pickle is allowed.

    `resolve` returns the object for each persistent id, if the pickle has any.
    """
    if not _is_allowed:
        raise ProtocolError(
            "a message or checkpoint holds a pickle, which --no-pickle forbids; give that flag to "
            "every launcher and every run of the job, or to none"
        )
    if resolve is None:
        return TagUnpickler(io.BytesIO(data), buffers=buffers).load()
    resolving = type("Resolving", (TagUnpickler,), {"persistent_load": staticmethod(resolve)})
    return resolving(io.BytesIO(data), buffers=buffers).load()


class TagPickler(pickle.Pickler):
    """Pickles Phoenix's own classes and functions by their `stored_as` names, not their modules."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and (
            tag := _tags.tag_of(value.__module__, value.__qualname__)
        ):
            return _tags.find_tagged, (tag,)
        return NotImplemented


class TagUnpickler(pickle.Unpickler):
    """An unpickler that also finds Phoenix's classes by their module names in the first release."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("phoenix.") and "._" in module and module != _tags.__name__:
            # A tag is the first release's name for the thing, without the underscores.
            try:
                return _tags.find_tagged(f"{module.replace('._', '.')}:{name}")
            except LookupError:
                pass
        return super().find_class(module, name)
