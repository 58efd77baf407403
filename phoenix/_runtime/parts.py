"""A peer's state as blocks, each an encoded tuple, for a move or a checkpoint.

docs/design/checkpoint-format.md gives the layout. A move's blocks borrow the arrays of state that
the program has given up. A checkpoint's share no memory with the program, and never change, so any
thread may send or write them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec import memory
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import Manifest
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import USER, Frame
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import CheckpointError, NotSendableError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

Block: TypeAlias = tuple[bytes, Sequence[memoryview]]
Entries: TypeAlias = list[tuple[int, Any]]

# Encoding a block keeps other traffic waiting.
_MOST_IN_A_BLOCK = 1024


@dataclass
class ReplicaStore:
    """What a process keeps of checkpoints, from one generation to the next."""

    manifest: Manifest | None = None
    copies: dict[tuple[int, int], list[Block]] = field(default_factory=dict)  # by number and part
    on_disk: list[str] = field(default_factory=list)

    def keep_only(self, manifest: Manifest | None) -> None:
        self.manifest = manifest
        number = manifest.number if manifest else None
        self.copies = {key: blocks for key, blocks in self.copies.items() if key[0] == number}


@dataclass
class Contents:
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


def save_messages(peer: Peer) -> list[Block]:
    """Needs the network's lock."""
    waiting = peer.mailbox.ready.map(_plain_message) + peer.mailbox.parked.map(_plain_message)
    # The bytes are copies already.
    return list(_batches(waiting, lambda some: codec.encode(("messages", some))))


def save_state(peer: Peer, items: list[Any], reports: list[tuple[int, int, bytes]]) -> list[Block]:
    blocks = [codec.encode(("owned", peer.holdings.owned))]
    blocks += _batches(list(reports), lambda some: codec.encode(("reports", some)))
    stores = {name: list(shard.entries.items()) for name, shard in peer.shards.items()}
    blocks += map(_copied, encode_state(list(items), stores, "be saved"))
    return blocks


def restore(
    peer: Peer, blocks: list[Block], waiting: FrameQueue[Frame], *, shared: bool
) -> Contents:
    """Empty `blocks`: entries go on the shelves, and messages in `waiting`."""
    contents = Contents()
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
                peer.shards[name].add(entries)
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
