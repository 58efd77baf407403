"""How many cores this process may keep busy: its CPU affinity, cut to its cgroups' quota."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def allowed_cpus(pid: int = 0) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return within_quota(len(allowed_cpus()))


def within_quota(cores: int) -> int:
    """Return `cores`, limited to the cgroup's CPU quota but at least 1.

    The quota is rounded down, since a peer for part of a core would get all peers throttled.
    """
    return max(1, int(min(cores, quota())))


@functools.cache
def quota(process: Path = Path("/proc/self")) -> float:
    """The tightest quota on the process's cgroups and their ancestors, in cores."""
    return min(map(_quota_of, cgroup_folders("cpu", process)), default=math.inf)


def cgroup_folders(controller: str, process: Path) -> list[Path]:
    """The folders of the cgroups, v1 or v2, through which `controller` may limit a process.

    These are the process's own cgroups and all their ancestors. `process` is its folder in /proc.
    """
    try:
        return list(_walk_cgroups(controller, process))
    except (OSError, ValueError):
        return []


def _walk_cgroups(controller: str, process: Path) -> Iterator[Path]:
    groups = {}  # by the type of their file system
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, flags = source.split()
        if kind not in groups or (kind == "cgroup" and controller not in flags.split(",")):
            continue
        root, point = mount.split()[3:5]
        if groups[kind].is_relative_to(root):  # a container sees only its part of the tree
            below = groups[kind].relative_to(root)
            yield from (Path(point, part) for part in (below, *below.parents))


def _quota_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no quota
            allowed, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if allowed > 0 and period > 0:
                return allowed / period
    return math.inf
