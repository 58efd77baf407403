"""MPI-IO in set-up, within an iteration, across iterations, between two loops and after them."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
PAUSE = float(os.environ.get("PAUSE", 0))
NEW = MPI.MODE_CREATE | MPI.MODE_EXCL | MPI.MODE_WRONLY
column = MPI.DOUBLE.Create_resized(0, 8 * size).Commit()


def open_columns(name, amode):
    file = MPI.File.Open(comm, name, amode)
    file.Set_view(8 * rank, MPI.DOUBLE, column)
    return file


def save(name, values):
    file = open_columns(name, NEW)
    file.Write_all(values)
    file.Close()


def load_everything(file):
    file.Set_view(0, MPI.DOUBLE)
    values = np.zeros(file.Get_size() // 8)
    file.Read_at_all(0, values)
    file.Close()
    return values


def append(name, values):
    file = MPI.File.Open(comm, name, MPI.MODE_WRONLY | MPI.MODE_APPEND)
    comm.Barrier()  # Open MPI's ranks each find the end for themselves
    file.Write_at_all(file.Get_position() + rank * values.nbytes, values)
    file.Close()


def count_in_place(name):
    file, digits = MPI.File.Open(comm, name, MPI.MODE_RDWR), bytearray(4)
    file.Read_at(4 * rank, digits)
    file.Write_at(4 * rank, b"%04d" % (int(digits) + 1))
    file.Close()


# Set-up reads the user's file, which the loop changes, and reads back what other ranks wrote.
given, start = MPI.File.Open(comm, "counts.txt"), bytearray(4 * size)
given.Read_all(start)
given.Close()
assert start == b"0007" * size
mesh = open_columns(
    f"mesh-{comm.bcast(time.time_ns())}", MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE
)
mesh.Write_all(np.arange(rank, 100.0 * size, size))
mesh.Sync()
assert load_everything(mesh).tolist() == list(range(100 * size))
save("scratch.bin", np.full(80_000, rank + 1.0))  # too large to be recorded when it is opened
assert load_everything(MPI.File.Open(comm, "scratch.bin")).all()
comm.Barrier()
if rank == 0:
    MPI.File.Delete("scratch.bin")

u = np.arange(100.0) + rank
save("table.bin", u)
table = open_columns("table.bin", MPI.MODE_RDONLY)
series = open_columns("series.bin", NEW)
os.journal = MPI.File.Open(comm, "journal.txt", NEW)  # only a library's module leads to this one
tally = MPI.File.Open(comm, "tally.txt", NEW)
part = pending = None
status, factor = MPI.Status(), np.zeros(1)

for step in range(150):
    if step % 50 == 0 and rank == 0:
        print("step", step)
    time.sleep(PAUSE)
    if pending is not None:
        pending.Wait(status)
        part.Write_all_end(u, status if step % 2 else None)
        u[0] += status.Get_count()
    if step % 2:
        table.Read(factor)
    u = u / 2 + factor + comm.allreduce(step)
    os.journal.Write_ordered(b"rank %d, step %d\n" % (rank, step))
    tally.Write_shared(b"|")
    count_in_place("counts.txt")
    append("history.txt", u[:2])
    if step % 5 == 0:
        save(f"snapshot{step}.bin", u)
        if rank == 0 and step >= 20:
            MPI.File.Delete(f"snapshot{step - 20}.bin")
    if step % 40 == 0:
        if part:
            part.Close()
        part = open_columns(f"part{step}.bin", NEW)
    pending = series.Iwrite(u[:3])
    part.Write_all_begin(u)

pending.Wait()
part.Write_all_end(u)
for file in (part, table, tally, os.journal):
    file.Close()
assert load_everything(MPI.File.Open(comm, "snapshot145.bin")).all()

for step in range(50):
    if step == 0 and rank == 0:
        print("second loop")
    time.sleep(1.5 * PAUSE)
    u += comm.allreduce(step)
    series.Set_size(8 * size * (440 - step))
    series.Write_at_all(step, u[:1])

series.Close()
save("result.bin", u)
