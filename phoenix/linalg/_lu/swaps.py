"""Turns a step's row swaps into the moves of rows between bands that have the same effect.

A supertile's tile in the step's tile row is called its *top*. The *pivot rows* end up in the top,
and the rows that they push out are *displaced*.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phoenix.linalg._bindings import Array
from phoenix.linalg._layouts import TileGrid


def _origins(swaps: Array) -> dict[int, int]:
    """Map each row position that `swaps` touch to the position that its row came from."""
    origins: dict[int, int] = {}
    for place, other in enumerate(swaps.tolist()):
        origins[place], origins[other] = origins.get(other, other), origins.get(place, place)
    return origins


def pivot_rows_of(swaps: Array) -> Array:
    """The original positions of the rows that LAPACK-style `swaps` bring to the top, in order."""
    origins = _origins(swaps)
    return np.array([origins[place] for place in range(len(swaps))])


def swaps_for(pivot_rows: Array) -> Array:
    """The LAPACK-style swaps that bring `pivot_rows` to the top. It inverts `pivot_rows_of`."""
    places: dict[int, int] = {}
    origins: dict[int, int] = {}
    swaps = []
    for place, row in enumerate(pivot_rows.tolist()):
        other, displaced = places.get(row, row), origins.get(place, place)
        places[displaced], origins[other] = other, displaced
        swaps.append(other)
    return np.array(swaps, np.intc)


@dataclass(frozen=True)
class BandSwaps:
    """The rows that one band swaps with the top in one step.

    The rows `places` of the band's supertile go to the rows `slots` of the top. They are replaced
    by the rows `displaced` of the top as it was before the step.
    """

    places: Array
    slots: Array
    displaced: Array


@dataclass(frozen=True)
class SwapPlan:
    """One step's row swaps, rearranged so that all bands can do their part at the same time.

    Pivot rows that are in the top already move from its rows `staying` to its rows `staying_slots`.
    """

    by_band: dict[int, BandSwaps]  # only the bands that have a pivot row below the top
    staying: Array
    staying_slots: Array

    @cached_property
    def order_of_top(self) -> Array:
        """All the rows of the top: those that stay, and then those displaced to each band."""
        return np.concatenate([self.staying, *(each.displaced for each in self.by_band.values())])


def plan_swaps(grid: TileGrid, step: int, swaps: Array) -> SwapPlan:
    """Turn a step's sequence of swaps, counted from the panel's first row, into a `SwapPlan`."""
    origins, staying = _origins(swaps), []
    moves: dict[int, list[tuple[int, int, int]]] = {}
    for slot in range(len(swaps)):
        if (row := origins[slot]) < len(swaps):
            staying.append((row, slot))
        else:
            band, place = _locate(grid, step, row)
            moves.setdefault(band, []).append((place, slot, origins[row]))
    by_band = {band: BandSwaps(*np.array(moves[band]).T) for band in sorted(moves)}
    return SwapPlan(by_band, *np.array(staying, int).reshape(-1, 2).T)


def partners_of(grid: TileGrid, step: int, swaps: Array) -> list[tuple[int, int]]:
    """For each row of the top, the band and the row of its supertile with which it is swapped."""
    return [_locate(grid, step, row) for row in swaps.tolist()]


def _locate(grid: TileGrid, step: int, row: int) -> tuple[int, int]:
    """The band of a row that is counted from the step's top, and its place in a supertile."""
    tile, offset = divmod(row, grid.block)
    band = grid.band_of[step + tile]
    return band, grid.above[band][step + tile] + offset
