"""`VpSet`: an immutable set of vps, stored as intervals.

A set is a strictly rising tuple of *edges* (lo, hi, lo, hi, ...). A vp is a member when an odd
number of edges are at or below it. Set operations loop in Python only where their operands differ.
The stretches in between are found by bisection and copied as slices.
"""

from __future__ import annotations

import operator
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Never, SupportsIndex, final

from phoenix import _limits
from phoenix._tags import stored_as

SPACE = 1 << 64

_INTERVALS_IN_REPR = 6


def _integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    # NumPy's bool is known by name, so that NumPy need not be loaded.
    if type(value).__name__ not in ("bool", "bool_"):
        try:
            return int(operator.index(value))
        except TypeError:
            pass
    hint = "; vp_of(key) gives a vp for a key" if isinstance(value, str | bytes | tuple) else ""
    raise TypeError(f"{what} must be an integer, not {type(value).__name__} ({value!r:.60}){hint}")


def _at_least(least: int, value: object, what: str) -> int:
    number = _integer(value, what)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def checked_vp(value: object) -> int:
    """Return `value` as a plain int. Raises TypeError or ValueError if it is not a vp."""
    vp = value if type(value) is int else _integer(value, "a vp")
    if 0 <= vp < SPACE:
        return vp
    raise ValueError(f"vp {vp} is outside the space [0, 2**64); vp_of(key) gives a vp for any key")


def _checked_interval(lo: object, hi: object) -> tuple[int, int]:
    start, end = _integer(lo, "an interval's start"), _integer(hi, "an interval's end")
    if start > end:
        raise ValueError(f"the interval [{start}, {end}) starts after its end")
    if start < 0 or end > SPACE:
        raise ValueError(f"the interval [{start}, {end}) reaches outside the space [0, 2**64)")
    return start, end


def _check_interval_count(count: int) -> None:
    if count > _limits.SET_INTERVALS:
        raise ValueError(
            f"a VpSet of {count:,} intervals is over the limit of {_limits.SET_INTERVALS:,}; "
            "number the vps so that neighbours belong together"
        )


def _merged(intervals: Iterable[tuple[int, int]]) -> list[int]:
    """Return the union of `intervals` as a flat, rising list: lo, hi, lo, hi, ...

    The intervals may overlap and come in any order.
    """
    edges: list[int] = []
    for lo, hi in sorted(intervals):
        if edges and lo <= edges[-1]:
            edges[-1] = max(edges[-1], hi)
        elif lo < hi:
            edges += (lo, hi)
    return edges


def _clipped(walked: Sequence[int], other: Sequence[int], *, member: bool) -> list[int]:
    """Return the intersection of two sets if `member`, and otherwise `walked` minus `other`.

    The sets and the result are flat lists of interval ends, or edges: lo, hi, lo, hi, ... For each
    interval of `walked`, bisection finds the edges `other[first:last]` that fall inside it. The
    parity of `first` and `last` says whether the interval starts and ends inside `other`.
    """
    edges: list[int] = []
    at = last = 0
    while at < len(walked):
        lo, hi = walked[at], walked[at + 1]
        first = bisect_right(other, lo, last)
        last = bisect_left(other, hi, first)
        if first < last:
            if first & 1 == member:
                edges.append(lo)
            edges += other[first:last]
            if last & 1 == member:
                edges.append(hi)
            at += 2
            continue
        # No edge of `other` cuts this interval. Find how many following intervals lie on the same
        # side of `other`, so that all of them can be kept or dropped at once.
        if last == len(other):
            end = len(walked)
        elif other[last] == hi:
            end = at + 2 + _edges_in_common(walked, at + 2, other, last + 1)
        else:
            end = bisect_right(walked, other[last], at) & ~1
        if first & 1 == member:
            edges += walked[at:end]
        at = end
    return edges


def _edges_in_common(one: Sequence[int], at: int, other: Sequence[int], other_at: int) -> int:
    """Return the length of the common prefix of `one[at:]` and `other[other_at:]`, made even.

    Both list interval ends (lo, hi, lo, hi, ...), so rounding down to even counts only whole
    intervals. This is a galloping search: the slices compared double after a match, and halve
    otherwise.
    """
    start, step = at, 2
    while step >= 2:
        if at + step <= len(one) and one[at : at + step] == other[other_at : other_at + step]:
            at, other_at, step = at + step, other_at + step, 2 * step
        else:
            step //= 2
    return at - start


def _united(large: Sequence[int], small: Sequence[int]) -> list[int]:
    """Return the union of two sets, by splicing each interval of `small` into `large`.

    The sets and the result are flat lists of interval ends: lo, hi, lo, hi, ...
    """
    edges: list[int] = []
    copied = 0
    for lo, hi in zip(small[::2], small[1::2], strict=True):
        first = bisect_left(large, lo, copied)
        edges += large[copied:first]
        copied = bisect_right(large, hi, first)
        if not first & 1:
            edges.append(lo)
        if not copied & 1:
            edges.append(hi)
    edges += large[copied:]
    return edges


@stored_as("phoenix.space.vpset:VpSet")
@final
class VpSet:
    """An immutable set of vps (virtual nodes), which are the integers in [0, 2**64)."""

    # Pickles in checkpoints hold this attribute's name, so it must not change.
    __slots__ = ("_edges",)

    def __init__(self, *mistaken: Never) -> None:
        if mistaken:
            raise TypeError("build a VpSet with VpSet.of(vps) or VpSet.range(lo, hi)")
        self._edges: tuple[int, ...] = ()

    @staticmethod
    def _from_edges(edges: Sequence[int]) -> VpSet:
        """Build a set from interval ends (lo, hi, lo, hi, ...), checking only how many there are.

        They must rise strictly and lie inside the space.
        """
        _check_interval_count(len(edges) >> 1)
        vps = object.__new__(VpSet)
        vps._edges = tuple(edges)
        return vps

    @staticmethod
    def empty() -> VpSet:
        """The set with no vps."""
        return _EMPTY

    @staticmethod
    def all() -> VpSet:
        """The set of all 2**64 vps."""
        return _ALL

    @staticmethod
    def range(lo: SupportsIndex, hi: SupportsIndex) -> VpSet:
        """The vps from `lo` up to, but not including, `hi`."""
        start, end = _checked_interval(lo, hi)
        return VpSet._from_edges((start, end)) if start < end else _EMPTY

    @staticmethod
    def of(vps: Iterable[SupportsIndex]) -> VpSet:
        """The set of exactly these vps, which may come in any order."""
        if not isinstance(vps, Iterable):
            raise TypeError(f"VpSet.of takes a collection of vps; write VpSet.of([{vps!r:.60}])")
        return VpSet._from_edges(_merged((vp, vp + 1) for vp in map(checked_vp, vps)))

    @staticmethod
    def strided(
        start: SupportsIndex, stride: SupportsIndex, width: SupportsIndex, count: SupportsIndex
    ) -> VpSet:
        """`count` runs of `width` vps, the first at `start` and each `stride` after the last."""
        first = checked_vp(start)
        step = _at_least(1, stride, "stride")
        run = _at_least(0, width, "width")
        runs = _at_least(0, count, "count")
        if not run or not runs:
            return _EMPTY
        span = _checked_interval(first, first + step * (runs - 1) + run)
        if run >= step:
            return VpSet._from_edges(span)
        _check_interval_count(runs)
        return VpSet._from_edges([edge for lo in range(*span, step) for edge in (lo, lo + run)])

    @staticmethod
    def from_intervals(intervals: Iterable[tuple[SupportsIndex, SupportsIndex]]) -> VpSet:
        """The union of half-open `(lo, hi)` pairs, which may overlap and come in any order."""
        return VpSet._from_edges(_merged(_checked_interval(lo, hi) for lo, hi in intervals))

    @staticmethod
    def union_of(sets: Iterable[VpSet]) -> VpSet:
        """The union of many sets, in one pass."""
        *smaller, largest = sorted([_EMPTY, *sets], key=lambda vps: len(vps._edges))
        # `rest` stays a list of edges. As a VpSet it could exceed the limit on intervals, even
        # though the largest set then fills its gaps.
        rest = _merged(chain.from_iterable(map(VpSet.intervals, smaller)))
        return VpSet._from_edges(_united(largest._edges, rest)) if rest else largest

    @property
    def size(self) -> int:
        """The number of vps in the set. `len` could not return a number this large."""
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def intervals(self) -> list[tuple[int, int]]:
        """The set as sorted half-open `(lo, hi)` pairs, of which no two touch."""
        return list(zip(self._edges[::2], self._edges[1::2], strict=True))

    def split(self, n: SupportsIndex) -> list[VpSet]:
        """Cut the set into `n` consecutive parts whose sizes differ by at most 1, larger first."""
        count = _at_least(1, n, "the number of parts")
        smaller_size, larger_parts = divmod(self.size, count)
        remaining = self.intervals()[::-1]
        parts = []
        for index in range(count):
            wanted = smaller_size + (index < larger_parts)
            edges: list[int] = []
            while wanted:
                lo, hi = remaining.pop()
                cut = min(hi, lo + wanted)
                if cut < hi:
                    remaining.append((cut, hi))
                edges += (lo, cut)
                wanted -= cut - lo
            parts.append(VpSet._from_edges(edges))
        return parts

    def isdisjoint(self, other: VpSet) -> bool:
        """Whether no vp is in both sets."""
        return not self & other

    def to_bytes(self) -> bytes:
        """Encode the first and last vp of each interval, as little-endian 64-bit words."""
        words = list(self._edges)
        words[1::2] = [hi - 1 for hi in words[1::2]]
        return struct.pack(f"<{len(words)}Q", *words)

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> VpSet:
        """Decode the result of `to_bytes`. Raises ValueError for any other bytes."""
        count, extra_bytes = divmod(len(data), 16)
        if extra_bytes:
            raise ValueError(f"an encoded VpSet has 16 bytes an interval, not {len(data)} in all")
        _check_interval_count(count)
        edges = list(struct.unpack(f"<{2 * count}Q", data))
        edges[1::2] = [last + 1 for last in edges[1::2]]
        if any(map(operator.ge, edges, edges[1:])):
            raise ValueError("an encoded VpSet has intervals that touch or are out of order")
        return VpSet._from_edges(edges)

    def __contains__(self, vp: object) -> bool:
        number = vp if type(vp) is int else _integer(vp, "a vp")
        return bisect_right(self._edges, number) & 1 == 1

    def __or__(self, other: VpSet) -> VpSet:
        if not isinstance(other, VpSet):
            return NotImplemented
        large, small = (self, other) if len(self._edges) >= len(other._edges) else (other, self)
        if not small._edges:
            return large
        return VpSet._from_edges(_united(large._edges, small._edges))

    def __and__(self, other: VpSet) -> VpSet:
        if not isinstance(other, VpSet):
            return NotImplemented
        large, small = (self, other) if len(self._edges) >= len(other._edges) else (other, self)
        if not small._edges:
            return small
        return VpSet._from_edges(_clipped(small._edges, large._edges, member=True))

    def __sub__(self, other: VpSet) -> VpSet:
        if not isinstance(other, VpSet):
            return NotImplemented
        if not self._edges or not other._edges:
            return self
        return VpSet._from_edges(_clipped(self._edges, other._edges, member=False))

    def __invert__(self) -> VpSet:
        return _ALL - self

    def __le__(self, other: VpSet) -> bool:
        if not isinstance(other, VpSet):
            return NotImplemented
        return self & other == self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, VpSet):
            return NotImplemented
        return self._edges == other._edges

    def __hash__(self) -> int:
        return hash(self._edges)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __repr__(self) -> str:
        if not self._edges:
            return "VpSet.empty()"
        if self == _ALL:
            return "VpSet.all()"
        intervals = self.intervals()
        if len(intervals) == 1:
            return f"VpSet.range{intervals[0]}"
        if len(intervals) <= _INTERVALS_IN_REPR:
            return f"VpSet.from_intervals({intervals})"
        return f"<VpSet of {len(intervals)} intervals: {intervals[0]}, ..., {intervals[-1]}>"


_EMPTY = VpSet()
_ALL = VpSet._from_edges((0, SPACE))
