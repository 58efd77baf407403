"""`--profile`: each peer counts its operations, and the lead shows the sums at the end.

A peer sends the lead its table as it goes, and the lead gives all members those of peers that have
gone. So the last lead has every table, whoever has left or crashed on the way.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from phoenix import _limits
from phoenix._api.hooks import Operation, Site
from phoenix._observe.text import show_bytes, show_seconds, table
from phoenix._observe.timeline import show_site
from phoenix._protocol import messages as m

if TYPE_CHECKING:
    from phoenix._runtime.observer import Observer
    from phoenix._runtime.peer import Peer

_REPORT_S = 1.0
_PEERS_ACROSS = 8


@dataclass
class Table:
    age_s: float  # of two from one peer, the older peer's is the newer
    busy_s: float
    rows: list[tuple[str, str, int | None, int, int, float]]  # name, site, rank, calls, bytes, time
    sent_bytes: dict[int, int]


@dataclass
class Tables(m.Message):
    by_peer: dict[int, Table]


class Profiler:
    """`count`, `tick` and `close` are called without the network's lock, the rest with it."""

    def __init__(self, observer: Observer, sent_bytes: Callable[[], dict[int, int]]) -> None:
        self._observer, self._sent_bytes = observer, sent_bytes
        self._rows: dict[tuple[str, Site, int | None], tuple[int, int, float]] = {}
        self._counting = threading.Lock()
        self._tables: dict[int, Table] = {}
        self._leader: int | None = None
        self._reported_at = 0.0

    def count(self, call: Operation, size: int, seconds: float) -> None:
        key = call.name, call.site, call.rank
        with self._counting:
            if key not in self._rows and len(self._rows) >= _limits.PROFILE_ROWS:
                key = call.name, ("elsewhere", 0), call.rank
            calls, total, time = self._rows.get(key, (0, 0, 0.0))
            self._rows[key] = calls + 1, total + size, time + seconds

    def began(self, peer: Peer) -> None:
        self._peer = peer
        peer.dispatcher.on(Tables, self._on_tables)
        self._leader = None

    def members_changed(self) -> None:
        peer = self._peer
        if self._leader != peer.membership.roster.leader:
            self._leader = peer.membership.roster.leader
            self.parting()

    def note(self, kind: str, number: int) -> None:
        peer = self._peer
        if (
            kind in ("left", "lost")
            and peer.membership.roster.leader == peer.me
            and number in self._tables
        ):
            others = tuple(peer.membership.roster.members.keys() - {peer.me})
            peer.dispatcher.emit([(others, Tables({number: self._tables[number]}))])

    def parting(self) -> None:
        peer = self._peer
        self._take_stock()
        if peer.membership.is_member and peer.membership.roster.leader != peer.me:
            peer.dispatcher.tell(peer.membership.roster.leader, Tables(self._tables))

    def tick(self) -> None:
        peer = self._peer
        if monotonic() - self._reported_at < _REPORT_S:
            return
        self._reported_at = monotonic()
        with peer.lock:
            keepers = [
                each
                for each in (peer.membership.roster.leader, *peer.membership.roster.staying())
                if each != peer.me
            ]
            if peer.membership.is_active and peer.membership.is_live and keepers:
                self._take_stock()
                peer.dispatcher.tell(keepers[0], Tables({peer.me: self._tables[peer.me]}))

    def close(self) -> None:
        peer = self._peer
        if peer.membership.is_member and peer.membership.roster.leader == peer.me:
            with peer.lock:
                self._take_stock()
            peer.launch.report({"event": "log", "text": render(self._tables)})

    def _on_tables(self, sender: int, tables: Tables) -> None:
        for number, theirs in tables.by_peer.items():
            if number not in self._tables or self._tables[number].age_s < theirs.age_s:
                self._tables[number] = theirs

    def _take_stock(self) -> None:
        rows = [
            (name, show_site(site).removesuffix(":0"), rank, *sums)
            for (name, site, rank), sums in self._rows.copy().items()
        ]
        busy_s, age_s = self._observer.meter.busy_s()
        self._tables[self._peer.me] = Table(age_s, busy_s, rows, self._sent_bytes())


def render(tables: dict[int, Table]) -> str:
    peers = sorted(tables)
    lives = [("PEER", "TIME", "BUSY", "SENT")] + [
        (
            str(number),
            show_seconds(tables[number].age_s),
            f"{tables[number].busy_s / tables[number].age_s:.0%}",
            show_bytes(sum(tables[number].sent_bytes.values())),
        )
        for number in peers
    ]
    parts = [
        "Profile: calls, bytes and time are sums; min, mean and max are times of one rank or peer",
        _operations(tables),
        "",
        table(lives, right=range(4)),
    ]
    if len(peers) > 1:
        parts += ["", "Traffic from each peer (row) to each (column), moves and protocol included"]
        for first in range(0, len(peers), _PEERS_ACROSS):
            columns = peers[first : first + _PEERS_ACROSS]
            matrix = [["", *map(str, columns)]]
            for number in peers:
                sizes = map(tables[number].sent_bytes.get, columns)
                matrix.append([str(number), *(show_bytes(size) if size else "-" for size in sizes)])
            parts.append(table(matrix, right=range(_PEERS_ACROSS + 1)))
    return "\n".join(parts)


def _operations(tables: dict[int, Table]) -> str:
    counts: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    times: defaultdict[tuple[str, str], defaultdict[str, float]]
    times = defaultdict(lambda: defaultdict(float))
    for number, each in sorted(tables.items()):
        for name, site, rank, calls, size, seconds in each.rows:
            counts[name, site][0] += calls
            counts[name, site][1] += size
            times[name, site][f"peer {number}" if rank is None else f"rank {rank}"] += seconds
    rows: list[tuple[str, ...]] = [
        ("OPERATION", "SITE", "CALLS", "BYTES", "TIME", "MIN", "MEAN", "MAX", "MIN AT", "MAX AT")
    ]
    for key, spread in sorted(times.items(), key=lambda item: -sum(item[1].values())):
        (calls, size), total = counts[key], sum(spread.values())
        least, most = min(spread, key=spread.__getitem__), max(spread, key=spread.__getitem__)
        figures = map(show_seconds, (total, spread[least], total / len(spread), spread[most]))
        rows.append((*key, str(calls), show_bytes(size) if size else "-", *figures, least, most))
    return table(rows, right=range(2, 8))
