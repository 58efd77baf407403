"""Carries an exception from a peer to a cluster's client, with a traceback of the user's frames."""

import linecache
import re
import traceback

from phoenix._cluster.picklers import key_of_class, own_class
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix._codec.packed_value import pack, unpack
from phoenix._codec.user_classes import class_name
from phoenix._runtime.failure import LIBRARIES
from phoenix.errors import RemoteError

# One frame of a formatted traceback: its margin, file and line, and the source that follows it.
_FRAME = re.compile(r'^([ |]*)File "(.*)", line (\d+), in .*\n((?:\1  .*\n)*)', re.MULTILINE)
_ORIGIN = "Raised on "  # begins the note that an exception gets when it comes from another peer


class RemoteTraceback(RemoteError):
    """The `__cause__` of an exception from a peer. Python shows it before the client's frames."""


def pack_error(error: BaseException, where: str) -> bytes:
    """Encode an exception that was raised on the peer `where`, or passed on to it."""
    try:
        return _pack(error, where)
    except Exception as trouble:  # as from an exception's own `__getattr__`
        name = type(error).__qualname__
        return _pack(RemoteError(f"{where} raised a {name}, which cannot be sent: {trouble!r}"), "")


def unpack_error(packed: bytes) -> BaseException:
    try:
        return _unpack(packed)
    except Exception as trouble:
        return RemoteError(f"a peer raised an exception that cannot be rebuilt: {trouble!r}")


def _pack(error: BaseException, where: str) -> bytes:
    notes = [str(note) for note in getattr(error, "__notes__", ())]
    origins = [note for note in notes if note.startswith(_ORIGIN)]
    if origins:
        vars(error)["__notes__"] = [note for note in notes if note not in origins]
    state, _ = pack_exception(error, where)
    own = f"{_ORIGIN}{where}:\n" + "".join(traceback.format_exception(error))
    text = "\n\n".join([*origins, own]) if error.__traceback__ else ""
    text = _FRAME.sub(lambda frame: "" if frame[2].startswith(LIBRARIES) else frame[0], text)
    keys = {class_name(cls): key for cls in type(error).__mro__ if (key := key_of_class(cls))}
    return pack((state, text.rstrip(), keys))


def _unpack(packed: bytes) -> BaseException:
    state, text, keys = unpack(packed)
    error = unpack_exception((state, ""), {name: own_class(key) for name, key in keys.items()})
    notes = vars(error).pop("__notes__")[:-1]
    if notes:
        vars(error)["__notes__"] = notes
    if text:
        object.__setattr__(error, "__cause__", RemoteTraceback(_FRAME.sub(_with_source, text)))
    return error


def _with_source(frame: re.Match[str]) -> str:
    """Add the line of source to a frame that lacks it. Only the client has a notebook's cells."""
    line = "" if frame[4] else linecache.getline(frame[2], int(frame[3])).strip()
    return f"{frame[0]}{frame[1]}  {line}\n" if line else frame[0]
