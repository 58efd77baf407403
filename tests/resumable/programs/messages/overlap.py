"""Hides latency: a receive, a 256 KiB send and an Iallreduce all stay open across iterations."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
nxt, prv = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
pause = float(os.environ.get("PAUSE", 0))
STEPS, WORDS, DATA, STOP = 200, 32768, 1, 2

block = np.arange(WORDS, dtype=np.int64) * (comm.rank + 1)
incoming, outgoing = np.empty_like(block), block.copy()
local, total = np.zeros(1, np.int64), np.zeros(1, np.int64)

farewell = comm.irecv(source=prv, tag=STOP)  # open for the whole run
pending = [comm.Irecv(incoming, prv, DATA), comm.Isend(outgoing, nxt, DATA)]
reduction = comm.Iallreduce(local, total)
totals = []

for k in range(STEPS):
    time.sleep(pause)
    MPI.Request.Waitall(pending)
    reduction.Wait()
    totals.append(int(total[0]))
    block = (3 * block + incoming + total[0] + k) % 65521
    outgoing[:] = block
    local[0] = block.sum()
    pending = [comm.Irecv(incoming, prv, DATA), comm.Isend(outgoing, nxt, DATA)]
    reduction = comm.Iallreduce(local, total)
    if comm.rank == 0 and k % 50 == 0:
        print(f"step {k} total {totals[-1]}")

MPI.Request.Waitall([*pending, reduction])
comm.send(totals[-1] + comm.rank, nxt, STOP)
np.save(f"block-{comm.rank}.npy", block + incoming)
np.savetxt(f"totals-{comm.rank}.txt", [*totals, total[0], farewell.wait()], fmt="%d")
