"""The result log: the outcomes of the job-wide calls that have finished, by number.

Every peer keeps a log. A peer that joins late, or that restarts `main` after a crash, catches up by
replay: each job-wide call returns its logged outcome and does no work.

A loop that is marked with `phoenix.steps` adds *snapshots* of its state, and a replay jumps to the
latest. As in Raft's log compaction, the *stretch* of the log from one snapshot of a loop to the
next is then dropped, with the snapshots of any inner loops. Two kinds of reader can keep a stretch:

- A recovery replays up to the call of its checkpoint. It needs the stretch up to that call.
- A joiner that has fetched the log up to some call must finish the iteration that it is in. It
  needs the whole stretch.

Peers take snapshots at different iterations, so their logs differ. Each is complete by itself.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from phoenix import _limits
from phoenix._protocol.messages import LogEntry, LoopSnapshot, Outcome
from phoenix._storage.spill_table import SpillTable

_ENTRY_OVERHEAD_BYTES = 500
_call_of = attrgetter("call")


def size_bytes(entry: Outcome | LoopSnapshot) -> int:
    """Estimate how much memory an entry takes, including Python's overhead for its objects."""
    if isinstance(entry, LoopSnapshot):
        return _ENTRY_OVERHEAD_BYTES + len(entry.state)
    return _ENTRY_OVERHEAD_BYTES + sum(len(value) + 50 for value in entry.values)


class _Stretch(NamedTuple):
    """The calls from `first` up to `end`, which a snapshot of `loop` at `end` has superseded."""

    loop: int
    first: int
    end: int


class ResultLog:
    """The outcomes and the snapshots. Each kind spills to disk past `memory_bytes`."""

    def __init__(self, memory_bytes: int = _limits.RECORD_MEMORY_BYTES) -> None:
        self.length = 0  # how many calls have finished, whether or not their outcomes are kept
        self.call_being_written: int | None = None  # of the checkpoint that is going to disk
        self.fetched_by_joiners: dict[int, int] = {}  # by joiner, the length of its own log
        self._outcomes = SpillTable[Outcome](memory_bytes, size_bytes)
        self._last: Outcome | None = None  # cached, because the program is about to read it
        # The snapshots in the order of their `position`, without their states.
        self._snapshots: list[LoopSnapshot] = []
        self._latest: dict[int, LoopSnapshot] = {}  # by loop
        self._states = SpillTable[bytes](memory_bytes, len)
        self._state_numbers: dict[tuple[int, int], int] = {}  # by position
        self._snapshots_added = 0
        self._superseded: list[_Stretch] = []  # not yet dropped, or only in part

    def __contains__(self, call: int) -> bool:
        return call in self._outcomes

    def __getitem__(self, call: int) -> Outcome:
        if call == self.length - 1 and self._last is not None:
            return self._last
        return self._outcomes[call]

    @property
    def disk_bytes(self) -> int:
        return self._outcomes.disk_bytes + self._states.disk_bytes

    @property
    def last_position(self) -> tuple[int, int]:
        """The `position` of the newest snapshot of any loop, or (0, 0)."""
        return self._snapshots[-1].position if self._snapshots else (0, 0)

    def latest_iteration(self, loop: int) -> int:
        """The iteration of a loop's newest snapshot, or 0 if it has none."""
        return self._latest[loop].iteration if loop in self._latest else 0

    def latest_snapshot(self, loop: int) -> LoopSnapshot:
        return self.with_state(self._latest[loop])

    def with_state(self, snapshot: LoopSnapshot) -> LoopSnapshot:
        return replace(snapshot, state=self._states[self._state_numbers[snapshot.position]])

    # Adding.

    def append(self, outcome: Outcome) -> None:
        self._outcomes.add(self.length, outcome)
        self._last = outcome
        self.length += 1

    def add_snapshot(self, snapshot: LoopSnapshot) -> None:
        """Add a snapshot, unless the log has one that is as new. `compact` drops what it covers."""
        if snapshot.position <= self.last_position:
            return
        self._snapshots_added += 1
        self._states.add(self._snapshots_added, snapshot.state)
        self._state_numbers[snapshot.position] = self._snapshots_added
        before = self._latest.get(snapshot.loop)
        first = snapshot.first_call if before is None else before.call
        self._superseded.append(_Stretch(snapshot.loop, first, snapshot.call))
        self._latest[snapshot.loop] = snapshot = replace(snapshot, state=b"")
        self._snapshots.append(snapshot)
        if snapshot.call > self.length:
            self.length, self._last = snapshot.call, None

    def extend(self, entries: list[LogEntry]) -> None:
        """Add entries from another log, which come after all of this log's."""
        for call, entry in entries:
            if isinstance(entry, LoopSnapshot):
                self.add_snapshot(entry)
            else:
                self.length = call
                self.append(entry)

    # Reading.

    def batch(self, first: int, known_position: tuple[int, int]) -> tuple[list[LogEntry], bool]:
        """Return about one message's worth of entries for a joiner, and whether that is all.

        The joiner has the outcomes before the call `first`, and the snapshots to `known_position`.
        """
        newer = self._snapshots[bisect_left(self._snapshots, first, key=_call_of) :]
        snapshots = [(each.call, each) for each in newer if each.position > known_position]
        outcomes = ((call, None) for call in self._outcomes.numbers_from(first))
        entries: list[LogEntry] = []
        free_bytes = _limits.RECORD_BATCH_BYTES
        for call, snapshot in heapq.merge(snapshots, outcomes, key=lambda entry: entry[0]):
            if free_bytes <= 0:
                return entries, False
            entries.append((call, self[call] if snapshot is None else self.with_state(snapshot)))
            free_bytes -= size_bytes(entries[-1][1])
        return entries, True

    def replay_path(self, first: int, end: int) -> list[range | LoopSnapshot]:
        """What a replay uses on its way from the call `first` to the call `end`, in order.

        The path has ranges of calls, and the snapshots by which the replay jumps between them. A
        snapshot comes without its state, which `with_state` adds. The path begins before `first`
        if that call is one that a snapshot jumps over.
        """
        path: list[range | LoopSnapshot] = []
        while (index := bisect_right(self._snapshots, end, key=_call_of)) and (
            snapshot := self._snapshots[index - 1]
        ).call > first:
            path += range(snapshot.call, end), snapshot
            end = snapshot.first_call
        return [each for each in [range(first, end), *reversed(path)] if each]

    # Dropping.

    def compact(self, checkpoint_calls: Collection[int]) -> None:
        """Drop the stretches that snapshots have superseded, as far as no reader needs them."""
        ends = [*checkpoint_calls, self.call_being_written]
        kept = []
        for stretch in self._superseded:
            loop, first, end = stretch
            needed_to = [call for call in ends if call is not None and first <= call < end]
            if any(first <= call < end for call in self.fetched_by_joiners.values()):
                kept.append(stretch)
            elif needed_to:
                self._outcomes.drop(max(needed_to), end)
                kept.append(stretch)
            else:
                self._outcomes.drop(first, end)
                self._drop_snapshots((first, -loop), (end, -loop), loop)
        self._superseded = kept

    def truncate(self, length: int) -> None:
        """Go back to just before the call `length`, when the job rolls back to a checkpoint."""
        assert length <= self.length
        self._outcomes.drop(length, self.length)
        self._drop_snapshots((length, 1), (self.length, 1), 0)
        self._latest = {snapshot.loop: snapshot for snapshot in self._snapshots}
        self._superseded = [stretch for stretch in self._superseded if stretch.end <= length]
        self.length, self._last = length, None
        self.call_being_written, self.fetched_by_joiners = None, {}

    def close(self) -> None:
        self._outcomes.close()
        self._states.close()

    def _drop_snapshots(self, first: tuple[int, int], end: tuple[int, int], loop: int) -> None:
        """Drop the snapshots from the position `first` up to `end`, of `loop` and later loops."""
        snapshots, position = self._snapshots, attrgetter("position")
        within = slice(*(bisect_left(snapshots, each, key=position) for each in (first, end)))
        dropped = [snapshot for snapshot in snapshots[within] if snapshot.loop >= loop]
        snapshots[within] = [snapshot for snapshot in snapshots[within] if snapshot.loop < loop]
        for snapshot in dropped:
            number = self._state_numbers.pop(snapshot.position)
            self._states.drop(number, number + 1)
            if self._latest.get(snapshot.loop) is snapshot:
                del self._latest[snapshot.loop]
