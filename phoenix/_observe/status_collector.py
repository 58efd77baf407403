"""Collects the status of every member, to answer `phoenix status`, `top` and `stacks`.

This is a scatter-gather query. The client asks one member, which asks all the others over the job's
own links, because the client may not be able to reach them itself. That member answers when
everyone has replied, or after `_limits.STATUS_SECONDS`, and marks the missing members as
unresponsive. Applicants, the joiners that are still replaying, have a link only to the leader, so
the leader lists them in its reply and passes on their answers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from time import monotonic
from typing import TYPE_CHECKING, Any

from phoenix import _limits
from phoenix._observe.link_kinds import merge_links, merge_rank_links
from phoenix._protocol import messages as m

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer

TOPICS = ("health", "load", "stacks")


@dataclass
class StatusRequest(m.Message):
    """The member that a client has asked sends this to every member, which answers StatusReply."""

    number: int
    topic: str


@dataclass
class StatusReply(m.Message):
    """A member's answer to the StatusRequest with the same `number`."""

    number: int
    facts: dict[str, Any]


@dataclass
class ReplayQuery(m.Message):
    """The leader asks an applicant how far it has replayed, for query `number` of `asker`."""

    asker: int
    number: int


@dataclass
class ReplayReport(m.Message):
    """An applicant's answer to a ReplayQuery, which the leader passes on to the asker."""

    query: ReplayQuery
    applicant: int
    calls: int  # how many job-wide calls it has replayed


@dataclass
class _PendingQuery:
    """A client's query that is waiting for replies from the members in `awaited`."""

    client: int
    topic: str
    awaited: set[int]
    timer: threading.Timer
    replies: dict[int, dict[str, Any]] = field(default_factory=dict)
    replayed: dict[int, int] = field(default_factory=dict)  # calls, by applicant


class StatusCollector:
    """Asks the members for their status on behalf of clients, and answers when others ask.

    The caller of every method except `_expire` must hold the peer's lock.
    """

    def __init__(self, peer: Peer, facts: Callable[[str], dict[str, Any]]) -> None:
        """`facts(topic)` returns this peer's own answer to a query."""
        self._peer, self._facts = peer, facts
        self._queries: dict[int, _PendingQuery] = {}
        self._numbers = count()
        self._silent_since: dict[int, float] = {}  # when each member that owes a reply was asked
        peer.dispatcher.on_client(m.ClientQuery, self._on_client_query)
        peer.dispatcher.on(StatusRequest, self._on_request)
        peer.dispatcher.on(StatusReply, self._on_reply)
        peer.dispatcher.on_even_while_joining(ReplayQuery, self._on_replay_query)
        peer.dispatcher.on(ReplayReport, self._on_replay_report)

    def members_changed(self) -> None:
        """Stop waiting for replies from peers that are no longer members."""
        members = self._peer.membership.roster.members
        for gone in self._silent_since.keys() - members.keys():
            del self._silent_since[gone]
        for number, query in list(self._queries.items()):
            query.awaited &= members.keys()
            self._finish_if_complete(number)

    def close(self) -> None:
        """Answer all pending queries at once, since a recovery has discarded their replies."""
        self._silent_since.clear()
        for number in list(self._queries):
            self._finish(number)

    def _on_client_query(self, client: int, inquiry: m.ClientQuery) -> None:
        peer = self._peer
        if inquiry.topic not in TOPICS:
            peer.commands.answer(client, inquiry)
            return
        number, now = next(self._numbers), monotonic()
        # Skip a member whose earlier reply is overdue, or requests would pile up for it.
        asked = {
            member
            for member in peer.membership.roster.members
            if now - self._silent_since.setdefault(member, now) < _limits.STATUS_SECONDS
        }
        timer = threading.Timer(_limits.STATUS_SECONDS, self._expire, [number])
        timer.name, timer.daemon = "phoenix status timer", True
        self._queries[number] = _PendingQuery(client, inquiry.topic, asked, timer)
        timer.start()
        for member in list(asked):
            peer.dispatcher.tell(member, StatusRequest(number, inquiry.topic))

    def _on_request(self, sender: int, request: StatusRequest) -> None:
        tell, facts = self._peer.dispatcher.tell, self._facts(request.topic)
        applicants = self._peer.admission.applicants()
        facts["applicants"] = [
            {"id": each.id, "host": each.host, "pid": each.pid} for each in applicants
        ]
        tell(sender, StatusReply(request.number, facts))
        for applicant in applicants:
            tell(applicant.id, ReplayQuery(sender, request.number))

    def _on_reply(self, sender: int, reply: StatusReply) -> None:
        self._silent_since.pop(sender, None)
        if (query := self._queries.get(reply.number)) is not None:
            query.replies[sender] = reply.facts
            query.awaited.discard(sender)
            query.awaited.update(each["id"] for each in reply.facts["applicants"])
            self._finish_if_complete(reply.number)

    def _on_replay_query(self, leader: int, query: ReplayQuery) -> None:
        peer = self._peer
        peer.dispatcher.tell(leader, ReplayReport(query, peer.me, peer.calls.finished))

    def _on_replay_report(self, _: int, report: ReplayReport) -> None:
        peer, asker, number = self._peer, report.query.asker, report.query.number
        if asker != peer.me:
            if asker in peer.membership.roster.members:
                peer.dispatcher.tell(asker, report)
        elif (query := self._queries.get(number)) is not None:
            query.replayed[report.applicant] = report.calls
            query.awaited.discard(report.applicant)
            self._finish_if_complete(number)

    def _expire(self, number: int) -> None:
        """Answer a query whose time is up. This runs on the timer's thread."""
        with self._peer.lock:
            if self._peer.membership.is_live:
                # If this process was suspended, replies may be waiting.
                self._peer.dispatcher.poll(False)
            self._finish(number)

    def _finish_if_complete(self, number: int) -> None:
        if not self._queries[number].awaited:
            self._finish(number)

    def _finish(self, number: int) -> None:
        if (query := self._queries.pop(number, None)) is not None:
            query.timer.cancel()
            self._peer.dispatcher.tell(query.client, m.ClientReply(self._merge_replies(query)))

    def _merge_replies(self, query: _PendingQuery) -> dict[str, Any]:
        """Combine this peer's view of the job with the members' replies, for the client."""
        peer, now = self._peer, monotonic()
        answer = peer.commands.status()
        # The oldest members have seen the most of the job's history, so they are applied last.
        for entry in reversed(answer["peers"]):
            facts = query.replies.get(entry["id"])
            if facts is None and entry["id"] in self._silent_since:
                entry.update(state="unresponsive", silent_s=now - self._silent_since[entry["id"]])
            elif facts is not None:
                answer.update(facts["job"])
                entry.update(facts["own"])
                answer["applicants"] += [
                    each | {"replayed_calls": query.replayed.get(each["id"])}
                    for each in facts["applicants"]
                    if each["id"] not in peer.membership.roster.members
                ]
                answer["relayed"] += [
                    relayed_link(entry["id"], other, via)
                    for other, via in facts["relayed"].items()
                    if other in peer.membership.roster.members
                ]
        reports = {member: facts["links"] for member, facts in query.replies.items()}
        answer["links"] = merge_links(reports, peer.membership.roster.members)
        if "ranks" in answer:
            ranks = (rank for facts in query.replies.values() for rank in facts["ranks"])
            answer["ranks"] = sorted(ranks, key=itemgetter("rank"))
            reports = {
                rank: kinds
                for facts in query.replies.values()
                for rank, kinds in facts["rank_links"].items()
            }
            peer_of = {each["rank"]: each["peer"] for each in answer["ranks"]}
            answer["rank_links"] = merge_rank_links(reports, peer_of, answer["links"])
        reported = [answer["progress"], *(facts["progress"] for facts in query.replies.values())]
        answer["progress"] = min(filter(None, reported), key=itemgetter("age_s"), default=None)
        links = {(link["from"], link["to"]): link for link in answer["relayed"]}
        answer["relayed"] = sorted(links.values(), key=lambda link: (link["from"], link["to"]))
        if query.topic == "load" and peer.membership.is_active:
            ownership = peer.delivery.router.ownership
            answer["space"] = list(zip(ownership.starts, ownership.holders, strict=True))
        return answer


def relayed_link(end: int, other: int, via: list[int]) -> dict[str, Any]:
    """Describe a relayed link from its lower-numbered end, so that duplicates can be removed.

    Both ends report the link, since either may learn of it before the other.
    """
    if end > other:
        end, other, via = other, end, via[::-1]
    return {"from": end, "to": other, "via": via}
