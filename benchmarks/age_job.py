"""The solver that age.py times: CALLS

It makes that many job-wide calls as fast as it can, says so, and goes on slowly until it is ended.
"""

import os
import sys
from functools import partial

import harness
import numpy as np
import trio

import phoenix

solver = harness.example("power_iteration")

SIZE, NAP_S = 256, 0.01


async def main(calls: int) -> None:
    print("pid", os.getpid(), flush=True)
    await phoenix.gather(partial(solver.make_rows, SIZE))
    estimate = solver.Estimate(np.full(SIZE, SIZE**-0.5))
    async for done in phoenix.steps(range(2 * calls + 10_000), estimate):
        await solver.iterate(estimate)
        if done == calls:
            await phoenix.once(partial(print, "aged", flush=True))
        if done >= calls:
            await trio.sleep(NAP_S)


if __name__ == "__main__":
    phoenix.run(main, int(sys.argv[1]))
