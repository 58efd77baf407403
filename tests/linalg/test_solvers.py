import re

import numpy as np
import pytest
import scipy.linalg

import phoenix
from phoenix._runtime.current import PEER
from phoenix.linalg import LAYOUTS, Matrix, hpl_residual, lu_factor, lu_solve, solve
from phoenix.linalg._lu.many_bands import ManyBandLU
from phoenix.testing._simulation import Simulation
from tests.linalg.hard_systems import count_flops, wilkinson, with_condition
from tests.support.matrices import BOTH_KINDS, DTYPES, assert_close, on_matrix, sample

pytestmark = pytest.mark.filterwarnings("error")
both_kinds = pytest.mark.parametrize("layout", BOTH_KINDS)


@both_kinds
@pytest.mark.parametrize(
    ("n", "block", "peers"), [(1, 1, 1), (7, 3, 2), (2, 64, 8), (2, 1, 8), (9, 1, 5), (40, 8, 1)]
)
def test_any_size_block_and_number_of_peers(layout, n, block, peers):
    a, b = sample((n, n)), sample((n,), seed=1)
    x = on_matrix(solve, a, b, simulation=Simulation(peers), block=block, layout=layout)
    assert_close(x, scipy.linalg.solve(a, b))


@both_kinds
@pytest.mark.parametrize(("a_dtype", "b_dtype"), ["ff", "FF", "DD", "fd", "df", "dD", "Fd"])
def test_dtypes_combine_as_in_numpy(layout, a_dtype, b_dtype):
    a, b = sample((14, 14), a_dtype), sample((14, 3), b_dtype, 1)
    assert_close(on_matrix(solve, a, b, block=4, layout=layout), np.linalg.solve(a, b))


@both_kinds
def test_factors_serve_many_solves_and_leave_the_matrix_alone(layout):
    array, many = sample((10, 10)), sample((10, 31), seed=1)

    async def use(a):
        factors = await lu_factor(a)
        assert_close(await lu_solve(factors, many), np.linalg.solve(array, many))
        assert_close(await lu_solve(factors, list(range(10))), np.linalg.solve(array, range(10)))
        assert (await lu_solve(factors, np.zeros((10, 0)))).shape == (10, 0)
        b = await Matrix.from_numpy(many, block=2, layout="hilbert")
        x = await lu_solve(factors, b)
        assert x.layout == b.layout
        assert_close(await x.to_numpy(), np.linalg.solve(array, many))
        await factors.free()
        with pytest.raises(phoenix.UsageError, match="freed"):
            await lu_solve(factors, many)
        return a

    assert (on_matrix(use, array, block=3, layout=layout) == array).all()


def test_an_overwritten_matrix_cannot_be_used_by_mistake():
    async def use(a):
        await lu_factor(a, overwrite_a=True)
        await a.to_numpy()

    with pytest.raises(phoenix.UsageError, match="overwritten"):
        on_matrix(use, np.eye(3))


@pytest.fixture
def uncounted_tournaments(monkeypatch):
    """The work of a tournament depends on how many peers share the panel, so leave it out."""
    for name in ("offer_candidates", "choose_pivots", "finish_panel"):
        count_flops(monkeypatch, ManyBandLU, name, None)


def check_under_churn(layout, seed):
    dtype, n = DTYPES[seed % 4], 24 + seed % 17
    a, b = (
        sample((n, n), dtype, seed) + np.eye(n, dtype=dtype)[::-1] * 20,
        sample((n, 1 + seed % 7), dtype),
    )
    calm, stormy = Simulation(1), Simulation(2 + seed % 4, churn=True, seed=seed)
    for simulation in (calm, stormy):
        x = on_matrix(solve, a, b, seed % 2 == 0, simulation=simulation, block=4, layout=layout)
        assert_close(x, np.linalg.solve(a, b))
    assert sum(stormy.work.values()) == pytest.approx(sum(calm.work.values()), rel=1e-9)
    return stormy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_churn_changes_neither_the_answer_nor_the_work_done(uncounted_tournaments, layout):
    assert check_under_churn(layout, seed=LAYOUTS.index(layout)).moves


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_seeds_of_churn(uncounted_tournaments, layout):
    runs = [check_under_churn(layout, seed) for seed in range(10, 40)]
    assert sum(run.joins for run in runs) and sum(run.leaves for run in runs)


@both_kinds
@pytest.mark.parametrize(
    "a",
    [
        np.eye(24)[::-1],
        np.roll(np.eye(24), 5, axis=0),
        sample((24, 24)) * (1 - np.eye(24)) + 1e-20 * np.eye(24),
        np.kron(np.eye(6)[::-1], sample((4, 4))),
        sample((24, 24)) * np.logspace(-5, 5, 24)[:, None],
        scipy.linalg.hadamard(32),
    ],
    ids=["reversal", "shift", "tiny diagonal", "zero tiles", "graded", "ties"],
)
def test_matrices_that_need_pivoting(layout, a):
    async def residual(matrix):
        b = a @ np.arange(len(a))
        return await hpl_residual(matrix, await solve(matrix, b), b)

    assert on_matrix(residual, a, block=5, layout=layout) < 1


def test_a_tournament_is_about_as_accurate_as_partial_pivoting():
    a, b = sample((400, 400)), sample((400, 8), seed=1)
    ours = on_matrix(solve, a, b, block=32, layout="cyclic-2d")
    assert np.abs(a @ ours - b).max() < 5 * np.abs(a @ scipy.linalg.solve(a, b) - b).max()


@both_kinds
@pytest.mark.parametrize("column", [0, 5, 11])
def test_a_singular_matrix_raises_and_names_the_column(layout, column):
    a = sample((12, 12))
    a[:, column] = 0
    with pytest.raises(np.linalg.LinAlgError, match=f"singular: column {column} "):
        on_matrix(lu_factor, a, block=4, layout=layout)


@both_kinds
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_numerically_singular_matrix_warns_with_its_condition(layout, dtype):
    # This inverse is huge but computable, so the true condition is known.
    signs = np.sign(sample((56,), dtype))
    a = (np.eye(56) - np.tri(56, k=-1).T) * signs
    inverse = scipy.linalg.solve_triangular(a, np.eye(56))
    with pytest.warns(scipy.linalg.LinAlgWarning, match="Ill-conditioned") as caught:
        on_matrix(solve, a, np.ones(56), block=12, layout=layout)
    rcond = float(re.search(r"rcond=(.*)\)", str(caught[0].message))[1])
    assert rcond * np.linalg.norm(a, 1) * np.linalg.norm(inverse, 1) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_warning_starts_about_where_precision_ends(dtype):
    limit, b = 1 / np.finfo(dtype).eps, np.ones(14, dtype)
    on_matrix(solve, with_condition(limit / 50, dtype), b, block=4)
    with pytest.warns(scipy.linalg.LinAlgWarning):
        on_matrix(solve, with_condition(limit * 10, dtype), b, block=4)


@both_kinds
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_nan_and_infinity_are_found(layout, value):
    a = sample((12, 12))
    a[2, 9] = value
    with pytest.raises(ValueError, match=rf"has {value} at \[2, 9\]"):
        on_matrix(lu_factor, a, block=4, layout=layout)

    async def with_matrix(matrix):
        await solve(matrix, await Matrix.from_numpy(a))

    with pytest.raises(ValueError, match="right-hand side"):
        on_matrix(with_matrix, np.eye(12), block=4, layout=layout)


@pytest.mark.parametrize(
    ("a", "b", "error", "words"),
    [
        (np.ones((3, 4)), np.ones(3), ValueError, "square, but is 3 x 4"),
        (np.eye(3), np.ones(4), ValueError, "b has 4 rows"),
        (np.eye(3), 1.0, ValueError, "one or two dimensions"),
        (np.eye(3), [1, np.nan, 1], ValueError, "right-hand side"),
        (np.eye(3), None, TypeError, "must hold numbers"),
        (wilkinson(140, "f"), np.ones(140, "f"), np.linalg.LinAlgError, "overflow"),
    ],
)
def test_bad_systems_are_named(a, b, error, words):
    with pytest.raises(error, match=words):
        on_matrix(solve, a, b)


def test_wrong_kinds_of_argument_are_named():
    with pytest.raises(TypeError, match="from_numpy"):
        Simulation().run(solve, np.eye(2), np.ones(2))
    with pytest.raises(TypeError, match="what lu_factor gave"):
        on_matrix(lu_solve, np.eye(2), np.ones(2))


@both_kinds
@pytest.mark.parametrize("kind", ["vector", "columns", "matrix", "factors"])
def test_a_solution_that_overflows_warns_on_every_peer(layout, kind):
    b = np.ones((6, 5))
    b[:, -1] = 1e300

    async def use(a):
        if kind == "factors":
            return await lu_solve(await lu_factor(a), b)
        if kind == "matrix":
            return await solve(a, await Matrix.from_numpy(b, layout=a.layout))
        return await solve(a, b if kind == "columns" else b[:, -1])

    with pytest.warns(scipy.linalg.LinAlgWarning, match="overflowed float64") as caught:
        x = on_matrix(
            use, sample((6, 6)) * 1e-100, simulation=Simulation(3), block=2, layout=layout
        )
    assert [warning.filename for warning in caught] == [__file__] * 3
    assert not np.isfinite(x).all()


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.int8, np.float64])
def test_solve_promotes_the_matrix_and_lu_solve_cannot(form):
    array, b = sample((6, 6), np.float32), np.arange(6)

    async def use(a):
        return await solve(a, form(b)), await lu_solve(await lu_factor(a), form(b))

    promoted, single = on_matrix(use, array)
    exact = np.linalg.solve(array.astype(float), b)
    assert promoted.dtype == single.dtype == np.float64
    assert abs(promoted - exact).max() < 1e-11 < abs(single - exact).max() < 1e-3


def test_peers_whose_complex_abs_differs_make_the_same_solves(monkeypatch):
    """All elements of the inverse are nearly equal in size, so their last bits steer the search."""
    exact = np.abs

    def rounding_by_peer(values):
        moduli, peer = exact(values), PEER.get(None)
        if np.iscomplexobj(values) and peer is not None:
            moduli *= 1 + 2.0**-50 * np.random.default_rng(peer.me).integers(2, size=moduli.shape)
        return moduli

    monkeypatch.setattr(np, "abs", rounding_by_peer)
    for seed in range(6):
        v = np.exp(1j * sample((8, 1), seed=seed))
        a = np.eye(8) - (1 - 1e-13) * v * v.conj().T / 8
        x = on_matrix(solve, a, v[:, 0], simulation=Simulation(3), block=8)
        assert abs(x * 1e-13 - v[:, 0]).max() < 0.1
