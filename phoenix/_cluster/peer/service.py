"""The `main` of a cluster's peers, and what they do with each message from the client.

`main` is a `steps` loop with one iteration for each run. An iteration saves a checkpoint, takes
tasks until the client sends a program, runs that, and returns its result. A run that fails or is
interrupted is undone by an ordinary recovery, which goes back to that checkpoint.
"""

import inspect
import os
import pickle
import sys
import threading
import warnings
from contextvars import ContextVar
from typing import Any

import trio

from phoenix._api.job_wide_calls import messages, perform
from phoenix._api.run import run
from phoenix._api.steps import steps
from phoenix._cluster import LAUNCHER_VARIABLE, programs
from phoenix._cluster import messages as c
from phoenix._cluster.peer.client_link import ClientLink, flush_output
from phoenix._cluster.peer.interrupts import RunInterrupter
from phoenix._cluster.peer.runs import ResultDelivery, RunCheckpoint
from phoenix._cluster.peer.task_queue import TaskQueue
from phoenix._cluster.peer.task_runner import TaskRunner
from phoenix._cluster.remote_errors import pack_error
from phoenix._protocol import messages as m
from phoenix._protocol.leader.coordinator import STOPPED_STATUS
from phoenix._protocol.lifecycle import Ending
from phoenix._runtime.failure import MainStopped, never_a_success, sole_cause
from phoenix._runtime.peer import Peer
from phoenix._transport.frame import DirectFrame
from phoenix.errors import UsageError

# A member leaves if no client attaches in one or two such periods, as the client must have died.
_ORPHAN_S = 60.0
# The loop of `main` finds its service here. `steps` would warn of a variable that holds it.
_SERVICE: ContextVar["ClusterService"] = ContextVar("phoenix cluster service")


@m.message
class RunFailed(m.Message):
    """A member tells all that the present run has raised. The client may not know it yet."""

    error: bytes


class ClusterService:
    """One process's part in a cluster. It outlasts recoveries. The peer's lock guards it."""

    def __init__(self, *, client_peer: int | None = None) -> None:
        """`client_peer` is the peer whose process is the client, if any. The job ends with it."""
        self.has_begun = threading.Event()  # this peer is a member
        self._client_peer = client_peer
        self._link = ClientLink()
        self._runner = TaskRunner(self._link, lambda: self._queue.take() if self._queue else None)
        self._queue: TaskQueue | None = None  # set while this peer takes work
        self._runs = 0  # that had finished when that queue opened
        self._delivery: ResultDelivery | None = None
        self._batches = 0  # that were accepted
        self._has_had_client, self._has_said_leaving = threading.Event(), False
        launcher = os.environ.pop(LAUNCHER_VARIABLE, None)
        self._launcher = None if launcher is None else int(launcher)

    @property
    def peer(self) -> Peer:
        return self._link.peer

    def serve(self) -> None:
        """Take part in the job until it ends. Raises SystemExit if this peer's part ends first."""
        service = self

        class ClusterPeer(Peer):
            def __init__(self, *arguments: Any) -> None:
                super().__init__(*arguments)
                service._on_new_peer(self)

            def members_changed(self) -> None:
                super().members_changed()
                service._on_members_changed()

            def began_leaving(self) -> None:
                super().began_leaving()
                service._note_if_leaving()

            def stop(self) -> None:
                service._queue = None
                super().stop()

        threading.Thread(target=self._leave_if_orphaned, name="phoenix orphan", daemon=True).start()
        run(self._main, peer_class=ClusterPeer)

    # The job's program.

    async def _main(self) -> None:
        _SERVICE.set(self)
        # These are the matrices that the client has handles for, and the classes that it has sent.
        kept: dict[str, Any] = {"matrices": {}, "classes": {}, "path": []}
        async for runs in steps(range(sys.maxsize), kept):
            if not await _SERVICE.get()._iteration(runs, kept):
                return

    async def _iteration(self, runs: int, kept: dict[str, Any]) -> bool:
        """Serve the client until one more run has finished. Return False if it ends the job."""
        peer = self.peer
        if runs:
            programs.extend_path(kept["path"])
            programs.renew_main(kept["classes"], kept["matrices"])
        try:
            if runs and peer.membership.settings.between_runs:
                await perform(m.SAVE_RUN, (), RunCheckpoint(peer), 1)
            if (program := await self._take_tasks(runs)) is None:
                return False
            with RunInterrupter(peer):
                await self._run(pickle.loads(program), runs, kept)
        except BaseException as raised:
            if _is_stop(raised) or not peer.membership.is_member:
                raise
            self._report(never_a_success(sole_cause(raised), "a run"))
            await trio.sleep_forever()
        peer.loops.next_snapshot_at.clear()  # so that no joiner or recovery repeats this run
        return True

    async def _take_tasks(self, runs: int) -> bytes | None:
        def on_open() -> None:
            if self.peer.membership.is_live:
                self._queue, self._runs = queue, runs
                self._send_state()
                self._note_if_leaving()

        queue = TaskQueue(
            self._link, self._runner, on_open, steals=self.peer.me != self._client_peer
        )
        try:
            [program] = await perform("cluster tasks", (), queue, 1)
        finally:
            self._queue = None
        assert isinstance(program, bytes | None)
        return program

    async def _run(self, program: programs.ClusterProgram, runs: int, kept: dict[str, Any]) -> None:
        peer, matrices = self.peer, kept["matrices"]
        for key in matrices.keys() - program.handles:
            del matrices[key]
        kept["classes"] |= program.classes
        kept["path"] = program.path
        programs.extend_path(program.path)
        programs.renew_main(kept["classes"], matrices)
        main, args = programs.load_program(program, matrices)
        with warnings.catch_warnings():
            pass  # Python now forgets which warnings it has shown, so each run shows its own.
        try:
            if not inspect.isawaitable(coroutine := main(*args)):
                raise TypeError("run takes an async function; give a plain one to cluster.submit")
            value = await coroutine
        finally:
            flush_output()
        async for _ in messages():  # or the next run would get what this one has not received
            pass
        result = programs.dump_result(value, matrices, f"{peer.membership.settings.run} {runs}")
        if matrices and not peer.membership.settings.between_runs:
            raise UsageError(
                "main returned a matrix, which ends with the peers of phoenix.run; return "
                "`await matrix.to_numpy()`, or use a Cluster"
            )
        self._delivery = ResultDelivery(self._link, (peer.membership.generation, runs), result)
        try:
            await perform("cluster result", (), self._delivery, 1)
        finally:
            self._delivery = None
            with peer.lock:
                self._link.release_arrays()

    def _report(self, error: BaseException) -> None:
        peer = self.peer
        failed = RunFailed(pack_error(error, peer.membership.name))
        with peer.lock:
            if peer.membership.is_live:
                peer.dispatcher.emit([(tuple(peer.membership.roster.members), failed)])

    # Events of the job.

    def _on_new_peer(self, peer: Peer) -> None:
        self._link.peer = peer
        peer.dispatcher.cluster_handler = self._on_frame
        peer.dispatcher.on(RunFailed, lambda _, failed: self._on_failure(failed.error))
        peer.dispatcher.on(m.Abort, self._on_abort)

    def _on_members_changed(self) -> None:
        self.has_begun.set()
        self._send_state()
        if self._client_peer not in (None, *self.peer.membership.roster.members):
            self._abort("error", 1, "the job cannot go on without the peer that ran the script")

    def _abort(self, reason: str, status: int, cause: str) -> None:
        abort = m.Abort(reason, status, cause)
        self.peer.dispatcher.apply(
            self.peer.membership.abort(Ending.of_abort(abort), abort, is_first=True)
        )

    def _leave_if_orphaned(self) -> None:
        """Wait for a client. The time counts only once this peer is a member."""
        was_member = False
        while not self._has_had_client.wait(_ORPHAN_S):
            with self.peer.lock:
                if was_member:
                    return self._leave()
                was_member = self.peer.membership.is_member

    def _leave(self) -> None:
        self.peer.dispatcher.apply(self.peer.membership.leave())

    def _on_abort(self, sender: int, abort: m.Abort) -> None:
        """Have a deadlock or a mismatch end only the run, and anything else end the job."""
        error = Ending.of_abort(abort).error
        if abort.reason in ("deadlock", "mismatch") and error is not None:
            self._on_failure(pack_error(error, ""))
        else:
            self.peer.dispatcher.apply(self.peer.membership.handle(sender, abort))

    def _on_failure(self, error: bytes) -> None:
        self._link.send(c.RunRaised(self.peer.membership.generation, error))
        self._roll_back()

    def _roll_back(self) -> None:
        """Go back to the state after the last run. A job that is for one run just ends."""
        membership = self.peer.membership
        if membership.settings.between_runs:
            self.peer.dispatcher.apply(membership.halt())
        else:
            self._abort("error", 1, "the run was given up")

    def _send_state(self) -> None:
        membership = self.peer.membership
        roster, runs = membership.roster, self._runs if self._queue else None
        members = [each for each in roster.members.values() if each.id not in roster.joining]
        self._runner.send_outcomes()
        place = membership.generation, roster.serial
        self._link.send(c.PeerState(*place, members, runs, self._runner.running, self._launcher))

    def _note_if_leaving(self) -> None:
        if self.peer.membership.is_leaving and self.peer.me == self._client_peer:
            cause = "the peer that runs the script was told to leave, so the job stops unfinished"
            self._abort("stopped", STOPPED_STATUS, cause)
        elif self.peer.membership.is_leaving and self._link.client is not None:
            if not self._has_said_leaving:
                self._has_said_leaving = True
                self._link.send(c.PeerLeaves(self._batches))
            if self._queue:
                self._queue.give_back()

    # The client's messages.

    def _on_frame(self, client: int, frame: DirectFrame | None) -> None:
        """Handle a frame from a client or, if it is None, the end of that client's link."""
        if frame is not None:
            self._on_message(client, c.from_frame(frame))
        elif client == self._link.client:
            self._link.client = None
            if not self.peer.membership.has_returned:
                self._leave()

    def _on_message(self, client: int, message: Any) -> None:
        membership, runner = self.peer.membership, self._runner
        match message:
            case c.RunTasks(epoch, tasks):
                if queue := self._accept_batch(epoch):
                    queue.add(tasks)
            case c.RunProgram(epoch, program):
                if queue := self._accept_batch(epoch):
                    queue.close_with(program)
            case c.Attach(wants_output):
                self._link.client = client
                self._has_had_client.set()
                if wants_output:
                    self._link.forward_output()
                self._note_if_leaving()
                self._send_state()
                runner.wake()
            case c.AddSetup(number, None):
                runner.setups.pop(number, None)
            case c.AddSetup(number, function):
                runner.setups[number] = function
            case c.InterruptTasks(numbers):
                if self._queue:
                    self._queue.drop(numbers)
                if runner.running in numbers:
                    runner.interrupt()
            case c.ResultReceived(epoch):
                if self._delivery is not None and self._delivery.epoch == epoch:
                    self._delivery.is_received = True
            case c.RollBack(generation):
                if membership.is_live and generation == membership.generation:
                    self._roll_back()
            case c.Dismiss(peer) if peer == membership.me:
                self._leave()  # which, unlike a message, holds good through a recovery
            case c.Dismiss(peer):
                if membership.is_live and peer in membership.roster.members:
                    self.peer.dispatcher.tell(peer, m.LeaveCommand(peer))

    def _accept_batch(self, epoch: c.Epoch) -> TaskQueue | None:
        """Count a batch, unless this peer is leaving. Return the queue if the batch is for it."""
        self._note_if_leaving()
        if self._has_said_leaving:
            return None
        self._batches += 1
        return self._queue if epoch == (self.peer.membership.generation, self._runs) else None


def _is_stop(error: BaseException) -> bool:
    """Whether `error` comes from the runtime stopping `main`, and not from the program."""
    kinds = trio.Cancelled, MainStopped
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kinds) is not None
    return isinstance(error, kinds)
