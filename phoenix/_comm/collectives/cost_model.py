"""The cost model, which predicts how long a collective algorithm takes.

An algorithm's formula counts its messages and bytes as a `Cost`. A `CostModel` turns the counts
into seconds by one of two textbook models, Hockney's (alpha-beta) or LogGP. `auto` uses LogGP.

Throughout this package, p is the number of ranks and lg p is ceil(log2 p). n is the size in bytes
of one rank's value, or of one item in scatter, gather, allgather and alltoall. Each algorithm's
docstring gives the textbook formula for a power of two, and its cost function holds for any p. The
formulas use these prices:

    Hockney   a  the time to start a message
              b  the time to send a byte
    LogGP     L  the latency of the network
              o  the processor's overhead at each end of a message, so a = L + 2o
              g  the gap between messages that do not wait for each other
              G  the time to send a byte, the same as b
    Both      y  the time to combine a byte in a reduction

Both models assume that a rank can send and receive at once at no extra cost. That is far from true
when one core does both, so the LogGP prediction here adds a surcharge for each such step and for
its bytes.
"""

import math
import os
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from typing import NamedTuple

from phoenix.errors import UsageError

VARIABLE = "PHOENIX_COST_MODEL"


class Cost(NamedTuple):
    """Counts of the work that an algorithm does when each rank has a peer to itself.

    "The path" is the critical path: the longest chain of sends that must happen one after another.
    """

    hops: float  # messages on the path that must wait for the previous one to arrive
    bytes: float  # bytes sent on the path
    messages: float  # messages sent by all ranks together
    volume: float  # bytes sent by all ranks together
    gaps: float = 0  # messages on the path that only queue behind another at the same rank
    combined: float = 0  # bytes reduced on the path
    copied: float = 0  # bytes moved within memory on the path, to join pieces
    swaps: float = 0  # steps on the path in which a rank both sends and receives
    swapped: float = 0  # bytes sent in those steps

    @property
    def steps(self) -> float:
        return self.hops + self.gaps

    def both_ways(self) -> "Cost":
        """Return this cost for a phase in which ranks send and receive at every step."""
        return self._replace(swaps=self.steps, swapped=self.bytes)

    def then(self, other: "Cost") -> "Cost":
        """Return the cost of this phase followed by `other`."""
        return Cost(*(first + second for first, second in zip(self, other, strict=True)))


ZERO_COST = Cost(0, 0, 0, 0)


@dataclass(frozen=True)
class CostModel:
    """The price in seconds of each thing that a `Cost` counts.

    The defaults are round figures for loopback TCP. `phoenix bench` measures a real network's.
    """

    latency: float = 2e-6  # L
    overhead: float = 20e-6  # o
    gap: float = 22e-6  # g
    byte: float = 0.35e-9  # G
    combine: float = 0.06e-9  # y
    swap: float = 12e-6  # the surcharge on a step that both sends and receives
    swap_byte: float = 0.15e-9  # the surcharge on each byte of such a step
    local: float = 25e-6  # a message between two ranks on one peer
    copy: float = 0.1e-9  # a byte of such a message

    @property
    def message(self) -> float:
        """The time of one empty message, which is Hockney's a."""
        return self.latency + 2 * self.overhead

    def hockney(self, cost: Cost) -> float:
        return cost.steps * self.message + self._for_bytes(cost)

    def loggp(self, cost: Cost) -> float:
        messages = cost.hops * self.message + cost.gaps * self.gap
        surcharge = cost.swaps * self.swap + cost.swapped * self.swap_byte
        return messages + surcharge + self._for_bytes(cost)

    def within_peer(self, cost: Cost) -> float:
        """Return the time that one peer would take if it held all the ranks."""
        combined_share = cost.combined / cost.bytes if cost.bytes else 0.0
        per_byte = self.copy + combined_share * self.combine
        return cost.messages * self.local + cost.volume * per_byte

    def _for_bytes(self, cost: Cost) -> float:
        return cost.bytes * self.byte + cost.combined * self.combine + cost.copied * self.copy

    def __str__(self) -> str:
        return ",".join(f"{name}={seconds:.3g}" for name, seconds in asdict(self).items())

    @classmethod
    def parse(cls, text: str) -> "CostModel":
        """Read prices in the form that `str` writes. Prices left out keep their defaults."""
        known = [field.name for field in fields(cls)]
        prices = {}
        for entry in filter(str.strip, text.split(",")):
            name, _, number = (part.strip() for part in entry.partition("="))
            try:
                prices[name] = float(number)
            except ValueError:
                prices[name] = math.nan
            if name not in known or not 0 <= prices[name] < math.inf:
                raise UsageError(
                    f"the cost model has {entry.strip()!r}; write NAME=SECONDS, separated by "
                    f"commas, as `phoenix bench` prints them, with names among {', '.join(known)}"
                )
        return cls(**prices)


@dataclass(frozen=True, eq=False)  # hashed by identity, as it is looked up in every collective
class NetworkModel:
    """What `auto` knows of the network: its prices, and which peers and hosts hold the ranks."""

    peers: int
    model: CostModel
    # The host of each rank, numbered in order of first appearance. It is empty if hosts make no
    # difference, because there is only one or because no two ranks share one.
    hosts: tuple[int, ...] = ()


def network(peers: int, parameters: str = "", hosts: Iterable[Hashable] = ()) -> NetworkModel:
    """Return the `NetworkModel` for these peers and prices. `hosts` names each rank's host.

    Equal arguments give the same object, so that caches can key on it.
    """
    numbers: dict[Hashable, int] = {}
    numbered = tuple(numbers.setdefault(host, len(numbers)) for host in hosts)
    return _shared_network(peers, parameters, numbered if 1 < len(numbers) < len(numbered) else ())


@lru_cache(maxsize=4096)
def _shared_network(peers: int, parameters: str, hosts: tuple[int, ...]) -> NetworkModel:
    return NetworkModel(peers, CostModel.parse(parameters), hosts)


def job_parameters() -> str:
    """Return the prices in this process's environment, after checking that they parse.

    A job reads them on one peer and uses them on all, because every rank must choose the same
    algorithm.
    """
    parameters = os.environ.get(VARIABLE, "")
    try:
        CostModel.parse(parameters)
    except UsageError as error:
        raise UsageError(f"{VARIABLE}: {error}") from None
    return parameters


def lg(p: int) -> int:
    """Return ceil(log2 p)."""
    return (p - 1).bit_length()
