"""The ordinary mpi4py programs that resumable.py times, with and without `--recover`.

They report on the standard output, because a restore would put a file back. They do not import
`harness`, whose variables would then be part of every checkpoint.
"""

import json
import os
import sys
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
other = 1 - comm.rank


def relax(kib: int, sweeps: int, steps: int) -> None:
    """Changes all of its state in every step, and says when every rank has begun one."""
    u = np.random.default_rng(comm.rank).random(kib * 128)
    halo = np.zeros(8)
    for step in range(steps):
        comm.Sendrecv(u[-8:], other, recvbuf=halo, source=other)
        if comm.rank == 0:
            print(f"step {step} at {time.monotonic()} in {os.getpid()}", flush=True)
        for _ in range(sweeps):
            u *= 0.5
            u += halo.mean()


def inner_loop(count: int) -> None:
    total = 0
    for _ in range(100):
        for number in range(count // 100):
            total += number & 3


def outermost_loop(count: int) -> None:
    total = 0
    for number in range(count):
        total += number & 3


def ping_pong(count: int) -> None:
    data, room = np.ones(1), np.ones(1)
    for _ in range(count):
        if comm.rank == 0:
            comm.Send(data, other)
            comm.Recv(room, other)
        else:
            comm.Recv(room, other)
            comm.Send(data, other)


def seconds_for_each(loop, count: int) -> float:
    comm.Barrier()
    began = time.perf_counter()
    loop(count)
    comm.Barrier()
    return (time.perf_counter() - began) / count


def tight(iterations: int, round_trips: int) -> None:
    # There is no loop around these, so that each is the outermost in its turn.
    figures = {
        "inner": seconds_for_each(inner_loop, iterations) * 1e9,
        "outermost": seconds_for_each(outermost_loop, iterations) * 1e9,
        "latency": seconds_for_each(ping_pong, round_trips) * 0.5e6,
    }
    if comm.rank == 0:
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    {"relax": relax, "tight": tight}[sys.argv[1]](*map(int, sys.argv[2:]))
