"""Entries that are tiny, huge or of very different sizes do not spoil a solve."""

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning

import phoenix
from phoenix._runtime.current import PEER
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix.linalg import Matrix, lu_factor, lu_solve, slogdet, solve
from phoenix.linalg._solvers import equilibration
from phoenix.linalg._solvers.supertile_map import SupertileMap
from phoenix.linalg._tree_reduction import TreeReduction
from phoenix.testing._simulation import Simulation
from tests.linalg.hard_systems import assert_accurate, count_flops, sound, spread
from tests.support.matrices import BOTH_KINDS, DTYPES, on_matrix, sample

pytestmark = pytest.mark.filterwarnings("error")
N = 11


def powers(dtype, share, seed=0):
    """Powers of two that span `share` of the range of `dtype`."""
    most = int(share * np.finfo(dtype).maxexp)
    exponents = np.random.default_rng(seed).permutation(np.linspace(-most, most, N).round())
    return (2.0**exponents).astype(np.finfo(dtype).dtype)[:, None]


async def overwriting(a, b):
    return await solve(a, b, overwrite_a=True)


async def by_factors(a, b):
    return await lu_solve(await lu_factor(a, overwrite_a=True), b)


async def for_matrix(a, b):
    return await solve(a, await spread(b, "matrix"))


async def mixed(a, b):
    return await solve(a, b, precision="mixed")


WAYS = [solve, overwriting, by_factors, for_matrix, mixed]
SIDES = {"rows": (0.9, 0), "columns": (0, 0.9), "both": (0.4, 0.4)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("side", SIDES)
def test_rows_and_columns_of_wildly_different_sizes(way, side):
    case = WAYS.index(way) + list(SIDES).index(side)
    dtype, layout = DTYPES[case % 4], BOTH_KINDS[case // 2 % 2]
    rows, columns = (powers(dtype, share, seed) for seed, share in enumerate(SIDES[side]))
    a, y = sound(N, dtype), sample((N, 2), dtype, 5)
    x = on_matrix(way, rows * a * columns.T, rows * (a @ y), block=4, layout=layout)
    assert_accurate(x * columns, y)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "size"), [("d", 5e-324), ("D", 2.0**1016), ("f", 2.0**-149)])
def test_entries_at_either_end_of_the_range(way, dtype, size):
    a = (np.roll(40 * np.eye(6), 1, 0) + sample((6, 6), dtype).round()).astype(dtype)
    x = np.array([[1], [-2], [0], [2], [1], [-1]], dtype)
    assert_accurate(on_matrix(way, a * size, a @ x * size, block=4), x)


@pytest.mark.parametrize(
    ("a", "x"),
    [
        ([[0, 1e-310], [1e-310, 0]], [1.0, 2.0]),
        ([[1e308, 1e308], [-1e308, 1e308]], [0.25, 0.5]),
        ([[1e300, 0], [0, 1e-300]], [1e-300, 1e300]),
        ([[1e300, 1e-300], [1e300, -1e-300]], [1e-300, 3e300]),
        # Partial pivoting would choose the first row, and lose the first unknown with no growth.
        ([[2, 1e20], [1, 1]], [1.0, 1.0]),
    ],
)
def test_small_systems_that_need_scaling_are_right_in_every_element(a, x):
    np.testing.assert_allclose(on_matrix(solve, a, np.array(a) @ x), x, rtol=1e-13)


def test_a_moderately_large_row_does_not_take_the_pivot():
    a = np.array([[2, 1e12], [1, 1]]) / 3
    np.testing.assert_allclose(on_matrix(overwriting, a, a @ [0.1, 0.7]), [0.1, 0.7], rtol=1e-13)


@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_one_huge_element_is_found_wherever_it_is(layout):
    a, x = sound(40), sample((40,))
    a[29, 22], x[22] = 1e40, 1e-40
    assert_accurate(on_matrix(overwriting, a, a @ x, block=16, layout=layout), x, ulps=1e5)


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_a_triangular_matrix_is_scaled_on_the_right_side(side):
    rows, columns = (powers(float, share) for share in SIDES[side])
    a, y = np.eye(N) + np.triu(sample((N, N))) / 8, sample((N, 1))
    assert_accurate(on_matrix(solve, rows * a * columns.T, rows * (a @ y)) * columns, y)


@pytest.mark.parametrize("trans", [1, 2])
def test_a_transposed_solve_exchanges_the_scales(trans):
    rows, columns = powers(complex, 0.4), powers(complex, 0.3, 1)
    a, y = sound(N, complex), sample((N, 2), complex)
    b = columns * ((a.T if trans == 1 else a.conj().T) @ y)

    async def use(matrix):
        return await lu_solve(await lu_factor(matrix), b, trans)

    assert_accurate(on_matrix(use, rows * a * columns.T, block=4) * rows, y)


@pytest.mark.parametrize("way", WAYS)
def test_an_unknown_that_a_tiny_column_leaves_undetermined_still_warns(way):
    a = sound(N)
    a[:, 4] *= 1e-20
    with pytest.warns(LinAlgWarning, match="Ill-conditioned"):
        on_matrix(way, a, a @ np.ones((N, 1)), block=4)


def test_a_later_solve_with_scaled_factors_warns_if_its_own_solution_is_lost():
    a = sound(N)
    a[:, 4] *= 1e-20

    async def use(matrix):
        factors = await lu_factor(matrix)
        await lu_solve(factors, np.ones(N))
        assert (await lu_solve(factors, np.ones((N, 0)))).shape == (N, 0)
        with pytest.warns(LinAlgWarning, match="Ill-conditioned"):
            await lu_solve(factors, a @ np.ones(N))

    on_matrix(use, a, simulation=Simulation(1))


@pytest.mark.parametrize("way", [solve, for_matrix])
def test_scaling_hides_no_fault(way):
    a, b = sound(N) * powers(float, 0.9), np.ones((N, 1))
    with pytest.warns(LinAlgWarning, match="overflowed"):
        on_matrix(way, a, b * 1e200)
    with pytest.raises(ValueError, match="right-hand side"):
        on_matrix(way, a, b * np.nan)
    a[3] = 0
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        on_matrix(way, a, b)
    a[3, 5] = np.nan
    with pytest.raises(ValueError, match=r"has nan at \[3, 5\]"):
        on_matrix(way, a, b)


@pytest.mark.parametrize("layout", BOTH_KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_ordinary_solve_makes_only_one_more_call(layout, dtype):
    line = np.arange(70)
    kernel = np.exp(-((line[:, None] - line) ** 2)).astype(dtype)

    async def calls(a):
        log = PEER.get().calls.result_log
        before = log.length
        await solve(a, np.ones(70, dtype))
        return [log[number].signature.name for number in range(before, log.length)]

    for a in (sample((70, 70), dtype), kernel):
        names = on_matrix(calls, a, simulation=Simulation(1), block=32, layout=layout)
        assert names[:3] == ["matrix_range", "lu_factor", "lu_solve"]
        assert set(names[3:]) <= {"lu_solve"}  # which estimate the condition number


@pytest.mark.slow
def test_scaled_factors_last_through_a_loop_that_joiners_jump():
    rows, a = powers(float, 0.9), sound(N)

    async def main():
        state = {"factors": await lu_factor(await Matrix.from_numpy(rows * a, block=4)), "x": a}
        async for _ in phoenix.steps(range(6), state):
            state["x"] = await lu_solve(state["factors"], rows * (a @ state["x"]))
        return state["x"], await slogdet(state["factors"])

    job = Simulation(3, churn=True, seed=1, flops_per_s=1e5)
    x, determinant = job.run(main)
    assert job.joins
    assert_accurate(x, a)
    assert determinant == pytest.approx(np.linalg.slogdet(a))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flow", "action"), [(SupertileMap, "report_visit"), (TreeReduction, "compute")]
)
def test_a_crash_while_the_scales_are_chosen(crash_in, monkeypatch, flow, action):
    rows, a = powers(float, 0.9), sound(N)

    async def main():
        matrix = await Matrix.from_numpy(rows * a, block=3, layout="cyclic-2d")
        return await by_factors(matrix, rows * a)

    count_flops(monkeypatch, flow, action, 2e3)
    assert_accurate(crash_in(flow, main), np.eye(N))


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_joiners_follow_an_lu_that_the_first_release_began(monkeypatch, tmp_path, seed):
    """That release made no call to look at the matrix, and had no count of such calls to store."""

    async def main():
        matrix = await Matrix.from_numpy(a, block=4, layout="cyclic")
        solutions = await solve(matrix, a @ x), await solve(matrix, a @ x)
        log = PEER.get().calls.result_log
        return solutions, [log[call].signature.name for call in range(log.length)]

    def stop_half_way(done, total):
        if done > 0.8 * total:
            raise OSError("stopped")

    def commit_as_before(folder, name, summary, files):
        del summary["inherited_calls"]
        commit(folder, name, summary, files)

    a, x, commit = sound(32), sample((32,)), CheckpointFolder.commit
    settings = {"checkpoint_dir": tmp_path, "flops_per_s": 1e5, "checkpoint_every_s": 0.02}
    with monkeypatch.context() as before, pytest.raises(OSError, match="stopped"):
        before.setattr(equilibration, "is_inherited_call", lambda: True)
        before.setattr(CheckpointFolder, "commit", commit_as_before)
        before.setattr("phoenix.linalg._lu.factorization.progress", stop_half_way)
        Simulation(2, **settings).run(main)
    # The second job resumes a checkpoint that the first has written.
    for churn in True, False:
        job = Simulation(3, churn=churn, seed=seed, resume=True, **settings)
        solutions, names = job.run(main)
        assert bool(job.joins) == churn
        assert " ".join(names[1:]) == "lu_factor lu_solve matrix_range lu_factor lu_solve"
        for solution in solutions:
            assert_accurate(solution, x)
