"""What the factorisation costs, counted in simulation, and how it fares as peers change."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from phoenix._runtime.current import current
from phoenix.linalg import Matrix, hpl_residual, lu_factor, lu_solve
from phoenix.linalg import _blas as blas
from phoenix.linalg._dataflow import Dataflow
from phoenix.linalg._layouts import TileGrid
from phoenix.linalg._lu import factorization as lu
from phoenix.linalg._lu.swaps import pivot_rows_of, plan_swaps, swaps_for
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, on_matrix, sample


def factored(peers, tiles, block, layout="auto", **options):
    async def main():
        a = await Matrix.random((tiles * block,) * 2, block=block, layout=layout)
        await lu_factor(a, overwrite_a=True)

    simulation = Simulation(peers, **options)
    simulation.run(main)
    return simulation


def test_columns_get_the_pivots_that_lapack_chooses():
    async def pivots(matrix):
        swaps = (await lu_factor(matrix))._swaps
        return [4 * step + row for step, rows in enumerate(swaps) for row in rows]

    a = sample((30, 30))
    assert on_matrix(pivots, a, block=4, layout="cyclic") == list(scipy.linalg.lu_factor(a)[1])


@pytest.mark.parametrize(
    "peers", [5, *(pytest.param(p, marks=pytest.mark.slow) for p in [3, 4, *range(6, 17), 64])]
)
def test_the_busiest_peer_does_little_more_than_the_mean(peers):
    layout = "cyclic" if peers <= 6 else "cyclic-2d"
    flops = factored(peers, tiles=64, block=2, layout=layout).work.values()
    assert max(flops) * peers / sum(flops) <= (1.2 if peers == 64 else 1.12)


@pytest.mark.slow
def test_bytes_a_peer_fall_with_the_square_root_of_the_peers():
    few, many = (
        factored(peers, 32, 64, "cyclic-2d").traffic.bytes.total() / peers for peers in (16, 64)
    )
    assert 0.45 < many / few < 0.6


def test_a_panel_crosses_the_wire_once_for_each_other_peer():
    panels_bytes = sum((12 - step) * 64 * 64 * 8 for step in range(11))
    assert 2.7 < factored(4, 12, 64, "cyclic").traffic.bytes.total() / panels_bytes < 3.1


def test_look_ahead_keeps_peers_busy():
    simulation = factored(3, 36, 8, "cyclic", flops_per_s=1e7)
    assert simulation.seconds < 1.08 * sum(simulation.work.values()) / 3 / 1e7


@pytest.mark.slow
def test_two_dimensions_look_far_enough_ahead():
    simulation = factored(16, 24, 8, "cyclic-2d", flops_per_s=1e7)
    assert simulation.seconds < 1.6 * sum(simulation.work.values()) / 16 / 1e7


@pytest.mark.parametrize("layout", ["block", "cyclic-2d"])
def test_a_slow_peer_keeps_only_a_few_panels(layout, monkeypatch):
    kept, run_next = [], Dataflow._run_next

    def watched(flow):
        if isinstance(flow, lu.LUFactorization):
            keys = {key for inputs in flow._inputs.values() for key in inputs}
            kept.append(sum(key[0] == "panel" for key in keys) / flow.window)
        return run_next(flow)

    monkeypatch.setattr(Dataflow, "_run_next", watched)
    simulation = Simulation(2, flops_per_s=1e7)
    simulation.slowdown[1] = 3
    on_matrix(lu_factor, sample((48, 48)), simulation=simulation, block=2, layout=layout)
    assert 0 < max(kept) <= 1


def test_a_slow_peer_gives_up_tiles():
    simulation = Simulation(2, flops_per_s=1e6)
    simulation.slowdown[1] = 3
    on_matrix(lu_factor, sample((256, 256)), simulation=simulation, block=8)
    assert simulation.work[0] > 2 * simulation.work[1]


@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_it_ends_on_peers_that_did_not_see_it_start(layout, monkeypatch):
    simulation, b = Simulation(2, flops_per_s=1e5), np.ones(64)
    steps = []

    def on_panel(done, total):
        steps.append(current("test").me)
        if len(steps) == 2:
            for _ in range(3):
                simulation.join()
        if len(steps) == 7:
            for founder in simulation.everyone[:2]:
                simulation.leave(founder)

    async def main():
        a = await Matrix.random((64, 64), block=4, layout=layout)
        return await hpl_residual(a, await lu_solve(await lu_factor(a), b), b)

    monkeypatch.setattr(lu, "progress", on_panel)
    assert simulation.run(main) < 16
    assert len(steps) == 16 and steps[0] < 2 <= min(steps[-3:])


@given(st.permutations(range(32)))
def test_a_swap_plan_between_bands_does_what_the_swaps_do(order):
    grid, pivot_rows = TileGrid("cyclic-2d", (36, 36), 4), np.array(order[:4])
    swaps = swaps_for(pivot_rows)
    assert pivot_rows_of(swaps).tolist() == order[:4]
    swapped = np.arange(36.0)[:, None]
    blas.swap_rows(swapped[4:], swaps)

    rows, plan = np.arange(36.0), plan_swaps(grid, 1, swaps)
    top, old_top = rows[4:8], rows[4:8].copy()
    top[plan.staying_slots] = old_top[plan.staying]
    for band, band_swaps in plan.by_band.items():
        places = grid.rows[band][band_swaps.places]
        top[band_swaps.slots], rows[places] = rows[places], old_top[band_swaps.displaced]
    assert rows.tolist() == swapped[:, 0].tolist()
