"""Keeps the frames of one generation from the peer of another.

In a job that takes checkpoints, each frame between peers carries its generation in the top bits of
its phase. Any other job's frames pass through none of this.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Final

from phoenix import _codec as codec
from phoenix._protocol import messages as m
from phoenix._runtime.failure import aborted
from phoenix._runtime.status import status
from phoenix._transport.frame import CONTROL, PROTOCOL, Frame, Lane
from phoenix._transport.interface import Exited, PendingSend, Transport
from phoenix.errors import ProtocolError

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer
    from phoenix._runtime.supervisor import Supervisor

_SHIFT: Final = 40
_PHASE: Final = (1 << _SHIFT) - 1
# Stamps the messages of an election, which belong to no generation.
_TIMELESS: Final = (1 << 24) - 1


def send_timeless(transport: Transport, peer: int, message: m.Message) -> None:
    transport.send(peer, CONTROL, (PROTOCOL, _TIMELESS << _SHIFT, 0, *codec.encode(message)))


class Stamped:
    """The network, as one generation's peer uses it."""

    def __init__(self, transport: Transport, generation: int, peer: Peer) -> None:
        self._transport, self._stamp, self._peer = transport, generation << _SHIFT, peer
        self.poll = transport.poll

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def send(self, peer: int, lane: Lane, frame: Frame) -> PendingSend | None:
        if self._stamp and peer >= 0:
            frame = (frame[0], frame[1] | self._stamp, frame[2], frame[3], frame[4])
        return self._transport.send(peer, lane, frame)

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        self._transport.stream(peer, self._stamped(frames))

    def _stamped(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        while self._peer.ending is None and (frame := next(frames, None)) is not None:
            yield frame[0], frame[1] | self._stamp, frame[2], frame[3], frame[4]


class Gate:
    """What the network calls, for as long as it lasts."""

    def __init__(self, life: Supervisor) -> None:
        self.on_frame: Callable[[int, Frame], None] = self._sort
        self._life = life
        self._early: list[tuple[int, Frame]] = []  # for a peer that has yet to begin

    def bypass(self) -> None:
        """The job has but one generation."""
        self.on_frame = self._life.peer.inlet.on_frame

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

    def on_stranded(self, other: int) -> None:
        self._life.peer.inlet.on_stranded(other)

    def on_written(self) -> None:
        self._life.peer.inlet.on_written()

    def on_error(self, error: Exception) -> None:
        self._life.fail(error)

    def _sort(self, sender: int, frame: Frame) -> None:
        life = self._life
        peer, stamp = life.peer, frame[1] >> _SHIFT
        if sender < 0:
            self._from_guest(sender, frame)
        elif peer.ending is None and (stamp == life.generation or self._is_invitation(stamp)):
            if stamp:
                frame = (frame[0], frame[1] & _PHASE, frame[2], frame[3], frame[4])
            peer.inlet.on_frame(sender, frame)
        elif stamp == _TIMELESS:
            life.recovery.receive(sender, codec.decode(frame[3], frame[4]))
        elif stamp > life.generation and not peer.is_member:
            life.start_over()
        elif stamp > life.generation or (stamp == life.generation and life.recovery.plan):
            self._early.append((sender, frame))
        elif stamp == life.generation and frame[0] == PROTOCOL:
            life.recovery.overhear(sender, codec.decode(frame[3], frame[4]))

    def _is_invitation(self, stamp: int) -> bool:
        return stamp != _TIMELESS and not self._life.terms.saves

    def _from_guest(self, guest: int, frame: Frame) -> None:
        life = self._life
        if life.peer.ending is None:
            return life.peer.inlet.on_frame(guest, frame)
        if life.ending is not None or not life.peer.is_member:
            return None
        try:
            message = codec.decode(frame[3], frame[4])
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
