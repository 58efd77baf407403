"""The ordinary mpi4py program of soak_mpi4py.py: noisy diffusion, and then walkers on the result.

Its arguments are a seed, the number of steps, and a pause that stands for a larger problem. It
reduces only integers and maxima, so its bits do not depend on the order of a reduction.
"""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

ROWS, COLUMNS, SEASONS = 48, 64, 4

seed, steps, pause_s = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
above, below = (rank - 1) % size, (rank + 1) % size
noise = np.random.default_rng([seed, rank])
random.seed(seed * size + rank)

out = Path("out")
if rank == 0:
    out.mkdir()
comm.Barrier()
diary = (out / f"diary-{rank}.csv").open("w")
diary.write("step,value\n")
time.sleep(10 * pause_s)  # set-up lasts long enough for kills to land in its replay


def show(step, value):
    diary.write(f"{step},{value!r}\n")
    if rank == 0:
        print(f"step {step} gives {value!r} in process {os.getpid()}", flush=True)
    time.sleep(pause_s)


def diffuse(u, count):
    new = np.zeros_like(u)
    for step in range(count):
        comm.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
        requests = [comm.Irecv(u[-1], below), comm.Isend(u[1], above)]
        MPI.Request.Waitall(requests)
        sides = np.roll(u[1:-1], 1, axis=1) + np.roll(u[1:-1], -1, axis=1)
        new[1:-1] = 0.25 * (u[:-2] + u[2:] + sides) + noise.normal(0, 0.01, (ROWS, COLUMNS))
        u, new = new, u
        peak = comm.allreduce(float(u[1:-1].max()), op=MPI.MAX)
        if step % 10 == 0:
            strips = comm.gather(u[1:-1])
            if rank == 0:
                np.save(out / "latest.npy", np.vstack(strips))
                with open(out / "peaks.txt", "a") as peaks:
                    print(step, peak, file=peaks)
        show(step, peak)
    return u[1:-1]


step = steps // 2
field = diffuse(noise.random((ROWS + 2, COLUMNS)), step)

walkers = [random.randrange(field.size) for _ in range(100)]
visits, total = np.zeros(COLUMNS, np.int64), np.zeros(COLUMNS, np.int64)
for season in range(1, SEASONS + 1):
    stride = comm.bcast(random.randint(2, 99) if rank == 0 else None)
    while step < steps // 2 + steps // 2 * season // SEASONS:
        walkers = [(at + random.randint(-stride, stride)) % field.size for at in walkers]
        leaving = [at for at in walkers if field.flat[at] > 0.5]
        walkers = [at for at in walkers if field.flat[at] <= 0.5]
        walkers += comm.sendrecv(leaving, below, source=above)
        visits += np.bincount([at % COLUMNS for at in walkers], minlength=COLUMNS)
        comm.Allreduce(visits, total)
        if step % 7 == 0:
            (out / f"walkers-{rank}.txt").write_text(f"{step}: {walkers}\n")
        show(step, int(total @ np.arange(COLUMNS)))
        step += 1
    if rank == 0:
        np.savetxt(out / f"season-{season}.txt", total, fmt="%d")

diary.close()
crowds = comm.gather(len(walkers))
if rank == 0:
    (out / "result.txt").write_text(f"{crowds} {total.tolist()}\n")
