"""`--evict-after`: a heartbeat between the leader and each member, to find peers that are stuck."""

import trio

from phoenix._locks import needs_lock
from phoenix._protocol.heartbeat import HeartbeatMonitor, Ping, Pong
from phoenix._protocol.member import Membership
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.launch_settings import Launch

# How long a launcher has to kill a silent peer, before that is given up while it may still run.
KILLING_S = 3.0


class Eviction:
    """Pings the peers that this one watches, and takes those that stay silent for dead."""

    def __init__(
        self,
        patience_s: float | None,
        membership: Membership,
        dispatcher: Dispatcher,
        launch: Launch,
    ) -> None:
        self.patience_s = patience_s  # a joiner without the flag learns it from the leader's pings
        self._lock = dispatcher.lock
        self._membership, self._dispatcher, self._launch = membership, dispatcher, launch
        self._monitor = HeartbeatMonitor()
        self._evict_at: dict[int, float] = {}  # by silent peer
        dispatcher.on(Ping, self._on_ping)
        dispatcher.on(Pong, lambda sender, _: self._monitor.answered(sender))

    @needs_lock
    def tick(self) -> None:
        membership, patience_s = self._membership, self.patience_s
        if patience_s is None or not (membership.is_active and membership.is_live):
            return
        roster, me, now = membership.roster, membership.me, trio.current_time()
        watched = roster.members.keys() - {me} if roster.leader == me else {roster.leader}
        unasked, silent = self._monitor.tick(now, patience_s, watched)
        self._dispatcher.emit([(tuple(unasked), Ping(patience_s))])
        for peer in silent:
            self._evict_at[peer] = now + KILLING_S * self.ask_launcher_to_kill(peer)
        for peer in [peer for peer, due in self._evict_at.items() if due <= now]:
            del self._evict_at[peer]
            reason = f"it was unresponsive for {patience_s:g} s (--evict-after)"
            self._dispatcher.apply(membership.suspect(peer, reason))

    @needs_lock
    def ask_launcher_to_kill(self, silent: int) -> bool:
        """Ask this peer's launcher to kill the peer `silent`, and return whether it was asked.

        It is asked only under `--recover`, and if both peers have the same launcher and host. A
        peer that is known to have exited is not counted in an election, whereas a silent one could
        cost the others their majority.
        """
        membership, launcher = self._membership, self._launch.launcher
        members, me = membership.voters, membership.me
        if not (membership.settings.recover and launcher and {silent, me} <= members.keys()):
            return False
        if (members[silent].launcher, members[silent].host) != (launcher, members[me].host):
            return False
        self._launch.report({"event": "silent", "id": silent, "seconds": self.patience_s})
        return True

    def _on_ping(self, sender: int, ping: Ping) -> None:
        self.patience_s = self.patience_s or ping.patience_s
        self._dispatcher.tell(sender, Pong())
