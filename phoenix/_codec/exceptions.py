"""Exceptions as sendable values, so that every peer can raise what one of them raised."""

import contextlib
import functools
import traceback
from types import MemberDescriptorType
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix._codec.classes import class_name, find_class
from phoenix._codec.fingerprint import describe
from phoenix.errors import RemoteError

# State that built-in exceptions keep outside `args` and `__dict__`.
_NATIVE_ATTRIBUTES = (
    (OSError, ("filename", "filename2")),
    (ImportError, ("name", "path")),
)
# Where a stand-in keeps the original's text.
_TEXT = "_phoenix_text"

_Sealed: TypeAlias = tuple[bytes, tuple[bytes, ...], str]


def pack_exception(error: BaseException, where: str) -> tuple[Any, ...]:
    """A tuple of strings and bytes that stands for `error`, which was raised on `where`."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    return _pack(error), f"Raised on {where}:\n{trace}"


def unpack_exception(packed: tuple[Any, ...]) -> BaseException:
    """The exception again, with its text and notes, and with every base class defined here."""
    state, origin = packed
    return _unpack(state, origin)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return describe(error.args)


def _sealed(value: object) -> _Sealed:
    """Encoded apart, so that a part which one end cannot handle does not lose the exception."""
    description = describe(value)
    try:
        body, buffers = codec.encode(value)
    except Exception:
        body, buffers = codec.encode(description)
    return body, tuple(map(bytes, buffers)), description


def _opened(sealed: _Sealed) -> Any:
    body, buffers, description = sealed
    try:
        return codec.decode(body, [memoryview(bytearray(buffer)) for buffer in buffers])
    except Exception:
        return description


def _attributes(error: BaseException) -> dict[str, Any]:
    held = dict(vars(error))
    for cls, names in _NATIVE_ATTRIBUTES:
        if isinstance(error, cls):
            held |= {name: item for name in names if (item := getattr(error, name)) is not None}
    for base in type(error).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType) and hasattr(error, name):
                    held[name] = getattr(error, name)
    return held


def _pack(error: BaseException) -> tuple[Any, ...]:
    cls, held = type(error), _attributes(error)
    lineage = tuple(class_name(base) for base in cls.__mro__ if issubclass(base, BaseException))
    held.pop(_TEXT, None)
    notes = held.pop("__notes__", ())
    notes = tuple(
        str(note) if isinstance(note, str) else describe(note)
        for note in (notes if isinstance(notes, list | tuple) else [notes])
    )
    attributes = tuple((name, _sealed(item)) for name, item in held.items())
    args, members = error.args, None
    if isinstance(error, BaseExceptionGroup):
        args, members = (error.message,), tuple(map(_pack, error.exceptions))
    sealed_args = tuple(map(_sealed, args))
    return lineage, cls.__name__, _text(error), notes, sealed_args, attributes, members


def _unpack(state: tuple[Any, ...], *more_notes: str) -> BaseException:
    lineage, short_name, text, notes, sealed_args, attributes, members = state
    args = [_opened(sealed) for sealed in sealed_args]
    if members is not None:
        args.append([_unpack(member) for member in members])
    held = {name: _opened(sealed) for name, sealed in attributes}
    error = _rebuilt(lineage, short_name, text, args, held)
    if notes or more_notes:
        vars(error)["__notes__"] = [*notes, *more_notes]  # add_note fails on a frozen dataclass
    return error


def _rebuilt(
    lineage: tuple[str, ...], short_name: str, text: str, args: list[Any], held: dict[str, Any]
) -> BaseException:
    """Of its own class if that gives the same text, or else of a stand-in for it.

    Peers may have imported different modules, yet an `except` must do the same on all of them.
    """
    found = [_defined_here(name) for name in lineage]
    if found[0] is not None:
        with contextlib.suppress(Exception):
            error = _instance(found[0], args, held)
            if str(error) == text:
                return error
    bases = tuple(dict.fromkeys(cls for cls in found if cls is not None))
    for nearest in range(len(bases)):
        with contextlib.suppress(Exception):  # a class may refuse subclasses, or these arguments
            cls = _stand_in(lineage[0], short_name, bases[nearest:])
            return _instance(cls, args, held | {_TEXT: text})
    return _instance(_stand_in(lineage[0], short_name, (RemoteError,)), [text], {_TEXT: text})


def _defined_here(name: str) -> type | None:
    cls = find_class(name, BaseException)
    return None if cls is None or _TEXT in vars(cls) else cls


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, short_name: str, bases: tuple[type, ...]) -> type:
    """A class of this name whose text needs none of the original's state."""
    module, _, qualified_name = name.partition(":")
    namespace = {
        "__module__": module,
        "__qualname__": qualified_name,
        "__str__": lambda self: getattr(self, _TEXT),
        _TEXT: "",
    }
    return type(short_name, (RemoteError,) if bases[0] is Exception else bases, namespace)


def _instance(cls: Any, args: list[Any], held: dict[str, Any]) -> BaseException:
    # The class's own constructor may take other arguments than it leaves in `args`.
    native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = native.__new__(cls, *args)
    native.__init__(error, *args)
    for name, item in held.items():
        object.__setattr__(error, name, item)
    return error
