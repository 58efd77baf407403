"""Receives, and the mailbox that matches them with messages.

Sources are world ranks here, since a message may come before its communicator is made. A message
waits as one of these sendable values, so that the depot can put it on disk:

    bytes, or an array of them    the whole of it
    (bytes, array, ...)           a pickle and its out-of-band arrays
    (number, size)                an offer, whose bytes are with its sender
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from phoenix._comm.matching import ANY, Letter, Mailbox, Pattern
from phoenix._comm.spill_store import SpillStore
from phoenix.mpi._data import pickling
from phoenix.mpi._data.buffers import Span
from phoenix.mpi._engine.activity import Activity
from phoenix.mpi._objects.errors import ERR_TRUNCATE, MPIError
from phoenix.mpi._objects.status import Status

if TYPE_CHECKING:
    from phoenix.mpi._engine.context import Context

Sink: TypeAlias = memoryview | Span

UNLIMITED = sys.maxsize  # the room for an object
_UNMATCHED_IN_REPORT = 3


class Inbox(Mailbox):
    """These ranks never move, so messages come in order and need no numbers."""

    def __init__(self, spill_store: SpillStore) -> None:
        super().__init__(spill_store)
        self.matched: Receive | None = None

    def arrive(self, source: int, tag: int, value: Any) -> None:
        watchers = self.watchers
        if watchers:
            first: Any = watchers[0]
            if first.source == source and (first.tag is ANY or first.tag == tag):
                del watchers[0]  # the usual case, without the general way's calls
                first.take(source, tag, value)
                return
        self._offer(source, tag, value)
        receive = self.matched
        if receive is not None:
            self.matched = None
            receive.take(source, tag, value)

    def expect(self, receive: Any) -> None:
        letter = self.find(receive.source, receive.tag, True) if self._unmatched else None
        if letter is None:
            self.watchers.append(receive)
        else:
            receive.take(letter[1], letter[2], letter[3])

    def withdraw(self, receive: Any) -> bool:
        """Say whether the receive was still unmatched."""
        if was_waiting := receive in self.watchers:
            self.watchers.remove(receive)
        return was_waiting

    def value_of(self, letter: Letter) -> Any:
        """Of a letter that was found and not taken."""
        return self._spill_store.peek(letter[3])


def size_of(value: Any) -> int:
    if type(value) is not tuple:
        return len(value)
    return value[1] if type(value[0]) is int else pickling.size_in_one_piece(value)


def awaited(context: Context, source: Pattern, tag: Pattern) -> str:
    whom = "any rank" if source is ANY else f"rank {source}"
    text = f"for a message from {whom}, {'any tag' if tag is ANY else f'tag {tag}'}{context.where}"
    letters = context.inbox.unmatched()[:_UNMATCHED_IN_REPORT]
    if not letters:
        return text
    shown = "; ".join(f"rank {sender}, tag {other}" for _, sender, other, _ in letters)
    return f"{text} ({context.inbox.count_unmatched()} unmatched, from {shown})"


class Receive(Activity):
    """Into `sink`, or of an object if that is None. `source` and `tag` become the message's.

    To the mailbox it is a `Watcher`, and that one's signal.
    """

    claims = takes = True
    claimed: Letter | None = None
    is_cancelled = False
    value: Any = None

    def __init__(
        self, context: Context, source: Pattern, tag: Pattern, sink: Sink | None, room: int
    ) -> None:
        self.context = context
        self.source = source
        self.tag = tag
        self.sink = sink
        self.room = room
        self.size = 0
        self.done = False

    @property
    def signal(self) -> Receive:
        return self

    def set(self) -> None:
        self.context.inbox.matched = self

    def take(self, source: int, tag: int, value: Any) -> None:
        self.source = source
        self.tag = tag
        if type(value) is not tuple:
            self.size = size = len(value)
            sink = self.sink
            if type(sink) is memoryview and size <= self.room:
                sink[:size] = value
                self.done = True
                return
        elif type(value[0]) is int:
            self.size = value[1]
            self.context.engine.rendezvous.accept(source, value[0], self)
            return
        else:
            value = value if self.sink is None else pickling.in_one_piece(value)
            self.size = size_of(value)
        self.fill(value)

    def fill(self, value: Any) -> None:
        sink = self.sink
        if sink is None:
            self.value = value
        elif isinstance(sink, memoryview):
            sink[: len(value)] = value[: self.room]
        else:
            sink.write(memoryview(value)[: self.room])
        self.done = True

    def is_done(self) -> bool:
        return self.done

    def why(self) -> str:
        return awaited(self.context, self.source, self.tag)

    def cancel(self) -> None:
        if self.context.inbox.withdraw(self):
            self.done = self.is_cancelled = True

    def describe(self, status: Status) -> None:
        if self.is_cancelled:
            status._fill(is_cancelled=True)
        else:
            assert isinstance(self.source, int) and isinstance(self.tag, int)
            status._fill(self.context.ranks[self.source], self.tag, self.size)

    def result(self) -> Any:
        if self.size > self.room:
            assert isinstance(self.source, int)
            raise MPIError(
                ERR_TRUNCATE,
                f"rank {self.context.ranks[self.source]} sent {self.size:,} bytes with tag "
                f"{self.tag}, and the receive has room for {self.room:,}; give it a larger buffer",
            )
        return pickling.unpack(self.value) if self.size and self.sink is None else None


class Match(Receive):
    """A matched probe: takes a message as it is, for a later receive."""

    def __init__(self, context: Context, source: Pattern, tag: Pattern) -> None:
        super().__init__(context, source, tag, None, 0)

    def take(self, source: int, tag: int, value: Any) -> None:
        self.source, self.tag, self.size = source, tag, size_of(value)
        self.fill(value)

    def result(self) -> None:
        pass
