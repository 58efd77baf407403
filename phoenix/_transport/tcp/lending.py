"""Lends links to a thread of the C extension, which moves their large frames without the GIL.

The progress thread must win the GIL back after each long system call, and a program that runs
Python keeps it waiting 5 ms each time. So at the end of its polls, it lends every link that is in
the middle of a large frame to a *transfer thread*. A loan holds the chunks that the link would
write next, and the buffer into which it would read. Meanwhile the poller does not watch the link.

The transfer thread holds no lock and changes none of Python's state. Whatever needs a lent link
first *recalls* the loans: it stops the transfer thread, which takes one short step at most and
never waits for the other peer, and has each link account for what was moved. A link is then just as
if it had moved those bytes itself. The program's own polls recall too, so a program that waits
moves its own bytes.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import accumulate, chain
from typing import Final, NamedTuple, Protocol

from phoenix import _limits, _native
from phoenix._transport.flat_frame import Piece
from phoenix._transport.framing import Decoder, Outbox
from phoenix._transport.poller import Poller
from phoenix._transport.reliable_stream import ReliableStream
from phoenix._transport.tcp.connection import NativeChannel

if _native.IS_COMPILED:
    from phoenix._native import _datapath

# Fewer bytes than this are not worth starting a thread for.
LEAST_LOAN_BYTES: Final = 128 * _limits.KIB


class Loan(NamedTuple):
    """What the transfer thread may do with one link."""

    channel: NativeChannel
    pieces: tuple[Piece, ...]  # to write
    chunk_ends: tuple[int, ...]  # for each chunk, the index of the piece after it
    gap: memoryview  # to fill, from the chunks of `lane`
    owed: int  # how many bytes come before the next chunk's head
    lane: int


class Carried(NamedTuple):
    """What the transfer thread has done with one link."""

    chunks_begun: int
    written_bytes: int
    received_bytes: int  # including heads and acks
    filled_bytes: int
    owed: int
    acknowledged: int  # the count in the latest ack, or 0


class LoanAccount:
    """Makes a link's loans from its parts, and afterwards tells those parts what was moved."""

    def __init__(self, stream: ReliableStream, outbox: Outbox, decoder: Decoder) -> None:
        self._stream, self._outbox, self._decoder = stream, outbox, decoder

    def writable_bytes(self) -> int:
        pieces = chain.from_iterable(self._outbox.upcoming())
        return self._stream.unwritten_bytes + sum(map(len, pieces))

    def make_loan(self, channel: NativeChannel) -> Loan:
        stream, outbox = self._stream, self._outbox
        if outbox.ack:
            stream.append([outbox.ack])
            outbox.ack = b""
        chunks = [chunk for chunk in (stream.unwritten, *outbox.upcoming()) if chunk]
        gap, owed, lane = self._decoder.lend()
        # The transfer thread sends no acks, so it must need Python before the other end runs out of
        # room.
        gap = gap[: _limits.UNACKNOWLEDGED_BYTES // 2]
        pieces, ends = tuple(chain.from_iterable(chunks)), tuple(accumulate(map(len, chunks)))
        return Loan(channel, pieces, ends, gap, owed, lane)

    def settle(self, carried: Carried, *, needs_acks: bool) -> None:
        """Raises ProtocolError, after settling all else, if the other end's ack is impossible."""
        stream, buffer = self._stream, self._stream.buffer
        stream.received += carried.received_bytes
        self._decoder.take_back(carried.filled_bytes, carried.owed)
        self._outbox.feed_upcoming(carried.chunks_begun - bool(stream.unwritten))
        written_bytes = buffer.sent - stream.unwritten_bytes + carried.written_bytes
        try:
            buffer.acknowledge(carried.acknowledged if needs_acks else written_bytes)
        finally:
            if carried.written_bytes:
                stream.advance(carried.written_bytes)


class Lendable(Protocol):
    """The part of a `TcpLink` that a loan calls, in the order of the calls."""

    def is_worth_lending(self) -> bool: ...

    def make_loan(self) -> Loan: ...

    def note_lent(self) -> None: ...

    def take_back(self, carried: Carried) -> None: ...

    def catch_up(self) -> None: ...

    def write_off(self) -> None: ...


class Lender:
    """Keeps the loans of one transport. Its callers hold the transport's lock."""

    def __init__(self, poller: Poller) -> None:
        self.candidates: set[Lendable] = set()  # links that were left with more to move
        self.thread: _datapath.TransferThread | None = None
        self._poller = poller
        self._lent: list[Lendable] = []
        self._returned: set[Lendable] = set()  # recalled, and yet to catch up in a poll

    def lend(self) -> None:
        """At the end of a poll, start a transfer thread for the candidates that are worth it."""
        if self.thread is not None and self.thread.needs_attention():
            return self.recall()  # this poll may have read the transfer thread's wake-up
        if self._returned or not _native.IS_COMPILED:
            return
        self.candidates = {link for link in self.candidates if link.is_worth_lending()}
        if not self.candidates:
            return
        if self.thread is not None:
            return self.recall()  # the next poll lends the old links and the new together
        links, self.candidates = list(self.candidates), set()
        loans = tuple(link.make_loan() for link in links)
        with suppress(OSError):  # the process can have no more threads or descriptors
            self.thread = _datapath.TransferThread(self._poller.wakeup_fd, loans)
            self._lent = links
            for link in links:
                link.note_lent()

    def recall(self) -> None:
        """Stop the transfer thread, if there is one, and give every link back."""
        if self.thread is None:
            return
        try:
            for link, outcome in zip(self._lent, self.thread.stop(), strict=True):
                link.take_back(Carried(*outcome))
                self._poller.call_soon(partial(self._catch_up, link))
                self._returned.add(link)
        except BaseException:
            # A signal handler has raised, and the accounting cannot be done a second time.
            self.thread.stop()
            for link in self._lent:
                if link not in self._returned:
                    link.write_off()
            raise
        finally:
            self.thread, self._lent = None, []

    def _catch_up(self, link: Lendable) -> None:
        self._returned.discard(link)
        link.catch_up()
