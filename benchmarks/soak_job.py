"""The program under soak.py: rounds of every kind of work, until a file appears.

It has no recovery code. Each round prints figures that `expected` gives by arithmetic alone.
"""

import json
import os
import sys
import time

import numpy as np

import phoenix
from phoenix.linalg import Matrix, solve

ACCOUNTS, CHAINS, HOPS = 500, 20, 100
ITEMS = 60
RANKS, STEPS = 6, 60
ORDER = 700


def expected(number: int) -> dict[str, int]:
    return {
        "hops": (number + 1) * CHAINS * HOPS * (HOPS + 1) // 2,
        "squares": sum((number + item) ** 2 * item for item in range(ITEMS)),
        "ring": STEPS * (RANKS * number + RANKS * (RANKS - 1) // 2) * RANKS,
        "solution": ORDER * (ORDER - 1) // 2,
    }


async def launch_chains(number: int) -> None:
    for chain in range(CHAINS):
        await phoenix.P_send(phoenix.vp_of((number + chain) % ACCOUNTS), HOPS)


async def pass_messages(number: int) -> int:
    """The store is never cleared, so a loss in any round shows in all later ones."""
    accounts = phoenix.Store("accounts")
    await phoenix.once(launch_chains, number)
    async for vp, hops in phoenix.messages():
        accounts[vp] = accounts.get(vp, 0) + hops
        if hops > 1:
            await phoenix.P_send(phoenix.vp_of((vp + hops) % ACCOUNTS), hops - 1)
    return sum(await phoenix.gather(lambda vps: sum(n for _, n in accounts.items(vps))))


def slow_square(number: int) -> int:
    time.sleep(0.01)
    return number**2


class Ring(phoenix.Rank):
    async def setup(self, number: int) -> None:
        self.token = np.full(20_000, number + self.comm.rank)
        self.total, self.left = 0, STEPS

    async def step(self) -> bool:
        rank = self.comm.rank
        self.token = await self.comm.sendrecv(self.token, (rank + 1) % RANKS, (rank - 1) % RANKS)
        self.total += await self.comm.allreduce(int(self.token[self.left]))
        self.left -= 1
        return self.left > 0

    async def finish(self) -> int:
        return self.total


async def solve_for_known_answer(number: int) -> int:
    a = await Matrix.random((ORDER, ORDER), seed=number, block=32)
    answer = np.arange(ORDER, dtype=float)
    x = await solve(a, await phoenix.linalg.matmul(a, answer), overwrite_a=True)
    return int(x.round().sum()) if np.allclose(x, answer, atol=1e-2) else -1


def say(figures: dict[str, int]) -> None:
    print(json.dumps(figures), flush=True)


async def main(stop_file: str) -> None:
    number = 0
    while not await phoenix.once(os.path.exists, stop_file):
        figures = {"round": number, "hops": await pass_messages(number)}
        squares = await phoenix.map(slow_square, range(number, number + ITEMS))
        figures["squares"] = sum(item * square for item, square in enumerate(squares))
        figures["ring"] = sum(await phoenix.run_ranks(Ring, number, size=RANKS))
        figures["solution"] = await solve_for_known_answer(number)
        await phoenix.once(say, figures)
        number += 1


if __name__ == "__main__":
    phoenix.run(main, sys.argv[1])
