"""The program skips its loop if a variable is set, so a replay can miss that loop."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))

total = 0
if not os.environ.get("CONVERGED"):
    for step in range(200):
        total += comm.allreduce(step)
        if comm.rank == 0:
            print("step", step)
            with open("history.txt", "a") as history:
                print(step, total, file=history)
        time.sleep(pause)

with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
