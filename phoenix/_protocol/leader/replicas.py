"""The lead's account of who has a copy of each part of a checkpoint.

- A part needs two copies on peers that stay, on two hosts if the job has two. A small one needs
  three, since they cost little.
- A checkpoint replaces the one before only when all its parts have their copies.
- The same rule makes the first copies, and mends them after a join, a leave or a recovery.
"""

from collections import Counter
from dataclasses import dataclass, field

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.roster import Member

SMALL_PART_BYTES = 16 << 20


@dataclass
class ReplicaPlacement:
    manifest: s.Manifest
    holders: dict[int, set[int]]  # by part
    coming: set[tuple[int, int]] = field(default_factory=set)  # part, peer

    def copied(self, part: int, peer: int) -> None:
        self.coming.discard((part, peer))
        self.holders[part].add(peer)

    def forget(self, peer: int) -> None:
        for holders in self.holders.values():
            holders.discard(peer)

    def mend(self, keepers: list[Member]) -> list[m.Effect]:
        """Order the copies that are missing among `keepers`."""
        hosts = {member.id: member.host for member in keepers}
        expected = {part: holders & hosts.keys() for part, holders in self.holders.items()}
        for part, peer in self.coming:
            if peer in hosts:
                expected[part].add(peer)
        load = Counter(peer for peers in expected.values() for peer in peers)
        least_hosts = min(2, len(set(hosts.values())))
        effects: list[m.Effect] = []
        for part, have in expected.items():
            is_small = self.manifest.parts[part].size_bytes < SMALL_PART_BYTES
            least = min(3 if is_small else 2, len(hosts))
            while len(used := {hosts[peer] for peer in have}) < least_hosts or len(have) < least:
                *_, to = min(
                    (hosts[peer] in used, load[peer], peer < part, peer)
                    for peer in hosts.keys() - have
                )
                have.add(to)
                load[to] += 1
                self.coming.add((part, to))
                source = part if part in self.holders[part] else min(self.holders[part])
                effects.append(((source,), s.Copy(self.manifest.number, part, to)))
        return effects
