"""Saves the arrays of an object graph so that those that share memory still do when loaded.

Arrays are grouped by the addresses that they cover, and not by their `base`, because two views of
the same memory may have no object in common: one may be a PyTorch tensor. Each group's memory is
saved once, as a *region*. Each array is saved as a *view*: its region, offset, shape and strides.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from phoenix._codec.buffer_pool import allocate

try:
    from numpy.lib.array_utils import byte_bounds
except ImportError:  # NumPy 1
    byte_bounds = vars(np)["byte_bounds"]

Array: TypeAlias = NDArray[Any]

# PyTorch aligns its memory to this many bytes, and the last bits of its results can depend on that.
ALIGNMENT = 64
_NUMPY_ALIGNMENT = 16


class Region(NamedTuple):
    data: Array  # of bytes
    misalignment: int  # its address, modulo ALIGNMENT, where it was saved


class View(NamedTuple):
    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Memory:
    """Shows NumPy the memory at an address, and keeps the owner of that memory alive."""

    def __init__(self, owner: object, **interface: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, **interface}


def array_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    item_bytes: int,
    owner: object,
) -> Array:
    """Return a read-only array of opaque items, on memory that `owner` keeps alive."""
    layout = {"shape": tuple(shape), "strides": None if strides is None else tuple(strides)}
    return np.asarray(_Memory(owner, data=(address, True), typestr=f"|V{item_bytes}", **layout))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def bytes_of(array: Array) -> Array:
    """Return a contiguous array's memory as a flat array of bytes, without copying it."""
    flat: Array = array.ravel("K").view(np.uint8)
    return flat


def overlapping(arrays: Sequence[Array]) -> Iterator[tuple[list[int], int, int]]:
    """Group arrays whose ranges of addresses overlap. Yields (indices, first address, end).

    Arrays in one group need not share an element: two columns of a matrix do not.
    """
    spans = sorted((*byte_bounds(array), index) for index, array in enumerate(arrays) if array.size)
    group: list[int] = []
    first = end = 0
    for start, stop, index in spans:
        if group and start >= end:
            yield group, first, end
            group = []
        if not group:
            first = start
        group.append(index)
        end = max(end, stop)
    if group:
        yield group, first, end


def sharing_pairs(arrays: Sequence[Array], group: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of indices in `group` whose arrays have an element's memory in common."""
    pairs = combinations(sorted(group), 2)
    return (pair for pair in pairs if np.shares_memory(arrays[pair[0]], arrays[pair[1]]))


def save(arrays: Sequence[Array]) -> tuple[list[Region], list[View]]:
    """Return the regions that `arrays` lie in, and a view for each array. None may be empty.

    The regions refer to the arrays' own memory, except that a thin slice is copied out of its base.
    """
    regions: list[Region] = []
    views: dict[int, View] = {}

    def add(members: dict[int, Array], first: int, end: int) -> None:
        for index, array in members.items():
            offset = address_of(array) - first
            views[index] = View(len(regions), offset, array.shape, array.strides)
        data = array_at(first, [end - first], None, 1, members).view(np.uint8)
        regions.append(Region(data, first % ALIGNMENT))

    for group, first, end in overlapping(arrays):
        is_mostly_gaps = end - first > 2 * sum(arrays[index].nbytes for index in group)
        if is_mostly_gaps and not any(sharing_pairs(arrays, group)):
            for index in group:
                compact = arrays[index].copy("K")
                add({index: compact}, *byte_bounds(compact))
        else:
            add({index: arrays[index] for index in group}, first, end)
    return regions, [views[index] for index in range(len(arrays))]


def aligned(region: Region) -> Array:
    """Return a region's bytes, moved if need be so that its arrays are aligned as they were."""
    data = region.data
    if (address_of(data) - region.misalignment) % _NUMPY_ALIGNMENT == 0:
        return data
    return aligned_copy(region)


def aligned_copy(region: Region) -> Array:
    data = region.data
    room = np.frombuffer(allocate(len(data) + _NUMPY_ALIGNMENT), np.uint8)
    start = (region.misalignment - address_of(room)) % _NUMPY_ALIGNMENT
    room[start : start + len(data)] = data
    return room[start : start + len(data)]
