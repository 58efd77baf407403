"""The flat form of a frame: a header, the sizes of its buffers, its body, and then the buffers.

Any frame can be written in this form. Links use it for all but short frames (see `framing.py`),
and `FrameQueue` uses it on disk. docs/design/wire-format.md gives the layout.
"""

from __future__ import annotations

import struct
from collections.abc import Generator
from typing import TYPE_CHECKING, Final, TypeAlias

from phoenix import _limits
from phoenix._codec.buffer_pool import allocate
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import AnyFrame, DirectFrame, Frame
from phoenix.errors import NotSendableError, ProtocolError

if TYPE_CHECKING:
    from phoenix._transport.interface import PostedBuffers

Piece: TypeAlias = bytes | memoryview

# A header starts with four numbers, packed as "BIQQ". For a `Frame` they are its kind, generation,
# phase and dest. For a `DirectFrame` they are DIRECT plus its purpose, its tag, context and key.
DIRECT: Final = 128
# After the four numbers: the form of `dest`, the number of buffers, and the length of the body.
_HEAD: Final = struct.Struct("<BIQQBIQ")
# The forms of `dest`.
_VP, _NEGATIVE, _SET = range(3)
_INTERVAL_BYTES: Final = 16
# A body up to this size is copied onto the header, which costs less than a separate piece.
_JOINED_BODY_BYTES: Final = 16 * _limits.KIB


def flatten(frame: AnyFrame) -> list[Piece]:
    """The frame's flat form, as pieces that refer to the frame's buffers without copying them."""
    body, buffers = frame.body, frame.buffers
    sizes = list(map(len, buffers))
    count, total_bytes = len(sizes), len(body) + sum(sizes)
    if count > _limits.FRAME_BUFFERS or total_bytes > _limits.MESSAGE_BYTES:
        raise NotSendableError(f"{_over_limit(total_bytes, count)}; send it in parts")
    form, intervals = _VP, b""
    if isinstance(frame, DirectFrame):
        fields = DIRECT + frame.purpose, frame.tag, frame.context, frame.key
    elif isinstance(frame.dest, VpSet):
        form, intervals = _SET, frame.dest.to_bytes()
        fields = frame.kind, frame.generation, frame.phase, len(intervals)
    else:
        form = _NEGATIVE if frame.dest < 0 else _VP
        fields = frame.kind, frame.generation, frame.phase, abs(frame.dest)
    head = _HEAD.pack(*fields, form, count, len(body))
    head += struct.pack(f"<{count}Q", *sizes) + intervals
    if len(body) <= _JOINED_BODY_BYTES:
        return [head + body, *buffers]
    return [head, body, *buffers]


def read_flat(posted: PostedBuffers | None = None) -> Generator[memoryview, None, AnyFrame]:
    """Read a flat frame without doing any I/O, and return it. Raises ProtocolError.

    This generator yields one empty buffer after another, none of length 0. The caller fills each
    with the next bytes before it asks for another. Every length is checked against its limit before
    memory is allocated for it. If the frame names a posted receive buffer, that is yielded last.
    If it matches a `PostedFrame`, that one's buffers are yielded instead of new ones.
    """
    head = allocate(_HEAD.size)
    yield head
    kind, first, second, third, form, count, body_bytes = _HEAD.unpack(head)
    set_bytes = third if form == _SET else 0
    if form > _SET or set_bytes > _limits.SET_INTERVALS * _INTERVAL_BYTES:
        raise ProtocolError(f"a frame has an impossible destination (form {form}, {third})")
    if count > _limits.FRAME_BUFFERS or body_bytes > _limits.MESSAGE_BYTES:
        raise ProtocolError(_over_limit(body_bytes, count))

    set_start = 8 * count
    body_start = set_start + set_bytes
    front = allocate(body_start + body_bytes)
    if front:
        yield front
    sizes = struct.unpack_from(f"<{count}Q", front)
    if body_bytes + sum(sizes) > _limits.MESSAGE_BYTES:
        raise ProtocolError(_over_limit(body_bytes + sum(sizes), count))
    dest = -third if form == _NEGATIVE else third
    if form == _SET:
        try:
            dest = VpSet.from_bytes(front[set_start:body_start])
        except ValueError as error:
            raise ProtocolError(str(error)) from None
    body = bytes(front[body_start:])
    del front

    if kind < DIRECT and sizes and posted is not None and posted.frames:
        awaited = posted.frames.pop((kind, first, second, dest, body, sizes), None)
        if awaited is not None:
            claimed = awaited.claim()
            yield from claimed  # a withdrawal may replace the list's items between two of these
            awaited.is_complete = True
            return Frame(kind, second, dest, body, claimed, first)

    last = None
    if kind >= DIRECT and third and sizes and posted is not None:
        last = posted.claim(third, sizes[-1])
    buffers = []
    for number, size in enumerate(sizes, 1):
        buffers.append(last if last is not None and number == count else allocate(size))
        if size:
            yield buffers[-1]
    if kind >= DIRECT:
        return DirectFrame(kind - DIRECT, second, first, body, buffers or (), third)
    return Frame(kind, second, dest, body, buffers or (), first)


def _over_limit(total_bytes: int, count: int) -> str:
    return (
        f"a message of {total_bytes:,} bytes and {count:,} arrays is over the limit of "
        f"{_limits.MESSAGE_BYTES:,} bytes and {_limits.FRAME_BUFFERS:,} arrays"
    )
