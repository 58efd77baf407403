"""Encodes exceptions, so that every peer can raise an exception that one of them raised.

If the receiver cannot rebuild the exception in its own class, it makes a *proxy class* with the
same name and text, derived from those of the original's base classes that it knows.
"""

import contextlib
import functools
import traceback
from types import MemberDescriptorType
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix._codec.fingerprint import describe
from phoenix._codec.user_classes import class_name, find_class
from phoenix.errors import RemoteError

# State that built-in exceptions keep outside `args` and `__dict__`.
_NATIVE_ATTRIBUTES = (
    (OSError, ("filename", "filename2")),
    (ImportError, ("name", "path")),
)
# The attribute in which an instance of a proxy class keeps the original exception's text.
_TEXT = "_phoenix_text"

# An argument or attribute of an exception: its encoded body, its buffers, and a description.
_EncodedPart: TypeAlias = tuple[bytes, tuple[bytes, ...], str]


def pack_exception(error: BaseException, where: str) -> tuple[Any, ...]:
    """Convert `error` to a sendable tuple. `where` names the peer or rank that raised it."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    return _pack(error), f"Raised on {where}:\n{trace}"


def unpack_exception(
    packed: tuple[Any, ...], classes: dict[str, type] | None = None
) -> BaseException:
    """Rebuild a packed exception, with its text and notes, and a note of the original traceback.

    `classes` gives the classes for some names, which then need not be looked for.
    """
    state, origin = packed
    return _unpack(state, classes or {}, origin)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return describe(error.args)


def _encode_part(value: object) -> _EncodedPart:
    """Encode one argument or attribute of an exception, with a description to fall back on.

    Each part is encoded separately, so a part that cannot be encoded or decoded does not lose the
    whole exception.
    """
    description = describe(value)
    try:
        body, buffers = codec.encode(value)
    except Exception:
        body, buffers = codec.encode(description)
    return body, tuple(map(bytes, buffers)), description


def _decode_part(part: _EncodedPart) -> Any:
    body, buffers, description = part
    try:
        return codec.decode(body, [memoryview(bytearray(buffer)) for buffer in buffers])
    except Exception:
        return description


def _attributes(error: BaseException) -> dict[str, Any]:
    """Collect an exception's attributes from its dict, its slots and its built-in base."""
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
    attributes = tuple((name, _encode_part(item)) for name, item in held.items())
    args, members = error.args, None
    if isinstance(error, BaseExceptionGroup):
        args, members = (error.message,), tuple(map(_pack, error.exceptions))
    encoded_args = tuple(map(_encode_part, args))
    return lineage, cls.__name__, _text(error), notes, encoded_args, attributes, members


def _unpack(state: tuple[Any, ...], classes: dict[str, type], *more_notes: str) -> BaseException:
    lineage, short_name, text, notes, encoded_args, attributes, members = state
    args = [_decode_part(part) for part in encoded_args]
    if members is not None:
        args.append([_unpack(member, classes) for member in members])
    held = {name: _decode_part(part) for name, part in attributes}
    found = [classes.get(name) or _defined_here(name) for name in lineage]
    error = _rebuilt(lineage[0], found, short_name, text, args, held)
    if notes or more_notes:
        vars(error)["__notes__"] = [*notes, *more_notes]  # add_note fails on a frozen dataclass
    return error


def _rebuilt(
    name: str,
    found: list[type | None],
    short_name: str,
    text: str,
    args: list[Any],
    held: dict[str, Any],
) -> BaseException:
    """Make an instance of the original class if that gives the same text, or else of a proxy class.

    `found` has the original class and its bases, with None for those that are not defined here.
    Peers may have imported different modules, so the proxy keeps every base that is. An `except`
    clause then does the same on all peers.
    """
    if found[0] is not None:
        with contextlib.suppress(Exception):
            error = _instance(found[0], args, held)
            if str(error) == text:
                return error
    bases = tuple(dict.fromkeys(cls for cls in found if cls is not None))
    for nearest in range(len(bases)):
        with contextlib.suppress(Exception):  # a class may refuse subclasses, or these arguments
            cls = _proxy_class(name, short_name, bases[nearest:])
            return _instance(cls, args, held | {_TEXT: text})
    return _instance(_proxy_class(name, short_name, (RemoteError,)), [text], {_TEXT: text})


def _defined_here(name: str) -> type | None:
    """Find the exception class with this name, ignoring proxy classes."""
    cls = find_class(name, BaseException)
    return None if cls is None or _TEXT in vars(cls) else cls


@functools.lru_cache(maxsize=256)
def _proxy_class(name: str, short_name: str, bases: tuple[type, ...]) -> type:
    """Make an exception class with this name, whose `str` is the text that was sent with it."""
    module, _, qualified_name = name.partition(":")
    namespace = {
        "__module__": module,
        "__qualname__": qualified_name,
        "__str__": lambda self: getattr(self, _TEXT),
        _TEXT: "",
    }
    return type(short_name, (RemoteError,) if bases[0] is Exception else bases, namespace)


def _instance(cls: Any, args: list[Any], held: dict[str, Any]) -> BaseException:
    """Create an exception with these `args` and attributes, bypassing its own constructor."""
    # The class's own constructor may take different arguments from those that it leaves in `args`.
    native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = native.__new__(cls, *args)
    native.__init__(error, *args)
    for name, item in held.items():
        object.__setattr__(error, name, item)
    return error
