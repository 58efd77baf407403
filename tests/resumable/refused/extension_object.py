"""The loop changes an extension's object, which cannot be saved."""

import hashlib
import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
digest = hashlib.sha256()

total = 0
for step in range(200):
    digest.update(b"%d" % total)
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, digest.hexdigest(), file=out)
