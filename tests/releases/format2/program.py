"""The program of the checkpoints beside it. They hold its digest, so it must never change.

Each was made by `STOP_IN=NAME phoenix-run -n 2 --checkpoint-dir NAME program.py`. The one called
`plain` was made with `--no-pickle`.
"""

import json
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import phoenix
from phoenix.linalg import Matrix

STOP_IN = os.environ.get("STOP_IN")
done = Counter()  # by this process


def note(stage, after=12):
    done[stage] += 1
    if stage == STOP_IN and done[stage] == after:
        os.kill(os.getppid(), signal.SIGTERM)
    if stage == STOP_IN and done[stage] >= after:
        time.sleep(0.05)


def halve(number):
    return number // 2


async def plain_values():
    state = {"sums": np.zeros(3, int), "seen": []}
    sums = state["sums"]
    async for i in phoenix.steps(range(40), state):
        note("plain")
        sums += await phoenix.once(halve, i)
        state["seen"].append(i)
    return int(sums.sum()) + sum(state["seen"])


@dataclass
class Walk:
    matrix: Matrix
    position: np.ndarray = field(default_factory=lambda: np.zeros(4, int))
    rng: np.random.RandomState = field(default_factory=lambda: np.random.RandomState(1))
    tail: np.ndarray | None = None


async def nested_loops():
    walk = Walk(await Matrix.from_function((4, 4), lambda i, j: i + j, block=2))
    position = walk.position
    async for lap in phoenix.steps(range(8), walk):
        walk.tail = position[2:]
        if lap == 1:
            walk.matrix = await Matrix.from_function((4, 4), lambda i, j: i * j, block=2)
        async for _ in phoenix.steps(range(5), walk):
            note("nested")
            walk.tail += await phoenix.once(halve, int(walk.rng.randint(100)))
    return int(position.sum() + (await walk.matrix.to_numpy()).sum())


class Many(phoenix.Rank):
    async def setup(self):
        rank = self.comm.rank
        self.even = await self.comm.split(rank % 2)
        self.uneven = await self.comm.split(int(rank in (1, 2, 7)))
        self.total, self.left = 0, 12

    async def step(self):
        if self.comm.rank == 0:
            note("ranks", after=2)
        self.total += await self.even.allreduce(1) + await self.uneven.allreduce(1)
        self.left -= 1
        return self.left > 0

    async def finish(self):
        return self.total


async def main():
    result = {"begun in": await phoenix.once(lambda: STOP_IN), "plain": await plain_values()}
    if result["begun in"] != "plain":
        result["nested"] = await nested_loops()
        result["ranks"] = sum(await phoenix.run_ranks(Many, size=70))
    result["done here"] = await phoenix.once(lambda: dict(done))
    await phoenix.once(print, json.dumps(result, sort_keys=True))


phoenix.run(main)
