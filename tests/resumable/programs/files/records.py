"""Fills a binary file in place, each rank at its own records, while it loops over an input."""

import os
import struct
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
RECORD = struct.Struct("<iq")
LINES = 200

if comm.rank == 0:
    with open("input.txt", "x") as f:
        f.writelines(f"{n * n % 1009}\n" for n in range(LINES))
    with open("table.bin", "wb") as f:
        f.truncate(RECORD.size * LINES * comm.size)
comm.Barrier()

value = comm.rank
with open("input.txt") as numbers, open("table.bin", "r+b", buffering=0) as table:
    for index, line in enumerate(numbers):
        value = (comm.scan(value) * 7 + int(line)) % 999983
        table.seek(RECORD.size * (index * comm.size + comm.rank))
        table.write(RECORD.pack(index, value))
        if comm.rank == 0 and index % 50 == 0:
            print("step", index, value)
        comm.Barrier()
        time.sleep(pause)

comm.Barrier()
if comm.rank == 0:
    os.remove("input.txt")
