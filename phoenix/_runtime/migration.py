"""Moves vps between peers, with their store entries, messages and progress in a job-wide call.

The source *seals* the vps at a safe point: it stops holding them, and forwards their messages from
then on. It streams their state, encoding each block only when the link has room for it. The
destination collects the blocks on any thread, which frees the source at once, and *installs* them
at a safe point of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import Holdings, call_at, is_open, may_install
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.delivery import Delivery, Mailbox
from phoenix._runtime.dispatcher import Dispatcher, message_frame
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.observer import Observer
from phoenix._runtime.stores import Stores
from phoenix._runtime.waiting import Waiting
from phoenix._space.vpset import VpSet
from phoenix._storage.state_blocks import Block, encode_state, restore
from phoenix._transport.frame import CALL, MOVED_CALL, MOVED_USER, STATE, USER, Frame
from phoenix._transport.frame_queue import FrameQueue


@dataclass
class _Arrival:
    """The state of some vps that are moving to this peer, from its first frame until installed."""

    source: int
    begin: m.MoveBegin
    later: FrameQueue[Frame]  # messages that came after the vps were sealed
    earlier: FrameQueue[Frame] = field(default_factory=FrameQueue)  # from the source's mailbox
    blocks: list[Block] = field(default_factory=list)
    is_complete: bool = False
    is_shared: bool = False  # the blocks are still part of a checkpoint


@dataclass
class _Departure:
    """Some vps that have been sealed, until their stream begins."""

    destination: int
    vps: VpSet
    blocks: Iterator[Block]


class Migration:
    """Carries out the leader's orders to move vps, and the program's claims, at safe points."""

    def __init__(
        self,
        holdings: Holdings,
        stores: Stores,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        delivery: Delivery,
        calls: CallTracker,
        observer: Observer,
        machine: Machine,
    ) -> None:
        self.pins = 0  # how many `pinned()` blocks are open; while any is, owned vps stay put
        self.arrivals: list[_Arrival] = []
        self._lock = dispatcher.lock
        self._holdings, self._stores, self._membership = holdings, stores, membership
        self._dispatcher, self._waiting, self._delivery = dispatcher, waiting, delivery
        self._calls, self._observer, self._machine = calls, observer, machine
        # For each order that could move nothing: the ordered, held and busy vps at that time. The
        # order is skipped until one of those sets changes.
        self._blocked: dict[int, tuple[VpSet, ...]] = {}
        dispatcher.on(m.MoveOrder, self._on_move_order)
        dispatcher.on(m.CancelMoveOrder, self._on_cancel_order)
        dispatcher.on(m.ClaimGranted, self._on_claim_granted)
        dispatcher.on(m.MoveBegin, self._on_move_begin)
        dispatcher.on(m.MoveEnd, self._on_move_end)
        for kind in (STATE, MOVED_USER, MOVED_CALL):
            dispatcher.on(kind, self.collect)

    # What the program asks for.

    def pin(self, change: int) -> None:
        """Count a `pinned()` block as entered if `change` is 1, or as left if it is -1."""
        with self._lock:
            self.pins += change
            if self.pins == max(change, 0):  # the first has begun, or the last has ended
                self._waiting.request_safe_point()

    @needs_lock
    def claim(self, vps: VpSet) -> int:
        """Ask the leader to let this peer own exactly `vps`, and return the claim's number."""
        claim = self._holdings.claim(vps)
        self._delivery.mailbox.own(self._holdings.owned)
        self._dispatcher.request(claim)
        return claim.claim

    def must_stay_at_safe_point(self) -> bool:
        """Return whether this peer is leaving, and its program must go no further than here.

        A leaver stops for good at its first safe point outside `pinned()` and outside its part of a
        job-wide call. It goes on if it must first replay to a checkpoint, or reach the job's last
        checkpoint.
        """
        membership = self._membership
        if not membership.is_leaving or membership.is_replaying:
            return False
        if membership.job_is_stopping and not membership.is_dismissed:
            return False
        return not self.pins and self._calls.call is None

    # At safe points.

    @needs_lock
    def trade(self) -> None:
        """Install the vps that have arrived, and send away those that the leader has ordered.

        Call this at a safe point. Vps that are pinned or in use stay until a later one.
        """
        holdings = self._holdings
        self._waiting.set_safe_point_due(False)
        self.take_arrivals()
        if not self.pins:
            self._serve_orders()
        while holdings.orders_to_decline:
            if declined := holdings.decline(holdings.orders_to_decline.pop()):
                self._dispatcher.request(declined)
        if holdings.has_news or self.arrivals or self._membership.is_dismissed:
            self._waiting.set_safe_point_due(True)

    @needs_lock
    def take_arrivals(self) -> None:
        """Install the vps that have arrived, and let the program own them.

        Vps from a peer that was further on in `main` wait until this peer has got far enough.
        """
        holdings, place, held_before = self._holdings, self._calls.place, self._holdings.held
        try:
            for arrival in list(self.arrivals):
                if arrival.is_complete and may_install(arrival.begin.place, place):
                    self.arrivals.remove(arrival)
                    self._install(arrival)
            if holdings.has_news and not self.pins:
                before = holdings.owned, holdings.claims_granted
                holdings.adopt(place, [each.begin.vps for each in self.arrivals])
                if before != (holdings.owned, holdings.claims_granted):
                    self._delivery.mailbox.own(holdings.owned)
                    self._waiting.notify()
        except Exception as error:
            self._dispatcher.fail(error)  # state is lost, so the program must not catch this
        self._machine.reached_safe_point(holdings.held is not held_before)

    # As the source.

    def _on_move_order(self, _: int, give: m.MoveOrder) -> None:
        self._holdings.orders[give.order] = give
        self._waiting.request_safe_point()

    def _on_cancel_order(self, _: int, recall: m.CancelMoveOrder) -> None:
        if not recall.at_once:
            self._holdings.orders_to_decline.append(recall.order)
            self._waiting.request_safe_point()
        elif declined := self._holdings.decline(recall.order):
            self._dispatcher.request(declined)

    def _serve_orders(self) -> None:
        """Seal whatever can go now, and stream it. One pass over the mailbox serves all orders."""
        if departures := list(self._seal_ordered()):
            parts = [each.vps for each in departures]
            queues = _divide(self._delivery.mailbox.take(VpSet.union_of(parts)), parts)
            for each, messages in zip(departures, queues, strict=True):
                self._dispatcher.stream(each.destination, self._frames(each.blocks, messages))
            self._waiting.notify()

    def _seal_ordered(self) -> Iterator[_Departure]:
        holdings, call = self._holdings, self._calls.call
        blocked, self._blocked = self._blocked, {}
        for give in list(holdings.orders.values()):
            busy = VpSet.empty() if call is None else call.busy()
            sets = give.vps, holdings.held, busy
            # Every wait of every rank comes here, so the set arithmetic must not be repeated.
            if sets == blocked.get(give.order) or not (vps := (give.vps - busy) & holdings.held):
                self._blocked[give.order] = sets
                continue
            # If this peer has left a `messages()` that others are still in, a move that only
            # balances the load waits until that call closes.
            is_for_balance = give.adopt and not self._membership.is_leaving
            if is_for_balance and self._calls.is_ahead:
                continue
            if is_for_balance and self._membership.has_returned:
                holdings.orders_to_decline.append(give.order)
                continue
            items = call.export(vps) if call is not None else []
            if items is not None:
                yield self._seal(give, vps, items)

    def _seal(self, give: m.MoveOrder, vps: VpSet, items: list[Any]) -> _Departure:
        destination = give.destination
        begin = self._holdings.seal(give, vps, self._calls.place)
        self._delivery.router.sealed(vps, destination)
        self._observer.note("sealed", destination=destination, vps=vps, order=give.order)
        entries = {name: shard.take(vps) for name, shard in self._stores.shards.items()}
        blocks = encode_state(list(items), entries, "move to another peer")
        self._dispatcher.tell(destination, begin)
        return _Departure(destination, vps, blocks)

    def _frames(self, blocks: Iterator[Block], messages: FrameQueue[Frame]) -> Iterator[Frame]:
        try:
            for body, buffers in blocks:
                yield Frame(STATE, 0, 0, body, buffers)
            while messages:
                frame = messages.popleft()
                yield replace(frame, kind=MOVED_USER if frame.kind == USER else MOVED_CALL)
            yield message_frame(m.MoveEnd())
        except Exception as error:
            # If this reached the transport, the link would close before the other end heard why.
            self._dispatcher.fail(error)

    # As the destination.

    @needs_lock
    def add_saved_part(
        self, part: int, begin: m.MoveBegin, blocks: list[Block], shared: bool
    ) -> None:
        """Queue a part of a checkpoint to be installed, as if it had moved here."""
        later = self._delivery.hold_until_installed(begin.vps)
        self.arrivals.append(_Arrival(part, begin, later, FrameQueue(), list(blocks), True, shared))

    @needs_lock
    def collect(self, source: int, frame: Frame) -> None:
        arrival = self._streaming_from(source)
        if frame.kind == STATE:
            arrival.blocks.append((frame.body, frame.buffers))
        else:
            arrival.earlier.append(replace(frame, kind=USER if frame.kind == MOVED_USER else CALL))

    def discard(self) -> None:
        self.arrivals.clear()

    def _on_claim_granted(self, _: int, granted: m.ClaimGranted) -> None:
        self._holdings.granted(granted)
        self._waiting.request_safe_point()

    def _on_move_begin(self, source: int, begin: m.MoveBegin) -> None:
        self._delivery.router.arriving(begin.vps)
        self.arrivals.append(
            _Arrival(source, begin, self._delivery.hold_until_installed(begin.vps))
        )

    def _on_move_end(self, source: int, _: m.MoveEnd) -> None:
        arrival = self._streaming_from(source)
        arrival.is_complete = True
        self._delivery.router.received[source] += 1  # the whole stream counts as one frame
        self._dispatcher.request(m.MoveArrived(arrival.begin.order, arrival.begin.vps))
        self._waiting.request_safe_point()

    def _streaming_from(self, source: int) -> _Arrival:
        # A link's streams come one after another, in the order in which they began.
        return next(
            each for each in self.arrivals if each.source == source and not each.is_complete
        )

    def _install(self, arrival: _Arrival) -> None:
        begin, call, shards = arrival.begin, self._calls.call, self._stores.shards
        contents = restore(
            arrival.blocks,
            lambda name, entries: shards[name].add(entries),
            arrival.earlier,
            shared=arrival.is_shared,
        )
        if contents.reports:
            self._dispatcher.request(m.CallResults(call_at(begin.place), contents.reports))
        self._holdings.install(begin, contents.owned)
        self._observer.note("installed", source=arrival.source, vps=begin.vps, order=begin.order)
        self._delivery.release_installed(arrival.earlier, arrival.later)
        if is_open(begin.place) and call is not None:
            call.install(begin.vps, contents.items)
        self._waiting.notify()


def _divide(messages: FrameQueue[Frame], parts: list[VpSet]) -> list[FrameQueue[Frame]]:
    """Share out `messages` among the disjoint `parts` that they are for, keeping their order.

    The parts are halved again and again, so each message is looked at about log2(parts) times.
    """
    if len(parts) == 1:
        return [messages]
    half, rest = len(parts) // 2, Mailbox()
    rest.ready = messages
    first = rest.take(VpSet.union_of(parts[:half]))
    return _divide(first, parts[:half]) + _divide(rest.ready, parts[half:])
