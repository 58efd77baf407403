"""The loop advances a generator that a variable holds."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))


def congruential(state):
    while True:
        state = state * 16807 % 2147483647
        yield state


numbers = congruential(1 + comm.rank)

total = 0
for step in range(200):
    total += comm.allreduce(next(numbers))
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
