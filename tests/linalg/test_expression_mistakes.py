"""A misused or forgotten expression says what to do, and a properly used one says nothing."""

import contextlib
import gc
import operator
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import trio

import phoenix.testing
from phoenix.linalg import Matrix, eye, lu_factor, matmul, norm, solve
from tests.support.matrices import on_matrix
from tests.support.simulated import me

VECTOR = np.ones(3)


def warnings_of(use):
    """Run `use(a)` on one peer, and return the warnings."""

    async def main():
        await use(await Matrix.from_numpy(np.eye(3)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        phoenix.testing.run(main, peers=1)
    return caught


def doubled(a):
    return 2 * a


async def as_a_statement(a):
    2 * a + a.T


async def in_a_variable(a):
    c = a @ a
    return c.shape


async def rebound(a):
    c = a[1:]
    c = await a.T
    return c


async def from_a_function(a):
    doubled(a)


async def an_array_product(a):
    a @ VECTOR


@pytest.mark.parametrize(
    "use", [as_a_statement, in_a_variable, rebound, from_a_function, an_array_product]
)
def test_a_forgotten_expression_warns_once_at_its_line(use):
    [warning] = warnings_of(use)
    assert warning.category is RuntimeWarning
    assert "never awaited" in str(warning.message) and "`" in str(warning.message)
    builder = doubled if use is from_a_function else use
    assert (warning.filename, warning.lineno) == (__file__, builder.__code__.co_firstlineno + 1)


async def raising(a):
    c = 2 * a
    int("not a number")
    await c


async def sleeping(a):
    c = 2 * a
    await trio.sleep(10)
    await c


async def in_parts(a):
    part = a.T + 1
    fraction, _ = np.modf(part)
    await (part * fraction)[1:]
    await solve(2 * a, VECTOR)
    await norm(a - eye(3))


async def unwound(a):
    with contextlib.suppress(ValueError):
        await raising(a)
    try:
        await raising(a)
    except ValueError as error:
        str(error)
    try:
        await matmul(2 * a, int("not a number"))
    except ValueError:
        await trio.sleep(0)
    with pytest.raises(ValueError):
        await solve(2 * a, np.ones(4))
    with trio.move_on_after(1):
        await sleeping(a)
    gc.collect(0)


@pytest.mark.parametrize("use", [in_parts, unwound])
def test_no_false_alarm(use):
    assert not warnings_of(use)


def test_no_false_alarm_when_main_fails_or_recovers():
    async def main():
        a = await Matrix.from_numpy(np.eye(3))
        c = 2 * a
        for _ in range(5):
            await a.sum()
        return await c.sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(ValueError):
            on_matrix(raising, np.eye(3))
        for seed in range(3):
            assert phoenix.testing.run(main, churn=True, crashes=True, seed=seed) == 6
        gc.collect(1)
    assert not caught


REFUSED = [
    (np.asarray, TypeError, r"await a\.to_numpy"),
    (lambda a: np.linalg.solve(a, VECTOR), TypeError, r"await phoenix\.linalg\.solve"),
    (lambda a: scipy.linalg.det(a), TypeError, r"await a\.to_numpy"),
    (np.sum, TypeError, r"await a\.sum"),
    (np.add.reduce, TypeError, r"await a\.sum"),
    (lambda a: np.concatenate([a, a]), TypeError, "NumPy's concatenate"),
    (float, TypeError, r"await a\[i, j\]"),
    (list, TypeError, r"await a\[i\]"),
    (lambda a: bool(a > 0), TypeError, "no truth value"),
    (lambda a: a.T == 0, TypeError, r"np\.equal"),
    (lambda a: a != a.T, TypeError, r"np\.equal"),
    (lambda a: np.exp(a, out=a), TypeError, "`out`"),
    (lambda a: operator.iadd(np.eye(3), a), TypeError, r"`\+=`"),
    (lambda a: np.exp(a, where=True), TypeError, "not where"),
    (lambda a: operator.setitem(a, 0, 1), TypeError, "cannot be assigned"),
    (lambda a: a + np.ones(4), ValueError, r"\(3, 3\) and \(1, 4\)"),
    (lambda a: a + np.ones((1, 3, 3)), ValueError, r"shape \(1, 3, 3\)"),
    (lambda a: a[:, :1] + np.ones(0), ValueError, "at least one row"),
    (lambda a: a + "one", TypeError, "unsupported operand"),
    (lambda a: a + np.ma.ones(3), TypeError, "is masked"),
    (lambda a: a + scipy.sparse.eye(3), TypeError, "is sparse"),
    (lambda a: np.floor(1j * a), TypeError, "floor"),
    (np.frompyfunc(abs, 1, 1), TypeError, "dtype object"),
    (lambda a: (1j * a).astype(float), TypeError, r"a\.real"),
    (lambda a: a.astype(int), TypeError, "not int64"),
    (lambda a: a @ a[:2], ValueError, "3 columns, but b has 2 rows"),
    (lambda a: np.ones(2) @ a, ValueError, "2 columns, but b has 3 rows"),
    (lambda a: a @ 2, ValueError, r"use `\*`"),
    (lambda a: a @ VECTOR - VECTOR, TypeError, r"await \(a @ x\)"),
    (lambda a: VECTOR - VECTOR @ a, TypeError, r"await \(x @ a\)"),
    (lambda a: a * a[0], TypeError, r"await a\[i, j\]"),
    (lambda a: a[0].sum(), AttributeError, r"\(await a\[0\]\)\.sum"),
    (lambda a: a.T.free(), AttributeError, "`await` it"),
    (lambda a: a[3], IndexError, "index 3 is out of bounds for axis 0"),
    (lambda a: a[0, 0, 0], IndexError, "3 indices"),
    (lambda a: a[[0, 1]], IndexError, "only slices and integers"),
    (lambda a: a[a > 0], IndexError, r"np\.where"),
    (lambda a: a[True], IndexError, "not bool"),
    (lambda a: a[2:2], ValueError, "at least one row"),
    (lambda a: eye(0), ValueError, "at least 1"),
    (lambda a: eye(3, layout="round"), ValueError, "no layout"),
]


def test_misuse_says_what_to_do_and_nothing_else():
    async def use(a):
        for misuse, error, words in REFUSED:
            with pytest.raises(error, match=words):
                misuse(a)
            with pytest.raises(error, match=words):
                misuse(2 * a)

    assert not warnings_of(use)


def test_a_matrix_is_still_hashable_true_and_compared_by_identity():
    async def use(a):
        copy, expression = await (+a), 2 * a
        assert a and a == a and a != copy and len({a, copy, a, expression, expression}) == 3
        assert (np.shape(a), np.ndim(a), np.result_type(a)) == ((3, 3), 2, np.float64)
        for misuse in lambda: a * (a == 0), lambda: np.where(a != copy, a, 0):
            with pytest.raises(TypeError, match=r"np\.equal"):
                misuse()
        with pytest.raises(TypeError, match=r"a = await \(a \+ b\)"):
            a += copy
        expression += a
        return await expression

    assert np.array_equal(on_matrix(use, np.eye(3)), 3 * np.eye(3))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(Matrix.free, "freed"), (lambda a: lu_factor(a, overwrite_a=True), "overwritten")],
)
def test_an_operand_that_is_gone_is_named(spoil, words):
    async def use(a):
        before = a.T + 1
        await spoil(a)
        for attempt in (lambda: before, lambda: before @ VECTOR, before.sum, lambda: 2 * a):
            with pytest.raises(phoenix.UsageError, match=f"an operand .* it was {words}"):
                await attempt()

    on_matrix(use, np.eye(3))


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a * me(),
        lambda a: a + np.full(3, me()),
        lambda a: np.sin(a) if me() else np.cos(a),
        lambda a: a - 1 if me() else 1 - a,
        lambda a: a[me() : me() + 1],
        lambda a: +a.T if me() else +a,
        lambda a: a + eye(3, k=me()),
        lambda a: a[:, me()],
        lambda a: a.sum(me() % 2),
        lambda a: a.diagonal(1 if me() else -1),
        lambda a: norm(a, 1 if me() else -1),
        lambda a: (a.T if me() else a) @ VECTOR,
        lambda a: a.T.to_numpy() if me() else a[:].to_numpy(),
        lambda a: a[0] if me() else a.T[:, 1],
    ],
)
def test_peers_must_build_the_same_expression(use):
    with pytest.raises(phoenix.MismatchError):
        on_matrix(use, np.eye(3))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mean", r"has no 'mean'; write `await a.sum\(\) / a.size`"),
        ("max", r"has no 'max'; `await a.to_numpy\(\)` collects"),
        ("maxx", "'Matrix' object has no attribute 'maxx'"),
    ],
)
def test_a_method_that_only_arrays_have_says_what_to_write(name, message):
    with pytest.raises(AttributeError, match=message):
        warnings_of(lambda a: getattr(a, name))
