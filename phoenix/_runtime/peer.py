"""Builds the runtime's components, connects them, and runs `main` on them.

The public functions in `_api` reach the components through `Peer`. None of them refers back to it.
"""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any, NoReturn

import trio

from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.held_vps import Holdings
from phoenix._protocol.leader.call_progress import SAME_CALLS_ADVICE
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.checkpoints.checkpointer import Checkpointer
from phoenix._runtime.checkpoints.output_files import OutputFiles
from phoenix._runtime.checkpoints.writer import CheckpointWriter
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.failure import MainStopped, is_cancellation, sole_cause
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.idle_reporter import IdleReporter
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.membership.admission import Admission
from phoenix._runtime.membership.command_server import CommandServer
from phoenix._runtime.membership.eviction import Eviction
from phoenix._runtime.membership.item_announcer import ItemAnnouncer
from phoenix._runtime.membership.joiner import Joiner
from phoenix._runtime.membership.replayer import Replayer, SavedParts
from phoenix._runtime.migration import Migration
from phoenix._runtime.step_loops import StepLoops
from phoenix._runtime.stores import Stores
from phoenix._runtime.waiting import Waiting
from phoenix._runtime.work import Call, Work
from phoenix._space.ownership import Ownership
from phoenix._space.vpset import VpSet
from phoenix._storage.result_log import ResultLog
from phoenix._transport.frame import DATA
from phoenix._transport.interface import LinkLost, Transport
from phoenix.errors import CheckpointError, JoinError

# The peer that the calling task belongs to. A simulation has many in one process.
PEER: ContextVar["Peer"] = ContextVar("phoenix peer")

_TICK_S = 0.2
_PROGRESS_S = 0.1  # the least time between two updates of the progress bar


class Peer:
    """The runtime for one run of `main` in one process. A recovery replaces it with a new one."""

    def __init__(
        self,
        launch: Launch,
        machine: Machine,
        transport: Transport,
        membership: Membership,
        dispatcher: Dispatcher,
        result_log: ResultLog,
        saved: SavedParts | None,
        evict_after_s: float | None,
    ) -> None:
        self.launch, self.machine, self.transport = launch, machine, transport
        self.membership, self.dispatcher = membership, dispatcher
        self.lock = self._lock = dispatcher.lock
        self.observer = observer = launch.observer
        self.main_task: trio.lowlevel.Task | None = None
        self.is_stopping = False  # `main` is being cancelled
        self.result: Any = None
        self.exit: SystemExit | None = None  # how `main` ended, if not by returning
        self._main_scope = trio.CancelScope()
        self._call_scope = trio.CancelScope()  # reaches a job-wide call that `main` has shielded
        self._progress_at = -math.inf

        # Each part is built from those above it.
        dispatcher.forget_handlers()
        self.holdings = holdings = Holdings(VpSet.empty())
        self.stores = stores = Stores(holdings)
        self.files = files = OutputFiles(membership, dispatcher, launch)
        self.waiting = Waiting(dispatcher, observer.meter, machine.time_slice_s, self.settle)
        core = membership, dispatcher, self.waiting
        self.delivery = delivery = Delivery(transport, dispatcher, self.waiting)
        self.mailbox = delivery.mailbox
        self.calls = calls = CallTracker(result_log, *core, self.mailbox)
        self.migration = migration = Migration(
            holdings, stores, *core, delivery, calls, observer, machine
        )
        self._writer = CheckpointWriter(result_log, *core, files, launch, machine)
        self.checkpointer = Checkpointer(
            holdings, stores, files, *core, delivery, calls, migration, self._writer, observer
        )
        self.idle = IdleReporter(*core, delivery, calls, migration)
        self.joiner = Joiner(transport, *core, delivery, calls, migration, launch, machine)
        self.replay = Replayer(saved, *core, calls, migration, launch) if saved else self.joiner
        self.admission = Admission(transport, result_log, membership, dispatcher, launch)
        self.commands = CommandServer(membership, dispatcher, delivery, calls, launch)
        self.eviction = Eviction(evict_after_s, membership, dispatcher, launch)
        self.items = ItemAnnouncer(membership, dispatcher, launch, machine)
        self.loops = StepLoops(membership, dispatcher, machine)
        dispatcher.on(LinkLost, self._on_link_lost)

    @property
    def me(self) -> int:
        return self.membership.me

    # For the program.

    def settle(self, *, until_closed: bool = False) -> None:
        """Act on a safe point: move vps to and from this peer, and stop a leaver that is done.

        With `until_closed`, do nothing if the leader has closed the program's current job-wide
        call.
        """
        if self.calls.misuse is not None:
            raise MainStopped if self.is_stopping else self.calls.misuse
        self.files.flush()
        with self.lock:
            self._settle(until_closed)

    @needs_lock
    def _settle(self, until_closed: bool) -> None:
        calls, membership = self.calls, self.membership
        if self.is_stopping or not membership.is_member or (until_closed and calls.is_closed):
            return
        if calls.call is not None:
            calls.call.release()
        if not calls.may_move():
            return
        self.migration.trade()
        must_stay = self.migration.pins or (calls.call is not None and calls.call.work.stays)
        if membership.is_dismissed and not must_stay:
            self._cancel_main()

    async def unwind(self) -> NoReturn:
        """Raise in a `main` that is being cancelled, even if the calling task is shielded."""
        await trio.lowlevel.checkpoint_if_cancelled()
        raise MainStopped

    async def make_call(self, work: Work, signature: m.Signature) -> m.Outcome:
        """Take part in a job-wide call with `work`, or replay the call, and return its outcome."""
        with trio.CancelScope() as self._call_scope:
            await self.enter_call(signature)
            if self.membership.is_active:
                await self.do_work(work, signature)
            return self.finish_call()
        raise MainStopped

    async def enter_call(self, signature: m.Signature) -> None:
        """Enter the job-wide call `signature`, and tell the leader.

        A peer that is replaying a finished call checks the signature against the result log
        instead. A `main` that is being cancelled makes no more calls, as it might in a `finally`:
        the peers that go on make that call when they get there.
        """
        calls = self.calls
        if self.is_stopping:
            await self.unwind()
        self.files.flush()
        await calls.enter(signature)
        if not self.membership.is_active:
            try:
                await self.replay.catch_up(signature)
            except BaseException:
                calls.abandon()
                raise
            if self.membership.is_active and self.replay is not self.joiner:
                self._cut_back_files()
        with self.lock:
            if self.membership.is_active:
                self.waiting.set_safe_point_due(True)
                self.dispatcher.request(m.CallEntered(calls.finished, signature))
                return
            logged = calls.result_log[calls.finished].signature
        if not logged.matches(signature):
            error = JoinError(
                f"this peer cannot catch up: its job-wide call {calls.finished + 1} is "
                f"{signature}, and the job's was {logged}; {SAME_CALLS_ADVICE}"
            )
            self.dispatcher.fail(error)
            raise error

    async def do_work(self, work: Work, signature: m.Signature) -> None:
        """Wait until all peers have entered the job-wide call, and run `work` until it ends."""
        calls = self.calls
        try:
            why = f"waits for the other peers to reach {signature}"
            await self.waiting.until(lambda: calls.senior is not None, why)
            assert calls.senior is not None
            parts = self.membership, self.dispatcher, self.waiting, self.delivery, self.holdings
            others = self.checkpointer, self.files, self.machine
            call = Call(work, calls.finished, calls.senior, *parts, *others)
            await call.carry_out(self._open_call, signature)
        except BaseException:
            calls.abandon()
            raise

    def finish_call(self) -> m.Outcome:
        with self.lock:
            self.calls.end_work()
            self.migration.take_arrivals()
            return self.calls.finish()

    def leave(self) -> None:
        """Start to leave the job for `phoenix.leave`, unless a recovery is cancelling `main`."""
        with self.lock:
            if self.membership.is_live:
                self.dispatcher.apply(self.membership.leave())

    def show(self, event: dict[str, Any]) -> None:
        """Have every launcher show a log line or a progress bar. A replay shows nothing."""
        membership = self.membership
        with self.lock:
            if membership.is_member and not membership.is_replaying:
                self.dispatcher.apply(membership.show(event))
            elif event["event"] == "log":
                self.replay.defer(event)

    def report_progress(self, done: float, total: float) -> None:
        """Keep the program's progress for `phoenix status`, and now and then update the bar."""
        now = monotonic()
        if self.membership.is_active and math.isfinite(done + total):
            self.observer.progress = now, done, total
        if done >= total or now >= self._progress_at:
            self._progress_at = now + _PROGRESS_S
            self.show({"event": "progress", "done": done, "total": total})

    def _cut_back_files(self) -> None:
        """Put the files back after a recovery. If that fails, `main` must not go on."""
        try:
            self.files.cut_back()
        except (CheckpointError, OSError) as error:
            self.dispatcher.fail(error)
            raise MainStopped from None

    def _open_call(self, call: Call) -> None:
        with self.lock:
            self.migration.take_arrivals()
            self.calls.open(call)

    # For the supervisor.

    @needs_lock
    def activate(self, ownership: Ownership) -> None:
        """Take this peer's share of `ownership`, and let its program start to use the job."""
        self.delivery.start(
            self.me, self.membership.generation, ownership, self.observer.message_recorder
        )
        self.holdings.start_with(self.replay.initial_vps(ownership.held_by(self.me)))
        self.mailbox.own(self.holdings.owned)
        self.files.activate()
        self.checkpointer.wake()
        self.replay.send_deferred()
        self.waiting.request_safe_point()

    @needs_lock
    def members_changed(self) -> None:
        """Tell the launcher and the observer that the job's members have changed.

        Also allow busy-polling if, and only if, this host now has a core for each of its peers.
        """
        roster = self.membership.roster
        members = roster.members
        addresses = [member.address for member in members.values()]
        self.launch.report({"event": "members", "serial": roster.serial, "addresses": addresses})
        self.launch.warn_of_versions(members.values())
        self.launch.note_missing_extension(members.values(), self.me)
        if self.me in members and self.machine.spin_s:
            neighbours = sum(member.host == members[self.me].host for member in members.values())
            has_a_core = len(members) > 1 and neighbours <= self.machine.cores()
            self.waiting.allow_spinning(self.machine.spin_s if has_a_core else 0.0)
        self.files.share_names()
        self.observer.members_changed()

    @needs_lock
    def began_leaving(self) -> None:
        self.joiner.end_if_leaving()
        self.waiting.request_safe_point()

    @needs_lock
    def member_left(self, leaver: int) -> None:
        if self.membership.is_active:
            self.delivery.router.forget(leaver)
        self.waiting.notify()

    def stop(self) -> None:
        """Cancel `main`. Any thread may call this."""
        self.waiting.on_trio_thread(self._cancel_main)
        self.waiting.notify()

    @needs_lock
    def discard_state(self) -> None:
        """Free the program's state, once `main` has unwound."""
        self.stores.discard()
        self.migration.discard()
        self.delivery.close()

    async def run(self, main: Callable[[], Awaitable[Any]], reports_deadlocks: bool) -> None:
        """Run `main` and the runtime's background tasks, until this peer ends or must recover."""
        token = PEER.set(self)
        try:
            async with trio.open_nursery() as background:
                background.start_soon(self._tick, reports_deadlocks)
                for task in (self.idle.report_rest, self.checkpointer.run, self._writer.run):
                    background.start_soon(task)
                if not self.membership.is_member:
                    background.start_soon(self.joiner.apply_until_admitted)
                await self._run_main(main)
                await self._flush_links()
                background.cancel_scope.cancel()
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            self.dispatcher.fail(sole_cause(raised), even_if_halted=True)
        finally:
            self.is_stopping = True
            PEER.reset(token)

    async def _run_main(self, main: Callable[[], Awaitable[Any]]) -> None:
        try:
            with self._main_scope:
                # In a task of its own, so that the program's tasks can be told from the runtime's.
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._main, main, name="main")
        except (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup) as raised:
            if is_cancellation(raised):
                raise
            if isinstance(raised, BaseExceptionGroup) and raised.subgroup(MainStopped):
                if (rest := raised.split(MainStopped)[1]) is not None:
                    self.dispatcher.fail(sole_cause(rest))
            else:
                self.dispatcher.fail(sole_cause(raised))

    async def _main(self, main: Callable[[], Awaitable[Any]]) -> None:
        """Run the program, and then keep forwarding messages and moving vps until the job ends."""
        membership = self.membership

        def may_start() -> bool:
            with self.lock:
                if not membership.is_member:
                    return self.joiner.has_history
                return membership.is_active or membership.is_replaying

        await self.waiting.until(may_start, None, safe=False)
        if membership.is_active:
            self._cut_back_files()  # the job may be starting again from the beginning
        self.main_task = trio.lowlevel.current_task()
        try:
            self.result = await main()
        except (SystemExit, BaseExceptionGroup) as raised:
            error = sole_cause(raised)
            if not isinstance(error, SystemExit) or error.code not in (0, None):
                raise
            self.exit = error
        with self.lock:
            self.dispatcher.apply(membership.note_return())
        await self.enter_call(m.Signature(m.RETURN, b"", ""))
        self.waiting.set_resting_task(self.main_task)
        await self.waiting.until(lambda: False, "has returned from main")

    def _cancel_main(self) -> None:
        self.is_stopping = True
        self._main_scope.cancel()
        self._call_scope.cancel()

    async def _flush_links(self) -> None:
        """Before a leaver exits, wait until all that it sent has arrived and it may go.

        A marker follows the last frame on each link, and each receiver tells the leader when it has
        the marker. If `main` was stopped by a recovery or by this peer's end, this does nothing.
        """
        membership, until = self.membership, self.waiting.until

        def has_fences() -> bool:
            with self.lock:
                return membership.is_active and bool(self.delivery.router.fenced)

        await until(lambda: not (membership.is_live and has_fences()), None, safe=False)
        with self.lock:
            if membership.is_live:
                self.observer.flush_to_leader()
                sent_to = self.delivery.router.sent.keys() if membership.is_active else set()
                receivers = sorted(sent_to | membership.announcements.passed_to)
                for receiver in receivers:
                    self.dispatcher.tell(receiver, m.FlushMarker(), DATA)
                self.dispatcher.request(m.LeaverFinished(receivers))
        await until(lambda: not membership.is_live, None, safe=False)

    async def _tick(self, reports_deadlocks: bool) -> None:
        """Run the periodic checks, such as timeouts and idle reports, a few times a second."""
        calls, waiting = self.calls, self.waiting
        while True:
            await trio.sleep(_TICK_S)
            self.files.flush()
            with self.lock:
                if not self.membership.is_live:
                    continue
                self.dispatcher.apply(self.membership.tick())
                self.admission.tick()
                self.eviction.tick()
                if calls.call is not None:
                    calls.call.flush()
                # A task may have finished with its vps and ended without reaching a safe point.
                at_safe_point = any(each.at_safe_point for each in waiting.sleepers.values())
                if at_safe_point and waiting.safe_point_is_due and calls.misuse is None:
                    self._settle(until_closed=True)
                # A hold for a checkpoint ends by itself, so a held program is not blocked.
                may_be_blocked = reports_deadlocks and not self.checkpointer.attempt
                task = self.main_task if may_be_blocked and not self.is_stopping else None
                if (waits := self.idle.tick(task)) is not None:
                    self.replay.stuck(waits)

    def _on_link_lost(self, peer: int, loss: LinkLost) -> None:
        part = self.admission if self.membership.is_member else self.joiner
        part.link_lost(peer, loss.reason)
