"""A loop that uses `sync` and `pkl5`, with a mutex and a unit held from one step to the next."""

import os
import time

from mpi4py import MPI
from mpi4py.util import pkl5, sync

comm = pkl5.Intracomm(MPI.COMM_WORLD)
PAUSE = float(os.environ.get("PAUSE", 0))

counter, mutex = sync.Counter(comm=comm), sync.Mutex(comm=comm)
semaphore = sync.Semaphore(comm.size, comm=comm)
semaphore.acquire()
log = []

for step in range(200):
    if step % 50 == 0 and comm.rank == 0:
        print("step", step)
    time.sleep(PAUSE)
    if mutex.locked():
        mutex.release()
    elif step % comm.size == comm.rank:
        mutex.acquire()
    semaphore.release()
    semaphore.acquire()
    log.append((sorted(comm.allgather(next(counter))), mutex.locked()))

for shared in (counter, mutex, semaphore):
    shared.free()
with open(f"result{comm.rank}.txt", "w") as out:
    print(log, file=out)
