"""Draws from five generators that nobody seeded, and shows each draw as well as keeping it."""

import os
import time
from random import Random, random

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
own, modern, legacy = Random(), np.random.default_rng(), np.random.RandomState()

draws = []
for step in range(400):
    values = random(), own.gauss(0, 1), np.random.randn(), modern.random(), legacy.rand()
    draws.append(f"draw {comm.rank} {step} {values}\n")
    os.write(1, draws[-1].encode())
    comm.Barrier()
    time.sleep(pause)

with open(f"draws{comm.rank}.txt", "w") as f:
    f.writelines(draws)
