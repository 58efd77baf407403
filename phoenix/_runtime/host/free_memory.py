"""How much memory this process could still use: what is free on its host, and in its cgroups."""

import os
from contextlib import suppress
from pathlib import Path

from phoenix import _limits
from phoenix._runtime.host.cores import cgroup_folders

# For cgroup v2 and then v1: the file with the memory limit, and the statistic that counts the
# memory which cannot be reclaimed, in the cgroup and all those below it.
_CGROUP_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}


def local_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_field(path: Path, name: str) -> int:
    """Read one number from a file of `name value` lines, such as /proc/meminfo."""
    return int(dict(line.split()[:2] for line in path.read_text().splitlines())[name])


def free_bytes(process: Path = Path("/proc/self")) -> int:
    """The memory that is still available on this host, or under a cgroup's limit if that is less.

    A container's limit is on the root of the tree that it sees. Slurm's `--mem` is on the job's
    cgroup, which is an ancestor of the process's own.
    """
    free = [local_memory_bytes()]
    with suppress(OSError, KeyError, ValueError):
        free.append(_read_field(Path("/proc/meminfo"), "MemAvailable:") * _limits.KIB)
    for folder in cgroup_folders("memory", process):
        for limit_file, statistic in _CGROUP_LIMITS.items():
            with suppress(OSError, KeyError, ValueError):  # an absent limit reads "max"
                limit = int((folder / limit_file).read_text())
                free.append(limit - _read_field(folder / "memory.stat", statistic))
    return max(0, min(free))
