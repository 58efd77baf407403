"""Rebalances an ownership map, moving as few vps and adding as few intervals as possible.

A peer whose share must shrink is a *source*, and one whose share must grow is a *destination*.
First the sources open gaps: each gives up whole intervals, smallest first, and then cuts at most
one. Then the destinations fill the gaps, growing their own intervals before they start new ones.

The two ends of the space count as neighbours, because evenly spaced vps form a ring.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import TypeAlias

from phoenix._space.ownership import Ownership

# Consecutive `(size, holder)` runs that fill the space. A gap has no holder.
_Runs: TypeAlias = list[tuple[int, int | None]]


def resized(ownership: Ownership, sizes: Mapping[int, int]) -> Ownership:
    """Return a map in which each peer holds `sizes[peer]` vps, changed little from `ownership`.

    No peer both gives vps and takes them.
    """
    excess = defaultdict(int, ownership.sizes())
    for peer, size in sizes.items():
        excess[peer] -= size
    surplus = {peer: amount for peer, amount in excess.items() if amount > 0}
    deficit = {peer: -amount for peer, amount in excess.items() if amount < 0}
    runs: _Runs = [(hi - lo, holder) for lo, hi, holder in ownership.intervals()]
    _give_whole_intervals(runs, surplus)
    return Ownership.from_runs(
        _fill_gaps(_coalesced(_cut_remainders(runs, surplus, deficit)), deficit)
    )


def _smallest_first(runs: _Runs) -> list[int]:
    return sorted(range(len(runs)), key=lambda index: runs[index][0])


def _give_whole_intervals(runs: _Runs, surplus: dict[int, int]) -> None:
    """Leave without a holder each interval that its holder can spare whole, smallest first.

    `surplus` is the number of vps that each peer must give up. It and `runs` are updated in place.
    """
    for index in _smallest_first(runs):
        size, holder = runs[index]
        if holder in surplus and size <= surplus[holder]:
            surplus[holder] -= size
            runs[index] = (size, None)


def _cut_remainders(runs: _Runs, surplus: dict[int, int], deficit: dict[int, int]) -> _Runs:
    """Cut the vps that each peer must still give up from one end of one of its intervals.

    Returns new runs, in which the pieces that were cut off have no holder.
    """
    ends: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in _smallest_first(runs):
        holder = runs[index][1]
        if holder is not None and surplus.get(holder):
            ends[holder] += [(index, 1), (index, -1)]
    cut_ends: dict[int, int] = {}

    def score(end: tuple[int, int]) -> tuple[int, bool]:
        """Rate a cut at this end by how likely it is to add no interval to the map.

        The best neighbour is a destination, which can simply grow. Next is a gap, and then a source
        that has yet to cut, since two gaps can merge. A tie goes to an end that does not wrap
        around the space.
        """
        index, side = end
        beside = (index + side) % len(runs)
        neighbour = runs[beside][1]
        touches = beside == index + side
        if neighbour in deficit:
            return 3, touches
        if neighbour is None or cut_ends.get(beside) == -side:
            return 2, touches
        return int(neighbour in ends), touches

    while ends:
        index, side = max(ends.pop(next(iter(ends))), key=score)
        cut_ends[index] = side

    result: _Runs = []
    for index, (size, holder) in enumerate(runs):
        if holder is not None and index in cut_ends:
            parts: _Runs = [(size - surplus[holder], holder), (surplus[holder], None)]
            result += parts[:: cut_ends[index]]
        else:
            result.append((size, holder))
    return result


def _coalesced(runs: _Runs) -> _Runs:
    """Merge neighbouring runs that have the same holder, or that are both gaps."""
    return [
        (sum(size for size, _ in touching), holder)
        for holder, touching in groupby(runs, key=lambda run: run[1])
    ]


def _fill_gaps(runs: _Runs, deficit: dict[int, int]) -> list[tuple[int, int]]:
    """Share out the runs that have no holder (gaps) among the peers that must gain vps.

    `deficit` is the number of vps that each must gain. A gap goes first to the peers that border on
    it. What is left goes, largest gap first, to the peer that still needs most.
    """
    gaps = {index: runs[index][0] for index in _smallest_first(runs) if runs[index][1] is None}
    # The (size, destination) pieces taken from the lower end of each gap, and from the upper end.
    lower: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    upper: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def take(index: int, destination: int, taken: list[tuple[int, int]]) -> None:
        size = min(gaps[index], deficit[destination])
        gaps[index] -= size
        deficit[destination] -= size
        taken.append((size, destination))

    for index in gaps:
        for side, taken in ((-1, lower), (1, upper)):
            neighbour = runs[(index + side) % len(runs)][1]
            if neighbour in deficit:
                take(index, neighbour, taken[index])

    neediest = sorted((-amount, destination) for destination, amount in deficit.items() if amount)
    for index in reversed(gaps):
        while gaps[index]:
            _, destination = heapq.heappop(neediest)
            take(index, destination, lower[index])
            if deficit[destination]:
                heapq.heappush(neediest, (-deficit[destination], destination))

    result: list[tuple[int, int]] = []
    for index, (size, holder) in enumerate(runs):
        result += lower[index] + upper[index] if holder is None else [(size, holder)]
    return result
