"""The simulated transport, and the network that connects all the transports of a simulation.

The network is a discrete-event simulation on trio's virtual clock. It delays each frame by a seeded
amount, and keeps only the order that the real transport promises: frames stay in order within one
lane of one link, and none overtakes an earlier control frame. It also models the faults of a real
network: partitions, connection resets, and hosts that vanish.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from random import Random

import trio
import trio.testing

from phoenix._address import Address
from phoenix._transport.frame import (
    BULK,
    CALL,
    CONTROL,
    ELECTION,
    PROTOCOL,
    USER,
    AnyFrame,
    Frame,
    Lane,
    detached,
    size_bytes,
)
from phoenix._transport.interface import (
    Dropped,
    Event,
    Exited,
    LinkClosed,
    LinkLost,
    LinkStats,
    SendsWritten,
    Transport,
)

_FIRST_ACCEPTED_GUEST = -1000
_HEADER_BYTES = 24
_DROPPED = Dropped("it has given this peer up")


@dataclass
class TrafficCounts:
    """What each peer sent. `messages` and `bytes` are the program's, `control` the protocol's."""

    messages: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    control: Counter[int] = field(default_factory=Counter)


class SimulatedNetwork:
    """All the links of a simulation, and the one task that moves frames along them."""

    def __init__(
        self,
        random: Random,
        latency_s: float,
        bytes_per_s: float,
        erratic: bool,
        dead_after_s: float,
    ) -> None:
        self.traffic = TrafficCounts()
        self.listeners: dict[Address, SimulatedTransport] = {}
        self.bytes_per_s = bytes_per_s
        self.on_delivery: Callable[[], None] = lambda: None
        self.on_frame: Callable[[LinkEnd, Frame], None] | None = None  # called after each delivery
        self.on_timeout: Callable[[Address, Address], None] = lambda one, other: None
        self.dead_after_s = dead_after_s
        self.vanished: set[Address] = set()
        self.side: frozenset[Address] | None = None  # one side of the present partition
        self._partitioned: dict[LinkEnd, None] = {}  # ends for which it holds back frames
        self._random, self._latency_s, self._erratic = random, latency_s, erratic
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._timer = trio.CancelScope()

    def slowness(self) -> float:
        """Draw a delay factor for one lane of a link. A few are far slower, so frames overtake."""
        return self._random.choice([0.3, 1, 1, 1, 3, 12]) if self._erratic else 1.0

    def delay_s(self, slowness: float) -> float:
        jitter = self._random.expovariate(1) if self._erratic else 1.0
        return self._latency_s * slowness * jitter

    def is_cut(self, one: Address, other: Address) -> bool:
        if one in self.vanished or other in self.vanished:
            return True
        return self.side is not None and (one in self.side) != (other in self.side)

    def partition(self, side: frozenset[Address] | None) -> None:
        """Cut `side` off from the rest. None heals the partition, and held frames then arrive."""
        self.side = side
        partitioned, self._partitioned = self._partitioned, {}
        for end in partitioned:
            self.at(trio.current_time() + self.delay_s(10), partial(self._drain_backlog, end))
        self.watch_links()

    def watch_links(self) -> None:
        for transport in list(self.listeners.values()):
            for end in transport.links.values():
                self.watch(end)

    def watch(self, end: LinkEnd) -> None:
        """Model the keepalive: an end of a cut link times out by itself, if the cut lasts."""
        if not self.is_cut(end.transport.address, end.address):
            end.silent_since = None
        elif end.silent_since is None:
            end.silent_since = now = trio.current_time()
            moment = now + self.dead_after_s * self._random.uniform(0.6, 1)
            self.at(moment, partial(end.transport.time_out, end, now))

    def reset(self, end: LinkEnd) -> None:
        """Model a reset as a pause, since the real transport reconnects and loses nothing."""
        for each in (end, end.other):
            if each is not None and not each.backlog:
                each.backlog.append(lambda: None)
                self.at(trio.current_time() + self.delay_s(40), partial(self._drain_backlog, each))

    def deliver_at(self, end: LinkEnd, moment: float, arrive: Callable[[], None]) -> None:
        """Call `arrive` at `moment`, unless a fault loses or delays what is on its way to `end`."""
        self.at(moment, partial(self._arrive_unless_lost, end, moment, arrive))

    def _arrive_unless_lost(self, end: LinkEnd, moment: float, arrive: Callable[[], None]) -> None:
        if moment <= end.lost_after:
            self.deliver(end, arrive)

    def deliver(self, end: LinkEnd, arrive: Callable[[], None]) -> None:
        """Call `arrive` at once, or queue it behind whatever a fault is holding back."""
        if end.backlog:
            end.backlog.append(arrive)
        elif self.side is not None and self.is_cut(end.transport.address, end.address):
            end.backlog.append(arrive)
            self._partitioned[end] = None
        else:
            arrive()

    def _drain_backlog(self, end: LinkEnd) -> None:
        while end.backlog:
            if self.side is not None and self.is_cut(end.transport.address, end.address):
                self._partitioned[end] = None
                return
            end.backlog.popleft()()

    def some_time_until(self, moment: float) -> float:
        now = trio.current_time()
        return self._random.choice([now, moment, self._random.uniform(now, max(now, moment))])

    def at(self, moment: float, action: Callable[[], None]) -> None:
        """Schedule `action`. Actions for the same moment run in the order of scheduling."""
        heapq.heappush(self._events, (moment, next(self._serial), action))
        if moment < self._timer.deadline:
            self._timer.deadline = moment

    async def run(self) -> None:
        events = self._events
        while True:
            self._timer = trio.CancelScope(deadline=events[0][0] if events else math.inf)
            with self._timer:
                await trio.sleep_forever()
            while events and (events[0][0] <= trio.current_time() or self._skip_to(events[0][0])):
                heapq.heappop(events)[2]()

    def _skip_to(self, moment: float) -> bool:
        """Advance the clock directly if no task would run meanwhile, which saves three trio turns.

        That delays any task that woke together with this one, so it is not done when the simulation
        is used for exact timing.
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


class LinkEnd:
    """One peer's end of a simulated link."""

    def __init__(self, transport: SimulatedTransport, number: int, address: Address) -> None:
        self.transport, self.number, self.address = transport, number, address  # of the far peer
        self.other: LinkEnd | None = None
        self.is_open = True
        self.streams: deque[Iterator[Frame]] = deque()
        self.slowness = [transport.network.slowness() for _ in range(3)]
        self.arrives_at = [0.0, 0.0, 0.0]  # when the last frame of each lane arrives
        self.backlog: deque[Callable[[], None]] = deque()  # arrivals that a fault holds back
        self.lost_after = math.inf  # later arrivals are lost
        self.silent_since: float | None = None
        self.bytes = [0, 0]  # sent, received


class SimulatedSend:
    """A pending send. It reads the sender's buffers late, so reusing them too early shows."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.written = self.awaited = self._is_detached = False

    def detach(self) -> None:
        if not self._is_detached:
            self.frame, self._is_detached = detached(self.frame), True


class SimulatedTransport(Transport):
    """One process's transport. A link is made at the first send to a peer, as over TCP."""

    def __init__(self, network: SimulatedNetwork, address: Address) -> None:
        super().__init__()
        self.network, self.address = network, address
        self.links: dict[int, LinkEnd] = {}
        self._me = -1
        self._is_running = False
        self._addresses: dict[int, Address] = {}
        self._dropped: set[int] = set()
        self._guests = itertools.count(_FIRST_ACCEPTED_GUEST, -1)
        self._free_at = 0.0  # when the last byte so far will have left this host
        network.listeners[address] = self

    def start(self, pump: Callable[[], None]) -> None:
        super().start(pump)
        self._is_running = True

    def identify(self, peer: int) -> None:
        self._me = peer

    def introduce(self, peer: int, address: Address) -> None:
        self._addresses[peer] = address

    def send(self, peer: int, lane: Lane, frame: AnyFrame) -> SimulatedSend | None:
        assert isinstance(frame, Frame)  # mpi4py programs are not simulated
        end = self._end_toward(peer)
        if end is None:
            return None
        pending = SimulatedSend(copy(frame))  # the receiver gets a frame of its own, as over TCP
        written_at = self._transmit(end, lane, pending)
        if not frame.buffers:
            return None
        self.network.at(written_at, partial(self._written, pending))
        return pending

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        if (end := self._end_toward(peer)) is not None:
            end.streams.append(frames)
            if len(end.streams) == 1:
                self.network.at(trio.current_time(), partial(self._send_from_stream, end))

    def disconnect(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if (end := self.links.pop(peer, None)) is not None:
            while self._transmit_from_stream(end) is not None:
                pass  # as over TCP, streams go out before the goodbye
            self._hang_up(end)

    def drop(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if peer >= 0:
            self._dropped.add(peer)
        if (end := self.links.pop(peer, None)) is not None:
            end.lost_after = -math.inf
            end.backlog.clear()
            self._break(end, _DROPPED)

    def stats(self) -> LinkStats:
        ends = self.links.items()
        return LinkStats({peer: (end.bytes[0], end.bytes[1]) for peer, end in ends if peer >= 0})

    async def address_toward(
        self, contact: Address, ids: dict[Address, int] | None = None
    ) -> Address:
        await trio.lowlevel.checkpoint()
        if self.network.is_cut(self.address, contact):
            await trio.sleep(self.network.dead_after_s)
            raise TimeoutError("its host does not answer")
        if contact not in self.network.listeners:
            raise ConnectionRefusedError("connection refused")
        return self.address

    async def close(self, patience_s: float) -> None:
        for end in self._stop():
            self._hang_up(end)

    def crash(self, *, silently: bool = False) -> None:
        """Stop at once. With `silently` the host vanishes, so no kernel closes the sockets."""
        for end in self._stop():
            self._break(end, None if silently else Exited("connection reset"))
        if silently:
            self.network.vanished.add(self.address)
            self.network.watch_links()

    def time_out(self, end: LinkEnd, silent_since: float) -> None:
        if end.silent_since == silent_since and end.is_open and self._is_running:
            self.network.on_timeout(self.address, end.address)
            self.drop(end.number)
            self._report(end.number, LinkLost("its host does not answer"))

    def _stop(self) -> list[LinkEnd]:
        if self.network.listeners.get(self.address) is self:
            del self.network.listeners[self.address]
        self._is_running = False
        self._addresses.clear()
        links, self.links = self.links, {}
        return list(reversed(links.values()))

    def _end_toward(self, peer: int) -> LinkEnd | None:
        """The link to `peer`, which is dialled if need be. None if the peer cannot be addressed."""
        if peer not in self.links and peer in self._addresses and peer not in self._dropped:
            network, address = self.network, self._addresses[peer]
            end = self.links[peer] = LinkEnd(self, peer, address)
            listener = network.listeners.get(address)
            if listener is not None and listener._is_running and 0 <= peer != listener._me:
                listener = None  # a joiner has started over there, so the handshake would fail
            if listener is not None and not (peer >= 0 and self._me in listener._dropped):
                number = self._me if peer >= 0 else next(listener._guests)
                listener._discard_link_for_earlier_id(number, peer)
                end.other = listener.links[number] = LinkEnd(listener, number, self.address)
                end.other.other = end
                network.watch(end.other)
            elif address not in network.vanished:
                refusal = Exited("connection refused") if listener is None else _DROPPED
                refused_at = trio.current_time() + network.delay_s(2)
                network.deliver_at(end, refused_at, partial(self._link_ended, end, refusal))
            network.watch(end)
        return self.links.get(peer)

    def _discard_link_for_earlier_id(self, dialler: int, my_id: int) -> None:
        """Silently end a link that `dialler` opened when this joiner had another id.

        TCP accepts a peer's new link only after its earlier one has ended, so the earlier one's
        goodbye cannot arrive late and be taken for the end of the new one.
        """
        earlier = self.links.get(dialler)
        if earlier is not None and earlier.other is not None and earlier.other.number != my_id:
            earlier.is_open, earlier.lost_after = False, -math.inf
            earlier.backlog.clear()

    def _transmit(self, end: LinkEnd, lane: Lane, pending: SimulatedSend) -> float:
        """Schedule a frame's arrival, and return when its last byte will leave this host."""
        network, frame = self.network, pending.frame
        size = size_bytes(frame) + _HEADER_BYTES
        if frame.kind in (USER, CALL):
            network.traffic.messages[self._me] += 1
            network.traffic.bytes[self._me] += size
        elif frame.kind in (PROTOCOL, ELECTION):
            network.traffic.control[self._me] += 1
        written_at = trio.current_time() + size / network.bytes_per_s
        if lane != CONTROL:
            written_at = self._free_at = max(written_at, self._free_at + size / network.bytes_per_s)
        earliest = written_at + network.delay_s(end.slowness[lane])
        end.arrives_at[lane] = max(earliest, end.arrives_at[lane], end.arrives_at[CONTROL])
        end.bytes[0] += size
        if (other := end.other) is not None:
            network.deliver_at(
                other, end.arrives_at[lane], partial(other.transport._arrive, other, pending)
            )
        return written_at

    def _written(self, pending: SimulatedSend) -> None:
        pending.detach()
        pending.written = True
        if pending.awaited and self._is_running:
            self._report(self._me, SendsWritten())

    def _send_from_stream(self, end: LinkEnd) -> None:
        """Send the next frame of a stream, and come back when that frame has been written."""
        if (written_at := self._transmit_from_stream(end)) is not None:
            self.network.at(written_at, partial(self._send_from_stream, end))

    def _transmit_from_stream(self, end: LinkEnd) -> float | None:
        """Transmit the next frame of the link's streams. Return None if there is none."""
        while end.streams and end.is_open and self._is_running:
            try:
                frame = next(end.streams[0], None)
            except Exception as error:
                self._report(end.number, error)
                return None
            if frame is not None:
                return self._transmit(end, BULK, SimulatedSend(detached(frame)))
            end.streams.popleft()
        return None

    def _arrive(self, end: LinkEnd, pending: SimulatedSend) -> None:
        if self._is_running:
            pending.detach()
            end.bytes[1] += size_bytes(pending.frame) + _HEADER_BYTES
            self._report(end.number, pending.frame)
            self.network.on_delivery()
            if self.network.on_frame is not None:
                self.network.on_frame(end, pending.frame)

    def _hang_up(self, end: LinkEnd) -> None:
        end.is_open = False
        if end.other is not None:
            moment = max(trio.current_time() + self.network.delay_s(1), *end.arrives_at)
            self.network.deliver_at(
                end.other, moment, partial(end.other.transport._link_ended, end.other, None)
            )

    def _break(self, end: LinkEnd, trouble: str | None) -> None:
        """Break a link, which may lose its last frames. The far end learns of `trouble`, if any."""
        end.is_open = False
        if (other := end.other) is not None:
            network = self.network
            other.lost_after = min(other.lost_after, network.some_time_until(max(end.arrives_at)))
            if trouble is not None:
                moment = max(trio.current_time(), other.lost_after) + network.delay_s(1)
                ended = partial(other.transport._link_ended, other, trouble)
                network.at(moment, partial(network.deliver, other, ended))

    def _link_ended(self, end: LinkEnd, trouble: str | None) -> None:
        if not end.is_open or not self._is_running:
            return
        end.is_open = False
        self.links.pop(end.number, None)
        self._addresses.pop(end.number, None)
        self._report(end.number, LinkClosed() if trouble is None else LinkLost(trouble))

    def _report(self, peer: int, event: Event) -> None:
        self.events.append((peer, event))
        self._pump()
