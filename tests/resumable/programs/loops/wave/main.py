"""A vibrating string. The loop is in a method of a class in a second module."""

import sys

import numpy as np
import solver
from mpi4py import MPI


def main():
    string = solver.String(MPI.COMM_WORLD, solver.Settings(pause=float(sys.argv[1])))
    peaks = []
    string.observers.append(lambda s: peaks.append(s.peak()))
    string.run(until=50.0)
    shape = string.gather()
    if shape is not None:
        np.save("shape.npy", shape)
        np.save("peaks.npy", peaks)
        with open("exchanges.txt", "w") as f:
            print(solver.exchanges, file=f)


if __name__ == "__main__":
    main()
