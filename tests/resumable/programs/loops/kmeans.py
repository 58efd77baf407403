"""k-means from several starts: nested loops in one function, with `continue` and `else`."""

import os
import time

import numpy as np
from mpi4py import MPI


def fit(comm: MPI.Intracomm, points: np.ndarray, k: int, pause: float) -> list[tuple]:
    rng = np.random.default_rng(5)
    found = []
    for attempt in range(3):
        centres = rng.integers(0, 1000, (k, 2))
        for step in range(70):
            time.sleep(pause)
            if comm.rank == 0 and step % 35 == 0:
                print(f"step {70 * attempt + step} of attempt {attempt}")
            distances = ((points[:, None] - centres) ** 2).sum(axis=2)
            sums = np.zeros((k, 3), dtype=np.int64)
            np.add.at(sums, distances.argmin(axis=1), np.c_[points, np.ones(len(points), int)])
            comm.Allreduce(MPI.IN_PLACE, sums)
            if step % 9 == 4 or not sums[:, 2].all():
                centres[sums[:, 2].argmin()] = rng.integers(0, 1000, 2)
                continue
            centres = sums[:, :2] // sums[:, 2:]
            if comm.allreduce(int(distances.min(axis=1).sum())) == 0:
                break
        else:
            found.append((attempt, centres.tolist()))
    return found


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    data = np.random.default_rng(0).integers(0, 1000, (world.size, 100, 2))
    answer = fit(world, world.scatter(list(data)), 5, float(os.environ.get("PAUSE", 0)))
    if world.rank == 0:
        with open("centres.txt", "w") as out:
            out.writelines(f"{each}\n" for each in answer)
