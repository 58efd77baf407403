"""The TCP transport: the table of links, and the entry points that take the transport's lock.

Two peers share one link. Each link is a `TcpLink`, which moves the bytes, and a `Reconnector`,
which supplies it with connections. Each end of a link has a name that is unique among all
processes, and a new connection uses these names to say which link it is for.

One lock guards the transport and all its parts. The public methods here take it, as does
`PendingSend.detach`. Everything else runs inside one of those, mostly as a handler inside `poll`.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from threading import get_ident
from time import monotonic
from typing import ClassVar, Final

import trio

from phoenix import _limits, _native
from phoenix._address import Address, show_address
from phoenix._codec.buffer_pool import allocate
from phoenix._locks import needs_lock, new_lock
from phoenix._transport.frame import AnyFrame, DirectFrame, Frame, Lane
from phoenix._transport.handshake import (
    CLIENT,
    CONTROL_LINK,
    FOR_RANKS,
    GIVEN_UP,
    KEEPALIVE,
    LINK,
    NAMELESS,
    UNKNOWN_LINK,
    Acceptor,
    LinkGreeting,
)
from phoenix._transport.interface import (
    LinkClosed,
    LinkLost,
    LinkStats,
    LinkTable,
    PendingSend,
    RelayLeaving,
    Transport,
)
from phoenix._transport.poller import Poller
from phoenix._transport.posted_frame import PostedFrame
from phoenix._transport.progress_thread import ProgressThread
from phoenix._transport.relay.relays import Relays
from phoenix._transport.tcp import sockets
from phoenix._transport.tcp.connection import ConnectionSettings, OpenConnection, send_welcome
from phoenix._transport.tcp.dial import Dial, DialFailure, DialRequest, OnDone
from phoenix._transport.tcp.lending import Lender
from phoenix._transport.tcp.link import LinkContext, TcpLink
from phoenix._transport.tcp.listener import Listener
from phoenix._transport.tcp.reconnector import Reconnector
from phoenix._transport.tcp.tuning import SharedTuning
from phoenix.errors import JoinError

# Clients that dial this peer are numbered downwards from here.
_FIRST_ACCEPTED_CLIENT: Final = -1000
# Kernels send a keepalive probe at most once a second, so a shorter silence means nothing.
_LEAST_DEAD_AFTER_S: Final = 2.0
_LONGEST_DEAD_AFTER_S: Final = 1e6  # the kernel counts milliseconds in 31 bits
_SOCKETS_A_POLL: Final = 32


class TcpTransport(Transport):
    """Carries frames over TCP, directly or through relays.

    `listener_fd` is a socket that the launcher has bound already. Without one, `address_toward`
    begins to listen, at `listen` if that is given. `advertise` replaces the host or the port that
    other peers are told to dial. A peer whose host is silent for `dead_after_s` is reported lost.
    With `shared_memory`, links within one host use that in place of their connections if they can.
    """

    _RELAYS: ClassVar[type[Relays]] = Relays

    def __init__(
        self,
        token: str,
        *,
        listener_fd: int | None = None,
        listen: Address | None = None,
        advertise: Address | None = None,
        tls: bool = True,
        dead_after_s: float = _limits.SILENT_HOST_SECONDS,
        shared_memory: bool = True,
    ) -> None:
        super().__init__()
        self._lock = new_lock()
        dead_after_s = min(max(dead_after_s, _LEAST_DEAD_AFTER_S), _LONGEST_DEAD_AFTER_S)
        self.settings = ConnectionSettings(token, tls, dead_after_s)
        self.shares_memory = shared_memory and _native.IS_COMPILED
        self.number = CLIENT  # this peer's id, once it has one
        self.port = 0  # the port at which this peer listens
        self._listen, self._advertise = listen, advertise
        self._client_numbers = count(_FIRST_ACCEPTED_CLIENT, -1)
        self._incarnation, self._serials = os.urandom(8), count()  # the two halves of link names
        self._addresses: dict[int, Address] = {}
        self._reconnectors: dict[int, Reconnector] = {}  # of the current link to each peer
        self._links: dict[int, TcpLink] = {}  # the same links, to save `send` a step
        # Every link that has not ended. This includes closing links that a newer one has replaced.
        self._by_name: dict[bytes, Reconnector] = {}
        self._dropped: set[int] = set()
        self._closing = False
        self._poller, self._tuning = Poller(self._lock), SharedTuning()
        self._lender = Lender(self._poller)
        self.context = LinkContext(
            self._poller, self.events, self._posted, self._tuning, self._lender
        )
        self._ready, self._handlers = self._poller.ready, self._poller.handlers
        self._progress = ProgressThread(self._poller, lambda: self._pump())
        self._listener: Listener | None = None
        # Gets the label and the socket of each connection that `connect_for_ranks` makes to here.
        self.on_connection_for_ranks: Callable[[bytes, socket.socket], None] = _hang_up
        self._near_host: str | None = None  # this machine's address, as the latest contact sees it
        self.relays = self._RELAYS(
            self._poller,
            self.settings,
            reset=self.reset,
            admit=self._admit,
            on_relay_leaving=lambda peer: self.events.append((peer, RelayLeaving())),
        )
        if listener_fd is not None:
            with self._lock:
                self._start_listening(socket.socket(fileno=listener_fd))

    # Moving frames.
    #
    # `send` and `poll` are on the path of every message, and a `with` statement would double what
    # the lock costs them. They acquire it inside the `try`, so that a KeyboardInterrupt that comes
    # just after `acquire` cannot leave it held.

    def send(self, peer: int, lane: Lane, frame: AnyFrame) -> PendingSend | None:
        lock = self._lock
        try:
            lock.acquire()
            link = self._links.get(peer) or self._dial(peer)
            return link.send(lane, frame) if link else None
        finally:
            lock.release()

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        lock, progress, lender = self._lock, self._progress, self._lender
        try:
            lock.acquire()
            if lender.thread and (
                attentive or get_ident() != progress.ident or lender.thread.needs_attention()
            ):
                lender.recall()
            if attentive:
                try:
                    if self._tuning.on_wait(patient):
                        return True
                except Exception as error:
                    self.events.append((self.number, error))
                    return True
            is_program = attentive or get_ident() != progress.ident
            if not is_program and not progress.is_needed:
                return False  # the program polled while the progress thread waited for a lock
            ready, now_s = self._ready(0, _SOCKETS_A_POLL), monotonic()
            self._tuning.begin_poll(attentive, now_s)
            for fd, mask in ready:
                if handler := self._handlers.get(fd):  # an earlier handler may have closed it
                    try:
                        handler(mask)
                    except Exception as error:
                        self.events.append((self.number, error))
            if is_program:
                progress.polled_at_s = now_s = monotonic()
                progress.attentive = attentive
                self._tuning.renew_preferred(now_s)
            elif lender.candidates or lender.thread:
                lender.lend()
            return len(ready) > self._tuning.idle_rings
        finally:
            lock.release()

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        with self._lock:
            if link := self._links.get(peer) or self._dial(peer):
                link.stream(frames)

    def stop_filling(self, buffer: memoryview) -> None:
        with self._lock:
            self._lender.recall()
            self._redirect(lambda gap: allocate(len(gap)) if gap.obj is buffer.obj else gap)

    def withdraw_frame(self, posted: PostedFrame, *, is_consumed: bool) -> None:
        with self._lock:
            super().withdraw_frame(posted, is_consumed=is_consumed)
            if not posted.is_claimed or (posted.is_complete and is_consumed):
                return
            self._lender.recall()  # the transfer thread may be writing to the posted buffers
            posted.move_out()
            self._redirect(posted.redirected)

    def _redirect(self, redirected: Callable[[memoryview], memoryview]) -> None:
        for reconnector in self._by_name.values():
            reconnector.link.redirect(redirected)

    # Managing links.

    def identify(self, peer: int) -> None:
        with self._lock:
            self.number = peer
            self.relays.identify(peer)
            if self._listener is not None:
                self._listener.number = peer

    def introduce(self, peer: int, address: Address) -> None:
        with self._lock:
            if peer < 0 and self._addresses.get(peer) != address:
                self.disconnect(peer)
            if reconnector := self._reconnectors.get(peer):
                if reconnector.link.closing:
                    self._remove_current(reconnector)
                else:
                    reconnector.address = address
            if peer not in self._dropped:
                self._addresses[peer] = address
                self.relays.introduce(peer, address)

    def disconnect(self, peer: int) -> None:
        with self._lock:
            self._say_goodbye(peer)
            self._withdraw_events(peer, (LinkLost, LinkClosed, RelayLeaving))

    def drop(self, peer: int) -> None:
        with self._lock:
            self._addresses.pop(peer, None)
            self.relays.drop(peer)
            if peer >= 0:
                self._dropped.add(peer)
            for reconnector in [each for each in self._by_name.values() if each.peer == peer]:
                reconnector.link.cut()
                reconnector.cancel()
                self.on_link_ended(reconnector, None)
                # Events are queued only inside a poll, because only then does the owner look.
                self._poller.call_soon(reconnector.link.report_written)
            self._withdraw_events(peer, (LinkLost, LinkClosed, RelayLeaving, Frame, DirectFrame))

    def reset(
        self, peer: int, cause: str = "its connection was reset", silent_s: float = 0
    ) -> None:
        """Give up the present connection to `peer` and make another. The link loses nothing."""
        with self._lock:
            if reconnector := self._reconnectors.get(peer):
                reconnector.reset(cause, silent_s)

    def connect_for_ranks(
        self, peer: int, label: bytes, on_done: Callable[[socket.socket | None, bool], None]
    ) -> None:
        """Make a connection to `peer` that belongs to no link, and give it a label of 16 bytes.

        A later poll calls `on_done` with the socket, or None, and with whether it avoids relays.
        """

        def make(target: int, over: socket.socket | None, on_dialled: OnDone) -> Dial:
            request = DialRequest(self.number, target, FOR_RANKS, LinkGreeting(label))
            assert address is not None
            return Dial(self._poller, self.settings, over or address, request, on_dialled)

        def finish(outcome: OpenConnection | DialFailure) -> None:
            if isinstance(outcome, OpenConnection):
                on_done(outcome.raw, outcome.is_dialled)
            else:
                on_done(None, False)

        with self._lock:
            if (address := self._addresses.get(peer)) is None:
                self._poller.call_soon(lambda: on_done(None, False))
            else:
                self.relays.attempt(peer, address, make, finish)

    def stats(self) -> LinkStats:
        with self._lock:
            links = {peer: link for peer, link in self._links.items() if peer >= 0}
            traffic = {peer: link.traffic_with_copies() for peer, link in links.items()}
            shared = {peer for peer, link in links.items() if link.ring}
            return LinkStats(traffic, self.relays.relayed(), shared)

    def shares_memory_with(self, peer: int) -> bool:
        link = self._links.get(peer)
        return link is not None and link.ring is not None

    def note_copied(self, peer: int, sent_bytes: int, received_bytes: int) -> None:
        if link := self._links.get(peer):
            link.copied_out_bytes += sent_bytes
            link.copied_in_bytes += received_bytes

    def open_to_extension(self) -> LinkTable:
        return LinkTable(self._lock, self._links, self.events, self._progress.note_attention)

    async def address_toward(
        self, contact: Address, ids: dict[Address, int] | None = None
    ) -> Address:
        ids = ids or {}
        with self._lock:
            self.relays.expect(ids)
        # A contact whose id is known may be reachable only through a relay, so it is not probed.
        if self._near_host is None or contact not in ids:
            self._near_host = await _host_toward(contact)
        near_host = self._near_host
        if self._listener is None:
            wanted = self._listen or (near_host, 0)
            try:
                listening = sockets.listen(wanted)
            except OSError as error:
                raise JoinError(
                    f"cannot listen at {show_address(wanted)}: {sockets.explain(error)}; "
                    "give --listen a free port on an address of this machine"
                ) from error
            with self._lock:
                self._start_listening(listening)
        assert self._listener is not None and self._listener.listening is not None
        host, port = self._listener.listening.getsockname()[:2]
        host = near_host if host in ("0.0.0.0", "::") else host
        if contact == (host, port) and contact not in ids:
            # Two peers behind different NATs can have the same private address.
            raise OSError("this peer itself listens there")
        told_host, told_port = self._advertise or ("", 0)
        return told_host or host, told_port or port

    @needs_lock
    def _say_goodbye(self, peer: int) -> None:
        self._addresses.pop(peer, None)
        self.relays.forget(peer)
        if link := self._links.get(peer):
            link.disconnect()

    @needs_lock
    def _withdraw_events(self, peer: int, kinds: tuple[type, ...]) -> None:
        """Remove the queued events of these kinds that are about `peer`.

        One poll can queue many events, and the owner may end a link while it handles the first.
        The later ones must then not be seen, just as if they had not yet happened.
        """
        events = self.events
        kept = [each for each in events if each[0] != peer or not isinstance(each[1], kinds)]
        if len(kept) < len(events):
            events.clear()
            events.extend(kept)

    # Starting and stopping.

    def start(self, pump: Callable[[], None]) -> None:
        super().start(pump)
        with self._lock:
            self.relays.start()
        self._progress.start()

    async def serve(self) -> None:
        with suppress(trio.ClosedResourceError):
            while not self._closing:
                await trio.lowlevel.wait_readable(self._poller.fd)
                if not self._closing:
                    self._pump()

    async def close(self, patience_s: float) -> None:
        if self._closing:
            return
        self._closing = True
        self._progress.stop()
        trio.lowlevel.notify_closing(self._poller.fd)
        try:
            # No event is withdrawn here, since another thread may be taking them from the queue.
            with self._lock:
                self.relays.withdraw()
                for peer in {*self._addresses, *self._links}:
                    self._say_goodbye(peer)
            self._pump()
            with trio.move_on_after(patience_s, shield=True):
                while not self._is_finished():
                    await trio.lowlevel.wait_readable(self._poller.fd)
                    self._pump()
        finally:
            with self._lock:
                self._free()
            self._pump()  # for the `SendsWritten` of sends that were given up

    def _is_finished(self) -> bool:
        """Whether `close` can stop waiting: all links have ended, and no peer needs this relay.

        Links to disconnected clients do not count, since no goodbye can reach them.
        """
        with self._lock:
            return not self.relays.is_needed and all(
                each.is_disconnected_client for each in self._by_name.values()
            )

    @needs_lock
    def _free(self) -> None:
        for reconnector in list(self._by_name.values()):
            reconnector.link.closing = True
            reconnector.link.end(None)
        self._addresses.clear()
        self.relays.close()
        if self._listener is not None:
            self._listener.close()
        self._ready = lambda *_: []
        self._poller.close()

    # Making links, and finding the link that an accepted connection is for.

    @needs_lock
    def _start_listening(self, listening: socket.socket) -> None:
        on_hop = self.relays.mesh.circuits.on_hop
        self._listener = Listener(self._poller, listening, self.settings, self._on_proved, on_hop)
        self._listener.number, self.port = self.number, listening.getsockname()[1]

    def _admit(self, connection: socket.socket) -> None:
        assert self._listener is not None  # no peer knows of a process that does not listen
        self._listener.admit(connection)

    def _new_link(self, peer: int) -> Reconnector:
        name = self._incarnation + next(self._serials).to_bytes(8, "little")
        reconnector = Reconnector(self, peer, name, self._addresses.get(peer))
        self._reconnectors[peer] = self._by_name[name] = reconnector
        self._links[peer] = reconnector.link
        return reconnector

    def _remove_current(self, reconnector: Reconnector) -> None:
        del self._reconnectors[reconnector.peer], self._links[reconnector.peer]

    @needs_lock
    def _dial(self, peer: int) -> TcpLink | None:
        if peer not in self._addresses:
            return None
        reconnector = self._new_link(peer)
        reconnector.dial()
        return reconnector.link

    @needs_lock
    def _on_proved(self, raw: socket.socket, handshake: Acceptor) -> None:
        """Hand an accepted connection to its link or to the relays, or refuse it.

        The listener calls this once the dialler has proved that it knows the token.
        """
        greeting, source = handshake.greeting, handshake.source
        reconnector = self._find(greeting)
        if source == CONTROL_LINK:
            send_welcome(raw, handshake.welcome())
            self.relays.mesh.add(OpenConnection(raw, handshake))
        elif handshake.purpose == FOR_RANKS:
            send_welcome(raw, handshake.welcome())
            self.on_connection_for_ranks(greeting.name, raw)
        elif handshake.purpose == KEEPALIVE and reconnector is not None:
            if send_welcome(raw, handshake.welcome()):
                reconnector.keepalive.adopt(OpenConnection(raw, handshake))
            else:
                sockets.abort(raw)
        elif reconnector is not None:
            reconnector.on_incoming(raw, handshake)
        elif greeting.partner != NAMELESS or source in self._dropped:
            # The dialler wants a link that has ended here, or that another process had.
            is_ours = greeting.partner == NAMELESS or greeting.partner.startswith(self._incarnation)
            answer = GIVEN_UP if is_ours else UNKNOWN_LINK
            send_welcome(raw, handshake.welcome(LinkGreeting(answer=answer)))
            raw.close()
        elif sockets.is_readable(raw):
            sockets.abort(raw)  # a dialler sends nothing before the welcome, so it has hung up
        else:
            self._accept_new_link(raw, handshake)

    def _find(self, greeting: LinkGreeting) -> Reconnector | None:
        """The existing link that a dialler's greeting refers to, if any."""
        if greeting.name == NAMELESS:
            return None
        if greeting.partner != NAMELESS:
            found = self._by_name.get(greeting.partner)
            return found if found and found.partner in (NAMELESS, greeting.name) else None
        # The dialler does not know this end's name. It may have missed an earlier welcome.
        return next(
            (each for each in self._by_name.values() if each.partner == greeting.name), None
        )

    def _accept_new_link(self, raw: socket.socket, handshake: Acceptor) -> None:
        peer = handshake.source if handshake.source >= 0 else next(self._client_numbers)
        reconnector = self._reconnectors.get(peer)
        if handshake.greeting.received:
            return sockets.abort(raw)
        if reconnector is None or reconnector.link.said_goodbye:
            reconnector = self._new_link(peer)
            reconnector.link.is_one_shot = handshake.purpose != LINK
            reconnector.accept(raw, handshake)
        elif reconnector.partner == NAMELESS:  # both ends are opening the link at once
            reconnector.on_incoming(raw, handshake)
        else:
            sockets.abort(raw)  # the peer will dial again, once its earlier link has ended here too

    # What reconnectors call.

    @needs_lock
    def count_shared_links(self) -> int:
        """Count the links that use shared memory, and those that have no connection yet."""
        return sum(link.ring is not None or not link.is_open for link in self._links.values())

    @needs_lock
    def on_link_opened(self, reconnector: Reconnector, connection: OpenConnection) -> None:
        self.relays.on_link_opened(reconnector.peer, connection)
        if self._closing:
            reconnector.link.disconnect()

    @needs_lock
    def on_link_ended(self, reconnector: Reconnector, reason: str | None) -> None:
        peer = reconnector.peer
        del self._by_name[reconnector.name]
        if self._reconnectors.get(peer) is reconnector:
            self._remove_current(reconnector)
            self._addresses.pop(peer, None)
            self.relays.on_link_ended(peer)
        if not reconnector.link.closing:
            self.events.append((peer, LinkClosed() if reason is None else LinkLost(reason)))


def _hang_up(label: bytes, connection: socket.socket) -> None:
    connection.close()


async def _host_toward(contact: Address) -> str:
    """Connect to `contact`, and return the address that this machine has on that connection."""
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
