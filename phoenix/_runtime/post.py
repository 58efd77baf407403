"""The path of a message: from the sender to a link, and from a link to the mailbox.

Every method needs the network's lock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from phoenix._protocol import messages as m
from phoenix._protocol.router import Router
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import DATA, USER, Frame, detached, divided, readdressed
from phoenix._transport.frame_queue import FrameQueue
from phoenix._transport.interface import PendingSend

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


class Post:
    def __init__(self, peer: Peer, ownership: Ownership) -> None:
        self.router = Router(peer.me, ownership)
        self._peer = peer
        self._transport = peer.transport
        self._tap = peer.observer.tap
        self._held: dict[int, FrameQueue[Frame]] = {}  # by move, until its fence has passed

    def send(self, vp: int, frame: Frame) -> PendingSend | None:
        """Send to one vp. A parcel still reads the frame's buffers."""
        router = self.router
        if router.fenced and (move := router.fence_before(vp)) is not None:
            self._held[move].append(detached(frame))
            return None
        holder = router.ownership.holder(vp)
        if holder == router.me:
            self._keep(detached(frame))
            return None
        router.sent[holder] += 1
        if self._tap is not None:
            self._tap.sent(holder, frame)
        frame.generation = self._peer.life.generation
        return self._transport.send(holder, DATA, frame)

    def send_to_peer(self, peer: int, frame: Frame) -> PendingSend | None:
        if peer == self.router.me:
            self._keep(detached(frame))
            return None
        self.router.sent[peer] += 1
        if self._tap is not None:
            self._tap.sent(peer, frame)
        frame.generation = self._peer.life.generation
        return self._transport.send(peer, DATA, frame)

    def broadcast(self, target: VpSet, frame: Frame, *, borrowed: bool = True) -> list[PendingSend]:
        here, onward = self.router.spread(target)
        pending_sends = [
            pending
            for peer, part in onward
            if (pending := self.send_to_peer(peer, readdressed(frame, part))) is not None
        ]
        if here:
            local = readdressed(frame, here)
            self._keep(detached(local) if borrowed or pending_sends else local)
        return pending_sends

    def arrive(self, sender: int, frame: Frame) -> None:
        router, mailbox = self.router, self._peer.mailbox
        router.received[sender] += 1
        if self._tap is not None:
            self._tap.arrived(sender, frame)
        kind, phase, dest = frame.kind, frame.phase, frame.dest
        if not isinstance(dest, int):
            self.broadcast(dest, frame, borrowed=False)
        elif phase == mailbox.phase and dest in mailbox.owned:
            # The usual case, without the general way's calls.
            (mailbox.ready if kind == USER else mailbox.private).append(frame)
            self._peer.waiting.notify()
        elif dest in router.accepted or dest < 0:
            self._keep(frame)
        else:
            self._forward(dest, frame)

    def moved(self, moved: m.Moved) -> None:
        control, me = self._peer.control, self.router.me
        if self.router.moved(moved):
            self._held[moved.move] = FrameQueue[Frame]()
            control.tell(moved.source, m.Fence(moved.move, me, moved.destination), DATA)
        else:
            control.request(m.Switched(moved.move, me, fenced=False))

    def pass_fence(self, fence: m.Fence) -> None:
        if fence.destination == self.router.me:
            self._peer.control.request(m.Switched(fence.move, fence.sender, fenced=True))
        else:
            self._peer.control.tell(fence.destination, fence, DATA)

    def released(self, move: int) -> None:
        self.router.released(move)
        self.send_all(self._held.pop(move))

    def send_all(self, frames: FrameQueue[Frame]) -> None:
        while frames:
            frame = frames.popleft()
            if isinstance(frame.dest, int):
                self.send(frame.dest, frame)
            else:
                self.broadcast(frame.dest, frame, borrowed=False)

    def _forward(self, vp: int, frame: Frame) -> None:
        self.send_to_peer(self.router.ownership.holder(vp), frame)

    def _keep(self, frame: Frame) -> None:
        peer = self._peer
        for arrival in peer.handoffs.arrivals:
            arriving, rest = divided(frame, arrival.begin.vps)
            if arriving is not None:
                arrival.later.append(arriving)
            if rest is None:
                return
            frame = rest
        peer.mailbox.put(frame)
        peer.waiting.notify()
