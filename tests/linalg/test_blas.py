import ctypes
import importlib.util
import sys

import numpy as np
import pytest
import scipy.linalg

from phoenix import InternalError
from phoenix.linalg import _blas as blas
from tests.support.matrices import DTYPES, assert_close, sample


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize("adjoint", [False, True])
def test_a_product_changes_only_its_block(dtype, columns, adjoint):
    whole = np.asfortranarray(sample((9, 8), dtype))
    a, b = sample((4, 3), dtype, 1), sample((3, columns), np.float32, 2)
    expected = whole.copy()
    expected[2:6, 1 : 1 + columns] -= a @ b
    blas.add_product(
        whole[2:6, 1 : 1 + columns], a.conj().T if adjoint else a, b, -1, adjoint=adjoint
    )
    assert_close(whole, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_factor_agrees_with_scipy(dtype):
    a = np.asfortranarray(sample((9, 9), dtype))
    factors, swaps = scipy.linalg.lu_factor(a[2:, 2:])
    assert blas.factor(a[2:, 2:]).tolist() == swaps.tolist()
    assert_close(a[2:, 2:], factors)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [5, 33, 200, 256])
@pytest.mark.parametrize("is_hostile", [False, True])
def test_solving_with_l_is_as_accurate_as_substituting(dtype, order, is_hostile):
    lu = np.asfortranarray(sample((2 * order, order), dtype))
    blas.factor(lu)
    if is_hostile:  # pivoting allows it, and its inverse grows exponentially
        lu[:20, :20] = -0.9
    lower = np.tril(lu[:order], -1) + np.eye(order, dtype=dtype)
    b = lower @ sample((order, 150), dtype, 1)
    fast, plain = b.copy("F"), b.copy("F")
    blas.solve_lower_wide(lu[:order], fast)
    blas.solve_triangle(lower, plain, lower=True)
    assert np.linalg.norm(lower @ fast - b) < 4 * np.linalg.norm(lower @ plain - b) + (
        np.finfo(dtype).eps * np.linalg.norm(b)
    )


def test_swaps_can_be_undone():
    a = np.asfortranarray(sample((5, 3)))
    before, swaps = a.copy(), np.array([3, 3])
    blas.swap_rows(a, swaps)
    assert (a == before[[3, 0, 2, 1, 4]]).all()
    blas.swap_rows(a, swaps, undo=True)
    assert (a == before).all()


def test_what_would_corrupt_memory_is_refused():
    square = np.zeros((3, 3), order="F")
    with pytest.raises(ValueError, match="does not fit"):
        blas.add_product(square, square, np.zeros((4, 3)), 1)
    with pytest.raises(ValueError, match="does not fit"):
        blas.solve_triangle(np.eye(2), square, lower=True)
    with pytest.raises(ValueError, match="does not fit"):
        blas.solve_lower_wide(np.eye(40), np.zeros((50, 50), order="F"))
    with pytest.raises(ValueError, match="strides"):
        blas.factor(np.zeros((3, 3)))


@pytest.mark.parametrize("shape", [(3, 4), (2000, 40)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("order", "CF")
def test_column_sums(shape, dtype, order):
    a = sample(shape, dtype).copy(order)
    assert_close(blas.column_sums(a), np.abs(a).sum(0))


@pytest.mark.parametrize("value", [0.5, 2.0**126])
def test_column_sums_of_single_precision_do_not_overflow(value):
    assert blas.column_sums(np.full((512, 2), value, "f", order="F")).tolist() == [512 * value] * 2


@pytest.mark.parametrize(
    ("build", "integer"),
    [
        ({}, ctypes.c_int32),
        ({"has ilp64": True, "cython blas ilp64": False}, ctypes.c_int32),
        ({"has ilp64": True, "cython blas ilp64": True}, ctypes.c_int64),
    ],
)
def test_integers_are_as_wide_as_scipy_exports_them(build, integer, monkeypatch):
    monkeypatch.setattr(scipy, "show_config", lambda mode: {"Build Dependencies": {"blas": build}})
    for name in "phoenix.linalg._bindings", blas.__name__:
        spec = importlib.util.find_spec(name)
        spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, name, fresh)
    seen = []

    def getrf(rows, columns, a, leading, swaps, status):
        seen.extend([rows, columns, leading, bytes(status._obj)])
        (integer * 2).from_address(swaps)[:] = 3, 2

    def laswp(columns, a, leading, first, last, swaps, step):
        seen.extend([last, step, *map(bytes, map(integer, (integer * 2).from_address(swaps)))])

    fresh.routine = lambda name, code: {"getrf": getrf, "laswp": laswp}[name]
    swaps = fresh.factor(a := np.zeros((3, 2), order="F"))
    assert swaps.tolist() == [2, 1] and swaps.dtype == np.intc
    fresh.swap_rows(a, swaps, undo=True)
    assert seen == [bytes(integer(value)) for value in (3, 2, 3, 0, 2, -1, 3, 2)]


def test_an_argument_that_lapack_rejects_is_an_error(monkeypatch):
    def getrf(*arguments):
        arguments[-1]._obj.value = -4

    monkeypatch.setattr(blas, "routine", lambda name, code: getrf)
    with pytest.raises(InternalError, match="GETRF rejected its argument 4"):
        blas.factor(np.eye(2, order="F"))
