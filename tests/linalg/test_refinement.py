"""Mixed precision, and factors that have grown: a solve refines its solution, or warns."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

import phoenix
from phoenix._api.store import store_names
from phoenix.linalg import LAYOUTS, Matrix, hpl_residual, inv, lu_factor, lu_solve, slogdet, solve
from phoenix.linalg._solvers import factors, refinement
from phoenix.testing._simulation import Simulation
from tests.linalg.hard_systems import assert_accurate, sound, spread, wilkinson, with_condition
from tests.support.matrices import BOTH_KINDS, DTYPES, on_matrix, sample
from tests.support.simulated import killing_when

pytestmark = pytest.mark.filterwarnings("error")
both_sides = pytest.mark.parametrize("kind", ["array", "matrix"])


@pytest.fixture
def work(monkeypatch):
    """Lists the dtype of each factorisation, and "round" for each residual, on every peer."""
    done, factorization_of, matmul = [], factors.factorization_of, refinement.matmul

    def noting_dtype(source, target, *rest):
        done.append(target.dtype.char)
        return factorization_of(source, target, *rest)

    def noting_round(a, x):
        done.append("round")
        return matmul(a, x)

    monkeypatch.setattr(factors, "factorization_of", noting_dtype)
    monkeypatch.setattr(refinement, "matmul", noting_round)
    return done


def solved(a, b, kind="array", peers=1, layout="cyclic", block=8, simulation=None, **options):
    async def use(matrix):
        return await solve(matrix, await spread(b, kind), **options)

    return on_matrix(use, a, simulation=simulation or Simulation(peers), block=block, layout=layout)


@both_sides
@pytest.mark.parametrize("dtypes", ["dd", "DD", "dD", "Dd", "fd"])
def test_single_precision_factors_give_a_double_precision_solution(work, kind, dtypes):
    a, b = sound(13, dtypes[0]), sample((13, 3), dtypes[1])
    assert_accurate(solved(a, b, kind, precision="mixed"), np.linalg.solve(a, b))
    assert set(work) == {"F" if dtypes[0] == "D" else "f", "round"}


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(
    n=st.integers(1, 20),
    width=st.integers(1, 18),
    block=st.integers(3, 9),
    layout=st.sampled_from(LAYOUTS),
    peers=st.integers(1, 4),
    dtype=st.sampled_from(DTYPES),
    kind=st.sampled_from(["array", "matrix"]),
    transposed=st.booleans(),
    overwrite_a=st.booleans(),
)
def test_any_system_in_mixed_precision(n, width, dtype, transposed, **options):
    a, x = sound(n, dtype), sample((n, width), dtype)
    b = (a.T if transposed else a) @ x
    assert_accurate(solved(a, b, precision="mixed", transposed=transposed, **options), x)


def test_a_random_system_passes_hpls_test_in_a_few_rounds(work):
    async def main():
        a, b = await Matrix.random((600, 600)), sample((600,))
        return await hpl_residual(a, await solve(a, b, precision="mixed"), b)

    assert Simulation(1).run(main) < 1
    assert "d" not in work and work.count("round") <= 5


def test_columns_beyond_the_range_of_single_precision_are_refined_too(work):
    a, x = sound(9), sample((9, 3)) * [1e-250, 0, 1e250]
    assert_accurate(solved(a * 1e-45, a * 1e-45 @ x, precision="mixed"), x)
    assert "d" not in work


@both_sides
@pytest.mark.parametrize(
    "a", [with_condition(1e12, float, 40), np.array([[1, 1], [1, 1 + 1e-10]])], ids=["slow", "zero"]
)
def test_it_soon_falls_back_to_double_precision(work, kind, a):
    b = sample((len(a), 1))
    x = solved(a, b, kind, precision="mixed", overwrite_a=True)
    assert work[0] == "f" and work[-1] == "d" and work.count("round") <= 5
    assert np.array_equal(x, solved(a, b, kind))


def test_it_falls_back_if_the_single_precision_factors_overflow(work):
    a = wilkinson(140)
    with pytest.warns(LinAlgWarning, match="grew"):
        solved(a, sample((140,)), block=64, precision="mixed", overwrite_a=True)
    assert work == ["f", "d"]


@both_sides
@pytest.mark.parametrize(
    "a", [with_condition(1e18, float), np.eye(56) - np.tri(56, k=-1).T], ids=["dense", "exact"]
)
def test_mixed_precision_warns_of_ill_conditioning_even_if_b_is_easy(kind, a):
    with pytest.warns(LinAlgWarning, match="Ill-conditioned"):
        solved(a, a[:, :1], kind, block=32, precision="mixed")


def test_mixed_precision_raises_as_full_precision_does():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solved(np.ones((3, 3)), np.ones(3), precision="mixed")
    with pytest.raises(ValueError, match="right-hand side"):
        solved(np.eye(3), np.full(3, np.inf), "matrix", precision="mixed")


@pytest.mark.parametrize("condition", [10, 1e12])
def test_no_temporary_outlives_a_solve(condition):
    async def use(a):
        b = await spread(np.ones((14, 3)), "matrix")
        x = await solve(a, b, True, precision="mixed", transposed=True, overwrite_b=True)
        for gone in (a, b):
            with pytest.raises(phoenix.UsageError, match="overwritten"):
                await gone.to_numpy()
        return [name for name in store_names() if name != x._tiles.name]

    assert on_matrix(use, with_condition(condition, float) * 1e200, simulation=Simulation(1)) == []


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("array", "cyclic-2d"), pytest.param("matrix", "cyclic", marks=pytest.mark.slow)],
)
def test_mixed_precision_under_churn(kind, layout):
    a, x = sound(16) * np.logspace(-90, 90, 16)[:, None], sample((16, 3))
    job = Simulation(3, churn=True, seed=3)
    assert_accurate(solved(a, a @ x, kind, 3, layout, 4, job, precision="mixed"), x)
    assert job.moves


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rounds"), [("array", 4), ("matrix", 13)])
def test_a_crash_during_refinement(work, kind, rounds):
    a, x = sound(24), sample((24, 3))
    job = killing_when(
        lambda: work.count("round") > rounds, flops_per_s=1e6, checkpoint_every_s=1e-3
    )
    found = solved(a, a @ x, kind, simulation=job, precision="mixed", overwrite_a=True)
    assert_accurate(found, x)
    assert job.recoveries == 1 and "d" not in work


@pytest.mark.parametrize(
    ("dtype", "n", "kind", "layout"),
    [
        ("d", 60, "array", "cyclic"),
        ("d", 40, "array", "cyclic-2d"),
        ("D", 30, "matrix", "cyclic"),
        ("f", 20, "array", "cyclic"),
    ],
)
def test_growth_is_refined_away(dtype, n, kind, layout):
    a, x = wilkinson(n, dtype), sample((n, 2), dtype)
    assert_accurate(solved(a, a @ x, kind, 2, layout), x, ulps=500)


def test_growth_is_refined_away_for_a_transpose_an_expression_and_an_inverse():
    a, x = wilkinson(40) * (1 + sample((40, 40)) * np.tri(40, k=-1) / 1e3), sample((40,))
    a[np.tril_indices(40, -1)] *= 0.99

    async def use(matrix):
        assert_accurate(await solve(matrix, a.T @ x, transposed=True), x)
        assert_accurate(await solve(2 * matrix, 2 * a @ x), x)
        assert_accurate(await (await inv(matrix)).to_numpy() @ a, np.eye(40))
        assert_accurate(await (await inv(+matrix)).to_numpy() @ a, np.eye(40))

    on_matrix(use, a, simulation=Simulation(1), block=16)


async def second_solve(a):
    factored = await lu_factor(a)
    with pytest.warns(LinAlgWarning):
        await lu_solve(factored, np.ones(60))
    await lu_solve(factored, np.ones(60))


@pytest.mark.parametrize(
    "use",
    [lambda a: solve(a, np.ones(60), True), second_solve, lambda a: inv(a, True), slogdet],
    ids=["solve", "lu_solve", "inv", "slogdet"],
)
def test_growth_warns_where_nothing_can_be_refined(use):
    with pytest.warns(LinAlgWarning, match="factors grew") as caught:
        on_matrix(use, wilkinson(60), simulation=Simulation(1), block=32)
    assert len(caught) == 1


def test_growth_that_refinement_cannot_mend_warns_and_the_advice_works():
    a, x = wilkinson(200), sample((200,))
    with pytest.warns(LinAlgWarning, match="lstsq"):
        solved(a, a @ x, block=64)
    assert_accurate(on_matrix(phoenix.linalg.lstsq, a, a @ x, simulation=Simulation(1))[0], x)


@pytest.mark.parametrize("layout", BOTH_KINDS)
@pytest.mark.parametrize("n", [2, 3, 10, 300])
def test_a_random_matrix_is_not_refined(work, layout, n):
    for dtype in "fD":
        solved(sample((n, n), dtype), np.ones(n, dtype), layout=layout, block=64)
    assert work == ["f", "D"]
