"""Keeps each link supplied with a connection, and detects that its peer is dead.

- A connection is given up freely, since the link loses nothing by that. Only this file gives up on
  a peer.
- A peer is dead when its kernel has not been heard from for `dead_after_s`, on any connection or
  dial. Time in which this process was too busy to try does not count.
- A peer is dead at once if there is proof that it has exited. On this machine, the proof is that
  its port is vacant or belongs to another process. On another host, it is an orderly close that no
  new connection follows.
- While a dial is under way the link has no connection. So the count of received bytes in the dial's
  greeting stays true.
- If both ends dial at once, the dial of the lower id wins. The lower peer keeps the incoming
  connection unanswered, in case its own dial fails. The higher peer cancels its dial when the lower
  peer's connection arrives.
"""

import math
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Final, Protocol, TypeAlias

from phoenix import _limits
from phoenix._address import Address
from phoenix._locks import needs_lock
from phoenix._transport.handshake import (
    CLIENT,
    GIVEN_UP,
    KEEPALIVE,
    LINK,
    NAMELESS,
    OPEN,
    Acceptor,
    LinkGreeting,
)
from phoenix._transport.interface import Dropped, Exited
from phoenix._transport.poller import READABLE, Poller, ScheduledCall
from phoenix._transport.tcp import shared_memory, sockets
from phoenix._transport.tcp.connection import ConnectionSettings, OpenConnection, send_welcome
from phoenix._transport.tcp.dial import Dial, DialFailure, DialRequest, OnDone
from phoenix._transport.tcp.link import LinkContext, TcpLink

_FIRST_PAUSE_S: Final = 0.005
# After an orderly close, a live peer has this long to answer a dial or to dial itself.
_EXIT_GRACE_S: Final = 0.5
# A proxy accepts connections for a dead peer too, but it hangs up within this time.
_CREDIBLE_S: Final = 0.5
# A check that runs later than this shows that this process was held up.
_LATE_S: Final = 0.5


class ConnectAttempt(Protocol):
    """An attempt to connect that is under way: a `Dial`, or a `RoutedAttempt`."""

    @property
    def connected(self) -> bool:
        """Whether the peer's kernel can be reached, though its process has not yet answered."""

    def cancel(self) -> None: ...


# Starts a dial. The arguments are the target's id, a relayed connection to the target (or None to
# dial its address), and the callback.
MakeDial: TypeAlias = Callable[[int, socket.socket | None, OnDone], Dial]


class Connector(Protocol):
    """Finds a way to a peer, directly or through relays. `Relays` is the only such class."""

    def connect(
        self, peer: int, address: Address | None, make: MakeDial, on_done: OnDone
    ) -> ConnectAttempt: ...


class ReconnectorOwner(Protocol):
    """What a reconnector needs from `TcpTransport`."""

    context: LinkContext
    settings: ConnectionSettings
    number: int
    port: int
    shares_memory: bool

    @property
    def relays(self) -> Connector: ...

    def count_shared_links(self) -> int: ...

    def on_link_opened(self, reconnector: "Reconnector", connection: OpenConnection) -> None: ...

    def on_link_ended(self, reconnector: "Reconnector", reason: str | None) -> None: ...


class KeepaliveConnection:
    """A second connection beside a link to another host, on which nothing is ever sent.

    Its window is never full, so TCP keepalive probes the other kernel every second. No byte lies
    unread on it, so when the other process ends, its kernel closes the connection in order and does
    not reset it. That tells an exit from a firewall's reset. A peer that is still alive always
    closes it with a reset.
    """

    def __init__(self, poller: Poller, on_exit: Callable[[], None]) -> None:
        self._poller, self._on_exit = poller, on_exit
        self._connection: OpenConnection | None = None
        self._dial: Dial | None = None

    @property
    def is_absent(self) -> bool:
        return self._connection is None and self._dial is None

    def quiet_s(self) -> float | None:
        """Return the seconds since the peer's kernel last answered, or None if not connected."""
        raw: socket.socket | None = None
        if self._connection is not None:
            raw = self._connection.raw
        elif self._dial is not None and self._dial.connected:
            raw = self._dial.socket
        return None if raw is None else sockets.quiet_s(raw)

    def dial(self, dial: Callable[[OnDone], Dial]) -> None:
        self._dial = dial(self._on_dialled)

    def adopt(self, connection: OpenConnection) -> None:
        self.close()
        self._connection = connection
        self._poller.watch(connection.raw, READABLE, self._on_readable)

    def close(self, *, in_order: bool = False) -> None:
        if self._dial is not None:
            self._dial.cancel()
        if self._connection is not None:
            self._poller.unwatch(self._connection.raw)
            (socket.socket.close if in_order else sockets.abort)(self._connection.raw)
        self._dial = self._connection = None

    def _on_dialled(self, outcome: OpenConnection | DialFailure) -> None:
        self._dial = None
        if isinstance(outcome, OpenConnection):
            self.adopt(outcome)
            if outcome.greeting.answer != OPEN:
                self.close()

    def _on_readable(self, _: int) -> None:
        connection = self._connection
        assert connection is not None
        try:
            has_exited = not connection.raw.recv(1) and connection.is_direct
        except BlockingIOError:
            return
        except OSError:
            has_exited = False
        self.close()
        if has_exited:
            self._on_exit()


class Reconnector:
    """Owns one link: dials for it, accepts connections for it, and ends it if the peer is dead.

    `name` is the name of this end of the link. `address` is where to dial, or None if that is not
    known.
    """

    def __init__(
        self, owner: ReconnectorOwner, peer: int, name: bytes, address: Address | None
    ) -> None:
        self.peer, self.name, self.address = peer, name, address
        self.partner = NAMELESS  # the name of the link's other end, once that is known
        self._poller, self._lock = owner.context.poller, owner.context.poller.lock
        self.link = TcpLink(peer, owner.context, self._on_broken, self._on_end)
        self._stream = self.link.byte_stream
        self.keepalive = KeepaliveConnection(self._poller, self._on_sign_of_exit)
        # A connection that the peer dialled, kept unanswered in case this end's own dial fails.
        self.held_call: tuple[socket.socket, Acceptor] | None = None
        self._owner, self._dead_after_s = owner, owner.settings.dead_after_s
        self._tick_s = min(self._dead_after_s / 20, 1.0)
        self._last: OpenConnection | None = None  # the latest connection
        self._attempt: ConnectAttempt | None = None
        self._dials: list[Dial] = []  # of the latest attempt
        self._failure: DialFailure | None = None
        self._cause = ""  # why the latest connection broke
        self._heard_at_s = self._opened_at_s = monotonic()
        self._exit_at_s: float | None = None  # when an orderly close will count as an exit
        self._pause_s = 0.0
        self._progress = 0  # how many bytes had moved when the latest connection opened
        self._retry: ScheduledCall | None = None
        self._next_check: ScheduledCall | None = None

    @property
    def is_disconnected_client(self) -> bool:
        """Whether the other end is a client that has no connection, and cannot be dialled."""
        return self.peer < 0 and self.address is None and not self.link.is_open

    @needs_lock
    def dial(self) -> None:
        """Begin an attempt to connect, and start the checks of whether the peer is alive."""
        self._retry, self._dials = None, []
        if self.peer >= 0 or self.address is not None:
            relays = self._owner.relays
            self._attempt = relays.connect(self.peer, self.address, self._make, self._on_done)
        if self._next_check is None:
            self._check_in(self._tick_s)

    @needs_lock
    def on_incoming(self, raw: socket.socket, handshake: Acceptor) -> None:
        """Accept, hold or reject a connection that the peer dialled for this link.

        The peer has already proved the token. Its connection is held unanswered if this end has the
        lower id and its own dial has reached the peer too.
        """
        can_resume = self.link.can_resume(handshake.greeting.received)
        if not can_resume or sockets.is_readable(raw):
            sockets.abort(raw)  # the connection lost a race, and its dialler has given it up
        elif self.peer > self._owner.number and any(dial.connected for dial in self._dials):
            self._drop_held_call()
            self.held_call = raw, handshake
        else:
            self.accept(raw, handshake)

    @needs_lock
    def reset(self, cause: str, silent_s: float = 0.0) -> None:
        """Drop the link's connection and begin to reconnect. `cause` is for error messages.

        `silent_s` is how long the peer has been silent already. It counts toward `dead_after_s`,
        but for three quarters of that time at most.
        """
        if self.link.is_open and not self.link.is_one_shot:
            self.link.hang_up()
            self._on_broken(cause, False)
        heard_at_s = monotonic() - min(silent_s, self._dead_after_s * 3 / 4)
        self._heard_at_s = min(self._heard_at_s, heard_at_s)

    def cancel(self, *, in_order: bool = False) -> None:
        """Stop all dials and timers, and close the keepalive connection."""
        self._stop_dialling()
        self.keepalive.close(in_order=in_order)
        if self._next_check is not None:
            self._next_check.cancel()

    # Getting a connection.

    def _greeting(self) -> LinkGreeting:
        return LinkGreeting(self.name, self.partner, self._stream.received, self._owner.port)

    def _request(self, target: int, purpose: int) -> DialRequest:
        source = CLIENT if self.peer < 0 else self._owner.number
        return DialRequest(source, max(target, CLIENT), purpose, self._greeting())

    def _make(self, target: int, over: socket.socket | None, on_done: OnDone) -> Dial:
        """Start one dial to `target`, over the relayed connection `over` or else to its address.

        This is the `MakeDial` function that `dial` gives to the attempt.
        """
        where = over or self.address
        assert where is not None
        # The kernel's own retries grow too rare to catch a partition as it heals.
        connect_s = min(max(2.0, self._dead_after_s / 10), _limits.CONNECT_SECONDS)
        if self.peer < 0 and self._last is None:
            connect_s = _limits.CONNECT_SECONDS

        def on_dialled(outcome: OpenConnection | DialFailure) -> None:
            """Look for proof of an exit at once, so that no time is spent searching for relays."""
            if isinstance(outcome, DialFailure) and over is None:
                self._failure = outcome
                self._confirm_exit()
            if not self.link.is_over:
                on_done(outcome)

        request = self._request(target, LINK)
        if self._owner.shares_memory and self.peer >= 0:
            size_bytes = shared_memory.ring_bytes(self._owner.count_shared_links())
            request = request._replace(ring_bytes=size_bytes)
        dial = Dial(self._poller, self._owner.settings, where, request, on_dialled, connect_s)
        self._dials.append(dial)
        return dial

    @needs_lock
    def _on_done(self, outcome: OpenConnection | DialFailure) -> None:
        """Handle the result of this end's attempt to connect.

        If the attempt reached the link's other end, the link continues on the new connection. If
        the peer answers that it has dropped this peer, the link ends. After any other failure, this
        accepts the connection that the peer dialled meanwhile, if one is being held. Otherwise
        `_reason_to_give_up` decides between ending the link and dialling again.
        """
        self._attempt = None
        self._note_signs_of_life()
        if isinstance(outcome, OpenConnection):
            greeting = outcome.greeting
            is_partner = greeting.answer == OPEN and self.partner in (NAMELESS, greeting.name)
            if is_partner and self.link.can_resume(greeting.received):
                return self._open(outcome)
            sockets.abort(outcome.raw)
            if greeting.answer == GIVEN_UP:
                return self.link.end(Dropped("it has given this peer up for lost"))
            outcome = DialFailure("another process listens at its address", final=True)
        if self.held_call is not None and not sockets.is_readable(self.held_call[0]):
            held_call, self.held_call = self.held_call, None
            return self.accept(*held_call)
        self._drop_held_call()
        self._failure = outcome
        if reason := self._reason_to_give_up(outcome):
            return self.link.end(reason)
        return self._dial_soon()

    def _reason_to_give_up(self, failure: DialFailure) -> str | None:
        """The reason to end the link after a failed attempt, or None to try again.

        What a failure proves depends on the last connection. If that was direct and local, a vacant
        port or another process at the address proves an exit. Otherwise a refusal could come from a
        firewall, so it counts only after an orderly close.
        """
        last, is_answer = self._last, failure.refused or failure.final
        if last is None:
            if failure.exited:
                return Exited(failure.reason)
            is_futile = failure.final or self.peer < 0 or (self.link.closing and is_answer)
            return failure.reason if is_futile else None
        if last.is_direct and last.is_local:
            has_exited = failure.exited or failure.final
        elif failure.exited and not failure.refused:
            has_exited = True  # another peer saw the exit, and announced it
        else:
            has_exited = is_answer and self._exit_at_s is not None
        if has_exited:
            return self._exited()
        return failure.reason if self.peer < 0 and failure.final else None

    def _exited(self) -> Exited:
        return Exited(f"{self._cause}, and its process has ended")

    def _dial_soon(self) -> None:
        """Dial again after a pause, with exponential back-off."""
        self._retry = self._poller.call_later(self._pause_s, self.dial)
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), self._tick_s)

    @needs_lock
    def accept(self, raw: socket.socket, handshake: Acceptor) -> None:
        """Complete the handshake of a connection that the peer dialled, and move the link to it."""
        self._stop_dialling()
        self.link.hang_up()
        greeting, offered, ring = self._greeting(), handshake.greeting.segment, None
        if self._owner.shares_memory and handshake.is_direct and handshake.cipher is None:
            ring = shared_memory.accept_segment(offered, raw)
        if ring is not None:
            greeting = greeting._replace(segment=offered)
        welcome = handshake.welcome(greeting)
        # This comes first, because a reset in answer to the welcome would hide the far address.
        connection = OpenConnection(raw, handshake, ring=ring)
        send_welcome(raw, welcome)
        self._open(connection)

    def _open(self, connection: OpenConnection) -> None:
        self.cancel()
        self._last, self.partner = connection, connection.greeting.name
        self._failure = self._exit_at_s = self._next_check = None
        self._opened_at_s, self._progress = monotonic(), self._moved_bytes()
        self.link.open(connection)
        if self.address is None and self.peer >= 0 and connection.is_direct and connection.far_end:
            port = connection.greeting.port
            self.address = (connection.far_end[0], port) if port else None
        if not connection.is_local and not self.link.is_one_shot:
            self._check_in(0)
        self._owner.on_link_opened(self, connection)

    def _stop_dialling(self) -> None:
        for pending in (self._attempt, self._retry):
            if pending is not None:
                pending.cancel()
        self._attempt, self._retry, self._dials = None, None, []
        self._drop_held_call()

    def _drop_held_call(self) -> None:
        if self.held_call is not None:
            sockets.abort(self.held_call[0])
            self.held_call = None

    def _moved_bytes(self) -> int:
        return self._stream.received + self._stream.buffer.acknowledged

    # Losing a connection.

    def _on_broken(self, cause: str, in_order: bool) -> None:
        """Begin to reconnect after the connection is lost, and note any sign of an exit."""
        self._cause, self._heard_at_s = cause, monotonic()
        if self._moved_bytes() > self._progress or self._heard_at_s - self._opened_at_s > 1:
            self._pause_s = 0.0
        self._dial_soon()
        self._check_in(self._tick_s)
        last = self._last
        assert last is not None
        has_surer_test = last.is_local and self.address is not None  # the port can be probed
        if self._exit_at_s is not None or (in_order and last.is_direct and not has_surer_test):
            self._on_sign_of_exit()

    def _on_sign_of_exit(self) -> None:
        """Start a short countdown to ending the link, since the peer closed a connection in order.

        Such a close suggests that the peer's process has exited. A new connection cancels the
        countdown.
        """
        self._exit_at_s = monotonic() + _EXIT_GRACE_S
        self._check_in(min(self._tick_s, _EXIT_GRACE_S))
        self._confirm_exit()

    def _confirm_exit(self) -> None:
        """End the link now if the peer both closed a connection in order and refused a dial."""
        failure = self._failure
        if self._exit_at_s is not None and failure and (failure.refused or failure.final):
            self.link.end(self._exited())

    def _on_end(self, reason: str | None) -> None:
        self.cancel(in_order=reason is None)
        self._owner.on_link_ended(self, reason)

    # Liveness checks.

    def _check_in(self, delay_s: float) -> None:
        if self._next_check is not None:
            self._next_check.cancel()
        due_s = monotonic() + delay_s
        self._next_check = self._poller.call_later(delay_s, partial(self._check, due_s))

    @needs_lock
    def _check(self, due_s: float) -> None:
        """Check that the peer is alive, and schedule the next check. This one was due at `due_s`.

        While the link has no connection, this ends the link once the countdown from
        `_on_sign_of_exit` runs out, or once the peer's kernel has been silent for `dead_after_s`.
        If the check runs late, this process was held up and could not dial, so that time is not
        counted against the peer.
        """
        now_s = monotonic()
        # All links are checked on the same ticks, so that one wake-up serves them all.
        delay_s = self._tick_s - now_s % self._tick_s
        if self.link.is_open:
            self._check_in(delay_s)
            return self._check_connection(now_s)
        if now_s - due_s > _LATE_S:
            self._heard_at_s = min(now_s, self._heard_at_s + now_s - due_s)
            if self._exit_at_s is not None:
                self._exit_at_s = now_s + _EXIT_GRACE_S
        self._note_signs_of_life()
        is_connected = self._attempt is not None and self._attempt.connected
        if self._exit_at_s is not None and not is_connected:
            if now_s >= self._exit_at_s:
                return self.link.end(self._exited())
            delay_s = min(delay_s, self._exit_at_s - now_s)
        remaining_s = self._heard_at_s + self._dead_after_s - now_s
        if remaining_s > 0:
            return self._check_in(min(delay_s, remaining_s))
        if any(
            dial.connected and now_s - dial.connected_at_s < _CREDIBLE_S for dial in self._dials
        ):
            return self._check_in(delay_s)
        why = self._failure.reason if self._failure else self._cause or "no answer"
        return self.link.end(f"it could not be reached for {self._dead_after_s:g} s ({why})")

    def _note_signs_of_life(self) -> None:
        """Update the time at which the peer's kernel was last heard from, while reconnecting.

        The keepalive connection, the dials and a route through relays all count as evidence.
        """
        now_s = monotonic()
        signs = [self._heard_at_s]
        if (quiet_s := self.keepalive.quiet_s()) is not None:
            signs.append(now_s - quiet_s)
        for dial in self._dials:
            if dial.connected and dial.socket and now_s - dial.connected_at_s >= _CREDIBLE_S:
                signs.append(now_s - sockets.quiet_s(dial.socket))
            elif self._last is not None and self._last.is_direct:
                signs.append(dial.connected_at_s)
        if self._attempt and self._attempt.connected and not any(d.connected for d in self._dials):
            signs.append(now_s)  # there is a route to the peer through relays
        self._heard_at_s = max(signs)

    def _check_connection(self, now_s: float) -> None:
        """Check an open connection to another host, and replace it if that host has gone silent.

        The dialling end also makes the keepalive connection here, if it is missing.
        """
        last, owner = self._last, self._owner
        assert last is not None
        if last.is_dialled and last.far_end and self.keepalive.is_absent and not self._exit_at_s:
            request = self._request(self.peer, KEEPALIVE)
            self.keepalive.dial(partial(Dial, self._poller, owner.settings, last.far_end, request))
        quiet_s, keepalive_s = sockets.quiet_s(last.raw), self.keepalive.quiet_s()
        silent_s = max(sockets.silence_s(last.raw), keepalive_s or 0)
        patience_s = max(self._dead_after_s / 3, min(self._dead_after_s * 3 / 4, 2.5))
        is_silent = silent_s > patience_s
        # The kernel of a process that has ended may still be sending its last frames.
        overdue_s = now_s - (self._exit_at_s or math.inf)
        has_left = overdue_s > (0 if quiet_s > _EXIT_GRACE_S else patience_s)
        # Another path may work, and TCP alone would be slow to notice that this one has healed.
        if (has_left or is_silent) and not sockets.is_readable(last.raw):
            self.reset("its host stopped answering", silent_s)
