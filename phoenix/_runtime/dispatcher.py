"""The one place where everything that reaches a peer is given to whoever handles it.

The parts of a peer register their handlers here, by message class, frame kind or link event. A
protocol message that no part has registered for goes to the `Membership` state machine. The parts
also send their protocol messages through the dispatcher, which stamps them with the generation.

A message to this peer itself joins one queue with those from other peers, so one message's handler
never runs inside another's.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from threading import RLock
from typing import Any, TypeAlias

from phoenix import _codec as codec
from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.announcements import TreeMessage
from phoenix._protocol.lifecycle import Action, Ending, MemberState, Send
from phoenix._protocol.member import Membership
from phoenix._runtime.failure import own_failure
from phoenix._transport.frame import (
    CALL,
    CONTROL,
    ELECTION,
    PROTOCOL,
    REPLICA,
    USER,
    DirectFrame,
    Frame,
    Lane,
)
from phoenix._transport.interface import (
    Event,
    Exited,
    LinkClosed,
    LinkLost,
    RelayLeaving,
    Transport,
)
from phoenix.errors import CheckpointError, ProtocolError

Handler: TypeAlias = Callable[[int, Any], None]  # takes the sender, and what it sent

_RUNNING = MemberState.RUNNING


def message_frame(message: m.Message) -> Frame:
    return Frame(PROTOCOL, 0, 0, *codec.encode(message))


class Dispatcher:
    """Passes each event of the transport to its handler. One dispatcher outlasts recoveries."""

    def __init__(
        self,
        transport: Transport,
        membership: Membership,
        lock: RLock,
        carry_out: Callable[[Action], None],
        on_halted_event: Callable[[], None],
    ) -> None:
        """`carry_out` performs every action that `Membership` returns, other than `Send`.

        `on_halted_event` is called whenever the state may have changed during a recovery, or after
        this peer has ended.
        """
        self.lock = self._lock = lock
        self._transport, self._membership = transport, membership
        self._carry_out, self._on_halted_event = carry_out, on_halted_event
        self._inbox: deque[tuple[int, m.Message]] = deque()
        self._is_handling = False
        # Frames that came too early: other peers may hear that this one is a member, that the job
        # has started, or that a new generation has begun, before this peer does.
        self._deferred: list[tuple[int, Frame]] = []
        self._deferred_in = membership.state  # they are sorted again when the state is another
        # In a cluster, this gets its client's frames and the end of every client's link, in any
        # state of the peer.
        self.cluster_handler: Handler | None = None
        self.forget_handlers()

    # Registering. A later handler replaces an earlier one.

    def forget_handlers(self) -> None:
        """Drop all handlers and queued messages, so that a new `Peer` can register its own."""
        self._handlers: dict[object, Handler] = {TreeMessage: self._on_announcement}
        self._applicant_handlers: dict[type[m.Message], Handler] = {}
        self._client_handlers: dict[type[m.Message], Handler] = {}
        self._offer_to_joiner: Callable[[int, m.Message], bool] = lambda sender, message: False
        self._after_messages: Callable[[], None] = lambda: None
        self._inbox.clear()

    def on(self, what: type | int, handler: Handler) -> None:
        """Register `handler` for a message class, transport event class or kind of frame."""
        self._handlers[what] = handler

    def on_client(self, kind: type[m.Message], handler: Handler) -> None:
        """Register `handler` for a class of messages from `phoenix` commands or joiners."""
        self._client_handlers[kind] = handler

    def on_even_while_joining(self, kind: type[m.Message], handler: Handler) -> None:
        """Register `handler` for a class of messages, which need not wait for membership."""
        self._handlers[kind] = self._applicant_handlers[kind] = handler

    def while_joining(self, offer: Callable[[int, m.Message], bool]) -> None:
        """Pass every message to `offer` until this peer is a member.

        `offer` returns whether it has handled the message. If not, the message is kept for later.
        """
        self._offer_to_joiner = offer

    def after_messages(self, callback: Callable[[], None]) -> None:
        """Call `callback` each time that the queue of messages has become empty."""
        self._after_messages = callback

    # Sending.

    @needs_lock
    def tell(self, peer: int, message: m.Message, lane: Lane = CONTROL) -> None:
        self._send((peer,), message, lane)
        if peer == self._membership.me:
            self._handle_inbox()

    @needs_lock
    def request(self, request: m.LeaderRequest) -> None:
        """Send a message to the leader."""
        self.tell(self._membership.roster.leader, request)

    @needs_lock
    def emit(self, effects: Iterable[m.Effect]) -> None:
        """Send the message of each `(peers, message)` pair straight to those peers."""
        self.apply([Send(peers, message) for peers, message in effects])

    @needs_lock
    def announce(self, effects: list[m.Effect]) -> None:
        """As `emit`, for the leader's messages, which must keep their place in its log."""
        self.apply(self._membership.announce(effects))

    @needs_lock
    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        """Send `frames` to `peer` as a bulk transfer, which stops if a recovery begins."""
        membership, generation = self._membership, self._membership.generation

        def is_wanted() -> bool:
            is_current = membership.is_live and membership.generation == generation
            return is_current or not membership.settings.saves

        def stamped() -> Iterator[Frame]:
            while is_wanted() and (frame := next(frames, None)) is not None:
                frame.generation = generation
                yield frame

        if not membership.is_superseded:
            self._transport.stream(peer, stamped())

    def _send(
        self, peers: Iterable[int], message: m.Message, lane: Lane, kind: int = PROTOCOL
    ) -> None:
        membership, frame = self._membership, None
        for peer in peers:
            if peer == membership.me and membership.is_member:
                self._inbox.append((peer, message))
            elif kind == ELECTION or peer < 0 or not membership.is_superseded:
                frame = frame or Frame(kind, 0, 0, *codec.encode(message), membership.generation)
                self._transport.send(peer, lane, frame)

    # Acting for the state machine.

    @needs_lock
    def apply(self, actions: list[Action]) -> None:
        """Carry out, in order, the actions that a method of `Membership` has returned.

        The state has already changed, so one action's error must not skip the rest: the last may
        be the one that stops `main`.
        """
        errors: list[BaseException] = []
        was_handling, self._is_handling = self._is_handling, True
        try:
            for action in actions:
                try:
                    if isinstance(action, Send):
                        kind = ELECTION if action.in_election else PROTOCOL
                        self._send(action.peers, action.message, CONTROL, kind)
                    else:
                        self._carry_out(action)
                except BaseException as error:
                    errors.append(error)
        finally:
            self._is_handling = was_handling
        if errors and not isinstance(errors[0], Exception):
            self._on_halted_event()
            raise errors[0]  # such as KeyboardInterrupt, which is the interrupted program's
        if errors:
            self.fail(errors[0], even_if_halted=True)
        self._handle_inbox()
        if not self._membership.is_live:
            self._on_halted_event()

    def fail(self, error: BaseException, *, even_if_halted: bool = False) -> None:
        """End this peer because of `error`, and the job too if the peer is a member.

        By default this does nothing once a recovery has halted the generation, since an error in
        a `main` that is being cancelled belongs to a history that is being thrown away.
        """
        membership = self._membership
        with self._lock:
            if membership.ending is not None or not (membership.is_live or even_if_halted):
                return
            if isinstance(error, CheckpointError) and not membership.is_live:
                ending = Ending.of_job_error("failed", f"{membership.name}: {error}")
            else:
                ending = own_failure(error, membership.name)
            self.apply(membership.fail(ending))

    # Receiving.

    def pump(self) -> None:
        """Take the lock, poll the transport once and handle its events. Any thread may call."""
        with self._lock:
            self.poll(False)

    @needs_lock
    def poll(self, attentive: bool, patient: bool = False) -> bool:
        """Poll the transport, handle all its events, and return whether any bytes moved.

        `attentive` and `patient` are passed to `Transport.poll`.
        """
        transport, membership = self._transport, self._membership
        has_moved_bytes = transport.poll(attentive, patient)
        events = transport.events
        while events:
            sender, event = events.popleft()
            try:
                if type(event) is not Frame:
                    if type(event) is DirectFrame and sender >= 0:
                        if handler := self._handlers.get(DirectFrame):
                            handler(sender, event)
                    else:
                        self._on_link_event(sender, event)
                elif (
                    USER <= event.kind <= CALL
                    and membership.state is _RUNNING
                    and event.generation == membership.generation
                    and sender >= 0
                ):
                    self._handlers[event.kind](sender, event)  # the usual case, without `_sort`
                else:
                    self._sort(sender, event)
            except Exception as error:
                self.fail(error, even_if_halted=True)
        return has_moved_bytes

    def _on_link_event(self, peer: int, event: Event) -> None:
        membership = self._membership
        if peer < 0 and self.cluster_handler is not None:
            if isinstance(event, DirectFrame):
                return self.cluster_handler(peer, event)
            if isinstance(event, LinkLost | LinkClosed):
                self.cluster_handler(peer, None)
        if isinstance(event, LinkLost):
            self._tell_parts_of_loss(peer, event)
            exited = isinstance(event.reason, Exited)
            self.apply(membership.link_lost(peer, event.reason, exited=exited))
        elif isinstance(event, LinkClosed):
            self._tell_parts_of_loss(peer, LinkLost(Exited("it closed its connection")))
            self.apply(membership.link_closed(peer))
        elif isinstance(event, RelayLeaving):
            self.apply(membership.relay_is_leaving(peer))
        elif isinstance(event, Exception):
            self.fail(event, even_if_halted=True)
        elif isinstance(event, DirectFrame):  # from a client, which has no communicator
            self._transport.disconnect(peer)
        else:
            self._handlers[type(event)](peer, event)

    def _tell_parts_of_loss(self, peer: int, loss: LinkLost) -> None:
        if self._membership.is_live:
            self._handlers[LinkLost](peer, loss)

    def _sort(self, sender: int, frame: Frame) -> None:
        """Handle a frame, or keep it if it is early, or drop it if it predates a recovery."""
        membership = self._membership
        is_ours = frame.generation == membership.generation
        is_newer = frame.generation > membership.generation
        if sender < 0:
            self._from_client(sender, frame)
        elif frame.kind == ELECTION:
            self.apply(membership.handle_election(sender, _decode(sender, frame)))
        elif membership.is_live and (is_ours or not membership.settings.saves):
            # A joiner learns both the settings and the generation from its invitation.
            self._from_peer(sender, frame)
        elif is_newer and not membership.is_member:
            self.apply(membership.halt())  # the job has recovered while this peer was joining
        elif is_newer or (is_ours and membership.is_superseded):
            self._deferred.append((sender, frame))
        elif is_ours and frame.kind == PROTOCOL and membership.election is not None:
            self.apply(membership.handle_after_halt(sender, _decode(sender, frame)))

    def _from_peer(self, sender: int, frame: Frame) -> None:
        membership = self._membership
        if frame.kind == PROTOCOL:
            self._on_message(sender, _decode(sender, frame), frame)
        elif membership.is_active or (frame.kind == REPLICA and membership.is_member):
            self._handlers[frame.kind](sender, frame)
        else:
            self._deferred.append((sender, frame))

    def _from_client(self, client: int, frame: Frame) -> None:
        membership = self._membership
        if not membership.is_live and (membership.ending is not None or not membership.is_member):
            return
        try:
            message = _decode(client, frame) if frame.kind == PROTOCOL else None
        except ProtocolError:
            message = None
        if message is None:
            self._transport.disconnect(client)
        elif membership.is_live:
            self._on_message(client, message, frame)
        elif isinstance(message, m.Abort) or message == m.ClientQuery("status"):
            # An election can take as long as it takes to give a host up, and these cannot wait.
            self._client_handlers[type(message)](client, message)
        else:
            self._deferred.append((client, frame))

    def _on_message(self, sender: int, message: m.Message, frame: Frame) -> None:
        membership = self._membership
        if isinstance(message, m.MoveBegin | m.MoveEnd) and not membership.is_active:
            # Blocks of state wait for the job to start, so these must too, to keep their order.
            self._deferred.append((sender, frame))
        elif membership.is_member:
            self._inbox.append((sender, message))
            self._handle_inbox()
        elif handler := self._applicant_handlers.get(type(message)):
            handler(sender, message)
        elif not self._offer_to_joiner(sender, message):
            self._deferred.append((sender, frame))

    def _on_announcement(self, _: int, announcement: TreeMessage) -> None:
        """Pass a message of the leader down the tree, and handle it before any other."""
        onward, messages = self._membership.announcements.receive(announcement)
        self.emit(onward)
        self._inbox.extendleft((announcement.leader, message) for message in reversed(messages))

    def _handle_inbox(self) -> None:
        """Handle the queued messages. If this peer's state has changed, retry early frames."""
        if self._is_handling:
            return
        self._is_handling = True
        membership, inbox = self._membership, self._inbox
        try:
            while inbox and membership.is_live:
                sender, message = inbox.popleft()
                if sender < 0:
                    if handler := self._client_handlers.get(type(message)):
                        handler(sender, message)
                elif handler := self._handlers.get(type(message)):
                    handler(sender, message)
                else:
                    self.apply(membership.handle(sender, message))
                if not inbox and membership.is_live:
                    self._after_messages()
        except Exception as error:
            self.fail(error, even_if_halted=True)
        finally:
            self._is_handling = False
        if membership.state is not self._deferred_in:
            self._deferred_in = membership.state
            if membership.is_live:
                self._sort_deferred()

    def _sort_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        try:
            for sender, frame in deferred:
                self._sort(sender, frame)
        except Exception as error:
            self.fail(error, even_if_halted=True)


def _decode(sender: int, frame: Frame) -> m.Message:
    message = codec.decode(frame.body, frame.buffers)
    if not isinstance(message, m.Message):
        raise ProtocolError(f"peer {sender} sent {type(message).__name__} as a message")
    return message
