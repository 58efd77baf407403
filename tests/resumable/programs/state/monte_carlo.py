"""Estimates pi, with no communication until the end. Ranks go at different speeds."""

import os
from random import random, seed
from time import sleep

from mpi4py import MPI

rank = MPI.COMM_WORLD.Get_rank()
pause = float(os.environ.get("PAUSE", 0))
seed(2024 + rank)

hits = throws = 0
for batch in range(200 + 20 * rank):
    for _ in range(200):
        x, y = random(), random()
        hits += x * x + y * y < 1
        throws += 1
    if rank == 0 and batch % 50 == 0:
        print("step", batch, 4 * hits / throws)
    sleep(pause * 200 / (200 + 20 * rank))

hits = MPI.COMM_WORLD.reduce(hits)
throws = MPI.COMM_WORLD.reduce(throws)
if rank == 0:
    with open("pi.txt", "w") as f:
        print(hits, throws, 4 * hits / throws, file=f)
