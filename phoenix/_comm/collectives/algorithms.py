"""The algorithms of one collective by name, and the choice among them."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from phoenix._comm.collectives.model import NOTHING, Cost, Network
from phoenix.errors import UsageError

AUTO = "auto"

Run: TypeAlias = Callable[..., Awaitable[Any]]
Formula: TypeAlias = Callable[[int, float], Cost]
# From (ranks on each peer, peers): how many times more bytes cross than with one rank a peer.
Crowding: TypeAlias = Callable[[float, int], float]

_R = TypeVar("_R", bound=Run)


def once(crowd: float, peers: int) -> float:
    return 1


def per_rank(crowd: float, peers: int) -> float:
    return crowd


def per_pair(crowd: float, peers: int) -> float:
    return crowd * crowd


def per_level(crowd: float, peers: int) -> float:
    """A boundary between peers cuts about every other level of a tree."""
    return 1 + math.log2(crowd) / 2


def by_halves(crowd: float, peers: int) -> float:
    """A tree of halves is cut only at its top where the peers are halves too."""
    return 1 if peers.bit_count() == 1 else per_level(crowd, peers)


@dataclass(frozen=True)
class Algorithm:
    name: str
    run: Run
    formula: Formula
    crowding: Crowding
    # False for a reduction with a combining order of its own. It needs a commutative operation,
    # and `auto` passes it over.
    in_rank_order: bool

    def cost(self, size: int, nbytes: float) -> Cost:
        return self.formula(size, nbytes) if size > 1 else NOTHING

    def seconds(self, size: int, nbytes: float, network: Network, hockney: bool = False) -> float:
        """The predicted time. Where ranks share peers, the formula is applied to the peers, and
        they divide the remaining work evenly."""
        model = network.model
        peers = min(network.peers, size)
        across = self.cost(peers, nbytes * self.crowding(size / peers, peers))
        within = model.within_peer(self.cost(size, nbytes)) - model.within_peer(across)
        return (model.hockney if hockney else model.loggp)(across) + max(within, 0) / peers


class Algorithms:
    def __init__(self, collective: str, assumed_bytes: int | None = None) -> None:
        """`assumed_bytes` stands in for a size that the ranks do not share."""
        self.collective = collective
        self.assumed_bytes = assumed_bytes
        self.by_name: dict[str, Algorithm] = {}

    def add(
        self, formula: Formula, crowding: Crowding, *, name: str = "", in_rank_order: bool = True
    ) -> Callable[[_R], _R]:
        """Decorates an algorithm. Of two with equal costs, `auto` takes the earlier."""

        def register(run: _R) -> _R:
            known_as = name or run.__name__
            self.by_name[known_as] = Algorithm(known_as, run, formula, crowding, in_rank_order)
            return run

        return register

    def choose(self, name: str, size: int, nbytes: int, network: Network) -> Algorithm:
        if name in self.by_name:
            return self.by_name[name]
        if name != AUTO:
            raise UsageError(
                f"{self.collective} has no algorithm {name!r}; "
                f"use one of {', '.join([AUTO, *self.by_name])}"
            )
        nbytes = self.assumed_bytes or nbytes
        # Three significant bits are enough for the model, and keep the cache small.
        dropped = max(nbytes.bit_length() - 3, 0)
        return _cheapest(self, size, nbytes >> dropped << dropped, network)


@lru_cache(maxsize=4096)
def _cheapest(algorithms: Algorithms, size: int, nbytes: int, network: Network) -> Algorithm:
    eligible = [each for each in algorithms.by_name.values() if each.in_rank_order]
    # Rounded, so that machines whose log2 differs in the last bit break a tie alike.
    return min(eligible, key=lambda each: float(f"{each.seconds(size, nbytes, network):.6g}"))
