"""Weighted rebalancing: chooses a new ownership map after peers join, leave or change speed.

A peer's *fair* share of the vps is in proportion to its weight. We want fair shares, few moved vps
and a map with few intervals, but cannot have all three: to make every share exactly fair, a joiner
would take a sliver from every other peer. So `rebalance` evens out only a *group* of peers, which
is just large enough for all of them to end near their fair shares. It then moves up to a quarter as
many vps again to defragment the map, by merging the smallest intervals into their neighbours.
docs/design/balancing.md gives the steps and the tolerances.

The result has these guarantees:

- Every share is within `_limits.SHARE_TOLERANCE` of fair.
- At most 1.25 times as many vps move as exactly fair shares would need.
- Rebalancing the result with the same weights changes nothing.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, pairwise

from phoenix import _limits
from phoenix._space.ownership import Ownership, proportional_sizes
from phoenix._space.repartition import resized
from phoenix._space.vpset import SPACE

# A corrected share ends this far inside the tolerance. This hysteresis keeps small changes in the
# weights from moving anything.
_MARGIN = 0.02
# The tolerance grows with the job. A join takes vps from about 1 / tolerance peers, so a small job
# can afford exact shares.
_TOLERANCE_PER_PEER = 0.0025

# A boundary this close to a fraction with at most this denominator is moved onto the fraction.
_ROUNDING_VPS = 1 << 10
_SIMPLE_DENOMINATOR = 1 << 16


def rebalance(ownership: Ownership, weights: Mapping[int, float]) -> Ownership:
    """Return the map to aim for. The keys of `weights` are the peers that are staying."""
    peers = sorted(weights)
    fair = dict(zip(peers, proportional_sizes([weights[peer] for peer in peers]), strict=True))
    tolerance = min(max(_MARGIN, _TOLERANCE_PER_PEER * len(peers)), _limits.SHARE_TOLERANCE)
    sizes = ownership.sizes()
    group = _levelled_group(sizes, fair, tolerance)
    if not group:
        return ownership
    needed = sum(max(0, size - sizes.get(peer, 0)) for peer, size in group.items())
    spare = int(needed * _limits.TIDYING_FRACTION)
    # Defragmenting can push other shares out of tolerance, and correcting those costs more moves.
    # So check each result, and defragment less if it breaks a guarantee.
    for allowance in (spare, spare // 2, 0):
        defragmented = _defragmented(ownership, fair, group, tolerance - _MARGIN, allowance)
        new_sizes = defragmented.sizes()
        wanted = new_sizes | _levelled_group(new_sizes, fair, tolerance)
        plan = _snapped_to_fractions(resized(defragmented, wanted), ownership)
        if ownership.difference(plan) <= needed + spare and not _outside_tolerance(
            plan.sizes(), fair, tolerance
        ):
            return plan
    return resized(ownership, sizes | group)


def _is_near(size: int, fair: int, tolerance: float) -> bool:
    return abs(size - fair) <= fair * tolerance


def _outside_tolerance(sizes: dict[int, int], fair: dict[int, int], tolerance: float) -> list[int]:
    """Return the peers whose shares are too far from fair, which includes joiners and leavers."""
    return [
        peer
        for peer in sorted(sizes.keys() | fair.keys())
        if not _is_near(sizes.get(peer, 0), fair.get(peer, 0), tolerance)
    ]


def _levelled_group(
    sizes: dict[int, int], fair: dict[int, int], tolerance: float
) -> dict[int, int]:
    """Choose the group of peers whose shares will change, and return the new size of each.

    The group starts as the peers that are outside the tolerance. While it holds too few vps in all,
    the most overloaded other peer is added, and while it holds too many, the most underloaded. The
    group's vps are then divided among it in proportion to the fair shares.
    """
    group = _outside_tolerance(sizes, fair, tolerance)
    if not group:
        return {}
    held = sum(sizes.get(peer, 0) for peer in group)
    deserved = sum(fair.get(peer, 0) for peer in group)
    others = sorted(
        (peer for peer in fair.keys() - group if fair[peer]),
        key=lambda peer: (sizes[peer] / fair[peer], peer),
    )
    while not _is_near(held, deserved, tolerance - _MARGIN):
        peer = others.pop() if held < deserved else others.pop(0)
        group.append(peer)
        held += sizes[peer]
        deserved += fair[peer]
    cuts = [
        held * partial // deserved for partial in accumulate(fair.get(peer, 0) for peer in group)
    ]
    return {peer: hi - lo for peer, (lo, hi) in zip(group, pairwise([0, *cuts]), strict=True)}


def _defragmented(
    ownership: Ownership,
    fair: dict[int, int],
    group: dict[int, int],
    tolerance: float,
    allowance: int,
) -> Ownership:
    """Return a map with fewer intervals, by giving small ones to the peers next to them.

    The smallest go first, until `allowance` vps have changed hands. A leaver's vps do not count,
    since they must move anyway. `fair` has each peer's fair number of vps, and `group` has the
    peers whose shares are being rebalanced. Those may gain or lose any amount, because their sizes
    are corrected afterwards. Any other peer must stay within `tolerance` of its fair share.

    Of two possible neighbours, the less loaded one gets the interval. An interval that has absorbed
    another is not itself given away.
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
            # A leaver's interval must move anyway, so giving it to a neighbour costs nothing.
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


def _snapped_to_fractions(plan: Ownership, before: Ownership) -> Ownership:
    """Move each new boundary of `plan` onto the simple fraction that it misses only by rounding.

    Ranks and matrix tiles sit exactly at fractions of the space such as 1/4. A boundary that is off
    by one vp would put one of them on the wrong peer.
    """
    known = set(before.starts)
    bounds = [start if start in known else _nearest_simple(start) for start in plan.starts]
    sizes = [hi - lo for lo, hi in pairwise(accumulate([*bounds, SPACE], max))]
    return Ownership.from_runs(zip(sizes, plan.holders, strict=True))


def _nearest_simple(vp: int) -> int:
    simple = int(Fraction(vp, SPACE).limit_denominator(_SIMPLE_DENOMINATOR) * SPACE)
    return simple if abs(simple - vp) <= _ROUNDING_VPS else vp
