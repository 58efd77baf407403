"""The outer loop comes round often enough, but a comment picks the inner one."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))

total = 0
for step in range(400):
    if comm.rank == 0:
        print("step", step)
    for part in range(3):  # phoenix: checkpoint
        total = total * 3 % 1000003 + comm.allreduce(step * part)
        time.sleep(pause)

with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
