"""The hosts and processes of a simulation, and everything that can be done to them from outside.

Each process runs the real runtime on a simulated transport. Churn, the fault injectors and tests
start, stop and cut off processes through `SimulatedCluster`, which records all of that, and
whatever the processes report, in the job's history.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from random import Random
from typing import Any, cast

import trio

from phoenix._address import Address
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.roster import Program
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.observer import Observer
from phoenix._runtime.peer import Peer
from phoenix._runtime.supervisor import Supervisor
from phoenix.errors import InternalError
from phoenix.testing._history import FROM_THE_BEGINNING, EventKind, JobEvent, JobHistory
from phoenix.testing._transport import SimulatedNetwork, SimulatedTransport

_PROGRAM = Program("main", "", ())


class GuaranteeViolation(InternalError, AssertionError):
    """The runtime broke one of its guarantees."""


class ClusterMachine(Machine):
    """The machine of one process, through which the cluster hears of its moves and its exit."""

    def __init__(self, simulation: SimulatedCluster, number: int) -> None:
        self.simulation, self.number = simulation, number

    def reached_safe_point(self, has_gained_vps: bool) -> None:
        peer, network = self.simulation.lives[self.number].peer, self.simulation.network
        if has_gained_vps:
            self.simulation.note_move(peer)
        elif len(peer.membership.roster.members) == 1:  # no frames move, so churn would stand still
            network.at(trio.current_time() + network.delay_s(1), network.on_delivery)

    def ended(self, ending: Ending) -> None:
        self.simulation.endings.append(ending)
        self.simulation.record("exit", self.number, text=ending.outcome, cause=ending.cause)


class SimulatedPeer(Peer):
    """A real peer that knows its simulation and the number of its process."""

    def __init__(self, launch: Launch, machine: Machine, *parts: Any) -> None:
        assert isinstance(machine, ClusterMachine)
        self.simulation, self.number = machine.simulation, machine.number
        super().__init__(launch, machine, *parts)


class _ProcessOutput(Observer):
    """Takes what one process logs and tells its launcher, and adds it to the job's history."""

    def __init__(self, cluster: SimulatedCluster, process: int) -> None:
        super().__init__()
        self._cluster, self._process = cluster, process
        self._last_roster: dict[str, Any] = {}

    def report(self, event: dict[str, Any]) -> None:
        cluster = self._cluster
        if event["event"] == "log":
            cluster.logs.append(event["text"])
        elif event["event"] == "say" and event["text"] not in cluster.notices:
            cluster.notices.append(event["text"])
        elif event["event"] == "members":
            self._last_roster = event

    def note(self, kind: str, **facts: Any) -> None:
        super().note(kind, **facts)
        record, process = self._cluster.record, self._process
        if kind == "joined" and facts["name"].pid == process:
            record("joined", process, self._membership.roster.serial)
        elif kind in ("left", "lost"):
            record("gone", process, others=(facts["name"].pid,))
        elif kind == "recovered" and facts["generation"]:
            members = tuple(number for _, number in self._last_roster["addresses"])
            origin = FROM_THE_BEGINNING if facts["checkpoint"] is None else "a checkpoint"
            record("recovered", process, self._last_roster["serial"], members, origin)
        elif kind == "checkpoint began":
            record("checkpoint began", process, facts["number"])
        elif kind == "checkpoint done":
            record("checkpoint whole", process, facts["number"])


class SimulatedCluster(ABC):
    """The processes of one simulated job. They are numbered in order of starting.

    The founders fill hosts with `peers_per_host` peers each. All the peers of a host vanish
    together, and no partition comes between them.
    """

    # The subclass sets these before it starts a process.
    network: SimulatedNetwork
    _processes: trio.Nursery
    _main: Callable[[], Awaitable[Any]]

    def __init__(self, peers: int, peers_per_host: int, random: Random) -> None:
        self.peers = peers
        self.history = JobHistory()
        self.lives: list[Supervisor] = []  # one for each process
        self.logs: list[str] = []
        self.notices: list[str] = []  # what a launcher would print
        self.endings: list[Ending] = []  # in the order in which they came
        self.moves = 0
        self.churn_is_paused = False
        self._peers_per_host, self._random = peers_per_host, random
        self._violation: GuaranteeViolation | None = None

    @property
    def everyone(self) -> list[SimulatedPeer]:
        """The latest peer of each process. A recovery makes new ones."""
        return [cast(SimulatedPeer, life.peer) for life in self.lives]

    def running(self) -> list[SimulatedPeer]:
        return [cast(SimulatedPeer, life.peer) for life in self.lives if life.ending is None]

    def host_mates(self, peer: SimulatedPeer) -> list[SimulatedPeer]:
        """The running peers on the same host as `peer`, including `peer` itself."""
        hosts = self.history.hosts
        return [each for each in self.running() if hosts[each.number] == hosts[peer.number]]

    # A program under test may also call these, to set up a race.

    def join(self, *, on_a_new_host: bool = False) -> SimulatedPeer:
        """Start a joiner. If hosts have several peers, it may be put on one that is in use."""
        hosts = self.history.hosts
        host = max(hosts.values()) + 1
        if self._peers_per_host > 1 and not on_a_new_host:
            host = self._random.choice([host, *(hosts[peer.number] for peer in self.running())])
        side = self.network.side
        if side is not None and side & self._addresses_on({host}):
            self.network.side = side | {address_of(len(self.lives))}
        return self._start("start", host)

    def leave(self, peer: SimulatedPeer) -> None:
        self.record("leave", peer.number)
        self.lives[peer.number].leave()

    def crash(self, peer: SimulatedPeer, *, silently: bool = False) -> None:
        """Kill a peer, as SIGKILL does. With `silently`, its whole host loses power instead."""
        victims = self.host_mates(peer) if silently else [peer]
        if silently:
            host = self.history.hosts[peer.number]
            self.record("vanish", number=host)
            self.network.vanished |= self._addresses_on({host})
        else:
            self.record("kill", peer.number)
        for victim in victims:
            self._transport_of(victim).crash(silently=silently)
            self.lives[victim.number].end(Ending("crashed"))

    def partition(self, side: Iterable[SimulatedPeer]) -> None:
        """Cut the hosts of these peers off from all others, until `heal` is called."""
        hosts = {self.history.hosts[peer.number] for peer in side}
        self.record("partition", others=tuple(sorted(hosts)))
        self.network.partition(self._addresses_on(hosts))

    def heal(self) -> None:
        self.record("heal")
        self.network.partition(None)

    def reset(self, one: SimulatedPeer, other: SimulatedPeer) -> None:
        """Reset the connection between two peers, if they have one."""
        if (end := self._transport_of(one).links.get(other.me)) is not None:
            self.record("reset", one.number, others=(other.number,))
            self.network.reset(end)

    def violate(self, what: str) -> None:
        """End the run with a `GuaranteeViolation`, which the program cannot catch."""
        self._violation = self._violation or GuaranteeViolation(what)
        self._processes.cancel_scope.cancel()

    # The parts of the simulation call these.

    def record(
        self,
        kind: EventKind,
        process: int = -1,
        number: int = 0,
        others: tuple[int, ...] = (),
        text: str = "",
        cause: str = "",
    ) -> None:
        """Add an event to the history, and check that the job has not gone on in two places."""
        now = trio.current_time()
        self.history.record(JobEvent(now, kind, process, number, others, text, cause))
        if self.history.split_brain is not None:
            self.violate(f"majority: {self.history.split_brain}")

    def note_move(self, destination: Peer) -> None:
        """Count a move, and check that no vp has two owners."""
        self.moves += 1
        generation = destination.membership.recoveries
        for other in self.running():
            is_rival = other is not destination and other.membership.recoveries == generation
            if is_rival and (both := other.holdings.held & destination.holdings.held):
                self.violate(f"one owner: peers {other.me} and {destination.me} both hold {both}")

    @abstractmethod
    def _machine(self, number: int) -> ClusterMachine:
        """The machine that the process `number` believes that it runs on."""

    def _transport(self, number: int) -> SimulatedTransport:
        """A new transport for the process `number`."""
        return SimulatedTransport(self.network, address_of(number))

    def _start(self, kind: EventKind, host: int, **settings: Any) -> SimulatedPeer:
        process = len(self.lives)
        self.record(kind, process, host)
        output = _ProcessOutput(self, process)
        settings["directory"] = os.curdir  # joiners are sent it, and sizes affect a seed's timing
        launch = Launch("", _PROGRAM, "", output.report, observer=output, **settings)
        connect = partial(self._transport, process)
        life = Supervisor(launch, connect, self._machine(process), SimulatedPeer)
        self.lives.append(life)
        self._processes.start_soon(life.run, self._main)
        return cast(SimulatedPeer, life.peer)

    def _addresses_on(self, hosts: set[int]) -> frozenset[Address]:
        placed = self.history.hosts.items()
        return frozenset(address_of(process) for process, host in placed if host in hosts)

    def _transport_of(self, peer: SimulatedPeer) -> SimulatedTransport:
        return cast(SimulatedTransport, self.lives[peer.number].transport)


def address_of(process: int) -> Address:
    return "simulated", process
