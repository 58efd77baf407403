"""A table of values by rising number, which keeps in a temporary file what outgrows memory."""

import tempfile
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import IO, Generic, TypeVar

from phoenix import _limits
from phoenix._codec.packed_value import pack, unpack
from phoenix.errors import ResourceError

Value = TypeVar("Value")


class SpillTable(Generic[Value]):
    """Holds sendable values under numbers that only rise, and can drop any range of them.

    Values stay in memory while they fit in `memory_bytes`, as `size_of` measures them. The others
    go to a file that has no name, and so disappears with the process.
    """

    def __init__(self, memory_bytes: int, size_of: Callable[[Value], int]) -> None:
        self.disk_bytes = 0  # the length of the file, with the values that have been dropped
        self._free_bytes, self._size_of = memory_bytes, size_of
        self._numbers = array("Q")
        # For each of those: where its value is in the file, and its size there, or else 0 and 0.
        self._offsets, self._sizes = array("Q"), array("Q")
        self._in_memory: dict[int, Value] = {}
        self._file: IO[bytes] | None = None
        self._live_bytes = 0  # of the file

    def __contains__(self, number: int) -> bool:
        return number in self._in_memory or self._index(number) is not None

    def __getitem__(self, number: int) -> Value:
        if number in self._in_memory:
            return self._in_memory[number]
        if (index := self._index(number)) is None:
            raise KeyError(number)
        value: Value = unpack(self._read(self._file, index))
        return value

    def numbers_from(self, first: int) -> Iterator[int]:
        """The numbers in use from `first` on. The iterator is valid until the next change."""
        numbers = self._numbers
        return (numbers[index] for index in range(bisect_left(numbers, first), len(numbers)))

    def add(self, number: int, value: Value) -> None:
        """Add a value after all others. Raises ResourceError if the limit or the disk is full."""
        offset = size_bytes = 0
        if (memory_bytes := self._size_of(value)) <= self._free_bytes:
            self._free_bytes -= memory_bytes
            self._in_memory[number] = value
        else:
            packed = pack(value)
            offset, size_bytes = self._write(packed), len(packed)
            self._live_bytes += size_bytes
        self._numbers.append(number)
        self._offsets.append(offset)
        self._sizes.append(size_bytes)

    def drop(self, first: int, end: int) -> None:
        """Drop the values whose numbers are from `first` up to, but not including, `end`."""
        dropped = slice(bisect_left(self._numbers, first), bisect_left(self._numbers, end))
        for number in self._numbers[dropped]:
            if number in self._in_memory:
                self._free_bytes += self._size_of(self._in_memory.pop(number))
        self._live_bytes -= sum(self._sizes[dropped])
        del self._numbers[dropped], self._offsets[dropped], self._sizes[dropped]
        if self.disk_bytes > 2 * self._live_bytes:
            self._rewrite_file()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _index(self, number: int) -> int | None:
        index = bisect_left(self._numbers, number)
        return index if index < len(self._numbers) and self._numbers[index] == number else None

    def _rewrite_file(self) -> None:
        """Copy the live values to a new file. That costs less than the dropped ones did."""
        old, self._file, self.disk_bytes = self._file, None, 0
        assert old is not None
        with old:
            for index, size_bytes in enumerate(self._sizes if self._live_bytes else ()):
                if size_bytes:
                    self._offsets[index] = self._write(self._read(old, index))

    def _read(self, file: IO[bytes] | None, index: int) -> bytes:
        assert file is not None
        file.seek(self._offsets[index])
        return file.read(self._sizes[index])

    def _write(self, packed: bytes) -> int:
        """Append to the file, and return the offset."""
        offset = self.disk_bytes
        if offset + len(packed) > _limits.RECORD_BYTES:
            raise ResourceError(
                f"the results of job-wide calls would take over the limit of "
                f"{_limits.RECORD_BYTES:,} bytes on disk; mark the long loop with phoenix.steps, "
                "or keep large values in stores or matrices"
            )
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="phoenix-")  # noqa: SIM115
            self._file.seek(offset)
            self._file.write(packed)
            self._file.flush()
        except OSError as error:
            self._file = None
            raise ResourceError(
                f"the results of job-wide calls outgrew memory, and cannot be kept in "
                f"{tempfile.tempdir}: {error.strerror}; set TMPDIR to a disk with room"
            ) from error
        self.disk_bytes += len(packed)
        return offset
