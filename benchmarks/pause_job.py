"""The programs that pause.py checkpoints: NAME COUNT. The caller stops them.

pause.py leaves out `alone` and `ring`, which are for runs by hand.
"""

import sys
import time

import phoenix

READY = "the state is ready"


class Alone(phoenix.Rank):
    async def setup(self) -> None:
        await self.comm.allreduce(0)
        if self.comm.rank == 0:
            print(READY, flush=True)

    async def step(self) -> bool:
        return True


class Ring(Alone):
    async def step(self) -> bool:
        rank, size = self.comm.rank, self.comm.size
        await self.comm.sendrecv(rank, (rank + 1) % size, (rank - 1) % size)
        return True


class Allreduce(Alone):
    async def step(self) -> bool:
        await self.comm.allreduce(1)
        return True


RANKS = {"alone": Alone, "ring": Ring, "allreduce": Allreduce}


def fill(vps: phoenix.VpSet, count: int) -> None:
    store, space = phoenix.Store("entries"), phoenix.VpSet.all().size
    for index in range(count):
        if (vp := index * space // count) in vps:
            store[vp] = index


def item(index: int) -> None:
    if index == 0:
        print(READY, flush=True)
    time.sleep(0.001)


async def main(name: str, count: int) -> None:
    # A claim turns balancing off, so that no pause has to wait for a move.
    await phoenix.P_set_assigned_vps(phoenix.P_get_assigned_vps())
    if name in RANKS:
        await phoenix.run_ranks(RANKS[name], size=count)
    elif name == "entries":
        fill(phoenix.P_get_assigned_vps(), count)
        await phoenix.map(item, range(100_000))
    else:
        await phoenix.map(item, range(count))


if __name__ == "__main__":
    phoenix.run(main, sys.argv[1], int(sys.argv[2]))
