"""A child process of the program's own lives beside the loop, until its input ends."""

import os
import subprocess
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
counter = subprocess.Popen(["wc", "-l"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

total = 0
for step in range(200):
    counter.stdin.write(b"a line\n")
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, int(counter.communicate()[0]), file=out)
