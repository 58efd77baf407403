"""A scratch file that is removed at once, and stays open through MPI-IO."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
scratch = MPI.File.Open(comm, "scratch.bin", MPI.MODE_CREATE | MPI.MODE_RDWR)
comm.Barrier()
if comm.rank == 0:
    MPI.File.Delete("scratch.bin")
comm.Barrier()

for step in range(200):
    if step % 50 == 0 and comm.rank == 0:
        print("step", step)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    scratch.Write_at_all(8 * (step * comm.size + comm.rank), np.full(1, step + 0.5))

steps = np.zeros(200 * comm.size)
comm.Barrier()
scratch.Read_at(0, steps)
scratch.Close()
if comm.rank == 0:
    steps.tofile("steps.bin")
