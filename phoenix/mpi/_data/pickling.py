"""Objects to and from pickles, with large arrays carried beside them, uncopied."""

import pickle as standard
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from struct import Struct
from typing import Any, TypeAlias

import numpy as np

from phoenix import _limits
from phoenix._codec.memory import copy_of

__all__ = ["Pickle", "pickle"]

# A pickle, or a pickle followed by the arrays of bytes that it refers to.
Packed: TypeAlias = bytes | tuple[Any, ...]

_OUT_OF_BAND_PROTOCOL = 5
_WITHOUT_BUFFERS = frozenset({type(None), bool, int, float, str, bytes})

# The pickle of `partial(pickle.loads, buffers=[...])(data)`, less the buffers and the data.
# Its size is known without unpickling, which would run the program's code under the lock.
_OPENING = b"".join(
    [
        standard.PROTO + bytes([_OUT_OF_BAND_PROTOCOL]),
        standard.GLOBAL + b"functools\npartial\n",
        standard.GLOBAL + b"pickle\nloads\n" + standard.TUPLE1,
        standard.EMPTY_DICT + standard.UNICODE + b"buffers\n" + standard.MARK,
    ]
)
_MIDDLE = standard.LIST + standard.SETITEM + standard.NEWOBJ_EX
_CLOSING = standard.TUPLE1 + standard.REDUCE + standard.STOP
_LENGTH = Struct("<Q")


class Pickle:
    """How objects are pickled. `MPI.pickle.__init__(dill.dumps, dill.loads)` changes it."""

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
        self._protocol = standard.HIGHEST_PROTOCOL if protocol is None and is_standard else protocol

    @property
    def THRESHOLD(self) -> int:
        """A buffer of at least this many bytes goes out of band."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = 256 * _limits.KIB if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        return self._loads(data if self._loads is standard.loads else bytes(data))

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[memoryview]]:
        protocol = self._protocol or 0
        if self._dumps is not standard.dumps or 0 <= protocol < _OUT_OF_BAND_PROTOCOL:
            return self.dumps(obj), []
        buffers: list[memoryview] = []
        sort = None if type(obj) in _WITHOUT_BUFFERS else partial(self._stays_in_band, buffers)
        return standard.dumps(obj, protocol, buffer_callback=sort), buffers

    def _stays_in_band(self, buffers: list[memoryview], buffer: standard.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= self._threshold:
            buffers.append(view)
        return len(view) < self._threshold

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        buffers = list(buffers)
        return self._loads(data, buffers=buffers) if buffers else self.loads(data)


pickle = Pickle()


def pack(obj: Any, copy: bool = False) -> Packed:
    """A sendable form, which borrows the object's large arrays unless told to `copy` them."""
    data, buffers = pickle.dumps_oob(obj)
    if not buffers:
        return data if type(data) is bytes else bytes(data)
    return data, *(np.frombuffer(copy_of(each) if copy else each, np.uint8) for each in buffers)


def unpack(packed: Any) -> Any:
    """The object's large arrays are built on `packed`."""
    if type(packed) is tuple:
        return pickle.loads_oob(packed[0], map(memoryview, packed[1:]))
    return pickle.loads(packed)


def in_one_piece(packed: tuple[Any, ...]) -> bytes:
    """For a receiver that takes an object as a buffer, to unpickle it itself."""
    data, *arrays = ([standard.BYTEARRAY8, _LENGTH.pack(len(part)), part] for part in packed)
    return b"".join([_OPENING, *chain(*arrays), _MIDDLE, *data, _CLOSING])


def size_in_one_piece(packed: tuple[Any, ...]) -> int:
    """What a probe says, so that a buffer of that size can receive it."""
    return len(_OPENING + _MIDDLE + _CLOSING) + sum(1 + _LENGTH.size + len(p) for p in packed)
