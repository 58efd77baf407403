"""When cells are freed, and that a leaver's last letters go out."""

import pytest
import trio

import phoenix
from phoenix._runtime.current import PEER
from phoenix.linalg import Matrix, lu_factor
from phoenix.linalg import _memory_check as capacity
from phoenix.testing._simulation import Simulation
from tests.support.simulated import me, results


def supertiles_here():
    return [
        supertile
        for shard in PEER.get().stores.shards.values()
        for supertile in shard.entries.values()
    ]


def test_a_dropped_matrix_leaves_room_for_the_next(monkeypatch):
    def free_bytes():
        return 30_000_000 - sum(supertile.nbytes for supertile in supertiles_here())

    async def main():
        kept = await Matrix.random((1500, 1500))
        with pytest.raises(MemoryError):
            await Matrix.random((1500, 1500))
        del kept
        return (await Matrix.random((1500, 1500))).shape

    monkeypatch.setattr(capacity, "free_bytes", free_bytes)
    assert results(main, 1) == {0: (1500, 1500)}


def test_cells_of_a_dropped_matrix_that_arrive_late_are_freed_too():
    async def main():
        await Matrix.random((64, 64), block=4, layout="cyclic")
        if me() == 2:
            await trio.sleep(0.01)
            await phoenix.leave()
        for _ in range(2):
            await (await Matrix.random((8, 8))).free()
        return len(supertiles_here())

    assert results(main, 3) == {0: 0, 1: 0}


@pytest.mark.parametrize("seed", range(4))
def test_an_lu_survives_moves_at_another_tasks_safe_point(seed):
    async def main():
        a = await Matrix.random((24, 24), block=4, layout="cyclic")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(phoenix.P_recv)
            await lu_factor(a)
            nursery.cancel_scope.cancel()

    job = Simulation(3, churn=True, seed=seed, flops_per_s=2e4, limit_s=30)
    job.run(main)
    assert job.moves
