"""The path of a program's message: from its sender to a link, and from a link to the mailbox.

`Delivery` asks the `Router` where each frame goes, and forwards frames for vps that have moved on.
After a move it holds new frames back until a marker, the *fence*, has travelled the old route, so
that they cannot overtake earlier ones. `_protocol/router.py` explains that.

A batch is split wherever its messages would part ways had they been sent one by one, so each of
them takes the same route and waits in the same queues as a single message to its vp.
"""

from typing import Any

from phoenix import _limits
from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.router import Router
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.observer import MessageRecorder
from phoenix._runtime.waiting import Waiting
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import (
    CALL,
    DATA,
    TO_EACH,
    USER,
    Frame,
    detached,
    divided,
    readdressed,
    size_bytes,
)
from phoenix._transport.frame_queue import FrameQueue
from phoenix._transport.interface import PendingSend, Transport
from phoenix._transport.posted_frame import PostedFrame

_NO_VP = -3  # -1 and -2 are taken, by TO_SENIOR and TO_EACH


def _divided(frame: Frame, vps: VpSet) -> tuple[Frame | None, Frame | None]:
    """Split any frame, even a batch, into a frame for `vps` and a frame for all other vps."""
    if frame.dest != TO_EACH:
        return divided(frame, vps)
    from phoenix._transport.batch_frame import divided_rows

    return divided_rows(frame, vps)


class Mailbox:
    """The messages that have arrived for this peer's vps and have not been received yet.

    A message is `ready` if the program may receive it now, and `parked` if not. Of two messages
    from one peer to one vp, the earlier is never parked while the later is ready, since a sender's
    phase (its count of finished job-wide calls) only rises. So reading `ready` and then `parked`
    keeps their order.
    """

    def __init__(self) -> None:
        self.ready = FrameQueue[Frame]()  # the program may receive these now
        self.parked = FrameQueue[Frame]()  # for unowned vps, or from peers further on in `main`
        self.private = FrameQueue[Frame]()  # for the job-wide call in progress
        self.owned = VpSet.empty()
        self.last_owned = _NO_VP  # a vp in `owned`, which spares most messages a search
        self.phase = 0  # how many job-wide calls this peer has finished
        self.first_live_phase = 0  # messages sent before this phase are dropped

    def put(self, frame: Frame) -> None:
        if frame.kind == CALL:
            if frame.phase >= self.phase:
                self.private.append(frame)
        elif frame.phase > self.phase:
            self.parked.append(frame)
        elif frame.phase < self.first_live_phase:
            return
        elif type(frame.dest) is int and frame.dest in self.owned:
            self.ready.append(frame)
        else:
            owned, unowned = _divided(frame, self.owned)
            if owned is not None:
                self.ready.append(owned)
            if unowned is not None:
                self.parked.append(unowned)

    def first_of(self, batch: Frame) -> tuple[int, Any]:
        """Return the first message of a batch just taken from `ready`, and put the others back.

        They stay in the mailbox, so they move and are saved like any other waiting message.
        """
        from phoenix._transport import batch_frame

        first, rest = batch_frame.first_and_rest(batch)
        if rest is not None:
            self.ready.appendleft(rest)
        return first

    def with_following(self, batch: Frame) -> Frame:
        """Join a batch just taken from `ready` with the batches like it that wait right behind it.

        Sends are split by owner. Without this, a loop that sends for each batch that it receives
        would get ever smaller ones.
        """
        from phoenix._transport import batch_frame

        batches, room_bytes = [batch], _limits.PIECE_BYTES - size_bytes(batch)
        while (after := self.ready.peek()) and (after.dest, after.body) == (TO_EACH, batch.body):
            room_bytes -= size_bytes(after)
            if room_bytes < 0:
                break
            batches.append(self.ready.popleft())
        return batch_frame.joined(batches)

    def owns(self, vp: int) -> bool:
        """Whether the program owns `vp`. If it does, `vp` becomes `last_owned`."""
        is_owned = vp in self.owned
        if is_owned:
            self.last_owned = vp
        return is_owned

    def own(self, vps: VpSet) -> None:
        """Set the vps that the program owns, and recheck which messages it may receive."""
        has_lost_some = not self.owned <= vps
        self.owned, self.last_owned = vps, _NO_VP
        self._sort_again(ready_too=has_lost_some)

    def advance(self, *, drop_earlier: bool) -> None:
        """Count a finished job-wide call, and release the messages that were waiting for that.

        The call's own messages are dropped. With `drop_earlier`, so are the program's messages that
        were sent before the call ended.
        """
        self.phase += 1
        self.private.close()
        if drop_earlier:
            self.first_live_phase = self.phase
            self.ready.close()
        self._sort_again(ready_too=False)

    def skip_to(self, phase: int, first_live_phase: int) -> None:
        """Count many calls as finished, for a replay that jumps. No message has come yet."""
        self.phase, self.first_live_phase = phase, first_live_phase

    def take(self, vps: VpSet) -> FrameQueue[Frame]:
        """Remove and return the messages for `vps`, which are moving away."""
        taken = FrameQueue[Frame]()
        for queue in (self.ready, self.parked, self.private):
            for _ in range(len(queue)):
                leaving, staying = _divided(queue.popleft(), vps)
                if leaving is not None:
                    taken.append(leaving)
                if staying is not None:
                    queue.append(staying)
        self.owned, self.last_owned = self.owned - vps, _NO_VP
        return taken

    def close(self) -> None:
        for queue in (self.ready, self.parked, self.private):
            queue.close()

    def _sort_again(self, *, ready_too: bool) -> None:
        counts = [
            (self.ready, len(self.ready) if ready_too else 0),
            (self.parked, len(self.parked)),
        ]
        if ready_too:
            self.parked = FrameQueue()  # what stops being ready goes before what was parked
        for queue, count in counts:
            for _ in range(count):
                self.put(queue.popleft())


class Delivery:
    """Sends the frames of the program and of job-wide calls, and takes in those that arrive."""

    router: Router  # set by `start`

    def __init__(self, transport: Transport, dispatcher: Dispatcher, waiting: Waiting) -> None:
        self.mailbox = Mailbox()
        self._lock = dispatcher.lock
        self._transport, self._dispatcher, self._waiting = transport, dispatcher, waiting
        self._fenced: dict[int, FrameQueue[Frame]] = {}  # by change of the map, until it is cleared
        # For vps whose state is on its way here: their messages, until that state is installed.
        self._awaiting_state: dict[FrameQueue[Frame], VpSet] = {}
        dispatcher.on(USER, self.arrive)
        dispatcher.on(CALL, self.arrive)
        dispatcher.on(m.MoveCommitted, self._on_move_committed)
        dispatcher.on(m.Fence, self._on_fence)
        dispatcher.on(m.FenceCleared, self._on_fence_cleared)

    def start(
        self,
        me: int,
        generation: int,
        ownership: Ownership,
        message_recorder: MessageRecorder | None,
    ) -> None:
        self.router = Router(me, ownership)
        self._generation, self._message_recorder = generation, message_recorder

    @needs_lock
    def send(self, vp: int, frame: Frame) -> PendingSend | None:
        """Send `frame` to the peer that holds `vp`.

        Returns a `PendingSend` if the transport still needs the frame's buffers, and otherwise
        None.
        """
        router = self.router
        if router.fenced and (change := router.fence_before(vp)) is not None:
            self._fenced[change].append(detached(frame))
            return None
        # The rest is `send_to_peer` written out, as the call would show in the latency.
        holder = router.ownership.holder(vp)
        if holder == router.me:
            self._keep(detached(frame))
            return None
        router.sent[holder] += 1
        if self._message_recorder is not None:
            self._message_recorder.sent(holder, frame)
        frame.generation = self._generation
        return self._transport.send(holder, DATA, frame)

    @needs_lock
    def send_to_peer(self, peer: int, frame: Frame) -> PendingSend | None:
        if peer == self.router.me:
            self._keep(detached(frame))
            return None
        self.router.sent[peer] += 1
        if self._message_recorder is not None:
            self._message_recorder.sent(peer, frame)
        frame.generation = self._generation
        return self._transport.send(peer, DATA, frame)

    @needs_lock
    def broadcast(self, target: VpSet, frame: Frame, *, borrowed: bool = True) -> list[PendingSend]:
        """Deliver `frame` to this peer's vps in `target`, and forward it towards the others.

        `borrowed` means that the program may reuse the frame's buffers, so this peer must keep a
        copy. Returns the sends that still need those buffers.
        """
        here, onward = self.router.spread(target)
        sends = [self.send_to_peer(peer, readdressed(frame, part)) for peer, part in onward]
        pending = [send for send in sends if send is not None]
        if here:
            local = readdressed(frame, here)
            self._keep(detached(local) if borrowed or pending else local)
        return pending

    @needs_lock
    def send_batch(self, batch: Frame, *, borrowed: bool) -> list[PendingSend]:
        """Send each message of `batch` as `send` would.

        `borrowed` and the result are as for `broadcast`.
        """
        for change, vps in self.router.fenced.items():
            held, rest = _divided(batch, vps)
            if held is not None:
                self._fenced[change].append(detached(held))
            if rest is None:
                return []
            batch = rest
        return self._send_to_holders(batch, borrowed=borrowed)

    @needs_lock
    def send_all(self, frames: FrameQueue[Frame]) -> None:
        """Send all the frames in a queue, in order, and leave the queue empty."""
        while frames:
            frame = frames.popleft()
            if frame.dest == TO_EACH:
                self.send_batch(frame, borrowed=False)
            elif isinstance(frame.dest, int):
                self.send(frame.dest, frame)
            else:
                self.broadcast(frame.dest, frame, borrowed=False)

    @needs_lock
    def arrive(self, sender: int, frame: Frame) -> None:
        """Take in a frame from a link: keep it, or forward it if its vp has moved on."""
        router, mailbox, dest = self.router, self.mailbox, frame.dest
        router.received[sender] += 1
        if self._message_recorder is not None:
            self._message_recorder.arrived(sender, frame)
        if not isinstance(dest, int):
            self.broadcast(dest, frame, borrowed=False)
        elif frame.phase == mailbox.phase and (dest == mailbox.last_owned or mailbox.owns(dest)):
            # The usual case, without the calls of `_keep`.
            (mailbox.ready if frame.kind == USER else mailbox.private).append(frame)
            self._waiting.notify()
        elif dest == TO_EACH:
            here, onward = _divided(frame, router.accepted)
            if here is not None:
                self._keep(here)
            if onward is not None:
                self._send_to_holders(onward, borrowed=False)
        elif dest in router.accepted or dest < 0:
            self._keep(frame)
        else:
            self._forward(dest, frame)

    @needs_lock
    def post_frame(self, like: Frame) -> PostedFrame:
        """Post the buffers of `like` for a frame of this generation that is otherwise the same."""
        like.generation = self._generation
        posted = PostedFrame(like)
        self._transport.post_frame(posted)
        return posted

    @needs_lock
    def withdraw_frame(self, posted: PostedFrame, *, is_consumed: bool) -> None:
        """As `Transport.withdraw_frame`. The lock keeps a queue from spilling it meanwhile."""
        self._transport.withdraw_frame(posted, is_consumed=is_consumed)

    @needs_lock
    def hold_until_installed(self, vps: VpSet) -> FrameQueue[Frame]:
        """Collect the messages for `vps` in the returned queue, until `release_installed`."""
        queue = FrameQueue[Frame]()
        self._awaiting_state[queue] = vps
        return queue

    @needs_lock
    def release_installed(self, earlier: FrameQueue[Frame], held: FrameQueue[Frame]) -> None:
        """Put the messages for vps that have just been installed into the mailbox, in order.

        `earlier` came with the vps' state, and `held` is the queue from `hold_until_installed`.
        """
        del self._awaiting_state[held]
        for queue in (earlier, held):
            while queue:
                self.mailbox.put(queue.popleft())

    def close(self) -> None:
        self._awaiting_state.clear()
        self.mailbox.close()

    def _forward(self, vp: int, frame: Frame) -> None:
        self.send_to_peer(self.router.ownership.holder(vp), frame)

    def _send_to_holders(self, batch: Frame, *, borrowed: bool) -> list[PendingSend]:
        from phoenix._transport.batch_frame import by_holder

        pending = []
        for holder, part in by_holder(batch, self.router.ownership):
            if holder == self.router.me:
                # A part that was split off is a copy already.
                self._keep(detached(part) if borrowed and part is batch else part)
            elif (send := self.send_to_peer(holder, part)) is not None:
                pending.append(send)
        return pending

    def _keep(self, frame: Frame) -> None:
        for queue, vps in self._awaiting_state.items():
            early, rest = _divided(frame, vps)
            if early is not None:
                queue.append(early)
            if rest is None:
                return
            frame = rest
        self.mailbox.put(frame)
        self._waiting.notify()

    def _on_move_committed(self, _: int, committed: m.MoveCommitted) -> None:
        """Start routing to the peers that some vps have moved to, without reordering messages.

        If this peer has ever sent to an old holder, frames may still be on that route. It then
        sends a Fence marker after them, and queues new frames until the marker has arrived.
        Otherwise it tells the leader at once that it has switched routes.
        """
        change, to_fence = committed.change, self.router.moved(committed)
        if not to_fence:
            self._dispatcher.request(m.RouteSwitched(change))
            return
        self._fenced[change] = FrameQueue()
        for move in to_fence:
            fence = m.Fence(change, self.router.me, move.destination)
            self._dispatcher.tell(move.source, fence, DATA)

    def _on_fence(self, source: int, fence: m.Fence) -> None:
        if fence.destination == self.router.me:
            self._dispatcher.tell(source, m.FenceCleared(fence.change, fence.sender))
        else:
            self._dispatcher.tell(fence.destination, fence, DATA)

    def _on_fence_cleared(self, _: int, cleared: m.FenceCleared) -> None:
        if cleared.sender != self.router.me:
            self._dispatcher.tell(cleared.sender, cleared)
        elif self.router.cleared(cleared.change):
            self.send_all(self._fenced.pop(cleared.change))
            self._dispatcher.request(m.RouteSwitched(cleared.change))
            self._waiting.notify()
