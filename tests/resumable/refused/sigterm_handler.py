"""The program sets a handler for SIGTERM, which belongs to Phoenix."""

import os
import signal
import sys
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

total = 0
for step in range(200):
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
