"""Sharing this machine's cores among peers."""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from phoenix._runtime.cores import allowed_cpus, usable_cores
from phoenix.errors import UsageError

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def with_thread_caps(
    environment: Mapping[str, str], peers: int, cores: int | None = None
) -> dict[str, str]:
    """An environment in which each of `peers` keeps BLAS to its share of at most `cores`."""
    capped = dict(environment)
    # The libraries fall back on OpenMP's variable, so setting theirs would override the user's.
    if not capped.get("OMP_NUM_THREADS"):
        threads = str(max(1, min(usable_cores(), cores or usable_cores()) // peers))
        capped.update({name: capped.get(name) or threads for name in _THREAD_VARIABLES})
    return capped


def binding_order(topology: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """The allowed CPUs, with one hardware thread of every core before the second of any."""
    taken: collections.Counter[str] = collections.Counter()
    turns = {}
    for cpu in sorted(allowed_cpus()):
        try:
            core = (topology / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        except OSError:
            core = str(cpu)
        turns[cpu] = taken[core]
        taken[core] += 1
    return sorted(turns, key=turns.__getitem__)


@contextlib.contextmanager
def bound_to(cpu: int | None) -> Iterator[None]:
    """A process started inside is bound from its first instruction, so all its threads are."""
    if cpu is None:
        yield
        return
    if not hasattr(os, "sched_setaffinity"):
        raise UsageError("this system cannot bind a process to a core; use --bind-to none")
    before = allowed_cpus()
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def show_cpus(cpus: list[int]) -> str:
    """As in `0-3,8`."""
    among = set(cpus)
    firsts = sorted(cpu for cpu in among if cpu - 1 not in among)
    lasts = sorted(cpu for cpu in among if cpu + 1 not in among)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
