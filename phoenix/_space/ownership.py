"""The ownership map, which says which peer holds each vp."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

from phoenix._space.vpset import SPACE, VpSet


def proportional_sizes(weights: Sequence[float]) -> list[int]:
    """Divide the 2**64 vps in proportion to `weights`, in sizes that add up exactly."""
    if not weights:
        raise ValueError("the space cannot be shared among no peers")
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise ValueError(f"weights must be finite, not negative and not all 0: {list(weights)}")
    ratios = [Fraction(weight) for weight in weights]
    scale = math.lcm(*(ratio.denominator for ratio in ratios))
    sums = [0, *accumulate(ratio.numerator * scale // ratio.denominator for ratio in ratios)]
    cuts = [SPACE * partial // sums[-1] for partial in sums]
    return list(map(operator.sub, cuts[1:], cuts))


@dataclass(frozen=True, slots=True)
class Ownership:
    """An immutable map from every vp to the peer that holds it, stored as sorted intervals.

    `holders[i]` holds the vps from `starts[i]` up to the next start, or to the end of the space.
    Neighbouring intervals always have different holders, so equal maps compare equal.
    """

    starts: tuple[int, ...]
    holders: tuple[int, ...]

    def __post_init__(self) -> None:
        starts, holders = self.starts, self.holders
        if len(starts) != len(holders) or not starts or starts[0] != 0 or starts[-1] >= SPACE:
            raise ValueError(
                "an ownership map must cover the space, with one holder for each start"
            )
        if any(map(operator.ge, starts, starts[1:])):
            raise ValueError("the starts of an ownership map must rise")
        if any(map(operator.eq, holders, holders[1:])):
            raise ValueError("neighbouring intervals of an ownership map must differ in holder")

    @staticmethod
    def from_runs(runs: Iterable[tuple[int, int]]) -> Ownership:
        """Build a map from consecutive `(size, holder)` runs, which must fill the space."""
        starts: list[int] = []
        holders: list[int] = []
        position = 0
        for size, holder in runs:
            if size and (not holders or holders[-1] != holder):
                starts.append(position)
                holders.append(holder)
            position += size
        if position != SPACE:
            raise ValueError(f"runs of {position} vps in all do not fill the space of 2**64")
        return Ownership(tuple(starts), tuple(holders))

    @staticmethod
    def equal(peers: Sequence[int], weights: Sequence[float] | None = None) -> Ownership:
        """Give each peer one interval, in order: of equal sizes, or in proportion to `weights`."""
        if weights is not None and len(weights) != len(peers):
            raise ValueError(f"{len(peers)} peers need as many weights, not {len(weights)}")
        sizes = proportional_sizes([1] * len(peers) if weights is None else weights)
        return Ownership.from_runs(zip(sizes, peers, strict=True))

    def __len__(self) -> int:
        return len(self.starts)

    def holder(self, vp: int) -> int:
        """The peer that holds `vp`. The caller must have checked that `vp` is in the space."""
        return self.holders[bisect_right(self.starts, vp) - 1]

    def intervals(self) -> list[tuple[int, int, int]]:
        """List the map's intervals in order, as `(lo, hi, holder)`."""
        return list(zip(self.starts, (*self.starts[1:], SPACE), self.holders, strict=True))

    def assign(self, vps: VpSet, peer: int) -> Ownership:
        """Return a copy of this map in which `peer` holds `vps`."""
        starts: list[int] = []
        holders: list[int] = []
        copied = 0
        for lo, hi in vps.intervals():
            first = bisect_left(self.starts, lo, copied)
            starts += self.starts[copied:first]
            holders += self.holders[copied:first]
            copied = bisect_right(self.starts, hi, first)
            if not holders or holders[-1] != peer:
                starts.append(lo)
                holders.append(peer)
            if hi < SPACE and self.holders[copied - 1] != peer:
                starts.append(hi)
                holders.append(self.holders[copied - 1])
        # Skip `__post_init__`: validating the whole map costs several times more than changing it.
        changed = object.__new__(Ownership)
        object.__setattr__(changed, "starts", (*starts, *self.starts[copied:]))
        object.__setattr__(changed, "holders", (*holders, *self.holders[copied:]))
        return changed

    def held_by(self, peer: int) -> VpSet:
        """The vps that `peer` holds."""
        bounds = (*self.starts, SPACE)
        edges: list[int] = []
        index = -1
        for _ in range(self.holders.count(peer)):
            index = self.holders.index(peer, index + 1)
            edges += bounds[index : index + 2]
        return VpSet._from_edges(edges)

    def partition(self, vps: VpSet) -> dict[int, VpSet]:
        """Split `vps` by holder. The holders come in the order of their first vp."""
        edges: dict[int, list[int]] = {}
        for lo, hi in vps.intervals():
            first = bisect_right(self.starts, lo)
            last = bisect_left(self.starts, hi, first)
            start = lo
            for index in range(first, last):
                end = self.starts[index]
                edges.setdefault(self.holders[index - 1], []).extend((start, end))
                start = end
            edges.setdefault(self.holders[last - 1], []).extend((start, hi))
        return {holder: VpSet._from_edges(part) for holder, part in edges.items()}

    def sizes(self) -> dict[int, int]:
        """Count the vps of each peer that holds any."""
        sizes = dict.fromkeys(self.holders, 0)
        for lo, hi, holder in self.intervals():
            sizes[holder] += hi - lo
        return sizes

    def reassigned(self, other: Ownership) -> VpSet:
        """The vps whose holder in `other` differs from their holder in this map."""
        bounds = sorted({*self.starts, *other.starts, SPACE})
        return VpSet.from_intervals(
            (lo, hi) for lo, hi in pairwise(bounds) if self.holder(lo) != other.holder(lo)
        )

    def difference(self, other: Ownership) -> int:
        """Count the vps that would move if this map were replaced by `other`."""
        return self.reassigned(other).size
