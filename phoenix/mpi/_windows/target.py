"""The memory that a window exposes on its target, and what other ranks' operations do to it."""

from __future__ import annotations

import bisect
from typing import Any, TypeAlias

import numpy as np

from phoenix.mpi._data import ops
from phoenix.mpi._data.datatypes import BY_NAME
from phoenix.mpi._data.layout import Runs
from phoenix.mpi._objects.errors import ERR_RMA_ATTACH, ERR_RMA_RANGE, MPIError

# The bytes that an operation touches: the first, the one after the last, and the layout if there
# are gaps. A layout is the three fields of `Runs`, followed by the offset that they count from.
TargetRange: TypeAlias = tuple[int, int, tuple[Any, ...] | None]
Region: TypeAlias = tuple[int, int]  # the start and the end of a piece of exposed memory


def region_of(regions: list[Region], low: int, high: int) -> int | None:
    """The start of the region that holds all of these bytes, if one does. `regions` are sorted."""
    index = bisect.bisect_right(regions, low, key=lambda region: region[0]) - 1
    return regions[index][0] if index >= 0 and high <= regions[index][1] else None


def out_of_range(rank: int, regions: list[Region], low: int, high: int) -> MPIError:
    has = ", ".join(f"{start} to {end}" for start, end in regions[:4]) or "none"
    return MPIError(
        ERR_RMA_RANGE, f"bytes {low} to {high} are outside rank {rank}'s window, which has {has}"
    )


class Exposure:
    """The regions of memory that one rank exposes through one window.

    In a dynamic window each region starts at its address. Any other window has one region, at 0.
    """

    def __init__(self, rank: int) -> None:
        self.regions: list[Region] = []
        self._rank = rank
        self._views: dict[int, memoryview] = {}

    def attach(self, start: int, view: memoryview) -> None:
        end = start + len(view)
        if any(low < end and start < high for low, high in self.regions):
            raise MPIError(ERR_RMA_ATTACH, "this memory overlaps some that is already attached")
        if view:
            bisect.insort(self.regions, (start, end))
            self._views[start] = view

    def detach(self, start: int) -> None:
        if start not in self._views:
            raise MPIError(ERR_RMA_ATTACH, "this memory is not attached")
        self.regions.remove((start, start + len(self._views.pop(start))))

    def read(self, place: TargetRange) -> memoryview:
        view, gaps = self._at(place), place[2]
        return view if gaps is None else Runs(*gaps[:3]).pack(view, gaps[3])

    def write(self, place: TargetRange, data: Any) -> None:
        view, gaps = self._at(place), place[2]
        if gaps is None:
            view[: len(data)] = data
        else:
            Runs(*gaps[:3]).unpack(memoryview(data), view, gaps[3])

    def accumulate(self, place: TargetRange, data: Any, op: str, datatype: str) -> None:
        if op != "REPLACE":
            operation = getattr(ops, op)._state
            dtype = operation.dtype_for(BY_NAME[datatype]._state)
            given = np.frombuffer(data, dtype)
            data = self.read(place)[: len(data)]
            kept = np.frombuffer(data, dtype)
            operation.combine(given, kept, kept)
            if place[2] is None:
                return
        self.write(place, data)

    def _at(self, place: TargetRange) -> memoryview:
        low, high, _ = place
        start = region_of(self.regions, low, high)
        if start is None:
            raise out_of_range(self._rank, self.regions, low, high)
        return self._views[start][low - start : high - start]
