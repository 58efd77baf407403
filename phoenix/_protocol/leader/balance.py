"""Chooses the ownership map to aim for after peers have joined, left or changed speed.

Exact shares, few moves and a small map cannot all be had: an exact join takes a sliver from every
peer. So a change levels only a *group* of peers, just large enough to end near their fair shares,
and spends a quarter as many moves again on merging the map's smallest intervals away.

Invariants of the result: every share is within `_limits.SHARE_TOLERANCE` of fair; it differs from
the given map in at most 1.25 times the vps that fair shares would need; balancing it again with
the same weights changes nothing.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, pairwise

from phoenix import _limits
from phoenix._space.ownership import Ownership, proportional_sizes
from phoenix._space.resize import resized
from phoenix._space.vpset import SPACE

# A levelled share ends this far inside the tolerance, so that noise in weights moves nothing.
_MARGIN = 0.02
# A join involves about 1 / tolerance peers, so a small job can afford exact shares.
_TOLERANCE_PER_PEER = 0.0025

_ROUNDING_VPS = 1 << 10
_SIMPLE_DENOMINATOR = 1 << 16


def rebalance(ownership: Ownership, weights: Mapping[int, float]) -> Ownership:
    """The map to aim for. The keys of `weights` are the peers that stay."""
    peers = sorted(weights)
    fair = dict(zip(peers, proportional_sizes([weights[peer] for peer in peers]), strict=True))
    tolerance = min(max(_MARGIN, _TOLERANCE_PER_PEER * len(peers)), _limits.SHARE_TOLERANCE)
    sizes = ownership.sizes()
    group = _levelled_group(sizes, fair, tolerance)
    if not group:
        return ownership
    needed = sum(max(0, size - sizes.get(peer, 0)) for peer, size in group.items())
    spare = int(needed * _limits.TIDYING_FRACTION)
    for allowance in (spare, spare // 2, 0):
        tidied = _tidied(ownership, fair, group, tolerance - _MARGIN, allowance)
        tidied_sizes = tidied.sizes()
        wanted = tidied_sizes | _levelled_group(tidied_sizes, fair, tolerance)
        plan = _rounded(resized(tidied, wanted), ownership)
        if ownership.difference(plan) <= needed + spare and not _strays(
            plan.sizes(), fair, tolerance
        ):
            return plan
    return resized(ownership, sizes | group)


def _is_near(size: int, fair: int, tolerance: float) -> bool:
    return abs(size - fair) <= fair * tolerance


def _strays(sizes: dict[int, int], fair: dict[int, int], tolerance: float) -> list[int]:
    """The peers whose shares must change, joiners and leavers among them."""
    return [
        peer
        for peer in sorted(sizes.keys() | fair.keys())
        if not _is_near(sizes.get(peer, 0), fair.get(peer, 0), tolerance)
    ]


def _levelled_group(
    sizes: dict[int, int], fair: dict[int, int], tolerance: float
) -> dict[int, int]:
    """New sizes for the strays, and for as few others as let all of them end near fair."""
    group = _strays(sizes, fair, tolerance)
    if not group:
        return {}
    held = sum(sizes.get(peer, 0) for peer in group)
    due = sum(fair.get(peer, 0) for peer in group)
    others = sorted(
        (peer for peer in fair.keys() - group if fair[peer]),
        key=lambda peer: (sizes[peer] / fair[peer], peer),
    )
    while not _is_near(held, due, tolerance - _MARGIN):
        peer = others.pop() if held < due else others.pop(0)
        group.append(peer)
        held += sizes[peer]
        due += fair[peer]
    cuts = [held * partial // due for partial in accumulate(fair.get(peer, 0) for peer in group)]
    return {peer: hi - lo for peer, (lo, hi) in zip(group, pairwise([0, *cuts]), strict=True)}


def _tidied(
    ownership: Ownership,
    fair: dict[int, int],
    group: dict[int, int],
    tolerance: float,
    allowance: int,
) -> Ownership:
    """`ownership`, with its smallest intervals merged into neighbours for `allowance` more moves.

    Levelling makes up for what a peer of the group gains or loses; others must stay near fair.
    """
    sizes = ownership.sizes()
    holders = list(ownership.holders)
    lengths = [hi - lo for lo, hi, _ in ownership.intervals()]
    grown: set[int] = set()

    def stays_near(peer: int, change: int) -> bool:
        return _is_near(sizes[peer] + change, fair.get(peer, 0), tolerance)

    for index in sorted(range(len(holders)), key=lengths.__getitem__):
        length, holder = lengths[index], holders[index]
        sides = [side for side in (index - 1, index + 1) if 0 <= side < len(holders)]
        if not fair.get(holder):
            # A leaver's interval moves anyway, so it is free to a neighbour that has room.
            cost = 0
            sides = [side for side in sides if stays_near(holders[side], length)]
        elif length <= allowance and (holder in group or stays_near(holder, -length)):
            cost = length
            sides = [s for s in sides if group.get(holders[s]) or stays_near(holders[s], length)]
        else:
            continue
        if sides and index not in grown:
            side = min(sides, key=lambda side: sizes[holders[side]] / fair[holders[side]])
            holders[index] = holders[side]
            sizes[holder] -= length
            sizes[holders[side]] += length
            allowance -= cost
            grown.add(side)
    return Ownership.from_runs(zip(lengths, holders, strict=True))


def _rounded(plan: Ownership, before: Ownership) -> Ownership:
    """`plan`, with each new boundary that misses a simple fraction by rounding put back on it.

    Ranks and tiles sit exactly on such fractions, so an error of one vp would misplace one.
    """
    known = set(before.starts)
    bounds = [start if start in known else _nearest_simple(start) for start in plan.starts]
    sizes = [hi - lo for lo, hi in pairwise(accumulate([*bounds, SPACE], max))]
    return Ownership.from_runs(zip(sizes, plan.holders, strict=True))


def _nearest_simple(vp: int) -> int:
    simple = int(Fraction(vp, SPACE).limit_denominator(_SIMPLE_DENOMINATOR) * SPACE)
    return simple if abs(simple - vp) <= _ROUNDING_VPS else vp
