"""`qr` against SciPy, under churn and crashes."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import phoenix
from phoenix import _limits
from phoenix._api.store import held_entries, store_names
from phoenix.errors import UsageError
from phoenix.linalg import LAYOUTS, Matrix, _memory_check, matmul, qr
from phoenix.linalg._qr.factorization import QRFactorization
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, DTYPES, assert_close, on_matrix, sample

MODES = ["full", "economic", "r"]


@pytest.fixture(autouse=True, scope="module")
def smallest_leaves():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_limits, "STRIPE_BYTES", 1)
        yield


def factors_of(array, mode="economic", simulation=None, overwrite_a=False, **options):
    async def factor(a):
        factors = await qr(a, overwrite_a, mode=mode)
        assert type(factors) is tuple
        assert all((f.block, f.layout.name) == (a.block, a.layout.name) for f in factors)
        return [await factor.to_numpy() for factor in factors]

    return on_matrix(factor, array, simulation=simulation, **{"block": 4} | options)


def assert_factors(a, factors, mode="economic"):
    """Check the shapes against SciPy, and the backward error of each column of `a`."""
    expected = scipy.linalg.qr(a, mode=mode)
    assert [(f.shape, f.dtype) for f in factors] == [(f.shape, f.dtype) for f in expected]
    r, tolerance = factors[-1], 200 * np.finfo(a.dtype).eps
    assert not np.tril(r, -1).any()
    assert not r.diagonal().imag.any() and (r.diagonal().real >= 0).all()
    sizes = np.where(a.any(0), abs(a).max(0), 1)
    a, r = a / sizes, r / sizes
    if mode == "r":
        assert abs(r.conj().T @ r - a.conj().T @ a).max() <= tolerance * len(a)
    else:
        q = factors[0]
        assert abs(q.conj().T @ q - np.eye(q.shape[1])).max() <= tolerance
        assert abs(q @ r - a).max() <= tolerance


@settings(max_examples=25, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 6)),
    is_flipped=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    mode=st.sampled_from(MODES),
    overwrite_a=st.booleans(),
    block=st.integers(3, 12),
    layout=st.sampled_from(LAYOUTS),
    peers=st.integers(1, 5),
)
def test_any_shape_block_and_layout(shape, is_flipped, dtype, mode, peers, **options):
    a = sample(shape[::-1] if is_flipped else shape, dtype)
    assert_factors(a, factors_of(a, mode, Simulation(peers), **options), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((43, 4), complex), ((9, 9), np.float32), ((5, 23), np.complex64)]
)
def test_r_is_scipys_with_a_positive_diagonal(shape, dtype, mode):
    a = sample(shape, dtype)
    factors = factors_of(a, mode, layout="cyclic-2d", block=5)
    assert_factors(a, factors, mode)
    expected = scipy.linalg.qr(a, mode=mode)[-1]
    expected[: min(shape)] *= np.sign(expected.diagonal().real)[:, None]
    assert_close(factors[-1], expected)


def test_more_columns_than_one_panel_of_reflectors():
    a = sample((300, 70), complex)
    assert_factors(a, factors_of(a, "full", block=64), "full")


def check_under_churn(seed):
    a = sample([(45, 4), (4, 30), (31, 3)][seed % 3], DTYPES[seed % 4])
    mode, job = MODES[seed % 2], Simulation(churn=True, seed=seed, flops_per_s=1e6)
    factors = factors_of(a, mode, job, seed % 5 < 2, layout=LAYOUTS[seed % 7])
    assert_factors(a, factors, mode)
    for found, undisturbed in zip(factors, factors_of(a, mode, Simulation(1)), strict=True):
        assert_close(found, undisturbed)
    return job.moves


def test_churn():
    assert sum(map(check_under_churn, range(3)))


@pytest.mark.slow
def test_many_seeds_of_churn():
    assert sum(map(check_under_churn, range(3, 24)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "mode", "layout"),
    [
        ((160, 8), "economic", "cyclic"),
        ((50, 5), "full", "cyclic-2d"),
        ((9, 160), "full", "block"),
    ],
)
def test_a_crash(crash_in, shape, mode, layout):
    a = sample(shape)

    async def main():
        matrix = await Matrix.from_numpy(a, block=8, layout=layout)
        return [await f.to_numpy() for f in await qr(matrix, overwrite_a=True, mode=mode)]

    assert_factors(a, crash_in(QRFactorization, main), mode)


@pytest.mark.parametrize(
    "a",
    [
        np.vander(np.linspace(0, 1, 130), 30),
        sample((40, 2)) @ sample((2, 6), seed=1),
        np.zeros((20, 3)),
        np.ones((3, 11)),
        sample((40, 4)) * [1e300, 1e-300, 0, 1],
        sample((3, 9), np.complex64) * np.logspace(-30, 30, 9, dtype=np.float32),
        sample((40, 3)) * np.logspace(-300, 300, 40)[:, None],
    ],
    ids=["ill-conditioned", "rank 2", "zero", "ones", "columns", "wide columns", "rows"],
)
def test_q_is_orthonormal_for_hard_and_badly_scaled_matrices(a):
    assert_factors(a, factors_of(a, block=16))


@pytest.mark.parametrize("layout", BOTH_KINDS)
@pytest.mark.parametrize(("shape", "at"), [((30, 3), (17, 2)), ((3, 30), (1, 22))])
def test_a_value_that_is_not_finite_is_located_and_nothing_leaks(shape, at, layout):
    a = sample(shape, complex)
    a[at] = complex(0, np.nan if layout == "cyclic" else -np.inf)

    async def attempt(matrix):
        with pytest.raises(ValueError, match=rf"a must not .* row {at[0]}, column {at[1]}\b"):
            await qr(matrix, check_finite=False)
        return sum(bool(held_entries(name)) for name in store_names())

    assert on_matrix(attempt, a, simulation=Simulation(1), block=4, layout=layout) == 1


def test_an_r_that_overflows_is_an_error():
    with pytest.raises(np.linalg.LinAlgError, match="column 1 of R overflows float64"):
        factors_of(np.ones((20, 2)) * [1, 1e308])


def test_a_is_unchanged_unless_it_may_be_overwritten():
    array = sample((20, 3))

    async def factor_twice(a):
        await qr(a, mode="economic")
        assert np.array_equal(await a.to_numpy(), array)
        q, _ = await qr(a, overwrite_a=True, mode="economic")
        assert q._tiles is a._tiles
        with pytest.raises(UsageError, match="overwritten by its QR factors"):
            await a.to_numpy()

    on_matrix(factor_twice, array)


def test_the_factors_can_be_the_state_of_steps():
    array = sample((20, 3))

    async def main():
        state = {"a": await Matrix.from_numpy(array, block=8)}
        async for _ in phoenix.steps(range(4), state):
            state["q"], state["r"] = await qr(state["a"], mode="economic")
            state["a"] = await matmul(state["q"], state["r"])
        return [await state[name].to_numpy() for name in "qr"]

    job = Simulation(churn=True, flops_per_s=1e6)
    assert_factors(array, job.run(main))
    assert job.joins


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "raw"}, 'mode="raw" is not supported'),
        ({"mode": "reduced"}, 'must be "full", "economic" or "r", not \'reduced\''),
        ({"pivoting": True}, "pivoting=True is not supported"),
    ],
)
def test_unsupported_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        on_matrix(lambda a: qr(a, **options), np.eye(2))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3000, 1), 'full Q of 3000 x 3000 .* mode="economic"'), ((700, 700), "one peer's working")],
)
def test_what_cannot_fit_is_refused_and_a_survives(monkeypatch, shape, message):
    monkeypatch.setattr(_memory_check, "free_bytes", lambda: 20 * _limits.MIB)

    async def main():
        a = await Matrix.random(shape, block=1024)
        with pytest.raises(MemoryError, match=message):
            await qr(a, overwrite_a=True)
        return (await a.to_numpy()).shape

    assert Simulation(2).run(main) == shape
