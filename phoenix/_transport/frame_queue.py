"""A queue of frames that spills to disk. Mailboxes and the lanes of links use it."""

import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from io import BufferedRandom
from typing import Any, Generic, TypeVar

from phoenix import _limits
from phoenix._transport.flat_frame import flatten, read_flat
from phoenix._transport.frame import SomeFrame, message_count, size_bytes
from phoenix.errors import ResourceError

T = TypeVar("T")

# What Python's own objects add to a queued frame, roughly.
FRAME_OVERHEAD_BYTES = 200


class FrameQueue(Generic[SomeFrame]):
    """A FIFO queue. The oldest frames are in memory, and the rest in unlinked temporary files."""

    __slots__ = ("_disk", "_extra_messages", "_memory", "_room_bytes", "count")

    def __init__(self, memory_bytes: int = _limits.QUEUE_MEMORY_BYTES) -> None:
        self.count = 0  # the same as `len`, without the cost of a call
        self._extra_messages = 0  # those that the batches hold, beyond one for each frame
        self._memory: deque[SomeFrame] = deque()
        self._room_bytes = memory_bytes
        self._disk: _DiskQueue[SomeFrame] | None = None

    def __len__(self) -> int:
        return self.count

    @property
    def messages(self) -> int:
        """The number of messages in the queue, counting each one of a batch."""
        return self.count + self._extra_messages

    def append(self, frame: SomeFrame) -> None:
        """Add `frame`, without copying its buffers. Raises ResourceError if spilling it fails."""
        if self._disk is None:
            # The frame that crosses the limit is not spilled, since it is in memory already.
            if self._room_bytes > 0:
                self._memory.append(frame)
                size = self._tally(frame, 1) if frame.buffers else len(frame.body)
                self._room_bytes -= size + FRAME_OVERHEAD_BYTES
                self.count += 1
                return
            self._disk = _DiskQueue()
        self._disk.append(frame)
        self._tally(frame, 1)
        self.count += 1

    def appendleft(self, frame: SomeFrame) -> None:
        """Put back what is left of the frame that was just removed. It stays in memory."""
        self._memory.appendleft(frame)
        self._room_bytes -= self._tally(frame, 1) + FRAME_OVERHEAD_BYTES
        self.count += 1

    def popleft(self) -> SomeFrame:
        """Remove and return the oldest frame. Raises IndexError if the queue is empty."""
        if self._memory or self._disk is None:
            frame = self._memory.popleft()
            size = self._tally(frame, -1) if frame.buffers else len(frame.body)
            self._room_bytes += size + FRAME_OVERHEAD_BYTES
            self.count -= 1
            return frame
        frame = self._disk.popleft()
        self._tally(frame, -1)
        self.count -= 1
        if not self._disk.count:
            self.close()
        return frame

    def peek(self) -> SomeFrame | None:
        """Return the oldest frame without removing it, or None unless it is in memory."""
        return self._memory[0] if self._memory else None

    def map(self, convert: Callable[[SomeFrame], T]) -> list[T]:
        """Return `convert(frame)` for each frame in order. No frame is removed, even on error."""
        in_memory = [convert(frame) for frame in self._memory]
        return in_memory if self._disk is None else in_memory + self._disk.map(convert)

    def close(self) -> None:
        """Drop every frame, and free the disk."""
        if self._disk is not None:
            self.count -= self._disk.count
            self._disk.close()
            self._disk = None
        while self._memory:
            self.popleft()
        self._extra_messages = 0

    def _tally(self, frame: SomeFrame, sign: int) -> int:
        """Count the messages of a frame that comes (1) or goes (-1), and return its size."""
        self._extra_messages += sign * (message_count(frame) - 1)
        return size_bytes(frame)


class _DiskQueue(Generic[SomeFrame]):
    """The part of a `FrameQueue` that is on disk.

    It reads from one file while it writes to a second. The first is deleted once it has been read,
    so the disk is freed even if the queue never becomes empty.
    """

    def __init__(self) -> None:
        self.count = 0
        self._size_bytes = 0
        self._reading: BufferedRandom | None = None
        self._unread = 0  # frames in `_reading`
        self._writing: BufferedRandom | None = None
        self._failure: OSError | None = None  # permanent, since a file may end in half a frame

    def append(self, frame: SomeFrame) -> None:
        self._check()
        check_spill(self._size_bytes + size_bytes(frame))
        try:
            if self._writing is None:
                self._writing = tempfile.TemporaryFile(prefix="phoenix-")  # noqa: SIM115
            self._writing.writelines(flatten(frame))
        except OSError as error:
            self._failure = error
            self._check()
        self.count += 1
        self._size_bytes += size_bytes(frame)

    def popleft(self) -> SomeFrame:
        self._check()
        try:
            frame: SomeFrame = _read_frame(self._oldest_file())
        except OSError as error:
            self._failure = error
            raise disk_error(error) from error
        self.count -= 1
        self._unread -= 1
        self._size_bytes -= size_bytes(frame)
        return frame

    def map(self, convert: Callable[[SomeFrame], T]) -> list[T]:
        self._check()
        results: list[T] = []
        files = (self._reading, self._unread), (self._writing, self.count - self._unread)
        try:
            for file, count in files:
                if file is not None:
                    place = file.tell()
                    try:
                        file.seek(0 if file is self._writing else place)
                        results += [convert(_read_frame(file)) for _ in range(count)]
                    finally:
                        file.seek(place)
        except OSError as error:
            self._failure = error
            raise disk_error(error) from error
        return results

    def close(self) -> None:
        for file in (self._reading, self._writing):
            if file is not None:
                with suppress(OSError):  # closing flushes bytes that nobody will read
                    file.close()

    def _oldest_file(self) -> BufferedRandom:
        if not self._unread:
            if self._reading is not None:
                self._reading.close()
            self._reading, self._writing, self._unread = self._writing, None, self.count
            assert self._reading is not None
            self._reading.seek(0)
        assert self._reading is not None
        return self._reading

    def _check(self) -> None:
        if self._failure is not None:
            raise disk_error(self._failure) from self._failure


def _read_frame(file: BufferedRandom) -> Any:
    reader = read_flat()
    try:
        while True:
            gap = next(reader)
            if file.readinto(gap) != len(gap):
                raise OSError("the file was cut short")
    except StopIteration as finished:
        return finished.value


def check_spill(total_bytes: int) -> None:
    """Raise ResourceError if that many bytes of waiting messages may not be kept on disk."""
    if total_bytes > _limits.SPILL_BYTES:
        raise ResourceError(
            f"waiting messages would take over the limit of {_limits.SPILL_BYTES:,} bytes on disk; "
            "receive them sooner"
        )


def disk_error(error: OSError) -> ResourceError:
    """The error that tells a user that waiting messages could not be spilled, and what to do."""
    return ResourceError(
        f"waiting messages outgrew memory, and cannot be kept in {tempfile.tempdir or 'a file'}: "
        f"{error.strerror or error}; receive them sooner, or set TMPDIR to a disk with room"
    )
