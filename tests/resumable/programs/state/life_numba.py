"""Conway's Life, with kernels that numba must compile: one by a decorator, one by a call."""

import os
import time

import numba
import numpy as np
from mpi4py import MPI


@numba.njit
def generation(board, out):
    rows, columns = board.shape
    for i in range(1, rows - 1):
        for j in range(columns):
            near = -board[i, j]
            for di in range(-1, 2):
                for dj in range(-1, 2):
                    near += board[i + di, (j + dj) % columns]
            out[i, j] = 1 if near == 3 or (near == 2 and board[i, j] == 1) else 0


def count(board):
    alive, i = 0, 1
    while i < board.shape[0] - 1:
        for j in range(board.shape[1]):
            alive += board[i, j]
        i += 1
    return alive


fast_count = numba.njit(count)

comm = MPI.COMM_WORLD
up, down = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
pause = float(os.environ.get("PAUSE", 0))
board = np.random.default_rng(comm.rank).integers(0, 2, (34, 48))
spare = np.zeros_like(board)
census = []

for step in range(200):
    comm.Sendrecv(board[1], up, recvbuf=board[-1], source=down)
    comm.Sendrecv(board[-2], down, recvbuf=board[0], source=up)
    generation(board, spare)
    board, spare = spare, board
    census.append(comm.allreduce(fast_count(board)))
    if comm.rank == 0 and step % 50 == 0:
        print("step", step, "alive", census[-1])
    time.sleep(pause)

np.savetxt(f"board{comm.rank}.txt", board[1:-1], fmt="%d")
with open(f"census{comm.rank}.txt", "w") as f:
    print(census, generation.nopython_signatures, fast_count.nopython_signatures, file=f)
