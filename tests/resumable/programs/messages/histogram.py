"""A distributed histogram in one-sided windows: one over an array, one that MPI allocates."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
pause = float(os.environ.get("PAUSE", 0))

bins = np.zeros(16, dtype="i8")
win = MPI.Win.Create(bins, bins.itemsize, comm=comm)
tally_win = MPI.Win.Allocate(8, 8, comm=comm)
tally = np.frombuffer(tally_win.tomemory(), dtype="i8")
tally[0] = 0
comm.Barrier()

rng = np.random.Generator(np.random.Philox(rank))
theirs = np.zeros_like(bins)
checksum = 0
for step in range(200):
    counts = np.bincount(rng.binomial(16 * size - 1, 0.5, 50), minlength=16 * size).astype("i8")
    win.Fence()
    for owner in range(size):
        win.Accumulate(counts[16 * owner : 16 * (owner + 1)], owner, op=MPI.SUM)
    win.Fence()
    win.Get(theirs, (rank + 1) % size)
    win.Fence()
    checksum = (31 * checksum + int(theirs.sum())) % 1000003

    target = step % size
    amount = np.array([checksum], dtype="i8")
    tally_win.Lock(target)
    tally_win.Accumulate(amount, target, op=MPI.SUM)
    tally_win.Unlock(target)
    if rank == 0 and step % 50 == 0:
        print("step", step, "checksum", checksum)
    time.sleep(pause)

comm.Barrier()
tally_win.Lock(rank)
np.savetxt(f"bins{rank}.txt", np.r_[bins, tally, checksum], fmt="%d")
tally_win.Unlock(rank)
win.Free()
tally_win.Free()
