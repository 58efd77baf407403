"""A pipeline whose source runs ahead, so that ranks are at different iterations.

Small headers and 128 KiB frames wait unreceived between the stages.
"""

import os
import time
import zlib
from collections import deque

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
FRAMES, SAMPLES, AHEAD = 200, 16384, 6


def source():
    rng = np.random.default_rng(11)
    in_flight = deque()
    for number in range(FRAMES):
        frame = rng.integers(0, 256, SAMPLES)
        comm.send({"number": number}, 1, tag=0)
        in_flight.append((comm.Issend(frame, 1, tag=1), frame))
        if len(in_flight) > AHEAD:
            in_flight.popleft()[0].Wait()
    comm.send(None, 1, tag=0)
    MPI.Request.Waitall([request for request, _ in in_flight])


def smooth():
    frame, average = np.empty(SAMPLES, np.int64), np.zeros(SAMPLES, np.int64)
    while (header := comm.recv(source=comm.rank - 1, tag=0)) is not None:
        comm.Recv(frame, comm.rank - 1, tag=1)
        average = (3 * average + frame) // 4
        comm.send(header, comm.rank + 1, tag=0)
        comm.Send(average, comm.rank + 1, tag=1)
    comm.send(None, comm.rank + 1, tag=0)


def sink():
    frame = np.empty(SAMPLES, np.int64)
    with open("frames.txt", "w") as out:
        while True:
            header = comm.recv(source=comm.rank - 1, tag=0)
            if header is None:
                break
            comm.Recv(frame, comm.rank - 1, tag=1)
            print(header["number"], zlib.crc32(frame), file=out)
            if header["number"] % 50 == 0:
                print("step", header["number"])
            time.sleep(PAUSE)


{0: source, comm.size - 1: sink}.get(comm.rank, smooth)()
