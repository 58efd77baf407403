"""Keeps the values of messages that wait for a receive: in memory up to a limit, then on disk.

Ranks receive messages in any order, so this is not a queue. Each value is exchanged for a handle.
Values on disk can form a *chain*, a linked list with one handle, so a flood of small ones needs no
memory for each. A chained value has a *label*, an integer that is stored for the caller. The
matcher uses it for the message's place in the order of arrival.
"""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.packed_value import pack, unpack
from phoenix._transport.frame_queue import check_spill, disk_error
from phoenix.errors import NotSendableError

# Roughly how much memory a waiting message takes if its value is small.
SMALL_BYTES = 300

_FIXED_SIZE = frozenset({type(None), bool, float, complex})
_SHORT_TEXT = 32
_SHORT_TUPLE = 8
# Each value needs a seek, so the larger default of newer Pythons would be read in vain.
_BUFFER_BYTES = 8 * _limits.KIB

# Each value on disk has a header: the file, offset and label of the next value in its chain, and
# then its own length.
_NEXT = struct.Struct("<3Q")
_HEAD = struct.Struct("<4Q")


@dataclass(slots=True)
class HeldValue:
    """The handle of a value in memory."""

    value: Any
    size_bytes: int


@dataclass(slots=True)
class SpilledChain:
    """The handle of a linked list of values on disk. `first` and `last` are (file, offset)."""

    first: tuple[int, int]
    last: tuple[int, int]
    count: int = 1
    label: int = 0  # the label of the value now first, or 0 if `keep` stored that value


HANDLES = frozenset({HeldValue, SpilledChain})


@dataclass(slots=True)
class _SpillFile:
    stream: IO[bytes]
    end: int = 0
    values: int = 0


class SpillStore:
    """Bounds the memory of all the waiting messages in one process.

    `room_bytes` is the memory that is left. Callers that keep small values for themselves, without
    a handle, subtract from it and add to it directly.
    """

    def __init__(self) -> None:
        self.room_bytes = _limits.RANK_MESSAGES_MEMORY_BYTES
        self._files: dict[int, _SpillFile] = {}
        self._newest = 0

    def keep(self, value: Any) -> HeldValue | SpilledChain:
        """Store `value` and return its handle.

        Raises ResourceError if the disk is needed and fails. Nothing has then been stored.
        """
        try:
            if self.room_bytes <= 0:
                place = self._append(value)
                return SpilledChain(place, place)
            size_bytes = _size_bytes(value) + SMALL_BYTES
        except NotSendableError:  # a registered type may decode to anything
            size_bytes = SMALL_BYTES
        # The value that crosses the limit stays: it is in memory already.
        self.room_bytes -= size_bytes
        return HeldValue(value, size_bytes)

    def extend(self, chain: Any, value: Any, label: int) -> bool:
        """Write `value` to disk behind the values of the handle `chain`, so it needs no handle.

        `label` is an integer that is stored with the value, and is `chain.label` once the value is
        first in line. Returns False, having stored nothing, if memory is not yet full, if `chain`
        is not the handle of values on disk, or if the value cannot be encoded.
        """
        if self.room_bytes > 0 or type(chain) is not SpilledChain:
            return False
        try:
            place = self._append(value)
        except NotSendableError:
            return False
        self._write(chain.last, _NEXT.pack(*place, label))
        chain.last = place
        chain.count += 1
        return True

    def take(self, handle: Any) -> Any:
        """Remove and return the value that `handle` stands for, or the first if it has several.

        An argument that is not a handle is returned as it is.
        """
        if type(handle) is HeldValue:
            self.room_bytes += handle.size_bytes
            return handle.value
        return unpack(self._advance(handle, True)) if type(handle) is SpilledChain else handle

    def peek(self, handle: Any) -> Any:
        """Return what `take` would, without removing it."""
        return next(self.peek_all(handle, 0))[1]

    def peek_all(self, handle: Any, label: int) -> Iterator[tuple[int, Any]]:
        """Yield (label, value) for each value that `handle` stands for, without removing any.

        The first value is paired with the argument `label`, and each later one with the integer
        that `extend` stored with it.
        """
        if type(handle) is not SpilledChain:
            yield label, handle.value if type(handle) is HeldValue else handle
            return
        place = handle.first
        for _ in range(handle.count):
            place, next_label, packed = self._read(place, True)
            yield label, unpack(packed)
            label = next_label

    def drop(self, chain: SpilledChain) -> None:
        while chain.count:
            self._advance(chain, False)

    def close(self) -> None:
        for number in list(self._files):
            self._remove(number)

    def _append(self, value: Any) -> tuple[int, int]:
        packed = pack(value)
        check_spill(sum(file.end for file in self._files.values()) + len(packed))
        file = self._files.get(self._newest)
        if file is None or file.end >= _limits.RANK_MESSAGES_FILE_BYTES:
            try:
                stream = tempfile.TemporaryFile(  # noqa: SIM115
                    prefix="phoenix-", buffering=_BUFFER_BYTES
                )
            except OSError as error:
                raise disk_error(error) from error
            self._newest += 1
            file = self._files[self._newest] = _SpillFile(stream)
        place = self._newest, file.end
        self._write(place, _HEAD.pack(0, 0, 0, len(packed)), packed)
        file.end += _HEAD.size + len(packed)
        file.values += 1
        return place

    def _write(self, place: tuple[int, int], *parts: bytes) -> None:
        stream = self._files[place[0]].stream
        try:
            stream.seek(place[1])
            stream.writelines(parts)
            stream.flush()
        except OSError as error:
            raise disk_error(error) from error

    def _read(self, place: tuple[int, int], whole: bool) -> tuple[tuple[int, int], int, bytes]:
        """Read the entry at `place`, and return (next entry's place, its label, this one's bytes).

        The bytes are left empty unless `whole` is set.
        """
        stream = self._files[place[0]].stream
        try:
            stream.seek(place[1])
            next_number, next_offset, label, length = _HEAD.unpack(stream.read(_HEAD.size))
            return (next_number, next_offset), label, stream.read(length) if whole else b""
        except OSError as error:
            raise disk_error(error) from error

    def _advance(self, chain: SpilledChain, read: bool) -> bytes:
        number = chain.first[0]
        file = self._files[number]
        chain.first, chain.label, packed = self._read(chain.first, read)
        chain.count -= 1
        file.values -= 1
        if not file.values:
            self._remove(number)
        return packed

    def _remove(self, number: int) -> None:
        with suppress(OSError):  # flushing what nobody will read
            self._files.pop(number).stream.close()


def is_small(value: Any) -> bool:
    """Whether `value` is a short scalar, or a short tuple of them, and so needs no measuring."""
    if type(value) in _FIXED_SIZE:
        return True
    parts = value if type(value) is tuple and len(value) <= _SHORT_TUPLE else (value,)
    for part in parts:
        kind = type(part)
        if kind is int:
            if part.bit_length() > 64:
                return False
        elif kind not in _FIXED_SIZE and (kind is not str or len(part) > _SHORT_TEXT):
            return False
    return True


def _size_bytes(value: Any) -> int:
    kind = type(value)
    if kind is np.ndarray:
        return int(value.nbytes)
    if kind is bytes or kind is str:
        return len(value)
    body, buffers = codec.encode(value)
    return len(body) + sum(map(len, buffers))
