import numpy as np
import pytest
import scipy.io
import scipy.sparse

import phoenix
import phoenix.testing
from phoenix import _limits
from phoenix._runtime.current import current
from phoenix.linalg import LAYOUTS, Matrix, MatrixFileError, lu_factor, matmul, solve
from phoenix.linalg import _memory_check as capacity
from phoenix.testing._simulation import Simulation
from tests.support.matrices import BOTH_KINDS, DTYPES, on_matrix, sample


def made(constructor, *arguments, peers=3, churn=False, seed=0, **options):
    async def main():
        return await (await constructor(*arguments, **options)).to_numpy()

    return phoenix.testing.run(main, peers=peers, churn=churn, seed=seed)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def small_stripes(monkeypatch):
    monkeypatch.setattr(_limits, "STRIPE_BYTES", 400)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_a_ragged_array_comes_back_equal_under_churn(seed, layout):
    array = sample((23, 10), DTYPES[seed % 4])
    assert_same(
        made(Matrix.from_numpy, array, block=3, layout=layout, churn=True, seed=seed), array
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[1, 2], [3, 4]], np.array([[1.0, 2], [3, 4]])),
        (np.eye(2, dtype=bool), np.eye(2)),
        (np.eye(2, dtype=">f4"), np.eye(2, dtype=np.float32)),
        (np.arange(6.0)[::-2], np.array([[5.0], [3], [1]])),
    ],
)
def test_other_arrays_become_one_of_the_four_dtypes(given, expected):
    assert_same(made(Matrix.from_numpy, given), expected)


def test_a_function_gets_global_indices_and_may_broadcast():
    i, j = np.ogrid[:11, :7]
    assert_same(made(Matrix.from_function, (11, 7), lambda i, j: i + 1j * j, block=2), i + 1j * j)
    assert_same(made(Matrix.from_function, (3, 2), lambda i, j: 5), np.full((3, 2), 5.0))


@pytest.mark.parametrize("layout", ["cyclic", "cyclic-2d"])
def test_a_vectorized_function_keeps_its_fractions(layout):
    tent = np.vectorize(lambda i, j: max(0, 1 - abs(i - j) / 2.5))  # 0 is an int
    found = made(Matrix.from_function, (20, 20), tent, block=4, layout=layout)
    assert_same(found, np.fromfunction(tent, (20, 20), dtype=int))
    whole_at_first = np.vectorize(lambda i, j: 0 if i == j else 0.5)
    with pytest.raises(TypeError, match="otypes"):
        made(Matrix.from_function, (20, 20), whole_at_first, block=4, layout=layout)


def test_random_depends_only_on_the_seed():
    first = made(Matrix.random, (90, 70), 5, peers=1)
    assert_same(made(Matrix.random, (90, 70), 5, block=16, layout="hilbert", churn=True), first)
    assert not (made(Matrix.random, (90, 70), 6) == first).any()
    assert -0.5 <= first.min() < -0.49 and 0.49 < first.max() < 0.5
    assert abs(first.mean()) < 0.01 and np.linalg.cond(first) < 30
    both = made(Matrix.random, (9, 9), dtype=np.complex64)
    assert both.dtype == np.complex64 and both.imag.all() and (both.real != both.imag).all()


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_redistributing_keeps_the_values(seed, layout, small_stripes):
    async def change(matrix):
        copy = await matrix.redistribute(layout, block=3 + seed % 4, dtype=complex)
        assert (copy.layout.name, copy.block) == (layout, 3 + seed % 4)
        return copy

    array, simulation = sample((17, 26)), Simulation(churn=True, seed=seed)
    copy = on_matrix(change, array, simulation=simulation, block=4, layout=LAYOUTS[seed - 3])
    assert_same(copy, array.astype(complex))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["a.npy", "a.mtx", "a.csv", "a.npz"])))
@pytest.mark.parametrize("layout", BOTH_KINDS)
def test_a_saved_matrix_loads_equal(seed, name, layout, tmp_path, small_stripes):
    async def round_trip(matrix):
        await matrix.save(tmp_path / name)
        return await Matrix.load(tmp_path / name, block=5, layout=layout)

    array, simulation = sample((19, 13), complex), Simulation(churn=True, seed=seed)
    assert_same(on_matrix(round_trip, array, simulation=simulation, block=4, layout=layout), array)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_files_agree_with_numpy_and_scipy(tmp_path, small_stripes):
    array = np.triu(sample((12, 15)))
    np.save(tmp_path / "f.npy", np.asfortranarray(array))
    scipy.io.mmwrite(tmp_path / "s.mtx", scipy.sparse.coo_array(array), precision=17)
    assert_same(made(Matrix.load, tmp_path / "f.npy", block=4), array)
    assert_same(made(Matrix.load, tmp_path / "s.mtx", block=4), array)
    on_matrix(Matrix.save, array, tmp_path / "out.npy", block=4)
    assert_same(np.load(tmp_path / "out.npy"), array)


def test_bad_files_raise_on_every_peer_and_the_job_goes_on(tmp_path):
    (tmp_path / "ragged.csv").write_text("1,2\n3,4\n5\n")

    async def main():
        with pytest.raises(FileNotFoundError, match="absent"):
            await Matrix.load(tmp_path / "absent.mtx")
        with pytest.raises(MatrixFileError, match="line 3"):
            await Matrix.load(tmp_path / "ragged.csv")
        with pytest.raises(FileNotFoundError, match="absent"):
            await (await Matrix.random((3, 3))).save(tmp_path / "absent" / "a.npy")

    phoenix.testing.run(main)


@pytest.mark.parametrize(
    ("constructor", "arguments", "options", "error", "words"),
    [
        (Matrix.random, [5], {}, TypeError, r"\(rows, columns\)"),
        (Matrix.random, [(0, 3)], {}, ValueError, "rows must be at least 1"),
        (Matrix.random, [(3, 2.5)], {}, TypeError, "columns must be an integer"),
        (Matrix.random, [(3, 3), None], {}, ValueError, "seed"),
        (Matrix.random, [(3, 3)], {"block": 0}, ValueError, "block must be at least 1"),
        (Matrix.random, [(3, 3)], {"layout": "ring"}, ValueError, "choose auto, block"),
        (Matrix.random, [(3, 3)], {"dtype": int}, TypeError, "not int64"),
        (Matrix.random, [(10**9, 10**9)], {}, MemoryError, "the job has room for"),
        (Matrix.from_numpy, [np.zeros((2, 2, 2))], {}, ValueError, "one or two dimensions"),
        (Matrix.from_numpy, [[["a"]]], {}, TypeError, "must hold numbers"),
        (Matrix.from_numpy, [scipy.sparse.eye(3)], {}, TypeError, "toarray"),
        (Matrix.from_numpy, [[[1j]]], {"dtype": float}, TypeError, "imaginary"),
        (Matrix.from_numpy, [[[1e300]]], {"dtype": "f"}, ValueError, "too large for float32"),
        (Matrix.from_function, [(3, 3), lambda i, j: np.ones(7)], {}, ValueError, "shape"),
        (
            Matrix.from_function,
            [(3, 3), lambda i, j: np.emath.sqrt(-1 * (i == 1))],
            {},
            TypeError,
            "imaginary",
        ),
    ],
)
def test_bad_arguments_are_named(constructor, arguments, options, error, words):
    with pytest.raises(error, match=words):
        made(constructor, *arguments, **options)


def test_arrays_that_differ_between_peers_are_refused():
    async def main():
        await Matrix.from_numpy(np.full((2, 2), current("test").me))

    with pytest.raises(phoenix.MismatchError):
        phoenix.testing.run(main)


def test_sizes_are_judged_by_free_memory_before_anything_is_allocated(monkeypatch, tmp_path):
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n4000 4000 0\n")
    monkeypatch.setattr(capacity, "free_bytes", lambda: 64 * _limits.MIB)

    async def main():
        with pytest.raises(MatrixFileError, match="room for"):
            await Matrix.load(tmp_path / "a.mtx")
        fits = await Matrix.from_function((2000, 2000), lambda i, j: 0.0)
        with pytest.raises(MemoryError, match="each peer's copy"):
            await fits.to_numpy()

    phoenix.testing.run(main)


def test_memory_is_given_back_whether_or_not_a_matrix_is_freed():
    def stored(vps):
        return [name for name, shard in current("test").stores.shards.items() if shard.entries]

    async def main():
        a = await Matrix.random((8, 8), block=2)
        for _ in range(5):
            a = await matmul(await Matrix.random((8, 8), block=3), a)
        await solve(a, np.ones(8))
        with pytest.raises(np.linalg.LinAlgError):
            await lu_factor(await Matrix.from_numpy(np.zeros((4, 4))), overwrite_a=True)
        await (await Matrix.random((1, 1))).free()
        assert len(set().union(*await phoenix.gather(stored))) == 1

        await a.free()
        await a.free()
        assert not any(await phoenix.gather(stored))
        with pytest.raises(phoenix.UsageError, match="it was freed"):
            await a.to_numpy()

    phoenix.testing.run(main)
