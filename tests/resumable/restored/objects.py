"""Objects that set-up made and that something other than a variable refers to."""

import contextlib
import functools
import io
import os
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse.linalg
from mpi4py import MPI

comm = MPI.COMM_WORLD
PAUSE = float(os.environ.get("PAUSE", 0))
DONE = object()


@dataclass
class Account:
    entries: list = field(default_factory=list)
    opened = 0

    @functools.cached_property
    def first_total(self):
        return sum(self.entries)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        results.append(("closed", len(self.entries), self.first_total))


class Slotted:
    __slots__ = ("count", "later")


def remember(value, seen=[]):  # noqa: B006
    seen.append(value)
    return len(seen)


def make_counter():
    count = 0

    def counter():
        nonlocal count
        count += 1
        return count

    return counter


def run(account, notes):
    u, v = np.zeros(8), np.ones(8, order="F")
    raw = bytearray(8)
    over_raw = np.frombuffer(raw, np.uint8)
    window, recent = u[2:5], deque(maxlen=3)
    by_parity, ordered, marks = defaultdict(list), OrderedDict(), set()
    slotted, counter, readers, state = Slotted(), make_counter(), [], None
    slotted.count = 0
    solve = scipy.sparse.linalg.factorized(2 * scipy.sparse.eye(8, format="csc"))
    for step in range(200):
        if step % 50 == 0 and comm.rank == 0:
            print("step", step)
        time.sleep(PAUSE)
        u, v = v, u
        u += solve(v) % 7 + comm.allreduce(step)
        over_raw[step % 8] += 1
        recent.append(step)
        by_parity[step % 2].append(step)
        ordered[step % 5] = step
        ordered.move_to_end(step % 5, last=False)
        marks.add(step % 13)
        slotted.count += counter() + remember(step)
        account.entries.append(step)
        Account.opened += 1
        notes.write(f"{step},")
        if step == 3:
            slotted.later, state = account.first_total, DONE
            readers.append(lambda: step)  # noqa: B023  # it must go on following the variable
    return (
        (u.tolist(), v.tolist(), window.tolist(), u.flags.owndata, list(raw), list(recent)),
        (dict(by_parity), list(ordered.items()), sorted(marks), slotted.count, slotted.later),
        (readers[0](), state is DONE, Account.opened),
    )


results = []
with Account() as account, contextlib.closing(io.StringIO()) as notes:
    results.append(run(account, notes))
    results.append(notes.getvalue())
with open(f"result{comm.rank}.txt", "w") as out:
    print(*results, sep="\n", file=out)
