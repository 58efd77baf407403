"""Data distributions: which vp holds each tile of a matrix.

A matrix is cut into square *tiles*. Tile rows are grouped into *bands*, which play the part of
ScaLAPACK's process rows. The tiles of one band in one tile column form a *supertile*, which is a
single array at a single vp. A one-dimensional layout has one band, so each of its supertiles is a
whole tile column.

No layout depends on the number of peers. A layout only puts the supertiles in an order. They are
then spaced evenly over the vps, so equal shares of the vps hold equally many supertiles.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as

# A position along an axis is a fixed-point fraction with this many bits.
_BITS = 32
_RUN = 2  # tiles that a block-cyclic layout keeps together
_FEWEST_BANDS, _MOST_BANDS = 8, 32


def _contiguous(index: int, count: int) -> int:
    """The position of tile `index` of `count` along an axis, when tiles stay in their order."""
    return -((-index << _BITS) // count)


def _cyclic(index: int, count: int) -> int:
    """The position of a tile in a cyclic layout: the reversed bits of its index's Gray code.

    Bit reversal puts an even sample of the tiles in any interval of positions. The Gray code
    assigns tiles back and forth (0 1 1 0), so that no peer always gets the later column of a pair,
    which has more work in an LU.
    """
    return int(f"{index ^ index >> 1:0{_BITS}b}"[::-1], 2)


def _block_cyclic(index: int, count: int) -> int:
    """The position of a tile when runs of `_RUN` tiles are distributed cyclically."""
    return _cyclic(index // _RUN, count)


def _z_order(band: int, across: int, levels: int) -> int:
    """The index of a point along the Z-order (Morton) curve through a square of side 2**levels."""
    position = 0
    for level in reversed(range(levels)):
        position = position << 2 | (across >> level & 1) << 1 | band >> level & 1
    return position


def _hilbert_order(band: int, across: int, levels: int) -> int:
    """The index of a point along the Hilbert curve through a square of side 2**levels."""
    position = 0
    for level in reversed(range(levels)):
        right, down = across >> level & 1, band >> level & 1
        position = position << 2 | 3 * right ^ down
        if not down:
            band, across = (~across, ~band) if right else (across, band)
    return position


# For each layout: how tiles are placed along an axis, and the space-filling curve that combines the
# two axes. One-dimensional layouts have no curve.
_KINDS: dict[str, tuple[Callable[[int, int], int], Callable[[int, int, int], int] | None]] = {
    "block": (_contiguous, None),
    "cyclic": (_cyclic, None),
    "block-cyclic": (_block_cyclic, None),
    "block-2d": (_contiguous, _z_order),
    "cyclic-2d": (_cyclic, _z_order),
    "block-cyclic-2d": (_block_cyclic, _z_order),
    "hilbert": (_contiguous, _hilbert_order),
}
LAYOUTS = tuple(_KINDS)


@stored_as("phoenix.linalg.grid:Grid")
@dataclass(frozen=True)
class TileGrid:
    """The lookup tables between tiles, supertiles and vps for one layout, shape and tile size.

    The public `Layout` is a thin view of this class. Get instances from `grid_of`, which caches
    them.
    """

    name: str
    shape: tuple[int, int]
    block: int

    @cached_property
    def tile_rows(self) -> int:
        return -(-self.shape[0] // self.block)

    @cached_property
    def tile_columns(self) -> int:
        return -(-self.shape[1] // self.block)

    @cached_property
    def bands(self) -> int:
        """The number of bands, which is a power of two.

        There are enough for a square grid of peers, but few enough that a supertile has several
        tiles.
        """
        place, curve = _KINDS[self.name]
        if curve is None:
            return 1
        units = -(-self.tile_rows // _RUN) if place is _block_cyclic else self.tile_rows
        wanted = min(units, max(_FEWEST_BANDS, self.tile_rows // 8), _MOST_BANDS)
        return 1 << wanted.bit_length() - 1

    @cached_property
    def band_of(self) -> list[int]:
        """The band of each tile row."""
        place, count = _KINDS[self.name][0], self.tile_rows
        return [place(i, count) * self.bands >> _BITS for i in range(count)]

    @cached_property
    def supertiles(self) -> dict[int, tuple[int, int]]:
        """The (band, tile column) of the supertile at each vp that has one, in vp order.

        Supertiles are sorted along the layout's curve. The space is then cut into as many equal
        intervals, and each supertile gets the vp in the middle of its interval.
        """
        place, curve = _KINDS[self.name]
        levels = self.bands.bit_length() - 1
        order = []
        for j in range(self.tile_columns):
            fraction = place(j, self.tile_columns)
            for band in range(self.bands):
                square = curve(band, fraction >> _BITS - levels, levels) if curve else 0
                order.append((square, fraction, j, band))
        order.sort()
        return {
            (2 * rank + 1) * SPACE // (2 * len(order)): (band, j)
            for rank, (_, _, j, band) in enumerate(order)
        }

    @cached_property
    def vps(self) -> list[list[int]]:
        """The vp of each supertile, as `vps[band][tile column]`."""
        table = [[0] * self.tile_columns for _ in range(self.bands)]
        for vp, (band, j) in self.supertiles.items():
            table[band][j] = vp
        return table

    @cached_property
    def rows(self) -> list[NDArray[Any]]:
        """For each band, the numbers of its rows in the whole matrix, in rising order."""
        bands = np.repeat(self.band_of, min(self.block, self.shape[0]))[: self.shape[0]]
        return [np.flatnonzero(bands == band) for band in range(self.bands)]

    @cached_property
    def above(self) -> list[list[int]]:
        """`above[band][i]` is the number of the band's rows that lie above tile row `i`.

        That is the offset of tile row `i` in the band's supertiles. The last entry is their height.
        """
        starts = np.arange(self.tile_rows + 1) * self.block
        return [np.searchsorted(rows, starts).tolist() for rows in self.rows]

    def in_row_order(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """Interleave one array for each band into a single array in the matrix's row order."""
        stacked = np.concatenate(parts)
        whole = np.empty_like(stacked)
        whole[np.concatenate(self.rows)] = stacked
        return whole

    def span(self, j: int) -> slice:
        """The matrix columns of tile column `j`."""
        return slice(j * self.block, min((j + 1) * self.block, self.shape[1]))

    def width(self, j: int) -> int:
        return min(self.block, self.shape[1] - j * self.block)

    def diagonal(self, k: int) -> int:
        """The vp of the supertile that holds the diagonal tile (k, k)."""
        return self.vps[self.band_of[k]][k]

    def bands_from(self, i: int) -> list[int]:
        """The bands that have rows in tile row `i` or below."""
        return [band for band, above in enumerate(self.above) if above[i] < above[-1]]

    def supertiles_in(self, vps: VpSet) -> list[int]:
        return [vp for vp in self.supertiles if vp in vps]


@lru_cache(maxsize=16)
def grid_of(name: str, shape: tuple[int, int], block: int) -> TileGrid:
    """Return the grid for these parameters. Matrices with equal parameters share its tables."""
    return TileGrid(name, shape, block)


@stored_as("phoenix.linalg.layouts:Layout")
@dataclass(frozen=True)
class Layout:
    """Says which vp holds each `block` x `block` tile of a matrix of `shape`."""

    name: str
    shape: tuple[int, int]
    block: int

    def __post_init__(self) -> None:
        if self.name not in LAYOUTS:
            raise ValueError(f"there is no layout {self.name!r}; choose {', '.join(LAYOUTS)}")

    @property
    def _grid(self) -> TileGrid:
        rows, columns = self.shape
        return grid_of(self.name, (rows, columns), self.block)

    @property
    def tile_rows(self) -> int:
        return self._grid.tile_rows

    @property
    def tile_columns(self) -> int:
        return self._grid.tile_columns

    @property
    def bands(self) -> int:
        """The number of groups into which tile rows are divided: 1 in a one-dimensional layout."""
        return self._grid.bands

    def vp(self, i: int, j: int) -> int:
        """The vp of the tile in tile row `i` and tile column `j`."""
        grid = self._grid
        if not (0 <= i < grid.tile_rows and 0 <= j < grid.tile_columns):
            raise IndexError(
                f"there is no tile ({i}, {j}) among {self.tile_rows} x {self.tile_columns}"
            )
        return grid.vps[grid.band_of[i]][j]

    def row(self, i: int) -> VpSet:
        """The vps of tile row `i`."""
        return self.rectangle([i], range(self.tile_columns))

    def column(self, j: int) -> VpSet:
        """The vps of tile column `j`."""
        return self.rectangle(range(self.tile_rows), [j])

    def rectangle(self, rows: Iterable[int], columns: Iterable[int]) -> VpSet:
        """The vps of the tiles that are in one of `rows` and one of `columns`."""
        across = list(columns)
        return VpSet.of({self.vp(i, j) for i in rows for j in across})


def check_name(name: object) -> None:
    if name != "auto" and name not in LAYOUTS:
        raise ValueError(f"there is no layout {name!r}; choose auto, {', '.join(LAYOUTS)}")


def is_two_dimensional(name: str) -> bool:
    return _KINDS[name][1] is not None
