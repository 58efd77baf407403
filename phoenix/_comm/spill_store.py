"""Keeps the values of messages that wait for the ranks on this peer: in memory, then on disk.

Ranks take messages in any order, so this is no queue. Each value is exchanged for a ticket. Values
on disk can be chained under one ticket, so that a flood of small ones needs no memory for each.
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
from phoenix._codec.packed import pack, unpack
from phoenix._transport.frame_queue import check_spill, disk_error
from phoenix.errors import NotSendableError

# What a waiting message with a small value takes, roughly.
SMALL_BYTES = 300

_FIXED_SIZE = frozenset({type(None), bool, float, complex})
_SHORT_TEXT = 32
_SHORT_TUPLE = 8
# Each value needs a seek, so the larger default of newer Pythons would be read in vain.
_BUFFER_BYTES = 8 * _limits.KIB

# Before each value on disk: the next one's file, offset and label, and then this one's length.
_NEXT = struct.Struct("<3Q")
_HEAD = struct.Struct("<4Q")


@dataclass(slots=True)
class Kept:
    """The ticket of a value in memory."""

    value: Any
    size_bytes: int


@dataclass(slots=True)
class Spilled:
    """The ticket of a chain of values on disk. Places are (file, offset)."""

    first: tuple[int, int]
    last: tuple[int, int]
    count: int = 1
    label: int = 0  # of the first value, if `extend` added it


TICKETS = frozenset({Kept, Spilled})


@dataclass(slots=True)
class _File:
    handle: IO[bytes]
    end: int = 0
    values: int = 0


class SpillStore:
    def __init__(self) -> None:
        self.room_bytes = _limits.RANK_MESSAGES_MEMORY_BYTES
        self._files: dict[int, _File] = {}
        self._newest = 0

    def keep(self, value: Any) -> Kept | Spilled:
        """Raises ResourceError if the disk is needed and fails, and has then kept nothing."""
        try:
            if self.room_bytes <= 0:
                place = self._append(value)
                return Spilled(place, place)
            size_bytes = _size_bytes(value) + SMALL_BYTES
        except NotSendableError:  # a registered type may decode to anything
            size_bytes = SMALL_BYTES
        # The value that crosses the limit stays: it is in memory already.
        self.room_bytes -= size_bytes
        return Kept(value, size_bytes)

    def extend(self, chain: Any, value: Any, label: int) -> bool:
        """Add `value` to `chain`, if that is one and memory is full. Says whether it did."""
        if self.room_bytes > 0 or type(chain) is not Spilled:
            return False
        try:
            place = self._append(value)
        except NotSendableError:
            return False
        self._write(chain.last, _NEXT.pack(*place, label))
        chain.last = place
        chain.count += 1
        return True

    def take(self, ticket: Any) -> Any:
        """The ticket's value, or a chain's first. What is not a ticket stands for itself."""
        if type(ticket) is Kept:
            self.room_bytes += ticket.size_bytes
            return ticket.value
        return unpack(self._advance(ticket, True)) if type(ticket) is Spilled else ticket

    def peek(self, ticket: Any) -> Any:
        """What `take` would give."""
        return next(self.peek_all(ticket, 0))[1]

    def peek_all(self, ticket: Any, label: int) -> Iterator[tuple[int, Any]]:
        """The ticket's values and their labels, of which `label` is the first."""
        if type(ticket) is not Spilled:
            yield label, ticket.value if type(ticket) is Kept else ticket
            return
        place = ticket.first
        for _ in range(ticket.count):
            place, next_label, packed = self._read(place, True)
            yield label, unpack(packed)
            label = next_label

    def drop(self, chain: Spilled) -> None:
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
                handle = tempfile.TemporaryFile(  # noqa: SIM115
                    prefix="phoenix-", buffering=_BUFFER_BYTES
                )
            except OSError as error:
                raise disk_error(error) from error
            self._newest += 1
            file = self._files[self._newest] = _File(handle)
        place = self._newest, file.end
        self._write(place, _HEAD.pack(0, 0, 0, len(packed)), packed)
        file.end += _HEAD.size + len(packed)
        file.values += 1
        return place

    def _write(self, place: tuple[int, int], *parts: bytes) -> None:
        handle = self._files[place[0]].handle
        try:
            handle.seek(place[1])
            handle.writelines(parts)
            handle.flush()
        except OSError as error:
            raise disk_error(error) from error

    def _read(self, place: tuple[int, int], whole: bool) -> tuple[tuple[int, int], int, bytes]:
        """The next value's place and label, and this value if `whole`."""
        handle = self._files[place[0]].handle
        try:
            handle.seek(place[1])
            next_number, next_offset, label, length = _HEAD.unpack(handle.read(_HEAD.size))
            return (next_number, next_offset), label, handle.read(length) if whole else b""
        except OSError as error:
            raise disk_error(error) from error

    def _advance(self, chain: Spilled, read: bool) -> bytes:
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
            self._files.pop(number).handle.close()


def is_small(value: Any) -> bool:
    """A quick look, which knows only short scalars and short tuples of them."""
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
