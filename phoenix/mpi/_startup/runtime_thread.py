"""The peer behind a rank, on a thread of its own.

Trio would wake for every message and take the GIL from the thread that is polling for it. So
`main` here mostly blocks, as a program that computes does, and leaves the sockets to the callers
and the stand-in. It lets trio watch them only while a caller sleeps.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import NoReturn

import trio

from phoenix._api import run as process
from phoenix._comm.collectives import model
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import STOPPED_STATUS
from phoenix._runtime.current import current
from phoenix._runtime.failure import Ending
from phoenix._runtime.launch import Launch
from phoenix._runtime.peer import Peer
from phoenix._runtime.work import Call, Work, perform
from phoenix._space.vpset import VpSet
from phoenix._transport.frame import DirectFrame
from phoenix.errors import JoinError, UsageError
from phoenix.mpi._engine.engine import TICK_S, Engine

# Trio watches the sockets for this long at a time.
_SHIFT_S = 0.01
# Trio's other tasks get this many steps between two blocks.
_STEPS = 3
# After its own failure, the script has this long to close its files.
_LAST_RITES_S = 5.0


class _Survey(Work):
    """Numbers the ranks as their launcher did; or, if some joined, host by host."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def begin(self, call: Call, vps: VpSet) -> None:
        if 0 not in vps:
            return
        with self._peer.lock:
            members = sorted((each.id, each.host) for each in self._peer.roster.members.values())
        if len(members) != len(self._peer.launch.founders):
            firsts = {host: number for number, host in reversed(members)}
            members.sort(key=lambda member: firsts[member[1]])
        call.report(0, (members, model.job_parameters()))


class Attendant:
    _peer: Peer
    _engine: Engine

    def __init__(self, launch: Launch) -> None:
        if launch.recover or launch.checkpoint_dir or launch.resume:
            raise UsageError(
                "MPI ranks keep their state in locals, which no checkpoint can hold; run without "
                "--recover, --checkpoint-dir and --resume, or see docs/coming-from-mpi.md"
            )
        self._launch = launch
        self._thread = threading.Thread(target=self._run, name="phoenix mpi", daemon=True)
        self._started = threading.Event()
        self._ended = threading.Event()
        self._bell = threading.Event()
        self._is_finishing = False
        self._is_reporting = False  # that the rank is stuck
        self._is_exiting = False  # the script has ended in failure
        self._doom: tuple[BaseException, float] | None = None
        self._error: BaseException | None = None

    # For the program's threads.

    def start(self) -> Engine:
        self._launch.observer.meter.follows_trio = False
        self._thread.start()
        self._started.wait()
        if self._error is not None:
            raise self._error
        return self._engine

    def finish(self) -> None:
        self._is_finishing = True
        self._await_end()

    def fail(self, error: BaseException) -> None:
        self._is_exiting = True
        self._peer.fail(error)
        self._await_end()

    def fail_soon(self, error: BaseException, patience_s: float) -> None:
        """Unless every rank has finalized by then."""
        self._is_exiting = True
        self._doom = error, monotonic() + patience_s

    def abort(self, status: int, cause: str) -> None:
        ending = Ending("failed", status & 0xFF, cause, own=True)
        if self._engine.is_inside():
            # A frame may be half read or written, so the other ranks hear only of an exit.
            self._launch.report(ending.event())
            return
        self._stop(ending, "error")
        self._await_end()

    def warn(self, text: str) -> None:
        self._peer.show({"event": "log", "text": text})

    def _await_end(self) -> None:
        self._bell.set()
        self._peer.waiting.notify()
        self._ended.wait()

    def _stop(self, ending: Ending, reason: str) -> None:
        with self._peer.lock:
            self._peer.control.abort(ending, m.Abort(reason, ending.status, ending.cause))

    # On the peer's thread.

    def _run(self) -> None:
        try:
            process.run(self._main)
        except BaseException as error:
            self._on_failure(error)
        self._ended.set()

    def _on_failure(self, error: BaseException) -> None:
        if not self._started.is_set():
            self._error = error
            self._started.set()
            return
        if self._is_exiting:
            with self._engine.lock:
                self._engine.close()
            self._ended.set()
            threading.Event().wait(_LAST_RITES_S)
        assert self._peer.ending is not None
        _exit(self._peer.ending.status)

    async def _main(self) -> None:
        peer = self._peer = current("MPI.Init")
        early: list[tuple[int, DirectFrame]] = []  # from ranks that hear the survey's result first
        peer.inlet.on_direct = lambda sender, frame: early.append((sender, frame))
        [(members, parameters)] = await perform("MPI.Init", (), _Survey(peer), 1)
        if peer.me not in dict(members) or not peer.is_member:
            await self._turn_away(len(members))
        with peer.lock:
            engine = self._engine = Engine(
                peer.transport, peer.lock, peer.poll, members, peer.me, parameters
            )
            engine.sent, engine.received = peer.post.router.sent, peer.post.router.received
            engine.meter, engine.tap = peer.observer.meter, peer.observer.tap
            peer.observer.backlog = engine.count_unmatched
            engine.has_a_core = peer.waiting.spin_s > 0
            engine.on_change = self._on_change
            peer.inlet.on_direct = engine.on_frame
            peer.inlet.on_direct_written = engine.on_written
            for sender, frame in early:
                engine.on_frame(sender, frame)
        self._started.set()
        await self._attend(peer, engine)

    async def _turn_away(self, size: int) -> NoReturn:
        cause = f"the job runs MPI, and its {size} ranks were fixed when it started"
        if not self._peer.is_member:
            raise JoinError(f"this peer cannot join: {cause}; see --min-peers")
        self._peer.evict(cause, False)
        await self._peer.waiting.until(lambda: False, None)
        raise AssertionError("a leaver goes no further")

    async def _attend(self, peer: Peer, engine: Engine) -> None:
        def is_needed() -> bool:
            return self._is_finishing or peer.leaving or self._doom is not None

        while not self._is_finishing:
            if peer.leaving:
                cause = f"rank {engine.rank} was told to leave, and MPI ranks cannot move"
                self._stop(Ending("stopped", STOPPED_STATUS, f"{cause}; the job stops"), "stopped")
            if self._doom is not None and monotonic() > self._doom[1]:
                peer.fail(self._doom[0])
            self._bell.clear()
            with peer.lock:
                engine.tick()
            if engine.is_stuck and not is_needed():
                # Waiting in this way tells the lead, which finds out whether all ranks do.
                self._is_reporting = True
                await peer.waiting.until(
                    lambda: not engine.is_stuck or is_needed(), engine.describe_waits, safe=False
                )
                self._is_reporting = False
            elif engine.sleepers or peer.ending is not None:
                await trio.sleep(_SHIFT_S)
            elif not self._is_finishing:
                self._bell.wait(TICK_S)
                for _ in range(_STEPS):
                    await trio.lowlevel.checkpoint()
        peer.inlet.on_direct_written = None

    def _on_change(self) -> None:
        self._bell.set()
        if self._is_reporting:  # it may have looked at the engine, and not yet be asleep
            self._peer.waiting.notify()


def _exit(status: int) -> NoReturn:
    """The job has ended under the script, which may be anywhere."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    with suppress(RuntimeError):  # the interpreter is shutting down, and flushes by itself
        flusher = threading.Thread(target=flush, name="phoenix flush", daemon=True)
        flusher.start()
        flusher.join(TICK_S * 5)  # the script may be blocked in a write
    os._exit(status)
