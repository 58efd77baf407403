"""One long loop that is reached many times: three deep, by recursion, and from a library."""

import os
import time
from collections import Counter

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
counts, results = Counter(), []
rng = np.random.default_rng(comm.rank)


def solve(way_out):
    total = 0
    for step in range(25):  # phoenix: checkpoint
        if not counts and comm.rank == 0:
            print("step 0")
        time.sleep(PAUSE)
        counts[way_out] += 1
        total += comm.allreduce(int(rng.integers(100)))
        if step == 20 and way_out == "return":
            return total
        if step == 20 and way_out == "raise":
            raise ArithmeticError(total)
    return total


def descend(depth):
    for _ in range(depth):
        counts.update([descend(depth - 1)])
    return solve("recursion") if depth == 0 else depth


for _ in range(2):
    for way_out in ("return", "raise", "end"):
        try:
            results.append(solve(way_out))
        except ArithmeticError as error:
            results.append(error.args)
descend(2)
results.append(np.apply_along_axis(lambda row: solve("library"), 1, np.eye(2)).tolist())
with open(f"result{comm.rank}.txt", "w") as out:
    print(results, counts, file=out)
