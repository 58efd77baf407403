"""The buffer that a program attaches for buffered sends (Bsend).

A buffered send is copied to the transport's queue, so the attached memory is never written and only
limits the message's size. As in Open MPI, a message that is small enough to be sent eagerly needs
no buffer.
"""

from typing import Any

from phoenix import _limits
from phoenix._comm.request import DONE
from phoenix.mpi._communicators.request import Request
from phoenix.mpi._data.buffer_protocol import Exporter
from phoenix.mpi._data.memory import NO_BYTES, bytes_of
from phoenix.mpi._objects.errors import ERR_BUFFER, MPIError

__all__ = [
    "BUFFER_AUTOMATIC",
    "Attach_buffer",
    "BufferAutomaticType",
    "Detach_buffer",
    "Flush_buffer",
    "Iflush_buffer",
]


class BufferAutomaticType(int, Exporter):
    """The type of BUFFER_AUTOMATIC, which stands for a buffer of unlimited size."""

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(NO_BYTES)

    def __repr__(self) -> str:
        return "BUFFER_AUTOMATIC"


BUFFER_AUTOMATIC = BufferAutomaticType(1)

_attached: list[tuple[Any, float]] = []  # at most one buffer, and its size


def Attach_buffer(buf: Any) -> None:
    if _attached:
        raise MPIError(ERR_BUFFER, "a buffer is attached already; call Detach_buffer first")
    is_automatic = buf is None or buf is BUFFER_AUTOMATIC
    _attached.append((buf, float("inf") if is_automatic else len(bytes_of(buf, True))))


def Detach_buffer() -> Any:
    if not _attached:
        raise MPIError(ERR_BUFFER, "no buffer is attached")
    return _attached.pop()[0]


def Flush_buffer() -> None:
    """Return at once, since no message is ever held in the buffer."""


def Iflush_buffer() -> Request:
    return Request._of(DONE)


def attached_size() -> float | None:
    return _attached[0][1] if _attached else None


def restore_attached(size: float | None) -> None:
    """Undo `attached_size`. The buffer's contents are never used, so any of that size will do."""
    if size != attached_size():
        _attached.clear()
        if size is not None:
            Attach_buffer(BUFFER_AUTOMATIC if size == float("inf") else bytearray(int(size)))


def check_room(size: int) -> None:
    """Raise ERR_BUFFER unless a buffered send of `size` bytes is allowed."""
    room = _attached[0][1] if _attached else 0
    if size > max(room, _limits.EAGER_BYTES):
        raise MPIError(
            ERR_BUFFER,
            f"a buffered send of {size:,} bytes needs as many attached, and {room:,} are; "
            "call MPI.Attach_buffer",
        )
