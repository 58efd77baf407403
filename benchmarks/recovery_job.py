"""The programs that recovery.py and mass_changes.py time.

ballast MIB_A_PEER | heat SIZE STEPS | peak MIB_A_PEER PERCENT | timed SECONDS | crowded PEERS
"""

import hashlib
import mmap
import os
import resource
import sys
import time

import harness
import numpy as np
import trio

import phoenix

heat = harness.example("heat")

PEERS, RANKS = 3, 12
HEAT_SIDE, MOST_STEPS = 256, 10**9


class Ballast(phoenix.Rank):
    """Steps until every rank has come back from a checkpoint, on fewer peers."""

    async def setup(self, mib_a_peer: int) -> None:
        self.state = np.full(mib_a_peer * PEERS // RANKS << 17, float(self.comm.rank))

    async def step(self) -> bool:
        time.sleep(0.001)
        pids = await self.comm.allgather(os.getpid())
        return len(set(pids)) == PEERS

    async def finish(self) -> float:
        now = time.monotonic()
        assert (self.state == self.comm.rank).all()
        return now


class Changing(phoenix.Rank):
    """Changes `percent` of its arrays in every step, until the file in $STOP exists."""

    async def setup(self, mib_a_peer: int, percent: int) -> None:
        random = np.random.default_rng(self.comm.rank)
        self.arrays = [random.random(mib_a_peer * PEERS // RANKS << 15) for _ in range(4)]
        self.changing = percent * len(self.arrays) // 100

    async def step(self) -> bool:
        for array in self.arrays[: self.changing]:
            array[:: mmap.PAGESIZE // array.itemsize] += 1
        time.sleep(0.005)
        return not await self.comm.allreduce(os.path.exists(os.environ["STOP"]), op="max")

    async def finish(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class TimedHeat(heat.Heat):
    """Heat that steps until a time of day, and then says how many steps it has taken."""

    async def setup(self, ends_at: float) -> None:
        await super().setup(HEAT_SIDE, MOST_STEPS)
        self.ends_at = ends_at

    async def step(self) -> bool:
        await super().step()
        return self.left % 20 > 0 or await self.comm.bcast(time.time() < self.ends_at)

    async def finish(self) -> tuple[np.ndarray, int]:
        return await super().finish(), MOST_STEPS - self.left


class Crowded(phoenix.Rank):
    """Steps until the ranks are on half of the peers that they began on."""

    async def setup(self, peers: int) -> None:
        self.state, self.peers, self.steps = np.ones(1 << 15), peers, 0

    async def step(self) -> bool:
        self.steps += 1
        if (self.steps, self.comm.rank) == (3, 0):
            print("stepping", flush=True)
        await trio.sleep(0.1)
        pids = await self.comm.gather(os.getpid())
        return await self.comm.bcast(pids and len(set(pids)) > self.peers // 2)


async def run_peak(mib_a_peer: int, percent: int) -> None:
    peaks = await phoenix.run_ranks(Changing, mib_a_peer, percent, size=RANKS)
    await phoenix.once(harness.report, {"peak": max(peaks) / (mib_a_peer << 20)})


async def run_timed(seconds: int) -> None:
    print("pid", os.getpid(), flush=True)
    strips, steps = zip(
        *await phoenix.run_ranks(TimedHeat, await phoenix.once(time.time) + seconds, size=8),
        strict=True,
    )
    digest = hashlib.sha256(np.vstack(strips)).hexdigest()
    await phoenix.once(harness.report, {"steps": steps[0], "digest": digest})


async def run_crowded(peers: int) -> None:
    await phoenix.run_ranks(Crowded, peers, size=2 * peers)


async def run_ballast(mib_a_peer: int) -> None:
    print(f"peer {'first' if 0 in phoenix.P_get_assigned_vps() else 'other'} {os.getpid()}")
    times = await phoenix.run_ranks(Ballast, mib_a_peer, size=RANKS)
    await phoenix.once(harness.report, {"at": min(times)})


async def run_heat(size: int, steps: int) -> None:
    started = time.monotonic()
    await phoenix.run_ranks(heat.Heat, size, steps, size=16)
    await phoenix.once(lambda: harness.report({"seconds": time.monotonic() - started}))


if __name__ == "__main__":
    phoenix.run(globals()[f"run_{sys.argv[1]}"], *map(int, sys.argv[2:]))
