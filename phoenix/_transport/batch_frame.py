"""Batch frames, which each carry many messages: builds them, reads them and splits them.

A batch frame is a USER frame whose `dest` is `TO_EACH`. Its first buffer holds one vp for each
message, and its second the messages themselves, as the rows of an array. Its body is that array
with no rows, encoded, which gives their dtype and shape. Every split keeps the order of the rows.

Other modules import this one only when they meet a batch, since it loads NumPy.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import TO_EACH, USER, VP_BYTES, Frame
from phoenix.errors import ProtocolError

Array: TypeAlias = NDArray[Any]

_VP: Final = np.dtype("<u8")


def frames_of(phase: int, vps: Array, values: Array) -> list[Frame]:
    """Put the messages in frames of about `PIECE_BYTES`, which may share the arrays' memory.

    Pieces of that size are split within the processor's cache, and spill to disk one at a time.
    """
    body, _ = codec.encode(np.empty((0, *values.shape[1:]), values.dtype), only_plain=True)
    step = max(1, _limits.PIECE_BYTES // (VP_BYTES + values[:1].nbytes))
    vps = vps.astype(_VP, copy=False)
    pieces = (slice(start, start + step) for start in range(0, len(vps), step))
    return [
        Frame(USER, phase, TO_EACH, body, [_bytes_of(vps[piece]), _bytes_of(values[piece])])
        for piece in pieces
    ]


def arrays_of(frame: Frame) -> tuple[Array, Array]:
    """Return the frame's vps and values, as arrays on its own memory."""
    vps = _vps_of(frame)
    return vps, _rows(frame.body, frame.buffers[1], len(vps))


def first_and_rest(frame: Frame) -> tuple[tuple[int, Any], Frame | None]:
    """Return the first message as `(vp, value)`, and a frame of the others if there are any."""
    count = _count(frame)
    vps, values = frame.buffers
    row_bytes = len(values) // count
    # The row is copied, so that a program that keeps it does not keep the whole batch in memory.
    row = _rows(frame.body, bytearray(values[:row_bytes]), 1)[0]
    first = int.from_bytes(vps[:VP_BYTES], "little"), row
    return first, _with(frame, vps[VP_BYTES:], values[row_bytes:]) if count > 1 else None


def joined(frames: Sequence[Frame]) -> Frame:
    """Return one batch with all the messages of batches whose bodies are equal."""
    if len(frames) == 1:
        return frames[0]
    for frame in frames:
        arrays_of(frame)  # one that is malformed must not shift the rows of the others
    vps, values = (bytearray().join(frame.buffers[n] for frame in frames) for n in range(2))
    return _with(frames[0], memoryview(vps), memoryview(values))


def divided_rows(frame: Frame, vps: VpSet) -> tuple[Frame | None, Frame | None]:
    """Split a batch into the messages for `vps` and all the others. An empty part is None."""
    parts = dict(_split(frame, vps._edges, None))
    return parts.get(1), parts.get(0)


def by_holder(frame: Frame, ownership: Ownership) -> Iterator[tuple[int, Frame]]:
    """Split a batch by the peers that hold its vps, and yield `(peer, part)` pairs."""
    return _split(frame, ownership.starts[1:], ownership.holders)


def _split(
    frame: Frame, edges: Sequence[int], labels: Sequence[int] | None
) -> Iterator[tuple[int, Frame]]:
    """Group the messages by the label of their vp, and yield `(label, part)` pairs.

    `edges` cut the space into zones, and `labels` has one label for each zone. Without `labels`,
    the zones are labelled 0 and 1 in turn. If there is only one part, it is `frame` itself, and
    otherwise the parts are copies.
    """
    vps = _vps_of(frame)
    first, last = bisect_right(edges, int(vps.min())), bisect_right(edges, int(vps.max()))
    met = [zone & 1 if labels is None else labels[zone] for zone in range(first, last + 1)]
    if first == last:
        yield met[0], frame
        return
    # The edges must be uint64 too, or NumPy would compare them with the vps as floats.
    cuts = np.array(edges[first:last], np.uint64)
    if len(cuts) == 1:
        is_above = vps >= cuts[0]
        names, groups = met, [np.flatnonzero(~is_above), np.flatnonzero(is_above)]
    else:
        distinct, numbers = np.unique(met, return_inverse=True)
        # NumPy sorts small integers by radix, which takes linear time.
        numbers = numbers.astype(np.min_scalar_type(len(distinct)))
        of_rows = numbers[np.searchsorted(cuts, vps, "right")]
        ends = np.cumsum(np.bincount(of_rows, minlength=len(distinct)))
        names, groups = distinct.tolist(), np.split(np.argsort(of_rows, kind="stable"), ends[:-1])
    rows = np.asarray(frame.buffers[1]).reshape(len(vps), len(frame.buffers[1]) // len(vps))
    for name, group in zip(names, groups, strict=True):
        if len(group) == len(vps):
            yield name, frame
        elif len(group):
            yield name, _with(frame, _bytes_of(vps.take(group)), _bytes_of(rows.take(group, 0)))


def _with(frame: Frame, vps: memoryview, values: memoryview) -> Frame:
    return Frame(frame.kind, frame.phase, TO_EACH, frame.body, [vps, values], frame.generation)


def _bytes_of(array: Array) -> memoryview:
    if not array.nbytes:
        return memoryview(bytearray())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _count(frame: Frame) -> int:
    """Return the number of messages in a batch, after checking that its buffers agree on it."""
    buffers = frame.buffers
    if len(buffers) == 2:
        count, extra_bytes = divmod(len(buffers[0]), VP_BYTES)
        if count and not extra_bytes and not len(buffers[1]) % count:
            return count
    raise ProtocolError("a batch of messages does not have one value for each of its vps")


def _vps_of(frame: Frame) -> Array:
    return np.ndarray(_count(frame), _VP, frame.buffers[0])


def _rows(body: bytes, memory: memoryview | bytearray, count: int) -> Array:
    dtype, shape, row_bytes = _row_type(body)
    if len(memory) != count * row_bytes:
        raise ProtocolError(f"{count} values of {row_bytes} bytes came in {len(memory)} bytes")
    return np.ndarray((count, *shape), dtype, memory)


@functools.lru_cache(maxsize=64)
def _row_type(body: bytes) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Return the dtype, shape and size in bytes of the rows that a batch's body describes."""
    empty = codec.decode(body)
    if type(empty) is not np.ndarray or not empty.ndim or empty.dtype.hasobject:
        raise ProtocolError("a batch of messages does not say what type its values have")
    return empty.dtype, empty.shape[1:], empty.itemsize * math.prod(empty.shape[1:])
