"""Gives each rank a vp, its *home*, in the middle of one of `size` equal parts of the space.

Neighbouring ranks therefore share a peer, and a small change in the peers' shares moves no rank.
"""

from phoenix._space.vpset import SPACE, VpSet


def home(rank: int, size: int) -> int:
    """The vp of `rank`."""
    return (2 * rank + 1) * SPACE // (2 * size)


def living_in(vps: VpSet, size: int) -> list[int]:
    """The ranks whose vps are among `vps`, in order."""
    return [
        rank
        for lo, hi in vps.intervals()
        for rank in range(_homes_below(lo, size), _homes_below(hi, size))
    ]


def _homes_below(vp: int, size: int) -> int:
    return (2 * size * vp + SPACE - 1) // (2 * SPACE)
