"""What waits to go on one link, and in which order. No sockets."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final
from weakref import WeakValueDictionary

from phoenix import _limits
from phoenix._codec.memory import copy_of
from phoenix._transport import framing
from phoenix._transport.frame import BULK, CONTROL, DATA, AnyFrame, Frame, Lane, size_bytes
from phoenix._transport.frame_queue import FRAME_OVERHEAD_BYTES, FrameQueue
from phoenix._transport.framing import Chunk, Piece
from phoenix._transport.retransmit import Ledger

# Smaller chunks are gathered into one write.
_BATCH_BYTES: Final = 64 * _limits.KIB


class QueuedSend:
    __slots__ = ("__weakref__", "_outbox", "awaited", "chunks", "cost_bytes", "written")

    def __init__(self, outbox: "Outbox") -> None:
        self.written = False
        self.awaited = False
        self.chunks: deque[Chunk] = deque()  # those not yet in the outbox's batch
        self.cost_bytes = 0
        self._outbox = outbox

    def detach(self) -> None:
        if not self.written:
            self.chunks = deque(map(_owned, self.chunks))
            self._outbox.own()


def _owned(pieces: list[Piece]) -> list[Piece]:
    return [piece if isinstance(piece, bytes) else copy_of(piece) for piece in pieces]


class _LaneQueue:
    """Parcels in memory, then frames on disk."""

    def __init__(self, outbox: "Outbox", lane: Lane) -> None:
        self._outbox, self._lane = outbox, lane
        self.pending_sends: deque[QueuedSend] = deque()
        self._cost_bytes = 0
        self._spilled: FrameQueue[AnyFrame] = FrameQueue(0)
        # By position in the order of spilling. A parcel that nobody holds needs no memory.
        self._spilled_parcels: WeakValueDictionary[int, QueuedSend] = WeakValueDictionary()
        self._unspilled = 0

    def put(self, frame: AnyFrame) -> QueuedSend:
        pending = QueuedSend(self._outbox)
        # The parcel in progress does not count, or one huge message would send the next to disk.
        waiting_bytes = (
            self._cost_bytes - self.pending_sends[0].cost_bytes if self.pending_sends else 0
        )
        if self._spilled or waiting_bytes >= _limits.QUEUE_MEMORY_BYTES:
            position = self._unspilled + len(self._spilled)
            self._spilled.append(frame)
            self._spilled_parcels[position] = pending
        else:
            self._load(pending, frame)
        return pending

    def take(self, finishing: list[QueuedSend]) -> Chunk:
        """The next chunk. If it is its parcel's last, the parcel is added to `finishing`."""
        pending = self.pending_sends[0]
        chunk = pending.chunks.popleft()
        if not pending.chunks:
            finishing.append(self.pending_sends.popleft())
            self._cost_bytes -= pending.cost_bytes
            if not self.pending_sends and self._spilled:
                frame = self._spilled.popleft()
                held = self._spilled_parcels.pop(self._unspilled, None)
                self._unspilled += 1
                self._load(held or QueuedSend(self._outbox), frame)
        return chunk

    def clear(self) -> list[QueuedSend]:
        dropped = [*self.pending_sends, *self._spilled_parcels.values()]
        self.pending_sends.clear()
        self._spilled_parcels.clear()
        self._spilled.close()
        return dropped

    def _load(self, pending: QueuedSend, frame: AnyFrame) -> None:
        pending.chunks.extend(framing.chunks(self._lane, frame, self._outbox.chunk_bytes))
        # A deque alone takes 600 bytes.
        pending.cost_bytes = size_bytes(frame) + 5 * FRAME_OVERHEAD_BYTES
        self._cost_bytes += pending.cost_bytes
        self.pending_sends.append(pending)


class Outbox:
    """Call `refill`, write a prefix of `batch`, and say how much with `advance`.

    Bytes enter the ledger as they enter the batch, so the batch is always the ledger's tail.
    """

    def __init__(self) -> None:
        self.batch: list[Piece] = []  # whole chunks, or the rest of them: nothing may cut in
        self.streams: deque[Iterator[Frame]] = deque()
        self.owes_notice = False  # an awaited parcel is written
        self.ledger = Ledger()
        self.chunk_bytes = framing.CHUNK_BYTES
        self.receipt = b""  # goes ahead of all else, even when the ledger is full
        # Parcels that are wholly with the kernel, and keep their buffers in the hope of a receipt.
        self.lingering: list[QueuedSend] = []
        self.is_worth_lingering: Callable[[int], bool] = lambda lent_bytes: False
        self._batch_bytes = 0
        self._is_batch_owned = False
        self._finishing: list[QueuedSend] = []  # written when the batch is
        self._lanes = [_LaneQueue(self, lane) for lane in (CONTROL, DATA, BULK)]
        self._turn: Lane = DATA

    def put(self, lane: Lane, frame: AnyFrame) -> QueuedSend:
        return self._lanes[lane].put(frame)

    def put_chunk(self, chunk: Chunk, written_bytes: int = 0) -> QueuedSend:
        """Queue the rest of a chunk that stands alone. The outbox must be empty."""
        pending = QueuedSend(self)
        self.batch, self._batch_bytes, self._finishing = chunk, sum(map(len, chunk)), [pending]
        self._is_batch_owned = False
        self.ledger.lend(chunk, self._batch_bytes)
        self.advance(written_bytes)
        return pending

    def rewind(self, received_bytes: int) -> None:
        """Go on, on a new connection, from what the other end has."""
        self.ledger.acknowledge(received_bytes)
        self.give_back()  # or the batch would still read buffers that are about to be given back
        self.batch, self._is_batch_owned = self.ledger.unacknowledged(), True
        self._batch_bytes = self.ledger.sent - received_bytes
        self.advance(0)

    @property
    def is_empty(self) -> bool:
        return not (self.batch or self.streams or any(lane.pending_sends for lane in self._lanes))

    def refill(self) -> bool:
        """Whether there is anything to write. Raises what a stream or the disk raises."""
        if not self.batch:
            if self.receipt:
                self._add([self.receipt])
                self.receipt = b""
            while self._batch_bytes < _BATCH_BYTES and len(self.batch) < framing.CHUNK_PIECES:
                queue = self._next_queue() if self.ledger.has_room else None
                if queue is None:
                    break
                if self.lingering:
                    self.give_back()
                self._add(queue.take(self._finishing))
        return bool(self.batch)

    def advance(self, count: int) -> None:
        self._batch_bytes -= count
        if not self._batch_bytes:
            self.batch = []
            if self._finishing:
                self.lingering += self._finishing
                self._finishing.clear()
                if not (self.is_empty and self.is_worth_lingering(self.ledger.lent_bytes)):
                    self.give_back()
            return
        whole = 0
        while count >= len(self.batch[whole]):
            count -= len(self.batch[whole])
            whole += 1
        self.batch[: whole + 1] = [memoryview(self.batch[whole])[count:]]

    def own(self) -> None:
        """Copy whatever the batch and the ledger have borrowed."""
        if not self._is_batch_owned:
            self.batch, self._is_batch_owned = _owned(self.batch), True
        self.ledger.own()

    def give_back(self) -> None:
        self.ledger.own()
        self._finish(self.lingering)

    def clear(self) -> None:
        """Drop everything. Its parcels count as written."""
        self.batch, self._batch_bytes = [], 0
        self.ledger.acknowledge(self.ledger.sent)
        self.streams.clear()
        self._finish(self.lingering)
        self._finish(self._finishing)
        for queue in self._lanes:
            self._finish(queue.clear())

    def _add(self, chunk: Chunk) -> None:
        length = sum(map(len, chunk))
        self.batch += chunk
        self._batch_bytes += length
        self._is_batch_owned = False
        self.ledger.lend(chunk, length)

    def _finish(self, pending_sends: list[QueuedSend]) -> None:
        for pending in pending_sends:
            pending.written = True
            pending.chunks.clear()
            self.owes_notice |= pending.awaited
        pending_sends.clear()

    def _next_queue(self) -> _LaneQueue | None:
        control, data, bulk = self._lanes
        # Before looking at the control lane, since drawing a frame may send on it.
        if self.streams and not bulk.pending_sends:
            self._draw()
        if control.pending_sends:
            return control
        if data.pending_sends and bulk.pending_sends:
            self._turn = DATA + BULK - self._turn
            return self._lanes[self._turn]
        return data if data.pending_sends else bulk if bulk.pending_sends else None

    def _draw(self) -> None:
        while self.streams:
            frame = next(self.streams[0], None)
            if frame is not None:
                self.put(BULK, frame)
                return
            if self.streams:
                self.streams.popleft()
