"""Advects a pulse, and saves a picture with matplotlib every few steps."""

import os
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
frames = Path("frames")

if comm.rank == 0:
    import matplotlib

    matplotlib.use("Agg")
    import matplotlib.pyplot as plt

    frames.mkdir(exist_ok=True)
    for stale in frames.glob("*.png"):
        stale.unlink()

x = np.arange(40) + 40 * comm.rank
q = 1 / (1 + ((x - 20) / 4) ** 2)

for n in range(200):
    inflow = comm.sendrecv(q[-1], (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size)
    q -= 0.5 * np.diff(q, prepend=inflow)
    if n % 20 == 0:
        pieces = comm.gather(q)
        if comm.rank == 0:
            fig, ax = plt.subplots(figsize=(2, 1), dpi=40)
            ax.plot(np.concatenate(pieces))
            ax.set_axis_off()
            fig.savefig(frames / f"q{n:03d}.png")
            plt.close(fig)
            print("step", n, "drawn")
    time.sleep(pause)

q.tofile(f"q{comm.rank}.bin")
