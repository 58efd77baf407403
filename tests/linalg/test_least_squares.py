"""`lstsq` against SciPy, under churn and crashes, and the bounds on its work and memory."""

import warnings
from collections import Counter

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._api.store import held_entries, store_names
from phoenix.linalg import LAYOUTS, Matrix, lstsq, qr
from phoenix.linalg._qr import householder
from phoenix.linalg._qr.least_squares import Overdetermined, Underdetermined
from phoenix.linalg._qr.sweeps import LANES_PER_PEER
from phoenix.testing._simulation import Simulation
from tests.linalg.test_qr import smallest_leaves  # noqa: F401
from tests.support.matrices import DTYPES, assert_close, on_matrix, sample

TALL, WIDE = (37, 4), (4, 37)


def conditioned(shape, dtype=float, smallest=0.25):
    """A matrix whose singular values fall from 1 to `smallest`."""
    u, s, vh = np.linalg.svd(sample(shape, dtype), full_matrices=False)
    return ((u * np.geomspace(1, smallest, len(s))) @ vh).astype(dtype)


def solving(a, b, cond=None, *, spread=False, block=4, layout="cyclic"):
    """A program that solves for `b`, which with `spread` becomes a Matrix of another layout."""

    async def main():
        matrix = await Matrix.from_numpy(a, block=block, layout=layout)
        if not spread:
            return await lstsq(matrix, b, cond)
        other = LAYOUTS[LAYOUTS.index(layout) - 3]
        x, *rest = await lstsq(matrix, await Matrix.from_numpy(b, block=5, layout=other), cond)
        assert (x.block, x.layout.name) == (5, other)
        return await x.to_numpy(), *rest

    return main


def solved(*arguments, **options):
    return Simulation(2).run(solving(*arguments, **options))


def assert_as_scipy(found, a, b, cond=None):
    x, residues, rank, s = scipy.linalg.lstsq(a, b, cond)
    assert_close(found[0], x)
    assert (type(found[1]), found[1].shape) == (type(residues), residues.shape)
    assert found[1].dtype == residues.dtype
    assert np.allclose(found[1], residues, rtol=0, atol=np.finfo(x.dtype).eps ** 0.5 * len(b))
    assert found[2] == rank
    assert_close(found[3], s)


@settings(max_examples=25, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 6)),
    is_flipped=st.booleans(),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    sides=st.sampled_from([(), (1,), (7,)]),
    spread=st.booleans(),
    block=st.integers(3, 12),
    layout=st.sampled_from(LAYOUTS),
    peers=st.integers(1, 5),
)
def test_any_shape_block_and_layout(shape, is_flipped, dtypes, sides, spread, peers, **options):
    a = conditioned(shape[::-1] if is_flipped else shape, dtypes[0])
    b = sample((len(a), *sides), dtypes[1], 1)
    main = solving(a, b, spread=spread and bool(sides), **options)
    assert_as_scipy(Simulation(peers).run(main), a, b)


@pytest.mark.parametrize("shape", [TALL, WIDE, (6, 6)])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_deficient_problem_gets_the_minimum_norm(shape, rank):
    a = sample((shape[0], rank), complex) @ sample((rank, shape[1]), complex, 1)
    b = sample((len(a),), seed=2)
    found = solved(a, b, 1e-10)
    assert found[2] == rank
    assert_as_scipy(found, a, b, 1e-10)


@pytest.mark.parametrize(("cond", "rank"), [(None, 3), (-1, 3), (0, 3), (2, 3), (0.1, 2)])
def test_cond_decides_the_rank(cond, rank):
    a, b = np.eye(9, 4, dtype=np.float32) * np.float32([1, 0.5, 1e-3, 1e-9]), np.ones(9, "f")
    found = solved(a, b, cond)
    assert found[2] == rank
    assert_as_scipy(found, a, b, cond)


def test_a_singular_value_as_small_as_rounding_error_warns_unless_cond_is_given():
    a, b = np.eye(9, 2) * [1, 1e-15], np.ones(9)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="rank of a is in doubt.* cond=4e-14"):
        assert_as_scipy(solved(a, b), a, b)
    with warnings.catch_warnings(action="error"):
        assert [solved(a, b, cond)[2] for cond in (4e-14, 1e-16)] == [1, 2]


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_the_residual_is_small_however_ill_conditioned_a_is(shape):
    a = conditioned(shape, smallest=1e-13)
    b = a @ np.ones(shape[1])
    x, _, rank, _ = solved(a, b)
    assert rank == 4 and abs(a @ x - b).max() < 1e-13


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize(
    ("dtype", "of_a", "of_b"),
    [(float, 1020, 1020), (complex, -1070, -1070), (np.float32, -145, -100), (float, 900, 0)],
)
def test_huge_and_subnormal_entries(shape, dtype, of_a, of_b):
    a, b = (np.round(2 * sample(size, dtype, len(size))) for size in (shape, shape[:1]))
    x, _, rank, _ = solved(a * 2.0**of_a, b * 2.0**of_b)
    assert rank == 4
    assert_close(x * 2.0 ** (of_a - of_b), scipy.linalg.lstsq(a, b)[0])


def test_residues_and_singular_values_are_scaled_back():
    a, b = conditioned(TALL), sample((37, 2), seed=1) * np.logspace(-3, 3, 37)[:, None]
    _, residues, _, s = solved(a * 1e-200, b * [1e100, 1e-140])
    expected = scipy.linalg.lstsq(a, b)
    assert_close(residues / [1e200, 1e-280], expected[1])
    assert_close(s * 1e200, expected[3])


@pytest.mark.parametrize(("shape", "spread"), [(TALL, False), (WIDE, True)])
def test_a_solution_that_overflows_warns(shape, spread):
    with pytest.warns(scipy.linalg.LinAlgWarning, match="overflowed"):
        solved(conditioned(shape) * 1e-300, np.full((shape[0], 1), 1e300), spread=spread)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_no_right_hand_sides(shape):
    x, residues, rank, s = solved(conditioned(shape), np.empty((shape[0], 0)))
    assert (x.shape, residues.shape, rank, s.shape) == ((shape[1], 0), (0,), 4, (4,))


@pytest.mark.parametrize(
    ("shape", "name", "at", "spread"),
    [
        (TALL, "a", (30, 1), False),
        (WIDE, "a", (1, 30), True),
        (TALL, "b", (30, 1), True),
        (WIDE, "b", (3, 0), False),
    ],
)
def test_a_value_that_is_not_finite_is_located(shape, name, at, spread):
    arrays = {"a": sample(shape), "b": sample((shape[0], 2))}
    arrays[name][at] = np.inf if spread else np.nan
    with pytest.raises(ValueError, match=rf"{name} must not .* row {at[0]}, column {at[1]}\b"):
        solved(**arrays, spread=spread)


@pytest.mark.parametrize(
    ("b", "options", "error", "message"),
    [
        ([1, 2], {}, ValueError, "a is 3 x 2, but b has 2 rows"),
        ([1, 2, 3], {"cond": "small"}, TypeError, "cond must be a real number"),
        ([1, 2, 3], {"cond": np.nan}, ValueError, "cond must not be NaN"),
        ([1, 2, 3], {"lapack_driver": "gelsy"}, ValueError, "'gelsy' is not supported"),
    ],
)
def test_bad_arguments(b, options, error, message):
    with pytest.raises(error, match=message):
        on_matrix(lambda a: lstsq(a, b, **options), np.eye(3, 2))


def test_expressions_are_computed_and_freed():
    array = conditioned(WIDE)

    async def use(a):
        x, *_ = await lstsq(a.T, 2 * a.T)
        (r,) = await qr(a.T, mode="r")
        assert sum(bool(held_entries(name)) for name in store_names()) == 3
        await qr(a.T.T, overwrite_a=True)
        return [await matrix.to_numpy() for matrix in (a, x, r)]

    a, x, r = on_matrix(use, array, simulation=Simulation(1), block=8)
    assert np.array_equal(a, array)
    assert_close(x, 2 * np.eye(4))
    assert_close(r.T @ r, array @ array.T)


@pytest.mark.parametrize("spread", [False, True])
def test_a_leaf_that_factors_differently_the_second_time_is_noticed(monkeypatch, spread):
    a, b, factor, calls = conditioned(WIDE), sample((4, 2)), householder.factor, []

    def with_other_signs(block):
        """Give the fifth block -R and -Q, as another processor might for a pivot near zero."""
        calls.append(None)
        if len(calls) == 5:
            block *= -1
        return factor(block)

    monkeypatch.setattr(householder, "factor", with_other_signs)
    assert_as_scipy(solved(a, b, spread=spread), a, b)
    assert len(calls) == 3 * 4


@pytest.mark.parametrize("peers", [3, 7])
def test_the_work_is_shared_evenly_although_one_peer_holds_the_matrix(peers):
    job = Simulation(peers)
    job.run(solving(sample((420, 3)), np.ones(420)))
    assert len(job.work) == peers
    assert max(job.work.values()) < 1.25 * sum(job.work.values()) / peers


@pytest.mark.parametrize(
    ("kind", "shape"), [(Overdetermined, (600, 3)), (Underdetermined, (3, 600))]
)
def test_few_blocks_are_in_memory_at_once(monkeypatch, kind, shape):
    counts, fetch, factor = Counter(), kind.fetch_leaf, kind.factor_leaf

    def fetching(flow, vp, leaf):
        counts["fetched"] += 1
        counts["most"] = max(counts["most"], counts["fetched"] - counts["factored"])
        return fetch(flow, vp, leaf)

    def factoring(flow, vp, leaf):
        counts["factored"] += 1
        kept = [inputs.get("leaf", b"") for inputs in flow._inputs.values()]
        assert all(isinstance(value, bytes) for value in kept)
        return factor(flow, vp, leaf)

    monkeypatch.setattr(kind, "fetch_leaf", fetching)
    monkeypatch.setattr(kind, "factor_leaf", factoring)
    solved(sample(shape), np.ones(shape[0]), block=64)
    assert counts["factored"] >= 100 and 1 < counts["most"] <= 2 * LANES_PER_PEER


def check_under_churn(seed):
    a = conditioned([TALL, WIDE][seed % 2], DTYPES[seed // 2 % 4])
    b, job = sample((len(a), 6), a.dtype), Simulation(churn=True, seed=seed, flops_per_s=1e6)
    assert_as_scipy(job.run(solving(a, b, spread=seed % 3 > 0, layout=LAYOUTS[seed % 7])), a, b)
    return job.moves


def test_churn():
    assert sum(map(check_under_churn, range(3)))


@pytest.mark.slow
def test_many_seeds_of_churn():
    assert sum(map(check_under_churn, range(3, 24)))


@pytest.mark.slow
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape"), [(Overdetermined, (240, 8)), (Underdetermined, (8, 160))]
)
def test_a_crash(crash_in, kind, shape, spread):
    a, b = conditioned(shape), sample((shape[0], 3))
    assert_as_scipy(crash_in(kind, solving(a, b, spread=spread, block=8), victim=spread), a, b)
