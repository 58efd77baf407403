"""Sums, norms and diagonals."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix import linalg
from phoenix.linalg import LAYOUTS, Matrix, diagonal, eye, norm
from phoenix.linalg._expressions import kernel
from phoenix.linalg._tree_reduction import TreeReduction
from phoenix.testing._simulation import Simulation
from tests.support.matrices import DTYPES, on_matrix, sample

VECTOR_ORDERS = [None, 0, 1, 2, 3, 0.5, -1, -2.5, np.inf, -np.inf]
MATRIX_ORDERS = [None, "fro", 1, -1, np.inf, -np.inf]
NORMS = st.tuples(st.sampled_from(VECTOR_ORDERS), st.sampled_from([0, 1, -1, (0,)])) | st.tuples(
    st.sampled_from(MATRIX_ORDERS), st.sampled_from([None, (0, 1), (1, 0)])
)
FORMS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: (2 * a - np.arange(a.shape[1], dtype=np.float32)).T,
    lambda a: a[::-2, ::3],
    lambda a: a.T[::2, ::-1],
]


def check_against_scipy(data, churn):
    shape = data.draw(st.tuples(st.integers(1, 12), st.integers(1, 12)))
    array, form = (
        sample(shape, data.draw(st.sampled_from(DTYPES))),
        data.draw(st.sampled_from(FORMS)),
    )
    norms, keepdims = data.draw(st.lists(NORMS, min_size=3, max_size=3)), data.draw(st.booleans())
    axis, offset = (
        data.draw(st.sampled_from([None, 0, 1, -2, (1, 0)])),
        data.draw(st.integers(-5, 5)),
    )

    async def use(a):
        found = [await norm(form(a), *each, keepdims) for each in norms]
        found.append(await linalg.sum(form(a), axis, keepdims=keepdims))
        return [*found, await diagonal(form(a), offset)]

    expected = [scipy.linalg.norm(form(array), *each, keepdims) for each in norms]
    expected += [form(array).sum(axis, keepdims=keepdims), form(array).diagonal(offset)]
    job = Simulation(data.draw(st.integers(1, 4)), churn=churn, seed=data.draw(st.integers(0, 99)))
    block, layout = data.draw(st.integers(1, 6)), data.draw(st.sampled_from(LAYOUTS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_PIECE_ROWS", 3)
        patch.setattr(kernel, "_PIECE_ELEMENTS", 6)
        results = on_matrix(use, array, simulation=job, block=block, layout=layout)
    tolerance = 1000 * np.finfo(array.dtype).eps
    for found, wanted in zip(results, expected, strict=True):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
    assert [each.dtype for each in results] == [array.real.dtype] * 3 + [array.dtype] * 2


@settings(max_examples=15)
@given(st.data())
def test_against_scipy(data):
    check_against_scipy(data, churn=False)


@pytest.mark.slow
@settings(max_examples=50)
@given(st.data())
def test_against_scipy_under_churn(data):
    check_against_scipy(data, churn=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(float, 1e300), (complex, 1e-300), (np.complex64, 1e30), (np.float32, 1e-30)],
)
def test_huge_and_tiny_elements_neither_overflow_nor_underflow(dtype, scale):
    array, cases = sample((5, 4), dtype), [(None, None), (2, 0), (5, 1), (-3, 1), (1, None)]
    array[:2, :2] = 0

    async def use(a):
        return [await norm(a, *case) for case in cases]

    for found, case in zip(on_matrix(use, array * scale, block=2), cases, strict=True):
        with np.errstate(divide="ignore"):
            np.testing.assert_allclose(found / scale, np.linalg.norm(array, *case), rtol=1e-4)


@pytest.mark.parametrize("size", [1e100, 1e-100])
def test_scaled_and_unscaled_sums_of_squares_are_combined(size):
    """One element is within the range that needs no scaling, and the other is outside it."""
    assert on_matrix(norm, np.array([[0.75, 1.8]]) * size, block=1) / size == pytest.approx(1.95)


def test_infinities_and_nans():
    array = np.array([[np.inf, 1, 0, np.inf], [1, np.nan, 0, -np.inf]]).T

    async def use(a):
        with pytest.raises(ValueError, match="infs or NaNs"):
            await norm(a)
        rows = await norm(a, axis=1, check_finite=False)
        return [*rows, await norm(a, np.inf, check_finite=False), await np.isnan(a).sum()]

    found = on_matrix(use, array, block=1)
    np.testing.assert_equal(found, [np.inf, np.nan, 0, np.inf, np.nan, 1])


def test_sums_do_not_depend_on_the_peers():
    array = sample((20, 20)) * 10.0 ** np.arange(-10, 10)

    async def use(a):
        return [await a.sum(), *await a.sum(0), *await a.sum(1), await norm(a)]

    first, *others = (
        on_matrix(use, array, simulation=job, block=5, layout="cyclic-2d")
        for job in (Simulation(1), Simulation(3), Simulation(4, churn=True))
    )
    assert all(other == first for other in others)


def test_single_precision_is_summed_in_double():
    assert on_matrix(Matrix.sum, np.float32([[1e8, 1, -1e8]])) == 1


def test_orders_and_axes_are_checked():
    async def use(a):
        for order in (2, -2, "nuc"):
            with pytest.raises(NotImplementedError, match="no SVD"):
                await norm(a, order)
            assert await norm(a[:1], order) == 5
        for arguments in [(3,), (0,), ("max",), ("fro", 0), (np.nan, 0), ([1], 0), (1, (0, -2))]:
            with pytest.raises(ValueError, match=r"norm order|axis must"):
                await norm(a, *arguments)
        with pytest.raises(np.exceptions.AxisError):
            await a.sum(2)
        with pytest.raises(TypeError, match="offset must be an integer"):
            await a.diagonal(0.5)
        with pytest.raises(TypeError, match="a must be a Matrix"):
            await norm(np.eye(2))
        return await norm(eye(400)), await eye(300, 400, 1).diagonal(1)

    size, ones = on_matrix(use, np.array([[3, 4], [1, 2]]))
    assert size == 20 and np.array_equal(ones, np.ones(300))


@pytest.mark.slow
def test_a_crash_in_mid_run(crash_in, monkeypatch):
    array, compute = sample((16, 16)), TreeReduction.compute

    def slow_compute(flow, vp):
        compute(flow, vp)
        return 500.0  # flops, so that simulated time passes

    slow_compute.__name__ = "compute"
    monkeypatch.setattr(TreeReduction, "compute", slow_compute)

    async def main():
        return await norm(await Matrix.from_numpy(array, block=2, layout="cyclic-2d") - 1)

    assert crash_in(TreeReduction, main) == pytest.approx(np.linalg.norm(array - 1))
