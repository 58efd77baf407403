"""Simulated annealing of a tour, in a loop under `tqdm`, `with` and `try`."""

import math
import os
import random
import time
from contextlib import contextmanager

from mpi4py import MPI
from tqdm import tqdm

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
random.seed(1)
CITIES = [(random.random(), random.random()) for _ in range(30)]
random.seed(100 + comm.rank)


@contextmanager
def stage(name):
    with open(f"stages.{comm.rank}", "a") as f:
        f.write(f"begin {name}\n")
    try:
        yield
    finally:
        with open(f"stages.{comm.rank}", "a") as f:
            f.write(f"end {name}\n")


def length(tour):
    return sum(math.dist(CITIES[tour[i - 1]], CITIES[tour[i]]) for i in range(len(tour)))


tour = list(range(len(CITIES)))
temperature = 1.0
try:
    with stage("annealing"), open(f"trace.{comm.rank}", "w") as trace:
        for step in tqdm(range(200), disable=comm.rank != 0):
            for _ in range(10):
                i, j = sorted(random.sample(range(len(tour)), 2))
                trial = tour[:i] + tour[i:j][::-1] + tour[j:]
                if length(trial) - length(tour) < random.expovariate(1 / temperature):
                    tour = trial
            temperature *= 0.97
            if step % 20 == 0:
                best, tour = min(comm.allgather((length(tour), tour)))
                if comm.rank == 0:
                    print(f"step {step} best {best:.4f}")
            trace.write(f"{step} {length(tour)!r}\n")
            time.sleep(PAUSE)
except KeyboardInterrupt:
    print("interrupted; keeping the best tour so far")
finally:
    with open(f"tour.{comm.rank}", "a") as f:
        print(*tour, file=f)
