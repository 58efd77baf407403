"""Real peers on a simulated network and a virtual clock. One seed fixes the whole run."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from random import Random
from typing import Any, TypeVar, cast

import trio

from phoenix._address import Address
from phoenix._api.run import check_main
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.roster import Member, Program
from phoenix._runtime.current import PEER
from phoenix._runtime.failure import sole_cause
from phoenix._runtime.launch import Launch
from phoenix._runtime.machine import Machine
from phoenix._runtime.peer import Peer
from phoenix._runtime.supervisor import Supervisor
from phoenix._space.ownership import Ownership
from phoenix._transport.interface import Transport
from phoenix.errors import InternalError, JobError, UsageError
from phoenix.testing._churn import Churn
from phoenix.testing._clock import run_in_virtual_time
from phoenix.testing._fabric import Fabric, Traffic
from phoenix.testing._faults import Faults
from phoenix.testing._transport import SimulatedTransport

Result = TypeVar("Result")

_PROGRAM = Program("main", "", ())


class Violation(InternalError, AssertionError):
    """The runtime broke one of its guarantees."""


class _SimulatedMachine(Machine):
    time_slice_s = -math.inf
    spin_s = 0.0
    batch_s = 0.0

    def __init__(self, simulation: Simulation, number: int) -> None:
        self.simulation, self.number = simulation, number

    def identity(self) -> tuple[str, int]:
        return self.simulation.host_of(self.number), self.number

    async def contacts(self, launch: Launch) -> list[Address]:
        return self.simulation.contacts()

    async def computed(self, peer: int, amount: float, seconds: float) -> float:
        return await self.simulation.compute(peer, amount)

    async def blocking(self, fn: Callable[[], Result]) -> Result:
        await trio.sleep(self.simulation.fabric.delay_s(4))
        return fn()

    def ended(self, ending: Ending) -> None:
        self.simulation.endings.append(ending)

    def reached_safe_point(self, has_gained_vps: bool) -> None:
        simulation = self.simulation
        peer = simulation.lives[self.number].peer
        if has_gained_vps:
            simulation.note_move(peer)
        elif len(peer.membership.roster.members) == 1:  # no frames move, so churn would stand still
            fabric = simulation.fabric
            fabric.at(trio.current_time() + fabric.delay_s(1), fabric.on_delivery)


class SimulatedPeer(Peer):
    def __init__(self, launch: Launch, machine: Machine, *parts: Any) -> None:
        assert isinstance(machine, _SimulatedMachine)
        self.simulation, self.number = machine.simulation, machine.number
        super().__init__(launch, machine, *parts)

    def activate(self, ownership: Ownership) -> None:
        self.simulation.note_start(self)
        super().activate(ownership)


class Simulation:
    """After `run`, the public attributes say what happened. Their figures are simulated ones."""

    def __init__(
        self,
        peers: int = 3,
        churn: bool = False,
        seed: int = 0,
        latency_s: float = 50e-6,
        bytes_per_s: float = 1.25e9,
        flops_per_s: float = 60e9,
        *,
        erratic: bool | None = None,  # delays vary widely; by default, with churn
        limit_s: float = math.inf,  # a job that lasts longer is taken to hang
        crashes: bool = False,  # at seeded moments, as many as the job must survive
        recover: bool = False,
        checkpoint_every_s: float | None = None,  # by default, a hundred latencies
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        dead_after_s: float = 1.0,
    ) -> None:
        if not isinstance(peers, int) or peers < 1:
            raise ValueError(f"a job needs at least 1 peer, not {peers!r}")
        self.peers, self.seed = peers, seed
        self.traffic = Traffic()
        self.work: dict[int, float] = defaultdict(float)
        self.slowdown: dict[int, float] = {}  # by peer; multiplies the time of its computing
        self.moves = self.joins = self.leaves = 0
        self.seconds = 0.0
        self.logs: list[str] = []
        self.refusals: list[str] = []
        self.endings: list[Ending] = []  # in the order in which they came
        self.notices: list[str] = []  # what a launcher would say
        self.lives: list[Supervisor] = []  # one for each process
        self.rosters: dict[int, set[int]] = {}  # the members that began each generation
        self.faults = Faults(self, Random(f"faults {seed}")) if crashes else None
        self._random = Random(seed)
        self._churn = Churn(self, self._random, latency_s) if churn else None
        self._wires = latency_s, bytes_per_s, churn or crashes if erratic is None else erratic
        self._flops_per_s, self._limit_s = flops_per_s, limit_s
        self._violation: Violation | None = None
        self._dead_after_s = dead_after_s
        self._first_generations: dict[Transport, int] = {}
        self._settings: dict[str, Any] = {
            "recover": recover or crashes,
            "checkpoint_every_s": checkpoint_every_s or 100 * latency_s,
            "checkpoint_dir": checkpoint_dir and os.fspath(checkpoint_dir),
            "resume": resume,
        }

    @property
    def everyone(self) -> list[SimulatedPeer]:
        """The latest peer of each process. A recovery makes new ones."""
        return [cast(SimulatedPeer, life.peer) for life in self.lives]

    @property
    def recoveries(self) -> int:
        return sum(generation > 0 for generation in self.rosters)

    def run(self, main: Callable[..., Awaitable[Result]], *args: object) -> Result:
        check_main(main)
        if PEER.get(None) is not None:
            raise UsageError("a simulation cannot start inside a running job")
        self._main = partial(main, *args)
        try:
            run_in_virtual_time(self._run, self.seed)
            result: Result = self._result()
        except BaseException as raised:
            error = sole_cause(raised)
            churn = self._churn is not None
            how = f"churn={churn}, crashes=True" if self.faults else f"churn={churn}"
            error.add_note(f"Simulated with peers={self.peers}, {how}, seed={self.seed}")
            raise error from error.__cause__
        return result

    # A program under test may call these, to set up a race.

    def join(self) -> SimulatedPeer:
        return self._start(Launch("", _PROGRAM, "", self._hear))

    def leave(self, peer: Peer) -> None:
        self._life_of(peer).leave()

    def crash(self, peer: Peer, *, silently: bool = False) -> None:
        """As SIGKILL; or `silently`, as a host that loses power."""
        self._transport_of(peer).crash(silently=silently)
        self._life_of(peer).end(Ending("crashed"))

    def partition(self, side: Iterable[Peer]) -> None:
        """Cut these peers off from all others, until `heal`."""
        self.fabric.partition(frozenset(self._transport_of(peer).address for peer in side))

    def heal(self) -> None:
        self.fabric.partition(None)

    def reset(self, one: Peer, other: Peer) -> None:
        """Reset the connection between two peers, if they have one."""
        if (end := self._transport_of(one).links.get(other.me)) is not None:
            self.fabric.reset(end)

    def running(self) -> list[SimulatedPeer]:
        return [cast(SimulatedPeer, life.peer) for life in self.lives if life.ending is None]

    def violate(self, what: str) -> None:
        """End the run, whatever the program catches."""
        self._violation = self._violation or Violation(what)
        self._peer_tasks.cancel_scope.cancel()

    # For the parts of the simulation.

    def contacts(self) -> list[Address]:
        addresses = [_address(peer.number) for peer in self.running() if peer.membership.is_member]
        self._random.shuffle(addresses)
        return addresses

    def host_of(self, number: int) -> str:
        return f"simulated-{number}" if self._settings["recover"] else "simulated"

    async def compute(self, peer: int, amount: float) -> float:
        self.work[peer] += amount
        if self._churn is not None:
            self._churn.step()
        seconds = amount / self._flops_per_s * self.slowdown.get(peer, 1.0)
        await trio.sleep(seconds)
        return seconds

    def note_move(self, destination: Peer) -> None:
        self.moves += 1
        for other in self.running():
            is_rival = (
                other is not destination
                and other.membership.recoveries == destination.membership.recoveries
            )
            if is_rival and (both := other.holdings.held & destination.holdings.held):
                self.violate(f"one owner: peers {other.me} and {destination.me} both hold {both}")

    def note_start(self, peer: SimulatedPeer) -> None:
        """Each generation must descend from the one before: the job never goes on in two."""
        generation = peer.membership.recoveries
        # A joiner that starts over does so on a fresh network, but may be given the same id.
        first = self._first_generations.setdefault(peer.transport, generation)
        roster = self.rosters.setdefault(generation, set(peer.membership.roster.members))
        if first < generation and peer.me not in roster:
            self.violate(f"majority: peer {peer.me} goes on apart from {sorted(roster)}")
        for earlier, members in self.rosters.items():
            if first < earlier < generation and peer.me not in members:
                self.violate(f"majority: peer {peer.me} is back after {sorted(members)} went on")

    def _life_of(self, peer: Peer) -> Supervisor:
        return self.lives[cast(SimulatedPeer, peer).number]

    def _transport_of(self, peer: Peer) -> SimulatedTransport:
        return cast(SimulatedTransport, self._life_of(peer).transport)

    async def _run(self) -> None:
        self.fabric = Fabric(self._random, *self._wires)
        self.fabric.traffic, self.fabric.dead_after_s = self.traffic, self._dead_after_s
        founders = [
            Member(number, _address(number), self.host_of(number), number, "")
            for number in range(self.peers)
        ]
        async with trio.open_nursery() as background:
            background.start_soon(self.fabric.run)
            background.start_soon(self._watch_for_a_hang)
            async with trio.open_nursery() as self._peer_tasks:
                for number in range(self.peers):
                    settings = {"founders": founders, "number": number, **self._settings}
                    self._start(Launch("", _PROGRAM, "", self._hear, **settings))
                if self.faults is not None:
                    background.start_soon(self.faults.run)
                if self._churn is not None:
                    self.fabric.on_delivery = self._churn.step
                    background.start_soon(self._churn.run)
            self.seconds = trio.current_time()
            self.fabric.on_delivery, self.fabric.on_frame = lambda: None, None
            background.cancel_scope.cancel()

    async def _watch_for_a_hang(self) -> None:
        # Not a deadline around the peers, who would then never call themselves deadlocked.
        await trio.sleep(self._limit_s)
        stuck = [peer.me for peer in self.running()]
        self.violate(f"no silent hang: peers {stuck} still run after {self._limit_s} s")

    def _start(self, launch: Launch) -> SimulatedPeer:
        number = len(self.lives)
        connect = partial(SimulatedTransport, self.fabric, _address(number))
        life = Supervisor(launch, connect, _SimulatedMachine(self, number), SimulatedPeer)
        self.lives.append(life)
        self._peer_tasks.start_soon(life.run, self._main)
        return cast(SimulatedPeer, life.peer)

    def _hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "log":
            self.logs.append(event["text"])
        elif event["event"] == "say" and event["text"] not in self.notices:
            self.notices.append(event["text"])

    def _result(self) -> Any:
        self.joins = sum(peer.membership.is_member for peer in self.everyone[self.peers :])
        self.leaves = sum(peer.membership.is_dismissed for peer in self.everyone)
        self.refusals = [ending.cause for ending in self.endings if ending.outcome == "refused"]
        if self._violation is not None:
            raise self._violation
        for ending in self.endings:
            if ending.outcome in ("failed", "stopped") and ending.error is not None:
                raise ending.error
        finished = [
            life.peer for life in self.lives if life.ending and life.ending.outcome == "finished"
        ]
        if not finished:
            causes = [ending.cause for ending in self.endings if ending.outcome == "expelled"]
            raise JobError(causes[-1] if causes else "every peer has crashed")
        return min(finished, key=lambda peer: peer.me).result


def _address(number: int) -> Address:
    return "simulated", number
