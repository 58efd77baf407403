"""Injects the faults of a fault trial: kills, lost hosts, partitions, resets and mass leaves.

Unlike `CrashInjector`, it does not wait for the job to recover. Faults may overlap, hit a recovery,
and exceed what the job promises to survive. The checker decides afterwards whether they did.
"""

from random import Random

import trio

from phoenix.testing._cluster import SimulatedCluster, SimulatedPeer
from phoenix.testing._faults import CrashInjector

_WEIGHTS = {"kill": 10, "kill host": 2, "vanish": 2, "partition": 4, "reset": 2, "mass leave": 3}
# In units of --dead-after: no link times out; some do; all just do; all do; it never heals.
_PARTITION_LENGTHS = [0.1, 0.8, 1.1, 3, None]


class FaultInjector(CrashInjector):
    """Causes up to six faults of all kinds, and logs them in `injected` for a failure's report."""

    def __init__(self, cluster: SimulatedCluster, random: Random) -> None:
        super().__init__(cluster, random)
        self.injected: list[tuple[str, str]] = []  # each fault's kind, and the message before it
        self.is_paused = False
        self._faults_left = random.choice([1, 1, 2, 2, 3, 4, 6])
        # Without this wait, most faults would come before the job has anything to lose.
        self._awaited_checkpoint = random.choice([0, 1, 1, 1, 2, 2, 3])
        self._events_read = 0

    def on_message(self, kind: str, involved: list[SimulatedPeer]) -> None:
        events = self._cluster.history.events
        news, self._events_read = events[self._events_read :], len(events)
        for event in news:
            if event.kind == "checkpoint whole" and 0 < self._awaited_checkpoint <= event.number:
                self._awaited_checkpoint = 0
                self.inject_again_within(frames=80)
            # A job is at its weakest just after its members have changed.
            is_join = event.kind == "joined" and event.process >= self._cluster.peers
            if (is_join or event.text == "left") and self._random.random() < 0.3:
                self.inject_again_within(frames=3)
        super().on_message(kind, involved)

    def inject(self, involved: list[SimulatedPeer], trigger: str) -> None:
        cluster, random = self._cluster, self._random
        running = cluster.running()
        if self.is_paused or not self._faults_left:
            return
        if len(running) == 1:
            cluster.join()
        if self._awaited_checkpoint or len(running) < 2:
            return
        if len(cluster.history.stayers()) < 2 and random.random() < 0.9:
            return
        [kind] = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        victim = random.choice([peer for peer in involved if peer in running] or running)
        if random.random() < 0.2:
            victim = running[0]  # most often the leader
        elsewhere = [peer for peer in running if peer not in cluster.host_mates(victim)]
        if kind == "partition" and cluster.network.side is not None:
            return
        if not elsewhere and kind not in ("reset", "mass leave"):
            kind = "kill"  # any other fault would hit all of a job on one host, or none of it
        self._faults_left -= 1
        self.injected.append((kind, trigger))
        if kind == "reset":
            cluster.reset(victim, random.choice([peer for peer in running if peer is not victim]))
            return
        if kind == "mass leave":
            self._leave_together()
        elif kind == "partition":
            companions = min(random.choice([0, len(running) // 2 - 1]), len(elsewhere) - 1)
            self._partition([victim, *random.sample(elsewhere, companions)])
        else:
            for peer in cluster.host_mates(victim) if kind == "kill host" else [victim]:
                cluster.crash(peer, silently=kind == "vanish")
            if random.random() < 0.4:
                cluster.join()
        if random.random() < 0.35:
            self.inject_again_within(frames=60)

    def _leave_together(self) -> None:
        """Tell from half to all but one of the members to leave, as a scheduler may."""
        cluster, random = self._cluster, self._random
        stayers = set(cluster.history.stayers())
        members = [peer for peer in cluster.running() if peer.number in stayers]
        count = random.randint(len(members) // 2, max(len(members) - 1, 0))
        # The oldest go together in some trials, so that every next leader is a leaver too.
        for peer in members[:count] if random.random() < 0.4 else random.sample(members, count):
            cluster.leave(peer)

    def _partition(self, side: list[SimulatedPeer]) -> None:
        cluster, network = self._cluster, self._cluster.network
        cluster.partition(side)
        if (length := self._random.choice(_PARTITION_LENGTHS)) is not None:
            network.at(trio.current_time() + length * network.dead_after_s, cluster.heal)
