"""The profiler behind `--profile`. Each peer counts its operations, and the leader prints the sums.

The profile must survive peers that leave or crash, including the leader. So each peer sends its
profile to the leader every second, and the leader sends its own to the next in line. When a peer is
gone, the leader copies that peer's last profile to all members. Whichever peer leads at the end
therefore has every profile.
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
from phoenix._observe.formatting import show_bytes, show_seconds, table
from phoenix._observe.timeline import show_site
from phoenix._protocol import messages as m

if TYPE_CHECKING:
    from phoenix._runtime.observer import Observer
    from phoenix._runtime.peer import Peer

_REPORT_S = 1.0
_PEERS_ACROSS = 8  # columns in one block of the traffic matrix


@dataclass
class PeerProfile:
    """One peer's totals so far: its time, its operations, and the bytes it sent to each peer."""

    age_s: float  # how long the peer has been measured, which tells which of two profiles is newer
    busy_s: float
    rows: list[tuple[str, str, int | None, int, int, float]]  # name, site, rank, calls, bytes, time
    sent_bytes: dict[int, int]


@dataclass
class ProfileUpdate(m.Message):
    """Carries profiles to the leader, or from it. The receiver keeps the newest for each peer."""

    by_peer: dict[int, PeerProfile]


class Profiler:
    """Counts this peer's operations, and keeps the profiles that other peers send it.

    Call `count`, `tick` and `close` without the peer's lock, and the other methods with it.
    """

    def __init__(self, observer: Observer, sent_bytes: Callable[[], dict[int, int]]) -> None:
        self._observer, self._sent_bytes = observer, sent_bytes
        self._rows: dict[tuple[str, Site, int | None], tuple[int, int, float]] = {}
        self._rows_lock = threading.Lock()
        self._profiles: dict[int, PeerProfile] = {}
        self._leader: int | None = None
        self._reported_at = 0.0

    def count(self, call: Operation, size: int, seconds: float) -> None:
        """Add one finished operation to the totals for its name, call site and rank."""
        key = call.name, call.site, call.rank
        with self._rows_lock:
            if key not in self._rows and len(self._rows) >= _limits.PROFILE_ROWS:
                key = call.name, ("elsewhere", 0), call.rank
            calls, total, time = self._rows.get(key, (0, 0, 0.0))
            self._rows[key] = calls + 1, total + size, time + seconds

    def began(self, peer: Peer) -> None:
        self._peer = peer
        peer.dispatcher.on(ProfileUpdate, self._on_update)
        self._leader = None

    def members_changed(self) -> None:
        """If there is a new leader, send it every profile that this peer has."""
        leader = self._peer.membership.roster.leader
        if self._leader != leader:
            self._leader = leader
            self.flush_to_leader()

    def note(self, kind: str, number: int) -> None:
        """If peer `number` has left or been lost, the leader sends its profile to all members."""
        peer, roster = self._peer, self._peer.membership.roster
        if kind in ("left", "lost") and roster.leader == peer.me and number in self._profiles:
            others = tuple(roster.members.keys() - {peer.me})
            peer.dispatcher.emit([(others, ProfileUpdate({number: self._profiles[number]}))])

    def flush_to_leader(self) -> None:
        """Send the leader every profile that this peer has, with its own brought up to date."""
        peer = self._peer
        self._refresh_own_profile()
        if peer.membership.is_member and peer.membership.roster.leader != peer.me:
            peer.dispatcher.tell(peer.membership.roster.leader, ProfileUpdate(self._profiles))

    def tick(self) -> None:
        """Once a second, send this peer's profile to another peer, so that a crash cannot lose it.

        Members send theirs to the leader, and the leader sends its own to another member.
        """
        peer = self._peer
        if monotonic() - self._reported_at < _REPORT_S:
            return
        self._reported_at = monotonic()
        with peer.lock:
            roster = peer.membership.roster
            collectors = [each for each in (roster.leader, *roster.staying()) if each != peer.me]
            if peer.membership.is_active and peer.membership.is_live and collectors:
                self._refresh_own_profile()
                update = ProfileUpdate({peer.me: self._profiles[peer.me]})
                peer.dispatcher.tell(collectors[0], update)

    def close(self) -> None:
        """On the leader, print the profile of the whole job."""
        peer = self._peer
        if peer.membership.is_member and peer.membership.roster.leader == peer.me:
            with peer.lock:
                self._refresh_own_profile()
            peer.launch.report({"event": "log", "text": render(self._profiles), "is_last": True})

    def _on_update(self, sender: int, update: ProfileUpdate) -> None:
        for number, theirs in update.by_peer.items():
            if number not in self._profiles or self._profiles[number].age_s < theirs.age_s:
                self._profiles[number] = theirs

    def _refresh_own_profile(self) -> None:
        rows = [
            (name, show_site(site).removesuffix(":0"), rank, *sums)
            for (name, site, rank), sums in self._rows.copy().items()
        ]
        busy_s, age_s = self._observer.meter.busy_s()
        self._profiles[self._peer.me] = PeerProfile(age_s, busy_s, rows, self._sent_bytes())


def render(profiles: dict[int, PeerProfile]) -> str:
    """Format the final report: tables of operations, of peers, and of traffic between peers."""
    peers = sorted(profiles)
    per_peer = [("PEER", "TIME", "BUSY", "SENT")] + [
        (
            str(number),
            show_seconds(profiles[number].age_s),
            f"{profiles[number].busy_s / profiles[number].age_s:.0%}",
            show_bytes(sum(profiles[number].sent_bytes.values())),
        )
        for number in peers
    ]
    parts = [
        "Profile: calls, bytes and time are sums; min, mean and max are times of one rank or peer",
        _operations_table(profiles),
        "",
        table(per_peer, right=range(4)),
    ]
    if len(peers) > 1:
        parts += ["", "Traffic from each peer (row) to each (column), moves and protocol included"]
        for first in range(0, len(peers), _PEERS_ACROSS):
            columns = peers[first : first + _PEERS_ACROSS]
            matrix = [["", *map(str, columns)]]
            for number in peers:
                sizes = map(profiles[number].sent_bytes.get, columns)
                matrix.append([str(number), *(show_bytes(size) if size else "-" for size in sizes)])
            parts.append(table(matrix, right=range(_PEERS_ACROSS + 1)))
    return "\n".join(parts)


def _operations_table(profiles: dict[int, PeerProfile]) -> str:
    """Sum each operation and call site over all ranks or peers, with the most costly first."""
    counts: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    times: defaultdict[tuple[str, str], defaultdict[str, float]]
    times = defaultdict(lambda: defaultdict(float))
    for number, each in sorted(profiles.items()):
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
