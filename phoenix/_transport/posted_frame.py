"""Posted buffers for a `Frame`, which has no key, and is recognised by its header and its body.

The receiver knows every byte of the frame that it awaits, except those of its buffers. The first
frame that agrees in all the rest is read into the posted buffers. The sender plays no part.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from phoenix._codec.buffer_pool import allocate
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import Frame

# A frame's kind, generation, phase, dest and body, and the sizes of its buffers.
FrameDescription: TypeAlias = tuple[int, int, int, int | VpSet, bytes, tuple[int, ...]]


class PostedFrame:
    """An awaited frame's posted buffers. Once it is posted, the transport's lock guards it."""

    def __init__(self, like: Frame) -> None:
        """`like` is the awaited frame, with the buffers to post in place of its own.

        Each buffer must be a view of a different object, by which `redirected` recognises it.
        """
        head = like.kind, like.generation, like.phase, like.dest
        self.description: FrameDescription = (*head, like.body, tuple(map(len, like.buffers)))
        self.is_complete = False  # the frame has been read to its end
        self._posted: Sequence[memoryview] = like.buffers
        self._spares: list[memoryview] = []
        self._in_frame: list[memoryview] = []

    @property
    def is_claimed(self) -> bool:
        return bool(self._in_frame)

    def claim(self) -> list[memoryview]:
        """Return the list that is to be the frame's `buffers`. `move_out` changes it in place."""
        # These are allocated now, so that `move_out` cannot fail. Until then no page is touched.
        self._spares = [allocate(len(buffer)) for buffer in self._posted]
        self._in_frame = list(self._posted)
        return self._in_frame

    def move_out(self) -> None:
        """Give the frame that claimed the buffers memory of its own, with the same bytes."""
        for spare, buffer in zip(self._spares, self._posted, strict=True):
            spare[:] = buffer
        self._in_frame[:] = self._spares

    def redirected(self, gap: memoryview) -> memoryview:
        """If `gap` is the end of a posted buffer, return the end of its replacement. Else `gap`."""
        for spare, buffer in zip(self._spares, self._posted, strict=True):
            if gap.obj is buffer.obj:
                return spare[len(spare) - len(gap) :]
        return gap
