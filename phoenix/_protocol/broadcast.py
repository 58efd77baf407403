"""One step of a range broadcast.

A broadcast carries its target. A receiver keeps the part that it holds and passes on the rest, so
the deliveries tile the target whatever each peer believes. A stale map only costs extra hops: a
step either divides the target or follows all of it to a more recent holder.
"""

from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet


def split(target: VpSet, ownership: Ownership) -> list[tuple[int, VpSet]]:
    """Choose the next hops of a broadcast: at most two `(next peer, part)` pairs.

    `target` excludes the vps that the caller keeps. Each part covers half of the peers that hold
    the target, and goes to one of those peers. No peer's share is ever cut in two, so each holder
    gets one copy, after at most log2(peers) hops.
    """
    shares = ownership.partition(target)
    if len(shares) <= 2:
        return list(shares.items())
    holders = list(shares)
    middle = (len(holders) + 1) // 2
    first_half = VpSet.union_of(shares[holder] for holder in holders[:middle])
    return [(holders[0], first_half), (holders[middle], target - first_half)]
