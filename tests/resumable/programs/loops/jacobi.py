"""Jacobi's method with a constant matrix: a `while` on convergence, which ends by `return`."""

import os
from time import sleep

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
DELAY = float(os.getenv("PAUSE", "0"))


def solve(rows, b, diagonal, mine, tolerance=1e-9):
    """Return the solution and the residual of every sweep."""
    x = np.zeros(rows.shape[1])
    residuals = []
    while True:
        r = b - (rows * x).sum(axis=1)
        residuals.append(WORLD.allreduce(float(abs(r).max()), op=MPI.MAX))
        if WORLD.rank == 0 and len(residuals) % 40 == 1:
            print(f"step {len(residuals) - 1} residual {residuals[-1]:.3e}")
        if residuals[-1] < tolerance:
            return x, residuals
        WORLD.Allgather(x[mine] + r / diagonal, x)
        sleep(DELAY)


def main():
    n = 16 * WORLD.size
    a = np.random.RandomState(3).rand(n, n) if WORLD.rank == 0 else np.empty((n, n))
    WORLD.Bcast(a)
    np.fill_diagonal(a, 0)
    np.fill_diagonal(a, a.sum(axis=1) / 0.9)
    mine = slice(16 * WORLD.rank, 16 * (WORLD.rank + 1))
    x, residuals = solve(a[mine], np.ones(16), a.diagonal()[mine], mine)
    if WORLD.rank == 0:
        np.savetxt("x.txt", x)
        np.savetxt("residuals.txt", residuals)


main()
