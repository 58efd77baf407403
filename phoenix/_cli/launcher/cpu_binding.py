"""Divides this machine's cores among peers, by capping BLAS threads and by binding to CPUs."""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from phoenix._runtime.host.cores import allowed_cpus, usable_cores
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
    """Return `environment` with variables that limit each peer's BLAS and OpenMP threads.

    The usable cores, or `cores` if that is fewer, are divided equally among `peers`. Variables that
    the user has set are kept.
    """
    capped = dict(environment)
    # The BLAS libraries fall back on OMP_NUM_THREADS. If the user has set that, setting the
    # libraries' own variables would override it.
    if not capped.get("OMP_NUM_THREADS"):
        threads = str(max(1, min(usable_cores(), cores or usable_cores()) // peers))
        capped.update({name: capped.get(name) or threads for name in _THREAD_VARIABLES})
    return capped


def binding_order(topology: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """Return the allowed CPUs in the order in which peers are bound to them.

    One hardware thread of every core comes before the second thread of any core.
    """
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
    """Bind this process to `cpu` for the duration of the block, unless `cpu` is None.

    A child that is started in the block inherits the binding before it can create any threads, so
    all of its threads are bound.
    """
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
    """Format CPU numbers as ranges, such as `0-3,8`."""
    among = set(cpus)
    firsts = sorted(cpu for cpu in among if cpu - 1 not in among)
    lasts = sorted(cpu for cpu in among if cpu + 1 not in among)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
