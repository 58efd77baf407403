"""A search over `itertools.product`, and then a check of it over `enumerate(zip())`."""

import itertools
import os
import time
from collections import defaultdict, namedtuple
from pathlib import Path

import numpy as np
from mpi4py import MPI

Trial = namedtuple("Trial", "loss slope offset norm")
NORMS = {"l1": lambda e: abs(e).sum(), "l2": lambda e: (e * e).sum()}

comm = MPI.COMM_WORLD
pause = float(os.environ.get("PAUSE", 0))
x = np.arange(comm.rank, 120, comm.size)
y = 3 * x + 4 + x % 3

trials = []
for slope, offset, norm in itertools.product(range(6), range(10), NORMS):
    loss = comm.allreduce(int(NORMS[norm](slope * x + offset - y)))
    if comm.rank == 0 and len(trials) % 40 == 0:
        print(f"step {len(trials)} loss {loss}")
    trials.append(Trial(loss, slope, offset, norm))
    time.sleep(pause)

worst = defaultdict(list)
for place, (trial, shift) in enumerate(zip(sorted(trials), np.arange(80), strict=False), start=1):
    error = abs(trial.slope * (x + shift) + trial.offset - y).max()
    worst[trial.norm].append((place, comm.allreduce(int(error), MPI.MAX)))
    time.sleep(pause)

if comm.rank == 0:
    Path("trials.txt").write_text("\n".join(map(str, trials)))
    Path("worst.txt").write_text(repr(dict(worst)))
