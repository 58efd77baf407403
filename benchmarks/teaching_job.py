"""The example's LU that teaching.py counts, on real or simulated peers: costs|METHOD SIZE"""

import statistics
import sys
import time
import timeit

import harness
import numpy as np
import trio

import phoenix
from phoenix._runtime.current import current

example = harness.example("lu_messages")

SIZE, BLOCK = 2048, 64


def frames_sent() -> int:
    return sum(current("frames_sent").delivery.router.sent.values())


async def timed_factor(method, size, mark=lambda: None):
    """Factor a matrix. `mark` is called just before and after."""

    def now():
        mark()
        return trio.current_time()

    async def all_frames_sent():
        return sum(await phoenix.gather(lambda vps: frames_sent()))

    count = await example.create(size, BLOCK)
    frames_before = await all_frames_sent()
    started = await phoenix.once(now)
    await example.factor(count, method)
    seconds = await phoenix.once(now) - started
    return {"seconds": seconds, "messages": await all_frames_sent() - frames_before}


def kernel_costs():
    def seconds_of(action):
        return statistics.median(timeit.repeat(action, number=20, repeat=15)) / 20

    def step_s(i, j):
        def step():
            tile = example.Tile(i, j, values.copy())
            tile.inputs = dict.fromkeys(tile.needs(), values)
            tile.step()

        return seconds_of(step)

    values = np.random.default_rng(0).random((BLOCK, BLOCK)) + BLOCK * np.eye(BLOCK)
    return {"update_s": step_s(1, 1), "solve_s": step_s(0, 1), "factor_s": step_s(0, 0)}


async def passing_seconds():
    """The time for each peer to pass a tile on, while a few circle each way round the space."""
    values, hops, circling = np.ones((BLOCK, BLOCK)), 200, 8
    vps = (0, 2**63)

    async def start():
        for vp in vps * circling:
            await phoenix.P_send(vp, (hops, 0, values))
        return time.perf_counter()

    started = await phoenix.once(start)
    async for vp, (hops_left, _, tile) in phoenix.messages():
        if hops_left:
            await phoenix.P_send(vp ^ vps[1], (hops_left - 1, 0, tile))
    seconds = await phoenix.once(time.perf_counter) - started
    peers = len(await phoenix.gather(lambda vps: None))
    return seconds * peers / (len(vps) * circling * hops)


async def real_main(what, size):
    if what == "costs":
        figures = {**await phoenix.once(kernel_costs), "pass_s": await passing_seconds()}
    else:
        figures = await timed_factor(what, size)
    await phoenix.once(harness.report, figures)


if __name__ == "__main__":
    phoenix.run(real_main, sys.argv[1], int(sys.argv[2]))
