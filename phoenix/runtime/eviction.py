"""`--evict-after`: the lead watches every member, and they watch it. Needs the network's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from phoenix.protocol.vigil import Ping, Pong, Vigil

if TYPE_CHECKING:
    from phoenix.runtime.peer import Peer


class Eviction:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._vigil = Vigil()
        peer.control.handlers[Ping] = self._answer
        peer.control.handlers[Pong] = lambda sender, _: self._vigil.answered(sender)

    def tick(self) -> None:
        peer = self._peer
        patience_s, roster = peer.launch.evict_after_s, peer.roster
        if patience_s is None or not peer.active:
            return
        watched = roster.members.keys() - {peer.me} if roster.lead == peer.me else {roster.lead}
        unasked, silent = self._vigil.tick(trio.current_time(), patience_s, watched)
        peer.control.emit([(tuple(unasked), Ping(patience_s))])
        for member in silent:
            peer.control.lost(member, f"it was unresponsive for {patience_s:g} s (--evict-after)")

    def _answer(self, sender: int, ping: Ping) -> None:
        launch = self._peer.launch
        launch.evict_after_s = launch.evict_after_s or ping.patience_s
        self._peer.control.tell(sender, Pong())
