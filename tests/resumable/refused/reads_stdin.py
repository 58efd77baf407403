"""The loop reads a line of stdin in each iteration."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))


total = 0
for step in range(200):
    number = int(input()) if comm.rank == 0 else 0
    total += comm.allreduce(number)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
