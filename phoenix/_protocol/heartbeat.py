"""The heartbeat failure detector behind `--evict-after`, which finds peers that stop answering.

The leader pings every member, and every member pings the leader.

- A peer has at most one unanswered ping, so pings cannot fill the link to a stopped peer.
- A timeout alone is not enough to evict a peer. The monitoring process may itself have been
  suspended, with the answer waiting unread in its socket. So the answer must stay overdue for
  several ticks, between which the monitoring process reads its sockets.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from phoenix._protocol.messages import Message

# A peer is given up when its answer has been overdue on this many ticks.
_OVERDUE_TICKS = 3


@dataclass
class Ping(Message):
    """A monitoring peer asks whether the receiver is alive. The receiver answers Pong.

    `patience_s` is the sender's timeout. A joiner that was started without `--evict-after` adopts
    it, so that the monitoring goes on if that joiner becomes the leader.
    """

    patience_s: float


@dataclass
class Pong(Message):
    """The answer to a Ping. The receiver clears the sender's timeout."""


class HeartbeatMonitor:
    """Tracks unanswered pings. The caller supplies the time and sends the messages."""

    def __init__(self) -> None:
        self._pinged_at: dict[int, float] = {}
        self._overdue_ticks: Counter[int] = Counter()

    def answered(self, peer: int) -> None:
        self._pinged_at.pop(peer, None)
        self._overdue_ticks.pop(peer, None)

    def tick(self, now: float, patience_s: float, watched: Set[int]) -> tuple[list[int], list[int]]:
        """Return the peers to ping and the peers to evict. Call this at regular intervals.

        `watched` is the set of peers to monitor, and any others are forgotten. A silent peer is
        returned for eviction only once.
        """
        for peer in self._pinged_at.keys() - watched:
            self.answered(peer)
        overdue = [peer for peer, at in self._pinged_at.items() if now - at >= patience_s]
        self._overdue_ticks.update(overdue)
        to_ping = sorted(watched - self._pinged_at.keys())
        self._pinged_at.update(dict.fromkeys(to_ping, now))
        return to_ping, [peer for peer in overdue if self._overdue_ticks[peer] == _OVERDUE_TICKS]
