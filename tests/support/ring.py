"""An ordinary mpi4py program, in which the ranks pass numbers round a ring and log them.

    ring.py FOLDER

It writes to FOLDER/out, and dawdles until FOLDER/hurry exists, so that a test has all the time that
it needs. Rank 0 reads a title from stdin, and rank 1 writes no file.
"""

import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
folder = Path(sys.argv[1])
out = folder / "out"

title = None
if comm.rank == 0:
    title = sys.stdin.readline().strip()
    out.mkdir()
title = comm.bcast(title)

log = None if comm.rank == 1 else (out / f"rank{comm.rank}.log").open("w")
rng = np.random.default_rng(comm.rank)
mine, theirs = rng.random(4096), np.empty(4096)
for step in range(1200):
    comm.Sendrecv(mine, (comm.rank + 1) % comm.size, recvbuf=theirs)  # from any source
    mine = (mine + theirs + rng.random(4096)) / 3
    if log:
        print(title, step, mine[0].hex(), file=log, flush=True)
    if comm.rank == 0 and step == 0:
        print("began")
    if not (folder / "hurry").exists():
        time.sleep(0.1)

rows = comm.gather(mine)
if comm.rank == 0:
    np.save(out / "result.npy", rows)
    print("finished")
