"""Answers `phoenix status`, `top` and `stacks`: the peer that is asked asks all the others.

It uses the job's own links, since a command may have no way to a peer, and waits for nobody longer
than `_limits.STATUS_SECONDS`. Every method but `_expire` needs the network's lock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any

from phoenix import _limits
from phoenix._protocol import messages as m

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

TOPICS = ("health", "load", "stacks")


@dataclass
class Question(m.Message):
    number: int
    topic: str


@dataclass
class Reply(m.Message):
    number: int
    facts: dict[str, Any]


@dataclass
class _Round:
    guest: int
    topic: str
    awaited: set[int]
    timer: threading.Timer
    replies: dict[int, dict[str, Any]] = field(default_factory=dict)


class Survey:
    def __init__(self, peer: Peer, facts: Callable[[str], dict[str, Any]]) -> None:
        """`facts(topic)` is what this peer has to say about itself."""
        self._peer, self._facts = peer, facts
        self._rounds: dict[int, _Round] = {}
        self._numbers = count()
        self._silent_since: dict[int, float] = {}
        peer.dispatcher.on_client(m.Inquiry, self._on_inquiry)
        peer.dispatcher.on(Question, self._on_question)
        peer.dispatcher.on(Reply, self._on_reply)

    def members_changed(self) -> None:
        members = self._peer.membership.roster.members
        for gone in self._silent_since.keys() - members.keys():
            del self._silent_since[gone]
        for number, round_ in list(self._rounds.items()):
            round_.awaited &= members.keys()
            self._conclude_if_whole(number)

    def close(self) -> None:
        """Answer at once: the replies of this generation will never come."""
        self._silent_since.clear()
        for number in list(self._rounds):
            self._conclude(number)

    def _on_inquiry(self, guest: int, inquiry: m.Inquiry) -> None:
        peer = self._peer
        if inquiry.topic not in TOPICS:
            peer.commands.answer(guest, inquiry)
            return
        number, now = next(self._numbers), monotonic()
        # One that still owes an old reply is not asked again, or questions would pile up for it.
        asked = {
            member
            for member in peer.membership.roster.members
            if now - self._silent_since.setdefault(member, now) < _limits.STATUS_SECONDS
        }
        timer = threading.Timer(_limits.STATUS_SECONDS, self._expire, [number])
        timer.name, timer.daemon = "phoenix survey", True
        self._rounds[number] = _Round(guest, inquiry.topic, asked, timer)
        timer.start()
        for member in list(asked):
            peer.dispatcher.tell(member, Question(number, inquiry.topic))

    def _on_question(self, sender: int, question: Question) -> None:
        self._peer.dispatcher.tell(sender, Reply(question.number, self._facts(question.topic)))

    def _on_reply(self, sender: int, reply: Reply) -> None:
        self._silent_since.pop(sender, None)
        if (round_ := self._rounds.get(reply.number)) is not None:
            round_.replies[sender] = reply.facts
            round_.awaited.discard(sender)
            self._conclude_if_whole(reply.number)

    def _expire(self, number: int) -> None:
        with self._peer.lock:
            if self._peer.membership.is_live:
                self._peer.dispatcher.poll(False)  # it may be this process that has stood still
            self._conclude(number)

    def _conclude_if_whole(self, number: int) -> None:
        if not self._rounds[number].awaited:
            self._conclude(number)

    def _conclude(self, number: int) -> None:
        if (round_ := self._rounds.pop(number, None)) is not None:
            round_.timer.cancel()
            self._peer.dispatcher.tell(round_.guest, m.Answer(self._answer(round_)))

    def _answer(self, round_: _Round) -> dict[str, Any]:
        peer, now = self._peer, monotonic()
        answer = peer.commands.status()
        # The longest-serving come last, and have the longest memory.
        for entry in reversed(answer["peers"]):
            facts = round_.replies.get(entry["id"])
            if facts is None and entry["id"] in self._silent_since:
                entry.update(state="unresponsive", silent_s=now - self._silent_since[entry["id"]])
            elif facts is not None:
                answer.update(facts["job"])
                entry.update(facts["own"])
                answer["relayed"] += [
                    relayed_link(entry["id"], other, via)
                    for other, via in facts["relayed"].items()
                    if other in peer.membership.roster.members
                ]
        links = {(link["from"], link["to"]): link for link in answer["relayed"]}
        answer["relayed"] = sorted(links.values(), key=lambda link: (link["from"], link["to"]))
        if round_.topic == "load" and peer.membership.is_active:
            ownership = peer.delivery.router.ownership
            answer["space"] = list(zip(ownership.starts, ownership.holders, strict=True))
        return answer


def relayed_link(end: int, other: int, via: list[int]) -> dict[str, Any]:
    """The same whichever end reports it, since one may know of it before the other."""
    if end > other:
        end, other, via = other, end, via[::-1]
    return {"from": end, "to": other, "via": via}
