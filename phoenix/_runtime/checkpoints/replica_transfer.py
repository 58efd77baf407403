"""Copies the parts of a checkpoint between peers, in a way that survives a lack of memory.

A transport cannot skip a frame, so a link ends if there is no memory for one. A part therefore
travels as a run of small frames, and the receiver allocates the large buffers itself. If either end
runs out of memory, the receiver tells the leader, and the link and the job go on.

A piece that the part shares with the last checkpoint (see `_storage/unchanged_pieces.py`) is not
sent if the receiver has it too. The new replica then shares it in the same way.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from phoenix._codec import buffer_pool
from phoenix._limits import KIB, MIB
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol.replica_store import ReplicaStore
from phoenix._runtime.dispatcher import Dispatcher, message_frame
from phoenix._storage.state_blocks import Block
from phoenix._storage.unchanged_pieces import Piece, pieces_of
from phoenix._transport.frame import REPLICA, Frame

# A frame of this size comes from the heap, and not from one of the buffer pool's large mappings.
_FRAME_BYTES = 192 * KIB
# A checkpoint must leave this much memory for the links, which cannot do without it.
_RESERVE_BYTES = 40 * MIB


def check_room(size_bytes: int = 0) -> None:
    """Raise MemoryError unless `size_bytes` more can be allocated, with a reserve left over."""
    buffer_pool.huge_pages(size_bytes + _RESERVE_BYTES).close()


class ReplicaTransfer:
    """Sends the replicas that the leader orders, and stores those that other peers send."""

    def __init__(self, replicas: ReplicaStore, dispatcher: Dispatcher) -> None:
        self._replicas, self._dispatcher = replicas, dispatcher
        self._incoming: dict[int, _IncomingReplica] = {}  # by sender
        dispatcher.on(c.SendReplica, self._on_order)
        dispatcher.on(c.ReplicaHeader, self._on_header)
        dispatcher.on(REPLICA, self._on_frame)
        dispatcher.on(c.ReplicaCutShort, self._on_cut_short)

    def _on_order(self, _: int, order: c.SendReplica) -> None:
        replicas = self._replicas
        base = replicas.manifest.number if replicas.manifest else 0
        known = self._pieces_in(base, order.shared_parts)
        sizes, unknown = _describe(replicas.copies[order.number, order.part], known)
        header = c.ReplicaHeader(order.number, order.part, sizes, base, order.shared_parts)
        self._dispatcher.stream(order.to, _frames(header, unknown))

    def _pieces_in(self, number: int, parts: list[int]) -> list[Piece]:
        return [piece for part in parts for piece in pieces_of(self._replicas.copies[number, part])]

    def _on_header(self, sender: int, header: c.ReplicaHeader) -> None:
        try:
            known = self._pieces_in(header.base, header.shared_parts)
            self._incoming[sender] = _IncomingReplica(header, known)
        except MemoryError:
            self._dispatcher.request(c.ReplicaFailed(header.number, header.part))

    def _on_frame(self, sender: int, frame: Frame) -> None:
        if (incoming := self._incoming.get(sender)) is None:
            return  # this replica has already failed
        number, part = incoming.header.number, incoming.header.part
        try:
            is_whole = incoming.add(frame.body)
        except MemoryError:
            self._on_cut_short(sender, c.ReplicaCutShort())
            return
        if is_whole:
            del self._incoming[sender]
            self._replicas.add(number, part, incoming.blocks)
            self._dispatcher.request(c.ReplicaStored(number, part))

    def _on_cut_short(self, sender: int, _: c.ReplicaCutShort) -> None:
        if (incoming := self._incoming.pop(sender, None)) is not None:
            self._dispatcher.request(c.ReplicaFailed(incoming.header.number, incoming.header.part))


class _IncomingReplica:
    """Rebuilds a part's blocks from its frames. Both methods may raise MemoryError."""

    def __init__(self, header: c.ReplicaHeader, known: list[Piece]) -> None:
        check_room(sum(size for sizes in header.pieces for size in sizes if size > 0))
        self.header = header
        self.blocks: list[Block] = []
        self._gaps = _gaps(header.pieces, known, self.blocks)
        self._gap = next(self._gaps)  # what is still empty of the buffer that is being filled

    def add(self, data: bytes) -> bool:
        """Copy in the next frame's bytes, and return whether the replica is now whole."""
        rest = memoryview(data)
        while len(rest) >= len(self._gap):
            self._gap[:], rest = rest[: len(self._gap)], rest[len(self._gap) :]
            if (gap := next(self._gaps, None)) is None:
                return True
            self._gap = gap
        self._gap[: len(rest)] = rest
        self._gap = self._gap[len(rest) :]
        return False


def _gaps(sizes: list[list[int]], known: list[Piece], blocks: list[Block]) -> Iterator[memoryview]:
    """Yield an empty buffer for each new piece, and append each block to `blocks` once it is full.

    `sizes` is as in `ReplicaHeader.pieces`.
    """
    for block_sizes in sizes:
        pieces: list[Any] = []
        for size in block_sizes:
            pieces.append(known[~size] if size < 0 else buffer_pool.allocate(size))
            if size >= 0:
                yield pieces[-1]
        blocks.append((bytes(pieces[0]), pieces[1:]))


def _describe(blocks: list[Block], known: list[Piece]) -> tuple[list[list[int]], list[Piece]]:
    """Return `ReplicaHeader.pieces` for `blocks`, and those pieces that are not among `known`."""
    marks = {id(piece): ~index for index, piece in enumerate(known)}
    sizes = [[marks.get(id(piece), len(piece)) for piece in pieces_of([each])] for each in blocks]
    return sizes, [piece for piece in pieces_of(blocks) if id(piece) not in marks]


def _frames(header: c.ReplicaHeader, pieces: list[Piece]) -> Iterator[Frame]:
    yield message_frame(header)
    try:
        for data in _cut(pieces):
            yield Frame(REPLICA, 0, 0, data)
    except MemoryError:
        yield message_frame(c.ReplicaCutShort())


def _cut(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Cut `pieces`, taken as one run of bytes, into frames of equal size."""
    taken: list[memoryview] = []
    room = _FRAME_BYTES
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*taken, rest[:room]])
            taken, rest, room = [], rest[room:], _FRAME_BYTES
        taken.append(rest)
        room -= len(rest)
    if room < _FRAME_BYTES:
        yield b"".join(taken)
