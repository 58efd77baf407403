"""Moves state between peers: store entries, a call's private items, and waiting messages.

The donor seals vps at a safe point and streams their state, encoding a block only when the link has
room for it. The heir collects blocks on any thread, which frees the donor at once, and installs
them at a safe point of its own. Every method needs the network's lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._protocol.holdings import is_open, may_install
from phoenix._runtime import parts
from phoenix._runtime.parts import Block
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import CALL, MOVED_CALL, MOVED_USER, PROTOCOL, STATE, USER, Frame
from phoenix._transport.frame_queue import FrameQueue

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


@dataclass
class Arrival:
    source: int
    begin: m.Begin
    blocks: list[Block] = field(default_factory=list)
    waiting: FrameQueue[Frame] = field(default_factory=FrameQueue)  # were in the donor's mailbox
    later: FrameQueue[Frame] = field(default_factory=FrameQueue)  # came after the seal
    complete: bool = False
    shared: bool = False  # the blocks are still part of a checkpoint


class Handoffs:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.arrivals: list[Arrival] = []
        self._stuck: dict[int, tuple[VpSet, ...]] = {}  # by order: the sets that let nothing go

    def serve_orders(self) -> None:
        """At a safe point, give away all that is ordered and not busy."""
        peer = self._peer
        call = peer.calls.call
        stuck, self._stuck = self._stuck, {}
        for give in list(peer.holdings.orders.values()):
            busy = VpSet.empty() if call is None else call.busy()
            sets = give.vps, peer.holdings.held, busy
            # Every wait of every rank comes here, and these sets have an interval for each rank.
            if sets == stuck.get(give.order) or not (vps := (give.vps - busy) & peer.holdings.held):
                self._stuck[give.order] = sets
                continue
            # Past a messages() that others are still in, balance is not worth the mixed phases.
            for_balance = give.adopt and not peer.leaving
            if for_balance and peer.calls.is_ahead:
                continue
            if for_balance and peer.has_returned:
                peer.holdings.last_chance.append(give.order)
                continue
            items = call.export(vps) if call is not None else []
            if items is not None:
                self._seal(give, vps, items)

    def begin(self, source: int, begin: m.Begin) -> None:
        self._peer.post.router.arriving(begin.vps)
        self.arrivals.append(Arrival(source, begin))

    def collect(self, source: int, frame: Frame) -> None:
        arrival = self._streaming_from(source)
        if frame.kind == STATE:
            arrival.blocks.append((frame.body, frame.buffers))
        else:
            frame.kind = USER if frame.kind == MOVED_USER else CALL
            arrival.waiting.append(frame)

    def end(self, source: int) -> None:
        peer = self._peer
        arrival = self._streaming_from(source)
        arrival.complete = True
        peer.post.router.received[source] += 1
        peer.control.request(m.Arrived(arrival.begin.order, arrival.begin.vps))
        peer.alert()

    def install_due(self) -> None:
        for arrival in list(self.arrivals):
            if arrival.complete and may_install(arrival.begin.place, self._peer.calls.place):
                self.arrivals.remove(arrival)
                self._install(arrival)

    def _streaming_from(self, source: int) -> Arrival:
        # A link's streams come one after another, in the order of their Begins.
        return next(each for each in self.arrivals if each.source == source and not each.complete)

    def _seal(self, give: m.Give, vps: VpSet, items: list[Any]) -> None:
        peer = self._peer
        begin = peer.holdings.seal(give, vps, peer.calls.place)
        peer.post.router.sealed(vps, give.destination)
        peer.observer.note("sealed", destination=give.destination, vps=vps, order=give.order)
        stores = {name: shard.take(vps) for name, shard in peer.shards.items()}
        blocks = parts.encode_state(list(items), stores, "move to another peer")
        peer.control.tell(give.destination, begin)
        peer.stream(give.destination, self._frames(blocks, peer.mailbox.take(vps)))
        peer.waiting.notify()

    def _frames(self, blocks: Iterator[Block], waiting: FrameQueue[Frame]) -> Iterator[Frame]:
        try:
            for body, buffers in blocks:
                yield Frame(STATE, 0, 0, body, buffers)
            while waiting:
                frame = waiting.popleft()
                yield replace(frame, kind=MOVED_USER if frame.kind == USER else MOVED_CALL)
            yield Frame(PROTOCOL, 0, 0, *codec.encode(m.End()))
        except Exception as error:
            # Raised into the link, it would close that before the heir could hear the cause.
            self._peer.fail(error)

    def _install(self, arrival: Arrival) -> None:
        peer, begin = self._peer, arrival.begin
        contents = parts.restore(peer, arrival.blocks, arrival.waiting, shared=arrival.shared)
        if contents.reports:
            peer.control.request(m.Reported(begin.place // 3, contents.reports))
        peer.holdings.install(begin, contents.owned)
        peer.observer.note("installed", source=arrival.source, vps=begin.vps, order=begin.order)
        for queue in (arrival.waiting, arrival.later):
            while queue:
                peer.mailbox.put(queue.popleft())
        if is_open(begin.place) and peer.calls.call is not None:
            peer.calls.call.install(begin.vps, contents.items)
        peer.waiting.notify()
