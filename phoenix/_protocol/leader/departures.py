"""The lead's account of leavers: who has been dismissed, and whose last frames have arrived.

A leaver's farewell names every peer that it has sent to, and each of those reports the flush that
follows its data. The farewell and the reports may reach the lead in any order.
"""

from collections.abc import Set
from dataclasses import dataclass, field


@dataclass
class Departures:
    dismissed: set[int] = field(default_factory=set)
    receivers: dict[int, set[int]] = field(default_factory=dict)  # by leaver that said farewell
    flushed: dict[int, set[int]] = field(default_factory=dict)  # by leaver, who has all it sent

    def note_farewell(self, leaver: int, receivers: list[int]) -> None:
        self.receivers[leaver] = set(receivers)

    def note_flush(self, leaver: int, receiver: int) -> None:
        self.flushed.setdefault(leaver, set()).add(receiver)

    def next_to_go(self, members: Set[int]) -> int | None:
        """A leaver of which nothing is still on its way to any of `members`."""
        for leaver, receivers in self.receivers.items():
            if receivers & members <= self.flushed.get(leaver, set()):
                return leaver
        return None

    def forget(self, leaver: int) -> None:
        self.dismissed.discard(leaver)
        del self.receivers[leaver]
        self.flushed.pop(leaver, None)
