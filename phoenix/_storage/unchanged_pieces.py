"""Copies a peer's state for a checkpoint, except for what the last checkpoint has already.

A *piece* is the body of a block, or one of its buffers, which is usually a whole array. The pieces
of a checkpoint never change, so a new checkpoint can share those that are still right. A piece is
shared only after all its bytes have been compared, so no hash is trusted.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from phoenix import _limits
from phoenix._codec import buffer_pool
from phoenix._storage.state_blocks import Block

Piece: TypeAlias = bytes | memoryview

# A smaller piece costs less to copy and to send than to look for.
_LEAST_SHARED_BYTES = 4 * _limits.KIB
_SAMPLES = 64
_COMPARED_AT_ONCE_BYTES = 64 * _limits.KIB  # stays in the cache


def pieces_of(blocks: Iterable[Block]) -> Iterator[Piece]:
    for body, buffers in blocks:
        yield body
        yield from buffers


def copy_changes(blocks: list[Block], earlier: Iterable[Block]) -> list[Block]:
    """Return a copy of `blocks`, whose buffers view the program's arrays, and empty that list.

    The copy shares no memory with the program, and as much as it can with the `earlier` blocks.
    """
    candidates: defaultdict[object, deque[Any]] = defaultdict(deque)
    for piece in pieces_of(earlier):
        if len(piece) >= _LEAST_SHARED_BYTES:
            candidates[_sample(piece)].append(piece)

    def unchanged(piece: Piece) -> Any:
        # Pieces come in the same order each time. So of several that look alike, the next is it.
        if candidates and len(piece) >= _LEAST_SHARED_BYTES:
            alike = candidates.get(_sample(piece))
            if alike and _are_equal(candidate := alike.popleft(), piece):
                return candidate
        return None

    copies: list[Block] = []
    blocks.reverse()
    while blocks:
        body, buffers = blocks.pop()
        body = unchanged(body) or body
        copies.append((body, [unchanged(each) or buffer_pool.copy_of(each) for each in buffers]))
    return copies


def _sample(piece: Piece) -> object:
    """A quick key, which is equal for equal pieces of the same type."""
    stride = len(piece) // _SAMPLES | 1  # odd, so that it meets every byte of a number in turn
    return type(piece), len(piece), bytes(piece[::stride])


def _are_equal(one: Piece, other: Piece) -> bool:
    """Compare pieces of one length. `==` on memoryviews would unpack each byte in turn."""
    step = _COMPARED_AT_ONCE_BYTES
    return all(
        bytes(one[at : at + step]).startswith(other[at : at + step])
        for at in range(0, len(one), step)
    )
