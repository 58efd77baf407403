"""The plate of heat.py as an ordinary mpi4py program. Both commands print the same.

phoenix-run --mpi4py -n 2 examples/mpi_heat.py
mpiexec -n 2 python examples/mpi_heat.py
"""

import numpy as np
from mpi4py import MPI

N, STEPS = 64, 200

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
above = rank - 1 if rank > 0 else MPI.PROC_NULL
below = rank + 1 if rank < size - 1 else MPI.PROC_NULL

u = np.zeros((N * (rank + 1) // size - N * rank // size + 2, N + 2))
u[0] = 100.0 if rank == 0 else 0.0
for _ in range(STEPS):
    comm.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
    comm.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
    new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    change = comm.allreduce(np.max(new - u[1:-1, 1:-1], initial=0.0), op=MPI.MAX)
    u[1:-1, 1:-1] = new

strips = comm.gather(u[1:-1, 1:-1])
if rank == 0:
    print(f"after {STEPS} steps: mean temperature {np.vstack(strips).mean()}, last change {change}")
