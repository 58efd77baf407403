"""Replica placement: the leader's record of which peers hold each part of a checkpoint.

A part is the state that one peer saved. Each part needs two replicas on peers that are not leaving,
and they must be on two hosts if the job has two. A small part needs three replicas, because they
cost little. The peer that saved a part holds the first replica.

The same rule places the first replicas of a new checkpoint, and re-replicates an existing
checkpoint after a join, a leave or a recovery. For the same members it gives the same places, so a
peer that is sent a part usually has that part of the checkpoint before, and needs only the changes.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.memory_limits import memory_by_host
from phoenix._protocol.roster import Member

SMALL_PART_BYTES = 16 << 20
# A peer counts as short of memory if it has no room for this many replicas of other peers' parts.
_AMPLE_REPLICAS = 4


@dataclass
class ReplicaPlacement:
    """Where the replicas of one checkpoint are, and which are still being sent."""

    manifest: s.Manifest
    holders: dict[int, set[int]]  # for each part, the peers that have a whole replica
    in_flight: set[tuple[int, int]] = field(default_factory=set)  # (part, receiving peer)
    # The peers to which a copy has failed for lack of memory. They are sent no more.
    full: set[int] = field(default_factory=set)
    is_placed: bool = False  # `replicate` has run, so every missing replica is in flight

    @property
    def is_settled(self) -> bool:
        """Whether every replica has either arrived or failed."""
        return self.is_placed and not self.in_flight

    def copied(self, part: int, peer: int) -> None:
        self.in_flight.discard((part, peer))
        self.holders[part].add(peer)

    def failed(self, part: int, peer: int) -> None:
        self.in_flight.discard((part, peer))
        self.full.add(peer)

    def forget(self, peer: int) -> None:
        for holders in self.holders.values():
            holders.discard(peer)

    def holds_all_it_can(self, peer: int) -> bool:
        """Whether `peer` has every part that still exists, or has no memory for more."""
        return peer in self.full or all(peer in each for each in self.holders.values() if each)

    def replicate(
        self, candidates: list[Member], before: "ReplicaPlacement | None" = None
    ) -> list[m.Effect]:
        """Order the copies that give every part enough replicas among `candidates`.

        Replicas on other peers do not count, but can be copied from. A new replica goes to a host
        that has none of that part if possible, and then to the peer with the fewest replicas. A
        peer that is short of memory counts as having more. Ties go to the next peer after the one
        that saved the part, which spreads them in a ring.

        `before` is the previous checkpoint. What both ends of a copy have of that is not sent.
        """
        self.is_placed = True
        hosts = {member.id: member.host for member in candidates if member.id not in self.full}
        # A part has no holder if its last one has left, and no other peer had memory for it.
        expected = {part: hosts.keys() & each for part, each in self.holders.items() if each}
        for part, peer in self.in_flight:
            if peer in hosts:
                expected[part].add(peer)
        load = Counter(peer for peers in expected.values() for peer in peers)
        load.update(self._lack_of_memory(candidates))
        ring, host_count = _PeersByLoad(hosts, load), len(set(hosts.values()))
        held_before = before.parts_by_holder() if before else defaultdict(set)
        effects: list[m.Effect] = []
        for part, have in expected.items():
            is_small = self.manifest.parts[part].size_bytes < SMALL_PART_BYTES
            least, least_hosts = min(3 if is_small else 2, len(hosts)), min(2, host_count)
            while len(used := {hosts[peer] for peer in have}) < least_hosts or len(have) < least:
                to = ring.add_to_least_loaded(part, have, used if len(used) < host_count else set())
                have.add(to)
                (source,), order = effect = self._order_copy(part, to)
                order.shared_parts = sorted(held_before[source] & held_before[to])
                effects.append(effect)
        return effects

    def parts_by_holder(self) -> defaultdict[int, set[int]]:
        parts = defaultdict(set)
        for part, holders in self.holders.items():
            for holder in holders:
                parts[holder].add(part)
        return parts

    def copy_everything_to(self, peer: int) -> list[m.Effect]:
        """Order a copy of each part that `peer` neither holds nor is being sent."""
        return [
            self._order_copy(part, peer)
            for part, holders in self.holders.items()
            if holders and peer not in holders and (part, peer) not in self.in_flight
        ]

    def _order_copy(self, part: int, to: int) -> tuple[tuple[int], s.SendReplica]:
        self.in_flight.add((part, to))
        source = part if part in self.holders[part] else min(self.holders[part])
        return (source,), s.SendReplica(self.manifest.number, part, to)

    def _lack_of_memory(self, candidates: list[Member]) -> dict[int, int]:
        """For each peer that is short of memory, for how many of `_AMPLE_REPLICAS` it has no room.

        A peer holds its own state three times and each replica twice, while a checkpoint is taken.
        """
        sizes = {number: part.size_bytes for number, part in self.manifest.parts.items()}
        memory, sharers = memory_by_host(candidates), Counter(each.host for each in candidates)
        replica_bytes, lacks = 2 * max(1, *sizes.values()), {}
        for each in candidates:
            room_bytes = memory[each.host] / sharers[each.host] - 3 * sizes.get(each.id, 0)
            if room_bytes < _AMPLE_REPLICAS * replica_bytes:
                lacks[each.id] = _AMPLE_REPLICAS - int(max(room_bytes, 0) // replica_bytes)
        return lacks


class _PeersByLoad:
    """Finds the peer with the fewest replicas, without looking at every peer or at every host."""

    def __init__(self, hosts: dict[int, str], load: Counter[int]) -> None:
        self._hosts = hosts
        # By number of replicas, the peers that have so many, as a ring in order of (host, id).
        self._rings: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)
        for host, peer in sorted((host, peer) for peer, host in hosts.items()):
            self._rings[load[peer]].append((host, peer))

    def add_to_least_loaded(self, after: int, not_peers: Set[int], not_hosts: Set[str]) -> int:
        """Choose the peer for one more replica. Ties go to the first one after the peer `after`."""
        place = self._hosts.get(after, ""), after
        load, chosen = next(
            (load, entry)
            for load, ring in sorted(self._rings.items())
            for entry in _round_from(place, ring, not_hosts)
            if entry[1] not in not_peers
        )
        ring = self._rings[load]
        del ring[bisect_left(ring, chosen)]
        if not ring:
            del self._rings[load]
        insort(self._rings[load + 1], chosen)
        return chosen[1]


def _round_from(
    place: tuple[str, int], ring: list[tuple[str, int]], not_hosts: Set[str]
) -> Iterator[tuple[str, int]]:
    """Go once round `ring` from just after `place`, passing each of `not_hosts` in one step."""
    start = bisect_right(ring, place)
    for index, end in (start, len(ring)), (0, start):
        while index < end:
            host = ring[index][0]
            if host in not_hosts:
                index = bisect_right(ring, host, key=lambda entry: entry[0])
            else:
                yield ring[index]
                index += 1
