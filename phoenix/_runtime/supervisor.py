"""A process's whole time in a job: one `Peer` for each generation, all on one network.

Without checkpoints there is just one. Methods that are not async need the network's lock, unless
they take it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from threading import RLock, get_ident
from typing import Any

import trio

from phoenix._address import Address
from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._protocol.leader.checkpoints import not_written
from phoenix._protocol.leader.coordinator import STOPPED_STATUS, STOPPING
from phoenix._protocol.recovery_plan import Plan
from phoenix._runtime.failure import (
    Ending,
    aborted,
    is_cancellation,
    judged,
    own_failure,
    sole_cause,
)
from phoenix._runtime.generations import Gate
from phoenix._runtime.launch import Launch
from phoenix._runtime.machine import Machine
from phoenix._runtime.parts import Block, ReplicaStore
from phoenix._runtime.peer import Peer
from phoenix._runtime.recovery import Recovery
from phoenix._runtime.replayer import Replayer
from phoenix._storage.result_log import ResultLog
from phoenix._transport.interface import Transport
from phoenix.errors import CheckpointError

_PATIENCE_S = 10.0
_PATIENCE_AFTER_FAILURE_S = 0.5


class Supervisor:
    peer: Peer
    transport: Transport
    gate: Gate

    def __init__(
        self,
        launch: Launch,
        connect: Callable[[], Transport],
        machine: Machine,
        make_peer: Callable[[Launch, Transport, Machine, "Supervisor"], Peer] = Peer,
    ) -> None:
        self.launch, self.machine = launch, machine
        self.ending: Ending | None = None
        self.leaving = False
        self.lock = RLock()
        self.acquaintances: list[Address] = []  # where a joiner that starts over can also apply
        self._connect, self._make_peer = connect, make_peer
        self._thread, self._token = get_ident(), trio.lowlevel.current_trio_token()
        self._woken = trio.Event()
        self._start_afresh()
        if launch.founders:
            folder = launch.checkpoint_dir
            resume = launch.resume and folder is not None
            self.adopt(
                s.CheckpointSettings(launch.recover, launch.checkpoint_every_s, folder, resume), 0
            )

    @property
    def is_protected(self) -> bool:
        """When this holds for every member, the job survives the crash of any one."""
        peer, leader = self.peer, self.peer.control.coordinator
        if not (self.terms.recover and peer.active and self.recovery.has_vote) or peer.ending:
            return False
        if peer.roster.leader != peer.me:
            return True
        return leader is not None and leader.saving is not None and leader.saving.is_protected

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        await self._stay(main)
        while self.ending is None:
            self._start_afresh()
            if self.leaving:
                self.end(self.peer.farewell)
            await self._stay(main)
        if self.ending.outcome == "finished":
            self.ending.error = self.peer.exit
        return self.ending

    def adopt(self, terms: s.CheckpointSettings, generation: int) -> None:
        """Take on the job's settings, before any frame goes to another peer."""
        self.terms, self.generation = terms, generation

    def forewarn(self) -> bool:
        """Say that this peer is about to leave, if the lead has a use for that. Any thread may."""
        with self.lock:
            peer = self.peer
            if self.terms.folder is None or not peer.active or peer.leaving or peer.ending:
                return False
            self.leaving = True
            peer.control.request(s.Warned())
            return True

    def leave(self) -> None:
        """Any thread may call it."""
        with self.lock:
            self.leaving = True
            self.peer.leave()

    def overdue(self, excuse: str) -> None:
        """This peer could not leave within its grace. Any thread may say so."""
        with self.lock:
            peer, grace = self.peer, f"{self.launch.grace_s:g} s"
            advice = "reach a safe point more often, or raise --grace"
            trouble = f"could not hand over within {grace}, because {excuse}; {advice}"
            if peer.saver.is_last and peer.ending is None:
                why = f"none was done within the grace of {grace}: {excuse}"
                cause = f"{STOPPING}; {not_written(why, self.replicas.on_disk)}"
                abort = m.Abort("stopped", STOPPED_STATUS, cause)
                peer.control.abort(aborted(abort, own=True), abort)
            elif self.terms.recover and peer.is_member and self.ending is None:
                cause = f"{peer.roster.name(peer.me)} {trouble}"
                self.recovery.resign(cause)
                self.end(judged("expelled", cause))
            else:
                self.fail(SystemExit(f"it {trouble}"))

    def start_over(self) -> None:
        """For a joiner: what it has replayed may be a history that does not survive."""
        if self.peer.ending is None:
            self.is_starting_over = True
            self.acquaintances += [each.address for each in self.peer.roster.members.values()]
            self.peer.halt()

    def fail(self, error: BaseException) -> None:
        with self.lock:
            peer = self.peer
            if peer.ending is None:
                peer.fail(error)
            elif self.ending is None:
                ending = own_failure(error, peer.roster.name(peer.me))
                if isinstance(error, CheckpointError):
                    ending = judged("failed", f"{peer.roster.name(peer.me)}: {error}")
                if not self.is_starting_over:
                    self.recovery.abort(m.Abort("error", ending.status, ending.cause))
                self.end(ending)

    def end(self, ending: Ending) -> None:
        if self.ending is None:
            self.ending = ending
            self.machine.ended(ending)
            self.peer.stop(ending)
            self.wake()

    def say(self, text: str) -> None:
        if text:
            self.launch.report({"event": "say", "text": text})

    def wake(self) -> None:
        """Any thread may call it."""
        if get_ident() == self._thread:
            self._woken.set()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.wake)

    async def woken(self) -> None:
        await self._woken.wait()
        self._woken = trio.Event()

    def _start_afresh(self) -> None:
        self.terms, self.generation = s.CheckpointSettings(), 0
        self.is_starting_over = False
        self.acquaintances = list(dict.fromkeys(self.acquaintances))
        self.replicas = ReplicaStore()
        self.recovery = Recovery(self)
        self.transport = self._connect()
        self.gate = Gate(self)
        self._new_peer()

    def _new_peer(self) -> Peer:
        peer = self._make_peer(self.launch, self.transport, self.machine, self)
        peer.leaving = self.leaving
        self.peer = peer
        return peer

    async def _stay(self, main: Callable[[], Awaitable[Any]]) -> None:
        """For as long as one network lasts."""
        try:
            with self.lock:
                self.transport.start(self.gate.pump)
                self.peer.begin()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.transport.serve)
                try:
                    await self._generations(main)
                except CheckpointError as error:
                    self.fail(error)
                nursery.cancel_scope.cancel()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self.fail(sole_cause(raised))
        finally:
            await self._close()

    async def _generations(self, main: Callable[[], Awaitable[Any]]) -> None:
        await self.peer.runner.run(main)
        while self.ending is None and not self.is_starting_over:
            self.peer.discard_state()
            if (start := await self.recovery.next_generation()) is None:
                break
            with self.lock:
                if not self.recovery.begin(start[0]):
                    continue
                self._begin(*start)
            del start
            self.machine.tidy()
            await self.peer.runner.run(main)
        if self.terms.recover and self.ending is not None and self.ending.outcome == "finished":
            await self.recovery.linger()

    def _begin(self, plan: Plan, result_log: ResultLog, parts: dict[int, list[Block]]) -> None:
        old, peer, manifest = self.peer, self._new_peer(), plan.manifest
        if result_log is not old.calls.result_log:
            old.calls.result_log.close()
        result_log.truncate(manifest.call if manifest else 0)
        peer.me, peer.farewell, peer.calls.result_log = old.me, old.farewell, result_log
        if manifest is not None:
            peer.joiner = Replayer(peer, manifest, parts, shared=plan.stored is None)
        self.adopt(self.terms, plan.generation)
        peer.begin(plan)
        self.gate.replay()

    async def _close(self) -> None:
        ending, patience_s = self.ending, _PATIENCE_AFTER_FAILURE_S
        if ending is not None and ending.status == 0:
            # A leaver goes on relaying until the others have found another way.
            patience_s = max(_PATIENCE_S, self.launch.grace_s * (ending.outcome == "left"))
        with trio.CancelScope(shield=True):
            await self.transport.close(patience_s)
        self.replicas = ReplicaStore(on_disk=self.replicas.on_disk)
        self.peer.mailbox.close()
        self.peer.calls.result_log.close()
