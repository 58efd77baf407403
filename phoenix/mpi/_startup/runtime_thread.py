"""Runs the Phoenix peer behind an MPI rank, on a thread of its own.

If trio watched the sockets, it would wake for every message and take the GIL from the thread that
is polling for that message. So the peer's `main` mostly blocks, as a program that computes does,
and leaves the sockets to MPI's callers and to the transport's progress thread. It lets trio watch
them only while a caller sleeps.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import NoReturn

import trio

from phoenix._api import run as process
from phoenix._api.job_wide_calls import perform
from phoenix._comm.blocking.api import ApiBinding
from phoenix._comm.blocking.driver import BlockingDriver, JobBinding
from phoenix._comm.blocking.progress import TICK_S
from phoenix._comm.collectives import cost_model
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import STOPPED_STATUS
from phoenix._protocol.lifecycle import Ending
from phoenix._runtime.current import current
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call, Work
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import DirectFrame
from phoenix._transport.interface import SendsWritten
from phoenix.errors import JoinError, UsageError

# Trio watches the sockets for this long at a time.
_TRIO_TURN_S = 0.01
# Trio's other tasks get this many steps each time that the runtime thread wakes.
_TRIO_STEPS = 3
# After its own failure or Ctrl-C, the script has this long to close its files.
_CLEAN_UP_S = 5.0


class _RankAssignment(Work):
    """Gives each peer a rank: in the launcher's order, or host by host if some peers joined."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def begin(self, call: Call, vps: VpSet) -> None:
        if 0 not in vps:
            return
        with self._peer.lock:
            members = sorted(
                (each.id, each.host) for each in self._peer.membership.roster.members.values()
            )
        if len(members) != len(self._peer.launch.founders):
            firsts = {host: number for number, host in reversed(members)}
            members.sort(key=lambda member: firsts[member[1]])
        call.report(0, (members, cost_model.job_parameters()))


class RuntimeThread:
    """Starts the peer, makes the rank's driver, and ends the job when the program asks."""

    _peer: Peer
    _driver: BlockingDriver

    def __init__(self, launch: Launch, api: ApiBinding) -> None:
        if launch.recover or launch.checkpoint_dir or launch.resume:
            raise UsageError(
                "the ranks of an MPI program are checkpointed only under --mpi4py; add that flag, "
                "or run without --recover, --checkpoint-dir and --resume"
            )
        self._launch = launch
        self._api = api
        self._thread = threading.Thread(target=self._run, name="phoenix mpi", daemon=True)
        self._started = threading.Event()
        self._ended = threading.Event()
        self._wakeup = threading.Event()
        self._is_finishing = False
        self._is_reporting = False  # it is telling the leader that the rank is stuck
        self._is_exiting = False  # the script has ended in failure
        self._delayed_failure: tuple[BaseException, float] | None = None
        self._error: BaseException | None = None

    # For the program's threads.

    def start(self) -> BlockingDriver:
        """Block until every rank has joined the job."""
        self._launch.observer.meter.follow_threads()
        self._thread.start()
        self._started.wait()
        if self._error is not None:
            raise self._error
        return self._driver

    def prepare_to_finish(self) -> None:
        """Called before the ranks wait for each other in Finalize. There is nothing to do here."""

    def finish(self) -> None:
        self._is_finishing = True
        self._await_end()

    def fail(self, error: BaseException) -> None:
        self._is_exiting = True
        self._peer.dispatcher.fail(error)
        self._await_end()

    def fail_soon(self, error: BaseException, patience_s: float) -> None:
        """Fail the job after `patience_s`, unless every rank has finalized by then."""
        self._is_exiting = True
        self._delayed_failure = error, monotonic() + patience_s

    def abort(self, status: int, cause: str) -> None:
        ending = Ending("failed", status & 0xFF, cause, own=True)
        if self._driver.engine.holds_lock():
            # A frame may be half read or written, so the other ranks hear only of an exit.
            self._launch.report(ending.event())
            return
        self._stop(ending, "error")
        self._await_end()

    def warn(self, text: str) -> None:
        self._peer.show({"event": "log", "text": text})

    def _await_end(self) -> None:
        self._wakeup.set()
        self._peer.waiting.notify()
        self._ended.wait()

    def _stop(self, ending: Ending, reason: str) -> None:
        with self._peer.lock:
            abort = m.Abort(reason, ending.status, ending.cause)
            self._peer.dispatcher.apply(self._peer.membership.abort(ending, abort))

    # On the runtime thread.

    def _run(self) -> None:
        try:
            process.run(self._main)
        except BaseException as error:
            self._on_failure(error)
        self._ended.set()

    def _on_failure(self, error: BaseException) -> None:
        """Pass the error to `start` if the job never began. Otherwise end the process."""
        if not self._started.is_set():
            self._error = error
            self._started.set()
            return
        ending, launched = self._peer.membership.ending, process._launched
        assert ending is not None and launched is not None
        # After Ctrl-C, the job may end before this rank's launcher has made the script unwind.
        if ending.status == 128 + signal.SIGINT and not ending.own:
            launched.is_interrupted = True
        if self._is_exiting or launched.is_interrupted:
            with self._driver.lock:
                self._driver.close(is_interrupted=launched.is_interrupted)
            self._ended.set()
            threading.Event().wait(_CLEAN_UP_S)
        _exit(ending.status)

    async def _main(self) -> None:
        peer = self._peer = current("MPI.Init")
        early: list[tuple[int, DirectFrame]] = []  # from ranks that were numbered sooner
        peer.dispatcher.on(DirectFrame, lambda sender, frame: early.append((sender, frame)))
        [(members, parameters)] = await perform("MPI.Init", (), _RankAssignment(peer), 1)
        if peer.me not in dict(members) or not peer.membership.is_member:
            await self._refuse_late_peer(len(members))
        with peer.lock:
            job = JobBinding(
                cost_parameters=parameters,
                sent=peer.delivery.router.sent,
                received=peer.delivery.router.received,
                meter=peer.observer.meter,
                message_recorder=peer.observer.message_recorder,
                has_a_core=peer.waiting.spin_s > 0,
                on_change=self._on_change,
            )
            driver = self._driver = BlockingDriver(
                peer.transport, peer.lock, peer.dispatcher.poll, members, peer.me, self._api, job
            )
            peer.observer.count_backlog_with(driver.endpoint.count_unexpected)
            peer.dispatcher.on(DirectFrame, driver.on_frame)
            peer.dispatcher.on(SendsWritten, lambda *_: driver.on_written())
            for sender, frame in early:
                driver.on_frame(sender, frame)
        self._started.set()
        await self._serve(peer, driver)

    async def _refuse_late_peer(self, size: int) -> NoReturn:
        cause = f"the job runs MPI, and its {size} ranks were fixed when it started"
        if not self._peer.membership.is_member:
            raise JoinError(f"this peer cannot join: {cause}; see --min-peers")
        with self._peer.lock:
            self._peer.dispatcher.apply(
                self._peer.membership.leave_unable_to_catch_up(cause, False)
            )
        await self._peer.waiting.until(lambda: False, None)
        raise AssertionError("a leaver goes no further")

    async def _serve(self, peer: Peer, driver: BlockingDriver) -> None:
        """The peer's `main`, until Finalize: tick the driver, and report a rank that is stuck."""
        engine = driver.engine

        def is_needed() -> bool:
            return (
                self._is_finishing
                or peer.membership.is_leaving
                or self._delayed_failure is not None
            )

        while not self._is_finishing:
            if peer.membership.is_leaving:
                cause = f"rank {engine.rank} was told to leave, and MPI ranks cannot move"
                self._stop(Ending("stopped", STOPPED_STATUS, f"{cause}; the job stops"), "stopped")
            if self._delayed_failure is not None and monotonic() > self._delayed_failure[1]:
                peer.dispatcher.fail(self._delayed_failure[0])
            self._wakeup.clear()
            with peer.lock:
                driver.tick()
            if engine.is_stuck and not is_needed():
                # Waiting in this way tells the leader, which finds out whether all ranks do.
                self._is_reporting = True
                await peer.waiting.until(
                    lambda: not engine.is_stuck or is_needed(), engine.describe_waits, safe=False
                )
                self._is_reporting = False
            elif engine.sleepers or peer.membership.ending is not None:
                await trio.sleep(_TRIO_TURN_S)
            elif not self._is_finishing:
                self._wakeup.wait(TICK_S)
                for _ in range(_TRIO_STEPS):
                    await trio.lowlevel.checkpoint()
        peer.dispatcher.on(SendsWritten, peer.waiting.on_sends_written)

    def _on_change(self) -> None:
        self._wakeup.set()
        if self._is_reporting:  # `_serve` may have looked at the engine, and not yet be asleep
            self._peer.waiting.notify()


def _exit(status: int) -> NoReturn:
    """End the process, whatever the script is doing, because its job has ended."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    with suppress(RuntimeError):  # the interpreter is shutting down, and flushes by itself
        flusher = threading.Thread(target=flush, name="phoenix flush", daemon=True)
        flusher.start()
        flusher.join(TICK_S * 5)  # the script may be blocked in a write
    os._exit(status)
