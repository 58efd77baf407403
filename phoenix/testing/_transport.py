"""A network on trio's virtual clock. It keeps the order that the real one promises, and no more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

import trio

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
from phoenix.testing._fabric import End, Fabric

_FIRST_ACCEPTED_GUEST = -1000
_HEADER_BYTES = 24
_DROPPED = Dropped("it has given this peer up")


class SimulatedSend:
    """Reads the sender's buffers as late as a real link might, so that early reuse shows."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.written = self.awaited = self._is_detached = False

    def detach(self) -> None:
        if not self._is_detached:
            self.frame, self._is_detached = detached(self.frame), True


class SimulatedTransport(Transport):
    def __init__(self, fabric: Fabric, address: Address) -> None:
        super().__init__()
        self.fabric, self.address = fabric, address
        self.links: dict[int, End] = {}
        self._me = -1
        self._is_running = False
        self._addresses: dict[int, Address] = {}
        self._dropped: set[int] = set()
        self._guests = itertools.count(_FIRST_ACCEPTED_GUEST, -1)
        self._free_at = 0.0  # when the last byte so far will have left this host
        fabric.listeners[address] = self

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
        written_at = self._carry(end, lane, pending)
        if not frame.buffers:
            return None
        self.fabric.at(written_at, partial(self._written, pending))
        return pending

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        if (end := self._end_toward(peer)) is not None:
            end.streams.append(frames)
            if len(end.streams) == 1:
                self.fabric.at(trio.current_time(), partial(self._draw, end))

    def disconnect(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if (end := self.links.pop(peer, None)) is not None:
            self._hang_up(end)

    def drop(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if peer >= 0:
            self._dropped.add(peer)
        if (end := self.links.pop(peer, None)) is not None:
            end.deaf_from = -math.inf
            end.backlog.clear()
            self._break(end, _DROPPED)

    def stats(self) -> LinkStats:
        ends = self.links.items()
        return LinkStats({peer: (end.bytes[0], end.bytes[1]) for peer, end in ends if peer >= 0})

    async def address_toward(
        self, contact: Address, ids: dict[Address, int] | None = None
    ) -> Address:
        await trio.lowlevel.checkpoint()
        if self.fabric.is_cut(self.address, contact):
            await trio.sleep(self.fabric.dead_after_s)
            raise TimeoutError("its host does not answer")
        if contact not in self.fabric.listeners:
            raise ConnectionRefusedError("connection refused")
        return self.address

    async def close(self, patience_s: float) -> None:
        for end in self._stop():
            self._hang_up(end)

    def crash(self, *, silently: bool = False) -> None:
        """`silently`: the host vanishes, so no kernel is left to close its sockets."""
        for end in self._stop():
            self._break(end, None if silently else Exited("connection reset"))
        if silently:
            self.fabric.vanished.add(self.address)
            self.fabric.watch_links()

    def time_out(self, end: End, silent_since: float) -> None:
        if end.silent_since == silent_since and end.is_open and self._is_running:
            self.drop(end.number)
            self._report(end.number, LinkLost("its host does not answer"))

    def _stop(self) -> list[End]:
        if self.fabric.listeners.get(self.address) is self:
            del self.fabric.listeners[self.address]
        self._is_running = False
        self._addresses.clear()
        links, self.links = self.links, {}
        return list(reversed(links.values()))

    def _end_toward(self, peer: int) -> End | None:
        if peer not in self.links and peer in self._addresses and peer not in self._dropped:
            fabric, address = self.fabric, self._addresses[peer]
            end = self.links[peer] = End(self, peer, address)
            listener = fabric.listeners.get(address)
            if listener is not None and not (peer >= 0 and self._me in listener._dropped):
                number = self._me if peer >= 0 else next(listener._guests)
                end.other = listener.links[number] = End(listener, number, self.address)
                end.other.other = end
                fabric.watch(end.other)
            elif address not in fabric.vanished:
                refusal = Exited("connection refused") if listener is None else _DROPPED
                refused_at = trio.current_time() + fabric.delay_s(2)
                fabric.carry(end, refused_at, partial(self._ended, end, refusal))
            fabric.watch(end)
        return self.links.get(peer)

    def _carry(self, end: End, lane: Lane, pending: SimulatedSend) -> float:
        fabric, frame = self.fabric, pending.frame
        size = size_bytes(frame) + _HEADER_BYTES
        if frame.kind in (USER, CALL):
            fabric.traffic.messages[self._me] += 1
            fabric.traffic.bytes[self._me] += size
        elif frame.kind in (PROTOCOL, ELECTION):
            fabric.traffic.control[self._me] += 1
        written_at = trio.current_time() + size / fabric.bytes_per_s
        if lane != CONTROL:
            written_at = self._free_at = max(written_at, self._free_at + size / fabric.bytes_per_s)
        earliest = written_at + fabric.delay_s(end.slowness[lane])
        end.arrives_at[lane] = max(earliest, end.arrives_at[lane], end.arrives_at[CONTROL])
        end.bytes[0] += size
        if (other := end.other) is not None:
            fabric.carry(
                other, end.arrives_at[lane], partial(other.transport._arrive, other, pending)
            )
        return written_at

    def _written(self, pending: SimulatedSend) -> None:
        pending.detach()
        pending.written = True
        if pending.awaited and self._is_running:
            self._report(self._me, SendsWritten())

    def _draw(self, end: End) -> None:
        while end.streams and end.is_open and self._is_running:
            try:
                frame = next(end.streams[0], None)
            except Exception as error:
                self._report(end.number, error)
                return
            if frame is None:
                end.streams.popleft()
                continue
            written_at = self._carry(end, BULK, SimulatedSend(detached(frame)))
            self.fabric.at(written_at, partial(self._draw, end))
            return

    def _arrive(self, end: End, pending: SimulatedSend) -> None:
        if self._is_running:
            pending.detach()
            end.bytes[1] += size_bytes(pending.frame) + _HEADER_BYTES
            self._report(end.number, pending.frame)
            self.fabric.on_delivery()
            if self.fabric.on_frame is not None:
                self.fabric.on_frame(end, pending.frame)

    def _hang_up(self, end: End) -> None:
        end.is_open = False
        if end.other is not None:
            moment = max(trio.current_time() + self.fabric.delay_s(1), *end.arrives_at)
            self.fabric.carry(
                end.other, moment, partial(end.other.transport._ended, end.other, None)
            )

    def _break(self, end: End, trouble: str | None) -> None:
        """The last frames may be lost. With no `trouble`, the other end hears nothing."""
        end.is_open = False
        if (other := end.other) is not None:
            fabric = self.fabric
            other.deaf_from = min(other.deaf_from, fabric.some_time_until(max(end.arrives_at)))
            if trouble is not None:
                moment = max(trio.current_time(), other.deaf_from) + fabric.delay_s(1)
                ended = partial(other.transport._ended, other, trouble)
                fabric.at(moment, partial(fabric.reach, other, ended))

    def _ended(self, end: End, trouble: str | None) -> None:
        if not end.is_open or not self._is_running:
            return
        end.is_open = False
        self.links.pop(end.number, None)
        self._addresses.pop(end.number, None)
        self._report(end.number, LinkClosed() if trouble is None else LinkLost(trouble))

    def _report(self, peer: int, event: Event) -> None:
        self.events.append((peer, event))
        self._pump()
