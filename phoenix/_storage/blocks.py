"""A peer's state as blocks, each an encoded tuple, for a move or a checkpoint.

docs/design/checkpoint-format.md gives the layout. A move's blocks borrow the arrays of state that
the program has given up. A checkpoint's share no memory with the program, and never change, so any
thread may send or write them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec import memory
from phoenix._protocol import messages as m
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import USER, Frame
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import CheckpointError, NotSendableError

Block: TypeAlias = tuple[bytes, Sequence[memoryview]]
Entries: TypeAlias = list[tuple[int, Any]]

# Encoding a block keeps other traffic waiting.
_MOST_IN_A_BLOCK = 1024


@dataclass
class PartContents:
    """What a part holds beside store entries."""

    owned: VpSet | None = None  # a move does not say
    items: list[Any] = field(default_factory=list)
    reports: list[tuple[int, int, bytes]] = field(default_factory=list)


def size_bytes(block: Block) -> int:
    return len(block[0]) + sum(map(len, block[1]))


def encode_state(items: list[Any], stores: dict[str, Entries], need: str) -> Iterator[Block]:
    """A call's items and the stores' entries. `need` says why they must be sendable."""
    yield from _batches(items, lambda some: codec.encode(("items", some)))
    for name, entries in stores.items():
        yield from _batches(entries, partial(_encode_entries, name, need))


def save_messages(*queues: FrameQueue[Frame]) -> list[Block]:
    """Copies of the waiting messages in `queues`, for a checkpoint."""
    waiting = [message for queue in queues for message in queue.map(_plain_message)]
    # The bytes are copies already.
    return list(_batches(waiting, lambda some: codec.encode(("messages", some))))


def save_state(
    owned: VpSet,
    stores: dict[str, Entries],
    items: list[Any],
    reports: list[tuple[int, int, bytes]],
) -> list[Block]:
    """Copies of all that a checkpoint holds of one peer, apart from its waiting messages."""
    blocks = [codec.encode(("owned", owned))]
    blocks += _batches(list(reports), lambda some: codec.encode(("reports", some)))
    blocks += map(_copied, encode_state(list(items), stores, "be saved"))
    return blocks


def restore(
    blocks: list[Block],
    add_entries: Callable[[str, Entries], None],
    waiting: FrameQueue[Frame],
    *,
    shared: bool,
) -> PartContents:
    """Decode and empty `blocks`. Store entries go to `add_entries`, and messages into `waiting`.

    `shared` says that the blocks are still part of a checkpoint, so the program gets copies.
    """
    contents = PartContents()
    blocks.reverse()
    while blocks:
        block = blocks.pop()
        match codec.decode(*(_copied(block) if shared else block)):
            case ("owned", VpSet() as owned):
                contents.owned = owned
            case ("reports", list(reports)):
                contents.reports += reports
            case ("items", list(items)):
                contents.items += items
            case ("store", str(name), list(entries)):
                add_entries(name, entries)
            case ("messages", list(messages)):
                for phase, dest, body, buffers in messages:
                    waiting.append(
                        Frame(USER, phase, dest, body, list(map(memory.copy_of, buffers)))
                    )
            case _:
                raise CheckpointError("a part of the checkpoint holds a block of an unknown kind")
    return contents


def plain_outcome(outcome: m.Outcome) -> tuple[Any, ...]:
    return plain_signature(outcome.signature), outcome.values, outcome.error, outcome.cut_short


def plain_signature(signature: m.Signature) -> tuple[str, bytes, str, int]:
    return signature.name, signature.digest, signature.arguments, signature.total


def _plain_message(frame: Frame) -> tuple[Any, ...]:
    return frame.phase, frame.dest, frame.body, [bytes(buffer) for buffer in frame.buffers]


def _batches(values: list[Any], encode: Callable[[list[Any]], Block]) -> Iterator[Block]:
    """Empty `values`, so that what has been encoded can be freed."""
    values.reverse()
    count = 1
    while values:
        block = encode([values.pop() for _ in range(min(count, len(values)))])
        fitting = count * _limits.PIECE_BYTES // size_bytes(block)
        count = max(1, min(fitting, 4 * count, _MOST_IN_A_BLOCK))
        yield block


def _encode_entries(store: str, need: str, entries: Entries) -> Block:
    try:
        return codec.encode(("store", store, entries))
    except NotSendableError:
        for vp, value in entries:
            try:
                codec.encode(value)
            except NotSendableError as error:
                raise NotSendableError(
                    f"the entry of store {store!r} at vp {vp} must {need}: {error}"
                ) from None
        raise


def _copied(block: Block) -> Block:
    return block[0], [memory.copy_of(buffer) for buffer in block[1]]
