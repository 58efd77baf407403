"""Balancing for a resumable mpi4py job, in which the vps move as whole ranks.

A job may have only a few ranks, so shares of vps that are nearly fair could still leave one peer
with no rank and another with two. Here each rank owns one of `size` equal blocks of the space, and
the blocks are apportioned by weight: first among the launchers, which stand for machines, and then
among each launcher's peers. As few ranks as possible change peers.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

from phoenix._protocol.roster import Member
from phoenix._space.ownership import Ownership
from phoenix._space.rank_homes import home
from phoenix._space.vpset import SPACE

Key = TypeVar("Key")

_PEER_WITH_STDIN = 0


def place_ranks(
    ownership: Ownership,
    size: int,
    staying: Sequence[Member],
    refused: Collection[tuple[int, int]],
    *,
    is_starting: bool = False,
) -> Ownership:
    """Return the map to aim for. `refused` has the (peer, rank) pairs that must not be chosen.

    Every rank must have at least one staying peer that has not refused it. `is_starting` means
    that no rank is running, and rank 0 then prefers the peer that has the job's standard input.
    """
    holders = [ownership.holder(home(rank, size)) for rank in range(size)]
    if is_starting and any(member.id == _PEER_WITH_STDIN for member in staying):
        holders[0] = _PEER_WITH_STDIN
    room = _ranks_for_each_peer(size, staying, Counter(holders))
    able = [[peer for peer in room if (peer, rank) not in refused] for rank in range(size)]
    # Ranks with few possible peers choose first, so that the others are the ones to move.
    for choices in sorted(set(map(len, able))):
        unplaced = []
        for rank in (rank for rank in range(size) if len(able[rank]) == choices):
            if holders[rank] in able[rank] and room[holders[rank]] > 0:
                room[holders[rank]] -= 1
            else:
                unplaced.append(rank)
        for rank in unplaced:
            before = holders[rank]
            holders[rank] = max(able[rank], key=lambda peer: (room[peer], peer == before))
            room[holders[rank]] -= 1
    sizes = ((rank + 1) * SPACE // size - rank * SPACE // size for rank in range(size))
    return Ownership.from_runs(zip(sizes, holders, strict=True))


def _ranks_for_each_peer(
    size: int, staying: Sequence[Member], held: Mapping[int, int]
) -> dict[int, int]:
    launchers: dict[str, dict[int, float]] = {}
    for member in staying:
        launchers.setdefault(member.launcher, {})[member.id] = member.weight
    weights = {name: sum(peers.values()) for name, peers in launchers.items()}
    totals = {name: sum(held[peer] for peer in peers) for name, peers in launchers.items()}
    counts: dict[int, int] = {}
    for name, count in _apportion(size, weights, totals).items():
        counts |= _apportion(count, launchers[name], held)
    return counts


def _apportion(total: int, weights: Mapping[Key, float], held: Mapping[Key, int]) -> dict[Key, int]:
    """Divide `total` by the largest remainder method. Ties go to whoever holds more already."""
    whole = sum(map(Fraction, weights.values()))
    quotas = {key: total * Fraction(weight) / whole for key, weight in weights.items()}
    counts = {key: int(quota) for key, quota in quotas.items()}
    order = sorted(quotas, key=lambda key: (counts[key] - quotas[key], held[key] <= counts[key]))
    for key in order[: total - sum(counts.values())]:
        counts[key] += 1
    return counts
