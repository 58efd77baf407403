"""Keeps balancing from giving a host more of the job's state than its memory can hold.

Each member says how much memory was free on its host when it started, and each checkpoint tells the
leader how large the state is. Like the rest of balancing, this takes the state to be spread evenly
over the vps.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from phoenix import _limits
from phoenix._protocol.roster import Member

# The shares are worked out again when the size of the state has changed by this fraction.
_NOTABLE_CHANGE = 0.1


def memory_by_host(members: Iterable[Member]) -> dict[str, float]:
    """How many bytes the job may use on each host. That is infinite if no peer there has said.

    A later peer sees less memory free, because the earlier ones use some. So the most counts.
    """
    free: defaultdict[str, int] = defaultdict(int)
    for member in members:
        free[member.host] = max(free[member.host], member.memory_bytes)
    return {host: size_bytes or math.inf for host, size_bytes in free.items()}


@dataclass
class MemoryLimits:
    """How much memory the job needs in all, and which hosts are too small for their shares."""

    needed_bytes: int = 0  # for the state and all its copies; 0 if that is not known
    is_limiting: bool = False  # the last weights that `limit` returned were not those it was given
    warnings: list[str] = field(default_factory=list)  # for the coordinator to show and remove
    warned_of: set[str] = field(default_factory=set)  # hosts

    def note_need(self, needed_bytes: int) -> bool:
        """Record the memory that the job needs, and return whether that has changed notably."""
        is_news = abs(needed_bytes - self.needed_bytes) > _NOTABLE_CHANGE * self.needed_bytes
        if is_news:
            self.needed_bytes = needed_bytes
        return is_news

    def limit(self, weights: dict[int, float], members: Mapping[int, Member]) -> dict[int, float]:
        """Return `weights`, lowered for the peers of each host that could not hold its share.

        The other hosts take up the difference. If all the memory together is too little, the shares
        are in proportion to it.
        """
        self.is_limiting = False
        if not self.needed_bytes:
            return weights
        memory = memory_by_host(members[peer] for peer in weights)
        wanted: defaultdict[str, float] = defaultdict(float)
        for peer, weight in weights.items():
            wanted[members[peer].host] += weight
        # Balancing may leave a share larger than it is meant to be.
        needed = min(self.needed_bytes * (1 + _limits.SHARE_TOLERANCE), sum(memory.values()))
        shares, share_left, weight_left = {}, 1.0, sum(wanted.values())
        for host in sorted(wanted, key=lambda host: memory[host] / wanted[host]):
            fair = share_left * wanted[host] / weight_left
            shares[host] = min(fair, memory[host] / needed)
            share_left, weight_left = share_left - shares[host], weight_left - wanted[host]
            if shares[host] < fair * (1 - _NOTABLE_CHANGE / 10):
                self.is_limiting = True
                self._warn_of(host, memory[host])
        if not self.is_limiting:
            return weights
        hosts = {peer: members[peer].host for peer in weights}
        return {peer: weights[peer] * shares[host] / wanted[host] for peer, host in hosts.items()}

    def _warn_of(self, host: str, memory_bytes: float) -> None:
        if host not in self.warned_of:
            self.warned_of.add(host)
            self.warnings.append(
                f"{host} gets a smaller share of the job than its weight asks for, since it has "
                f"{memory_bytes / _limits.GIB:.3g} GiB of memory, and the job's state with its "
                f"copies takes up to {self.needed_bytes / _limits.GIB:.3g} GiB"
            )
