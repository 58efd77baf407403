"""The table of each collective's algorithms, and how `algorithm="auto"` picks the cheapest.

Each algorithm registers with a cost formula, which assumes one rank on each peer, and a traffic
factor, which corrects the formula when several ranks share a peer. When ranks are on several
hosts and some share one, a collective may replace the cheapest by an algorithm that knows of hosts.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from phoenix._comm.collectives.cost_model import ZERO_COST, Cost, NetworkModel
from phoenix.errors import UsageError

AUTO = "auto"
BY_HOST = " by host"  # ends the name of an algorithm that knows of hosts

AlgorithmFunction: TypeAlias = Callable[..., Awaitable[Any]]
# Takes p and n, as `cost_model` defines them.
CostFormula: TypeAlias = Callable[[int, float], Cost]
# Takes the ranks per peer and the number of peers. Returns how many times more bytes cross between
# peers than would with one rank on each peer.
TrafficFactor: TypeAlias = Callable[[float, int], float]

_R = TypeVar("_R", bound=AlgorithmFunction)


def once_per_peer(ranks_per_peer: float, peers: int) -> float:
    """The traffic factor when data crosses into each peer once, however many ranks it holds."""
    return 1


def per_rank(ranks_per_peer: float, peers: int) -> float:
    """The traffic factor when each rank of a peer exchanges its own data with other peers."""
    return ranks_per_peer


def per_pair(ranks_per_peer: float, peers: int) -> float:
    """The traffic factor when each rank of a peer exchanges data with each rank of another."""
    return ranks_per_peer * ranks_per_peer


def per_level(ranks_per_peer: float, peers: int) -> float:
    """The factor for a tree, where a boundary between peers cuts about every other level."""
    return 1 + math.log2(ranks_per_peer) / 2


def per_cut_of_halves(ranks_per_peer: float, peers: int) -> float:
    """The factor for a binomial tree or a hypercube, which split the ranks in halves.

    If the number of peers is a power of two, the boundaries between peers coincide with the top
    splits, and no other level is cut.
    """
    return 1 if peers.bit_count() == 1 else per_level(ranks_per_peer, peers)


@dataclass(frozen=True)
class Algorithm:
    """One way to carry out a collective, with what is needed to predict its time."""

    name: str
    run: AlgorithmFunction
    formula: CostFormula
    traffic_factor: TrafficFactor
    # False for a reduction that combines values in an order of its own. Such an algorithm needs a
    # commutative operation, and `auto` never chooses it.
    in_rank_order: bool

    def cost(self, size: int, nbytes: float) -> Cost:
        return self.formula(size, nbytes) if size > 1 else ZERO_COST

    def by_host(self, run: AlgorithmFunction) -> "Algorithm":
        """Return `run` as this algorithm's stand-in on several hosts. Users cannot name it."""
        return replace(self, name=f"{self.name}{BY_HOST}", run=run)

    def seconds(
        self, size: int, nbytes: float, network: NetworkModel, hockney: bool = False
    ) -> float:
        """Predict the time for `size` ranks, by LogGP unless `hockney` is set.

        The prediction has two terms. Traffic between peers is priced by applying the formula to the
        number of peers, with the bytes scaled by the traffic factor. The algorithm's remaining
        messages stay inside peers, which are assumed to share that work evenly.
        """
        model = network.model
        peers = min(network.peers, size)
        across = self.cost(peers, nbytes * self.traffic_factor(size / peers, peers))
        within = model.within_peer(self.cost(size, nbytes)) - model.within_peer(across)
        return (model.hockney if hockney else model.loggp)(across) + max(within, 0) / peers


# Takes the algorithm that would be cheapest if hosts did not matter, and returns the one to run.
HostRule: TypeAlias = Callable[[Algorithm, NetworkModel], Algorithm]


class AlgorithmTable:
    """The algorithms of one collective, by the names that users pass as `algorithm=`."""

    def __init__(self, collective: str, assumed_bytes: int | None = None) -> None:
        """With `assumed_bytes`, `auto` chooses for that size, whatever the values' real sizes."""
        self.collective = collective
        self.assumed_bytes = assumed_bytes
        self.by_name: dict[str, Algorithm] = {}
        self.host_rule: HostRule | None = None

    def add(
        self,
        formula: CostFormula,
        traffic_factor: TrafficFactor,
        *,
        name: str = "",
        in_rank_order: bool = True,
    ) -> Callable[[_R], _R]:
        """Return a decorator that registers an algorithm, by default under its function's name.

        If two algorithms cost the same, `auto` takes the one that was registered first.
        """

        def register(run: _R) -> _R:
            public_name = name or run.__name__
            self.by_name[public_name] = Algorithm(
                public_name, run, formula, traffic_factor, in_rank_order
            )
            return run

        return register

    def on_several_hosts(self, rule: HostRule) -> HostRule:
        """Register the rule by which `auto` chooses for a network that has `hosts`."""
        self.host_rule = rule
        return rule

    def choose(self, name: str, size: int, nbytes: int, network: NetworkModel) -> Algorithm:
        """Return the algorithm called `name`, or for "auto" the one predicted to be fastest."""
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
def _cheapest(
    algorithms: AlgorithmTable, size: int, nbytes: int, network: NetworkModel
) -> Algorithm:
    eligible = [each for each in algorithms.by_name.values() if each.in_rank_order]
    # Rounded, so that machines whose log2 differs in the last bit break a tie alike.
    chosen = min(eligible, key=lambda each: float(f"{each.seconds(size, nbytes, network):.6g}"))
    if network.hosts and algorithms.host_rule is not None:
        return algorithms.host_rule(chosen, network)
    return chosen
