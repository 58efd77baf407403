"""What the network calls: sorts arriving frames, and news of links, among the peer's parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import Replica
from phoenix._transport.frame import CALL, PROTOCOL, REPLICA, DirectFrame, Frame
from phoenix._transport.interface import Exited
from phoenix.errors import ProtocolError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer


class Inlet:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        # Others may hear that this peer is in, or that the job has started, before it does.
        self._early: list[tuple[int, Frame]] = []
        # Takes the frames of kind DIRECT, and news of written parcels, on whichever thread polls.
        self.on_direct: Callable[[int, DirectFrame], None] | None = None
        self.on_direct_written: Callable[[], None] | None = None

    def on_frame(self, sender: int, frame: Frame) -> None:
        peer = self._peer
        kind = frame.kind
        if PROTOCOL < kind <= CALL and sender >= 0 and peer.active:
            peer.post.arrive(sender, frame)
        elif kind == PROTOCOL:
            self._on_message(sender, frame)
        elif sender < 0:
            peer.transport.disconnect(sender)
        elif kind == REPLICA and peer.is_member:
            peer.saver.collect(sender, frame)
        elif not peer.active:
            self._early.append((sender, frame))
        else:
            peer.handoffs.collect(sender, frame)

    def on_lost(self, sender: int, reason: str) -> None:
        peer = self._peer
        if peer.ending is not None:
            return
        if peer.is_member:
            peer.reception.lost(sender, reason)
            peer.control.lost(sender, reason)
        else:
            peer.joiner.lost(sender, reason)

    def on_goodbye(self, sender: int) -> None:
        # Between other members, the lead's word of why one has gone may still be on its way.
        peer = self._peer
        if not peer.is_member or peer.roster.leader in (sender, peer.me):
            self.on_lost(sender, Exited("it closed its connection"))

    def on_stranded(self, other: int) -> None:
        peer = self._peer
        if peer.is_member and other == peer.roster.leader and not (peer.leaving or peer.ending):
            cause = "it reaches the job only through a peer that is leaving"
            peer.show({"event": "log", "text": f"{peer.roster.name(peer.me)} leaves too: {cause}"})
            peer.leave()

    def on_written(self) -> None:
        (self.on_direct_written or self._peer.waiting.notify)()

    def replay(self) -> None:
        early, self._early = self._early, []
        for sender, frame in early:
            self.on_frame(sender, frame)

    def _on_message(self, sender: int, frame: Frame) -> None:
        peer = self._peer
        try:
            message = codec.decode(frame.body, frame.buffers)
            if not isinstance(message, m.Message):
                raise ProtocolError(f"peer {sender} sent {type(message).__name__} as a message")
        except ProtocolError:
            if sender >= 0:
                raise
            peer.transport.disconnect(sender)
            return
        if isinstance(message, m.Begin | m.End):
            # Never queued behind other messages, since the pieces between these two are not.
            if not peer.active:
                self._early.append((sender, frame))
            elif isinstance(message, m.Begin):
                peer.handoffs.begin(sender, message)
            else:
                peer.handoffs.end(sender)
        elif isinstance(message, Replica) and sender >= 0 and peer.is_member:
            peer.saver.expect(sender, message)
        elif peer.is_member:
            peer.control.receive(sender, message)
        elif isinstance(message, m.Invited):
            peer.joiner.invited(sender, message)
        elif peer.joiner.is_talking_to(sender):
            peer.joiner.receive(sender, message)
        elif isinstance(message, m.Apply):
            peer.transport.disconnect(sender)  # this one was a member, and has had to start over
        else:
            self._early.append((sender, frame))
