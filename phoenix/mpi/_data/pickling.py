"""Pickling for MPI's lower-case methods, which send Python objects.

Large arrays travel out of band (pickle protocol 5): they are sent beside the pickle instead of
being copied into it.
"""

import os
import pickle as standard
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from struct import Struct
from typing import Any, TypeAlias

import numpy as np

from phoenix import _limits
from phoenix._codec.buffer_pool import copy_of
from phoenix.mpi._data.memory import buffer as raw_buffer

__all__ = ["Pickle", "pickle"]

# A pickle, or a pickle followed by the arrays of bytes that it refers to.
Packed: TypeAlias = bytes | tuple[Any, ...]

_OUT_OF_BAND_PROTOCOL = 5
_WITHOUT_BUFFERS = frozenset({type(None), bool, int, float, str, bytes})

# These three pieces are the pickle of `partial(pickle.loads, buffers=[...])(data)`, without the
# buffers and the data. Wrapping a pickle and its buffers in them gives one ordinary pickle of known
# size. Unpickling and pickling again would do too, but would run the program's code under the lock.
_WRAPPER_START = b"".join(
    [
        standard.PROTO + bytes([_OUT_OF_BAND_PROTOCOL]),
        standard.GLOBAL + b"functools\npartial\n",
        standard.GLOBAL + b"pickle\nloads\n" + standard.TUPLE1,
        standard.EMPTY_DICT + standard.UNICODE + b"buffers\n" + standard.MARK,
    ]
)
_WRAPPER_MIDDLE = standard.LIST + standard.SETITEM + standard.NEWOBJ_EX
_WRAPPER_END = standard.TUPLE1 + standard.REDUCE + standard.STOP
_LENGTH = Struct("<Q")


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {text!r}") from None


_DEFAULT_PROTOCOL = _from_environment("MPI4PY_PICKLE_PROTOCOL", standard.HIGHEST_PROTOCOL)
_DEFAULT_THRESHOLD = _from_environment("MPI4PY_PICKLE_THRESHOLD", 256 * _limits.KIB)


class Pickle:
    """The settings by which objects are pickled.

    A program changes them by calling `MPI.pickle.__init__(dill.dumps, dill.loads)`, for example.
    """

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps = dumps or standard.dumps
        self._loads = loads or standard.loads
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_standard = self._dumps is standard.dumps
        self._protocol = _DEFAULT_PROTOCOL if protocol is None and is_standard else protocol

    @property
    def THRESHOLD(self) -> int:
        """A buffer of at least this many bytes goes out of band."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _DEFAULT_THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        return self._loads(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[raw_buffer]]:
        """Return a pickle of protocol 5 or later, and its out-of-band buffers."""
        protocol = self._protocol or 0
        if protocol >= 0:
            protocol = max(protocol, _OUT_OF_BAND_PROTOCOL)
        views: list[memoryview] = []
        data = self._dumps(obj, protocol, buffer_callback=partial(self._stays_in_band, views))
        return data, [raw_buffer(view) for view in views]

    def _dumps_message(self, obj: Any) -> tuple[bytes, list[memoryview]]:
        """Like `dumps_oob`, but keep to the protocol, and ask no hook for out-of-band buffers."""
        protocol = self._protocol or 0
        if self._dumps is not standard.dumps or 0 <= protocol < _OUT_OF_BAND_PROTOCOL:
            return self.dumps(obj), []
        buffers: list[memoryview] = []
        callback = None if type(obj) in _WITHOUT_BUFFERS else partial(self._stays_in_band, buffers)
        return standard.dumps(obj, protocol, buffer_callback=callback), buffers

    def _stays_in_band(self, buffers: list[memoryview], buffer: standard.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= self._threshold:
            buffers.append(view)
        return len(view) < self._threshold

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


pickle = Pickle()


def pack(obj: Any, copy: bool = False) -> Packed:
    """Pickle an object for sending. The result shares its large arrays, unless `copy` is set."""
    data, buffers = pickle._dumps_message(obj)
    if not buffers:
        return data if type(data) is bytes else _as_bytes(data)
    return data, *(np.frombuffer(copy_of(each) if copy else each, np.uint8) for each in buffers)


def _as_bytes(data: Any) -> bytes:
    try:
        return bytes(memoryview(data))
    except TypeError:
        text = f"the dumps function of MPI.pickle returned {type(data).__name__}, and not bytes"
        raise TypeError(text) from None


def unpack(packed: Any) -> Any:
    """Unpickle what `pack` made. The object's large arrays use the memory in `packed`."""
    if type(packed) is bytes:  # the usual case, without the call of `Pickle.loads`
        return pickle._loads(packed)
    if type(packed) is tuple:
        return pickle._loads(packed[0], buffers=[memoryview(part) for part in packed[1:]])
    return pickle._loads(packed if pickle._loads is standard.loads else bytes(packed))


def as_single_pickle(packed: tuple[Any, ...]) -> bytes:
    """Join a pickle and its out-of-band buffers into one ordinary pickle.

    This serves a program that receives an object into a buffer, and unpickles it itself.
    """
    data, *arrays = ([standard.BYTEARRAY8, _LENGTH.pack(len(part)), part] for part in packed)
    return b"".join([_WRAPPER_START, *chain(*arrays), _WRAPPER_MIDDLE, *data, _WRAPPER_END])


def single_pickle_size(packed: tuple[Any, ...]) -> int:
    """Return the length of `as_single_pickle(packed)`, which is what a probe reports."""
    return len(_WRAPPER_START + _WRAPPER_MIDDLE + _WRAPPER_END) + sum(
        1 + _LENGTH.size + len(p) for p in packed
    )
