"""The table of links.

Two peers share one link. Each end of it has a name that no other end of any process has, by which
a new connection finds the link that it is for.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from threading import RLock
from time import monotonic
from typing import Final

import trio

from phoenix import _limits
from phoenix._address import Address, show_address
from phoenix._transport.frame import AnyFrame, DirectFrame, Frame, Lane
from phoenix._transport.handshake import (
    GIVEN_UP,
    GUEST,
    LINE,
    LINK,
    NAMELESS,
    SENTINEL,
    STRANGER,
    Acceptor,
    Greeting,
)
from phoenix._transport.interface import (
    LinkClosed,
    LinkLost,
    LinkStats,
    PendingSend,
    RelayLeaving,
    Transport,
)
from phoenix._transport.poller import Poller
from phoenix._transport.progress import ProgressThread
from phoenix._transport.relay.relays import Relays
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import Opened, Terms, welcome
from phoenix._transport.tcp.dial import OnDone
from phoenix._transport.tcp.link import Link
from phoenix._transport.tcp.listener import Door
from phoenix._transport.tcp.reconnector import Attempt, Keeper, MakeDial
from phoenix.errors import JoinError

_FIRST_ACCEPTED_GUEST: Final = -1000
# Kernels probe once a second at most, so a shorter silence means nothing.
_LEAST_DEAD_AFTER_S: Final = 2.0
_LONGEST_DEAD_AFTER_S: Final = 1e6  # the kernel counts milliseconds in 31 bits
_EVENTS_A_POLL: Final = 32


class TcpTransport(Transport):
    """Carries frames over TCP, directly or through relays."""

    def __init__(
        self,
        token: str,
        *,
        listener_fd: int | None = None,
        listen: Address | None = None,
        advertise: Address | None = None,
        tls: bool = True,
        dead_after_s: float = _limits.SILENT_HOST_SECONDS,
    ) -> None:
        super().__init__()
        self.lock = RLock()
        dead_after_s = min(max(dead_after_s, _LEAST_DEAD_AFTER_S), _LONGEST_DEAD_AFTER_S)
        self.terms = Terms(token, tls, dead_after_s)
        self.number = GUEST
        self.port = 0  # at which this peer listens
        self._listen, self._advertise = listen, advertise
        self._guest_numbers = count(_FIRST_ACCEPTED_GUEST, -1)
        self._incarnation, self._serials = os.urandom(8), count()
        self._addresses: dict[int, Address] = {}
        self._keepers: dict[int, Keeper] = {}
        self._links: dict[int, Link] = {}  # the same keepers' links
        self._unended: dict[bytes, Keeper] = {}  # by name; also those that gave up their place
        self._dropped: set[int] = set()
        self._closing = False
        self.poller = Poller()
        self._ready, self._handlers = self.poller.ready, self.poller.handlers
        self._standin = ProgressThread(self.poller, lambda: self._pump())
        self._door: Door | None = None
        self._near_host: str | None = None
        self._relays = Relays(
            self, self._admit, lambda peer: self.events.append((peer, RelayLeaving()))
        )
        if listener_fd is not None:
            self._open_door(socket.socket(fileno=listener_fd))

    def start(self, pump: Callable[[], None]) -> None:
        super().start(pump)
        with self.lock:
            self._relays.start()
        self._standin.start()

    def identify(self, peer: int) -> None:
        with self.lock:
            self.number = peer
            self._relays.identify(peer)
            if self._door is not None:
                self._door.number = peer

    def introduce(self, peer: int, address: Address) -> None:
        with self.lock:
            if peer < 0 and self._addresses.get(peer) != address:
                self.disconnect(peer)
            if keeper := self._keepers.get(peer):
                if keeper.link.closing:
                    self._unseat(keeper)
                else:
                    keeper.address = address
            if peer not in self._dropped:
                self._addresses[peer] = address
                self._relays.introduce(peer, address)

    def send(self, peer: int, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        with self.lock:
            link = self._links.get(peer) or self._dial(peer)
            return link.send(lane, frame) if link else None

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        with self.lock:
            if link := self._links.get(peer) or self._dial(peer):
                link.stream(frames)

    def disconnect(self, peer: int) -> None:
        with self.lock:
            self._addresses.pop(peer, None)
            self._relays.forget(peer)
            if link := self._links.get(peer):
                link.disconnect()
            self._withdraw_events(peer, LinkLost, LinkClosed)

    def drop(self, peer: int) -> None:
        with self.lock:
            self._addresses.pop(peer, None)
            self._relays.drop(peer)
            if peer >= 0:
                self._dropped.add(peer)
            for keeper in [each for each in self._unended.values() if each.peer == peer]:
                keeper.link.cut()
                keeper.cancel()
                self.ended(keeper, None)
                self.poller.call_soon(keeper.link.give_notice)
            self._withdraw_events(peer, LinkLost, LinkClosed, Frame, DirectFrame)

    def _withdraw_events(self, peer: int, *kinds: type) -> None:
        """One poll can queue many events, and the owner may end a link while it handles one."""
        kept = [each for each in self.events if each[0] != peer or not isinstance(each[1], kinds)]
        self.events.clear()
        self.events.extend(kept)

    def reset(
        self, peer: int, cause: str = "its connection was reset", silent_s: float = 0
    ) -> None:
        """Give up the connection of the link to `peer`, and make another."""
        with self.lock:
            if keeper := self._keepers.get(peer):
                keeper.reset(cause, silent_s)

    def stats(self) -> LinkStats:
        with self.lock:
            links = [(peer, link) for peer, link in self._links.items() if peer >= 0]
            traffic = {peer: (link.ledger.sent, link.received) for peer, link in links}
            return LinkStats(traffic, self._relays.relayed())

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        poller = self.poller
        with self.lock:
            if attentive:
                poller.waits += 1
                while poller.before_waiting:
                    next(iter(poller.before_waiting))()
                try:
                    if poller.hunch.follow(patient):
                        return True
                except Exception as error:
                    self.events.append((self.number, error))
                    return True
            elif self._standin.is_current_thread:
                # If it is not needed, then trio's thread had the lock, and was polling.
                if self._standin.is_needed:
                    self._handle(self._ready(0, _EVENTS_A_POLL))
                return True
            events = self._ready(0, _EVENTS_A_POLL)
            if events:
                self._handle(events)
            self._standin.polled_at_s = now_s = monotonic()
            self._standin.attentive = attentive
            poller.hunch.renew(now_s)
            return bool(events)

    async def address_toward(self, contact: Address, peer: int | None = None) -> Address:
        if peer is not None:
            with self.lock:
                self._relays.expect({contact: peer})
        if self._near_host is None or contact not in self._relays.expected:
            self._near_host = await _host_toward(contact)  # one that is expected may be relayed
        near_host = self._near_host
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
        host = near_host if host in ("0.0.0.0", "::") else host
        if contact == (host, port) and contact not in self._relays.expected:
            raise OSError("this peer itself listens there")  # behind a NAT, as another does
        told_host, told_port = self._advertise or ("", 0)
        return told_host or host, told_port or port

    async def serve(self) -> None:
        with suppress(trio.ClosedResourceError):
            while not self._closing:
                await trio.lowlevel.wait_readable(self.poller.fd)
                if not self._closing:
                    self._pump()

    async def close(self, patience_s: float) -> None:
        if self._closing:
            return
        self._closing = True
        self._standin.stop()
        trio.lowlevel.notify_closing(self.poller.fd)
        try:
            with self.lock:
                self._relays.withdraw()
                for peer in {*self._addresses, *self._links}:
                    self.disconnect(peer)
            self._pump()
            with trio.move_on_after(patience_s, shield=True):
                while self._relays.is_needed or not all(
                    each.is_awaited_guest for each in self._unended.values()
                ):
                    await trio.lowlevel.wait_readable(self.poller.fd)
                    self._pump()
        finally:
            with self.lock:
                self._free()
            self._pump()

    def _free(self) -> None:
        for keeper in list(self._unended.values()):
            keeper.link.closing = True
            keeper.link.end(None)
        self._addresses.clear()
        self._relays.close()
        if self._door is not None:
            self._door.close()
        self._ready = lambda *_: []
        self.poller.close()

    def _handle(self, events: list[tuple[int, int]]) -> None:
        for fd, mask in events:
            if handler := self._handlers.get(fd):
                try:
                    handler(mask)
                except Exception as error:
                    self.events.append((self.number, error))

    def _open_door(self, listener: socket.socket) -> None:
        on_leg = self._relays.mesh.chains.on_leg
        self._door = Door(self.poller, listener, self.terms, self._on_proved, on_leg)
        self._door.number, self.port = self.number, listener.getsockname()[1]

    def _admit(self, leg: socket.socket) -> None:
        assert self._door is not None  # nobody knows of a process that does not listen
        self._door.admit(leg)

    def _new_keeper(self, peer: int) -> Keeper:
        name = self._incarnation + next(self._serials).to_bytes(8, "little")
        keeper = Keeper(self, self.events, self._posted, peer, name, self._addresses.get(peer))
        self._keepers[peer] = self._unended[name] = keeper
        self._links[peer] = keeper.link
        return keeper

    def _unseat(self, keeper: Keeper) -> None:
        del self._keepers[keeper.peer], self._links[keeper.peer]

    def _dial(self, peer: int) -> Link | None:
        if peer not in self._addresses:
            return None
        keeper = self._new_keeper(peer)
        keeper.dial()
        return keeper.link

    def _on_proved(self, raw: socket.socket, handshake: Acceptor) -> None:
        greeting, source = handshake.greeting, handshake.source
        keeper = self._find(greeting)
        if source == LINE:
            welcome(raw, handshake.welcome())
            self._relays.mesh.add(Opened(raw, handshake))
        elif handshake.purpose == SENTINEL and keeper is not None:
            if welcome(raw, handshake.welcome()):
                keeper.sentinel.adopt(Opened(raw, handshake))
            else:
                sockets.abort(raw)
        elif keeper is not None:
            keeper.take_call(raw, handshake)
        elif greeting.partner != NAMELESS or source in self._dropped:
            is_ours = greeting.partner == NAMELESS or greeting.partner.startswith(self._incarnation)
            welcome(raw, handshake.welcome(Greeting(answer=GIVEN_UP if is_ours else STRANGER)))
            raw.close()
        elif sockets.is_readable(raw):
            sockets.abort(raw)  # its dialler has dropped it
        else:
            self._take_first_call(raw, handshake)

    def _find(self, greeting: Greeting) -> Keeper | None:
        if greeting.name == NAMELESS:
            return None
        if greeting.partner != NAMELESS:
            keeper = self._unended.get(greeting.partner)
            return keeper if keeper and keeper.partner in (NAMELESS, greeting.name) else None
        # The caller may have missed a welcome.
        return next(
            (each for each in self._unended.values() if each.partner == greeting.name), None
        )

    def _take_first_call(self, raw: socket.socket, handshake: Acceptor) -> None:
        peer = handshake.source if handshake.source >= 0 else next(self._guest_numbers)
        keeper = self._keepers.get(peer)
        if handshake.greeting.received:
            return sockets.abort(raw)
        if keeper is None or keeper.link.said_goodbye:
            keeper = self._new_keeper(peer)
            keeper.link.is_brief = handshake.purpose != LINK
            keeper.welcome(raw, handshake)
        elif keeper.partner == NAMELESS:
            keeper.take_call(raw, handshake)
        else:
            sockets.abort(raw)  # it will call again, when its earlier link has ended here too

    # What keepers call.

    def connect(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> Attempt | None:
        return self._relays.connect(peer, address, make, on_done)

    def opened(self, keeper: Keeper, opened: Opened) -> None:
        self._relays.opened(keeper.peer, opened)
        if self._closing:
            keeper.link.disconnect()

    def ended(self, keeper: Keeper, reason: str | None) -> None:
        del self._unended[keeper.name]
        if self._keepers.get(keeper.peer) is keeper:
            self._unseat(keeper)
            self._addresses.pop(keeper.peer, None)
            self._relays.ended(keeper.peer)
        if keeper.link.closing:
            return
        self.events.append((keeper.peer, LinkClosed() if reason is None else LinkLost(reason)))


async def _host_toward(contact: Address) -> str:
    """This machine's address on a connection to `contact`."""
    endpoint = sockets.numeric_endpoint(contact)
    failure: OSError = TimeoutError("no answer")
    with trio.move_on_after(_limits.CONNECT_SECONDS):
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
