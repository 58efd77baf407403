"""The datatype engine: where a datatype's bytes lie in memory, and how to pack and unpack them.

MPI defines a datatype by its type map, the list of all its elements with their offsets. Storing
that list would be too costly, so `Runs` compresses it to contiguous runs of bytes inside nested
strided loops. A vector or subarray only adds a loop. It thus takes no memory however large it is,
and NumPy packs it with one strided copy.

`Layout` adds the bounds that decide where the next item starts, and `DatatypeState` adds all else
that MPI records about a datatype. The *packed* form of some data is its bytes in type-map order
with no gaps, which is what a message carries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix.mpi._objects.constants import UNDEFINED
from phoenix.mpi._objects.handles import State

Integers: TypeAlias = NDArray[np.int64]
Loops: TypeAlias = tuple[tuple[int, int], ...]  # (count, stride in bytes), the outermost first

_MOST_RUNS_COPIED_SINGLY = 16  # with more runs, one indexed copy beats a copy for each run


@dataclass(frozen=True, eq=False)
class Runs:
    """The bytes that a datatype covers, in the order in which they are packed.

    Run i is `lengths[i]` bytes at the offset `starts[i]`. The whole list of runs is repeated by
    each of the `loops`.
    """

    starts: Integers
    lengths: Integers
    loops: Loops = ()

    @classmethod
    def of(cls, starts: Any, lengths: Any) -> Runs:
        """Build runs without loops, dropping empty runs and merging consecutive runs that touch."""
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
        """The offset of the lowest byte covered, and the offset just past the highest."""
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
        """Return `count` copies of these runs, `stride` bytes apart.

        This adds an outer loop, unless the copies merely lengthen a single run or continue the
        existing outer loop.
        """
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
        """Expand the loops, and return the starts and lengths for a copy at each offset."""
        for count, stride in self.loops:
            offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
        return np.add.outer(offsets, self.starts).ravel(), np.tile(self.lengths, len(offsets))

    def pack(self, memory: memoryview, origin: int) -> memoryview:
        """Copy the covered bytes into a new buffer. Offset 0 is byte `origin` of `memory`."""
        packed = np.empty(self.size, np.uint8).data
        for strided, index, part in self._matching_views(memory, origin, packed):
            part[...] = strided[index]
        return packed

    def unpack(self, packed: memoryview, memory: memoryview, origin: int) -> None:
        """Copy packed bytes into `memory`. Data that is too short fills only the first runs."""
        if len(packed) < self.size:
            whole = self.pack(memory, origin)
            whole[: len(packed)] = packed
            packed = whole
        for strided, index, part in self._matching_views(memory, origin, packed):
            strided[index] = part

    def _matching_views(
        self, memory: memoryview, origin: int, packed: memoryview
    ) -> Iterator[tuple[NDArray[Any], Any, NDArray[Any]]]:
        """Yield views `(strided, index, part)`, where `strided[index]` matches `part`.

        `strided` is in the program's memory and `part` is in the packed bytes, with the loops as
        array axes. Packing and unpacking are then NumPy assignments in opposite directions. If
        there are few runs, each gets its own pair of views. If there are many, a single pair
        selects them all through an index array.
        """
        if not self.size:
            return
        counts = tuple(count for count, _ in self.loops)
        strides = tuple(stride for _, stride in self.loops)
        if len(self.starts) > _MOST_RUNS_COPIED_SINGLY:
            unit, first, index = self._gather_index
            shape, dtype = (*counts, int(index.max()) + 1), _dtype_of_size(unit)
            strided = np.ndarray(shape, dtype, memory, origin + first, (*strides, unit))
            yield strided, (..., index), np.ndarray((*counts, len(index)), dtype, packed)
            return
        row = int(self.lengths.sum())
        dense = tuple(row * math.prod(counts[depth + 1 :]) for depth in range(len(counts)))
        position = 0
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            strided = np.ndarray(counts, _dtype_of_size(length), memory, origin + start, strides)
            yield strided, ..., np.ndarray(counts, _dtype_of_size(length), packed, position, dense)
            position += length

    @property
    def _gather_index(self) -> tuple[int, int, Integers]:
        """Describe the runs as `(unit, first, index)`, for NumPy's fancy indexing.

        `unit` is the largest size in bytes that divides every run, and `first` is the lowest
        offset. `index` lists the units to copy, counted from `first`.
        """
        first = int(self.starts.min())
        unit = int(np.gcd.reduce(np.r_[self.starts - first, self.lengths]))
        return unit, first, ragged_range((self.starts - first) // unit, self.lengths // unit, 1)


def _dtype_of_size(nbytes: int) -> str:
    """Return a dtype for copying `nbytes` at once. Integers copy faster than opaque items."""
    return f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}"


def ragged_range(firsts: Integers, counts: Integers, step: int) -> Integers:
    """Concatenate ranges, where range i has `counts[i]` numbers from `firsts[i]`, `step` apart."""
    before = np.cumsum(counts) - counts
    joined: Integers = np.repeat(firsts - before * step, counts) + np.arange(counts.sum()) * step
    return joined


@dataclass(frozen=True, eq=False)
class Layout:
    """A datatype's runs of bytes, with its lower bound and extent.

    The extent is the distance from one item to the next in a buffer that holds several.
    """

    runs: Runs
    lb: int
    extent: int
    alignment: int = 1
    is_resized: bool = False  # the bounds were set explicitly, so in a struct they override others

    @cached_property
    def is_dense(self) -> bool:
        """Whether consecutive items form one gapless run from offset 0, and need no packing."""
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
        """Round the extent up to the alignment, as C does, unless it was set explicitly."""
        padding = 0 if self.is_resized else -self.extent % self.alignment
        return replace(self, extent=self.extent + padding) if padding else self

    def in_blocks(self, lengths: Integers, offsets: Integers) -> Layout:
        """Return a layout with `lengths[i]` consecutive copies at each byte offset `offsets[i]`."""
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
    """Concatenate the layouts of a struct's fields, which are already shifted to their offsets.

    As MPI specifies, if any field has been resized then only the resized fields set the bounds.
    """
    parts = [part for part in parts if part.runs.size or part.is_resized]
    if not parts:
        return EMPTY
    starts, lengths = zip(*(p.runs.unrolled(np.zeros(1, np.int64)) for p in parts), strict=True)
    resized = [part for part in parts if part.is_resized]
    lb = min(part.lb for part in resized or parts)
    ub = max(part.lb + part.extent for part in resized or parts)
    runs = Runs.of(np.concatenate(starts), np.concatenate(lengths))
    return Layout(runs, lb, ub - lb, max(part.alignment for part in parts), bool(resized))


class DatatypeState(State):
    """The state behind a `Datatype` handle.

    `parts` lists the types that it contains, in order, each with its count. A predefined type has
    no parts, unless it is a value-index pair.
    """

    is_committed = False
    dtype: np.dtype[Any] | None = None  # of the packed form; only for a predefined type or its Dup
    family = ""  # such as "integer" or "real"; decides which predefined operations apply
    combiner = "NAMED"  # the constructor that made the type

    def __init__(self, layout: Layout, parts: Sequence[tuple[DatatypeState, int]] = ()) -> None:
        self.layout = layout
        self.size = layout.runs.size
        self.extent = layout.extent
        self.is_dense = layout.is_dense
        self.parts = [(part, count) for part, count in parts if count and part.size]
        self.elements: int = sum(p.elements * n for p, n in self.parts) if parts else 1
        basics = {part.basic for part, _ in self.parts}
        # The one predefined type of which all the elements are, or None if they are mixed.
        self.basic: DatatypeState | None = basics.pop() if len(basics) == 1 else None
        # What the constructor was given, for `decode`: one type or a list, and the other arguments.
        self.old_types: Any = None
        self.arguments: dict[str, Any] = {}

    def elements_in(self, nbytes: int) -> int:
        """Count the basic elements in `nbytes` of packed data, or UNDEFINED if one is partial."""
        whole, rest = divmod(nbytes, self.size) if self.size else (0, 0)
        elements = whole * self.elements
        for part, count in self.parts:
            taken = min(rest, part.size * count)
            inner = part.elements_in(taken)
            if inner == UNDEFINED:
                return UNDEFINED
            elements, rest = elements + inner, rest - taken
        return UNDEFINED if rest else elements
