"""Each reduction of reductions.c gives NumPy's bits, or leaves the step to NumPy."""

import numpy as np
import pytest

from phoenix._native import _datapath
from phoenix.mpi._data import ops
from tests.native.ranks import check_in_c, world_of

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float32", "float64"]
DTYPES = {
    "SUM": [*INTEGERS, *REALS, "complex64", "complex128"],
    **dict.fromkeys(["PROD", "MIN", "MAX"], INTEGERS + REALS),
    **dict.fromkeys(["LAND", "LOR", "LXOR"], (*INTEGERS, "bool")),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], INTEGERS),
}
CASES = [(name, dtype) for name, dtypes in DTYPES.items() for dtype in dtypes]


@pytest.fixture(scope="module")
def world():
    with world_of(2, "rings") as world:
        yield world


def unaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1)
    copy.view(np.uint8)[:] = array.view(np.uint8)
    return copy


def reducing(op, *operands):
    def call(comm):
        total = unaligned(np.zeros_like(operands[0]))
        comm.Allreduce(unaligned(operands[comm.rank]), total, op)
        return total.tobytes()

    return call


def extremes(dtype):
    """Values that overflow, underflow and change sign, but leave no doubt about the result."""
    if dtype.kind == "b":
        return np.array([0, 1, 2, 255], np.uint8).view(dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 3, low, low + 1, high // 2, high // 2 + 1, high - 1, high], dtype)
    info = np.finfo(dtype)
    values = [1, -1, 0.1, 3, info.eps, info.max, info.min, info.tiny, info.smallest_subnormal]
    values = np.array(values, info.dtype)
    return values if dtype.kind == "f" else np.stack([values, -values[::-1]], 1).view(dtype)[:, 0]


def test_these_cases_are_all_that_the_extension_has():
    dtypes = {np.dtype(code).name for code in np.typecodes["All"]}
    found = {
        (name, dtype)
        for name in DTYPES
        for dtype in dtypes
        if _datapath.find_reduction(f"{getattr(ops, name)._state.ufunc.__name__} {dtype}")
        is not None
    }
    assert found == set(CASES)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_every_pair_of_extreme_values(world, name, dtype):
    op, values = getattr(ops, name), extremes(np.dtype(dtype))
    left, right = np.repeat(values, len(values)), np.tile(values, len(values))
    left, right = np.append(left, values[:1]), np.append(right, values[1:2])  # an odd length
    with np.errstate(all="ignore"):
        expected = op._state.ufunc(left, right).astype(dtype).tobytes()
    assert check_in_c(world, reducing(op, left, right), ranks=[1])[1].result == expected


def doubtful_pairs(dtype):
    real = np.finfo(dtype).dtype
    bits = np.dtype(f"u{real.itemsize}")
    quiet, infinity = np.array([np.nan, np.inf], real).view(bits)
    one, other, signalling = np.array([quiet + 1, quiet + 2, infinity + 3], bits).view(real)
    pairs = [(one, -other), (signalling, one), (one, 1), (0.0, -0.0), (np.inf, -np.inf)]
    for pair in [*pairs, (np.inf, 0)]:
        values = np.array([real.type(each) for each in pair], real)
        yield values
        yield values[::-1]


@pytest.mark.parametrize("count", [1, 19, pytest.param(1027, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[1][0] in "fc"])
def test_nans_infinities_and_zeros_of_either_sign(world, name, dtype, count):
    """Which of two NaNs survives depends on the order of an instruction's operands."""
    reals = count * (2 if dtype.startswith("complex") else 1)
    for pair in doubtful_pairs(dtype):
        operands = (np.repeat(pair[i : i + 1], reals).view(dtype) for i in (0, 1))
        call = reducing(getattr(ops, name), *operands)
        expected = world.run(call)
        for _ in range(2):
            assert world.replay(call, 0, expected).result == expected[0].result, pair
        assert world.ranks[0].spy.done or world.ranks[0].spy.handed_over == [(1, 1)]
