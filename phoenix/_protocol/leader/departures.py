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
    # For each leaver that has finished, the peers that it has sent to.
    receivers: dict[int, set[int]] = field(default_factory=dict)
    # For each leaver, the peers that have acknowledged its marker.
    flushed: dict[int, set[int]] = field(default_factory=dict)

    def note_finished(self, leaver: int, receivers: list[int]) -> None:
        self.receivers[leaver] = set(receivers)

    def note_flush(self, leaver: int, receiver: int) -> None:
        self.flushed.setdefault(leaver, set()).add(receiver)

    def next_flushed_leaver(self, members: Set[int]) -> int | None:
        """Return a leaver whose messages have all arrived, or None if there is no such leaver.

        A receiver that is no longer in `members` does not have to acknowledge.
        """
        for leaver, receivers in self.receivers.items():
            if receivers & members <= self.flushed.get(leaver, set()):
                return leaver
        return None

    def forget(self, leaver: int) -> None:
        self.dismissed.discard(leaver)
        del self.receivers[leaver]
        self.flushed.pop(leaver, None)
