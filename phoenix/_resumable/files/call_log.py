"""Records the outcomes of a rank's calls, so that a replay can be given the same ones.

Outcomes are kept in order for each key, which is an operation and its paths. So a replay still
finds its answers when it makes a few calls more or fewer than the first run did.
"""

from collections.abc import Callable
from typing import Any, Final

MOST_ENTRIES: Final = 20_000  # of changes, and as many again of other calls
MOST_BYTES: Final = 8 << 20  # likewise
FILE_BYTES: Final = 1 << 20  # a larger file's contents are not recorded
CONTENT_BYTES: Final = 4 << 20  # nor are any, once this much has been read

UNKNOWN: Final = object()


class CallRecorder:
    """The log being written. When full it keeps its earliest entries, which are set-up's."""

    def __init__(self, place: Callable[[], str]) -> None:
        self.first_loss: str | None = None  # the place of the first change that found no room
        self.lost_read: str | None = None  # describes the first read of MPI-IO's that found none
        self.content_room = CONTENT_BYTES
        self._place = place
        self._calls: dict[str, list[list[Any]]] = {}
        self._entries, self._bytes = [0, 0], [0, 0]  # indexed by `is_change`

    def has_room(self, is_change: bool) -> bool:
        return self._entries[is_change] < MOST_ENTRIES and self._bytes[is_change] < MOST_BYTES

    def count(self, key: str) -> int:
        return len(self._calls.get(key, ()))

    def record(self, key: str, call: Callable[[], Any], *, is_change: bool) -> Any:
        """Make a call, and record its result or its OSError."""
        try:
            result = call()
        except OSError as error:
            self._add(key, [error.errno or 0, error.strerror or str(error)], is_change)
            raise
        self._add(key, [None, result], is_change)
        return result

    def as_plain(self) -> dict[str, Any]:
        calls = {key: [run[:] for run in runs] for key, runs in list(self._calls.items())}
        return {"format": 1, "calls": calls, "is_whole": self.has_room(False)}

    def _add(self, key: str, outcome: list[Any], is_change: bool) -> None:
        runs = self._calls.get(key)
        if not self.has_room(is_change):
            if is_change:
                self.first_loss = self.first_loss or self._place()
        elif runs and runs[-1][1:] == outcome:
            runs[-1][0] += 1
        else:
            self._entries[is_change] += 1
            self._bytes[is_change] += _size(outcome[1]) + (0 if runs else len(key))
            if self._bytes[is_change] < 2 * MOST_BYTES:
                self._calls.setdefault(key, []).append([1, *outcome])
            elif is_change:
                self.first_loss = self.first_loss or self._place()


class CallPlayer:
    """A log being replayed."""

    def __init__(self, log: Any) -> None:
        self._calls = log["calls"] if log else {}
        self.is_whole = bool(log and log["is_whole"])
        self._positions: dict[str, tuple[int, int]] = {}

    def answer(self, key: str, *, may_repeat: bool = False) -> Any:
        """Return the next result for `key`, raise its error, or return UNKNOWN if there is none."""
        runs = self._calls.get(key, ())
        index, used = self._positions.get(key, (0, 0))
        if index < len(runs):
            count, number, result = runs[index]
            self._positions[key] = (index + 1, 0) if used + 1 == count else (index, used + 1)
        elif runs and may_repeat:
            _, number, result = runs[-1]
        else:
            return UNKNOWN
        if number is not None:
            raise OSError(number, result)
        return result


def _size(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + 4 * len(value)
    return sum(map(_size, value)) if isinstance(value, list) else 4
