"""Changes the sizes of shares, moving as few vps as possible and cutting few new intervals.

Donors first open gaps, and then heirs fill them. A donor gives whole intervals, smallest first, and
makes at most one cut. An heir grows its own intervals before it starts another. The two ends of
the space count as neighbours, since evenly spaced vps fall on a ring.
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
    """`ownership` with exactly these sizes. No peer both gives and takes."""
    excess = defaultdict(int, ownership.sizes())
    for peer, size in sizes.items():
        excess[peer] -= size
    surplus = {peer: amount for peer, amount in excess.items() if amount > 0}
    room = {peer: -amount for peer, amount in excess.items() if amount < 0}
    runs: _Runs = [(hi - lo, holder) for lo, hi, holder in ownership.intervals()]
    _give_whole_intervals(runs, surplus)
    return Ownership.from_runs(_filled(_joined(_cut(runs, surplus, room)), room))


def _smallest_first(runs: _Runs) -> list[int]:
    return sorted(range(len(runs)), key=lambda index: runs[index][0])


def _give_whole_intervals(runs: _Runs, surplus: dict[int, int]) -> None:
    for index in _smallest_first(runs):
        size, holder = runs[index]
        if holder in surplus and size <= surplus[holder]:
            surplus[holder] -= size
            runs[index] = (size, None)


def _cut(runs: _Runs, surplus: dict[int, int], room: dict[int, int]) -> _Runs:
    """Takes what each donor still owes from one end of one of its intervals."""
    ends: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in _smallest_first(runs):
        holder = runs[index][1]
        if holder is not None and surplus.get(holder):
            ends[holder] += [(index, 1), (index, -1)]
    cut_ends: dict[int, int] = {}

    def promise(end: tuple[int, int]) -> tuple[int, bool]:
        """How likely it is that a cut here adds no interval."""
        index, side = end
        beside = (index + side) % len(runs)
        neighbour = runs[beside][1]
        touches = beside == index + side
        if neighbour in room:
            return 3, touches
        if neighbour is None or cut_ends.get(beside) == -side:
            return 2, touches
        return int(neighbour in ends), touches

    while ends:
        index, side = max(ends.pop(next(iter(ends))), key=promise)
        cut_ends[index] = side

    result: _Runs = []
    for index, (size, holder) in enumerate(runs):
        if holder is not None and index in cut_ends:
            parts: _Runs = [(size - surplus[holder], holder), (surplus[holder], None)]
            result += parts[:: cut_ends[index]]
        else:
            result.append((size, holder))
    return result


def _joined(runs: _Runs) -> _Runs:
    return [
        (sum(size for size, _ in touching), holder)
        for holder, touching in groupby(runs, key=lambda run: run[1])
    ]


def _filled(runs: _Runs, room: dict[int, int]) -> list[tuple[int, int]]:
    gaps = {index: runs[index][0] for index in _smallest_first(runs) if runs[index][1] is None}
    # What each gap's heirs take, from its lower end upwards and from its upper end downwards.
    lower: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    upper: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def take(index: int, destination: int, taken: list[tuple[int, int]]) -> None:
        size = min(gaps[index], room[destination])
        gaps[index] -= size
        room[destination] -= size
        taken.append((size, destination))

    for index in gaps:
        for side, taken in ((-1, lower), (1, upper)):
            neighbour = runs[(index + side) % len(runs)][1]
            if neighbour in room:
                take(index, neighbour, taken[index])

    neediest = sorted((-amount, destination) for destination, amount in room.items() if amount)
    for index in reversed(gaps):
        while gaps[index]:
            _, destination = heapq.heappop(neediest)
            take(index, destination, lower[index])
            if room[destination]:
                heapq.heappush(neediest, (-room[destination], destination))

    result: list[tuple[int, int]] = []
    for index, (size, holder) in enumerate(runs):
        result += lower[index] + upper[index] if holder is None else [(size, holder)]
    return result
