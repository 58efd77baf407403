"""One peer's events: noted cheaply by any thread, and later put into Chrome's trace format."""

from __future__ import annotations

import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from time import perf_counter
from typing import Any

from phoenix import _limits
from phoenix._api.hooks import Operation
from phoenix._observe.tracefile import FIRST_PID
from phoenix._transport.frame import AnyFrame, size_bytes

# Perfetto wants the numbers of all threads to differ.
_TRACKS = 4096
# A longer stretch of computing or waiting is written in parts, so that a crash cannot lose it.
_LONGEST_STRETCH_S = 1.0
_MESSAGE_US = 0.2

# A method that formats an event, and its arguments.
_Event = tuple[Any, ...]


class Timeline:
    """Is the `Tap` of its peer. `drain` is for one thread at a time."""

    def __init__(self, at: Callable[[float], float]) -> None:
        self._at = at
        self._pending: deque[_Event] = deque()
        self._dropped = 0
        self.generation = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._me = self._pid = 0
        self._stretch: tuple[float, bool] | None = None  # since when, and whether at rest
        self._tids: dict[str, int] = {}
        self._lanes: dict[str, list[float]] = {}  # by track, when each of its rows is free

    def begin_generation(self) -> None:
        self._sent.clear()
        self._received.clear()

    # A link keeps the order of these frames, so both ends give each the same number.

    def sent(self, peer: int, frame: AnyFrame) -> None:
        self._sent[peer] += 1
        self._note_message(True, peer, self._sent[peer], frame)

    def arrived(self, peer: int, frame: AnyFrame) -> None:
        self._received[peer] += 1
        self._note_message(False, peer, self._received[peer], frame)

    def turned(self, now: float, is_resting: bool) -> None:
        if self._has_room():
            self._pending.append((self._turn, now, is_resting))

    def operation(self, call: Operation, size: int, start: float, end: float) -> None:
        is_rare = call.rank is None and not call.name.startswith(("P_", "messages", "safe_point"))
        if self._has_room(is_rare):
            track = "calls" if is_rare else "operations"
            track = track if call.rank is None else f"rank {call.rank}"
            self._pending.append((self._operation, track, call.name, call.site, size, start, end))

    def span(self, track: str, name: str, start: float) -> None:
        if self._has_room(is_rare=True):
            self._pending.append((self._span, track, name, start, perf_counter()))

    def move(self, is_out: bool, other: int, key: tuple[int, ...], facts: dict[str, Any]) -> None:
        if self._has_room(is_rare=True):
            arrow = hash((self.generation, *key)) % (1 << 63)
            self._pending.append((self._move, is_out, other, arrow, facts, perf_counter()))

    def mark(self, peer: int, name: str) -> None:
        self._pending.append((self._mark, peer, name, perf_counter()))

    def name_peer(self, peer: int, name: str) -> None:
        self._pending.append((self._name_peer, peer, name))

    def name_tracks_again(self) -> None:
        self._pending.append((self._name_tracks,))

    def drain(self, me: int, *, to_the_end: bool) -> Iterator[str]:
        """Lines for the file, of all that has been noted."""
        self._me, self._pid = me, FIRST_PID + me
        dropped, self._dropped = self._dropped, 0
        for _ in range(len(self._pending)):
            method, *arguments = self._pending.popleft()
            yield from method(*arguments)
        now = perf_counter()
        if dropped:
            self._stretch = None
            yield from self._mark(me, f"{dropped} events were left out", now)
        if self._stretch is not None and not self._pending:
            since, is_resting = self._stretch
            if to_the_end or now - since > _LONGEST_STRETCH_S:
                yield from self._turn(now, is_resting)

    def _has_room(self, is_rare: bool = False) -> bool:
        has_room = len(self._pending) < _limits.TRACE_PENDING_EVENTS * (2 if is_rare else 1)
        self._dropped += not has_room
        return has_room

    def _note_message(self, is_out: bool, peer: int, number: int, frame: AnyFrame) -> None:
        if self._has_room():
            facts = is_out, peer, self.generation, number, size_bytes(frame), perf_counter()
            self._pending.append((self._message, *facts))

    # Formatting. Each method yields whole events.

    def _turn(self, now: float, is_resting: bool) -> Iterator[str]:
        if self._stretch is not None:
            since, was_resting = self._stretch
            now = max(now, since)
            name = "wait" if was_resting else "compute"
            yield from self._slice("activity", f'"{name}"', name, since, now)
        self._stretch = now, is_resting

    def _operation(
        self, track: str, name: str, site: tuple[str, int], size: int, start: float, end: float
    ) -> Iterator[str]:
        facts = f',"args":{{"site":{_quoted_site(site)},"bytes":{size}}}'
        lane, kind = self._lane(track, start, end), "call" if track == "calls" else "operation"
        yield from self._slice(lane, f'"{name}"', kind, start, end, facts)

    def _span(self, track: str, name: str, start: float, end: float) -> Iterator[str]:
        yield from self._slice(self._lane(track, start, end), json.dumps(name), track, start, end)

    def _message(
        self, is_out: bool, peer: int, generation: int, number: int, size: int, now: float
    ) -> Iterator[str]:
        sender, receiver = (self._me, peer) if is_out else (peer, self._me)
        arrow = (
            f"{generation % 256:x}{sender % 16384:04x}{receiver % 16384:04x}{number % 2**24:06x}"
        )
        name = f"send to {peer}" if is_out else f"arrival from {peer}"
        yield from self._arrow(
            "messages", "message", name, is_out, arrow, f'{{"bytes":{size}}}', now
        )

    def _move(
        self, is_out: bool, other: int, arrow: int, facts: dict[str, Any], now: float
    ) -> Iterator[str]:
        name = f"move to {other}" if is_out else f"move from {other}"
        yield from self._arrow("moves", "move", name, is_out, f"{arrow:x}", json.dumps(facts), now)

    def _arrow(
        self, track: str, kind: str, name: str, is_out: bool, arrow: str, facts: str, now: float
    ) -> Iterator[str]:
        """One end of an arrow, and the sliver that it needs to hold on to."""
        yield from self._open(track)
        at = f'"cat":"{kind}","pid":{self._pid},"tid":{self._tids[track]},"ts":{self._us(now):.3f}'
        yield f'{{"ph":"X","name":"{name}",{at},"dur":{_MESSAGE_US},"args":{facts}}}'
        phase = '"s"' if is_out else '"f","bp":"e"'
        yield f'{{"ph":{phase},"name":"{kind}",{at},"id":"0x{arrow}"}}'

    def _mark(self, peer: int, name: str, now: float) -> Iterator[str]:
        pid = FIRST_PID + peer
        at = {"pid": pid, "tid": pid * _TRACKS, "ts": round(self._us(now), 3)}
        yield json.dumps({"ph": "i", "s": "p", "name": name, "cat": "peer", **at})

    def _name_peer(self, peer: int, name: str) -> Iterator[str]:
        yield _metadata("process_name", FIRST_PID + peer, {"name": name})

    def _name_tracks(self) -> Iterator[str]:
        for track, tid in self._tids.items():
            yield _metadata("thread_name", self._pid, {"name": track}, tid=tid)

    def _slice(
        self, track: str, name: str, kind: str, start: float, end: float, rest: str = ""
    ) -> Iterator[str]:
        yield from self._open(track)
        # Both ends are rounded before they are subtracted, or neighbours could overlap.
        begins, ends = round(self._us(start), 1), round(self._us(end), 1)
        yield (
            f'{{"ph":"X","name":{name},"cat":"{kind}","pid":{self._pid},"tid":{self._tids[track]},'
            f'"ts":{begins:.1f},"dur":{ends - begins:.1f}{rest}}}'
        )

    def _open(self, track: str) -> Iterator[str]:
        if track not in self._tids:
            self._tids[track] = tid = self._pid * _TRACKS + len(self._tids) % _TRACKS
            yield _metadata("thread_name", self._pid, {"name": track}, tid=tid)

    def _lane(self, track: str, start: float, end: float) -> str:
        """Spans on one row must not cross, as those of concurrent tasks or requests would."""
        lanes = self._lanes.setdefault(track, [])
        lane = next((lane for lane, free in enumerate(lanes) if free <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        return f"{track} ({lane + 1})" if lane else track

    def _us(self, local: float) -> float:
        return self._at(local) * 1e6


def _metadata(name: str, pid: int, facts: dict[str, Any], **more: int) -> str:
    return json.dumps({"ph": "M", "name": name, "pid": pid, **more, "args": facts})


@lru_cache(maxsize=1024)
def _quoted_site(site: tuple[str, int]) -> str:
    return json.dumps(show_site(site))


def show_site(site: tuple[str, int]) -> str:
    return f"{os.path.basename(site[0])}:{site[1]}" if site[0] else "(a task)"
