"""Where a datatype's bytes lie, and copying them to and from their packed form.

A layout is a list of byte runs inside nested strided loops. Vectors and subarrays only add loops,
so they cost no memory however large they are, and NumPy packs them with one strided copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]
Loops: TypeAlias = tuple[tuple[int, int], ...]  # (count, stride in bytes), the outermost first

_RUNS_COPIED_SINGLY = 16  # more than these are copied through an index


@dataclass(frozen=True, eq=False)
class Runs:
    starts: Integers
    lengths: Integers
    loops: Loops = ()

    @classmethod
    def of(cls, starts: Any, lengths: Any) -> Runs:
        """Empty runs are dropped, and each that begins where the last ended is joined to it."""
        starts, lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if len(starts) < 2:
            return cls(starts, lengths)
        firsts = np.flatnonzero(np.r_[True, starts[1:] != (starts + lengths)[:-1]])
        return cls(starts[firsts], np.add.reduceat(lengths, firsts))

    @cached_property
    def size(self) -> int:
        return int(self.lengths.sum()) * math.prod(count for count, _ in self.loops)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The first byte touched, and the one after the last."""
        if not self.size:
            return 0, 0
        reaches = [(count - 1) * stride for count, stride in self.loops]
        low = int(self.starts.min()) + sum(reach for reach in reaches if reach < 0)
        high = int((self.starts + self.lengths).max()) + sum(r for r in reaches if r > 0)
        return low, high

    @property
    def is_single(self) -> bool:
        return not self.loops and len(self.starts) <= 1

    def repeated(self, count: int, stride: int) -> Runs:
        if count == 1 or not self.size:
            return self
        if count == 0:
            return Runs.of([], [])
        if self.is_single and stride == self.size:
            return Runs(self.starts, self.lengths * count)
        loops = ((count, stride), *self.loops)
        if self.loops and stride == math.prod(self.loops[0]):
            loops = ((count * self.loops[0][0], self.loops[0][1]), *self.loops[1:])
        return Runs(self.starts, self.lengths, loops)

    def unrolled(self, offsets: Integers) -> tuple[Integers, Integers]:
        """Every run of a copy at each offset, in order."""
        for count, stride in self.loops:
            offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
        return np.add.outer(offsets, self.starts).ravel(), np.tile(self.lengths, len(offsets))

    def pack(self, memory: memoryview, origin: int) -> memoryview:
        packed = np.empty(self.size, np.uint8).data
        for spread, index, part in self._pieces(memory, origin, packed):
            part[...] = spread[index]
        return packed

    def unpack(self, packed: memoryview, memory: memoryview, origin: int) -> None:
        """A message shorter than the layout fills its beginning."""
        if len(packed) < self.size:
            whole = self.pack(memory, origin)
            whole[: len(packed)] = packed
            packed = whole
        for spread, index, part in self._pieces(memory, origin, packed):
            spread[index] = part

    def _pieces(
        self, memory: memoryview, origin: int, packed: memoryview
    ) -> Iterator[tuple[NDArray[Any], Any, NDArray[Any]]]:
        """Triples in which `spread[index]`, in memory, matches `part`, in the packed bytes."""
        if not self.size:
            return
        counts = tuple(count for count, _ in self.loops)
        strides = tuple(stride for _, stride in self.loops)
        if len(self.starts) > _RUNS_COPIED_SINGLY:
            unit, first, index = self._index
            shape, dtype = (*counts, int(index.max()) + 1), _word(unit)
            spread = np.ndarray(shape, dtype, memory, origin + first, (*strides, unit))
            yield spread, (..., index), np.ndarray((*counts, len(index)), dtype, packed)
            return
        row = int(self.lengths.sum())
        dense = tuple(row * math.prod(counts[depth + 1 :]) for depth in range(len(counts)))
        position = 0
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            spread = np.ndarray(counts, _word(length), memory, origin + start, strides)
            yield spread, ..., np.ndarray(counts, _word(length), packed, position, dense)
            position += length

    @property
    def _index(self) -> tuple[int, int, Integers]:
        """The widest unit that the runs are made of, the first byte, and the units in order."""
        first = int(self.starts.min())
        unit = int(np.gcd.reduce(np.r_[self.starts - first, self.lengths]))
        return unit, first, ragged_range((self.starts - first) // unit, self.lengths // unit, 1)


def _word(nbytes: int) -> str:
    return f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}"


def ragged_range(firsts: Integers, counts: Integers, step: int) -> Integers:
    """`counts[i]` numbers from each `firsts[i]`, joined."""
    before = np.cumsum(counts) - counts
    joined: Integers = np.repeat(firsts - before * step, counts) + np.arange(counts.sum()) * step
    return joined


@dataclass(frozen=True, eq=False)
class Layout:
    runs: Runs
    lb: int
    extent: int
    alignment: int = 1
    is_resized: bool = False  # its bounds were set, and then win over those of its neighbours

    @cached_property
    def is_dense(self) -> bool:
        """Whether any number of them is one run, from the buffer's beginning."""
        runs = self.runs
        return runs.is_single and runs.size == self.extent and runs.bounds[0] == 0

    def repeated(self, count: int, stride: int) -> Layout:
        if count == 0 or not (self.runs.size or self.is_resized):
            return EMPTY
        reach = (count - 1) * stride
        runs = self.runs.repeated(count, stride)
        return replace(self, runs=runs, lb=self.lb + min(reach, 0), extent=self.extent + abs(reach))

    def shifted(self, offset: int) -> Layout:
        runs = replace(self.runs, starts=self.runs.starts + offset)
        return replace(self, runs=runs, lb=self.lb + offset)

    def resized(self, lb: int, extent: int) -> Layout:
        return replace(self, lb=lb, extent=extent, is_resized=True)

    def padded(self) -> Layout:
        """With the extent rounded up, as a C struct's is."""
        padding = 0 if self.is_resized else -self.extent % self.alignment
        return replace(self, extent=self.extent + padding) if padding else self

    def in_blocks(self, lengths: Integers, offsets: Integers) -> Layout:
        """A block of `lengths[i]` consecutive copies at each `offsets[i]`, in bytes."""
        lengths, offsets = lengths[lengths > 0], offsets[lengths > 0]
        if not len(lengths):
            return EMPTY
        if self.is_dense:
            runs = Runs.of(offsets, lengths * self.extent)
        else:
            runs = Runs.of(*self.runs.unrolled(ragged_range(offsets, lengths, self.extent)))
        ends = np.r_[offsets, offsets + (lengths - 1) * self.extent]
        low, high = int(ends.min()), int(ends.max())
        return replace(self, runs=runs, lb=self.lb + low, extent=self.extent + high - low)


EMPTY = Layout(Runs.of([], []), 0, 0)


def joined(parts: Sequence[Layout]) -> Layout:
    parts = [part for part in parts if part.runs.size or part.is_resized]
    if not parts:
        return EMPTY
    starts, lengths = zip(*(p.runs.unrolled(np.zeros(1, np.int64)) for p in parts), strict=True)
    resized = [part for part in parts if part.is_resized]
    lb = min(part.lb for part in resized or parts)
    ub = max(part.lb + part.extent for part in resized or parts)
    runs = Runs.of(np.concatenate(starts), np.concatenate(lengths))
    return Layout(runs, lb, ub - lb, max(part.alignment for part in parts), bool(resized))
