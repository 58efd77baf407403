import numpy as np
import psutil

import phoenix.testing
from phoenix._limits import MIB
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._tiles import LocalTiles


def test_neighbours_join_into_one_array_unless_they_are_scattered():
    async def main():
        tiles = LocalTiles(TileGrid("cyclic", (300, 14), 4), np.dtype(float))
        vps = tiles.grid.vps[0]
        tiles.allocate(vps)
        [(_, whole)] = tiles.joined(vps)
        whole[:] = np.arange(14)
        assert tiles[vps[3]].tolist() == [[12, 13]] * 300

        tiles.entries[vps[1]] = tiles.entries[vps[1]].copy()
        parts = list(tiles.joined(vps))
        assert [columns for columns, _ in parts] == [slice(0, 4), slice(4, 8), slice(8, 14)]
        assert all((supertiles == np.arange(14)[columns]).all() for columns, supertiles in parts)

        tiles.pack(vps)
        [(_, whole)] = tiles.joined(vps)
        assert (whole == np.arange(14)).all()

    phoenix.testing.run(main, peers=1)


def test_a_supertile_gives_its_memory_back_after_its_last_view_and_spares_its_neighbours():
    async def main():
        tiles = LocalTiles(TileGrid("block", (10_001, 1200), 400), np.dtype(float))
        left, middle, right = tiles.grid.vps[0]
        tiles.allocate([left, middle, right])
        for vp in (left, middle, right):
            tiles[vp][:] = 1
        in_a_message = tiles[middle][5:]
        del tiles.entries[middle]
        assert in_a_message.all()

        before = psutil.Process().memory_info().rss
        del in_a_message
        assert before - psutil.Process().memory_info().rss > 25 * MIB
        assert tiles[left].all() and tiles[right].all()

    phoenix.testing.run(main, peers=1)
