"""Churn: peers join and leave, and vps move, at seeded moments.

The length of the program is unknown, both in time and in messages. So the gaps between events grow
in both measures: a short program meets several events, and a long one meets some all the way
through.
"""

from random import Random

import trio

from phoenix._protocol import messages as m
from phoenix._space.vpset import SPACE, VpSet
from phoenix.testing._cluster import SimulatedCluster

_FIRST_GAP_STEPS = 20
_GROWTH = 1.22


class Churn:
    """Makes peers join and leave a simulated job, and moves its vps, at seeded moments.

    Some changes come after a span of virtual time, and others after a number of the job's events.
    """

    def __init__(self, cluster: SimulatedCluster, random: Random, latency_s: float) -> None:
        self._cluster, self._random, self._latency_s = cluster, random, latency_s
        self._gap_steps = float(_FIRST_GAP_STEPS)
        self._steps_left = random.uniform(0, self._gap_steps)

    def step(self) -> None:
        """Count a step of progress: a delivered frame, a piece of work, or a lone peer's call."""
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._gap_steps *= _GROWTH
            self._steps_left = self._random.uniform(0, self._gap_steps)
            self._act()

    async def run(self) -> None:
        while True:
            await trio.sleep(self._random.uniform(0, 20 * self._latency_s + trio.current_time()))
            self._act()

    def _act(self) -> None:
        cluster, random = self._cluster, self._random
        running = cluster.running()
        members = [peer for peer in running if peer.number in cluster.history.members]
        staying = [
            peer for peer in members if peer.membership.is_active and not peer.membership.is_leaving
        ]
        if not staying or cluster.churn_is_paused:
            return
        choice = random.random()
        if (choice < 0.35 or len(running) == 1) and len(running) < 2 * cluster.peers + 2:
            cluster.join()
        elif choice < 0.65 and len(staying) > 1:
            # The longest-serving peer has the most to pass on, so it goes most often.
            cluster.leave(staying[0] if random.random() < 0.4 else random.choice(staying))
        elif choice < 0.68:
            joiners = [peer for peer in running if peer not in members]
            if joiners:
                cluster.leave(random.choice(joiners))
        else:
            cuts = sorted(random.randrange(SPACE + 1) for _ in range(2 * random.randint(1, 3)))
            vps = VpSet.from_intervals(zip(cuts[::2], cuts[1::2], strict=True))
            asker = random.choice(staying)
            with asker.lock:
                asker.dispatcher.request(m.MoveRequest(vps, random.choice(staying).me))
