"""The table of links.

Two peers share one connection. If both dial at once, the lower number's dial wins: the lower peer
keeps the other's call waiting, as a spare in case its own fails, and the higher drops its dial
when the lower's arrives. No frame is written before the welcome, so none is lost either way.
"""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import count
from threading import RLock
from time import monotonic
from typing import Final

import trio

from phoenix import limits
from phoenix.errors import JoinError
from phoenix.runtime.network import Parcel, Receiver
from phoenix.runtime.tcp import sockets
from phoenix.runtime.tcp.dial import Dial
from phoenix.runtime.tcp.door import Door
from phoenix.runtime.tcp.link import Link
from phoenix.runtime.tcp.poller import Poller
from phoenix.runtime.tcp.standin import StandIn
from phoenix.wire.address import show_address
from phoenix.wire.frame import Address, Frame, Lane
from phoenix.wire.handshake import GUEST, Acceptor, Dialler

_FIRST_ACCEPTED_GUEST: Final = -1000
_EVENTS_A_POLL: Final = 32
# Reading a link outright saves the system call that asks which is ready. This many attentive polls
# in a row may do so, for this long, before all sockets are looked at again.
_HUNCHES: Final = 3
_HUNCHES_S: Final = 0.0001


class TcpNetwork:
    """Implements `phoenix.runtime.network.Network`."""

    _receiver: Receiver

    def __init__(
        self,
        token: str,
        *,
        listener_fd: int | None = None,
        listen: Address | None = None,
        advertise: Address | None = None,
        tls: bool = True,
        dead_after_s: float = 30.0,
    ) -> None:
        self.lock: AbstractContextManager[object] = RLock()
        self._token, self._listen, self._advertise = token, listen, advertise
        self._number = GUEST
        self._guest_numbers = count(_FIRST_ACCEPTED_GUEST, -1)
        self._addresses: dict[int, Address] = {}
        self._links: dict[int, Link] = {}
        self._unended: set[Link] = set()  # also those that gave up their place in `_links`
        self._dials: dict[Link, Dial] = {}
        self._spares: dict[Link, tuple[socket.socket, Acceptor]] = {}
        self._closing = False
        self._hunches_left, self._hunches_end_s = 0, 0.0
        self._poller = Poller()
        self._ready, self._handlers = self._poller.ready, self._poller.handlers
        self._standin = StandIn(self._poller, self._stand_in)
        self._door: Door | None = None
        if listener_fd is not None:
            self._open_door(socket.socket(fileno=listener_fd))

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._standin.start()

    def identify(self, peer: int) -> None:
        self._number = peer

    def introduce(self, peer: int, address: Address) -> None:
        if peer < 0 and self._addresses.get(peer) != address:
            self.disconnect(peer)
        link = self._links.get(peer)
        if link is not None and link.closing:
            del self._links[peer]
        self._addresses[peer] = address

    def send(self, peer: int, lane: Lane, frame: Frame) -> Parcel | None:
        link = self._links.get(peer) or self._dial(peer)
        return link.send(lane, frame) if link else None

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        if link := self._links.get(peer) or self._dial(peer):
            link.stream(frames)

    def disconnect(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if link := self._links.get(peer):
            link.disconnect()

    def drop(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        if link := self._links.get(peer):
            link.closing = True
            link.end(None)

    def relayed(self) -> dict[int, list[int]]:
        return {}

    def traffic(self) -> dict[int, tuple[int, int]]:
        return {}

    def poll(self, attentive: bool) -> bool:
        hunch = self._poller.hunch
        if hunch and attentive and self._hunches_left and monotonic() < self._hunches_end_s:
            self._hunches_left -= 1
            try:
                return hunch()
            except Exception as error:
                self._receiver.on_error(error)
                return True
        events = self._ready(0, _EVENTS_A_POLL)
        if events:
            self._handle(events)
        self._standin.polled_at_s = now_s = monotonic()
        self._standin.attentive = attentive
        self._hunches_left, self._hunches_end_s = _HUNCHES, now_s + _HUNCHES_S
        return bool(events)

    async def address_toward(self, contact: Address) -> Address:
        near_host = await _host_toward(contact)
        if self._door is None:
            wanted = self._listen or (near_host, 0)
            try:
                listener = sockets.listen(wanted)
            except OSError as error:
                raise JoinError(
                    f"cannot listen at {show_address(wanted)}: {sockets.explain(error)}; "
                    "give --listen a free port on an address of this machine"
                ) from error
            with self.lock:
                self._open_door(listener)
        assert self._door is not None
        host, port = self._door.listener.getsockname()[:2]
        told_host, told_port = self._advertise or ("", 0)
        return told_host or (near_host if host in ("0.0.0.0", "::") else host), told_port or port

    async def serve(self) -> None:
        with suppress(trio.ClosedResourceError):
            while not self._closing:
                await trio.lowlevel.wait_readable(self._poller.fd)
                if not self._closing:
                    self._pump()
        await trio.sleep_forever()

    async def close(self, patience_s: float) -> None:
        if self._closing:
            return
        self._closing = True
        self._standin.stop()
        trio.lowlevel.notify_closing(self._poller.fd)
        try:
            with self.lock:
                for peer in {*self._addresses, *self._links}:
                    self.disconnect(peer)
            self._pump()
            with trio.move_on_after(patience_s, shield=True):
                while self._unended:
                    await trio.lowlevel.wait_readable(self._poller.fd)
                    self._pump()
        finally:
            with self.lock:
                self._free()

    def _free(self) -> None:
        for link in list(self._unended):
            link.closing = True
            link.end(None)
        self._addresses.clear()
        if self._door is not None:
            self._door.close()
        self._ready = lambda *_: []
        self._poller.close()

    def _pump(self) -> None:
        with self.lock:
            self.poll(False)

    def _stand_in(self) -> None:
        with self.lock:
            if self._standin.is_needed:  # else trio's thread had the lock, and was polling
                self._handle(self._ready(0, _EVENTS_A_POLL))

    def _handle(self, events: list[tuple[int, int]]) -> None:
        for fd, mask in events:
            if handler := self._handlers.get(fd):
                try:
                    handler(mask)
                except Exception as error:
                    self._receiver.on_error(error)

    def _open_door(self, listener: socket.socket) -> None:
        self._door = Door(
            self._poller, listener, lambda: Acceptor(self._token, self._number), self._on_proved
        )

    def _new_link(self, peer: int) -> Link:
        link = self._links[peer] = Link(peer, self._poller, self._receiver, self._on_end)
        self._unended.add(link)
        return link

    def _dial(self, peer: int) -> Link | None:
        if peer not in self._addresses:
            return None
        link = self._new_link(peer)
        names = (GUEST, GUEST) if peer < 0 else (self._number, peer)
        self._dials[link] = Dial(
            self._poller,
            self._addresses[peer],
            partial(Dialler, self._token, *names),
            partial(self._on_dialled, link),
        )
        return link

    def _on_dialled(self, link: Link, outcome: socket.socket | str) -> None:
        del self._dials[link]
        if not isinstance(outcome, str):
            self._drop_rivals(link)
            link.open(outcome)
        elif link in self._spares:
            self._welcome(link, *self._spares.pop(link))
        else:
            link.end(outcome)

    def _on_proved(self, connection: socket.socket, handshake: Acceptor) -> None:
        peer = handshake.source if handshake.source >= 0 else next(self._guest_numbers)
        link = self._links.get(peer)
        if link is None or link.said_goodbye:
            self._welcome(self._new_link(peer), connection, handshake)
        elif link.is_open:
            connection.close()  # it lost a race, and its dialler has dropped it
        elif peer < self._number:
            self._welcome(link, connection, handshake)
        else:
            if link in self._spares:
                self._spares[link][0].close()
            self._spares[link] = connection, handshake

    def _welcome(self, link: Link, connection: socket.socket, handshake: Acceptor) -> None:
        self._drop_rivals(link)
        with suppress(OSError):  # reading will tell
            connection.send(handshake.welcome(), sockets.SEND_FLAGS)
        link.open(connection)
        if self._closing:
            link.disconnect()

    def _drop_rivals(self, link: Link) -> None:
        if link in self._dials:
            self._dials.pop(link).cancel()
        if link in self._spares:
            self._spares.pop(link)[0].close()

    def _on_end(self, link: Link, reason: str | None) -> None:
        self._drop_rivals(link)
        self._unended.discard(link)
        if self._links.get(link.peer) is link:
            del self._links[link.peer]
            self._addresses.pop(link.peer, None)
        if link.closing:
            return
        if reason is None:
            self._receiver.on_goodbye(link.peer)
        else:
            self._receiver.on_lost(link.peer, reason)


async def _host_toward(contact: Address) -> str:
    """This machine's address on a connection to `contact`."""
    endpoint = sockets.numeric_endpoint(contact)
    failure: OSError = TimeoutError("no answer")
    with trio.move_on_after(limits.CONNECT_SECONDS):
        for family, where in (
            [endpoint]
            if endpoint
            else await trio.to_thread.run_sync(sockets.resolve, contact, abandon_on_cancel=True)
        ):
            try:
                with trio.socket.socket(family) as probe:
                    await probe.connect(where)
                    return str(probe.getsockname()[0])
            except OSError as error:
                failure = error
    raise failure
