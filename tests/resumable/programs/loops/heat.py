"""1-D heat equation, written straight down the page: a top-level loop that swaps two buffers."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank = comm.Get_rank()
size = comm.Get_size()
pause = float(os.environ.get("PAUSE", 0))

n = 50
u = np.zeros(n + 2)
unew = np.zeros(n + 2)
u[1:-1] = (np.arange(n) + rank * n) % 17
left = rank - 1 if rank > 0 else MPI.PROC_NULL
right = rank + 1 if rank < size - 1 else MPI.PROC_NULL

for it in range(200):
    comm.Sendrecv(u[1:2], dest=left, recvbuf=u[-1:], source=right)
    comm.Sendrecv(u[-2:-1], dest=right, recvbuf=u[:1], source=left)
    unew[1:-1] = u[1:-1] + 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
    u, unew = unew, u
    if rank == 0 and it % 50 == 0:
        print("step", it, u.max())
    time.sleep(pause)

whole = np.empty(n * size) if rank == 0 else None
comm.Gather(u[1:-1], whole)
if rank == 0:
    np.savetxt("temperature.txt", whole)
