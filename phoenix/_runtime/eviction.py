"""`--evict-after`: the lead watches every member, and they watch it. Needs the network's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from phoenix._protocol.heartbeat import HeartbeatMonitor, Ping, Pong

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer
    from phoenix._runtime.supervisor import Supervisor

# How long a launcher has to kill a silent peer, before that is given up while it may still run.
KILLING_S = 3.0


def ask_to_kill(life: Supervisor, silent: int) -> bool:
    """Whether the launcher may oblige. An exit, unlike silence, costs no side its majority."""
    launch, members = life.launch, life.recovery.members
    if not (life.terms.recover and launch.launcher and {silent, life.peer.me} <= members.keys()):
        return False
    member = members[silent]
    if (member.launcher, member.host) != (launch.launcher, members[life.peer.me].host):
        return False
    launch.report({"event": "silent", "id": silent, "seconds": launch.evict_after_s})
    return True


class Eviction:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._vigil = HeartbeatMonitor()
        self._doomed: dict[int, float] = {}  # when to give each up
        peer.control.handlers[Ping] = self._answer
        peer.control.handlers[Pong] = lambda sender, _: self._vigil.answered(sender)

    def tick(self) -> None:
        peer = self._peer
        patience_s, roster = peer.launch.evict_after_s, peer.roster
        if patience_s is None or not peer.active:
            return
        watched = roster.members.keys() - {peer.me} if roster.leader == peer.me else {roster.leader}
        now = trio.current_time()
        unasked, silent = self._vigil.tick(now, patience_s, watched)
        peer.control.emit([(tuple(unasked), Ping(patience_s))])
        for member in silent:
            self._doomed[member] = now + KILLING_S * ask_to_kill(peer.life, member)
        for member in [member for member, due in self._doomed.items() if due <= now]:
            del self._doomed[member]
            peer.control.lost(member, f"it was unresponsive for {patience_s:g} s (--evict-after)")

    def _answer(self, sender: int, ping: Ping) -> None:
        launch = self._peer.launch
        launch.evict_after_s = launch.evict_after_s or ping.patience_s
        self._peer.control.tell(sender, Pong())
