"""Cholesky factorisations and solves agree with SciPy's."""

import warnings

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

import phoenix
from phoenix._api.store import store_names
from phoenix.errors import UsageError
from phoenix.linalg import LAYOUTS, Matrix, cho_factor, cho_solve, cholesky, solve
from phoenix.linalg._cholesky.factorization import CholeskyFactorization
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, DTYPES, assert_close, on_matrix, sample

BOTH_TRIANGLES = pytest.mark.parametrize("lower", [False, True])


def definite(size, dtype=np.float64):
    """A positive definite matrix whose condition number is about 5."""
    root = sample((size, size), dtype)
    return (root @ root.conj().T / size + np.eye(size)).astype(dtype)


def one_triangle(a, lower):
    """`a` with NaN in the triangle that must not be read."""
    is_read = np.tri(len(a), dtype=bool)
    return np.where(is_read if lower else is_read.T, a, np.nan).astype(a.dtype)


def solve_pos(a, b, lower=False, **options):
    async def operation(matrix):
        return await solve(matrix, b, lower=lower, assume_a="pos")

    return on_matrix(operation, a, **options)


@st.composite
def tilings(draw, most_tiles=11):
    """A size, and a block and a layout for a matrix of that size."""
    block = draw(st.integers(1, 5))
    size = draw(st.integers(1, most_tiles)) * block - draw(st.integers(0, block - 1))
    return size, {"block": block, "layout": draw(st.sampled_from(LAYOUTS))}


@settings(max_examples=30)
@given(tilings(), st.sampled_from(DTYPES), st.booleans(), st.booleans(), st.integers(1, 4))
def test_the_factor_is_scipys(tiling, dtype, lower, overwrite, peers):
    size, options = tiling
    a = definite(size, dtype)
    found = on_matrix(
        cholesky, one_triangle(a, lower), lower, overwrite, simulation=Simulation(peers), **options
    )
    assert_close(found, scipy.linalg.cholesky(a, lower))
    assert not (np.triu(found, 1) if lower else np.tril(found, -1)).any()


@BOTH_TRIANGLES
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_tiles_that_are_large_enough_to_be_halved(lower, dtype):
    a, b = definite(301, dtype), sample((301, 150), dtype)

    async def operation(matrix):
        return await cho_solve(await cho_factor(matrix, lower), b)

    assert_close(on_matrix(operation, a, block=139), np.linalg.solve(a, b))


@BOTH_TRIANGLES
@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_only_a_third_of_n_cubed_flops_are_done(monkeypatch, lower, layout):
    flops, run_next = [], CholeskyFactorization._run_next

    def count(flow):
        flops.append(run_next(flow) or 0)
        return flops[-1]

    monkeypatch.setattr(CholeskyFactorization, "_run_next", count)
    on_matrix(cholesky, definite(40), lower, block=4, layout=layout)
    assert sum(flops) == pytest.approx(40**3 / 3)


def test_the_default_is_the_upper_factor_and_a_is_kept():
    a, b = definite(9, complex), sample((9,))
    a[np.diag_indices(9)] += 1j  # which is ignored

    async def main():
        matrix = await Matrix.from_numpy(a, block=2)
        c, lower = await cho_factor(matrix)
        return lower, await c.to_numpy(), await matrix.to_numpy(), await cho_solve((c, lower), b)

    lower, c, kept, x = Simulation(2).run(main)
    assert lower is False and np.array_equal(kept, a)
    assert_close(c, scipy.linalg.cholesky(a))
    assert_close(x, scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b))


def test_an_overwritten_matrix_cannot_be_used():
    async def operation(matrix):
        await cholesky(matrix, overwrite_a=True)
        await matrix.to_numpy()

    with pytest.raises(UsageError, match="overwritten by its Cholesky factor"):
        on_matrix(operation, definite(4))


@settings(max_examples=20)
@given(tilings(7), tilings(5), st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.data())
def test_solves_are_scipys(tiling, of_b, dtype, b_dtype, data):
    (size, options), (columns, b_options) = tiling, of_b
    lower, is_spread = data.draw(st.booleans()), data.draw(st.booleans())
    a, b = definite(size, dtype), sample((size, columns), b_dtype, 1)
    c = scipy.linalg.cholesky(a, lower)
    b_options["layout"] = b_options["layout"] if size < 20 else "cyclic"

    async def main():
        sides = await Matrix.from_numpy(b, **b_options) if is_spread else b
        matrix = await Matrix.from_numpy(one_triangle(a, lower), **options)
        factor = await Matrix.from_numpy(one_triangle(c, lower), **options)
        solutions = [
            await cho_solve((factor, lower), sides),
            await solve(matrix, sides, overwrite_a=True, lower=lower, assume_a="pos"),
        ]
        return [await x.to_numpy() if is_spread else x for x in solutions]

    with_factor, with_matrix = Simulation(data.draw(st.integers(1, 3))).run(main)
    assert_close(with_factor, scipy.linalg.cho_solve((c, lower), b))
    assert_close(with_matrix, scipy.linalg.solve(a, b, lower=lower, assume_a="pos"))


@BOTH_TRIANGLES
@pytest.mark.parametrize(("order", "value"), [(1, 0), (6, -1), (11, 1e-9)])
def test_the_first_leading_minor_that_is_not_definite_is_named(lower, order, value):
    a = definite(11)
    a[order - 1, order - 1] = value
    with pytest.raises(np.linalg.LinAlgError, match=f"^{order}-th leading minor"):
        on_matrix(cholesky, a, lower, block=4, layout="cyclic-2d", simulation=Simulation(2))


@BOTH_TRIANGLES
@pytest.mark.parametrize("place", [(5, 1), (5, 4)])
def test_a_nan_is_found(lower, place):
    a, (i, j) = definite(6), place if lower else place[::-1]
    a[i, j] = np.nan
    with pytest.raises(ValueError, match=rf"has nan at \[{i}, {j}\]"):
        on_matrix(cholesky, a, lower, block=2)
    with pytest.raises(np.linalg.LinAlgError, match=r"^6-th leading minor"):
        on_matrix(cholesky, a, lower, False, False, block=2)


def test_a_failed_solve_leaves_no_matrix_behind():
    async def operation(matrix):
        before = set(store_names())
        with pytest.raises(np.linalg.LinAlgError):
            await solve(matrix, np.ones(3), assume_a="pos")
        return set(store_names()) - before

    assert not on_matrix(operation, -np.eye(3))


def test_expressions_are_taken_and_their_temporaries_freed():
    a = definite(7, complex)

    async def operation(matrix):
        before = set(store_names())
        factor = await cholesky(4 * matrix)
        with pytest.raises(ValueError, match="b has 6 rows"):
            await cho_solve((factor / 2, False), matrix[1:, :])
        x = await cho_solve((factor.T.conj() / 2, True), 3 * matrix)
        return await x.to_numpy(), len(set(store_names()) - before)

    x, new_matrices = on_matrix(operation, a, block=2)
    assert_close(x, 3 * np.eye(7, dtype=complex))
    assert new_matrices == 2


def test_bad_arguments_name_their_cure():
    with pytest.raises(ValueError, match="must be square, but is 2 x 3"):
        on_matrix(cholesky, np.ones((2, 3)))
    with pytest.raises(TypeError, match=r"pass \(factor, lower\)"):
        on_matrix(cho_solve, np.eye(2), np.ones(2))
    with pytest.raises(np.linalg.LinAlgError, match="at diagonal 1"):
        on_matrix(lambda c: cho_solve((c, True), np.ones(2)), np.diag([1.0, 0]))


@BOTH_TRIANGLES
@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_ill_conditioning_is_warned_of_with_the_condition_number(lower, layout):
    scales = np.ones(9)
    scales[6] = 2.0**-30
    a = (definite(9) + 3) * scales * scales[:, None]
    with pytest.warns(LinAlgWarning, match="Ill-conditioned") as caught:
        x = solve_pos(one_triangle(a, lower), a @ (1 / scales), lower, block=2, layout=layout)
    assert_close(x * scales, np.ones(9))
    inverse = np.linalg.inv(definite(9) + 3) / scales / scales[:, None]
    rcond = float(str(caught[0].message).split("=")[1].split(")")[0])
    assert 1 / rcond == pytest.approx(np.linalg.norm(a, 1) * np.linalg.norm(inverse, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "exponent"), [("d", -1070), ("d", 1021), ("D", -1070), ("f", -146), ("f", 125)]
)
def test_tiny_or_huge_entries_are_no_ill_conditioning(dtype, exponent):
    a = 3 * np.eye(12) + 1
    x = np.resize([1.0, -1.0], 12)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = solve_pos(*(np.ldexp(each, exponent).astype(dtype) for each in (a, a @ x)), block=5)
    assert_close(found, x.astype(dtype))


def test_a_diagonal_over_the_whole_range_is_solved_with_a_warning():
    with pytest.warns(LinAlgWarning, match="Ill-conditioned"):
        x = solve_pos(np.diag([1e308, 1e-308]), np.array([1e308, 1e-308]))
    assert_close(x, np.ones(2))


@BOTH_TRIANGLES
@pytest.mark.parametrize("layout", ["cyclic", pytest.param("cyclic-2d", marks=pytest.mark.slow)])
def test_peers_come_and_go(lower, layout):
    a, b = definite(37, complex), sample((37, 9))

    async def operation(matrix):
        sides = await Matrix.from_numpy(b, block=3, layout="cyclic")
        return await solve(matrix, sides, overwrite_a=True, lower=lower, assume_a="pos")

    simulation = Simulation(3, churn=True)
    x = on_matrix(operation, a, block=3, layout=layout, simulation=simulation)
    assert_close(x, np.linalg.solve(a, b))
    assert simulation.moves


@pytest.mark.parametrize(
    ("layout", "lower", "overwrite"),
    [
        ("cyclic", False, True),
        pytest.param("cyclic", True, False, marks=pytest.mark.slow),
        pytest.param("cyclic-2d", False, False, marks=pytest.mark.slow),
        pytest.param("cyclic-2d", True, True, marks=pytest.mark.slow),
    ],
)
def test_a_factorisation_resumes_after_a_crash(crash_in, layout, lower, overwrite):
    a = definite(40)

    async def main():
        matrix = await Matrix.from_numpy(a, block=4, layout=layout)
        return await (await cholesky(matrix, lower, overwrite)).to_numpy()

    assert_close(crash_in(CholeskyFactorization, main), scipy.linalg.cholesky(a, lower))


def test_a_factor_can_be_the_state_of_a_loop():
    a = definite(6)

    async def main():
        state = {"factor": await cho_factor(await Matrix.from_numpy(a, block=2)), "x": np.ones(6)}
        async for _ in phoenix.steps(range(3), state=state):
            state["x"] = await cho_solve(state["factor"], state["x"])
        return state["x"]

    assert_close(Simulation(2, churn=True).run(main), np.linalg.solve(a @ a @ a, np.ones(6)))
