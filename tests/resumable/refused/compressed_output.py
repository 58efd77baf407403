"""The loop writes to a compressed file. A fresh copy of that would lose the earlier rows."""

import gzip
import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))

total = 0
with gzip.GzipFile(f"rows{comm.rank}.gz", "wb", mtime=0) as rows:  # phoenix: rebuild rows
    for step in range(200):
        total += comm.allreduce(step)
        rows.write(b"%d\n" % total)
        if comm.rank == 0:
            print("step", step)
        time.sleep(pause)
