"""Keeps the frames of one generation from the peer of another.

In a job that takes checkpoints, each frame between peers carries its generation in the top bits of
its phase. Any other job's frames pass through none of this.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._runtime.failure import aborted
from phoenix._runtime.status import status
from phoenix._transport.frame import CONTROL, ELECTION, PROTOCOL, DirectFrame, Frame
from phoenix._transport.interface import (
    Exited,
    LinkClosed,
    LinkLost,
    RelayLeaving,
    SendsWritten,
    Transport,
)
from phoenix.errors import ProtocolError

if TYPE_CHECKING:
    from phoenix._runtime.supervisor import Supervisor


def send_timeless(transport: Transport, peer: int, message: m.Message) -> None:
    transport.send(peer, CONTROL, Frame(ELECTION, 0, 0, *codec.encode(message)))


class Gate:
    """Takes the transport's events, for as long as it lasts."""

    def __init__(self, life: Supervisor) -> None:
        self._life, self._transport = life, life.transport
        self._early: list[tuple[int, Frame]] = []  # for a peer that has yet to begin

    def pump(self) -> None:
        with self._life.lock:
            self.poll(False)

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        moved, events = self._transport.poll(attentive, patient), self._transport.events
        while events:
            sender, event = events.popleft()
            try:
                if isinstance(event, Frame):
                    self._sort(sender, event)
                elif isinstance(event, DirectFrame):
                    if sender < 0:
                        self._transport.disconnect(sender)
                    elif (on_direct := self._life.peer.inlet.on_direct) is not None:
                        on_direct(sender, event)
                elif isinstance(event, LinkLost):
                    self.on_lost(sender, event.reason)
                elif isinstance(event, LinkClosed):
                    self.on_goodbye(sender)
                elif isinstance(event, RelayLeaving):
                    self._life.peer.inlet.on_stranded(sender)
                elif isinstance(event, SendsWritten):
                    self._life.peer.inlet.on_written()
                else:
                    self._life.fail(event)
            except Exception as error:
                self._life.fail(error)
        return moved

    def replay(self) -> None:
        early, self._early = self._early, []
        for sender, frame in early:
            self._sort(sender, frame)

    def on_lost(self, sender: int, reason: str) -> None:
        life = self._life
        life.recovery.note_loss(sender, reason, exited=isinstance(reason, Exited))
        life.peer.inlet.on_lost(sender, reason)

    def on_goodbye(self, sender: int) -> None:
        self._life.recovery.note_goodbye(sender)
        self._life.peer.inlet.on_goodbye(sender)

    def _sort(self, sender: int, frame: Frame) -> None:
        life = self._life
        peer, stamp = life.peer, frame.generation
        if sender < 0:
            self._from_guest(sender, frame)
        elif frame.kind == ELECTION:
            life.recovery.receive(sender, codec.decode(frame.body, frame.buffers))
        elif not life.terms.saves or (peer.ending is None and stamp == life.generation):
            peer.inlet.on_frame(sender, frame)
        elif stamp > life.generation and not peer.is_member:
            life.start_over()
        elif stamp > life.generation or (stamp == life.generation and life.recovery.plan):
            self._early.append((sender, frame))
        elif stamp == life.generation and frame.kind == PROTOCOL:
            life.recovery.overhear(sender, codec.decode(frame.body, frame.buffers))

    def _from_guest(self, guest: int, frame: Frame) -> None:
        life = self._life
        if life.peer.ending is None or not life.terms.saves:
            return life.peer.inlet.on_frame(guest, frame)
        if life.ending is not None or not life.peer.is_member:
            return None
        try:
            message = codec.decode(frame.body, frame.buffers)
        except ProtocolError:
            return life.transport.disconnect(guest)
        # An election can take as long as it takes to give a host up, and these two cannot wait.
        match message:
            case m.Inquiry("status"):
                life.peer.control.tell(guest, m.Answer(status(life.peer)))
            case m.Abort():
                life.peer.control.tell(guest, m.Answer(None))
                life.recovery.abort(message)
                life.end(aborted(message))
            case _:
                self._early.append((guest, frame))
        return None
