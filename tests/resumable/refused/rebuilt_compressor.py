"""The loop uses a compressor, which cannot be saved. A full flush makes it as good as new."""

import os
import time
import zlib

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
packer = zlib.compressobj(wbits=-15)  # phoenix: rebuild packer

total = 0
for step in range(200):
    packed = packer.compress(b"%d" % total * step) + packer.flush(zlib.Z_FULL_FLUSH)
    total += comm.allreduce(len(packed))
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)


with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
