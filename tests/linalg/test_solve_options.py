"""SciPy's options of `solve` and `lu_solve`, and `inv` and `slogdet`."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import phoenix
from phoenix.linalg import LAYOUTS, Matrix, cho_factor, inv, lu_factor, lu_solve, slogdet, solve
from phoenix.testing._simulation import Simulation
from tests.linalg.hard_systems import assert_accurate, sound, spread
from tests.support.matrices import BOTH_KINDS, DTYPES, on_matrix, sample

pytestmark = pytest.mark.filterwarnings("error")

STRUCTURES = ["gen", "sym", "her", "pos", "diagonal", "tridiagonal", "banded"]
STRUCTURES += ["lower triangular", "upper triangular"]


def dominant(n, dtype):
    """A matrix of which every part that a structure reads is well conditioned."""
    return (sample((n, n), dtype) + 4 * n * np.eye(n)).astype(dtype)


def assert_same_determinant(found, a):
    sign, logarithm = np.linalg.slogdet(a)
    assert (found.sign.dtype, found.logabsdet.dtype) == (sign.dtype, logarithm.dtype)
    tolerance = 2000 * float(np.finfo(a.dtype).eps)
    assert found == pytest.approx((sign, logarithm), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("assume_a", STRUCTURES)
@pytest.mark.parametrize(
    ("dtype", "options"), [("D", {"lower": True}), ("D", {}), ("f", {"transposed": True})]
)
def test_each_structure_reads_what_scipy_reads(assume_a, dtype, options):
    a, b = dominant(7, dtype), sample((7,), dtype, 1)
    if assume_a == "pos":
        np.fill_diagonal(a, a.diagonal().real)

    async def use(matrix):
        x = await solve(matrix, b, assume_a=assume_a, **options)
        assert np.array_equal(await matrix.to_numpy(), a)
        return x

    expected = scipy.linalg.solve(a, b, assume_a=assume_a, **options)
    found = on_matrix(use, a, simulation=Simulation(2), block=3, layout=BOTH_KINDS[dtype == "D"])
    assert_accurate(found, expected)


@pytest.mark.parametrize("assume_a", ["sym", "her", "pos", "upper triangular", "tridiagonal"])
def test_the_part_that_is_not_read_may_hold_anything(assume_a):
    a = dominant(5, float)
    expected = scipy.linalg.solve(a, np.ones(5), assume_a=assume_a)
    a[4, 0] = np.nan

    async def use(matrix):
        x = await solve(matrix, np.ones(5), True, assume_a=assume_a)
        with pytest.raises(phoenix.UsageError, match="overwritten"):
            await matrix.to_numpy()
        return x

    assert_accurate(on_matrix(use, a, simulation=Simulation(1), block=2), expected)


@pytest.mark.parametrize("lower", [True, False])
def test_an_ill_conditioned_triangle_warns(lower):
    a = 2 * np.eye(56) - 1
    name = "lower triangular" if lower else "upper triangular"
    with pytest.warns(scipy.linalg.LinAlgWarning, match="Ill-conditioned"):
        on_matrix(lambda matrix: solve(matrix, np.ones(56), assume_a=name), a, block=32)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"assume_a": "hpd"}, ValueError, "'hpd' is not a matrix structure; choose 'general'"),
        ({"precision": "half"}, ValueError, "'full' or 'mixed'"),
        ({"precision": "mixed", "assume_a": "pos"}, ValueError, "leave out one"),
        ({"transposed": True, "assume_a": "pos"}, NotImplementedError, r"a\.conj\(\)"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        on_matrix(lambda a: solve(a, np.ones(2), **options), np.eye(2, dtype=complex))


@pytest.mark.parametrize("trans", [3, "T", None, 1.0])
def test_a_bad_trans_is_named(trans):
    async def use(a):
        await lu_solve(await lu_factor(a), np.ones(2), trans)

    with pytest.raises(ValueError, match="trans must be 0, 1"):
        on_matrix(use, np.eye(2), simulation=Simulation(1))


def check_against_scipy(n, dtype, kind, trans, simulation, **options):
    a, b = sound(n, dtype), sample((n, 3), dtype)

    async def use(matrix):
        factors = await lu_factor(matrix)
        x = await lu_solve(factors, await spread(b, kind), trans)
        x = await x.to_numpy() if kind == "matrix" else x
        assert_accurate(x, scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans))
        assert_same_determinant(await slogdet(factors), a)
        assert_same_determinant(await slogdet(matrix), a)
        inverse = await inv(matrix)
        assert inverse.layout == matrix.layout
        return inverse

    assert_accurate(on_matrix(use, a, simulation=simulation, **options), scipy.linalg.inv(a))


@settings(max_examples=10, deadline=None)
@given(
    n=st.integers(1, 12),
    dtype=st.sampled_from(DTYPES),
    kind=st.sampled_from(["array", "matrix"]),
    trans=st.integers(0, 2),
    peers=st.integers(1, 3),
    block=st.integers(3, 7),
    layout=st.sampled_from(LAYOUTS),
)
def test_transposed_solves_inverses_and_determinants(peers, **case):
    check_against_scipy(simulation=Simulation(peers), **case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_the_same_under_churn(seed):
    job = Simulation(3, churn=True, seed=seed)
    check_against_scipy(
        17, DTYPES[seed % 4], "matrix", seed % 3, job, block=4, layout=LAYOUTS[seed]
    )
    assert job.moves


def test_every_function_takes_expressions_and_leaves_their_operands():
    a, b = sound(6, complex), sample((6, 2), complex)

    async def use(matrix):
        sides = await Matrix.from_numpy(b)
        x = await solve(matrix.T, 2 * sides, True, overwrite_b=True)
        assert_accurate(await x.to_numpy(), np.linalg.solve(a.T, 2 * b))
        x = await lu_solve(await lu_factor(-matrix, True), sides.conj())
        assert_accurate(await x.to_numpy(), np.linalg.solve(-a, b.conj()))
        assert_accurate(await solve(matrix, b, transposed=True), np.linalg.solve(a.T, b))
        assert_accurate(await (await inv(2 * matrix, True)).to_numpy(), np.linalg.inv(2 * a))
        assert_same_determinant(await slogdet(3 * matrix, overwrite_a=True), 3 * a)
        return await solve(matrix, matrix[:, :2], True)

    assert_accurate(on_matrix(use, a, block=4), np.eye(6, 2, dtype=complex))


@pytest.mark.parametrize(("dtype", "lower"), [("f", True), ("D", False)])
def test_the_determinant_and_inverse_of_a_positive_definite_matrix(dtype, lower):
    root = sound(9, dtype)
    a = root @ root.conj().T

    async def use(matrix):
        found = await slogdet(await cho_factor(matrix, lower))
        assert found.sign == 1
        assert_same_determinant(found, a)
        return await inv(matrix, assume_a="pos", lower=lower)

    assert_accurate(on_matrix(use, a, block=4, layout="cyclic-2d"), np.linalg.inv(a))


@pytest.mark.parametrize("dtype", ["f", "D"])
def test_a_singular_matrix_has_a_determinant_and_no_inverse(dtype):
    a = np.ones((5, 5), dtype)
    found = on_matrix(slogdet, a, block=2)
    assert found == (0, -np.inf) and found.sign.dtype == a.dtype
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        on_matrix(inv, a, block=2)


@pytest.mark.parametrize("size", [1e-310, 1e308])
def test_a_determinant_far_out_of_range(size):
    a = np.array([[1, 1], [1, -1]]) * size
    assert on_matrix(slogdet, a) == pytest.approx((-1, np.log(2) + 2 * np.log(size)), rel=1e-14)


@pytest.mark.parametrize("function", [inv, slogdet])
def test_bad_matrices_are_named(function):
    with pytest.raises(ValueError, match="square"):
        on_matrix(function, np.ones((2, 3)))
    with pytest.raises(ValueError, match="NaNs"):
        on_matrix(function, [[1, np.nan], [0, 1]])
    with pytest.raises(TypeError, match="from_numpy"):
        Simulation(1).run(function, np.eye(2))
