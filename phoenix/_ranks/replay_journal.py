"""Lets a checkpoint save a rank that is in mid-step, by the technique called message logging.

A journal holds the rank as it was at its last step boundary, the messages that it has received
since, and a digest of each message that it has sent. After a recovery the rank runs that step
again. Its messages come in their first order, so wildcards match as they did. What it had already
sent is not sent again, but must be the same, because the receivers have acted on it.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.deep_fingerprint import deep_fingerprint
from phoenix._codec.fingerprint import fingerprint
from phoenix._codec.packed_value import pack, unpack
from phoenix._comm.async_driver import ALL_RANKS, COLLECTIVE, POINT_TO_POINT, RankMessage
from phoenix.errors import NotSendableError, UsageError

# Identifies a sent message: the receiver's world rank or ALL_RANKS, and then the message's fields
# from its context id to its sequence number.
MessageKey: TypeAlias = tuple[Any, ...]

_BYTES_PER_ENTRY = 300

# Checkpoint format 1 stores and digests a message without its first field, the kind. That leaves:
#   POINT_TO_POINT  (context id, source, sequence, tag, value)
#   COLLECTIVE      (context id, collective, source, sequence, signature, plan, value)
# The fields up to and including `sequence` identify the message. This is their number, by kind.
_KEY_FIELDS = {POINT_TO_POINT: 3, COLLECTIVE: 4}
# The two forms differ in length, so a stored message's length tells which kind it was.
_KIND_BY_STORED_FIELDS = {5: POINT_TO_POINT, 7: COLLECTIVE}


class Journal:
    """A rank's state at a step boundary and its messages since, from which it can be replayed.

    The rank's driver records the messages here, as its `MessageLog`.
    """

    def __init__(self, rank: int, start: tuple[Any, ...]) -> None:
        """`start` has the fields of the `SavedRank` at the boundary where the log begins.

        It is copied.
        """
        self.is_usable = True
        self.sent: dict[MessageKey, bytes] = {}
        self.due: set[MessageKey] = set()  # sent before the crash, and not yet repeated
        self.due_in_step = 0  # by the end of this step, all of those must have been repeated
        self._rank = rank
        self._start = pack(start)
        self._received: list[bytes | RankMessage] = []  # packed, unless that is needless
        self._room_bytes = _limits.RANK_JOURNAL_BYTES
        self._has_missed = False

    def received(self, message: RankMessage) -> None:
        if self.is_usable and message[0] == COLLECTIVE and _is_only_bytes(message):
            # Bytes cannot change, so the ranks of a peer can share those that were sent to all.
            self._received.append(message[1:])
            self._charge(len(message[-1]))
        elif self.is_usable:
            try:
                self._received.append(pack(message[1:]))
            except (NotSendableError, MemoryError):
                # A registered type may decode to anything, and the copy may not fit.
                self.invalidate()
            else:
                self._charge(len(self._received[-1]))

    def is_repeat(self, dest: int, message: RankMessage) -> bool:
        """Log a message that is about to be sent. Return True if it was sent before the crash.

        Raises UsageError if the message that was sent in its place then was different.
        """
        if not (self.is_usable or self.due):
            return False
        kind, stored = message[0], message[1:]
        codec.encode(stored)  # raises for an unsendable value, which must not be logged
        key = dest, *stored[: _KEY_FIELDS[kind]]
        if key in self.due:
            # The first release stored the plain `fingerprint` of every message.
            before = self.sent[key]
            if before != deep_fingerprint(stored) and before != fingerprint(stored):
                raise self._diverged(f"it sent something else to {_whom(dest)}")
            self.due.remove(key)
            return True
        if self._has_missed:
            self.invalidate()
        if self.is_usable:
            self.sent[key] = deep_fingerprint(stored)
            self._charge(0)
        return False

    def missed(self) -> None:
        """Note that the rank polled for a message in vain, or cancelled a wait for one.

        In a replay the message might be there, so any later send makes the journal unusable.
        """
        self._has_missed = True

    def invalidate(self) -> None:
        """Note that the step cannot be run again, and free the journal's memory."""
        self.is_usable = False
        self._start, self._received = b"", []

    def check_repeated(self) -> None:
        """Raise unless the replay has repeated every message that was sent before the crash."""
        if self.due:
            raise self._diverged(f"it left out a message to {_whom(min(self.due)[0])}")

    def export(self, step: int) -> tuple[Any, ...]:
        """The fields of a `SavedRank` for a rank that is now in step number `step`."""
        received = [unpack(each) if isinstance(each, bytes) else each for each in self._received]
        return *unpack(self._start), (received, self.sent, max(step, self.due_in_step))

    def replay(self, saved: tuple[Any, ...]) -> list[RankMessage]:
        """Prepare to run a saved step again, and return the messages that it had received.

        The caller delivers those again. The messages that the step had sent become `due`: the rank
        must produce each of them again.
        """
        received, self.sent, self.due_in_step = saved
        self.due = set(self.sent)
        return [(_KIND_BY_STORED_FIELDS[len(stored)], *stored) for stored in received]

    def _charge(self, size_bytes: int) -> None:
        self._room_bytes -= size_bytes + _BYTES_PER_ENTRY
        if self._room_bytes < 0:
            self.invalidate()

    def _diverged(self, how: str) -> UsageError:
        return UsageError(
            f"rank {self._rank} ran a step again after a recovery, and {how}. It was saved in "
            "mid-step, as these ranks were never all between steps at once; make what it sends "
            "depend only on its attributes and messages (keep a seeded Generator in an attribute)"
        )


def _is_only_bytes(message: RankMessage) -> bool:
    """Whether a collective's message has bytes as its value, and no plan."""
    return type(message[-1]) is bytes and message[-2] is None


def _whom(dest: int) -> str:
    return "the other ranks" if dest == ALL_RANKS else f"rank {dest}"
