"""MPI's objects, made before the loop and inside it, and open across iterations."""

import os
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
other = 1 - comm.rank

grid = np.zeros((4, 4))
column = MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
receive = comm.Recv_init([grid, 1, column], other, 1)
column.Free()
receive.Start()
shared = MPI.Win.Allocate_shared(16 if comm.rank == 0 else 0, 8, comm=comm)
counters = np.frombuffer(shared.Shared_query(0)[0], np.int64)
counters[comm.rank] = 0
shared.Lock_all()
big, arrived = np.zeros(200_000), np.zeros(200_000)
mine, both = np.zeros(1), np.zeros(1)
twin = summing = sending = message = None
log, began = [], MPI.Wtime()

for step in range(200):
    if step % 50 == 0 and comm.rank == 0:
        print("step", step)
    time.sleep(PAUSE)
    if step == 2:
        twin = comm.Create_cart([2], periods=[True])
        summing = twin.Allreduce_init(mine, both)
        key = MPI.Comm.Create_keyval()
        twin.Set_attr(key, "cached")
        MPI.Attach_buffer(bytearray(2**21))
    if summing:
        mine[0] = step + comm.rank
        summing.Start()
        summing.Wait()
        log.append((both[0], twin.Shift(0, 1), twin.Get_attr(key)))
    if sending:
        comm.Recv(arrived, other, 2)
        sending.Wait()
        log.append((arrived[-1], message.recv()))
    big[-1] = step
    sending = comm.Issend(big, other, 2)
    comm.send(step * 3, other, 3)
    message = comm.mprobe(other, 3)
    comm.Send(np.full(4, float(step)), other, 1)
    receive.Wait()
    log.append(grid[:, 0].sum())
    receive.Start()
    counters[comm.rank] += step
    assert MPI.Wtime() >= began
    began = MPI.Wtime()

comm.Recv(arrived, other, 2)
sending.Wait()
message.recv()
receive.Cancel()
receive.Wait()
shared.Unlock_all()
comm.Bsend(big, other, 4)
comm.Recv(arrived, other, 4)
MPI.Detach_buffer()
comm.Barrier()
with open(f"result{comm.rank}.txt", "w") as out:
    print(counters.tolist(), log, file=out)
