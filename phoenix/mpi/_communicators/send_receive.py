"""Begins MPI's sends, receives and probes on the communicator core.

This file checks ranks and tags, turns buffer arguments into bytes, and gives receives their
statuses and errors. The matching itself is done by `phoenix._comm.matching`.
"""

from __future__ import annotations

import sys
from typing import Any, Final

from phoenix._comm.blocking.driver import BlockingContext
from phoenix._comm.matching import ANY, Pattern
from phoenix._comm.rendezvous import BufferReceive
from phoenix._comm.request import DONE, BaseRequest
from phoenix.mpi._communicators import bsend_buffer
from phoenix.mpi._communicators.request import HasStatus, fill_status
from phoenix.mpi._data import pickling
from phoenix.mpi._data.buffer_arguments import contiguous_bytes, parse_buffer
from phoenix.mpi._data.memory import bytes_of
from phoenix.mpi._data.typed_buffer import TypedBuffer
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from phoenix.mpi._objects.conversions import as_int
from phoenix.mpi._objects.errors import ERR_TAG, ERR_TRUNCATE, MPIError, not_a_rank
from phoenix.mpi._objects.status import Status, checked_status

LARGEST_TAG: Final = 2**31 - 1
UNLIMITED: Final = sys.maxsize  # the room of a receive that takes an object of any size

# The send modes. A ready send is treated as a standard one.
STANDARD, BUFFERED, SYNCHRONOUS = range(3)


class MpiReceive(BufferReceive, HasStatus):
    """A receive into a buffer, or of a pickled object if it has no buffer."""

    def fill_from_parts(self, parts: tuple[Any, ...]) -> None:
        """The parts are a pickle and its large arrays. A buffer gets them as one pickle."""
        self.size = pickling.single_pickle_size(parts)
        self.fill(parts if self.buffer is None else pickling.as_single_pickle(parts))

    def fill_status(self, status: Status) -> None:
        if self.is_cancelled:
            status._fill(is_cancelled=True)
        else:
            assert isinstance(self.tag, int)
            status._fill(self.context.ranks[self.source], self.tag, self.size)

    def result(self) -> Any:
        if self.size > self.room:
            raise MPIError(
                ERR_TRUNCATE,
                f"rank {self.context.ranks[self.source]} sent {self.size:,} bytes with tag "
                f"{self.tag}, and the receive has room for {self.room:,}; give it a larger buffer",
            )
        return pickling.unpack(self.value) if self.size and self.buffer is None else None


class MatchedProbe(MpiReceive):
    """Takes a message out of matching just as it is, so that a later receive can have it."""

    def __init__(self, context: BlockingContext, source: Pattern, tag: Pattern) -> None:
        super().__init__(context, source, tag, None, 0)

    def match(self, source: int, tag: int, value: Any) -> None:
        self.source, self.tag, self.size = source, tag, _size_of(self.context, source, value)
        self.fill(value)

    def result(self) -> None:
        pass


def destination(context: BlockingContext, dest: Any, tag: Any) -> tuple[int, int] | None:
    """Check a send's arguments. Return the world rank and the tag, or None for PROC_NULL."""
    if type(tag) is not int or not 0 <= tag <= LARGEST_TAG:
        tag = as_int(tag)
        if tag < 0:
            raise MPIError(ERR_TAG, f"a tag is 0 or more, not {tag}")
    if type(dest) is not int:
        dest = as_int(dest)
    if 0 <= dest < context.size:
        return context.members[dest], tag
    if dest == PROC_NULL:
        return None
    raise not_a_rank(dest, context.size)


def pattern(context: BlockingContext, source: Any, tag: Any) -> tuple[Pattern, Pattern] | None:
    """Check a receive's arguments as `destination` does, and turn MPI's wildcards into `ANY`."""
    if type(source) is int and type(tag) is int and ANY_TAG <= tag <= LARGEST_TAG:
        if 0 <= source < context.size:
            return context.members[source], ANY if tag < 0 else tag
        if source == ANY_SOURCE:
            return ANY, ANY if tag < 0 else tag
    any_source, any_tag = source == ANY_SOURCE, tag == ANY_TAG
    known = destination(context, 0 if any_source else source, 0 if any_tag else tag)
    return known and (ANY if any_source else known[0], ANY if any_tag else known[1])


def bytes_to_send(buf: Any) -> memoryview:
    view = contiguous_bytes(buf)
    return parse_buffer(buf).read() if view is None else view


def receive_buffer(buf: Any) -> memoryview | TypedBuffer:
    view = contiguous_bytes(buf)
    return parse_buffer(buf, True) if view is None or view.readonly else view


def send_bytes(
    context: BlockingContext, data: bytes | memoryview, to: tuple[int, int], mode: int
) -> BaseRequest:
    """Begin a send. `to` is what `destination` returned."""
    if mode == SYNCHRONOUS:
        return context.driver.send_synchronously(context, data, *to)
    if mode == BUFFERED:
        bsend_buffer.check_room(len(data))
    return context.driver.send(context, data, to[0], to[1], mode == BUFFERED)


def send_object(
    context: BlockingContext, obj: Any, dest: Any, tag: Any, mode: int, is_nonblocking: bool
) -> BaseRequest:
    """Begin to send a pickled object. After a non-blocking send, the program may change it."""
    if (to := destination(context, dest, tag)) is None:
        return DONE
    if mode == SYNCHRONOUS:
        return context.driver.send_synchronously(context, pickling.pickle.dumps(obj), *to)
    packed = pickling.pack(obj)
    if mode == BUFFERED:
        bsend_buffer.check_room(_size_of(context, context.driver.rank, packed))
    if type(packed) is bytes and context.driver.fast_path.send(context, packed, dest, tag):
        return DONE
    must_copy = is_nonblocking or mode == BUFFERED
    return context.driver.send_eagerly(context, packed, to[0], to[1], must_copy)


def receive(
    context: BlockingContext,
    wanted: tuple[Pattern, Pattern],
    buffer: memoryview | TypedBuffer,
    is_blocking: bool = False,
) -> MpiReceive:
    """Post a receive into a buffer. `wanted` is what `pattern` returned."""
    request = MpiReceive(context, wanted[0], wanted[1], buffer, buffer.nbytes)
    if is_blocking:
        request.is_blocking = True
    with context.driver.engine.entered():
        context.matcher.post(request)
    return request


def receive_object(context: BlockingContext, buf: Any, source: Any, tag: Any) -> BaseRequest:
    """Post a receive of an object. `buf`, a buffer or a size, only limits the pickle's size."""
    if (wanted := pattern(context, source, tag)) is None:
        return DONE
    room = UNLIMITED if buf is None else buf if isinstance(buf, int) else len(bytes_of(buf, True))
    request = MpiReceive(context, wanted[0], wanted[1], None, room)
    with context.driver.engine.entered():
        context.matcher.post(request)
    return request


def probe(
    context: BlockingContext, source: Any, tag: Any, status: Status | None, block: bool
) -> bool:
    """Say whether a matching message has come, and describe it in `status`."""
    if (wanted := pattern(context, source, tag)) is None:
        if status is not None:
            fill_status(DONE, checked_status(status))
        return True
    engine, matcher = context.driver.engine, context.matcher

    def look() -> bool:
        found = matcher.find(*wanted, False)
        if found is not None and status is not None:
            size = _size_of(context, found.source, matcher.peek(found))
            status._fill(context.ranks[found.source], found.tag, size)
        return found is not None

    if status is not None:
        checked_status(status)
    if block:
        engine.wait(look, lambda: matcher.describe_wait(*wanted, context.where))
        return True
    engine.progress()
    with engine.lock:
        return look()


def _size_of(context: BlockingContext, source: int, value: Any) -> int:
    """Return the size in bytes of a message that has not been received yet.

    `value` is its bytes, a pickle with its arrays, or the number of an offer from `source`.
    """
    if type(value) is int:
        return context.driver.rendezvous.size_of(source, value)
    return pickling.single_pickle_size(value) if type(value) is tuple else len(value)
