"""Set-up creates a file through `np.memmap`, and the loop fills it."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
series = np.memmap(f"series{comm.rank}.bin", dtype=np.int64, mode="w+", shape=200)

total = 0
for step in range(200):
    series[step] = total
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)

series.flush()
with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
