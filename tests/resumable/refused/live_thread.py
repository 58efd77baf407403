"""A thread of the program's own works beside the loop."""

import os
import threading
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
finished = threading.Event()


def watch_load():
    while not finished.wait(0.05):
        os.getloadavg()


watcher = threading.Thread(target=watch_load)
watcher.start()

total = 0
for step in range(200):
    total += comm.allreduce(step)
    if comm.rank == 0:
        print("step", step)
        with open("history.txt", "a") as history:
            print(step, total, file=history)
    time.sleep(pause)

finished.set()
watcher.join()
with open(f"result{comm.rank}.txt", "w") as out:
    print(total, file=out)
