"""Expressions give what NumPy gives, in few passes, through moves and crashes."""

import operator

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import phoenix.testing
from phoenix import _limits
from phoenix._api.store import held_entries, store_names
from phoenix.linalg import LAYOUTS, Matrix, eye, hpl_residual, matmul, norm, solve
from phoenix.linalg._dataflow import Dataflow
from phoenix.linalg._expressions import kernel
from phoenix.linalg._expressions.passes import ElementwisePass, WindowCopy
from phoenix.linalg._tiles import LocalTiles
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, DTYPES, assert_close, on_matrix, sample

A, B = sample((7, 7)), sample((7, 7), seed=1)
ROW, COLUMN = sample((7,), seed=2), sample((7, 1), seed=3)


async def a_and_b(dtype=np.float64):
    return (
        await Matrix.from_numpy(A, block=2, layout="cyclic-2d", dtype=dtype),
        await Matrix.from_numpy(B, block=3, layout="block", dtype=dtype),
    )


FORMULAS = [
    lambda a, b: 2 * a + b.T,
    lambda a, b: (1 - a) / (2 + abs(b)) - (-a) ** 2 + 2**b + 1 / (+a),
    lambda a, b: a // 0.3 + b % 0.7 + 5 // a + 3 % b,
    lambda a, b: np.float64(2) * a,
    lambda a, b: np.float32(2) - np.array(3, np.float32) * a,
    lambda a, b: ((a + 1j * b).conj().T * b).imag + (1j * a).real + a.imag + a.conj(),
    lambda a, b: ROW * a - COLUMN + B + list(ROW),
    lambda a, b: (a.T - ROW) * b.T / COLUMN,
    lambda a, b: a - a[:1] + b[:, 3:4] * a[2:3, 2:3],
    lambda a, b: a[:, :1] * b[:1],
    lambda a, b: a[:1] + COLUMN,
    lambda a, b: np.exp(a) + np.hypot(a, b) + scipy.special.erf(b) + np.maximum(0, a.T),
    lambda a, b: np.add(a, b, dtype=np.complex128) + np.modf(3 * b)[1],
    lambda a, b: np.where((a > 0) & ~(b <= 0.2).T, a, 0) + a * ((a >= b) | (b < 0)),
    lambda a, b: a * ((a > 0)[::-1] + (b > 0).T),  # the sum of two booleans is a boolean
    lambda a, b: a.astype(np.float32) * 2,
    lambda a, b: np.real(np.transpose(a)) + np.imag(b),
    lambda a, b: (a @ b.T + a) @ (2 * b)[:, 1:4],
    lambda a, b: np.matmul(a.T, a)[::2].T[1:, ::-1],
    lambda a, b: (a + ROW).T[5:0:-2, ...][..., -3:],
    lambda a, b: (a + b + b.T - b * 2 + b.T).T + b + b.T,
    lambda a, b: a.T + b.T + a[::-1] + b[::-1] + a[:, ::-1] + b[:, ::-1].T,
]


@pytest.mark.parametrize("number", range(len(FORMULAS)))
def test_a_formula_gives_what_numpy_gives(number):
    formula, dtype = FORMULAS[number], np.float32 if number % 3 < 2 else np.float64

    async def main():
        expression = formula(*await a_and_b(dtype))
        matrix = await expression
        assert (expression.shape, expression.dtype) == (matrix.shape, matrix.dtype)
        return await matrix.to_numpy()

    assert_close(Simulation(2).run(main), formula(A.astype(dtype), B.astype(dtype)))


PLACEMENTS = st.fixed_dictionaries({"block": st.integers(1, 6), "layout": st.sampled_from(LAYOUTS)})


@st.composite
def slices(draw, size):
    """A slice that picks something."""
    bound = st.none() | st.integers(-size - 2, size + 2)
    chosen = slice(draw(bound), draw(bound), draw(st.sampled_from([None, 1, 2, 5, -1, -3])))
    return chosen if range(size)[chosen] else slice(None, None, chosen.step)


def check_random_expression(data, churn):
    """Combine random earlier results, so that sub-expressions are shared, in NumPy and here."""
    shape = data.draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    arrays = [sample(shape, data.draw(st.sampled_from(DTYPES)), seed) for seed in range(2)]
    placements = [data.draw(PLACEMENTS) for _ in arrays]
    expected, steps = [*arrays, np.eye(*shape, 1, np.float32)], []
    for _ in range(data.draw(st.integers(1, 7))):
        i, j = (-data.draw(st.integers(1, most)) for most in (2, len(expected)))
        x, y = expected[i], expected[j]
        key = data.draw(slices(x.shape[0])), data.draw(slices(x.shape[1]))
        m, n = np.minimum(x.shape, y.shape).tolist()
        step = data.draw(
            st.sampled_from(
                [
                    lambda x, y: x.T,
                    lambda x, y, key=key: x[key],
                    lambda x, y, m=m, n=n: x[:m, :n] - y[-m:, -n:] * 0.5,
                    lambda x, y, m=m, n=n: y.T[:n, :m] + x.T[:n, :m].conj(),
                    lambda x, y, n=n: x[:, :n] - y[:1, :n],
                    lambda x, y: x + np.arange(x.shape[1], dtype=np.float32) / 8,
                    lambda x, y, n=n: x[:, :n] @ y[:, :n].T / 16,
                ]
            )
        )
        steps.append((step, i, j))
        expected.append(step(x, y))

    async def main():
        values = [await Matrix.from_numpy(arrays[k], **placements[k]) for k in range(2)]
        values.append(eye(*shape, 1, np.float32))
        for step, i, j in steps:
            values.append(step(values[i], values[j]))
        return await (await values[-1]).to_numpy()

    peers, seed = data.draw(st.integers(1, 4)), data.draw(st.integers(0, 99))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_limits, "STRIPE_BYTES", 1)
        patch.setattr(kernel, "_PIECE_ROWS", 3)
        patch.setattr(kernel, "_PIECE_ELEMENTS", 6)
        found = Simulation(peers, churn=churn, seed=seed).run(main)
    assert (found.shape, found.dtype) == (expected[-1].shape, expected[-1].dtype)
    scale = max(abs(each).max() for each in expected)
    assert abs(found - expected[-1]).max() <= 1e-3 * scale


unused_allowed = pytest.mark.filterwarnings("ignore:.*expression was never awaited")


@unused_allowed
@settings(max_examples=10)
@given(st.data())
def test_random_expressions(data):
    check_random_expression(data, churn=False)


@pytest.mark.slow
@unused_allowed
@settings(max_examples=50)
@given(st.data())
def test_random_expressions_under_churn(data):
    check_random_expression(data, churn=True)


@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_integer_indices_and_array_products_give_arrays(layout):
    array = sample((7, 5), np.complex64)
    few, many = sample((7, 3), complex, 1), sample((7, 20), np.float32, 2)
    uses = [
        lambda a: a[2],
        lambda a: a[-1, ::-2],
        lambda a: (2 * a).T[1:4, np.int64(3)],
        lambda a: a[6, -5],
        lambda a: a @ ROW[:5],
        lambda a: ROW @ a,
        lambda a: list(ROW) @ a[:, 1:],
        lambda a: a.conj().T @ few,
        lambda a: (a + 1).T @ many,
        lambda a: many.T @ a,
        lambda a: many[:5].T @ a.T,
    ]

    async def use_all(a):
        return [await use(a) for use in uses]

    for found, use in zip(on_matrix(use_all, array, block=2, layout=layout), uses, strict=True):
        assert type(found) is type(use(array))
        assert_close(found, use(array))


def test_operations_take_expressions(tmp_path):
    async def main():
        a, b = await a_and_b()
        assert_close(await solve(a.T + 9 * eye(7), ROW), np.linalg.solve(A.T + 9 * np.eye(7), ROW))
        assert_close(await (await matmul(a.T, b - 1)).to_numpy(), A.T @ (B - 1))
        assert_close(await matmul(ROW, a * b), ROW @ (A * B))
        plain = await hpl_residual(await (2 * a).T, ROW, COLUMN)
        assert await hpl_residual((2 * a).T, ROW, COLUMN) == pytest.approx(plain)
        await (a - b).save(tmp_path / "c.npy")
        moved = await a.T.redistribute("hilbert", block=4)
        assert (moved.layout.name, moved.block) == ("hilbert", 4)
        return await moved.to_numpy(), await a.T.to_numpy(), await (a > 0).to_numpy()

    moved, transposed, signs = Simulation(2).run(main)
    assert np.array_equal(moved, A.T) and np.array_equal(transposed, A.T)
    assert_close(signs, (A > 0).astype(float))
    assert np.array_equal(np.load(tmp_path / "c.npy"), A - B)


def test_eye_and_the_layout_of_a_result():
    async def main():
        a, b = await a_and_b()
        chosen = await eye(4, 6, -1, np.complex64, block=3, layout="hilbert")
        assert_close(await chosen.to_numpy(), np.eye(4, 6, -1, np.complex64))
        assert not (await eye(3, k=10**30).to_numpy()).any()
        results = [chosen, await eye(7, layout=b.layout), await (eye(7, block=5) + b.T + a)]
        results += [await (a.T + b), await a[1:].T, await (b @ a), await (eye(7) @ a)]
        return [(each.layout.name, each.block) for each in results]

    like_a, like_b = ("cyclic-2d", 2), ("block", 3)
    assert Simulation(2).run(main) == [
        ("hilbert", 3),
        like_b,
        like_a,
        like_b,
        like_a,
        like_b,
        like_a,
    ]


def test_a_result_is_always_a_new_matrix():
    async def main():
        a, _ = await a_and_b()
        for same in (a[:], a.T.T, a.conj(), a.astype(float), a.real):
            await (await same).free()
        return await a.to_numpy()

    assert np.array_equal(Simulation(2).run(main), A)


def supertile_count():
    return sum(len(held_entries(name)) for name in store_names())


@pytest.fixture
def cost_of(monkeypatch):
    """Gives the result of `use(a, b)`, its dataflow operations, and the most matrices it added."""
    flows, counts, begin, allocate = [], [0], Dataflow.begin, LocalTiles.allocate

    def note_flow(flow, call, vps):
        flows.append(type(flow).__name__)
        begin(flow, call, vps)

    def note_memory(tiles, vps):
        allocate(tiles, vps)
        counts.append(supertile_count() - 2)

    async def main(use):
        a, b = await Matrix.from_numpy(A), await Matrix.from_numpy(B)  # each is one supertile
        flows.clear()
        counts[:] = [0]
        result = await use(a, b)
        cost = list(flows), max(counts)
        assert supertile_count() == 2 + isinstance(result, Matrix)
        return await result.to_numpy() if isinstance(result, Matrix) else result, *cost

    monkeypatch.setattr(Dataflow, "begin", note_flow)
    monkeypatch.setattr(LocalTiles, "allocate", note_memory)
    return lambda use: phoenix.testing.run(main, use, peers=1)


@pytest.mark.parametrize(
    ("use", "flows", "matrices"),
    [
        (lambda a, b: np.exp(a * b) - ROW + 0.1 * eye(9)[2:, :7].T, "ElementwisePass", 1),
        (lambda a, b: 2 * a + b.T, "WindowCopy ElementwisePass", 1),
        (lambda a, b: (a.T + b.T)[1:].T[::2], "WindowCopy", 1),
        (lambda a, b: (t := b.T) * a + t, "WindowCopy ElementwisePass", 1),
        (lambda a, b: a + b.T + b.T - b.T, "WindowCopy ElementwisePass", 1),
        (lambda a, b: (c := a @ b) * c + c, "Summa ElementwisePass", 1),
        (lambda a, b: norm(a.T - b.T), "TreeReduction", 0),
        (lambda a, b: (a + eye(7)).T @ ROW, "TreeReduction", 0),
        (lambda a, b: ROW @ a, "TreeReduction", 0),
        (lambda a, b: (a * b).T[1:].diagonal(), "ElementGather", 0),
    ],
)
def test_no_needless_pass_or_temporary(cost_of, use, flows, matrices):
    assert cost_of(use)[1:] == (flows.split(), matrices)


def repeated(step, count):
    def use(a, b):
        total = a
        for _ in range(count):
            total = step(total, a, b)
        return total

    return use


@pytest.mark.parametrize(
    ("step", "count", "most_matrices"),
    [
        (lambda total, a, b: total + b, 3000, 1),
        (lambda total, a, b: (total + total) / 2, 100, 1),  # as a tree it has 2**100 leaves
        (lambda total, a, b: (total + total.T) / 2 + b, 20, 4),
        (lambda total, a, b: a @ b + total, 20, 4),
        (lambda total, a, b: total.T[::-1], 1001, 1),
    ],
)
def test_an_expression_from_a_loop_takes_bounded_memory(cost_of, step, count, most_matrices):
    found, _, matrices = cost_of(repeated(step, count))
    assert_close(found, repeated(step, count)(A, B))
    assert matrices <= most_matrices


def test_a_deep_expression_of_constants(cost_of):
    use = repeated(lambda total, a, b: total / 2 + total.T[::-1] - ROW, 30)
    assert_close(cost_of(lambda a, b: use(eye(7), None))[0], use(np.eye(7), None))


def test_temporaries_are_freed_after_an_error():
    async def main():
        a, b = await a_and_b()
        before = supertile_count()
        with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
            await np.sqrt(a @ a + b.T)
        return supertile_count() - before

    assert phoenix.testing.run(main, peers=1) == 0


@pytest.mark.parametrize("kind", [WindowCopy, ElementwisePass])
@pytest.mark.slow
def test_a_crash_in_mid_run(crash_in, monkeypatch, kind):
    """The last pass works in place, so repeating a part of it would give a wrong answer."""
    array, fill = sample((24, 24)), ElementwisePass.fill

    def slow_fill(flow, vp):
        fill(flow, vp)
        return 500.0  # flops, so that simulated time passes

    slow_fill.__name__ = "fill"
    monkeypatch.setattr(ElementwisePass, "fill", slow_fill)

    async def main():
        a = await Matrix.from_numpy(array, block=1 if kind is WindowCopy else 3, layout="cyclic")
        if kind is ElementwisePass:
            a = await a.redistribute("cyclic-2d")
        return await (await (a + 3 * a.T[::-1])).to_numpy()

    assert np.array_equal(crash_in(kind, main), array + 3 * array.T[::-1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_expressions_in_the_state_of_steps(seed):
    async def main():
        a = await Matrix.from_numpy(A, block=4, layout="cyclic")
        shift, state = 0.5 * eye(7), {"total": a.T, "row": a[0], "norms": []}
        async for i in phoenix.steps(range(4), state):
            state["norms"].append(await norm(await state["row"] * state["total"]))
            state["total"] = state["total"].T + shift + i
            state["row"] = a[i]
        return await state["total"].to_numpy(), await state["row"], state["norms"]

    found = phoenix.testing.run(main, churn=True, crashes=True, seed=seed)
    assert all(map(np.array_equal, found, phoenix.testing.run(main, peers=1)))
    assert_close(found[0], A.T + 2 * np.eye(7) + 6)


@pytest.mark.parametrize("combine", [operator.mul, operator.matmul])
def test_an_array_may_change_after_it_is_used(combine):
    async def use(a):
        row = ROW.copy()
        pending = combine(a, row)
        row[:] = 0
        return await pending

    assert_close(on_matrix(use, A), combine(A, ROW))


def test_the_product_of_two_masks_is_a_mask():
    async def use(a):
        return await ((a > 0) @ (a > 0)).to_numpy(), await ((a > 0) @ (1 * (a > 0))).to_numpy()

    array = sample((5, 5))
    logical, counts = on_matrix(use, array, block=2)
    assert np.array_equal(logical, (array > 0) @ (array > 0))
    assert np.array_equal(counts, (array > 0) @ (1 * (array > 0))) and counts.max() > 1
