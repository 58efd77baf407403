"""The ends of a message: checks ranks and tags, and begins sends, receives and probes."""

from __future__ import annotations

from typing import Any, Final

from phoenix._comm.matching import ANY, Pattern
from phoenix.mpi._communicators import bsend_buffer as attachment
from phoenix.mpi._communicators.base import integer
from phoenix.mpi._data import pickling
from phoenix.mpi._data.buffers import span
from phoenix.mpi._data.memory import bytes_of
from phoenix.mpi._data.plain import plain_bytes
from phoenix.mpi._engine.activity import DONE, Activity
from phoenix.mpi._engine.context import Context
from phoenix.mpi._engine.inbox import UNLIMITED, Receive, Sink, awaited, size_of
from phoenix.mpi._objects.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from phoenix.mpi._objects.errors import ERR_TAG, MPIError, not_a_rank
from phoenix.mpi._objects.status import Status, checked

LARGEST_TAG: Final = 2**31 - 1

# Modes. A ready send is a standard one.
STANDARD, BUFFERED, SYNCHRONOUS = range(3)


def destination(link: Context, dest: Any, tag: Any) -> tuple[int, int] | None:
    """The world rank and the tag, or None for PROC_NULL."""
    if type(tag) is not int or not 0 <= tag <= LARGEST_TAG:
        tag = integer(tag)
        if tag < 0:
            raise MPIError(ERR_TAG, f"a tag is 0 or more, not {tag}")
    if type(dest) is not int:
        dest = integer(dest)
    if 0 <= dest < link.size:
        return link.members[dest], tag
    if dest == PROC_NULL:
        return None
    raise not_a_rank(dest, link.size)


def pattern(link: Context, source: Any, tag: Any) -> tuple[Pattern, Pattern] | None:
    """As `destination`, with wildcards."""
    if type(source) is int and type(tag) is int and ANY_TAG <= tag <= LARGEST_TAG:
        if 0 <= source < link.size:
            return link.members[source], ANY if tag < 0 else tag
        if source == ANY_SOURCE:
            return ANY, ANY if tag < 0 else tag
    any_source, any_tag = source == ANY_SOURCE, tag == ANY_TAG
    known = destination(link, 0 if any_source else source, 0 if any_tag else tag)
    return known and (ANY if any_source else known[0], ANY if any_tag else known[1])


def data_of(buf: Any) -> memoryview:
    view = plain_bytes(buf)
    return span(buf).read() if view is None else view


def sink_of(buf: Any) -> Sink:
    view = plain_bytes(buf)
    return span(buf, True) if view is None or view.readonly else view


def send_bytes(link: Context, data: bytes | memoryview, to: tuple[int, int], mode: int) -> Activity:
    if mode == SYNCHRONOUS:
        return link.send_synchronously(data, *to)
    if mode == BUFFERED:
        attachment.check_room(len(data))
    return link.send(data, to[0], to[1], mode == BUFFERED)


def send_object(
    link: Context, obj: Any, dest: Any, tag: Any, mode: int, returns_first: bool
) -> Activity:
    """`returns_first`: the caller goes on, and may change the object, before the send is done."""
    if (to := destination(link, dest, tag)) is None:
        return DONE
    if mode == SYNCHRONOUS:
        return link.send_synchronously(pickling.pickle.dumps(obj), *to)
    packed = pickling.pack(obj)
    if mode == BUFFERED:
        attachment.check_room(size_of(packed))
    return link.send_object(packed, to[0], to[1], returns_first or mode == BUFFERED)


def receive(link: Context, wanted: tuple[Pattern, Pattern], sink: Sink) -> Receive:
    return post(Receive(link, wanted[0], wanted[1], sink, sink.nbytes))


def receive_object(link: Context, buf: Any, source: Any, tag: Any) -> Activity:
    """`buf`, or the size given for it, only limits the pickle."""
    if (wanted := pattern(link, source, tag)) is None:
        return DONE
    room = UNLIMITED if buf is None else buf if isinstance(buf, int) else len(bytes_of(buf, True))
    return post(Receive(link, wanted[0], wanted[1], None, room))


def post(receive: Receive) -> Receive:
    context = receive.context
    with context.engine.entered():
        context.inbox.expect(receive)
    return receive


def probe(link: Context, source: Any, tag: Any, status: Status | None, block: bool) -> bool:
    if (wanted := pattern(link, source, tag)) is None:
        if status is not None:
            DONE.describe(checked(status))
        return True
    engine, inbox = link.engine, link.inbox

    def look() -> bool:
        letter = inbox.find(*wanted, False)
        if letter is not None and status is not None:
            size = size_of(inbox.value_of(letter))
            checked(status)._fill(link.ranks[letter[1]], letter[2], size)
        return letter is not None

    if status is not None:
        checked(status)
    if block:
        engine.wait(look, lambda: awaited(link, *wanted))
        return True
    engine.progress()
    with engine.lock:
        return look()
