"""Matrix operations go on from a checkpoint in their middle."""

import gc
import weakref

import numpy as np
import pytest

from phoenix._runtime.current import PEER
from phoenix.linalg import Matrix, lu_factor, lu_solve, matmul, solve
from phoenix.linalg._copying import Loading, Redistribution, Saving
from phoenix.linalg._lu.factorization import LUFactorization
from phoenix.linalg._summa import Summa
from phoenix.linalg._tiles import LocalTiles
from phoenix.linalg._triangular_solve import Substitution
from tests.support.matrices import assert_close, sample
from tests.support.simulated import killing_when

A, B = sample((32, 32), float), sample((32, 9), float)


@pytest.mark.parametrize(("layout", "overwrite"), [("cyclic", False), ("cyclic-2d", True)])
def test_a_factorisation(crash_in, layout, overwrite):
    async def main():
        a = await Matrix.from_numpy(A, block=4, layout=layout)
        return await solve(a, B[:, 0], overwrite_a=overwrite)

    assert_close(crash_in(LUFactorization, main, victim=overwrite), np.linalg.solve(A, B[:, 0]))


@pytest.mark.parametrize("layout", ["cyclic", "cyclic-2d"])
@pytest.mark.slow
def test_a_substitution(crash_in, layout):
    async def main():
        factors = await lu_factor(await Matrix.from_numpy(A, block=8, layout=layout))
        return await (await lu_solve(factors, await Matrix.from_numpy(B, block=3))).to_numpy()

    assert_close(crash_in(Substitution, main), np.linalg.solve(A, B))


def test_a_product(crash_in):
    async def main():
        a = await Matrix.from_numpy(A, block=8, layout="cyclic-2d")
        return await (await matmul(a, a)).to_numpy()

    assert_close(crash_in(Summa, main), A @ A)


def test_a_redistribution(crash_in):
    async def main():
        a = await Matrix.from_numpy(np.tile(A[:4], 4), block=1, layout="cyclic")
        return await (await a.redistribute("block", block=16)).to_numpy()

    assert np.array_equal(crash_in(Redistribution, main), np.tile(A[:4], 4))


@pytest.mark.parametrize("kind", [Saving, Loading])
def test_a_file_is_read_or_written_again(crash_in, tmp_path, kind):
    async def main():
        await (await Matrix.from_numpy(A, block=16)).save(tmp_path / "a.npy")
        return await (await Matrix.load(tmp_path / "a.npy", block=16)).to_numpy()

    assert np.array_equal(crash_in(kind, main, resumes=False, victim=1), A)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npy"]


def test_the_supertiles_of_before_a_recovery_are_freed(monkeypatch):
    supertiles, allocate = [], LocalTiles.allocate

    def note(tiles, vps):
        vps = list(vps)
        allocate(tiles, vps)
        if PEER.get().me and not PEER.get().membership.recoveries:
            supertiles.extend(weakref.ref(tiles.entries[vp]) for vp in vps)

    async def main():
        factors = await lu_factor(await Matrix.from_numpy(A, block=4, layout="cyclic"))
        return factors.shape, sum(supertile() is not None for supertile in supertiles)

    monkeypatch.setattr(LocalTiles, "allocate", note)
    job = killing_when(lambda: len(supertiles) > 8, flops_per_s=1e6)
    gc.disable()  # large arrays are few objects, so the collector may not run for a long time
    try:
        assert job.run(main) == (A.shape, 0)
    finally:
        gc.enable()
    assert job.recoveries == 1
