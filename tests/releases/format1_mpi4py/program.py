"""The mpi4py script of the checkpoint in this folder, which has its digest. Never edit it.

It has two long loops, so the checkpoint is a chain of two links. All its arithmetic is on integers,
and its random numbers come from streams that Python and NumPy promise to keep.
"""

import json
import os
import random
import time

import numpy as np
from mpi4py import MPI


class Tally:
    def __init__(self):
        self.total, self.recent = 0, []

    def add(self, value):
        self.total = (31 * self.total + int(value)) % 1_000_003
        self.recent = [*self.recent[-2:], self.total]


def begin(name, step):
    if comm.rank == 0:
        print(name, step, flush=True)
    time.sleep(float(os.environ.get("PAUSE", 0)))


def exchange(steps):
    inbox, made = np.zeros(4, np.int64), np.arange(3)
    request = ring.Irecv(inbox, source=other, tag=0)
    for step in range(steps):
        begin("exchange", step)
        ring.Send(grid[step % 8, :4].copy(), other, tag=step)
        request.Wait()
        column[:4] = (column[:4] + inbox + int(rng.bit_generator.random_raw()) % 97) % 1009
        grid[step % 8] += made[-1] + int(100 * random.random())
        made = np.append(made[1:], inbox.sum() % 89)
        if step:
            tally.add(comm.recv(source=other, tag=1)["sum"])
        comm.send({"sum": int(grid.sum())}, other, tag=1)  # it is unreceived at the next top
        request = ring.Irecv(inbox, source=other, tag=step + 1)  # and this is open
    ring.Send(made[[0, 1, 2, 2]], other, tag=steps)
    request.Wait()
    tally.add(comm.recv(source=other, tag=1)["sum"] + inbox.sum())
    return made.tolist()


comm = MPI.COMM_WORLD
ring, other = comm.Dup(), 1 - comm.rank
random.seed(comm.rank)
rng = np.random.Generator(np.random.PCG64(comm.rank))
grid = np.arange(128, dtype=np.int64).reshape(8, 16) + comm.rank
column = grid[:, 2]
tally = Tally()
results = [tally]

for step in range(20):
    begin("warm", step)
    column += comm.allreduce(int(grid.sum()) % 13)
    tally.add(column.sum())

results.append(exchange(40))
everything = comm.gather([int(grid.sum()), column.tolist(), results[0].recent, results[1]])
if comm.rank == 0:
    with open("result.json", "w") as file:
        json.dump(everything, file)
