"""Records one peer's trace events, and formats them in Chrome's trace event format.

Recording is on the path of every message, so it only appends a tuple to a queue, and any thread may
do it. The costly formatting happens later, in `drain`. If the queue is full, events are dropped and
the trace says how many.

In the trace, each peer is a process, and each of its *tracks* (activity, calls, messages, each
rank, ...) is a thread. Messages and moves are flow events, which viewers draw as arrows.
"""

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

# Perfetto needs thread ids to be unique across processes, so each peer gets a range of this many.
_TRACKS = 4096
# A longer period of computing or waiting is written in parts, so that a crash cannot lose it all.
_LONGEST_ACTIVITY_S = 1.0
_MESSAGE_US = 0.2

# A pending event: the method that will format it, followed by that method's arguments.
_Event = tuple[Any, ...]


class Timeline:
    """The queue of one peer's trace events. Only one thread at a time may call `drain`.

    The runtime calls `sent` and `arrived` for each of the program's messages that crosses a link.
    """

    def __init__(self, at: Callable[[float], float]) -> None:
        """`at` converts a local time to the job's time."""
        self._job_time = at
        self._pending: deque[_Event] = deque()
        self._dropped = 0
        self.generation = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._me = self._pid = 0
        # When the current period of computing or waiting began, and whether it is waiting.
        self._activity: tuple[float, bool] | None = None
        self._tids: dict[str, int] = {}
        self._lanes: dict[str, list[float]] = {}  # by track, when each row's last span ends

    def begin_generation(self) -> None:
        """Restart the numbering of messages, as every peer does after a recovery."""
        self._sent.clear()
        self._received.clear()

    # Links are FIFO, so the sender and the receiver give a frame the same number just by counting.
    # That number joins the two ends of the message's arrow, and nothing is added to the frame.

    def sent(self, peer: int, frame: AnyFrame) -> None:
        self._sent[peer] += 1
        self._note_message(True, peer, self._sent[peer], frame)

    def arrived(self, peer: int, frame: AnyFrame) -> None:
        self._received[peer] += 1
        self._note_message(False, peer, self._received[peer], frame)

    def activity_changed(self, now: float, is_resting: bool) -> None:
        """Record that at `now` the program began to wait (if `is_resting`) or to compute."""
        if self._has_room():
            self._pending.append((self._activity_change, now, is_resting))

    def operation(self, call: Operation, size: int, start: float, end: float) -> None:
        """Record a finished operation, on its rank's track if it has one.

        Job-wide calls get a track of their own, apart from the frequent sends and receives.
        """
        is_rare = call.rank is None and not call.name.startswith(("P_", "messages", "safe_point"))
        if self._has_room(is_rare):
            track = "calls" if is_rare else "operations"
            track = track if call.rank is None else f"rank {call.rank}"
            self._pending.append((self._operation, track, call.name, call.site, size, start, end))

    def span(self, track: str, name: str, start: float) -> None:
        """Record an interval called `name` on `track`, from `start` until now."""
        if self._has_room(is_rare=True):
            self._pending.append((self._span, track, name, start, perf_counter()))

    def move(self, is_out: bool, other: int, key: tuple[int, ...], details: dict[str, Any]) -> None:
        """Record that vps moved to the peer `other` (if `is_out`) or from it.

        Both peers must give the same `key`, so that the viewer joins their events with an arrow.
        """
        if self._has_room(is_rare=True):
            flow_id = hash((self.generation, *key)) % (1 << 63)
            self._pending.append((self._move, is_out, other, flow_id, details, perf_counter()))

    def mark(self, peer: int, name: str) -> None:
        """Record an instant in the life of `peer`, such as its joining. Marks are never dropped."""
        self._pending.append((self._mark, peer, name, perf_counter()))

    def name_peer(self, peer: int, name: str) -> None:
        self._pending.append((self._name_peer, peer, name))

    def name_tracks_again(self) -> None:
        """Repeat the name of every track, in case later events go to a new file."""
        self._pending.append((self._name_tracks,))

    def drain(self, me: int, *, to_the_end: bool) -> Iterator[str]:
        """Take all pending events from the queue, and yield them as lines of JSON.

        With `to_the_end`, this also closes the current period of computing or waiting.
        """
        self._me, self._pid = me, FIRST_PID + me
        dropped, self._dropped = self._dropped, 0
        for _ in range(len(self._pending)):
            method, *arguments = self._pending.popleft()
            yield from method(*arguments)
        now = perf_counter()
        if dropped:
            self._activity = None
            yield from self._mark(me, f"{dropped} events were left out", now)
        if self._activity is not None and not self._pending:
            since, is_resting = self._activity
            if to_the_end or now - since > _LONGEST_ACTIVITY_S:
                yield from self._activity_change(now, is_resting)

    def _has_room(self, is_rare: bool = False) -> bool:
        """Return True if the queue can take an event. Otherwise count the event as dropped.

        Rare events have twice the limit, so that a flood of messages does not crowd them out.
        """
        has_room = len(self._pending) < _limits.TRACE_PENDING_EVENTS * (2 if is_rare else 1)
        self._dropped += not has_room
        return has_room

    def _note_message(self, is_out: bool, peer: int, number: int, frame: AnyFrame) -> None:
        if self._has_room():
            details = is_out, peer, self.generation, number, size_bytes(frame), perf_counter()
            self._pending.append((self._message, *details))

    # The methods below run in `drain`, and yield each event as one line of JSON.

    def _activity_change(self, now: float, is_resting: bool) -> Iterator[str]:
        if self._activity is not None:
            since, was_resting = self._activity
            now = max(now, since)
            name = "wait" if was_resting else "compute"
            yield from self._slice("activity", f'"{name}"', name, since, now)
        self._activity = now, is_resting

    def _operation(
        self, track: str, name: str, site: tuple[str, int], size: int, start: float, end: float
    ) -> Iterator[str]:
        details = f',"args":{{"site":{_quoted_site(site)},"bytes":{size}}}'
        lane, kind = self._lane(track, start, end), "call" if track == "calls" else "operation"
        yield from self._slice(lane, f'"{name}"', kind, start, end, details)

    def _span(self, track: str, name: str, start: float, end: float) -> Iterator[str]:
        yield from self._slice(self._lane(track, start, end), json.dumps(name), track, start, end)

    def _message(
        self, is_out: bool, peer: int, generation: int, number: int, size: int, now: float
    ) -> Iterator[str]:
        sender, receiver = (self._me, peer) if is_out else (peer, self._me)
        flow_id = (
            f"{generation % 256:x}{sender % 16384:04x}{receiver % 16384:04x}{number % 2**24:06x}"
        )
        name = f"send to {peer}" if is_out else f"arrival from {peer}"
        yield from self._flow_end(
            "messages", "message", name, is_out, flow_id, f'{{"bytes":{size}}}', now
        )

    def _move(
        self, is_out: bool, other: int, flow_id: int, details: dict[str, Any], now: float
    ) -> Iterator[str]:
        name = f"move to {other}" if is_out else f"move from {other}"
        yield from self._flow_end(
            "moves", "move", name, is_out, f"{flow_id:x}", json.dumps(details), now
        )

    def _flow_end(
        self, track: str, kind: str, name: str, is_out: bool, flow_id: str, details: str, now: float
    ) -> Iterator[str]:
        """Yield one end of an arrow, and the very short slice to which the arrow attaches."""
        yield from self._declare_track(track)
        at = f'"cat":"{kind}","pid":{self._pid},"tid":{self._tids[track]},"ts":{self._us(now):.3f}'
        yield f'{{"ph":"X","name":"{name}",{at},"dur":{_MESSAGE_US},"args":{details}}}'
        phase = '"s"' if is_out else '"f","bp":"e"'
        yield f'{{"ph":{phase},"name":"{kind}",{at},"id":"0x{flow_id}"}}'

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
        yield from self._declare_track(track)
        # Both ends are rounded before they are subtracted, or neighbours could overlap.
        begins, ends = round(self._us(start), 1), round(self._us(end), 1)
        yield (
            f'{{"ph":"X","name":{name},"cat":"{kind}","pid":{self._pid},"tid":{self._tids[track]},'
            f'"ts":{begins:.1f},"dur":{ends - begins:.1f}{rest}}}'
        )

    def _declare_track(self, track: str) -> Iterator[str]:
        """Give a track its thread id and yield its name, the first time that the track is used."""
        if track not in self._tids:
            self._tids[track] = tid = self._pid * _TRACKS + len(self._tids) % _TRACKS
            yield _metadata("thread_name", self._pid, {"name": track}, tid=tid)

    def _lane(self, track: str, start: float, end: float) -> str:
        """Return the first row of `track` that is free at `start`, adding a row if none is.

        The format does not allow spans on one row to overlap partly, as the spans of concurrent
        tasks or requests would.
        """
        lanes = self._lanes.setdefault(track, [])
        lane = next((lane for lane, free in enumerate(lanes) if free <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        return f"{track} ({lane + 1})" if lane else track

    def _us(self, local: float) -> float:
        return self._job_time(local) * 1e6


def _metadata(name: str, pid: int, details: dict[str, Any], **more: int) -> str:
    return json.dumps({"ph": "M", "name": name, "pid": pid, **more, "args": details})


@lru_cache(maxsize=1024)
def _quoted_site(site: tuple[str, int]) -> str:
    return json.dumps(show_site(site))


def show_site(site: tuple[str, int]) -> str:
    """Format a call site as `file.py:line`. An operation started as its own task has no site."""
    return f"{os.path.basename(site[0])}:{site[1]}" if site[0] else "(a task)"
