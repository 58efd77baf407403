"""Raindrops on a pond, as an ordinary mpi4py program. It writes a table and a picture.

phoenix-run --mpi4py -n 2 --recover examples/mpi_waves.py [STEPS]
mpiexec -n 2 python examples/mpi_waves.py [STEPS]
"""

import sys
import zlib

import numpy as np
from mpi4py import MPI

N, STEPS = 512, int(sys.argv[1]) if len(sys.argv) > 1 else 2000

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
above, below = (rank - 1) % size, (rank + 1) % size
y, x = np.ogrid[N * rank // size - 1 : N * (rank + 1) // size + 1, :N]
u, speed = np.zeros((y.size, N)), np.zeros((y.size - 2, N))
rain = np.random.default_rng(1)  # every rank sees the same drops

if rank == 0:
    with open("waves.csv", "w") as table:
        print("step,highest", file=table)

for step in range(1, STEPS + 1):
    if step % 100 == 1:
        row, column = rain.integers(N, size=2)
        u += np.exp(-((y - row) ** 2 + (x - column) ** 2) / 30)
    comm.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
    comm.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
    around = u[:-2] + u[2:] + np.roll(u[1:-1], 1, axis=1) + np.roll(u[1:-1], -1, axis=1)
    speed = 0.998 * speed + 0.25 * (around - 4 * u[1:-1])
    u[1:-1] += speed
    if step % 100 == 0:
        highest = comm.allreduce(u[1:-1].max(), op=MPI.MAX)
        if rank == 0:
            print(f"step {step} of {STEPS}: the highest wave is {highest:.4f}", flush=True)
            with open("waves.csv", "a") as table:
                print(f"{step},{highest}", file=table)

strips = comm.gather(u[1:-1])
if rank == 0:
    pond = np.vstack(strips)
    grey = np.interp(pond, (pond.min(), pond.max()), (0, 255)).astype(np.uint8)
    with open("waves.pgm", "wb") as picture:
        picture.write(f"P5 {N} {N} 255\n".encode() + grey.tobytes())
    print(f"checksum {zlib.crc32(pond):08x}")
