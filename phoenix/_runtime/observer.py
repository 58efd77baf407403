"""What the runtime tells those who watch it. One observer lasts through all of a peer's recoveries.

This class logs, and remembers what `phoenix status` shows. A subclass in `phoenix._observe` adds
the trace and the profile. Every method but `close` is called with the peer's lock held.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from phoenix._runtime.busy_meter import Meter

if TYPE_CHECKING:
    from phoenix._protocol.member import Membership
    from phoenix._protocol.roster import Member
    from phoenix._transport.frame import AnyFrame

LOG = logging.getLogger("phoenix")
LOG.addHandler(logging.NullHandler())

_REMEMBERED_EVENTS = 16

# Every kind of note, with its level and its words.
_NOTES = {
    "joined": (logging.INFO, "{name} joined"),
    "left": (logging.INFO, "{name} left"),
    "lost": (logging.INFO, "{name} was lost"),
    "lead": (logging.INFO, "peer {peer} leads"),
    "recovered": (logging.INFO, "the job goes on from {origin} (recoveries: {generation})"),
    "sealed": (logging.DEBUG, "peer {me} gives {vps} to peer {destination}"),
    "installed": (logging.DEBUG, "peer {me} takes {vps} from peer {source}"),
    "checkpoint began": (logging.DEBUG, "checkpoint {number} begins"),
    "checkpoint cut": (logging.DEBUG, "checkpoint {number} is cut, and the work goes on"),
    "checkpoint done": (logging.DEBUG, "checkpoint {number} is whole"),
}


class MessageRecorder(Protocol):
    """Sees the program's messages on their way to and from links."""

    def sent(self, peer: int, frame: AnyFrame) -> None: ...

    def arrived(self, peer: int, frame: AnyFrame) -> None: ...


class Observer:
    """Logs joins, leaves, moves and checkpoints, and keeps the latest of them."""

    _membership: Membership

    def __init__(self) -> None:
        self.message_recorder: MessageRecorder | None = None
        self.meter = Meter()
        self.backlog: Callable[[], int] = int  # counts messages that ranks have yet to receive
        # Lists this peer's rank processes. It is set only in a resumable mpi4py job.
        self.describe_ranks: Callable[[], list[dict[str, Any]]] | None = None
        self.rank_recoveries = 0  # in such a job, those after the crash of a rank and not of a peer
        self.events: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED_EVENTS)
        self.checkpoint: tuple[float, int] | None = None  # the last whole one: when, and its number
        self.checkpoint_on_disk: int | None = None  # the number of the last one that was written
        self.progress: tuple[float, float, float] | None = None  # when, how much, and of how much
        self._members: dict[int, Member] = {}
        self._leaving: set[int] = set()
        self._leader: int | None = None

    def began(self, peer: Any) -> None:
        """Start to observe a new `Peer`, when the process starts or after a recovery.

        This is called on trio's thread, before any frame reaches `peer`.
        """
        self._membership, self._is_founder = peer.membership, bool(peer.launch.founders)

    def count_backlog_with(self, count: Callable[[], int]) -> None:
        """Set the function that counts ranks' unreceived messages, for `phoenix top`."""
        self.backlog = count

    def terms(self) -> Any:
        """Return the job's profile and trace settings, which a joiner passes to `adopt`."""
        return None

    def adopt(self, terms: Any) -> None:
        """Take on the job's profile and trace settings, from the leader's `terms`.

        A joiner calls this before `main` begins, and again if it applies to another leader.
        """

    def members_changed(self) -> None:
        """Compare the roster with the last one seen, and log joins, departures and new leaders."""
        roster, me = self._membership.roster, self._membership.me
        announced = {n: member for n, member in roster.members.items() if n not in roster.joining}
        before, self._members = self._members, announced
        for number, member in before.items():
            if number not in roster.members:
                self.note("left" if number in self._leaving else "lost", name=member, peer=number)
        for number, member in announced.items():
            is_news = before or number == me or self._is_founder
            if number not in before and is_news:
                self.note("joined", name=member, peer=number)
        if self._leader not in (None, roster.leader):
            self.note("lead", peer=roster.leader)
        self._leader, self._leaving = roster.leader, set(roster.leaving)

    def note(self, kind: str, **facts: Any) -> None:
        """Log an event. `kind` is a key of `_NOTES`, and `facts` fill in that entry's text."""
        level, words = _NOTES[kind]
        if kind == "checkpoint done":
            self.checkpoint = monotonic(), facts["number"]
        elif kind == "checkpoint began" and facts["number"] <= (self.checkpoint_on_disk or 0):
            self.checkpoint_on_disk = None  # a recovery has gone back, and numbers are used again
        elif kind == "recovered":
            number = facts["checkpoint"]
            facts["origin"] = "the beginning" if number is None else f"checkpoint {number}"
        if level == logging.INFO:
            self.events.append((monotonic(), words.format(**facts)))
        if LOG.isEnabledFor(level):
            LOG.log(level, "%s", words.format(me=self._membership.me, **facts))

    def note_rank_recovery(self, text: str) -> None:
        """Record that a resumable job's ranks start again, because one of them has crashed."""
        self.rank_recoveries += 1
        self.events.append((monotonic(), text))
        LOG.debug("%s", text)  # the launcher says so in any case

    def note_on_disk(self, number: int) -> None:
        """Record that a checkpoint is whole on disk, even if it never gets its replicas."""
        self.checkpoint_on_disk = number
        if self.checkpoint is None or self.checkpoint[1] < number:
            self.checkpoint = monotonic(), number

    def note_restored(self, number: int | None, *, is_from_disk: bool) -> None:
        """Record that the job goes on from checkpoint `number`, or with None from the beginning."""
        if number is None:
            self.checkpoint = None
        elif self.checkpoint is None or self.checkpoint[1] != number:
            self.checkpoint = monotonic(), number
        if is_from_disk:
            self.checkpoint_on_disk = number

    def flush_to_leader(self) -> None:
        """Send the leader any remaining profile and trace data, as there may be no later chance."""

    def close(self) -> None:
        """Finish observing, because this process's time in the job is over."""
