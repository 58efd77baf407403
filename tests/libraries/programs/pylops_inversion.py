"""Applies distributed operators, and solves a least-squares problem, with pylops-mpi."""

import numpy as np
import pylops
import pylops_mpi
from mpi4py import MPI
from reporting import report

comm = MPI.COMM_WORLD
whole = np.random.default_rng(1).normal(size=comm.size * 20)
x = pylops_mpi.DistributedArray.to_dist(whole)

# Each rank has one well-conditioned block.
block = 5 * np.eye(20) + np.random.default_rng(comm.rank).uniform(-0.3, 0.3, (20, 20))
blocks = pylops_mpi.MPIBlockDiag([pylops.MatrixMult(block)])
start = pylops_mpi.DistributedArray.to_dist(np.zeros_like(whole))
solution = pylops_mpi.cgls(blocks, blocks @ x, x0=start, niter=30, tol=1e-24)[0].asarray()
np.testing.assert_allclose(solution, whole, atol=1e-9)

# Derivatives exchange halos, and the adjoint of a stack is a sum over the ranks.
shape = (comm.size * 4, 5)
derivative = pylops_mpi.MPIFirstDerivative(shape, order=5)
stack = pylops_mpi.MPIVStack([pylops.MatrixMult(block)])
result = {
    "ranks": len(x.local_shapes),
    "norms": [float(np.squeeze(x.norm(order))) for order in (1, 2, np.inf)],
    "derivative": (derivative @ x).asarray().tolist(),
    "adjoint": (derivative.H @ x).asarray().tolist(),
    "laplacian": (pylops_mpi.MPILaplacian(shape, axes=(0, 1)) @ x).asarray().tolist(),
    "stack": (stack.H @ x).asarray().tolist(),
}
if comm.rank == 0:
    report(result)
