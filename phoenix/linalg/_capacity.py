"""Whether a matrix fits the job's memory. All peers get the same answer."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from phoenix import _limits
from phoenix._api.calls import gather
from phoenix._runtime.current import current
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as
from phoenix.linalg._files.source import local_memory_bytes
from phoenix.linalg._tiles import free_unreachable

# Smaller matrices are not worth a round of messages.
SURELY_FITS_BYTES = 16 * _limits.MIB

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the statistics, and which of them cannot be reclaimed: for cgroup v2, then v1.
_CONTAINER_FILES = [
    (_CGROUP / "memory.max", _CGROUP / "memory.stat", "anon"),
    (_CGROUP / "memory/memory.limit_in_bytes", _CGROUP / "memory/memory.stat", "total_rss"),
]


def _figure(path: Path, name: str) -> int:
    return int(dict(line.split()[:2] for line in path.read_text().splitlines())[name])


def free_bytes() -> int:
    """What this host, or container, can still give."""
    free = [local_memory_bytes()]
    with suppress(OSError, KeyError, ValueError):
        free.append(_figure(Path("/proc/meminfo"), "MemAvailable:") * _limits.KIB)
    for limit, statistics, used in _CONTAINER_FILES:
        with suppress(OSError, KeyError, ValueError):  # an absent limit reads "max"
            free.append(int(limit.read_text()) - _figure(statistics, used))
    return max(0, min(free))


@dataclass(frozen=True)
class Capacity:
    spread_bytes: int  # the largest matrix that fits when it is shared out as the vps are
    whole_bytes: int  # the largest of which every peer can hold a copy
    peers: int


def refuse_over(room_bytes: int, needed_bytes: int, what: str, advice: str) -> None:
    if needed_bytes > room_bytes:
        raise MemoryError(
            f"{what} takes {needed_bytes / _limits.GIB:,.2f} GiB, and the job has room for "
            f"{room_bytes / _limits.GIB:,.2f} GiB; {advice}"
        )


@stored_as("phoenix.linalg.capacity:_describe")
def _describe(vps: VpSet) -> tuple[str, int, int, int]:
    return os.uname().nodename, current("a matrix").me, vps.size, free_bytes()


async def survey() -> Capacity:
    free_unreachable()
    parts = await gather(_describe)
    shares: Counter[str] = Counter()
    for host, _, size, _ in parts:
        shares[host] += size
    peers = Counter({peer: host for host, peer, _, _ in parts}.values())
    return Capacity(
        spread_bytes=min(free * SPACE // shares[host] for host, _, _, free in parts),
        whole_bytes=min(free // peers[host] for host, _, _, free in parts),
        peers=peers.total(),
    )
