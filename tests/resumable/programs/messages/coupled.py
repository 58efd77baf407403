"""An ocean and an atmosphere on sub-communicators, each in a loop of its own, at its own rate."""

import os
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
HALF = world.size // 2
is_ocean = world.rank >= HALF
team = world.Split(int(is_ocean), world.rank)
partner = (world.rank + HALF) % world.size


def mean_of(values):
    return sum(team.allgather(float(values.mean()))) / team.size


def atmosphere():
    air = np.linspace(0, 10 + team.rank, 20)
    for hour in range(200):
        if world.rank == 0 and hour % 48 == 0:
            print(f"step {hour}")
        air += 0.01 * (mean_of(air) - air) + 0.05 * (hour % 24 - 11.5)
        if hour % 4 == 3:
            world.send(air, partner)
            air += 0.1 * (world.recv(source=partner) - air)
        time.sleep(PAUSE)
    return air


def ocean():
    water = np.full(20, 4.0 + team.rank)
    remaining = 50
    while remaining:
        air = world.recv(source=partner)
        world.send(water, partner)
        # A communicator that lives for one iteration.
        scratch = team.Dup()
        water += 0.02 * (air - water) + 1e-3 * scratch.allreduce(float(water.max()), MPI.MAX)
        scratch.Free()
        remaining -= 1
    return water


state = ocean() if is_ocean else atmosphere()
parts = team.gather(state)
if team.rank == 0:
    np.savetxt("ocean.txt" if is_ocean else "atmosphere.txt", parts)
