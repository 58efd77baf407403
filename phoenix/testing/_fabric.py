"""The simulated wires: their delays, and the faults that cut them."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import TYPE_CHECKING

import trio
import trio.testing

from phoenix._address import Address
from phoenix._transport.frame import Frame

if TYPE_CHECKING:
    from phoenix.testing._transport import SimulatedTransport


@dataclass
class Traffic:
    """By sending peer. `messages` and `bytes` count the program's, not the protocol's."""

    messages: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    control: Counter[int] = field(default_factory=Counter)


class Fabric:
    """All the wires, and the one task that moves frames along them."""

    def __init__(self, random: Random, latency_s: float, bytes_per_s: float, erratic: bool) -> None:
        self.traffic = Traffic()
        self.listeners: dict[Address, SimulatedTransport] = {}
        self.bytes_per_s = bytes_per_s
        self.on_delivery: Callable[[], None] = lambda: None
        self.on_frame: Callable[[End, Frame], None] | None = None  # after its delivery
        self.dead_after_s = 30.0
        self.vanished: set[Address] = set()
        self.side: frozenset[Address] | None = None  # of a partition
        self._stuck: dict[End, None] = {}  # the partition holds back frames for these
        self._random, self._latency_s, self._erratic = random, latency_s, erratic
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._alarm = trio.CancelScope()

    def slowness(self) -> float:
        """For one lane of one link. A few are far slower, which is what lets frames overtake."""
        return self._random.choice([0.3, 1, 1, 1, 3, 12]) if self._erratic else 1.0

    def delay_s(self, slowness: float) -> float:
        jitter = self._random.expovariate(1) if self._erratic else 1.0
        return self._latency_s * slowness * jitter

    def is_cut(self, one: Address, other: Address) -> bool:
        if one in self.vanished or other in self.vanished:
            return True
        return self.side is not None and (one in self.side) != (other in self.side)

    def partition(self, side: frozenset[Address] | None) -> None:
        """None heals it, and what was held back then arrives."""
        self.side = side
        stuck, self._stuck = self._stuck, {}
        for end in stuck:
            self.at(trio.current_time() + self.delay_s(10), partial(self._catch_up, end))
        self.watch_links()

    def watch_links(self) -> None:
        for transport in list(self.listeners.values()):
            for end in transport.links.values():
                self.watch(end)

    def watch(self, end: End) -> None:
        """Each end of a cut link finds out by its own keepalive, if the cut lasts."""
        if not self.is_cut(end.transport.address, end.address):
            end.silent_since = None
        elif end.silent_since is None:
            end.silent_since = now = trio.current_time()
            moment = now + self.dead_after_s * self._random.uniform(0.6, 1)
            self.at(moment, partial(end.transport.time_out, end, now))

    def reset(self, end: End) -> None:
        """The real network makes the connection again and loses nothing, so this is a pause."""
        for each in (end, end.other):
            if each is not None and not each.backlog:
                each.backlog.append(lambda: None)
                self.at(trio.current_time() + self.delay_s(40), partial(self._catch_up, each))

    def carry(self, end: End, moment: float, arrive: Callable[[], None]) -> None:
        """Have something arrive at `end`, unless a fault is in the way."""
        self.at(moment, partial(self._approach, end, moment, arrive))

    def _approach(self, end: End, moment: float, arrive: Callable[[], None]) -> None:
        if moment <= end.deaf_from:
            self.reach(end, arrive)

    def reach(self, end: End, arrive: Callable[[], None]) -> None:
        if end.backlog:
            end.backlog.append(arrive)
        elif self.side is not None and self.is_cut(end.transport.address, end.address):
            end.backlog.append(arrive)
            self._stuck[end] = None
        else:
            arrive()

    def _catch_up(self, end: End) -> None:
        while end.backlog:
            if self.side is not None and self.is_cut(end.transport.address, end.address):
                self._stuck[end] = None
                return
            end.backlog.popleft()()

    def some_time_until(self, moment: float) -> float:
        now = trio.current_time()
        return self._random.choice([now, moment, self._random.uniform(now, max(now, moment))])

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._serial), action))
        if moment < self._alarm.deadline:
            self._alarm.deadline = moment

    async def run(self) -> None:
        agenda = self._agenda
        while True:
            self._alarm = trio.CancelScope(deadline=agenda[0][0] if agenda else math.inf)
            with self._alarm:
                await trio.sleep_forever()
            while agenda and (agenda[0][0] <= trio.current_time() or self._skip_to(agenda[0][0])):
                heapq.heappop(agenda)[2]()

    def _skip_to(self, moment: float) -> bool:
        """Move the clock on if no task would run meanwhile, which saves three turns of trio.

        A task that woke together with this one is thereby delayed, so exact timing forbids it.
        """
        gap_s = moment - trio.current_time()
        if not self._erratic:
            return False
        statistics = trio.lowlevel.current_statistics()
        if statistics.tasks_runnable or statistics.seconds_to_next_deadline <= gap_s:
            return False
        clock = trio.lowlevel.current_clock()
        assert isinstance(clock, trio.testing.MockClock)
        clock.jump(gap_s)
        return True


class End:
    """One end of a link."""

    def __init__(self, transport: SimulatedTransport, number: int, address: Address) -> None:
        self.transport, self.number, self.address = transport, number, address  # the far peer's
        self.other: End | None = None
        self.is_open = True
        self.streams: deque[Iterator[Frame]] = deque()
        self.slowness = [transport.fabric.slowness() for _ in range(3)]
        self.arrives_at = [0.0, 0.0, 0.0]  # the last frame of each lane
        self.backlog: deque[Callable[[], None]] = deque()  # arrivals that a fault holds back
        self.deaf_from = math.inf  # later arrivals are lost
        self.silent_since: float | None = None
        self.bytes = [0, 0]  # sent, received
