"""A master that hears its workers on ANY_SOURCE. A worker receives once before its `while`."""

import os
import time
from enum import IntEnum

from mpi4py import MPI

Tag = IntEnum("Tag", "WORK DONE QUIT")
comm = MPI.COMM_WORLD
status = MPI.Status()


def collatz(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def master():
    tasks = list(range(400))
    results = []
    for worker in range(1, comm.size):
        comm.send(tasks.pop(0), dest=worker, tag=Tag.WORK)
    busy = comm.size - 1
    while busy > 0:
        result = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
        if len(results) % 100 == 0:
            print("step", len(results))
        results.append(result)
        if tasks:
            comm.send(tasks.pop(0), dest=status.Get_source(), tag=Tag.WORK)
        else:
            comm.send(None, dest=status.Get_source(), tag=Tag.QUIT)
            busy -= 1
    with open("longest.txt", "w") as f:
        for task, steps in sorted(results):
            f.write(f"{task} {steps}\n")
    return 0


def worker():
    done = 0
    task = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
    while status.Get_tag() != Tag.QUIT:
        longest = max(collatz(n) for n in range(10 * task + 1, 10 * task + 11))
        time.sleep(float(os.environ.get("PAUSE", 0)))
        comm.send((task, longest), dest=0, tag=Tag.DONE)
        done += 1
        task = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
    return done


total = comm.reduce(master() if comm.rank == 0 else worker())
if comm.rank == 0:
    with open("count.txt", "w") as f:
        f.write(f"{total} tasks\n")
