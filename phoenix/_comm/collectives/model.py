"""The cost model: Hockney's and LogGP's prices for the counts that an algorithm's formula gives.

Throughout this package p is the number of ranks, n the bytes of one rank's value (of one item, in
scatter, gather, allgather and alltoall), and lg p is ceil(log2 p). A docstring gives the textbook
formula, for a power of two; the code beside it holds for any p. The prices are:

    Hockney   a  a message          b  a byte                                y  combining a byte
    LogGP     L  latency            o  overhead at each end, so a = L + 2o
              G  a byte, as b       g  the gap between messages that do not wait for each other

Both models let a rank send and receive at once for nothing. That is far from true where one core
does both, so LogGP's prediction here adds a surcharge for each such step, and for its bytes.
"""

import math
import os
from dataclasses import asdict, dataclass, fields
from functools import cache
from typing import NamedTuple

from phoenix.errors import UsageError

VARIABLE = "PHOENIX_COST_MODEL"


class Cost(NamedTuple):
    """What an algorithm does with one rank a peer: along its longest path, and in all."""

    hops: float  # messages on the path that wait for the one before to arrive
    bytes: float
    messages: float  # in all
    volume: float  # bytes in all
    gaps: float = 0  # messages on the path that only follow another through the same port
    combined: float = 0  # bytes reduced on the path
    copied: float = 0  # bytes moved within memory on the path, to join pieces
    swaps: float = 0  # of the steps, those in which a rank both sends and receives
    swapped: float = 0  # and their bytes

    @property
    def steps(self) -> float:
        return self.hops + self.gaps

    def both_ways(self) -> "Cost":
        return self._replace(swaps=self.steps, swapped=self.bytes)

    def then(self, other: "Cost") -> "Cost":
        return Cost(*(first + second for first, second in zip(self, other, strict=True)))


NOTHING = Cost(0, 0, 0, 0)


@dataclass(frozen=True)
class CostModel:
    """Prices in seconds. The defaults are round figures for loopback TCP."""

    latency: float = 2e-6  # L
    overhead: float = 20e-6  # o
    gap: float = 22e-6  # g
    byte: float = 0.35e-9  # G
    combine: float = 0.06e-9  # y
    swap: float = 12e-6  # the surcharge on a step that both sends and receives
    swap_byte: float = 0.15e-9
    local: float = 25e-6  # a message between two ranks on one peer
    copy: float = 0.1e-9  # a byte of such a message

    @property
    def message(self) -> float:
        """Hockney's a."""
        return self.latency + 2 * self.overhead

    def hockney(self, cost: Cost) -> float:
        return cost.steps * self.message + self._for_bytes(cost)

    def loggp(self, cost: Cost) -> float:
        messages = cost.hops * self.message + cost.gaps * self.gap
        surcharge = cost.swaps * self.swap + cost.swapped * self.swap_byte
        return messages + surcharge + self._for_bytes(cost)

    def within_peer(self, cost: Cost) -> float:
        """The time that one peer takes to do all of `cost` by itself."""
        combined_share = cost.combined / cost.bytes if cost.bytes else 0.0
        per_byte = self.copy + combined_share * self.combine
        return cost.messages * self.local + cost.volume * per_byte

    def _for_bytes(self, cost: Cost) -> float:
        return cost.bytes * self.byte + cost.combined * self.combine + cost.copied * self.copy

    def __str__(self) -> str:
        return ",".join(f"{name}={seconds:.3g}" for name, seconds in asdict(self).items())

    @classmethod
    def parse(cls, text: str) -> "CostModel":
        """The inverse of `str`. Prices left out keep their defaults."""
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
class Network:
    """What `auto` plans for: the prices, and over how many peers the ranks are spread."""

    peers: int
    model: CostModel


@cache
def network(peers: int, parameters: str = "") -> Network:
    return Network(peers, CostModel.parse(parameters))


def job_parameters() -> str:
    """The prices that this process was given. A job reads them on one peer, for all its ranks."""
    parameters = os.environ.get(VARIABLE, "")
    try:
        CostModel.parse(parameters)
    except UsageError as error:
        raise UsageError(f"{VARIABLE}: {error}") from None
    return parameters


def lg(p: int) -> int:
    return (p - 1).bit_length()
