"""The program of the checkpoints beside it. They hold its digest, so it must never change.

Each was made by `STOP_IN=NAME phoenix-run -n 2 --checkpoint-dir NAME program.py`.
"""

import json
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

import phoenix
from phoenix.linalg import Matrix, solve

STOP_IN = os.environ.get("STOP_IN")
done = Counter()  # by this process


def note(stage):
    done[stage] += 1
    if stage == STOP_IN and done[stage] >= 5:
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.05)


@dataclass
class Token:
    hops: int
    load: np.ndarray


async def launch():
    for chain in range(3):
        await phoenix.P_send(phoenix.vp_of(chain), Token(40, np.ones(1100)))


def square(item):
    note("map")
    return item * item


class Ring(phoenix.Rank):
    async def setup(self):
        self.half = await self.comm.split(self.comm.rank % 2)
        self.total, self.left = 0, 30
        await self.comm.send(self.comm.rank, (self.comm.rank + 1) % 4)

    async def step(self):
        note("ranks")
        value = await self.comm.recv()
        await self.comm.send(value + 1, (self.comm.rank + 1) % 4)
        self.total += await self.half.allreduce(value)
        self.left -= 1
        return self.left > 0

    async def finish(self):
        return self.total + await self.comm.recv()


def stop_between_tasks():
    from phoenix.runtime.work import Call

    computed = Call.computed

    async def noted(*arguments):
        note(STOP_IN)
        await computed(*arguments)

    Call.computed = noted


async def main():
    result = {"begun in": await phoenix.once(lambda: STOP_IN)}
    sums = phoenix.Store("sums")
    await phoenix.once(launch)
    async for vp, token in phoenix.messages():
        note("messages")
        sums[vp] = sums.get(vp, 0) + token.hops * int(token.load[-1])
        if token.hops > 1:
            await phoenix.P_send(phoenix.vp_of(token.hops % 7), Token(token.hops - 1, token.load))
    result["map"] = sum(await phoenix.map(square, range(60)))
    result["ranks"] = sum(await phoenix.run_ranks(Ring, size=4))

    dense = np.random.RandomState(0).uniform(-1, 1, (48, 48))
    for layout in ("cyclic", "cyclic-2d"):
        a = await Matrix.from_function(
            dense.shape, lambda i, j: dense[i, j], block=4, layout=layout
        )
        if layout == STOP_IN:
            stop_between_tasks()
        x = await solve(a, dense.round(3)[0], overwrite_a=True)
        result[layout] = bool(np.allclose(dense @ x, dense.round(3)[0]))

    result["messages"] = sum(await phoenix.gather(lambda vps: sum(n for _, n in sums.items(vps))))
    counts = await phoenix.gather(lambda _: (os.getpid(), dict(done)))
    result["done here"] = sum(map(Counter, dict(counts).values()), Counter())
    await phoenix.once(print, json.dumps(result, sort_keys=True))


phoenix.run(main)
