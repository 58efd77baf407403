"""Layouts as programs see them, and the choice of one for a new matrix."""

from collections.abc import Iterable
from dataclasses import dataclass

from phoenix._space.vpset import VpSet
from phoenix._tags import stored_as
from phoenix.linalg._grid import LAYOUTS, Grid, grid_of

# On more peers than this, sending every panel to all of them costs more than pivoting in 2-D.
_COLUMN_PEERS = 6
# Up to these, cells in two dimensions are too small to repay their messages.
_FEW_TILE_ROWS, _FEW_ROWS = 32, 4096


@stored_as("phoenix.linalg.layouts:Layout")
@dataclass(frozen=True)
class Layout:
    """The vps of the `block` x `block` tiles of a matrix of `shape`."""

    name: str
    shape: tuple[int, int]
    block: int

    def __post_init__(self) -> None:
        if self.name not in LAYOUTS:
            raise ValueError(f"there is no layout {self.name!r}; choose {', '.join(LAYOUTS)}")

    @property
    def _grid(self) -> Grid:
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
        """How many groups the tile rows form: 1 in a one-dimensional layout."""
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


def choose_block(shape: tuple[int, int], peers: int) -> int:
    """Wide enough for BLAS to near its peak, narrow enough to leave tiles to share out."""
    longest = max(shape)
    if longest >= (6144 if peers <= 2 else 10240):
        return 256
    return 128 if longest >= 1024 else 64


def choose_name(shape: tuple[int, int], block: int, peers: int) -> str:
    """Columns need far fewer messages. Two dimensions need fewer bytes, and balance more finely."""
    rows, columns = (-(-size // block) for size in shape)
    if peers <= _COLUMN_PEERS and columns >= min(peers, rows):
        return "cyclic"
    is_small = rows <= _FEW_TILE_ROWS and (columns >= 2 * peers or shape[0] < _FEW_ROWS)
    return "cyclic" if is_small else "cyclic-2d"
