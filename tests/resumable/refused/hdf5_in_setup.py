"""Set-up creates an HDF5 file, and the loop opens it again to add each row."""

import os
import time

import h5py
from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
name = f"series{comm.rank}.h5"
with h5py.File(name, "w") as store:
    store.create_dataset("series", (200,), dtype="i8")

total = 0
for step in range(200):
    with h5py.File(name, "r+") as store:
        store["series"][step] = total
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)

with h5py.File(name) as store:
    series = store["series"][:].tolist()
os.remove(name)
with open(f"result{comm.rank}.txt", "w") as out:
    print(total, series, file=out)
