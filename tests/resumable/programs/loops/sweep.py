"""A parameter sweep, `results.append(run(p))`, whose inner loop is the long one."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD


def run(coupling, steps=50):
    x = np.random.default_rng([comm.rank, int(coupling * 100)]).random(32)
    field = np.zeros(comm.size)
    spread = 0.0
    for step in range(steps):
        if comm.rank == 0 and step == 0:
            print("coupling", coupling)
        comm.Allgather(np.array([x.mean()]), field)
        x = (1 - coupling) * 3.9 * x * (1 - x) + coupling * field.mean()
        spread += x.std()
        time.sleep(float(os.environ.get("PAUSE", 0)))
    return coupling, spread / steps, x[0]


results = []
for p in [0.05, 0.1, 0.2, 0.3]:
    results.append(run(p))  # each takes a quarter of the whole time
    comm.Barrier()
np.savetxt(f"sweep_{comm.rank}.dat", results)
