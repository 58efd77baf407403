"""Lets the leader tell when a leaver can exit without losing any message that it has sent.

This is a flush protocol. After its last message, the leaver sends a FlushMarker to every peer that
it has ever sent to, and lists those peers to the leader in LeaverFinished. Links are FIFO, so a
peer that receives the marker has everything else too, and tells the leader so with FlushAck. The
list and the acknowledgements may reach the leader in any order.
"""

from collections.abc import Set
from dataclasses import dataclass, field


@dataclass
class DepartureTracker:
    """The leader's record of how far each leaver has got with flushing its links."""

    dismissed: set[int] = field(default_factory=set)  # leavers that were sent LeaveGranted
    # For each leaver that has finished, the members that have yet to acknowledge its marker.
    awaited: dict[int, set[int]] = field(default_factory=dict)
    # For each leaver that has not finished, the members that have acknowledged it already.
    early_acks: dict[int, set[int]] = field(default_factory=dict)

    def note_finished(self, leaver: int, receivers: list[int], members: Set[int]) -> None:
        """A receiver that is no longer in `members` does not have to acknowledge."""
        acknowledged = self.early_acks.pop(leaver, set())
        self.awaited[leaver] = {peer for peer in receivers if peer in members} - acknowledged

    def note_flush(self, leaver: int, receiver: int) -> None:
        if leaver in self.awaited:
            self.awaited[leaver].discard(receiver)
        else:
            self.early_acks.setdefault(leaver, set()).add(receiver)

    def next_flushed_leaver(self) -> int | None:
        """Return a leaver whose messages have all arrived, or None if there is no such leaver."""
        if all(self.awaited.values()):
            return None
        return next(leaver for leaver, receivers in self.awaited.items() if not receivers)

    def forget(self, leaver: int) -> None:
        self.dismissed.discard(leaver)
        del self.awaited[leaver]
        for receivers in self.awaited.values():
            receivers.discard(leaver)
