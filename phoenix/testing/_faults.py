"""Injects crashes at seeded moments, for `phoenix.testing.run(crashes=True)`.

Moments drawn from the clock would seldom fall inside a move or a recovery. So faults are also
triggered by the protocol's messages, and a message is a likelier trigger the rarer its kind has
been so far.
"""

import re
from collections import Counter
from random import Random

import trio

from phoenix._transport.frame import ELECTION, PROTOCOL, Frame
from phoenix.testing._cluster import SimulatedCluster, SimulatedPeer
from phoenix.testing._transport import LinkEnd

_CLASS_NAME = re.compile(rb"phoenix[\w.]*:(\w+)", re.ASCII)
_CHANCE_AT_A_FIRST_MESSAGE = 0.03


class CrashInjector:
    """Kills one peer at a time and starts another in its place, which a job must always survive.

    A subclass can override `inject` to cause other faults at the same moments.
    """

    def __init__(self, cluster: SimulatedCluster, random: Random) -> None:
        self._cluster, self._random = cluster, random
        self._seen: Counter[str] = Counter()  # messages, by kind
        self._frames_to_go = 0  # until a fault that `inject_again_within` has asked for

    async def run(self) -> None:
        network = self._cluster.network
        network.on_frame = self._on_frame
        while True:
            # The program's length is unknown, so the gaps grow with the time that it has run.
            longest_s = network.delay_s(100) + 2 * trio.current_time()
            await trio.sleep(self._random.uniform(0, longest_s))
            self.inject([], "")

    def inject(self, involved: list[SimulatedPeer], trigger: str) -> None:
        """Cause a fault, preferably on a peer that sent or received the message `trigger`."""
        cluster, history = self._cluster, self._cluster.history
        members = [peer for peer in cluster.running() if peer.number in history.members]
        stayers = [peer for peer in members if peer.number not in history.leavers]
        if history.has_recovered_fully() and len(stayers) > 1:
            preferred = [peer for peer in involved if peer in members]
            cluster.crash(self._random.choice(preferred or members))
            cluster.join()
        elif len(cluster.running()) == 1:
            cluster.join()

    def inject_again_within(self, frames: int) -> None:
        self._frames_to_go = self._random.randint(1, frames)

    def on_message(self, kind: str, involved: list[SimulatedPeer]) -> None:
        """Decide whether a message that has just arrived triggers a fault."""
        self._seen[kind] += 1
        self._frames_to_go -= 1
        chance = _CHANCE_AT_A_FIRST_MESSAGE / self._seen[kind]
        if not self._frames_to_go or self._random.random() < chance:
            self.inject(involved, kind)

    def _on_frame(self, end: LinkEnd, frame: Frame) -> None:
        found = _CLASS_NAME.search(frame.body[:120]) if frame.kind in (PROTOCOL, ELECTION) else None
        everyone = self._cluster.everyone
        involved = [everyone[end.address[1]], everyone[end.transport.address[1]]]
        self.on_message(found[1].decode() if found else "data", involved)
