"""Finds peers that have answered nothing for too long, for `--evict-after`.

- Each watched peer has one question open at most, so a stopped peer's link does not fill.
- Time alone condemns nobody: the watcher may itself have been stopped, with the answer unread. So
  a peer must stay overdue for some ticks.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from phoenix._protocol.messages import Message

_OVERDUE_TICKS = 3


@dataclass
class Ping(Message):
    patience_s: float  # so that a joiner without the flag goes on watching if it comes to lead


@dataclass
class Pong(Message):
    pass


class HeartbeatMonitor:
    def __init__(self) -> None:
        self._asked_at: dict[int, float] = {}
        self._overdue_ticks: Counter[int] = Counter()

    def answered(self, peer: int) -> None:
        self._asked_at.pop(peer, None)
        self._overdue_ticks.pop(peer, None)

    def tick(self, now: float, patience_s: float, watched: Set[int]) -> tuple[list[int], list[int]]:
        """The peers to ask, and those to evict."""
        for peer in self._asked_at.keys() - watched:
            self.answered(peer)
        overdue = [peer for peer, at in self._asked_at.items() if now - at >= patience_s]
        self._overdue_ticks.update(overdue)
        unasked = sorted(watched - self._asked_at.keys())
        self._asked_at.update(dict.fromkeys(unasked, now))
        return unasked, [peer for peer in overdue if self._overdue_ticks[peer] == _OVERDUE_TICKS]
