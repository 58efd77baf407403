"""Gravitating bodies, in a program that has a restart file of its own and goes on from it."""

import os
import pickle
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
RESTART = f"restart.{comm.rank}.pkl"
PAUSE = float(os.environ.get("PAUSE", 0))


def save(step, position, velocity):
    with open(RESTART + ".tmp", "wb") as f:
        pickle.dump((step, position.tolist(), velocity.tolist()), f)
    if os.path.exists(RESTART):
        os.replace(RESTART, RESTART + ".bak")
    os.rename(RESTART + ".tmp", RESTART)


def main():
    if os.path.exists(RESTART):
        with open(RESTART, "rb") as f:
            first, position, velocity = pickle.load(f)
        position, velocity = np.array(position), np.array(velocity)
        mode = "a"
    else:
        first, mode = 0, "w"
        position, velocity = np.random.default_rng(comm.rank).normal(size=(2, 6, 3))

    with open(f"energy.{comm.rank}.dat", mode, buffering=1) as energy:
        energy.write(f"# from step {first}\n")
        for step in range(first, 200):
            apart = np.concatenate(comm.allgather(position)) - position[:, None]
            softened = (apart**2).sum(axis=2, keepdims=True) + 0.1
            velocity += 0.01 * (apart / (softened * np.sqrt(softened))).sum(axis=1)
            position += 0.01 * velocity
            energy.write(f"{step} {(velocity**2).sum() / 2:.17g}\n")
            if step % 7 == 6:
                save(step + 1, position, velocity)
            if comm.rank == 0 and step % 50 == 0:
                print("step", step)
            time.sleep(PAUSE)
    np.save(f"final.{comm.rank}.npy", position)


main()
