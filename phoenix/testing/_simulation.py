"""Deterministic simulation: real peers on a simulated network and a virtual clock.

One seed fixes the whole run, as in the simulators of FoundationDB and TigerBeetle. This module puts
a cluster, churn and a fault injector together, runs a program on them, and collects the results.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random
from typing import Any, Literal, TypeVar

import trio

from phoenix._address import Address
from phoenix._api.run import check_main
from phoenix._protocol.roster import Member
from phoenix._runtime.current import PEER
from phoenix._runtime.failure import sole_cause
from phoenix._runtime.launch_settings import Launch
from phoenix.errors import JobError, UsageError
from phoenix.testing._churn import Churn
from phoenix.testing._clock import run_in_virtual_time
from phoenix.testing._cluster import ClusterMachine, SimulatedCluster, address_of
from phoenix.testing._faults import CrashInjector
from phoenix.testing._transport import SimulatedNetwork

Result = TypeVar("Result")


class _SimulatedMachine(ClusterMachine):
    """A machine on which computing and disk access take virtual time, and nothing spins."""

    simulation: Simulation
    time_slice_s = -math.inf
    spin_s = 0.0
    batch_s = 0.0
    items_can_crash = False
    snapshot_share = math.inf  # one at every iteration, as the real clock must not matter
    is_strict = True

    def most_cores(self) -> int:
        return len(self.simulation.everyone)  # each peer has its own

    def memory_bytes(self) -> int:
        return self.simulation.memory_bytes.get(self.simulation.history.hosts[self.number], 0)

    def identity(self) -> tuple[str, int]:
        return self.simulation.host_name(self.simulation.history.hosts[self.number]), self.number

    async def contacts(self, launch: Launch) -> list[Address]:
        return self.simulation.contacts()

    async def computed(self, peer: int, amount: float, seconds: float) -> float:
        return await self.simulation.compute(peer, amount)

    async def blocking(self, fn: Callable[[], Result]) -> Result:
        await trio.sleep(self.simulation.network.delay_s(4))
        return fn()


class Simulation(SimulatedCluster):
    """One simulated job. After `run`, the public attributes say what happened in it."""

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
        checkpoint_every_s: float | Literal["auto"] = 0.0,  # by default, a hundred latencies
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        dead_after_s: float = 1.0,
        peers_per_host: int = 1,  # for faults, and for the placement of replicas
    ) -> None:
        if not isinstance(peers, int) or peers < 1:
            raise ValueError(f"a job needs at least 1 peer, not {peers!r}")
        super().__init__(peers, peers_per_host, Random(seed))
        self.seed = seed
        self.work: dict[int, float] = defaultdict(float)
        self.slowdown: dict[int, float] = {}  # by peer; multiplies the time of its computing
        self.memory_bytes: dict[int, int] = {}  # by host; any other has no limit
        self.joins = self.leaves = 0
        self.seconds = 0.0
        self.refusals: list[str] = []
        self.faults = CrashInjector(self, Random(f"faults {seed}")) if crashes else None
        self._churn = Churn(self, self._random, latency_s) if churn else None
        erratic = (churn or crashes) if erratic is None else erratic
        self.network = SimulatedNetwork(self._random, latency_s, bytes_per_s, erratic, dead_after_s)
        self.network.on_timeout = lambda one, other: self.record("timeout", one[1], 0, (other[1],))
        self.traffic = self.network.traffic
        self._flops_per_s, self._limit_s = flops_per_s, limit_s
        self._settings: dict[str, Any] = {
            "recover": recover or crashes,
            "checkpoint_every_s": (
                None if checkpoint_every_s == "auto" else checkpoint_every_s or 100 * latency_s
            ),
            "checkpoint_dir": checkpoint_dir and os.fspath(checkpoint_dir),
            "resume": resume,
            # Every id has the same length, because the sizes of messages affect their timing.
            "job_id": 1 << 63 | int.from_bytes(os.urandom(7)),
        }

    @property
    def recoveries(self) -> int:
        return len(self.history.recovered_serials)

    def run(self, main: Callable[..., Awaitable[Result]], *args: object) -> Result:
        """Run `main(*args)` on every peer. Return its result, or raise what ended the job."""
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

    def results(self) -> list[Any]:
        """What `main` returned on each peer that finished, in the order of their ids."""
        lives = [life for life in self.lives if life.ending and life.ending.outcome == "finished"]
        return [life.peer.result for life in sorted(lives, key=lambda life: life.peer.me)]

    # The simulated machines call these.

    def contacts(self) -> list[Address]:
        """The addresses that a joiner would find in the job file, in a seeded order."""
        addresses = [
            address_of(peer.number) for peer in self.running() if peer.membership.is_member
        ]
        self._random.shuffle(addresses)
        return addresses

    def host_name(self, host: int) -> str:
        return f"simulated-{host}" if self._settings["recover"] else "simulated"

    async def compute(self, peer: int, amount: float) -> float:
        """Let `peer` spend the virtual time that `amount` flops take, and return that time."""
        self.work[peer] += amount
        if self._churn is not None:
            self._churn.step()
        seconds = amount / self._flops_per_s * self.slowdown.get(peer, 1.0)
        await trio.sleep(seconds)
        return seconds

    def _machine(self, number: int) -> ClusterMachine:
        return _SimulatedMachine(self, number)

    async def _run(self) -> None:
        hosts = [number // self._peers_per_host for number in range(self.peers)]
        founders = [
            Member(
                *(number, address_of(number), self.host_name(host), number, ""),
                memory_bytes=self.memory_bytes.get(host, 0),
            )
            for number, host in enumerate(hosts)
        ]
        async with trio.open_nursery() as background:
            background.start_soon(self.network.run)
            background.start_soon(self._watch_for_a_hang)
            async with trio.open_nursery() as self._processes:
                for number, host in enumerate(hosts):
                    self._start("found", host, founders=founders, number=number, **self._settings)
                if self.faults is not None:
                    background.start_soon(self.faults.run)
                if self._churn is not None:
                    self.network.on_delivery = self._churn.step
                    background.start_soon(self._churn.run)
            self.seconds = trio.current_time()
            self.network.on_delivery, self.network.on_frame = lambda: None, None
            background.cancel_scope.cancel()

    async def _watch_for_a_hang(self) -> None:
        # A trio deadline around the peers would keep them from ever reporting a deadlock.
        await trio.sleep(self._limit_s)
        stuck = [peer.me for peer in self.running()]
        self.violate(f"no silent hang: peers {stuck} still run after {self._limit_s} s")

    def _result(self) -> Any:
        self.joins = sum(peer.membership.is_member for peer in self.everyone[self.peers :])
        self.leaves = sum(peer.membership.is_dismissed for peer in self.everyone)
        self.refusals = [ending.cause for ending in self.endings if ending.outcome == "refused"]
        if self._violation is not None:
            raise self._violation
        for ending in self.endings:
            if ending.outcome in ("failed", "stopped") and ending.error is not None:
                raise ending.error
        finished = self.results()
        if not finished:
            causes = [ending.cause for ending in self.endings if ending.outcome == "expelled"]
            raise JobError(causes[-1] if causes else "every peer has crashed")
        return finished[0]
