"""Lets a checkpoint save a rank that is in mid-step: as it last was between steps, and its mail.

After a recovery the rank runs that step again. Its messages come in their first order, so wildcards
match as they did. What it had already sent is not sent again, but must be the same: the receivers
have acted on it.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec.fingerprint import fingerprint
from phoenix._codec.packed import pack, unpack
from phoenix.errors import NotSendableError, UsageError

# (receiver's world rank, or -1 for all; communicator; the numbers that tell its messages apart)
Key: TypeAlias = tuple[Any, ...]

_ENTRY_BYTES = 300


class Journal:
    def __init__(self, rank: int, anchor: tuple[Any, ...]) -> None:
        """`anchor` is the rank, as a sendable value. It is copied."""
        self.is_usable = True
        self.sent: dict[Key, bytes] = {}
        self.due: set[Key] = set()  # sent before the crash, and not yet repeated
        self.due_in_step = 0
        self._rank = rank
        self._anchor = pack(anchor)
        self._received: list[bytes] = []
        self._room_bytes = _limits.RANK_JOURNAL_BYTES
        self._has_missed = False

    def received(self, message: tuple[Any, ...]) -> None:
        if self.is_usable:
            try:
                self._received.append(pack(message))
            except NotSendableError:  # a registered type may decode to anything
                self.spoil()
            else:
                self._charge(len(self._received[-1]))

    def is_repeat(self, dest: int, message: tuple[Any, ...]) -> bool:
        """Note a message that is about to be sent. True: it has been sent already."""
        if not (self.is_usable or self.due):
            return False
        codec.encode(message)  # one that is refused takes no number
        key = dest, *message[: 3 if len(message) == 5 else 4]
        if key in self.due:
            if fingerprint(message) != self.sent[key]:
                raise self._diverged(f"it sent something else to {_whom(dest)}")
            self.due.remove(key)
            return True
        if self._has_missed:
            self.spoil()
        if self.is_usable:
            self.sent[key] = fingerprint(message)
            self._charge(0)
        return False

    def missed(self) -> None:
        """The rank has seen that a message had not come. Run again, it would find it there."""
        self._has_missed = True

    def spoil(self) -> None:
        """The step cannot be run again."""
        self.is_usable = False
        self._anchor, self._received = b"", []

    def check_repeated(self) -> None:
        if self.due:
            raise self._diverged(f"it left out a message to {_whom(min(self.due)[0])}")

    def export(self, step: int) -> tuple[Any, ...]:
        """The anchor's fields, and then what `resume` takes. The rank is now in `step`."""
        received = [unpack(message) for message in self._received]
        return *unpack(self._anchor), (received, self.sent, max(step, self.due_in_step))

    def resume(self, sent: dict[Key, bytes], step: int) -> None:
        self.sent, self.due, self.due_in_step = sent, set(sent), step

    def _charge(self, size_bytes: int) -> None:
        self._room_bytes -= size_bytes + _ENTRY_BYTES
        if self._room_bytes < 0:
            self.spoil()

    def _diverged(self, how: str) -> UsageError:
        return UsageError(
            f"rank {self._rank} ran a step again after a recovery, and {how}. It was saved in "
            "mid-step, as these ranks were never all between steps at once; make what it sends "
            "depend only on its attributes and messages (keep a seeded Generator in an attribute)"
        )


def _whom(dest: int) -> str:
    return "the other ranks" if dest < 0 else f"rank {dest}"
