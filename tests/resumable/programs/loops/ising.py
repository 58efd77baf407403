"""An Ising chain in three long loops in a row: equilibrate, measure, and quench."""

import json
import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
me, nproc = comm.rank, comm.size
wait = float(os.environ.get("PAUSE", 0))
np.random.seed(7 + me)
spins = np.random.choice([-1, 1], 64)


def sweep(beta):
    for parity in 0, 1:
        lo = comm.sendrecv(int(spins[-1]), (me + 1) % nproc, source=(me - 1) % nproc)
        hi = comm.sendrecv(int(spins[0]), (me - 1) % nproc, source=(me + 1) % nproc)
        padded = np.r_[lo, spins, hi]
        cost = 2 * spins * (padded[2:] + padded[:-2])
        flip = (np.random.rand(64) < 1 / (1 + np.exp(beta * cost))) & (np.arange(64) % 2 == parity)
        spins[flip] *= -1
    time.sleep(wait)


for i in range(60):
    if me == 0 and i % 20 == 0:
        print("step", i, "of equilibration")
    sweep(0.5)

start = comm.allreduce(int(spins.sum()))
magnetisation = []
for i in range(70):
    sweep(0.5)
    magnetisation.append((i, comm.allreduce(int(spins.sum()))))

mean = sum(m for _, m in magnetisation) / len(magnetisation)
if me == 0:
    with open("measured.json", "w") as f:
        json.dump({"start": start, "mean": mean, "series": magnetisation}, f)
del magnetisation

walls = []
for beta in np.linspace(0.5, 3.0, 70):
    sweep(beta)
    walls.append(comm.reduce(int((spins[1:] != spins[:-1]).sum())))

if me == 0:
    with open("quenched.json", "w") as f:
        json.dump({"mean": mean, "walls": walls}, f)
