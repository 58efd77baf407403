"""Loops over many kinds of iterable, one after another, and a rank that finishes early."""

import itertools
import os
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from tqdm import tqdm

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
seen = []
tqdm.set_lock(threading.RLock())  # its default is a semaphore, of which a kill draws a warning


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


def visit(item):
    if not seen:
        print("step 0")
    seen.append(item)
    time.sleep(PAUSE)


def work():
    queue = [1]
    for item in queue:
        visit(item)
        if len(queue) < 40:
            queue.append(item * 3 % 101)
    table = dict.fromkeys(range(40), 0)
    for index, key in enumerate(tqdm(table, disable=True)):
        table[key] = index
        visit(key)
    for pair in itertools.pairwise(np.arange(41).tolist()):
        visit(pair)
    for left in Countdown(60):
        visit(left)
        if left == 20:
            break
    else:
        seen.append("not broken")
    return [sweep(start) for start in (0, 100)], table


def sweep(start):
    global total
    total = start
    for cell in np.ndindex(4, 5):
        total += sum(cell)
        visit(total)
    else:
        total += 1
    return total


if comm.rank == 1:
    sys.exit()
result = work()
with open("result.txt", "w") as out:
    print(result, seen, file=out)
