"""A network on trio's virtual clock. It keeps the order that the real one promises, and no more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import trio

from phoenix._address import Address
from phoenix._transport.frame import (
    BULK,
    CALL,
    CONTROL,
    PROTOCOL,
    USER,
    Frame,
    Lane,
    detached,
    size_bytes,
)
from phoenix._transport.interface import Dropped, Exited, Receiver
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


class SimulatedTransport:
    def __init__(self, fabric: Fabric, address: Address) -> None:
        self.lock: AbstractContextManager[object] = nullcontext()
        self.fabric, self.address = fabric, address
        self.links: dict[int, End] = {}
        self._me = -1
        self._receiver: Receiver | None = None
        self._addresses: dict[int, Address] = {}
        self._dropped: set[int] = set()
        self._guests = itertools.count(_FIRST_ACCEPTED_GUEST, -1)
        self._free_at = 0.0  # when the last byte so far will have left this host
        fabric.listeners[address] = self

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def identify(self, peer: int) -> None:
        self._me = peer

    def expect(self, whose: dict[Address, int]) -> None:
        pass

    def introduce(self, peer: int, address: Address) -> None:
        self._addresses[peer] = address

    def send(self, peer: int, lane: Lane, frame: Frame) -> SimulatedSend | None:
        end = self._end_toward(peer)
        if end is None:
            return None
        pending = SimulatedSend(frame)
        written_at = self._carry(end, lane, pending)
        if not frame[4]:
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

    def relayed(self) -> dict[int, list[int]]:
        return {}

    def traffic(self) -> dict[int, tuple[int, int]]:
        return {peer: (end.bytes[0], end.bytes[1]) for peer, end in self.links.items() if peer >= 0}

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        return False

    async def address_toward(self, contact: Address) -> Address:
        await trio.lowlevel.checkpoint()
        if self.fabric.is_cut(self.address, contact):
            await trio.sleep(self.fabric.dead_after_s)
            raise TimeoutError("its host does not answer")
        if contact not in self.fabric.listeners:
            raise ConnectionRefusedError("connection refused")
        return self.address

    async def serve(self) -> None:
        await trio.sleep_forever()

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
        if end.silent_since == silent_since and end.is_open and self._receiver is not None:
            self.drop(end.number)
            self._receiver.on_lost(end.number, "its host does not answer")

    def _stop(self) -> list[End]:
        if self.fabric.listeners.get(self.address) is self:
            del self.fabric.listeners[self.address]
        self._receiver = None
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
        if frame[0] in (USER, CALL):
            fabric.traffic.messages[self._me] += 1
            fabric.traffic.bytes[self._me] += size
        elif frame[0] == PROTOCOL:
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
        if pending.awaited and self._receiver is not None:
            self._receiver.on_written()

    def _draw(self, end: End) -> None:
        while end.streams and end.is_open and self._receiver is not None:
            try:
                frame = next(end.streams[0], None)
            except Exception as error:
                self._receiver.on_error(error)
                return
            if frame is None:
                end.streams.popleft()
                continue
            written_at = self._carry(end, BULK, SimulatedSend(detached(frame)))
            self.fabric.at(written_at, partial(self._draw, end))
            return

    def _arrive(self, end: End, pending: SimulatedSend) -> None:
        if (receiver := self._receiver) is not None:
            pending.detach()
            end.bytes[1] += size_bytes(pending.frame) + _HEADER_BYTES
            try:
                receiver.on_frame(end.number, pending.frame)
            except Exception as error:
                receiver.on_error(error)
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
        if not end.is_open or self._receiver is None:
            return
        end.is_open = False
        self.links.pop(end.number, None)
        self._addresses.pop(end.number, None)
        if trouble is None:
            self._receiver.on_goodbye(end.number)
        else:
            self._receiver.on_lost(end.number, trouble)
