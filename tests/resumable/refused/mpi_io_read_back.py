"""Set-up reads back more of its own MPI-IO output than the log of a replay can hold."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
file = MPI.File.Open(comm, "mesh.bin", MPI.MODE_CREATE | MPI.MODE_EXCL | MPI.MODE_RDWR)
mesh = np.zeros(400_000 * comm.size)
file.Write_ordered(np.full(400_000, comm.rank + 1.0))
file.Sync()
comm.Barrier()
file.Read_at_all(0, mesh)

for step in range(200):
    if step % 50 == 0 and comm.rank == 0:
        print("step", step)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    file.Write_ordered(mesh[-1:] + step)
file.Close()
