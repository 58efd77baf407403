"""One rank crashes whenever it reaches the same iteration."""

import ctypes
import os
import resource
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

total = 0
for step in range(200):
    if step == 100 and comm.rank == 1:
        print("reading address 0", flush=True)
        ctypes.string_at(0)
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
