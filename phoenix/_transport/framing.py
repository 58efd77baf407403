"""Frames to and from the bytes of a connection. docs/design/wire-format.md gives the layout.

A connection carries chunks. A short frame is one chunk. Any other is laid out flat and cut into
chunks of its lane, between which other lanes get their turn.
"""

import struct
from collections.abc import Generator
from typing import Final, TypeAlias

from phoenix import _limits
from phoenix._codec.memory import allocate
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import BULK, AnyFrame, DirectFrame, Frame, Lane
from phoenix._transport.posted import PostedBuffers
from phoenix.errors import NotSendableError, ProtocolError

Piece: TypeAlias = bytes | memoryview
Chunk: TypeAlias = list[Piece]
FrameReader: TypeAlias = Generator[memoryview, None, AnyFrame]

SHORT_BODY_BYTES: Final = 16 * _limits.KIB
# A round mebibyte of array fits in one chunk, with the rest of its frame.
CHUNK_BYTES: Final = 1040 * _limits.KIB
# Within one machine a control frame waits no longer for this, and fewer chunks cost less.
LARGEST_CHUNK_BYTES: Final = 4 * CHUNK_BYTES
# Well under the 1,024 pieces that one `sendmsg` takes.
CHUNK_PIECES: Final = 256

# Chunk types. Those up to BULK carry part of a flat frame on the lane of that number.
SHORT: Final = 3
_GOODBYE: Final = 4
_RECEIPT: Final = 5
SHORT_IN_BURST: Final = 6  # its reader has the kernel acknowledge it at once
# Forms of `dest`.
_VP, _NEGATIVE, _SET = range(3)

_CHUNK_HEAD: Final = struct.Struct("<BI")  # type, length
# Both heads hold a frame's four numbers, as "BIQQ". For a `Frame` they are its kind, generation,
# phase and dest. For a `DirectFrame` they are _DIRECT plus its purpose, its tag, context and key.
_DIRECT: Final = 128
_SHORT_HEAD: Final = struct.Struct("<BIBIQQ")  # type, length of the body, the four numbers
_FLAT_HEAD: Final = struct.Struct("<BIQQBIQ")  # the four numbers, form, buffers, length of the body
_RECEIPT_CHUNK: Final = struct.Struct("<BIQ")  # type, length, bytes received
_CHUNK_HEAD_BYTES: Final = _CHUNK_HEAD.size
_SHORT_HEAD_BYTES: Final = _SHORT_HEAD.size
_INTERVAL_BYTES: Final = 16

_pack_short: Final = _SHORT_HEAD.pack
_unpack_short: Final = _SHORT_HEAD.unpack_from

GOODBYE: Final = _CHUNK_HEAD.pack(_GOODBYE, 0)


def receipt(received_bytes: int) -> bytes:
    """The chunk that acknowledges the first so many bytes of a link."""
    return _RECEIPT_CHUNK.pack(_RECEIPT, _RECEIPT_CHUNK.size - _CHUNK_HEAD_BYTES, received_bytes)


def short(frame: AnyFrame, chunk_type: int = SHORT) -> bytes | None:
    """The frame as a single chunk, if it has that form."""
    body = frame.body
    length = len(body)
    if frame.buffers or length > SHORT_BODY_BYTES:
        return None
    if isinstance(frame, Frame):
        dest = frame.dest
        if type(dest) is not int or dest < 0:
            return None
        head = _pack_short(chunk_type, length, frame.kind, frame.generation, frame.phase, dest)
        return head + body
    purpose = _DIRECT + frame.purpose
    return _pack_short(chunk_type, length, purpose, frame.tag, frame.context, frame.key) + body


def flatten(frame: AnyFrame) -> list[Piece]:
    """The frame as bytes to be read by `read_flat`. They borrow its buffers."""
    body, buffers = frame.body, frame.buffers
    sizes = list(map(len, buffers))
    count, total_bytes = len(sizes), len(body) + sum(sizes)
    if count > _limits.FRAME_BUFFERS or total_bytes > _limits.MESSAGE_BYTES:
        raise NotSendableError(f"{_over_limit(total_bytes, count)}; send it in parts")
    form, intervals = _VP, b""
    if isinstance(frame, DirectFrame):
        fields = _DIRECT + frame.purpose, frame.tag, frame.context, frame.key
    elif isinstance(frame.dest, VpSet):
        form, intervals = _SET, frame.dest.to_bytes()
        fields = frame.kind, frame.generation, frame.phase, len(intervals)
    else:
        form = _NEGATIVE if frame.dest < 0 else _VP
        fields = frame.kind, frame.generation, frame.phase, abs(frame.dest)
    head = _FLAT_HEAD.pack(*fields, form, count, len(body))
    head += struct.pack(f"<{count}Q", *sizes) + intervals
    if len(body) <= SHORT_BODY_BYTES:
        return [head + body, *buffers]
    return [head, body, *buffers]


def read_flat(posted: PostedBuffers | None = None) -> FrameReader:
    """Yield buffers, none empty, for the caller to fill in turn with a flat frame; return it."""
    head = allocate(_FLAT_HEAD.size)
    yield head
    kind, first, second, third, form, count, body_bytes = _FLAT_HEAD.unpack(head)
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

    last = None
    if kind >= _DIRECT and third and sizes and posted is not None:
        last = posted.claim(third, sizes[-1])
    buffers = []
    for number, size in enumerate(sizes, 1):
        buffers.append(last if last is not None and number == count else allocate(size))
        if size:
            yield buffers[-1]
    if kind >= _DIRECT:
        return DirectFrame(kind - _DIRECT, second, first, body, buffers or (), third)
    return Frame(kind, second, dest, body, buffers or (), first)


def _over_limit(total_bytes: int, count: int) -> str:
    return (
        f"a message of {total_bytes:,} bytes and {count:,} arrays is over the limit of "
        f"{_limits.MESSAGE_BYTES:,} bytes and {_limits.FRAME_BUFFERS:,} arrays"
    )


def sole_chunk(lane: Lane, frame: AnyFrame) -> Chunk | None:
    """The flat frame as a single chunk, if it fits in one."""
    pieces = flatten(frame)
    length = sum(map(len, pieces))
    if length > CHUNK_BYTES or len(pieces) > CHUNK_PIECES:
        return None
    return [_CHUNK_HEAD.pack(lane, length), *pieces]


def chunks(lane: Lane, frame: AnyFrame, chunk_bytes: int = CHUNK_BYTES) -> list[Chunk]:
    """The frame as it goes on a connection. The chunks borrow its buffers."""
    if whole := short(frame):
        return [[whole]]
    done: list[Chunk] = []
    pieces: Chunk = []
    room = chunk_bytes
    for piece in flatten(frame):
        while piece:
            if not room or len(pieces) == CHUNK_PIECES:
                done.append([_CHUNK_HEAD.pack(lane, chunk_bytes - room), *pieces])
                pieces, room = [], chunk_bytes
            if len(piece) <= room:
                pieces.append(piece)
                room -= len(piece)
                break
            view = memoryview(piece)
            pieces.append(view[:room])
            piece, room = view[room:], 0
    done.append([_CHUNK_HEAD.pack(lane, chunk_bytes - room), *pieces])
    return done


class _Assembly:
    """A flat frame that has partly arrived."""

    __slots__ = ("gap", "reader")

    def __init__(self, posted: PostedBuffers | None) -> None:
        self.reader = read_flat(posted)
        self.gap = next(self.reader)  # what is unfilled of the current buffer


class Decoder:
    """Turns a connection's bytes, cut anywhere, into frames. Raises ProtocolError.

    Give it bytes through `feed`. While `owed` is not zero they may instead be received straight
    into `gap()`, and announced with `filled`.
    """

    __slots__ = (
        "_assemblies",
        "_lane",
        "_posted",
        "_unparsed",
        "acknowledged",
        "ended",
        "in_burst",
        "owed",
    )

    def __init__(self, posted: PostedBuffers | None = None) -> None:
        self._posted = posted
        self.owed = 0  # bytes still to come of the current chunk
        self.ended = False  # the goodbye has come
        self.acknowledged = 0  # by the latest receipt; the reader may clear it
        self.in_burst = False  # a frame in a burst has begun; the reader may clear it
        self._lane: Lane = 0
        self._assemblies: dict[Lane, _Assembly] = {}
        self._unparsed = b""

    @property
    def assembling(self) -> bool:
        return bool(self._assemblies)

    def feed(self, data: bytes) -> list[AnyFrame]:
        if self._unparsed:
            data, self._unparsed = self._unparsed + data, b""
        frames: list[AnyFrame] = []
        at, end = 0, len(data)
        while at < end:
            if self.owed:
                gap = self.gap()[: end - at]
                gap[:] = memoryview(data)[at : at + len(gap)]
                at += len(gap)
                frames += self.filled(len(gap))
            elif (chunk_type := data[at]) == SHORT or chunk_type == SHORT_IN_BURST:
                if chunk_type != SHORT:
                    self.in_burst = True
                start = at + _SHORT_HEAD_BYTES
                if start > end:
                    break
                _, length, kind, first, second, third = _unpack_short(data, at)
                if length > SHORT_BODY_BYTES:
                    raise ProtocolError(f"a short frame claims {length:,} bytes")
                if start + length > end:
                    break
                at = start + length
                if kind < _DIRECT:
                    frames.append(Frame(kind, second, third, data[start:at], (), first))
                else:
                    purpose = kind - _DIRECT
                    frames.append(DirectFrame(purpose, second, first, data[start:at], (), third))
            elif chunk_type == _RECEIPT:
                if at + _RECEIPT_CHUNK.size > end:
                    break
                _, length, self.acknowledged = _RECEIPT_CHUNK.unpack_from(data, at)
                if _CHUNK_HEAD_BYTES + length != _RECEIPT_CHUNK.size:
                    raise ProtocolError(f"a receipt claims {length:,} bytes")
                at += _RECEIPT_CHUNK.size
            elif at + _CHUNK_HEAD_BYTES <= end:
                self._begin_chunk(*_CHUNK_HEAD.unpack_from(data, at))
                at += _CHUNK_HEAD_BYTES
                if self.ended:
                    return frames
            else:
                break
        if at < end:
            self._unparsed = data[at:]
        return frames

    def gap(self) -> memoryview:
        """Where the next bytes belong."""
        return self._assemblies[self._lane].gap[: self.owed]

    def filled(self, count: int) -> list[AnyFrame]:
        """The first `count` bytes of `gap()` are in place."""
        assembly = self._assemblies[self._lane]
        self.owed -= count
        if count < len(assembly.gap):
            assembly.gap = assembly.gap[count:]
            return []
        try:
            assembly.gap = next(assembly.reader)
        except StopIteration as finished:
            if self.owed:
                raise ProtocolError("a chunk runs past the end of its frame") from None
            del self._assemblies[self._lane]
            return [finished.value]
        except MemoryError as error:
            raise ProtocolError(f"a frame does not fit in memory: {error}") from None
        return []

    def abandon(self) -> None:
        """Let go of the buffers of frames that will never be whole."""
        self._assemblies.clear()
        self.owed = 0

    def _begin_chunk(self, chunk_type: int, length: int) -> None:
        if chunk_type <= BULK and 0 < length <= LARGEST_CHUNK_BYTES:
            self._lane, self.owed = chunk_type, length
            if chunk_type not in self._assemblies:
                self._assemblies[chunk_type] = _Assembly(self._posted)
        elif chunk_type == _GOODBYE and not length and not self._assemblies:
            self.ended = True
        else:
            raise ProtocolError(f"unexpected chunk of type {chunk_type} and {length:,} bytes")
