"""Triangular solves agree with SciPy's, whether the factors or the right-hand sides travel."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

from phoenix.linalg import LAYOUTS, Matrix, solve_triangular
from phoenix.linalg._wide_solve import WideSubstitution
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, DTYPES, assert_close, on_matrix, sample


def dominant(size, dtype=np.float64):
    """A matrix whose triangles are well-conditioned, with its own diagonal or with ones."""
    return (sample((size, size), dtype) / (2 * size) + 3 * np.eye(size)).astype(dtype)


def solved(a, b, *arguments, of_a, of_b):
    """A `main` that solves for `b`, as a Matrix if `of_b` has options for one."""

    async def main():
        sides = await Matrix.from_numpy(b, **of_b) if of_b else b
        x = await solve_triangular(await Matrix.from_numpy(a, **of_a), sides, *arguments)
        return await x.to_numpy() if of_b else x

    return main


TILINGS = st.fixed_dictionaries({"block": st.integers(2, 6), "layout": st.sampled_from(LAYOUTS)})


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 21), st.integers(1, 14)),
    st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    st.tuples(st.sampled_from([0, 1, 2, "N", "T", "C"]), st.booleans(), st.booleans()),
    TILINGS,
    TILINGS | st.none(),
    st.integers(1, 3),
)
def test_the_solution_is_scipys(shape, dtypes, arguments, of_a, of_b, peers):
    _, lower, unit = arguments
    a, b = dominant(shape[0], dtypes[0]), sample(shape, dtypes[1], 1)
    expected = scipy.linalg.solve_triangular(a, b, *arguments)
    is_read = np.tri(len(a), k=-unit, dtype=bool)
    a[~(is_read if lower else is_read.T)] = np.nan
    assert_close(Simulation(peers).run(solved(a, b, *arguments, of_a=of_a, of_b=of_b)), expected)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("trans", "NTC")
def test_tiles_that_are_large_enough_to_be_halved(trans, lower):
    a, b = dominant(150, complex), sample((150, 70), complex)
    found = on_matrix(solve_triangular, a, b, trans, lower, block=131)
    assert_close(found, scipy.linalg.solve_triangular(a, b, trans, lower))


def test_a_vector_gives_a_vector_and_no_columns_give_none():
    assert on_matrix(solve_triangular, [[2, 1], [9, 4]], [4, 8]).tolist() == [1, 2]
    assert on_matrix(solve_triangular, np.eye(2), np.ones((2, 0))).shape == (2, 0)


def test_overwrite_b_frees_a_matrix():
    async def operation(a):
        b = await Matrix.from_numpy([2, 2])
        return await (await solve_triangular(a, b, overwrite_b=True)).to_numpy(), repr(b)

    x, b = on_matrix(operation, 2 * np.eye(2))
    assert x.tolist() == [[1], [1]] and "overwritten" in b


def test_the_first_zero_on_the_diagonal_is_named():
    a = np.diag([1.0, 1, 1, 0, 1, 0])
    with pytest.raises(np.linalg.LinAlgError, match=r"resolution failed at diagonal 3\b"):
        on_matrix(solve_triangular, a, np.ones(6), block=2, layout="cyclic-2d")
    assert on_matrix(solve_triangular, a, np.ones(6), 0, False, True).tolist() == [1] * 6


@pytest.mark.parametrize("of_b", [None, {"block": 1, "layout": "cyclic"}])
def test_overflow_is_warned_of_and_a_nan_in_b_refused(of_b):
    a, b = np.eye(3) * 1e-300, np.full((3, 3), 1e300)
    with pytest.warns(LinAlgWarning, match="overflowed"):
        Simulation().run(solved(a, b, of_a={}, of_b=of_b))
    with pytest.raises(ValueError, match="right-hand side must not contain"):
        Simulation().run(solved(a, b * np.nan, of_a={}, of_b=of_b))


@pytest.mark.parametrize(
    ("a", "arguments", "message"),
    [
        (np.ones((2, 3)), ([1, 1],), "must be square"),
        (np.eye(2), ([1, 1, 1],), "b has 3 rows"),
        (np.eye(2), ([1, 1], 3), "trans must be"),
        ([[1, np.inf], [0, 1]], ([1, 1],), r"has inf at \[0, 1\]"),
        ([[1, 0], [0, np.inf]], ([1, 1],), r"has inf at \[1, 1\]"),
    ],
)
def test_bad_input_is_refused(a, arguments, message):
    with pytest.raises(ValueError, match=message):
        on_matrix(solve_triangular, a, *arguments, block=1)


A, B = dominant(40), sample((40, 16))


@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_peers_come_and_go(layout):
    simulation, tiling = Simulation(3, churn=True), {"block": 4, "layout": layout}
    x = simulation.run(solved(A, B, "T", of_a=tiling, of_b=tiling))
    assert_close(x, scipy.linalg.solve_triangular(A, B, "T"))
    assert simulation.moves


@pytest.mark.slow
@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_a_wide_solve_resumes_after_a_crash(crash_in, layout):
    tiling = {"block": 4, "layout": layout}
    x = crash_in(WideSubstitution, solved(A, B, of_a=tiling, of_b=tiling))
    assert_close(x, scipy.linalg.solve_triangular(A, B))
