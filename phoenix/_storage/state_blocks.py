"""Encodes a peer's state as a list of blocks, and decodes it again, for a move or a checkpoint.

A block is one encoded tuple, such as `("store", name, entries)`. docs/design/checkpoint-format.md
lists the kinds.

The blocks of a move refer to the program's arrays without copying them, which is safe because the
program has given that state up. The blocks of a checkpoint are copies, which `unchanged_pieces.py`
makes. They share no memory with the program and never change, so any thread may send them or write
them to disk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec import buffer_pool
from phoenix._protocol import messages as m
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import TO_EACH, USER, Frame
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import CheckpointError, NotSendableError

Block: TypeAlias = tuple[bytes, Sequence[memoryview]]
Entries: TypeAlias = list[tuple[int, Any]]

# The most values in one block. Other traffic has to wait while a block is being encoded.
_MOST_IN_A_BLOCK = 1024


@dataclass
class PartContents:
    """What `restore` found in one peer's blocks, apart from store entries and messages."""

    owned: VpSet | None = None  # the vps that the peer owned; only a checkpoint records them
    items: list[Any] = field(default_factory=list)
    reports: list[tuple[int, int, bytes]] = field(default_factory=list)


def size_bytes(block: Block) -> int:
    return len(block[0]) + sum(map(len, block[1]))


def encode_state(items: list[Any], stores: dict[str, Entries], purpose: str) -> Iterator[Block]:
    """Yield blocks that encode a job-wide call's progress (`items`) and the stores' `entries`.

    Those lists are emptied on the way. `purpose` completes the error for an entry that cannot be
    encoded: "... must be saved".
    """
    yield from _batches(items, lambda batch: codec.encode(("items", batch)))
    for name, entries in stores.items():
        yield from _batches(entries, partial(_encode_entries, name, purpose))


def save_messages(*queues: FrameQueue[Frame]) -> list[Block]:
    """Return blocks with copies of the messages that wait in `queues`, for a checkpoint."""
    waiting = [message for queue in queues for message in queue.map(_plain_message)]
    # `_plain_message` has already copied the buffers, so these blocks need no further copy.
    return list(_batches(waiting, _encode_messages))


def save_state(
    owned: VpSet,
    stores: dict[str, Entries],
    items: list[Any],
    reports: list[tuple[int, int, bytes]],
) -> list[Block]:
    """Encode one peer's state for a checkpoint, without its messages. Arrays are not yet copied."""
    blocks = [codec.encode(("owned", owned))]
    blocks += _batches(list(reports), lambda batch: codec.encode(("reports", batch)))
    blocks += encode_state(list(items), stores, "be saved")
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
            case ("messages" | "messages and batches", list(messages)):
                for phase, dest, body, buffers in messages:
                    waiting.append(
                        Frame(USER, phase, dest, body, list(map(buffer_pool.copy_of, buffers)))
                    )
            case _:
                raise CheckpointError("a part of the checkpoint holds a block of an unknown kind")
    return contents


def plain_signature(signature: m.Signature) -> tuple[str, bytes, str, int]:
    return signature.name, signature.digest, signature.arguments, signature.total


def _plain_message(frame: Frame) -> tuple[Any, ...]:
    return frame.phase, frame.dest, frame.body, [bytes(buffer) for buffer in frame.buffers]


def _encode_messages(messages: list[Any]) -> Block:
    """Encode waiting messages.

    A block with a batch of `P_send_many` has a kind of its own. A release that knows no batches
    then refuses the checkpoint, where otherwise it would never deliver them.
    """
    has_batch = any(dest == TO_EACH for _, dest, _, _ in messages)
    return codec.encode(("messages and batches" if has_batch else "messages", messages))


def _batches(values: list[Any], encode: Callable[[list[Any]], Block]) -> Iterator[Block]:
    """Encode `values` in blocks of about `_limits.PIECE_BYTES` each.

    Sizes are not known before encoding, so the first block has one value, and the size of each
    block sets the count for the next. The list is emptied on the way, so that values can be freed
    as soon as they are encoded.
    """
    values.reverse()
    count = 1
    while values:
        block = encode([values.pop() for _ in range(min(count, len(values)))])
        fitting = count * _limits.PIECE_BYTES // size_bytes(block)
        count = max(1, min(fitting, 4 * count, _MOST_IN_A_BLOCK))
        yield block


def _encode_entries(store: str, purpose: str, entries: Entries) -> Block:
    """Encode some entries of a store. If that fails, find the entry at fault and name it.

    Each entry is an object graph of its own, so what is shared never depends on the batches.
    """
    with suppress(NotSendableError):
        return codec.encode(("store", store, entries), only_plain=True)
    try:
        return codec.encode(("store", store, [(vp, codec.Separate(each)) for vp, each in entries]))
    except NotSendableError:
        for vp, value in entries:
            try:
                codec.encode(value)
            except NotSendableError as error:
                raise NotSendableError(
                    f"the entry of store {store!r} at vp {vp} must {purpose}: {error}"
                ) from None
        raise


def _copied(block: Block) -> Block:
    return block[0], [buffer_pool.copy_of(buffer) for buffer in block[1]]
