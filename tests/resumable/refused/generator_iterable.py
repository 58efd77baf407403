"""The loop runs over a generator."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))


def schedule(steps):
    weight = 1
    for n in range(steps):
        weight = weight * 5 % 101
        yield n, weight


total = 0
for step, weight in schedule(200):
    total += comm.allreduce(weight)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
