from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import VpSet
from phoenix._space.ownership import Ownership
from phoenix.linalg import LAYOUTS, Layout, Matrix, _memory_check
from phoenix.linalg._default_layout import choose
from phoenix.linalg._layouts import TileGrid
from phoenix.testing._simulation import Simulation

sizes = st.integers(1, 70)
grids = st.builds(TileGrid, st.sampled_from(LAYOUTS), st.tuples(sizes, sizes), st.integers(1, 9))


def holders(name, peers, tiles=8):
    layout, ownership = Layout(name, (tiles, tiles), 1), Ownership.equal(range(peers))
    rows = [[ownership.holder(layout.vp(i, j)) for j in range(tiles)] for i in range(tiles)]
    return ["".join(map(str, row)) for row in rows]


@given(grids)
def test_bands_divide_the_rows_and_none_is_empty(grid):
    assert all(map(len, grid.rows))
    assert sorted(np.concatenate(grid.rows)) == list(range(grid.shape[0]))
    assert len(grid.supertiles) == grid.bands * grid.tile_columns


@given(grids, st.integers(1, 20))
def test_equal_shares_hold_equally_many_supertiles(grid, peers):
    counts = Counter(map(Ownership.equal(range(peers)).holder, grid.supertiles))
    assert max(counts.values()) - min(counts[peer] for peer in range(peers)) <= 1


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_columns_and_rectangles_are_the_vps_of_their_tiles(name):
    layout = Layout(name, (29, 20), 3)
    assert layout.row(9) == VpSet.of(layout.vp(9, j) for j in range(7))
    assert layout.column(6) == VpSet.of(layout.vp(i, 6) for i in range(10))
    expected = VpSet.of(layout.vp(i, j) for i, j in product((2, 3, 4), (5, 6)))
    assert layout.rectangle(range(2, 5), range(5, 7)) == expected
    assert layout.rectangle([], range(7)) == VpSet.empty()
    with pytest.raises(IndexError, match="no tile"):
        layout.row(10)


def test_each_layout_has_its_pattern():
    assert holders("block", 2) == ["00001111"] * 8
    assert holders("cyclic", 2) == ["01100110"] * 8
    assert holders("block-cyclic", 2) == ["00111100"] * 8
    assert holders("block-2d", 4) == ["00002222"] * 4 + ["11113333"] * 4
    assert holders("cyclic-2d", 4) == ["02200220", "13311331", "13311331", "02200220"] * 2
    assert holders("block-cyclic-2d", 4)[1:3] == ["00222200", "11333311"]


@pytest.mark.parametrize(
    ("shape", "block", "peers", "name"),
    [
        ((20480, 20480), 256, 2, "cyclic"),
        ((20480, 20480), 256, 16, "cyclic-2d"),
        ((2048, 2048), 64, 16, "cyclic"),
        ((100_000, 200), 256, 4, "cyclic-2d"),
    ],
)
def test_auto_takes_two_dimensions_for_large_jobs_and_tall_matrices(shape, block, peers, name):
    assert choose(shape, peers, "auto", block) == (name, block)
    assert choose(shape, peers, "auto", block, rules=1) == (name, block)


@pytest.mark.parametrize(
    ("n", "peers", "chosen"),
    [
        (1023, 2, ("cyclic", 64)),
        (2048, 16, ("cyclic", 128)),
        (4096, 2, ("cyclic", 256)),
        (4096, 64, ("cyclic", 128)),
        (8192, 8, ("cyclic", 128)),
        (8192, 16, ("cyclic-2d", 256)),
        (8192, 64, ("cyclic-2d", 128)),
        (32768, 64, ("cyclic-2d", 256)),
    ],
)
def test_the_default_block_widens_with_a_peers_share(n, peers, chosen):
    assert choose((n, n), peers, "auto", None) == chosen


def test_the_first_releases_block_widens_sooner_on_few_peers():
    def blocks(peers):
        sizes = [1023, 1024, 6143, 6144, 10240]
        return [choose((n, n), peers, "auto", None, rules=1)[1] for n in sizes]

    assert blocks(2) == [64, 128, 128, 256, 256]
    assert blocks(3) == [64, 128, 128, 128, 256]


@pytest.mark.parametrize(("fields", "block"), [(4, 128), (6, 256)])
def test_a_survey_from_the_first_release_chooses_by_its_rules(monkeypatch, fields, block):
    async def main():
        return (await Matrix.random((1, 4096))).block

    describe = _memory_check._describe_share
    monkeypatch.setattr(_memory_check, "_describe_share", lambda vps: describe(vps)[:fields])
    assert Simulation(2).run(main) == block


@pytest.mark.parametrize(("cores", "block"), [(2, 256), (4, 128)])
def test_peers_without_a_core_do_not_narrow_the_tiles(monkeypatch, cores, block):
    async def main():
        return (await Matrix.random((1, 4096))).block

    monkeypatch.setattr("phoenix.testing._simulation._SimulatedMachine.most_cores", lambda _: cores)
    assert Simulation(4).run(main) == block


def test_the_hilbert_curve_steps_only_to_neighbours():
    path = TileGrid("hilbert", (8, 8), 1).supertiles.values()
    assert {abs(a[0] - b[0]) + abs(a[1] - b[1]) for a, b in pairwise(path)} == {1}
